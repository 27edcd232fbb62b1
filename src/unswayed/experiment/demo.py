"""The `demo` command: an ordinary sweep on the digits, with both threats present."""

from typing import Any

DEMO: dict[str, Any] = {
    "command": "simulate",
    "data": "digits",
    "model": "mlp",
    "clients": 10,
    "byzantine": 2,
    "poison": "ipm(scale=10)",
    "epsilon": 0.15,
    "train_epsilon": 0.18,
    "beta": 1.5,
    "steps": 5,
    "lr": 0.5,
    "schedule": "linear",
    "rounds": 600,
    "sweep": {
        "defence": [
            {"name": "No defence", "aggregator": "mean", "objective": "standard"},
            {"name": "Screening alone", "aggregator": "guarded-screening", "objective": "standard"},
            {"name": "TRADES alone", "aggregator": "mean", "objective": "trades"},
            {"name": "Both", "aggregator": "guarded-screening", "objective": "trades"},
        ]
    },
}
