"""What every rule shares: reading replies, dropping non-finite ones, and reporting."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from unswayed.aggregators.basis import Basis
from unswayed.aggregators.gathered import Rows
from unswayed.aggregators.kernels import Floats
from unswayed.aggregators.outcome import Aggregate, Decision, State, Verdicts
from unswayed.aggregators.points import Points
from unswayed.aggregators.replies import read_replies
from unswayed.aggregators.vectors import copy_of, empty_vector
from unswayed.core.errors import UnswayedError, require


class NobodyKeptWarning(UserWarning):
    """A rule kept no client, so its aggregate is zero."""


_FIRST = State()


class Rule(ABC):
    """Combines clients' updates into one. A new rule implements `decide`."""

    uses_center: ClassVar[bool] = False
    # How many rounds `State.trail` remembers, or 0 if the rule needs none.
    trail_rounds: ClassVar[int] = 0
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
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):  # It would round the aggregate to 3 digits.
                with torch.autocast(device, enabled=False):
                    return self(updates, state, weights=weights, like=like)
        replies = read_replies(updates, like)
        rows, senders, reasons = replies.rows, replies.senders, replies.faults
        clients = len(senders) + len(reasons)
        self.check(clients)
        shares = None if weights is None else self.check_weights(weights, clients)
        state = _FIRST if state is None else _beside(rows, state)
        basis = Basis(rows, state.center, state.trail)
        finite = basis.finite_rows(self.uses_distances).tolist() if senders else []
        if not all(finite):
            reasons |= {
                c: "not finite" for c, fine in zip(senders, finite, strict=True) if not fine
            }
            senders = list(compress(senders, finite))
            basis = basis.only(np.array(finite)) if senders else basis

        if senders:
            shares = None if shares is None else shares[senders]
            decision = self.decide(Points(basis, None, shares, tuple(reasons)), state)
        else:
            problem = "Every update was malformed or not finite. Try a lower learning rate."
            zero = torch.zeros(rows.shape[1], dtype=rows.dtype, device=rows.device)
            decision = Decision(zero, problem=problem)
        value = decision.value
        value = basis.combine(value) if isinstance(value, np.ndarray) else value

        if decision.problem:
            warnings.warn(decision.problem, NobodyKeptWarning, stacklevel=2)
            state = replace(state, round=state.round + 1)
        else:
            state = self.core()._next_state(state, value, decision.memory)
        verdicts = Verdicts(decision, senders, reasons)
        return Aggregate(replies.restore(value, verdicts), state, decision.problem, verdicts)

    def _next_state(self, state: State, value: Tensor, memory: Mapping[str, float]) -> State:
        # A copy, because callers often scale the value in place.
        center, trail = copy_of(value) if self.uses_center else None, None
        if self.trail_rounds:
            before = value.new_zeros(()) if state.trail is None else state.trail
            trail = torch.lerp(
                before, value, 1 / self.trail_rounds, out=empty_vector(len(value), value)
            )
        return State(state.round + 1, center, memory, trail)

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


def _beside(rows: Rows, state: State) -> State:
    """The state, checked, with its vectors in the type and on the device of the rows."""
    require(isinstance(state, State), "state must be None, or `.state` of the previous result.")
    if state.center is None:
        return state
    require(
        all(v is None or v.shape == rows.shape[1:] for v in (state.center, state.trail)),
        f"The state comes from updates of another length than these ({rows.shape[1]}). "
        "Pass state=None to start again.",
    )
    trail = None if state.trail is None else state.trail.to(rows.device, rows.dtype)
    return State(state.round, state.center.to(rows.device, rows.dtype), state.memory, trail)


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
        if clients < least:
            raise UnswayedError(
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
