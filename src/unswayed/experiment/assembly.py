"""Build data, threats, attacks and models from settings."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unswayed.adversarial.evaluation.schedules import PRESETS
from unswayed.adversarial.threats import THREATS, Threat
from unswayed.core.errors import UnswayedError, require
from unswayed.core.examples import Examples
from unswayed.core.modules import as_logits, in_mode
from unswayed.core.names import require_name
from unswayed.core.seeding import borrowed_global_stream
from unswayed.data.augment import ShiftAndFlip
from unswayed.data.loading import Data, load_data
from unswayed.data.schema import ReadOptions, Schema
from unswayed.data.sources import check_source
from unswayed.experiment.context import Context
from unswayed.experiment.settings import groups
from unswayed.experiment.settings.commands import Measured
from unswayed.models.building import Blueprint, build
from unswayed.models.weights import load_weights


def require_data(settings: groups.Data) -> None:
    require(settings.data, "Name the data with --data: a file, a folder, or a name such as digits.")
    check_source(str(settings.data))


def read_data(
    settings: groups.Data, context: Context, schema: Schema | None = None, **more: Any
) -> Data:
    require_data(settings)
    names = (field.name for field in fields(groups.Data) if field.name != "data")
    options = ReadOptions(**{name: getattr(settings, name) for name in names}, **more)
    return (context.load_data or load_data)(str(settings.data), options, schema)


def make_threat(settings: groups.Threat, schema: Schema) -> Threat | None:
    """For a table, categories never move and each number moves by a share of its range."""
    radii = settings.feature_radius or {}
    if settings.epsilon is None:
        require(
            not (radii or settings.frozen),
            "--frozen and --feature-radius need --epsilon, for the other columns. It may be 0.",
        )
        return None
    require(len(settings.bounds) in (0, 2), "--bounds takes two numbers, LOW,HIGH.")
    bounds: Any = settings.bounds or ((0.0, 1.0) if schema.kind == "image" else None)
    if schema.kind != "table":
        require(not (radii or settings.frozen), "--frozen and --feature-radius are for tables.")
        return THREATS[settings.norm](settings.epsilon, bounds)

    require(
        settings.epsilon < 1 or settings.norm == "l2",
        f"For a table, epsilon is a share of each feature's range, so {settings.epsilon:g} covers "
        "all of it. Try 0.05, or give --feature-radius in the columns' own units.",
    )
    for name in settings.frozen:
        require_name("column", name, [column.name for column in schema.columns])
    for name in radii:
        require_name("numeric column", name, [c.name for c in schema.columns if not c.categories])
        require(name not in settings.frozen, f"'{name}' is both frozen and given a radius.")
    epsilon, scale = settings.epsilon or float(bool(radii)), []
    for column in schema.columns:
        still = column.categories is not None or column.name in settings.frozen
        radius = 0 if still else radii.get(column.name, settings.epsilon * column.span)
        scale += [radius / (epsilon or 1), *[0.0] * len(column.features)][: len(column.features)]
    require(
        any(scale) or not epsilon,
        "No feature of this table can move: each is frozen, categorical or constant. "
        "Drop --epsilon, or free a numeric column.",
    )
    return THREATS[settings.norm](epsilon, bounds, scale)


def training_threat(settings: Any, schema: Schema) -> Threat | None:
    if settings.train_epsilon is None:
        return make_threat(settings, schema)
    return make_threat(replace(settings, epsilon=settings.train_epsilon), schema)


def make_attack(settings: groups.Attack) -> Any:
    """A preset's name, or one attack with the steps that the settings ask for."""
    require_name("attack", settings.attack, PRESETS)
    attack: Any = PRESETS[settings.attack][0].attack
    changes = {
        "queries" if settings.attack == "square" else "steps": settings.attack_steps,
        "step_size": settings.attack_step_size,
    }
    changes = {name: value for name, value in changes.items() if value is not None}
    if not changes:
        return settings.attack
    require(
        len(PRESETS[settings.attack]) == 1 and all(hasattr(attack, name) for name in changes),
        "--attack-steps goes with --attack pgd, apgd, fab or square, and --attack-step-size with "
        f"pgd, but the attack is '{settings.attack}'.",
    )
    return replace(attack, **changes)


def make_augment(settings: groups.Objective, schema: Schema) -> ShiftAndFlip | None:
    if not (settings.shift or settings.flip):
        return None
    require(len(schema.shape) == 3, "--shift and --flip are for images.")
    return ShiftAndFlip(settings.shift, settings.flip)


def new_model(
    settings: Measured, schema: Schema, default: str, federated: bool = False
) -> tuple[nn.Module, Blueprint]:
    """A model from the seed, a hub or a weights file. A weights file brings its own scaling."""
    blueprint = Blueprint(
        settings.model or default,
        schema.shape,
        len(schema.classes),
        "group" if federated else "batch",
        settings.dropout,
        as_trained=settings.weights is not None,
    )
    mean, std = ((), ()) if settings.weights else (schema.mean, schema.std)
    with borrowed_global_stream(settings.seed, "weights"):
        model, blueprint = build(blueprint, mean, std, pretrained=True)
    if settings.weights:
        load_weights(model, Path(settings.weights))
    return model, blueprint


def check_fit(model: nn.Module, examples: Examples, schema: Schema) -> None:
    """Say that a model and its data do not match before any work starts."""
    require(len(examples), "The data has too few labelled examples to split for testing.")
    x, _ = examples.first(2).tensors()
    try:
        with torch.no_grad(), in_mode(model, training=False):
            classes = as_logits(model(x.to(next(model.parameters(), x)))).shape[1]
    except UnswayedError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        raise UnswayedError(
            f"The model cannot take examples of shape {schema.shape}: {error} "
            "Check --model, and for images --image-size."
        ) from error
    require(
        classes >= len(schema.classes),
        f"The model has {classes} classes, but the data has {len(schema.classes)}: "
        f"{list(schema.classes[:12])}. Name the model's classes, in order, with --classes.",
    )
