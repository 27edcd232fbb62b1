import numpy as np
import pytest
import torch
from scipy.special import xlogy
from torch import nn

import unswayed as us
from unswayed import theory

CLOSED_FORMS = {
    "hinge": lambda t: t,
    "sigmoid": lambda t: t,
    "squared": lambda t: t**2,
    "exponential": lambda t: 1 - np.sqrt(1 - t**2),
    "logistic": lambda t: (xlogy(1 - t, 1 - t) + xlogy(1 + t, 1 + t)) / (2 * np.log(2)),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_psi_and_its_inverse_match_the_closed_forms(name):
    loss, thetas = theory.LOSSES[name], np.linspace(0, 1, 777)
    assert loss.is_calibrated
    np.testing.assert_allclose(loss.psi(thetas), CLOSED_FORMS[name](thetas), atol=1e-4)
    np.testing.assert_allclose(loss.psi_inverse(CLOSED_FORMS[name](thetas)), thetas, atol=1e-3)


def test_conditional_risks_of_the_exponential_loss():
    eta = np.array([0.1, 0.5, 0.8])
    np.testing.assert_allclose(theory.EXPONENTIAL.H(eta), 2 * np.sqrt(eta * (1 - eta)))
    np.testing.assert_allclose(theory.EXPONENTIAL.H_minus(eta), 1)


@pytest.mark.parametrize("phi", [lambda z: (-z).clamp(min=0), torch.square, lambda z: (1 + z) ** 2])
def test_uncalibrated_losses_are_told_apart(phi):
    loss = theory.MarginLoss(phi)
    assert not loss.is_calibrated
    with pytest.raises(us.UnswayedError, match="calibrated"):
        theory.upper_bound(nn.Linear(1, 1), (torch.rand(2, 1), torch.ones(2)), us.Linf(0.1), loss)


def test_the_toy_problem():
    toy = theory.alternating_labels()
    assert toy.errors(toy.bayes) == (0, 1, 1)
    assert toy.errors(np.ones_like) == (0.5, 0, 0.5)


@pytest.mark.parametrize("name", ["hinge", "sigmoid", "exponential", "logistic"])
@pytest.mark.parametrize("theta", [0.1, 0.5, 0.9])
def test_the_lower_bound_is_attained(name, theta):
    example = theory.tight_example(theory.LOSSES[name], theta)
    lower = CLOSED_FORMS[name](theta - example.boundary_term)
    assert example.excess_robust_error == pytest.approx(theta)
    assert lower - 1e-6 <= example.excess_surrogate_risk <= lower + 1e-4


@pytest.mark.parametrize("name", CLOSED_FORMS)
@pytest.mark.parametrize("threat", [us.Linf(0.2, None), us.L2(0.5, None)], ids=str)
def test_the_bound_holds_and_its_terms_are_exact_for_a_linear_model(name, threat):
    y = 2 * torch.randint(2, (300,)) - 1
    x, model, phi = torch.randn(300, 4) + y[:, None], nn.Linear(4, 1), theory.LOSSES[name]
    objective = theory.BinaryTRADES(threat, phi, lam=2, steps=3)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(40):
        optimizer.zero_grad(), objective(model, x, y).backward(), optimizer.step()
    bound = theory.upper_bound(model, (x, y), threat, phi, lam=2, attack="quick")
    f = model(x)[:, 0].detach()
    reach = threat.epsilon * model.weight.detach().norm(p=1 if threat.norm == "L∞" else 2)
    worst = torch.maximum(phi(f * (f - reach) / 2), phi(f * (f + reach) / 2))
    assert bound.boundary_term == pytest.approx(worst.mean().item(), rel=1e-2)
    assert bound.robust_error == pytest.approx((y * f <= reach).float().mean().item())
    assert bound.surrogate_risk == pytest.approx(phi(y * f).mean().item())
    assert 0 < bound.left <= bound.right and bound.robust_error < 0.2
