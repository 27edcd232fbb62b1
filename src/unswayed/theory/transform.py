"""Conditional risks, calibration and the ψ-transform (Bartlett, Jordan and McAuliffe, 2006)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from unswayed.core.errors import require

Floats = NDArray[np.float64]

_WIDEST_SCORE = 1000.0
_GRID, _ZOOM_GRID, _ZOOMS = 801, 21, 12
_THETAS = 1001
_TOLERANCE = 1e-10


@dataclass(frozen=True)
class MarginLoss:
    """A loss φ(y · f(x)), given as a function on tensors, and all that follows from it.

    Infima are found numerically, over scores within ±1,000.

    >>> loss = MarginLoss(lambda z: (1 - z).clamp(min=0) ** 2)
    >>> loss.is_calibrated, loss.psi(0.3)
    """

    phi: Callable[[Tensor], Tensor]
    name: str = "custom"

    def __call__(self, margins: Tensor) -> Tensor:
        return self.phi(margins)

    def conditional_risk(self, eta: ArrayLike, score: ArrayLike) -> Floats:
        """C_η(α) = η · φ(α) + (1 − η) · φ(−α), where η is the probability of the label +1."""
        eta, alpha = np.asarray(eta, float), torch.tensor(np.asarray(score, float))
        # Keeping φ finite makes a weight of 0 give 0.
        right, wrong = (
            self.phi(side).double().clamp(max=1e300).numpy() for side in (alpha, -alpha)
        )
        return eta * right + (1 - eta) * wrong

    def H(self, eta: ArrayLike) -> Floats:
        """The least conditional risk."""
        return np.minimum(self._least(eta, 1)[0], self._least(eta, -1)[0])

    def H_minus(self, eta: ArrayLike) -> Floats:
        """The least conditional risk of a score with the wrong sign: α(2η − 1) ≤ 0."""
        return self._least(np.maximum(eta, np.subtract(1, eta)), -1)[0]

    def best_wrong_score(self, eta: float) -> float:
        """The score α ≤ 0 that attains H⁻(η), for η ≥ ½."""
        return float(self._least(eta, -1)[1])

    @cached_property
    def is_calibrated(self) -> bool:
        """Whether H⁻(η) > H(η) for every η ≠ ½, checked on a grid down to |2η − 1| = 0.01."""
        thetas, gaps = self._gaps
        return bool((gaps[thetas >= 0.01] > _TOLERANCE).all())

    def psi(self, theta: ArrayLike) -> Floats:
        """The convex hull of θ ↦ H⁻((1 + θ)/2) − H((1 + θ)/2) on [0, 1]."""
        _check_unit("theta", theta)
        return np.asarray(np.interp(np.asarray(theta, float), *self._hull))

    def psi_inverse(self, excess: ArrayLike) -> Floats:
        """The largest θ in [0, 1] with ψ(θ) ≤ excess."""
        thetas, values = self._hull
        flat = np.flatnonzero(values <= _TOLERANCE)[-1]
        return np.asarray(np.interp(np.asarray(excess, float), values[flat:], thetas[flat:]))

    def piece_of_psi(self, theta: float) -> tuple[float, float]:
        """The ends of the straight piece of the hull that holds theta."""
        thetas = self._hull[0]
        end = min(int(np.searchsorted(thetas, theta, side="right")), len(thetas) - 1)
        return thetas[end - 1], thetas[end]

    def _least(self, eta: ArrayLike, sign: int) -> tuple[Floats, Floats]:
        """The least risk over scores of one sign, and its score. φ need not be convex or smooth,
        so this zooms in on a grid.
        """
        _check_unit("eta", eta)
        column = np.asarray(eta, float).reshape(-1, 1)
        rows = np.arange(len(column))
        sizes = np.sinh(np.linspace(0, np.arcsinh(_WIDEST_SCORE), _GRID)) + 0 * column
        for _ in range(_ZOOMS):
            risks = self.conditional_risk(column, sign * sizes)
            best, last = risks.argmin(1), sizes.shape[1] - 1
            found = risks[rows, best], sign * sizes[rows, best]
            low, high = (
                sizes[rows, np.maximum(best - 1, 0)],
                sizes[rows, np.minimum(best + 1, last)],
            )
            sizes = np.linspace(low, high, _ZOOM_GRID, axis=1)
        return found[0].reshape(np.shape(eta)), found[1].reshape(np.shape(eta))

    @cached_property
    def _gaps(self) -> tuple[Floats, Floats]:
        # Dense towards both ends, where ψ is flattest and steepest.
        thetas = np.sin(np.linspace(0, np.pi / 2, _THETAS))
        thetas = np.union1d(
            thetas, [*np.geomspace(1e-5, 0.01, 60), *(1 - np.geomspace(1e-12, 1e-3, 400))]
        )
        etas = (1 + thetas) / 2
        return thetas, self.H_minus(etas) - self.H(etas)

    @cached_property
    def _hull(self) -> tuple[Floats, Floats]:
        hull: list[tuple[float, float]] = []
        for x, y in zip(*self._gaps, strict=True):
            while len(hull) > 1:
                (x0, y0), (x1, y1) = hull[-2:]
                if (y1 - y0) * (x - x0) < (y - y0) * (x1 - x0):
                    break
                hull.pop()
            hull.append((x, y))
        thetas, values = np.array(hull).T
        return thetas, values


def _check_unit(name: str, values: ArrayLike) -> None:
    inside = np.greater_equal(values, 0) & np.less_equal(values, 1)
    require(inside.all(), f"{name} must lie in [0, 1], but is {values!r}.")
