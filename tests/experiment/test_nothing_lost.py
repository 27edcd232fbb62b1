import json
import resource
import signal
from pathlib import Path

import pytest
import torch
from helpers import COMMAND, clinic_rows, processes, wait_until, weights_of, write_table

import unswayed as us
from unswayed.core.checkpoints import load_checkpoint, replacing, write_file
from unswayed.experiment.context import Context
from unswayed.experiment.running import execute, settings_for
from unswayed.training.selection import BestSoFar

COMMON = "--data digits --model plugins:with_batch_norm --epsilon 0.1 --steps 1"
COMMON += " --attack fgsm --checkpoint-seconds 0"
RUNS = {
    "train": f"train {COMMON} --epochs 8 --ema 0.9 --optimizer muon --shift 1",
    "simulate": f"simulate {COMMON} --rounds 120 --clients 5 --byzantine 1 --poison slow-ipm "
    "--server-momentum 0.5",
}


@pytest.mark.parametrize("kind", RUNS)
def test_a_run_that_is_stopped_every_way_ends_with_the_same_weights(command, tmp_path, kind):
    line, checkpoint = RUNS[kind], tmp_path / "broken/checkpoint.pt"
    whole = json.loads(command(f"{line} --out whole --json").out)

    def stamp():
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else None

    with processes(tmp_path) as start:
        for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)):
            before = stamp()
            process = start(*COMMAND, *line.split(), "--out", "broken", "--resume")
            wait_until(lambda before=before: stamp() != before)
            process.send_signal(number)
            assert process.wait(60) == status and "Traceback" not in process.output()

    # Past this limit a write fails part of the way through, as on a full disk.
    saved, limits = checkpoint.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        full = command(f"{kind} --resume --out broken -q")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert full.code == 1 and "Cannot write" in full.err and checkpoint.read_bytes() == saved

    resumed = json.loads(command(f"{kind} --resume --out broken --json").out)
    torch.testing.assert_close(weights_of("broken"), weights_of("whole"), atol=0, rtol=0)
    assert Path("broken/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()
    assert resumed.get("clients") == whole.get("clients")


def test_a_run_is_never_replaced_silently(command):
    line = "train --data digits --model mlp --epochs 1 --out run"
    command(line)
    before = Path("run/model.safetensors").read_bytes()
    Path("run/notes.txt").write_text("mine")
    assert "--overwrite" in command(f"{line} --seed 1").err
    assert "--seed was 0" in command(f"{line} --seed 1 --resume").err
    assert "reads from" in command("evaluate run --epsilon 0 --out run --overwrite").err
    assert "--epochs" in command(f"{line} --epochs x --overwrite").err
    assert Path("run/model.safetensors").read_bytes() == before
    assert command(f"{line} --seed 1 --overwrite").code == 0
    assert Path("run/model.safetensors").read_bytes() != before and Path("run/notes.txt").exists()


def test_changed_data_is_not_resumed(command):
    def interrupt(phase, share, note):
        if share > 0.5:
            raise KeyboardInterrupt

    write_table("t.csv", clinic_rows())
    values = {"data": "t.csv", "label": "outcome", "out": "run", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        execute(settings_for("train", values), Context(interrupt))
    write_table("t.csv", clinic_rows(200))
    assert "data has changed" in command("train --resume --out run").err


@pytest.mark.parametrize(
    ("kind", "options"),
    [("train", "--optimizer sgd --lr 1e6"), ("simulate", "--lr 1e12 --aggregator mean")],
)
def test_a_diverging_run_stops_and_keeps_a_finite_checkpoint(command, kind, options):
    result = command(f"{kind} --data digits --model mlp {options} --checkpoint-seconds 0 --out run")
    assert result.code == 1 and ("Lower --lr" in result.err or "lower learning rate" in result.err)
    state = load_checkpoint(Path("run/checkpoint.pt"), kind)
    model = (state["trainer"] if kind == "train" else state["federation"]["server"])["model"]
    assert all(weight.isfinite().all() for weight in model.values())


def test_a_late_collapse_keeps_the_best_epoch_but_noise_does_not():
    best, model = BestSoFar(1000), torch.nn.Linear(1, 1)
    for epoch, score in enumerate([0.3, 0.5, 0.495, 0.02, 0.0], start=1):
        model.bias.data.fill_(epoch)
        best.offer(model, epoch, score)
    assert best.epoch == 3 and best.weights["bias"] == 3


def test_a_newer_format_is_refused_with_the_fix(digits_run, tmp_path):
    described = json.loads((digits_run / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps({**described, "version": 99}))
    with pytest.raises(us.UnswayedError, match="Upgrade"):
        us.load(tmp_path)


def test_two_writers_of_one_file_each_leave_it_whole(tmp_path):
    path = tmp_path / "momentum.pt"
    with replacing(path) as slow:
        slow.write(b"the slower writer")
        write_file(path, "quick")
        assert path.read_text() == "quick"
    assert path.read_text() == "the slower writer"
    assert list(tmp_path.iterdir()) == [path]
