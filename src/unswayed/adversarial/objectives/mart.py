"""MART (Wang, Zou, Yi, Bailey, Ma and Gu, ICLR 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unswayed.adversarial.objectives.base import AdversarialObjective, check_beta, kl_divergence
from unswayed.core.objective import UNLABELED, as_labels, labeled_cross_entropy


@dataclass(frozen=True)
class MART(AdversarialObjective):
    """CE(f(x′), y) − log(1 − max over k ≠ y of p_k(x′)) + β · (1 − p_y(x)) · KL(p(x) ‖ p(x′)).

    x′ maximises the cross-entropy. The last term weighs most on the examples that the model
    gets wrong. An unlabelled example joins that term alone, with its predicted class as y.

    >>> MART(Linf(8 / 255), beta=6)(model, x, y).backward()
    """

    beta: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_beta("MART", self.beta)

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, perturbed: Tensor) -> Tensor:
        y = as_labels(y)
        labeled = y != UNLABELED
        clean, attacked = self._both_logits(model, x, perturbed)
        classes = torch.arange(clean.shape[1], device=clean.device)
        label = torch.where(labeled, y, clean.argmax(1))[:, None]
        rival = attacked.masked_fill(classes == label, -torch.inf).argmax(1, keepdim=True)
        not_rival = attacked.log_softmax(1).masked_fill(classes == rival, -torch.inf).logsumexp(1)
        margin = -(not_rival * labeled).sum() / labeled.sum().clamp(min=1)
        doubt = 1 - clean.softmax(1).gather(1, label)[:, 0]
        return (
            labeled_cross_entropy(attacked, y, self.label_smoothing)
            + margin
            + self.beta * (doubt * kl_divergence(clean, attacked)).mean()
        )
