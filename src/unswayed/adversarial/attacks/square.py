"""Square Attack (Andriushchenko, Croce, Flammarion and Hein, ECCV 2020). It needs no gradient."""

import bisect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from unswayed.adversarial.attacks.arena import Arena, Lanes
from unswayed.adversarial.attacks.losses import margin
from unswayed.adversarial.attacks.pgd import check_counts
from unswayed.adversarial.threats import Linf, per_example

# The share of the image that a window covers halves after each of these queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_FULL_SCHEDULE = 5000

Window = tuple[slice, ...]
_WHOLE = (slice(None),)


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
        lanes = arena.lanes(examples)
        search = (_Corners if isinstance(arena.threat, Linf) else _Bumps)(arena, lanes)
        search.begin(arena.best[examples] if self.warm else None)
        lanes.value = lanes.x.new_full((len(lanes),), -torch.inf)
        for query in range(self.queries):
            halvings = bisect.bisect_left(_HALVINGS, query * max(_FULL_SCHEDULE / self.queries, 1))
            points = search.propose(self.cover / 2**halvings) if query else search.points()
            logits = arena.logits(points)
            value = margin(logits, lanes.y, lanes.y)
            going = arena.observe(lanes, points, logits)
            if query:  # Taking ties lets the search wander over a model whose outputs are flat.
                search.undo(~(value >= lanes.value))
            lanes.value = torch.maximum(value, lanes.value)
            if not lanes.keep(going):
                return


def _as_images(x: Tensor) -> Tensor:
    return x.contiguous() if x.ndim == 4 else x.reshape(len(x), 1, -1, x.shape[-1])


class _Search(ABC):
    """Changes `lanes.images` in a window, and takes the change back where it did not help."""

    def __init__(self, arena: Arena, lanes: Lanes) -> None:
        self.threat, self.epsilon = arena.threat, arena.threat.epsilon
        self.generator, self.lanes = arena.generator, lanes

    @abstractmethod
    def begin(self, start: Tensor | None) -> None: ...

    @abstractmethod
    def points(self) -> Tensor: ...

    @abstractmethod
    def change(self, cover: float) -> tuple[Window, Tensor]:
        """A window of the images, and its new values."""

    def propose(self, cover: float) -> Tensor:
        window, self.new = self.change(cover)
        self.changed = self.lanes.images[window]
        self.old = self.changed.clone()
        self.changed.copy_(self.new)
        return self.points()

    def undo(self, refused: Tensor) -> None:
        self.changed.copy_(torch.where(per_example(refused, self.old), self.old, self.new))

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


class _Corners(_Search):
    """For L∞: each channel of the window goes to +ε or to −ε. The images are the points."""

    threat: Linf

    def begin(self, start: Tensor | None) -> None:
        lanes = self.lanes
        lanes.low, lanes.high = map(_as_images, self.threat.box(lanes.x))
        if start is None:
            stripes = self.signs(lanes.low, lanes.low.shape[3]) > 0
            lanes.images = torch.where(stripes, lanes.high, lanes.low).contiguous()
        else:
            lanes.images = _as_images(self.threat.project(lanes.x, start))

    def points(self) -> Tensor:
        return self.lanes.images.view(self.lanes.x.shape)

    def change(self, cover: float) -> tuple[Window, Tensor]:
        images = self.lanes.images
        window = self.window(images, *self.sides(images, cover, least=1))
        low, high, up = self.lanes.low[window], self.lanes.high[window], self.signs(images) > 0
        # A window that is already at this corner would waste the query.
        same = (torch.where(up, high, low) == images[window]).flatten(1).all(1)
        return window, torch.where(up ^ per_example(same, up), high, low)


class _Bumps(_Search):
    """For L2: empty one window, and spend that on a bump in another. The images are δ."""

    def begin(self, start: Tensor | None) -> None:
        x = self.lanes.x
        if start is None:
            self.lanes.images = self.first(_as_images(x))
        else:
            self.lanes.images = _as_images(self.threat.to_threat_units(start - x))

    def points(self) -> Tensor:
        x, delta = self.lanes.x, self.lanes.images
        return self.threat.project(x, x + self.threat.to_data_units(delta.view_as(x)))

    def change(self, cover: float) -> tuple[Window, Tensor]:
        return _WHOLE, self.next(self.lanes.images, cover)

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
