"""TRADES (Zhang, Yu, Jiao, Xing, El Ghaoui and Jordan, ICML 2019)."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor, nn

from unswayed.adversarial.objectives.base import (
    AdversarialObjective,
    Searched,
    Start,
    check_beta,
    kl_divergence,
)
from unswayed.core.objective import as_labels, labeled_cross_entropy


@dataclass(frozen=True)
class TRADES(AdversarialObjective):
    """CE(f(x), y) + β · max over x′ of KL(softmax f(x) ‖ softmax f(x′)).

    The first term buys clean accuracy and the second pushes the decision boundary away from the
    data. The second needs no label, so examples labelled −1 train through it alone.

    >>> trades = TRADES(Linf(8 / 255), beta=6, steps=10)
    >>> trades(model, x, y).backward()

    `AdversarialObjective` lists the search's arguments.
    """

    beta: float = 6.0
    _: KW_ONLY
    start: Start = "near"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_beta("TRADES", self.beta)

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, perturbed: Tensor) -> Tensor:
        clean, attacked = self._both_logits(model, x, perturbed)
        natural = labeled_cross_entropy(clean, as_labels(y), self.label_smoothing)
        return natural + self.beta * kl_divergence(clean, attacked).mean()

    def _target(self, model: Searched, x: Tensor, y: Tensor) -> Tensor:
        return model(x).softmax(1)
