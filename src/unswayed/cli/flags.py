"""Turn a settings class into a command's flags."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from unswayed.experiment.settings import groups
from unswayed.experiment.settings.parsing import bare_type, flag

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print nothing but errors.")]
Recipe = Annotated[
    str | None, typer.Option(metavar="FILE", help="A TOML file of settings. Flags win over it.")
]

_PANELS = (
    groups.Data,
    groups.Model,
    groups.Threat,
    groups.Attack,
    groups.Objective,
    groups.Rounds,
    groups.Run,
)
_METAVARS = {int: "N", float: "X", tuple: "A,B", dict: "A=X,B=Y"}


def _parameter(settings: type, field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Values stay text and default to None, so that settings are parsed in one place."""
    kind, help = bare_type(field), field.metadata["help"]
    owners = (g for g in _PANELS if issubclass(settings, g) and field.name in g.__annotations__)
    panel = next(owners, settings).__name__.removesuffix("Settings")
    if kind is bool:
        option = typer.Option(
            flag(field.name), help=help, rich_help_panel=panel, show_default=False
        )
    else:
        if get_origin(kind) is Literal:
            help += f" One of: {' '.join(get_args(kind))}"
        default = field.default
        option = typer.Option(
            flag(field.name),
            help=help,
            rich_help_panel=panel,
            metavar=_METAVARS.get(get_origin(kind) or kind, "TEXT"),
            show_default=False if default in (None, ()) else str(default),
        )
    annotation = Annotated[bool | None if kind is bool else str | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def with_flags(settings: type, without: Collection[str] = ()) -> Callable[[Any], Any]:
    """Give a command one flag for each setting. They arrive in its `**flags`."""

    def decorate(command: Any) -> Any:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        taken = {*without, *(parameter.name for parameter in own)}
        added = [
            _parameter(settings, f) for f in dataclasses.fields(settings) if f.name not in taken
        ]
        command.__signature__ = inspect.Signature([*own, *added])
        command.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return command

    return decorate
