"""The default rule."""

import math
from dataclasses import dataclass

import numpy as np

from unswayed.aggregators.basis import Mask
from unswayed.aggregators.centered_clipping import clipped_step, clipping_factors
from unswayed.aggregators.geometric_median import weiszfeld
from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.outcome import Decision, State
from unswayed.aggregators.points import Points
from unswayed.aggregators.rule import Rule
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
_ACCORD, _CONFLICT, _STALEMATE = 1.5, 0.5, 0.05
_STALEMATE_SHRINK = 0.99
# How much harder one may pull along the trail than the median client, or than chance would.
_LEAD, _CHANCE = 4.0, 5.0
_TOO_LONG = "a longer pull than most, alone or in a crowd"
_LEADING = "leading the model on, where most do not follow"


@dataclass(frozen=True)
class GuardedScreening(Rule):
    """Screening with a radius of its own choosing, then clipping that liars cannot loosen.

    1. Screen. A client's reach is the radius of the least ball around it that holds a majority.
       It is dropped if that is over 4 times the median reach, and over twice the largest reach
       that was kept in the last round.
    2. Clip. Take each update's offset from the previous aggregate (at first, from the geometric
       median). Shorten it to at most τ / √k, where its crowd k counts the offsets that point its
       way, its own included.
    3. Rein in. Shorten any offset that pulls along the trail, the mean of the last 50 or so
       aggregates, over 4 times as hard as the median one pulls either way.
    4. Add the mean of the offsets to the previous aggregate.

    τ stays between 0.25 and 1.5 times the median of √k · length. It is at the top while most
    updates point one way, otherwise barely rises, and falls while the updates cancel.

    However they collude, any f clients together move the result by at most √f · τ / (number kept),
    where plain clipping allows f · τ. If nobody is dropped or clipped, the result is the mean.

    >>> result = GuardedScreening()(updates)
    >>> result = GuardedScreening()(next_updates, state=result.state)
    """

    uses_center = True
    trail_rounds = 50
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
        agreement = _agreement(gram, lengths, kept)
        crowded = lengths * np.sqrt(agreement.sum(1))
        mean, typical = points.mean(kept), _median(crowded)
        radius = _bounded(state.memory.get("radius") or math.inf, typical)
        if not first and typical:
            trial = clipped_step(center, mean, clipping_factors(crowded, radius))
            radius = _bounded(_adjusted(radius, points, trial, lengths, crowded), typical)
        factors = _within_crowds(lengths, agreement, clipping_factors(crowded, radius), radius)
        if points.count <= 2:  # Neither can outvote the other, so clipping would only add lag.
            factors = np.ones(points.count)
        reins = _reins(points, factors, lengths)
        return Decision(
            points.located(clipped_step(center, mean, factors * reins)),
            kept,
            factors * reins < 1,
            why_dropped="far from the majority",
            why_clipped=[_LEADING if leads else _TOO_LONG for leads in (reins < factors).tolist()],
            # Offsets from a centre fitted to these very points run short, so theirs is not kept.
            memory={"radius": 0.0 if first else radius, "reach": float(reaches[kept].max())},
        )


def _median(values: Floats) -> float:
    """The upper median, which a minority can push neither above nor below all the others."""
    return float(np.sort(values)[len(values) // 2])


def _agreement(gram: Floats, lengths: Floats, kept: Mask) -> Floats:
    """Each offset's positive cosine with each kept one, and 1 with itself."""
    scales = np.where(lengths > 0, lengths, np.inf)
    cosines = np.maximum(gram / scales / scales[:, None], 0) * kept
    cosines.flat[:: len(cosines) + 1] = 1
    return cosines


def _within_crowds(lengths: Floats, agreement: Floats, guess: Floats, radius: float) -> Floats:
    """Clipping factors for crowds in which each member counts by how hard it pulls."""
    pulls = lengths * guess
    crowds = np.divide(agreement @ pulls, pulls, out=np.ones_like(pulls), where=pulls > 0)
    return clipping_factors(lengths * np.sqrt(crowds), radius)


def _reins(points: Points, factors: Floats, lengths: Floats) -> Floats:
    """An honest client that gets its way stops pulling. A liar need not."""
    along = points.along_trail
    pulls = factors * (along[:-1] - along[-1])
    chance = points.basis.trail_entry * _median(factors * lengths)
    return clipping_factors(pulls, max(_LEAD * _median(np.abs(pulls)), _CHANCE * chance))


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
    # Liars who stay within the radius can cancel the honest clients' sum, and so stop training.
    if size < _CONFLICT:
        radius = min(radius, float(np.sort(crowded)[3 * len(crowded) // 4]))
    if size < _STALEMATE:
        radius *= _STALEMATE_SHRINK
    return radius
