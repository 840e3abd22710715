"""Gaussian basis functions exp(−‖x − μ‖² / 2σ²) on a regular grid, with an optional constant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from .linalg.gram import (
    FLUSH_THRESHOLD,
    Array,
    CompactGram,
    DenseGram,
    GridGeometry,
    Indices,
    evaluate_gaussian,
)
from .posterior import Posterior
from .statistics import Statistics, validate_array, validate_vector

CHUNK_VALUE_COUNT = 2**19
"""The maximum size of a temporary array, so that memory use is independent of the point count."""


@dataclass(frozen=True)
class GridBasis:
    """A basis of Gaussians whose centres run from `lower` to `upper` inclusive, in row-major order.

    An axis with one centre has it at the midpoint. If `constant` is true, the last basis is a constant.
    """

    lower: tuple[float, ...]
    upper: tuple[float, ...]
    shape: tuple[int, ...]
    width: tuple[float, ...]
    constant: bool

    def __post_init__(self) -> None:
        if not 1 <= len(self.shape) <= 3 or any(n < 1 or n != int(n) for n in self.shape):
            raise ValueError(f"shape must be one to three positive integers, but is {self.shape}")
        object.__setattr__(self, "shape", tuple(int(n) for n in self.shape))
        for name in ("lower", "upper", "width"):
            values = validate_vector(name, getattr(self, name), len(self.shape))
            object.__setattr__(self, name, tuple(values.tolist()))
        if min(self.width) <= 0:
            raise ValueError(f"width must be positive, but is {self.width}")
        if any(high < low for low, high in zip(self.lower, self.upper, strict=True)):
            raise ValueError(f"upper {self.upper} must not be below lower {self.lower}")

    @property
    def size(self) -> int:
        """The basis count N, including the constant."""
        return prod(self.shape) + bool(self.constant)

    @property
    def centres(self) -> Array:
        """The Gaussians' centres, one per row."""
        axes = [
            low + offsets
            for low, offsets in zip(self.lower, self._compute_axis_offsets(self.shape), strict=True)
        ]
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(self.shape))

    def design(self, points: ArrayLike, indices: ArrayLike | None = None) -> Array:
        """Return the design matrix Φ with one row per point, restricted to the columns `indices` if given."""
        column_indices = np.arange(self.size) if indices is None else np.asarray(indices, dtype=np.intp)
        return self._compute_design(self._validate_points(points), column_indices)

    def statistics(
        self, points: ArrayLike, y: ArrayLike, compact: bool = True, weights: Array | None = None
    ) -> Statistics:
        """Return the sufficient statistics of the readings `y` at `points`, without forming Φ.

        If `compact` is true, D is a `CompactGram`, which avoids storing N × N values. A reading's noise
        variance is inversely proportional to its entry in `weights`.
        """
        positions = self._validate_points(points)
        values = validate_vector("y", y, len(positions))
        weights = np.ones(len(positions)) if weights is None else weights
        weighted_values = weights * values
        midpoint_shape = tuple(2 * n - 1 for n in self.shape)
        h = np.zeros(prod(midpoint_shape))
        c = np.zeros(prod(self.shape))
        column_sums = np.zeros(prod(self.shape))
        for chunk in _iter_row_chunks(len(positions), max(prod(midpoint_shape[:-1]), midpoint_shape[-1])):
            midpoint_factors = self._compute_axis_factors(positions[chunk], midpoint_shape)
            factors = [np.ascontiguousarray(factor[:, ::2]) for factor in midpoint_factors]
            h += _sum_outer_products(
                weights[chunk], [_flush_to_zero(factor * factor) for factor in midpoint_factors]
            )
            c += _sum_outer_products(weighted_values[chunk], factors)
            if self.constant:
                column_sums += _sum_outer_products(weights[chunk], factors)
        constant_column = np.append(column_sums, weights.sum()) if self.constant else np.empty(0)
        axes = zip(self.lower, self.upper, self.shape, self.width, strict=True)
        spacing = tuple((high - low) / max(n - 1, 1) / width for low, high, n, width in axes)
        gram = CompactGram(GridGeometry(self.shape, spacing), h, constant_column)
        return Statistics(
            gram if compact else DenseGram(gram.to_dense(), gram.grid),
            np.append(c, weighted_values.sum()) if self.constant else c,
            float(weighted_values @ values),
            float(len(values)),
        )

    def predict(self, posterior: Posterior, points: ArrayLike) -> tuple[Array, Array]:
        """Return the predictive mean and standard deviation of `posterior` at `points`, noise included."""
        if len(posterior.weights) != self.size:
            raise ValueError(f"posterior has {len(posterior.weights)} weights for {self.size} bases")
        positions = self._validate_points(points)
        mean, std = np.empty(len(positions)), np.empty(len(positions))
        for chunk in _iter_row_chunks(len(positions), max(len(posterior.support), *self.shape)):
            active_design = self._compute_design(positions[chunk], posterior.support)
            mean[chunk], std[chunk] = posterior.predict_from_support(active_design)
        return mean, std

    def _validate_points(self, points: ArrayLike) -> Array:
        """Return `points` as a finite matrix with one column per axis, or raise `ValueError`."""
        positions = validate_array("points", points, 2)
        if positions.shape[1] != len(self.shape):
            raise ValueError(f"points must have {len(self.shape)} columns, but has shape {positions.shape}")
        return positions

    def _compute_axis_offsets(self, shape: tuple[int, ...]) -> list[Array]:
        """Return, per axis, the offsets from `lower` of the centres of a grid of `shape`.

        Offsets stay evenly spaced far from the origin, where absolute coordinates lose precision.
        """
        spans = np.subtract(self.upper, self.lower)
        return [
            np.linspace(0, span, n) if n > 1 else np.array([span / 2])
            for span, n in zip(spans, shape, strict=True)
        ]

    def _compute_axis_factors(self, positions: Array, shape: tuple[int, ...]) -> list[Array]:
        """Return, per axis, the one-dimensional Gaussians of a grid of `shape` at `positions`."""
        axes = zip((positions - self.lower).T, self._compute_axis_offsets(shape), self.width, strict=True)
        return [evaluate_gaussian(0.5 * ((x[:, None] - offsets) / width) ** 2) for x, offsets, width in axes]

    def _compute_design(self, positions: Array, indices: Indices) -> Array:
        """Return the columns `indices` of Φ at `positions`, as products of the axis factors."""
        gaussian_count = prod(self.shape)
        grid_indices = np.unravel_index(indices % gaussian_count, self.shape)
        design = np.ones((len(positions), len(indices)))
        for factor, axis_indices in zip(
            self._compute_axis_factors(positions, self.shape), grid_indices, strict=True
        ):
            design *= factor.take(axis_indices, axis=1)
        design[:, indices == gaussian_count] = 1.0
        return _flush_to_zero(design)


def _iter_row_chunks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield row slices that each cover about `CHUNK_VALUE_COUNT` values of a matrix of this shape."""
    chunk_size = max(1, CHUNK_VALUE_COUNT // column_count)
    return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))


def _flush_to_zero(values: Array) -> Array:
    """Set the `values` below `FLUSH_THRESHOLD` to zero in place, and return the array."""
    values[values < FLUSH_THRESHOLD] = 0.0
    return values


def _sum_outer_products(weights: Array, factors: Sequence[Array]) -> Array:
    """Return Σ_m weights[m] · factors[0][m] ⊗ factors[1][m] ⊗ …, flattened."""
    partial_product = weights[:, None]
    for factor in factors[:-1]:
        partial_product = (partial_product[:, :, None] * factor[:, None, :]).reshape(len(weights), -1)
    return np.asarray((partial_product.T @ factors[-1]).ravel())
