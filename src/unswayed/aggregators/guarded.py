"""The default rule."""

import math
from dataclasses import dataclass

import numpy as np

from unswayed.aggregators.basis import Mask
from unswayed.aggregators.centered_clipping import clipped_step, clipping_factors
from unswayed.aggregators.geometric_median import weiszfeld
from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Decision, Rule, State
from unswayed.aggregators.screening import reach

_SCREEN = 4.0
# A dropped honest client is forgotten, drifts further and stays out. So one that drifts away
# gradually is clipped instead.
_DRIFT = 2.0
_FIRST_ITERATIONS = 6
_LEAST_RADIUS, _MOST_RADIUS = 0.25, 1.5
# Poison makes gradients grow. A radius that followed them would admit more poison.
_GROWTH = 1.0005
# The aggregate's length, as a share of what independent updates would give.
_ACCORD, _CONFLICT, _DRIVEN, _STALEMATE = 1.5, 0.5, 0.35, 0.05
_DRIVEN_SHRINK, _STALEMATE_SHRINK = 0.98, 0.99


@dataclass(frozen=True)
class GuardedScreening(Rule):
    """Screening with a radius of its own choosing, then clipping that liars cannot loosen.

    1. Screen. A client's reach is the radius of the least ball around it that holds a majority.
       It is dropped if that is over 4 times the median reach, and over twice the largest reach
       that was kept in the last round.
    2. Clip. Take each update's offset from the previous aggregate (at first, from the geometric
       median). Its crowd k is the sum of its positive cosines with all kept offsets, its own
       included. Shorten it to at most τ / √k.
    3. Add the mean of the offsets to the previous aggregate.

    τ stays between 0.25 and 1.5 times the median of √k · length. It is at the top while most
    updates point one way, and otherwise barely rises. It falls while the updates cancel, and while
    a minority drives the aggregate.

    However they collude, any f clients together move the result by at most √f · τ / (number kept),
    where plain clipping allows f · τ. If nobody is dropped or clipped, the result is the mean.

    >>> result = GuardedScreening()(updates)
    >>> result = GuardedScreening()(next_updates, state=result.state)
    """

    uses_center = True
    takes_weights = True

    def decide(self, points: Points, state: State) -> Decision:
        reaches = reach(points, points.count // 2 + 1)
        kept = reaches <= max(_SCREEN * _median(reaches), _DRIFT * state.memory.get("reach", 0))
        first = state.center is None
        center = (
            weiszfeld(points, _FIRST_ITERATIONS, _median(reaches) / 100) if first else points.center
        )
        gram = points.gram_around(center)
        lengths = np.sqrt(np.maximum(gram.diagonal(), 0))
        crowded = lengths * np.sqrt(_crowds(gram, lengths, kept))
        mean, typical = points.mean(kept), _median(crowded)
        radius = _bounded(state.memory.get("radius") or math.inf, typical)
        if not first and typical:
            trial = clipped_step(center, mean, clipping_factors(crowded, radius))
            radius = _bounded(_adjusted(radius, points, trial, lengths, crowded), typical)
        factors = clipping_factors(crowded, radius)
        return Decision(
            points.located(clipped_step(center, mean, factors)),
            kept,
            factors < 1,
            why_dropped="far from the majority",
            why_clipped="a longer pull than most, alone or in a crowd",
            # Offsets from a centre fitted to these very points run short, so theirs is not kept.
            memory={"radius": 0.0 if first else radius, "reach": float(reaches[kept].max())},
        )


def _median(values: Floats) -> float:
    """The upper median, which a minority can push neither above nor below all the others."""
    return float(np.sort(values)[len(values) // 2])


def _crowds(gram: Floats, lengths: Floats, kept: Mask) -> Floats:
    scales = np.where(lengths > 0, lengths, np.inf)
    return np.maximum(np.maximum(gram / scales / scales[:, None], 0) @ kept, 1)


def _bounded(radius: float, typical: float) -> float:
    return min(max(radius, _LEAST_RADIUS * typical), _MOST_RADIUS * typical)


def _adjusted(
    radius: float, points: Points, trial: Floats, lengths: Floats, crowded: Floats
) -> float:
    """A new radius, judged by the aggregate `trial` that the old one would give."""
    along = points.gram @ trial
    squared = max(float(along @ trial), 0)
    size = math.sqrt(squared * points.count) / _median(lengths)
    # How far along the aggregate most updates reach. Liars alone can lengthen it, but not this.
    backing = -_median(-along[:-1]) / squared if squared else 0
    if size * min(backing, 1) > _ACCORD:
        return math.inf
    if _median(crowded) > radius:
        radius *= _GROWTH
    if size > _DRIVEN and backing < 0.5:
        radius *= _DRIVEN_SHRINK
    # Liars who stay within the radius can cancel the honest clients' sum, and so stop training.
    if size < _CONFLICT:
        radius = min(radius, float(np.sort(crowded)[3 * len(crowded) // 4]))
    if size < _STALEMATE:
        radius *= _STALEMATE_SHRINK
    return radius
