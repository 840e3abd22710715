"""Run every benchmark and print its tables as Markdown. A full run takes about an hour on two idle cores."""

import subprocess
import sys
from pathlib import Path

from measure import parse_arguments

BENCHMARK_NAMES = (
    *("payloads", "imperfect", "inexact_sums", "sensing", "privacy", "exceedance"),  # these measure no time
    *(
        "commands",
        "solver",
        "surveys",
        "local_fit",
        "map_options",
        "changing_maps",
        "consensus",
        "algorithms",
        "secure_aggregation",
        "robustness",
        "tables",
        "robot_logs",
    ),
    *("networks", "exploration", "sweeps", "live", "live_time", "radios", "hosts"),
)

if __name__ == "__main__":
    parse_arguments(__doc__)
    failed_names = []
    for name in BENCHMARK_NAMES:
        print(f"\n## {name}", flush=True)
        if subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py"), *sys.argv[1:]]):
            failed_names.append(name)
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)
