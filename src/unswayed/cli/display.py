"""Progress on standard error, and results on standard output."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

_PLAIN_SECONDS = 10

Tell = Callable[[str, float, str], None]


@contextmanager
def progress(quiet: bool) -> Iterator[Tell]:
    """Bars on a terminal, and a plain line every few seconds anywhere else."""
    if quiet:
        yield lambda phase, share, note: None
        return
    if not sys.stderr.isatty():
        with _logging_to_stderr():
            yield _plain_lines()
        return
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.percentage:>3.0f}%"),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bars:

        def tell(phase: str, share: float, note: str) -> None:
            if phase not in tasks:
                tasks[phase] = bars.add_task(phase, total=1, note=note)
            bars.update(tasks[phase], completed=share, note=note)

        with _logging_to_stderr():
            yield tell


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("unswayed"), logging.StreamHandler(sys.stderr)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _plain_lines() -> Tell:
    last: dict[str, float] = {}

    def tell(phase: str, share: float, note: str) -> None:
        if share >= 1 or time.monotonic() - last.get(phase, -_PLAIN_SECONDS) >= _PLAIN_SECONDS:
            last[phase] = time.monotonic()
            print(f"{phase} {share:4.0%} {note}".rstrip(), file=sys.stderr, flush=True)

    return tell


def _console() -> Console:
    width = None if sys.stdout.isatty() else 240
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=False, width=width)


def print_table(lines: Sequence[Sequence[str]], title: str | None = None) -> None:
    console, table = _console(), Table()
    for position, name in enumerate(lines[0]):
        table.add_column(Text(name), justify="right" if position else "left", overflow="fold")
    for line in lines[1:]:
        table.add_row(*map(Text, line))
    if title:
        console.print(title)
    console.print(table)


def print_result(result: Mapping[str, Any]) -> None:
    if result["command"] == "sweep":
        from unswayed.experiment.tabulating import tabulate

        for table in tabulate(result["cells"]):
            print_table(table.lines(), table.title)
    elif result["command"] == "join":
        print(f"The run is over. This site answered {result['rounds']} rounds.")
        return
    else:
        _print_run(result)
    print(f"Report: {result['out']}/report.html")


def _print_run(result: Mapping[str, Any]) -> None:
    from unswayed.adversarial.evaluation.report import NO_CERTIFICATE

    lines = [["Test result", "", "Examples"]]
    lines.append(["Clean accuracy", f"{result['accuracy']:.2%}", str(result["test_examples"])])
    found = result.get("evaluation")
    if found:
        low, high = found["interval"]
        count = str(found["examples"])
        lines += [
            [
                f"Robust accuracy ({found['threat']}, {found['attack']} attack)",
                f"{found['robust_accuracy']:.2%}",
                count,
            ],
            ["  its 95% interval", f"{low:.2%} to {high:.2%}", count],
            ["Natural error", f"{found['natural_error']:.2%}", count],
            ["Boundary error", f"{found['boundary_error']:.2%}", count],
        ]
    print_table(lines)
    if found:
        print(*(f"Masking found: {sign}." for sign in found["masking"]), NO_CERTIFICATE, sep="\n")
    touched = [client for client in result.get("clients", ()) if client["reasons"]]
    touched.sort(key=lambda client: (-client["dropped"], -client["clipped"]))
    if touched:
        rows = [
            [
                c["name"],
                str(c["dropped"]),
                str(c["clipped"]),
                max(c["reasons"], key=c["reasons"].get),
            ]
            for c in touched[:10]
        ]
        title = f"Most often dropped or clipped, in {result['rounds']} rounds"
        print_table([["Client", "Dropped", "Clipped", "Main reason"], *rows], title)
