import copy

import plugins
import pytest
import torch
import torch.nn.functional as F
from helpers import flat_weights
from torch import nn

import unswayed as us
from unswayed.experiment.measuring import accuracy_of
from unswayed.federated.server import Stalled


def one_example_shards():
    """With one example each, a client's batch is known."""
    return [(torch.rand(1, 5), torch.tensor([label])) for label in (0, 1, 2)]


def plain_gradient(model, x, y):
    return torch.cat(
        [
            g.flatten()
            for g in torch.autograd.grad(F.cross_entropy(model(x.double()), y), model.parameters())
        ]
    )


def step(model, direction):
    nn.utils.vector_to_parameters(flat_weights(model) - 0.1 * direction, model.parameters())


def test_client_momentum_matches_a_plain_float64_loop():
    model, shards = nn.Linear(5, 3), one_example_shards()
    plain, momenta = copy.deepcopy(model).double(), None
    us.Federation(model, shards, aggregator=us.Mean()).run(6)
    for _ in range(6):
        gradients = torch.stack([plain_gradient(plain, *shard) for shard in shards])
        momenta = gradients if momenta is None else 0.9 * momenta + 0.1 * gradients
        step(plain, momenta.mean(0))
    torch.testing.assert_close(flat_weights(model), flat_weights(plain).float())


def test_local_steps_are_weighted_fedavg():
    model, shards = nn.Linear(5, 3), one_example_shards()
    ends = []
    for shard in shards:
        local = copy.deepcopy(model).double()
        for _ in range(4):
            step(local, plain_gradient(local, *shard))
        ends.append(flat_weights(local).float())
    us.Federation(model, shards, aggregator=us.Mean(), local_steps=4, weights=[2, 1, 1]).step()
    torch.testing.assert_close(flat_weights(model), (2 * ends[0] + ends[1] + ends[2]) / 4)


@pytest.mark.parametrize(
    "objective",
    [
        us.Standard(),
        us.TRADES(us.Linf(0.1), steps=2, start="uniform"),
        us.MART(us.L2(0.5), steps=2),
    ],
)
@pytest.mark.parametrize("participation", [1, 0.5])
def test_batched_clients_agree_with_a_loop(digits, objective, participation):
    model, shards, messages = us.make_model("mlp", (1, 8, 8), 10), us.partition(digits.train, 4), []
    for batched in (True, False):
        federation = us.Federation(
            copy.deepcopy(model), shards, objective=objective, participation=participation
        )
        federation.clients.batched = batched
        federation.run(3)
        assert federation.clients.batched == batched
        messages.append(federation.messages)
    torch.testing.assert_close(*messages, atol=1e-5, rtol=1e-3)


def test_idle_clients_last_messages_stand(digits):
    federation = us.Federation(plugins.tiny(), us.partition(digits.train, 8), participation=0.25)
    federation.step()
    before = federation.messages.clone()
    federation.step()
    assert (federation.messages != before).any(1).sum() == 2


@pytest.mark.parametrize("poison", [us.IPM(10), us.NaN(), us.SignFlip(5)], ids=str)
def test_batch_norm_statistics_stay_valid(digits, poison):
    model, rng = plugins.with_batch_norm(), torch.get_rng_state()
    us.Federation(model, us.partition(digits.train, 5), byzantine=2, poison=poison).run(60)
    assert (model[2].running_var > 0).all() and model[2].running_mean.abs().max() > 0.1
    assert accuracy_of(model, digits.test) > 0.8
    assert torch.get_rng_state().equal(rng)


def test_frozen_and_tied_weights(digits):
    first, second, head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)
    second.weight = first.weight
    head.bias.requires_grad_(False)
    model, before = nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, head), head.bias.clone()
    us.Federation(model, us.partition(digits.train, 4), lr=0.3).run(120)
    assert head.bias.equal(before) and second.weight is first.weight
    assert accuracy_of(model, digits.test) > 0.8


def test_a_radius_that_keeps_nobody_stops_the_run_with_the_fix(digits):
    model = plugins.tiny()
    before, federation = (
        flat_weights(model),
        us.Federation(model, us.partition(digits.train, 6), aggregator=us.Screening(1e-6)),
    )
    with pytest.warns(us.NobodyKeptWarning), pytest.raises(Stalled, match="would pass at"):
        federation.run(100)
    assert flat_weights(model).equal(before)


def test_the_ledger_says_who_was_dropped_and_why(digits):
    federation = us.Federation(
        plugins.tiny(), us.partition(digits.train, 5), byzantine=1, poison=us.NaN()
    )
    *honest, liar = federation.run(7).summary()
    assert liar == {"name": "liar 0", "dropped": 7, "clipped": 0, "reasons": {"not finite": 7}}
    assert not any(client["dropped"] for client in honest)
    assert "<td>liar 0</td><td>7</td><td>0</td>" in federation.ledger._repr_html_()


@pytest.mark.parametrize("scheme", ["iid", "dirichlet", "sorted"])
@pytest.mark.parametrize("clients", [1, 17, 60])
def test_shards_cover_the_data_once_and_none_is_empty(scheme, clients):
    x, y = torch.arange(60.0)[:, None], torch.arange(60) % 3
    shards = us.partition((x, y), clients, scheme, alpha=0.01)
    assert len(shards) == clients and all(len(shard) for shard in shards)
    assert sorted(torch.cat([shard.tensors()[0] for shard in shards]).flatten().tolist()) == list(
        range(60)
    )
    assert us.Federation(nn.Linear(1, 3), shards).step().value.any()


def test_uneven_schemes_give_clients_few_classes(digits):
    def classes(scheme):
        return max(len(shard.y.unique()) for shard in us.partition(digits.train, 17, scheme))

    assert classes("sorted") == 2 and classes("iid") == 10
    shards = us.partition(digits.train, 17, "dirichlet", alpha=0.05)
    assert sum(shard.y.bincount().max() / len(shard) for shard in shards) / 17 > 0.6


def test_impossible_federations_are_refused_at_once():
    shards = one_example_shards()
    with pytest.raises(us.UnswayedError, match="fewer than half"):
        us.Federation(nn.Linear(5, 3), shards, byzantine=3, poison=us.ALIE())
    with pytest.raises(us.UnswayedError, match="past the limit"):
        us.Federation(nn.Linear(5000, 1000), shards * 1000)


@pytest.mark.parametrize(
    ("aggregator", "poison", "low", "high"),
    [
        ("guarded-screening", "sign-flip", 0.93, 1),
        ("guarded-screening", "adaptive-ipm", 0.8, 1),
        ("mean", "adaptive-ipm", 0, 0.2),
    ],
)
def test_the_standard_setting(shared, tmp_path, aggregator, poison, low, high):
    options = {"clients": 20, "byzantine": 3, "partition": "sorted", "out": tmp_path}
    result = us.run(
        "simulate", data=shared / "data/mnist", aggregator=aggregator, poison=poison, **options
    )
    assert low <= result["late_accuracy"] <= high and not result["failed"]
