"""Projected gradient ascent: the search inside every training objective."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from unswayed.adversarial.threats import Threat


def away_from(target: Tensor) -> Callable[[Tensor], Tensor]:
    """The direction in the logits that raises KL(target ‖ softmax(logits)) fastest.

    For a one-hot target this loss is the cross-entropy.
    """
    top = target.argmax(1, keepdim=True)

    def slope(logits: Tensor) -> Tensor:
        # For a confident model the top entry is 1 − 1 and rounds to 0. The entries sum to 0,
        # so the others give it exactly.
        others = (logits.softmax(1) - target).scatter_(1, top, 0.0)
        direction = others.scatter_(1, top, -others.sum(1, keepdim=True))
        return direction / direction.abs().amax(1, keepdim=True).clamp_(min=1e-37)

    return slope


@torch.no_grad()
def ascend(
    gradient: Callable[[Tensor], Tensor],
    threat: Threat,
    x: Tensor,
    start: Tensor,
    step_sizes: Iterable[float],
    first_probe: Tensor | None = None,
) -> Tensor:
    """Take one steepest step of each size from `start`, staying in the set around x.

    The first gradient is taken at `first_probe`, if there is one.
    """
    points, probe = start, start if first_probe is None else first_probe
    project = threat.projector(x)
    for step_size in step_sizes:
        direction = threat.ascent(gradient(probe))
        points = probe = project(torch.add(points, direction, alpha=step_size))
    return points
