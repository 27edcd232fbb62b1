"""Min-Max and Min-Sum (Shejwalkar and Houmansadr, NDSS 2021): as far as an honest client goes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from unswayed.aggregators.basis import Basis
from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.points import Points
from unswayed.poisons.base import Knowledge, Memory, Poison


class _WithinHonestDistances(Poison, ABC):
    """Sends μ + γp with p = −σ. Squared distances are quadratic in γ, so γ has a closed form."""

    trains = False

    @abstractmethod
    def farthest(self, between: Floats, from_mean: Floats, along: Floats) -> float:
        """The largest distance from μ along p, given the honest clients' squared distances from
        each other and from μ, and their offsets from μ along p.
        """

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        points = Points(Basis(known.honest, -known.deviation))
        length = np.sqrt(points.gram[-1, -1])
        if not 0 < length < np.inf:
            return known.mean, memory
        along = (points.gram[-1, :-1] - points.gram[-1, :-1].mean()) / length
        from_mean = points.distances_from(points.mean()) ** 2
        distance = self.farthest(points.squared_distances, from_mean, along)
        return known.mean - distance / length * known.deviation, memory


@dataclass(frozen=True)
class MinMax(_WithinHonestDistances):
    """No further from any honest client than the two furthest are from each other."""

    def farthest(self, between: Floats, from_mean: Floats, along: Floats) -> float:
        return float(np.min(along + np.sqrt(np.maximum(along**2 + between.max() - from_mean, 0))))


@dataclass(frozen=True)
class MinSum(_WithinHonestDistances):
    """A summed squared distance to the honest clients no larger than one of their own."""

    def farthest(self, between: Floats, from_mean: Floats, along: Floats) -> float:
        return float(np.sqrt(from_mean.max()))
