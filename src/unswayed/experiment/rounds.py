"""The loop over rounds, which `simulate` and `serve` share."""

import statistics
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from unswayed.aggregators import NobodyKeptWarning
from unswayed.core.examples import Examples
from unswayed.core.names import require_name
from unswayed.core.optimizers import Schedule
from unswayed.experiment.context import Context, stop_requests
from unswayed.experiment.folder import Result, RunFolder
from unswayed.experiment.measuring import accuracy_of
from unswayed.experiment.settings.commands import Federated
from unswayed.federated.server import Diverged, Server, Stalled

_TESTS = 30
_LATE_SHARE = 1 / 6


class Paused(Exception):
    """A round could not be played, and nothing has changed. Its argument is what to raise."""


class Resumable(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def server_options(settings: Federated, names: Sequence[str]) -> dict[str, Any]:
    """The arguments that `Server` and `Federation` have in common."""
    given = settings.site_weights or {}
    for name in given:
        require_name("site", name, names)
    return {
        "lr": settings.lr,
        "optimizer": settings.optimizer,
        "server_momentum": settings.server_momentum,
        "weight_decay": settings.weight_decay,
        "schedule": Schedule(settings.schedule, settings.rounds),
        "weights": [given.get(name, 1.0) for name in names] if given else None,
    }


def resume(whole: Resumable, folder: RunFolder, data_fingerprint: str) -> None:
    if state := folder.restore(data_fingerprint):
        whole.load_state_dict(state["federation"])


def run_rounds(
    play: Callable[[threading.Event], dict[str, float]],
    server: Server,
    whole: Resumable,
    test: Examples,
    folder: RunFolder,
    data_fingerprint: str,
    context: Context,
) -> Result:
    """Call `play` for each round that is left, and return entries for the result.

    Args:
        play: Plays one round, and returns any figures to log. It is given the request to stop,
            and may raise `Paused` rather than wait on.
        whole: What a checkpoint saves.
    """
    settings = folder.settings
    assert isinstance(settings, Federated)
    every = settings.eval_every or max(settings.rounds // _TESTS, 1)
    extras: Result = {}
    note = ""

    def save() -> None:
        if all(weight.isfinite().all() for weight in server.weights):
            folder.save({"federation": whole.state_dict(), "fingerprint": data_fingerprint})

    with stop_requests() as stop, warnings.catch_warnings():
        warnings.simplefilter("ignore", NobodyKeptWarning)  # The result says it once.
        while server.round < settings.rounds and not extras:
            try:
                figures = play(stop)
            except Paused as pause:
                save()
                raise pause.args[0] from None
            except Stalled as error:
                figures, diverged = {}, isinstance(error, Diverged)
                extras = {"stopped": "diverged" if diverged else "stalled", "warning": str(error)}
            last = server.round == settings.rounds
            if server.round % every == 0 or last or extras:
                accuracy = accuracy_of(server.model, test)
                folder.log(server.round, **figures, accuracy=accuracy)
                note = f"accuracy {accuracy:.1%}"
            context.progress("Rounds", server.round / settings.rounds, note)
            if not extras and (stop.is_set() or folder.checkpoint_due() or last):
                save()
            if stop.is_set():
                raise KeyboardInterrupt(folder.path)
    idle = int((server.ledger.verdicts == 0).all(1).sum())
    if idle and not extras:
        extras["warning"] = (
            f"In {idle} of {server.round} rounds the model stood still. {server.problem}"
        )
    late = [row for row in folder.metrics if row["step"] > settings.rounds * (1 - _LATE_SHARE)]
    late_accuracy = statistics.fmean(row["accuracy"] for row in late or folder.metrics[-1:])
    return {"late_accuracy": late_accuracy, "rounds": server.round, **extras}
