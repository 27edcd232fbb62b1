"""A whole federation, liars included, simulated with one copy of the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from unswayed.aggregators import Aggregate, GuardedScreening, Rule
from unswayed.core import flat
from unswayed.core.errors import require
from unswayed.core.examples import as_examples, join
from unswayed.core.objective import Objective, Standard
from unswayed.core.seeding import stream
from unswayed.core.world import ALONE, World
from unswayed.federated.clients import Augment, Clients, LocalTraining, blank_messages
from unswayed.federated.ledger import Ledger
from unswayed.federated.server import Server
from unswayed.poisons import Knowledge, Memory, Poison

MOST_VALUES = 4_000_000_000
"""The limit on clients × weights: 16 GB of float32 momenta."""
MOST_CLIENTS = 10_000


class Federation:
    """Trains `model` in place, on the device where it is.

    >>> federation = Federation(model, shards, objective=trades, byzantine=3, poison=ALIE())
    >>> federation.run(600).summary()

    Args:
        shards: Each honest client's data: an (x, y) pair, a Dataset or a DataLoader.
        objective: The loss that clients train on; cross-entropy by default.
        aggregator: The server's rule; `GuardedScreening()` by default.
        byzantine: How many liars join the honest clients. They come last.
        poison: What the liars do.
        lr: The server's learning rate, and that of local steps.
        momentum: The clients' momentum, which makes liars easier to tell from noise.
        local_steps: Steps of SGD that a client takes in a round.
        participation: The share of honest clients that work in each round after the first. The
            others' last messages stand, so that chance cannot make the liars a majority.
        weights: The operator's weight for each client, liars included.
        optimizer: The server's: "sgd", "adamw" or "muon", with `server_momentum`.
        schedule: The factor on the server's learning rate for each round.
        augment: (x, generator) -> x, applied to every batch.
        names: What to call the honest clients in the ledger.
        world: The processes to split the clients over.
    """

    def __init__(
        self,
        model: nn.Module,
        shards: Sequence[Any],
        *,
        objective: Objective | None = None,
        aggregator: Rule | None = None,
        byzantine: int = 0,
        poison: Poison | None = None,
        lr: float = 0.1,
        momentum: float = 0.9,
        batch_size: int = 32,
        local_steps: int = 1,
        participation: float = 1.0,
        weights: Sequence[float] | None = None,
        optimizer: str = "sgd",
        server_momentum: float = 0.0,
        weight_decay: float = 0.0,
        schedule: Callable[[int], float] | None = None,
        augment: Augment | None = None,
        seed: int = 0,
        names: Sequence[str] | None = None,
        world: World = ALONE,
    ) -> None:
        _check_clients(model, len(shards), byzantine, poison)
        require(0 < participation <= 1, f"participation must be in (0, 1], not {participation}.")
        shards = [as_examples(shard) for shard in shards]
        for number, shard in enumerate(shards):
            require(len(shard), f"Client {number} has no examples. Give every client some.")
        self.model, self.poison, self.world = model, poison or Poison(), world
        self.seed, self.participation = seed, participation
        self.honest, self.byzantine = len(shards), byzantine
        names = names or [f"client {number}" for number in range(self.honest)]
        self.server = Server(
            model,
            aggregator or GuardedScreening(),
            [*names, *(f"liar {number}" for number in range(byzantine))],
            lr=lr,
            optimizer=optimizer,
            server_momentum=server_momentum,
            weight_decay=weight_decay,
            schedule=schedule,
            weights=weights,
        )
        self.messages = blank_messages(model, self.honest + byzantine)
        self.memory: Memory = {}
        self.loss = torch.nan
        """The honest clients' mean loss in the last round."""

        objective = objective or Standard()
        training = LocalTraining(objective, batch_size, momentum, local_steps, lr, augment, seed)
        mine = world.share(self.honest)
        numbers = range(self.honest + byzantine)
        self.clients = Clients(model, shards[mine], numbers[mine], training, self.messages[mine])
        trained = byzantine if self.poison.trains else 0
        everything = join(shards)
        classes, outnumbered = int(everything.y.max()) + 1, self.honest / max(byzantine, 1)
        lying = replace(training, objective=self.poison.objective(objective, classes, outnumbered))
        self.liars = Clients(model, [everything] * trained, numbers[self.honest :], lying)

    @property
    def round(self) -> int:
        """How many rounds are done."""
        return self.server.round

    @property
    def ledger(self) -> Ledger:
        """Who was dropped or clipped in each round so far, and why."""
        return self.server.ledger

    def run(self, rounds: int) -> Ledger:
        for _ in range(rounds):
            self.step()
        return self.ledger

    def step(self) -> Aggregate:
        """Play one round."""
        first = self.round == 0
        losses = self.clients.step(self.round, first, self._active())
        self.world.exchange_rows(self.messages[: self.honest])
        if self.byzantine:
            self.liars.step(self.round, first)
            self._forge()
        total, count = self.world.add_up(torch.tensor([float(losses.sum()), len(losses)]))
        self.loss = float(total / count)
        return self.server.step(self.messages)

    def _active(self) -> list[int] | None:
        if self.participation == 1 or self.round == 0:
            return None
        order = torch.randperm(self.honest, generator=stream(self.seed, self.round, "active"))
        chosen = set(order[: max(round(self.participation * self.honest), 1)].tolist())
        return [row for row, number in enumerate(self.clients.numbers) if number in chosen]

    def _forge(self) -> None:
        length = self.server.length
        honest, lies = self.messages[: self.honest], self.messages[self.honest :]
        known = Knowledge(
            honest[:, :length],
            self.byzantine,
            self.liars.messages[:, :length],
            self.server.rule,
            self.server.state,
            stream(self.seed, self.round, "poison"),
            self.server.shares,
            self.server.weights,
        )
        lies[:, :length], self.memory = self.poison.forge(known, self.memory)
        if self.poison.trains:
            lies[:, length:] = self.liars.messages[:, length:]
        elif self.server.statistics:
            # Liars with no statistics of their own claim reversed means and negative variances.
            lies[:, length:] = -honest[:, length:].sum(0)

    def state_dict(self) -> dict[str, Any]:
        """All that a later `load_state_dict` needs to go on exactly as this run would."""
        return {
            "server": self.server.state_dict(),
            "messages": self.messages,
            "liars": self.liars.messages,
            "poison": dict(self.memory),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.server.load_state_dict(state["server"])
        self.messages.copy_(state["messages"])
        self.liars.messages.copy_(state["liars"])
        self.memory = state["poison"]


def _check_clients(model: nn.Module, honest: int, byzantine: int, poison: Poison | None) -> None:
    require(honest, "A federation needs the data of at least one honest client.")
    require(
        0 <= byzantine < honest,
        f"Liars must be fewer than half of the clients, but byzantine={byzantine} beside "
        f"{honest} honest ones. No rule can outvote them: lower byzantine or add clients.",
    )
    require(
        isinstance(poison, Poison) or (poison is None and not byzantine),
        f"Say what the liars do with a poison such as ALIE(), not {poison!r}.",
    )
    check_size(honest + byzantine, flat.count(list(flat.trainable(model).values())))


def check_size(clients: int, weights: int) -> None:
    require(
        clients <= MOST_CLIENTS and clients * weights <= MOST_VALUES,
        f"{clients:,} clients × {weights:,} weights is past the limit of {MOST_CLIENTS:,} clients "
        f"and {MOST_VALUES:,} values. Use fewer clients or a smaller model.",
    )
