"""Benchmark reading a log of a million messages against its format's own library, which joins nothing."""

from measure import parse_arguments, print_header, print_row  # isort: skip

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import netCDF4
import numpy as np
from log_writers import write_bag, write_netcdf, write_ulog
from pyulog import ULog
from rosbags.highlevel import AnyReader

from swarmsbl.scenarios.tables.log_formats import get_log_format
from swarmsbl.scenarios.tables.options import LogOptions, TimeOptions
from swarmsbl.scenarios.tables.readers.survey import read_survey
from swarmsbl.scenarios.tables.robot_logs.join import read_log
from swarmsbl.scenarios.tables.row_report import ColumnRoles

READINGS_PER_FIX = 9


def write_log(directory, storage, message_count):
    """Write a log of `message_count` messages in `storage`, and return its path and the field to map."""
    fix_count = message_count // (READINGS_PER_FIX + 1)
    times = 1.7e9 + np.arange(message_count if storage == "netcdf" else message_count - fix_count) / 90
    fix_times = times if storage == "netcdf" else np.linspace(times[0], times[-1], fix_count)
    longitudes, latitudes = 8.5 + np.sin(fix_times / 70) / 100, 47.4 + np.sin(fix_times / 110) / 100
    values = np.random.default_rng(0).normal(20, 1, len(times))
    if storage == "netcdf":
        variables = {
            "time": ("obs", times, {"units": "seconds since 1970-01-01"}),
            "lon": ("obs", longitudes, {"units": "degrees_east"}),
            "lat": ("obs", latitudes, {"units": "degrees_north"}),
            "temperature": ("obs", values, {}),
        }
        return write_netcdf(directory / "log.nc", variables), "temperature"
    if storage == "ulog":
        topics = {
            "sensor_gps": {
                "timestamp": fix_times * 1e6,
                "longitude_deg": longitudes,
                "latitude_deg": latitudes,
            },
            "sensor_baro": {"timestamp": times * 1e6, "temperature": values},
        }
        return write_ulog(directory / "log.ulg", topics), "sensor_baro.temperature"
    topics = {
        "/fix": ("sensor_msgs/msg/NavSatFix", fix_times, {"longitude": longitudes, "latitude": latitudes}),
        "/water": ("sensor_msgs/msg/Temperature", times, {"temperature": values}),
    }
    return write_bag(
        directory / ("log.bag" if storage == "ros1" else "log"), topics, storage
    ), "/water.temperature"


def read_with_library(path, _):
    """Decode every message of `path` with its format's library."""
    if path.suffix == ".ulg":
        ULog(str(path))
    elif path.suffix == ".nc":
        with netCDF4.Dataset(path) as dataset:
            for variable in dataset.variables.values():
                variable[:]
    else:
        with AnyReader([path]) as reader:
            for connection, _, data in reader.messages():
                reader.deserialize(data, connection.msgtype)


def read_joined_table(path, value):
    """Decode `path`, and interpolate the position of each reading of `value`."""
    read_log(path, get_log_format(path), ColumnRoles(value=value), None, TimeOptions(), LogOptions())


def read_projected_survey(path, value):
    """Read `path` as `map` does, which also validates and projects the rows, as for any table."""
    report = read_survey([path], [value]).input_report
    assert report.rows_used == report.rows_read


def measure_reading(read, *args):
    """Return the least CPU time of two calls of `read(*args)`, and this process's peak memory in MB."""
    times = []
    for _ in range(2):
        start_time = time.process_time()
        read(*args)
        times.append(time.process_time() - start_time)
    # Unlike `ru_maxrss`, this is not inherited from the parent.
    return min(times), int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def run_in_subprocess(function, *args):
    """Return `function(*args)` from a fresh interpreter."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


if __name__ == "__main__":
    storages = ["mcap", "sqlite3", "ros1", "ulog", "netcdf"]
    options = parse_arguments(__doc__, only={"choices": storages})
    message_count = 50_000 if options.quick else 1_000_000
    print_header(
        f"{message_count:,} messages: CPU time, the least of two, and its ratio to the library's",
        *("log", "library", "read and joined", "also validated and projected", "peak memory"),
    )
    for storage in [options.only] if options.only else storages:
        with tempfile.TemporaryDirectory() as directory:
            log = run_in_subprocess(write_log, Path(directory), storage, message_count)
            (library_s, _), *measurements = (
                run_in_subprocess(measure_reading, read, *log)
                for read in (read_with_library, read_joined_table, read_projected_survey)
            )
        times = [f"{seconds:.2f} s, {seconds / library_s:.2f}×" for seconds, _ in measurements]
        print_row(storage, f"{library_s:.2f} s", *times, f"{measurements[-1][1]:.0f} MB")
