"""The upper bound on robust error, term by term."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from unswayed.adversarial.evaluation.evaluate import evaluate
from unswayed.adversarial.threats import Threat
from unswayed.core.devices import device_of
from unswayed.core.errors import require
from unswayed.core.examples import as_examples
from unswayed.core.modules import in_mode
from unswayed.core.seeding import stream
from unswayed.theory.binary import BinaryTRADES, signs
from unswayed.theory.losses import HINGE
from unswayed.theory.transform import MarginLoss


@dataclass(frozen=True)
class Bound:
    """R_rob(f) − R*_nat ≤ ψ⁻¹(R_φ(f) − R*_φ) + E max φ(f(x′) f(x) / λ).

    Attributes:
        robust_error: R_rob(f), as far as attacks found.
        surrogate_risk: R_φ(f).
        accuracy_term: ψ⁻¹(R_φ(f) − R*_φ).
        boundary_term: The expected maximum, as far as the search found.
        optimal_error, optimal_surrogate_risk: R*_nat and R*_φ, as they were assumed.
    """

    robust_error: float
    surrogate_risk: float
    accuracy_term: float
    boundary_term: float
    optimal_error: float
    optimal_surrogate_risk: float

    @property
    def left(self) -> float:
        return self.robust_error - self.optimal_error

    @property
    def right(self) -> float:
        return self.accuracy_term + self.boundary_term

    @property
    def gap(self) -> float:
        return self.right - self.left


def upper_bound(
    model: nn.Module,
    data: Any,
    threat: Threat,
    phi: MarginLoss = HINGE,
    lam: float = 1.0,
    *,
    optimal_error: float = 0.0,
    optimal_surrogate_risk: float = 0.0,
    steps: int = 50,
    attack: Any = "default",
) -> Bound:
    """Both sides of the bound for a two-class model, on this data.

    The optimal risks are unknown, and default to 0. That is exact for the sample itself when no
    input occurs with both labels and φ's infimum is 0. Both maxima come from attacks, so the
    result is no certificate.
    """
    margins = torch.linspace(-50, 50, 1001, dtype=torch.float64)
    require(
        phi.is_calibrated
        and (phi(margins) >= 0).all()
        and (phi(margins[margins <= 0]) >= 1 - 1e-12).all(),
        f"The bound needs a calibrated φ ≥ 0 with φ(α) ≥ 1 for α ≤ 0, and '{phi.name}' is not one.",
    )
    examples = as_examples(data)
    examples = replace(examples, y=(signs(examples.y) > 0).long())
    report = evaluate(model, examples, threat, attack)
    found = dict(zip(report.adversarial_index.tolist(), report.adversarial, strict=True))
    sizes: dict[str, Any] = {"step_size": threat.epsilon, "final_step_size": threat.epsilon / 20}
    objective = BinaryTRADES(threat, phi, lam, steps=steps, precision="float32", **sizes)
    generator, device, done = stream(0, "bound"), device_of(model), 0
    risk = boundary = 0.0
    with in_mode(model, training=False), torch.no_grad():
        for x, y in examples.batches(256):
            x, y = x.to(device), y.to(device)
            # The attacks' points count too, or a weaker search could make the bound seem to fail.
            attacked = torch.stack([found.get(done + i, row).to(x) for i, row in enumerate(x)])
            natural, searched = objective.terms(
                model, x, y, objective.perturb(model, x, y, generator)
            )
            boundary += float(searched.maximum(objective.terms(model, x, y, attacked)[1]).sum())
            risk, done = risk + float(natural.sum()), done + len(x)
    risk, boundary = risk / done, boundary / done
    accuracy_term = float(phi.psi_inverse(risk - optimal_surrogate_risk))
    return Bound(
        report.robust_error, risk, accuracy_term, boundary, optimal_error, optimal_surrogate_risk
    )
