"""What a rule gives back: to its caller, to the next round, and from its decision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from unswayed.aggregators.basis import Mask
from unswayed.aggregators.kernels import Floats


@dataclass(frozen=True)
class State:
    """What a rule carries from one round to the next. It is never changed in place.

    Attributes:
        round: How many rounds have passed.
        center: The previous aggregate as a flat vector, for rules that use it.
        memory: Any numbers that the rule wants back.
        trail: A moving average of the aggregates, for rules that use it.
    """

    round: int = 0
    center: Tensor | None = None
    memory: Mapping[str, float] = field(default_factory=dict)
    trail: Tensor | None = None


@dataclass
class Decision:
    """What `Rule.decide` returns.

    Attributes:
        value: Coefficients from `Points.located`, or a tensor from `Points.by_coordinate`.
        kept: For each point, whether it was used; None for all.
        clipped: For each point, whether it was shortened; None for none.
        why_clipped: One reason for all, or one for each point.
    """

    value: Floats | Tensor
    kept: Mask | None = None
    clipped: Mask | None = None
    why_dropped: str = "not selected"
    why_clipped: str | Sequence[str] = "beyond the clipping radius"
    memory: Mapping[str, float] = field(default_factory=dict)
    problem: str | None = None


@dataclass
class Verdicts:
    """Turns a decision on points into one on clients, if anyone asks.

    Attributes:
        senders: The client behind each point.
        faults: The reason for each client that had no point.
    """

    decision: Decision
    senders: Sequence[int]
    faults: Mapping[int, str]

    @property
    def clients(self) -> range:
        return range(len(self.senders) + len(self.faults))

    @cached_property
    def dropped(self) -> dict[int, str]:
        kept = self.decision.kept
        refused = () if kept is None else compress(self.senders, (~kept).tolist())
        return {**self.faults, **dict.fromkeys(refused, self.decision.why_dropped)}

    @cached_property
    def clipped(self) -> dict[int, str]:
        clipped, why = self.decision.clipped, self.decision.why_clipped
        return {
            self.senders[point]: why if isinstance(why, str) else why[point]
            for point in (() if clipped is None else clipped.nonzero()[0].tolist())
            if self.senders[point] not in self.dropped
        }


@dataclass(frozen=True)
class Aggregate:
    """A rule's answer.

    Attributes:
        value: The aggregate, in the form of one client's update.
        state: Pass this to the next call.
        problem: If no client was kept, the cause and the fix. `value` is then zero.
    """

    value: Any
    state: State
    problem: str | None
    _verdicts: Verdicts

    def __repr__(self) -> str:
        names = "value", "kept", "clipped", "reasons", "state", "problem"
        return f"Aggregate({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @cached_property
    def kept(self) -> Tensor:
        """For each client, whether its update was used."""
        return ~self._among(self._verdicts.dropped)

    @cached_property
    def clipped(self) -> Tensor:
        """For each client, whether its update was shortened first."""
        return self._among(self._verdicts.clipped)

    @cached_property
    def reasons(self) -> Mapping[int, str]:
        """Why, for each client that was dropped or clipped."""
        return dict(sorted((self._verdicts.dropped | self._verdicts.clipped).items()))

    def _among(self, some: Mapping[int, str]) -> Tensor:
        return torch.tensor([client in some for client in self._verdicts.clients], device="cpu")
