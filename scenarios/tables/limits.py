"""Input size limits, and the checks that precede reading a file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import BadInput
from ..files import get_display_path
from .column_names import escape_control_characters
from .log_formats import list_bag_files

MAX_FILE_BYTES = 500_000_000  # also applies to a decompressed workbook
MAX_ROW_COUNT = 10_000_000
MAX_COLUMN_COUNT = 10_000
MAX_CELL_COUNT = 100_000_000
MAX_WORKBOOK_CELL_COUNT = 20_000_000
MAX_LINE_LENGTH = 1_000_000
MAX_MATRIX_BYTES = 2_000_000_000  # all agents' arrays together, as float64
MAX_MAGNITUDE = 1e100  # sums of squares must stay finite


def enforce_limit(location: object, actual_count: int, limit: int, quantity_name: str) -> None:
    """Raise `BadInput`, citing `location` and `quantity_name`, if `actual_count` exceeds `limit`."""
    if actual_count > limit:
        location = get_display_path(location) if isinstance(location, Path) else location
        raise BadInput(f"{location}: {actual_count:,} {quantity_name}, but the limit is {limit:,}.")


def validate_table_size(location: object, row_count: int, column_count: int) -> None:
    """Raise `BadInput`, citing `location`, if `row_count`, `column_count` or their product is too large."""
    enforce_limit(location, column_count, MAX_COLUMN_COUNT, "columns")
    enforce_limit(location, row_count, MAX_ROW_COUNT, "rows")
    enforce_limit(location, row_count * column_count, MAX_CELL_COUNT, "cells")


def validate_distinct_files(files: Sequence[Path]) -> None:
    """Raise `BadInput` if `files` is empty or has a duplicate, whose readings would be counted twice."""
    if not files:
        raise BadInput("No files were given.")
    seen_paths = set()
    for file in files:
        with guard_file_read(file, allow_bag=True):
            resolved_path = file.resolve()
        if resolved_path in seen_paths:
            raise BadInput(f"{file}: this file is given twice.")
        seen_paths.add(resolved_path)


@contextmanager
def guard_file_read(file: Path, allow_bag: bool = False) -> Iterator[None]:
    """Require `file` to be a non-empty regular file, and convert `OSError` in the block to `BadInput`.

    A pipe or a device is rejected because it may never reach its end. With `allow_bag`, `file` may be the
    directory of a ROS 2 bag, whose files are checked instead.
    """
    try:
        for path in (allow_bag and list_bag_files(file)) or [file]:
            if not path.exists():
                raise BadInput(f"{path}: no such file.")
            if not path.is_file():
                raise BadInput(
                    f"{path}: this is a {'directory' if path.is_dir() else 'pipe or device'}, not a file."
                )
            if not path.stat().st_size:
                raise BadInput(f"{path}: the file is empty.")
        yield
    except OSError as error:
        raise BadInput(f"{file}: cannot be read: {error.strerror or error}.") from error


@contextmanager
def convert_parser_errors(file: Path, format_name: str, hint: str = "") -> Iterator[None]:
    """Convert any error of a third-party parser of `file` to `BadInput`, citing `format_name` and `hint`.

    It catches `BaseException`, since each library has different errors and a Rust panic is not an
    `Exception`.
    """
    try:
        yield
    except BadInput, KeyboardInterrupt, GeneratorExit, SystemExit:
        raise
    except BaseException as error:
        message = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        cause = escape_control_characters(message)[:200]
        raise BadInput(f"{file}: this is not a readable {format_name} ({cause}). {hint}".rstrip()) from error
