"""Image models from timm and transformers, with the normalisation that they were trained with."""

import importlib
from typing import Any

from unswayed.core.errors import UnswayedError
from unswayed.models.classifier import Classifier

PREFIXES = ("timm/", "transformers/")


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError) as error:
        raise UnswayedError(
            f"This model needs {name}, which does not import ({error}). Run: pip install {name}"
        ) from error


def pretrained_model(
    name: str, classes: int, config: dict[str, Any] | None, download: bool
) -> tuple[Classifier, dict[str, Any] | None]:
    """The model, and what it takes to build it again with no download."""
    family, repository = name.split("/", 1)
    library = _library(family)
    try:
        if family == "timm":
            network = library.create_model(repository, pretrained=download, num_classes=classes)
            settings = network.pretrained_cfg
            return Classifier(network, settings["mean"], settings["std"], axes=3), None
        return _from_transformers(library, repository, classes, config)
    except (OSError, RuntimeError, ValueError) as error:
        raise UnswayedError(f"Cannot load the model '{name}': {error}") from error


def _from_transformers(
    library: Any, repository: str, classes: int, config: dict[str, Any] | None
) -> tuple[Classifier, dict[str, Any]]:
    family = library.AutoModelForImageClassification
    if config is not None:
        network = family.from_config(library.AutoConfig.for_model(**config))
        return Classifier(network, [0.0] * 3, [1.0] * 3, axes=3), config
    network = family.from_pretrained(
        repository,
        num_labels=classes,
        ignore_mismatched_sizes=True,
        use_safetensors=True,
        trust_remote_code=False,
    )
    processor = library.AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)
    model = Classifier(network, processor.image_mean, processor.image_std, axes=3)
    return model, network.config.to_dict()
