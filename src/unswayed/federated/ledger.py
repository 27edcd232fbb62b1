"""The record of who was kept, clipped or dropped in each round, and why."""

import html
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

DROPPED, CLIPPED, KEPT = range(3)


class Ledger:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.reasons: list[Counter[str]] = [Counter() for _ in names]
        self.last_dropped: dict[str, str] = {}
        """Who was dropped in the latest round, and why."""
        self._rows = bytearray()

    def __len__(self) -> int:
        return len(self._rows) // len(self.names)

    def record(self, reasons: Mapping[int, str], clipped: Collection[int]) -> None:
        """Add a round. A client with no reason against it was kept whole."""
        row = bytearray([KEPT]) * len(self.names)
        for client, reason in reasons.items():
            row[client] = CLIPPED if client in clipped else DROPPED
            self.reasons[client][reason] += 1
        self._rows += row
        self.last_dropped = {self.names[c]: why for c, why in reasons.items() if c not in clipped}

    @property
    def verdicts(self) -> Tensor:
        """[rounds, clients]: 0 for dropped, 1 for clipped and 2 for kept whole."""
        if not self._rows:
            return torch.zeros(0, len(self.names), dtype=torch.uint8)
        return torch.frombuffer(self._rows.copy(), dtype=torch.uint8).view(-1, len(self.names))

    def summary(self) -> list[dict[str, Any]]:
        """For each client: its name, its rounds dropped and clipped, and a count of each reason."""
        dropped, clipped = ((self.verdicts == v).sum(0).tolist() for v in (DROPPED, CLIPPED))
        return [
            {"name": name, "dropped": dropped[i], "clipped": clipped[i], "reasons": dict(reasons)}
            for i, (name, reasons) in enumerate(zip(self.names, self.reasons, strict=True))
        ]

    def _lines(self) -> list[tuple[str, ...]]:
        rows = [
            (c["name"], str(c["dropped"]), str(c["clipped"]), "; ".join(c["reasons"]))
            for c in self.summary()
        ]
        return [(f"In {len(self)} rounds", "Dropped", "Clipped", "Why"), *rows]

    def __repr__(self) -> str:
        return "\n".join("{:<20}{:>8}{:>8}  {}".format(*line) for line in self._lines())

    def _repr_html_(self) -> str:
        rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in self._lines())
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def state_dict(self) -> dict[str, Any]:
        reasons = [dict(counter) for counter in self.reasons]
        return {"names": self.names, "verdicts": self.verdicts, "reasons": reasons}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Match clients by name. One who joined later counts as dropped until then."""
        verdicts = torch.full((len(state["verdicts"]), len(self.names)), DROPPED, dtype=torch.uint8)
        for old, name in enumerate(state["names"]):
            if name in self.names:
                verdicts[:, self.names.index(name)] = state["verdicts"][:, old]
                self.reasons[self.names.index(name)] = Counter(state["reasons"][old])
        self._rows = bytearray(verdicts.numpy().tobytes())
