"""Who has answered the open round, and when to stop waiting. It knows nothing of the network."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from unswayed.core.errors import UnswayedError
from unswayed.deployment.wire import Kind, bytes_of

_TICK = 0.2
_LONGEST_PENALTY = 1024


class Disconnected(Exception):
    """This connection has ended, or a newer one holds its seat."""


@dataclass
class Seat:
    """One site's one vote.

    Attributes:
        holder: The connection that may use it.
        overdue: Whether a reply has missed its deadline and has still not come.
        awaited_from: The first round that will wait for this site again after a miss.
    """

    name: str
    row: memoryview
    holder: object = None
    answered: bool = False
    fault: str | None = None
    overdue: bool = False
    misses: int = 0
    awaited_from: int = 0


@dataclass(frozen=True)
class Task:
    kind: Kind
    round: int
    weights: memoryview


class Collector:
    """Connections' threads write replies straight into `messages`, one row for each site."""

    def __init__(self, names: Sequence[str], messages: Tensor, quorum: int) -> None:
        self.seats = [Seat(name, bytes_of(row)) for name, row in zip(names, messages, strict=True)]
        self.messages, self.quorum = messages, quorum
        self.changed = threading.Condition()
        self.task: Task | None = None

    def take_seat(self, seat: Seat, holder: object) -> None:
        with self.changed:
            seat.holder = holder
            self.changed.notify_all()

    def leave(self, seat: Seat, holder: object, fault: str | None = None) -> None:
        with self.changed:
            if seat.holder is holder:
                seat.holder, seat.fault, seat.overdue = None, fault, False
            self.changed.notify_all()

    def next_task(self, seat: Seat, holder: object) -> Task:
        with self.changed:
            self.changed.wait_for(
                lambda: seat.holder is not holder or (self.task and not seat.answered)
            )
            if seat.holder is not holder or self.task is None:
                raise Disconnected
            return self.task

    def store(
        self, seat: Seat, holder: object, task: Task, place: slice, piece: memoryview
    ) -> None:
        """Keep a piece of a reply, unless its round has closed or its connection was replaced."""
        with self.changed:
            last = place.stop == len(seat.row)
            if seat.holder is not holder:
                raise Disconnected
            if self.task is task:
                seat.row[place] = piece
                seat.answered = last
            if last:
                seat.overdue, seat.fault = False, None
                self.changed.notify_all()

    def wait_for_roster(self, seconds: float, check: Callable[[], None]) -> None:
        end = time.monotonic() + seconds
        self._wait(
            lambda: all(seat.holder for seat in self.seats) or time.monotonic() >= end, check
        )

    def collect(
        self, task: Task, deadline: float, patience: float, check: Callable[[], None]
    ) -> tuple[Tensor, dict[int, str]]:
        """Open a round. Return the replies, and a reason for each site that gave none.

        It closes once a quorum has answered, and either the deadline has passed or no site is
        left that is worth waiting for. `check` is called now and then, and may raise.
        """
        opened = time.monotonic()

        def awaited(seat: Seat) -> bool:
            in_good_standing = not seat.overdue and task.round >= seat.awaited_from
            return seat.holder is not None and not seat.answered and in_good_standing

        def closed() -> bool:
            waited, answers = time.monotonic() - opened, sum(seat.answered for seat in self.seats)
            if answers < self.quorum and waited > patience:
                silent = ", ".join(seat.name for seat in self.seats if not seat.answered)
                raise UnswayedError(
                    f"Round {task.round + 1} needs {self.quorum} replies, and had {answers} after "
                    f"{patience:g} s. Bring back {silent}, and start the server with --resume."
                )
            if answers < self.quorum or (waited < deadline and any(map(awaited, self.seats))):
                return False
            self.task = None
            for seat in filter(awaited, self.seats):
                # Each miss doubles the pause, so that a site cannot cost a deadline every round.
                seat.overdue, seat.misses = True, seat.misses + 1
                seat.awaited_from = task.round + 1 + min(2**seat.misses, _LONGEST_PENALTY)
            return True

        self._offer(task)
        self._wait(closed, check)
        absent = {
            number: "late" if seat.holder and not seat.fault else seat.fault or "not connected"
            for number, seat in enumerate(self.seats)
            if not seat.answered
        }
        present = [number for number in range(len(self.seats)) if number not in absent]
        return self.messages[present] if absent else self.messages, absent

    def dismiss(self, task: Task, seconds: float) -> None:
        """Hand out the final model, and give the sites that are not overdue time to take it."""
        self._offer(task)
        with self.changed:
            self.changed.wait_for(
                lambda: all(s.overdue or not s.holder for s in self.seats), seconds
            )

    def _offer(self, task: Task) -> None:
        with self.changed:
            for seat in self.seats:
                seat.answered = False
            self.task = task
            self.changed.notify_all()

    def _wait(self, done: Callable[[], bool], check: Callable[[], None]) -> None:
        while True:
            check()
            with self.changed:
                if self.changed.wait_for(done, _TICK):
                    return
