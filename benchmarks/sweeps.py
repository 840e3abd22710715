"""Benchmark the speed, scaling and memory of sweeps, or print the tables of docs/measured/paper.md."""

from measure import SWARMSBL_PROGRAM, parse_arguments, print_header, print_row, time_command  # isort: skip

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

import swarmsbl
from swarmsbl.coordinator.studies.paper.claims import (
    Experiment,
    build_load_table,
    evaluate_claims,
    format_heading,
    iter_journals,
)
from swarmsbl.coordinator.studies.sweep.journal import read_journal
from swarmsbl.coordinator.studies.sweep.summary import format_number, summarise_journal


def benchmark_speed(quick, include_figure_2):
    """Print the wall times of a sweep with one and two workers, and of `swarmsbl paper`."""
    seed_count = 10 if quick else 100
    command = [SWARMSBL_PROGRAM, "sweep", "sinc", "--vary", "field.snr_db=0:30:5", "--runs", seed_count]
    print_header("Whole commands, with their reports", "command", "wall time")
    serial_s, parallel_s = (time_command(*command, "--jobs", jobs)[0] for jobs in (1, 2))
    print_row(f"{7 * seed_count} `sinc` runs, one worker", f"{serial_s:.1f} s")
    print_row("the same, two workers", f"{parallel_s:.1f} s ({serial_s / parallel_s:.2f}×)")
    for options in [["--quick"]] + [["--figure", "2"]] * include_figure_2:
        seconds, _ = time_command(SWARMSBL_PROGRAM, "paper", *options, "--jobs", 2)
        print_row(f"`swarmsbl paper {' '.join(options)}`, two workers", f"{seconds:,.0f} s")


def benchmark_memory(quick):
    """Print the resident memory of a sweep and its worker as the runs complete."""
    run_count = 1000 if quick else 4000
    print_header("Resident memory during one sweep of small runs", "runs done", "sweep", "its worker")
    options = ["--agents=3", "--set=basis.grid=5", "--jobs=1", "--no-report"]
    with tempfile.TemporaryDirectory() as directory:
        # The extra runs keep the worker alive until the last measurement.
        command = [
            SWARMSBL_PROGRAM,
            "sweep",
            "sinc",
            *options,
            f"--runs={run_count + 300}",
            f"--out={directory}",
        ]
        journal_path = Path(directory, "runs.jsonl")
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as sweep:
            for target_count in (run_count // 10, run_count // 2, run_count):
                while not journal_path.exists() or journal_path.read_bytes().count(b"\n") < target_count:
                    if sweep.poll() is not None:
                        sys.exit(f"The sweep exited early with status {sweep.returncode}.")
                    time.sleep(0.3)
                sizes = (process.memory_info().rss for process in (sweep, *sweep.children()))
                print_row(f"{target_count:,}", *(f"{size / 1e6:.1f} MB" for size in sizes))


def benchmark_admm(quick):
    """Print the error, iteration count and time of distributed D-R-ARD with its default settings."""
    rows = swarmsbl.sweep(
        "sinc",
        {"field.snr_db": range(0, 31, 5)},
        2 if quick else 20,
        overrides={"estimator.method": "d-r-ard"},
    )
    print_header("D-R-ARD on `sinc`, in memory", "", "median", "worst")
    for name in ("check.central_gap", "estimate.details.admm_iterations", "seconds.total"):
        values = [run[name] for run in rows]
        print_row(name, format_number(median(values)), format_number(max(values)))
    print_row(
        "within 1e-3 of R-ARD", f"{sum(run['check.central_gap'] <= 1e-3 for run in rows)} of {len(rows)}", ""
    )


def print_table(title, rows):
    """Print `rows` as a Markdown table under `title`. The first row is the header."""
    print_header(title, *rows[0])
    for cells in rows[1:]:
        print_row(*(str(cell).replace("\n", " ") for cell in cells))


def print_study_tables(directory):
    """Print the tables of the `swarmsbl paper` output in `directory`."""
    print_table("The claims", [["claim", "on", "as found"], *evaluate_claims(directory)])
    for part, journal in iter_journals(directory):
        cells_by_snr = {}
        for summary in summarise_journal(journal).setting_summaries:
            if nmse := summary.results.get("estimate.nmse"):
                name, snr_db = summary.values
                flat_nmse = summary.results.get("estimate.flat_nmse")
                row_cells = cells_by_snr.setdefault(
                    snr_db, {"flat map": format_number(flat_nmse.median) if flat_nmse else "-"}
                )
                row_cells[name] = (
                    f"{format_number(nmse.median)} / {summary.results['estimate.nonzeros'].mean:.0f}"
                )
        rows = [[snr_db, *row_cells.values()] for snr_db, row_cells in cells_by_snr.items()]
        title = f"{format_heading(part)}, from {journal.completed_count:,} runs: median NMSE / mean non-zeros"
        print_table(title, [["SNR (dB)", *next(iter(cells_by_snr.values()))], *rows])
        print_table(f"{format_heading(part)}: median differences", Experiment(journal).build_table())
    with read_journal(directory / "load") as journal:
        print_table("Values sent per agent", build_load_table(journal)[0])


if __name__ == "__main__":
    study_option = {"type": Path, "help": "print only the tables of this `swarmsbl paper` directory"}
    figure2_option = {"action": "store_true", "help": "also time the whole of Figure 2, which takes minutes"}
    options = parse_arguments(__doc__, study=study_option, figure2=figure2_option)
    if options.study:
        print_study_tables(options.study)
    else:
        benchmark_speed(options.quick, options.figure2)
        benchmark_memory(options.quick)
        benchmark_admm(options.quick)
