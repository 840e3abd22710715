"""Benchmark reading a million rows against pandas, which neither detects the format nor validates rows."""

from measure import parse_arguments, print_header, print_row  # isort: skip

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from swarmsbl.scenarios.tables.readers.survey import read_survey


def generate_tables(row_count):
    """Yield the name, the text and the `read_csv` options of each kind of table, with `row_count` rows."""
    rows = np.random.default_rng(0).uniform(0, 100, (row_count, 3)).tolist()
    csv_text = "x,y,v\n" + "".join(f"{x:.4f},{y:.4f},{v:.4f}\n" for x, y, v in rows)
    yield "x, y and a value", csv_text, {}
    yield (
        "semicolons and decimal commas",
        csv_text.replace(",", ";").replace(".", ","),
        {"sep": ";", "decimal": ","},
    )
    yield "17 digits", "x,y,v\n" + "".join(f"{x},{y},{v}\n" for x, y, v in rows), {}
    yield "blanks", csv_text.replace(",", " "), {"sep": " "}
    start_time = np.datetime64("2024-05-17T00:00:00.000")
    for name, heading, cells in (
        ("a time in seconds", "time", (k / 10 for k in range(row_count))),
        (
            "a time in ISO 8601",
            "time",
            (start_time + np.arange(row_count) * np.timedelta64(100, "ms")).astype(str),
        ),
        ("a robot", "robot", (f"r{k % 4}" for k in range(row_count))),
        ("a quoted robot", "robot", (f'"r{k % 4}"' for k in range(row_count))),
    ):
        text = "".join(map("{},{}\n".format, [heading, *cells], csv_text.split(), strict=True))
        yield f"with {name}", text, {"parse_dates": ["time"]} if "ISO" in name else {}
    log_lines = (
        f"{k / 10},r{k % 4},{47 + x / 1e3:.6f},{8 + y / 1e3:.6f},{x:.1f},{f'{v:.2f}' if k % 97 else 'NA'}\n"
        for k, (x, y, v) in enumerate(rows)
    )
    yield (
        "a log in degrees, with robots and missing values",
        "time,robot,lat,lon,alt,v\n" + "".join(log_lines),
        {},
    )


def measure_cpu_time(read, *args, **options):
    """Return the CPU time of `read(*args, **options)`."""
    start_time = time.process_time()
    read(*args, **options)
    return time.process_time() - start_time


if __name__ == "__main__":
    row_count = 100_000 if parse_arguments(__doc__).quick else 1_000_000
    print_header(f"{row_count:,} rows: CPU time, the least of five", "table", "swarmsbl", "pandas", "ratio")
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "table.csv")
        for name, text, pandas_options in generate_tables(row_count):
            file.write_text(text)
            times = [  # interleaved, so that a change in the machine's load affects both
                (
                    measure_cpu_time(read_survey, [file], ["v"]),
                    measure_cpu_time(pd.read_csv, file, **pandas_options),
                )
                for _ in range(5)
            ]
            swarmsbl_s, pandas_s = np.min(times, axis=0)
            print_row(name, f"{swarmsbl_s:.2f} s", f"{pandas_s:.2f} s", f"{swarmsbl_s / pandas_s:.1f}×")
