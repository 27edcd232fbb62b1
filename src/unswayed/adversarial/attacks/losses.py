"""What attacks maximise: (logits, true class, target class) -> a value for each example."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _others(logits: Tensor, y: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], -torch.inf)


def cross_entropy(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """The log-odds against the true class. It rises with the cross-entropy and has the same
    gradient direction, but cannot underflow when the model is confident.
    """
    return _others(logits, y).logsumexp(1) - _pick(logits, y)


def margin(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return _others(logits, y).amax(1) - _pick(logits, y)


def targeted_margin(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return _pick(logits, target) - _pick(logits, y)


def dlr(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """The difference of logits ratio, which no scaling changes. With 2 classes, the margin."""
    if logits.shape[1] < 3:
        return margin(logits, y, target)
    top = logits.topk(3).values
    return margin(logits, y, target) / (top[:, 0] - top[:, 2] + 1e-12)


def targeted_dlr(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """With fewer than 4 classes, the targeted margin."""
    if logits.shape[1] < 4:
        return targeted_margin(logits, y, target)
    top = logits.topk(4).values
    return targeted_margin(logits, y, target) / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


UNTARGETED: dict[str, Loss] = {"cross-entropy": cross_entropy, "margin": margin, "dlr": dlr}
TARGETED: dict[str, Loss] = {"margin": targeted_margin, "dlr": targeted_dlr}
