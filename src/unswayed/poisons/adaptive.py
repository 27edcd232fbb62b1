"""Poisons that search, each round, for the most that the real rule will let through."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from unswayed.core.errors import require
from unswayed.core.flat import flatten
from unswayed.core.names import require_name
from unswayed.poisons.base import Knowledge, Memory, Poison
from unswayed.poisons.probe import Probe


class _Aimed(Poison, ABC):
    trains = False

    @abstractmethod
    def direction(self, known: Knowledge) -> Tensor: ...

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        return Probe(known, self.direction(known)).best(), memory


@dataclass(frozen=True)
class AdaptiveIPM(_Aimed):
    """Shifts the aggregate as far as it can along −μ, against the honest clients' progress."""

    def direction(self, known: Knowledge) -> Tensor:
        return -known.mean


@dataclass(frozen=True)
class AdaptiveALIE(_Aimed):
    """Shifts the aggregate as far as it can along −σ, where the honest clients disagree."""

    def direction(self, known: Knowledge) -> Tensor:
        return -known.deviation


@dataclass(frozen=True)
class Cancel(_Aimed):
    """Shifts the aggregate against one honest client, so that what only it knows is unlearnt and
    its growing update looks like the outlier.
    """

    victim: int = 0

    def direction(self, known: Knowledge) -> Tensor:
        return known.mean - known.honest[self.victim % len(known.honest)]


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


_AIMS: dict[str, _Aimed] = {"ipm": AdaptiveIPM(), "alie": AdaptiveALIE(), "cancel": Cancel()}


@dataclass(frozen=True)
class Sidestep(Poison):
    """Aims as adaptive "ipm", "alie" or "cancel" does, but at a right angle to the way that the
    model has moved over the last `rounds` or so. The liars then never seem to lead it, and spend
    nothing on harm that is already done.
    """

    aim: str = "ipm"
    rounds: int = 100
    trains = False

    def __post_init__(self) -> None:
        require_name("aim", self.aim, _AIMS)
        require(self.rounds >= 2, f"Sidestep: rounds must be at least 2, but is {self.rounds}.")

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        require(known.weights, "Sidestep follows the model. Give Knowledge its weights.")
        direction = _AIMS[self.aim].direction(known)
        now = flatten(known.weights).to(direction)
        past = memory.get("past", now).to(now).lerp(now, 1 / self.rounds)
        moved = torch.nn.functional.normalize(now - past, dim=0)
        return Probe(known, direction - (direction @ moved) * moved).best(), {"past": past}
