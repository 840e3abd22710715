"""Tests of runs that receive signals. Each test signals only the processes that it started."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from cli_process import start_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

AGENT_COUNT = 5
TIMEOUT_SETTINGS = "radio.deadline_s=2", "radio.delay_ms=120"


def get_process_status(pid):
    """Return the state letter and the parent's ID of process `pid`, or ("X", 0) if it does not exist."""
    with suppress(OSError):
        state, parent_pid = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent_pid)
    return "X", 0


def list_descendants(pid):
    """Return the PIDs of the children, grandchildren and great-grandchildren of `pid`, as three lists."""
    parents = {int(name): get_process_status(name)[1] for name in os.listdir("/proc") if name.isdigit()}
    generations = [[pid]]
    for _ in range(3):
        generations.append(sorted(child for child, parent in parents.items() if parent in generations[-1]))
    return generations[1:]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class SwarmProcess:
    """A `swarmsbl run` subprocess whose radio delay leaves time to signal it during the run."""

    def __init__(self, directory, *settings, **options):
        settings = "basis.grid=[7,7]", "basis.width=3", "radio.delay_ms=80", *settings
        arguments = ["run", "sinc", "--json", f"--agents={AGENT_COUNT}"]
        arguments += [f"--set={setting}" for setting in settings]
        self.process = start_command(arguments, directory, **options)
        wait_until(lambda: len(list_descendants(self.process.pid)[2]) == AGENT_COUNT)
        server_pids, leader_pids, self.agent_pids = list_descendants(self.process.pid)
        self.descendant_pids = server_pids + leader_pids + self.agent_pids

    def wait_for_result(self):
        """Wait until all processes have exited, and return the parsed JSON output, or "" if it is empty."""
        output, errors = self.process.communicate(timeout=100)
        assert "Traceback" not in errors
        wait_until(lambda: all(get_process_status(pid)[0] in "XZ" for pid in self.descendant_pids))
        return output and json.loads(output)


@pytest.fixture
def start_swarm(tmp_path):
    """Yield a function that starts a `SwarmProcess` with `settings`. Each one is killed after the test."""
    swarms = []

    def start_run(*settings, **options):
        swarms.append(SwarmProcess(tmp_path, *settings, **options))
        return swarms[-1]

    yield start_run
    for swarm in swarms:
        with swarm.process:
            swarm.process.kill()


@pytest.mark.parametrize(("agent_index", "delay_s"), [(0, 0), (2, 0.25), (0, 0.4)])
def test_survivors_of_sigkill_hold_sum_of_contributors(start_swarm, agent_index, delay_s):
    swarm = start_swarm()
    time.sleep(delay_s)
    os.kill(swarm.agent_pids[agent_index], signal.SIGKILL)
    result = swarm.wait_for_result()
    assert result["status"] == "degraded"
    assert result["check"]["sum_error"] <= 1e-12
    (loss,) = result["lost"]
    assert set(result["contributors"]) | {loss["agent"]} == set(range(AGENT_COUNT))
    assert swarm.process.returncode == (0 if loss["agent"] in result["contributors"] else 3)


def test_stopped_agent_is_excluded_after_deadline(start_swarm):
    swarm = start_swarm(*TIMEOUT_SETTINGS)
    time.sleep(0.3)
    os.kill(swarm.agent_pids[1], signal.SIGSTOP)
    result = swarm.wait_for_result()
    assert len(result["contributors"]) == AGENT_COUNT - 1
    assert result["check"]["sum_error"] <= 1e-12
    assert "silent" in result["lost"][0]["cause"]
    assert swarm.process.returncode == 3


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_terminating_coordinator_leaves_no_process(start_swarm, signal_number):
    swarm = start_swarm(
        "radio.delay_ms=10000", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    time.sleep(0.3)
    os.kill(swarm.agent_pids[0], signal.SIGSTOP)
    swarm.process.send_signal(signal_number)
    assert swarm.wait_for_result() == ""
    assert swarm.process.returncode != 0


def pause_processes(pids, duration_s):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(duration_s)
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def test_pausing_all_processes_loses_no_agent(start_swarm):
    swarm = start_swarm(*TIMEOUT_SETTINGS)
    time.sleep(0.5)
    pause_processes([swarm.process.pid, *swarm.agent_pids], 5.5)  # also exceeds the coordinator's timeout
    result = swarm.wait_for_result()
    assert result["status"] == "ok"
    assert not result["warnings"]
    assert result["load"]["link_bytes"] == result["load"]["kernel_bytes"]


def test_resumed_agent_evicts_no_peer(start_swarm):
    swarm = start_swarm(*TIMEOUT_SETTINGS)
    time.sleep(0.5)
    pause_processes([swarm.agent_pids[1]], 2.1)
    result = swarm.wait_for_result()
    peer_ids = {agent["id"] for agent in result["agents"] if agent["pid"] != swarm.agent_pids[1]}
    assert result["status"] != "failed"
    assert peer_ids <= set(result["contributors"])
    assert result["check"]["sum_error"] <= 1e-12
