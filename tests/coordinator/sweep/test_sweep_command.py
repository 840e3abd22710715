"""Tests of `swarmsbl sweep`: resuming, worker failures, Dask and plots."""

import csv
import json
import signal
import sys
import time

import psutil
import pytest
from cli_process import start_command
from matplotlib.figure import Figure

import swarmsbl
from swarmsbl.coordinator.progress import Progress
from swarmsbl.coordinator.report.sweep import _build_trade_off_figure
from swarmsbl.coordinator.studies.sweep.design import build_grid_design
from swarmsbl.coordinator.studies.sweep.journal import read_journal
from swarmsbl.coordinator.studies.sweep.runner import run_sweep
from swarmsbl.coordinator.studies.sweep.summary import summarise_journal
from swarmsbl.coordinator.studies.sweep.workers import open_worker_pool

SMALL_OVERRIDES = {"swarm.agents": 3, "basis.grid": 5, "basis.width": 4.0, "field.validation": 20}
SWEEP_ARGUMENTS = [
    "sweep",
    "sinc",
    "--no-report",
    *(f"--set={key}={value}" for key, value in SMALL_OVERRIDES.items()),
]
FATAL_PLUGIN_SOURCE = """
import os

from swarmsbl.extend import ESTIMATORS


@ESTIMATORS.register("fatal")
def exit_process(swarm, problem):
    with open({log!r}, "a") as log:
        log.write("tried\\n")
    os._exit(9)
    yield
"""


def read_rows(directory):
    """Return the rows of `runs.csv` in `directory` as dictionaries."""
    with (directory / "runs.csv").open() as stream:
        return list(csv.DictReader(stream))


def run_standalone(row, **overrides):
    """Return the result of a single run with the seed of `row` and with `overrides`."""
    return swarmsbl.run("sinc", SMALL_OVERRIDES | overrides | {"seed": int(row["seed"])}, in_memory=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_sweep_resumes_after_sigint_and_sigkill(cli, tmp_path, request):
    arguments = [*SWEEP_ARGUMENTS, "--vary", "field.snr_db=0,10", "--runs", "30", "--jobs", "1"]

    def count_saved_runs():
        return sum(file.read_bytes().count(b"\n") for file in tmp_path.glob("runs/*/runs.jsonl"))

    for signal_number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        target_count = count_saved_runs() + 3
        with start_command(arguments, tmp_path) as sweep_process:
            wait_until(lambda target=target_count: count_saved_runs() >= target)
            (worker,) = psutil.Process(sweep_process.pid).children()
            sweep_process.send_signal(signal_number)
            assert sweep_process.wait() == status
            assert "Traceback" not in sweep_process.stderr.read()
        wait_until(lambda worker=worker: has_exited(worker))
    request.getfixturevalue("inline_sweeps")
    assert "Resuming" in cli(*arguments).stderr
    (directory,) = tmp_path.glob("runs/*")
    rows = read_rows(directory)
    assert count_saved_runs() == 60
    assert [(row["field.snr_db"], int(row["seed"])) for row in rows] == [
        (snr_db, seed) for snr_db in ("0", "10") for seed in range(30)
    ]
    assert float(rows[-1]["estimate.nmse"]) == run_standalone(rows[-1], **{"field.snr_db": 10}).estimate.nmse


def test_process_driver_matches_counts_and_continues_after_failed_run(cli, tmp_path):
    crashes = "radio.crash=[{agent=7,round=1}],[]"
    options = ["--runs=1", "--seed=4", "--jobs=1", "--processes", "--out=out", "--json"]
    process = cli(*SWEEP_ARGUMENTS, "--vary", crashes, *options, status=1)
    failed_row, ok_row = read_rows(tmp_path / "out")
    assert failed_row["status"] == "failed"
    assert "agent 7" in failed_row["error"]
    assert (ok_row["driver"], ok_row["seed"]) == ("processes", "4")
    assert "one process per agent" in process.stderr
    assert int(ok_row["load.values"]) == run_standalone(ok_row).load.values
    assert int(ok_row["load.control_bytes"]) > 0
    assert [setting["failed"] for setting in json.loads(process.stdout)["settings"]] == [1, 0]


def test_killed_worker_is_replaced(tmp_path):
    existing_children = set(psutil.Process().children())

    class WorkerKiller(Progress):
        killed = False

        def set_status(self, status_text):
            if not self.killed and not status_text.startswith("0"):
                (worker,) = set(psutil.Process().children()) - existing_children
                worker.kill()
                self.killed = True

    with open_worker_pool(1, None, killer := WorkerKiller()) as workers:
        summary = run_sweep(
            build_grid_design("sinc", SMALL_OVERRIDES, {}, 8, False), tmp_path, workers, killer
        )
    assert killer.killed
    assert (summary.setting_summaries[0].runs, summary.failed_count) == (8, 0)


@pytest.fixture(scope="module")
def cluster():
    """Yield a local Dask cluster whose one worker has two threads of this process."""
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(processes=False, protocol="tcp://", **settings) as cluster:
        yield cluster


def test_dask_gives_same_results(cli, tmp_path, cluster):
    initial_task_count = cluster.scheduler.n_tasks
    cli(
        *SWEEP_ARGUMENTS,
        "--vary=radio.loss=0,0.2",
        "--runs=2",
        "--dask",
        cluster.scheduler_address,
        "--out=out",
    )
    assert cluster.scheduler.n_tasks == initial_task_count + 4
    rows = read_rows(tmp_path / "out")
    assert len(rows) == 4
    for row in rows:
        result = run_standalone(row, **{"radio.loss": float(row["radio.loss"])})
        assert float(row["estimate.nmse"]) == result.estimate.nmse
        assert int(row["load.broadcast_bytes"]) == result.load.broadcast_bytes


def test_run_that_kills_its_process_is_tried_twice_and_isolated(cli, tmp_path, cluster):
    (tmp_path / "fatal.py").write_text(FATAL_PLUGIN_SOURCE.format(log=str(tmp_path / "log")))
    options = "--vary=estimator.method=fatal,fmlm", "--runs=1", "--dask", cluster.scheduler_address
    cli(*SWEEP_ARGUMENTS, "--plugin=fatal.py", *options, "--out=out", status=1)
    assert [row["status"] for row in read_rows(tmp_path / "out")] == ["failed", "ok"]
    assert (tmp_path / "log").read_text() == "tried\n" * 2


@pytest.mark.usefixtures("inline_sweeps")
def test_trade_off_figure_plots_one_result_against_another(cli, tmp_path):
    plot_options = "--plot=estimate.rmse", "--against=load.broadcast_bytes"
    assert "--against: there is no result" in cli(*SWEEP_ARGUMENTS, "--against=bytes", status=2).stderr
    cli(
        *SWEEP_ARGUMENTS,
        "--vary=radio.loss=0,0.3",
        "--runs=1",
        "--jobs=1",
        *plot_options,
        "--report",
        "--out=out",
    )
    assert (tmp_path / "out/figures/estimate_rmse_against_load_broadcast_bytes.png").is_file()
    with read_journal(tmp_path / "out") as journal:
        figure_spec = _build_trade_off_figure(
            summarise_journal(journal), "estimate.rmse", "load.broadcast_bytes", 0
        )
    figure_spec.draw(axes := Figure().subplots())
    expected_points = [
        [float(row["load.broadcast_bytes"]), float(row["estimate.rmse"])]
        for row in read_rows(tmp_path / "out")
    ]
    assert axes.lines[0].get_xydata().tolist() == expected_points
