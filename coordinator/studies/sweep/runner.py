"""Executes the runs that a sweep's journal lacks."""

import json
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from pathlib import Path

from ....scenarios.errors import BadInput
from ...formatting import format_seconds
from ...progress import Progress
from .design import Design
from .job import encode_job
from .journal import Journal, open_journal
from .summary import Summary, summarise_journal
from .workers import WorkerPool

DRIVER_DESCRIPTIONS = {"memory": "on the in-memory network", "processes": "with one process per agent"}
LOG_INTERVAL_S = 10


def run_sweep(design: Design, directory: Path, workers: WorkerPool, progress: Progress) -> Summary:
    """Run or resume `design` in `directory` on `workers`, and return its summary."""
    with open_journal(directory, design) as journal:
        progress.log_message(
            f"Runs: {design.run_count:,} ({design.seeds:,} of each setting), "
            f"{DRIVER_DESCRIPTIONS[design.driver]}, by {workers.description}, into {directory}"
        )
        if journal.completed_count:
            progress.log_message(
                f"Resuming: {journal.completed_count:,} of {design.run_count:,} runs are already saved."
            )
        try:
            _run_missing(journal, workers, progress)
        except BaseException:
            progress.log_message(
                f"Stopped with {journal.completed_count:,} runs saved. The same command resumes."
            )
            raise
        journal.write_table()
        summary = summarise_journal(journal)
        summary.write_csv(directory)
    return summary


def _run_missing(journal: Journal, workers: WorkerPool, progress: Progress) -> None:
    """Keep `workers` busy until `journal` has every run, and report progress."""
    design, missing_runs, initial_count = journal.design, journal.iter_missing_runs(), journal.completed_count
    start_time = last_log_time = time.monotonic()
    pending_runs: dict[Future[str], int] = {}
    while journal.completed_count < design.run_count:
        for run_index in islice(missing_runs, max(workers.get_capacity() - len(pending_runs), 0)):
            pending_runs[workers.submit(encode_job(design, run_index))] = run_index
        for future in wait(pending_runs, 1, FIRST_COMPLETED).done:
            fields = json.loads(future.result())
            if "unfit" in fields:
                raise BadInput(fields["unfit"])
            journal.append_run(pending_runs.pop(future), fields)

        now, status_text = time.monotonic(), f"{journal.completed_count:,} of {design.run_count:,} runs"
        status_text += f", {journal.failed_count:,} failed" * bool(journal.failed_count)
        if journal.completed_count > initial_count:
            remaining_s = (
                (now - start_time)
                / (journal.completed_count - initial_count)
                * (design.run_count - journal.completed_count)
            )
            status_text += f", about {format_seconds(remaining_s)} to go"
        progress.set_status(status_text)
        if now > last_log_time + LOG_INTERVAL_S and not progress.is_interactive:
            progress.log_message(status_text)
            last_log_time = now
