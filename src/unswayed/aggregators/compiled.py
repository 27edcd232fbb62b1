"""Kernels for large CPU inputs. Each reads a block of rows and, after those, some vectors."""

import functools
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from unswayed.core.lanes import (
    CACHE_LINE,
    LANES,
    Array,
    Int,
    Kernel,
    Sum,
    least,
    span,
    where,
    word,
    zeros,
)
from unswayed.core.threads import launch

# Columns at a time, so that a few rows of them stay in the first-level cache.
WIDTH = 256
# The side of a square of sums that fits in the registers, and the float64 values in each.
_SIDE, _DOUBLES = 4 if LANES == 32 else 3, LANES // 4
# Rows that stay in the first-level cache while all others pass by.
_PANEL = 12


def _pieces(block: Tensor, vectors: Sequence[Tensor] = ()) -> Iterator[tuple[Tensor, int]]:
    """The rows' addresses and a length: for a multiple of WIDTH, then for the rest with zeros."""
    length = block.shape[1]
    parts = [block, *(vector.to(block.dtype).view(1, length) for vector in vectors)]
    parts = [part if part.stride(1) == 1 else part.contiguous() for part in parts]
    yield _addresses(*parts), length - length % WIDTH
    if rest := length % WIDTH:
        last = F.pad(torch.cat([part[:, -rest:] for part in parts]), (0, WIDTH - rest))
        yield _addresses(last), WIDTH


def _addresses(*matrices: Tensor) -> Tensor:
    rows = (m.data_ptr() + m.stride(0) * m.itemsize * np.arange(len(m)) for m in matrices)
    return torch.from_numpy(np.concatenate(list(rows)))


def _kept(sums: Tensor) -> NDArray[np.float64]:
    """A copy. A small tensor left between two freed blocks would keep both from being reused."""
    return sums.numpy().copy()


def gram(block: Tensor, vectors: Sequence[Tensor]) -> NDArray[np.float64]:
    """The lower triangle of the float64 Gram matrix. BLAS is slower on so few rows."""
    count = len(block) + len(vectors)
    padded = count + -count % _SIDE
    sums, wide = (block.new_zeros(padded, side, dtype=torch.float64) for side in (padded, WIDTH))
    for rows, length in _pieces(block, vectors):
        launch(_gram(block.dtype), 1, rows, count, length, sums, wide)
    return _kept(sums[:count, :count])


@functools.cache
def _gram(dtype: torch.dtype) -> Kernel:
    def body(_: Int, __: Int, rows: Int, count: Int, length: Int, *arrays: Int) -> None:
        sums, block = Array(arrays[0], torch.float64, 1), Array(arrays[1], torch.float64, _DOUBLES)
        squares, lines = (count + _SIDE - 1) // _SIDE, WIDTH * dtype.itemsize // CACHE_LINE
        padded, share = squares * _SIDE, 2 * count * lines // (squares * (squares + 1)) + 1
        for start in span(0, length, WIDTH):
            for i in span(0, count):
                row = Array(word(rows, i), dtype, _DOUBLES) + start
                for k in span(0, WIDTH, 4 * _DOUBLES):
                    for at in range(0, 4 * _DOUBLES, _DOUBLES):
                        block[i * WIDTH + k + at] = row[k + at].double()
            fetched = Sum(0)
            for panel in span(0, padded, _PANEL):
                last = least(panel + _PANEL, padded)
                for j in span(0, last, _SIDE):
                    for i in span(where(j > panel, j, panel), last, _SIDE):
                        # Memory idles during the products, so ask it for the next columns.
                        first = fetched.total
                        for line in span(first, least(first + share, count * lines)):
                            later = Array(word(rows, line // lines), dtype) + (start + WIDTH)
                            later.prefetch(line % lines * (WIDTH // lines))
                        fetched.add(share)
                        corner = sums + (i * padded + j)
                        _add_square(corner, padded, block + i * WIDTH, block + j * WIDTH)

    return Kernel(body, words=5)


def _add_square(out: Array, stride: Int, left: Array, right: Array) -> None:
    sums = {pair: Sum(zeros(torch.float64, _DOUBLES)) for pair in product(range(_SIDE), repeat=2)}
    for k in span(0, WIDTH, _DOUBLES):
        a, b = ([(rows + k)[i * WIDTH] for i in range(_SIDE)] for rows in (left, right))
        for (i, j), running in sums.items():
            running.add(a[i] * b[j])
    for (i, j), running in sums.items():
        out[i * stride + j] += running.total.sum()


def squared_distances(block: Tensor, points: Sequence[Tensor]) -> NDArray[np.float64]:
    """In float64, from the one point, or from zero if there is none."""
    sums = block.new_zeros(len(block), dtype=torch.float64)
    for rows, length in _pieces(block, points):
        launch(_squared_distances(block.dtype), 1, rows, len(rows), length, sums, len(points))
    return _kept(sums)


@functools.cache
def _squared_distances(dtype: torch.dtype) -> Kernel:
    def body(_: Int, __: Int, rows: Int, count: Int, length: Int, out: Int, has_point: Int) -> None:
        sums, point = Array(out, torch.float64, 1), Array(word(rows, count - 1), dtype)
        for i in span(0, count - has_point):
            row, running = Array(word(rows, i), dtype), Sum(zeros(torch.float64))
            for k in span(0, length, LANES):
                offset = row[k].double() - point.get(k, has_point > 0).double()
                running.add(offset * offset)
            sums[i] += running.total.sum()

    return Kernel(body, words=5)


def weighted_sum(block: Tensor, used: Tensor, weights: Tensor, out: Tensor) -> None:
    """Write the sum of the `used` rows, of which there are a multiple of four."""
    last = block.new_empty(WIDTH)
    for (rows, length), to in zip(_pieces(block), (out, last), strict=False):
        launch(_weighted_sum(block.dtype), 1, rows[used], len(used), length, to, weights)
    if rest := len(out) % WIDTH:
        out[-rest:] = last[:rest]


@functools.cache
def _weighted_sum(dtype: torch.dtype) -> Kernel:
    def body(_: Int, __: Int, rows: Int, count: Int, length: Int, *arrays: Int) -> None:
        out, weights = (Array(address, dtype) for address in arrays)
        for start in span(0, length, 16 * WIDTH):
            for i in span(0, count, 4):
                terms = [(weights.one(i + j), Array(word(rows, i + j), dtype)) for j in range(4)]
                for k in span(start, least(start + 16 * WIDTH, length), LANES):
                    a, b, c, d = (weight * row[k] for weight, row in terms)
                    out[k] = out.get(k, i > 0) + (a + b + c + d)

    return Kernel(body, words=5)


def sort_columns(block: Tensor, network: Tensor) -> Tensor:
    """Sort at least WIDTH columns of finite values, by comparing these pairs of rows."""
    block = block if block.stride(1) == 1 else block.contiguous()
    out, strip = block.new_empty(block.shape), block.new_empty(len(block), WIDTH)
    job = _addresses(block), *block.shape, network, len(network), out, strip
    launch(_sort_columns(block.dtype), 1, *job)
    return out


@functools.cache
def _sort_columns(dtype: torch.dtype) -> Kernel:
    def body(_: Int, __: Int, rows: Int, count: Int, length: Int, *rest: Int) -> None:
        network, steps, out, block = rest[0], rest[1], Array(rest[2], dtype), Array(rest[3], dtype)
        strip = range(0, WIDTH, LANES)
        for first in span(0, length, WIDTH):
            start = least(first, length - WIDTH)
            for i in span(0, count):
                row = Array(word(rows, i), dtype) + start
                for k in strip:
                    block[i * WIDTH + k] = row[k]
            for step in span(0, 2 * steps, 2):
                low, high = (block + word(network, step + side) * WIDTH for side in (0, 1))
                for k in strip:
                    a, b = low[k], high[k]
                    low[k], high[k] = where(a > b, b, a), where(b > a, b, a)
            for i in span(0, count):
                for k in strip:
                    out[i * length + start + k] = block[i * WIDTH + k]

    return Kernel(body, words=7)
