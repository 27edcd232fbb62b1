"""The few loops that read every coordinate of the updates."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")

# Sizes are in values. A path is chosen by size alone, so that a seed always gives the same run.
_CPU_BLOCK = 1 << 19
_GPU_BLOCK = 1 << 25
_WORTH_COMPILING = 1 << 18
_WORTH_A_THREAD = 1 << 22
_COMPILED_GRAM_ROWS = 64
_COMPILED_SORT_ROWS = 64


def _block_width(rows: Tensor) -> int:
    return max((_CPU_BLOCK if rows.is_cpu else _GPU_BLOCK) // len(rows), 512)


def _in_threads(work: Callable[[int], T], starts: range) -> Iterable[T]:
    if len(starts) == 1 or torch.get_num_threads() == 1:
        return map(work, starts)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return pool.map(work, starts)


@np.errstate(invalid="ignore", over="ignore")
def inner_products(rows: Tensor, last: Tensor | None) -> NDArray[np.float64]:
    """The Gram matrix of the rows and one more vector, or zero in its place.

    float32 would lose the distance between rows that are close for their size, and overflow on
    a finite 1e30. So each block is widened to float64 while it is in cache.
    """
    count, length = rows.shape
    if rows.is_cpu and count <= _COMPILED_GRAM_ROWS and rows.numel() >= _WORTH_COMPILING:
        from unswayed.aggregators import compiled

        arrays = rows.contiguous().numpy(), (rows[0, :0] if last is None else last).numpy()
        width = _WORTH_A_THREAD // count
        parts = _in_threads(
            lambda start: compiled.gram(*arrays, start, min(start + width, length)),
            range(0, length, width),
        )
        return np.sum(list(parts), axis=0)

    width = min(_block_width(rows), length)
    block = rows.new_zeros(count + 1, width, dtype=torch.float64)
    gram = block.new_zeros(count + 1, count + 1)
    for start in range(0, length, width):
        part = block[:, : min(width, length - start)]
        part[:-1] = rows[:, start : start + width]
        if last is not None:
            part[-1] = last[start : start + width]
        # NumPy sees that the product is symmetric, and does half of the work.
        gram += torch.from_numpy((a := part.numpy()) @ a.T) if part.is_cpu else part @ part.T
    return gram.cpu().numpy()


def by_column_blocks(rows: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Reduce [rows, columns] to [columns], a block at a time."""
    width = _block_width(rows)
    result = rows.new_empty(rows.shape[1])
    for start in range(0, rows.shape[1], width):
        result[start : start + width] = reduce(rows[:, start : start + width])
    return result


@functools.cache
def _sorting_network(count: int) -> NDArray[np.intp]:
    """The comparisons of Batcher's merge exchange, which sort any `count` values."""
    pairs: list[tuple[int, int]] = []
    top = 1 << max((count - 1).bit_length() - 1, 0)
    bit = top
    while bit:
        span, want, gap = top, 0, bit
        while gap:
            pairs += [(i, i + gap) for i in range(count - gap) if i & bit == want]
            span, want, gap = span >> 1, bit, span - bit
        bit >>= 1
    return np.array(pairs, dtype=np.intp).reshape(-1, 2)


def sort_columns(block: Tensor) -> Tensor:
    """Each column in ascending order. Both CPU paths are far faster than torch's sort."""
    if not block.is_cpu:
        return block.sort(dim=0).values
    if len(block) <= _COMPILED_SORT_ROWS and block.numel() >= _WORTH_COMPILING:
        from unswayed.aggregators import compiled

        ordered = block.numpy().copy()
        compiled.sort_columns(ordered, _sorting_network(len(block)))
        return torch.from_numpy(ordered)
    columns = block.numpy().T.copy()
    columns.sort(axis=1)
    return torch.from_numpy(columns.T)


def sorted_median(ordered: Tensor) -> Tensor:
    """The median of each sorted column: the middle value, or halfway between the middle two."""
    return ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2


def mean_of_rows(block: Tensor) -> Tensor:
    # Dividing first keeps a sum of huge values finite.
    return block.new_full((len(block),), 1 / len(block)) @ block
