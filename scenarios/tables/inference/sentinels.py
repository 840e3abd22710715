"""Detection of sentinels (no-data codes): conventional values far outside the range of their column."""

import math
import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ..formats.columns import select_rows

_INTEGER_LIMITS = {2.0**bits - offset for bits in (15, 16, 23, 24, 31, 32, 63, 64) for offset in (0, 1)}
_BYTE_LIMITS = {127.0, 128.0, 255.0}
_FLOAT_LIMITS = (1.70141e38, 3.40282e38, 9.96921e36, 1.79769e308)  # Surfer's, float32, netCDF's, float64
_MAX_SENTINELS_PER_END = 4  # at each end of a column
_SAMPLE_SIZE = 1000  # leaves about 2% of a long column to sort
_MIN_DISTINCT_VALUE_COUNT = 5  # fewer values are categories, such as 0 and 255, with no meaningful range

# Thresholds on the distance to the inliers over their range. Weaker evidence requires a larger ratio.
_SMALL_GAP_RATIO = 2
_MEDIUM_GAP_RATIO = 5
_LARGE_GAP_RATIO = 20


class _SentinelEvidence(IntEnum):
    """How strongly a value, by itself, resembles a conventional sentinel."""

    NONE = 0
    WEAK = 1  # sometimes measured, as 99 and 255 are
    STRONG = 2  # hardly ever measured


@dataclass(frozen=True)
class Sentinels:
    """The confirmed and the suspected sentinels of one column."""

    confirmed: list[float]
    suspected: list[float]  # retained as readings, but reported in a note


def detect_sentinels(column: NDArray[np.float64], is_reading: bool) -> Sentinels:
    """Return the sentinels among the smallest and largest values of `column`.

    Repetition counts as evidence only if `is_reading`, since a stationary robot repeats its position exactly.
    """
    column = select_rows(column, np.isfinite(column))
    if not len(column) or not any(
        _classify_sentinel_evidence(extreme) or (is_reading and np.count_nonzero(column == extreme) > 1)
        for extreme in (column.min(), column.max())
    ):
        return Sentinels([], [])
    # Only the tails can be sentinels, so a sample stands in for the rest, which saves sorting it.
    sample = np.unique(column[:: len(column) // _SAMPLE_SIZE + 1])
    middle = sample[2 * _MAX_SENTINELS_PER_END : -2 * _MAX_SENTINELS_PER_END]
    tails = column[(column < middle[0]) | (column > middle[-1])] if len(middle) else column
    values, counts = np.unique(np.concatenate([tails, middle]), return_counts=True)
    repeat_counts = np.where(is_reading & (counts * 2 < len(column)), counts, 1)

    def is_candidate(index: int) -> bool:
        return bool(_classify_sentinel_evidence(values[index]) or repeat_counts[index] > 1)

    # The inliers are values[low_index : high_index + 1], at first without the candidates at both ends.
    low_index, high_index = 0, len(values) - 1
    while low_index < min(high_index, _MAX_SENTINELS_PER_END) and is_candidate(low_index):
        low_index += 1
    while high_index > max(low_index, len(values) - 1 - _MAX_SENTINELS_PER_END) and is_candidate(high_index):
        high_index -= 1
    if low_index == high_index and is_candidate(low_index):
        low_index = high_index = min(
            range(len(values)),
            key=lambda k: (_classify_sentinel_evidence(values.item(k)), abs(values.item(k))),
        )
        if (
            _classify_sentinel_evidence(values[low_index]) == _SentinelEvidence.STRONG
            and values[low_index] <= -999
        ):
            return Sentinels(values.tolist(), [])

    # Extend the inliers to the nearer adjacent value, until both adjacent values are sentinels.
    while True:
        inliers = values[low_index : high_index + 1]
        neighbours = (k for k in (low_index - 1, high_index + 1) if 0 <= k < len(values))
        non_sentinels = [
            k
            for k in neighbours
            if not _is_sentinel(float(values[k]), int(repeat_counts[k]), inliers, is_reading)
        ]
        if not non_sentinels:
            break
        _, nearest_index = min((_compute_gap(float(values[k]), inliers), k) for k in non_sentinels)
        low_index, high_index = min(low_index, nearest_index), max(high_index, nearest_index)

    suspected_sentinels = [
        float(values[k])
        for k, other_inliers in ((low_index, inliers[1:]), (high_index, inliers[:-1]))
        if len(other_inliers) >= _MIN_DISTINCT_VALUE_COUNT
        and (repeat_counts[k] > 2 or _classify_sentinel_evidence(values[k]))
        and _compute_gap(float(values[k]), other_inliers) > float(other_inliers[-1]) - float(other_inliers[0])
    ]
    return Sentinels([*values[:low_index].tolist(), *values[high_index + 1 :].tolist()], suspected_sentinels)


def _compute_gap(value: float, inliers: NDArray[np.float64]) -> float:
    """Return the distance from `value` to the range of the sorted `inliers`."""
    return max(float(inliers[0]) - value, value - float(inliers[-1]))


def _is_sentinel(value: float, repeat_count: int, inliers: NDArray[np.float64], is_reading: bool) -> bool:
    """Return whether `value`, which occurs `repeat_count` times, is a sentinel.

    `inliers` is sorted, and lies entirely on one side of `value`.
    """
    min_inlier, max_inlier = float(inliers[0]), float(inliers[-1])
    gap, inlier_range = _compute_gap(value, inliers), max_inlier - min_inlier
    # A sentinel lies farther from zero than the inliers, unlike 999 hPa among higher pressures.
    evidence = (
        _classify_sentinel_evidence(value) if (value > 0) == (value > max_inlier) else _SentinelEvidence.NONE
    )
    # -999 among rainfalls up to 600 is a sentinel, though their range is nearly as wide as the gap.
    is_dominant = (
        evidence == _SentinelEvidence.STRONG and gap > 0.8 * abs(value) and (is_reading or value <= -999)
    )
    if len(inliers) < _MIN_DISTINCT_VALUE_COUNT:
        return is_dominant and not -999 < value < 9999
    if is_dominant or (evidence and gap > _LARGE_GAP_RATIO * inlier_range):
        return True
    if gap <= abs(value) / 3:  # a near-constant column: 99 is not a sentinel among 97.1 to 97.3
        return False
    # A saturated sensor repeats its limit, and bare ground its zero. Neither changes the readings' sign.
    has_opposite_sign = value < 0 <= min_inlier or max_inlier <= 0 < value
    if (
        repeat_count > 1
        and gap
        > (_MEDIUM_GAP_RATIO if has_opposite_sign and repeat_count > 2 else _LARGE_GAP_RATIO) * inlier_range
    ):
        return True
    if evidence == _SentinelEvidence.WEAK:
        # The long tail of count data may contain a genuine 99.
        are_counts = 0 <= min_inlier < inlier_range and not (inliers % 1).any()
        return gap > _MEDIUM_GAP_RATIO * inlier_range and (repeat_count > 1 or not are_counts)
    return evidence == _SentinelEvidence.STRONG and gap > _SMALL_GAP_RATIO * inlier_range


def _classify_sentinel_evidence(value: float) -> _SentinelEvidence:
    """Return how strongly `value` resembles a sentinel, such as -9999 or the limit of a numeric type."""
    magnitude = abs(float(value))
    digits = f"{magnitude:.6e}".partition("e")[0].replace(".", "").rstrip("0")
    if (
        magnitude in _INTEGER_LIMITS
        or any(math.isclose(magnitude, limit, rel_tol=1e-3) for limit in _FLOAT_LIMITS)
        or value == -999.25  # of well logs
        or (magnitude >= 1e9 and digits == "1")
        or (re.fullmatch("99+", digits) and (magnitude >= 999 or value <= -99))
        # 9999.9 in float32, or with more nines than `digits` keeps.
        or re.match(r"9{3,}\.[09]", str(magnitude))
    ):
        return _SentinelEvidence.STRONG
    is_repdigit = len(set(digits)) == 1 and magnitude < 10 ** len(digits)
    if magnitude in _BYTE_LIMITS or (
        is_repdigit and (magnitude > 100 or value < -10 or (digits[0] == "9" and magnitude > 9))
    ):
        return _SentinelEvidence.WEAK
    return _SentinelEvidence.NONE
