"""End-to-end tests of runs, over real sockets unless a test sets `in_memory`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import swarmsbl
from swarmsbl.coordinator.result_loader import open_result

SMALL_OVERRIDES = {"swarm.agents": 5, "basis.grid": [7, 7], "basis.width": 3.0, "consensus.trace_fits": 0}
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's counters")


def run_with_both_drivers(overrides):
    """Return the results of the small scenario with `overrides`, over sockets and then in memory."""
    return [
        swarmsbl.run("sinc", SMALL_OVERRIDES | overrides, in_memory=in_memory) for in_memory in (False, True)
    ]


@pytest.mark.parametrize("topology", ["complete", "ring", "line", "star", "grid", "geometric", "random"])
def test_default_settings_give_every_agent_central_fit(topology):
    result = swarmsbl.run("sinc", {"swarm.topology": topology}, in_memory=True)
    assert len({row.tobytes() for row in result.arrays["weights"]}) == 1
    assert result.check.sum_error <= 1e-12
    assert result.check.central_gap <= 1e-6
    assert result.load.broadcast_bytes <= (115_000 if topology == "complete" else 200_000)


@requires_linux
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"consensus.protocol": "average", "consensus.payload": "dense"},
        {"consensus.protocol": "chebyshev", "swarm.topology": "grid"},
        {"swarm.topology": "directed-ring"},
        {"swarm.agents": 1},
    ],
    ids=str,
)
def test_socket_and_memory_runs_match_each_other_and_kernel_counters(overrides):
    socket_result, memory_result = run_with_both_drivers(overrides)
    assert socket_result.status == "ok"
    assert socket_result.check.sum_error <= 1e-9
    assert socket_result.arrays["weights"].tobytes() == memory_result.arrays["weights"].tobytes()
    for counter_name in ("rounds", "messages", "values", "broadcast_bytes", "link_bytes"):
        assert socket_result.load[counter_name] == memory_result.load[counter_name]
    assert socket_result.load.kernel_bytes == socket_result.load.link_bytes
    assert socket_result.load.repair_bytes == 0
    assert len({agent.pid for agent in socket_result.agents} - {os.getpid()}) == len(socket_result.agents)


@requires_linux
@pytest.mark.parametrize(("protocol", "loss"), [("tree", 0.3), ("average", 0.1), ("chebyshev", 0.3)])
def test_packet_loss_over_sockets_gives_identical_weights(protocol, loss):
    overrides = SMALL_OVERRIDES | {"consensus.protocol": protocol, "consensus.tolerance": 1e-4}
    lossy = swarmsbl.run("sinc", overrides | {"radio.loss": loss, "radio.jitter_ms": 1})
    lossless = swarmsbl.run("sinc", overrides, in_memory=True)
    assert lossy.arrays["weights"].tobytes() == lossless.arrays["weights"].tobytes()
    assert lossy.load.repair_bytes > 0
    assert lossy.load.values == lossless.load.values
    assert lossy.load.kernel_bytes == lossy.load.link_bytes


def test_average_protocol_value_count_matches_paper():
    overrides = SMALL_OVERRIDES | {"consensus.protocol": "average", "consensus.payload": "dense"}
    load = swarmsbl.run("sinc", overrides, in_memory=True).load
    assert load.values == 5 * load.rounds * (50 * 53 // 2 + 2)  # yᵀy and the count are the extras


def test_bit_rate_determines_consensus_time():
    socket_result, memory_result = run_with_both_drivers(
        {"radio.bits_per_second": 250e3, "privacy.secure_aggregation": False}
    )
    message_duration_s = 8 * 8 * (13 * 13 + 2 * 49) / 250e3
    # The sum takes two hops up the tree and two down.
    assert 4 * message_duration_s < memory_result.seconds.consensus < 5 * message_duration_s
    assert socket_result.seconds.consensus > 4 * message_duration_s


def test_scheduled_crash_excludes_only_crashed_agent():
    for result in run_with_both_drivers({"radio.crash": [{"agent": 0, "round": 1}]}):
        assert (result.status, result.exit_status, result.contributors) == ("degraded", 0, [1, 2, 3, 4])
        assert result.check.sum_error <= 1e-12
        assert result.arrays["count"] == 4 * 9


def test_split_swarm_saves_each_partition(cli, tmp_path):
    crash = "radio.crash=[{agent=2, round=1}]"
    process = cli(
        "run", "sinc", "--agents", 6, "--topology", "line", "--set", crash, "--out", "out", status=1
    )
    assert "split into 2 parts: 3-5; 0, 1" in process.stdout
    result = open_result(tmp_path / "out")
    assert [part.contributors for part in result.parts] == [[3, 4, 5], [0, 1]]
    assert all(part.check.sum_error <= 1e-12 for part in result.parts)
    assert result.arrays["part_1_weights"].shape == (2, 226)


@pytest.fixture
def matrices(tmp_path):
    """Write three agents' matrices and their scenario to `tmp_path`, and return the pooled Phi and y."""
    rng = np.random.default_rng(0)
    Phi = rng.normal(size=(60, 30))
    y = 2 * Phi[:, 3] - Phi[:, 17] + 0.01 * rng.normal(size=60)
    for agent, rows in enumerate(np.split(np.arange(60), [25, 25])):
        np.savez(tmp_path / f"agent_{agent}.npz", Phi=Phi[rows], y=y[rows])
    (tmp_path / "matrices.toml").write_text(
        "[matrices]\nfiles = 'agent_*.npz'\n[estimator]\nnoise_std = 0.01"
    )
    return Phi, y


def test_user_matrices_give_posterior_of_equation_4(cli, tmp_path, matrices):
    Phi, y = matrices
    output = json.loads(cli("run", "matrices.toml", "--json", "--out", "out").stdout)
    assert output == json.loads((tmp_path / "out/result.json").read_text())
    assert [agent["readings"] for agent in output["agents"]] == [25, 0, 35]
    with np.load(tmp_path / "out/estimate.npz", allow_pickle=False) as saved:
        active = Phi[:, saved["support"]]
        covariance = np.linalg.inv(active.T @ active / 1e-4 + np.diag(1 / saved["gamma"][saved["support"]]))
        np.testing.assert_allclose(saved["covariance"], covariance, atol=1e-14)
        np.testing.assert_allclose(saved["weights"][1, saved["support"]], covariance @ active.T @ y / 1e-4)
        np.testing.assert_allclose(saved["weights"][:, [3, 17]], [[2, -1]] * 3, atol=0.01)


def test_invalid_matrices_are_rejected_without_output(cli, tmp_path, matrices):
    np.savez(tmp_path / "agent_1.npz", Phi=np.full((2, 30), np.nan), y=np.ones(2))
    message = cli("run", "matrices.toml", status=2).stderr
    assert "agent_1.npz" in message
    assert "NaN" in message
    assert message.count("\n") == 1
    assert not (tmp_path / "runs").exists()


def test_saved_run_is_not_overwritten_and_can_be_rerun(cli, tmp_path):
    cli("run", "sinc", "--in-memory", "--seed", 3, "--out", "first")
    assert "already holds" in cli("run", "sinc", "--out", "first", status=2).stderr
    cli("run", "first/rerun.toml", "--in-memory", "--out", "second")
    first, second = open_result(tmp_path / "first"), open_result(tmp_path / "second")
    assert first.scenario["seed"] == 3
    assert np.array_equal(first.arrays["weights"], second.arrays["weights"])


def test_script_needs_no_main_guard_and_may_shadow_subpackage_names(tmp_path):
    for name in ("agents", "scenarios", "protocols"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    script = "import swarmsbl\nprint(swarmsbl.run('sinc', {'swarm.agents': 2}).contributors)"
    (tmp_path / "study.py").write_text(script)
    process = subprocess.run([sys.executable, "study.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[0, 1]\n", "")


def test_compare_runs_every_protocol_and_payload_on_same_data(cli, tmp_path):
    options = [f"--set={key}={value}" for key, value in (SMALL_OVERRIDES | {"swarm.agents": 4}).items()]
    results = json.loads(cli("compare", "sinc", *options, "--in-memory", "--json", "--out", "out").stdout)
    assert len({str(result["scenario"]["consensus"]) for result in results}) == 14
    *exact_rmses, cells_rmse, readings_rmse = (result["estimate"]["rmse"] for result in results)
    assert np.ptp([*exact_rmses, readings_rmse]) < 1e-6
    assert cells_rmse == pytest.approx(readings_rmse, rel=0.1)
    average = next(result for result in results if result["scenario"]["consensus"]["protocol"] == "average")
    (paper,) = json.loads((tmp_path / "out/comparison.json").read_text())["computed"]
    assert paper["values"] == pytest.approx(4 * average["load"]["rounds"] * 50 * 53 / 2, rel=0.1)
    assert results[-1]["scenario"]["consensus"]["payload"] == "readings"
    assert "computed" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
