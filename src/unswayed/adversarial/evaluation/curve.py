"""Accuracy against the radius."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from unswayed.adversarial.attacks import Attack
from unswayed.adversarial.evaluation.evaluate import evaluate
from unswayed.adversarial.threats import Threat
from unswayed.core.errors import UnswayedError
from unswayed.core.examples import as_examples


def accuracy_curve(
    model: nn.Module,
    data: Any,
    threat: Threat,
    shares: Sequence[float] = (0, 0.25, 0.5, 0.75, 1, 1.25),
    attack: str | Attack = "quick",
    **options: Any,
) -> list[tuple[float, float]]:
    """(epsilon, accuracy under attack) at these multiples of the threat's radius.

    An example broken at one radius counts as broken at every larger one.
    """
    standing = examples = as_examples(data)
    curve = []
    for share in sorted(shares):
        try:
            scaled = replace(threat, epsilon=threat.epsilon * share)
            scaled.check(examples.first(1).tensors()[0])
        except UnswayedError:
            if share <= 1:
                raise
            break  # This radius would cover the whole input range.
        if len(standing):
            robust = evaluate(model, standing, scaled, attack, **options).robust
            standing = standing.subset(robust.nonzero()[:, 0])
        curve.append((scaled.epsilon, len(standing) / len(examples)))
    return curve
