"""The few loops that read every coordinate of the updates.

Small inputs go through NumPy, whose calls cost least, and large ones a block at a time. A path is
chosen by size alone, so that a seed always gives the same run.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unswayed.aggregators import compiled
from unswayed.aggregators.gathered import Gathered, Rows, columns, size_of, whole
from unswayed.aggregators.vectors import empty_vector
from unswayed.core.devices import is_fast_gpu, send
from unswayed.core.threads import in_parallel

T = TypeVar("T")
Floats = NDArray[np.float64]

# Sizes are in values.
_CPU_BLOCK = 1 << 19
_GPU_BLOCK = 1 << 25
_WORTH_COMPILING = 1 << 18
_WORTH_A_THREAD = 1 << 21
_WORTH_SUMMING = 1 << 23
_COMPILED_GRAM_ROWS = 400
_GPU_CHUNK = 512
# With more multiplications, NumPy starts threads that wait milliseconds for PyTorch's to sleep.
_ONE_THREAD = 1 << 21


def is_small(rows: Rows) -> bool:
    return rows.is_cpu and size_of(rows) < _WORTH_COMPILING


def is_compiled(rows: Rows) -> bool:
    return rows.is_cpu and size_of(rows) >= _WORTH_COMPILING


def like_rows(numbers: Floats, rows: Rows) -> Tensor:
    return send(torch.from_numpy(numbers).to(rows.dtype), rows.device)


def _block_width(rows: Rows) -> int:
    return max((_CPU_BLOCK if rows.is_cpu else _GPU_BLOCK) // rows.shape[0], 512)


def _over_blocks(rows: Rows, width: int, work: Callable[[int, int], T]) -> list[T]:
    """`work(start, stop)` for each run of columns, in threads where that pays."""
    starts = range(0, max(rows.shape[1], 1), width)

    def block(number: int) -> T:
        return work(starts[number], min(starts[number] + width, rows.shape[1]))

    if rows.is_cpu and size_of(rows) > _WORTH_A_THREAD:
        return in_parallel(block, len(starts))
    return [block(number) for number in range(len(starts))]


def _compiled_sum(kernel: Callable[..., Floats], rows: Rows, *vectors: Tensor | None) -> Floats:
    """The kernel's results for each block of columns, added up. It skips a vector that is None."""

    def work(start: int, stop: int) -> Floats:
        return kernel(columns(rows, start, stop), [v[start:stop] for v in vectors if v is not None])

    # A power of two splits evenly over threads, yet keeps the sum's order apart from their number.
    blocks = 1 << (size_of(rows) // _WORTH_A_THREAD).bit_length()
    width = rows.shape[1] // blocks + 1 if isinstance(rows, Tensor) else 2 * _block_width(rows)
    return functools.reduce(np.add, _over_blocks(rows, _rounded_up(width), work))


def _rounded_up(width: int) -> int:
    return width + -width % compiled.WIDTH


def squared_distances(rows: Rows, point: Tensor | None) -> Floats:
    """From each row to the point, or to zero, in one read. Only for rows on a CPU."""
    if is_compiled(rows):
        return _compiled_sum(compiled.squared_distances, rows, point)
    offsets = whole(rows).numpy().astype(np.float64)
    with np.errstate(all="ignore"):
        if point is not None:
            offsets -= point.numpy().astype(np.float64)
        return np.vecdot(offsets, offsets)


def inner_products(rows: Rows, last: Tensor | None, other: Tensor | None = None) -> Floats:
    """The Gram matrix of the rows and `last`, then a column of their products with `other`.

    A vector that is None counts as zero. float32 would lose the distance between rows that are
    close for their size, and overflow on a finite 1e30. So each block is widened while in cache.
    """
    count, length = rows.shape
    if is_small(rows):
        wide = np.zeros((count + 2, length))
        wide[:count] = whole(rows).numpy()
        for row, vector in enumerate((last, other), count):
            if vector is not None:
                wide[row] = vector.numpy()
        if wide.size * count > _ONE_THREAD:
            return (torch.from_numpy(wide[:-1]) @ torch.from_numpy(wide).T).numpy()
        with np.errstate(all="ignore"):
            return wide.dot(wide.T)[:-1]
    if rows.is_cpu and count <= _COMPILED_GRAM_ROWS:
        lower = np.tril(_compiled_sum(compiled.gram, rows, last, other))
        given = np.array([*[True] * count, last is not None, other is not None])
        full = np.zeros((count + 2, count + 2))
        full[np.ix_(given, given)] = lower + np.tril(lower, -1).T
        return full[:-1]

    def products(start: int) -> Tensor:
        block = columns(rows, start, start + width)
        used = block.shape[1]
        # On a GPU, one product of so few rows would leave most processors idle.
        chunks = -(-used // max(_GPU_CHUNK, count**2)) if is_fast_gpu(rows.device) else 1
        wide = block.new_empty(count + 2, used + -used % chunks, dtype=torch.float64)
        wide[:count, :used], wide[:, used:] = block, 0
        for row, vector in zip(wide[count:, :used], (last, other), strict=True):
            row[:] = 0 if vector is None else vector[start : start + width]
        wide = wide.view(count + 2, chunks, -1).transpose(0, 1)
        return (wide @ wide.mT).sum(0)

    width = _block_width(rows)
    total = functools.reduce(torch.add, map(products, range(0, rows.shape[1], width)))
    return total[:-1].cpu().numpy()


def finite_rows(rows: Rows) -> NDArray[np.bool_]:
    if is_small(rows):
        return np.logical_and.reduce(np.isfinite(whole(rows).numpy()), axis=1)

    def check(start: int, stop: int) -> NDArray[np.bool_]:
        block = columns(rows, start, stop)
        finite = np.isfinite(block.sum(1).cpu().numpy())
        for row in np.flatnonzero(~finite):  # A sum of finite values can overflow.
            finite[row] = bool(block[row].isfinite().all())
        return finite

    width = _block_width(rows) if isinstance(rows, Gathered) else rows.shape[1]
    return functools.reduce(np.logical_and, _over_blocks(rows, width, check))


def weighted_sum(rows: Rows, weights: Floats) -> Tensor:
    if is_small(rows):
        array = whole(rows).numpy()
        return torch.from_numpy(weights.astype(array.dtype).dot(array))
    (used,) = weights.nonzero()
    if isinstance(rows, Gathered):
        return rows.weighted_sum({int(row): float(weights[row]) for row in used})
    if rows.is_cpu and len(used) * rows.shape[1] >= _WORTH_SUMMING:
        return _compiled_weighted_sum(rows, used, weights[used])
    span = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 1)
    return like_rows(weights[span], rows) @ rows[span]


def _compiled_weighted_sum(rows: Tensor, used: NDArray[np.intp], weights: Floats) -> Tensor:
    spare, total = (0, -len(used) % 4), empty_vector(rows.shape[1], rows)
    padded = torch.from_numpy(np.pad(used, spare, "edge")), like_rows(np.pad(weights, spare), rows)

    def fill(start: int, stop: int) -> None:
        compiled.weighted_sum(rows[:, start:stop], *padded, total[start:stop])

    _over_blocks(rows, _rounded_up(_WORTH_A_THREAD // len(used)), fill)
    return total


def by_column_blocks(rows: Rows, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Reduce [rows, columns] to [columns], a block at a time."""
    width = _block_width(rows)
    if rows.shape[1] <= width:
        return reduce(whole(rows))
    result = torch.empty(rows.shape[1], dtype=rows.dtype, device=rows.device)

    def fill(start: int, stop: int) -> None:
        result[start:stop] = reduce(columns(rows, start, stop))

    _over_blocks(rows, width, fill)
    return result
