"""What Byzantine clients do."""

from unswayed.poisons.adaptive import AdaptiveALIE, AdaptiveIPM, Cancel, Sidestep, SlowIPM
from unswayed.poisons.base import Knowledge, Memory, Poison
from unswayed.poisons.bounded import MinMax, MinSum
from unswayed.poisons.standard import (
    ALIE,
    IPM,
    Gaussian,
    Huge,
    Inf,
    LabelFlip,
    Mimic,
    NaN,
    SignFlip,
    StripRobustness,
)
from unswayed.poisons.stateful import Evict, Inflate, Sleeper, Squeeze

POISONS: dict[str, type[Poison]] = {
    "none": Poison,
    "sign-flip": SignFlip,
    "label-flip": LabelFlip,
    "mimic": Mimic,
    "ipm": IPM,
    "alie": ALIE,
    "min-max": MinMax,
    "min-sum": MinSum,
    "gaussian": Gaussian,
    "nan": NaN,
    "inf": Inf,
    "huge": Huge,
    "strip-robustness": StripRobustness,
    "adaptive-ipm": AdaptiveIPM,
    "adaptive-alie": AdaptiveALIE,
    "slow-ipm": SlowIPM,
    "cancel": Cancel,
    "sidestep": Sidestep,
    "squeeze": Squeeze,
    "inflate": Inflate,
    "sleeper": Sleeper,
    "evict": Evict,
}

__all__ = [
    "ALIE",
    "IPM",
    "POISONS",
    "AdaptiveALIE",
    "AdaptiveIPM",
    "Cancel",
    "Evict",
    "Gaussian",
    "Huge",
    "Inf",
    "Inflate",
    "Knowledge",
    "LabelFlip",
    "Memory",
    "Mimic",
    "MinMax",
    "MinSum",
    "NaN",
    "Poison",
    "Sidestep",
    "SignFlip",
    "Sleeper",
    "SlowIPM",
    "Squeeze",
    "StripRobustness",
]
