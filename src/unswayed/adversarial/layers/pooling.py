"""Max-pooling over 2×2 windows, where PyTorch's own costs as much as a convolution."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unswayed.adversarial.layers.base import empty_images, rectifier_of
from unswayed.core.lanes import LANES, Array, Int, Kernel, Lanes, span, where
from unswayed.core.threads import launch

_WORTH_COMPILING = 1 << 18


def halves(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    input: Tensor,
) -> bool:
    """Whether this call of `F.max_pool2d` is one for `Halve`."""
    settings = (kernel_size, 2), (stride or kernel_size, 2), (padding, 0), (dilation, 1)
    return (
        all(given in (usual, (usual, usual)) for given, usual in settings)
        and not return_indices
        and input.numel() >= _WORTH_COMPILING
        and input.is_contiguous(memory_format=torch.channels_last)
        and input.shape[1] % LANES == 0
        and min(input.shape[2:]) >= 2
        and not (ceil_mode and _is_odd(input))
    )


def _is_odd(image: Tensor) -> bool:
    return bool(image.shape[2] % 2 or image.shape[3] % 2)


@functools.cache
def _kernel(dtype: torch.dtype, backward: bool) -> Kernel:
    """Over a range of the pooled rows. As in PyTorch, the first of equal values is the maximum."""

    def pool(begin: Int, end: Int, *job: Int) -> None:
        image, gradient, out = (Array(address, dtype) for address in job[:3])
        gated, height, width, channels = job[3:]
        below = width * channels
        for row in span(begin, end):
            top = (row // (height // 2) * height + row % (height // 2) * 2) * below
            for column in span(0, width // 2):
                for channel in span(0, channels, LANES):
                    at = top + 2 * column * channels + channel
                    window = at, at + channels, at + below, at + below + channels
                    pooled = (row * (width // 2) + column) * channels + channel
                    a, b, c, d = (image[place] for place in window)
                    upper, lower = where(b > a, b, a), where(d > c, d, c)
                    most = where(lower > upper, lower, upper)
                    if not backward:
                        out[pooled] = most
                        continue
                    pull = where(where(gated > 0, most, 1.0) > 0.0, gradient[pooled], 0.0)
                    up, down = _routed(pull, lower > upper)
                    pulls = *_routed(up, b > a), *_routed(down, d > c)
                    for place, value in zip(window, pulls, strict=True):
                        out[place] = value

    return Kernel(pool, words=7)


def _routed(pull: Lanes, second_wins: Lanes) -> tuple[Lanes, Lanes]:
    return where(second_wins, 0.0, pull), where(second_wins, pull, 0.0)


def _pool(image: Tensor, gradient: Tensor | None, out: Tensor, gated: bool) -> Tensor:
    count, channels, height, width = image.shape
    job = image, gradient, out, gated, height, width, channels
    launch(_kernel(image.dtype, gradient is not None), count * (height // 2), *job)
    return out


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.source = rectifier_of(input)
        ctx.save_for_backward(input)
        shape = *input.shape[:2], input.shape[2] // 2, input.shape[3] // 2
        return _pool(input, None, empty_images(shape, input), False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        (input,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return torch.autograd.grad(F.max_pool2d(input, 2), input, gradient, create_graph=True)
        out = (torch.zeros_like if _is_odd(input) else torch.empty_like)(input)
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        if ctx.source:
            ctx.source.gated = out
        return _pool(input, gradient, out, ctx.source is not None)
