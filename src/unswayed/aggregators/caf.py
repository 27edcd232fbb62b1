"""The covariance-bound agnostic filter (Allouah, Guerraoui and Stephan, ICML 2025)."""

import math
from dataclasses import dataclass

import numpy as np

from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Tolerant


@dataclass(frozen=True)
class CAF(Tolerant):
    """Shrinks each update's weight by its squared projection on the top covariance eigenvector,
    while the total weight exceeds n − 2f, and returns the mean with the least top eigenvalue.
    """

    tolerate: int

    def decide(self, points: Points, state: State) -> Decision:
        weights = np.ones(points.count)
        best, least = weights, math.inf
        while weights.sum() > points.count - 2 * self.liars(points):
            (live,) = weights.nonzero()
            mean = points.mean(weights)
            gram, roots = points.gram_around(mean)[live[:, None], live], np.sqrt(mean[live])
            values, vectors = np.linalg.eigh(roots[:, None] * gram * roots)
            if values[-1] < least:
                best, least = weights.copy(), values[-1]
            projections = np.abs(gram.dot(roots * vectors[:, -1]))
            if not (most := projections.max()) > 0:
                break
            weights[live] *= 1 - (projections / most) ** 2
        return Decision(points.located(points.mean(best)), best > 0, why_dropped="filtered out")
