"""Which weights a run keeps."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class WeightAverage:
    """An exponential moving average of a model's weights and statistics.

    Early on the decay is lower, so that a short run is not dominated by its random start.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.source, self.decay = model, decay
        self.model = copy.deepcopy(model)

    @torch.no_grad()
    def update(self, step: int) -> None:
        share = 1 - min(self.decay, (1 + step) / (10 + step))
        for mean, now in zip(_tensors(self.model), _tensors(self.source), strict=True):
            mean.lerp_(now, share) if mean.is_floating_point() else mean.copy_(now)


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


class BestSoFar:
    """Keeps the latest weights whose held-out score is within a standard error of the best.

    Robust accuracy often falls late in training, and one-step training can collapse. But a score
    that is higher only by chance is no reason to give up later epochs.
    """

    def __init__(self, examples: int) -> None:
        self.examples = examples
        self.top, self.epoch = -math.inf, 0
        self.weights: dict[str, Tensor] | None = None

    def offer(self, model: nn.Module, epoch: int, score: float) -> None:
        self.top = max(self.top, score)
        if score >= self.top - math.sqrt(self.top * (1 - self.top) / self.examples):
            self.epoch = epoch
            self.weights = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        return {"top": self.top, "epoch": self.epoch, "weights": self.weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.top, self.epoch, self.weights = state["top"], state["epoch"], state["weights"]
