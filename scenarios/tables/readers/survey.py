"""Readers of surveys, which are readings at positions, and of prediction points."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import BadInput
from .. import limits
from ..formats.columns import select_rows
from ..formats.table import Table, read_table
from ..inference.degrees import (
    convert_to_degrees,
    may_be_degrees,
    reject_invalid_lon_lat,
    reject_rows_without_gps_fix,
)
from ..inference.partitioning import Tracks, parse_robot_ids
from ..inference.positions import find_matching_position_columns
from ..inference.roles import RoleIndices, infer_roles, report_unused_height_columns, validate_same_units
from ..inference.row_validation import (
    parse_columns_and_filter_rows,
    parse_columns_strictly,
    reject_invalid_cells,
)
from ..log_formats import LogFormat, get_log_format
from ..options import NO_TIMES, LogOptions, TableOptions, TimeOptions
from ..projection import Projection
from ..row_report import ColumnRoles, InputReport, RejectionReason
from ..source_lines import SourceLines, format_row_location
from .times import TimeReader
lazy from ..robot_logs.join import read_log


class NoReadingsError(BadInput):
    """The table is well-formed, but has no usable row. A growing log may have one later."""


@dataclass(frozen=True)
class Survey:
    """Validated readings at projected positions, with the source of each reading."""

    points: NDArray[np.float64]  # (M, 2), in the plane
    values: NDArray[np.float64]
    z: NDArray[np.float64] | None  # the third coordinate, unprojected
    std: NDArray[np.float64] | None  # each reading's noise standard deviation
    input_report: InputReport
    projection: Projection
    tracks: Tracks
    sources: list[SourceLines]
    value_headers: list[str]  # the names of the value columns, each with any unit from a row of units
    times: NDArray[np.float64] | None = None  # in seconds, as `input_report.time_format` defines them

    @property
    def coordinates(self) -> NDArray[np.float64]:
        """`points`, with any `z` as a third column."""
        return self.points if self.z is None else np.column_stack([self.points, self.z])

    def format_location(self, reading_index: int) -> str:
        """Return the file and line of the reading `reading_index`, such as `rain.csv, line 48`."""
        return format_row_location(self.sources, reading_index)


def read_survey(
    files: Sequence[Path],
    value: Sequence[str],
    x: str | None = None,
    y: str | None = None,
    robot: str | None = None,
    projection: Projection | None = None,
    degrees: bool | None = None,
    z: str | None = None,
    std: str | None = None,
    options: TableOptions | None = None,
    time_options: TimeOptions | None = None,
    log_options: LogOptions | None = None,
) -> Survey:
    """Return the valid readings in `files`. `x`, `y`, `z`, `robot` and `std` are column names.

    In a robot's log they name fields, which `log_options` join with the positions.

    Several `value` columns give their Euclidean norm. If `value` is empty, the only candidate column is used.
    """
    limits.validate_distinct_files(files)
    time_options = time_options or TimeOptions()
    time = None if time_options.is_disabled or time_options.survey_format else time_options.column
    requested_roles = ColumnRoles(x=x, y=y, z=z, value=list(value), std=std, robot=robot, time=time)
    log_formats = list(map(get_log_format, files))
    tables = (
        read_log(file, log_format, requested_roles, options, time_options, log_options or LogOptions())
        if log_format
        else read_table(file, options)
        for file, log_format in zip(files, log_formats, strict=True)
    )
    survey = build_survey(tables, len(files), requested_roles, projection, degrees, time_options)
    if len(files) > 1 and not survey.projection.centre and {LogFormat.ROS, LogFormat.PX4} & set(log_formats):
        survey.input_report.notes.append(
            "The logs' positions are local, and are taken to share one origin. If each robot has its own, "
            "select a GPS topic with --position-topic."
        )
    return survey


def build_survey(
    tables: Iterable[Table],
    table_count: int,
    requested_roles: ColumnRoles,
    projection: Projection | None = None,
    degrees: bool | None = None,
    time_options: TimeOptions = NO_TIMES,
) -> Survey:
    """Return the valid readings of `tables`, which are consumed one at a time to bound memory."""
    if projection is not None:
        degrees = projection.centre is not None
    input_reports: list[InputReport] = []
    reference_headers: list[str] = []
    matrices, sources = [], []
    file_by_is_geographic = {}
    robots = None
    time_reader = TimeReader(time_options)
    for table in tables:
        file = table.file
        roles = infer_roles(
            table,
            requested_roles,
            input_reports[0].columns if input_reports else None,
            is_single_file=table_count == 1,
        )
        reference_headers = reference_headers or list(map(table.get_name_with_unit, roles.numeric_columns))
        validate_same_units(table, roles, reference_headers)
        matrix, is_geographic = _parse_and_validate_rows(table, roles, degrees)
        if roles.robot_column is not None:
            robots = parse_robot_ids(table, roles.robot_column)
        if not roles.z_columns and not input_reports:
            report_unused_height_columns(table, roles)
        input_reports.append(table.row_report.to_input_report(roles.to_column_roles(table)))
        time_reader.add_table(table, [*roles.numeric_columns, roles.robot_column])
        keep_mask = table.row_report.keep_mask
        if keep_mask.any():
            file_by_is_geographic[is_geographic] = file
        matrices.append(select_rows(matrix, keep_mask))
        sources.append(SourceLines.from_report(table.row_report))
        limits.enforce_limit(
            file, sum(map(len, matrices)), limits.MAX_ROW_COUNT, "readings with the files before it"
        )

    input_report = InputReport.merge_reports(input_reports)
    if not file_by_is_geographic:
        file_list = ", ".join(source.file for source in sources)
        raise NoReadingsError(f"{file_list}: no readings: {_describe_missing_readings(input_report)}")
    if len(file_by_is_geographic) > 1:
        raise BadInput(
            f"{file_by_is_geographic[True]} has positions in degrees, "
            f"but {file_by_is_geographic[False]} does not."
        )
    matrix = np.concatenate(matrices) if len(matrices) > 1 else matrices[0]
    xy, components = matrix[:, :2], matrix[:, -len(roles.value_columns) :]
    projection = projection or (
        Projection.from_lon_lat(xy) if True in file_by_is_geographic else Projection()
    )
    if projection.centre and xy[:, 0].max() > 180:
        projection = replace(projection, from_zero=True)
    if len(xy) > 1 and not roles.z_columns and not (xy != xy[0]).any():
        input_report.notes.append(
            f"All {len(xy):,} positions are the same. If the columns are wrong, give --x and --y."
        )
    tracks = Tracks.from_row_counts(list(map(len, matrices)), robots)
    times = time_reader.parse_times(tracks.row_indices)
    input_report.columns.time = times.column
    input_report.time_format = times.time_format
    input_report.notes += times.notes
    return Survey(
        points=projection.to_plane(xy) if projection.centre else np.column_stack(tuple(xy.T)),  # row-major
        values=components[:, 0].copy() if components.shape[1] == 1 else np.linalg.norm(components, axis=1),
        z=matrix[:, 2].copy() if roles.z_columns else None,
        std=matrix[:, 2 + len(roles.z_columns)].copy() if roles.std_columns else None,
        input_report=input_report,
        projection=projection,
        tracks=tracks,
        sources=sources,
        value_headers=reference_headers[-len(roles.value_columns) :],
        times=times.seconds,
    )


def _describe_missing_readings(input_report: InputReport) -> str:
    """Return the reason that `input_report` has no usable rows, without quoting any cell."""
    if not input_report.rows_read:
        return "there are no rows below the header."
    reasons = " ".join(
        str(entry if entry.reason == RejectionReason.NO_NEARBY_FIX else redacted_entry)  # it names a topic
        for entry, redacted_entry in zip(
            input_report.set_aside[:3], input_report.redact_cells().set_aside, strict=False
        )
    )
    return f"all {input_report.rows_read:,} rows lack one that can be used. {reasons}"


def read_points_and_times(
    file: Path,
    x: str | None,
    y: str | None,
    degrees: bool | None,
    z: str | None,
    warnings: list[str] | None,
    time_options: TimeOptions,
) -> tuple[NDArray[np.float64], NDArray[np.float64] | None]:
    """Return the points in `file`, in file order and with any angles in decimal degrees, and any times.

    The shape is (P, 2), or (P, 3) with `z`. A missing position raises `BadInput`, since the output rows must
    align with the input. Rejected lines and notes are appended to `warnings`.
    """
    table = read_table(file)
    z_columns = (
        [] if z is None else [2 if table.header is None and len(table.columns) == 3 else table.find_column(z)]
    )
    position_columns = find_matching_position_columns(table, x, y, z_columns)
    points = parse_columns_strictly(
        table, [*position_columns, *z_columns], parse_angles=may_be_degrees(table, position_columns, degrees)
    )
    keep_mask = table.row_report.keep_mask
    if not keep_mask.any():
        raise BadInput(f"{table.file}: there are no points below the header.")
    if (missing_mask := keep_mask & np.isnan(points).any(axis=1)).any():
        location = table.format_location(int(missing_mask.argmax()))
        raise BadInput(f"{location}: the position is missing. Fill it in or drop the row.")
    convert_to_degrees(table, position_columns, points[:, :2], degrees)
    time_reader = TimeReader(time_options)
    time_reader.add_table(table, [*position_columns, *z_columns])
    times = time_reader.parse_times()
    if warnings is not None:
        warnings += [*table.row_report.messages, *times.notes]
    return np.ascontiguousarray(points[keep_mask]), times.seconds


def _parse_and_validate_rows(
    table: Table, roles: RoleIndices, degrees: bool | None
) -> tuple[NDArray[np.float64], bool]:
    """Return the matrix of `roles.numeric_columns`, and whether the positions are in degrees.

    Invalid rows are rejected in `table.row_report`.
    """
    columns = roles.numeric_columns
    first_value_index = len(columns) - len(roles.value_columns)
    matrix = parse_columns_and_filter_rows(
        table, columns, parse_angles=may_be_degrees(table, roles.position_columns, degrees)
    )
    xy, z_and_std, values = np.split(matrix, [2, first_value_index], axis=1)  # views, modified in place
    reject_invalid_cells(table, roles.position_columns, xy, are_readings=False)
    if is_geographic := convert_to_degrees(table, roles.position_columns, xy, degrees):
        reject_invalid_lon_lat(table, xy)
    reject_rows_without_gps_fix(table, xy, is_geographic)
    reject_invalid_cells(table, roles.value_columns, values, are_readings=True)
    reject_invalid_cells(table, roles.z_columns + roles.std_columns, z_and_std, are_readings=False)
    if roles.std_columns and (invalid_mask := table.row_report.keep_mask & (z_and_std[:, -1] <= 0)).any():
        row_index = int(invalid_mask.argmax())
        cause = f"a reading's noise must be positive, not {z_and_std[row_index, -1]:g}."
        table.row_report.reject_malformed(
            table.line_numbers[row_index],
            f", column {table.get_name(roles.std_columns[0])!r}: {cause}",
            invalid_mask,
        )
    return matrix, is_geographic
