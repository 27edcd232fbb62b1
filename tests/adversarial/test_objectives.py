import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import conv_net
from torch import nn

import unswayed as us
from unswayed.adversarial.frozen import frozen

THREAT = us.Linf(0.1)
OBJECTIVES = [
    us.Standard(),
    us.TRADES(THREAT, steps=2),
    us.TRADES(us.L2(0.5), steps=2),
    us.PGDTraining(THREAT, steps=1),
    us.MART(THREAT, steps=2),
    us.AWP(us.TRADES(THREAT, steps=2)),
]
each_objective = pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda o: type(o).__name__)


def batch(count=16):
    return torch.rand(count, 1, 8, 8), torch.randint(4, (count,))


def plain_kl(clean, attacked):
    p, q = clean.softmax(1), attacked.softmax(1)
    return (p * (p / q).log()).sum(1)


def plain_trades(clean, attacked, y):
    return F.cross_entropy(clean, y) + 6 * plain_kl(clean, attacked).mean()


def plain_mart(clean, attacked, y):
    rival = attacked.softmax(1).scatter(1, y[:, None], 0).amax(1)
    doubt = 1 - clean.softmax(1)[range(len(y)), y]
    boosted = F.cross_entropy(attacked, y) - (1 - rival).log().mean()
    return boosted + 6 * (doubt * plain_kl(clean, attacked)).mean()


@pytest.mark.parametrize(
    ("kind", "plain"),
    [
        (us.TRADES, plain_trades),
        (us.MART, plain_mart),
        (us.PGDTraining, lambda clean, attacked, y: F.cross_entropy(attacked, y)),
    ],
)
def test_loss_and_gradients_match_float64(kind, plain):
    model, (x, y) = conv_net(), batch()
    model.dropout.eval()
    wide, objective = copy.deepcopy(model).double(), kind(THREAT, precision="float32")
    perturbed = objective.perturb(model, x, y)
    loss = objective.loss(model, x, y, perturbed)
    expected = plain(wide(x.double()), wide(perturbed.double()), y)
    loss.backward(), expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for own, other in zip(model.parameters(), wide.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad.float(), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("threat", [us.Linf(0.1), us.Linf(2 / 255), us.L2(0.5)], ids=str)
def test_fast_search_raises_kl_as_far_as_a_plain_one(digits, precision, threat):
    (x, y), model = digits.train.first(512).tensors(), conv_net(10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(25):
        optimizer.zero_grad(), F.cross_entropy(model(x), y).backward(), optimizer.step()
    model.eval()
    trades = us.TRADES(threat, steps=10, precision=precision)
    start = points = trades.draw(x)
    clean = model(x).detach()
    for _ in range(10):
        points = points.detach().requires_grad_()
        loss = F.kl_div(model(points).log_softmax(1), clean.softmax(1), reduction="sum")
        (gradient,) = torch.autograd.grad(loss, points)
        step = (
            gradient.sign()
            if threat.norm == "L∞"
            else F.normalize(gradient, dim=(1, 2, 3), eps=1e-30)
        )
        points = threat.project(x, points + threat.epsilon / 4 * step)
    fast = trades.search(model, x, y, start)
    assert plain_kl(clean, model(fast)).mean() >= 0.98 * plain_kl(clean, model(points)).mean()
    assert (threat.distance(x, fast) <= threat.epsilon + 1e-6).all()


@pytest.mark.parametrize(("name", "folds"), [(None, 1), ("resnet18", 20), ("preact-resnet18", 8)])
def test_folding_batch_norm_changes_no_logit_or_gradient(name, folds):
    model = conv_net() if name is None else us.make_model(name, (1, 8, 8), 4)
    x, _ = batch(8)
    model(x)
    x.requires_grad_()
    expected = model.eval()(x)
    with frozen(model, x, "float32") as fixed:
        for _ in range(2):
            logits, gradient = fixed.gradient(x, torch.ones_like)
    assert sum(fusion.norm is not None for fusion in fixed.layers.fusions.values()) == folds
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(
        gradient, torch.autograd.grad(expected.sum(), x)[0], atol=1e-5, rtol=1e-3
    )


def test_search_leaves_modes_statistics_and_gradients_alone():
    model, (x, y) = conv_net(), batch()
    model.other.eval()
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    us.TRADES(THREAT).perturb(model, x, y)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert [module.training for module in model.modules()] == modes
    assert all(weight.grad is None for weight in model.parameters())


@each_objective
def test_extreme_logits_give_finite_gradients(objective):
    model = nn.Linear(3, 3)
    model.bias.data = torch.tensor([200.0, 0, -5])
    loss = objective(model, torch.rand(4, 3), torch.tensor([0, 1, 2, 0]))
    loss.backward()
    assert loss.isfinite() and all(weight.grad.isfinite().all() for weight in model.parameters())


@each_objective
@pytest.mark.parametrize(("outputs", "count"), [(1, 5), (2, 1), (3, 5), (100, 5)])
def test_any_number_of_classes_and_examples(objective, outputs, count):
    model = nn.Linear(6, outputs)
    objective(model, torch.rand(count, 6), torch.randint(max(outputs, 2), (count,))).backward()
    assert model.weight.grad.abs().sum() > 0


@each_objective
def test_channels_last_inputs_and_outputs_with_a_logits_attribute(objective):
    class Wrapped(nn.Sequential):
        def forward(self, x):
            return SimpleNamespace(logits=super().forward(x))

    plain = nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten())
    x, y = torch.rand(4, 3, 8, 8), torch.arange(4)
    losses = []
    for model, inputs in ((plain, x), (Wrapped(*plain), x.to(memory_format=torch.channels_last))):
        torch.manual_seed(1)
        losses.append(objective(model, inputs, y).item())
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@each_objective
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_modes_give_a_loss(objective, mode):
    model = conv_net().eval()
    with mode():
        assert objective(model, *batch()) > 0


def test_unlabelled_examples_join_only_the_robust_term():
    model, x, y = nn.Linear(5, 3), torch.rand(6, 5), torch.tensor([0, 1, 2, -1, -1, -1])
    trades = us.TRADES(THREAT)
    perturbed = trades.perturb(model, x, y)
    expected = (
        F.cross_entropy(model(x[:3]), y[:3]) + 6 * plain_kl(model(x), model(perturbed)).mean()
    )
    torch.testing.assert_close(trades.loss(model, x, y, perturbed), expected)


def test_awp_takes_the_gradient_at_pushed_weights():
    model, x, y = nn.Linear(5, 3), torch.rand(8, 5), torch.randint(3, (8,))
    pushed = copy.deepcopy(model)
    (slope,) = torch.autograd.grad(F.cross_entropy(model(x), y), model.weight)
    pushed.weight.data += 0.1 * model.weight.data.norm() * slope / slope.norm()
    F.cross_entropy(pushed(x), y).backward()
    us.AWP(us.PGDTraining(us.Linf(0)), gamma=0.1)(model, x, y).backward()
    torch.testing.assert_close(model.weight.grad, pushed.weight.grad)


def test_threats_refuse_what_the_user_cannot_mean():
    with pytest.raises(us.UnswayedError, match="8/255"):
        us.Linf(8)
    with pytest.raises(us.UnswayedError, match="128/255"):
        us.L2(128).check(torch.rand(2, 3, 32, 32))
    with pytest.raises(us.UnswayedError, match=r"span \[-2, 3\].*normalisation.*bounds=None"):
        THREAT.check(torch.tensor([[-2.0, 3]]))
    THREAT.check(torch.tensor([[-3e-8, 1]]))


@pytest.mark.parametrize("kind", [us.Linf, us.L2])
def test_scaled_threats_keep_frozen_features_still(kind):
    threat, x = kind(0.5, None, [10, 0, 1]), torch.randn(50, 3)
    moved = us.PGDTraining(threat).perturb(nn.Linear(3, 2), x, torch.randint(2, (50,))) - x
    assert (moved[:, 1] == 0).all()
    order = torch.inf if kind is us.Linf else 2
    sizes = (moved[:, ::2] / torch.tensor([10, 1])).norm(p=order, dim=1)
    torch.testing.assert_close(sizes, torch.full((50,), 0.5))


@each_objective
@pytest.mark.parametrize("mixed", [True, False])
def test_every_weight_gets_a_gradient_in_the_users_own_low_precision(objective, mixed):
    model, (x, y) = conv_net(), batch()
    model, x = (model, x) if mixed else (model.bfloat16(), x.bfloat16())
    with torch.autocast("cpu", enabled=mixed):
        loss = objective(model, x, y)
    loss.backward()
    assert all(layer.weight.grad.abs().sum() > 0 for layer in (model.first, model.head))


@pytest.mark.parametrize("kind", [us.Linf, us.L2])
def test_a_nan_in_the_gradient_moves_nothing(kind):
    gradient = torch.tensor([torch.nan, -3.0]).repeat(40, 1)
    assert kind(0.1).ascent(gradient).equal(torch.tensor([0.0, -1.0]).repeat(40, 1))
