"""Tests of `swarmsbl agent --out`."""

import signal

import numpy as np
import pytest

import swarmsbl

DELAY_OPTIONS = "--set", "radio.delay_ms=40"  # the run must outlast the coordinator


@pytest.fixture
def start_swarm(start_cli, port):
    """Return a function that starts a coordinator and an agent per entry of `files`, and returns them."""

    def start_processes(scenario, *arguments, files=(None,) * 3):
        address = f"127.0.0.1:{port}"
        coordinator = start_cli("coordinator", scenario, *arguments, "--out", "out", "--listen", address)
        agents = []
        for i, file in enumerate(files):
            data_options = ["--data", file] if file else []
            agents.append(
                start_cli("agent", "--coordinator", address, "--id", i, "--out", f"agent{i}", *data_options)
            )
        return coordinator, agents

    return start_processes


def test_agent_result_matches_coordinator_result(start_swarm, survey_files, tmp_path):
    coordinator, agents = start_swarm(
        "survey.toml",
        "--set=survey.holdout=0.1",
        "--set",
        f"survey.files={list(map(str, survey_files))}",
        files=[None] * 3,
    )
    outputs = [process.communicate() for process in (coordinator, *agents)]
    assert [process.returncode for process in (coordinator, *agents)] == [0] * 4, outputs
    coordinator_result = swarmsbl.open_result(tmp_path / "out")
    agent_result = swarmsbl.open_result(tmp_path / "agent1")
    assert np.array_equal(agent_result.predict([[5, 3]]), coordinator_result.predict([[5, 3]]))
    assert agent_result.load.broadcast_bytes == coordinator_result.agents[1].load.broadcast_bytes
    assert agent_result.contributors == [0, 1, 2]
    assert "reading_values" not in agent_result.arrays
    assert "robot0.csv" not in (tmp_path / "agent1/result.json").read_text()
    assert (tmp_path / "agent1/predictions.csv").exists()


def test_agents_save_results_after_coordinator_is_killed(
    start_swarm, survey_files, wait_for_stderr, tmp_path
):
    coordinator, agents = start_swarm("survey.toml", *DELAY_OPTIONS, files=survey_files)
    for agent in agents:
        wait_for_stderr(agent, "Running as agent")
    coordinator.kill()
    outputs = [agent.communicate() for agent in agents]
    assert [agent.returncode for agent in agents] == [0] * 3, outputs
    expected = swarmsbl.run(tmp_path / "survey.toml", {"survey.files": survey_files}, in_memory=True)
    for agent in range(3):
        agent_result = swarmsbl.open_result(tmp_path / f"agent{agent}")
        assert agent_result.status == "ok"
        assert np.allclose(agent_result.predict([[5, 3]]), expected.predict([[5, 3]]))


@pytest.mark.parametrize("field", ["", "robot0.csv"])
def test_patrol_agent_saves_its_map(start_swarm, survey_files, tmp_path, field):
    overrides = [
        "patrol.steps=5",
        "patrol.snapshots=1",
        "basis.width=3",
        *[f"field.file={field}"] * bool(field),
    ]
    coordinator, (agent,) = start_swarm(
        "patrol", "--agents=1", *(f"--set={text}" for text in overrides), files=[None]
    )
    assert [process.wait() for process in (agent, coordinator)] == [0, 0], agent.stderr.read()
    coordinator_result = swarmsbl.open_result(tmp_path / "out")
    agent_result = swarmsbl.open_result(tmp_path / "agent0")
    assert np.array_equal(agent_result.predict([[2, 3]]), coordinator_result.predict([[2, 3]]))


def test_coordinator_sigterm_stops_agents_without_saving(start_swarm, wait_for_stderr, tmp_path):
    coordinator, agents = start_swarm("sinc", "--agents", 2, "--set", "radio.delay_ms=5000", files=[None] * 2)
    for agent in agents:
        wait_for_stderr(agent, "Running as agent")
    coordinator.send_signal(signal.SIGTERM)
    for agent in agents:
        assert "The coordinator was stopped" in agent.communicate(timeout=10)[1]
        assert agent.returncode == 1
    assert not list(tmp_path.glob("agent*"))
