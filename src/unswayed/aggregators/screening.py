"""Momentum Screening (Murata, Niwa, Fukami and Tyou, ICLR 2024)."""

import math
from dataclasses import dataclass

import numpy as np

from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Rule, check_radius, nobody


def reach(points: Points, neighbors: int) -> Floats:
    """For each point, the least radius whose ball holds this many points, its own included."""
    if neighbors > points.count:
        return np.full(points.count, np.inf)
    return np.sqrt(np.partition(points.squared_distances, neighbors - 1, axis=1)[:, neighbors - 1])


@dataclass(frozen=True)
class Screening(Rule):
    """The mean of the clients that have at least n/2 updates, their own included, within `radius`.

    If every honest pair lies within the radius τ, all honest clients are kept and the result is
    within 2τδ of their mean, where δ is the share of liars. A radius that is too small drops
    honest clients, and one that is too large admits poison; `GuardedScreening` needs none.

    >>> Screening(radius=2.0)(updates).kept
    """

    radius: float
    takes_weights = True

    def __post_init__(self) -> None:
        check_radius(self, self.radius)

    def decide(self, points: Points, state: State) -> Decision:
        needed = reach(points, math.ceil((points.count + len(points.dropped)) / 2))
        kept = (needed <= self.radius) & np.isfinite(needed)
        why = "too few neighbours within the radius"
        if kept.any():
            return Decision(points.located(points.mean(kept)), kept, why_dropped=why)
        problem = (
            f"No client passed the screen at radius {self.radius:g}. The first would pass at "
            f"{needed.min():.4g} and half at {np.median(needed):.4g}. "
            "Raise the radius, or use the default rule, which needs none."
        )
        if np.isinf(needed.min()):
            problem = "No client passed the screen: most updates were malformed or not finite."
        return nobody(points, problem, why)
