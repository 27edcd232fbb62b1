"""The targeted Fast Adaptive Boundary attack (Croce and Hein, ICML 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unswayed.adversarial.attacks.apgd import full_batches
from unswayed.adversarial.attacks.arena import Arena, Lanes
from unswayed.adversarial.attacks.losses import targeted_margin
from unswayed.adversarial.attacks.pgd import check_counts
from unswayed.adversarial.threats import Linf, Threat, per_example

_MOST_BIAS = 0.1
_OVERSHOOT = 1.05
_RETREAT = 0.9
_NEWTON_STEPS = 8


def shortest_move(threat: Threat, points: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
    """The shortest move within the bounds that raises a linear function by `gain`.

    Each feature moves at its rate until it meets a bound. The gain is concave and piecewise
    linear in the time moved, so Newton's method climbs to that time from below.
    """
    gradient = threat.to_data_units(gradient.nan_to_num()) * per_example(gain.sign(), points)
    slope = gradient.abs()
    rate = slope.sign() if isinstance(threat, Linf) else slope
    room = torch.full_like(points, torch.finfo(points.dtype).max)
    if threat.bounds is not None:
        low, high = threat.bounds
        room = threat.to_threat_units(torch.where(gradient > 0, high - points, points - low))
    time = torch.zeros_like(gain)
    for _ in range(_NEWTON_STEPS):
        wanted = per_example(time, points) * rate
        short = gain.abs() - (slope * torch.minimum(wanted, room)).flatten(1).sum(1)
        pace = (slope * rate * (wanted < room)).flatten(1).sum(1)
        time = time + torch.where(pace > 0, short / pace, 0).nan_to_num()
    moved = torch.minimum(per_example(time, points) * rate, room)
    return threat.to_data_units(gradient.sign() * moved).nan_to_num()


@dataclass(frozen=True)
class FAB:
    """Walks along the linearised boundary with each target class, towards the example."""

    steps: int = 100
    targets: int = 9
    name = "FAB"

    def __post_init__(self) -> None:
        check_counts(self, steps=self.steps, targets=self.targets)

    def run(self, arena: Arena, examples: Tensor) -> None:
        for lanes in full_batches(arena, examples, arena.rivals(examples, self.targets)):
            self._search(arena, lanes)

    def _search(self, arena: Arena, lanes: Lanes) -> None:
        threat = arena.threat
        lanes.points = lanes.x
        for _ in range(self.steps):
            _, value, gradient = arena.gradient(lanes, lanes.points, targeted_margin)
            at_example = value + (gradient * (lanes.x - lanes.points)).flatten(1).sum(1)
            near = shortest_move(threat, lanes.points, gradient, -value)
            home = shortest_move(threat, lanes.x, gradient, -at_example)
            near_size, home_size = (threat.size(threat.to_threat_units(m)) for m in (near, home))
            bias = (near_size / (near_size + home_size + 1e-12)).clamp(max=_MOST_BIAS)
            points = (lanes.points + _OVERSHOOT * near).lerp(
                lanes.x + _OVERSHOOT * home, per_example(bias, near)
            )
            points = threat.clip(points.nan_to_num())
            logits = arena.logits(points)
            inside = threat.distance(lanes.x, points) <= threat.epsilon
            # The walk leaves the threat set, and what it finds out there counts for nothing.
            counted = torch.where(inside[:, None], logits, arena.clean_logits[lanes.owner])
            going = arena.observe(lanes, points, counted)
            crossed = per_example(logits.argmax(1) != lanes.y, points)
            lanes.points = torch.where(crossed, lanes.x.lerp(points, _RETREAT), points)
            if not lanes.keep(going):
                return
