"""Layers with fixed weights, laid out once for the CPU's kernels in both directions.

These are the oneDNN calls that `torch.compile` emits for inference, without its wait.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unswayed.core.devices import has_fast_bfloat16
from unswayed.core.fastpath import IMAGE_CHANNELS, for_halves, in_halves

_ONEDNN = torch.ops.mkldnn
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")


@functools.cache
def can_pack(dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bfloat16("cpu"))
    return x86 and native and torch.backends.mkldnn.is_available()


class _ThroughFixedLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: "PackedLayer") -> Tensor:
        ctx.layer, ctx.shape = layer, input.shape
        return layer.forward(input)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        # A model that differentiates inside its forward pass needs a gradient of the gradient.
        route = ctx.layer.plain_backward if torch.is_grad_enabled() else ctx.layer.backward
        return route(gradient, ctx.shape), None


class PackedLayer:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, None if bias is None else bias.detach().to(weight.dtype)
        self.packed: Tensor | None = None
        self.transposed: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            return _ThroughFixedLayer.apply(input, self)
        return self.forward(input.detach())

    def forward(self, input: Tensor) -> Tensor:
        raise NotImplementedError


class PackedLinear(PackedLayer):
    def forward(self, input: Tensor) -> Tensor:
        if self.packed is None:
            self.packed = _ONEDNN._reorder_linear_weight(self.weight, len(input))
        input = input.to(self.weight.dtype)
        return _ONEDNN._linear_pointwise(input, self.packed, self.bias, *_NO_ACTIVATION)

    def backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        if self.transposed is None:
            self.transposed = _ONEDNN._reorder_linear_weight(self.weight.T.contiguous(), shape[0])
        return _ONEDNN._linear_pointwise(gradient, self.transposed, None, *_NO_ACTIVATION)

    def plain_backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return gradient @ self.weight


class PackedConvolution(PackedLayer):
    """A convolution with one group. `geometry` is its stride, padding and dilation."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, geometry: Sequence[Sequence[int]]
    ) -> None:
        super().__init__(weight, bias)
        self.stride, self.padding, self.dilation = map(list, geometry)
        self.reads_image = weight.shape[1] <= IMAGE_CHANNELS
        sides = zip(self.dilation, weight.shape[2:], self.padding, strict=True)
        self.back_padding = [gap * (side - 1) - padding for gap, side, padding in sides]

    def forward(self, input: Tensor) -> Tensor:
        halved = self.reads_image and self.weight.dtype == torch.bfloat16
        input = in_halves(input) if halved else input.to(self.weight.dtype)
        geometry = self.padding, self.stride, self.dilation, 1
        if self.packed is None:
            weight = for_halves(self.weight) if halved else self.weight
            self.packed = _ONEDNN._reorder_convolution_weight(weight, *geometry, input.shape)
        return _convolve(input, self.packed, self.bias, geometry)

    def backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        if self.reads_image:
            return self._onto_image(gradient, shape)
        if self.stride != [1, 1] or min(self.back_padding) < 0:
            return self.plain_backward(gradient, shape)
        geometry = self.back_padding, self.stride, self.dilation, 1
        if self.transposed is None:
            weight = self.weight.flip(2, 3).transpose(0, 1)
            self.transposed = _ONEDNN._reorder_convolution_weight(weight, *geometry, gradient.shape)
        return _convolve(gradient, self.transposed, None, geometry)

    def plain_backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        # Only its layout is read. A gradient in another layout would slow every layer before.
        like = torch.empty(shape, dtype=gradient.dtype, memory_format=torch.channels_last)
        geometry = self.stride, self.padding, self.dilation, False, [0, 0], 1
        return torch.ops.aten.convolution_backward(
            gradient, like, self.weight, None, *geometry, (True, False, False)
        )[0]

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


def _convolve(input: Tensor, weight: Any, bias: Tensor | None, geometry: Sequence[Any]) -> Tensor:
    input = input.to(memory_format=torch.channels_last)
    return _ONEDNN._convolution_pointwise(input, weight, bias, *geometry, *_NO_ACTIVATION)
