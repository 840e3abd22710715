"""Access to .npz files that reads array sizes before loading, and never unpickles."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from .. import limits


@contextmanager
def open_archive(file: Path, hint: str) -> Iterator[zipfile.ZipFile]:
    """Yield `file` as a ZIP archive. Errors in the block become `BadInput` with `hint` appended."""
    with (
        limits.guard_file_read(file),
        limits.convert_parser_errors(file, ".npz file", hint),
        zipfile.ZipFile(file) as archive,
    ):
        yield archive


def read_array_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape and dtype of the array `name` in `archive`, without loading it."""
    with archive.open(f"{name}.npy") as stream:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(stream)
    return shape, dtype


def load_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """Return the array `name` in `archive`, with pickles disallowed."""
    with archive.open(f"{name}.npy") as stream:
        return npy.read_array(stream, allow_pickle=False)
