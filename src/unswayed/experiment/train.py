"""The `train` command."""

import math
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from unswayed.adversarial.evaluation.evaluate import evaluate
from unswayed.adversarial.threats import Threat
from unswayed.core.devices import pick_device
from unswayed.core.errors import require
from unswayed.core.examples import Examples
from unswayed.core.flat import trainable
from unswayed.core.optimizers import Schedule, make_optimizer
from unswayed.data.loading import Data
from unswayed.data.partition import hold_out
from unswayed.experiment import assembly
from unswayed.experiment.context import SILENT, Context, stop_requests
from unswayed.experiment.folder import Result, RunFolder, read_result
from unswayed.experiment.measuring import Ending, accuracy_of, conclude, fingerprint
from unswayed.experiment.methods import make_objective
from unswayed.experiment.saved import SavedModel
from unswayed.experiment.settings import TrainSettings
from unswayed.models.pretrained import PREFIXES
from unswayed.training.batches import Batches
from unswayed.training.selection import BestSoFar
from unswayed.training.trainer import Trainer

_DEFAULT_LR = {"sgd": 0.05, "adamw": 2e-3, "muon": 1e-2}
_FINE_TUNING = 0.2
_MOST_VALIDATION = 1000
_COLLAPSE = 0.1


def train(settings: TrainSettings, context: Context = SILENT) -> Result:
    device, attack = pick_device(settings.device), assembly.make_attack(settings)
    data = assembly.read_data(settings, context)
    data, schema = replace(data, everything=data.everything.to(device)), data.schema
    threat = assembly.make_threat(settings, schema)
    default = "small-cnn" if schema.kind == "image" else "mlp"
    model, blueprint = assembly.new_model(settings, schema, default)
    assembly.check_fit(model.to(device), data.test, schema)
    batches, validation = _split(settings, data, context)
    trainer = _trainer(settings, model, batches, data, context)

    folder = RunFolder(settings, context.world)
    if finished := read_result(folder.path):
        return finished
    best = _run(trainer, validation, threat, folder, fingerprint(data), context)
    model.load_state_dict(best.weights or trainer.result.state_dict())
    extras: Result = {"epoch": best.epoch or settings.epochs}
    last = folder.metrics[-1]
    score = last.get("validation_robust_accuracy", last.get("validation_accuracy"))
    if score is not None and score < best.top - _COLLAPSE:
        extras["warning"] = (
            f"Training collapsed: the held-out score fell from {best.top:.1%} to {score:.1%}. "
            f"The weights of epoch {best.epoch} were kept. More search steps usually prevent this."
        )
    saved = SavedModel(model, blueprint, schema)
    return conclude(Ending(saved, data.test, threat, attack, extras), folder, context)


def _part(examples: Examples, share: float, purpose: str) -> tuple[Examples, Examples]:
    held = hold_out(examples.y, share, purpose)
    return examples.subset(held.nonzero()[:, 0]), examples.subset((~held).nonzero()[:, 0])


def _split(settings: TrainSettings, data: Data, context: Context) -> tuple[Batches, Examples]:
    labeled, rest = data.train, data.everything.subset((data.everything.y < 0).nonzero()[:, 0])
    if settings.labeled is not None and settings.labeled < len(labeled):
        labeled, rest = _part(labeled, settings.labeled / len(labeled), "labeled")
    # The held-out labels come out of the labelled ones, so --labeled counts every label used.
    share = min(settings.validation, _MOST_VALIDATION / len(labeled))
    validation, labeled = _part(labeled, share, "validation")
    unlabeled = None
    if settings.unlabeled == "rest":
        require(len(rest), "--unlabeled rest needs --labeled, or rows without a label.")
        unlabeled = rest
    elif settings.unlabeled is not None:
        more = assembly.read_data(
            replace(settings, data=settings.unlabeled), context, data.schema, labels=False
        )
        # Test inputs stay unseen, even without their labels.
        same = Path(settings.unlabeled).resolve() == Path(str(settings.data)).resolve()
        unlabeled = more.everything.subset((~(data if same else more).is_test).nonzero()[:, 0])
    require(
        unlabeled is None
        or (settings.epsilon and settings.objective not in ("standard", "pgd", "one-step")),
        "Unlabelled examples train through the robust term of trades or mart. Give --epsilon.",
    )
    size, ratio = settings.batch_size, settings.unlabeled_ratio
    return Batches(labeled, size, settings.seed, unlabeled, ratio), validation


def _trainer(
    settings: TrainSettings, model: torch.nn.Module, batches: Batches, data: Data, context: Context
) -> Trainer:
    threat = assembly.training_threat(settings, data.schema)
    if threat is not None:
        threat.check(batches[0][0])
    fine_tuning = settings.weights or (settings.model or "").startswith(PREFIXES)
    lr = settings.lr or _DEFAULT_LR[settings.optimizer] * (_FINE_TUNING if fine_tuning else 1)
    weights, steps = trainable(model).values(), settings.epochs * batches.per_epoch
    return Trainer(
        model,
        batches,
        make_objective(settings, threat, settings.precision),
        make_optimizer(settings.optimizer, weights, lr, settings.momentum, settings.weight_decay),
        Schedule(settings.schedule, steps, settings.lr_warmup, settings.milestones),
        radius_warmup=settings.epsilon_warmup,
        ema=settings.ema,
        augment=assembly.make_augment(settings, data.schema),
        seed=settings.seed,
        world=context.world,
    )


def _run(
    trainer: Trainer,
    validation: Examples,
    threat: Threat | None,
    folder: RunFolder,
    data_fingerprint: str,
    context: Context,
) -> BestSoFar:
    best = BestSoFar(len(validation))
    losses: list[float] = []
    if state := folder.restore(data_fingerprint):
        trainer.load_state_dict(state["trainer"])
        best.load_state_dict(state["best"])
        losses = state["losses"]
    steps, per_epoch = trainer.schedule.steps, trainer.batches.per_epoch
    with stop_requests() as stop:
        while trainer.steps_done < steps:
            losses.append(trainer.step())
            epoch = math.ceil(trainer.steps_done / per_epoch)
            context.progress(
                "Training", trainer.steps_done / steps, f"epoch {epoch}, loss {losses[-1]:.3f}"
            )
            if trainer.steps_done % per_epoch == 0:
                figures = _validate(trainer, validation, threat, folder)
                if figures:
                    best.offer(trainer.result, epoch, list(figures.values())[-1])
                folder.log(epoch, loss=statistics.fmean(losses), **figures)
                losses = []
            due = stop.is_set() or folder.checkpoint_due() or trainer.steps_done == steps
            # The step that ruins the weights can itself have a finite loss.
            if due and all(weight.isfinite().all() for weight in trainer.weights):
                parts = {"trainer": trainer.state_dict(), "best": best.state_dict()}
                folder.save({**parts, "losses": losses, "fingerprint": data_fingerprint})
            if stop.is_set():
                raise KeyboardInterrupt(folder.path)
    return best


def _validate(
    trainer: Trainer, validation: Examples, threat: Threat | None, folder: RunFolder
) -> dict[str, Any]:
    """The held-out figures. The last one chooses the epoch."""
    if not len(validation):
        return {}
    if threat is None:
        return {"validation_accuracy": accuracy_of(trainer.result, validation)}
    precision, world = folder.settings.precision, folder.world
    report = evaluate(trainer.result, validation, threat, "quick", precision=precision, world=world)
    return {
        "validation_accuracy": report.accuracy,
        "validation_robust_accuracy": report.robust_accuracy,
    }
