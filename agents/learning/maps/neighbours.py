"""Nearest-neighbour queries."""

import numpy as np
lazy from scipy.spatial import KDTree

from ..linalg.gram import Array, Indices


def query_nearest(sources: Array, points: Array, count: int) -> tuple[Array, Indices]:
    """Return the distances and rows of up to `count` nearest `sources` per point, nearest first."""
    distances, rows = KDTree(sources).query(points, np.arange(1, min(count, len(sources)) + 1))
    return distances, rows


def find_nearest_rows(sources: Array, points: Array, count: int) -> Indices:
    """Return the rows of `query_nearest`."""
    return query_nearest(sources, points, count)[1]


def compute_collinear_fraction(sources: Array, points: Array, count: int, max_aspect_ratio: float) -> float:
    """Return the fraction of `points` whose `count` nearest `sources` are below `max_aspect_ratio`."""
    segments = sources[find_nearest_rows(sources, points, count)]
    lengths = np.linalg.svdvals(segments - segments.mean(axis=1, keepdims=True))
    return float(np.mean(lengths[:, 1] < max_aspect_ratio * lengths[:, 0]))
