"""Try forgeries on the server's real rule and state, using inner products alone."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from unswayed.aggregators import State
from unswayed.aggregators.basis import Basis
from unswayed.aggregators.kernels import Floats, inner_products, like_rows
from unswayed.aggregators.points import Points
from unswayed.poisons.base import Knowledge

# Distances to try, as powers of 2 times the honest clients' median distance from their mean.
_OCTAVES = (-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 5, 10)
# How far the liars stand from their own mean, as a share of its distance from μ.
_FANS = (0.0, 0.7, 1.4)
_REFINEMENTS = 5
_SAMPLED_COORDINATES = 512


class _SampledBasis(Basis):
    """Exact inner products, and a sample of the coordinates for rules that read coordinates."""

    whole_rows: Tensor

    def __init__(self, rows: Tensor, state: State, direction: Tensor) -> None:
        self.whole_rows, self.direction = rows, direction
        self.center, self.trail = state.center, state.trail
        self.products = inner_products(rows, self.center, self.trail)

    @cached_property
    def sample(self) -> tuple[Tensor, Tensor]:
        """Columns, and weights that turn a vector's values there into its product with p."""
        direction = self.direction
        if len(direction) <= _SAMPLED_COORDINATES:
            return torch.arange(len(direction)), direction.cpu()
        mass = direction.abs().double().cumsum(0)
        marks = (torch.arange(_SAMPLED_COORDINATES).to(mass) + 0.5) / _SAMPLED_COORDINATES
        columns = torch.searchsorted(mass, marks * mass[-1])
        return columns, direction[columns].sign().cpu()

    @cached_property
    def rows(self) -> Tensor:  # type: ignore[override]
        return self.whole_rows[:, self.sample[0]].cpu()  # So few are not worth a GPU's waits.


class Probe:
    """Finds the μ + γp + ρ·u_j that shifts the aggregate furthest along p.

    The u_j are random unit vectors that sum to zero, so the liars need not look alike.
    """

    def __init__(self, known: Knowledge, direction: Tensor) -> None:
        self.known = known
        self.honest = len(known.honest)
        direction = direction / direction.norm().clamp(min=1e-30)
        self.extras = torch.cat([direction[None], _fan(known)])
        self.basis = _SampledBasis(torch.cat([known.honest, self.extras]), known.state, direction)

    def best(self, fans: tuple[float, ...] = _FANS) -> Tensor:
        if not np.isfinite(self.basis.gram).all():  # The run has diverged, and needs no help.
            return self.known.mean
        honest = Points(self.basis, self._mix(0, 0)[: self.honest])
        spread = float(np.median(honest.distances_from(honest.mean())))
        spread = spread or float(np.sqrt(honest.gram[0, 0]))
        fans = fans if self.known.liars > 1 else (0.0,)
        _, octave, fan = max(self._search(spread, fan) for fan in fans)
        mix = self._mix(spread * 2**octave, fan)[self.honest :, self.honest :]
        return self.known.mean + like_rows(mix, self.extras) @ self.extras

    def _search(self, spread: float, fan: float) -> tuple[float, float, float]:
        """A coarse grid, then bisection towards the edge at which the rule starts to refuse."""
        shifts = {octave: self._shift(spread * 2**octave, fan) for octave in _OCTAVES}
        for _ in range(_REFINEMENTS):
            tried = sorted(shifts)
            top = tried.index(max(shifts, key=shifts.__getitem__))
            if top + 1 == len(tried):
                break
            middle = (tried[top] + tried[top + 1]) / 2
            shifts[middle] = self._shift(spread * 2**middle, fan)
        octave = max(shifts, key=shifts.__getitem__)
        return shifts[octave], octave, fan

    @cached_property
    def _unforged(self) -> Floats:
        mix = np.eye(self.honest + self.known.liars, self.honest + len(self.extras))
        mix[self.honest :] = 0
        mix[self.honest :, : self.honest] = 1 / self.honest
        return mix

    def _mix(self, distance: float, fan: float) -> Floats:
        mix = self._unforged.copy()
        mix[self.honest :, self.honest] = distance
        np.fill_diagonal(mix[self.honest :, self.honest + 1 :], fan * distance)
        return mix

    def _shift(self, distance: float, fan: float) -> float:
        points = Points(self.basis, self._mix(distance, fan), self.known.shares)
        value = self.known.rule.decide(points, self.known.state).value
        if isinstance(value, Tensor):
            sampled = len(value) < len(self.basis.direction)
            along = self.basis.sample[1] if sampled else self.basis.direction
            return float(value @ along.to(value.device))
        return float(value @ self.basis.gram[self.honest])


def _fan(known: Knowledge) -> Tensor:
    noise = torch.rand(known.honest.shape[1], generator=known.generator).to(known.honest)
    offsets = torch.stack([noise.roll(liar) for liar in range(known.liars)])
    offsets -= offsets.sum(0) / known.liars
    return offsets / (offsets.norm() / known.liars**0.5).clamp(min=1e-30)
