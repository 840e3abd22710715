"""The first look at the times: whether revisits show that the field changes, and how wide a time bin may be.

Each agent takes its readings' residuals from a static map of the swarm's cells. If the field is static, the
residuals of readings that are close in time are uncorrelated, or anticorrelated along a single pass. So a
positive correlation is the score test for a temporal basis, as q² > s is in FMLM. Only sums over many
readings travel: at most per sixteenth of the survey's time, or per quarter of its time, length and width.
"""

import numpy as np

from ...protocols.core.requests import Array
from ..learning.linalg.gram import Indices
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells
from ..learning.maps.local_kriging import NEIGHBOUR_COUNT, KrigingModel, Samples, fit_kriging
from ..learning.maps.peaks import Mask

_PERIOD_COUNT = 16  # equal parts of the survey, for each of which the swarm sums its residuals
_BLOCKS_PER_AXIS = 4  # along x, y and the time, for the same
_MIN_READINGS_PER_BOX = 3  # on average, for a variance within the boxes
_BLOCK_COUNT = _BLOCKS_PER_AXIS**3
_SECTION_DEGREES = (
    [0, 2, 2, 4],  # successive readings
    [0, 2, 2, 4],  # successive visits
    [2],  # all squared residuals
    *([degree] * _PERIOD_COUNT for degree in (0, 1, 0)),  # counts, residuals, and large residuals
    *([degree] * _BLOCK_COUNT for degree in (0, 1)),
)
CHANGE_STATISTIC_DEGREES = np.concatenate(_SECTION_DEGREES)
"""The number of residuals in each term of each of `compute_change_statistics`."""
MIN_CELL_COUNT = 3  # of a static map, for a covariance to be fitted
MAX_TESTED_COUNT = 4000  # per agent, whose residuals are enough for any test here
MAX_RESIDUAL = 3.0  # in the field's standard deviations, so that a spike decides nothing
_AREAS_PER_AXIS = 8  # a return to one of these areas is a revisit
_LARGE_RESIDUAL = 2.0  # in standard deviations of a reading about its cell's mean
_MIN_SCORE = 4.5  # in standard errors: a false-positive rate of 1 in 300,000
_MIN_CORRELATION = 0.15  # below which a changing map gains under 8% in error
_MAX_DRIFT_FRACTION = 0.06
"""Of the field's variance. A moving sensor's own errors correlate its successive readings up to this much."""
_MAX_MISFIT_FRACTION = 5e-4
"""The same for revisits. With next to no noise, robots meet the static map's own error on every pass."""
_BIN_LEVEL_COUNT = 30  # halvings of the survey: two seconds, even if a clock once said 1970
_BIN_MARGIN_LEVELS, _MAX_SCATTER_RATIO = 2, 1.5
"""A bin is a quarter of the longest one in which readings scatter at most 1.5 times as much as in any."""
_MIN_DOF = 30  # of a scatter, which is then known to a quarter


def fit_static_model(cells: Cells) -> KrigingModel | None:
    """Return the covariance of the static `cells`, or None if they are too few or all equal."""
    if len(cells.values) < MIN_CELL_COUNT or not np.ptp(cells.values):
        return None
    return fit_kriging(Samples(cells.points, cells.values, 1 / cells.counts))


def compute_residuals(
    cells: Cells, noise_variances: Array, model: KrigingModel | None, readings: Observations
) -> Array:
    """Return the values of `readings` minus the static map of `cells`, to which they contribute.

    A reading that is alone in its cell is predicted from the other cells. The cells' `noise_variances` must
    be on the scale to which `model` was fitted.
    """
    if not len(readings.values) or not model:
        return np.asarray(readings.values - np.average(cells.values, weights=cells.counts))
    samples, points = Samples(cells.points, cells.values, noise_variances), readings.points
    if cells.are_stations:  # any smoothing would leave the same error in all of a station's residuals
        return np.asarray(
            readings.values - cells.values[model.find_neighbours(cells.points, points, 1)[:, 0]]
        )
    neighbours = model.find_neighbours(cells.points, points, NEIGHBOUR_COUNT + 1)
    is_alone = cells.counts[neighbours[:, 0]] == 1
    neighbours = np.where(is_alone[:, None], neighbours[:, 1:], neighbours[:, :-1])
    return np.asarray(readings.values - model.predict(samples, points, neighbours)[0])


def compute_change_statistics(
    cells: Cells, model: KrigingModel | None, readings: Observations, fractions: Array, value_std: float
) -> Array:
    """Return one robot's terms of the sums that `shows_change` needs, in units of `value_std`.

    `fractions` are the times of `readings`, from 0 to 1 over the whole survey.
    """
    rows = select_tested_rows(np.arange(len(fractions)), fractions)
    readings = readings.select_rows(rows)
    residuals = compute_residuals(cells, 1 / cells.counts, model, readings)
    return sum_residual_terms(
        cells, readings.points, residuals, fractions[rows], value_std, np.zeros_like(rows)
    )


def select_tested_rows(rows: Indices, fractions: Array) -> Indices:
    """Return at most `MAX_TESTED_COUNT` evenly spaced `rows`, in the order of their `fractions`."""
    return rows[np.argsort(fractions[rows], kind="stable")][:: 1 + len(rows) // MAX_TESTED_COUNT]


def sum_residual_terms(
    cells: Cells, points: Array, residuals: Array, fractions: Array, value_std: float, robots: Indices
) -> Array:
    """Return the sum of `compute_change_statistics` over `robots`. The rows are sorted by robot and time."""
    residuals = (residuals / value_std).clip(-MAX_RESIDUAL, MAX_RESIDUAL)
    lower, upper = np.quantile(cells.points, [0.02, 0.98], axis=0)
    positions = (points - lower) / ((upper - lower).max() or 1.0)
    period_count, blocks_per_axis = _plan_boxes(cells)
    periods = _find_boxes(fractions[:, None], period_count)
    blocks = _find_boxes(np.column_stack([positions[:, :2], fractions]), blocks_per_axis)
    noise_std = cells.repeat_variance**0.5 / value_std
    is_large = np.abs(residuals) > _LARGE_RESIDUAL * noise_std
    box_sums = [
        *(np.bincount(periods, terms, _PERIOD_COUNT) for terms in (None, residuals, is_large)),
        *(np.bincount(blocks, terms, _BLOCK_COUNT) for terms in (None, residuals)),
    ]
    square_sum = residuals @ residuals
    # A sensor's offset is no change.
    residuals = residuals - np.bincount(robots, residuals)[robots] / np.bincount(robots)[robots]
    areas = _find_boxes(positions, _AREAS_PER_AXIS) + robots * _AREAS_PER_AXIS ** points.shape[1]
    is_arrival = np.diff(areas, prepend=-1) != 0
    visits = is_arrival.cumsum() - 1
    visit_means = np.bincount(visits, residuals) / np.bincount(visits)
    return np.concatenate(
        [
            _sum_successive_products(residuals, robots),
            _sum_successive_products(visit_means, areas[is_arrival]),
            [square_sum],
            *box_sums,
        ]
    )


def _plan_boxes(cells: Cells) -> tuple[int, int]:
    """Return the number of periods, and of blocks per axis. Few readings or `cells` fill fewer."""
    box_count = cells.counts.sum() / _MIN_READINGS_PER_BOX
    blocks_per_axis = min(np.cbrt(box_count), np.sqrt(len(cells.counts) / 2))
    return int(np.clip(box_count / 2, 1, _PERIOD_COUNT)), int(np.clip(blocks_per_axis, 1, _BLOCKS_PER_AXIS))


def find_used_statistics(cells: Cells) -> Mask:
    """Return the mask of those `compute_change_statistics` that can be non-zero for `cells`."""
    period_count, blocks_per_axis = _plan_boxes(cells)
    sizes = [*map(len, _SECTION_DEGREES[:3]), *[period_count] * 3, *[blocks_per_axis**3] * 2]
    return np.concatenate(
        [np.arange(len(degrees)) < size for degrees, size in zip(_SECTION_DEGREES, sizes, strict=True)]
    )


def _find_boxes(fractions: Array, count_per_axis: int) -> Indices:
    """Return the index of the box of the unit cube that is nearest to each row of `fractions`."""
    coordinates = (fractions * count_per_axis).clip(0, count_per_axis - 1).astype(np.intp)
    return np.asarray(np.ravel_multi_index(tuple(coordinates.T), [count_per_axis] * fractions.shape[1]))


def _sum_successive_products(residuals: Array, groups: Indices) -> Array:
    """Return, over the pairs a, b that follow each other in one of `groups`: 1, ab, (a² + b²)/2 and (ab)²."""
    order = np.argsort(groups, kind="stable")
    is_pair = np.diff(groups[order]) == 0
    first, second = residuals[order][:-1][is_pair], residuals[order][1:][is_pair]
    products = first * second
    return np.array(
        [len(products), products.sum(), (first @ first + second @ second) / 2, products @ products]
    )


def shows_change(statistics: Array, are_stations: bool) -> bool:
    """Return whether the summed `statistics` show change between successive readings, visits or boxes."""
    sections = np.split(statistics, np.cumsum(list(map(len, _SECTION_DEGREES)))[:-1])
    successive, revisits, (square_sum,), period_counts, period_sums, large_counts, *block_sums = sections
    # A station has no track, along which errors could be correlated.
    max_drift, max_misfit = (0.0, 0.0) if are_stations else (_MAX_DRIFT_FRACTION, _MAX_MISFIT_FRACTION)
    return (
        _is_correlated(successive, max_drift)
        or _is_correlated(revisits, max_misfit)
        or differs_between_boxes(period_counts, period_sums, square_sum, max_misfit)
        or differs_between_boxes(block_sums[0], block_sums[1], square_sum, max_drift)
        # A short change of either sign. Along a track, the residuals' size also depends on the ground.
        or (are_stations and differs_between_boxes(period_counts, large_counts, large_counts.sum(), 0.0))
    )


def _is_correlated(pair_sums: Array, min_covariance: float) -> bool:
    """Return whether the pairs of `_sum_successive_products` clearly covary by over `min_covariance`."""
    count, products, squares, squared_products = pair_sums.tolist()
    return bool(
        products > max(_MIN_SCORE * squared_products**0.5, _MIN_CORRELATION * squares, min_covariance * count)
    )


def differs_between_boxes(counts: Array, sums: Array, square_sum: float, min_variance: float) -> bool:
    """Return whether an analysis of variance shows a clear variance over `min_variance` between the boxes."""
    count, dof = counts.sum(), np.count_nonzero(counts) - 1
    mean_square = sums.sum() ** 2 / max(count, 1)
    total, between = square_sum - mean_square, (sums**2 / counts.clip(min=1)).sum() - mean_square
    within_dof = count - dof - 1
    if dof < 1 or within_dof < dof:
        return False
    noise = max(total - between, 0.0) / within_dof
    # The square root of an F ratio is nearly normal about 1.
    score = (np.sqrt(max(between, 0) / dof) - noise**0.5) / np.sqrt(0.5 / dof + 0.5 / within_dof)
    return bool(
        score > _MIN_SCORE * noise**0.5
        and between - dof * noise > max(_MIN_CORRELATION * total, min_variance * count)
    )


def compute_bin_scatter(values: Array, cell_indices: Indices, fractions: Array) -> Array:
    """Return, per halving of the survey, the degrees of freedom and the scatter of `values` within cells.

    A third row counts the intervals between distinct times that are shorter than a bin.
    """
    sums = np.zeros((3, _BIN_LEVEL_COUNT))
    sums[2] = np.searchsorted(np.sort(np.diff(np.unique(fractions))), 0.5 ** np.arange(_BIN_LEVEL_COUNT))
    order = np.lexsort((fractions, cell_indices))
    values = values[order]
    fractions = fractions[order]
    is_new_cell = np.diff(cell_indices[order], prepend=-1) != 0
    for level in range(_BIN_LEVEL_COUNT):
        groups = (is_new_cell | (np.diff(np.floor(np.ldexp(fractions, level)), prepend=-1) != 0)).cumsum() - 1
        counts = np.bincount(groups)
        deviations = values - (np.bincount(groups, values) / counts)[groups]
        sums[:2, level] = len(values) - len(counts), deviations @ deviations
    return sums


def select_bin_level(scatter_sums: Array, statistics: Array) -> int:
    """Return how often to halve the survey for a time bin, given the summed `compute_bin_scatter`.

    Where a robot's returns to a cell are all late, the scatter never falls to the noise. The successive
    readings in the summed `statistics` show that, and the bins are then as short as the readings' intervals.
    """
    (dofs, scatter, interval_counts), (pair_count, product_sum, square_sum) = scatter_sums, statistics[:3]
    variances = scatter[dofs >= _MIN_DOF] / dofs[dofs >= _MIN_DOF]
    noise = variances.min(initial=(square_sum - product_sum) / max(pair_count, 1))
    levels = np.flatnonzero(variances <= _MAX_SCATTER_RATIO * noise)
    interval_level = np.count_nonzero(2 * interval_counts > interval_counts[0])
    return _BIN_MARGIN_LEVELS + int(levels[0] if len(levels) else interval_level)
