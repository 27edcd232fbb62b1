"""A convolution with fixed weights, a residual and a ReLU, as one cuDNN kernel."""

from typing import Any

import torch
from torch import Tensor

from unswayed.core.devices import is_fast_gpu


def can_fuse(input: Tensor, weight: Tensor) -> bool:
    aligned = weight.shape[0] % 8 == 0 and weight.shape[1] % 8 == 0
    usable = is_fast_gpu(input.device) and torch.backends.cudnn.is_acceptable(input)
    return usable and aligned and weight.dtype != torch.float64


class ConvolveAndRectify(torch.autograd.Function):
    """`geometry` is the stride, padding, dilation and groups."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, added: Tensor | None, weight: Tensor, bias: Any, geometry: Any
    ) -> Tensor:
        if added is None:
            output = torch.cudnn_convolution_relu(input, weight, bias, *geometry)
        else:
            output = torch.cudnn_convolution_add_relu(input, weight, added, 1, bias, *geometry)
        ctx.save_for_backward(input, weight, output)
        ctx.geometry = geometry
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        input, weight, output = ctx.saved_tensors
        *geometry, groups = ctx.geometry
        gradient = torch.ops.aten.threshold_backward(gradient, output, 0)
        onto_input = torch.ops.aten.convolution_backward(
            gradient, input, weight, None, *geometry, False, [0, 0], groups, (True, False, False)
        )[0]
        return onto_input, gradient if ctx.needs_input_grad[1] else None, None, None, None
