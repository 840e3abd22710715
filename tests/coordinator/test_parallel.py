"""Tests of running jobs in forked processes, which must give the same results as running them in series."""

import os
import signal
import subprocess
import sys
import warnings
from functools import partial

import psutil
import pytest

from swarmsbl.coordinator import parallel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture
def three_cores(monkeypatch):
    """Enable forking on three simulated cores, and check that no child process outlives the test."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    existing_children = set(psutil.Process().children())
    with parallel.use_all_cores():
        yield
    assert set(psutil.Process().children()) <= existing_children


def test_jobs_run_in_calling_process_by_default():
    assert parallel.run_parallel([os.getpid] * 3) == [os.getpid()] * 3


@pytest.mark.parametrize("job_count", [0, 1, 2, 7])
def test_results_are_ordered_and_use_one_process_per_core(three_cores, job_count):
    results = parallel.run_parallel(
        [partial(lambda n: (bytes([n]) * 10**5, os.getpid()), n) for n in range(job_count)]
    )
    assert [payload for payload, _ in results] == [bytes([n]) * 10**5 for n in range(job_count)]
    assert len({pid for _, pid in results}) == min(job_count, 3)


def test_job_errors_and_warnings_are_raised_in_parent(three_cores):
    with pytest.raises(ZeroDivisionError):
        parallel.run_parallel([int, lambda: 1 / 0])
    with pytest.warns(UserWarning, match="job warning"):
        parallel.run_parallel([int, partial(warnings.warn, "job warning")])


def test_parent_runs_job_if_child_dies_or_fork_fails(three_cores, monkeypatch):
    parent_pid = os.getpid()
    assert parallel.run_parallel([int, lambda: os.getpid() == parent_pid or os._exit(9)]) == [0, True]
    monkeypatch.setattr(os, "fork", partial(os.close, -1))
    assert parallel.run_parallel([os.getpid] * 2) == [parent_pid] * 2


def test_background_child_is_terminated_if_result_is_unused(three_cores):
    with parallel.run_in_background(signal.pause):
        pass


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_child_blocked_on_large_result_exits_with_parent(signal_number):
    script = """
import os, signal, sys, time
from swarmsbl.coordinator import parallel

def create_large_result():
    print("started", flush=True)
    return bytes(10**7)

os.sched_getaffinity = lambda _: {0, 1}
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
with parallel.use_all_cores():
    parallel.run_parallel([lambda: time.sleep(100), create_large_result])
"""
    command = [sys.executable, "-P", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        assert parent.stdout.readline() == b"started\n"
        parent.send_signal(signal_number)
        parent.communicate(timeout=30)  # returns once the child has closed the inherited stdout too
