import copy

import pytest
import torch
from torch import nn

from unswayed.adversarial.frozen import frozen
from unswayed.adversarial.layers.cudnn import RectifiedConvolution


class Residual(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.stem = style, nn.Conv2d(1, 8, 3, padding=1)
        self.layers = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.norm = nn.BatchNorm2d(8)
        self.norm.running_mean.normal_()

    def forward(self, x):
        first, second, third = self.layers
        x = self.stem(x).relu()
        x = torch.relu(self.norm(first(x)) + x)
        branch = second(x)
        if self.style == "in place":
            branch += x
            return nn.functional.relu(branch, inplace=True).flatten(1)
        if self.style == "onto the earlier":
            branch.add_(third(x))
            return branch.relu_().flatten(1)
        if self.style == "read twice":
            return (branch.relu() * branch).flatten(1)
        if self.style == "scaled":
            return torch.add(branch, x, alpha=2).relu().flatten(1)
        if self.style == "overwritten":
            other = third(x)
            branch[:, 0] = 0
            return (branch + other).relu().flatten(1)
        return (branch + third(x)).relu().flatten(1)


@pytest.mark.parametrize(
    ("style", "fused"),
    [
        ("projected", 2),
        ("in place", 2),
        ("onto the earlier", 1),
        ("read twice", 1),
        ("scaled", 1),
        ("overwritten", 1),
    ],
)
def test_only_what_is_safe_is_fused_into_a_convolution(style, fused, gpu, monkeypatch):
    calls, forward = [], RectifiedConvolution.forward
    monkeypatch.setattr(RectifiedConvolution, "forward", lambda *a: calls.append(1) or forward(*a))
    model, x = Residual(style).eval(), torch.rand(5, 1, 6, 6)
    points = x.double().requires_grad_()
    expected = copy.deepcopy(model).double()(points)
    slope = torch.randn(expected.shape)
    (steepest,) = torch.autograd.grad(expected, points, slope.double())
    with frozen(model.to(gpu), x.to(gpu), "float32") as fixed:
        found = fixed.gradient(x.to(gpu), lambda logits: slope.to(gpu))
    for ours, right in zip(found, (expected, steepest), strict=True):
        assert (ours.cpu() - right).norm() <= 1e-4 * right.norm()
    assert len(calls) == fused
