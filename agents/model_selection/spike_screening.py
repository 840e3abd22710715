"""Finds single spikes among an agent's readings in crowded cells, where a cell's mean would dilute them.

Nothing here uses the network.
"""

import numpy as np
lazy from scipy.special import betainc

from ...protocols.core.requests import Array
from ...protocols.encoding.integer_codec import Integers
from ..learning.linalg.gram import Indices
from ..learning.maps.neighbours import find_nearest_rows
from ..learning.maps.peaks import Mask
from ..learning.maps.screening import MAD_TO_STD

MIN_HAMPEL_COUNT = 5  # of an agent's readings in a cell, whose median then survives two spikes
_SPIKE_SCORE = 6.0  # in standard deviations: normal noise exceeds it once in 500 million readings
_TAIL_QUANTILE, _NORMAL_TAIL_SCORE = 0.8, 1.28
"""A quantile of the residuals on one side, which spikes in a twentieth of all readings barely move, and its
value for a normal distribution."""
_TAIL_RATIO_UNIT, _TAIL_EXPONENT = 1.6, 5
"""Of the ratio of that quantile to the median. They barely raise the threshold of normal noise, and put
that of lognormal noise at about its 0.9998 quantile."""
_MIN_RESIDUAL_COUNT = 40  # below which a few spikes can be the tail's quantile
_NEIGHBOUR_COUNT = 6  # one ring of cells in a plane
_MAX_FALSE_CLUSTER_COUNT = 0.1
"""The expected number of random clusters that are taken for peaks, times the number of groups with a spike.
The more spikes there are elsewhere, the less likely a cluster is to be real."""


def screen_crowded_cells(values: Array, std: Array | None, cell_indices: Indices) -> tuple[Indices, Array]:
    """Return the rows of the spikes among `values`, and the median of each one's cell (a Hampel filter).

    Only cells with `MIN_HAMPEL_COUNT` of these readings are screened. `std` is their reported noise.
    """
    rows = np.flatnonzero(np.bincount(cell_indices)[cell_indices] >= MIN_HAMPEL_COUNT)
    if not len(rows):
        return rows, np.empty(0)
    groups = np.unique(cell_indices[rows], return_inverse=True)[1]
    medians = _compute_group_medians(values[rows], groups)[groups]
    residuals = values[rows] - medians
    local_stds = MAD_TO_STD * _compute_group_medians(np.abs(residuals), groups)[groups]
    min_thresholds = _SPIKE_SCORE * np.maximum(local_stds, 0 if std is None else std[rows])
    is_spike = np.abs(residuals) > np.maximum(_get_tail_thresholds(residuals, residuals), min_thresholds)
    spike_counts = np.bincount(groups, is_spike)
    is_spike &= ~_find_clusters(spike_counts, np.bincount(groups) / len(rows), int(is_spike.sum()))[groups]
    return rows[is_spike], medians[is_spike]


def find_isolated_extremes(
    centres: Array, counts: Integers, extreme_counts: Integers, total_count: int
) -> Mask:
    """Return the mask of the cells whose extremes are probably spikes, from their counts alone.

    They are at most half of their cell, and no more frequent in and around it than chance explains.
    `total_count` is the number of extremes, including those that agents have replaced.
    """
    is_isolated = (extreme_counts > 0) & (2 * extreme_counts <= counts)
    if is_isolated.any():
        rows, fractions = np.flatnonzero(is_isolated), counts / counts.sum()
        total_count = max(total_count, int(extreme_counts.sum()))
        rings = find_nearest_rows(centres, centres[rows], _NEIGHBOUR_COUNT + 1)
        is_isolated[rows] = ~(
            _find_clusters(extreme_counts[rows], fractions[rows], total_count)
            | _find_clusters(extreme_counts[rings].sum(axis=1), fractions[rings].sum(axis=1), total_count)
        )
    return np.asarray(is_isolated)


def find_contradicted_readings(
    values: Array,
    std: Array | None,
    cell_mate_means: Array,
    cell_indices: Indices,
    cell_points: Array,
    cell_values: Array,
    cell_counts: Integers,
) -> Mask:
    """Return the mask of `values` that lie far beyond both their `cell_mate_means` and the cells around.

    The last three arguments describe all of the swarm's cells, and `cell_indices` refers to them.
    """
    if len(cell_values) <= _NEIGHBOUR_COUNT:
        ring_values = np.tile(cell_values, (len(cell_values), 1))
    else:
        ring_values = cell_values[find_nearest_rows(cell_points, cell_points, _NEIGHBOUR_COUNT + 1)[:, 1:]]
    # The most extreme neighbour on either side may itself hold a spike.
    ring_lower, ring_median, ring_upper = np.quantile(ring_values, [0.2, 0.5, 0.8], axis=1)
    lower = np.minimum(cell_mate_means, ring_lower[cell_indices])
    upper = np.maximum(cell_mate_means, ring_upper[cell_indices])
    excesses = values - values.clip(lower, upper)
    thresholds = _get_tail_thresholds((cell_values - ring_median) * cell_counts, excesses)
    if len(values) >= _MIN_RESIDUAL_COUNT:
        thresholds = np.minimum(thresholds, _get_tail_thresholds(values - cell_mate_means, excesses))
    min_thresholds = np.maximum(upper - lower, 0 if std is None else _SPIKE_SCORE * std)
    return np.asarray(np.abs(excesses) > np.maximum(thresholds, min_thresholds))


def _get_tail_thresholds(residuals: Array, deviations: Array) -> Array:
    """Return, for each of `deviations`, the magnitude beyond which the tail of `residuals` on its side ends.

    The tail is extrapolated from the ratio of two quantiles, so a skewed field keeps its large values. Zeros
    do not count, so a rare detection among equal readings sets its own threshold.
    """
    thresholds = []
    for magnitudes in (-residuals[residuals < 0], residuals[residuals > 0]):
        median, tail = np.quantile(magnitudes, [0.5, _TAIL_QUANTILE]) if len(magnitudes) else (1.0, np.inf)
        with np.errstate(over="ignore"):
            thresholds.append(
                tail
                * max((tail / median / _TAIL_RATIO_UNIT) ** _TAIL_EXPONENT, _SPIKE_SCORE / _NORMAL_TAIL_SCORE)
            )
    return np.where(deviations < 0, *thresholds)


def _find_clusters(spike_counts: Array | Integers, fractions: Array, total_count: int) -> Mask:
    """Return the mask of the groups with more of all `total_count` spikes than chance explains.

    `fractions` has each group's fraction of the readings.
    """
    # The binomial probability of at least that many further spikes in a group that has one.
    probabilities = betainc(
        np.maximum(spike_counts - 1, 1), total_count - spike_counts + 1, fractions.clip(max=1)
    )
    group_counts = total_count - spike_counts + 1  # at most, if all other spikes are apart
    return np.asarray((spike_counts > 1) & (probabilities * group_counts**2 < _MAX_FALSE_CLUSTER_COUNT))


def _compute_group_medians(values: Array, groups: Indices) -> Array:
    """Return the median of `values` for each of the consecutive indices in `groups`."""
    ordered, counts = values[np.lexsort((values, groups))], np.bincount(groups)
    starts = np.cumsum(counts) - counts
    return np.asarray((ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2)
