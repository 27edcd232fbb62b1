"""The batch for any step of a run, as a function of the seed and the step alone."""

import math

import torch
from torch import Tensor

from unswayed.core.examples import Examples
from unswayed.core.objective import UNLABELED
from unswayed.core.seeding import stream


class Shuffled:
    """Passes over the examples in a new order each time, in batches of nearly equal size."""

    def __init__(self, examples: Examples, batch_size: int, seed: int, purpose: str) -> None:
        self.examples, self.seed, self.purpose = examples, seed, purpose
        self.per_epoch = math.ceil(len(examples) / batch_size)
        self._epoch = -1
        self._batches: tuple[Tensor, ...] = ()

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            generator = stream(self.seed, epoch, self.purpose)
            order = torch.randperm(len(self.examples), generator=generator)
            self._epoch, self._batches = epoch, order.tensor_split(self.per_epoch)
        return self.examples.take(self._batches[position])


class Batches:
    """Labelled batches, each joined by `ratio` times as many unlabelled examples if any exist."""

    def __init__(
        self,
        labeled: Examples,
        batch_size: int,
        seed: int,
        unlabeled: Examples | None = None,
        ratio: float = 1.0,
    ) -> None:
        self.labeled = Shuffled(labeled, batch_size, seed, "labeled")
        self.per_epoch = self.labeled.per_epoch
        size = math.ceil(batch_size * ratio)
        self.unlabeled = Shuffled(unlabeled, size, seed, "unlabeled") if unlabeled else None

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        x, y = self.labeled[step]
        if self.unlabeled is None:
            return x, y
        more, _ = self.unlabeled[step]
        return torch.cat([x, more.to(x)]), torch.cat([y, y.new_full((len(more),), UNLABELED)])
