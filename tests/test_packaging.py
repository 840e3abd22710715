"""Tests of the wheel's contents, the commands' help and lazy imports."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from swarmsbl.coordinator.cli.app import COMMANDS

ROOT = Path(__file__).parents[1]


def test_wheel_lists_every_package_and_data_file():
    """setuptools silently omits any file that pyproject.toml does not list."""
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    directories = {name: ROOT.joinpath(*name.split(".")[1:]) for name in config["packages"]}
    patterns = [(name, "*.py") for name in directories]
    patterns += [(name, pattern) for name, globs in config["package-data"].items() for pattern in globs]
    packaged_files = {file for name, pattern in patterns for file in directories[name].glob(pattern)}
    for package in ("agents", "coordinator", "protocols", "scenarios"):
        files = {file for file in (ROOT / package).rglob("*.*") if "__pycache__" not in file.parts}
        assert files <= packaged_files


@pytest.mark.parametrize("module", ["swarmsbl", "swarmsbl.coordinator.cli.app"])
def test_import_loads_no_large_dependency(module):
    code = f"import sys, {module}; print(*{{'numpy', 'zmq', 'matplotlib', 'rich'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_help_shows_example(cli, command):
    assert f"  swarmsbl {command} " in cli(command, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize(
    "arguments",
    [["-m", "swarmsbl", "run", "sinc", "--agents=1"], ["-c", "import swarmsbl.agents.runtime.fork_server"]],
    ids=["command", "agent"],
)
def test_run_defers_imports_of_numpy_fortran_and_test_tools(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    import_log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "scipy.linalg" in import_log
    assert "numpy.f2py.crackfortran" not in import_log
    assert "numpy.testing._private" not in import_log


def test_deferred_numpy_tools_work_and_do_not_load_while_caller_iterates_modules():
    code = """
import sys, numpy as np, swarmsbl.agents.learning, scipy.linalg
[getattr(module, "__file__", None) for module in sys.modules.values()]
assert "unittest" not in sys.modules
assert "assert_equal" in dir(np.testing) and np.testing is sys.modules["numpy.testing"]
assert np.f2py.get_include()
"""
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
