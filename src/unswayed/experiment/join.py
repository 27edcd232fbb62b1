"""The `join` command."""

import re
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unswayed.core import flat
from unswayed.core.checkpoints import load_checkpoint, save_checkpoint
from unswayed.core.devices import pick_device
from unswayed.core.errors import UnswayedError, require
from unswayed.deployment import require_extra
from unswayed.deployment.kits import read_kit
from unswayed.deployment.layout import Layout, as_sent
from unswayed.experiment import assembly
from unswayed.experiment.context import SILENT, Context
from unswayed.experiment.folder import Result
from unswayed.experiment.methods import OBJECTIVES, make_objective
from unswayed.experiment.saved import DESCRIPTION, SavedModel, read_description
from unswayed.experiment.settings import JoinSettings, ServeSettings, make_settings
from unswayed.federated.clients import Clients, LocalTraining
from unswayed.models.building import MODELS, build, check_model_name

_MOMENTUM = "momentum.pt"
# Saving takes at most a twentieth of a site's time.
_WORK_PER_SAVE = 20


class Site:
    """One site's model, data and momentum. It builds them when the server says what to train."""

    fixed: Tensor
    weights: Tensor

    def __init__(self, settings: JoinSettings, context: Context = SILENT) -> None:
        self.settings, self.context = settings, context
        self.device = pick_device(settings.device)
        self.state_file = Path(settings.state or settings.kit or "") / _MOMENTUM
        self.setup: Any = None
        self.last_round: int | None = None
        self.rounds, self.next_save = 0, 0.0

    def prepare(self, setup: Any) -> None:
        if setup == self.setup:
            return
        try:
            blueprint, schema = read_description(setup, Path("The server's model"))
            told = make_settings(ServeSettings, setup["settings"])
            number, self.run, signature = int(setup["number"]), setup["run"], setup["signature"]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UnswayedError(f"Cannot use the server's settings: {error}") from error
        _require_consent("model", check_model_name(blueprint.name), MODELS, self.settings.model)
        _require_consent(
            "objective", told.objective or "standard", OBJECTIVES, self.settings.objective
        )
        data = assembly.read_data(self.settings, self.context, schema)
        shard = data.train if data.has_own_test else data.labeled
        require(len(shard), f"{self.settings.data} has no labelled examples to train on.")
        model, _ = build(blueprint)
        self.saved, self.layout = (
            SavedModel(model.to(self.device).train(), blueprint, schema),
            Layout(model),
        )
        require(
            self.layout.signature == signature,
            f"'{blueprint.name}' has other weights here than at the server. Use the same code.",
        )
        objective = make_objective(told, assembly.training_threat(told, schema), told.precision)
        augment = assembly.make_augment(told, schema)
        training = LocalTraining(
            objective, told.batch_size, told.momentum, told.local_steps, told.lr, augment, told.seed
        )
        self.client = Clients(model, [shard.to(self.device)], [number], training)
        self.fixed, self.weights = as_sent(self.layout.fixed), as_sent(self.layout.changing)
        self.setup, self.total, self.last_round = setup, told.rounds, None
        before = load_checkpoint(self.state_file, "site") if self.state_file.exists() else {}
        if before.get("run") == self.run:
            self.client.messages.copy_(before["messages"])
            self.last_round = before["round"]

    def answer(self, round: int) -> Tensor:
        # Asked twice for one round, after a reconnection, it must not count the gradient twice.
        if round != self.last_round:
            self.load_weights()
            # One overflow must not silence a site for good.
            fresh = self.last_round is None or not self.client.messages.sum().isfinite()
            if fresh:
                self.client.messages.zero_()
            self.client.step(round, first=fresh)
            self.last_round, self.rounds = round, self.rounds + 1
        self.context.progress("Rounds", (round + 1) / self.total, "")
        return self.client.messages[0].to("cpu", torch.float32, copy=True)

    def answered(self) -> None:
        if (began := time.monotonic()) >= self.next_save:
            self.save()
            self.next_save = began + _WORK_PER_SAVE * (time.monotonic() - began)

    def load_weights(self) -> None:
        flat.assign(self.layout.fixed, self.fixed)
        flat.assign(self.layout.changing, self.weights)

    def save(self) -> None:
        if self.last_round is not None:
            state = {"run": self.run, "round": self.last_round, "messages": self.client.messages}
            save_checkpoint(self.state_file, "site", state)


def _require_consent(kind: str, name: str, built_in: Any, allowed: str | None) -> None:
    """The server may choose among built-ins. Any other code runs only if this operator named it."""
    require(
        (":" not in name and name.partition("(")[0] in built_in) or name == allowed,
        f"The server asks for the {kind} {name!r}, which is not built in. "
        f"If you trust that code, name it yourself with --{kind}.",
    )


def join(settings: JoinSettings, context: Context = SILENT) -> Result:
    require_extra("serve", "grpc")
    from unswayed.deployment.link import take_part

    kit = read_kit(settings.kit, "site")
    require(
        re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", settings.server or ""),
        "Give the server as --server HOST:PORT, such as localhost:8470.",
    )
    assembly.require_data(settings)
    require(
        settings.out is None or not (Path(settings.out) / DESCRIPTION).exists(),
        f"{settings.out} already holds a model. Choose another --out.",
    )
    site = Site(settings, context)
    try:
        take_part(kit, str(settings.server), site, settings.wait)
    except BaseException:
        site.save()
        raise
    site.state_file.unlink(missing_ok=True)
    if settings.out is not None:
        site.load_weights()
        site.saved.save(Path(settings.out))
    return {"command": "join", "site": kit.name, "rounds": site.rounds, "out": settings.out}
