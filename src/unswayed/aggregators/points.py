"""The updates as a rule sees them: inner products first, coordinates only on demand."""

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unswayed.aggregators.basis import Basis, Mask
from unswayed.aggregators.gathered import row_of, whole
from unswayed.aggregators.kernels import Floats, by_column_blocks, like_rows, squared_distances
from unswayed.core.products import multiply


class Points:
    """One point for each client, each a linear combination of a basis's rows.

    A wrapper mixes points, and an adaptive poison tries out forgeries, without reading the rows.

    Attributes:
        mix: [points, rows] coefficients, or None when the points are the rows.
        shares: The operator's weight for each point, or None if they count alike.
        dropped: The clients that were already dropped as malformed or non-finite.
    """

    def __init__(
        self,
        basis: Basis,
        mix: Floats | None = None,
        shares: Floats | None = None,
        dropped: Collection[int] = (),
    ) -> None:
        self.basis = basis
        self.mix = mix
        self.count = (basis.rows if mix is None else mix).shape[0]
        self.shares = shares
        self.dropped = dropped

    @cached_property
    def gram(self) -> Floats:
        """Inner products of the points and, last, the previous aggregate."""
        if self.mix is None:
            return self.basis.gram
        mix = np.zeros((self.count + 1, self.mix.shape[1] + 1))
        mix[:-1, :-1], mix[-1, -1] = self.mix, 1
        return mix @ self.basis.gram @ mix.T

    @property
    def along_trail(self) -> Floats:
        """The product of each point, and last of the previous aggregate, with `State.trail`."""
        along = self.basis.products[:, -1]
        return along if self.mix is None else np.append(self.mix @ along[:-1], along[-1])

    @cached_property
    def squared_distances(self) -> Floats:
        gram = self.gram[:-1, :-1]
        halves = gram.diagonal() - gram
        return np.maximum(halves + halves.T, 0)

    @property
    def center(self) -> Floats:
        """The previous aggregate, as weights. Weights cover the points and then that aggregate."""
        weights = np.zeros(self.count + 1)
        weights[-1] = 1
        return weights

    def mean(self, emphasis: Floats | Mask | None = None) -> Floats:
        """The weights of a mean in which each point counts its share times its emphasis."""
        weights = np.zeros(self.count + 1)
        weights[:-1] = 1 if emphasis is None else emphasis
        if self.shares is not None:
            weights[:-1] *= self.shares
        return weights / np.add.reduce(weights)

    def gram_around(self, weights: Floats) -> Floats:
        """Inner products of the points' offsets from the point with these weights."""
        along = self.gram @ weights
        return self.gram[:-1, :-1] - along[:-1, None] - along[:-1] + along @ weights

    def distances_from(self, weights: Floats) -> Floats:
        along = self.gram.dot(weights)
        squares = self.gram.diagonal() - (along + along) + along.dot(weights)
        return np.sqrt(np.maximum(squares[:-1], 0))

    def distances_from_one(self, number: int) -> Floats:
        """From a point, or from the previous aggregate at −1. Plain rows need no inner products."""
        basis = self.basis
        if self.mix is None and "products" not in vars(basis) and basis.rows.is_cpu:
            point = basis.center if number == -1 else row_of(basis.rows, number)
            return np.sqrt(squared_distances(basis.rows, point))
        # A float64 row's square can overflow. It is then infinitely far, and spoils no other.
        with np.errstate(invalid="ignore", over="ignore"):
            squares = self.gram.diagonal() - 2 * self.gram[number] + self.gram[number, number]
        return np.sqrt(np.where(np.isfinite(squares), np.maximum(squares, 0), np.inf))[:-1]

    def neighbors(self) -> NDArray[np.intp]:
        """For each point, all points from nearest to furthest, itself first."""
        distances = self.squared_distances.copy()
        distances.flat[:: self.count + 1] = -1
        return distances.argsort(axis=1, kind="stable")

    def mixed(self, matrix: Floats, shares: Floats | None = None) -> "Points":
        """New points, each a combination of these."""
        mix = matrix if self.mix is None else matrix @ self.mix
        return Points(self.basis, mix, shares, self.dropped)

    def located(self, weights: Floats) -> Floats:
        """Turn weights over the points into coefficients over the basis."""
        return weights if self.mix is None else np.append(weights[:-1] @ self.mix, weights[-1])

    def matrix(self) -> Tensor:
        """All coordinates of all points, which must not be changed."""
        rows = whole(self.basis.whole_rows)
        return rows if self.mix is None else like_rows(self.mix, rows) @ rows

    def by_coordinate(self, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `reduce` to [points, coordinates] blocks that are small enough to stay in cache."""
        if self.mix is None:
            return by_column_blocks(self.basis.rows, reduce)
        mix = like_rows(self.mix, self.basis.rows)
        return by_column_blocks(self.basis.rows, lambda block: reduce(multiply(mix, block.T)))
