"""Read weights as people save them. No pickled code is ever run."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from unswayed.core.errors import UnswayedError, require
from unswayed.models.classifier import Classifier

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")


def read_weights(path: Path) -> dict[str, Tensor]:
    require(path.is_file(), f"There is no weights file '{path}'.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError) as error:
        raise UnswayedError(
            f"Cannot read {path} as plain weights: it is damaged, or holds pickled objects, which "
            "could run code. Save it with torch.save(model.state_dict(), path)."
        ) from error
    for key in _CONTAINERS:
        if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping):
            saved = saved[key]
    require(
        isinstance(saved, Mapping) and all(isinstance(value, Tensor) for value in saved.values()),
        f"{path} holds no state dict. Save it with torch.save(model.state_dict(), path).",
    )
    return dict(saved)


def load_weights(model: nn.Module, path: Path) -> None:
    """Load all of a file's weights, whatever wrapper they were saved from."""
    saved = {_WRAPPERS.sub("", key): value for key, value in read_weights(path).items()}
    if isinstance(model, Classifier) and not any(key.startswith("network.") for key in saved):
        model = model.network
    own = model.state_dict(keep_vars=True)
    keys = {_WRAPPERS.sub("", key): key for key in own}
    if keys.keys().isdisjoint(saved):  # Lightning saves a model under its attribute's name.
        inner = {key.partition(".")[2]: value for key, value in saved.items()}
        saved = inner if inner.keys() == keys.keys() else saved
    # A file may hold a tied weight under just one of its names.
    found = {id(own[keys[key]]) for key in saved if key in keys}
    missing = [k for k in keys if id(own[keys[k]]) not in found and "num_batches_tracked" not in k]
    extra = [key for key in saved if key not in keys]
    misshapen = [key for key in saved if key in keys and saved[key].shape != own[keys[key]].shape]
    faults = {"lacks": missing, "has extra": extra, "has other shapes for": misshapen}
    described = "; ".join(f"it {what} {names[:3]}" for what, names in faults.items() if names)
    require(
        not described, f"{path} does not fit the model: {described}. Check --model and --classes."
    )
    model.load_state_dict({keys[key]: value for key, value in saved.items()}, strict=False)
