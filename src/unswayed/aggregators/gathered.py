"""Updates that lie apart in memory, read as a matrix without copying them into one."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

# Fewer values than this are simply copied, which is faster and costs little memory.
_WORTH_SPARING = 1 << 22


class Gathered:
    """Stacks a block of columns when asked. `pieces` holds each row's tensors, in order."""

    def __init__(self, pieces: Sequence[Sequence[Tensor]], like: Tensor) -> None:
        self.pieces = [[piece.reshape(-1) for piece in row] for row in pieces]
        self.starts = [0, *accumulate(piece.numel() for piece in pieces[0])]
        self.shape = len(pieces), self.starts[-1]
        self.dtype, self.device, self.is_cpu = like.dtype, like.device, like.is_cpu

    def __len__(self) -> int:
        return self.shape[0]

    def columns(self, start: int, stop: int) -> Tensor:
        block = torch.empty(len(self), stop - start, dtype=self.dtype, device=self.device)
        for number in range(bisect_right(self.starts, start) - 1, len(self.starts) - 1):
            offset = self.starts[number]
            low, high = max(start, offset), min(stop, self.starts[number + 1])
            if low >= stop:
                break
            sources = [row[number][low - offset : high - offset] for row in self.pieces]
            torch._foreach_copy_(block[:, low - start : high - start].unbind(), sources)
        return block

    def weighted_sum(self, weights: Mapping[int, float]) -> Tensor:
        total = torch.zeros(self.shape[1], dtype=self.dtype, device=self.device)
        parts = total.tensor_split(self.starts[1:-1])
        for row, weight in weights.items():
            pieces = [piece.to(total) for piece in self.pieces[row]]
            torch._foreach_add_(parts, pieces, alpha=weight)
        return total


Rows = Tensor | Gathered


def gather(pieces: Sequence[Sequence[Tensor]], like: Tensor) -> Rows:
    """A row for each client, with the type and device of `like`."""
    rows = Gathered(pieces, like)
    return rows if size_of(rows) >= _WORTH_SPARING else whole(rows)


def only(rows: Rows, numbers: Sequence[int]) -> Rows:
    pieces = rows.pieces if isinstance(rows, Gathered) else [[row] for row in rows]
    return gather([pieces[number] for number in numbers], columns(rows, 0, 0))


def row_of(rows: Rows, number: int) -> Tensor:
    return whole(only(rows, [number]))[0] if isinstance(rows, Gathered) else rows[number]


def size_of(rows: Rows) -> int:
    count, length = rows.shape
    return count * length


def columns(rows: Rows, start: int, stop: int) -> Tensor:
    """A block that must not be changed, since it may be a view."""
    if isinstance(rows, Gathered):
        return rows.columns(start, min(stop, rows.shape[1]))
    return rows if start == 0 and stop >= rows.shape[1] else rows[:, start:stop]


def whole(rows: Rows) -> Tensor:
    return rows.columns(0, rows.shape[1]) if isinstance(rows, Gathered) else rows
