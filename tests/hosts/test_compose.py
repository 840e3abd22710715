"""Tests of the compose file on a real Docker engine, in a copy of the checkout."""

import json
import os
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import swarmsbl

pytestmark = [pytest.mark.containers, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
OWNER_UID = 4321 if os.geteuid() == 0 else None
"""The owner of the copy when the tests run as root, which would bypass file permissions."""
STATUS_OPTIONS = ("--attach", "coordinator", "--exit-code-from", "coordinator")
"""The README's options, with which `up` returns the run's exit status."""
CANARY_SECRET = secrets.token_hex(32)


def read_stdout(*command, **options):
    """Run `command` and return its stdout. Raises if it fails."""
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


class Project:
    """A compose project in `directory`. Calling it runs a compose command and returns its stdout."""

    def __init__(self, command, directory):
        self.command, self.directory = command, directory

    def __call__(self, *args, **variables):
        return read_stdout(*self.command, *args, cwd=self.directory, env=os.environ | variables)

    def get_exit_status(self):
        return int(self("ps", "--all", "--format", "{{.ExitCode}}", "coordinator"))

    def start_up(self, *args, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            [*self.command, "up", *args], cwd=self.directory, env=os.environ | variables, **pipes
        )

    def run_up(self, *args, **variables):
        """Run `up` until it exits, and return its stdout and stderr."""
        return self.start_up(*args, **variables).communicate()[0]

    def start_and_wait_for_agent(self, *args, **variables):
        """Start `up`, and return its process once an agent is running."""
        up_process, deadline = self.start_up(*args, **variables), time.monotonic() + 120
        while "Running as agent" not in self("logs", "agent", **variables):
            assert up_process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return up_process

    def load_last_run(self):
        """Return the JSON result and the weights of the most recent run."""
        file = max(self.directory.glob("runs/*/result.json"), key=lambda file: file.stat().st_mtime)
        with np.load(file.with_name("estimate.npz")) as arrays:
            return json.loads(file.read_text()), arrays["weights"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Copy the checkout, add files that must not reach the image, and build the image."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and not subprocess.run([*command, "ls"], capture_output=True).returncode:
            break
    else:
        pytest.skip("needs Docker, with compose")
    directory = tmp_path_factory.mktemp("compose") / f"swarmsbl-{secrets.token_hex(4)}"
    shutil.copytree(ROOT, directory, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache", "runs"))
    for canary_path in ("swarm.secret", "scenarios/key.txt"):
        (directory / canary_path).write_text(CANARY_SECRET)
    if OWNER_UID:
        read_stdout("chown", "-R", f"{OWNER_UID}:{OWNER_UID}", directory)
    project = Project(command, directory)
    project("build")
    return project


@pytest.fixture
def compose(project):
    yield project
    project("down", "--volumes", "--remove-orphans")


def assert_weights_close(weights, expected):
    """Assert that `weights` are close to those of `expected`. The image may have another NumPy build."""
    assert np.linalg.norm(weights - expected.arrays["weights"]) <= 1e-8 * np.linalg.norm(weights)


def test_up_matches_local_run_is_repeatable_and_leaks_no_secret(compose):
    logs = compose.run_up("--build")
    result, weights = compose.load_last_run()
    assert compose.get_exit_status() == 0
    assert "Status     ok" in logs
    assert_weights_close(weights, swarmsbl.run("sinc"))
    assert len({agent["host"] for agent in result["agents"]}) == 10
    assert result["load"]["kernel_bytes"] == result["load"]["link_bytes"]

    secret = compose(
        "run", "--rm", "--no-deps", "--entrypoint", "cat", "agent", "/secret/swarm.secret"
    ).strip()
    inspect_output = read_stdout("docker", "inspect", *compose("ps", "--all", "--quiet").split())
    assert len(secret) == 64
    assert secret not in logs + inspect_output + json.dumps(result)
    grep_command = f"grep -rlF -e {secret} -e {CANARY_SECRET} /usr/local /swarm /tmp /secret /source || true"
    assert (
        read_stdout("docker", "run", "--rm", "--user=0", "--entrypoint=sh", "swarmsbl", "-c", grep_command)
        == ""
    )

    compose("up")
    assert compose.get_exit_status() == 0
    assert len(list(compose.directory.glob("runs/sinc-*/result.json"))) == 2
    script = "cat runs/*/* > /dev/null && rm -r runs"
    read_stdout(
        "sh",
        "-c",
        script,
        cwd=compose.directory,
        user=OWNER_UID,
        group=OWNER_UID,
        extra_groups=OWNER_UID and [],
    )


def test_plugin_runs_in_every_container(compose):
    compose("up", AGENTS="3", PLUGIN="./examples/quantised_gossip.py", OPTIONS="--protocol gossip")
    result, weights = compose.load_last_run()
    assert compose.get_exit_status() == 0
    assert result["load"]["rounds"] == 100
    settings = {"swarm.agents": 3, "consensus.protocol": "gossip"}
    assert_weights_close(
        weights, swarmsbl.run("sinc", settings, plugins=ROOT / "examples/quantised_gossip.py")
    )


def test_environment_sets_agent_count_and_scenario(compose):
    compose("up", AGENTS="20", SCENARIO="terrain")
    result, weights = compose.load_last_run()
    assert len({agent["host"] for agent in result["agents"]}) == 20
    assert_weights_close(weights, swarmsbl.run("terrain", {"swarm.agents": 20}, in_memory=True))


def test_custom_scenario_reads_mounted_data(compose, survey_files, tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "mine.toml").write_text('[survey]\nfiles = "robot*.csv"\nvalue = "depth"\n')
    compose("up", AGENTS="3", DATA=str(tmp_path), SCENARIO="/data/mine.toml", OPTIONS="--seed 5")
    result, weights = compose.load_last_run()
    assert result["scenario"]["seed"] == 5
    assert_weights_close(weights, swarmsbl.run(tmp_path / "mine.toml", {"swarm.agents": 3}, in_memory=True))


@pytest.mark.parametrize(
    ("variables", "expected_status", "expected_text"),
    [
        ({"OPTIONS": "--report"}, 0, "Status     ok"),
        ({"OPTIONS": "--report --topology line --set radio.crash=[{agent=1,round=1}]"}, 1, "swarm split"),
        ({"SCENARIO": "sink"}, 1, "Did you mean 'sinc'?"),
    ],
)
def test_readme_command_returns_status_and_stops_all_containers(
    compose, variables, expected_status, expected_text
):
    assert f"docker compose up --build {' '.join(STATUS_OPTIONS)}" in (ROOT / "README.md").read_text()
    old_reports = set(compose.directory.glob("runs/*/report.html"))
    with compose.start_up(*STATUS_OPTIONS, AGENTS="3", **variables) as up_process:
        assert expected_text in up_process.communicate()[0]
    assert up_process.returncode == expected_status
    assert compose("ps", "--quiet") == ""
    # The report is written last, long after the agents have exited.
    assert len(set(compose.directory.glob("runs/*/report.html")) - old_reports) == ("OPTIONS" in variables)


def test_invalid_scenario_exits_with_status_2(compose):
    assert "Did you mean 'sinc'?" in compose.run_up(AGENTS="2", SCENARIO="sink")
    assert compose.get_exit_status() == 2


def test_killed_container_gives_degraded_result(compose):
    variables = {"AGENTS": "4", "OPTIONS": "--set radio.delay_ms=1500"}
    with compose.start_and_wait_for_agent(*STATUS_OPTIONS, **variables) as up_process:
        killed_container = compose("ps", "--quiet", "agent").split()[0]
        read_stdout("docker", "kill", killed_container)
        up_process.communicate()
    result, _ = compose.load_last_run()
    (lost,) = result["lost"]
    assert up_process.returncode == 3
    assert result["status"] == "degraded"
    assert len(result["contributors"]) == 3
    assert killed_container.startswith(result["agents"][lost["agent"]]["host"])
    assert result["check"]["sum_error"] < 1e-12


def test_containers_are_unprivileged_and_stop_gracefully(compose):
    with compose.start_and_wait_for_agent(AGENTS="2", OPTIONS="--set radio.delay_ms=15000") as up_process:
        containers = compose("ps", "--quiet").split()
        for container in containers:
            users = read_stdout("docker", "top", container, "-o", "uid,pid").split()[2::2]
            assert users
            assert "0" not in users
            assert read_stdout("docker", "port", container) == ""
        compose("stop")
        up_process.communicate()
    exit_codes = read_stdout("docker", "inspect", "--format", "{{.State.ExitCode}}", *containers).split()
    assert len(exit_codes) == 3
    assert "137" not in exit_codes  # 128 + SIGKILL


def test_live_swarm_matches_local_run(compose):
    compose.run_up(SCENARIO="patrol", AGENTS="4", OPTIONS="--set patrol.steps=20")
    result, weights = compose.load_last_run()
    assert compose.get_exit_status() == 0
    assert result["timeline"][-1]["readings"] == [80] * 4
    assert_weights_close(
        weights, swarmsbl.run("patrol", {"swarm.agents": 4, "patrol.steps": 20}, in_memory=True)
    )


@pytest.fixture
def log_path(tmp_path):
    """Return the path of a log of three readings, which any user can read."""
    path = tmp_path / "log.csv"
    path.write_text("x,y,depth\n0,0,5.1\n1,0,5.4\n2,1,6.0\n")
    path.chmod(0o644)
    return path


@pytest.fixture
def volume_name(compose):
    """Yield an unused volume name, and remove that volume afterwards."""
    name = f"swarmsbl-{secrets.token_hex(4)}"
    yield name
    compose("down", "--remove-orphans")  # a volume in use cannot be removed
    read_stdout("docker", "volume", "rm", "--force", name)


def wait_for_node_status(container, state_directory, predicate, uid=10001, timeout_s=60):
    """Poll `status.json` in `state_directory` as `uid` until it satisfies `predicate`, and return it."""
    command = ["docker", "exec", f"--user={uid}", container, "cat", f"{state_directory}/status.json"]
    deadline = time.monotonic() + timeout_s
    while True:
        process = subprocess.run(command, capture_output=True, text=True)
        if not process.returncode and predicate(status := json.loads(process.stdout)):
            return status
        assert time.monotonic() < deadline, process.stdout + process.stderr
        time.sleep(0.5)


def test_node_resumes_in_replaced_container(compose, log_path, volume_name):
    def start_node(name, run_options=(), node_options=()):
        container = f"{compose.directory.name}-{name}"
        compose(
            *("run", "--detach", "--no-deps", "--name", container, *run_options, "agent", "node", name),
            *("--listen=0.0.0.0:7701", "--advertise", container, "--width=0.5", *node_options),
        )
        return container

    compose("run", "--rm", "setup")
    base = start_node("base", node_options=["--state=/tmp/base"])
    rover_options = {
        "run_options": ["-v", f"{volume_name}:/swarm", "-v", f"{log_path}:/log.csv:ro"],
        "node_options": ["--state=rover", f"--peer={base}:7701", "--follow=/log.csv", "--value=depth"],
    }
    rover = start_node("rover", **rover_options)
    wait_for_node_status(base, "/tmp/base", lambda status: status["mapped"] == {"rover": 3})

    read_stdout("docker", "stop", rover)
    assert read_stdout("docker", "inspect", "--format", "{{.State.ExitCode}}", rover) == "0\n"
    read_stdout("docker", "rm", rover)
    with log_path.open("a") as log:
        log.write("3,3,5.0\n")
    start_node("rover", **rover_options)
    wait_for_node_status(base, "/tmp/base", lambda status: status["mapped"] == {"rover": 4})


def test_node_without_secret_file_admits_only_its_own_user(compose, log_path):
    def get_node_arguments(name, *options):
        return "node", name, "--width=0.5", f"--state=/tmp/{name}", *options

    container = compose(
        *("run", "--detach", "--no-deps", "-e", "SWARMSBL_SECRET_FILE=", "-v", f"{log_path}:/log.csv:ro"),
        "agent",
        *get_node_arguments("rover", "--listen=127.0.0.1:7701", "--follow=/log.csv", "--value=depth"),
    ).strip()
    for name, uid in ("same-user", 10001), ("other-user", 10002):
        arguments = get_node_arguments(name, "--listen=127.0.0.1:0", "--peer=127.0.0.1:7701")
        read_stdout("docker", "exec", "--detach", f"--user={uid}", container, "swarmsbl", *arguments)

    wait_for_node_status(container, "/tmp/same-user", lambda status: status["readings"] == {"rover": 3})
    status = wait_for_node_status(container, "/tmp/other-user", lambda status: status["warnings"], uid=10002)
    assert "refused the handshake" in status["warnings"][0]
    assert status["readings"] == {}
