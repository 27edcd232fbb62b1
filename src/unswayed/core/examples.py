"""Labelled examples that are read a batch at a time, wherever they are stored."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from unswayed.core.devices import send
from unswayed.core.errors import UnswayedError, require
from unswayed.core.objective import as_labels

MEMORY_LIMIT = 1 << 30
"""Bytes of inputs past which they move to a temporary file."""


class Rows(Protocol):
    """Inputs that can be fetched by a tensor of indices."""

    def __len__(self) -> int: ...
    def __getitem__(self, indices: Any, /) -> Tensor: ...


class DiskRows:
    """Inputs in a nameless temporary file, which vanishes with the process."""

    def __init__(self, like: Tensor) -> None:
        self.shape, self.dtype = like.shape[1:], like.dtype
        self.row_bytes = math.prod(self.shape) * like.element_size()
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.count = 0

    def __del__(self) -> None:
        self.file.close()

    def __len__(self) -> int:
        return self.count

    def append(self, batch: Tensor) -> None:
        self.file.write(batch.cpu().contiguous().numpy().data)
        self.count += len(batch)

    def __getitem__(self, indices: Tensor) -> Tensor:
        batch = torch.empty(len(indices), *self.shape, dtype=self.dtype)
        for row, index in zip(batch.flatten(1).numpy(), indices.tolist(), strict=True):
            self.file.seek(index * self.row_bytes)
            self.file.readinto(row.data)
        return batch


def collect(batches: Iterable[Tensor]) -> Rows:
    """Join batches in memory, or on disk once they pass `MEMORY_LIMIT`."""
    held: list[Tensor] = []
    size, disk = 0, None
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size > MEMORY_LIMIT:
            disk = DiskRows(batch) if disk is None else disk
            while held:
                disk.append(held.pop(0))
    require(held or disk, "The data holds no examples.")
    return torch.cat(held) if disk is None else disk


@dataclass(frozen=True)
class Examples:
    """Inputs with their labels. A subset shares the storage of the whole.

    Attributes:
        rows: The stored inputs. If `pixels`, they are bytes that stand for values in [0, 1].
        y: The label of each example.
        index: Where each example is in `rows`, or None for all of them in order.
    """

    rows: Rows
    y: Tensor
    index: Tensor | None = None
    pixels: bool = False

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        at, rows = indices if self.index is None else self.index[indices], self.rows
        # On bytes, index_select is several times faster than indexing.
        x = rows.index_select(0, send(at, rows.device)) if isinstance(rows, Tensor) else rows[at]
        return x / 255 if self.pixels else x, send(self.y[indices], x.device)

    def subset(self, indices: Tensor) -> "Examples":
        index = indices if self.index is None else self.index[indices]
        return replace(self, y=self.y[indices], index=index)

    def first(self, count: int | None) -> "Examples":
        return self.subset(torch.arange(len(self))[:count])

    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.take(torch.arange(len(self)))

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            yield self.take(torch.arange(start, min(start + size, len(self))))

    def to(self, device: torch.device) -> "Examples":
        """Keep inputs that fit in memory on the device, so that no step waits for a copy."""
        rows = self.rows
        if isinstance(rows, JoinedRows) and device.type == "cuda" and rows.nbytes <= MEMORY_LIMIT:
            rows = torch.cat([part.tensors()[0].to(device) for part in rows.parts])
        if isinstance(rows, Tensor) and rows.nbytes <= MEMORY_LIMIT:
            return replace(self, rows=rows.to(device))
        return self


class JoinedRows:
    """The inputs of several sets of examples, one after another."""

    def __init__(self, parts: Sequence[Examples]) -> None:
        self.parts = parts
        self.starts = torch.tensor([0, *map(len, parts)]).cumsum(0)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def nbytes(self) -> int:
        return len(self) * self.parts[0].first(1).tensors()[0].nbytes

    def __getitem__(self, indices: Tensor) -> Tensor:
        owner = torch.searchsorted(self.starts, indices, right=True) - 1
        taken = [
            self.parts[part].take(indices[owner == part] - self.starts[part])[0]
            for part in owner.unique().tolist()
        ]
        return torch.cat(taken)[owner.argsort(stable=True).argsort()]


def join(parts: Sequence[Examples]) -> Examples:
    y = torch.cat([part.y.cpu() for part in parts])
    if all(part.rows is parts[0].rows for part in parts):
        indices = [torch.arange(len(part)) if part.index is None else part.index for part in parts]
        return replace(parts[0], y=y, index=torch.cat(indices))
    return Examples(JoinedRows(parts), y)


def as_examples(data: Any) -> Examples:
    """Accept an (x, y) pair, a Dataset, a DataLoader or any other source of (x, y) batches."""
    if isinstance(data, Examples):
        return data
    if isinstance(data, tuple | list) and data and isinstance(data[0], Tensor | np.ndarray):
        return Examples(*_pair(data))
    if isinstance(data, Dataset | IterableDataset):
        # A private generator, or the loader would draw from the global one.
        data = DataLoader(data, batch_size=256, generator=torch.Generator())
    if not isinstance(data, Iterable) or isinstance(data, Tensor | np.ndarray | str):
        raise UnswayedError(
            f"Give the data as (x, y), a Dataset or a DataLoader, not {type(data).__name__}."
        )
    labels = []

    def inputs() -> Iterator[Tensor]:
        for x, y in map(_pair, data):
            labels.append(y)
            yield x

    return Examples(collect(inputs()), torch.cat(labels))


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    require(
        isinstance(batch, tuple | list) and len(batch) == 2,
        f"Each item of the data must be a pair (x, y), not a {type(batch).__name__} of this form.",
    )
    x, y = torch.as_tensor(batch[0]).detach(), as_labels(torch.as_tensor(batch[1])).cpu()
    require(len(x) == len(y), f"There are {len(x)} inputs but {len(y)} labels.")
    return x, y
