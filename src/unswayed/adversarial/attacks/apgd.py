"""Auto-PGD (Croce and Hein, ICML 2020)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from unswayed.adversarial.attacks.arena import Arena, Lanes
from unswayed.adversarial.attacks.losses import TARGETED, UNTARGETED, Loss
from unswayed.adversarial.attacks.pgd import check_counts
from unswayed.adversarial.threats import per_example
from unswayed.core.names import require_name

_STEP_SHARE = 0.75
_RISES_NEEDED = 0.75


def checkpoints(steps: int) -> list[int]:
    """The steps at which a stalled search halves its step: 22, 41, 57, … of 100."""
    marks, percent, gap = [], 22, 22
    while percent < 100:
        marks.append(math.ceil(percent * steps / 100))
        gap = max(gap - 3, 6)
        percent += gap
    return sorted(set(marks))


@dataclass(frozen=True)
class APGD:
    """Gradient ascent with momentum, whose step starts at 2ε and halves wherever progress stalls.

    Args:
        loss: "cross-entropy", "margin" or "dlr"; with targets, "margin" or "dlr".
        targets: Attack this many of the nearest wrong classes, each alone. 0 is untargeted.
        restarts: Random starts for each example and target.
    """

    steps: int = 100
    loss: str = "cross-entropy"
    targets: int = 0
    restarts: int = 1

    def __post_init__(self) -> None:
        check_counts(self, steps=self.steps, restarts=self.restarts)
        kind = "targeted loss" if self.targets else "loss"
        require_name(kind, self.loss, TARGETED if self.targets else UNTARGETED)

    @property
    def name(self) -> str:
        return f"APGD ({'targeted ' if self.targets else ''}{self.loss})"

    def run(self, arena: Arena, examples: Tensor) -> None:
        loss = (TARGETED if self.targets else UNTARGETED)[self.loss]
        targets = arena.rivals(examples, self.targets) if self.targets else arena.y[examples, None]
        for lanes in full_batches(arena, examples, targets.repeat(1, self.restarts)):
            self._search(arena, lanes, loss)

    def _search(self, arena: Arena, lanes: Lanes, loss: Loss) -> None:
        threat, marks, last_mark = arena.threat, checkpoints(self.steps), 0
        lanes.points = lanes.previous = lanes.best = threat.sample(lanes.x, arena.generator)
        lanes.best_gradient = torch.zeros_like(lanes.x)
        lanes.size = lanes.x.new_full((len(lanes),), 2 * threat.epsilon)
        lanes.value = lanes.best_value = lanes.marked_value = lanes.size - torch.inf
        lanes.rises = torch.zeros_like(lanes.size)
        lanes.halved = torch.ones_like(lanes.size, dtype=torch.bool)

        def where(rows: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
            return torch.where(per_example(rows, then), then, otherwise)

        for step in range(self.steps):
            logits, value, gradient = arena.gradient(lanes, lanes.points, loss)
            going = arena.observe(lanes, lanes.points, logits)
            if step:
                lanes.rises = lanes.rises + (value > lanes.value)
            better, lanes.value = value > lanes.best_value, value
            lanes.best_value = where(better, value, lanes.best_value)
            lanes.best = where(better, lanes.points, lanes.best)
            lanes.best_gradient = where(better, gradient, lanes.best_gradient)
            if step in marks:
                oscillating = lanes.rises <= _RISES_NEEDED * (step - last_mark)
                stalled = oscillating | (~lanes.halved & (lanes.best_value <= lanes.marked_value))
                lanes.size = where(stalled, lanes.size / 2, lanes.size)
                lanes.points = where(stalled, lanes.best, lanes.points)
                gradient = where(stalled, lanes.best_gradient, gradient)
                lanes.halved, lanes.marked_value = stalled, lanes.best_value
                lanes.rises, last_mark = torch.zeros_like(lanes.rises), step

            size = per_example(lanes.size, lanes.x)
            moved = threat.project(lanes.x, lanes.points.addcmul(size, threat.ascent(gradient)))
            if step:
                coasting = 2 * lanes.points - lanes.previous
                moved = threat.project(lanes.x, coasting.lerp_(moved, _STEP_SHARE))
            lanes.previous, lanes.points = lanes.points, moved
            if not lanes.keep(going):
                return
        arena.observe(lanes, lanes.points, arena.logits(lanes.points))


def full_batches(arena: Arena, examples: Tensor, targets: Tensor) -> Iterator[Lanes]:
    """Lanes for [examples, k] targets: one column at a time, so that an example that falls costs
    no more, unless so few are left that more columns are needed to fill a batch.
    """
    while targets.numel():
        width = -(-arena.batch_size // len(examples))
        yield arena.lanes(examples, targets[:, :width])
        standing = arena.open[examples]
        examples, targets = examples[standing], targets[standing, width:]
