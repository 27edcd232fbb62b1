"""PGD training (Madry, Makelov, Schmidt, Tsipras and Vladu, ICLR 2018)."""

from dataclasses import dataclass

from torch import Tensor, nn

from unswayed.adversarial.objectives.base import AdversarialObjective
from unswayed.core.fastpath import FastModel
from unswayed.core.objective import as_labels, labeled_cross_entropy


@dataclass(frozen=True)
class PGDTraining(AdversarialObjective):
    """max over x′ of CE(f(x′), y).

    With `steps=1` this is the one-step training of Wong, Rice and Kolter (ICLR 2020).

    >>> PGDTraining(Linf(8 / 255), steps=10)(model, x, y).backward()
    """

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, perturbed: Tensor) -> Tensor:
        logits = FastModel(model, self.precision)(perturbed)
        return labeled_cross_entropy(logits, as_labels(y), self.label_smoothing)
