"""Fields stored as NumPy files: a raster, or the values that a saved run sampled from a function."""

import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import spsolve

from ..agents.learning.statistics import validate_array
from ..protocols.core.requests import Array
from .errors import BadInput
from .fields import KnownField, Region, build_raster_field
from .files import get_display_path
from .tables.limits import MAX_FILE_BYTES, enforce_limit


def save_raster(path: Path, heights: ArrayLike) -> None:
    """Validate the 2-D array `heights`, and write it to the .npz file `path`."""
    np.savez(path, raster=_validate_raster(heights, "A raster"))


def save_function_samples(
    path: Path, points: Array, values: Array, times: ArrayLike | None, region: Region
) -> None:
    """Write a function's `values` at `points` and any `times`, and its `region`, to the .npz file `path`."""
    time_arrays: dict[str, Any] = {} if times is None else {"function_times": times}
    np.savez(path, function_points=points, function_values=values, region=np.array(region), **time_arrays)


def read_numpy_field(file: Path, region: Region | None) -> KnownField | None:
    """Return the field in `file`, over `region` if set, or None if it has no raster or function samples."""
    try:
        if file.suffix.lower() == ".npy":
            enforce_limit(f"field.file: {file}", file.stat().st_size, MAX_FILE_BYTES, "bytes")
            return build_field_from_rows(np.load(file, mmap_mode="r", allow_pickle=False), region, str(file))
        if file.suffix.lower() != ".npz":
            return None
        with np.load(file, allow_pickle=False) as arrays:
            byte_count = sum(member.file_size for member in arrays.zip.infolist())
            enforce_limit(f"field.file: {file}", byte_count, MAX_FILE_BYTES, "bytes")
            if "raster" in arrays:
                return build_field_from_rows(arrays["raster"], region, str(file))
            return (
                _build_recorded_field(get_display_path(file), arrays, region)
                if "function_points" in arrays
                else None
            )
    except BadInput:
        raise
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(
            f"field.file: {file} does not contain complete numeric NumPy arrays: {error}."
        ) from None


def build_field_from_rows(rows: ArrayLike, region: Region | None, source_name: str) -> KnownField:
    """Return the field of the raster `rows`, with NaN cells interpolated. Errors cite `source_name`.

    `rows[i, j]` lies at x = j and y = i, unless `region` rescales the raster.
    """
    heights = _validate_raster(rows, source_name).T
    x_count, y_count = heights.shape
    return build_raster_field(fill_gaps(heights), region or ((0, x_count - 1), (0, y_count - 1)))


def fill_gaps(raster: Array) -> Array:
    """Return `raster` with each NaN set to the mean of its neighbours.

    This is harmonic (Laplace) interpolation, which cannot overshoot.
    """
    heights = raster.flatten()
    if (nan_mask := np.isnan(heights)).any():
        differences = (sparse.eye(n - 1, n, 1) - sparse.eye(n - 1, n) for n in raster.shape[::-1])
        laplacian = sparse.kronsum(*(difference.T @ difference for difference in differences), format="csr")[
            nan_mask
        ]
        heights[nan_mask] = spsolve(
            laplacian[:, nan_mask].tocsc(), -laplacian[:, ~nan_mask] @ heights[~nan_mask]
        )
    return heights.reshape(raster.shape)


def _validate_raster(rows: ArrayLike, source_name: str) -> Array:
    """Return `rows` as a 2-D float array with NaN for masked cells. Errors cite `source_name`."""
    try:
        heights = np.ma.filled(np.ma.asarray(rows).astype(float, casting="same_kind"), np.nan)
    except TypeError, ValueError:
        raise BadInput(f"{source_name} must contain real numbers, in rows of equal length.") from None
    if heights.ndim != 2 or min(heights.shape) < 2:
        raise BadInput(
            f"{source_name} must have at least 2 rows and 2 columns, but has shape {heights.shape}."
        )
    if np.isinf(heights).any() or np.isnan(heights).all():
        raise BadInput(f"{source_name} contains infinity, or only NaN.")
    return np.ascontiguousarray(heights)


def _build_recorded_field(file: Path, arrays: Mapping[str, Any], region: Region | None) -> KnownField:
    """Return a field that looks up the function samples in `arrays`, which were read from `file`.

    Other points raise `BadInput`, since an interpolated value would be mistaken for ground truth.
    """
    sample_points, is_changing = (
        validate_array("points", arrays["function_points"], 2),
        "function_times" in arrays,
    )
    sample_times = validate_array("times", arrays["function_times"], 1) if is_changing else 0.0
    sorted_keys, first_indices = np.unique(_to_sort_keys(sample_points, sample_times), return_index=True)
    all_values = validate_array("values", arrays["function_values"], 1)
    values = all_values.reshape(len(sample_points))[first_indices]

    def look_up_values(points: Array, time: float) -> Array:
        keys = _to_sort_keys(points, time)
        indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
        if (sorted_keys[indices] != keys).any():
            raise BadInput(
                f"field.file: {file} has a function's values only where its own run used them, and this run "
                "reads elsewhere. Keep the seed and the sizes, or give the function again."
            )
        return np.asarray(values[indices])

    (west, east), (south, north) = region or arrays["region"].tolist()
    function = look_up_values if is_changing else partial(look_up_values, time=0.0)
    return KnownField(((west, east), (south, north)), function, lasting=False)


def _to_sort_keys(points: Array, times: ArrayLike) -> Any:
    """Return the (x, y) rows of `points` at `times` as byte strings, which NumPy can sort."""
    rows = np.column_stack([points, np.broadcast_to(times, len(points))]) + 0.0  # turns −0 into 0
    return np.ascontiguousarray(rows).view(f"V{3 * rows.itemsize}").ravel()
