"""The processes that `torchrun` started, or just this one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from unswayed.core.errors import UnswayedError, require

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """Trusted processes that share one job. The default is a single process."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes files and prints."""
        return self.rank == 0

    def share(self, total: int, rank: int | None = None) -> slice:
        """The run of items that a rank handles."""
        rank = self.rank if rank is None else rank
        return slice(total * rank // self.size, total * (rank + 1) // self.size)

    def exchange_rows(self, matrix: Tensor) -> None:
        """Fill in, from the other ranks, the rows that are their share."""
        for rank in range(self.size if self.size > 1 else 0):
            rows = matrix[self.share(len(matrix), rank)]
            if rows.numel():
                dist.broadcast(rows, rank)

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def decide(self, choose: Callable[[], T]) -> T:
        """Run `choose` on the leader alone, and give every rank its answer or its refusal."""
        outcome: Any = None
        if self.leads:
            try:
                outcome = choose()
            except UnswayedError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UnswayedError):
            raise outcome
        return outcome


ALONE = World()


@contextmanager
def launched_world(device: str = "auto") -> Iterator[World]:
    """Join the other processes, if `torchrun` started this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE
        return
    on_gpu = device != "cpu" and torch.cuda.is_available()
    if on_gpu:
        ranks, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        require(
            ranks <= gpus,
            f"{ranks} processes need a GPU each, but this machine has {gpus}. "
            f"Start {gpus} with --nproc-per-node, or add --device cpu.",
        )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    try:
        yield World(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
