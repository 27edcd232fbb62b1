"""The training loop, one resumable step at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unswayed.core import flat
from unswayed.core.devices import device_of
from unswayed.core.errors import UnswayedError
from unswayed.core.objective import Objective, SearchingObjective
from unswayed.core.optimizers import Schedule, set_lr
from unswayed.core.seeding import borrowed_global_stream, stream
from unswayed.core.world import ALONE, World
from unswayed.training.batches import Batches
from unswayed.training.selection import WeightAverage


class Trainer:
    """Args:
    radius_warmup: The share of the run over which the objective's radius grows from 0.
    ema: The decay of a moving average of the weights, or 0 for none.
    world: The processes that split each batch.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        *,
        radius_warmup: float = 0.0,
        ema: float = 0.0,
        augment: Callable[[Tensor, torch.Generator], Tensor] | None = None,
        seed: int = 0,
        world: World = ALONE,
    ) -> None:
        self.model, self.batches, self.objective = model.train(), batches, objective
        self.optimizer, self.schedule, self.lr = optimizer, schedule, optimizer.defaults["lr"]
        self.radius_warmup, self.augment = radius_warmup, augment
        self.seed, self.world = seed, world
        self.average = WeightAverage(model, ema) if ema else None
        self.weights = list(flat.trainable(model).values())
        self.device = device_of(model)
        self.steps_done = 0

    @property
    def result(self) -> nn.Module:
        """The model to validate and to keep."""
        return self.model if self.average is None else self.average.model

    def step(self) -> float:
        """Train on one batch, and return its loss."""
        step, world = self.steps_done, self.world
        self.optimizer.zero_grad()
        with borrowed_global_stream(self.seed, step, world.rank, "model", device=self.device):
            loss = self._loss(step)
            loss.backward()
        value = float(self._exchange(loss.detach()) if world.size > 1 else loss.detach())
        if not abs(value) < torch.inf:
            raise UnswayedError(
                f"Training diverged: the loss is {value} at step {step + 1}, with the learning "
                f"rate at {self.lr * self.schedule(step):.3g}. Lower --lr, or add --lr-warmup 0.05."
            )
        set_lr(self.optimizer, self.lr * self.schedule(step))
        self.optimizer.step()
        if self.average is not None:
            self.average.update(step)
        self.steps_done += 1
        return value

    def _loss(self, step: int) -> Tensor:
        """This rank's part of the batch's loss. Every rank makes the whole batch's draws."""
        x, y = (tensor.to(self.device) for tensor in self.batches[step])
        generator = stream(self.seed, step, "batch")
        x = x if self.augment is None else self.augment(x, generator)
        mine = slice(self.world.rank, None, self.world.size)
        share = len(x[mine]) / len(x)
        mine = mine if share else slice(None)
        objective = self.objective
        warmup_steps = self.radius_warmup * self.schedule.steps
        if step + 1 < warmup_steps and hasattr(objective, "scaled"):
            objective = objective.scaled((step + 1) / warmup_steps)
        if not isinstance(objective, SearchingObjective):
            return share * objective(self.model, x[mine], y[mine])
        start = objective.draw(x, generator)
        perturbed = objective.search(self.model, x[mine], y[mine], start[mine])
        return share * objective.loss(self.model, x[mine], y[mine], perturbed)

    def _exchange(self, loss: Tensor) -> Tensor:
        """Add up gradients and losses, and average BatchNorm's statistics, in one message."""
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        statistics = flat.running_statistics(self.model)
        shares = [statistic / self.world.size for statistic in statistics]
        total = self.world.add_up(flat.flatten([*gradients, *shares, loss]))
        flat.assign([*gradients, *statistics], total[:-1])
        return total[-1]

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "model": self.model.state_dict(),
            "average": None if self.average is None else self.average.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.average is not None:
            self.average.model.load_state_dict(state["average"])
