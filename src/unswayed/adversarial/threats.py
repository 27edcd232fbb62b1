"""The sets that an attack may move in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from unswayed.core.devices import send
from unswayed.core.errors import UnswayedError, require

# Resizing and colour conversion leave pixels a rounding error outside their range.
_BOUNDS_SLACK = 1e-5


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value for each example so that it broadcasts over a batch."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


@dataclass(frozen=True)
class Threat(ABC):
    """The points x + scale · δ with ‖δ‖ ≤ epsilon that lie inside `bounds`.

    Args:
        epsilon: The radius, in the units of the data.
        bounds: The least and greatest value of any feature, or None for no limit.
        scale: One unit for each feature, so that feature j may move epsilon · scale[j].
            A scale of 0 freezes the feature.
    """

    epsilon: float
    bounds: tuple[float, float] | None = (0.0, 1.0)
    scale: Sequence[float] | Tensor | None = field(default=None, hash=False)
    norm: ClassVar[str]

    def __post_init__(self) -> None:
        require(
            isinstance(self.epsilon, int | float) or getattr(self.epsilon, "ndim", None) == 0,
            f"epsilon must be one number, but is {self.epsilon!r}. "
            "For a radius for each feature, pass epsilon=1 and scale=radii.",
        )
        require(
            0 <= self.epsilon < math.inf,
            f"epsilon must be a finite number of at least 0, but is {self.epsilon}.",
        )
        if self.bounds is not None:
            require(
                len(self.bounds) == 2 and self.bounds[0] < self.bounds[1],
                f"bounds must be (low, high) with low < high, or None, but are {self.bounds}.",
            )
        if self.scale is not None:
            scale = torch.as_tensor(self.scale, dtype=torch.float64)
            require(
                scale.isfinite().all() and (scale >= 0).all(),
                "Every scale must be finite and at least 0, which freezes its feature.",
            )
            object.__setattr__(self, "scale", scale)
        self._check_radius(features=None)

    def __str__(self) -> str:
        return f"{self.norm} {self.epsilon:.4g}"

    def check(self, x: Tensor) -> None:
        """Refuse inputs on which this threat would not mean what the user thinks."""
        require(
            x.is_floating_point(),
            f"Inputs have type {x.dtype}. Convert them to floats; for 8-bit pixels, x / 255.",
        )
        require(x.ndim >= 2 and len(x), f"Expected a batch of inputs, not shape {tuple(x.shape)}.")
        low, high = torch.stack(x.detach().aminmax()).tolist()
        require(math.isfinite(low + high), "The inputs hold NaN or infinity. Fill or drop those.")
        if self.bounds is not None:
            slack = _BOUNDS_SLACK * (self.bounds[1] - self.bounds[0])
            require(
                self.bounds[0] - slack <= low and high <= self.bounds[1] + slack,
                f"The inputs span [{low:.4g}, {high:.4g}], outside the threat's bounds "
                f"[{self.bounds[0]:g}, {self.bounds[1]:g}]. Either move normalisation into the "
                "model and pass raw inputs, or set bounds=(low, high) or bounds=None.",
            )
        if isinstance(self.scale, Tensor):
            try:
                self.scale.expand(x.shape[1:])
            except RuntimeError:
                raise UnswayedError(
                    f"The threat's scale has shape {tuple(self.scale.shape)}, but an example "
                    f"has shape {tuple(x.shape[1:])}. Give one scale for each feature."
                ) from None
        self._check_radius(features=x[0].numel())

    def to_data_units(self, delta: Tensor) -> Tensor:
        """Multiply by the scale. This also turns a gradient in x into a gradient in δ."""
        return delta * self.scale.to(delta) if isinstance(self.scale, Tensor) else delta

    def to_threat_units(self, change: Tensor) -> Tensor:
        """Divide by the scale. Frozen features give 0."""
        if not isinstance(self.scale, Tensor):
            return change
        return change * torch.where(self.scale > 0, 1 / self.scale, 0).to(change)

    def clip(self, points: Tensor) -> Tensor:
        return points if self.bounds is None else points.clamp(*self.bounds)

    def distance(self, x: Tensor, points: Tensor) -> Tensor:
        """Each point's distance from its example, to compare with epsilon."""
        return self.size(self.to_threat_units(points - x))

    def ascent(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that raises a loss fastest. NaN gradients give no change."""
        return self.to_data_units(self._steepest(self.to_data_units(gradient)))

    def sample(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A random point of the set around each example."""
        delta = self._unit_ball(x, generator)
        return self.clip(x + self.epsilon * self.to_data_units(delta))

    def projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """`project`, for many calls with the same examples. It may overwrite the points."""
        return partial(self.project, x)

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor:
        """The norm of each example's δ."""

    @abstractmethod
    def project(self, x: Tensor, points: Tensor) -> Tensor:
        """Move each point into the set around its example."""

    @abstractmethod
    def _steepest(self, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def _unit_ball(self, x: Tensor, generator: torch.Generator | None) -> Tensor: ...

    @abstractmethod
    def _unit_cube_diameter(self, features: int | None) -> float: ...

    def _check_radius(self, features: int | None) -> None:
        if self.bounds is None or self.scale is not None:
            return
        low, high = self.bounds
        require(
            self.epsilon < (high - low) * self._unit_cube_diameter(features),
            f"epsilon={self.epsilon:g} lets any input in [{low:g}, {high:g}] become any other. "
            f"Did you mean {self.epsilon:g}/255? For inputs in other units, set the bounds.",
        )


def draw_like(draw: Callable[..., Tensor], x: Tensor, generator: torch.Generator | None) -> Tensor:
    """Call `torch.rand` or `torch.randn` on the generator's own device, for a tensor like x."""
    device = x.device if generator is None else generator.device
    return send(draw(x.shape, generator=generator, dtype=x.dtype, device=device), x.device)


@dataclass(frozen=True)
class Linf(Threat):
    """Each feature may move by up to epsilon.

    >>> threat = Linf(8 / 255)                                 # pixels in [0, 1]
    >>> threat = Linf(0.1, bounds=None, scale=[50, 0, 2.5])    # the second feature is frozen
    """

    norm: ClassVar[str] = "L∞"

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().amax(1)

    def project(self, x: Tensor, points: Tensor) -> Tensor:
        return points.clamp(*self.box(x))

    def projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        low, high = self.box(x)
        return lambda points: points.clamp_(low, high)

    def box(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value that each feature may take."""
        radius = self.epsilon * (self.scale.to(x) if isinstance(self.scale, Tensor) else 1)
        low, high = x - radius, x + radius
        if self.bounds is None:
            return low, high
        return low.clamp_(*self.bounds), high.clamp_(*self.bounds)

    def _steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()  # Of NaN, this is 0.

    def _unit_ball(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        return 2 * draw_like(torch.rand, x, generator) - 1

    def _unit_cube_diameter(self, features: int | None) -> float:
        return 1.0


@dataclass(frozen=True)
class L2(Threat):
    """The whole example may move a Euclidean distance of up to epsilon.

    >>> threat = L2(0.5)
    """

    norm: ClassVar[str] = "L2"

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta.flatten(1), dim=1)

    def project(self, x: Tensor, points: Tensor) -> Tensor:
        # Clipping first keeps the radius from being spent outside the bounds.
        delta = self.to_threat_units(self.clip(points) - x)
        shrink = self.epsilon / self.size(delta).clamp(min=max(self.epsilon, 1e-30))
        return self.clip(x + self.to_data_units(delta * per_example(shrink, x)))

    def _steepest(self, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num()
        # A confident model's gradient can be small enough for its square to underflow.
        tiny = torch.finfo(gradient.dtype).tiny
        largest = gradient.flatten(1).abs().amax(1).clamp(min=tiny)
        gradient = gradient / per_example(largest, gradient)
        return gradient / per_example(self.size(gradient).clamp(min=tiny), gradient)

    def _unit_ball(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        direction = self._steepest(draw_like(torch.randn, x, generator))
        radius = draw_like(torch.rand, x.flatten(1)[:, 0], generator) ** (1 / x[0].numel())
        return direction * per_example(radius, direction)

    def _unit_cube_diameter(self, features: int | None) -> float:
        return math.inf if features is None else math.sqrt(features)


THREATS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2}
