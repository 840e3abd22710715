"""The predictive variance of a multiscale map.

Real fields are nonstationary. So the variance is scaled locally, by the ratio of the nearby squared weights
to their expectation under the prior.
"""

from collections.abc import Callable

import numpy as np

from ..linalg.gram import Array, Indices
from ..linalg.multifrontal import NEGLIGIBLE_SNR
from ..linalg.ridge_fit import LocalCovariance
from .dictionary import Dictionary
from .full_fit import FullFit
from .lattice import TILE_SIDE, compute_row_outer
from .lattice_index import NodeIndex
from .levels import CHUNK_POINT_COUNT

LOCAL_WINDOW_STEPS = 2.8
"""The standard deviation of a Gaussian window that contains about twenty scattered readings."""
SCALE_PSEUDO_COUNT = 1.0
"""The number of nearby readings at which the local log scale gets half weight."""
LOG_SCALE_STD = 2**0.5
"""The standard deviation of a log scale estimated from n readings is this divided by √n."""
SMALL_SAMPLE_INFLATION = 2.2
"""A scale estimated from n readings inflates the variance by about this over n, as in Student's t."""
MAX_TRACK_FRACTION = 0.06
"""Of the readings' variance, for errors along a track: a drift of a quarter of their spread. Finest levels
with more variance than that hold the field itself."""
_BATCH_POINT_COUNT = 250  # fewer points have fewer bases between them, but share the cost of copying Σ less

type _Shrinkage = Callable[[Array, Array], Array]
"""Returns scales, given their raw logarithms and the number of readings behind each."""


class PredictiveVariance:
    """The variances of the unpruned fit, at the per-level `ratios` of γ to a cell's `noise_variance`."""

    def __init__(self, dictionary: Dictionary, ratios: Array, noise_variance: float) -> None:
        self._dictionary, self._ratios, self._noise_variance = dictionary, ratios, noise_variance
        gram, basis = dictionary.gram, dictionary.basis
        self._significant_mask = ratios[basis.level_indices] * gram.diagonal() > NEGLIGIBLE_SNR
        finest_mask = basis.level_indices == 0
        # The local scale depends on the finest level, so it is factorized unless all of it is negligible.
        is_smooth = not self._significant_mask[finest_mask].any()
        fit = FullFit(dictionary, ratios, NEGLIGIBLE_SNR if is_smooth else 0.0)
        self.weights, self._factored_indices = fit.weights, np.flatnonzero(fit.factored_mask)
        # The evidence's estimate of the noise variance over `noise_variance`, which may be configured.
        self._misfit_ratio = fit.factored_fit.penalized_residual / (
            noise_variance * dictionary.cell_statistics.cell_count
        )
        variances, self._iter_regions = fit.factored_fit.compute_covariance()
        self._effective_dof = fit.ratios * gram.diagonal()
        self._effective_dof[self._factored_indices] = 1 - variances / fit.factored_fit.ratios
        if is_smooth:
            self._effective_dof[finest_mask] *= 1 - self._compute_explained_fractions()

    def compute_variances(
        self,
        points: Array,
        privacy_variance: float = 0.0,
        max_track_fraction: float | None = None,
        crossover_fraction: float = 0.0,
    ) -> tuple[Array, Array]:
        """Return the variances of a new reading and of the field at `points`.

        The other arguments are those of `LevelModel`. A `max_track_fraction` of None selects the error bars
        of release 0.2.0, whose stored results must keep their predictions.
        """
        noise_variance = self._noise_variance
        within_variance = self._dictionary.cell_statistics.within_cell_variance
        field_ratio = self._compute_field_variance(points).sum(axis=0)
        scale = self._estimate_scale(points, bool(max_track_fraction), _shrink_scale_conservatively)
        track_variance = self._estimate_track_variance(max_track_fraction, crossover_fraction)
        # A track's error belongs to the robot, so it does not follow the field's local scale.
        unmodelled_variance = np.maximum(
            track_variance * (1.0 if max_track_fraction else scale), scale * within_variance
        )
        # A new reading lacks the noise that was added for privacy.
        modelled_variance = noise_variance * (1 + field_ratio) - min(privacy_variance, noise_variance)
        # The cell means may fit closely by coincidence, however large the variance within cells.
        reading_variance = np.maximum(scale * modelled_variance + unmodelled_variance, within_variance / 2)
        return reading_variance, scale * noise_variance * field_ratio

    def compute_calibrated_variance(self, points: Array) -> Array:
        """Return the field's variance at `points`, without the safety margin of `compute_variances`."""
        scale = self._estimate_scale(points, True, _shrink_scale_to_significant_excess)
        return np.asarray(scale * self._noise_variance * self._compute_field_variance(points).sum(axis=0))

    def _estimate_scale(self, points: Array, removes_weight_excess: bool, shrink_scale: _Shrinkage) -> Array:
        """Return the local scale of the variance at `points`, as shrunk by `shrink_scale`."""
        observed = self.weights**2 / self._ratios[self._dictionary.basis.level_indices] / self._noise_variance
        if removes_weight_excess:
            observed /= self._compute_weight_excess(observed)
        return _estimate_local_scale(self._dictionary, observed, self._effective_dof, points, shrink_scale)

    def _estimate_track_variance(self, max_track_fraction: float | None, crossover_fraction: float) -> float:
        """Return the variance of errors that are correlated along a track, which the fit takes for the field.

        The two finest levels fit such errors, but also the field's own detail. Crossovers separate the two:
        passes through one cell share the field but not their errors, so errors of variance T leave a
        residual variance of at least T · `crossover_fraction`.
        """
        cell_statistics, noise_variance = self._dictionary.cell_statistics, self._noise_variance
        detail_ratio = self._ratios[:2].sum() * self._dictionary.basis.lattice.squared_basis_sum
        variance = float(noise_variance * (1 + detail_ratio) * (len(self._ratios) > 1))
        if max_track_fraction:
            total_variance = self._dictionary.statistics.yy / cell_statistics.total_weight
            variance = min(variance, max_track_fraction * total_variance)
        variance *= cell_statistics.collinear_cell_count / cell_statistics.cell_count
        if not crossover_fraction:
            return variance
        # Passes through adjacent cells disagree in the noise of the cells' means, which is counted already.
        residual_variance = max(cell_statistics.within_cell_variance, noise_variance)
        return min(variance, residual_variance / crossover_fraction - noise_variance)

    def _compute_weight_excess(self, observed: Array) -> float:
        """Return the factor, at least 1, by which the finest level's `observed` w²/γ overstates the misfit.

        Where `MAX_GAIN` limits that level's γ, its weights exceed their prior everywhere. The fitted noise
        has grown to cover that, so the local scale must not count it again.
        """
        finest_mask = self._dictionary.basis.level_indices == 0
        expected_sum = self._effective_dof[finest_mask].sum() * max(self._misfit_ratio, 1.0)
        return max(float(observed[finest_mask].sum() / expected_sum), 1.0) if expected_sum > 0 else 1.0

    def _compute_field_variance(self, points: Array) -> Array:
        """Return the field's variance at `points` divided by the noise variance, as two additive rows.

        The first is the posterior variance of the significant bases, the second the prior variance of all
        others.
        """
        basis = self._dictionary.basis
        variances = np.zeros((2, len(points)))
        coordinates = basis.lattice.to_lattice_coordinates(points)
        for point_indices, covariance in self._iter_regions(coordinates):
            basis_indices = self._factored_indices[covariance.indices]
            column_lookup = np.full(basis.size + 1, -1)
            column_lookup[basis_indices] = np.where(
                self._significant_mask[basis_indices], np.arange(len(basis_indices)), -1
            )
            # Points in the same tile share most of their bases.
            point_indices = point_indices[np.lexsort((coordinates[point_indices] // TILE_SIDE).T)]
            for offset in range(0, len(point_indices), CHUNK_POINT_COUNT):
                chunk = point_indices[offset : offset + CHUNK_POINT_COUNT]
                variances[:, chunk] = self._compute_chunk_variances(points[chunk], covariance, column_lookup)
        return variances

    def _compute_chunk_variances(
        self, points: Array, covariance: LocalCovariance, column_lookup: Indices
    ) -> Array:
        """Return `_compute_field_variance` in one region. `column_lookup` indexes `covariance` by basis."""
        variances = np.zeros((2, len(points)))
        levels = list(self._dictionary.basis.evaluate_by_level(points))
        ratios = np.repeat(self._ratios, [values.shape[1] for _, values in levels])
        for offset in range(0, len(points), _BATCH_POINT_COUNT):
            rows = slice(offset, offset + _BATCH_POINT_COUNT)
            basis_indices, values = (np.hstack([level[k][rows] for level in levels]) for k in (0, 1))
            columns = column_lookup.take(basis_indices)
            # Far from the readings, bases are absent or negligible, but the prior variance remains.
            variances[1, rows] = (values * values * (columns < 0)) @ ratios
            # The design has only the columns in use, and a last one that absorbs all other bases.
            is_used = np.zeros(len(covariance.indices) + 1, bool)
            is_used[columns] = is_used[-1] = True
            design = np.zeros((np.count_nonzero(is_used), len(values)))
            offsets = ((is_used.cumsum() - 1) * len(values)).take(columns)
            offsets += np.arange(len(values))[:, None]
            design.ravel()[offsets] = values
            quadratic_forms = covariance.compute_quadratic_forms(design[:-1].T, np.flatnonzero(is_used[:-1]))
            variances[0, rows] = quadratic_forms.clip(min=0)
        return variances

    def _compute_explained_fractions(self) -> Array:
        """Return the fraction of each finest basis that the other bases explain.

        They are much wider, so it is approximated as one reading at the centroid of the readings that it
        covers.
        """
        gram, basis = self._dictionary.gram, self._dictionary.basis
        finest_mask, centres = basis.level_indices == 0, basis.centres
        origin = centres.mean(axis=0) if basis.size else 0.0
        # The finest Gaussians sum to a constant, and to a linear function if weighted by their centres.
        masses, *moments = (
            gram.multiply(finest_mask * weights)[finest_mask] for weights in (1.0, *(centres - origin).T)
        )
        shifts = np.transpose(moments) / masses.clip(min=1e-9)[:, None] + origin - centres[finest_mask]
        max_shift = 2 * np.array(basis.lattice.step)  # only errors in the sums cause larger shifts
        field_ratio = self._compute_field_variance(centres[finest_mask] + shifts.clip(-max_shift, max_shift))[
            0
        ]
        fractions: Array = (
            (masses / basis.lattice.basis_sum) ** 2
            * field_ratio
            / gram.diagonal()[finest_mask].clip(min=1e-9)
        )
        return fractions.clip(max=0.95)  # errors in the sums must not remove all degrees of freedom


def _is_point_like(dictionary: Dictionary) -> bool:
    """Return whether the readings' standard deviation along every axis is under a tenth of the finest width.

    Every basis then sees only their mean residual, which is zero whatever the noise.
    """
    basis = dictionary.basis
    finest_mask = basis.level_indices == 0
    centres = basis.centres[finest_mask] / basis.lattice.width
    covariance = np.cov(centres.T, aweights=dictionary.gram.diagonal()[finest_mask], ddof=0)
    return bool(np.atleast_2d(covariance).diagonal().max() < 0.5 + 0.1**2)  # a squared Gaussian adds 0.5


def _compute_significant_fractions(log_scales: Array, reading_counts: Array) -> Array:
    """Return the positive-part James–Stein factor, max(1 − 1/z², 0), for each of `log_scales`."""
    return np.asarray(1 - 1 / np.maximum(reading_counts * log_scales**2 / LOG_SCALE_STD**2, 1))


def _shrink_scale_conservatively(log_scales: Array, reading_counts: Array) -> Array:
    """Return scales for error bars. An underestimate is worse, so only a low scale must be significant."""
    fractions = np.where(
        log_scales > 0,
        reading_counts / (reading_counts + SCALE_PSEUDO_COUNT),
        _compute_significant_fractions(log_scales, reading_counts),
    )
    inflation = 1 + SMALL_SAMPLE_INFLATION * reading_counts / (reading_counts + SCALE_PSEUDO_COUNT) ** 2
    return np.asarray(np.exp(log_scales * fractions) * inflation)


def _shrink_scale_to_significant_excess(log_scales: Array, reading_counts: Array) -> Array:
    """Return scales for the field alone. Small residuals show little noise, not a small error of the map."""
    fractions = _compute_significant_fractions(log_scales, reading_counts)
    return np.asarray(np.exp(log_scales.clip(min=0) * fractions))


def _estimate_local_scale(
    dictionary: Dictionary, observed: Array, expected: Array, points: Array, shrink_scale: _Shrinkage
) -> Array:
    """Return the local ratio of the `observed` w²/γ to the `expected` one, around each of `points`.

    `shrink_scale` shrinks the ratio towards 1 where there are few readings.
    """
    lattice, cell_count = dictionary.basis.lattice, dictionary.cell_statistics.cell_count
    finest_mask = dictionary.basis.level_indices == 0  # their weights track each reading's residual
    observed, expected = observed[finest_mask], expected[finest_mask]
    if not (observed.sum() > 0 and expected.sum() > 1e-10) or _is_point_like(dictionary):
        return np.ones(len(points))
    nodes = NodeIndex(
        np.rint(lattice.to_lattice_coordinates(dictionary.basis.centres[finest_mask]) / LOCAL_WINDOW_STEPS)
    )
    # Both in units of readings.
    sums = [
        np.append(np.bincount(nodes.inverse, values), 0) * cell_count / expected.sum()
        for values in (observed, expected)
    ]
    scale, offsets = np.empty(len(points)), np.arange(9)
    for offset in range(0, len(points), CHUNK_POINT_COUNT):
        chunk = slice(offset, offset + CHUNK_POINT_COUNT)
        coordinates = lattice.to_lattice_coordinates(points[chunk]) / LOCAL_WINDOW_STEPS
        coordinates = coordinates.clip(-(2.0**50), 2.0**50)
        first_nodes = np.rint(coordinates).astype(np.intp) - len(offsets) // 2
        window = compute_row_outer(
            [np.exp(-0.5 * (x[:, None] - offsets) ** 2) for x in (coordinates - first_nodes).T]
        )
        neighbours = nodes.find_indices(first_nodes, len(offsets))
        observed_sum, expected_sum = (np.vecdot(window, values[neighbours]).clip(min=1e-9) for values in sums)
        scale[chunk] = shrink_scale(np.log(observed_sum / expected_sum), expected_sum)
    return scale
