"""Run any command that takes settings, from Python or from the command line."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unswayed.core.names import require_name
from unswayed.experiment.context import SILENT, Context
from unswayed.experiment.settings import (
    EvaluateSettings,
    JoinSettings,
    ServeSettings,
    SimulateSettings,
    TrainSettings,
    make_settings,
    read_recipe,
)

COMMANDS: dict[str, tuple[type, str]] = {
    "train": (TrainSettings, "train:train"),
    "evaluate": (EvaluateSettings, "audit:audit"),
    "simulate": (SimulateSettings, "simulate:simulate"),
    "serve": (ServeSettings, "serve:serve"),
    "join": (JoinSettings, "join:join"),
}


def settings_for(command: str, values: Mapping[str, Any], recipe: str | Path | None = None) -> Any:
    """`values` win over the recipe, which wins over what an earlier run's folder supplies."""
    require_name("command", command, COMMANDS)
    given = {name: value for name, value in values.items() if value is not None}
    given = (read_recipe(recipe) if recipe else {}) | given
    if given.get("resume") and (before := Path(given.get("out", "")) / "settings.toml").is_file():
        given = read_recipe(before) | given
    if command == "evaluate" and given.get("run"):
        from unswayed.experiment.audit import inherited

        given = inherited(given["run"]) | given
    return make_settings(COMMANDS[command][0], given)


def execute(settings: Any, context: Context = SILENT) -> dict[str, Any]:
    function = pkgutil.resolve_name(f"unswayed.experiment.{COMMANDS[settings.command][1]}")
    return function(settings, context)


def run(command: str, /, recipe: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Do what the command line does, and return the contents of result.json.

    >>> run("train", data="digits", epsilon=0.1, out="runs/digits")["robust_accuracy"]
    """
    return execute(settings_for(command, settings, recipe))
