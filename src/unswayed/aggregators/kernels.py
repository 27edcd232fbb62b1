"""The few loops that read every coordinate of the updates."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unswayed.core.devices import send

T = TypeVar("T")

# Sizes are in values. A path is chosen by size alone, so that a seed always gives the same run.
_CPU_BLOCK = 1 << 19
_GPU_BLOCK = 1 << 25
_WORTH_COMPILING = 1 << 18
_WORTH_A_THREAD = 1 << 22
_COMPILED_GRAM_ROWS = 400
_COMPILED_SORT_ROWS = 64


def _block_width(rows: Tensor) -> int:
    return max((_CPU_BLOCK if rows.is_cpu else _GPU_BLOCK) // len(rows), 512)


def _in_threads(work: Callable[[int], T], starts: range) -> Iterable[T]:
    if len(starts) == 1 or torch.get_num_threads() == 1:
        return map(work, starts)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return pool.map(work, starts)


def _summed_over_columns(kernel: str, rows: Tensor, vector: Tensor | None) -> NDArray[np.float64]:
    from unswayed.aggregators import compiled

    count, length = rows.shape
    arrays = rows.numpy(), (rows[0, :0] if vector is None else vector).numpy()
    width = max(_WORTH_A_THREAD // count, 1)
    parts = _in_threads(
        lambda start: getattr(compiled, kernel)(*arrays, start, min(start + width, length)),
        range(0, length, width),
    )
    return functools.reduce(np.add, parts)


def like_rows(numbers: NDArray[np.float64], rows: Tensor) -> Tensor:
    return send(torch.from_numpy(numbers).to(rows.dtype), rows.device)


def is_compiled(rows: Tensor) -> bool:
    return rows.is_cpu and rows.numel() >= _WORTH_COMPILING


def squared_distances(rows: Tensor, point: Tensor | None) -> NDArray[np.float64]:
    """From each row to the point, or to zero, in one read. Only for rows that `is_compiled`."""
    return _summed_over_columns("squared_distances", rows.contiguous(), point)


def inner_products(rows: Tensor, last: Tensor | None) -> NDArray[np.float64]:
    """The Gram matrix of the rows and one more vector, or zero in its place.

    float32 would lose the distance between rows that are close for their size, and overflow on
    a finite 1e30. So each block is widened to float64 while it is in cache.
    """
    count, length = rows.shape
    if is_compiled(rows) and count <= _COMPILED_GRAM_ROWS:
        return _summed_over_columns("gram", rows.contiguous(), last)
    width, gram = _block_width(rows), None
    for start in range(0, length, width):
        block = rows.new_empty(count + 1, min(width, length - start), dtype=torch.float64)
        block[:-1] = rows[:, start : start + width]
        block[-1] = 0 if last is None else last[start : start + width]
        gram = block @ block.T if gram is None else gram.addmm_(block, block.T)
    return np.zeros((count + 1, count + 1)) if gram is None else gram.cpu().numpy()


def by_column_blocks(rows: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Reduce [rows, columns] to [columns], a block at a time."""
    width = _block_width(rows)
    if rows.shape[1] <= width:
        return reduce(rows)
    result = rows.new_empty(rows.shape[1])

    def fill(start: int) -> None:
        result[start : start + width] = reduce(rows[:, start : start + width])

    starts = range(0, rows.shape[1], width)
    list(
        _in_threads(fill, starts)
        if rows.is_cpu and rows.numel() >= _WORTH_A_THREAD
        else map(fill, starts)
    )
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
    if is_compiled(block) and len(block) <= _COMPILED_SORT_ROWS:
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
