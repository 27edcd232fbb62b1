"""The client step, which the simulator and every transport share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor, nn

from unswayed.core import flat
from unswayed.core.devices import send
from unswayed.core.errors import require
from unswayed.core.examples import Examples, join
from unswayed.core.objective import Objective
from unswayed.core.seeding import borrowed_global_stream, stream
from unswayed.federated.gradients import Batches, batched_gradients, batching_pays, gradient

Augment = Callable[[Tensor, torch.Generator], Tensor]

# Gradient values to hold at once, which bounds the memory that batching adds.
_CPU_BATCHED_VALUES, _GPU_BATCHED_VALUES = 4_000_000, 200_000_000


@dataclass(frozen=True)
class LocalTraining:
    """What every client does in a round.

    Args:
        momentum: A client sends m ← momentum · m + (1 − momentum) · g, starting at its first g.
        local_steps: With more than one, g is the sum of the gradients along that many steps of
            SGD at `local_lr`, as in FedAvg.
    """

    objective: Objective
    batch_size: int = 32
    momentum: float = 0.9
    local_steps: int = 1
    local_lr: float = 0.1
    augment: Augment | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.momentum < 1, f"momentum must be in [0, 1), but is {self.momentum}.")
        require(self.batch_size >= 1, f"batch_size must be at least 1, but is {self.batch_size}.")
        require(self.local_steps >= 1, f"local_steps must be at least 1, not {self.local_steps}.")


def blank_messages(model: nn.Module, clients: int) -> Tensor:
    """One row for each client: its momentum, then its BatchNorm statistics."""
    weights = list(flat.trainable(model).values())
    require(weights, "The model has no trainable weights.")
    length = flat.count(weights) + flat.count(flat.running_statistics(model))
    dtype = torch.promote_types(weights[0].dtype, torch.float32)
    return weights[0].new_zeros(clients, length, dtype=dtype)


class Clients:
    """Clients that share one copy of the model. Each keeps only its row of `messages`.

    A client's random draws depend on the seed, the round and its number alone, so it sends the
    same update whether it is simulated or runs at its own site.
    """

    def __init__(
        self,
        model: nn.Module,
        shards: Sequence[Examples],
        numbers: Sequence[int],
        training: LocalTraining,
        messages: Tensor | None = None,
    ) -> None:
        self.model, self.shards, self.numbers, self.training = model, shards, numbers, training
        self.weights: list[Tensor] = list(flat.trainable(model).values())
        self.statistics = flat.running_statistics(model)
        self.length = flat.count(self.weights)
        self.messages = blank_messages(model, len(shards)) if messages is None else messages
        self.starts = [0, *accumulate(map(len, shards))]
        self.batched = len(shards) > 1 and training.local_steps == 1 and batching_pays(model)

    @cached_property
    def pool(self) -> Examples:
        """All shards in turn, so that one gather fetches many clients' batches."""
        return join(self.shards).to(self.messages.device)

    def step(self, round: int, first: bool, active: Sequence[int] | None = None) -> Tensor:
        """Update the rows of the `active` clients (all by default), and return their losses."""
        active = range(len(self.shards)) if active is None else active
        share = 1.0 if first else 1 - self.training.momentum
        values = _GPU_BATCHED_VALUES if self.messages.is_cuda else _CPU_BATCHED_VALUES
        size = max(values // self.length, 1)
        losses = [self.messages.new_zeros(0)]
        for start in range(0, len(active), size):
            losses.append(self._step_group(round, active[start : start + size], share))
        return torch.cat(losses)

    def _step_group(self, round: int, group: Sequence[int], share: float) -> Tensor:
        if self.batched:
            batches = self._batches(round, group)
            try:
                gradients, losses = batched_gradients(self.model, self.training.objective, batches)
            except RuntimeError:  # A real fault is raised again by the loop below.
                self.batched = False
            else:
                if isinstance(group, range):
                    self._blend(slice(group.start, group.stop), gradients, share)
                else:
                    for position, client in enumerate(group):
                        self._blend(client, [g[position] for g in gradients], share)
                return losses.clone()
        return torch.stack([self._step_alone(round, client, share) for client in group])

    def _step_alone(self, round: int, client: int, share: float) -> Tensor:
        training = self.training
        changed = self.statistics + (self.weights if training.local_steps > 1 else [])
        before = flat.flatten(changed)
        keys = (round, self.numbers[client], "model")
        try:
            with borrowed_global_stream(training.seed, *keys, device=self.messages.device):
                batch = self._batches(round, [client])
                latest, loss = gradient(self.model, training.objective, batch)
                total = [g.clone() for g in latest] if training.local_steps > 1 else latest
                loss = loss.clone()
                for step in range(1, training.local_steps):
                    with torch.no_grad():
                        torch._foreach_add_(self.weights, latest, alpha=-training.local_lr)
                    batch = self._batches(round, [client], step)
                    latest, _ = gradient(self.model, training.objective, batch)
                    torch._foreach_add_(total, latest)
            self._blend(client, total, share)
            self.messages[client, self.length :] = flat.flatten(self.statistics)
        finally:
            flat.assign(changed, before)
        return loss

    def _batches(self, round: int, group: Sequence[int], step: int = 0) -> Batches:
        training, device = self.training, self.messages.device
        generators = [stream(training.seed, round, self.numbers[c], "batch", step) for c in group]
        starts, size = self.starts, (training.batch_size,)
        chosen = [
            torch.randint(starts[c], starts[c + 1], size, generator=generator)
            for c, generator in zip(group, generators, strict=True)
        ]
        x, y = (
            send(tensor, device).unflatten(0, (len(group), -1))
            for tensor in self.pool.take(torch.cat(chosen))
        )
        x = x.to(self.weights[0].dtype) if x.is_floating_point() else x
        if training.augment is not None:
            x = torch.stack(list(map(training.augment, x, generators)))
        return Batches(x, y, generators)

    def _blend(self, rows: int | slice, gradients: Sequence[Tensor], share: float) -> None:
        momenta = flat.pieces(self.messages[rows, : self.length], self.weights)
        torch._foreach_lerp_(momenta, [g.to(self.messages.dtype) for g in gradients], share)
