"""Adversarial weight perturbation (Wu, Xia and Wang, NeurIPS 2020)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from unswayed.adversarial.objectives.base import AdversarialObjective
from unswayed.core.errors import require
from unswayed.core.flat import trainable
from unswayed.core.modules import call_with, without_ddp


@dataclass(frozen=True)
class AWP:
    """Takes an objective's loss at weights that were first pushed uphill, for flatter minima.

    Each weight matrix w moves by gamma · ‖w‖ along its gradient. The model itself never changes.

    >>> AWP(TRADES(Linf(8 / 255)), gamma=0.005)(model, x, y).backward()
    """

    objective: AdversarialObjective
    gamma: float = 0.005

    def __post_init__(self) -> None:
        require(
            isinstance(self.objective, AdversarialObjective),
            f"AWP wraps an adversarial objective such as TRADES, not {self.objective!r}.",
        )
        require(0 <= self.gamma < 1, f"AWP: gamma must be in [0, 1), but is {self.gamma}.")

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return self.loss(model, x, y, self.objective.perturb(model, x, y))

    def draw(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return self.objective.draw(x, generator)

    def search(self, model: nn.Module, x: Tensor, y: Tensor, start: Tensor) -> Tensor:
        return self.objective.search(model, x, y, start)

    def scaled(self, factor: float) -> Self:
        return replace(self, objective=self.objective.scaled(factor), gamma=self.gamma * factor)

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, perturbed: Tensor) -> Tensor:
        bare = without_ddp(model)
        weights = {name: weight for name, weight in trainable(bare).items() if weight.ndim > 1}
        if not weights or not torch.is_grad_enabled():
            return self.objective.loss(model, x, y, perturbed)
        # The trial pass gets copies of the buffers, so BatchNorm counts each batch once.
        buffers = {name: buffer.clone() for name, buffer in bare.named_buffers()}
        trial = call_with(buffers, self.objective.loss, bare, x, y, perturbed)
        slopes = torch.autograd.grad(trial, list(weights.values()), materialize_grads=True)
        prefix = "" if bare is model else "module."
        pushed = {
            prefix + name: w + slope * (self.gamma * w.detach().norm() / (slope.norm() + 1e-20))
            for (name, w), slope in zip(weights.items(), slopes, strict=True)
        }
        return call_with(pushed, self.objective.loss, model, x, y, perturbed)
