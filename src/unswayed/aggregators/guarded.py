"""The default rule."""

from dataclasses import dataclass

import numpy as np

from unswayed.aggregators.centered_clipping import clipped_step, clipping_factors
from unswayed.aggregators.points import Floats, Mask, Points
from unswayed.aggregators.rule import Decision, Rule, State
from unswayed.aggregators.screening import reach

_SCREEN = 4.0
_SCREEN_GROWTH = 2.0
_FIRST_RADIUS, _LEAST_RADIUS, _MOST_RADIUS = 1.1, 0.5, 1.5
_RADIUS_GROWTH = 1.001


@dataclass(frozen=True)
class GuardedScreening(Rule):
    uses_center = True
    takes_weights = True

    def decide(self, points: Points, state: State) -> Decision:
        majority = points.count // 2 + 1
        needed = reach(points, majority)
        limit = _SCREEN * np.sort(needed)[majority - 1]
        kept = needed <= max(limit, _SCREEN_GROWTH * state.memory.get("reach", 0.0))
        mean = points.mean(kept)
        center = mean if state.center is None else points.center
        lengths = _crowded_lengths(points.gram_around(center), kept)
        typical = np.sort(lengths)[majority - 1]
        radius = _RADIUS_GROWTH * state.memory.get("radius", _FIRST_RADIUS * typical)
        radius = min(max(radius, _LEAST_RADIUS * typical), _MOST_RADIUS * typical)
        factors = clipping_factors(lengths, radius)
        return Decision(
            points.located(clipped_step(center, mean, factors)),
            kept,
            factors < 1,
            memory={"radius": float(radius), "reach": float(needed[kept].max())},
        )


def _crowded_lengths(gram: Floats, kept: Mask) -> Floats:
    lengths = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    cosines = np.clip(gram / lengths / lengths[:, None], 0, 1)
    return lengths * np.sqrt(np.maximum(cosines @ kept, 1))
