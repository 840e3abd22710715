"""Tests of D-R-ARD, which solves each reweighted lasso problem by consensus ADMM."""

import numpy as np
import pytest

import swarmsbl

SMALL_OVERRIDES = {
    "swarm.agents": 3,
    "field.readings": 20,
    "field.snr_db": 5,
    "basis.grid": 4,
    "basis.width": 4.0,
}
D_R_ARD_OVERRIDES = SMALL_OVERRIDES | {"estimator.method": "d-r-ard"}
PAPER_MODEL_OVERRIDES = {"basis.constant": False, "estimator.max_variance": "inf"}


@pytest.mark.parametrize(
    ("model_overrides", "rho"), [({}, "auto"), (PAPER_MODEL_OVERRIDES, "auto"), (PAPER_MODEL_OVERRIDES, 2.5)]
)
def test_admm_matches_central_r_ard(model_overrides, rho):
    distributed = swarmsbl.run(
        "sinc", D_R_ARD_OVERRIDES | model_overrides | {"estimator.rho": rho}, in_memory=True
    )
    central_overrides = {"swarm.agents": 1, "field.readings": 60, "estimator.method": "r-ard"}
    central = swarmsbl.run("sinc", SMALL_OVERRIDES | model_overrides | central_overrides, in_memory=True)
    assert distributed.estimate.converged
    assert distributed.check.central_gap < 1e-3
    np.testing.assert_allclose(distributed.arrays["weights"][2], central.arrays["weights"][0], atol=1e-3)


def build_block_overrides(agent_count, reading_count):
    """Return overrides for one agent with `agents` ADMM blocks of `readings` readings each."""
    return {
        "swarm.agents": 1,
        "field.readings": agent_count * reading_count,
        "estimator.admm_blocks": agent_count,
    }


@pytest.mark.parametrize(
    ("snr_db", "agents", "readings"), [(0, 10, 9), (30, 10, 9), (15, 40, 2), (15, 2, 400)]
)
def test_auto_rho_converges_for_any_snr_and_swarm_size(snr_db, agents, readings):
    overrides = {"estimator.method": "d-r-ard", "field.snr_db": snr_db} | build_block_overrides(
        agents, readings
    )
    result = swarmsbl.run("sinc", overrides, in_memory=True)
    details = result.estimate.details
    assert result.estimate.converged
    assert result.check.central_gap < 1e-3
    assert details["admm_iterations"] < 20 * details["ard_iterations"]


def test_fixed_rho_matches_reference_admm_iterations():
    rho, rng = 0.7, np.random.default_rng(0)
    partitions = [(rng.standard_normal((4, 6)), rng.standard_normal(4)) for _ in range(3)]
    v, u = np.zeros(6), np.zeros((3, 6))
    for _ in range(9):  # with λ = 4 and z = 1
        w = [
            np.linalg.solve(4 * A.T @ A + rho * np.eye(6), 4 * A.T @ y + rho * (v - u_k))
            for (A, y), u_k in zip(partitions, u, strict=True)
        ]
        s = u + 1.8 * np.array(w) - 0.8 * v
        v = np.sign(s.mean(axis=0)) * np.maximum(np.abs(s.mean(axis=0)) - 1 / (3 * rho), 0)
        u = s - v
    estimator = {"method": "d-r-ard", "rho": rho, "admm_iterations": 9, "noise_std": 0.5}

    result = swarmsbl.run({"matrices": {"files": partitions}, "estimator": estimator}, in_memory=True)
    np.testing.assert_allclose(result.arrays["weights"][0], v, atol=1e-12)


@pytest.mark.parametrize("rho", ["auto", 300])
def test_admm_blocks_match_same_number_of_agents(rho):
    overrides = (
        D_R_ARD_OVERRIDES | PAPER_MODEL_OVERRIDES | {"estimator.rho": rho, "estimator.admm_iterations": 40}
    )
    distributed, single_agent = (
        swarmsbl.run("sinc", overrides | extra_overrides, in_memory=True)
        for extra_overrides in ({}, build_block_overrides(3, 20))
    )
    assert not single_agent.estimate.converged
    assert single_agent.estimate.details == distributed.estimate.details
    np.testing.assert_allclose(single_agent.arrays["weights"][0], distributed.arrays["weights"][0], atol=1e-9)


def test_auto_rho_tolerates_inexact_sums_of_singular_D():
    overrides = {"field.readings": 3, "swarm.topology": "line", "consensus.protocol": "chebyshev"}
    result = swarmsbl.run(
        "sinc", D_R_ARD_OVERRIDES | overrides | {"consensus.tolerance": 1e-6}, in_memory=True
    )
    assert result.estimate.converged
    assert result.check.central_gap < 1e-3


@pytest.mark.parametrize("rho", [1e-6, 1e6])
def test_small_steps_are_not_reported_as_convergence(rho):
    overrides = {"estimator.rho": rho, "estimator.admm_iterations": 203}
    result = swarmsbl.run("sinc", D_R_ARD_OVERRIDES | overrides, in_memory=True)
    assert result.estimate.converged is False
    assert "estimator.rho" in result.warnings[0]
    assert result.estimate.details["admm_iterations"] == 203
    assert result.check.central_gap > 0.1


@pytest.mark.parametrize(
    "network_overrides",
    [
        {"consensus.protocol": "chebyshev", "swarm.topology": "line"},
        {"swarm.topology": "directed-ring"},
        {"radio.loss": 0.2},
    ],
)
def test_admm_iterates_are_independent_of_network(network_overrides):
    overrides = D_R_ARD_OVERRIDES | {"estimator.admm_iterations": 25}
    expected, actual = (
        swarmsbl.run("sinc", overrides | extra_overrides, in_memory=True)
        for extra_overrides in ({}, network_overrides)
    )
    np.testing.assert_allclose(actual.arrays["weights"], expected.arrays["weights"], atol=1e-6)


def test_admm_value_count_matches_over_sockets_and_in_memory():
    paper_overrides = {
        "swarm.topology": "complete",
        "consensus.protocol": "average",
        "consensus.payload": "dense",
    }
    overrides = (
        D_R_ARD_OVERRIDES | PAPER_MODEL_OVERRIDES | paper_overrides | {"estimator.admm_iterations": 50}
    )
    socket_result, memory_result = (
        swarmsbl.run("sinc", overrides),
        swarmsbl.run("sinc", overrides, in_memory=True),
    )
    N, vote_count = 16, socket_result.estimate.details["votes"]
    expected = 3 * (N * (N + 3) // 2 + 2 + 50 * N + vote_count)
    assert socket_result.load.values == memory_result.load.values == expected
    np.testing.assert_array_equal(socket_result.arrays["weights"], memory_result.arrays["weights"])


def test_survivors_restart_after_crash():
    crash = {"swarm.topology": "complete", "radio.crash": [{"agent": 1, "round": 40}]}
    result = swarmsbl.run("sinc", D_R_ARD_OVERRIDES | crash, in_memory=True)
    assert result.contributors == [0, 2]
    assert result.check.central_gap < 1e-3
