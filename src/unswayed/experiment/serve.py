"""The `serve` command."""

import json
import logging
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, fields
from typing import Any

from unswayed.core.devices import pick_device
from unswayed.core.errors import UnswayedError, require
from unswayed.deployment import require_extra
from unswayed.deployment.collector import Collector, Task
from unswayed.deployment.kits import read_kit
from unswayed.deployment.layout import Layout, as_sent
from unswayed.deployment.quorum import default_tolerance, quorum
from unswayed.deployment.wire import Kind, bytes_of
from unswayed.experiment import assembly
from unswayed.experiment.context import SILENT, Context
from unswayed.experiment.folder import EVENTS, Result, RunFolder, read_result
from unswayed.experiment.measuring import Ending, conclude, fingerprint
from unswayed.experiment.methods import make_objective, make_rule
from unswayed.experiment.rounds import Paused, resume, run_rounds, server_options
from unswayed.experiment.saved import SavedModel
from unswayed.experiment.settings import ServeSettings, groups
from unswayed.federated.clients import blank_messages
from unswayed.federated.federation import check_size
from unswayed.federated.server import Server

log = logging.getLogger("unswayed.server")

_FOR_SITES = (
    *(field.name for group in (groups.Threat, groups.Objective) for field in fields(group)),
    *("batch_size", "momentum", "local_steps", "lr", "rounds", "seed", "precision"),
)


class _Coordinator:
    """Plays each round with the real sites."""

    def __init__(
        self, settings: ServeSettings, server: Server, needed: int, folder: RunFolder
    ) -> None:
        self.settings, self.server, self.folder = settings, server, folder
        self.layout, names = Layout(server.model), server.ledger.names
        self.collector = Collector(
            names, blank_messages(server.model, len(names)).float().cpu(), needed
        )
        self.run = secrets.token_hex(8)
        self.gateway: Any = None
        self.started = False
        self.dropped: dict[str, str] = {}

    def task(self, kind: Kind) -> Task:
        return Task(kind, self.server.round, bytes_of(as_sent(self.layout.changing)))

    def play(self, stop: threading.Event) -> dict[str, float]:
        settings = self.settings

        def check() -> None:
            self.gateway.enforce_roster()
            if stop.is_set():
                raise Paused(KeyboardInterrupt(self.folder.path))

        if not self.started:
            self.collector.wait_for_roster(settings.roster_wait, check)
            self.started = True
        began, task = time.monotonic(), self.task(Kind.MODEL)
        try:
            messages, absent = self.collector.collect(
                task, settings.deadline, settings.quorum_wait, check
            )
        except UnswayedError as error:
            raise Paused(error) from None
        self.server.step(messages.to(self.server.weights[0].device), absent)
        self._log_changes()
        return {"replies": len(messages), "round_seconds": time.monotonic() - began}

    def _log_changes(self) -> None:
        """One line when a site starts or stops being dropped, and not one in every round."""
        now = self.server.ledger.last_dropped
        for name in self.server.ledger.names:
            if now.get(name) != self.dropped.get(name):
                change = f"dropped: {now[name]}" if name in now else "counted again"
                log.info("Round %d: %s %s", self.server.round, name, change)
        self.dropped = now

    def state_dict(self) -> dict[str, Any]:
        return {"server": self.server.state_dict(), "run": self.run}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.server.load_state_dict(state["server"])
        self.run = state["run"]


def serve(settings: ServeSettings, context: Context = SILENT) -> Result:
    require_extra("serve", "grpc")
    from unswayed.deployment.gateway import Gateway

    kit = read_kit(settings.kit, "server")
    names = list(kit.roster)
    require(names, "The server's roster is empty. Add sites with `unswayed certs --add`.")
    device, attack = pick_device(settings.device), assembly.make_attack(settings)
    data = assembly.read_data(settings, context)
    test, schema = data.test if data.has_own_test else data.labeled, data.schema
    threat = assembly.make_threat(settings, schema)
    make_objective(settings, assembly.training_threat(settings, schema), settings.precision)
    assembly.make_augment(settings, schema)  # Bad settings are refused here, not at every site.
    saved = SavedModel(*assembly.new_model(settings, schema, "mlp", federated=True), schema)
    assembly.check_fit(saved.model.to(device), test, schema)
    tolerate = default_tolerance(len(names)) if settings.tolerate is None else settings.tolerate
    rule = make_rule(settings.aggregator, settings.radius, tolerate)
    needed = quorum(len(names), tolerate, rule)
    server = Server(saved.model, rule, names, **server_options(settings, names))
    check_size(len(names), server.length)

    folder = RunFolder(settings, context.world)
    if finished := read_result(folder.path):
        return finished
    coordinator, mark = _Coordinator(settings, server, needed, folder), fingerprint(data)
    resume(coordinator, folder, mark)
    shared = {
        **saved.description(),
        "settings": {name: value for name, value in asdict(settings).items() if name in _FOR_SITES},
        "signature": coordinator.layout.signature,
        "run": coordinator.run,
    }

    def setup(number: int) -> bytes:
        return json.dumps({**shared, "number": number}).encode()

    fixed = bytes_of(as_sent(coordinator.layout.fixed))
    address, collector = (settings.host, settings.port), coordinator.collector
    with _events_in(folder), closing(Gateway(kit, *address, collector, setup, fixed)) as gateway:
        coordinator.gateway = gateway
        log.info(
            "Listening on %s:%d. A round needs %d of %d sites.",
            settings.host,
            gateway.port,
            needed,
            len(names),
        )
        extras = run_rounds(coordinator.play, server, coordinator, test, folder, mark, context)
        collector.dismiss(coordinator.task(Kind.FINAL), settings.deadline)
    extras["failed"] = "stopped" in extras
    return conclude(Ending(saved, test, threat, attack, extras, server.ledger), folder, context)


@contextmanager
def _events_in(folder: RunFolder) -> Iterator[None]:
    handler = logging.FileHandler(folder.path / EVENTS, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
