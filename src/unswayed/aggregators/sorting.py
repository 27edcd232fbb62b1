"""Sort each column of a few long rows, which general sorts do slowly."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unswayed.aggregators.kernels import is_compiled, is_small

_COMPILED_ROWS = 64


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
    if is_compiled(block) and len(block) <= _COMPILED_ROWS:
        from unswayed.aggregators import compiled

        ordered = block.numpy().copy()
        compiled.sort_columns(ordered, _sorting_network(len(block)))
        return torch.from_numpy(ordered)
    columns = block.numpy().T.copy()
    columns.sort(axis=1)
    return torch.from_numpy(columns.T)


def sorted_median(ordered: Tensor) -> Tensor:
    """The median of each sorted column: the middle value, or halfway between the middle two."""
    return mean_of_rows(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1])


def mean_of_rows(block: Tensor) -> Tensor:
    # Dividing first keeps a sum of huge values finite.
    count = block.shape[0]
    if is_small(block):
        array = block.numpy()
        return torch.from_numpy(np.full(count, 1 / count, array.dtype) @ array)
    return block.new_full((count,), 1 / count) @ block
