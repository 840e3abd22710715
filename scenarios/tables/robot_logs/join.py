"""The join of a log's readings with its positions, into a `Table`."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import limits
from ..column_names import normalize_name
from ..formats.columns import CELL_SEPARATOR, Column
from ..formats.table import Table
from ..log_formats import LogFormat
from ..options import LogOptions, TableOptions, TimeOptions
from ..projection import is_valid_lon_lat
from ..row_report import ColumnRoles, RejectionReason
from ..time_numbers import is_unix_time
from .interpolation import MAX_LATENCY_S, resample_series, select_times
from .log import Field, Log, PositionSource, Series
from .netcdf import NetcdfLog
from .ros import RosLog
from .selection import find_field, find_position_source, infer_value_name
from .ulog import Px4Log

_LOG_TYPES: dict[LogFormat, type[Log]] = {
    LogFormat.ROS: RosLog,
    LogFormat.PX4: Px4Log,
    LogFormat.NETCDF: NetcdfLog,
}
# The least value of each status field in a message that has a fix: NavSatStatus, and PX4's GPS and estimator.
_MIN_FIX_STATUS = {"status.status": 0, "fix_type": 2, "xy_valid": 1, "lat_lon_valid": 1}
_TIME_COLUMN, _ROBOT_COLUMN = "time", "robot"


def read_log(
    file: Path,
    log_format: LogFormat,
    roles: ColumnRoles,
    options: TableOptions | None,
    time_options: TimeOptions,
    log_options: LogOptions,
) -> Table:
    """Return a table of the fields `roles` in the log `file`, with a row per message of the first value.

    Fields of other topics, such as the position, are interpolated to each row's time.
    """
    log_type = _LOG_TYPES[log_format]
    with (
        limits.guard_file_read(file, allow_bag=True),
        limits.convert_parser_errors(file, log_format, log_type.repair_hint),
        ExitStack() as exit_stack,
    ):
        log = log_type(file, exit_stack)
        if not log.topics:
            raise log.create_error(f"the {log_format} holds no data.")
        time_name = _select_time_column(log, time_options)
        fields, source = _select_fields(log, roles, log_options.position_topic)
        fields_by_topic = _group_fields(log, fields.values(), source)
        if roles.robot in fields and len(fields_by_topic) > 1:
            raise log.create_error("--robot needs all fields in one topic. Otherwise give one log per robot.")
        series_by_topic = log.read_series(fields_by_topic)
    value_topic = next(iter(series_by_topic))
    _report_corrupt_messages(log, series_by_topic, value_topic)
    _align_clocks(log, series_by_topic, time_name)
    series, positions = series_by_topic[value_topic], series_by_topic[source.topic]
    xy = _locate_readings(log, series, positions, source, log_options.max_fix_gap_s)
    columns: list[tuple[str, str, Column]] = [
        (source.column_names[axis], positions.units.get(source.fields[axis], ""), xy[:, axis])
        for axis in (0, 1)
    ]
    for name, field in fields.items():
        field_series = series_by_topic[field.topic]
        # An infinite value, such as a range beyond the sensor's limits, is no reading.
        samples = field_series.fields[field.name]
        samples = np.where(np.isinf(samples), np.nan, samples)
        if field_series is not series:
            resampled, _ = resample_series(series, field_series, samples[:, None], log_options.max_fix_gap_s)
            samples = resampled[:, 0]
        columns.append((name, field_series.units.get(field.name, ""), samples))
    if series.robots is not None and roles.robot not in fields:
        labels = np.array(series.robot_labels, object)[series.robots]
        columns.append((_ROBOT_COLUMN, "", CELL_SEPARATOR.join(labels)))
    if series.times is not None and not time_options.is_disabled:
        columns.append((time_name, *_build_time_column(log, series, time_options)))
    return Table(
        [normalize_name(name) for name, _, _ in columns],
        [cells for _, _, cells in columns],
        log.row_report,
        options,
        is_typed=True,
        units=[normalize_name(unit) for _, unit, _ in columns],
        position_columns=(0, 1),
    )


def _select_fields(
    log: Log, roles: ColumnRoles, position_topic: str | None
) -> tuple[dict[str, Field], PositionSource]:
    """Return the field of each name in `roles`, the first value's first, and the source of the positions."""
    names = [*(roles.value_columns or [infer_value_name(log)]), *filter(None, [roles.z, roles.std])]
    if roles.robot and not (roles.robot == _ROBOT_COLUMN and log.has_robots):
        names.append(roles.robot)
    value = find_field(log, names[0])
    source = find_position_source(log, value, position_topic, roles.x, roles.y)
    position_field = log.assign_topic(Field(source.topic, source.fields[0]), value)
    fields = {name: log.assign_topic(find_field(log, name), value) for name in names}
    return fields, source._replace(topic=position_field.topic)


def _group_fields(log: Log, fields: Iterable[Field], source: PositionSource) -> dict[str, list[str]]:
    """Return the names of `fields`, of the position in `source` and of its status, by topic and in order."""
    status_names = filter(log.topics[source.topic].has_field, _MIN_FIX_STATUS) if log.has_fix_status else ()
    position_fields = [Field(source.topic, name) for name in (*source.fields, *status_names)]
    fields_by_topic: dict[str, list[str]] = {}
    for topic, name in dict.fromkeys([*fields, *position_fields]):
        fields_by_topic.setdefault(topic, []).append(name)
    return fields_by_topic


def _select_time_column(log: Log, options: TimeOptions) -> str:
    """Select the clock that `options` names in `log`, and return the name of the time column."""
    log.needs_times = not options.is_disabled
    if not options.column or options.is_disabled:
        return _TIME_COLUMN
    if log.select_time_field(options.column):
        return options.column
    if options.survey_format or options.column == _TIME_COLUMN:  # a test file need not have the survey's
        return _TIME_COLUMN
    choices = " or ".join(log.clock_names or ["a numeric variable"])
    raise log.create_error(f"--time must be none or {choices}, not {options.column!r}.")


def _report_corrupt_messages(log: Log, series_by_topic: Mapping[str, Series], value_topic: str) -> None:
    """Number the rows of `value_topic`, and report the messages of each topic that could not be decoded."""
    for topic, series in series_by_topic.items():
        message_count = len(next(iter(series.fields.values())))
        corrupt_mask = np.zeros(message_count, bool) if series.corrupt_mask is None else series.corrupt_mask
        if corrupt_mask.all():
            raise log.create_error(
                f"{topic or 'the variable to map'} has no {log.row_label} that can be read."
            )
        if topic == value_topic:
            row_numbers = (
                np.arange(1, message_count + 1) if series.row_numbers is None else series.row_numbers
            )
            log.row_report.set_line_numbers(row_numbers)
            log.row_report.reject_rows(RejectionReason.CORRUPT, corrupt_mask)
        elif corrupt_mask.any():
            log.row_report.add_note(
                f"{corrupt_mask.sum():,} of the {message_count:,} messages of {topic} are corrupt, "
                "and were not used."
            )


def _align_clocks(log: Log, series_by_topic: Mapping[str, Series], time_name: str) -> None:
    """Put the `times` of all series on one clock, which is `time_name` if `log` has one of that name."""
    if not log.clock_names:
        return
    stamp_name, log_time_name = log.clock_names
    times_by_topic, rejected_topics = select_times(
        series_by_topic, {stamp_name: True, log_time_name: False}.get(time_name)
    )
    for topic, times in times_by_topic.items():
        series_by_topic[topic].times = times
    if rejected_topics:
        log.row_report.add_note(
            f"{stamp_name} of {' and '.join(rejected_topics)} is over {MAX_LATENCY_S:g} s from the other "
            f"clocks, so {log_time_name} was used. If the delay is real, add --time {stamp_name}."
        )


def _locate_readings(
    log: Log, series: Series, positions: Series, source: PositionSource, max_gap_s: float | None
) -> NDArray[np.float64]:
    """Return the position of each message of `series`, from `positions`, and reject those that have none."""
    xy = np.array([positions.fields[name] for name in source.fields]).T
    if positions is series and not log.has_fix_status:
        return xy  # the table's own checks suffice
    fix_mask = np.isfinite(xy).all(axis=1)
    for name in _MIN_FIX_STATUS.keys() & positions.fields.keys():
        fix_mask &= positions.fields[name] >= _MIN_FIX_STATUS[name]
    if source.is_geographic:
        fixes = xy[fix_mask]
        if np.abs(fixes).max(initial=0) > 360 and (fixes == np.rint(fixes)).all():
            xy /= 1e7  # the integer unit of MAVLink, u-blox and older PX4
        fix_mask &= is_valid_lon_lat(xy) & xy.any(axis=1)  # a receiver without a fix reports (0, 0)
    xy[~fix_mask] = np.nan
    if positions is series:
        log.row_report.reject_rows(RejectionReason.NO_GPS_FIX, ~fix_mask)
        return xy
    xy, gap_s = resample_series(series, positions, xy, max_gap_s, source.is_geographic)
    detail = f"as {source.topic} has no valid fix"
    if fix_mask.any():
        detail = (
            f"outside the fixes of {source.topic} or in a gap of over {gap_s:.4g} s (survey.max_fix_gap_s)"
        )
    log.row_report.reject_rows(RejectionReason.NO_NEARBY_FIX, np.isnan(xy[:, 0]), detail)
    return xy


def _build_time_column(log: Log, series: Series, options: TimeOptions) -> tuple[str, Column]:
    """Return the unit and the cells of the time column, and reject the rows whose time is missing."""
    assert series.times is not None
    if series.time_unit and options.unit not in (None, series.time_unit):
        raise log.create_error(f"the file defines the unit of its times. Omit --time-unit {options.unit}.")
    missing_mask = ~np.isfinite(series.times)
    log.row_report.reject_rows(RejectionReason.MISSING, missing_mask, "in time, which --time none would keep")
    if series.are_dates and not (is_unix_time(series.times) | missing_mask).all():
        # As numbers they would be read as elapsed times.
        with np.errstate(invalid="ignore"):
            dates = np.round(series.times * 1e3).astype("datetime64[ms]")
        return "", CELL_SEPARATOR.join(np.datetime_as_string(dates, timezone="UTC").tolist())
    return series.time_unit, series.times
