"""A map on one configured grid of Gaussians, and its predictive variance."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..basis import CHUNK_VALUE_COUNT, GridBasis
from ..inexact import get_projection_factor, project_sum
from ..linalg.gram import FLUSH_THRESHOLD, Array, DenseGram, Gram, Indices
from ..linalg.low_rank import LowRankFactor
from ..linalg.multifrontal import MultifrontalCholesky, SelectedInverse, dissect_grid
from ..linalg.retry import retry_until_definite
from ..posterior import Posterior
from ..statistics import Statistics
from .binning import EQUAL_WEIGHTING, Observations, Weighting
from .bound import (
    build_variance_bounds,
    compute_reading_variance,
    compute_squared_basis_sum,
    get_total_weight,
)
from .cells import Cells
from .lattice_index import enumerate_box
from .model import MapModel, MapPredictor

_POINTS_PER_WIDTH = 3  # in a plot or a prediction grid; enough to resolve one Gaussian
MIN_SIGNAL_FRACTION = 0.1
"""The minimum signal variance as a fraction of the readings', even if noise could explain all of it."""
MAX_BASIS_SNR = 1e11
"""The maximum γ·D_nn/σ². Above it, the overlaps that `dissect_grid` omits would be significant."""


class GridModel(MapModel, frozen=True):
    """The paper's model: Gaussians of one width on a configured grid. Readings are not binned."""

    basis: GridBasis
    noise_std: float
    max_variance: float
    weighting: Weighting = EQUAL_WEIGHTING
    floor: float | None = None
    rounding: float = 0.0
    is_sum_exact: bool = True
    """If false, a sum that no readings could have given is projected."""

    @property
    def fixed_grid(self) -> GridBasis:
        return self.basis

    @property
    def basis_key(self) -> GridBasis:
        return self.basis

    @property
    def has_constant_basis(self) -> bool:
        return self.basis.constant

    def build_region_basis(self) -> GridBasis:
        return self.basis

    def compute_statistics(self, readings: Observations) -> Statistics:
        """Return the statistics of `readings` in `basis`, weighted by their reported noise, if any."""
        weights = None if readings.std is None else self.weighting.compute_weights(readings.std)
        return self.basis.statistics(readings.points, readings.values, weights=weights)

    def compute_local_statistics(self, readings: Observations) -> list[Array]:
        return self.compute_statistics(readings).pack()

    def compute_total_statistics(self, partitions: Sequence[Observations]) -> list[Array]:
        return self.compute_local_statistics(Observations.concatenate(partitions))

    def compute_cell_statistics(self, cells: Cells) -> list[Array]:
        values, c, yy, _ = self.basis.statistics(cells.points, cells.values, weights=cells.weights).pack()
        return [values, c, yy + cells.scatter[-1], cells.counts.sum(keepdims=True)]

    def build_predictor(self, global_sum: list[Array]) -> GridPredictor:
        return GridPredictor(self, self.unpack_sum(global_sum, self.noise_std), global_sum)

    def unpack_sum(self, global_sum: list[Array], noise_std: float | None) -> Statistics:
        """Return the statistics of `global_sum`. `noise_std` is as for `project_sum`."""
        template = self._build_empty_statistics()
        if self.is_sum_exact:
            return template.unpack(global_sum)
        return project_sum(template, global_sum, noise_std)

    def get_entry_coordinates(self) -> tuple[Indices, Indices]:
        basis, axis_count = self.basis, len(self.basis.shape)
        nodes = np.vstack(
            [enumerate_box(basis.shape, axis_count), np.full((int(basis.constant), axis_count), -2)]
        )
        midpoints = enumerate_box(tuple(2 * n - 1 for n in basis.shape), axis_count)
        # The constant's column of D gets a separate range of coordinates.
        return np.vstack([midpoints, nodes - max(basis.shape) - 1]) if basis.constant else midpoints, nodes

    def to_upper_triangle(self, values: Array) -> Array:
        return DenseGram(self._build_empty_statistics().gram.with_values(values).to_dense()).get_values()

    def from_upper_triangle(self, triangle: Array) -> Array:
        basis, axis_count = self.basis, len(self.basis.shape)
        D = DenseGram.from_upper_triangle(triangle, basis.size).matrix
        midpoints = enumerate_box(tuple(2 * n - 1 for n in basis.shape), axis_count)
        lower_nodes, upper_nodes = (
            np.ravel_multi_index(tuple(((midpoints + shift) // 2).T), basis.shape) for shift in (0, 1)
        )
        grid = self._build_empty_statistics().gram.grid
        assert grid
        overlaps = np.exp(-(midpoints % 2) @ np.square(grid.spacing) / 4)
        h = np.divide(
            D[lower_nodes, upper_nodes],
            overlaps,
            out=np.zeros(len(overlaps)),
            where=overlaps > FLUSH_THRESHOLD,
        )
        return np.append(h, D[-1]) if basis.constant else h

    def shift_statistics(self, local_statistics: list[Array], offset: float) -> list[Array]:
        if not self.basis.constant:
            return local_statistics
        values, c, yy, reading_count = local_statistics
        column_sums = values[-len(c) :]  # Φᵀ1
        return [
            values,
            c + offset * column_sums,
            yy + offset * (2 * c[-1] + offset * column_sums[-1]),
            reading_count,
        ]

    def _build_empty_statistics(self) -> Statistics:
        """Return the statistics of no readings, as a layout template for unpacking."""
        return self.basis.statistics(np.empty((0, len(self.basis.shape))), [])


class GridPredictor(MapPredictor):
    """The predictor of a `GridModel`."""

    model: GridModel
    basis: GridBasis

    def __init__(
        self, model: GridModel, statistics: Statistics, global_sum: list[Array] | None = None
    ) -> None:
        """`global_sum` is the sum as it was received, if `statistics` may be its projection."""
        self.model, self.basis, self.statistics = model, model.basis, statistics
        self.global_sum, self.noise_std = global_sum or statistics.pack(), model.noise_std
        self.max_variances = build_variance_bounds(model.max_variance, statistics.size, model.basis.constant)
        self.width = np.array(model.basis.width)

    def get_resolution(self, lengths: Array) -> Array:
        return self.width[:2] / _POINTS_PER_WIDTH

    def find_outlier_positions(self, points: Array) -> NDArray[np.bool_]:
        """Return the mask of `points` that are further from the grid than its longest side."""
        lower, upper = self.basis.lower, self.basis.upper
        longest_side = (np.subtract(upper, lower) + 2 * self.width).max()
        return np.asarray(np.abs(points - np.clip(points, lower, upper)).max(axis=1) > longest_side)

    def to_settings(
        self, posterior: Posterior, grid: Sequence[int] | None, region: ArrayLike | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        basis = {
            "grid": list(self.basis.shape),
            "width": list(self.basis.width),
            "region": list(map(list, zip(self.basis.lower, self.basis.upper, strict=True))),
            "constant": self.basis.constant,
        }
        return basis, {"noise_std": posterior.noise_std, "max_variance": self.model.max_variance}

    def compute_prior_ratios(self, posterior: Posterior, min_snr: float, max_snr: float) -> Array:
        noise_variance = posterior.noise_std**2
        reading_variance = compute_reading_variance(self.statistics, self.basis.constant)
        snr = float(np.clip(reading_variance / noise_variance - 1, min_snr, max_snr))
        min_ratio, max_ratio = np.array([snr, max_snr]) / compute_squared_basis_sum(self.basis)
        ratios: Array = np.clip(posterior.gamma / noise_variance, min_ratio, max_ratio)
        ratios[prod(self.basis.shape) :] = snr
        return ratios

    def _predict_mean(self, posterior: Posterior, points: Array) -> Array:
        return _compute_mean(self.basis, self.statistics, posterior, points)

    def _predict_variances(self, posterior: Posterior, points: Array) -> tuple[Array, Array]:
        reading_variance = _compute_variance(self.basis, self.statistics, posterior, points)
        return reading_variance, np.maximum(np.sqrt(reading_variance) ** 2 - posterior.noise_std**2, 0)


def _compute_mean(basis: GridBasis, stats: Statistics, posterior: Posterior, points: Array) -> Array:
    """Return the mean of `posterior` at `points`. Outside the grid it decays to the readings' mean."""
    mean = _evaluate_surface(basis, posterior.weights[: prod(basis.shape)], points)
    if basis.constant:
        # The constant can differ from every reading, if it cancels the Gaussians. So it decays as they do.
        offset = posterior.weights[-1]
        reading_mean = stats.c[-1] / get_total_weight(stats)
        decay = np.expm1(-_compute_squared_distance_outside(basis, points) / 2)
        mean += offset + (offset - reading_mean) * decay
    return mean


def _compute_variance(basis: GridBasis, stats: Statistics, posterior: Posterior, points: Array) -> Array:
    """Return the variance of a new reading at `points`, from a model without pruning.

    Each γ of `posterior` is raised to at least the value that the readings' variance implies.
    """
    gaussian_count = prod(basis.shape)
    noise_variance = posterior.noise_std**2
    reading_variance = compute_reading_variance(stats, basis.constant)
    signal_variance = max(
        reading_variance - noise_variance, MIN_SIGNAL_FRACTION * max(reading_variance, noise_variance)
    )
    ridge = noise_variance / np.maximum(
        posterior.gamma[:gaussian_count], signal_variance / compute_squared_basis_sum(basis)
    )
    diagonal = stats.gram.diagonal()[:gaussian_count]
    column_sums = (
        stats.gram.columns([gaussian_count])[:gaussian_count, 0]
        if basis.constant
        else np.zeros(gaussian_count)
    )
    # `constant_weights` are the Gaussians' best approximation of the constant.
    if low_rank_factor := get_projection_factor(stats) or stats.low_rank_factor:
        ratios = 1 / np.maximum(ridge, diagonal / MAX_BASIS_SNR)
        leverage, constant_weights = _compute_low_rank_leverage(basis, low_rank_factor, ratios, points)
    else:
        order, factor = _factorize_precision(stats.gram, ridge)
        constant_weights = factor.solve(column_sums[order])[order.argsort()]
        leverage = _compute_leverage(basis, order, factor.compute_selected_inverse(), points)
    variance: Array = noise_variance * (1 + np.maximum(leverage, 0))
    if basis.constant:
        offset_variance = min(
            noise_variance / max(float(get_total_weight(stats) - column_sums @ constant_weights), 1e-12),
            signal_variance + noise_variance,
        )
        variance += offset_variance * (1 - _evaluate_surface(basis, constant_weights, points)) ** 2
    # Outside the grid the bases decay to zero, but the field's variance does not.
    variance -= signal_variance * np.expm1(-_compute_squared_distance_outside(basis, points))
    return variance


def _compute_squared_distance_outside(basis: GridBasis, points: Array) -> Array:
    """Return the squared distance from the grid of `basis` to each of `points`, in widths."""
    outside_offsets = (points - np.clip(points, basis.lower, basis.upper)) / basis.width
    return np.asarray((np.clip(outside_offsets, -30, 30) ** 2).sum(axis=1))


def _factorize_precision(gram: Gram, ridge: Array) -> tuple[Indices, MultifrontalCholesky]:
    """Return the Gaussians' elimination order, and the factor of A = D + diag(`ridge`) in that order.

    Approximate consensus can leave D slightly indefinite, so `ridge` is raised where necessary.
    """
    assert gram.grid
    order, sparse_gram = dissect_grid(gram, gram.grid)

    def factorize_with_gain_limit(max_gain: float) -> MultifrontalCholesky:
        return MultifrontalCholesky(sparse_gram, np.maximum(ridge[order], sparse_gram.diagonal() / max_gain))

    max_gains = np.geomspace(MAX_BASIS_SNR, 1, 12).tolist()
    return order, retry_until_definite(factorize_with_gain_limit, max_gains, "limit on γ·D_nn/σ²")


def _compute_leverage(basis: GridBasis, order: Indices, inverse: SelectedInverse, points: Array) -> Array:
    """Return φ(x)ᵀA⁻¹φ(x) at `points`, where `inverse` is that of A in the elimination `order`.

    A product of two Gaussians is a Gaussian at their midpoint, so this is a weighted sum of Gaussians too.
    """
    shape = tuple(2 * n - 1 for n in basis.shape)
    # With h = 1 at every midpoint, D consists of the overlaps.
    template = replace(basis, constant=False).statistics(points[:0], []).gram
    overlaps = template.with_values(np.ones(prod(shape)))
    midpoint_offsets = np.ravel_multi_index(tuple(np.indices(basis.shape)), shape).ravel()
    weights = np.zeros(prod(shape))
    for front, inverse_columns in zip(
        inverse.elimination_tree.fronts[::-1], inverse.columns[::-1], strict=True
    ):
        rows, columns = order[front.indices], order[front.pivots]
        terms = inverse_columns * overlaps.get_block(rows, columns)
        terms[front.pivot_count :] *= 2  # these entries also represent their transposes
        weights += np.bincount(
            (midpoint_offsets[rows, None] + midpoint_offsets[columns]).ravel(), terms.ravel(), len(weights)
        )
    midpoint_basis = replace(basis, shape=shape, width=tuple(width / 2**0.5 for width in basis.width))
    return _evaluate_surface(midpoint_basis, weights, points)


def _compute_low_rank_leverage(
    basis: GridBasis, factor: LowRankFactor, ratios: Array, points: Array
) -> tuple[Array, Array]:
    """Return φ(x)ᵀA⁻¹φ(x) at `points`, and A⁻¹ times D's last column, by Woodbury's identity.

    A is RᵀR + diag(1/`ratios`), with R from `factor`.
    """
    constant_factor = factor._replace(z=factor.R[:, -1], c_remainder=np.zeros(basis.size))
    conditioned = constant_factor.condition_on(ratios, slice(len(ratios)))
    downdate = conditioned.R * ratios
    squared_basis = replace(basis, width=tuple(width / 2**0.5 for width in basis.width))
    projections = _evaluate_surface(basis, np.ascontiguousarray(downdate.T), points)
    leverage = _evaluate_surface(squared_basis, ratios, points) - np.vecdot(projections, projections)
    return leverage, conditioned.z @ downdate


def _evaluate_surface(basis: GridBasis, weights: Array, points: Array) -> Array:
    """Return Σ weights[n] · φ_n at `points`, contracting one axis at a time so that Φ is never formed.

    If `weights` is a matrix, each column gives one column of the result.
    """
    axes = zip(basis.lower, basis.upper, basis.shape, basis.width, strict=True)
    axis_bases = [GridBasis((low,), (high,), (n,), (width,), False) for low, high, n, width in axes]
    values = np.empty((len(points), *weights.shape[1:]))
    chunk_size = max(64, CHUNK_VALUE_COUNT // max(basis.shape[0], weights.size // basis.shape[0]))
    for offset in range(0, len(points), chunk_size):
        first_factor, *other_factors = (
            axis_basis.design(points[offset : offset + chunk_size, [i]])
            for i, axis_basis in enumerate(axis_bases)
        )
        partial_sums = first_factor @ weights.reshape(basis.shape[0], -1)
        for factor in other_factors:
            partial_sums = np.einsum("pi,pij->pj", factor, partial_sums.reshape(*factor.shape, -1))
        values[offset : offset + chunk_size] = partial_sums.reshape(-1, *weights.shape[1:])
    return values
