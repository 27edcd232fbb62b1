"""Searches for an input in the threat set that the model gets wrong."""

from unswayed.adversarial.attacks.apgd import APGD
from unswayed.adversarial.attacks.arena import Arena, Attack
from unswayed.adversarial.attacks.fab import FAB
from unswayed.adversarial.attacks.pgd import FGSM, PGD, Transfer
from unswayed.adversarial.attacks.square import Square

__all__ = ["APGD", "FAB", "FGSM", "PGD", "Arena", "Attack", "Square", "Transfer"]
