"""The run folder: settings, metrics, checkpoint, weights, result and report."""

import itertools
import json
import math
import shutil
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from unswayed.core.checkpoints import load_checkpoint, save_checkpoint, write_file
from unswayed.core.errors import UnswayedError, require
from unswayed.core.world import ALONE, World
from unswayed.data.named import NAMED
from unswayed.experiment.saved import DESCRIPTION, WEIGHTS
from unswayed.experiment.settings import make_settings, read_recipe, to_toml
from unswayed.experiment.settings.commands import Measured
from unswayed.experiment.settings.parsing import flag

RESULT_VERSION = 1
SETTINGS, METRICS, CHECKPOINT = "settings.toml", "metrics.jsonl", "checkpoint.pt"
RESULT, REPORT, BLOCKS, EVENTS = "result.json", "report.html", "evaluation", "events.log"
_OWN_FILES = (
    RESULT,
    REPORT,
    CHECKPOINT,
    METRICS,
    WEIGHTS,
    DESCRIPTION,
    EVENTS,
    "table.csv",
    "table.md",
)
_OWN_FOLDERS = (BLOCKS, "tensorboard", "cells")
_PATHS = ("data", "weights", "unlabeled", "run", "transfer_from", "kit")
# These do not change what a run computes, so a resumed run may differ in them.
_FREE = {
    "device",
    "checkpoint_seconds",
    "tensorboard",
    "min_robust_accuracy",
    "kit",
    "host",
    "port",
}
_FREE |= {"deadline", "roster_wait", "quorum_wait"}

Result = dict[str, Any]


def recorded(settings: Measured) -> dict[str, Any]:
    """The settings as a recipe that works from any folder."""
    values = {"command": settings.command, **asdict(settings)}
    for name in _PATHS:
        if values.get(name) not in (None, "rest", *NAMED):
            values[name] = str(Path(values[name]).expanduser().resolve())
    return {name: values[name] for name in values if name not in ("out", "resume", "overwrite")}


def claim(out: str | None, command: str, resume: bool, overwrite: bool) -> Path:
    """Make sure of a folder for a run. Nothing in it is replaced unless the user said so."""
    require(not (resume and overwrite), "Choose one of --resume and --overwrite.")
    if out is None:
        require(not resume, "--resume needs --out, the folder of the run to go on with.")
        stem = Path("runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = (Path(f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
        out = str(next(name for name in names if not name.exists()))
    path = Path(out).expanduser()
    require(not path.is_file(), f"{path} is a file. Give --out a folder.")
    taken = [name for name in (SETTINGS, *_OWN_FILES, *_OWN_FOLDERS) if (path / name).exists()]
    require(
        not taken or (path / SETTINGS).exists(),
        f"{path} is no run folder, but holds {', '.join(taken)}, which a run would replace. "
        "Choose another --out.",
    )
    require(
        not taken or resume or overwrite,
        f"{path} already holds a run. Add --resume to go on with it or --overwrite to replace "
        "it, or choose another --out.",
    )
    if taken and overwrite:
        for name in (*_OWN_FILES, SETTINGS):
            (path / name).unlink(missing_ok=True)
        for name in _OWN_FOLDERS:
            shutil.rmtree(path / name, ignore_errors=True)
    return path


def write_result(path: Path, result: Result) -> Result:
    """Write result.json, which marks a run as finished."""
    text = to_json({"version": RESULT_VERSION, **result}, indent=1)
    write_file(path / RESULT, text)
    return json.loads(text)


def read_result(path: Path) -> Result | None:
    return json.loads((path / RESULT).read_bytes()) if (path / RESULT).exists() else None


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, with null for NaN and infinity."""
    plain = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent)


class RunFolder:
    """Under torchrun every process reads the folder, and only the leader writes to it."""

    def __init__(self, settings: Measured, world: World = ALONE) -> None:
        self.settings, self.world = settings, world
        self.metrics: list[dict[str, Any]] = []
        self.started = self.last_saved = time.monotonic()
        self.board = _tensorboard() if settings.tensorboard else None
        self.path = world.decide(self._open)
        if self.board is not None and world.leads:
            self.board = self.board(self.path / "tensorboard")

    def _open(self) -> Path:
        settings, values = self.settings, recorded(self.settings)
        if settings.out is not None:
            inputs = [Path(values[name]) for name in _PATHS if values.get(name)]
            out = Path(settings.out).expanduser().resolve()
            require(
                not any(path in (out, out / WEIGHTS) for path in inputs),
                f"This run reads from {settings.out}, so choose another --out.",
            )
        path = claim(settings.out, settings.command, settings.resume, settings.overwrite)
        if (path / SETTINGS).exists():
            before = recorded(make_settings(type(settings), read_recipe(path / SETTINGS)))
            changed = [
                f"{flag(name)} was {before[name]}"
                for name in values
                if name not in _FREE and values[name] != before[name]
            ]
            require(
                not changed,
                f"The run in {path} had other settings: {'; '.join(changed)}. "
                "Resume with the same ones, or choose another --out.",
            )
        else:
            write_file(path / SETTINGS, to_toml(values))
        return path

    def log(self, step: int, **figures: Any) -> None:
        self.metrics.append({"step": step, **figures})
        if not self.world.leads:
            return
        write_file(self.path / METRICS, "".join(f"{to_json(row)}\n" for row in self.metrics))
        if self.board is not None:
            for name, value in figures.items():
                if isinstance(value, float) and math.isfinite(value):
                    self.board.add_scalar(name, value, step)
            self.board.flush()

    def checkpoint_due(self) -> bool:
        return time.monotonic() - self.last_saved >= self.settings.checkpoint_seconds

    def save(self, state: Mapping[str, Any]) -> None:
        if self.world.leads:
            whole = {**state, "metrics": self.metrics, "seconds": self.seconds}
            save_checkpoint(self.path / CHECKPOINT, self.settings.command, whole)
        self.last_saved = time.monotonic()

    def restore(self, fingerprint: str) -> dict[str, Any] | None:
        """The checkpoint, if there is one. It must come from data with this fingerprint."""
        if not (self.path / CHECKPOINT).exists():
            return None
        state = load_checkpoint(self.path / CHECKPOINT, self.settings.command)
        require(
            state["fingerprint"] == fingerprint,
            f"The data has changed since the checkpoint in {self.path} was written. "
            "Restore the data, or start again with --overwrite.",
        )
        self.metrics = state["metrics"]
        self.started -= state["seconds"]
        return state

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def finish(self, result: Result) -> Result:
        if not self.world.leads:
            return result
        result = write_result(self.path, result)
        if "stopped" not in result:  # Or the checkpoint holds the last weights that were good.
            (self.path / CHECKPOINT).unlink(missing_ok=True)
        shutil.rmtree(self.path / BLOCKS, ignore_errors=True)
        if self.board is not None:
            self.board.close()
        return result


def _tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UnswayedError("--tensorboard needs TensorBoard: pip install tensorboard") from error
    return SummaryWriter
