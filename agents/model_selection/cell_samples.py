"""Splits the summed cells into one agent's and the other members', as the fault test compares them."""

import numpy as np

from ...protocols.core.requests import Array
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells, sum_by_group
from ..learning.maps.local_kriging import Samples
from .cell_tree import CellTree, LeafSums


def split_samples(tree: CellTree, readings: Observations, cells: Cells) -> tuple[Samples, Samples]:
    """Return the cells of the local `readings` and those of all others, with positions in cell sides.

    `cells` is the last sum of `tree`. The local cells have every reading, whether it is included or not.
    """
    total, local = tree.get_leaf_sums()
    others = LeafSums(total.counts - local.counts, total.weights - local.weights, total.table - local.table)
    points, values = tree.compute_means(others)
    rows = np.flatnonzero(others.weights)
    if readings.std is None:
        local_samples = _average_by_leaf(
            tree, readings.points, np.ones(len(tree.values)), cells.repeat_variance
        )
        variances = np.full(len(rows), cells.repeat_variance)
    else:
        min_std = float(readings.std.min())
        local_samples = _average_by_leaf(tree, readings.points, (min_std / readings.std) ** 2, min_std**2)
        variances = _compute_reported_variances(cells, total, others)
    # A coarse step moves the others' equal readings the same way, so its error does not average out.
    local_variances = local_samples.noise_variances + cells.steps[-1] ** 2 / 12
    return (
        local_samples._replace(noise_variances=local_variances),
        Samples((points[rows] - tree.origin) / tree.units, values[rows], variances / others.counts[rows]),
    )


def _average_by_leaf(tree: CellTree, points: Array, weights: Array, unit_variance: float) -> Samples:
    """Return the weighted means per leaf of the local readings. One of weight 1 has `unit_variance`."""
    groups = np.unique(tree.leaf_indices, return_inverse=True)[1]
    weight_sums = np.bincount(groups, weights)
    table = np.column_stack([(points - tree.origin) / tree.units, tree.values])
    means = sum_by_group(weights[:, None] * table, groups) / weight_sums[:, None]
    return Samples(means[:, :-1], means[:, -1], unit_variance / weight_sums)


def _compute_reported_variances(cells: Cells, total: LeafSums, others: LeafSums) -> Array:
    """Return the typical reported variance of the readings of `others`, in each leaf where they have weight.

    It inverts `Weighting.compute_weights` for their mean weight. `total` is the sum behind `cells`.
    """
    assert cells.weighting
    is_occupied, has_others = total.counts > 0, others.weights > 0
    weight_units = cells.weights / cells.counts * total.counts[is_occupied] / total.weights[is_occupied]
    mean_weights = (
        weight_units[has_others[is_occupied]] * others.weights[has_others] / others.counts[has_others]
    )
    typical, shared = cells.weighting
    return np.asarray(np.maximum((shared**2 + typical**2) / mean_weights - shared**2, 0))
