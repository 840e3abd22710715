"""Tests of `LogFollower` on a growing log, and of `swarmsbl node`."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmsbl import BadInput
from swarmsbl.scenarios.tables.options import TableOptions, TimeOptions
from swarmsbl.scenarios.tables.projection import Projection
from swarmsbl.scenarios.tables.readers.logs import parser
from swarmsbl.scenarios.tables.readers.logs import rotation as rotation_module
from swarmsbl.scenarios.tables.readers.survey import build_survey, read_survey
from swarmsbl.scenarios.tables.readers.tail import LogFollower
from swarmsbl.scenarios.tables.row_report import ColumnRoles

TABLE = np.random.default_rng(0).uniform(1, 12, (60, 3)).round(2)
ROWS = [f"{k},{x},{y},{value}\n" for k, (x, y, value) in enumerate(TABLE)]
HEADER = "time,x,y,depth\n"


ROTATIONS = "rename", "rename and compress", "copy and truncate", "copy and truncate without appending"


class Logger:
    """Writes rows with distinct values through an open file, and rotates it as logrotate does."""

    def __init__(self, file, repeats_header):
        self._file, self._repeats_header = file, repeats_header
        self._stream = file.open("wb", buffering=0)
        self._stream.write(HEADER.encode())
        self.row_count = 0

    def write_rows(self, count):
        for index in range(self.row_count, self.row_count + count):
            self._stream.write(f"{index},{index % 7}.5,{index % 5}.25,{10 + index / 8}\n".encode())
        self.row_count += count

    def reopen(self):
        self._stream.close()
        self._stream = os.fdopen(os.open(self._file, os.O_WRONLY | os.O_CREAT), "wb", buffering=0)
        if not self._stream.seek(0, os.SEEK_END) and self._repeats_header:
            self._stream.write(HEADER.encode())

    def rotate(self, rotation):
        """Rotate the log. After a plain renaming, the rows go to the renamed file until `reopen`."""
        self.reopen()
        archives = self._file.parent.glob("log.csv.*")
        for archive in sorted(archives, key=lambda path: -int(path.name.split(".")[2])):
            _, _, number, *suffix = archive.name.split(".")
            archive.rename(archive.with_name(".".join(["log.csv", str(int(number) + 1), *suffix])))
        archive = self._file.with_name("log.csv.1")
        if rotation.startswith("copy"):
            shutil.copy(self._file, archive)
            os.truncate(self._file, 0)
            if rotation == "copy and truncate":
                self._stream.seek(0)
        else:
            self._file.rename(archive)
            self._file.touch()
        if rotation == "rename and compress":
            self.reopen()
            archive.with_name("log.csv.1.gz").write_bytes(gzip.compress(archive.read_bytes()))
            archive.unlink()

    def close(self):
        self._stream.close()


class LogHarness:
    """A harness that writes a log in `directory`, and collects what a `LogFollower` reads from it."""

    def __init__(
        self, directory, value="depth", projection=None, max_magnitudes=(np.inf,) * 3, time_options=None
    ):
        self.file = directory / "log.csv"
        self._state_directory = directory / "state"
        self._state_directory.mkdir(exist_ok=True)
        self.messages = []
        self.values = []
        self.points = []
        self.times = []
        self._time_options = time_options
        self._settings = self.file, ColumnRoles(value=value), projection or Projection(), TableOptions()
        self._bookmark, self._max_magnitudes = None, max_magnitudes
        self.restart()

    def restart(self, bookmark=None):
        """Create a new `LogFollower` that resumes from `bookmark`, or else the last one."""
        self.follower = LogFollower(
            *self._settings,
            bookmark or self._bookmark,
            self._state_directory,
            self.messages.append,
            self._max_magnitudes,
            self._time_options,
        )

    def write(self, *texts, mode="a"):
        """Write `texts` to the log, poll the follower, and return all values read so far."""
        with self.file.open(mode, newline="") as stream:
            stream.write("".join(texts))
        return self.poll()

    def poll(self):
        """Read all new lines, and return all values read so far."""
        while batch := self.follower.read_batch():
            self.points += batch.points.tolist()
            self.values += batch.values.tolist()
            self.times += batch.times.tolist()
            self._bookmark = batch.bookmark
        return self.values


@pytest.mark.parametrize(
    ("name", "pattern", "options", "first_time", "step_s"),
    [
        ("timestamp", "2027-01-08T00:00:{:02}Z", None, 1799366400, 1),
        ("date,time", "2027-01-08,00:{:02}:00", None, 1799366400, 60),
        ("tick", "{}000", TimeOptions("tick", "ms"), 0, 1),
    ],
)
def test_bad_time_costs_only_its_row_a_time(tmp_path, name, pattern, options, first_time, step_s):
    log, cells = LogHarness(tmp_path, time_options=options), [pattern.format(index) for index in range(40)]
    cells[3], cells[25], cells[26] = (cell + "," * name.count(",") for cell in ("soon", "", "never"))
    rows = [f"{index % 7},{index % 5},{cell},{index % 3}\n" for index, cell in enumerate(cells)]
    for batch in ([f"x,y,{name},depth\n", *rows[:20]], rows[20:30], rows[30:31], rows[31:]):
        log.write(*batch)
    expected = first_time + step_s * np.arange(40.0)
    expected[[3, 25, 26]] = np.nan
    np.testing.assert_array_equal(log.times, expected)
    assert sum("count as the oldest" in warning for warning in log.follower.warnings) == 1


@pytest.mark.parametrize(("cell", "hint"), [("08/01/2027 12:0{}", "--day-first"), ("0.{}", "--time-unit")])
def test_ambiguous_times_name_the_option(tmp_path, cell, hint):
    log = LogHarness(tmp_path)
    log.write("x,y,time,depth\n", *(f"{index},0,{cell.format(index)},5\n" for index in range(4)))
    assert [hint in warning for warning in log.follower.warnings] == [True]


def test_only_rows_that_arrive_while_following_are_of_the_present(tmp_path):
    log, start_time = LogHarness(tmp_path), time.time()
    log.write("x,y,depth\n0,0,5\n1,0,6\n")
    log.write("2,1,7\n")
    log.restart()
    log.write("3,1,8\n")
    assert np.isnan(log.times).tolist() == [True, True, False, True]
    assert start_time <= log.times[2] <= time.time()


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 200), st.booleans()), max_size=8), st.booleans())
def test_rows_are_read_once_across_partial_writes_and_restarts(tmp_path_factory, writes, uses_decimal_comma):
    text = "Survey of the lake\n# logger 2\n" + HEADER + "".join(ROWS)
    text = (
        "\ufeff" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
        if uses_decimal_comma
        else text
    )
    log = LogHarness(tmp_path_factory.mktemp("log"))
    for size, restart in writes:
        log.write(text[:size])
        text = text[size:]
        if restart:
            log.restart()
    assert log.write(text) == TABLE[:, 2].tolist()


def test_invalid_lines_are_reported_and_skipped(tmp_path):
    log = LogHarness(tmp_path)
    log.write(HEADER, "0,1.5,2,7#,3,1\n", *ROWS[:20], "20,3.1,#$%,\0\0\n", *ROWS[20:30])
    for line in ("31,2,2,-9999\n", "32,2,2,\n", "33,2\n", HEADER, '34,2,"2,5\n'):
        log.write(line)
    assert log.write(*ROWS[30:]) == TABLE[:, 2].tolist()
    rejections = [message for message in log.messages if ": rejected, " in message]
    assert [message.split(":")[0] for message in rejections] == [
        f"log.csv, line {line}" for line in (2, 23, 34, 35, 36, 37, 38)
    ]
    assert "a no-data code" in rejections[2]


def test_rewritten_log_adds_only_its_new_rows(tmp_path):
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:20])
    log.write(mode="w")
    assert len(log.write(HEADER, *ROWS[:10])) == 20
    assert len(log.write(*ROWS[10:25])) == 25
    log.file.rename(tmp_path / "old.csv")
    assert len(log.write(HEADER, *ROWS[25:40])) == 40
    assert log.write(HEADER, *ROWS[40:], mode="w") == TABLE[:, 2].tolist()
    assert log.write(HEADER, ROWS[40], *ROWS, mode="w") == TABLE[:, 2].tolist()


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize(
    ("kept_lines", "warning"),
    [
        ([HEADER, *ROWS[15:40]], "read before"),
        (ROWS[15:40], "read before"),
        ([ROWS[14][4:], *ROWS[15:40]], "from line 1 to 1"),
        ([HEADER, "0,1,1,1\n", *ROWS[1:40]], "from line 2 to 2"),
        ([HEADER, ROWS[0]], "read before"),
        (["\0" * 3_000_000], "are missing"),
        ([], "after its line 41"),
    ],
)
def test_trimmed_or_corrected_log_counts_each_row_once(tmp_path, kept_lines, warning, is_stopped):
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:40])
    log.file.write_text("".join([*kept_lines, *ROWS[40:]]))
    if is_stopped:
        log.restart()
    assert log.poll() == TABLE[:, 2].tolist()
    assert any(warning in message for message in log.messages)


def test_log_deleted_while_stopped_is_reported(tmp_path):
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:20])
    log.file.unlink()
    log.restart()
    assert len(log.write(HEADER, *ROWS[30:])) == 50
    assert any("after its line 21" in message and "missing" in message for message in log.messages)


def test_archives_and_other_logs_beside_the_log_are_not_read(tmp_path):
    (tmp_path / "log.csv.1").write_text(HEADER + ROWS[50])
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:20])
    (tmp_path / "log.csv.1").rename(tmp_path / "log.csv.2")
    (tmp_path / "log_2.csv").write_text(HEADER + "".join(ROWS[40:]))
    (tmp_path / "log.csv.bak").write_text(log.file.read_text())
    assert log.write(*ROWS[20:30]) == TABLE[:30, 2].tolist()


@pytest.mark.parametrize("line_break", ["\r", "\r\n"])
def test_line_breaks_and_control_characters_in_other_columns_lose_no_row(tmp_path, line_break):
    log = LogHarness(tmp_path)
    text = "".join([HEADER, *ROWS[:30], "\x1b[1m\0" + ROWS[30], *ROWS[31:], "\n"]).replace("\n", line_break)
    for start in range(0, len(text), 97):
        log.write(text[start : start + 97])
    assert log.values == TABLE[:, 2].tolist()


@pytest.mark.parametrize("restart_index", range(7))
def test_second_header_applies_to_the_rows_below_it(tmp_path, restart_index):
    reordered_rows = [f"{value},{y},{x}\n" for x, y, value in TABLE]
    chunks = [
        [HEADER, *ROWS[:10], "# moving along x and y\n"],
        ["depth,y,x\n", *reordered_rows[10:20]],
        reordered_rows[20:30],
        ["x,y,ph\n", "1,2,7\n"],
        ["1,3,7\n"],
        [HEADER, *ROWS[30:]],
    ]
    log = LogHarness(tmp_path)
    for index, chunk in enumerate(chunks):
        if index == restart_index:
            log.restart()
        if restart_index < len(chunks):
            log.write(*chunk)
    if restart_index == len(chunks):
        log.write(*(line for chunk in chunks for line in chunk))
    assert np.column_stack([log.points, log.values]).tolist() == TABLE.tolist()
    assert sum("a header without the value column" in message for message in log.messages) == 2


def test_truncated_log_continues_the_latest_header(tmp_path):
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:10], "depth,y,x\n", "5,2,1\n")
    log.restart()
    log.poll()
    assert log.write("6,4,3\n", mode="w")[-2:] == [5, 6]
    assert log.points[-2:] == [[1, 2], [3, 4]]
    assert "truncated" in log.follower.warnings[0]


def test_unreadable_new_log_is_awaited(tmp_path, monkeypatch):
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:30])
    log.file.rename(tmp_path / "log.csv.1")
    with monkeypatch.context() as patch:
        patch.setattr(rotation_module, "LogFile", Mock(side_effect=PermissionError))
        log.write(HEADER, *ROWS[30:])
    assert "Waiting for permission" in log.messages[-1]
    assert log.poll() == TABLE[:, 2].tolist()


def test_equal_rows_all_count(tmp_path):
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:5])
    for _ in range(3):
        log.write(*[ROWS[5]] * 4)
        log.restart()
    assert len(log.poll()) == 17


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.sampled_from([*ROTATIONS, "write", "write", "poll", "restart", "reopen"]), max_size=14),
    st.booleans(),
)
def test_every_row_counts_once_under_random_rotations(tmp_path_factory, actions, repeats_header):
    log = LogHarness(tmp_path_factory.mktemp("log"))
    with closing(Logger(log.file, repeats_header)) as logger:
        logger.write_rows(8)
        log.poll()
        for action in actions:
            if action in ("poll", "restart"):
                getattr(log, action)()
            elif action == "write":
                logger.write_rows(3)
            elif action == "reopen":
                logger.reopen()
            else:
                logger.rotate(action)
        logger.write_rows(2)
    assert sorted(log.poll()) == [10 + index / 8 for index in range(logger.row_count)]


@pytest.mark.parametrize("seed", range(2))
def test_every_row_counts_once_beside_a_concurrent_logger(tmp_path, seed):
    log, rng, restart_rng = LogHarness(tmp_path), np.random.default_rng(seed), np.random.default_rng(seed + 1)
    with closing(Logger(log.file, seed % 2)) as logger, ThreadPoolExecutor(1) as pool:
        logger.write_rows(8)
        log.poll()

        def run_logger():
            for _ in range(25):
                logger.write_rows(rng.integers(1, 6))
                time.sleep(rng.uniform(0, 0.02))
                if rng.random() < 0.4:
                    logger.rotate(rng.choice(ROTATIONS))

        future = pool.submit(run_logger)
        while not future.done():
            log.restart() if restart_rng.random() < 0.1 else log.poll()
        future.result()
    assert sorted(log.poll()) == [10 + index / 8 for index in range(logger.row_count)]


def test_garbled_lines_are_counted_and_cost_one_parse(tmp_path, monkeypatch):
    log = LogHarness(tmp_path, max_magnitudes=(1e8, 1e8, 1e100))
    log.write(HEADER, *ROWS[:20])
    parse_calls = []
    monkeypatch.setattr(parser, "build_survey", lambda *args: parse_calls.append(1) or build_survey(*args))
    garbage = ["1,2,#3,q\n", 'a"b\n', "1,2,\x01,\x02\n", "1,2,3,4,5,6\n", "z" * 1_100_000 + "\n"]
    lines = [*garbage[:4] * 50, garbage[4], "7,9e9,1,5\n", *ROWS[20:]]
    assert log.write(*lines) == TABLE[:, 2].tolist()
    assert log.follower.rejected_rows == {"a garbled line": 201, "a number out of range": 1}
    assert len(parse_calls) == 1


def test_repeated_limit_is_evaluated_over_the_full_log(tmp_path):
    values = [*np.linspace(60, 3, 50), *np.random.default_rng(0).normal(2, 0.1, 400), *[100.0] * 6, 2.0]
    rows = [f"{k},{k % 17},{k % 13},{value:.2f}\n" for k, value in enumerate(values)]
    log = LogHarness(tmp_path)
    log.write(HEADER, *rows[:10])
    log.write(*rows[10:450])
    assert log.write(*rows[450:]) == read_survey([log.file], ["depth"]).values.tolist()
    assert log.values.count(100) == 6


def test_bookmark_of_state_format_1_resumes_and_survives_trimming(tmp_path):
    text = HEADER + "".join(ROWS[:20])
    log = LogHarness(tmp_path)
    log.file.write_text(text + "".join(ROWS[20:30]))
    log.restart(msgpack.packb({12345: [len(text), 22, ROWS[19].encode()]}))
    log.poll()
    assert log.write(HEADER, *ROWS[10:], mode="w") == TABLE[20:, 2].tolist()


def test_degrees_require_centre_and_skip_rows_without_gps_fix(tmp_path):
    lines = "lon,lat,depth\n", *["0,0,4\n"] * 30, "8.5,47.4,5\n", "8.5,47.401,6\n"
    with pytest.raises(BadInput, match=r"--centre 8\.5,47\.4"):
        LogHarness(tmp_path).write(*lines)
    log = LogHarness(tmp_path, projection=Projection((8.5, 47.4)))
    assert log.write(*lines[:-2], mode="w") == []
    assert log.write(*lines[-2:]) == [5, 6]
    assert np.allclose(log.points, [(0, 0), (0, 111.2)], atol=0.1)


def test_later_log_without_the_value_column_does_not_stop_a_restart(tmp_path):
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:20])
    log.file.write_text("time,x,y,ph\n" + "".join(ROWS[20:30]))
    log.restart()
    assert len(log.poll()) == 20
    assert "no column 'depth'" in log.follower.warnings[-1]
    assert len(log.write(HEADER, *ROWS[30:])) == 50


def test_unknown_column_is_rejected(cli, tmp_path):
    (tmp_path / "log.csv").write_text(HEADER + "".join(ROWS))
    args = "node", "rover", "--listen", "127.0.0.1:0", "--width", 1, "--state", "rover"
    stderr = cli(*args, "--follow", "log.csv", "--value", "dept", status=2).stderr
    assert "log.csv: there is no column 'dept'" in stderr


def test_node_command_resumes_log_after_sigkill_and_writes_map(start_node, wait_until, tmp_path):
    base = start_node("base")
    log = tmp_path / "log.csv"
    base.add([(20, 20)], [5])
    command_line = (
        "node rover --listen 127.0.0.1:0 --width 1 --state rover --follow log.csv --value depth --peer"
    )
    command = [sys.executable, "-P", "-m", "swarmsbl", *command_line.split(), base.address]

    def read_mapped_counts():
        status_path = tmp_path / "rover/status.json"
        return json.loads(status_path.read_text())["mapped"] if status_path.exists() else None

    for row_count, stop_signal in ((30, signal.SIGKILL), (60, signal.SIGTERM)):
        with log.open("a") as stream:
            stream.write(HEADER * (row_count == 30) + "".join(ROWS[row_count - 30 : row_count]))
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            try:
                expected = {"base": 1, "rover": row_count}
                wait_until(lambda: base.readings() == expected)  # noqa: B023
                if stop_signal == signal.SIGTERM:
                    wait_until(lambda: read_mapped_counts() == expected)  # noqa: B023
            finally:
                process.send_signal(stop_signal)
            stderr = process.communicate()[1]
    assert process.returncode == 0
    assert "from line 32" in stderr
    table = np.loadtxt(tmp_path / "rover/predictions.csv", delimiter=",", skiprows=1)
    assert np.allclose(table[:, 2:].T, base.map().predict(table[:, :2]))


@pytest.mark.parametrize(
    ("second_header", "is_split"),
    [("", False), ("", True), (HEADER, False), ("depth,y,x,time\n", True), ("time,x,y,depth,ph\n", False)],
)
@pytest.mark.parametrize(
    "invalid_line", ["1,2,3,ERR\n", "1;2;3;4\n", "a,b,c,d\n", "1,2,3,-9999\n", "no fix\n"]
)
def test_invalid_rows_below_the_first_header_lose_no_later_row(
    tmp_path, invalid_line, second_header, is_split
):
    names = (second_header or HEADER).strip().split(",")
    readings = [{"time": 1, "x": x, "y": y, "depth": value, "ph": 7} for x, y, value in TABLE[:3]]
    lines = [HEADER, *[invalid_line] * 30, second_header]
    log = LogHarness(tmp_path)
    if is_split:
        assert log.write(*lines) == []
    log.write(
        *lines * (not is_split), *(",".join(str(row[name]) for name in names) + "\n" for row in readings)
    )
    assert np.column_stack([log.points, log.values]).tolist() == TABLE[:3].tolist()
    assert log.follower.rejected_rows.total() >= 30


@pytest.mark.parametrize("is_stopped", [False, True])
def test_truncation_is_reported_once_across_restarts(tmp_path, is_stopped):
    log = LogHarness(tmp_path)
    log.write(HEADER, *ROWS[:20])
    log.file.write_text("")
    if not is_stopped:
        log.poll()
    for _ in range(2):
        log.restart()
        log.poll()
    assert log.write(*ROWS[20:]) == TABLE[:, 2].tolist()
    assert sum("truncated" in message for message in log.messages) == 1
