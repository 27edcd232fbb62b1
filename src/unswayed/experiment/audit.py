"""The `evaluate` command."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from unswayed.adversarial.attacks import Transfer
from unswayed.core.devices import pick_device
from unswayed.core.errors import require
from unswayed.experiment import assembly
from unswayed.experiment.context import SILENT, Context
from unswayed.experiment.folder import SETTINGS, Result, RunFolder, read_result, recorded
from unswayed.experiment.measuring import Ending, conclude
from unswayed.experiment.saved import SavedModel, load, read_saved
from unswayed.experiment.settings import EvaluateSettings, groups, read_recipe

_INHERITED = [field.name for group in (groups.Data, groups.Threat) for field in fields(group)]


def inherited(run: str) -> dict[str, Any]:
    """A run's data and threat, as defaults for evaluating it."""
    path = Path(run) / SETTINGS
    require(path.is_file(), f"'{run}' is no run folder: it has no {SETTINGS}.")
    return {name: value for name, value in read_recipe(path).items() if name in _INHERITED}


def audit(settings: EvaluateSettings, context: Context = SILENT) -> Result:
    device, attack = pick_device(settings.device), assembly.make_attack(settings)
    require(
        bool(settings.run) != bool(settings.model or settings.weights),
        "Give either a run folder, or --model with --weights and --data.",
    )
    require(settings.epsilon is not None, "Give the radius with --epsilon; 0 for clean accuracy.")
    trained_on_it = False
    if settings.run:
        saved = read_saved(settings.run)
        data = assembly.read_data(settings, context, saved.schema)
        before = read_recipe(Path(settings.run) / SETTINGS)
        same = before.get("data") == recorded(settings)["data"]
        trained_on_it = same and before["command"] in ("train", "simulate")
    else:
        require(
            settings.weights or ":" in (settings.model or ""),
            "Give the trained weights with --weights.",
        )
        require(settings.model, "Name the model that the weights belong to with --model.")
        data = assembly.read_data(settings, context, numbered=True)
        saved = SavedModel(*assembly.new_model(settings, data.schema, ""), data.schema)
    test = data.test if data.has_own_test or trained_on_it else data.labeled
    require(len(test), f"{settings.data} has no labelled examples to evaluate.")
    assembly.check_fit(saved.model.to(device), test, saved.schema)
    threat = assembly.make_threat(settings, saved.schema)
    assert threat is not None
    threat.check(test.first(64).tensors()[0])
    if settings.transfer_from:
        source = load(settings.transfer_from).to(device)
        assembly.check_fit(source, test, saved.schema)
        attack = [Transfer(source), attack]

    folder = RunFolder(settings, context.world)
    ending = Ending(saved, test, threat, attack, {}, batch_size=settings.batch_size)
    return read_result(folder.path) or conclude(ending, folder, context)
