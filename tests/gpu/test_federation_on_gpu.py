"""Rules, poisons and clients must do on a GPU what they do on a CPU."""

import copy

import pytest
import torch
from helpers import conv_net
from torch import nn

import unswayed as us
from unswayed.aggregators import RULES
from unswayed.aggregators.kernels import inner_products
from unswayed.experiment.methods import make_poison, make_rule
from unswayed.poisons import POISONS

EXACT = us.Standard(precision="float32")
NAMES = [*RULES, "arc+nnm+trimmed-mean", "bucketing+median"]


def play(model, digits, rounds=4, **options):
    shards = [shard.tensors() for shard in us.partition(digits.train, 5)]
    federation = us.Federation(model, shards, **{"objective": EXACT, "lr": 0.02, **options})
    federation.run(rounds)
    return federation.messages.cpu()


def check_close(found, expected, tolerance):
    found, expected = (rows.nan_to_num(0, 0, 0).double() for rows in (found, expected))
    assert ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("length", [30, 400_003])
def test_every_rule_agrees_with_the_cpu(name, length, real_gpu):
    radius = 4.0 * length**0.5 if name in ("screening", "centered-clipping") else None
    rule, states = make_rule(name, radius, 2), [None, None]
    for round in range(3):
        x = torch.randn(11, length) * torch.linspace(0.5, 3, 11)[:, None] + 0.3
        x[3, 5] = torch.nan if round == 1 else 0
        here, there = rule(x, states[0]), rule(x.cuda(), states[1])
        states = [here.state, there.state]
        torch.testing.assert_close(there.value, here.value.cuda(), atol=1e-4, rtol=1e-4)
        assert there.reasons == here.reasons


def test_inner_products_in_chunks_match_numpy(gpu):
    x = torch.randn(9, 20_003)
    found = inner_products(*(part.to(gpu) for part in (x[:7], x[7], x[8])))
    torch.testing.assert_close(torch.from_numpy(found), x[:8].double() @ x.double().T)


@pytest.mark.parametrize("rows", [2, 11, 20, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_sorting_kernel_is_exact(rows, dtype, real_gpu):
    triton_sort = pytest.importorskip("unswayed.aggregators.triton_sort")
    block = torch.randn(rows, 5000, dtype=dtype, device="cuda").round(decimals=2)[:, 3:-6]
    assert triton_sort.sort_columns(block).equal(block.sort(0).values)


@pytest.mark.parametrize("name", POISONS)
def test_every_poison_agrees_with_the_cpu(name, digits, real_gpu):
    model, options = us.make_model("mlp", (1, 8, 8), 10), {"poison": make_poison(name)}
    found = play(copy.deepcopy(model).cuda(), digits, byzantine=2, **options)
    check_close(found, play(model, digits, byzantine=2, **options), 0.02)


def normalised():
    model = conv_net(10)
    model.dropout = nn.Identity()
    return model


@pytest.mark.parametrize("name", ["mlp", "small-cnn", "batch-norm"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_steps": 3},
        {"participation": 0.6},
        {"objective": us.TRADES(us.L2(0.5), steps=2, start="uniform", precision="float32")},
    ],
    ids=lambda options: "".join(options),
)
def test_replayed_clients_agree_with_the_cpu(name, options, digits, gpu, replays, plainly):
    model = normalised() if name == "batch-norm" else us.make_model(name, (1, 8, 8), 10)
    found = play(copy.deepcopy(model).to(gpu), digits, **options)
    assert replays
    with plainly():
        check_close(found, play(model, digits, **options), 0.02)


def test_replayed_dropout_draws_what_plain_dropout_draws(digits, real_gpu, replays, plainly):
    model = us.make_model("mlp", (1, 8, 8), 10, dropout=0.5).cuda()
    found = play(copy.deepcopy(model), digits)
    assert replays
    with plainly():
        check_close(found, play(model, digits), 1e-4)
