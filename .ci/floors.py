"""Install the lowest dependency versions that pyproject.toml allows, and run the main commands on them."""

import math
import re
import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRA_NAMES = ["sklearn", "dask", "ros", "px4", "netcdf", "geotiff"]
SMALL_RUN = "--agents=3 --set=basis.grid=5 --set=basis.width=4"
COMMANDS = [
    "--help",
    "run --help",
    "scenarios",
    f"run sinc {SMALL_RUN} --out=run",
    "report run",
    f"run sinc {SMALL_RUN} --protocol=push-sum --set=radio.loss=0.1 --set=radio.crash=[{{agent=1,round=2}}]",
    "run explore --agents=2 --set=explore.steps=3 --set=basis.grid=5",
    "map survey.csv --agents=2 --report --threshold=0.5 --export=geotiff --export=netcdf --out=map",
    "map map/map.nc --value=mean --agents=2 --set=basis.grid=5 --set=basis.width=2000",
    "map survey.ulg --value=sonar.depth --agents=2",
    "map bag --value=/fix.altitude --agents=2",
    "graph survey.csv --agents=2",
    f"compare sinc {SMALL_RUN} --in-memory",
    f"sweep sinc {SMALL_RUN} --vary=radio.loss=0,0.1 --runs=1 --jobs=1",
    "secret swarm.secret",
]
LOGS_SCRIPT = """
import pathlib, sys, numpy
sys.path.append(sys.argv[1])
from log_writers import write_bag, write_ulog
lon, lat, depth = numpy.loadtxt("survey.csv", delimiter=",", skiprows=1).T
times = numpy.arange(1.0, len(depth) + 1)
fields = {"timestamp": times * 1e6, "lon": lon, "lat": lat, "depth": depth}
write_ulog(pathlib.Path("survey.ulg"), {"sonar": fields})
fields = {"longitude": lon, "latitude": lat, "altitude": depth}
write_bag(pathlib.Path("bag"), {"/fix": ("sensor_msgs/msg/NavSatFix", times, fields)})
"""
EXTRAS_SCRIPT = """
import subprocess, sys
import distributed, numpy, swarmsbl
swarmsbl.FMLMRegressor().fit(numpy.eye(5), numpy.arange(5.0)).predict(numpy.eye(5))
local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
with distributed.LocalCluster(n_workers=1, processes=False, **local) as cluster:
    subprocess.run([*sys.argv[1:], "--dask", cluster.scheduler_address], check=True)
"""


def run_commands(bin_directory, directory):
    """Run `COMMANDS`, the optional features and a remote agent in `directory`, from `bin_directory`."""
    swarmsbl = bin_directory / "swarmsbl"
    options = {"cwd": directory, "stdout": subprocess.DEVNULL}
    rows = [(8 + i % 9 / 100, 47 + i // 9 / 100, math.sin(i / 7)) for i in range(81)]
    (directory / "survey.csv").write_text("lon,lat,depth\n" + "".join(f"{x},{y},{z}\n" for x, y, z in rows))
    subprocess.run([bin_directory / "python", "-c", LOGS_SCRIPT, ROOT / "benchmarks"], check=True, **options)
    for command in COMMANDS:
        print("swarmsbl", command, flush=True)
        subprocess.run([swarmsbl, *command.split()], check=True, **options)
    sweep_args = f"sweep sinc {SMALL_RUN} --runs=1 --no-report".split()
    subprocess.run(
        [bin_directory / "python", "-c", EXTRAS_SCRIPT, swarmsbl, *sweep_args], check=True, **options
    )

    secret_option = "--secret-file=swarm.secret"
    coordinator_command = [
        swarmsbl,
        "coordinator",
        "sinc",
        "--agents=1",
        "--listen=127.0.0.1:0",
        secret_option,
    ]
    with subprocess.Popen(coordinator_command, stderr=subprocess.PIPE, text=True, **options) as coordinator:
        address = re.search(r"127\.0\.0\.1:\d+", coordinator.stderr.readline())[0]
        subprocess.run([swarmsbl, "agent", "--coordinator", address, secret_option], check=True, **options)
        if coordinator.wait():
            raise SystemExit(coordinator.stderr.read())


if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + [
        requirement for name in EXTRA_NAMES for requirement in project["optional-dependencies"][name]
    ]
    pins = [requirement.replace(">=", "==") for requirement in requirements]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # A copied interpreter loses its relative library path, and rasterio would load an older libexpat.
        venv.create(directory / "venv", symlinks=True, with_pip=True)
        subprocess.run([directory / "venv/bin/pip", "install", "-q", "-e", ROOT, *pins], check=True)
        run_commands(directory / "venv/bin", directory)
