import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unswayed as us
from unswayed.adversarial.chain import as_chain


class Dense(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(600, 90), middle, nn.Linear(90, 5, False)
        self.register_buffer("mean", torch.rand(30))

    def forward(self, x):
        x = ((x - self.mean) / 0.3).view(x.size(0), -1)
        return self.last(self.middle(self.first(x)))


def convolved(*layers):
    """Reads the 90 features as an image, and gives 90 again."""
    with torch.no_grad():
        size = nn.Sequential(*layers).eval()(torch.rand(1, 1, 9, 10)).numel()
    return nn.Sequential(Picture(), *layers, nn.Flatten(), nn.Linear(size, 90))


class Picture(nn.Module):
    def forward(self, x):
        return x.reshape(-1, 1, 9, 10)


def trained_norm(kind=nn.BatchNorm1d, size=90, **options):
    norm = kind(size, **options)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.relu())
    backward = staticmethod(lambda ctx, gradient: -gradient)


CHAINS = [
    nn.ReLU(inplace=True),
    nn.LeakyReLU(0.2, inplace=True),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Tanh(),
    nn.Sequential(nn.Dropout(), nn.Identity(), nn.Flatten()),
    trained_norm(),
    trained_norm(affine=False),
    torch.relu,
    convolved(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 6, 2), nn.Dropout2d()),
    convolved(nn.Conv2d(1, 8, 3, 2, 1), trained_norm(nn.BatchNorm2d, 8), nn.Conv2d(8, 6, 3, 2)),
    convolved(nn.MaxPool2d((3, 2), 2, 1, ceil_mode=True)),
]
OTHERS = [
    nn.LayerNorm(90),
    torch.sin,
    convolved(nn.Conv2d(1, 8, 1), nn.Conv2d(8, 8, 3, groups=2)),
    Reversed.apply,
    lambda x: x - x.relu(),
    lambda x: x.relu() if x.sum() > 0 else x,
    lambda x: (x.relu(), x)[1],
    lambda x: F.dropout(x, 0.0, training=True),
    lambda x: torch.div(x, 1e-3, rounding_mode="floor") / 1e3 + x,
]


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("middle", CHAINS + OTHERS)
def test_a_small_search_takes_the_step_that_autograd_does_in_float64(middle, count):
    model, x = Dense(middle).eval(), torch.rand(count, 20, 30)
    assert (as_chain(model, x) is not None) == (middle in CHAINS)
    objective = us.PGDTraining(us.L2(9.0, bounds=None), steps=1, step_size=1.0, precision="float32")
    y, before = torch.randint(5, (count,)), x.clone()
    step = objective.search(model, x, y, x) - x

    points = x.double().requires_grad_()
    loss = F.cross_entropy(copy.deepcopy(model).double()(points), y)
    expected = F.normalize(torch.autograd.grad(loss, points)[0].flatten(1)).view_as(x)
    assert (step - expected).norm() < 1e-3 * expected.norm()
    assert torch.equal(x, before)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_chain_leaves_its_input_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3)), torch.randn(6, 4)
    chain, points = as_chain(model, x), x.clone()
    chain.uphill(chain(x).softmax(1))(points)
    assert torch.equal(points, x) and x.min() < 0
