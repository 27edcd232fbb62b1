"""The server step, which the simulator and every transport share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from unswayed.aggregators import Aggregate, Median, Rule, State
from unswayed.core import flat
from unswayed.core.errors import UnswayedError, require
from unswayed.core.optimizers import make_optimizer, set_lr
from unswayed.federated.ledger import Ledger

# Rounds in a row with nobody kept, after which waiting longer is pointless.
_PATIENCE = 20


class Stalled(UnswayedError):
    """The model can no longer move. No client has been kept for many rounds."""


class Diverged(Stalled):
    """Most clients' gradients are NaN or infinite."""


class Server:
    """Aggregates a round's messages with a rule, and steps the model along the result."""

    def __init__(
        self,
        model: nn.Module,
        rule: Rule,
        names: Sequence[str],
        *,
        lr: float = 0.1,
        optimizer: str = "sgd",
        server_momentum: float = 0.0,
        weight_decay: float = 0.0,
        schedule: Callable[[int], float] | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        require(
            isinstance(rule, Rule),
            f"The aggregator must be a rule such as GuardedScreening(), not {rule!r}.",
        )
        require(0 < lr < torch.inf, f"lr must be a finite number above 0, but is {lr}.")
        rule.check(len(names))
        self.model, self.rule, self.lr, self.schedule = model, rule, lr, schedule
        self.shares = None if weights is None else rule.check_weights(weights, len(names))
        self.weights = list(flat.trainable(model).values())
        self.statistics = flat.running_statistics(model)
        self.length = flat.count(self.weights)
        self.optimizer = None
        # Building any torch optimiser takes a second of imports, which plain SGD can do without.
        if optimizer != "sgd" or server_momentum or weight_decay:
            self.optimizer = make_optimizer(
                optimizer, self.weights, lr, server_momentum, weight_decay
            )
        self.state = State()
        self.ledger = Ledger(names)
        self.idle_rounds = 0
        self.problem: str | None = None
        """Why nobody was kept, in the latest round in which that happened."""

    @property
    def round(self) -> int:
        """How many rounds are done."""
        return self.state.round

    def step(self, messages: Tensor, absent: Mapping[int, str] | None = None) -> Aggregate:
        """Take a row from each client, in order, but for those who are `absent` for a reason."""
        absent = absent or {}
        senders = [client for client in range(len(self.ledger.names)) if client not in absent]
        shares = None if self.shares is None else self.shares[senders].tolist()
        result = self.rule(messages[:, : self.length], self.state, weights=shares)
        if result.problem is None:
            self._descend(result.value)
            self._merge_statistics(messages[:, self.length :])
        self.state = result.state
        self.idle_rounds = self.idle_rounds + 1 if result.problem else 0
        self.problem = result.problem or self.problem
        reasons = {senders[row]: reason for row, reason in result.reasons.items()}
        clipped = {senders[row] for row in result.clipped.nonzero()[:, 0].tolist()}
        self.ledger.record({**absent, **reasons}, clipped)
        if self.idle_rounds >= _PATIENCE:
            cause = f"The model has not moved for {_PATIENCE} rounds. {result.problem}"
            diverged = 2 * messages.isfinite().all(1).sum() <= len(messages)
            raise Diverged(cause) if diverged else Stalled(cause)
        return result

    @torch.no_grad()
    def _descend(self, direction: Tensor) -> None:
        lr = self.lr * (1.0 if self.schedule is None else self.schedule(self.round))
        gradients = flat.pieces(direction, self.weights)
        if self.optimizer is None:
            torch._foreach_add_(list(self.weights), gradients, alpha=-lr)
            return
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient.to(weight.dtype)
        set_lr(self.optimizer, lr)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _merge_statistics(self, statistics: Tensor) -> None:
        """The median lies within the honest range in each coordinate, so variances stay valid.

        It is taken over everyone, since liars may be the majority of those whom a rule kept.
        """
        if self.statistics and (merged := Median()(statistics)).problem is None:
            flat.assign(self.statistics, merged.value)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": None if self.optimizer is None else self.optimizer.state_dict(),
            "rule": vars(replace(self.state, memory=dict(self.state.memory))),
            "ledger": self.ledger.state_dict(),
            "idle_rounds": self.idle_rounds,
            "problem": self.problem,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        if self.optimizer is not None:
            self.optimizer.load_state_dict(state["optimizer"])
        device = self.weights[0].device
        vectors = {k: v.to(device) for k, v in state["rule"].items() if isinstance(v, Tensor)}
        self.state = State(**state["rule"] | vectors)
        self.ledger.load_state_dict(state["ledger"])
        self.idle_rounds, self.problem = state["idle_rounds"], state["problem"]
