"""The reader of a linear model's data: arrays Phi and y in one .npz file per agent."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import BadInput
from ...files import get_display_path
from .. import limits
from ..formats.npz_archive import load_array, open_archive, read_array_header

_FORMAT_HINT = "Write it with numpy.savez(file, Phi=Phi, y=y), or for the true weights with weights=w."


def read_matrices(files: Sequence[Path]) -> list[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    """Return (Phi, y) for each of `files`. All declared shapes are validated before any array is loaded."""
    limits.validate_distinct_files(files)
    shapes = [_read_design_shape(file) for file in files]
    total_bytes = 0
    for file, (row_count, column_count) in zip(files, shapes, strict=True):
        if column_count != shapes[0][1]:
            raise _create_error(
                file,
                f"Phi has {column_count} columns, but in {get_display_path(files[0])} it has {shapes[0][1]}.",
            )
        total_bytes += 8 * row_count * (column_count + 1)
        limits.enforce_limit(
            file, total_bytes, limits.MAX_MATRIX_BYTES, "bytes of arrays with the files before it"
        )
    return [(_load_finite_array(file, "Phi"), _load_finite_array(file, "y").reshape(-1)) for file in files]


def read_weights(file: Path) -> NDArray[np.float64]:
    """Return the vector `weights` in `file`."""
    shape = _read_array_shape(file, "weights")
    if not shape or math.prod(shape) != max(shape):
        raise _create_error(file, f"weights has shape {shape}, but must have one value per column of Phi.")
    return _load_finite_array(file, "weights").reshape(-1)


def _create_error(file: Path, cause: str) -> BadInput:
    return BadInput(f"{get_display_path(file)}: {cause}")


def _read_design_shape(file: Path) -> tuple[int, int]:
    """Return the shape of Phi in `file`, after validating it against the shape of y."""
    phi_shape, y_shape = _read_array_shape(file, "Phi"), _read_array_shape(file, "y")
    if len(phi_shape) != 2 or phi_shape[0] < 0 or phi_shape[1] < 1:
        raise _create_error(
            file, f"Phi has shape {phi_shape}, but must have a row per reading and a column per basis."
        )
    if y_shape not in ((phi_shape[0],), (phi_shape[0], 1), (1, phi_shape[0])):
        raise _create_error(
            file, f"y has shape {y_shape}, but Phi has {phi_shape[0]} rows and y needs one value for each."
        )
    limits.enforce_limit(file, phi_shape[1], limits.MAX_COLUMN_COUNT, "columns in Phi")
    return phi_shape[0], phi_shape[1]


def _read_array_shape(file: Path, array_name: str) -> tuple[int, ...]:
    """Return the declared shape of `array_name` in `file`, after validating its dtype and size."""
    with open_archive(file, _FORMAT_HINT) as archive:
        if f"{array_name}.npy" not in archive.namelist():
            array_names = (
                ", ".join(member.removesuffix(".npy") for member in archive.namelist()[:20]) or "nothing"
            )
            raise _create_error(file, f"there is no array {array_name!r}. The file holds: {array_names}.")
        shape, dtype = read_array_header(archive, array_name)
    if dtype.kind not in "fiub":
        type_description = {"c": "complex numbers", "O": "Python objects", "U": "text", "S": "text"}.get(
            dtype.kind, dtype
        )
        raise _create_error(file, f"{array_name} holds {type_description}, but must hold real numbers.")
    limits.enforce_limit(file, 8 * math.prod(shape), limits.MAX_MATRIX_BYTES, f"bytes in {array_name}")
    return shape


def _load_finite_array(file: Path, array_name: str) -> NDArray[np.float64]:
    """Return `array_name` in `file` as float64, rejecting NaN and values beyond `MAX_MAGNITUDE`."""
    with open_archive(file, _FORMAT_HINT) as archive, np.errstate(all="ignore"):
        array = np.ascontiguousarray(load_array(archive, array_name), dtype=np.float64)
    if array.size and not -limits.MAX_MAGNITUDE <= array.min() <= array.max() <= limits.MAX_MAGNITUDE:
        index = np.unravel_index((np.abs(array) <= limits.MAX_MAGNITUDE).argmin(), array.shape)
        raise _create_error(
            file,
            f"{array_name}[{', '.join(map(str, index))}] "
            f"is {'NaN' if np.isnan(array[index]) else array[index]}, "
            f"but every value must be finite and within ±{limits.MAX_MAGNITUDE:g}.",
        )
    return array
