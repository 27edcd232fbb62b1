"""What liars know, and what a poison must say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from unswayed.aggregators import Rule, State
from unswayed.aggregators.kernels import Floats
from unswayed.core.objective import Objective

Memory = Mapping[str, Tensor]
"""What a poison carries from one round to the next."""


@dataclass(frozen=True)
class Knowledge:
    """Liars know everything about the round. They must change none of it.

    Attributes:
        honest: The honest clients' updates, one in each row.
        liars: How many rows to forge.
        own: The liars' own momenta, for a poison that `trains`.
        rule: The server's rule, and `state` its state before this round.
        shares: The operator's weight for each client, the liars last.
        weights: The model's trainable weights.
    """

    honest: Tensor
    liars: int
    own: Tensor
    rule: Rule
    state: State
    generator: torch.Generator
    shares: Floats | None = None
    weights: Sequence[Tensor] = ()

    @cached_property
    def mean(self) -> Tensor:
        return self.honest.new_full((len(self.honest),), 1 / len(self.honest)) @ self.honest

    @cached_property
    def deviation(self) -> Tensor:
        """The honest standard deviation of each coordinate."""
        if self.honest.is_cuda:
            return self.honest.std(0, correction=int(len(self.honest) > 1))
        # On a CPU, row by row is several times faster.
        squares = torch.zeros_like(self.mean)
        for row in self.honest:
            offset = row - self.mean
            squares.addcmul_(offset, offset)
        return squares.div_(max(len(self.honest) - 1, 1)).sqrt_()


class Poison:
    """What Byzantine clients do. This base class tells no lie; override what the poison changes."""

    trains: ClassVar[bool] = True
    """Whether the liars keep momenta of their own, computed on all of the training data."""

    def objective(self, honest: Objective, classes: int, outnumbered: float) -> Objective:
        """The loss that the liars train on. `outnumbered` is honest clients for each liar."""
        return honest

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        """One row for each liar, or one that all of them send, and the memory for next round."""
        return known.own, memory
