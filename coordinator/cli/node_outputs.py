"""The files in which `swarmsbl node` keeps its map: `predictions.csv`, and any rasters."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...agents.learning.linalg.gram import Array
from ...agents.live.cell_map import LiveMap
from ...scenarios.errors import BadInput
from ...scenarios.export.crs import check_area_of_use, parse_crs, resolve_crs
from ...scenarios.export.formats import load_formats
from ...scenarios.files import write_atomic
from ...scenarios.fitted_map import FittedMap, parse_thresholds
from ...scenarios.geographic_map import build_live_raster
from ...scenarios.map_extent import MapExtent, find_stray_cells, validate_cell_size
from ...scenarios.tables.csv_writer import write_csv
from ...scenarios.tables.formats.table import read_table
from ...scenarios.tables.inference.roles import find_time_columns
from ...scenarios.tables.options import NO_TIMES, TimeOptions
from ...scenarios.tables.projection import Projection
from ...scenarios.tables.readers.survey import read_points_and_times
from ...scenarios.tables.time_format import TimeFormat
from .stderr import print_warnings

_POSITION_DIGITS = 3  # kept below the leading digit of the grid's spacing
_PREDICTION_DIGITS = 6  # kept below that of the smallest standard deviation, and of a probability


def read_prediction_points(
    file: Path, x: str | None, y: str | None, projection: Projection, time_options: TimeOptions
) -> Array:
    """Return the points of `--at FILE` in the user's coordinates, with any times as a third column."""
    warnings: list[str] = []
    table, optional = read_table(file), replace(time_options, survey_format=TimeFormat("elapsed"))
    columns = [] if time_options.is_disabled else find_time_columns(table, optional, ())
    name = ",".join(map(table.get_unique_name, columns))
    time_options = replace(time_options, column=name, is_required=True) if columns else NO_TIMES
    xy, times = read_points_and_times(file, x, y, projection.centre is not None, None, warnings, time_options)
    print_warnings(warnings)
    try:
        projection.to_plane(xy)
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None
    return xy if times is None else np.column_stack([xy, times])


class NodeOutputs:
    """The writer of a node's map into `directory`. The table is at `points`, or else on the grid."""

    def __init__(
        self,
        directory: Path,
        projection: Projection,
        points: Array | None,
        crs: str | None,
        cell_size: float | None,
        thresholds: Sequence[float],
        format_names: Sequence[str],
    ) -> None:
        """Validate the options, which are those of the command. Raises `BadInput` for an invalid one."""
        validate_cell_size(cell_size)
        if crs is not None:
            if parse_crs(crs).is_geographic and not projection.centre:
                raise BadInput(f"--crs {crs} is in degrees, for which a node needs --centre LON,LAT.")
            resolve_crs(crs, bool(projection.centre))
        self._directory, self._projection, self._points = directory, projection, points
        self._crs, self._cell_size, self._is_crs_checked = crs, cell_size, bool(projection.centre)
        self._thresholds, self._formats = parse_thresholds(thresholds), load_formats(format_names)
        self._write_lock, self._is_closed = threading.Lock(), False

    def write_map(self, live_map: LiveMap, quantity: str | None, log_warning: Callable[[str], None]) -> int:
        """Write the planar `live_map` of `quantity`, and return the files' total size in bytes.

        All are computed before the first is replaced, so a map that fails leaves the previous one's files.
        """
        if (self._points is None or self._formats) and find_stray_cells(live_map).any():
            log_warning(
                "A few readings lie far beyond all others, so the grid of predictions.csv leaves them "
                "out. Are they bad positions?"
            )
        if self._crs and not self._is_crs_checked:
            for warning in check_area_of_use(self._crs, live_map.points):
                log_warning(warning)
            self._is_crs_checked = True
        names, table = self._build_table(live_map)
        raster = None
        if self._formats:
            raster = build_live_raster(
                live_map, self._projection, quantity, self._thresholds, self._cell_size, self._crs
            )
        with self._write_lock:
            if self._is_closed:
                return 0
            contents = {item.file_name: item.encode_raster(raster) for item in self._formats if raster}
            for name, content in contents.items():
                write_atomic(self._directory / name, content)
            write_csv(path := self._directory / "predictions.csv", names, table)
            return path.stat().st_size + sum(map(len, contents.values()))

    def close(self) -> None:
        """Wait for a write in progress, and allow no other."""
        with self._write_lock:
            self._is_closed = True

    def _build_table(self, live_map: LiveMap) -> tuple[list[str], Array]:
        """Return the header and the rows of `predictions.csv`. A grid's are rounded, to save bytes."""
        if (xy := self._points) is None:
            extent = MapExtent.from_live_map(live_map, self._projection).add_margin(0)
            ticks = extent.build_grid_ticks(self._cell_size)
            spacing = float(min(np.ptp(axis) / len(axis) for axis in ticks))
            xy = _round_to_scale(extent.expand_ticks(ticks), spacing, _POSITION_DIGITS)
        layers = FittedMap(live_map.predictor, live_map.posterior).predict_layers(
            self._projection.to_plane(xy[:, :2]),
            xy[:, 2] if xy.shape[1] > 2 else None,
            self._thresholds or None,
        )
        if self._points is None:
            scales = dict.fromkeys(("mean", "std", "field_std"), float(layers["std"].min()))
            layers = {
                name: _round_to_scale(values, scales.get(name, 1.0), _PREDICTION_DIGITS)
                for name, values in layers.items()
            }
        return [*("x", "y", "time")[: xy.shape[1]], *layers], np.column_stack([xy, *layers.values()])


def _round_to_scale(values: Array, scale: float, digit_count: int) -> Array:
    """Return `values` rounded to `digit_count` digits below the leading digit of `scale`."""
    if not 1e-100 < scale < math.inf:
        return values
    return np.round(values, digit_count - math.floor(math.log10(scale)))
