"""The client step, for a Flower ClientApp."""

from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from torch import nn

from unswayed.core import flat
from unswayed.core.examples import as_examples
from unswayed.core.objective import Objective, Standard
from unswayed.federated.clients import Clients, LocalTraining

_STATE = "unswayed-momentum"


def train_step(
    message: Message,
    context: Context,
    model: nn.Module,
    data: Any,
    objective: Objective | None = None,
    *,
    lr: float = 0.1,
    momentum: float = 0.9,
    batch_size: int = 32,
    local_steps: int = 1,
    seed: int = 0,
) -> Message:
    """Answer a train message with the server's weights less `lr` times this node's momentum.

    The momentum lives in `context.state`, so it starts again when the node restarts.

    >>> @app.train()
    ... def train(message, context):
    ...     return train_step(message, context, Net(), (x, y), TRADES(Linf(0.1)))
    """
    (key, arrays), (config,) = (
        next(iter(message.content.array_records.items())),
        message.content.config_records.values(),
    )
    model.load_state_dict(arrays.to_torch_state_dict())
    training = LocalTraining(
        objective or Standard(), batch_size, momentum, local_steps, lr, seed=seed
    )
    shard = as_examples(data)
    client = Clients(model.train(), [shard], [context.node_id], training)
    saved = context.state.array_records.get(_STATE)
    if saved is not None:
        client.messages.copy_(saved.to_torch_state_dict()["messages"])
    loss = client.step(int(config["server-round"]) - 1, first=saved is None)  # type: ignore[arg-type,unused-ignore]
    context.state[_STATE] = ArrayRecord({"messages": client.messages})
    own = client.messages[0]
    with torch.no_grad():
        flat.assign(client.weights, flat.flatten(client.weights) - lr * own[: client.length])
        flat.assign(client.statistics, own[client.length :])
    metrics = MetricRecord({"loss": float(loss), "num-examples": len(shard)})
    content = RecordDict({key: ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
