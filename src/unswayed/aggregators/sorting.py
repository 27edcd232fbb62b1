"""Sort each column of a few long rows, which general sorts do slowly."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unswayed.aggregators import compiled
from unswayed.aggregators.kernels import is_compiled, is_small
from unswayed.core.devices import is_fast_gpu

_COMPILED_ROWS = 64
# NumPy sorts this many columns in the time of its two calls for one step of a network.
_COLUMNS_PER_STEP = 24
_SORTS_BEFORE_COMPILING = 100
_gpu_sorts = itertools.count()


@functools.cache
def _sorting_network(count: int) -> NDArray[np.int64]:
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
    return np.array(pairs, dtype=np.int64).reshape(-1, 2)


def sort_columns(block: Tensor) -> Tensor:
    """Each column in ascending order. Every CPU path is faster than torch's sort."""
    if not block.is_cpu:
        return _on_gpu(block)
    count, length = block.shape
    if is_compiled(block) and count <= _COMPILED_ROWS:
        return compiled.sort_columns(block, torch.from_numpy(_sorting_network(count)))
    if count <= _COMPILED_ROWS and len(_sorting_network(count)) * _COLUMNS_PER_STEP < length:
        return torch.from_numpy(_through_network(block.numpy()))
    columns = block.numpy().T.copy()
    columns.sort(axis=1)
    return torch.from_numpy(columns.T)


def _through_network(block: NDArray[Any]) -> NDArray[Any]:
    rows, spare = list(block.copy()), np.empty_like(block[0])
    for low, high in _sorting_network(len(rows)).tolist():
        a, b = rows[low], rows[high]
        rows[low], spare = np.minimum(a, b, out=spare), a
        np.maximum(a, b, out=b)
    return np.array(rows)


def _on_gpu(block: Tensor) -> Tensor:
    suits = is_fast_gpu(block.device) and 2 <= len(block) <= _COMPILED_ROWS and block.stride(1) == 1
    # Sorting is exact, so a run's result does not depend on when the kernel takes over.
    if suits and next(_gpu_sorts) >= _SORTS_BEFORE_COMPILING and (kernel := _gpu_kernel()):
        return kernel(block)
    return block.sort(dim=0).values


@functools.cache
def _gpu_kernel() -> Callable[[Tensor], Tensor] | None:
    try:
        from unswayed.aggregators.triton_sort import sort_columns

        sort_columns(torch.zeros(2, 2, device="cuda"))
    except Exception:  # Triton is missing on Windows, and elsewhere needs a C compiler.
        return None
    return sort_columns


def sorted_median(ordered: Tensor) -> Tensor:
    """The median of each sorted column: the middle value, or halfway between the middle two."""
    count = ordered.shape[0]
    return torch.add(ordered[(count - 1) // 2] * 0.5, ordered[count // 2], alpha=0.5)


def mean_of_rows(block: Tensor) -> Tensor:
    # Dividing first keeps a sum of huge values finite.
    count = block.shape[0]
    if is_small(block):
        array = block.numpy()
        return torch.from_numpy(np.full(count, 1 / count, array.dtype) @ array)
    return block.new_full((count,), 1 / count) @ block
