"""The alignment of time series: the selection of a common clock, and interpolation within short gaps."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .log import Series, Vector

# A larger offset between two clocks is no transport delay. GPS time is 18 s ahead of UTC.
MAX_LATENCY_S = 10.0
_GAP_PERIOD_COUNT = 3.5  # two consecutive messages may be lost, whatever the jitter
_MIN_DEFAULT_GAP_S = 2.0  # a track is about straight for so long, whatever the message rate
# Fewer steps than this show no period: two fixes an hour apart do not locate what lies between them.
_MIN_PERIODIC_STEP_COUNT, _MAX_ASSUMED_PERIOD_S = 4, 10.0
_MAX_HOLD_S = 0.5  # a robot moves about as far as a GPS fix errs


def _compute_latencies(series: Series) -> Vector | None:
    """Return each message's log time minus its stamp, or None if the stamps are unset or constant.

    A message whose own stamp is unset gets the median.
    """
    assert series.times is not None
    if series.stamps is None or not (set_mask := series.stamps > 0).any():
        return None
    if len(set_mask) > 1 and not np.ptp(series.stamps[set_mask]):
        return None
    latencies = series.times - series.stamps
    return np.where(set_mask, latencies, np.median(latencies[set_mask]))


def select_times(
    series_by_topic: Mapping[str, Series], use_stamps: bool | None
) -> tuple[dict[str, Vector], list[str]]:
    """Return the times of each topic on one clock, and the topics whose stamps are on another clock.

    Stamps are preferred, since they exclude transport delays. Unless `use_stamps` decides, a topic's are
    used if all topics' stamps agree, as in a simulation, or if they agree with the logger's clock.
    """
    times = {topic: np.asarray(series.times) for topic, series in series_by_topic.items()}
    latencies = {
        topic: topic_latencies
        for topic, series in series_by_topic.items()
        if use_stamps is not False and (topic_latencies := _compute_latencies(series)) is not None
    }
    first_topic, *other_topics = times

    def is_synchronized(topic: str) -> bool:
        # Compared at equal log times, since a simulated clock runs at another rate.
        order = np.argsort(times[topic], kind="stable")
        offsets = np.interp(times[first_topic], times[topic][order], latencies[topic][order])
        return bool(abs(np.median(offsets - latencies[first_topic])) <= MAX_LATENCY_S)

    are_all_usable = use_stamps or (len(latencies) == len(times) and all(map(is_synchronized, other_topics)))
    rejected_topics = [
        topic
        for topic in latencies
        if not are_all_usable and abs(np.median(latencies[topic])) > MAX_LATENCY_S
    ]
    for topic in latencies.keys() - rejected_topics:
        stamps = np.asarray(series_by_topic[topic].stamps)
        times[topic] = np.where(stamps > 0, stamps, times[topic] - latencies[topic])
    return times, rejected_topics


def _compute_gap_limits(times: Vector, max_gap_s: float | None) -> tuple[float, float]:
    """Return the longest gap to interpolate and the longest time to hold a sample, for a topic's `times`.

    `max_gap_s` overrides the first.
    """
    steps = np.diff(np.sort(times))
    steps = steps[steps > 0]
    period_s = float(np.median(steps)) if len(steps) else _MAX_HOLD_S
    if len(steps) < _MIN_PERIODIC_STEP_COUNT:
        period_s = min(period_s, _MAX_ASSUMED_PERIOD_S)
    gap_s = max_gap_s or max(_GAP_PERIOD_COUNT * period_s, _MIN_DEFAULT_GAP_S)
    return gap_s, min(period_s / 2, gap_s / 2, _MAX_HOLD_S)


def resample_series(
    target: Series,
    source: Series,
    samples: NDArray[np.float64],
    max_gap_s: float | None,
    has_longitudes: bool = False,
) -> tuple[NDArray[np.float64], float]:
    """Return `samples`, a row per message of `source`, at the times of `target`, and the gap limit used.

    Each robot is interpolated along its own track. The limit returned is the least of theirs.
    """
    assert target.times is not None and source.times is not None
    result, gap_limits = np.full((len(target.times), samples.shape[1]), np.nan, order="F"), []
    tracks: Iterable[tuple[Any, Any]] = [(slice(None), slice(None))]
    if target.robots is not None and source.robots is not None:
        tracks = zip(_split_tracks(target), _split_tracks(source), strict=True)
    for rows, source_rows in tracks:
        source_times = source.times[source_rows]
        gap_s, hold_s = _compute_gap_limits(source_times, max_gap_s)
        result[rows] = interpolate_samples(
            target.times[rows], source_times, samples[source_rows], gap_s, hold_s, has_longitudes
        )
        gap_limits.append(gap_s)
    return result, min(gap_limits)


def _split_tracks(series: Series) -> list[NDArray[np.intp]]:
    """Return the message indices of each robot in `series`."""
    assert series.robots is not None
    message_counts = np.bincount(series.robots, minlength=len(series.robot_labels))
    return np.split(np.argsort(series.robots, kind="stable"), np.cumsum(message_counts)[:-1])


def interpolate_samples(
    times: Vector,
    sample_times: Vector,
    samples: NDArray[np.float64],
    max_gap_s: float,
    max_hold_s: float,
    has_longitudes: bool = False,
) -> NDArray[np.float64]:
    """Return the rows of `samples` at `times`. Neither need be sorted, and rows with NaN are no samples.

    Two samples at most `max_gap_s` apart are interpolated linearly. Elsewhere the nearest one within
    `max_hold_s` is used, or else the row is NaN. With `has_longitudes`, the first column wraps around.
    """
    valid_rows = np.flatnonzero(np.isfinite(samples).all(axis=1) & np.isfinite(sample_times))
    if not len(valid_rows):
        return np.full((len(times), samples.shape[1]), np.nan)
    order = valid_rows[np.argsort(sample_times[valid_rows], kind="stable")]
    sample_times, samples = sample_times[order], samples[order]
    # Interval k runs from sample k - 1 to sample k. The first and the last have no length.
    sample_times, samples = np.pad(sample_times, 1, "edge"), np.pad(samples, [(1, 1), (0, 0)], "edge")
    gaps, steps = np.diff(sample_times), np.diff(samples, axis=0)
    intervals = np.searchsorted(sample_times[1:-1], times, "right")
    offsets = times - sample_times[intervals]
    weights = offsets / np.where((gaps > 0) & (gaps <= max_gap_s), gaps, np.nan)[intervals]
    rows = np.flatnonzero(np.isnan(weights))
    lower_distances, upper_distances = np.abs(
        [offsets[rows], sample_times[intervals[rows] + 1] - times[rows]]
    )
    near_mask = np.minimum(lower_distances, upper_distances) <= max_hold_s
    weights[rows] = np.where(near_mask, upper_distances < lower_distances, np.nan)
    if has_longitudes:
        steps[:, 0] -= 360 * np.round(steps[:, 0] / 360)
    result = (steps.T.take(intervals, axis=1) * weights + samples.T.take(intervals, axis=1)).T
    if has_longitudes:
        centre = 180 if samples[:, 0].max() > 180 else 0  # a log keeps its convention
        result[:, 0] -= 360 * np.round((result[:, 0] - centre) / 360)
    return np.asarray(result)
