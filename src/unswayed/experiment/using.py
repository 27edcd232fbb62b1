"""Use a trained model: the `predict` and `export` commands."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from unswayed.core.checkpoints import replacing
from unswayed.core.devices import pick_device
from unswayed.data.loading import load_data
from unswayed.data.schema import ReadOptions
from unswayed.experiment.measuring import logits_of
from unswayed.experiment.saved import read_saved


def predict(
    run: str | Path, data: str | Path, *, decimal: Any = None, device: str = "auto"
) -> list[dict[str, Any]]:
    """For each image or row of `data`: its name, the predicted class and that class's probability.

    The data is prepared as the run's own was. Any labels in it are ignored.
    """
    saved = read_saved(run)
    found = load_data(data, ReadOptions(decimal=decimal, labels=False), saved.schema)
    logits = logits_of(saved.model.to(pick_device(device)), found.everything)
    probabilities, best = logits.softmax(1).max(1)
    names = found.names or range(1, len(best) + 1)
    classes = dict(enumerate(saved.schema.classes))
    return [
        {"example": name, "class": classes.get(index, str(index)), "probability": round(p, 6)}
        for name, index, p in zip(names, best.tolist(), probabilities.tolist(), strict=True)
    ]


def export(run: str | Path, file: str | Path) -> None:
    """Write a program that `torch.export.load` runs, on any batch size, without unswayed."""
    saved = read_saved(run)
    sample, batch = torch.zeros(2, *saved.schema.shape), torch.export.Dim.AUTO  # type: ignore[attr-defined]
    program = torch.export.export(saved.model, (sample,), dynamic_shapes=({0: batch},))
    with replacing(Path(file)) as target:
        torch.export.save(
            program, target, extra_files={"classes.txt": "\n".join(saved.schema.classes)}
        )


def to_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky and not cell[1:].replace(".", "", 1).isdecimal() else cell
