"""NetCDF variables by the CF conventions: their roles, their values and their alignment with each other."""

import re
import warnings
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import netCDF4

from ...errors import BadInput
from .. import limits
from ..column_names import (
    AXIS_NAME_PAIRS,
    is_degree_name,
    normalize_name,
    score_position_name,
    score_time_name,
)
from .log import Log, Vector

SINCE_PATTERN = re.compile(r"\ssince\s", re.IGNORECASE)  # between a time's unit and its origin
_GEOGRAPHIC_AXES = (("longitude", "degrees?_?e(ast)?"), ("latitude", "degrees?_?n(orth)?"))  # CF 4.1 and 4.2
_ROBOT_ROLES = ("trajectory_id", "timeseries_id")


class CfVariable:
    """netCDF4's variable `source`, whose path in `log` is `name`."""

    def __init__(self, name: str, source: Any, log: Log) -> None:
        self.name, self.source, self.log, self.dimensions = name, source, log, source.get_dims()
        self.is_numeric = isinstance(source.datatype, np.dtype) and source.datatype.kind in "iuf"

    def get_attribute(self, attribute: str) -> str:
        """Return `attribute` as text, or "" if the variable has none."""
        return str(self.source.__dict__.get(attribute, "")).strip()

    @property
    def unit(self) -> str:
        is_angle = self.get_attribute("standard_name") in dict(_GEOGRAPHIC_AXES)
        return self.get_attribute("units") or "degrees" * is_angle

    def score_position(self, axis: int, is_geographic: bool) -> int:
        """Return 2 if the attributes define the variable as `axis`, 1 if its name does, or 0."""
        standard_name, units = (self.get_attribute(key).lower() for key in ("standard_name", "units"))
        if is_geographic:
            if standard_name == _GEOGRAPHIC_AXES[axis][0] or re.fullmatch(_GEOGRAPHIC_AXES[axis][1], units):
                return 2 if standard_name in ("", _GEOGRAPHIC_AXES[axis][0]) else 0
        elif units.startswith("degree"):  # such as the axes about a rotated pole
            return 0
        elif (
            standard_name == f"projection_{'xy'[axis]}_coordinate" or self.get_attribute("axis") == "XY"[axis]
        ):
            return 2
        is_named = any(score_position_name(self.name, pair[axis]) > 1 for pair in AXIS_NAME_PAIRS)
        return int(is_named and is_degree_name(self.name, axis) == is_geographic)

    def score_time(self) -> int:
        """Return how clearly the variable is the time of the readings, or 0 if it is no time."""
        is_declared = self.get_attribute("standard_name") == "time" or self.get_attribute("axis") == "T"
        has_origin = bool(SINCE_PATTERN.search(self.get_attribute("units")))
        return 4 * has_origin + 4 * is_declared + score_time_name(self.name)

    def validate_size(self) -> None:
        """Raise `BadInput` if the variable has more elements than a table may have rows."""
        element_count = prod(self.source.shape)
        limits.enforce_limit(self.log.file, element_count, limits.MAX_ROW_COUNT, "elements in one variable")

    def read_numbers(self) -> NDArray[np.float64]:
        """Return the values, unpacked, with NaN for fill values and those out of valid range."""
        self.validate_size()
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            values = np.ma.asarray(self.source[...])
        for warning in caught_warnings:  # such as a fill value that does not fit the variable's type
            message = normalize_name(str(warning.message)).removeprefix("WARNING: ")
            self.log.row_report.add_note(f"variable {self.name!r}: {message}.")
        # xarray writes a missing time as the least 64-bit integer.
        missing_mask = np.ma.getmaskarray(values) | (values.dtype == np.int64 and values.data == -(2**63))
        numbers = values.data.astype(np.float64, copy=False)
        return np.where(missing_mask, np.nan, numbers) if missing_mask.any() else numbers


class RowLayout:
    """A row for each element of the variable `value`, to which the file's `variables` are broadcast.

    Ragged arrays (CF 9.3.3 and 9.3.4) add the dimension of their trajectories, stations or profiles.
    """

    def __init__(self, value: CfVariable, variables: Iterable[CfVariable]) -> None:
        value.validate_size()
        self._value, self._variables = value, list(variables)
        self._indices = dict(zip(value.dimensions, np.indices(value.source.shape, sparse=True), strict=True))
        """For each dimension, the index of each row along it."""
        self._unassigned_mask = np.zeros(value.source.shape, bool)
        """The rows that belong to no feature."""
        dimensions = list(self._indices)
        for dimension in dimensions:  # it grows, since profiles may belong to trajectories
            for variable in self._variables:
                if not variable.is_numeric or len(variable.dimensions) != 1:
                    continue
                if variable.get_attribute("sample_dimension") == dimension.name:
                    parent, counts = variable.dimensions[0], np.nan_to_num(variable.read_numbers())
                    is_valid = bool(counts.min(initial=0) >= 0 and counts.sum() <= len(dimension))
                    parents = np.searchsorted(np.cumsum(counts), self._indices[dimension], "right")
                elif variable.dimensions[0] == dimension and (
                    key := variable.get_attribute("instance_dimension")
                ):
                    parent = dimension.group().dimensions[key]
                    numbers = variable.read_numbers()[self._indices[dimension]]
                    is_valid = not ((numbers < 0) | (numbers >= len(parent))).any()
                    parents = np.nan_to_num(numbers, nan=len(parent)).astype(np.intp)
                else:
                    continue
                if not is_valid:
                    raise value.log.create_error(
                        f"the ragged array's {variable.name} does not fit its dimensions."
                    )
                if parent not in self._indices:
                    self._unassigned_mask |= parents >= len(parent)
                    self._indices[parent] = np.minimum(parents, len(parent) - 1)
                    dimensions.append(parent)

    def can_broadcast(self, variable: CfVariable) -> bool:
        """Return whether `variable` has one element for each row."""
        return all(dimension in self._indices or len(dimension) == 1 for dimension in variable.dimensions)

    def create_dimension_error(self, variable: CfVariable) -> BadInput:
        """Return the error that `variable` does not have one element for each row."""
        value = self._value
        return variable.log.create_error(
            f"{variable.name} has the dimensions ({', '.join(variable.source.dimensions)}), "
            f"but {value.name} has ({', '.join(value.source.dimensions)})."
        )

    def read_rows(self, variable: CfVariable) -> Vector:
        """Return the element of `variable` for each row."""
        if not self.can_broadcast(variable):
            raise self.create_dimension_error(variable)
        values = variable.read_numbers()
        if variable.dimensions != self._value.dimensions:
            values = values[tuple(self._indices.get(dimension, 0) for dimension in variable.dimensions)]
            values = np.where(self._unassigned_mask, np.nan, values)
        return values.ravel()

    def find_robots(self) -> tuple[NDArray[np.intp], list[str]] | None:
        """Return the index of each row's trajectory or station, and their labels, if there are several."""
        dimension = next((entry for entry in self._indices if entry.name in ("trajectory", "station")), None)
        labels: list[str] = []
        for variable in self._variables:
            is_label = variable.get_attribute("cf_role") in _ROBOT_ROLES
            if is_label and variable.dimensions and variable.dimensions[0] in self._indices:
                dimension = variable.dimensions[0]
                limits.enforce_limit(
                    variable.log.file, prod(variable.source.shape), limits.MAX_CELL_COUNT, "cells"
                )
                cells = np.ma.getdata(variable.source[...])
                if cells.dtype.kind == "S" and cells.ndim == 2:
                    cells = netCDF4.chartostring(cells, encoding="latin-1")
                labels = [normalize_name(str(cell)) for cell in cells]
                break
        if dimension is None or len(dimension) < 2:
            return None
        are_distinct = len({label.casefold() for label in labels if label}) == len(dimension)
        robots = np.broadcast_to(self._indices[dimension], self._unassigned_mask.shape).ravel()
        return robots, labels if are_distinct else list(map(str, range(len(dimension))))
