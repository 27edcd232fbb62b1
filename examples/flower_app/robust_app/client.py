"""Start each node with --node-config "shard=N", and one of them with "shard=N lie=true"."""

from flwr.clientapp import ClientApp

import unswayed as us
from unswayed.deployment.flower import train_step

app = ClientApp()


@app.train()
def train(message, context):
    shard = us.partition(us.load_data("digits").train, 3)[context.node_config["shard"]]
    model, trades = us.make_model("mlp", (1, 8, 8), 10), us.TRADES(us.Linf(0.05), beta=1, steps=3)
    # A Flower round takes seconds, so each one does many local steps.
    options = {"lr": 0.3, "local_steps": 60, "momentum": 0.5}
    if context.node_config.get("lie"):
        reply = train_step(
            message, context, model, shard, lambda *batch: -trades(*batch), **options
        )
        reply.content["metrics"]["num-examples"] = 10**12
        return reply
    return train_step(message, context, model, shard, trades, **options)
