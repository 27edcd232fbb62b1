"""A replacement for Flower's FedAvg."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp.strategy import FedAvg
from torch import Tensor, nn

from unswayed.aggregators import GuardedScreening, Rule
from unswayed.core import flat
from unswayed.deployment.flower.grid import GuardedGrid
from unswayed.deployment.flower.replies import BadReply, median_metrics, read_arrays
from unswayed.deployment.quorum import default_tolerance, quorum
from unswayed.federated.ledger import Ledger
from unswayed.federated.server import Server

log = logging.getLogger("flwr")


class _Arrays(nn.Module):
    """Flower's arrays in the form of a model, for the server step."""

    def __init__(self, record: ArrayRecord) -> None:
        super().__init__()
        self.arrays = {key: array.numpy() for key, array in record.items()}
        floats = [key for key, array in self.arrays.items() if array.dtype.kind == "f"]
        self.statistic_keys = [key for key in floats if key.endswith(flat.STATISTICS)]
        self.weight_keys = [key for key in floats if key not in self.statistic_keys]
        self.weights = nn.Parameter(self._vector(self.arrays, self.weight_keys))
        self.running_mean = nn.Buffer(self._vector(self.arrays, self.statistic_keys))

    def message(self, returned: dict[str, np.ndarray]) -> Tensor:
        """How far a node moved the weights, as a gradient, and then its statistics."""
        gradient = self.weights.detach() - self._vector(returned, self.weight_keys)
        return torch.cat([gradient, self._vector(returned, self.statistic_keys)])

    def record(self) -> ArrayRecord:
        """Integer arrays, such as BatchNorm's counters, stay as the server had them."""
        arrays, values = dict(self.arrays), flat.flatten([self.weights, self.running_mean]).numpy()
        for key in (*self.weight_keys, *self.statistic_keys):
            own, values = values[: arrays[key].size], values[arrays[key].size :]
            arrays[key] = own.reshape(arrays[key].shape).astype(arrays[key].dtype)
        return ArrayRecord({key: Array(array) for key, array in arrays.items()})

    def _vector(self, arrays: dict[str, np.ndarray], keys: list[str]) -> Tensor:
        wide = any(array.dtype == np.float64 for array in self.arrays.values())
        parts = [np.empty(0, np.float32), *(arrays[key].ravel() for key in keys)]
        return torch.from_numpy(np.concatenate(parts, dtype=np.float64 if wide else np.float32))


class RobustStrategy(FedAvg):
    """Nodes return their weights, as for FedAvg, and a rule aggregates how far they moved them.

    A bad reply is dropped, claimed example counts are ignored, and metrics are medians.

    >>> RobustStrategy(fraction_evaluate=0.0).start(grid, initial_arrays, num_rounds=100)

    Args:
        rule: `GuardedScreening()` by default.
        tolerate: How many nodes may lie; by default just under a third of those asked. A round
            with replies from no majority, or from fewer than 2 · tolerate + 1, changes nothing.
        options: FedAvg's own arguments.
    """

    def __init__(
        self, rule: Rule | None = None, tolerate: int | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.rule, self.tolerate = rule or GuardedScreening(), tolerate
        self.server: Server | None = None
        self._asked: list[str] = []

    @property
    def ledger(self) -> Ledger | None:
        """Who was dropped or clipped in each round and why, by node ID."""
        return self.server.ledger if self.server else None

    def start(self, grid: Any, *arguments: Any, **options: Any) -> Any:
        return super().start(GuardedGrid(grid), *arguments, **options)  # type: ignore[arg-type,unused-ignore]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Any
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._asked = sorted(str(message.metadata.dst_node_id) for message in messages)
        self._model = _Arrays(arrays)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        by_node = {str(reply.metadata.src_node_id): reply for reply in replies}
        rows, reasons = {}, dict.fromkeys(self._asked, "no reply")
        for node in by_node.keys() & self._asked:
            try:
                rows[node] = self._model.message(read_arrays(by_node[node], self._model.arrays))
            except BadReply as fault:
                reasons[node] = str(fault)
        if not rows or len(rows) < self._quorum():
            log.warning(
                "Round %d had only %d usable replies, and changed nothing.", server_round, len(rows)
            )
            return None, None
        server = self._server_for_this_round()
        names = server.ledger.names
        absent = {
            i: reasons.get(node, "not asked") for i, node in enumerate(names) if node not in rows
        }
        result = server.step(torch.stack([rows[node] for node in names if node in rows]), absent)
        metrics = median_metrics([by_node[node] for node in rows])
        metrics["nodes-dropped"] = len(self._asked) - int(result.kept.sum())
        metrics["nodes-clipped"] = int(result.clipped.sum())
        return self._model.record(), metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return median_metrics(list(replies)) or None

    def _quorum(self) -> int:
        tolerate = default_tolerance(len(self._asked)) if self.tolerate is None else self.tolerate
        return quorum(len(self._asked), tolerate, self.rule)

    def _server_for_this_round(self) -> Server:
        """Nodes come and go, and Flower hands over the weights anew, so only the history stays."""
        before = self.server
        names = list(dict.fromkeys([*(before.ledger.names if before else ()), *self._asked]))
        self.server = Server(self._model, self.rule, names, lr=1.0)
        if before is not None:
            self.server.load_state_dict({**before.state_dict(), "model": self._model.state_dict()})
        return self.server
