"""Parsing of dates, times of day and durations that are written as text."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import batched, repeat
from operator import itemgetter, sub
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .column_names import TIME_UNITS_BY_WORD

type TimeKind = Literal["epoch", "elapsed", "clock"]

SECONDS_PER_DAY = 86_400
NANOSECONDS_PER_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
NANOSECONDS_PER_UNIT |= {"min": 60 * 10**9, "h": 3600 * 10**9, "d": SECONDS_PER_DAY * 10**9}
UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_CLOCK_PATTERN = re.compile(
    r"(?i)(?:(?P<prefix>.+?)[t ,_]+)?(?P<hours>\d{1,6}):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>(?:[0-5]\d|60)(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?P<zone>(?:utc|gmt|z)? ?(?:(?P<sign>[-+])(?P<zone_hours>[01]?\d):?(?P<zone_minutes>[0-5]\d)?)?)"
)
_ISO_LOCAL_TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?")
_BATCH_SIZE = 4096  # timestamps, whose arrays fit in the CPU cache
_DURATION_PATTERN = re.compile(r"([-+]?\d{1,20}(?:\.\d+)?) ?([^\W\d]+)")
# Dates with points, as 17.05.2024, are day-first in every locale that uses them.
_ORDER_DEPENDENT_DATE_PATTERN = re.compile(r"(?m)^(\d\d?)[-/](\d\d?)[-/](\d{4}|\d\d)(?!\d)")
_DATE_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %m %d", "%Y %b %d")
_NUMERIC_DATE_FORMATS = {True: ("%d %m %Y", "%d %m %y"), False: ("%m %d %Y", "%m %d %y")}


class InvalidTimeError(ValueError):
    """The time at `index` is invalid. The message is a predicate, to follow the quoted time."""

    def __init__(self, cause: str = "is not a time such as 2024-05-17T14:30:00 or 14:30.", index: int = 0):
        super().__init__(cause)
        self.index = index


class ParsedTime(NamedTuple):
    """One time as it was written."""

    kind: TimeKind
    local_seconds: float  # since 1970, since midnight or since the start, in the time's own zone
    utc_offset_s: int | None = None


def convert_to_seconds(numbers: NDArray[np.float64], unit: str) -> NDArray[np.float64]:
    """Return `numbers` of `unit` in seconds. The factor is an integer, so 1500 ms is exactly 1.5 s."""
    nanoseconds = NANOSECONDS_PER_UNIT[unit]
    return numbers * (nanoseconds // 10**9) if nanoseconds >= 10**9 else numbers / (10**9 // nanoseconds)


def infer_day_first(cells: Iterable[str]) -> bool | None:
    """Return whether dates such as 17/05/2024 in `cells` are day-first, or None if they do not prove it."""
    dates = set(_ORDER_DEPENDENT_DATE_PATTERN.findall("\n".join(cells)))
    if not dates:
        return None
    firsts, seconds, years = (set(map(int, field)) for field in zip(*dates, strict=True))
    if max(years) < 100 and len(firsts) == 1 < len(years):  # 24/05/17 and 24/05/18 may be year-first
        return None
    return True if max(firsts) > 12 else False if max(seconds) > 12 else None


def is_order_dependent(cell: str) -> bool:
    """Return whether `cell` starts with a date that may be day-first or month-first."""
    return bool(_ORDER_DEPENDENT_DATE_PATTERN.match(cell))


def parse_time_text(cell: str, day_first: bool | None = None) -> ParsedTime:
    """Parse a date with any time of day, a time of day, or a duration. Raise `InvalidTimeError` otherwise."""
    if not (match := _CLOCK_PATTERN.fullmatch(cell)):
        if (duration := _DURATION_PATTERN.fullmatch(cell)) and duration[2].casefold() in TIME_UNITS_BY_WORD:
            unit = TIME_UNITS_BY_WORD[duration[2].casefold()]
            return ParsedTime("elapsed", float(duration[1]) * NANOSECONDS_PER_UNIT[unit] / 1e9)
        return _parse_date(cell, day_first)
    hours = int(match["hours"])
    if match["half"]:
        if not 1 <= hours <= 12:
            raise InvalidTimeError
        hours = hours % 12 + 12 * (match["half"].lower() == "pm")
    seconds = 3600 * hours + 60 * int(match["minutes"]) + float((match["seconds"] or "0").replace(",", "."))
    offset = 0 if match["zone"] else None
    if match["sign"]:
        offset = int(f"{match['sign']}60") * (60 * int(match["zone_hours"]) + int(match["zone_minutes"] or 0))
    if seconds > SECONDS_PER_DAY and (match["prefix"] or not match["seconds"]):  # 45:10 may be mm:ss
        raise InvalidTimeError
    if not match["prefix"]:
        return ParsedTime("clock" if seconds <= SECONDS_PER_DAY else "elapsed", seconds, offset)
    if days := re.fullmatch(r"(-?\d{1,9}) days?", match["prefix"]):
        return ParsedTime("elapsed", seconds + SECONDS_PER_DAY * int(days[1]))
    return ParsedTime("epoch", seconds + _parse_date(match["prefix"], day_first).local_seconds, offset)


@lru_cache(4096)  # consecutive rows share their date
def _parse_date(text: str, day_first: bool | None) -> ParsedTime:
    """Parse `text` as any form of ISO 8601, or as a date with a month's name or number."""
    with suppress(ValueError):
        timestamp = datetime.fromisoformat(text)
        offset = timestamp.utcoffset()
        local_seconds = timestamp.replace(tzinfo=UTC).timestamp()
        return ParsedTime("epoch", local_seconds, None if offset is None else int(offset.total_seconds()))
    if not is_order_dependent(text):
        day_first = True
    elif day_first is None:
        raise InvalidTimeError(
            "has an ambiguous order of day, month and year. "
            "Give --set survey.day_first=true or false, or write the dates as 2024-05-17."
        )
    fields = re.sub(r"[-/.,: ]+", " ", text)
    for date_format in _DATE_FORMATS + _NUMERIC_DATE_FORMATS[day_first]:
        with suppress(ValueError):
            return ParsedTime("epoch", datetime.strptime(fields, date_format).replace(tzinfo=UTC).timestamp())
    if is_order_dependent(text):
        raise InvalidTimeError(f"is not a valid date with the {'day' if day_first else 'month'} first.")
    raise InvalidTimeError


def parse_time_texts(
    cells: Sequence[str], is_epoch: bool, day_first: bool | None, utc_offset_s: int
) -> NDArray[np.float64]:
    """Return `cells` in seconds. They must have dates exactly if `is_epoch`.

    A cell without a zone is at `utc_offset_s`, so the result does not depend on the host's time zone.
    """
    with suppress(ValueError, TypeError, IndexError):  # TypeError: only some cells have a zone
        if is_epoch or set(map(itemgetter(2), cells)) == {":"}:
            timestamps = cells if is_epoch else map("1970-01-01T".__add__, cells)
            batches = batched(timestamps, _BATCH_SIZE, strict=False)
            return np.concatenate([_parse_iso_timestamps(batch, utc_offset_s) for batch in batches])
    seconds_by_cell = dict.fromkeys(cells, 0.0)
    for cell in seconds_by_cell:
        try:
            kind, local_seconds, offset = parse_time_text(cell, day_first)
        except InvalidTimeError as error:
            raise InvalidTimeError(str(error), cells.index(cell)) from None
        if (kind == "epoch") != is_epoch:
            cause = f"has {'no' if is_epoch else 'a'} date, unlike the survey's first time."
            raise InvalidTimeError(cause, cells.index(cell))
        seconds_by_cell[cell] = local_seconds - (utc_offset_s if offset is None else offset)
    return np.fromiter(map(seconds_by_cell.__getitem__, cells), float, len(cells))


def _parse_iso_timestamps(cells: Sequence[str], utc_offset_s: int) -> NDArray[np.float64]:
    """Return the ISO 8601 `cells` in Unix seconds. No Python bytecode runs per cell."""
    origin = UNIX_EPOCH
    first_time = datetime.fromisoformat(cells[0].replace(" UTC", "Z"))
    if first_time.tzinfo is None:
        origin = origin.replace(tzinfo=None) + timedelta(seconds=utc_offset_s)
    if match := _ISO_LOCAL_TIME_PATTERN.match(cells[0]):
        # NumPy is five times faster, but ignores zones and accepts words, so it needs cells of one shape.
        texts = np.array(cells, np.bytes_)
        data = texts.view(np.uint8).reshape(len(cells), -1)
        is_digit = (data >= ord("0")) & (data <= ord("9")) & (np.arange(data.shape[1]) < match.end())
        if ((data == data[0]) | (is_digit & is_digit[0])).all():
            times = texts.astype(f"S{match.end()}").astype("datetime64[us]").astype(np.int64)
            return np.asarray((times - times[0] + (first_time - origin) // timedelta(microseconds=1)) / 1e6)
    timestamps = map(datetime.fromisoformat, map(str.replace, cells, repeat(" UTC"), repeat("Z")))
    return np.fromiter(map(timedelta.total_seconds, map(sub, timestamps, repeat(origin))), float, len(cells))
