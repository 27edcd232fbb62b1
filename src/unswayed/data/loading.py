"""From a name or a path to training and test examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unswayed.core.errors import require
from unswayed.core.examples import Examples
from unswayed.core.objective import UNLABELED
from unswayed.data.raw import Raw, Texts, default_test_rows, natural_order, numbered
from unswayed.data.schema import ReadOptions, Schema
from unswayed.data.sources import read_source

MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Data:
    """A data set, encoded for a model.

    Attributes:
        everything: All examples, in the source's order. One without a label has the label −1.
        is_test: Which are for testing: the source's own test set, or else a fifth of each class.
        has_own_test: Whether the source set them aside itself.
    """

    everything: Examples
    is_test: Tensor
    has_own_test: bool
    schema: Schema
    sites: Texts | None = None
    names: Sequence[str] | None = None

    @property
    def train(self) -> Examples:
        return self._labeled(~self.is_test)

    @property
    def test(self) -> Examples:
        return self._labeled(self.is_test)

    @property
    def labeled(self) -> Examples:
        return self._labeled(torch.tensor(True))

    def _labeled(self, mask: Tensor) -> Examples:
        return self.everything.subset((mask & (self.everything.y != UNLABELED)).nonzero()[:, 0])

    def by_site(self) -> dict[str, Examples]:
        """The training examples that each site holds."""
        require(
            self.sites is not None,
            "The data does not say which site holds each row. Name a table's column with --site, "
            "or give a folder with one table for each site.",
        )
        assert self.sites is not None
        blank = np.flatnonzero((self.sites == "") & (self.everything.y >= 0).numpy())
        require(not len(blank), f"Data row {blank[:1].sum() + 1} names no site. Fill it in.")
        shards = {
            site: self._labeled(torch.from_numpy(self.sites == site) & ~self.is_test)
            for site in natural_order(self.sites)
        }
        return {site: shard for site, shard in shards.items() if len(shard)}


def load_data(
    source: str | Path, options: ReadOptions | None = None, schema: Schema | None = None
) -> Data:
    """Read a data set by name (digits, mnist, fashion-mnist, cifar10) or by path.

    Args:
        schema: Encode the data as a trained model expects, instead of learning an encoding.
    """
    options = options or ReadOptions()
    raw = read_source(str(source), options, schema)
    sample = raw.rows[torch.tensor([0])]
    labels = raw.labels if options.labels else None
    labels = np.full(len(raw.rows), "", dtype=object) if labels is None else labels
    is_test = default_test_rows(labels) if raw.is_test is None else raw.is_test
    known = schema or _describe(source, raw, sample, options)
    require(
        sample.shape[1:] == known.shape,
        f"The examples in {source} have shape {tuple(sample.shape[1:])}, but the model takes "
        f"{known.shape}. Give data like that which it was trained on.",
    )
    strangers = [name for name in natural_order(labels) if name not in known.classes]
    require(
        not strangers,
        f"{source} has the classes {strangers[:5]}, which the model does not know. "
        f"It knows {list(known.classes[:20])}. Rename or remove them.",
    )
    y = numbered(labels, known.classes)
    require(schema or ((y >= 0) & ~is_test).any(), f"{source} has no labelled training examples.")
    everything = Examples(raw.rows, y, pixels=sample.dtype == torch.uint8)
    if schema is None:
        known = known.measured(everything.subset((~is_test & (y >= 0)).nonzero()[:, 0]))
    return Data(everything, is_test, raw.is_test is not None, known, raw.sites, raw.names)


def _describe(source: str | Path, raw: Raw, sample: Tensor, options: ReadOptions) -> Schema:
    require(
        raw.labels is not None,
        f"{source} has no labels. Put images in one folder for each class, name a label column "
        "with --label, or add y to a .npz file.",
    )
    classes = tuple(options.classes or raw.classes or _classes(natural_order(raw.labels), options))
    fractional = [name for name in classes if name.replace(",", ".").count(".") == 1]
    measured = len(classes) > 20 and any(name[-1].isdigit() for name in fractional)
    require(
        2 <= len(classes) <= MOST_CLASSES and not measured,
        f"The labels of {source} have {len(classes)} different values, such as {classes[:3]}. "
        f"A classifier needs from 2 to {MOST_CLASSES:,} classes. Check which column is the label.",
    )
    shape = tuple(sample.shape[1:])
    if raw.columns:
        return Schema("table", shape, classes, label=raw.label, columns=raw.columns)
    pixels = sample.dtype == torch.uint8 or (
        isinstance(raw.rows, Tensor) and raw.rows.min() >= 0 and raw.rows.max() <= 1
    )
    return Schema("image" if len(shape) == 3 and pixels else "array", shape, classes)


def _classes(names: list[str], options: ReadOptions) -> list[str]:
    if options.numbered and names and all(name.isdecimal() for name in names):
        numbers = [str(number) for number in range(max(min(int(names[-1]), MOST_CLASSES) + 1, 2))]
        names = numbers if set(names) <= set(numbers) else names
    # Two spellings of one class would silently split it.
    folded: dict[str, str] = {}
    for name in names:
        other = folded.setdefault(name.casefold(), name)
        require(other == name, f"The labels '{other}' and '{name}' differ only in case. Use one.")
    return names
