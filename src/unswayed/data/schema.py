"""How raw data becomes a model's input. It is saved with the weights and shared between sites."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

from unswayed.core.examples import Examples

_MOMENT_BATCH = 1 << 22


@dataclass(frozen=True)
class Column:
    """One column of a table. A numeric one gives a feature, and a categorical one a 0/1 feature
    for each category.

    Attributes:
        fill: What stands in for a missing number: the median of the training rows.
        flags_missing: Whether a second, 0/1 feature says that the number was missing.
        span: The range of the training rows, which is the default unit of epsilon.
    """

    name: str
    categories: tuple[str, ...] | None = None
    fill: float = 0.0
    flags_missing: bool = False
    span: float = 0.0

    @property
    def features(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.name}={category}" for category in self.categories]
        return [self.name, f"{self.name} is missing"] if self.flags_missing else [self.name]


@dataclass(frozen=True)
class Schema:
    """Attributes:
    kind: Images are [channels, height, width] in [0, 1]. Tables and arrays keep their own units.
    shape: The shape of one example.
    classes: The name of each class, in the order of the logits.
    mean, std: Of the training data, for each entry of an example's first axis.
    label, columns: For a table.
    """

    kind: Literal["image", "table", "array"]
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    label: str | None = None
    columns: tuple[Column, ...] = ()

    @property
    def features(self) -> list[str]:
        return [feature for column in self.columns for feature in column.features]

    def measured(self, train: Examples) -> "Schema":
        """Add the mean and the deviation of these examples."""
        first = train.take(torch.tensor([0]))[0].reshape(self.shape[0], -1)[:, :1]
        total, squares = torch.zeros(2, self.shape[0], dtype=torch.float64)
        for x, _ in train.batches(max(_MOMENT_BATCH // math.prod(self.shape), 1)):
            # Offsets from one example keep a large mean from swamping a small variance.
            offsets = x.reshape(len(x), self.shape[0], -1) - first
            total += offsets.mean(2).double().sum(0)
            squares += offsets.square_().mean(2).double().sum(0)
        mean = total / len(train)
        std = (squares / len(train) - mean**2).clamp(min=0).sqrt()
        std = torch.where(std > 0, std, 1.0)
        return replace(self, mean=tuple((first[:, 0] + mean).tolist()), std=tuple(std.tolist()))


@dataclass(frozen=True)
class ReadOptions:
    """What a file cannot say for itself.

    Attributes:
        label: A table's label column.
        site: A table's column that says which site holds each row.
        ignore: Columns that are no features, such as identifiers.
        categorical: Columns whose numbers are codes.
        decimal: "." or ",", for a file that leaves it open.
        image_size: The side that images are scaled and cropped to.
        classes: The class names, in the order of the logits. By default they are sorted.
        numbered: Take whole-number labels as positions among the logits, even if some are absent.
        labels: Whether to read labels at all.
    """

    label: str | None = None
    site: str | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    image_size: int | None = None
    classes: tuple[str, ...] = ()
    numbered: bool = False
    labels: bool = True
