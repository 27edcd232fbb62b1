"""Square Attack (Andriushchenko, Croce, Flammarion and Hein, ECCV 2020). It needs no gradient."""

import bisect
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unswayed.adversarial.attacks.arena import Arena
from unswayed.adversarial.attacks.losses import margin
from unswayed.adversarial.attacks.pgd import check_counts
from unswayed.adversarial.threats import Linf, Threat, per_example

# The share of the image that a window covers halves after each of these queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_FULL_SCHEDULE = 5000

Window = tuple[slice, slice, slice, slice]


@dataclass(frozen=True)
class Square:
    """Random search: change one window at a time, and keep the change if the margin falls.

    A table's row is an image one pixel high. A short run passes through the same window sizes as
    one of 5,000 queries.

    Args:
        warm: Start from the best point of the attacks so far, instead of from random stripes.
        cover: The share of the image that the first windows cover.
    """

    queries: int = 5000
    warm: bool = False
    cover: float = 0.8
    name = "Square"

    def __post_init__(self) -> None:
        check_counts(self, queries=self.queries)

    def run(self, arena: Arena, examples: Tensor) -> None:
        lanes, threat = arena.lanes(examples), arena.threat
        proposals = (_Corners if isinstance(threat, Linf) else _Bumps)(threat, arena.generator)
        if self.warm:
            lanes.delta = _as_images(threat.to_threat_units(arena.best[examples] - lanes.x))
        else:
            lanes.delta = proposals.first(_as_images(lanes.x))
        lanes.value = lanes.x.new_full((len(lanes),), -torch.inf)
        delta, project = lanes.delta, threat.projector(lanes.x)
        for query in range(self.queries):
            if query:
                halvings = bisect.bisect_left(
                    _HALVINGS, query * max(_FULL_SCHEDULE / self.queries, 1)
                )
                delta = proposals.next(lanes.delta, self.cover / 2**halvings)
            points = project(lanes.x + threat.to_data_units(delta.view_as(lanes.x)))
            logits = arena.logits(points)
            value = margin(logits, lanes.y, lanes.y)
            # Taking ties lets the search wander over a model whose outputs are flat.
            (taken,) = (value >= lanes.value).nonzero(as_tuple=True)
            lanes.delta.index_copy_(0, taken, delta.index_select(0, taken))
            lanes.value = torch.maximum(value, lanes.value)
            if not lanes.keep(arena.observe(lanes, points, logits)):
                return
            if len(lanes) < len(points):
                project = threat.projector(lanes.x)


def _as_images(x: Tensor) -> Tensor:
    return x.contiguous() if x.ndim == 4 else x.reshape(len(x), 1, -1, x.shape[-1])


class _Proposals:
    def __init__(self, threat: Threat, generator: torch.Generator) -> None:
        self.epsilon, self.generator = threat.epsilon, generator

    def signs(self, like: Tensor, width: int = 1) -> Tensor:
        shape = len(like), like.shape[1], 1, width
        return (2 * torch.randint(2, shape, generator=self.generator) - 1).to(like)

    def sides(self, delta: Tensor, cover: float, least: int) -> tuple[int, int]:
        height, width = delta.shape[2:]
        rows = min(max(round(math.sqrt(cover * height * width)), least), height)
        columns = rows if rows < height else round(cover * width)
        return rows, min(max(columns, least if height > 1 else 1), width)

    def window(self, delta: Tensor, rows: int, columns: int) -> Window:
        down, across = torch.rand(2, generator=self.generator).tolist()
        top = int(down * (delta.shape[2] - rows + 1))
        left = int(across * (delta.shape[3] - columns + 1))
        return slice(None), slice(None), slice(top, top + rows), slice(left, left + columns)


class _Corners(_Proposals):
    """For L∞: each channel of the window goes to +ε or to −ε."""

    def first(self, x: Tensor) -> Tensor:
        return (self.epsilon * self.signs(x, x.shape[3])).expand_as(x).contiguous()

    def next(self, delta: Tensor, cover: float) -> Tensor:
        window = self.window(delta, *self.sides(delta, cover, least=1))
        patch = self.epsilon * self.signs(delta)
        # A window that already has these signs would waste the query.
        same = (delta[window] * patch > 0).flatten(1).all(1)
        delta = delta.clone()
        delta[window] = torch.where(per_example(same, patch), -patch, patch)
        return delta


class _Bumps(_Proposals):
    """For L2: empty one window, and spend what that frees on a bump in another."""

    def first(self, x: Tensor) -> Tensor:
        delta = torch.zeros_like(x, memory_format=torch.contiguous_format)
        rows, columns = (max(side // 5, 1) for side in x.shape[2:])
        for top in range(0, x.shape[2] - rows + 1, rows):
            for left in range(0, x.shape[3] - columns + 1, columns):
                bump = self.bump(x, rows, columns) * self.signs(x)
                delta[:, :, top : top + rows, left : left + columns] = bump
        return delta * per_example(self.epsilon / delta.flatten(1).norm(dim=1), delta)

    def next(self, delta: Tensor, cover: float) -> Tensor:
        if delta.shape[2] == 1:  # A table's row has no neighbourhoods, so all of it is nudged.
            noise = torch.randn(delta.shape, generator=self.generator).to(delta)
            return (
                self.epsilon
                * _unit(_unit(delta) + cover**0.5 * _unit(noise))
                / delta.shape[1] ** 0.5
            )
        sides = self.sides(delta, cover, least=3)
        gains, gives = self.window(delta, *sides), self.window(delta, *sides)
        patch = _unit(_unit(delta[gains]) + self.bump(delta, *sides) * self.signs(delta))
        delta = delta.clone()
        delta[gains] = delta[gives] = 0
        spare = (self.epsilon**2 - delta.flatten(1).square().sum(1)).clamp(min=0) / delta.shape[1]
        delta[gains] = patch * per_example(spare.sqrt(), patch)
        return delta

    def bump(self, like: Tensor, rows: int, columns: int) -> Tensor:
        """A peak and a trough side by side, or one above the other."""
        if rows > 1 and columns > 1 and torch.rand(1, generator=self.generator) < 0.5:
            halves = _peak(columns // 2, rows), -_peak(columns - columns // 2, rows)
            return _unit(torch.cat(halves).T.to(like))
        return _unit(
            torch.cat([_peak(rows // 2, columns), -_peak(rows - rows // 2, columns)]).to(like)
        )


def _peak(rows: int, columns: int) -> Tensor:
    down, across = (torch.arange(side).sub(side // 2).abs() for side in (rows, columns))
    rings = torch.maximum(down[:, None], across)
    heights = torch.arange(max(rows, columns) // 2 + 1, 0, -1).pow(2).reciprocal().cumsum(0)
    return heights.flip(0)[rings]


def _unit(patch: Tensor) -> Tensor:
    return patch / (torch.linalg.vector_norm(patch, dim=(-2, -1), keepdim=True) + 1e-12)
