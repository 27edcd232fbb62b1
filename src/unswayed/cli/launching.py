"""What surrounds every run: progress, torchrun, interruption, printing and the exit status."""

import json
import signal
import sys
from collections.abc import Callable
from typing import Any

import typer

_INTERRUPTED = 130


def launch(
    work: Callable[[Any], dict[str, Any]], as_json: bool, quiet: bool, device: str = "auto"
) -> dict[str, Any]:
    """Run `work(context)`, print its result, and exit with 1 if it failed."""
    from unswayed.cli.display import print_result, progress
    from unswayed.core.world import launched_world
    from unswayed.experiment.context import Context

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with launched_world(device) as world, progress(quiet or not world.leads) as tell:
            result = work(Context(tell, world))
    except KeyboardInterrupt as stop:
        where = f"--resume --out {stop.args[0]}" if stop.args else "the same --out and --resume"
        print(f"Stopped. To go on, run the command again with {where}.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    if world.leads:
        if as_json:
            print(json.dumps(result))
        elif not quiet:
            print_result(result)
        _print_problems(result)
    if result.get("failed"):
        raise typer.Exit(1)
    return result


def _print_problems(result: dict[str, Any]) -> None:
    if result.get("warning"):
        kind = "Error" if result.get("failed") else "Warning"
        print(f"{kind}: {result['warning']}", file=sys.stderr)
    by_error: dict[str, list[str]] = {}
    for cell in result.get("cells", ()):
        if "error" in cell:
            by_error.setdefault(cell["error"], []).append(", ".join(cell["labels"].values()))
    for error, cells in by_error.items():
        more = f" and {len(cells) - 1} more" if len(cells) > 1 else ""
        print(f"Error in the cell [{cells[0]}]{more}: {error}", file=sys.stderr)
