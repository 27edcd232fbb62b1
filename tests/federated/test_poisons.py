import pytest
import torch
from scipy.stats import norm
from torch import nn

import unswayed as us
from unswayed.experiment.methods import FunctionRule
from unswayed.poisons import POISONS, Knowledge


def knowledge(rule=None, length=2000, liars=3, state=None):
    honest = torch.randn(20 - liars, length) * torch.rand(length) + 0.3 * torch.randn(length)
    own = torch.randn(liars, length)
    rule, state, weights = rule or us.Mean(), state or us.State(), [torch.randn(length)]
    return Knowledge(honest, liars, own, rule, state, torch.Generator(), weights=weights)


def sent(poison, known):
    return poison.forge(known, {})[0].expand(known.liars, -1)


def test_the_standard_poisons_follow_their_definitions():
    known = knowledge()
    mean, deviation = known.honest.mean(0), known.honest.std(0)
    torch.testing.assert_close(sent(us.SignFlip(), known), -known.own)
    torch.testing.assert_close(sent(us.IPM(), known)[0], -0.1 * mean)
    torch.testing.assert_close(
        sent(us.ALIE(), known)[0], mean - norm.ppf(9 / 17).item() * deviation
    )
    top = torch.linalg.svd(known.honest - mean, full_matrices=False).Vh[0]
    assert sent(us.Mimic(), known)[0].equal(
        known.honest[((known.honest - mean) @ top).abs().argmax()]
    )


def test_min_max_and_min_sum_sit_exactly_on_their_limits():
    known = knowledge()
    between = torch.cdist(known.honest, known.honest)
    assert (known.honest - sent(us.MinMax(), known)[0]).norm(dim=1).max().item() == pytest.approx(
        between.max().item(), rel=1e-4
    )
    total = (known.honest - sent(us.MinSum(), known)[0]).square().sum()
    assert total.item() == pytest.approx(between.square().sum(1).max().item(), rel=1e-4)


@pytest.mark.parametrize("aim", ["ipm", "alie", "cancel"])
def test_sidestep_pulls_at_a_right_angle_to_the_models_path(aim):
    known, poison = knowledge(us.CenteredClipping(20.0)), us.Sidestep(aim)
    before, memory = poison.forge(known, {})
    step = (before - known.mean).mean(0) + known.honest[1]
    known.weights[0].add_(step)
    after = (poison.forge(known, memory)[0] - known.mean).mean(0)
    assert abs(torch.cosine_similarity(after, step, dim=0)) < 1e-3 and after.any()


def test_poisons_that_change_the_objective():
    model, x, y = nn.Linear(3, 4), torch.rand(5, 3), torch.tensor([0, 1, 2, 3, 0])
    flipped = us.LabelFlip().objective(us.Standard(), 4, 1)
    assert flipped(model, x, y) == us.Standard()(model, x, 3 - y)
    honest = us.TRADES(us.Linf(0.1))
    stripped = us.StripRobustness().objective(honest, 4, 17 / 3)
    losses = []
    for objective in (honest, stripped):
        torch.manual_seed(0)
        losses.append(objective(model, x, y))
    torch.testing.assert_close((17 * losses[0] + 3 * losses[1]) / 20, us.Standard()(model, x, y))


@pytest.mark.parametrize(
    "rule",
    [
        us.GuardedScreening(),
        us.Screening(60.0),
        us.CenteredClipping(20.0),
        us.Krum(3),
        us.CAF(3),
        FunctionRule(lambda x: us.Screening(60.0)(x).value),
        us.NearestNeighborMixing(us.TrimmedMean(3), 3),
    ],
    ids=lambda rule: type(rule).__name__,
)
@pytest.mark.parametrize("poison", [us.AdaptiveIPM(), us.AdaptiveALIE()], ids=str)
def test_the_search_on_inner_products_matches_brute_force_on_the_real_rule(rule, poison):
    known = knowledge(rule, state=rule(knowledge().honest).state)
    direction = -(known.mean if isinstance(poison, us.AdaptiveIPM) else known.deviation)
    direction = direction / direction.norm()

    def shift(lies):
        return (rule(torch.cat([known.honest, lies]), known.state).value - known.mean) @ direction

    best = max(
        shift((known.mean + size * direction).expand(3, -1)) for size in torch.logspace(0, 3, 120)
    )
    assert shift(sent(poison, known)) >= 0.95 * best > 0


@pytest.mark.parametrize("name", POISONS)
@pytest.mark.parametrize("liars", [1, 3])
def test_no_poison_changes_what_it_is_shown(name, liars):
    known = knowledge(us.GuardedScreening(), 50, liars, us.State(round=150))
    before = known.honest.clone(), known.own.clone()
    assert sent(POISONS[name](), known).shape == (liars, 50)
    assert known.honest.equal(before[0]) and known.own.equal(before[1])
