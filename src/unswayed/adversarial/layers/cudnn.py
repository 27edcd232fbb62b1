"""A convolution with fixed weights, a residual and a ReLU, as one cuDNN kernel."""

import torch
from torch import Tensor

from unswayed.adversarial.layers.base import FixedConvolution
from unswayed.core.devices import is_fast_gpu


def can_fuse(input: Tensor, weight: Tensor) -> bool:
    aligned = weight.shape[0] % 8 == 0 and weight.shape[1] % 8 == 0
    usable = is_fast_gpu(input.device) and torch.backends.cudnn.is_acceptable(input)
    return usable and aligned and weight.dtype != torch.float64


class RectifiedConvolution(FixedConvolution):
    """Only for a convolution that a ReLU follows."""

    def forward(self, input: Tensor, added: Tensor | None, relu: bool) -> Tensor:
        self.lay_out_weights()
        input = self.laid_out(input)
        rest = self.bias, self.stride, self.padding, self.dilation, 1
        if added is None:
            return torch.cudnn_convolution_relu(input, self.weight, *rest)
        return torch.cudnn_convolution_add_relu(input, self.weight, self.laid_out(added), 1, *rest)
