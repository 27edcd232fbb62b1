"""Steps that prepare the updates for another rule. A wrapped rule is a rule."""

import math
from dataclasses import dataclass, replace

import numpy as np

from unswayed.aggregators.centered_clipping import clipping_factors
from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Rule, Tolerant
from unswayed.core.errors import require
from unswayed.core.seeding import derive_seed


class Wrapper(Rule):
    rule: Rule

    def core(self) -> Rule:
        return self.rule.core()

    def check(self, clients: int) -> None:
        require(
            isinstance(self.rule, Rule),
            f"{type(self).__name__} wraps a rule such as Median(), not {self.rule!r}.",
        )
        super().check(clients)
        self.rule.check(self.outputs(clients))

    def outputs(self, clients: int) -> int:
        """How many points the inner rule is given."""
        return clients

    def through(self, matrix: Floats, points: Points, state: State) -> Decision:
        """Run the inner rule on mixtures. A client is kept if a mixture that holds it is."""
        inner = self.rule.decide(points.mixed(matrix), state)
        if inner.kept is None and inner.clipped is None:
            return replace(inner, kept=np.asarray(matrix.any(0)))
        kept = np.ones(len(matrix), dtype=bool) if inner.kept is None else inner.kept
        whole = kept if inner.clipped is None else kept & ~inner.clipped
        used, untouched = (np.asarray(matrix[rows].any(0)) for rows in (kept, whole))
        why = inner.why_clipped if isinstance(inner.why_clipped, str) else "in a clipped mixture"
        return replace(inner, kept=used, clipped=used & ~untouched, why_clipped=why)


@dataclass(frozen=True)
class NearestNeighborMixing(Wrapper, Tolerant):
    """Replaces each update by the mean of its n − f nearest (Allouah and others, AISTATS 2023).

    >>> NearestNeighborMixing(TrimmedMean(tolerate=3), tolerate=3)
    """

    rule: Rule
    tolerate: int

    def decide(self, points: Points, state: State) -> Decision:
        size = points.count - self.liars(points)
        matrix = np.zeros((points.count, points.count))
        matrix[np.arange(points.count)[:, None], points.neighbors()[:, :size]] = 1 / size
        return self.through(matrix, points, state)


@dataclass(frozen=True)
class Bucketing(Wrapper):
    """Shuffles the updates each round and averages groups of `size`
    (Karimireddy, He and Jaggi, ICLR 2022). Pass the state on, or every round shuffles alike.
    """

    rule: Rule
    size: int = 2
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.size >= 1, f"Bucketing: size must be at least 1, but is {self.size}.")

    def outputs(self, clients: int) -> int:
        return math.ceil(clients / self.size)

    def decide(self, points: Points, state: State) -> Decision:
        shuffle = np.random.default_rng(derive_seed(self.seed, state.round, "buckets"))
        bucket = shuffle.permutation(points.count) // self.size
        members = bucket == np.arange(self.outputs(points.count))[:, None]
        return self.through(members / members.sum(1, keepdims=True), points, state)


@dataclass(frozen=True)
class AdaptiveRobustClipping(Wrapper, Tolerant):
    """Clips every update to the (k + 1)-th largest norm, with k = ⌊2 (f / n)(n − f)⌋
    (Allouah and others, ICLR 2025).
    """

    rule: Rule
    tolerate: int

    def decide(self, points: Points, state: State) -> Decision:
        n, f = points.count, self.liars(points)
        norms = points.distances_from(np.zeros(n + 1))
        factors = clipping_factors(norms, np.sort(norms)[n - 1 - 2 * f * (n - f) // n])
        inner = self.rule.decide(points.mixed(np.diag(factors)), state)
        clipped = factors < 1 if inner.clipped is None else inner.clipped | (factors < 1)
        return replace(inner, clipped=clipped)
