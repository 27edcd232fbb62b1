"""The report of one run."""

from typing import Any

import torch

from unswayed.adversarial.evaluation.report import NO_CERTIFICATE, Report
from unswayed.core.examples import Examples
from unswayed.experiment.folder import REPORT, SETTINGS, Result, RunFolder
from unswayed.experiment.measuring import logits_of
from unswayed.experiment.report import pictures
from unswayed.experiment.report.page import write_page
from unswayed.experiment.saved import SavedModel
from unswayed.federated.ledger import Ledger

_EXAMPLES = 8
_CHANGED_FEATURES = 5
_ACCURACIES = {
    "accuracy": "Test",
    "validation_accuracy": "Clean",
    "validation_robust_accuracy": "Under a quick attack",
}


def write_run_report(
    folder: RunFolder,
    result: Result,
    saved: SavedModel,
    attacked: Examples,
    report: Report | None,
    ledger: Ledger | None,
) -> None:
    curve = result.get("evaluation", {}).get("curve")
    write_page(
        folder.path / REPORT,
        "run.html",
        result=result,
        learning=_learning_curves(folder) if result["command"] != "evaluate" else [],
        by_radius=curve
        and pictures.curves({"": curve}, "ε", "Accuracy under attack", percent=True),
        examples=_examples(saved, attacked, report) if report else [],
        strips=[pictures.verdict_strip(row) for row in ledger.verdicts.T] if ledger else [],
        settings=(folder.path / SETTINGS).read_text(encoding="utf-8"),
        no_certificate=NO_CERTIFICATE,
    )


def _learning_curves(folder: RunFolder) -> list[tuple[str, str]]:
    def series(key: str) -> list[tuple[float, float]]:
        return [(row["step"], row[key]) for row in folder.metrics if key in row]

    training = folder.settings.command == "train"
    step, title = ("Epoch", "Held-out accuracy") if training else ("Round", "Test accuracy")
    accuracies = {name: series(key) for key, name in _ACCURACIES.items() if series(key)}
    charts = [(title, pictures.curves(accuracies, step, title, percent=True))] if accuracies else []
    if losses := series("loss"):
        charts.append(("Training loss", pictures.curves({"": losses}, step, "Training loss")))
    return charts


def _examples(saved: SavedModel, attacked: Examples, report: Report) -> list[dict[str, Any]]:
    """Some broken examples, each before and after the attack."""
    points = report.adversarial[:_EXAMPLES].float()
    if not len(points):
        return []
    clean, labels = (t.cpu() for t in attacked.take(report.adversarial_index[:_EXAMPLES]))
    guesses = logits_of(saved.model, Examples(points, labels)).argmax(1).tolist()
    names, schema = dict(enumerate(saved.schema.classes)), saved.schema
    shown = []
    for before, after, label, guess in zip(clean, points, labels.tolist(), guesses, strict=True):
        entry: dict[str, Any] = {"label": names[label], "guess": names.get(guess, guess)}
        if schema.kind == "image":
            entry["images"] = pictures.thumbnail(before), pictures.thumbnail(after)
        else:
            moved = (after - before).abs().flatten()
            moved /= torch.tensor(schema.std).repeat_interleave(before[0].numel())
            entry["changes"] = [
                (
                    schema.features[i] if schema.features else f"x[{i}]",
                    before.flatten()[i],
                    after.flatten()[i],
                )
                for i in moved.argsort(descending=True)[:_CHANGED_FEATURES].tolist()
                if moved[i] > 0
            ]
        shown.append(entry)
    return shown
