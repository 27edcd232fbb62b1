"""Flags and TOML recipes are two spellings of these typed settings. Nothing here imports torch."""

from unswayed.experiment.settings.commands import (
    EvaluateSettings,
    JoinSettings,
    ServeSettings,
    SimulateSettings,
    TrainSettings,
)
from unswayed.experiment.settings.parsing import make_settings, read_recipe, to_toml

__all__ = [
    "EvaluateSettings",
    "JoinSettings",
    "ServeSettings",
    "SimulateSettings",
    "TrainSettings",
    "make_settings",
    "read_recipe",
    "to_toml",
]
