"""What every reader returns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unswayed.core.examples import Rows
from unswayed.data.partition import hold_out
from unswayed.data.schema import Column

Texts = NDArray[np.object_]

TEST_SHARE = 0.2
TEST_NAMES = ("test", "val", "valid", "validation")


@dataclass
class Raw:
    """All examples of a source, with labels still as text.

    Attributes:
        rows: Bytes for images, and float32 for anything else.
        labels: The class name of each example, "" for one without, or None if none has one.
        is_test: Which examples the source sets aside for testing, or None if it does not say.
        classes: The classes in the source's own order, if it has one.
        sites: Which site holds each example.
        names: What to call each example, such as its file.
    """

    rows: Rows
    labels: Texts | None
    is_test: Tensor | None = None
    classes: Sequence[str] | None = None
    sites: Texts | None = None
    names: Sequence[str] | None = None
    columns: tuple[Column, ...] = ()
    label: str | None = None


def as_texts(labels: object, names: Sequence[str] | None = None) -> Texts:
    """Labels as text: class numbers by their `names` if given, and 3.0 as "3"."""
    distinct, index = np.unique(np.asarray(labels).reshape(-1), return_inverse=True)
    texts = [re.sub(r"^(-?\d+)\.0+$", r"\1", str(label)) for label in distinct.tolist()]
    if names is not None:
        texts = [names[int(text)] if 0 <= int(text) < len(names) else "" for text in texts]
    return np.array(["" if text == "nan" else text for text in texts], dtype=object)[index]


def natural_order(names: object) -> list[str]:
    """The distinct names but "", with 2 before 10."""

    def key(name: str) -> tuple[int, float, str]:
        return (0, float(name), name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else (1, 0, name)

    return sorted(set(np.asarray(names, dtype=object).tolist()) - {""}, key=key)


def numbered(texts: Texts, names: Sequence[str]) -> Tensor:
    """Each text's position in `names`, or −1."""
    position = {name: number for number, name in enumerate(names)}
    return torch.tensor([position.get(text, -1) for text in texts.tolist()], dtype=torch.long)


def default_test_rows(labels: Texts) -> Tensor:
    """A fifth of each class, for a source with no test set of its own."""
    y = numbered(labels, natural_order(labels))
    return (y >= 0).masked_scatter(y >= 0, hold_out(y[y >= 0], TEST_SHARE, "test"))


def marks(train: int, test: int) -> Tensor | None:
    """`is_test` for this many training examples followed by this many test examples."""
    return torch.arange(train + test) >= train if train and test else None
