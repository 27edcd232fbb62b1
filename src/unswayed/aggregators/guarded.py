"""The default rule."""

import math
from dataclasses import dataclass

import numpy as np

from unswayed.aggregators.centered_clipping import clipped_step, clipping_factors
from unswayed.aggregators.geometric_median import weiszfeld
from unswayed.aggregators.points import Floats, Mask, Points
from unswayed.aggregators.rule import Decision, Rule, State
from unswayed.aggregators.screening import reach

_SCREEN = 4.0
# A dropped honest client is forgotten, drifts further and stays out. So one that drifts away
# gradually is clipped instead.
_DRIFT = 2.0
_LEAST_RADIUS, _MOST_RADIUS = 0.25, 1.5
# Poison makes gradients grow. A radius that followed them would admit more poison.
_GROWTH = 1.0005
# Levels of `_agreement`.
_ACCORD, _CONFLICT, _STALEMATE = 1.0, 0.5, 0.05
_STALEMATE_SHRINK = 0.99
_FIRST_ITERATIONS = 6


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

    τ is 1.5 times the median of √k · length for as long as the updates agree. Once they do not, it
    can fall with that median but barely rise. While they largely cancel it is at most their upper
    quartile, and while they cancel entirely it shrinks by 1% a round, to 0.25 times the median.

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
        agreement = math.inf if first else _agreement(points, lengths)
        radius = _radius(crowded, state.memory.get("radius", 0), agreement)
        factors = clipping_factors(crowded, radius)
        return Decision(
            points.located(clipped_step(center, points.mean(kept), factors)),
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


def _agreement(points: Points, lengths: Floats) -> float:
    """The previous aggregate's length, as a share of what independent updates would give.

    Liars can lengthen it by themselves, so it is no accord unless most updates point along it.
    """
    along, squared = points.gram[-1, :-1], points.gram[-1, -1]
    independent = _median(lengths) / math.sqrt(points.count)
    agreement = math.sqrt(squared) / independent if independent else math.inf
    return agreement if -_median(-along) > squared / 2 else min(agreement, _ACCORD)


def _radius(crowded: Floats, before: float, agreement: float) -> float:
    typical = _median(crowded)
    if not before or agreement > _ACCORD:
        before = _MOST_RADIUS * typical
    radius = before * _GROWTH if typical > before else before
    # Liars who stay within the radius can cancel the honest clients' sum, and so stop training.
    if agreement < _CONFLICT:
        radius = min(radius, float(np.sort(crowded)[3 * len(crowded) // 4]))
    if agreement < _STALEMATE:
        radius *= _STALEMATE_SHRINK
    return min(max(radius, _LEAST_RADIUS * typical), _MOST_RADIUS * typical)
