"""Helpers for all benchmarks. Import this module before NumPy, so that BLAS uses one thread."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from swarmsbl.coordinator.blas_threads import SINGLE_THREAD_ENVIRONMENT

os.environ.update(SINGLE_THREAD_ENVIRONMENT)

SWARMSBL_PROGRAM = str(Path(sys.executable).with_name("swarmsbl"))
UNMASKED_SETTINGS = {"privacy.secure_aggregation": False}


def parse_arguments(description, **extra_options):
    """Parse the three common options and `extra_options`, a dict of `add_argument` keywords by name."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="few seeds, and none of the largest cases")
    parser.add_argument(
        "--data", type=lambda text: Path(text).resolve(), metavar="DIR", help="the public data sets"
    )
    parser.add_argument(
        "--beside",
        metavar="COMMAND",
        help="another version's `swarmsbl`, with its `python` in the same directory",
    )
    for name, settings in extra_options.items():
        parser.add_argument(f"--{name}", **settings)
    return parser.parse_args()


def run_benchmarks(description, benchmarks):
    """Call each of `benchmarks` with the parsed options, or only the one whose key `--only` gives."""
    options = parse_arguments(description, only={"choices": benchmarks})
    for name, benchmark in benchmarks.items():
        if options.only in (None, name):
            benchmark(options)


def print_row(*cells):
    """Print `cells` as one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title, *columns):
    """Print `title`, and the header of a Markdown table with `columns`."""
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def time_command(*command, **options):
    """Run `command` in an empty directory, and return its wall time and stdout. Exit if it fails."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        process = subprocess.run(
            list(map(str, command)), cwd=directory, capture_output=True, text=True, **options
        )
        seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(f"{command} exited with {process.returncode}:\n{process.stderr}")
    return seconds, process.stdout


def measure_command(*command):
    """Run `command`, and return its wall time, its processes' CPU time, a peak RSS in MB, and its stdout.

    The peak is that of the largest child of this process so far.
    """
    initial_cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    wall_s, output = time_command(*command)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall_s, sum(usage[:2]) - initial_cpu_s, usage.ru_maxrss * 1024 / 1e6, output


def time_run(scenario, settings=None, program=SWARMSBL_PROGRAM, **options):
    """Run `swarmsbl run` on `scenario` with `settings`, and return its wall time and its JSON result."""
    overrides = [f"--set={key}={json.dumps(value)}" for key, value in (settings or {}).items()]
    seconds, output = time_command(program, "run", scenario, "--json", *overrides, **options)
    return seconds, json.loads(output)
