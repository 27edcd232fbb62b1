import json
from pathlib import Path

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

import unswayed as us
from unswayed.deployment.flower import RobustStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    model = us.make_model("mlp", (1, 8, 8), 10)
    strategy = RobustStrategy(min_available_nodes=3, min_train_nodes=3, fraction_evaluate=0.0)
    rounds = context.run_config["rounds"]
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds, timeout=300)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    report = us.evaluate(model, us.load_data("digits").test, us.Linf(0.05), "quick")
    summary = {"accuracy": report.accuracy, "robust_accuracy": report.robust_accuracy}
    summary["nodes"] = strategy.ledger.summary()
    Path(context.run_config["result"]).write_text(json.dumps(summary, indent=1))
