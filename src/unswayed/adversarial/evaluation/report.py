"""What an evaluation found."""

import html
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

NO_CERTIFICATE = (
    "An attack is no certificate: a stronger one may break more, so robust accuracy is an upper "
    "estimate."
)


def wilson_interval(successes: int, total: int, confidence: float = 0.95) -> tuple[float, float]:
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    middle = (successes + z**2 / 2) / (total + z**2)
    half = z * math.sqrt(successes * (total - successes) / total + z**2 / 4) / (total + z**2)
    return max(middle - half, 0.0), min(middle + half, 1.0)


@dataclass(frozen=True, repr=False)
class Report:
    """Errors are fractions, and robust error = natural error + boundary error.

    Attributes:
        correct: For each example, whether the clean input is classified correctly.
        robust: For each example, whether it is also correct under every attack tried.
        broken_by: For each example, the attack that broke it, or None.
        adversarial: Misclassified points of the threat set, for the examples whose numbers are in
            `adversarial_index`: all that were broken, up to 256 MB of them.
        masking: Signs that the model hides its gradients, and what was done about each.
        passes: Forward and backward passes of single examples that the evaluation spent.
    """

    threat: str
    attack: str
    labels: Tensor
    correct: Tensor
    robust: Tensor
    broken_by: Sequence[str | None]
    adversarial: Tensor
    adversarial_index: Tensor
    masking: Sequence[str] = field(default=())
    passes: int = 0

    @property
    def accuracy(self) -> float:
        return int(self.correct.sum()) / len(self.labels)

    @property
    def robust_accuracy(self) -> float:
        return int(self.robust.sum()) / len(self.labels)

    @property
    def natural_error(self) -> float:
        return int((~self.correct).sum()) / len(self.labels)

    @property
    def boundary_error(self) -> float:
        return int((self.correct & ~self.robust).sum()) / len(self.labels)

    @property
    def robust_error(self) -> float:
        return self.natural_error + self.boundary_error

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the robust accuracy. It covers sampling, not weak attacks."""
        return wilson_interval(int(self.robust.sum()), len(self.labels))

    @property
    def by_attack(self) -> dict[str, int]:
        """How many examples each attack was the first to break."""
        return dict(Counter(name for name in self.broken_by if name).most_common())

    @property
    def by_class(self) -> list[dict[str, Any]]:
        totals, correct, robust = (
            torch.bincount(self.labels, flags.double()).tolist()
            for flags in (torch.ones_like(self.correct), self.correct, self.robust)
        )
        return [
            {
                "class": label,
                "examples": int(total),
                "natural_error": 1 - correct[label] / total,
                "boundary_error": (correct[label] - robust[label]) / total,
            }
            for label, total in enumerate(totals)
            if total
        ]

    def to_dict(self) -> dict[str, Any]:
        """The figures, ready for JSON."""
        names = (
            *("threat", "attack", "accuracy", "robust_accuracy", "interval", "natural_error"),
            *("boundary_error", "robust_error", "by_attack", "by_class", "masking", "passes"),
        )
        return {"examples": len(self.labels), **{name: getattr(self, name) for name in names}}

    def _rows(self) -> list[tuple[str, str]]:
        low, high = self.interval
        return [
            ("Threat", f"{self.threat}; {self.attack} attack on {len(self.labels):,} examples"),
            ("Clean accuracy", f"{self.accuracy:.2%}"),
            (
                "Robust accuracy",
                f"{self.robust_accuracy:.2%} (95% interval {low:.2%} to {high:.2%})",
            ),
            ("Natural error", f"{self.natural_error:.2%}"),
            ("Boundary error", f"{self.boundary_error:.2%}"),
            *(("Broken by", f"{name}: {count}") for name, count in self.by_attack.items()),
            *(("Masking", sign) for sign in self.masking),
        ]

    def __repr__(self) -> str:
        return "\n".join([*(f"{name:<17}{value}" for name, value in self._rows()), NO_CERTIFICATE])

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{n}</th><td>{html.escape(v)}</td></tr>" for n, v in self._rows())
        return f"<table>{rows}</table><p>{NO_CERTIFICATE}</p>"
