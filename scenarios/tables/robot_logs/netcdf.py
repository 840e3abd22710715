"""The reader of NetCDF files by the CF conventions, whose chapter 9 defines points and trajectories."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
lazy import netCDF4

from ...errors import format_truncated_list
from ...extras import import_extra
from ..column_names import (
    TIME_UNITS_BY_WORD,
)
from ..time_text import NANOSECONDS_PER_UNIT
from .cf_variables import SINCE_PATTERN, CfVariable, RowLayout
from .log import Field, Log, PositionSource, Series, Topic, Vector

_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_STRUCTURE_ATTRIBUTES = ("cf_role", "sample_dimension", "instance_dimension", "grid_mapping_name")


class NetcdfLog(Log):
    """A NetCDF file, as one unnamed topic whose fields are its variables.

    There is a row per element of the variable to map. Other variables are broadcast to it. One that has
    times of its own, such as a slower GPS, is read as a further topic.
    """

    row_label = "element"
    has_fix_status = False
    has_robots = True
    _time_name: str | None = None

    def _read_topics(self, exit_stack: ExitStack) -> dict[str, Topic]:
        import_extra("netCDF4", f"{self.file}: NetCDF")
        # An absolute path is never taken for a URL.
        dataset = exit_stack.enter_context(netCDF4.Dataset(self.file.absolute()))
        dataset.set_auto_chartostring(False)
        # The library reads zeros beyond the end of a file in the classic format.
        expected_size = _compute_classic_size(dataset) if dataset.data_model.startswith("NETCDF3") else 0
        if (missing_size := expected_size - self.file.stat().st_size) > 0:
            raise self.create_error(f"the file is truncated: at least {missing_size:,} bytes are missing.")
        variables = [CfVariable(name, source, self) for name, source in _walk_variables(dataset)]
        self._variables = {variable.name: variable for variable in variables if variable.is_numeric}
        self._get_layout = cache(lambda name: RowLayout(self._variables[name], variables))
        exit_stack.callback(self._get_layout.cache_clear)  # its index arrays are in a reference cycle
        return {"": Topic(0, list(self._variables))} if self._variables else {}

    def _find_coordinate(
        self, value_name: str, score: Callable[[CfVariable], int], option: str, must_broadcast: bool = True
    ) -> str | None:
        """Return the variable with the best positive `score` for `value_name`, if there is one.

        A tie raises `BadInput`, which recommends `option`.
        """
        layout, value = self._get_layout(value_name), self._variables[value_name]
        declared_names = [*value.get_attribute("coordinates").split(), *value.source.dimensions]
        ranks = {}
        for name, variable in self._variables.items():
            if (
                name != value_name
                and score(variable)
                and (layout.can_broadcast(variable) or not must_broadcast)
            ):
                source = variable.source
                ranks[name] = (
                    source.name in declared_names,
                    score(variable),
                    source.size,
                    "axis" in source.ncattrs(),
                )
        best_names = [name for name, rank in ranks.items() if rank == max(ranks.values())]
        if len(best_names) > 1:
            raise self.create_error(
                f"{format_truncated_list(best_names)} could each be a coordinate of {value_name}. "
                f"Select one with {option}."
            )
        return best_names[0] if best_names else None

    def list_position_sources(self, value: Field) -> list[PositionSource]:
        for must_broadcast, is_geographic in product((True, False), repeat=2):
            scores = (partial(CfVariable.score_position, axis=k, is_geographic=is_geographic) for k in (0, 1))
            x, y = (
                self._find_coordinate(value.name, score, "--x and --y", must_broadcast) for score in scores
            )
            if x and y:
                return [PositionSource("", (x, y), (x, y), is_geographic)]
        raise self.create_error(
            "found no longitude and latitude, or x and y. Name them with --x and --y. "
            f"The variables are: {format_truncated_list(list(self._variables), 40)}."
        )

    def assign_topic(self, field: Field, value: Field) -> Field:
        is_aligned = self._get_layout(value.name).can_broadcast(self._variables[field.name])
        return field if is_aligned else Field(field.name, field.name)

    def list_value_fields(self) -> list[Field]:
        return [
            Field("", name)
            for name, variable in self._variables.items()
            if variable.source.dimensions not in ((), (variable.source.name,))
            and not any(map(variable.get_attribute, _STRUCTURE_ATTRIBUTES))
            and not variable.score_time()
            and not any(variable.score_position(axis, kind) for axis in (0, 1) for kind in (True, False))
        ]

    def select_time_field(self, name: str) -> bool:
        self._time_name = name if name in self._variables else None
        return self._time_name is not None

    def read_series(self, fields_by_topic: Mapping[str, Sequence[str]]) -> dict[str, Series]:
        has_topics = len(fields_by_topic) > 1
        series_by_topic = {}
        for topic, names in fields_by_topic.items():
            time_name = self._time_name
            if (
                time_name
                and has_topics
                and not self._get_layout(names[0]).can_broadcast(self._variables[time_name])
            ):
                time_name = None  # it is another topic's
            if (self.needs_times or has_topics) and not time_name:
                time_name = self._find_coordinate(names[0], CfVariable.score_time, "--time")
            series_by_topic[topic] = series = self._read_variables(names, time_name)
            value_series = series_by_topic[""]
            if topic and (
                series.times is None
                or value_series.times is None
                or series.robot_labels not in ((), value_series.robot_labels)
            ):
                raise self._get_layout(fields_by_topic[""][0]).create_dimension_error(self._variables[topic])
        self._report_unused_heights(fields_by_topic[""])
        return series_by_topic

    def _read_variables(self, names: Sequence[str], time_name: str | None) -> Series:
        """Return the variables `names` and the times in `time_name`, broadcast to the first of `names`."""
        layout = self._get_layout(names[0])
        fields = {name: layout.read_rows(self._variables[name]) for name in names}
        series = Series(fields, None, units={name: self._variables[name].unit for name in names})
        if time_name:
            self._convert_times(series, time_name, layout.read_rows(self._variables[time_name]))
        # Features of unequal length are padded with elements that lack coordinates and data (CF 9.6).
        vectors = fields.values() if series.times is None else [fields[names[0]], series.times]
        rows = np.flatnonzero(~np.logical_and.reduce(list(map(np.isnan, vectors))))
        if padding_count := len(fields[names[0]]) - len(rows):
            self.row_report.add_note(
                f"{names[0]} has {padding_count:,} elements of padding, without coordinates or data."
            )
            series.fields = {name: values[rows] for name, values in fields.items()}
            series.times = None if series.times is None else series.times[rows]
        series.row_numbers = rows + 1
        if robots := layout.find_robots():
            series.robots, series.robot_labels = robots[0][rows], robots[1]
        return series

    def _report_unused_heights(self, used_names: Sequence[str]) -> None:
        """Add a note for each varying vertical coordinate of `used_names[0]` that is not in `used_names`."""
        for name, variable in self._variables.items():
            is_vertical = variable.get_attribute("axis") == "Z" or variable.get_attribute("positive")
            if (
                is_vertical
                and name not in used_names
                and self._get_layout(used_names[0]).can_broadcast(variable)
            ):
                heights = variable.read_numbers()
                heights = heights[np.isfinite(heights)]
                if len(heights) and np.ptp(heights):
                    self.row_report.add_note(
                        f"{name!r} varies but was not used. To map in three dimensions, add --z {name}."
                    )

    def _convert_times(self, series: Series, name: str, numbers: Vector) -> None:
        """Set the times of `series` to `numbers` of the variable `name`, in seconds if it has units."""
        if np.isnan(numbers).all():
            self.row_report.add_note(f"variable {name!r} holds no times.")
            return
        word, *origins = SINCE_PATTERN.split(self._variables[name].get_attribute("units"), maxsplit=1)
        unit = TIME_UNITS_BY_WORD.get(word.strip().lower())
        if not unit:
            series.times, series.time_unit = numbers, ""
            return
        series.times = numbers * (NANOSECONDS_PER_UNIT[unit] / 1e9)
        calendar = self._variables[name].get_attribute("calendar").lower() or "standard"
        if not (origin := "".join(origins)):
            return
        try:
            dates: Any = netCDF4.num2date([0], f"seconds since {origin}", calendar)
            series.times += float(np.ravel(netCDF4.date2num(dates, "seconds since 1970-01-01", calendar))[0])
        except (ValueError, TypeError) as error:
            raise self.create_error(
                f"the times in {name} have an invalid origin {origin!r}: {error}."
            ) from None
        series.are_dates = calendar in _REAL_CALENDARS
        if not series.are_dates:
            self.row_report.add_note(
                f"the calendar of {name} is {calendar!r}: durations are right, but the dates shown are not."
            )


def _walk_variables(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the variables of `group` and its subgroups, each with its path after `prefix`."""
    for name, variable in group.variables.items():
        yield prefix + name, variable
    for name, subgroup in group.groups.items():
        yield from _walk_variables(subgroup, f"{prefix}{name}/")


def _compute_classic_size(dataset: Any) -> int:
    """Return a lower bound on the size of `dataset` in bytes, by the grammar of the NetCDF classic format."""

    def pad_size(size: int) -> int:
        return size + -size % 4

    def measure_name(name: str) -> int:
        return 4 + pad_size(len(name))

    def measure_attributes(owner: Any) -> int:
        return 8 + sum(
            measure_name(name)
            + 8
            + pad_size(len(value) if isinstance(value, str) else np.asarray(value).nbytes)
            for name, value in owner.__dict__.items()
        )

    size = 24 + measure_attributes(dataset) + sum(measure_name(name) + 4 for name in dataset.dimensions)
    offset_size = 4 if dataset.data_model == "NETCDF3_CLASSIC" else 8
    for name, variable in dataset.variables.items():
        size += measure_name(name) + 12 + 4 * variable.ndim + offset_size + measure_attributes(variable)
    # Each record holds a padded slice of every variable along the unlimited dimension.
    slices = [
        (prod(variable.shape[1:]) * variable.dtype.itemsize, variable.shape[0])
        if variable.ndim and variable.get_dims()[0].isunlimited()
        else (prod(variable.shape) * variable.dtype.itemsize, None)
        for variable in dataset.variables.values()
    ]
    is_packed = sum(count is not None for _, count in slices) == 1
    return size + sum(
        pad_size(slice_size) if count is None else count * (slice_size if is_packed else pad_size(slice_size))
        for slice_size, count in slices
    )
