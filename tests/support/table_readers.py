"""Shorthands for the table readers."""

from swarmsbl.scenarios.tables.options import NO_TIMES
from swarmsbl.scenarios.tables.readers.survey import read_points_and_times


def read_points(file, x=None, y=None, warnings=None):
    """Return the points of `read_points_and_times`, ignoring any time column."""
    return read_points_and_times(file, x, y, None, None, warnings, NO_TIMES)[0]
