"""A sweep's directory. `runs.jsonl` is the append-only record, one line per run; `runs.csv` is a view of it.

An incomplete line is ignored, and each run index counts once. So a sweep can be interrupted at any moment.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
lazy import fcntl

import msgspec
import numpy as np

from ....agents.runtime.control_messages import escape_surrogates
from ....scenarios.errors import BadInput, format_suggestion
from ....scenarios.files import open_atomic
from ....scenarios.tables.csv_writer import write_csv
from ...results.figures import Check, Estimate, Load, Timings
from ...results.store import create_output_directory, write_json
from .design import Design, format_value, open_design
from .job import RESULT_TABLES

RunFields = dict[str, Any]

_COLUMNS = [
    "status",
    "error",
    *(
        f"{table}.{name}"
        for table, record in zip(RESULT_TABLES, (Estimate, Check, Load, Timings), strict=True)
        for name in record.__struct_fields__
        if name not in ("details", "dropped_frames")
    ),
]
"""The columns of every sweep. Any others follow in alphabetical order."""


def check_column(option: str, name: str) -> None:
    """Raise `BadInput` if `name`, the value of `option`, cannot be a column of `runs.csv`."""
    if name not in (*_COLUMNS, "failed") and not name.startswith(("estimate.details.", "chosen.")):
        raise BadInput(f"{option}: there is no result {name!r}. {format_suggestion(name, _COLUMNS[2:])}")


class _JournalEntry(msgspec.Struct):
    run: int
    fields: dict[str, bool | int | float | str]


class Journal:
    """An index of `runs.jsonl`. It stores only line offsets, so memory does not grow with the results."""

    def __init__(self, directory: Path, design: Design, stream: BinaryIO) -> None:
        self.directory, self.design, self._stream = directory, design, stream
        self._offsets = np.full(design.run_count, -1)
        self._extra_columns: set[str] = set()
        self.completed_count = self.failed_count = self._end_offset = 0
        stream.seek(0)
        for line in stream:
            if not line.endswith(b"\n"):
                break
            try:
                entry = msgspec.json.decode(line, type=_JournalEntry)
            except ValueError:
                entry = None
            if entry and 0 <= entry.run < design.run_count and "status" in entry.fields:
                self._index_run(entry.run, entry.fields)
            self._end_offset += len(line)

    def iter_missing_runs(self) -> Iterator[int]:
        """Return an iterator over the indices of the runs that are not recorded."""
        return (run_index for run_index in range(self.design.run_count) if self._offsets[run_index] < 0)

    def iter_runs(self, setting_index: int) -> Iterator[tuple[int, RunFields]]:
        """Yield the index and the fields of each recorded run of setting `setting_index`, by seed."""
        for run_index in range(setting_index, self.design.run_count, len(self.design.settings)):
            if self._offsets[run_index] >= 0:
                self._stream.seek(self._offsets[run_index])
                yield run_index, json.loads(self._stream.readline())["fields"]

    def append_run(self, run_index: int, fields: RunFields) -> None:
        """Record the `fields` of run `run_index`, and update `runs.csv`."""
        extra_column_count = len(self._extra_columns)
        line = msgspec.json.encode(_JournalEntry(run_index, escape_surrogates(fields))) + b"\n"
        with open_atomic(self.directory / "runs.jsonl", append=True) as stream:
            stream.write(line)
        self._index_run(run_index, fields)
        self._end_offset += len(line)
        if len(self._extra_columns) == extra_column_count:
            write_csv(self.directory / "runs.csv", None, [self._build_row(run_index, fields)])
        else:
            self.write_table()

    def write_table(self) -> None:
        """Rewrite `runs.csv`, ordered by setting and then by seed."""
        rows = (
            self._build_row(*run)
            for setting_index in range(len(self.design.settings))
            for run in self.iter_runs(setting_index)
        )
        write_csv(self.directory / "runs.csv", self._build_header(), rows)

    def get_rows(self) -> list[RunFields]:
        """Return the rows of `runs.csv` with their original types, and None for an empty cell."""
        design, rows = self.design, []
        for index, setting in enumerate(design.settings):
            for run in self.iter_runs(index):
                row = dict(zip(self._build_header(), self._build_row(*run), strict=True))
                rows.append(row | dict(zip(design.keys, setting.values, strict=True)))
        return rows

    def _build_header(self) -> list[str]:
        """Return the column names of `runs.csv`."""
        return [*self.design.keys, "seed", "driver", *_COLUMNS, *sorted(self._extra_columns)]

    def truncate_partial_line(self) -> None:
        """Remove an incomplete last line from `runs.jsonl`."""
        self._stream.truncate(self._end_offset)

    def _index_run(self, run_index: int, fields: RunFields) -> None:
        """Record that run `run_index` starts at the current end of the file, unless it is a duplicate."""
        if self._offsets[run_index] < 0:
            self._offsets[run_index] = self._end_offset
            self.completed_count += 1
            self.failed_count += fields["status"] == "failed"
            self._extra_columns |= fields.keys() - _COLUMNS

    def _build_row(self, run_index: int, fields: RunFields) -> list[Any]:
        """Return the `runs.csv` row for run `run_index` with `fields`."""
        setting, seed = self.design.get_run(run_index)
        cells = map(fields.get, [*_COLUMNS, *sorted(self._extra_columns)])
        return [*map(format_value, setting.values), seed, self.design.driver, *cells]


@contextmanager
def read_journal(directory: Path) -> Iterator[Journal]:
    """Yield a read-only journal of the sweep in `directory`, which may be running."""
    design = open_design(directory)
    if not (directory / "runs.jsonl").is_file():
        raise BadInput(f"{directory} lacks runs.jsonl, which holds the sweep's results.")
    with (directory / "runs.jsonl").open("rb") as stream:
        yield Journal(directory, design, stream)


@contextmanager
def open_journal(directory: Path, design: Design) -> Iterator[Journal]:
    """Yield the locked, writable journal for `design` in `directory`, creating or resuming it."""
    design_path, journal_path = directory / "sweep.json", directory / "runs.jsonl"
    if not design_path.is_file():
        with create_output_directory(directory, "sweep"):
            journal_path.touch()
    with journal_path.open("a+b") as stream:
        _acquire_lock(stream, directory)
        if not design_path.is_file() and not journal_path.stat().st_size:
            write_json(design_path, msgspec.to_builtins(design))
        if difference := design.describe_difference(open_design(directory)):
            raise BadInput(f"{directory} holds another sweep: {difference}. Choose another --out.")
        journal = Journal(directory, design, stream)
        journal.truncate_partial_line()
        journal.write_table()
        yield journal


def _acquire_lock(stream: BinaryIO, directory: Path) -> None:
    """Lock `stream` exclusively, or raise `BadInput`. The lock is released however this process ends."""
    if sys.platform != "win32":
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"Another sweep is running in {directory}.") from None
        except OSError:
            pass  # some network file systems have no locks
