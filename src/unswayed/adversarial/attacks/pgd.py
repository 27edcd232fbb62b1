"""Attacks with a step size that is fixed in advance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unswayed.adversarial.attacks.arena import Arena, Lanes
from unswayed.adversarial.attacks.losses import cross_entropy
from unswayed.adversarial.frozen import frozen
from unswayed.core.errors import require


def check_counts(attack: object, **counts: int) -> None:
    for name, count in counts.items():
        require(
            isinstance(count, int) and count >= 1,
            f"{type(attack).__name__}: {name} must be a whole number of at least 1, not {count}.",
        )


def _step(arena: Arena, lanes: Lanes, gradient: Tensor, size: float) -> None:
    moved = torch.add(lanes.points, arena.threat.ascent(gradient), alpha=size)
    lanes.points = arena.threat.project(lanes.x, moved)


@dataclass(frozen=True)
class PGD:
    """Projected gradient ascent on the cross-entropy (Madry and others, ICLR 2018).

    `step_size` is in the units of epsilon. The default covers 2.5 radii in all. It starts at
    the example itself, because short steps from a random start get less far.
    """

    steps: int = 40
    step_size: float | None = None
    random_start: bool = False

    def __post_init__(self) -> None:
        check_counts(self, steps=self.steps)
        require(
            self.step_size is None or 0 < self.step_size < math.inf,
            f"PGD: step_size must be a finite number above 0, but is {self.step_size}.",
        )

    @property
    def name(self) -> str:
        return f"PGD-{self.steps}"

    def run(self, arena: Arena, examples: Tensor) -> None:
        lanes, threat = arena.lanes(examples), arena.threat
        lanes.points = threat.sample(lanes.x, arena.generator) if self.random_start else lanes.x
        size = self.step_size or threat.epsilon * min(2.5 / self.steps, 1)
        for _ in range(self.steps):
            logits, _, gradient = arena.gradient(lanes, lanes.points, cross_entropy)
            going = arena.observe(lanes, lanes.points, logits)
            _step(arena, lanes, gradient, size)
            if not lanes.keep(going):
                return
        arena.observe(lanes, lanes.points, arena.logits(lanes.points))


@dataclass(frozen=True)
class FGSM:
    """One step of the whole radius (Goodfellow, Shlens and Szegedy, ICLR 2015). A weak attack."""

    name = "FGSM"

    def run(self, arena: Arena, examples: Tensor) -> None:
        PGD(steps=1).run(arena, examples)


@dataclass(frozen=True)
class Transfer:
    """Follows another model's gradients, and tries every step's point on the model under test."""

    source: nn.Module
    steps: int = 50
    name = "Transfer"

    def __post_init__(self) -> None:
        check_counts(self, steps=self.steps)

    def run(self, arena: Arena, examples: Tensor) -> None:
        lanes = arena.lanes(examples)
        lanes.points = arena.threat.sample(lanes.x, arena.generator)
        with frozen(self.source, lanes.x, "auto") as source:
            for step in range(self.steps):
                _, _, gradient = arena.gradient(lanes, lanes.points, cross_entropy, source)
                _step(arena, lanes, gradient, arena.threat.epsilon * (1 - step / self.steps))
                if not lanes.keep(arena.observe(lanes, lanes.points, arena.logits(lanes.points))):
                    return
