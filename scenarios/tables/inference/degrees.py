"""Detection of geographic coordinates, and their conversion to decimal degrees."""

import re

import numpy as np
from numpy.typing import NDArray

from ...errors import BadInput
from ..column_names import is_degree_name, is_position_name, is_radian_name, split_words
from ..formats.columns import iter_chunks, select_rows
from ..formats.table import Table
from ..projection import is_valid_lon_lat
from ..row_report import MIN_ROWS_PER_MALFORMED_ROW, RejectionReason
from .positions import ColumnPair

Points = NDArray[np.float64]
_MAX_PROJECTED_COORDINATES_M = (6.1e7, 2.1e7)  # an easting may have a zone prefix, and Mercator reaches 2e7
_MAX_LOCAL_COORDINATE_M = 1e5  # a robot may start at a local origin, but not at UTM's
_PLANAR_COORDINATES_HINT = "If they are not degrees, add --set survey.degrees=false."


def may_be_degrees(table: Table, position_columns: ColumnPair, configured_degrees: bool | None) -> bool:
    """Return `configured_degrees` if set, else whether both columns' names, units or cells imply degrees."""
    if configured_degrees is not None:
        return configured_degrees
    return all(
        is_degree_name(table.get_name_with_unit(column), axis)
        or any("°" in cell for cell in table.get_head_and_tail(column, 3)[1])
        for axis, column in enumerate(position_columns)
    )


def convert_to_degrees(
    table: Table, position_columns: ColumnPair, xy: Points, configured_degrees: bool | None
) -> bool:
    """Return whether the retained rows of `xy` are geographic, and if so convert `xy` to degrees in place.

    Radians, degrees × 1e7, NMEA's ddmm.mmm and hemisphere columns are detected. `configured_degrees`
    overrides the detection from the names of `position_columns`.
    """
    x_name, y_name = map(table.get_name, position_columns)
    are_swapped = is_degree_name(x_name, 1) and is_degree_name(y_name, 0) and not is_degree_name(x_name, 0)
    are_degrees = may_be_degrees(table, position_columns, configured_degrees)
    if not (are_degrees or are_swapped):
        return False
    retained_xy = select_rows(xy, table.row_report.keep_mask & ~np.isnan(xy[:, 0]) & ~np.isnan(xy[:, 1]))
    if configured_degrees is None and are_swapped and is_valid_lon_lat(retained_xy[:, ::-1]).any():
        raise BadInput(
            f"{table.file}: x is {x_name!r} and y is {y_name!r}, but x must be the longitude. Swap them."
        )
    if not (len(retained_xy) and are_degrees):
        return False
    _validate_no_minutes_column(table, position_columns, retained_xy)
    nonzero_xy = select_rows(retained_xy, (retained_xy[:, 0] != 0) | (retained_xy[:, 1] != 0))
    format_name = None
    if all(is_radian_name(table.get_name_with_unit(column)) for column in position_columns):
        format_name, xy[:] = "radians", np.degrees(xy)
    elif not len(nonzero_xy) or _is_majority(is_valid_lon_lat(nonzero_xy)):
        pass  # the few rows out of range are errors
    elif _are_degrees_e7(nonzero_xy):
        format_name, xy[:] = "degrees × 1e7", xy / 1e7
    elif _are_nmea_coordinates(nonzero_xy):
        format_name, xy[:] = "NMEA's ddmm.mmm", _convert_nmea_to_degrees(xy)
    elif not configured_degrees:
        table.row_report.add_note(
            f"{x_name!r} and {y_name!r} are out of range for degrees, and were used as a plane."
        )
        return False
    if format_name:
        table.row_report.add_note(
            f"{x_name!r} and {y_name!r} were read as "
            f"{format_name}.{table.format_option_hint(_PLANAR_COORDINATES_HINT)}"
        )
    for axis, column in enumerate(position_columns):
        negative_mask = _find_negative_hemisphere_rows(table, column + 1, ("EW", "NS")[axis])
        xy[negative_mask & (xy[:, axis] > 0), axis] *= -1
    return True


def reject_invalid_lon_lat(table: Table, lon_lat: Points) -> None:
    """Reject as malformed the rows of `table` whose `lon_lat` is out of range."""
    if (invalid_mask := table.row_report.keep_mask & ~is_valid_lon_lat(lon_lat)).any():
        row_index = int(invalid_mask.argmax())
        hint = (
            table.format_option_hint(_PLANAR_COORDINATES_HINT)
            or " If they are not degrees, rename the columns x and y."
        )
        cause = ": ({:g}, {:g}) is not a longitude and latitude. Correct it.".format(*lon_lat[row_index])
        table.row_report.reject_malformed(table.line_numbers[row_index], cause + hint, invalid_mask)


def reject_rows_without_gps_fix(table: Table, xy: Points, are_degrees: bool) -> None:
    """Reject the rows whose `xy` is exactly (0, 0), unless the survey comes near the origin.

    A GPS receiver logs that position while it has no fix.
    """
    origin_mask = (xy[:, 0] == 0) & (xy[:, 1] == 0)
    if not origin_mask.any():
        return
    nonzero_xy = xy[~origin_mask & table.row_report.keep_mask]
    if len(nonzero_xy):
        min_distance, span = np.abs(nonzero_xy).max(axis=1).min(), np.ptp(nonzero_xy, axis=0).max()
        is_far = min_distance > (span if are_degrees else max(10 * span, _MAX_LOCAL_COORDINATE_M))
    else:
        is_far = are_degrees
    if is_far:
        table.row_report.reject_rows(RejectionReason.NO_GPS_FIX, origin_mask)


def _validate_no_minutes_column(table: Table, position_columns: ColumnPair, xy: Points) -> None:
    """Raise `BadInput` if `xy` has integer degrees whose minutes are in the next column of `table`.

    Ignoring the minutes would displace each reading by up to 111 km.
    """
    for column, degrees in zip(position_columns, xy.T, strict=True):
        next_names = table.names[column + 1 : column + 2]
        are_minutes = (
            next_names
            and is_position_name(next_names[0])
            and split_words(next_names[0])[-1] in ("min", "minutes")
        )
        if are_minutes and not (degrees % 1).any():
            raise BadInput(
                f"{table.file}: {table.get_name(column)!r} holds integer degrees, "
                f"and {next_names[0]!r} their minutes. Join them in one column, as in 46 57.3."
            )


def _is_majority(row_mask: NDArray[np.bool_]) -> bool:
    """Return whether more than half of `row_mask` is true."""
    return bool(2 * np.count_nonzero(row_mask) > len(row_mask))


def _are_degrees_e7(xy: Points) -> bool:
    """Return whether most rows of `xy` are integers in units of 1e-7 degrees, as MAVLink and u-blox write."""
    large_mask = (np.abs(xy) > _MAX_PROJECTED_COORDINATES_M).any(axis=1)
    return _is_majority(large_mask & is_valid_lon_lat(xy / 1e7) & (xy == np.rint(xy)).all(axis=1))


def _are_nmea_coordinates(xy: Points) -> bool:
    """Return whether `xy` is in NMEA's ddmm.mmm format.

    In projected coordinates, the last two integer digits would reach 60 in two rows out of five.
    """
    if _is_majority(is_valid_lon_lat(xy[:, ::-1])):  # swapped degrees; as NMEA, all would be near (0, 0)
        return False
    invalid_mask = (np.abs(xy) % 100 > 60).any(axis=1) | (np.abs(xy) > (18_000, 9_000)).any(axis=1)
    return bool(invalid_mask.sum() * MIN_ROWS_PER_MALFORMED_ROW < len(xy)) and bool((xy != np.rint(xy)).any())


def _convert_nmea_to_degrees(xy: Points) -> Points:
    """Return `xy`, in NMEA's ddmm.mmm format, as decimal degrees."""
    degrees, minutes = np.divmod(np.abs(xy), 100)
    decimal_degrees: Points = np.sign(xy) * (degrees + minutes / 60)
    return decimal_degrees


def _find_negative_hemisphere_rows(table: Table, column: int, hemisphere_letters: str) -> NDArray[np.bool_]:
    """Return a mask of the rows whose cell in `column` is the second of `hemisphere_letters`, W or S.

    NMEA writes the sign as a letter in the column after the number. The mask is all false for any other
    column.
    """
    if column < len(table.columns) and not isinstance(cells := table.columns[column], np.ndarray):
        letter_count = sum(
            cell in tuple(hemisphere_letters) for cell in table.get_head_and_tail(column, 100)[1]
        )
        # Any other letter indicates a column of compass points or grades.
        other_letter_match = re.search(
            rf"\0[A-Z](?<![{hemisphere_letters}])\0", next(iter_chunks(cells))[:10_000]
        )
        if letter_count and not other_letter_match:
            return np.array([cell == hemisphere_letters[1] for cell in table.get_cells(column)])
    return np.zeros(len(table.line_numbers), bool)
