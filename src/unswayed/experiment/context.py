"""What a run needs from whoever started it: somewhere to report, and a way to be stopped."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from unswayed.core.world import ALONE, World


@dataclass(frozen=True)
class Context:
    """Attributes:
    progress: Is told (phase, share done, a short note).
    world: The processes that share the run.
    report: Whether to write report.html.
    load_data: Stands in for `load_data`, as when a sweep's cells share one reading.
    """

    progress: Callable[[str, float, str], None] = lambda phase, share, note: None
    world: World = ALONE
    report: bool = True
    load_data: Callable[..., Any] | None = None


SILENT = Context()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into an event, so that a step can end and be saved.

    A second signal stops the run at once.
    """
    asked = threading.Event()

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    signals = (signal.SIGINT, signal.SIGTERM)
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, ask) for number in signals if in_main}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
