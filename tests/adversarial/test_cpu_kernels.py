"""Winograd's convolution and the pooling kernel, beside the plain model in float64."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, check_against_float64
from torch import nn
from torch.utils.checkpoint import checkpoint

import unswayed as us
from unswayed.adversarial.frozen import frozen
from unswayed.adversarial.layers import pooling, rerouting, tiled
from unswayed.core.products import has_onednn

pytestmark = pytest.mark.skipif(not has_onednn(torch.float32), reason="needs an x86 CPU")


@pytest.fixture
def launches(monkeypatch):
    """Sends even tiny layers through the kernels, and counts the calls of each."""
    seen = Counter()
    monkeypatch.setattr(rerouting, "tiling_pays", lambda x, weight, *_: weight.shape[1] % 32 == 0)
    monkeypatch.setattr(pooling, "_WORTH_COMPILING", 0)
    for module in (tiled, pooling):

        def launch(*job, module=module, launch=module.launch):
            seen[module] += 1
            launch(*job)

        monkeypatch.setattr(module, "launch", launch)
    return seen


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("padding", [0, 1, 2, (0, 1)])
@pytest.mark.parametrize(
    ("count", "inputs", "outputs", "sides"),
    [(3, 32, 32, (3, 3)), (5, 32, 96, (15, 18)), (2, 160, 64, (4, 9)), (9, 64, 32, (16, 16))],
)
def test_a_tiled_convolution_matches_float64(
    count, inputs, outputs, sides, padding, precision, launches
):
    if not has_onednn(getattr(torch, precision)):
        pytest.skip("needs bfloat16 instructions")
    layer = nn.Conv2d(inputs, outputs, 3, padding=padding, bias=inputs != 64)
    model = nn.Sequential(layer, nn.Flatten())
    check_against_float64(model, torch.rand(count, inputs, *sides), precision)
    assert launches[tiled] == 4


@pytest.mark.parametrize(("count", "side"), [(1, 4), (7, 12), (40, 10)])
def test_the_number_of_threads_changes_no_bit(count, side, launches, threads):
    model, x = nn.Sequential(nn.Conv2d(32, 96, 3), nn.Flatten()), torch.rand(count, 32, side, side)
    results = []
    for number in (1, 2, 3, 7):
        threads(number)
        with frozen(model, x, "float32") as fixed:
            results.append(fixed.gradient(x, torch.sin))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    assert launches[tiled] == 8


class Through(torch.autograd.Function):
    """A ReLU whose gradient passes everywhere."""

    forward = staticmethod(lambda ctx, x: x.relu())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.stem = wiring, nn.Conv2d(2, 64, 3, padding=1)
        self.a, self.b = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)
        self.thin, self.norm = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(64)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.wiring(self, self.stem(x).relu()).flatten(1)


WIRINGS = {
    "in a row": lambda m, x: m.b(m.a(x).relu_()).relu(),
    "residual": lambda m, x: (m.norm(m.b(m.a(x).relu())) + x).relu(),
    "two branches": lambda m, x: (m.a(x) + m.b(x)).relu(),
    "read by a kernel and by a sum": lambda m, x: m.a(x).tanh() + x,
    "read by a sum and by a kernel": lambda m, x: 2 * x + m.a(x).tanh(),
    "sliced channels": lambda m, x: torch.cat([m.thin(x[:, :32]), m.thin(x[:, 32:])], 1),
    "cropped": lambda m, x: F.pad(m.a(x[:, :, 1:-1, 2:]), (1, 2, 3, 0)),
    "transposed": lambda m, x: m.a(x.mT).mT,
    "averaged": lambda m, x: m.a(x).mean((2, 3)),
    "pooled after a ReLU": lambda m, x: m.b(F.max_pool2d(m.a(x).relu(), 2)),
    "pooled before a ReLU": lambda m, x: F.max_pool2d(m.a(x), (2, 2), 2).relu_(),
    "pooled twice over": lambda m, x: F.max_pool2d(x, 2) * F.max_pool2d(m.a(x), 2),
    "pooled otherwise": lambda m, x: F.max_pool2d(F.max_pool2d(m.a(x), 2, ceil_mode=True), 3, 2),
    "checkpointed": lambda m, x: m.b(checkpoint(lambda t: m.a(t).relu(), x, use_reentrant=False)),
    "its own gradient": lambda m, x: m.b(Through.apply(m.a(x))),
    "no ReLU for this batch": lambda m, x: m.a(x).relu() if len(x) == 2 else m.a(x),
    "no norm for this batch": lambda m, x: (m.norm if len(x) == 2 else torch.sin)(m.a(x)),
    "another sum for this batch": lambda m, x: (m.a(x) + (x if len(x) == 2 else -x)).relu(),
}


@pytest.mark.parametrize("wiring", WIRINGS)
@pytest.mark.parametrize("kernels", ["ours", "oneDNN's"])
def test_any_wiring_of_fused_layers_matches_float64(wiring, kernels, request):
    launches = request.getfixturevalue("launches") if kernels == "ours" else None
    check_against_float64(Wired(WIRINGS[wiring]), torch.rand(3, 2, 9, 8), "float32")
    assert launches is None or launches[tiled] >= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sides", [(2, 2), (6, 8), (7, 5)])
def test_pooling_breaks_ties_as_pytorch_does(dtype, sides):
    x = torch.randint(-1, 2, (3, 64, *sides)).to(dtype, memory_format=torch.channels_last)
    ours, theirs = pooling.Halve.apply(x.requires_grad_()), F.max_pool2d(x, 2)
    slope = torch.randn_like(theirs)
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(y, x, slope)[0] for y in (ours, theirs)))


class Differentiating(Wired):
    def forward(self, x):
        energy = super().forward(x).square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0].flatten(1)


def test_the_kernels_have_second_derivatives(launches):
    model = Differentiating(WIRINGS["pooled after a ReLU"])
    check_against_float64(model, torch.rand(3, 2, 8, 8), "float32")
    assert launches[tiled] and launches[pooling]


def test_a_search_through_the_kernels_finds_what_the_plain_one_does(monkeypatch):
    calls, forward = [], tiled.TiledConvolution.forward
    monkeypatch.setattr(
        tiled.TiledConvolution, "forward", lambda *a: calls.append(1) or forward(*a)
    )
    model, x = us.make_model("resnet18", (3, 16, 16), 10).eval(), torch.rand(16, 3, 16, 16)
    y, objective = model(x).argmax(1), us.PGDTraining(us.Linf(0.03), steps=3, precision="float32")
    start = objective.draw(x)
    found = objective.search(model, x, y, start)
    assert calls
    plain = objective.search(model.double(), x.double(), y, start.double())
    assert ((found - plain).abs() > 1e-6).float().mean() < 0.01


def test_the_kernels_are_right_with_narrower_registers():
    tests = "(tiled_convolution and float32) or ties or (wiring and ours) or match_numpy"
    files = __file__, ROOT / "tests/aggregators/test_particular_rules.py"
    command = [sys.executable, "-m", "pytest", *files, "-k", tests, "-p", "no:cacheprovider"]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
