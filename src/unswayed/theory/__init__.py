"""The theory of TRADES (Zhang and others, ICML 2019), for labels ±1 and a margin loss φ."""

from unswayed.theory.binary import BinaryTRADES
from unswayed.theory.bound import Bound, upper_bound
from unswayed.theory.constructions import alternating_labels, tight_example
from unswayed.theory.losses import EXPONENTIAL, HINGE, LOGISTIC, LOSSES, SIGMOID, SQUARED
from unswayed.theory.transform import MarginLoss

__all__ = [
    "EXPONENTIAL",
    "HINGE",
    "LOGISTIC",
    "LOSSES",
    "SIGMOID",
    "SQUARED",
    "BinaryTRADES",
    "Bound",
    "MarginLoss",
    "alternating_labels",
    "tight_example",
    "upper_bound",
]
