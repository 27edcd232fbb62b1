"""Turn the names that users type into objects."""

import difflib
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from unswayed.core.errors import UnswayedError

T = TypeVar("T")


def unknown_name(kind: str, name: object, known: Collection[str]) -> UnswayedError:
    """Build the error for a misspelt name, with the nearest one that exists."""
    nearest = difflib.get_close_matches(str(name).lower(), list(known), n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    choices = f" Choose from: {', '.join(known)}." if len(known) <= 24 else ""
    return UnswayedError(f"Unknown {kind} '{name}'.{hint}{choices}")


def require_name(kind: str, name: object, known: Collection[str]) -> None:
    if name not in known:
        raise unknown_name(kind, name, known)


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    """Find a built-in by its name, or the user's own object by `package.module:name`."""
    if ":" in name:
        return import_object(kind, name)
    require_name(kind, name, table)
    return table[name]


def import_object(kind: str, path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UnswayedError(
            f"Cannot load the {kind} '{path}': {error}. Write it as package.module:name, "
            "with the module installed or in the current folder."
        ) from error
