"""Saves results. Nothing here overwrites another run."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import astuple

from ...scenarios.config.serialization import map_scenario_files, serialize_scenario, to_toml
from ...scenarios.errors import BadInput
from ...scenarios.files import SURROGATE_PATTERN, open_atomic, write_atomic
from ...scenarios.tables.csv_writer import write_csv
from .figures import TraceRow
from .result import Result

DATA_DIRECTORY_NAME = "data"
"""The subdirectory of a result for input data that has no usable file of its own."""

_OUTPUT_FILE_NAMES = (
    "result.json",
    "estimate.npz",
    "rerun.toml",
    "comparison.json",
    "runs.csv",
    "paper.json",
    "predictions.csv",
    "map.tif",
    "map.nc",
    "edges.csv",
    "trace.csv",
    "report.html",
)


@contextmanager
def create_output_directory(requested_directory: Path | None, name: str) -> Iterator[Path]:
    """Yield the writable `requested_directory`, or a new one under runs/ whose name starts with `name`.

    Raises `BadInput` if it already has results or is not writable. A directory that this created is removed
    if it stays empty.
    """
    is_new = requested_directory is None or not requested_directory.exists()
    try:
        directory = requested_directory or _create_timestamped_directory(name)
        directory.mkdir(parents=True, exist_ok=True)
        if existing_files := [file for file in _OUTPUT_FILE_NAMES if (directory / file).exists()]:
            raise BadInput(
                f"{directory} already holds {existing_files[0]}. Choose another --out: no run is overwritten."
            )
        with tempfile.TemporaryFile(dir=directory):
            pass
    except FileExistsError:
        raise BadInput(
            f"{requested_directory or 'runs'} is a file, but results need a directory. Choose another --out."
        ) from None
    except OSError as error:
        raise BadInput(
            f"Results cannot be written to {requested_directory or 'runs'}: {error.strerror}."
        ) from None
    try:
        yield directory
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def save_result(result: Result, directory: Path) -> None:
    """Write `result` into `directory`, and set `result.folder`.

    If a concurrent run has claimed `directory`, a new subdirectory is used. `result.json` is written last, so
    its presence implies the other files.
    """
    with _reserve_directory(directory) as directory:
        _copy_input_data(result, directory)
        result.folder = directory
        checksums = {"checksums": (result.input and result.input.checksums) or None}
        write_atomic(
            directory / "rerun.toml", to_toml(serialize_scenario(result.settings, directory) | checksums)
        )
    if result.answers:
        with open_atomic(directory / "estimate.npz") as stream:
            np.savez(stream, **result.arrays)  # type: ignore[arg-type]
    if result.trace:
        write_csv(directory / "trace.csv", TraceRow.__struct_fields__, map(astuple, result.trace))
    write_json(directory / "result.json", result.to_dict())


@contextmanager
def _reserve_directory(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a new subdirectory if a concurrent run has claimed it."""
    marker = directory / ".saving"
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        yield _create_timestamped_directory(directory.name, directory)
        return
    try:
        yield (
            _create_timestamped_directory(directory.name, directory)
            if (directory / "rerun.toml").exists()
            else directory
        )
    finally:
        marker.unlink()


def _copy_input_data(result: Result, directory: Path) -> None:
    """Copy the inputs that `rerun.toml` could not name: Python objects, and files with non-UTF-8 names.

    Readings under `privacy.epsilon` get a name, but no copy.
    """
    copies: dict[str, Path] = {}
    survey = result.settings.survey
    private_files = survey.files if survey and result.privacy.epsilon else ()

    def copy_if_needed(file: str) -> str:
        is_temporary = result.scratch is not None and Path(file).is_relative_to(result.scratch.path)
        if not is_temporary and not SURROGATE_PATTERN.search(file):
            return file
        if file not in copies:
            copy_path = (
                directory.absolute() / DATA_DIRECTORY_NAME / SURROGATE_PATTERN.sub("_", Path(file).name)
            )
            copies[file] = (
                copy_path.with_name(f"{len(copies)}-{copy_path.name}")
                if copy_path in copies.values()
                else copy_path
            )
            if file not in private_files:
                copy_path.parent.mkdir(exist_ok=True)
                with open(file, "rb") as source, open_atomic(copies[file]) as stream:
                    shutil.copyfileobj(source, stream)
        return str(copies[file])

    result.settings = map_scenario_files(result.settings, copy_if_needed)


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as JSON, atomically."""
    write_atomic(path, format_json(value))


def format_json(value: Any) -> str:
    """Return `value` as indented JSON that ends in a newline. NaN and infinity raise `ValueError`."""
    return json.dumps(value, indent=1, allow_nan=False) + "\n"


def _create_timestamped_directory(name: str, parent: Path = Path("runs")) -> Path:
    """Create and return a unique directory in `parent`, named by `name` and the current time."""
    parent.mkdir(exist_ok=True)
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        directory = parent / (f"{stem}-{attempt}" if attempt > 1 else stem)
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory
