import json
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, free_port, processes, weights_of

import unswayed as us
from unswayed.experiment.settings import read_recipe
from unswayed.experiment.settings.parsing import flag
from unswayed.experiment.sweep import sweep


def torchrun(folder, ranks, *arguments):
    address = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {free_port()}"
    with processes(folder) as start:
        launcher = start(
            sys.executable,
            "-m",
            "torch.distributed.run",
            *address.split(),
            "--nproc-per-node",
            ranks,
            *arguments,
        )
        try:
            assert launcher.wait(240) == 0, launcher.output()
        finally:
            launcher.terminate(), launcher.wait()  # It ends its ranks; a kill would not.


def on_two_ranks(folder, command, *arguments, **options):
    flags = [word for name, value in options.items() for word in (flag(name), value)]
    torchrun(folder, 2, "-m", "unswayed", command, *arguments, *flags, "--out", "two")
    return json.loads((folder / "two/result.json").read_text())


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("train", {"epochs": 2, "optimizer": "sgd", "shift": 1}),
        (
            "simulate",
            {
                "rounds": 25,
                "clients": 7,
                "byzantine": 2,
                "poison": "sign-flip",
                "participation": 0.6,
            },
        ),
    ],
)
def test_training_on_two_ranks_agrees_with_one(tmp_path, command, options):
    options = {
        "data": "digits",
        "model": "mlp",
        "epsilon": 0.5,
        "norm": "l2",
        "steps": 2,
        "search_start": "uniform",
        "attack": "fgsm",
        "device": "cpu",
        **options,
    }
    two, one = (
        on_two_ranks(tmp_path, command, **options),
        us.run(command, out=tmp_path / "one", **options),
    )
    torch.testing.assert_close(
        weights_of(tmp_path / "two"), weights_of(tmp_path / "one"), atol=1e-3, rtol=0
    )
    assert two["robust_accuracy"] == pytest.approx(one["robust_accuracy"], abs=0.006)


def test_evaluation_on_two_ranks_agrees_with_one(tmp_path, digits_run, digits):
    x, y = digits.train.tensors()
    np.savez(tmp_path / "many.npz", x=x, y=y)
    options = {"data": tmp_path / "many.npz", "attack": "quick", "device": "cpu"}
    two = on_two_ranks(tmp_path, "evaluate", digits_run, **options)
    assert (
        two["evaluation"]
        == us.run("evaluate", run=digits_run, out=tmp_path / "one", **options)["evaluation"]
    )


def test_a_sweep_on_two_ranks_agrees_with_one(tmp_path):
    recipe = 'data = "digits"\nrounds = 10\ndevice = "cpu"\n[sweep]\nlr = [0.01, 0.1, 0.3]'
    (tmp_path / "s.toml").write_text(recipe)
    on_two_ranks(tmp_path, "sweep", "s.toml")
    sweep(read_recipe(tmp_path / "s.toml"), str(tmp_path / "one"), workers=1)
    assert (tmp_path / "two/table.md").read_text() == (tmp_path / "one/table.md").read_text()


def test_a_users_ddp_model_takes_trades_and_survives_a_rank_that_emits_nan(tmp_path):
    torchrun(tmp_path, 3, ROOT / "tests/ddp_worker.py", "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    for name in ("TRADES", "AWP"):
        assert found[name]["exchanges"] == 3 and found[name]["error"] < 1e-5
    assert found["kept"] == [True, False, True] and found["in step"] and found["accuracy"] > 0.9
