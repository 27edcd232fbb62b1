"""Transports. They move bytes, and leave the learning to `unswayed.federated`."""

import importlib.util

from unswayed.core.errors import require


def require_extra(extra: str, *modules: str) -> None:
    require(
        all(importlib.util.find_spec(module) for module in modules),
        f"This needs the extra '{extra}'. In a clone of unswayed, run: pip install '.[{extra}]'",
    )
