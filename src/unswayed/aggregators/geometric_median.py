"""The geometric median, as in Pillutla, Kakade and Harchaoui (2022)."""

from dataclasses import dataclass

import numpy as np

from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Rule
from unswayed.aggregators.screening import reach
from unswayed.core.errors import require


@dataclass(frozen=True)
class GeometricMedian(Rule):
    """The point with the least summed distance to the updates.

    Each Weiszfeld iteration takes the mean with weights 1 / max(smoothing, distance). They start
    from the mean of the tightest majority, which a huge update cannot drag away, and stop early
    once the weights settle.
    """

    iterations: int = 100
    smoothing: float = 1e-8
    takes_weights = True

    def __post_init__(self) -> None:
        require(
            self.iterations >= 1 and self.smoothing > 0,
            "GeometricMedian: iterations must be at least 1, and smoothing above 0.",
        )

    def decide(self, points: Points, state: State) -> Decision:
        return Decision(points.located(weiszfeld(points, self.iterations, self.smoothing)))


def weiszfeld(points: Points, iterations: int, smoothing: float) -> Floats:
    """The geometric median's weights."""
    reaches = reach(points, points.count // 2 + 1)
    weights = points.mean(np.sqrt(points.squared_distances[reaches.argmin()]) <= reaches.min())
    for _ in range(iterations if smoothing else 0):
        before = weights
        weights = points.mean(1 / np.maximum(points.distances_from(weights), smoothing))
        if (change := weights - before).dot(change) < 1e-14:
            break
    return weights
