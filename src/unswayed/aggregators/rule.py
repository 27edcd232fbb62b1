"""What every rule shares: reading replies, dropping non-finite ones, and reporting."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from unswayed.aggregators.points import Basis, Floats, Mask, Points
from unswayed.aggregators.replies import read_replies
from unswayed.core.errors import require


class NobodyKeptWarning(UserWarning):
    """A rule kept no client, so its aggregate is zero."""


@dataclass(frozen=True)
class State:
    """What a rule carries from one round to the next. It is never changed in place.

    Attributes:
        round: How many rounds have passed.
        center: The previous aggregate as a flat vector, for rules that use it.
        memory: Any numbers that the rule wants back.
    """

    round: int = 0
    center: Tensor | None = None
    memory: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Aggregate:
    """A rule's answer.

    Attributes:
        value: The aggregate, in the form of one client's update.
        kept: For each client, whether its update was used.
        clipped: For each client, whether its update was shortened first.
        reasons: Why, for each client that was dropped or clipped.
        state: Pass this to the next call.
        problem: If no client was kept, the cause and the fix. `value` is then zero.
    """

    value: Any
    kept: Tensor
    clipped: Tensor
    reasons: Mapping[int, str]
    state: State
    problem: str | None = None


@dataclass(frozen=True)
class Decision:
    """What `Rule.decide` returns.

    Attributes:
        value: Coefficients from `Points.located`, or a tensor from `Points.by_coordinate`.
        kept: For each point, whether it was used; None for all.
        clipped: For each point, whether it was shortened; None for none.
    """

    value: Floats | Tensor
    kept: Mask | None = None
    clipped: Mask | None = None
    why_dropped: str = "not selected"
    why_clipped: str = "beyond the clipping radius"
    memory: Mapping[str, float] = field(default_factory=dict)
    problem: str | None = None


class Rule(ABC):
    """Combines clients' updates into one. A new rule implements `decide`."""

    uses_center: ClassVar[bool] = False
    uses_distances: ClassVar[bool] = True
    takes_weights: ClassVar[bool] = False

    @abstractmethod
    def decide(self, points: Points, state: State) -> Decision:
        """Aggregate finite points, changing nothing: adaptive poisons call this to probe."""

    def check(self, clients: int) -> None:  # noqa: B027
        """Refuse a number of clients for which the rule is not defined."""

    def core(self) -> "Rule":
        """The rule inside any wrappers."""
        return self

    def __call__(
        self,
        updates: Any,
        state: State | None = None,
        *,
        weights: Sequence[float] | None = None,
        like: Any = None,
    ) -> Aggregate:
        """Aggregate one round. The updates are not changed.

        Args:
            updates: An [n, d] tensor or array, or a list of tensors, arrays, lists of arrays or
                state dicts. A malformed or non-finite one is dropped.
            state: The `state` of the previous round's result, or None at first.
            weights: A positive weight for each client, set by the operator.
            like: A correct update. By default the most common form is taken as correct.
        """
        replies = read_replies(updates, like)
        clients, length = len(updates), replies.rows.shape[1]
        self.check(clients)
        shares = None if weights is None else self.check_weights(weights, clients)
        state = _checked(state, length)
        center = None if state.center is None else state.center.to(replies.rows)
        basis = Basis(replies.rows, center)
        senders = np.array(replies.senders, dtype=int)
        reasons = dict(replies.faults)
        if len(senders) and not (finite := basis.finite_rows(self.uses_distances)).all():
            reasons |= dict.fromkeys(senders[~finite].tolist(), "not finite")
            basis, senders = basis.only(finite), senders[finite]

        if len(senders):
            shares = None if shares is None else shares[senders]
            decision = self.decide(Points(basis, None, shares, tuple(reasons)), state)
        else:
            problem = "Every update was malformed or not finite. Try a lower learning rate."
            decision = Decision(replies.rows.new_zeros(length), problem=problem)
        value = decision.value
        value = value if isinstance(value, Tensor) else basis.combine(value)

        kept, clipped = np.zeros((2, clients), dtype=bool)
        kept[senders] = True if decision.kept is None else decision.kept
        clipped[senders] = False if decision.clipped is None else decision.clipped
        clipped &= kept
        reasons |= dict.fromkeys(senders[~kept[senders]].tolist(), decision.why_dropped)
        reasons |= dict.fromkeys(np.flatnonzero(clipped).tolist(), decision.why_clipped)
        if decision.problem:
            warnings.warn(decision.problem, NobodyKeptWarning, stacklevel=2)
            state = State(state.round + 1, state.center, state.memory)
        else:
            # A copy, because callers often scale the value in place.
            center = value.clone() if self.core().uses_center else None
            state = State(state.round + 1, center, decision.memory)
        return Aggregate(
            replies.restore(value, kept.tolist()),
            torch.from_numpy(kept),
            torch.from_numpy(clipped),
            dict(sorted(reasons.items())),
            state,
            decision.problem,
        )

    def check_weights(self, weights: Sequence[float], clients: int) -> Floats:
        require(
            self.takes_weights,
            f"{type(self).__name__} counts every client once and takes no weights. "
            "Use GuardedScreening, Screening, CenteredClipping, GeometricMedian or Mean.",
        )
        shares = np.asarray(weights, dtype=np.float64)
        require(
            shares.shape == (clients,) and np.isfinite(shares).all() and (shares > 0).all(),
            f"weights must be {clients} positive numbers, one for each client, not {weights}.",
        )
        return shares


def _checked(state: State | None, length: int) -> State:
    state = State() if state is None else state
    require(isinstance(state, State), "state must be None, or `.state` of the previous result.")
    require(
        state.center is None or len(state.center) == length,
        f"The state comes from updates of another length than these ({length}). "
        "Pass state=None to start again.",
    )
    return state


def check_radius(rule: Rule, radius: float) -> None:
    require(
        isinstance(radius, int | float) and 0 <= radius <= math.inf,
        f"{type(rule).__name__}: radius must be a number of at least 0, but is {radius!r}.",
    )


class Tolerant(Rule):
    """A rule that is told how many liars to assume."""

    tolerate: int
    # The rule needs n ≥ factor · tolerate + extra clients.
    needs: ClassVar[tuple[int, int]] = (2, 1)

    def __post_init__(self) -> None:
        require(
            isinstance(self.tolerate, int | np.integer) and self.tolerate >= 0,
            f"{type(self).__name__}: tolerate must be a whole number of at least 0, "
            f"but is {self.tolerate!r}.",
        )

    def check(self, clients: int) -> None:
        factor, extra = self.needs
        least = factor * self.tolerate + extra
        require(
            clients >= least,
            f"{type(self).__name__} needs n ≥ {factor}·tolerate + {extra} clients: "
            f"{least} for tolerate={self.tolerate}, but there are {clients}. "
            "Lower tolerate or add clients.",
        )

    def liars(self, points: Points) -> int:
        """How many liars may remain. A client dropped as malformed was one of them."""
        return min(max(self.tolerate - len(points.dropped), 0), (points.count - 1) // 2)


def selected(points: Points, chosen: Any) -> Decision:
    """The plain mean of the points with these indices."""
    kept = np.zeros(points.count, dtype=bool)
    kept[chosen] = True
    return Decision(points.located(points.mean(kept)), kept)


def nobody(points: Points, problem: str, why_dropped: str) -> Decision:
    """A zero aggregate, with the reason."""
    zero, kept = np.zeros(points.count + 1), np.zeros(points.count, dtype=bool)
    return Decision(points.located(zero), kept, why_dropped=why_dropped, problem=problem)
