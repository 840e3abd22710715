"""Selects the cells through which a map passes: peaks, rare detections and precise stations."""

from collections.abc import Sequence

import numpy as np

from ...protocols.core.requests import Array
from ..learning.linalg.gram import Indices
from ..learning.maps.anchors import compute_ring_radii
from ..learning.maps.cells import Cells
from ..learning.maps.neighbours import query_nearest
from .config import round_significant

MIN_REPEAT_COUNT = 5  # at a station; fewer may be copies, or agree by chance
_MAX_STATION_NOISE_RATIO = 0.25  # of the fitted noise, which is then mostly the station's own signal


def find_precise_stations(cells: Cells, within_variance: float, noise_std: float) -> Indices:
    """Return the rows of the stations whose means are far more precise than `noise_std` implies."""
    if not cells.are_stations or len(cells.values) < 2:
        return np.empty(0, np.intp)
    max_variance = _MAX_STATION_NOISE_RATIO * (noise_std**2 - within_variance)
    return np.flatnonzero(
        (cells.counts >= MIN_REPEAT_COUNT) & (within_variance / cells.counts < max_variance)
    )


def build_anchors(
    cells: Cells, coordinates: Array, peak_rows: Indices, station_rows: Indices, outlier_rows: Sequence[int]
) -> tuple[tuple[float, ...], ...]:
    """Return `LevelModel.anchors` for those rows of `cells` that are no outliers.

    `coordinates` are the cells' positions on the lattice. A peak reaches to its ring of neighbours, which
    shape it, and a station halfway to the next.
    """
    radii, rows = np.zeros(len(coordinates)), station_rows
    if len(station_rows):
        radii[station_rows] = query_nearest(coordinates, coordinates[station_rows], 2)[0][:, 1] / 2
    if len(peak_rows := np.setdiff1d(peak_rows, outlier_rows)):
        radii[peak_rows], ring_rows = compute_ring_radii(coordinates, peak_rows)
        rows = np.concatenate([rows, peak_rows, ring_rows])
    return tuple(
        (*cells.points[row].tolist(), round_significant(radii[row]), float(cells.values[row]))
        for row in np.setdiff1d(rows, outlier_rows)
    )
