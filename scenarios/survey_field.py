"""A survey interpolated as ground truth for simulated sensors, as in the paper's laboratory experiment."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..protocols.core.requests import Array
from .config.schema import FieldSettings
from .errors import BadInput
from .fields import KnownField, Region, interpolate_bilinear
from .files import get_display_path
from .rasters import build_field_from_rows, fill_gaps, read_numpy_field
from .tables.options import NO_TIMES
from .tables.readers.grid import read_grid
from .tables.readers.survey import Survey, read_survey
from .tables.row_report import InputReport

MAX_NODES_PER_SIDE = 80
"""Along the longer side. A finer raster would turn the mismatch between crossing tracks into ground truth."""
MIN_FILLED_FRACTION = 0.1
"""The fraction of a lattice that a masked raster must fill. n scattered readings fill about 1 / n."""


def load_survey_field(settings: FieldSettings) -> tuple[KnownField, InputReport | None]:
    """Return the field in `settings.file`, and its input report if it was read from a table."""
    try:
        modification_times = tuple(Path(file).stat().st_mtime_ns for file in settings.file)
    except OSError as error:
        raise BadInput(f"field.file: {error.filename}: {error.strerror}.") from None
    return _read_field_cached(
        settings.file, settings.value, settings.x, settings.y, settings.region, modification_times
    )


@lru_cache(8)  # a sweep loads the same field for every run
def _read_field_cached(
    files: tuple[str, ...],
    value_columns: tuple[str, ...],
    x: str | None,
    y: str | None,
    region: Region | None,
    _modification_times: object,
) -> tuple[KnownField, InputReport | None]:
    """Return the field in `files` and its input report. `_modification_times` only keys the cache.

    The field is interpolated without any of this package's estimators, so that it favours none.
    """
    source_name = str(get_display_path(Path(files[0])))
    if len(files) == 1 and (field := read_numpy_field(Path(files[0]), region)):
        return field, None
    if len(files) == 1 and not (value_columns or x or y) and (grid := read_grid(Path(files[0]))):
        cells, input_report = grid
        return build_field_from_rows(cells, region, source_name), input_report
    survey = read_survey(list(map(Path, files)), value_columns, x, y, time_options=NO_TIMES)
    lower, upper = survey.points.min(axis=0), survey.points.max(axis=0)
    span = upper - lower
    if span.min() <= 1e-9 * span.max():
        raise BadInput(f"field.file: the readings of {source_name} cover no area, so they make no field.")
    if not survey.values.any():
        raise BadInput(f"field.file: every reading of {source_name} is 0, so field.snr_db has no meaning.")
    (west, south), (east, north) = lower.tolist(), upper.tolist()
    interpolate = _build_lattice_interpolator(survey) or _build_binned_interpolator(survey)
    return KnownField(region or ((west, east), (south, north)), interpolate), survey.input_report


def _build_lattice_interpolator(survey: Survey) -> Callable[[Array], Array] | None:
    """Return a full-resolution bilinear interpolator of `survey`, or None unless it lies on a lattice.

    The lattice is detected in the file's coordinates, before projection.
    """
    unproject = survey.projection.from_plane
    centre = unproject(survey.points.mean(axis=0)[None])[0]

    def compute_offsets(points: Array) -> Array:
        offsets: Array = unproject(points) - centre
        if survey.projection.centre:  # keep longitudes continuous across the antimeridian
            offsets[:, 0] = (offsets[:, 0] + 180) % 360 - 180
        return offsets

    (x_lines, x_indices), (y_lines, y_indices) = map(_find_lattice_lines, compute_offsets(survey.points).T)
    node_count = len(x_lines) * len(y_lines)
    reading_count = len(survey.values)
    has_sparse_lines = 2 * max(len(x_lines), len(y_lines)) > reading_count
    if (
        has_sparse_lines
        or reading_count < MIN_FILLED_FRACTION * node_count
        or len(np.unique(x_indices * len(y_lines) + y_indices)) < reading_count
    ):
        return None
    heights = np.full((len(x_lines), len(y_lines)), np.nan)
    heights[x_indices, y_indices] = survey.values
    heights = fill_gaps(heights)

    def interpolate_values(points: Array) -> Array:
        axes = zip(compute_offsets(points).T, (x_lines, y_lines), strict=True)
        return interpolate_bilinear(
            heights, np.column_stack([np.interp(x, lines, np.arange(len(lines))) for x, lines in axes])
        )

    return interpolate_values


def _find_lattice_lines(coordinates: Array) -> tuple[Array, NDArray[np.intp]]:
    """Return the distinct values of `coordinates`, up to round-off, and each one's index among them."""
    sorted_coordinates = np.sort(coordinates)
    lines = sorted_coordinates[
        np.append(True, np.diff(sorted_coordinates) > 1e-7 * np.ptp(sorted_coordinates))
    ]
    return lines, np.searchsorted(lines, coordinates, "right") - 1


def _build_binned_interpolator(survey: Survey) -> Callable[[Array], Array]:
    """Return a bilinear interpolator of a coarse raster whose nodes average the nearest `survey` readings."""
    lower, span = survey.points.min(axis=0), np.ptp(survey.points, axis=0)
    max_step_count = min(MAX_NODES_PER_SIDE - 1, 2 * len(survey.values) ** 0.5)
    step_counts = np.ceil(max_step_count * (span / span.max())).astype(int)
    cell_size, (x_count, y_count) = span / step_counts, step_counts + 1
    node_indices = np.rint((survey.points - lower) / cell_size).astype(int) @ [y_count, 1]
    counts = np.bincount(node_indices, minlength=x_count * y_count)
    means = np.bincount(node_indices, survey.values, x_count * y_count) / np.where(counts, counts, np.nan)
    heights = fill_gaps(means.reshape(x_count, y_count))
    return lambda points: interpolate_bilinear(heights, (points - lower) / cell_size)
