"""Poisons aimed at what a rule remembers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unswayed.core.errors import require
from unswayed.poisons.base import Knowledge, Memory, Poison
from unswayed.poisons.probe import Probe


@dataclass(frozen=True)
class _Alternating(Poison):
    """Prepares the rule for `period` rounds, then runs adaptive IPM for as many, and repeats."""

    period: int = 100
    trains = False

    def __post_init__(self) -> None:
        require(self.period >= 1, f"A poison's period must be at least 1, but is {self.period}.")

    def prepare(self, known: Knowledge) -> Tensor:
        return known.mean

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        if known.state.round // self.period % 2:
            return Probe(known, -known.mean).best(), memory
        return self.prepare(known), memory


@dataclass(frozen=True)
class Squeeze(_Alternating):
    """Sits on the previous aggregate to shrink a self-tuned radius, then strikes."""

    def prepare(self, known: Knowledge) -> Tensor:
        return known.mean if known.state.center is None else known.state.center


@dataclass(frozen=True)
class Inflate(_Alternating):
    """Spreads out, as far as the furthest honest client, to grow a self-tuned radius, then
    strikes.
    """

    def prepare(self, known: Knowledge) -> Tensor:
        noise = torch.randn(known.liars, len(known.mean), generator=known.generator).to(known.mean)
        furthest = (known.honest - known.mean).norm(dim=1).max()
        return known.mean + noise * (furthest / noise.norm(dim=1, keepdim=True))


@dataclass(frozen=True)
class Sleeper(_Alternating):
    """Copies honest clients to earn a good record, then strikes."""

    def prepare(self, known: Knowledge) -> Tensor:
        return known.honest[torch.arange(known.liars) % len(known.honest)]


@dataclass(frozen=True)
class Evict(Poison):
    """Each liar copies one of the clients furthest from the most outlying honest client, so that
    the majority moves away from it and a rule may drop it.
    """

    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        victim = memory.get("victim", (known.honest - known.mean).norm(dim=1).argmax())
        furthest = (known.honest - known.honest[int(victim)]).norm(dim=1).argsort(descending=True)
        return known.honest[furthest[torch.arange(known.liars) % len(furthest)]], {"victim": victim}
