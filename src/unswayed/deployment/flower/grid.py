"""Collect replies so that one node can neither raise in the server nor outlast the deadline."""

import queue
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from flwr.app import Message

_POLL_SECONDS = 0.5


class GuardedGrid:
    """Flower's grid, but with each node's reply pulled in a thread of its own."""

    def __init__(self, grid: Any) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float) -> list[Message]:
        sent = list(self._grid.push_messages(messages))
        end = time.monotonic() + timeout
        outcomes: queue.SimpleQueue[list[Message]] = queue.SimpleQueue()

        def pull(message_id: str) -> None:
            found: list[Message] = []
            with suppress(Exception):  # Malformed metadata raises inside Flower, as anything.
                while not (found := list(self._grid.pull_messages([message_id]))):
                    if time.monotonic() > end:
                        break
                    time.sleep(_POLL_SECONDS)
            outcomes.put(found[:1])

        for message_id in sent:
            threading.Thread(target=pull, args=(message_id,), daemon=True).start()
        replies = []
        with suppress(queue.Empty):
            for _ in sent:
                replies += outcomes.get(timeout=max(end - time.monotonic(), 0))
        return replies
