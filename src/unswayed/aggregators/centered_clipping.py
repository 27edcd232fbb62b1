"""Centered Clipping (Karimireddy, He and Jaggi, ICML 2021)."""

from dataclasses import dataclass

import numpy as np

from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Rule, check_radius
from unswayed.core.errors import require


def clipping_factors(lengths: Floats, radius: float) -> Floats:
    """min(1, radius / length), and 1 for a length of 0."""
    return np.divide(radius, lengths, out=np.ones(len(lengths)), where=lengths > radius)


def clipped_step(center: Floats, mean: Floats, factors: Floats) -> Floats:
    """The weights of center + Σ mean_i · factor_i · (point_i − center)."""
    pull = mean.copy()
    pull[:-1] *= factors
    return pull + (1 - pull.sum()) * center


@dataclass(frozen=True)
class CenteredClipping(Rule):
    """v ← v + mean of (m_i − v) · min(1, radius / ‖m_i − v‖), from the previous aggregate v.

    >>> result = CenteredClipping(radius=10)(updates, state=result.state)
    """

    radius: float
    iterations: int = 1
    uses_center = True
    takes_weights = True

    def __post_init__(self) -> None:
        check_radius(self, self.radius)
        require(self.iterations >= 1, "CenteredClipping: iterations must be at least 1.")

    @property
    def uses_distances(self) -> bool:  # type: ignore[override]
        return self.iterations > 1

    def decide(self, points: Points, state: State) -> Decision:
        center, mean = points.center, points.mean()
        for iteration in range(self.iterations):
            lengths = points.distances_from(center) if iteration else points.distances_from_one(-1)
            factors = clipping_factors(lengths, self.radius)
            center = clipped_step(center, mean, factors)
        return Decision(points.located(center), clipped=factors < 1)
