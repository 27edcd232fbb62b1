"""The real vectors of a round, and the few ways in which they are read."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unswayed.aggregators import kernels
from unswayed.aggregators.gathered import Rows, only
from unswayed.aggregators.kernels import Floats

Mask = NDArray[np.bool_]


class Basis:
    """One row for each client and, last, the previous aggregate (or zero).

    An adaptive poison may put a sample of the columns in `rows`, but never in `whole_rows`.
    """

    def __init__(
        self, rows: Rows, center: Tensor | None = None, trail: Tensor | None = None
    ) -> None:
        self.rows = self.whole_rows = rows
        self.center, self.trail = center, trail

    @cached_property
    def products(self) -> Floats:
        """The Gram matrix, with one more column for the products with the trail."""
        return kernels.inner_products(self.rows, self.center, self.trail)

    @property
    def gram(self) -> Floats:
        return self.products[:, :-1]

    @cached_property
    def trail_entry(self) -> float:
        """The size of the trail's typical entry: what it gives with a random unit vector."""
        return 0.0 if self.trail is None else float(self.trail.norm()) / len(self.trail) ** 0.5

    def finite_rows(self, from_gram: bool) -> Mask:
        if from_gram:
            # Far above float32's range, but leaves float64 room to sum squared distances.
            return self.products.diagonal()[:-1] < 1e290
        return kernels.finite_rows(self.rows)

    def only(self, mask: Mask) -> "Basis":
        basis = Basis(only(self.rows, mask.nonzero()[0].tolist()), self.center, self.trail)
        if "products" in vars(self):
            basis.products = self.products[np.ix_([*mask, True], [*mask, True, True])]
        return basis

    def combine(self, coefficients: Floats) -> Tensor:
        total = kernels.weighted_sum(self.rows, coefficients[:-1])
        if self.center is not None and coefficients[-1]:
            total.add_(self.center, alpha=coefficients[-1])
        return total
