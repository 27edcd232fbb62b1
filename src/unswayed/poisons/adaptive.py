"""Poisons that search, each round, for the most that the real rule will let through."""

from dataclasses import dataclass

from torch import Tensor

from unswayed.core.errors import require
from unswayed.poisons.base import Knowledge, Memory, Poison
from unswayed.poisons.probe import Probe


@dataclass(frozen=True)
class AdaptiveIPM(Poison):
    """Shifts the aggregate as far as it can along −μ, against the honest clients' progress."""

    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        return Probe(known, -known.mean).best(), memory


@dataclass(frozen=True)
class AdaptiveALIE(Poison):
    """Shifts the aggregate as far as it can along −σ, where the honest clients disagree."""

    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        return Probe(known, -known.deviation).best(), memory


@dataclass(frozen=True)
class SlowIPM(Poison):
    """Adaptive IPM against a running mean of μ, so that the liars change as slowly as honest
    clients do and waste nothing on noise.
    """

    rounds: int = 20
    trains = False

    def __post_init__(self) -> None:
        require(self.rounds >= 1, f"SlowIPM: rounds must be at least 1, but is {self.rounds}.")

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        trend = memory.get("trend", known.mean).to(known.mean).lerp(known.mean, 1 / self.rounds)
        return Probe(known, -trend).best(), {"trend": trend}


@dataclass(frozen=True)
class Cancel(Poison):
    """Shifts the aggregate against one honest client, so that what only it knows is unlearnt and
    its growing update looks like the outlier.
    """

    victim: int = 0
    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        victim = known.honest[self.victim % len(known.honest)]
        return Probe(known, known.mean - victim).best(), memory
