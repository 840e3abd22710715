"""The count, mean, standard deviation and bounds of a survey's columns, from exact sums alone.

A maximum cannot be masked, so the bounds come from a histogram of the tails. Every result depends only on
the pooled readings, and not on how the agents share them.

A few gross outliers would inflate the values' standard deviation and bounds, and so their quantization step.
The summary can instead describe a window that holds nearly all values. Those outside it are *extremes*.
"""

from dataclasses import dataclass, replace
from math import ceil, ldexp, log2, sqrt

import numpy as np

from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array, Talk
from ...protocols.encoding.integer_codec import Integers
from ...protocols.encoding.integer_sums import BigIntegerSum
from ..learning.maps.binning import Observations
from .budget import MeteredSwarm
from .config import round_significant

NO_READINGS_MESSAGE = "No agent has any readings, so there is nothing to map."
OVERFLOW_MESSAGE = "The readings or their positions are too large: their squares overflow."
MIN_VALUE_STD = 1e-120
"""Its square must survive the division by the squared ratio of a field to its noise, and by a cell count."""
UNDERFLOW_MESSAGE = (
    f"The readings vary by under {MIN_VALUE_STD:g}, so their variances underflow. Use a smaller unit."
)
COUNT_BITS = 30  # a billion readings
_VALUE_BITS, _INITIAL_EXPONENT = 49, -17
"""The first fixed-point window, from 8e-6 to 4e9. It covers ordinary units in one sum."""
_MIN_STD_BITS, _WINDOW_SHIFT_BITS = 10, 24
"""A standard deviation of under 2¹⁰ units moves the window down. 10 + 24 bits leave headroom."""
_MIN_EXPONENT = -1074  # of float64
_TAIL_BINS_PER_OCTAVE = 2  # so that a bound is at most 41% too far from the mean
_ZOOM_BIN_COUNT, _ZOOM_STEP_COUNT = 32, 3  # which narrows a bound to 1e-5 of the extent
_MAX_INITIAL_VALUE = 2.0**26  # to which values are first clipped, so that 4,096 such fit the first window
_MAX_EXTREME_FRACTION = 0.1  # twice the outliers to be survived; a window leaves out fewer readings than this
_WINDOW_MARGIN = 3.0  # on the radius that holds the other readings: at least 5σ for a normal distribution
_MIN_RESOLVED_FRACTION = 0.02  # a tail has then inflated the std by under 2.3, which repays no further search
_MAX_WINDOW_SEARCH_COUNT = 4  # each reduces the standard deviation by up to 20, or by more about 0
_RADII_ABOUT_ZERO = 2.0 ** np.array([*range(-16, 33, 2), 48, 64, 96, 128, 256, 512])
_RADII_ABOUT_MEAN = 2.0 ** np.arange(-6, 3)  # in standard deviations; by Chebyshev the last holds 15 in 16


@dataclass(frozen=True)
class DataSummary:
    """Statistics of the pooled readings. Each array has an entry per axis, and last one for the value."""

    reading_count: int
    mean: Array
    std: Array
    lower: Array
    upper: Array
    has_negative: bool
    zero_fraction: float
    """The fraction of the values that are exactly 0."""
    has_heavy_tail: bool
    """Whether values beyond 2.8 standard deviations make most of the variance, as gross outliers do."""
    has_moderate_tail: bool
    """Whether they make over a third of it, but are no heavy tail. Normal values have a twentieth."""
    typical_std: float | None
    """The geometric mean of the readings' reported noise, if they have any."""
    extreme_count: int = 0
    """An upper bound on the number of values outside `lower` and `upper`. No statistic includes them."""
    max_magnitude: float = 0.0
    """An upper bound on the magnitude of those values."""

    @property
    def has_extremes(self) -> bool:
        return self.extreme_count > 0

    def append_axis(self, other: DataSummary) -> DataSummary:
        """Return this summary with the first axis of `other` as its last axis."""
        mean, std, lower, upper = (
            np.insert(getattr(self, name), -1, getattr(other, name)[0])
            for name in ("mean", "std", "lower", "upper")
        )
        return replace(self, mean=mean, std=std, lower=lower, upper=upper)

    def widen_window(self, values: Array) -> DataSummary:
        """Return this summary with bounds that also hold `values`."""
        lower, upper = min(self.lower[-1], values.min()), max(self.upper[-1], values.max())
        return replace(self, lower=np.append(self.lower[:-1], lower), upper=np.append(self.upper[:-1], upper))


def summarize_data(
    swarm: MeteredSwarm, readings: Observations, separates_extremes: bool = False
) -> Talk[DataSummary]:
    """Return the summary of all members' `readings`, normally in two small sums.

    If `separates_extremes` is true, a heavy tail of the values costs three more, and is left out.
    """
    points, values, reported_std, _ = readings
    check_magnitude(values, points)
    limit = _MAX_INITIAL_VALUE if separates_extremes else np.inf
    table = np.column_stack([points, values.clip(-limit, limit)])
    summary = yield from _summarize_table(swarm, table, reported_std)
    if separates_extremes:
        summary = yield from _separate_extremes(swarm, values, summary)
    if 0 < summary.std[-1] < MIN_VALUE_STD:
        raise Refusal(UNDERFLOW_MESSAGE)
    return summary


def resummarize_values(swarm: MeteredSwarm, values: Array, summary: DataSummary) -> Talk[DataSummary]:
    """Return `summary` with the statistics of all members' revised `values`, without extremes."""
    readings = Observations(np.empty((len(values), 0)), values)
    return _replace_values(summary, (yield from summarize_data(swarm, readings, separates_extremes=True)))


def _replace_values(summary: DataSummary, value_summary: DataSummary) -> DataSummary:
    """Return `summary` with all that concerns the values taken from `value_summary`."""
    mean, std, lower, upper = (
        np.append(getattr(summary, name)[:-1], getattr(value_summary, name)[-1])
        for name in ("mean", "std", "lower", "upper")
    )
    return replace(
        value_summary,
        reading_count=summary.reading_count,
        typical_std=summary.typical_std,
        mean=mean,
        std=std,
        lower=lower,
        upper=upper,
    )


def _separate_extremes(swarm: MeteredSwarm, values: Array, summary: DataSummary) -> Talk[DataSummary]:
    """Return `summary`, which is of the clipped `values`, narrowed to a window without a heavy tail.

    A histogram of the distances from 0 and from the mean gives the window. Outliers of many magnitudes leave
    the mean far from all other readings, and a large offset does that to 0.
    """
    count, is_inside = summary.reading_count, np.ones(len(values), bool)
    is_clipped = max(-summary.lower[-1], summary.upper[-1]) >= _MAX_INITIAL_VALUE
    for _ in range(_MAX_WINDOW_SEARCH_COUNT):
        if not (summary.has_heavy_tail or is_clipped):
            break
        searches = [(0.0, _RADII_ABOUT_ZERO), (float(summary.mean[-1]), summary.std[-1] * _RADII_ABOUT_MEAN)]
        local_counts = [
            np.histogram(np.abs(values[values != centre] - centre), [0, *radii[:-1], np.inf])[0]
            for centre, radii in searches
        ]
        # The mean of clipped values is uninformative.
        counts = yield from swarm.sum_counts(np.concatenate(local_counts[: 2 - is_clipped]), count)
        histograms, windows = np.split(counts, [len(_RADII_ABOUT_ZERO)]), []
        for (centre, radii), histogram in zip(searches[: 2 - is_clipped], histograms, strict=False):
            # Among mostly equal readings, the window must also hold most of the others.
            max_outside_count = min(_MAX_EXTREME_FRACTION * count, histogram.sum() / 2)
            is_sufficient = histogram.sum() - np.cumsum(histogram) <= max_outside_count
            windows.append((_WINDOW_MARGIN * float(radii[is_sufficient.argmax()]), centre))
        radius, centre = min(windows)
        if not is_clipped and centre - radius <= summary.lower[-1] and summary.upper[-1] <= centre + radius:
            break
        is_inside &= np.abs(values - centre) <= radius
        window = yield from _summarize_table(swarm, values[is_inside, None], None, _MIN_RESOLVED_FRACTION)
        previous_extreme_count, is_clipped = summary.extreme_count, False
        summary = replace(
            _replace_values(summary, window),
            extreme_count=count - window.reading_count,
            max_magnitude=float(_RADII_ABOUT_ZERO[np.flatnonzero(histograms[0])[-1]]),
        )
        if summary.extreme_count == previous_extreme_count > 0:
            break
    return summary


def _summarize_table(
    swarm: MeteredSwarm, table: Array, reported_std: Array | None, min_resolved_fraction: float = 1.0
) -> Talk[DataSummary]:
    """Return the summary of all members' rows of `table`, whose last column is the value.

    A tail is not heavy if `min_resolved_fraction` of the values lie between it and one standard deviation.
    """
    columns = [*table.T, *([] if reported_std is None else [np.log(reported_std)])]
    reading_count, means, stds = yield from _sum_moments(swarm, columns)
    mean, std, values = means[: table.shape[1]], stds[: table.shape[1]], table[:, -1]

    # No reading is over √count standard deviations from the mean, and by Chebyshev's inequality few are far.
    bin_count = ceil(_TAIL_BINS_PER_OCTAVE * log2(reading_count) / 2) + 1
    edges = 2 ** (np.arange(bin_count + 1) / _TAIL_BINS_PER_OCTAVE)
    scores = (table - mean) / np.where(std > 0, std, 1)
    local_counts = [np.histogram(sign * column, edges)[0] for sign in (-1, 1) for column in scores.T]
    max_counts = np.tile(np.ceil(reading_count / edges[:-1] ** 2).astype(np.int64), len(local_counts))
    counts = yield from swarm.sum_counts(
        np.append(local_counts, [(values < 0).sum(), (values == 0).sum()]),
        np.append(max_counts, [reading_count] * 2),
    )
    tails = counts[:-2].reshape(2, len(mean), bin_count)
    radii = np.where(tails > 0, edges[1:], 1.0).max(axis=2) * std
    value_counts, is_tail = tails[:, -1].sum(axis=0), edges[:-1] > 2.8
    tail_variance = value_counts @ (is_tail * edges[:-1] * edges[1:]) / reading_count
    is_resolved = value_counts @ ~is_tail >= min_resolved_fraction * reading_count
    has_heavy_tail = bool(tail_variance > 0.5 and not is_resolved)
    return DataSummary(
        reading_count,
        mean,
        std,
        mean - radii[0],
        mean + radii[1],
        has_negative=bool(counts[-2]),
        zero_fraction=float(counts[-1] / reading_count),
        has_heavy_tail=has_heavy_tail,
        has_moderate_tail=bool(tail_variance > 1 / 3 and not has_heavy_tail),
        typical_std=None if reported_std is None else round_significant(np.exp(means[-1])),
    )


def tighten_bounds(swarm: MeteredSwarm, points: Array, summary: DataSummary) -> Talk[DataSummary]:
    """Return `summary` with the bounds of the positions narrowed to the extent of all members' `points`."""
    signed_points = np.hstack([-points, points])
    upper_limits = np.append(-summary.lower[:-1], summary.upper[:-1])
    lower_limits = np.append(-summary.mean[:-1], summary.mean[:-1])
    for _ in range(_ZOOM_STEP_COUNT):
        thresholds = np.linspace(lower_limits, upper_limits, _ZOOM_BIN_COUNT + 1)
        local_counts = [(signed_points > row).sum(axis=0) for row in thresholds[1:-1]]
        counts = yield from swarm.sum_counts(np.ravel(local_counts), summary.reading_count)
        last_bins = np.count_nonzero(counts.reshape(-1, len(lower_limits)), axis=0)
        lower_limits, upper_limits = (
            thresholds[last_bins + end, np.arange(len(lower_limits))] for end in (0, 1)
        )
    lower, upper = np.split(upper_limits, 2)
    return replace(
        summary, lower=np.append(-lower, summary.lower[-1]), upper=np.append(upper, summary.upper[-1])
    )


def _sum_moments(swarm: MeteredSwarm, columns: list[Array]) -> Talk[tuple[int, Array, Array]]:
    """Return the pooled count, and the mean and the standard deviation of each of `columns`.

    The sums are in fixed point. If a column overflows its window or is not resolved, the window moves and
    the sum is repeated.
    """
    centres, exponents = np.zeros(len(columns)), [_INITIAL_EXPONENT] * len(columns)
    means, stds = np.zeros((2, len(columns)))
    pending_columns = list(range(len(columns)))
    while pending_columns:
        local_sums = [len(columns[0])]
        for column_index in pending_columns:
            integers = _to_fixed_point(columns[column_index] - centres[column_index], exponents[column_index])
            local_sums += [
                compute_exact_dot(integers, np.ones_like(integers)),
                compute_exact_dot(integers, integers),
            ]
        widths = [
            COUNT_BITS,
            *[_VALUE_BITS + COUNT_BITS, 2 * _VALUE_BITS + COUNT_BITS] * len(pending_columns),
        ]
        reading_count, *sums = yield from swarm.allreduce(local_sums, BigIntegerSum(widths))
        if not reading_count:
            raise Refusal(NO_READINGS_MESSAGE)
        for column_index, total, square_total in zip(
            list(pending_columns), sums[::2], sums[1::2], strict=True
        ):
            if square_total >> 2 * _VALUE_BITS:
                exponents[column_index] += _WINDOW_SHIFT_BITS
                continue
            std_units = sqrt((reading_count * square_total - total**2) / reading_count**2)
            means[column_index] = centres[column_index] + ldexp(
                total / reading_count, exponents[column_index]
            )
            stds[column_index] = ldexp(std_units, exponents[column_index])
            if square_total and std_units < 2**_MIN_STD_BITS and exponents[column_index] > _MIN_EXPONENT:
                centres[column_index] = means[column_index]
                exponents[column_index] -= _WINDOW_SHIFT_BITS
            else:
                pending_columns.remove(column_index)
    return reading_count, means, stds


def _to_fixed_point(values: Array, exponent: int) -> Integers:
    """Return `values` in units of 2^`exponent`, saturated, and rounded away from 0 so that none vanishes."""
    with np.errstate(over="ignore"):
        magnitudes = np.minimum(np.ceil(np.ldexp(np.abs(values), -exponent)), 2.0**_VALUE_BITS)
    return np.copysign(magnitudes, values).astype(np.int64)


def compute_exact_dot(left: Integers, right: Integers) -> int:
    """Return the dot product of `left` and `right` without overflow, for up to 2³⁰ entries."""
    shifts = range(0, 64, 16)
    left_limbs, right_limbs = (
        [array >> shift if shift == shifts[-1] else array >> shift & 0xFFFF for shift in shifts]
        for array in (left, right)
    )
    return sum(
        int(left_limb @ right_limb) << left_shift + right_shift
        for left_limb, left_shift in zip(left_limbs, shifts, strict=True)
        for right_limb, right_shift in zip(right_limbs, shifts, strict=True)
    )


def check_magnitude(*arrays: Array) -> None:
    """Raise `Refusal` if the sum of squares of any of `arrays` overflows."""
    with np.errstate(over="ignore"):
        if not all(np.isfinite(np.vdot(array, array)) for array in arrays):
            raise Refusal(OVERFLOW_MESSAGE)
