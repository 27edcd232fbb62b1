"""Fixed layers on the CPU. A convolution's weight is packed once for each direction.

These are the oneDNN calls that `torch.compile` emits for inference, without its wait.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unswayed.adversarial.layers.base import FixedConvolution, FixedLayer
from unswayed.core.fastpath import IMAGE_CHANNELS, for_halves, in_halves
from unswayed.core.products import multiply

_ONEDNN = torch.ops.mkldnn


def is_usual(input: Tensor, settings: Sequence[Any]) -> bool:
    """Whether a convolution's stride, padding, dilation and groups suit a fixed layer."""
    plain = len(settings) == 4 and all(type(part) is tuple for part in settings[:3])
    return plain and settings[3] == 1 and input.ndim == 4


def _activation(relu: bool) -> tuple[str, list[float], str]:
    return "relu" if relu else "none", [], ""


class FixedLinear(FixedLayer):
    def forward(self, input: Tensor, added: Tensor | None, relu: bool) -> Tensor:
        self.lay_out_weights()
        return multiply(self.laid_out(input), self.weight, self.bias)

    def backward(self, gradient: Tensor, shape: torch.Size, gate: Tensor | None) -> Tensor:
        return multiply(gradient, self.weight.T)

    def plain_backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return gradient @ self.weight


class PackedConvolution(FixedConvolution):
    packed: Tensor | None = None
    transposed: Tensor | None = None

    @property
    def reads_image(self) -> bool:
        return self.weight.shape[1] <= IMAGE_CHANNELS

    def forward(self, input: Tensor, added: Tensor | None, relu: bool) -> Tensor:
        halved = self.reads_image and self.dtype == torch.bfloat16
        input = self.laid_out(in_halves(input) if halved else input)
        geometry = self.padding, self.stride, self.dilation, 1
        if self.packed is None:
            self.lay_out_weights()
            weight = for_halves(self.weight) if halved else self.weight
            self.packed = _ONEDNN._reorder_convolution_weight(weight, *geometry, input.shape)
        layer: Any = self.packed, self.bias, *geometry
        if added is None:
            return _ONEDNN._convolution_pointwise(input, *layer, *_activation(relu))
        return _ONEDNN._convolution_pointwise.binary(
            input, self.laid_out(added), *layer, "add", None, *_activation(relu)
        )

    def backward(self, gradient: Tensor, shape: torch.Size, gate: Tensor | None) -> Tensor:
        if self.reads_image:
            return self._onto_image(gradient, shape)
        if self.stride != [1, 1] or min(self.back_padding) < 0:
            return self.plain_backward(gradient, shape)
        if self.weight.shape[2:] == (1, 1):  # A plain product, which needs no second weight.
            pixels = self.laid_out(gradient).permute(0, 2, 3, 1)
            return multiply(pixels, self.weight.flatten(1).T).permute(0, 3, 1, 2)
        geometry = self.back_padding, self.stride, self.dilation, 1
        if self.transposed is None:
            weight = self.weight.flip(2, 3).transpose(0, 1)
            self.transposed = _ONEDNN._reorder_convolution_weight(weight, *geometry, gradient.shape)
        return _ONEDNN._convolution_pointwise(
            self.laid_out(gradient), self.transposed, None, *geometry, *_activation(False)
        )

    def _onto_image(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """So few channels leave a convolution's vectors empty. A product and shifts are faster."""
        count, channels, height, width = gradient.shape
        taps = self.weight.flatten(1).T @ gradient.permute(0, 2, 3, 1).reshape(-1, channels).T
        taps = taps.view(*self.weight.shape[1:], count, height, width).movedim(0, 2)
        top, left = self.padding
        padded = shape[1], count, shape[2] + 2 * top, shape[3] + 2 * left
        image = gradient.new_zeros(padded, dtype=torch.float32)
        (*outer, line, _), (down, across) = image.stride(), self.stride
        shifts = line * self.dilation[0], self.dilation[1]
        windows = image.as_strided(taps.shape, (*shifts, *outer, line * down, across))
        for targets, terms in zip(windows, taps, strict=True):
            for target, term in zip(targets, terms, strict=True):
                target.add_(term)
        return F.pad(image.transpose(0, 1), (-left, -left, -top, -top))
