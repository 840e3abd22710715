"""Tests that runs which cannot finish terminate and report the cause."""

import pytest

import swarmsbl
from swarmsbl.coordinator.drivers import sockets

PLUGIN_SOURCE = """
import sys
import threading

from swarmsbl.extend import ESTIMATORS, PROTOCOLS, Exchange, Message


class FaultyProtocol:
    def __init__(self, place):
        self.place = place

    def maximum(self, values):
        return self.sum(values, ())


@PROTOCOLS.register("receive-only")
class ReceiveOnlyProtocol(FaultyProtocol):
    def sum(self, share, cuts):
        yield Exchange(1, hear=self.place.hears)  # waits here


@PROTOCOLS.register("skipped-step")
class SkippedStepProtocol(FaultyProtocol):
    def sum(self, share, cuts):
        yield Exchange(1 + self.place.me, Message(share), self.place.tells, self.place.hears)  # waits here
        return share


@PROTOCOLS.register("blocking")
class BlockingProtocol(FaultyProtocol):
    def sum(self, share, cuts):
        threading.Event().wait()  # waits here
        yield


@PROTOCOLS.register("busy-loop")
class BusyLoopProtocol(FaultyProtocol):
    def sum(self, share, cuts):
        while self.place.me == 1: pass  # waits here
        yield Exchange(1, Message(share), self.place.tells, self.place.hears)
        return share


@ESTIMATORS.register("thread-exit")
def exit_worker_thread(swarm, problem):
    return (yield from swarm.work(sys.exit))  # waits here


@ESTIMATORS.register("unmatched-sum")
def sum_on_one_agent(swarm, problem):
    if swarm.me == 1:
        yield from swarm.sum([[1.0]])  # waits here
    return (yield from ESTIMATORS["fmlm"](swarm, problem))
"""
SMALL_OVERRIDES = {"swarm.agents": 2, "basis.grid": [5, 5], "basis.width": 3}


@pytest.fixture
def run_failing(tmp_path):
    """Return a function that runs a faulty plug-in and checks that the error shows the stalled line."""
    (tmp_path / "faulty.py").write_text(PLUGIN_SOURCE)

    def run(overrides, **options):
        result = swarmsbl.run(
            "sinc", SMALL_OVERRIDES | overrides, plugins=[tmp_path / "faulty.py"], **options
        )
        assert result.status == "failed"
        assert not result.lost
        assert "faulty.py" in result.error, result.error
        assert "# waits here" in result.error, result.error
        return result

    return run


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("consensus.protocol", "receive-only"),
        ("consensus.protocol", "skipped-step"),
        ("estimator.method", "unmatched-sum"),
    ],
)
def test_deadlock_is_detected_before_deadline(run_failing, key, name, in_memory):
    error = run_failing({key: name, "radio.deadline_s": 1e5}, in_memory=in_memory).error
    assert "deadlock" in error
    assert repr(name) in error
    assert "Agent 1 waits for agent 0" in error
    assert "Agent 0 " in error


@pytest.mark.parametrize("name", ["blocking", "busy-loop"])
def test_blocking_plugin_is_reported_with_stack_trace(run_failing, name, monkeypatch):
    monkeypatch.setattr(sockets, "_GRACE_PERIOD_S", 1)  # a blocked agent never reports its counters
    error = run_failing({"consensus.protocol": name, "radio.deadline_s": 1}).error
    assert f"protocol {name!r} has blocked its agent" in error


def test_worker_thread_exit_fails_run(run_failing):
    assert "SystemExit" in run_failing({"estimator.method": "thread-exit"}).error


def test_rejection_during_mission_skips_waiting_for_kernel_counters(tmp_path, monkeypatch):
    from swarmsbl.coordinator.drivers.control_server import ControlServer

    rows = "".join(f"{i % 7},{i // 7},{i % 3}\n" for i in range(49))
    (tmp_path / "survey.csv").write_text("x,y,z\n" + rows)
    command_names = []
    send = ControlServer.send

    def record_command(server, routing_id, command):
        command_names.append(type(command).__name__)
        send(server, routing_id, command)

    monkeypatch.setattr(ControlServer, "send", record_command)
    survey = {"survey": {"files": str(tmp_path / "survey.csv")}, "swarm": {"agents": 2}}
    with pytest.raises(swarmsbl.BadInput):
        swarmsbl.run(survey, {"basis.width": 1e-12})
    assert list(dict.fromkeys(command_names)) == ["Assignment", "Start", "Stop", "Shutdown"]
