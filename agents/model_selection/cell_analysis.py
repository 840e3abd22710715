"""What nearest-neighbour kriging shows of the cells: outliers, peaks, anisotropy and their relative noise."""

from typing import NamedTuple

import numpy as np

from ...protocols.core.requests import Array
from ..learning.linalg.gram import Indices
from ..learning.maps.binning import Weighting
from ..learning.maps.cells import Cells
from ..learning.maps.lattice import Lattice
from ..learning.maps.local_kriging import GAUSSIAN_DOF, RESIDUAL_DOF, KrigingModel, Samples, fit_kriging
from ..learning.maps.screening import find_detection_rows, screen_samples
from .anchor_selection import MIN_REPEAT_COUNT
from .config import ModelConfig, round_significant
from .outliers import find_configured_rows

MIN_SHARED_NOISE_RATIO = 0.3  # of the typical std, unless estimated: no precise reading outweighs all others
_MIN_INDEPENDENCE_GAIN = 3.0  # in nats: odds of 20 to 1 that a cell's noise falls with its count
_NEGLIGIBLE_WEIGHT = 0.05  # of the total: without it, the map's error would grow by half as much
_MAX_LONE_DETECTION_FRACTION = 0.01  # so few detections do not inform the map elsewhere, and are peaks
_MAX_MEAN_SQUARE_SCORE = 5.0  # above which most of the squared error is in residuals that the fit discounts
_UNRESOLVED_DISTANCE = 0.5  # in finest widths: the bases follow only a slope over this distance


class CellAnalysis(NamedTuple):
    """The result of `analyze_cells`."""

    outlier_rows: list[int]
    peak_rows: list[int]
    informative_rows: Indices
    """All rows, except those that are too noisy to matter."""
    model: KrigingModel | None
    """Of the informative cells that are neither outliers nor peaks. None if they are few, or all equal."""
    has_independent_errors: bool
    """Whether the noise of a cell's mean falls with its count."""


def analyze_cells(cells: Cells, config: ModelConfig, units: Array, has_exact_ties: bool) -> CellAnalysis:
    """Return the analysis of `cells`. `units` and `has_exact_ties` are as in `screen_samples`.

    If `config` lists the outliers, any others are kept as peaks.
    """
    all_rows, variances = np.arange(len(cells.values)), cells.get_reported_variances()
    configured_rows = find_configured_rows(cells, config.outliers or ())
    if config.privacy:  # whose noise is known, and whose Laplace tail is no peak
        samples = Samples(cells.points, cells.values, variances / cells.counts)
        model = fit_kriging(samples, units) if np.ptp(cells.values) else None
        return CellAnalysis(configured_rows, [], all_rows, model, True)
    samples, rows = Samples(cells.points, cells.values, variances), np.delete(all_rows, configured_rows)
    model, outlier_indices, peak_indices = screen_samples(samples.select_rows(rows), units, has_exact_ties)
    outlier_rows, peak_rows = rows[outlier_indices].tolist(), rows[peak_indices].tolist()
    detection_rows = rows[find_detection_rows(cells.values[rows])].tolist() if has_exact_ties else []
    if 0 < len(detection_rows) <= max(1, _MAX_LONE_DETECTION_FRACTION * len(rows)):
        model, peak_rows = None, [row for row in detection_rows if row not in outlier_rows]
    if cells.are_stations:  # whose repeats their agents have screened, so they confirm the value
        peak_rows = sorted(peak_rows + [row for row in outlier_rows if cells.counts[row] >= MIN_REPEAT_COUNT])
        outlier_rows = sorted(set(outlier_rows) - set(peak_rows))
    if config.outliers is not None:
        outlier_rows, peak_rows = configured_rows, sorted(outlier_rows + peak_rows)
    if not model:
        return CellAnalysis(outlier_rows, peak_rows, all_rows, None, False)

    informative_rows = _find_informative_rows(1 / model.compute_noise(variances))
    rows = np.setdiff1d(informative_rows, outlier_rows + peak_rows)
    # A robust fit takes its anisotropy from the calm ground, and would smear a front that crosses it.
    dof = GAUSSIAN_DOF if model.mean_square_score > _MAX_MEAN_SQUARE_SCORE else RESIDUAL_DOF
    if (len(informative_rows) < len(all_rows) or dof != RESIDUAL_DOF) and np.ptp(cells.values[rows]):
        model = fit_kriging(samples.select_rows(rows), units, dof=dof)  # from neighbours that all inform
    if not cells.weighting:
        variances = np.full(len(variances), cells.repeat_variance)
    if np.ptp(cells.counts[rows]) and variances.any() and np.ptp(cells.values[rows]):
        samples = samples._replace(noise_variances=variances / cells.counts)
        independent_model = fit_kriging(
            samples.select_rows(rows), units, model._replace(noise_factor=1.0), dof
        )
        if independent_model.objective > model.objective + _MIN_INDEPENDENCE_GAIN:
            return CellAnalysis(outlier_rows, peak_rows, informative_rows, independent_model, True)
    return CellAnalysis(outlier_rows, peak_rows, informative_rows, model, False)


def select_weighting(
    cells: Cells, config: ModelConfig, analysis: CellAnalysis, lattice: Lattice
) -> Weighting | None:
    """Return the weighting of `cells` by their reported noise or their counts, or None for equal weights.

    The typical noise is that of an average cell among those which determine the map.
    """
    if not (cells.weighting or analysis.has_independent_errors):
        return None
    shared_std = config.shared_std or (analysis.model and _estimate_shared_std(analysis.model, lattice))
    typical_std = cells.weighting.typical if cells.weighting else cells.repeat_variance**0.5
    if cells.weighting and shared_std and not config.privacy:
        variances = cells.get_reported_variances()[analysis.informative_rows]
        typical_std = np.average(variances, weights=1 / (shared_std**2 + variances)) ** 0.5 or typical_std
    if not config.privacy:  # whose typical noise is that of a cell already
        typical_std *= (
            cells.merge_to_side(lattice.cell_side).get_count_factor(analysis.has_independent_errors) ** 0.5
        )
    return Weighting(
        round_significant(typical_std), round_significant(shared_std or MIN_SHARED_NOISE_RATIO * typical_std)
    )


def _estimate_shared_std(model: KrigingModel, lattice: Lattice) -> float:
    """Return the error that all cells share, on the scale of their known noise.

    It includes the detail that `lattice` cannot resolve: the variance of f(0) − (f(−h) + f(h)) / 2.
    """
    widths = np.linalg.norm(lattice.directions @ model.transform, axis=1) * lattice.width
    covariances = model.compute_covariance(np.outer(_UNRESOLVED_DISTANCE * widths, [0, 1, 2]))
    detail_variance = max(float(np.mean(covariances @ [1.5, -2, 0.5])), 0.0)
    return float(np.sqrt((model.nugget + detail_variance) / model.noise_factor))


def _find_informative_rows(weights: Array) -> Indices:
    """Return the rows of `weights`, without a group of far smaller ones whose sum is negligible."""
    sorted_weights = np.sort(weights)
    cutoff = sorted_weights[np.searchsorted(sorted_weights.cumsum(), _NEGLIGIBLE_WEIGHT * weights.sum())]
    return np.flatnonzero(weights >= cutoff / 4)  # twice the noise
