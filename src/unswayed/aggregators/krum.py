"""Krum (Blanchard, El Mhamdi, Guerraoui and Stainer, NeurIPS 2017) and the rules built on it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from unswayed.aggregators.coordinatewise import mean_around_median
from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Tolerant, selected
from unswayed.core.errors import require


def krum_scores(squared_distances: Floats, liars: int) -> Floats:
    """Each point's summed squared distance to its n − f − 2 nearest others (at least one)."""
    others = max(len(squared_distances) - liars - 2, 1)
    return np.add.reduce(np.sort(squared_distances)[:, : others + 1], 1)


@dataclass(frozen=True)
class Krum(Tolerant):
    """The one update whose n − f − 2 nearest others are closest, by summed squared distance."""

    tolerate: int
    needs = (2, 3)

    def decide(self, points: Points, state: State) -> Decision:
        return selected(points, krum_scores(points.squared_distances, self.liars(points)).argmin())


@dataclass(frozen=True)
class MultiKrum(Tolerant):
    """The mean of the `keep` updates with the best Krum scores; n − f of them by default."""

    tolerate: int
    keep: int | None = None
    needs = (2, 3)

    def check(self, clients: int) -> None:
        super().check(clients)
        require(
            self.keep is None or 1 <= self.keep <= clients - self.tolerate,
            f"MultiKrum: keep must be from 1 to n − tolerate = {clients - self.tolerate}, "
            f"but is {self.keep}.",
        )

    def decide(self, points: Points, state: State) -> Decision:
        liars = self.liars(points)
        ranked = krum_scores(points.squared_distances, liars).argsort(kind="stable")
        return selected(points, ranked[: self.keep or points.count - liars])


@dataclass(frozen=True)
class Bulyan(Tolerant):
    """Picks n − 2f updates by repeated Krum, then averages each coordinate's n − 4f values
    nearest their median (El Mhamdi, Guerraoui and Rouault, ICML 2018).
    """

    tolerate: int
    needs = (4, 3)

    def decide(self, points: Points, state: State) -> Decision:
        liars = self.liars(points)
        remaining, chosen = list(range(points.count)), []
        for _ in range(points.count - 2 * liars):
            distances = points.squared_distances[np.ix_(remaining, remaining)]
            chosen.append(remaining.pop(krum_scores(distances, liars).argmin()))
        rows, size = torch.tensor(chosen), max(points.count - 4 * liars, 1)
        value = points.by_coordinate(lambda block: mean_around_median(block[rows], size))
        return replace(selected(points, chosen), value=value)
