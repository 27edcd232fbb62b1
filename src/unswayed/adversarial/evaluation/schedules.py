"""Which attacks run on which examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unswayed.adversarial.attacks import APGD, FAB, FGSM, PGD, Arena, Attack, Square
from unswayed.core.errors import require
from unswayed.core.names import require_name

# However few examples there are, a stage attacks this many.
_LEAST_DEPTH = 10
# Examples drawn from beyond a stage's depth, as a share of it, to test that the ranking holds.
_SENTINELS = 1 / 8


@dataclass(frozen=True)
class Stage:
    """An attack on the `share` of the survivors that are nearest to falling.

    Whenever one falls, the stage goes on to twice that one's place in the ranking. So where
    margins predict nothing, as under masking, it spreads over all examples.
    """

    attack: Attack
    share: float = 1.0

    def run(self, arena: Arena, masked: bool) -> None:
        ranked = arena.survivors()
        share = 1.0 if masked and isinstance(self.attack, Square) else self.share
        depth = max(math.ceil(share * len(ranked)), _LEAST_DEPTH)
        shuffled = torch.randperm(len(ranked), generator=arena.generator)
        sentinels = shuffled[shuffled >= depth][: int(depth * _SENTINELS)]
        untried = torch.ones(len(ranked), dtype=torch.bool)
        places: Tensor = torch.cat([torch.arange(len(ranked))[:depth], sentinels])
        while len(places):
            fell = arena.attack(self.attack, ranked[places]).cpu()
            untried[places] = False
            depth = max([depth, *(2 * (places[fell] + 1)).tolist()])
            places = untried[:depth].nonzero()[:, 0]


PRESETS: dict[str, list[Stage]] = {
    "default": [
        Stage(APGD(20)),
        Stage(APGD(10, "margin", targets=3)),
        Stage(Square(50, warm=True, cover=0.2)),
        Stage(APGD(20, "margin", targets=9), 0.25),
        Stage(APGD(100, "dlr", targets=2), 0.15),
        Stage(APGD(100), 0.15),
        Stage(FAB(50, targets=2), 0.05),
        Stage(Square(1000, warm=True, cover=0.2), 0.1),
        Stage(APGD(100, "dlr", targets=9), 0.05),
        Stage(Square(5000), 0.05),
    ],
    "standard": [
        Stage(APGD(100)),
        Stage(APGD(100, "dlr", targets=9)),
        Stage(FAB(100, targets=9)),
        Stage(Square(5000)),
    ],
    "quick": [Stage(APGD(10)), Stage(APGD(10, "margin", targets=2), 0.25)],
    "pgd": [Stage(PGD())],
    "apgd": [Stage(APGD())],
    "fab": [Stage(FAB())],
    "square": [Stage(Square())],
    "fgsm": [Stage(FGSM())],
}


def as_stages(attack: Any) -> list[Stage]:
    """Accept a preset's name, an attack, or a list of either to run in turn."""
    if isinstance(attack, str):
        require_name("attack", attack, PRESETS)
        return PRESETS[attack]
    if isinstance(attack, Sequence) and attack:
        return [stage for part in attack for stage in as_stages(part)]
    require(
        hasattr(attack, "run") and not isinstance(attack, type),
        f"attack must be one of {list(PRESETS)}, or an attack such as PGD(40), not {attack!r}.",
    )
    return [attack if isinstance(attack, Stage) else Stage(attack)]
