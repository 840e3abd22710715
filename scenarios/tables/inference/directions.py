"""Detection of a column of angles that wrap around, whose arithmetic mean points the wrong way."""

from math import tau

import numpy as np
from numpy.typing import NDArray
lazy from scipy.spatial import KDTree

from ..column_names import get_angle_period, is_direction_name

type FloatArray = NDArray[np.float64]

_RANGE_TOLERANCE = 0.005  # of the period: π may be written as 3.15
_MAX_SPIKE_FRACTION = 0.05  # of the readings, which a map leaves out and so would hide the wrap
_MIN_SEAM_GAP = 1 / 12  # of the period: angles that leave a smaller gap at the seam go all the way round
_MAX_SAMPLE_SIZE = 5000  # the readings whose neighbours are compared
_NEIGHBOUR_COUNT = 3
_MIN_SEAM_READING_COUNT = 4  # on each side of the seam, so that a few spikes do not count
_MAX_WRAPPED_VARIANCE_RATIO = 0.25  # wrapping leaves 0.5 of the squared differences of uniform noise
_MAX_SEAM_STEP_RATIO = 3.0  # of the other differences between neighbours: more is a real step


def find_period_by_name(name: str, values: FloatArray, is_complete: bool) -> float | None:
    """Return the period of `values` if `name` or its unit denotes an angle, and they wrap around.

    If `is_complete` is false, other agents' readings may lie across the seam, so a direction always counts.
    """
    is_direction = is_direction_name(name)
    period = get_angle_period(name)
    if not (is_direction or period):
        return None
    values = values[_find_non_spikes(values)]
    period = period or (tau if _is_in_range(values, tau) else 360.0)
    if not is_complete:
        return period if is_direction else None
    if not _is_in_range(values, period):
        return None
    seam_gap = period - np.ptp(values)
    max_inner_gap = np.diff(np.sort(values)).max(initial=0)
    return period if seam_gap < max(max_inner_gap, _MIN_SEAM_GAP * period) else None


def find_period_by_values(points: FloatArray, values: FloatArray) -> float | None:
    """Return the period of `values` if they jump by about 360 or 2π between neighbouring `points`."""
    keep_mask = _find_non_spikes(values)
    points, values = points[keep_mask], values[keep_mask]
    period = tau if _is_in_range(values, tau) else 360.0
    if not _is_in_range(values, period) or np.ptp(values) < (1 - _MIN_SEAM_GAP) * period:
        return None
    stride = 1 + len(values) // _MAX_SAMPLE_SIZE
    points, values = points[::stride], values[::stride]
    if len(values) < 2 * _MIN_SEAM_READING_COUNT:
        return None
    points = points / np.where((extent := np.ptp(points, axis=0)) > 0, extent, 1)  # z may have another unit
    neighbours = KDTree(points).query(points, 1 + _NEIGHBOUR_COUNT)[1][:, 1:]
    differences = values[:, None] - values[neighbours]
    wrapped_differences = np.minimum(np.abs(differences), period - np.abs(differences))
    is_jump = np.abs(differences) > period / 2
    side_counts = [(is_jump & (sign * differences > 0)).any(axis=1).sum() for sign in (-1, 1)]
    is_wrapped = (
        min(side_counts) >= _MIN_SEAM_READING_COUNT
        and np.sum(wrapped_differences**2) < _MAX_WRAPPED_VARIANCE_RATIO * np.sum(differences**2)
        and np.median(wrapped_differences[is_jump])
        < _MAX_SEAM_STEP_RATIO * wrapped_differences[~is_jump].mean()
    )
    return period if is_wrapped else None


def _find_non_spikes(values: FloatArray) -> NDArray[np.bool_]:
    """Return the mask that omits the `values` beyond any range of angles, or none if they are many."""
    is_spike = np.abs(values - 90) > 270 + _RANGE_TOLERANCE * 360  # outside −180 to 360
    return np.asarray(~is_spike | (is_spike.sum() > _MAX_SPIKE_FRACTION * len(values)))


def _is_in_range(values: FloatArray, period: float) -> bool:
    """Return whether all `values` lie from 0 to `period`, or all within half of it from 0."""
    max_deviation = (0.5 + _RANGE_TOLERANCE) * period
    return any(np.abs(values - centre).max(initial=0) <= max_deviation for centre in (0, period / 2))
