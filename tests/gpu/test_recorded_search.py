"""A replayed search must find what the same search finds on a CPU, whatever the model does."""

import copy
import gc
import random
import weakref

import pytest
import torch
from helpers import conv_net
from torch import nn

import unswayed as us

BALL = us.L2(0.5)  # Unlike a sign, its steps move smoothly with the gradient.
SHIFT = 0.0


@pytest.fixture
def check_against_cpu(gpu, plainly):
    def check(objective, model, tolerance=0.02):
        x, y = torch.rand(16, 1, 8, 8), torch.randint(4, (16,))
        start, on_cpu = objective.draw(x), copy.deepcopy(model).cpu().double()
        with plainly():
            expected = objective.search(on_cpu, x.double(), y, start.double()) - x
        found = objective.search(model, x.to(gpu), y.to(gpu), start.to(gpu)).cpu() - x
        assert (found - expected).norm() <= tolerance * expected.norm()

    return check


def train_a_little(model, objective):
    device = next(model.parameters()).device
    x, y = torch.rand(16, 1, 8, 8).to(device), torch.randint(4, (16,)).to(device)
    model.zero_grad()
    objective(model, x, y).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (us.TRADES, "custom"),
        (us.MART, "custom"),
        (us.TRADES, "mlp"),
        (us.PGDTraining, "small-cnn"),
        (us.TRADES, "resnet18"),
        (us.PGDTraining, "preact-resnet18"),
    ],
)
def test_a_replayed_search_follows_training(kind, name, gpu, replays, check_against_cpu):
    model = (conv_net() if name == "custom" else us.make_model(name, (1, 8, 8), 4)).to(gpu)
    objective = kind(BALL, steps=2, start="uniform", precision="float32")
    for _ in range(3):
        train_a_little(model, objective)
        check_against_cpu(objective, model, 0.05)
    assert len(replays) == 5 * 3


@pytest.mark.parametrize("name", ["custom", "small-cnn", "resnet18", "wrn-34-10"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_replay_in_bfloat16_raises_the_loss_as_far_as_float32(name, autocast, real_gpu, replays):
    gpu = real_gpu
    model = (conv_net() if name == "custom" else us.make_model(name, (1, 8, 8), 4)).to(gpu)
    x, y = torch.rand(16, 1, 8, 8).to(gpu), torch.randint(4, (16,)).to(gpu)
    fast, exact = (us.TRADES(us.Linf(0.1), precision=p) for p in ("auto", "float32"))
    for _ in range(4):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            train_a_little(model, us.TRADES(us.Linf(0.1), beta=0.1, steps=1))
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        replays.clear()
        found = fast.perturb(model, x, y)
    assert replays
    with torch.no_grad():
        clean = model.eval()(x).double().log_softmax(1)
        ours, right = (
            (clean.exp() * (clean - model(points).double().log_softmax(1))).sum()
            for points in (found, exact.perturb(model, x, y))
        )
    assert ours >= 0.8 * right


class Moody(nn.Module):
    def __init__(self, mood):
        super().__init__()
        self.first, self.second = nn.Linear(64, 32), nn.Linear(32, 4)
        self.mood, self.gain, self.options, self.calls = mood, 1.0, {"gain": 1.0}, 0

    def forward(self, x):
        x = x.flatten(1) + SHIFT
        if self.mood == "branches" and x.mean() > 0.5:
            x = 1 - x
        if self.mood == "masks":
            x = x - x[x > 0.5].mean().detach()
        if self.mood == "copies":
            x = x * torch.linspace(1, 2, 64).to(x)
        if self.mood == "waits" and x.is_cuda:
            torch.cuda.synchronize()
        self.calls += self.mood == "counts"
        if self.mood == "draws":
            random.random()
        return self.second(torch.sin(self.gain * self.options["gain"] * self.first(x)))


@pytest.mark.parametrize("mood", ["branches", "masks", "copies", "waits", "counts", "draws"])
def test_a_model_that_cannot_be_recorded_still_runs_and_spoils_nothing(
    mood, gpu, replays, check_against_cpu
):
    if gpu != "cuda" and mood in ("copies", "waits"):
        pytest.skip("needs a CUDA GPU")
    objective, model = us.PGDTraining(BALL, steps=3), Moody(mood).to(gpu)
    for _ in range(4):
        check_against_cpu(objective, model)
    assert not replays
    assert not torch.rand(4, device=gpu).equal(torch.rand(4, device=gpu))
    torch.cuda.empty_cache()
    calm = Moody("calm").to(gpu)
    for _ in range(3):
        check_against_cpu(objective, calm)
    assert replays


@pytest.mark.parametrize("change", ["attribute", "option", "global", "weights", "layer", "hook"])
def test_a_change_to_the_model_takes_effect_at_once(
    change, gpu, replays, check_against_cpu, monkeypatch
):
    objective, model = us.PGDTraining(BALL, steps=3), Moody("calm").to(gpu)
    for _ in range(3):
        check_against_cpu(objective, model)
    assert replays
    if change == "attribute":
        model.gain = 5.0
    elif change == "option":
        model.options["gain"] = 5.0
    elif change == "global":
        monkeypatch.setitem(globals(), "SHIFT", 3.0)
    elif change == "weights":
        model.first.weight.data = torch.randn_like(model.first.weight)
    elif change == "layer":
        model.second = nn.Sequential(nn.Softplus(), model.second)
    else:
        model.first.register_forward_hook(lambda module, inputs, output: 5 * output)
    for _ in range(3):
        check_against_cpu(objective, model)


def test_a_recording_ends_with_its_model(gpu, replays):
    model = conv_net().to(gpu)
    for _ in range(3):
        train_a_little(model, us.TRADES(BALL, steps=1))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert replays and alive() is None
