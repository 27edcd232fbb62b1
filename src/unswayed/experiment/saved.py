"""A trained model on disk, with all that it takes to feed it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter
from torch import nn

from unswayed.core.checkpoints import require_version, write_file
from unswayed.core.errors import UnswayedError, require
from unswayed.core.seeding import borrowed_global_stream
from unswayed.data.schema import Schema
from unswayed.models.building import Blueprint, build
from unswayed.models.weights import load_weights

MODEL_VERSION = 1
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"


@dataclass(frozen=True)
class SavedModel:
    model: nn.Module
    blueprint: Blueprint
    schema: Schema

    def save(self, folder: Path) -> None:
        # Copies, because safetensors refuses tied weights that share memory.
        weights = {k: v.cpu().contiguous().clone() for k, v in self.model.state_dict().items()}
        write_file(folder / WEIGHTS, safetensors.torch.save(weights))
        write_file(folder / DESCRIPTION, json.dumps(self.description(), indent=1))

    def description(self) -> dict[str, Any]:
        parts = {"blueprint": asdict(self.blueprint), "schema": asdict(self.schema)}
        return {"version": MODEL_VERSION, **parts}


def read_description(described: Any, source: Path) -> tuple[Blueprint, Schema]:
    require_version(source, described["version"], MODEL_VERSION)
    blueprint = TypeAdapter(Blueprint).validate_python(described["blueprint"])
    return blueprint, TypeAdapter(Schema).validate_python(described["schema"])


def read_saved(folder: str | Path) -> SavedModel:
    path = Path(folder) / DESCRIPTION
    require(
        path.is_file(),
        f"'{folder}' is no finished run folder: it has no {DESCRIPTION}. "
        "If the run was interrupted, finish it with --resume.",
    )
    try:
        blueprint, schema = read_description(json.loads(path.read_bytes()), path)
    except UnswayedError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UnswayedError(f"{path} is damaged. Restore it from a copy of the run.") from error
    with borrowed_global_stream(0):
        model, _ = build(blueprint)
    load_weights(model, Path(folder) / WEIGHTS)
    return SavedModel(model.eval(), blueprint, schema)


def load(folder: str | Path) -> nn.Module:
    """A run's model, on the CPU and in evaluation mode. It takes data in its own units.

    Its attribute `classes` names the logits, and for a table `features` names the inputs.
    If the run used a factory of your own, that factory is imported.
    """
    saved = read_saved(folder)
    for name, value in {"classes": saved.schema.classes, "features": saved.schema.features}.items():
        if not hasattr(saved.model, name):
            setattr(saved.model, name, list(value))  # type: ignore[arg-type]
    return saved.model
