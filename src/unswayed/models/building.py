"""Build a model from its name."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from unswayed.core.errors import require
from unswayed.core.names import import_object, require_name
from unswayed.models import deep, small
from unswayed.models.classifier import Classifier
from unswayed.models.pretrained import PREFIXES, pretrained_model

_SMALL: dict[str, Callable[..., nn.Module]] = {"mlp": small.mlp, "small-cnn": small.SmallCNN}
_DEEP = {
    "vgg11": deep.vgg11,
    "resnet18": deep.resnet18,
    "preact-resnet18": deep.preact_resnet18,
    "wrn-34-10": deep.wrn_34_10,
}
MODELS = (*_SMALL, *_DEEP)
_ALIASES = {name.replace("-", ""): name for name in MODELS}


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build a model again.

    Attributes:
        name: A built-in model, timm/NAME, transformers/REPOSITORY, or package.module:factory.
        shape: The shape of one example.
        config: A transformers model's configuration.
        as_trained: Leave a factory's own default for the number of classes, which weights from
            elsewhere expect even if the data lacks some.
    """

    name: str
    shape: tuple[int, ...]
    classes: int
    norm: Literal["batch", "group"] = "batch"
    dropout: float = 0.0
    config: dict[str, Any] | None = None
    as_trained: bool = False


def check_model_name(name: str) -> str:
    """The name's standard spelling: ResNet-18 is resnet18."""
    if ":" in name or name.startswith(PREFIXES):
        return name
    name = _ALIASES.get(name.lower().replace("-", "").replace("_", ""), name)
    require_name("model", name, MODELS)
    return name


def build(
    blueprint: Blueprint,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    pretrained: bool = False,
) -> tuple[nn.Module, Blueprint]:
    """A new model, and the blueprint with anything that building it added.

    A built-in model standardises by `mean` and `std`. A factory's model is left as it is.
    """
    name, shape = check_model_name(blueprint.name), blueprint.shape
    if ":" in name:
        return _from_factory(name, blueprint), blueprint
    require(
        name == "mlp" or (len(shape) == 3 and min(shape[1:]) >= 4),
        f"The model '{name}' takes images, but an example has shape {shape}. Use the model 'mlp'.",
    )
    if name.startswith(PREFIXES):
        model, config = pretrained_model(name, blueprint.classes, blueprint.config, pretrained)
        return model, replace(blueprint, config=config)
    if name in _SMALL:
        network = _SMALL[name](shape, blueprint.classes, blueprint.dropout)
    else:
        require(not blueprint.dropout, f"The model '{name}' has no dropout. Leave it at 0.")
        norm = nn.BatchNorm2d if blueprint.norm == "batch" else deep.group_norm
        network = _DEEP[name](shape[0], blueprint.classes, norm)
    unit = [0.0] * shape[0], [1.0] * shape[0]
    return Classifier(network, mean or unit[0], std or unit[1], len(shape)), blueprint


def make_model(name: str, shape: Sequence[int], classes: int, **options: Any) -> nn.Module:
    """A built-in model, such as `make_model("small-cnn", (1, 28, 28), 10)`."""
    return build(Blueprint(name, tuple(shape), classes, **options), pretrained=True)[0]


def _from_factory(path: str, blueprint: Blueprint) -> nn.Module:
    factory = import_object("model factory", path)
    require(
        callable(factory) and not isinstance(factory, nn.Module),
        f"'{path}' must be a function or class that builds the model.",
    )
    parameters = inspect.signature(factory).parameters
    arguments = {
        name: blueprint.classes
        for name, p in parameters.items()
        if name in ("classes", "num_classes") and (p.default is p.empty or not blueprint.as_trained)
    }
    needed = [
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if name not in arguments
    ]
    require(not needed, f"'{path}' needs the arguments {needed}. Give them default values.")
    model = factory(**arguments)
    require(isinstance(model, nn.Module), f"'{path}' must return an nn.Module, not {type(model)}.")
    return model
