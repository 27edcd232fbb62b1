"""Losses that train a model to hold against perturbed inputs."""

from unswayed.adversarial.objectives.awp import AWP
from unswayed.adversarial.objectives.base import AdversarialObjective
from unswayed.adversarial.objectives.mart import MART
from unswayed.adversarial.objectives.pgd import PGDTraining
from unswayed.adversarial.objectives.trades import TRADES

__all__ = ["AWP", "MART", "TRADES", "AdversarialObjective", "PGDTraining"]
