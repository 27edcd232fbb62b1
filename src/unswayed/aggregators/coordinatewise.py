"""Rules that treat each coordinate alone. They keep every finite client."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Rule, Tolerant
from unswayed.aggregators.sorting import mean_of_rows, sort_columns, sorted_median


@dataclass(frozen=True)
class Median(Rule):
    """The median of each coordinate (Yin, Chen, Ramchandran and Bartlett, ICML 2018)."""

    uses_distances = False

    def decide(self, points: Points, state: State) -> Decision:
        return Decision(points.by_coordinate(lambda block: sorted_median(sort_columns(block))))


@dataclass(frozen=True)
class TrimmedMean(Tolerant):
    """Each coordinate's mean without its `tolerate` least and greatest values (Yin and others)."""

    tolerate: int
    uses_distances = False

    def decide(self, points: Points, state: State) -> Decision:
        middle = slice(self.liars(points), points.count - self.liars(points))
        return Decision(points.by_coordinate(lambda b: mean_of_rows(sort_columns(b)[middle])))


@dataclass(frozen=True)
class MeaMed(Tolerant):
    """Each coordinate's mean of the n − f values nearest its median (Xie, Koyejo, Gupta, 2018)."""

    tolerate: int
    uses_distances = False

    def decide(self, points: Points, state: State) -> Decision:
        size = points.count - self.liars(points)
        return Decision(points.by_coordinate(lambda block: mean_around_median(block, size)))


def mean_around_median(block: Tensor, size: int) -> Tensor:
    """For each column, the mean of the `size` values nearest its median."""
    ordered = sort_columns(block)
    median = sorted_median(ordered)
    # The nearest values are a run in sorted order, which holds one of each `size`-spaced chain.
    nearest = ordered[:size].clone()
    for start in range(size, len(ordered), size):
        rivals = ordered[start : start + size]
        held = nearest[: len(rivals)]
        held.copy_(torch.where(rivals - median < median - held, rivals, held))
    return mean_of_rows(nearest)
