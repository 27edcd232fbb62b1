"""Make settings from flags and recipes, and write them back."""

import dataclasses
import math
import operator
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from unswayed.core.errors import UnswayedError, require
from unswayed.core.names import require_name

S = TypeVar("S")

RECIPE_VERSION = 1
_LIMITS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "under"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def bare_type(field: dataclasses.Field[Any]) -> Any:
    """A field's type without `| None`."""
    optional = get_origin(field.type) in (Union, UnionType)
    return get_args(field.type)[0] if optional else field.type


def read_recipe(path: str | Path) -> dict[str, Any]:
    try:
        recipe = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UnswayedError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UnswayedError(f"The recipe {path} is not valid TOML in UTF-8: {error}.") from error
    version = recipe.pop("version", RECIPE_VERSION)
    require(
        version == RECIPE_VERSION,
        f"{path} has version {version}, and this release reads {RECIPE_VERSION}. Upgrade unswayed.",
    )
    return {key.replace("-", "_"): value for key, value in recipe.items()}


def make_settings(kind: type[S], values: Mapping[str, Any]) -> S:
    """Check names, types and limits. Text, as flags give it, is converted."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {name.replace("-", "_"): value for name, value in values.items() if value is not None}
    command = getattr(kind, "command")  # noqa: B009
    written_for = values.pop("command", command)
    require(written_for == command, f"This recipe is for '{written_for}', not for '{command}'.")
    for name in values:
        require_name("setting", name, fields)
    return kind(**{name: _convert(fields[name], value) for name, value in values.items()})


def _convert(field: dataclasses.Field[Any], value: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError

    kind, given = bare_type(field), value
    if get_origin(kind) is Literal:
        require_name(field.name, str(value).lower(), get_args(kind))
        return str(value).lower()
    if isinstance(value, Path):
        value = str(value)
    try:
        if isinstance(value, str) and get_origin(kind) in (tuple, dict):
            value = [item.strip() for item in value.split(",") if item.strip()]
            if get_origin(kind) is dict:
                value = {k.strip(): v for k, v in (item.rsplit("=", 1) for item in value)}
        elif isinstance(value, str) and kind is float and "/" in value:
            top, bottom = value.split("/")
            value = float(top) / float(bottom)
        value = TypeAdapter(kind).validate_python(value)
    except (ValueError, ZeroDivisionError) as error:
        cause = f" {error.errors()[0]['msg']}." if isinstance(error, ValidationError) else ""
        raise UnswayedError(
            f"{flag(field.name)} cannot be '{given}'.{cause} It means: {field.metadata['help']}"
        ) from error
    require(kind is not float or math.isfinite(value), f"{flag(field.name)} must be finite.")
    for limit, (holds, words) in _LIMITS.items():
        bound = field.metadata.get(limit)
        require(
            bound is None or holds(value, bound),
            f"{flag(field.name)} must be {words} {bound}, but is {given}.",
        )
    return value


def to_toml(values: Mapping[str, Any]) -> str:
    """A recipe that `read_recipe` reads back."""
    import tomli_w

    known = {name: value for name, value in values.items() if value is not None}
    return tomli_w.dumps({"version": RECIPE_VERSION, **known})
