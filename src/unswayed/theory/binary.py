"""TRADES as the theory states it, for two classes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unswayed.adversarial.ascent import ascend
from unswayed.adversarial.frozen import frozen
from unswayed.adversarial.objectives import AdversarialObjective
from unswayed.core.errors import require
from unswayed.core.objective import as_labels
from unswayed.theory.losses import HINGE
from unswayed.theory.transform import MarginLoss


def score(logits: Tensor) -> Tensor:
    """f(x): a single logit, or the second of two less the first."""
    require(
        logits.shape[1] == 2, f"The theory is for 2 classes, but the model has {logits.shape[1]}."
    )
    return logits[:, 1] - logits[:, 0]


def signs(y: Tensor) -> Tensor:
    """Labels 0 and 1, or −1 and 1, as ±1."""
    return torch.where(as_labels(y) > 0, 1.0, -1.0)


@dataclass(frozen=True)
class BinaryTRADES(AdversarialObjective):
    """φ(y · f(x)) + max over x′ of φ(f(x) · f(x′) / λ). Labels are 0 and 1, or −1 and 1.

    >>> BinaryTRADES(Linf(0.1), HINGE, lam=5, steps=20)(model, x, y).backward()
    """

    phi: MarginLoss = HINGE
    lam: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.lam < math.inf, f"BinaryTRADES: lam must be above 0, but is {self.lam}.")

    def search(self, model: nn.Module, x: Tensor, y: Tensor, start: Tensor) -> Tensor:
        """φ is often flat, so this drives f(x) · f(x′) down instead of φ up.

        A φ that rises again, as the squared loss does, needs the other extreme tried too.
        """
        with torch.no_grad(), frozen(model, x, self.precision) as fixed:
            clean = score(fixed(x))
            inward = torch.where(clean >= 0, 1.0, -1.0)[:, None] * clean.new_tensor([1, -1])

            def furthest(slope: Tensor) -> Tensor:
                def gradient(points: Tensor) -> Tensor:
                    return fixed.gradient(points, lambda logits: slope)[1]

                return ascend(gradient, self.threat, x, start, self.step_sizes())

            lowest = furthest(inward)
            if (self.phi(torch.linspace(-50, 50, 1001, dtype=torch.float64)).diff() <= 0).all():
                return lowest
            highest = furthest(-inward)
            low, high = (self.phi(clean * score(fixed(p)) / self.lam) for p in (lowest, highest))
            lowest[high > low] = highest[high > low]
            return lowest

    def terms(
        self, model: nn.Module, x: Tensor, y: Tensor, perturbed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each example's surrogate risk and boundary term."""
        clean, attacked = map(score, self._both_logits(model, x, perturbed))
        return self.phi(signs(y) * clean), self.phi(clean * attacked / self.lam)

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, perturbed: Tensor) -> Tensor:
        natural, boundary = self.terms(model, x, y, perturbed)
        return (natural + boundary).mean()
