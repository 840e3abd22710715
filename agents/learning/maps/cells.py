"""The swarm's readings as means per cell, from which any basis's D and c follow locally.

Write Φ = W B, where W assigns readings to cells and B holds the bases at the cells' centroids. Then
D = Bᵀ(WᵀW)B and c = Bᵀ(Wᵀy), so a cell's count and sum are the entries of D and c in factored form.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
lazy from scipy.spatial import KDTree

from ..linalg.gram import Array, Indices
from .binning import BinnedReadings, CellStatistics, Weighting
from .lattice_index import NodeIndex
from .neighbours import compute_collinear_fraction

MIN_CELLS_PER_AXIS = 6
"""Across the readings, even for far wider bases: a fit needs several cells to estimate the noise."""
_MAX_STATION_VARIANCE = 0.01  # in squared cell sides; scattered positions have 1/12
_TRACK_CENTROID_VARIANCE = 0.1
"""About the mean squared distance of a track's centroid from its cell's centre, in cell sides."""
_LINE_CELL_COUNT, _MAX_LINE_ASPECT_RATIO = 4, 0.4
"""A cell and its nearest neighbours lie on a track below this ratio. On a full grid it is 0.58 or more."""


@dataclass(frozen=True)
class Cells:
    """The occupied cells of a regular grid, one per row."""

    origin: Array
    side: Array
    """Per axis; 0 along an axis on which all readings have the same coordinate."""
    points: Array
    """The readings' weighted centroid."""
    values: Array
    """Their weighted mean."""
    counts: Array
    weights: Array
    """The sum of their weights under `weighting`, which is `counts` if they report no noise."""
    weighting: Weighting | None
    scatter: Array
    """Per axis and last for the value: the weighted sum of squares about the cells' means, over all cells."""
    steps: Array
    """Per axis and last for the value: the quantization step of a reading."""
    fractions: Array | None = None
    """The fraction of each cell's weight to use, for one agent's part in a sum. None for all of it."""

    @property
    def are_stations(self) -> bool:
        """Whether most cells hold repeated readings of one position."""
        max_scatter = _MAX_STATION_VARIANCE * self.side**2 * self.weights.sum()
        return bool(np.median(self.counts) >= 2 and (self.scatter[:-1] <= max_scatter).all())

    @property
    def repeat_variance(self) -> float:
        """The variance of a reading about its cell's mean, which copies of a reading do not have."""
        return self.estimate_within_variance(np.zeros(len(self.side)))

    def select_rows(self, rows: Indices | NDArray[np.bool_]) -> Cells:
        """Return the cells selected by `rows`. `scatter` is unchanged, since it is not known per cell."""
        points, values, counts, weights = (
            array[rows] for array in (self.points, self.values, self.counts, self.weights)
        )
        fractions = None if self.fractions is None else self.fractions[rows]
        return replace(
            self, points=points, values=values, counts=counts, weights=weights, fractions=fractions
        )

    def get_grid_coordinates(self) -> Array:
        """Return `points` in cell sides from `origin`."""
        return np.asarray((self.points - self.origin) / np.where(self.side > 0, self.side, 1))

    def merge_to_side(self, side: Array) -> Cells:
        """Return these cells merged to about `side`, where they are smaller."""
        side = np.minimum(side, np.ptp(self.points, axis=0) / MIN_CELLS_PER_AXIS)
        factors = np.maximum(np.rint(side / np.where(self.side > 0, self.side, np.inf)), 1)
        if (factors == 1).all():
            return self
        rows = NodeIndex(np.floor(self.get_grid_coordinates() / factors)).inverse
        table = np.column_stack([self.points, self.values])
        weights, means = compute_group_means(table, self.weights, rows)
        return replace(
            self,
            side=self.side * factors,
            points=means[:, :-1],
            values=means[:, -1],
            counts=np.bincount(rows, self.counts),
            weights=weights,
            scatter=self.scatter + self.weights @ (table - means[rows]) ** 2,
            fractions=None
            if self.fractions is None
            else np.bincount(rows, self.fractions * self.weights) / weights,
        )

    def estimate_within_variance(self, squared_gradients: Array) -> float:
        """Return the variance of a reading about its cell's mean, less what the field's slope explains.

        `squared_gradients` is the mean square of that slope along each axis.
        """
        dof = float((self.counts - 1).sum())
        return max(float(self.scatter[-1] - self.scatter[:-1] @ squared_gradients), 0.0) / max(dof, 1.0)

    def estimate_crossover_fraction(self) -> float:
        """Return the fraction of a per-pass error's variance that shows as variance within the cells.

        In a cell with k equal passes it is 1 − 1/k. A pass enters and leaves through one face each, so k is
        about half the number of occupied cells that share a face with it.
        """
        indices = np.floor(self.get_grid_coordinates())
        neighbour_counts = KDTree(indices).query_ball_point(indices, 1.0, return_length=True) - 1
        pass_counts = np.maximum(neighbour_counts / 2, 1)
        # Readings beyond twice the median count per pass are a stationary robot's, and no further passes.
        counts = np.minimum(self.counts, 2 * np.median(self.counts) * pass_counts)
        return float((counts - 1).clip(min=0) @ (1 - 1 / pass_counts) / max((self.counts - 1).sum(), 1))

    def estimate_quantization_variance(self, squared_gradients: Array) -> float:
        """Return the variance that quantization adds to a cell's mean, for a field of `squared_gradients`."""
        return float(self.steps**2 @ np.append(squared_gradients, 1.0) / 12 * np.mean(1 / self.counts))

    def get_reported_variances(self) -> Array:
        """Return each cell's count times the reported noise variance of its mean, or zeros if there is none.

        It inverts `Weighting.compute_weights`, exactly if one reading outweighs the others or if the shared
        error of `weighting` is negligible.
        """
        if not self.weighting:
            return np.zeros(len(self.values))
        typical, shared = self.weighting
        return np.asarray(self.counts * ((shared**2 + typical**2) / self.weights - shared**2).clip(min=0))

    def get_count_factor(self, has_independent_errors: bool) -> float:
        """Return the noise variance of an average cell's mean, as a fraction of a reading's."""
        return float(np.mean(1 / self.counts)) if has_independent_errors else 1.0

    def to_binned_readings(
        self, offset: float, weighting: Weighting, within_variance: float, has_independent_errors: bool
    ) -> BinnedReadings:
        """Return each cell as one reading, minus `offset`, weighted by `weighting`.

        `within_variance` is that of a reading about its cell's mean. Unless `has_independent_errors`, a cell
        weighs as much as one of its readings.
        """
        values = self.values - offset
        variances = (
            self.get_reported_variances()
            if self.weighting
            else np.full(len(values), weighting.typical**2 / self.get_count_factor(has_independent_errors))
        )
        weights = weighting.compute_weights(
            np.sqrt(variances / (self.counts if has_independent_errors else 1))
        )
        statistics = CellStatistics(
            cell_count=len(values),
            sum_of_squares=float(weights @ values**2),
            total_weight=float(weights.sum()),
            reported_noise_sum=0.0,
            inverse_count_sum=float((1 / self.counts).sum()),
            residual_variance_sum=within_variance,
            residual_dof_sum=1.0,
            collinear_cell_count=self._estimate_track_cell_count(),
        )
        if self.fractions is not None:
            weights = weights * self.fractions
            statistics = CellStatistics(*np.multiply(statistics, self.fractions.mean()))
        return BinnedReadings(self.points, values, weights, statistics)

    def _estimate_track_cell_count(self) -> float:
        """Return about how many cells contain a track segment, and not scattered readings.

        The centroid of n scattered readings approaches the cell's centre, with a variance of 1/12n per axis.
        That of a track does not. A track with few readings per cell shows instead in collinear centroids.
        """
        is_crowded, is_spanned = self.counts > 2, self.side > 0
        if not is_crowded.any() or self.are_stations:
            return 0.0
        offsets = self.get_grid_coordinates()[is_crowded][:, is_spanned] % 1 - 0.5
        scattered_variance = is_spanned.sum() * np.mean(1 / self.counts[is_crowded]) / 12
        excess_variance = np.vecdot(offsets, offsets).mean() - scattered_variance
        fraction = excess_variance / max(
            _TRACK_CENTROID_VARIANCE - scattered_variance, _TRACK_CENTROID_VARIANCE / 4
        )
        if len(self.values) >= _LINE_CELL_COUNT and is_spanned.sum() > 1:
            coordinates = self.get_grid_coordinates()
            line_fraction = compute_collinear_fraction(
                coordinates, coordinates[is_crowded], _LINE_CELL_COUNT, _MAX_LINE_ASPECT_RATIO
            )
            fraction = max(fraction, line_fraction)
        return float(is_crowded.sum() * np.clip(fraction, 0, 1))


def sum_by_group(table: Array, groups: Indices) -> Array:
    """Return the sums of the rows of `table` in each of `groups`, which are numbered from 0."""
    return np.transpose([np.bincount(groups, column) for column in table.T])


def compute_group_means(table: Array, weights: Array, groups: Indices) -> tuple[Array, Array]:
    """Return the sum of `weights` and the weighted mean of the rows of `table`, for each of `groups`."""
    weight_sums = np.bincount(groups, weights)
    first_rows = table[np.unique(groups, return_index=True)[1]]  # subtracted to preserve precision
    deviation_sums = sum_by_group((table - first_rows[groups]) * weights[:, None], groups)
    return weight_sums, first_rows + deviation_sums / weight_sums[:, None]
