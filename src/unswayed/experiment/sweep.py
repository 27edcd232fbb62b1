"""The `sweep` command: every combination of some settings, each as an ordinary run."""

import functools
import hashlib
import itertools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from unswayed.core.checkpoints import write_file
from unswayed.core.errors import UnswayedError, require
from unswayed.core.names import require_name
from unswayed.data.loading import load_data
from unswayed.experiment import folder
from unswayed.experiment.assembly import make_attack
from unswayed.experiment.context import SILENT, Context
from unswayed.experiment.methods import make_poison, make_rule
from unswayed.experiment.running import execute, settings_for
from unswayed.experiment.saved import DESCRIPTION, WEIGHTS
from unswayed.experiment.settings import SimulateSettings, read_recipe, to_toml
from unswayed.experiment.tabulating import as_csv, tabulate

MOST_CELLS = 100_000
_FIGURES = ("accuracy", "late_accuracy", "robust_accuracy", "warning")
_load_once = functools.lru_cache(maxsize=1)(load_data)


@dataclass(frozen=True)
class Cell:
    labels: dict[str, str]
    settings: Any


def expand(recipe: Mapping[str, Any]) -> list[Cell]:
    """Check every cell's settings before any runs.

    `[sweep]` lists values for each setting. A value may also be a table of several settings, with
    an optional `name`.
    """
    base = dict(recipe)
    axes, command = base.pop("sweep", None), base.pop("command", "simulate")
    require_name("command to sweep", command, ("simulate", "train", "evaluate"))
    require(
        isinstance(axes, dict) and axes and all(isinstance(v, list) and v for v in axes.values()),
        'A sweep needs a [sweep] table of lists, such as poison = ["alie", "ipm"].',
    )
    require(
        math.prod(map(len, axes.values())) <= MOST_CELLS,
        f"This sweep has more than the limit of {MOST_CELLS:,} cells. Split it up.",
    )
    cells = []
    for choice in itertools.product(*axes.values()):
        values, labels = dict(base), {}
        for axis, value in zip(axes, choice, strict=True):
            several = dict(value) if isinstance(value, dict) else {axis: value}
            name = several.pop("name", None)
            labels[axis] = name or " ".join(
                str(v) if key == axis else f"{key}={v}" for key, v in several.items()
            )
            values |= {key.replace("-", "_"): v for key, v in several.items()}
        settings = settings_for(command, values)
        make_attack(settings)
        if isinstance(settings, SimulateSettings):
            make_rule(settings.aggregator, settings.radius, settings.tolerate or 0)
            make_poison(settings.poison or "none")
        cells.append(Cell(labels, settings))
    require(
        len({_key(cell) for cell in cells}) == len(cells),
        "Two cells of the sweep have the same settings. Remove the repeated value.",
    )
    return cells


def _key(cell: Cell) -> str:
    """Settings at their defaults are left out, so that a new setting does not rename old cells."""
    defaults = folder.recorded(type(cell.settings)())
    changed = {k: v for k, v in folder.recorded(cell.settings).items() if v != defaults[k]}
    text = to_toml({"command": cell.settings.command, **dict(sorted(changed.items()))})
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def sweep(
    recipe: Mapping[str, Any],
    out: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    context: Context = SILENT,
    showcase: bool = False,
) -> folder.Result:
    """Cells are kept by their settings, so a repeated or widened sweep runs only what is new.

    With `showcase`, the report holds each cell's own, and the last cell's model is the sweep's.
    """
    recipe, world = dict(recipe), context.world
    out = out or recipe.get("out")
    recipe.pop("out", None)
    cells = expand(recipe)
    path = world.decide(lambda: _open(recipe, out, overwrite))
    cells = [
        replace(c, settings=replace(c.settings, out=str(path / "cells" / _key(c)), resume=True))
        for c in cells
    ]
    mine = list(enumerate(cells))[world.rank :: world.size]
    found = {n: r for n, cell in mine if (r := folder.read_result(Path(cell.settings.out)))}
    left = [(number, cell.settings) for number, cell in mine if number not in found]
    workers = workers or (
        1 if world.size > 1 or torch.cuda.is_available() else torch.get_num_threads()
    )
    context.progress("Cells", len(found) / max(len(mine), 1), f"{len(found)} of {len(mine)}")
    for number, outcome in _run_all(left, min(workers, len(left)), showcase):
        found[number] = outcome
        context.progress("Cells", len(found) / len(mine), f"{len(found)} of {len(mine)}")
    found = {number: outcome for part in world.gather(found) for number, outcome in part.items()}
    rows = [
        {"labels": cell.labels, **{k: found[n][k] for k in (*_FIGURES, "error") if k in found[n]}}
        | {"out": cell.settings.out}
        for n, cell in enumerate(cells)
    ]
    failed = any("error" in row for row in rows)
    result = {"command": "sweep", "out": str(path), "cells": rows, "failed": failed}
    if not world.leads:
        return result
    from unswayed.experiment.report.sweep import write_sweep_report

    tables = tabulate(rows)
    write_file(path / "table.csv", as_csv(tables))
    write_file(path / "table.md", "\n".join(table.markdown() for table in tables))
    write_sweep_report(path, rows, tables, to_toml(recipe), showcase)
    if showcase and not failed:
        for name in (WEIGHTS, DESCRIPTION, folder.METRICS):
            write_file(path / name, (Path(rows[-1]["out"]) / name).read_bytes())
        result |= {k: rows[-1][k] for k in ("accuracy", "robust_accuracy") if k in rows[-1]}
    return folder.write_result(path, result)


def _open(recipe: Mapping[str, Any], out: str | None, overwrite: bool) -> Path:
    before = Path(out or "") / folder.SETTINGS
    is_sweep = bool(out) and before.is_file() and "sweep" in read_recipe(before)
    path = folder.claim(out, "sweep", is_sweep and not overwrite, overwrite)
    write_file(path / folder.SETTINGS, to_toml(recipe))
    return path


def _run_cell(settings: Any, report: bool) -> folder.Result:
    try:
        return execute(settings, Context(report=report, load_data=_load_once))
    except Exception as error:  # One cell's fault, even a plug-in's bug, must not end the rest.
        return {"error": str(error) if isinstance(error, UnswayedError) else repr(error)}


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.

    def leave_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _run_all(
    jobs: Sequence[tuple[int, Any]], workers: int, report: bool
) -> Iterator[tuple[int, folder.Result]]:
    if workers <= 1:
        _load_once.cache_clear()
        yield from ((number, _run_cell(settings, report)) for number, settings in jobs)
        return

    def new_pool() -> ProcessPoolExecutor:
        threads = max(torch.get_num_threads() // workers, 1)
        return ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _start_worker, (threads,)
        )

    # One pool for each worker, so that a process that dies takes only its own cell with it.
    idle, waiting = [new_pool() for _ in range(workers)], list(jobs)
    busy: dict[Future[folder.Result], tuple[int, ProcessPoolExecutor]] = {}
    try:
        while waiting or busy:
            while waiting and idle:
                (number, settings), pool = waiting.pop(0), idle.pop()
                busy[pool.submit(_run_cell, settings, report)] = number, pool
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                number, pool = busy.pop(future)
                try:
                    outcome = future.result()
                except BrokenExecutor:
                    outcome, pool = (
                        {"error": "Its process died, perhaps out of memory."},
                        new_pool(),
                    )
                idle.append(pool)
                yield number, outcome
    finally:
        for _, pool in busy.values():
            for process in list(pool._processes.values()):
                process.kill()
        for pool in idle:
            pool.shutdown()
