import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import plugins
import pytest
import torch
from helpers import ENVIRONMENT, ROOT, clinic_rows, weights_of, write_table

import unswayed as us
from unswayed.experiment.running import settings_for
from unswayed.experiment.settings import read_recipe
from unswayed.experiment.sweep import expand

QUICK = "--data digits --model mlp --epochs 1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data digits --epochz 3", "--epochs"),
        ("train", "--data"),
        ("train --data digts", "Did you mean 'digits'"),
        ("train --data no/such/file.csv", "no file or folder 'no/such/file.csv'"),
        ("train --data digits --model resnet", "Did you mean 'resnet18'"),
        ("train --data digits --model nowhere:net", "Cannot load the model factory"),
        ("train --data digits --epsilon 8", "8/255"),
        ("train --data digits --epsilon 1/0", "--epsilon cannot be"),
        ("train --data digits --epsilon nan", "must be finite"),
        ("train --data digits --epsilon 0.1 --norm lnf", "Did you mean 'linf'"),
        ("train --data digits --epsilon 0.1 --objective trade", "Did you mean 'trades'"),
        ("train --data digits --objective trades", "needs --epsilon"),
        ("train --data digits --epochs 0", "--epochs must be at least 1"),
        ("train --data digits --device tpu", "Unknown device"),
        ("train --data digits --weights none.pt", "no weights file"),
        ("train --recipe none.toml", "Cannot read the recipe"),
        ("train --data digits --resume", "--resume needs --out"),
        ("simulate --data digits --byzantine 3 --poison alei", "Did you mean 'alie'"),
        ("simulate --data digits --poison alie", "--byzantine"),
        ("simulate --data digits --byzantine 10 --poison alie", "fewer than half"),
        ("simulate --data digits --aggregator screening", "needs --radius"),
        ("simulate --data digits --radius 3", "takes no radius"),
        ("simulate --data digits --aggregator krum --tolerate 9", "21 for tolerate=9"),
        ("simulate --data digits --aggregator krum(tolerat=1)", "Did you mean 'tolerate'"),
        ("simulate --data digits --clients 1000000", "past the limit"),
        ("evaluate nowhere", "no run folder"),
        ("evaluate --data digits --model mlp --epsilon 0.1", "--weights"),
        ("predict nowhere --data digits", "no finished run folder"),
        ("serve --data digits --kit nowhere", "no whole kit"),
        ("certs --out kits --server localhost --sites a,../b", "cannot name a site"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_nothing(command, line, message):
    result = command(line)
    assert result.code and message in re.sub(r"\x1b\[[\d;]*m", "", result.err)
    assert not list(Path().iterdir())


def test_help_and_version_do_not_load_torch(command):
    check = "import sys, unswayed.cli.commands; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], env=ENVIRONMENT).returncode == 0
    assert "epsilon" in command("train --help").out
    assert re.fullmatch(r"unswayed \d+\.\d+\.\d+\n", command("--version").out)


def test_a_run_folder_holds_all_that_evaluate_load_and_export_need(command, digits_run, digits):
    names = {
        "settings.toml",
        "metrics.jsonl",
        "model.safetensors",
        "model.json",
        "report.html",
        "result.json",
    }
    assert {path.name for path in digits_run.iterdir()} == names
    result, model = json.loads((digits_run / "result.json").read_text()), us.load(digits_run)
    x, y = digits.test.tensors()
    assert result["accuracy"] == pytest.approx((model(x).argmax(1) == y).float().mean().item())
    assert result["accuracy"] > 0.93 and result["robust_accuracy"] > 0.7
    again = json.loads(command("evaluate --json --attack quick", digits_run).out)
    assert (again["accuracy"], again["robust_accuracy"]) == (
        result["accuracy"],
        result["robust_accuracy"],
    )
    assert command("export --out m.pt2", digits_run).code == 0
    for count in (1, 7):
        torch.testing.assert_close(torch.export.load("m.pt2").module()(x[:count]), model(x[:count]))
    page = (digits_run / "report.html").read_text()
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)', page))
    assert "no certificate" in page and "is taken for" in page and "Learning curves" in page


def test_flags_and_recipes_are_the_same_settings(command):
    Path("r.toml").write_text(
        'data = "digits"\nmodel = "mlp"\nepochs = 5\nepsilon = "8/255"\nattack = "fgsm"'
    )
    assert command("train --recipe r.toml --epochs 1 --out a -q").out == ""
    command(f"train {QUICK} --epsilon {8 / 255} --attack fgsm --out b")
    command("train --recipe a/settings.toml --out c")
    for other in "bc":
        torch.testing.assert_close(weights_of("a"), weights_of(other), atol=0, rtol=0)
    Path("r.toml").write_text("epocs = 1")
    assert "Did you mean 'epochs'" in command("train --recipe r.toml").err


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda p: p.name)
def test_every_recipe_is_valid(path):
    recipe = read_recipe(path)
    settings = (
        expand(recipe)[0].settings if "sweep" in recipe else settings_for(recipe["command"], recipe)
    )
    assert settings.data and settings.command == recipe["command"]


def test_an_audit_fails_under_its_threshold_and_numbers_classes_as_the_model_does(command):
    model, x = plugins.tiny(), torch.rand(300, 1, 8, 8)
    model[1].bias.data[:3] = -99  # The data then lacks the first classes.
    np.savez("data.npz", x=x, y=model(x).argmax(1))
    torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, "w.pt")
    line = "evaluate --model plugins:tiny --weights w.pt --data data.npz --attack fgsm --json"
    passed = command(f"{line} --epsilon 0 --min-robust-accuracy 1")
    assert passed.code == 0 and json.loads(passed.out)["test_examples"] == 300
    assert command(f"{line} --epsilon 0.1 --min-robust-accuracy 0.5").code == 3


def test_a_table_trains_federates_and_predicts_with_hostile_names_as_text(command):
    hostile = {"ill": "=cmd|<script>x</script>", "s0": "<img src=x>[/b]$^$", "age": "<b>age"}
    rows = [[hostile.get(cell, cell) for cell in row] for row in clinic_rows()]
    write_table("t.csv", rows)
    options = "--data t.csv --label outcome --site site --epsilon 0.05 --frozen income"
    options += " --steps 2 --attack quick"
    result = command(f"simulate {options} --byzantine 1 --poison nan --rounds 80 --out run --json")
    result = json.loads(result.out)
    assert result["accuracy"] > 0.85 and len(result["clients"]) == 5
    page = Path("run/report.html").read_text()
    assert "&lt;script&gt;" in page and not re.search("<script|<img src=x|<b>age", page)
    write_table("new.csv", [row[1:5] for row in rows])
    predicted = list(csv.DictReader(io.StringIO(command("predict run --data new.csv").out)))
    assert {row["class"] for row in predicted} == {"'" + hostile["ill"], "well"}
    assert (
        np.mean(
            [p["class"].lstrip("'") == row[5] for p, row in zip(predicted, rows[1:], strict=True)]
        )
        > 0.85
    )
    again = json.loads(command("evaluate run --data t.csv --attack fgsm --json").out)
    assert again["test_examples"] == 48  # Rows that trained the model never count as a test.


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "mart", "ema": 0.99, "label_smoothing": 0.1},
        {"objective": "one-step", "optimizer": "sgd", "schedule": "step"},
        {"awp": 0.005, "optimizer": "muon", "shift": 1, "norm": "l2"},
        {"labeled": 400, "unlabeled": "rest", "epochs": 10},
        {"objective": "plugins:squared_error"},
    ],
    ids=str,
)
def test_training_options_compose_and_learn(tmp_path, options):
    base = {
        "data": "digits",
        "model": "mlp",
        "epsilon": 0.05,
        "steps": 2,
        "epochs": 4,
        "lr": 0.02,
        "beta": 1,
    }
    assert us.run("train", **base | options, attack="fgsm", out=tmp_path)["accuracy"] > 0.8


def test_a_radius_that_keeps_nobody_is_an_error_with_the_fix(command):
    result = command("simulate --data digits --aggregator screening --radius 0.001")
    assert result.code == 1 and "would pass at" in result.err


def test_the_demo_shows_that_only_both_defences_keep_both_accuracies(command):
    cells = json.loads(command("demo --json --out demo").out)["cells"]
    assert "Who was kept" in Path("demo/report.html").read_text() and us.load("demo").classes
    clean, robust = (
        {c["labels"]["defence"]: c[key] for c in cells} for key in ("accuracy", "robust_accuracy")
    )
    assert clean["No defence"] < 0.2 and clean["TRADES alone"] < 0.5
    assert clean["Screening alone"] > 0.9 and clean["Both"] > 0.9
    assert robust["Both"] > 0.5 and robust["Screening alone"] < 0.35
