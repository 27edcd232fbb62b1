"""The end of every run: measure the model, and write it with its result and report."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from unswayed.adversarial.evaluation.curve import accuracy_curve
from unswayed.adversarial.evaluation.evaluate import evaluate
from unswayed.adversarial.threats import Threat
from unswayed.core.devices import device_of
from unswayed.core.examples import Examples
from unswayed.core.fastpath import FastModel
from unswayed.core.modules import in_mode
from unswayed.core.seeding import stream
from unswayed.data.loading import Data
from unswayed.experiment.context import Context
from unswayed.experiment.folder import BLOCKS, Result, RunFolder
from unswayed.experiment.saved import SavedModel
from unswayed.federated.ledger import Ledger

_CURVE_EXAMPLES = 200
_CPU_BATCH_VALUES, _GPU_BATCH_VALUES = 1 << 17, 1 << 21


def fingerprint(data: Data) -> str:
    """Changes if the labels or the inputs' statistics do."""
    schema = data.schema
    summary = (schema.shape, schema.classes, [f"{v:.5g}" for v in (*schema.mean, *schema.std)])
    return hashlib.sha256(repr(summary).encode() + data.everything.y.numpy().tobytes()).hexdigest()


@torch.no_grad()
def logits_of(model: nn.Module, examples: Examples) -> torch.Tensor:
    fast, like = FastModel(model, "float32"), next(model.parameters(), torch.zeros(()))
    values = _GPU_BATCH_VALUES if like.is_cuda else _CPU_BATCH_VALUES
    size = max(values // examples.first(1).tensors()[0].numel(), 16)
    with in_mode(model, training=False):
        return torch.cat([fast(x.to(like)).cpu() for x, _ in examples.batches(size)])


def accuracy_of(model: nn.Module, examples: Examples) -> float:
    logits = logits_of(model, examples)
    return int(((logits.argmax(1) == examples.y) & ~logits.isnan().any(1)).sum()) / len(examples)


def sample_of(examples: Examples, count: int) -> Examples:
    """The first examples, as published figures use, unless those are grouped by class."""
    if not 0 < count < len(examples):
        return examples
    shares = torch.bincount(examples.y) / len(examples)
    changes = (examples.y[1:] != examples.y[:-1]).float().mean()
    if changes >= (1 - shares.square().sum()) / 2:  # Half of what a random order would give.
        return examples.first(count)
    return examples.subset(torch.randperm(len(examples), generator=stream(0, "sample"))[:count])


@dataclass(frozen=True)
class Ending:
    """Attributes:
    extras: More entries for the result.
    ledger: A federation's record of its clients.
    """

    saved: SavedModel
    test: Examples
    threat: Threat | None
    attack: Any
    extras: Result
    ledger: Ledger | None = None
    batch_size: int | None = None


def conclude(ending: Ending, folder: RunFolder, context: Context) -> Result:
    settings, model, threat = folder.settings, ending.saved.model, ending.threat
    if context.world.leads:
        ending.saved.save(folder.path)
    result: Result = {"command": settings.command, "out": str(folder.path)}
    result |= {"accuracy": accuracy_of(model, ending.test), "test_examples": len(ending.test)}
    report, attacked = None, sample_of(ending.test, settings.examples)
    if threat is not None:
        options: Any = {"batch_size": ending.batch_size, "precision": settings.precision}
        report = evaluate(
            model,
            attacked,
            threat,
            ending.attack,
            seed=settings.seed,
            checkpoint=folder.path / BLOCKS,
            progress=lambda share: context.progress("Attacking", share, ""),
            world=context.world,
            **options,
        )
        found = report.to_dict()
        for row in found["by_class"]:
            row["class"] = ending.saved.schema.classes[row["class"]]
        if len(attacked) == len(ending.test):
            result["accuracy"] = report.accuracy
        if context.report and context.world.leads and threat.epsilon:
            few = sample_of(attacked, _CURVE_EXAMPLES)
            found["curve"] = accuracy_curve(model, few, threat, **options)
            found["curve_examples"] = len(few)
        result |= {"robust_accuracy": report.robust_accuracy, "evaluation": found}
    if not folder.metrics:
        folder.log(0, **{k: result[k] for k in ("accuracy", "robust_accuracy") if k in result})
    if ending.ledger is not None:
        result["clients"] = ending.ledger.summary()
    result |= {**ending.extras, "device": str(device_of(model)), "seconds": folder.seconds}
    if context.report and context.world.leads:
        from unswayed.experiment.report.run import write_run_report

        write_run_report(folder, result, ending.saved, attacked, report, ending.ledger)
    return folder.finish(result)
