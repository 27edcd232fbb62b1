import csv
import json
import statistics
from pathlib import Path

import pytest

RECIPE = """
data = "digits"
rounds = 20
clients = 7
byzantine = 0.3
[sweep]
aggregator = {aggregators}
poison = ["none", "plugins:reverse(scale=9)"]
seed = [0, 1]
"""


def write_recipe(*aggregators):
    Path("s.toml").write_text(RECIPE.format(aggregators=json.dumps(aggregators)))


def test_the_table_has_means_spreads_and_the_worst(command):
    write_recipe("plugins:midrange", "arc+nnm+median")
    cells = json.loads(command("sweep s.toml --workers 1 --json").out)["cells"]
    with Path("runs/s/table.csv").open() as file:
        rows = {(row["row"], row["column"]): row for row in csv.DictReader(file)}
    poisoned = [cell["late_accuracy"] for cell in cells[2:4]]
    worst = rows["plugins:midrange", "Worst"]
    assert float(worst["mean"]) == pytest.approx(statistics.mean(poisoned))
    assert float(worst["spread"]) == pytest.approx(statistics.stdev(poisoned))
    assert float(worst["mean"]) < 0.2 < 0.5 < float(rows["arc+nnm+median", "Worst"]["mean"])
    assert "| Worst |" in Path("runs/s/table.md").read_text()
    assert "Worst" in Path("runs/s/report.html").read_text()


def test_finished_cells_are_skipped_and_failed_ones_passed_over(command):
    write_recipe("mean")
    command("sweep s.toml --workers 1")
    stamps = {path: path.stat().st_mtime_ns for path in Path("runs/s/cells").glob("*/result.json")}
    write_recipe("plugins:broken", "mean", "median")
    result = command("sweep s.toml --workers 1")
    assert result.code == 1 and "a bug" in result.err and "failed" in result.out
    assert len(stamps) == 4 and all(
        path.stat().st_mtime_ns == stamp for path, stamp in stamps.items()
    )
    assert len(list(Path("runs/s/cells").glob("*/result.json"))) == 8


def test_a_worker_that_dies_costs_one_cell(command):
    Path("s.toml").write_text(
        'data = "digits"\nrounds = 5\n[sweep]\naggregator = ["plugins:fatal", "mean", "median"]'
    )
    cells = json.loads(command("sweep s.toml --workers 2 --json").out)["cells"]
    assert ["error" in cell for cell in cells] == [True, False, False]


def test_a_typo_in_any_cell_stops_the_sweep_before_it_starts(command):
    write_recipe("mean", "medain")
    assert "Did you mean 'median'" in command("sweep s.toml").err
    assert not Path("runs").exists()


def test_a_higher_beta_trades_clean_for_robust_accuracy(command):
    options = (
        "--data digits --model mlp --epsilon 0.2 --epochs 15 --lr 0.01 --steps 3 --attack quick"
    )
    low, high = json.loads(
        command(f"tradeoff {options} --beta 0.05,6 --workers 1 --json --out t").out
    )["cells"]
    assert (
        low["accuracy"] > high["accuracy"]
        and low["robust_accuracy"] < high["robust_accuracy"] - 0.1
    )
    assert "Clean against robust accuracy" in Path("t/report.html").read_text()
