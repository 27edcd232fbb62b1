"""Optimisers and learning-rate schedules, by name."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unswayed.core.muon import Muon
from unswayed.core.names import require_name

OPTIMIZERS = ("sgd", "adamw", "muon")
SCHEDULES = ("constant", "cosine", "linear", "step")


def make_optimizer(
    name: str, parameters: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
) -> torch.optim.Optimizer:
    require_name("optimizer", name, OPTIMIZERS)
    if name == "sgd":
        return torch.optim.SGD(parameters, lr, momentum=momentum, weight_decay=weight_decay)
    if name == "adamw":
        return torch.optim.AdamW(parameters, lr, (momentum, 0.999), weight_decay=weight_decay)
    return Muon(parameters, lr, momentum, weight_decay)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


@dataclass(frozen=True)
class Schedule:
    """The factor on the learning rate at each step of a run.

    Args:
        shape: "constant", "cosine", "linear", or "step" for ×0.1 at each milestone.
        steps: The length of the run.
        warmup: The share of the run over which the factor rises from 0.
        milestones: Shares of the run.
    """

    shape: str = "constant"
    steps: int = 1
    warmup: float = 0.0
    milestones: Sequence[float] = (0.5, 0.75)

    def __post_init__(self) -> None:
        require_name("schedule", self.shape, SCHEDULES)

    def __call__(self, step: int) -> float:
        progress = min(step / max(self.steps, 1), 1.0)
        factor = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "step": 0.1 ** sum(progress >= milestone for milestone in self.milestones),
        }[self.shape]
        return factor * min((step + 1) / max(self.warmup * self.steps, 1), 1.0)
