import copy
import json

import pytest
import torch
from helpers import conv_net
from scipy.stats import binomtest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import unswayed as us
from unswayed.adversarial.attacks.apgd import checkpoints
from unswayed.adversarial.attacks.fab import shortest_move
from unswayed.models.weights import load_weights

THREAT = us.Linf(0.1)


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.zeros_like(gradient)


def linear_problem(classes, threat):
    """A linear model, with each example's exact distance from the boundary in radii."""
    model, x = nn.Linear(12, classes), torch.randn(200, 12)
    logits, y = model(x).detach(), model(x).argmax(1)
    dual = (model.weight[y][:, None] - model.weight).norm(p=1 if threat.norm == "L∞" else 2, dim=2)
    distances = ((logits.amax(1, keepdim=True) - logits) / dual).nan_to_num(torch.inf).amin(1)
    return model, (x, y), distances.detach() / threat.epsilon


@pytest.fixture(scope="module")
def trained(digits_run, digits):
    return us.load(digits_run), digits.test.first(100).tensors()


@pytest.mark.parametrize("threat", [us.Linf(0.1, None), us.L2(0.3, None)], ids=str)
@pytest.mark.parametrize(
    ("attack", "classes", "slack"),
    [
        ("default", 5, 0.001),
        ("default", 2, 0.001),
        ("default", 100, 0.001),
        ("pgd", 2, 0.02),
        ("fgsm", 2, 0.001),
        ("apgd", 2, 0.001),
        (us.APGD(30, "margin", targets=9), 5, 0.001),
        (us.APGD(30, "dlr", targets=9), 3, 0.001),
        (us.FAB(20), 5, 0.06),
        (us.Square(1000), 2, 0.1),
    ],
    ids=str,
)
def test_attacks_find_the_exact_answer_for_a_linear_model(threat, attack, classes, slack):
    model, data, distances = linear_problem(classes, threat)
    report = us.evaluate(model, data, threat, attack)
    assert (distances < 1 - slack).sum() > 10
    assert report.robust[distances > 1.001].all()
    assert not report.robust[distances < 1 - slack].any()


def test_apgd_halves_at_the_published_steps():
    assert checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_shortest_move_within_bounds():
    point, gradient, gain = (
        torch.tensor([[0.9, 0.5]]),
        torch.tensor([[2.0, -1]]),
        torch.tensor([0.5]),
    )
    for threat in (us.Linf(0.1), us.L2(0.1)):  # The first feature stops at 1, after gaining 0.2.
        move = shortest_move(threat, point, gradient, gain)
        torch.testing.assert_close(move, torch.tensor([[0.1, -0.3]]))


@pytest.mark.parametrize("threat", [THREAT, us.L2(0.6)], ids=str)
def test_returned_examples_are_inside_and_misclassified(trained, threat):
    model, (x, y) = trained
    report = us.evaluate(model, (x, y), threat)
    points, index = report.adversarial, report.adversarial_index
    assert index.tolist() == (report.correct & ~report.robust).nonzero()[:, 0].tolist() != []
    assert (threat.distance(x[index], points) <= threat.epsilon + 1e-6).all()
    assert points.min() >= 0 and points.max() <= 1
    assert all(model(point[None]).argmax() != y[i] for point, i in zip(points, index, strict=True))
    assert report.robust_error == pytest.approx(1 - report.robust.float().mean().item())
    assert report.natural_error == pytest.approx((model(x).argmax(1) != y).float().mean().item())
    assert sum(report.by_attack.values()) == len(index)
    assert sum(c["examples"] * c["boundary_error"] for c in report.by_class) == pytest.approx(
        len(index)
    )
    expected = binomtest(int(report.robust.sum()), 100).proportion_ci(method="wilson")
    assert report.interval == pytest.approx(tuple(expected))
    assert not report.masking and "no certificate" in repr(report)


@pytest.mark.parametrize(
    ("before", "after", "sign"),
    [
        (None, lambda z: 1000 * z, "saturated"),
        (None, lambda z: z.softmax(1), "softmax"),
        (None, lambda z: (1000 * z).softmax(1), "softmax"),
        (lambda x: (x * 255).round() / 255, None, "zero gradients"),
        (lambda x: (x * 255 + 0.5).byte() / 255, None, "zero gradients"),
        (NoGradient.apply, None, "zero gradients"),
        (None, NoGradient.apply, "zero gradients"),
        (lambda x: torch.from_numpy(x.numpy()), None, "zero gradients"),
        (lambda x: 2 * x.detach() - x, None, "misleading"),
        (lambda x: x + 0.01 * torch.randn_like(x), None, "random"),
    ],
)
def test_masking_is_named_and_does_not_help(trained, before, after, sign):
    model, data = trained
    threat = us.Linf(0.2)
    masked = nn.Sequential(Applied(before or torch.clone), model, Applied(after or torch.clone))
    report = us.evaluate(masked, data, threat, "default" if sign != "random" else "quick")
    plain = us.evaluate(model, data, threat, "quick")
    assert report.accuracy == pytest.approx(plain.accuracy, abs=0.02)
    assert report.robust_accuracy <= plain.robust_accuracy + 0.03 < plain.accuracy - 0.3
    assert any(sign in found for found in report.masking)


def test_a_model_in_training_mode_is_left_as_it_was():
    model, x = conv_net(), torch.rand(30, 1, 8, 8)
    y = copy.deepcopy(model).eval()(x).argmax(1)
    model.other.eval()
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    reports = [us.evaluate(model, (x, y), us.Linf(0.01), "fgsm", batch_size=n) for n in (1, 7, 64)]
    assert all(r.correct.all() and r.robust.equal(reports[0].robust) for r in reports)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.norm.training and not model.other.training and model.head.weight.grad is None
    assert torch.get_rng_state().equal(rng)


def test_low_precision_searches_but_float32_decides():
    model, x = conv_net().eval(), torch.rand(60, 1, 8, 8)
    y, threat = model(x).argmax(1), us.Linf(0.01)
    low, full = (
        us.evaluate(model, (x, y), threat, "quick", precision=p) for p in ("bfloat16", "float32")
    )
    assert 0 < low.robust.sum() <= full.robust.sum() + 1 < 60
    assert (model(low.adversarial).argmax(1) != y[low.adversarial_index]).all()


def test_degenerate_cases_give_a_normal_report(trained):
    model, (x, y) = trained
    assert (zero := us.evaluate(model, (x, y), us.Linf(0))).robust.equal(zero.correct)
    assert us.evaluate(model, (x, (model(x).argmax(1) + 1) % 10), THREAT).natural_error == 1
    assert us.evaluate(model, (x, y), us.Linf(0.9)).robust_error == 1
    assert len(us.evaluate(model, (x[:1], y[:1]), THREAT, "quick").robust) == 1


def test_nan_outputs_count_as_errors():
    model = Applied(lambda x: torch.cat([1 + 0 * (x - 0.3).sqrt(), 0 * x], 1))
    x, y = torch.tensor([[0.1], [0.35], [0.9]]), torch.zeros(3)
    report = us.evaluate(model, (x, y), THREAT)
    assert report.correct.tolist() == [False, True, True]
    assert report.robust.tolist() == [False, False, True]


def test_datasets_loaders_arrays_and_inference_mode_agree(trained):
    model, (x, y) = trained
    expected, dataset = us.evaluate(model, (x, y), THREAT, "quick").robust, TensorDataset(x, y)
    for data in (dataset, DataLoader(dataset, batch_size=7), (x.double().numpy(), y.numpy())):
        assert us.evaluate(model, data, THREAT, "quick").robust.equal(expected)
    with torch.inference_mode():
        assert us.evaluate(model, (x.clone(), y.clone()), THREAT, "quick").robust.equal(expected)


def test_transfer_from_a_copy_is_as_strong_as_pgd(trained):
    model, data = trained
    transferred = us.evaluate(model, data, THREAT, us.Transfer(copy.deepcopy(model)))
    strongest, pgd = (us.evaluate(model, data, THREAT, name) for name in ("default", "pgd"))
    assert strongest.robust_accuracy <= transferred.robust_accuracy <= pgd.robust_accuracy + 0.02


def test_an_interrupted_evaluation_resumes(trained, digits, tmp_path):
    model, data = trained[0], digits.train

    def stop(share):
        if share > 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        us.evaluate(model, data, THREAT, "quick", checkpoint=tmp_path, progress=stop)
    seen = []
    resumed = us.evaluate(model, data, THREAT, "quick", checkpoint=tmp_path, progress=seen.append)
    assert min(seen) > 2 / 3
    assert resumed.robust.equal(us.evaluate(model, data, THREAT, "quick").robust)
    other = us.evaluate(model, data, us.Linf(0.2), "quick", checkpoint=tmp_path)
    assert other.robust_accuracy < resumed.robust_accuracy - 0.1


def test_accuracy_curve_follows_a_linear_model_exactly():
    threat = us.Linf(0.2, None)
    model, data, distances = linear_problem(2, threat)
    for epsilon, accuracy in us.accuracy_curve(model, data, threat):
        assert accuracy == pytest.approx((distances > epsilon / 0.2).float().mean().item())


def test_bad_arguments_name_the_fix(trained):
    model, (x, y) = trained
    with pytest.raises(us.UnswayedError, match="Did you mean 'standard'"):
        us.evaluate(model, (x, y), THREAT, "standrd")
    with pytest.raises(us.UnswayedError, match="from 0 to 9"):
        us.evaluate(model, (x, y + 1), THREAT)


@pytest.fixture(scope="module")
def authors(shared):
    model = us.make_model("small-cnn", (1, 28, 28), 10)
    load_weights(model, shared / "models/trades-mnist-smallcnn.safetensors")
    return model, us.load_data(shared / "data/mnist").test


def test_the_authors_model_has_its_published_accuracy(authors, shared):
    model, test = authors
    assert us.evaluate(model, test, us.Linf(0)).accuracy == 0.9948
    reference = json.loads((shared / "models/trades-mnist-smallcnn.reference.json").read_text())
    found = us.evaluate(model, test.first(500), us.Linf(0.3), us.PGD(40, 0.01))
    assert (~found.robust).sum().item() == pytest.approx(len(reference["broken_by_pgd40"]), abs=3)


class Centering(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        torch.manual_seed(1)
        self.in_place, self.head = in_place, nn.Linear(64, 4)

    def forward(self, x):
        x = x if self.in_place else x.clone()
        x -= 0.5
        return self.head(x.flatten(1))


@pytest.mark.parametrize("attack", [us.Square(200), "quick", us.FAB(10)], ids=str)
def test_a_model_that_changes_its_input_in_place_gets_the_same_verdicts(attack):
    x = torch.rand(50, 1, 8, 8)
    y, before = Centering(False)(x).argmax(1), x.clone()
    found, expected = (
        us.evaluate(Centering(in_place), (x, y), us.Linf(0.01), attack).robust
        for in_place in (True, False)
    )
    assert found.equal(expected) and not found.all() and x.equal(before)
    trades, losses = us.TRADES(us.Linf(0.1)), []
    for in_place in (True, False):
        losses.append(trades(Centering(in_place), x, y))
    assert losses[0] == losses[1] and x.equal(before)


def test_a_convolutional_model_that_calls_numpy_is_evaluated():
    model, x = conv_net().eval(), torch.rand(6, 1, 8, 8)
    y, threat = model(x).argmax(1), us.Linf(0.4)
    expected = us.evaluate(model, (x, y), threat, "quick")
    model.register_forward_pre_hook(lambda _, inputs: torch.from_numpy(inputs[0].numpy()))
    report = us.evaluate(model, (x, y), threat, "quick")
    assert "zero gradients" in report.masking[0]
    assert report.robust.equal(expected.robust)
