"""Layers whose weights are packed once for the CPU's kernels, in both directions.

These are the oneDNN calls that `torch.compile` emits for inference, without its wait.
"""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unswayed.adversarial.layers.base import FixedConvolution, FixedLayer
from unswayed.core.devices import has_fast_bfloat16
from unswayed.core.fastpath import IMAGE_CHANNELS, for_halves, in_halves

_ONEDNN = torch.ops.mkldnn
_WORTH_A_CALL = 1 << 22  # Multiplications.


@functools.cache
def can_pack(dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bfloat16("cpu"))
    return x86 and native and torch.backends.mkldnn.is_available()


def _activation(relu: bool) -> tuple[str, list[float], str]:
    return "relu" if relu else "none", [], ""


def multiply(input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """`F.linear` with no gradient. On AMD's CPUs, oneDNN takes half the time of its BLAS."""
    if input.shape[0] * weight.numel() < _WORTH_A_CALL or not can_pack(weight.dtype):
        return F.linear(input, weight, bias)
    return _ONEDNN._linear_pointwise.default(input, weight, bias, *_activation(False))


class FixedLinear(FixedLayer):
    def forward(self, input: Tensor, added: Tensor | None, relu: bool) -> Tensor:
        if self.weight.dtype != self.dtype:
            self.weight = self.weight.to(self.dtype)
            self.bias = None if self.bias is None else self.bias.to(self.dtype)
        return multiply(input.to(self.dtype), self.weight, self.bias)

    def backward(self, gradient: Tensor, shape: torch.Size, gate: Tensor | None) -> Tensor:
        return multiply(gradient, self.weight.T, None)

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
            self.weight = self.laid_out(self.weight)
            self.bias = None if self.bias is None else self.bias.to(self.dtype)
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
        taps = taps.view(*self.weight.shape[1:], count, height, width)
        top, left = self.padding
        image = torch.zeros(
            shape[1], count, shape[2] + 2 * top, shape[3] + 2 * left, dtype=torch.float32
        )
        for row, column in itertools.product(*map(range, self.weight.shape[2:])):
            down = slice(row * self.dilation[0], None, self.stride[0])
            across = slice(column * self.dilation[1], None, self.stride[1])
            image[:, :, down, across][:, :, :height, :width].add_(taps[:, row, column])
        return F.pad(image.transpose(0, 1), (-left, -left, -top, -top))
