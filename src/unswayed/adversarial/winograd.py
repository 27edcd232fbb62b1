"""3×3 convolutions with a quarter of the multiplications (Lavin and Gray, CVPR 2016).

Each 6×6 tile of the input is transformed, its 36 positions go through 36 matrix products, and the
results are transformed back to a 4×4 tile. Rounding grows to about 1e-6, so this needs float32.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

# The transforms for the interpolation points 0, ±1, ±2 and ∞.
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    dtype=np.float32,
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    dtype=np.float32,
)
# Every output adds this position exactly once, so it can carry the bias.
_UNIT_POSITION = 7
# Tiles at a time: few enough to stay in cache, but enough to repay reading the weights.
_CACHED_VALUES, _LEAST_TILES = 1 << 19, 128


def spread(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of the 1×1 convolution, in 36 groups, that acts on transformed tiles."""
    outputs, inputs = weight.shape[:2]
    transform = torch.from_numpy(np.kron(_KERNEL, _KERNEL)).to(weight)
    weight = (transform @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, inputs, 1, 1)
    if bias is None:
        return weight, None
    biases = bias.new_zeros(36, outputs)
    biases[_UNIT_POSITION] = bias
    return weight, biases.flatten()


def convolve(
    input: Tensor, outputs: int, padding: Sequence[int], products: Callable[[Tensor], Tensor]
) -> Tensor:
    """`products` applies the convolution from `spread`."""
    images = input.permute(0, 2, 3, 1).contiguous()
    count, rows, columns, channels = images.shape
    height, width = rows + 2 * padding[0] - 2, columns + 2 * padding[1] - 2
    size = -(-height // 4), -(-width // 4), 36 * channels
    output = torch.empty(
        count, outputs, height, width, memory_format=torch.channels_last, dtype=input.dtype
    )
    sources, results = images.flatten(2).numpy(), output.permute(0, 2, 3, 1).numpy()
    at_once = max(_CACHED_VALUES // math.prod(size), -(-_LEAST_TILES // (size[0] * size[1])))
    for start in range(0, count, at_once):
        part = slice(start, start + at_once)
        tiles = images.new_empty(len(sources[part]), *size)
        _to_tiles(sources[part], padding[0], padding[1], tiles.numpy(), _INPUT)
        # As one long row, which the convolution's kernels block best.
        mixed = products(tiles.view(1, 1, -1, size[2]).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        _from_tiles(mixed.reshape(*tiles.shape[:3], -1).numpy(), results[part], _OUTPUT)
    return output


@numba.njit(nogil=True, cache=True, fastmath={"contract"})
def _mix(out: Any, to: Any, source: Any, start: Any, runs: Any, length: int, weights: Any) -> None:
    """Write `runs` weighted sums, each of six adjacent runs of `source` of this length.

    `to` and `start` are a first index and a stride. Unsigned indices let the loop be vectorised.
    """
    a, b, c, d, e, f = weights[0], weights[1], weights[2], weights[3], weights[4], weights[5]
    gap = np.uint64(length)
    for run in range(runs):
        first, at = np.uint64(start[0] + run * start[1]), np.uint64(to[0] + run * to[1])
        for k in range(gap):
            i, j = first + k, first + k + gap + gap + gap
            low = a * source[i] + b * source[i + gap] + c * source[i + gap + gap]
            out[at + k] = low + d * source[j] + e * source[j + gap] + f * source[j + gap + gap]


@numba.njit(nogil=True, cache=True)
def _to_tiles(images: Any, top: int, left: int, tiles: Any, transform: Any) -> None:
    count, down, across, size = tiles.shape
    channels, out, one = size // 36, tiles.reshape(-1), np.int64(1)
    line = (4 * across + 2) * channels
    band, mixed = np.zeros(6 * line, np.float32), np.zeros(line, np.float32)
    for strip in range(count * down):
        for i in range(6):
            row, at = strip % down * 4 + i - top, np.uint64(i * line + left * channels)
            source = images[strip // down, min(max(row, 0), images.shape[1] - 1)]
            inside = 0 <= row < images.shape[1]
            for k in range(np.uint64(len(source))):
                band[at + k] = source[k] if inside else np.float32(0)
        for i in range(6):
            _mix(mixed, (0, line), band, (0, line), one, line, transform[i])
            for j in range(6):
                to = strip * across * size + (6 * i + j) * channels, size
                _mix(out, to, mixed, (0, 4 * channels), across, channels, transform[j])


@numba.njit(nogil=True, cache=True)
def _from_tiles(tiles: Any, images: Any, transform: Any) -> None:
    count, down, across, size = tiles.shape
    _, height, width, channels = images.shape
    source, out, line = tiles.reshape(-1), images.reshape(-1), size // 6
    mixed = np.zeros(across * line, np.float32)
    for strip in range(count * down):
        top = strip % down * 4
        for i in range(min(4, height - top)):
            _mix(
                mixed, (0, line), source, (strip * across * size, size), across, line, transform[i]
            )
            for j in range(4):
                to = ((strip // down * height + top + i) * width + j) * channels, 4 * channels
                _mix(out, to, mixed, (0, line), (width - j + 3) // 4, channels, transform[j])
