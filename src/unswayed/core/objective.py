"""What training minimises. Federations and attacks meet in these types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unswayed.core.devices import Precision, check_precision
from unswayed.core.errors import require
from unswayed.core.fastpath import FastModel

Objective = Callable[[nn.Module, Tensor, Tensor], Tensor]
"""(model, x, y) -> a scalar loss."""

UNLABELED = -1
"""The label of an example that has none."""


@runtime_checkable
class SearchingObjective(Protocol):
    """An objective in three stages, so that one search can serve many clients' batches."""

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor: ...

    def draw(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Random starting points for the search."""

    def search(self, model: nn.Module, x: Tensor, y: Tensor, start: Tensor) -> Tensor:
        """Perturbed inputs. Each depends on its own example alone."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, perturbed: Tensor) -> Tensor:
        """The scalar to differentiate."""


def as_labels(y: Tensor) -> Tensor:
    """Class indices of shape [examples]. A single-logit model's float column is accepted."""
    require(
        y.ndim == 1 or y.shape[1:] == (1,),
        f"Labels have shape {tuple(y.shape)}. Give one class index for each example; "
        "for one-hot labels, pass y.argmax(1).",
    )
    return y.reshape(-1).long()


def labeled_cross_entropy(logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean over the labelled examples, and 0 when there are none."""
    losses = F.cross_entropy(
        logits, y, ignore_index=UNLABELED, label_smoothing=smoothing, reduction="none"
    )
    return losses.sum() / (y != UNLABELED).sum().clamp(min=1)


def check_smoothing(smoothing: float) -> None:
    require(0 <= smoothing < 1, f"label_smoothing must be in [0, 1), but is {smoothing}.")


@dataclass(frozen=True)
class Standard:
    """Plain cross-entropy on the clean inputs."""

    label_smoothing: float = 0.0
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        check_smoothing(self.label_smoothing)
        check_precision(self.precision)

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        logits = FastModel(model, self.precision)(x)
        return labeled_cross_entropy(logits, as_labels(y), self.label_smoothing)
