"""Finds where one robot's cells interleave with the others', so that a difference cannot be the field's.

A territory, however thin or winding, is not interleaved. Four layouts are: stations that the others also
visit, cells that are mixed with the others' as if at random, tracks that the others cross, and several lanes
that alternate with the others'.
"""

import numpy as np
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.spatial import Delaunay, KDTree

from ...protocols.core.requests import Array
from ..learning.linalg.gram import Indices
from ..learning.maps.neighbours import compute_collinear_fraction, find_nearest_rows
from ..learning.maps.peaks import Mask

MIN_CELL_COUNT = 3  # for a robot to count as sharing its ground
MAX_CELL_COUNT = 100  # to compare, which determines an offset to a tenth of a cell's error
_MAX_CANDIDATE_COUNT = 400
_RING_COUNT = 8
_SURROUNDED_IMBALANCE, _MAX_IMBALANCE = 0.4, 0.65
"""The relative length of the mean offset to the nearest foreign cells. It is about 0.3 among scattered cells,
and 0.7 or more at the border of a territory."""
_MIN_INTERLEAVED_FRACTION = 0.2  # over 0.5 for random sharing, and under 0.05 for a convex territory
_HULL_SCALE = 0.9  # so that a neighbouring territory stays outside, although positions are quantized
_MIN_AXIS_RATIO = 0.02  # of the longest principal axis, below which the cells are flat along another
_NEAR_COUNT, _FAR_COUNT = 3, 32  # of neighbours: the first ring, and a scale beyond any thin territory
_MAX_SEGREGATION_SCORE = 2.5  # which random sharing exceeds about once in a hundred times
_CROSSING_DISTANCE = 0.5  # of a track's spacing, within which a crossing track has a cell
_MIN_LANE_COUNT, _MIN_LANE_LENGTH, _MIN_LANE_FRACTION = 3, 5, 0.9  # two lanes could be two rivers
_MAX_LANE_ASPECT_RATIO = 0.25  # of five neighbouring cells; scattered ones have about 0.5
_LINK_DISTANCE = 1.5  # in spacings: it links a lane's cells, and not those of two lanes with another between
_INDEPENDENT_DISTANCE = 1.5  # times the distance to the others, beyond which two predictions err separately
_STATION_DISTANCE = 0.1  # in spacings; about one scattered cell in a hundred has another that near
_MAX_GAP_RATIO = 2.5  # the removal of one lane at most doubles the distance to the nearest other lane


def find_interleaved_rows(points: Array, other_points: Array) -> Indices:
    """Return rows of `points` that lie among `other_points`, and far enough apart to be independent evidence.

    There are none unless the interleaving is mutual: the others must also lie among `points`.
    """
    tree = KDTree(points)
    distances, neighbours = KDTree(other_points).query(points, _RING_COUNT)
    local_distances = tree.query(points, [2, 3])[0]
    is_shared = distances[:, 0] < _STATION_DISTANCE * np.minimum(local_distances[:, 0], distances[:, 1])
    if is_shared.mean() >= 0.5:
        return _subsample_rows(np.flatnonzero(is_shared), MAX_CELL_COUNT)
    is_candidate = distances[:, 0] <= local_distances[:, 1]
    if _is_segregated(points, other_points, is_candidate):
        spacing = float(np.median(local_distances[:, 0]))
        if _has_lanes(tree, max(spacing, float(np.median(distances[:, 0])))):
            is_candidate[:] = True
        else:
            crossings = other_points[neighbours[:, 0]]
            local_rings = points[find_nearest_rows(points, crossings, _RING_COUNT // 2)]
            is_candidate = (distances[:, 0] <= _CROSSING_DISTANCE * spacing) & (
                _compute_imbalances(crossings, local_rings) < _SURROUNDED_IMBALANCE
            )
    candidates = _subsample_rows(np.flatnonzero(is_candidate), _MAX_CANDIDATE_COUNT)
    imbalances = _compute_imbalances(points[candidates], other_points[neighbours[candidates]])
    rows = candidates[imbalances < _MAX_IMBALANCE]
    if (
        len(rows) < MIN_CELL_COUNT
        or np.mean(imbalances < _SURROUNDED_IMBALANCE) < _MIN_INTERLEAVED_FRACTION
        or _compute_fraction_in_hull(other_points[neighbours[rows, :_NEAR_COUNT].ravel()], points[candidates])
        < _MIN_INTERLEAVED_FRACTION
    ):
        return rows[:0]
    is_independent = np.ones(len(rows), bool)
    for index, row in enumerate(rows):
        if is_independent[index]:
            later_distances = np.linalg.norm(points[rows[index + 1 :]] - points[row], axis=1)
            is_independent[index + 1 :] &= later_distances > _INDEPENDENT_DISTANCE * distances[row, 0]
    return _subsample_rows(rows[is_independent], MAX_CELL_COUNT)


def find_retest_rows(points: Array, other_points: Array, initial_points: Array) -> Indices:
    """Return the rows of `points` to test against `other_points`, which are what remains of `initial_points`.

    Rows that interleaved with `initial_points` still count if `other_points` are nearly as close to them.
    """
    if len(rows := find_interleaved_rows(points, other_points)):
        return rows
    if not len(rows := find_interleaved_rows(points, initial_points)):
        return rows
    gap, initial_gap = (
        np.median(KDTree(sources).query(points[rows])[0]) for sources in (other_points, initial_points)
    )
    return rows if gap <= _MAX_GAP_RATIO * initial_gap else rows[:0]


def _is_segregated(points: Array, other_points: Array, is_contact: Mask) -> bool:
    """Return whether `points` are mutual nearest neighbours more often than their local fraction explains.

    This is Dixon's test of segregation. It also holds if few are in contact with `other_points`.
    """
    all_points = np.vstack([points, other_points])
    rows = _subsample_rows(np.arange(len(points)), MAX_CELL_COUNT)
    is_local = find_nearest_rows(all_points, points[rows], _FAR_COUNT + 1)[:, 1:] < len(points)
    fractions = is_local.mean(axis=1)
    excess = is_local[:, :_NEAR_COUNT].sum() - _NEAR_COUNT * fractions.sum()
    # Neighbours are mostly mutual, so each pair counts twice.
    variance = 2 * _NEAR_COUNT * (fractions @ (1 - fractions))
    return bool(excess > _MAX_SEGREGATION_SCORE * variance**0.5 or np.mean(is_contact) < 0.5)


def _has_lanes(tree: KDTree, spacing: float) -> bool:
    """Return whether the points of `tree` form several separate lines with steps of about `spacing`."""
    if tree.n < _MIN_LANE_COUNT * _MIN_LANE_LENGTH or tree.m < 2:
        return False
    links = tree.sparse_distance_matrix(tree, _LINK_DISTANCE * spacing, output_type="coo_matrix")
    # The links are symmetric, so the strong components are the same, and they need no transpose.
    lengths = np.bincount(connected_components(links, connection="strong")[1])
    lanes = lengths[lengths >= _MIN_LANE_LENGTH]
    if len(lanes) < _MIN_LANE_COUNT or lanes.sum() < _MIN_LANE_FRACTION * lengths.sum():
        return False
    centres = tree.data[_subsample_rows(np.arange(tree.n), MAX_CELL_COUNT)]
    return compute_collinear_fraction(tree.data, centres, _MIN_LANE_LENGTH, _MAX_LANE_ASPECT_RATIO) >= 0.5


def _compute_imbalances(centres: Array, rings: Array) -> Array:
    """Return the length of the mean offset from each of `centres` to its ring, over their mean length."""
    offsets = rings - centres[:, None]
    lengths = np.maximum(np.linalg.norm(offsets, axis=2).sum(axis=1), np.finfo(float).tiny)
    return np.asarray(np.linalg.norm(offsets.sum(axis=1), axis=1) / lengths)


def _compute_fraction_in_hull(points: Array, vertices: Array) -> float:
    """Return the fraction of `points` that lie well inside the convex hull of `vertices`."""
    points, vertices = points - vertices.mean(axis=0), _HULL_SCALE * (vertices - vertices.mean(axis=0))
    # A survey along a line or in a plane has a hull of fewer dimensions.
    _, lengths, axes = np.linalg.svd(np.vstack([points, vertices]), full_matrices=False)
    axes = axes[lengths > _MIN_AXIS_RATIO * lengths[0]]
    points, vertices = points @ axes.T, vertices @ axes.T
    if not len(axes) or len(vertices) < len(axes) + 2:
        return 0.0
    if len(axes) == 1:
        return float(np.mean((points > vertices.min()) & (points < vertices.max())))
    return float(np.mean(Delaunay(vertices, qhull_options="QJ Qbb").find_simplex(points) >= 0))


def _subsample_rows(rows: Indices, max_count: int) -> Indices:
    """Return at most `max_count` evenly spaced `rows`."""
    return rows[:: max(-(-len(rows) // max_count), 1)]
