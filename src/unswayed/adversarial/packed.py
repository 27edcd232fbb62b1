"""Layers with fixed weights, laid out once for the CPU's kernels in both directions.

These are the oneDNN calls that `torch.compile` emits for inference, without its wait.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unswayed.core.devices import has_fast_bfloat16
from unswayed.core.fastpath import IMAGE_CHANNELS, for_halves, in_halves

_ONEDNN = torch.ops.mkldnn
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")
_POINTWISE = [0, 0], [1, 1], [1, 1]
# Winograd's transforms run in one thread, so more threads need more channels to repay them. It
# also needs enough tiles to repay weights four times the size, and to repay loading its kernels.
_CHANNELS_PER_THREAD, _WORTH_TILING = 32, 1 << 21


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
        self.packed: Any = None
        self.transposed: Any = None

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


class _Direction:
    """One direction of a convolution, whose weight is laid out on first use."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *geometry: Any) -> None:
        self.weight, self.bias, self.geometry = weight, bias, geometry
        self.packed: Tensor | None = None
        self.tiled: _Direction | None = None

    def __call__(self, input: Tensor) -> Tensor:
        if self._tiling_pays(input):
            from unswayed.adversarial import winograd

            if self.tiled is None:
                self.tiled = _Direction(*winograd.spread(self.weight, self.bias), *_POINTWISE, 36)
            return winograd.convolve(input.detach(), len(self.weight), self.geometry[0], self.tiled)
        if self.packed is None:
            self.packed = _ONEDNN._reorder_convolution_weight(
                self.weight, *self.geometry, input.shape
            )
        input = input.to(memory_format=torch.channels_last)
        return _ONEDNN._convolution_pointwise(
            input, self.packed, self.bias, *self.geometry, *_NO_ACTIVATION
        )

    def _tiling_pays(self, input: Tensor) -> bool:
        padding, *rest = self.geometry
        outputs, inputs, *kernel = self.weight.shape
        if input.dtype != torch.float32 or kernel != [3, 3] or rest != [[1, 1], [1, 1], 1]:
            return False
        height, width = (
            side + 2 * pad - 2 for side, pad in zip(input.shape[2:], padding, strict=True)
        )
        tiles = math.ceil(height / 4) * math.ceil(width / 4)
        return (
            min(inputs, outputs) >= _CHANNELS_PER_THREAD * max(torch.get_num_threads(), 2)
            and 16 * tiles <= 1.5 * height * width
            and len(input) * tiles >= max(inputs, outputs) / 8
            and len(input) * tiles * inputs * outputs >= _WORTH_TILING
        )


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
        if self.packed is None:
            weight = for_halves(self.weight) if halved else self.weight
            self.packed = _Direction(weight, self.bias, self.padding, self.stride, self.dilation, 1)
        return self.packed(input)

    def backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        if self.reads_image:
            return self._onto_image(gradient, shape)
        if self.stride != [1, 1] or min(self.back_padding) < 0:
            return self.plain_backward(gradient, shape)
        if self.transposed is None:
            weight = self.weight.flip(2, 3).transpose(0, 1)
            self.transposed = _Direction(weight, None, self.back_padding, [1, 1], self.dilation, 1)
        return self.transposed(gradient)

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
