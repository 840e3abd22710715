"""Decoding of times that are written as numbers, and inference of their unit."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from .time_text import NANOSECONDS_PER_UNIT, InvalidTimeError, convert_to_seconds, parse_time_text

CLOCK_DIGITS = "hhmmss"  # as in NMEA
CALENDAR_DIGITS = "yyyymmdd"  # optionally followed by hh, hhmm or hhmmss
_MIN_EPOCH_S, _MAX_EPOCH_S = 3.2e8, 4.1e9  # 1980 to 2100: under a factor of 1,000, so one unit at most fits
# Integers that rise by this much per reading may be ticks since boot: milliseconds at 10 Hz, or, among
# numbers as large as Unix times, microseconds at 2 kHz.
_MIN_TICK_STEP, _MIN_EPOCH_TICK_STEP = 100, 500
_MIN_DISTINCT_SECOND_COUNT = 20  # so many two-digit endings are all below 60 with a probability under 1e-4


def decode_numbers(numbers: NDArray[np.float64], unit: str | None) -> NDArray[np.float64]:
    """Return `numbers` of `unit` in seconds, or unchanged if it is None. An invalid number becomes NaN."""
    numbers = np.where(np.abs(numbers) < 1e20, numbers, np.nan)  # beyond 64-bit counters
    if unit == CLOCK_DIGITS:
        hours, minutes, seconds = numbers // 10_000, numbers // 100 % 100, numbers % 100
        is_valid = (numbers >= 0) & (hours < 24) & (minutes < 60) & (seconds < 60)
        return np.where(is_valid, 3600 * hours + 60 * minutes + seconds, np.nan)
    if unit == CALENDAR_DIGITS:
        return _decode_calendar_digits(numbers)
    return numbers if unit is None else convert_to_seconds(numbers, unit)


def _decode_calendar_digits(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return numbers such as 20240517 and 20240517143000 in Unix seconds, with NaN for an invalid one."""
    padded = numbers * np.select([numbers < 1e8, numbers < 1e10, numbers < 1e12], [1e6, 1e4, 1e2], 1)
    is_valid = (padded >= 1900e10) & (padded < 2100e10) & ((numbers >= 1e12) | (numbers % 1 == 0))
    dates, inverse = np.unique(np.where(is_valid, padded // 1e6, 0), return_inverse=True)
    midnights = np.full(len(dates), np.nan)
    for index, date in enumerate(dates.tolist()):
        with suppress(InvalidTimeError):
            midnights[index] = parse_time_text(f"{date:.0f}").local_seconds
    return np.asarray(midnights[inverse] + decode_numbers(padded % 1e6, CLOCK_DIGITS))


def is_unix_time(seconds: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return a mask of the `seconds` that are as large as the Unix time of a measurement."""
    return (seconds >= _MIN_EPOCH_S) & (seconds < _MAX_EPOCH_S)


def find_epoch_unit(numbers: NDArray[np.float64]) -> str | None:
    """Return the unit in which the median of `numbers` is a Unix time, if there is one."""
    median = np.median(numbers, keepdims=True)
    return next(
        (unit for unit in ("s", "ms", "us", "ns") if is_unix_time(convert_to_seconds(median, unit))[0]), None
    )


def may_be_ticks(columns: Sequence[NDArray[np.float64]], unit: str = "s") -> bool:
    """Return whether the steps of `columns`, one per file, suggest a finer unit than `unit`."""
    if any((column % 1).any() for column in columns):
        return False
    steps = np.concatenate([np.diff(np.unique(column)) for column in columns])
    step_s = (
        float(np.quantile(steps, 0.5, method="lower")) * NANOSECONDS_PER_UNIT[unit] / 1e9 if len(steps) else 0
    )
    is_minute_multiple = step_s % 60 == 0 and step_s % 1000 != 0  # a timer's period is a round decimal
    is_epoch = find_epoch_unit(np.concatenate(columns)) == unit
    return step_s >= (_MIN_EPOCH_TICK_STEP if is_epoch else _MIN_TICK_STEP) and not is_minute_multiple


def infer_time_unit(columns: Sequence[NDArray[np.float64]], is_absolute: bool) -> str | None:
    """Return the unit that the finite numbers in `columns`, one per file, prove, or None.

    `is_absolute` says that the column's name, such as `utc`, rules out a time since boot.
    """
    numbers = np.concatenate(columns)
    if _are_all_valid(numbers, CALENDAR_DIGITS):
        return CALENDAR_DIGITS
    if unit := find_epoch_unit(numbers):
        return unit if is_absolute or not may_be_ticks(columns, unit) else None
    has_hours = numbers.max() > 2400  # otherwise they may be hhmm
    if _are_all_valid(numbers, CLOCK_DIGITS) and (
        (is_absolute and has_hours) or _has_base_60_carries(np.unique(numbers))
    ):
        return CLOCK_DIGITS
    return None


def _are_all_valid(numbers: NDArray[np.float64], unit: str) -> bool:
    """Return whether all `numbers` can be decoded as `unit`. A sample is tested first, for speed."""
    return all(np.isfinite(decode_numbers(part, unit)).all() for part in (numbers[::1000], numbers))


def _has_base_60_carries(numbers: NDArray[np.float64]) -> bool:
    """Return whether the sorted, distinct `numbers`, which are valid as hhmmss, skip from 59 to 100."""
    steps, decoded_steps = np.diff(numbers), np.diff(decode_numbers(numbers, CLOCK_DIGITS))
    if len(steps) < 5 or numbers[0] // 100 == numbers[-1] // 100:  # too few to be regular, or no carry
        return False
    is_more_regular = 2 * decoded_steps.std() / decoded_steps.mean() < steps.std() / steps.mean() - 1e-6
    # Two bursts of elapsed seconds, such as 0 to 30 and 500 to 530, have no step of under 100 between them.
    carry_steps = steps[np.diff(numbers // 100) > 0]
    has_many_endings = len(np.unique(numbers % 100 // 1)) >= _MIN_DISTINCT_SECOND_COUNT
    return bool(is_more_regular or (has_many_endings and np.median(carry_steps) < 60))
