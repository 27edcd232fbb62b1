import itertools

import pytest
import torch
from helpers import check_against_float64
from torch import nn
from torch.utils.checkpoint import checkpoint

import unswayed as us
from unswayed.adversarial.frozen import frozen
from unswayed.core.fastpath import FastModel

SHAPES = [(3, 1, 0, 1), (3, 1, 1, 1), (1, 1, 2, 1), (7, 2, 3, 1), (3, 2, 0, 2), (2, 1, 1, 3)]
SHAPES += [((3, 1), (1, 2), (0, 1), (2, 1)), (3, 1, "same", 1), (4, 4, 0, 1)]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("channels", "shape"), list(itertools.product([1, 3, 8], SHAPES)))
def test_a_frozen_convolution_of_any_geometry_matches_float64(channels, shape, precision):
    model = nn.Sequential(nn.Conv2d(channels, 6, *shape, bias=channels != 3), nn.Flatten())
    check_against_float64(model, torch.rand(5, channels, 13, 10), precision)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_grouped_reflected_shared_and_wide_layers_match_float64(precision):
    shared = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
    model = nn.Sequential(
        nn.Conv2d(3, 3, 3, groups=3),
        nn.Conv2d(3, 8, 1),
        shared,
        nn.Conv2d(8, 8, 1, groups=2),
        shared,
        nn.Flatten(),
        nn.Linear(8 * 64, 200),
        nn.SiLU(inplace=True),
        nn.Linear(200, 4),
    )
    check_against_float64(model, torch.rand(5, 3, 10, 10), precision)


class Differentiating(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(288, 200), nn.Tanh()
        )

    def forward(self, x):
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0].flatten(1)


def test_a_model_that_takes_gradients_itself_is_differentiated_through_them():
    check_against_float64(Differentiating(), torch.rand(5, 1, 8, 8), "float32")


def test_bfloat16_sees_a_perturbation_that_it_cannot_hold():
    edges = nn.Sequential(nn.Conv2d(1, 8, (1, 2), bias=False), nn.Flatten())
    edges[0].weight.data[:] = torch.tensor([1.0, -1.0])
    x = torch.tensor([0.7501, 0.75]).expand(2, 1, 1, 2)
    with frozen(edges, x, "bfloat16") as fixed:
        for model in (fixed, FastModel(edges, "bfloat16")):
            torch.testing.assert_close(model(x), torch.full((2, 8), 1e-4), rtol=0.02, atol=0)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.depthwise = nn.Conv2d(3, 64, 2, 2), nn.Conv2d(64, 64, 3, 2, groups=64)
        self.wide, self.narrow = nn.Linear(64, 1024), nn.Linear(1024, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)

    def forward(self, x):
        tokens = self.depthwise(self.patches(x)).flatten(2).mT
        tokens = self.narrow(self.wide(tokens).tanh_()).add_(1)
        heads = tokens[:, None]
        tokens = nn.functional.scaled_dot_product_attention(heads, heads, value=heads)[:, 0]
        return self.block(tokens).flatten(1)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_depthwise_layers_attention_and_layers_over_tokens_match_float64(precision):
    check_against_float64(Attending(), torch.rand(9, 3, 22, 22), precision)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_model_that_recomputes_its_activations_trains_alike(precision):
    layers = nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 3)
    x, y = torch.rand(16, 1, 8, 8), torch.randint(3, (16,))
    trades, gradients = us.TRADES(us.L2(0.5), steps=2, precision=precision), []
    for model in (nn.Sequential(*layers), Checkpointed(*layers)):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(trades(model, x, y), layers[0].weight)[0])
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()
