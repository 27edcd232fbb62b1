"""The strategy on Flower's own messages. benchmarks/flower_live.py runs it on a real SuperLink."""

import io
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import plugins
import pytest
import torch
from helpers import flat_weights

import unswayed as us

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
pytest.importorskip("flwr")

from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from unswayed.deployment.flower import RobustStrategy, train_step


@pytest.fixture(autouse=True)
def identity():
    """Flower's runtime sets this before it runs an app."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


class Grid:
    """Calls each node's function when its reply is pulled."""

    def __init__(self, nodes):
        self.nodes, self.sent = nodes, []

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        self.sent = list(messages)
        return range(len(self.sent))

    def pull_messages(self, ids):
        message = self.sent[ids[0]]
        return [self.nodes[message.metadata.dst_node_id](message)]


def honest(number, shard, objective=None):
    context, model = SimpleNamespace(node_id=number, state=RecordDict()), plugins.tiny()
    return lambda message: train_step(message, context, model, shard, objective)


def run(nodes, model, rounds, timeout=30):
    strategy = RobustStrategy(fraction_evaluate=0.0)
    result = strategy.start(Grid(nodes), ArrayRecord(model.state_dict()), rounds, timeout)
    return strategy, result


def test_it_takes_the_simulators_steps(digits):
    model, shards = plugins.tiny(), us.partition(digits.train, 3)
    trades = us.TRADES(us.Linf(0.1), steps=2, start="uniform")
    _, result = run({n: honest(n, shard, trades) for n, shard in enumerate(shards)}, model, 5)
    us.Federation(model, shards, objective=trades).run(5)
    found = torch.cat([tensor.flatten() for tensor in result.arrays.to_torch_state_dict().values()])
    torch.testing.assert_close(found, flat_weights(model), atol=1e-5, rtol=0)


def replying(change, count=1):
    def node(message):
        arrays = {key: change(array.numpy()) for key, array in message.content["arrays"].items()}
        metrics = MetricRecord({"num-examples": count, "loss": 1e9, "odd": [1, 2]})
        return Message(
            RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics}), reply_to=message
        )

    return node


def terabytes(array):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
    )
    return Array("float32", array.shape, "numpy.ndarray", header.getvalue())


@pytest.mark.parametrize(
    ("liar", "reason"),
    [
        *[
            (replying(lambda a: Array(a + 99), n), "far from the majority")
            for n in (0, -6, np.nan, 1e12)
        ],
        (replying(lambda a: Array(a * np.nan)), "not finite"),
        (replying(lambda a: Array(a[:1])), "wrong shape"),
        (replying(lambda a: Array(a.astype(int))), "wrong type"),
        (replying(terabytes), "wrong shape"),
        (
            replying(lambda a: Array("float32", a.shape, "numpy.ndarray", b"junk")),
            "malformed array",
        ),
        (lambda message: Message(RecordDict(), reply_to=message), "wrong keys"),
        (lambda message: Message(Error(1, "failed"), reply_to=message), "an error"),
        (lambda message: 1 / 0, "no reply"),
    ],
)
def test_a_bad_reply_changes_nothing(digits, liar, reason):
    model, shards = plugins.tiny(), us.partition(digits.train, 3)
    _, alone = run({n: honest(n, shard) for n, shard in enumerate(shards)}, model, 1)
    strategy, result = run(
        {9: liar} | {n: honest(n, shard) for n, shard in enumerate(shards)}, model, 1
    )
    torch.testing.assert_close(
        result.arrays.to_torch_state_dict(), alone.arrays.to_torch_state_dict()
    )
    assert strategy.ledger.last_dropped == {"9": reason}
    assert result.train_metrics_clientapp[1]["loss"] < 3


def test_a_hung_node_costs_one_deadline_and_a_minority_decides_nothing(digits):
    release, began = threading.Event(), time.monotonic()
    nodes = {0: honest(0, digits.train), 1: honest(1, digits.train), 2: lambda m: release.wait(60)}
    assert run(nodes, plugins.tiny(), 1, timeout=3)[1].arrays
    assert not run(nodes | {1: nodes[2]}, plugins.tiny(), 1, timeout=1)[1].arrays
    assert time.monotonic() - began < 20
    release.set()
