"""Tests of the interpolation of positions, and of the selection of a clock."""

import numpy as np
import pytest

from swarmsbl.scenarios.tables.robot_logs.interpolation import (
    interpolate_samples,
    resample_series,
    select_times,
)
from swarmsbl.scenarios.tables.robot_logs.log import Series


def interpolate_by_search(time, fixes, max_gap_s, max_hold_s):
    """Return the position at `time` from the `(time, x, y)` tuples `fixes`, by the documented rule."""
    before = max((fix for fix in fixes if fix[0] <= time), default=None)
    after = min((fix for fix in fixes if fix[0] > time), default=None)
    if before and after and after[0] - before[0] <= max_gap_s:
        return [np.interp(time, [before[0], after[0]], [before[axis], after[axis]]) for axis in (1, 2)]
    nearest = min(fixes, key=lambda fix: abs(fix[0] - time), default=None)
    return nearest[1:] if nearest and abs(nearest[0] - time) <= max_hold_s else [np.nan, np.nan]


@pytest.mark.parametrize("lowest_longitude", [-180, 0])
def test_random_tracks_across_wraparound_match_search(lowest_longitude):
    outcome_counts = np.zeros(2, int)
    for seed in range(150):
        rng = np.random.default_rng(seed)
        fix_times = np.cumsum(rng.choice([0.2, 1, 6], rng.integers(30)) * rng.uniform(0.9, 1.1))
        track = np.cumsum(rng.normal(0, 0.01, (len(fix_times), 2)), axis=0) + np.array([lowest_longitude, 60])
        track[rng.random(len(track)) < 0.2, rng.integers(2)] = np.nan
        times = rng.permutation([*rng.uniform(-2, fix_times.max(initial=0) + 2, 40), *fix_times[:5]])
        limits = rng.uniform(0.5, 8), rng.uniform(0, 0.5)
        fixes = [tuple(row) for row in np.column_stack([fix_times, track]) if np.isfinite(row).all()]
        expected = np.array([interpolate_by_search(time, fixes, *limits) for time in times])

        track[:, 0] = (track[:, 0] - lowest_longitude) % 360 + lowest_longitude
        order = rng.permutation(len(track))
        actual = interpolate_samples(times, fix_times[order], track[order], *limits, has_longitudes=True)
        assert not (np.abs(actual[:, 0] - lowest_longitude - 180) > 180).any()
        actual[:, 0] -= 360 * np.round((actual[:, 0] - lowest_longitude) / 360)
        np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0, err_msg=f"seed {seed}")
        outcome_counts += np.bincount(np.isnan(expected[:, 0]), minlength=2)
    assert outcome_counts.min() > 1000


@pytest.mark.parametrize(
    ("fix_times", "max_gap_s", "expected_gap_s"),
    [
        (np.arange(50) / 10, None, 2),
        (np.arange(50.0).repeat(3), None, 3.5),
        (1800 * np.arange(50.0), None, 6300),
        (np.array([0, 3600.0]), None, 35),
        (np.arange(50.0), 20, 20),
    ],
)
def test_gap_limit_follows_message_rate(fix_times, max_gap_s, expected_gap_s):
    _, gap_s = resample_series(Series({}, np.ones(1)), Series({}, fix_times), fix_times[:, None], max_gap_s)
    assert gap_s == pytest.approx(expected_gap_s)


LOG_TIMES = 1.7e9 + np.arange(1000.0)
SIMULATED_TIMES = 5 + np.arange(1000) / 4


@pytest.mark.parametrize(
    ("stamps", "use_stamps", "expected_times", "expected_rejected"),
    [
        ((LOG_TIMES - 3, LOG_TIMES - 0.1), None, (LOG_TIMES - 3, LOG_TIMES - 0.1), []),
        ((LOG_TIMES - 3, LOG_TIMES - 0.1), False, (LOG_TIMES, LOG_TIMES), []),
        ((0 * LOG_TIMES, LOG_TIMES - 0.1), None, (LOG_TIMES, LOG_TIMES - 0.1), []),
        ((LOG_TIMES[[0] * 1000], None), None, (LOG_TIMES, LOG_TIMES), []),
        ((np.where(LOG_TIMES % 7, LOG_TIMES - 3, 0), None), None, (LOG_TIMES - 3, LOG_TIMES), []),
        ((SIMULATED_TIMES, SIMULATED_TIMES), None, (SIMULATED_TIMES, SIMULATED_TIMES), []),
        ((None, SIMULATED_TIMES), None, (LOG_TIMES, LOG_TIMES), ["gps"]),
        ((LOG_TIMES - 1, LOG_TIMES + 18), None, (LOG_TIMES - 1, LOG_TIMES), ["gps"]),
        ((LOG_TIMES - 40, LOG_TIMES), True, (LOG_TIMES - 40, LOG_TIMES), []),
    ],
)
def test_stamps_are_used_only_on_common_clock(stamps, use_stamps, expected_times, expected_rejected):
    series = {"sonar": Series({}, LOG_TIMES, stamps[0]), "gps": Series({}, LOG_TIMES, stamps[1])}
    times, rejected_topics = select_times(series, use_stamps)
    np.testing.assert_array_equal(list(times.values()), expected_times)
    assert rejected_topics == expected_rejected
