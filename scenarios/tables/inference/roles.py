"""Inference of the role of each column in a survey."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import BadInput
from ..column_names import (
    have_different_units,
    is_date_name,
    is_height_name,
    is_position_name,
    normalize_name,
    score_time_name,
)
from ..formats.cells import is_missing, is_number, is_numeric_column
from ..formats.table import Table
from ..options import TimeOptions
from ..row_report import ColumnRoles
from .partitioning import find_robot_column
from .positions import ColumnPair, find_matching_position_columns, find_position_columns

_TREND_SAMPLE_COUNT = 500
_MIN_RISING_FRACTION = 0.75  # a temperature rises in half of its steps, and a time in all but a robot's first


@dataclass(frozen=True)
class RoleIndices:
    """The column indices of each role in one table."""

    position_columns: ColumnPair
    z_columns: list[int]  # this and `std_columns` have at most one index each
    std_columns: list[int]
    value_columns: list[int]
    robot_column: int | None

    @property
    def numeric_columns(self) -> list[int]:
        """The indices of the columns to parse, in the order position, z, std, value."""
        return [*self.position_columns, *self.z_columns, *self.std_columns, *self.value_columns]

    def to_column_roles(self, table: Table) -> ColumnRoles:
        """Return the roles with each index replaced by its unique name in `table`."""
        x_name, y_name = map(table.get_unique_name, self.position_columns)
        z_name, std_name = (
            table.get_unique_name(indices[0]) if indices else None
            for indices in (self.z_columns, self.std_columns)
        )
        value_names = list(map(table.get_unique_name, self.value_columns))
        robot_name = None if self.robot_column is None else table.get_unique_name(self.robot_column)
        return ColumnRoles(
            x=x_name,
            y=y_name,
            z=z_name,
            value=value_names if len(value_names) > 1 else value_names[0],
            std=std_name,
            robot=robot_name,
        )


def infer_roles(
    table: Table, requested_roles: ColumnRoles, first_file_roles: ColumnRoles | None, is_single_file: bool
) -> RoleIndices:
    """Return the column indices of `requested_roles` in `table`, inferring those that are unset.

    An additional file follows `first_file_roles`. The robot column is used only if `is_single_file`, since
    otherwise each file is one robot's.
    """
    z_columns, std_columns = (
        [] if name is None else [table.find_column(name)] for name in (requested_roles.z, requested_roles.std)
    )
    value_columns = _find_value_columns(table, (first_file_roles or requested_roles).value_columns)
    time_columns = _match_named_columns(table, requested_roles.time) if requested_roles.time else []
    excluded_columns = [*z_columns, *std_columns, *value_columns, *time_columns]
    _validate_single_roles(table, excluded_columns)
    if first_file_roles is None or all(
        name and table.match_columns(name) for name in (requested_roles.x, requested_roles.y)
    ):
        position_columns = find_position_columns(
            table, requested_roles.x, requested_roles.y, excluded_columns
        )
    else:
        position_columns = find_matching_position_columns(
            table, first_file_roles.x, first_file_roles.y, excluded_columns
        )
    robot_column = find_robot_column(table, requested_roles.robot) if is_single_file else None
    return RoleIndices(
        position_columns,
        z_columns,
        std_columns,
        value_columns or [_infer_value_column(table, [*position_columns, *excluded_columns, robot_column])],
        robot_column,
    )


def find_time_columns(table: Table, options: TimeOptions, used_columns: Collection[int | None]) -> list[int]:
    """Return the index of the time column of `table`, those of a date and a time column, or none.

    `used_columns` have other roles. A table of points need not have the column that `options` names.
    """
    if options.column and (not options.survey_format or _has_time_columns(table, options)):
        columns = _find_value_columns(table, options.column.split(","))
        if len(columns) > 2:
            raise BadInput(f"--time takes one column, or a date and a time, but got {options.column!r:.80}.")
        _validate_single_roles(table, [*columns, *(column for column in columns if column in used_columns)])
        return columns
    scores = {
        column: score
        for column in range(len(table.columns))
        if column not in used_columns
        and (score := score_time_name(table.get_name(column)))
        and (score > 1 or _may_be_time(table, column))
    }
    dates = [column for column in scores if is_date_name(table.get_name(column))]
    times = [column for column in scores if column not in dates]
    if len(times) > 1:
        times = [max(times, key=lambda column: (table.has_distinct_values(column), scores[column]))]
    return dates[:1] + times


def _has_time_columns(table: Table, options: TimeOptions) -> bool:
    """Return whether the points in `table` have the survey's time columns. `T` does not stand in for `t`."""
    assert options.column
    return options.column in table.names or (
        len(options.column) > 1 and bool(_match_named_columns(table, options.column))
    )


def _may_be_time(table: Table, column: int) -> bool:
    """Return whether `column`, which is named `t`, is text or mostly rises, unlike a temperature."""
    if not score_time_name(table.get_name_with_unit(column)):
        return False
    cells = [cell for cell in table.get_head_and_tail(column, _TREND_SAMPLE_COUNT)[1] if not is_missing(cell)]
    if not any(map(is_number, cells)):
        return bool(cells)
    with np.errstate(invalid="ignore"):  # an invalid cell is infinite
        steps = np.diff(table.parse_numeric_columns([column])[:, 0])
    rising_count, falling_count = int((steps > 0).sum()), int((steps < 0).sum())
    return rising_count > _MIN_RISING_FRACTION * (rising_count + falling_count)


def _match_named_columns(table: Table, names: str) -> list[int]:
    """Return the indices of the comma-separated `names` in `table`, or none if one cannot be found."""
    try:
        return _find_value_columns(table, names.split(","))
    except BadInput:
        return []


def _validate_single_roles(table: Table, columns: Sequence[int]) -> None:
    """Raise `BadInput` if an index occurs twice in `columns`."""
    if len(set(columns)) < len(columns):
        raise BadInput(
            f"{table.file}: column {table.get_name(max(columns, key=columns.count))!r} is named twice, "
            "but can have only one role."
        )


def validate_same_units(table: Table, roles: RoleIndices, reference_headers: Sequence[str]) -> None:
    """Raise `BadInput` if a column of `roles` differs in unit from its entry in `reference_headers`."""
    for name, reference_header in zip(
        map(table.get_name_with_unit, roles.numeric_columns), reference_headers, strict=False
    ):
        if have_different_units(name, reference_header):
            raise BadInput(
                f"{table.file}: {name!r} is in another unit than the first file's {reference_header!r}."
            )


def _find_value_columns(table: Table, names: Sequence[str]) -> list[int]:
    """Return the indices of the columns `names` in `table`.

    `names` was split at commas, so adjacent entries that form one column's name are rejoined.
    """
    names_with_commas = {re.sub(" ?, ?", ",", name).casefold(): name for name in table.names if "," in name}
    indices = []
    names = [normalize_name(name) for name in names]
    while names:
        for part_count in range(len(names), 0, -1):
            if joined_name := names_with_commas.get(",".join(names[:part_count]).casefold()):
                break
        indices.append(table.find_column(joined_name if joined_name and part_count > 1 else names[0]))
        del names[:part_count]
    return indices


def _infer_value_column(table: Table, excluded_columns: Collection[int | None]) -> int:
    """Return the only numeric column outside `excluded_columns` that is not a time, an ID or a position.

    Raises `BadInput` unless there is exactly one.
    """
    remaining_columns = [
        column
        for column in range(len(table.columns))
        if column not in (*excluded_columns, find_robot_column(table))
    ]
    numeric_columns = [column for column in remaining_columns if is_numeric_column(table.columns[column])]
    candidates = [
        column
        for column in numeric_columns
        if not (table.is_time_or_index(column) or is_position_name(table.get_name(column)))
    ]
    if len(candidates) > 1:
        candidates = [column for column in candidates if not score_time_name(table.get_name(column))]
    if not len(table.line_numbers):
        raise BadInput(f"{table.file}: there are no rows below the header.")
    if not remaining_columns:
        raise BadInput(f"{table.file}: there is no column of values to map, besides the positions.")
    if len(candidates) != 1:
        column_list = ", ".join(map(table.get_unique_name, (numeric_columns or remaining_columns)[:40]))
        cause = "" if numeric_columns else "no column besides the positions is numeric, so "
        raise BadInput(
            f"{table.file}: {cause}specify the column to map with --value. The columns are: {column_list}."
            + table.header_hint
        )
    return candidates[0]


def report_unused_height_columns(table: Table, roles: RoleIndices) -> None:
    """Add a note to `table` for each varying height column that `roles` does not use."""
    for column, name in enumerate(table.names):
        is_unused_height = column not in roles.numeric_columns and is_height_name(
            name, table.get_name(roles.position_columns[0])
        )
        if (
            is_unused_height
            and is_numeric_column(table.columns[column])
            and table.has_distinct_values(column)
        ):
            table.row_report.add_note(
                f"column {name!r} varies but was not used, so all heights share one map."
                + table.format_option_hint(
                    f"To map in three dimensions, add --z {table.get_unique_name(column)!r}."
                )
            )
