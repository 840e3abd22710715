"""Tests of atomic writes, interrupts and resource limits."""

import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import swarmsbl
from swarmsbl.scenarios import resource_limits
from swarmsbl.scenarios.files import FileWriteError, open_atomic

SMALL_OPTIONS = "--set=basis.grid=[4,4]", "--set=basis.width=3", "--agents=2"


def write_survey(path):
    rows = "".join(f"{i % 7},{i // 7},{np.sin(i)}\n" for i in range(49))
    path.write_text("x,y,z\n" + rows)


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_failed_write_preserves_existing_file(tmp_path, append, error):
    (path := tmp_path / "a.csv").write_text("before\n")
    expected = FileWriteError if isinstance(error, OSError) else KeyboardInterrupt
    with pytest.raises(expected), open_atomic(path, append=append) as stream:
        stream.write(b"half a li")
        raise error
    assert path.read_text() == "before\n"
    assert list(tmp_path.iterdir()) == [path]


def test_full_disk_leaves_no_truncated_file_and_exits_with_status_1(cli, tmp_path):
    write_survey(tmp_path / "survey.csv")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = cli("map", "survey.csv", *SMALL_OPTIONS, "--out=out", status=1, preexec_fn=limit_file_size)
    assert "predictions.csv could not be written: File too large" in process.stderr
    assert set(os.listdir(tmp_path / "out")) - {"figures"} == {"estimate.npz", "rerun.toml", "result.json"}
    assert all(file.read_bytes()[-8:-4] == b"IEND" for file in tmp_path.glob("out/figures/*"))
    assert swarmsbl.open_result(tmp_path / "out").status == "ok"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, names are always Unicode")
def test_non_utf8_file_names_are_saved_and_rerun(cli, tmp_path):
    file_name, output_name = os.fsdecode(b"h\xf6he.csv"), os.fsdecode(b"aus\xdf")
    write_survey(tmp_path / file_name)
    cli("map", file_name, *SMALL_OPTIONS, "--out", output_name)
    original = swarmsbl.open_result(tmp_path / output_name)
    rerun = swarmsbl.run(tmp_path / output_name / "rerun.toml", in_memory=True, out=tmp_path / "again")
    assert np.array_equal(original.arrays["weights"], rerun.arrays["weights"])
    (tmp_path / output_name / "s.toml").write_text(
        'survey.files = "data/h_he.csv"\nbasis = {grid = 3, width = 3}'
    )
    cli("sweep", f"{output_name}/s.toml", "--agents=2", "--runs=1", "--jobs=1", "--no-report")


@pytest.mark.parametrize("module", ["typer", "numpy", "datetime"])
def test_sigint_during_import_prints_no_traceback(tmp_path, module):
    code = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt_import(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(interrupt_import)
from swarmsbl.__main__ import main
main()
"""
    process = subprocess.run(
        [sys.executable, "-P", "-c", code, "run", "sinc"], cwd=tmp_path, capture_output=True
    )
    assert (process.returncode, process.stderr.strip()) == (128 + signal.SIGINT, b"")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/memory.max": "1000000\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/box/cpu.max": "250000 100000\n",
        },
        {
            "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_cgroup_limits_are_detected(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert resource_limits.get_cpu_limit(tmp_path) == 64
    assert resource_limits.get_memory_limit_bytes(tmp_path) > 1e8
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resource_limits.get_cpu_limit(tmp_path) == 3
    assert resource_limits.get_memory_limit_bytes(tmp_path) == 1e6
