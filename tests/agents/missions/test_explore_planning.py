"""Tests of the exploration planner's components against direct computations."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from swarmsbl import fmlm
from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.maps.bound import compute_squared_basis_sum
from swarmsbl.agents.learning.maps.grid import GridModel, GridPredictor
from swarmsbl.agents.missions.explore.acquisition import MIN_SNR, VarianceReduction
from swarmsbl.agents.missions.explore.history import History, resynchronize_history
from swarmsbl.agents.missions.explore.links import ConnectivityConstraint
from swarmsbl.agents.missions.explore.motion import MotionConstraints, SwarmState, plan_moves
from swarmsbl.agents.missions.explore.policies import POLICIES
from swarmsbl.protocols.link.settings import EndpointSettings
from swarmsbl.protocols.simulation.network import MemoryNetwork

BASIS = GridBasis((0, 0), (2, 1), (6, 4), (0.4, 0.35), True)
SEEDS = st.integers(0, 10**6)


def fit_noise_only_model(points):
    """Return a predictor and posterior for pure noise at `points`, so plans use the minimum prior."""
    stats = BASIS.statistics(points, np.resize([0.1, -0.1], len(points)))
    return GridPredictor(GridModel(BASIS, 1.0, 0.0), stats), fmlm(stats, 1.0, max_variance=0.0)


def build_link_graph(positions, radio_range):
    """Return the graph that links the `positions` that are within `radio_range` of each other."""
    return nx.from_numpy_array(
        (cdist(positions, positions) <= radio_range) & ~np.eye(len(positions), dtype=bool)
    )


def test_gain_equals_reduction_in_total_variance():
    rng = np.random.default_rng(0)
    measured, planned, candidates, targets = (rng.random((n, 2)) * (2, 1) for n in (12, 3, 4, 30))
    prior = np.append(np.full(BASIS.size - 1, compute_squared_basis_sum(BASIS)), 1) / MIN_SNR

    def compute_total_variance(*points):
        Phi, Phi_target = BASIS.design(np.vstack(points)), BASIS.design(targets)
        return np.trace(Phi_target @ np.linalg.solve(Phi.T @ Phi + np.diag(prior), Phi_target.T))

    acquisition = VarianceReduction(*fit_noise_only_model(measured), targets)
    for point in planned:
        acquisition.add_planned_reading(point)
    expected_gains = [
        compute_total_variance(measured, planned) - compute_total_variance(measured, planned, point)
        for point in candidates
    ]
    np.testing.assert_allclose(acquisition.compute_gains(candidates), expected_gains, rtol=1e-8)
    np.testing.assert_allclose(
        acquisition.compute_candidate_gains(), acquisition.compute_gains(targets), rtol=1e-8
    )


@given(SEEDS, st.integers(3, 8))
def test_connectivity_constraint_preserves_connectivity(seed, robot_count):
    rng = np.random.default_rng(seed)
    positions, points = rng.random((robot_count, 2)), rng.random((20, 2))
    graph_before = build_link_graph(positions, 0.5)
    feasible_mask = ConnectivityConstraint(0, positions, 0.5).is_feasible(points)
    for point, is_feasible in zip(points, feasible_mask, strict=True):
        graph_after = build_link_graph(np.vstack([point, positions[1:]]), 0.5)
        if nx.is_biconnected(graph_before):
            assert is_feasible == nx.is_biconnected(graph_after)
        elif nx.is_connected(graph_before) and is_feasible:
            assert nx.is_connected(graph_after)


@given(SEEDS, st.floats(0.01, 3), st.floats(0.15, 1))
def test_motion_constraints_hold_for_any_policy(seed, max_step_length, radio_range):
    rng = np.random.default_rng(seed)
    starts = rng.random((4, 2)) / 10
    constraints = MotionConstraints((0, 0), (2, 1), starts, 9, max_step_length, radio_range)
    state, plan = SwarmState(constraints, 1, *fit_noise_only_model(starts), rng), np.hstack([starts, starts])
    for _ in range(4):
        previous_plan, plan = plan, plan_moves(lambda turn: rng.normal(0, 5, 2), state, plan)
        positions = plan[:, :2]
        assert np.linalg.norm(positions - previous_plan[:, :2], axis=1).max() <= max_step_length
        assert (positions >= 0).all()
        assert (positions <= (2, 1)).all()
        assert nx.is_biconnected(build_link_graph(positions, radio_range))


@pytest.mark.parametrize(
    ("policy", "max_distance"), [("meander", 0.16), ("random", 0.45), ("uncertainty", 0.2)]
)
def test_each_policy_covers_region(policy, max_distance):
    starts = np.full((4, 2), 0.05)
    constraints = MotionConstraints((0, 0), (2, 1), starts, 30, 0.3, None)
    rng = np.random.default_rng(0)
    plan, points = np.hstack([starts, starts]), starts
    for step in range(1, constraints.steps):
        plan = plan_moves(
            POLICIES[policy], SwarmState(constraints, step, *fit_noise_only_model(points), rng), plan
        )
        points = np.vstack([points, plan[:, :2]])
    assert np.quantile(cdist(constraints.lattice(500), points).min(axis=1), 0.99) < max_distance


def run_resynchronization(histories, radio_range):
    """Resynchronize `histories` without the plans' last robot, and return each latest plan's x column."""

    def run_mission(swarm):
        yield from resynchronize_history(swarm, histories[swarm.me], radio_range)
        return {}

    robot_ids = range(len(histories))
    peers = [tuple(j for j in robot_ids if j != i) for i in robot_ids]
    endpoint_settings = [EndpointSettings(i, len(histories), peers[i], peers[i]) for i in robot_ids]
    MemoryNetwork(endpoint_settings, [run_mission] * len(histories)).run()
    return [history.plans[-1][:, 0] for history in histories]


def build_plan_at(*x):
    """Return a plan that puts the robots at the coordinates `x` on the x axis."""
    return np.column_stack([x, np.zeros((len(x), 3))])


def test_robot_recovers_missed_plan():
    first, second = build_plan_at(0, 1, 2), build_plan_at(3, 4, 5)
    histories = [History([first]), History([first, second], uncertainties={0: 7.0})]
    np.testing.assert_array_equal(run_resynchronization(histories, None), [[3, 4, np.nan]] * 2)
    assert [(history.step, history.uncertainties) for history in histories] == [(1, {0: 7.0})] * 2


def test_partitioned_robots_keep_separate_histories():
    expected = [[0, np.nan, np.nan], [np.nan, 2, np.nan]]
    np.testing.assert_array_equal(
        run_resynchronization([History([build_plan_at(0, 2, 1)]) for _ in range(2)], 1.5), expected
    )
    histories = [History([build_plan_at(0, np.nan, 1)]), History([build_plan_at(np.nan, 2, np.nan)] * 3)]
    np.testing.assert_array_equal(run_resynchronization(histories, 9.0), expected)
    assert [history.step for history in histories] == [0, 2]
