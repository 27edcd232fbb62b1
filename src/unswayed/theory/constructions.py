"""The paper's two constructions, with their risks computed from the definitions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from unswayed.core.errors import require
from unswayed.theory.transform import Floats, MarginLoss

_POINTS_PER_STRIPE = 100


@dataclass(frozen=True)
class AlternatingLabels:
    """x is uniform on [0, 1], and its label flips every epsilon."""

    stripes: int

    @property
    def epsilon(self) -> float:
        return 1 / self.stripes

    def bayes(self, x: Floats) -> Floats:
        """The label, which is also the classifier with the least natural error."""
        return np.where(np.floor(x * self.stripes) % 2 == 0, 1.0, -1.0)

    def errors(self, classifier: Callable[[Floats], Floats]) -> tuple[float, float, float]:
        """The natural, boundary and robust error, by trying every point of a fine grid."""
        count, reach = self.stripes * _POINTS_PER_STRIPE, _POINTS_PER_STRIPE
        x = (np.arange(count) + 0.5) / count
        guesses, labels = np.where(classifier(x) > 0, 1, -1), self.bayes(x)
        balls = np.lib.stride_tricks.sliding_window_view(
            np.pad(guesses, reach, "edge"), 2 * reach + 1
        )
        wrong, breakable = guesses != labels, (balls != labels[:, None]).any(1)
        return float(wrong.mean()), float((breakable & ~wrong).mean()), float(breakable.mean())


def alternating_labels(stripes: int = 10) -> AlternatingLabels:
    """The toy problem in which accuracy and robustness exclude each other."""
    require(stripes >= 2 and stripes % 2 == 0, f"stripes must be even, but is {stripes}.")
    return AlternatingLabels(stripes)


@dataclass(frozen=True)
class TightExample:
    """Attributes:
    excess_robust_error: R_rob(f) − R*_nat.
    excess_surrogate_risk: R_φ(f) − R*_φ.
    boundary_term: E max φ(f(x′) f(x) / λ).
    """

    excess_robust_error: float
    excess_surrogate_risk: float
    boundary_term: float


def tight_example(phi: MarginLoss, theta: float, slack: float = 1e-4) -> TightExample:
    """A distribution and a classifier for which the upper bound is as good as an equality.

    There are two inputs, more than epsilon apart, at which f is just on the wrong side and
    constant nearby. Their θ = 2η − 1 are the ends of the piece of ψ that holds `theta`, and their
    probabilities mix those ends into `theta`. λ is small enough for the boundary term to vanish,
    which needs φ to tend to 0.
    """
    require(0 <= theta <= 1 and slack > 0, "theta must lie in [0, 1], and slack above 0.")
    require(
        phi(torch.tensor([1e4], dtype=torch.float64)) < slack,
        f"The lower bound needs a loss that tends to 0 for large margins, unlike '{phi.name}'.",
    )
    ends = np.array(phi.piece_of_psi(theta))
    share = (theta - ends[0]) / (ends[1] - ends[0])
    masses, etas = np.array([1 - share, share]), (1 + ends) / 2
    scores = np.array([min(phi.best_wrong_score(eta), -slack / 10) for eta in etas])
    lam = (scores**2).min() / 1e4
    return TightExample(
        float(masses @ (np.where(scores < 0, etas, 1 - etas) - np.minimum(etas, 1 - etas))),
        float(masses @ (phi.conditional_risk(etas, scores) - phi.H(etas))),
        float(masses @ phi(torch.tensor(scores**2 / lam)).numpy()),
    )
