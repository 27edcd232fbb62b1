"""Files that are either whole or absent, whenever the process dies or the disk fills."""

import os
import pickle
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from unswayed.core.errors import UnswayedError, require

CHECKPOINT_VERSION = 1


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file beside `path`, and put it in its place only once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name of its own, since a site and its replacement may both be saving.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", error)
        raise UnswayedError(
            f"Cannot write {path}: {cause}. What was saved before is intact. "
            "Free some space, and run again with --resume."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def require_version(path: Path, found: object, known: int) -> None:
    require(
        isinstance(found, int) and found <= known,
        f"{path} has format version {found}, and this release reads up to {known}. "
        "Upgrade unswayed.",
    )


def save_checkpoint(path: Path, kind: str, state: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"version": CHECKPOINT_VERSION, "kind": kind, "state": state}, file)


def load_checkpoint(path: Path, kind: str) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UnswayedError(f"{path} is damaged. Remove it to start from the beginning.") from error
    require(
        isinstance(saved, dict) and saved.get("kind") == kind,
        f"{path} is no checkpoint of '{kind}'. Resume with the command that wrote it.",
    )
    require_version(path, saved["version"], CHECKPOINT_VERSION)
    return saved["state"]
