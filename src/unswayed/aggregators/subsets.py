"""Rules that average one subset of n − f updates."""

import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Tolerant, nobody, selected
from unswayed.core.errors import require

_ENTRIES_AT_ONCE = 1_000_000


class _BestSubset(Tolerant):
    """Tries every subset, so it refuses sizes that would not finish."""

    most_entries: ClassVar[float]

    @abstractmethod
    def spread(self, squared_distances: Floats) -> Floats:
        """Score each of a stack of subsets from its distance matrix."""

    def check(self, clients: int) -> None:
        super().check(clients)
        subsets = math.comb(clients, self.tolerate)
        limit = max(int(self.most_entries) // (clients - self.tolerate) ** 2, 1)
        require(
            subsets <= limit,
            f"{type(self).__name__} would try about 10^{math.log10(subsets):.0f} subsets for "
            f"{clients} clients and tolerate={self.tolerate}; the limit at this size is "
            f"{limit:,}. Lower tolerate, or use CAF or MultiKrum.",
        )

    def decide(self, points: Points, state: State) -> Decision:
        size = points.count - self.liars(points)
        subsets = itertools.combinations(range(points.count), size)
        best, least = np.arange(size), math.inf
        while batch := list(itertools.islice(subsets, _ENTRIES_AT_ONCE // size**2 + 1)):
            members = np.array(batch)
            spreads = self.spread(points.squared_distances[members[:, :, None], members[:, None]])
            if spreads.min() < least:
                best, least = members[spreads.argmin()], spreads.min()
        return selected(points, best)


@dataclass(frozen=True)
class MDA(_BestSubset):
    """The mean of the n − f updates with the least diameter (El Mhamdi and others, 2018)."""

    tolerate: int
    most_entries = 2e8

    def spread(self, squared_distances: Floats) -> Floats:
        return squared_distances.max(axis=(1, 2))


@dataclass(frozen=True)
class SMEA(_BestSubset):
    """The mean of the n − f updates with the least top covariance eigenvalue
    (Allouah, Guerraoui, Gupta, Pinot and Stephan, ICML 2023).
    """

    tolerate: int
    most_entries = 5e7

    def spread(self, squared_distances: Floats) -> Floats:
        # Centring the distances on both axes gives −2 times the Gram matrix around the mean.
        centered = squared_distances - squared_distances.mean(1, keepdims=True)
        return -np.linalg.eigvalsh(centered - centered.mean(2, keepdims=True))[:, 0]


@dataclass(frozen=True)
class MoNNA(Tolerant):
    """The mean of the n − f updates nearest that of the `trusted` client
    (Farhadkhani and others, ICML 2023).
    """

    tolerate: int
    trusted: int = 0
    uses_distances = False

    def check(self, clients: int) -> None:
        super().check(clients)
        require(
            0 <= self.trusted < clients,
            f"MoNNA: trusted must be from 0 to {clients - 1}, but is {self.trusted}.",
        )

    def decide(self, points: Points, state: State) -> Decision:
        if self.trusted in points.dropped:
            problem = f"MoNNA's trusted client, {self.trusted}, sent no usable update."
            return nobody(points, problem, "no trusted update")
        position = self.trusted - sum(client < self.trusted for client in points.dropped)
        position = min(position, points.count - 1)
        distances = points.distances_from_one(position)
        distances[position] = -1
        nearest = distances.argsort(kind="stable")
        return selected(points, nearest[: points.count - self.liars(points)])
