"""Tests of estimators that need no total, the trace, and the keys that stop or disconnect a run."""

import ast
import csv
import inspect
import json
from statistics import median

import networkx as nx
import numpy as np
import pytest

import swarmsbl
from swarmsbl import extend
from swarmsbl.agents.missions import diffusion, no_cooperation
from swarmsbl.coordinator.report.run import write_report
from swarmsbl.coordinator.results.text import format_summary
from swarmsbl.protocols.consensus import choco, pairwise
from swarmsbl.protocols.core import trace

SMALL_OVERRIDES = {"swarm.agents": 4, "basis.grid": 4, "basis.width": 4, "field.validation": 40}
DIFFUSION_OVERRIDES = {"estimator.method": "diffusion", "estimator.options.rounds": 12}
GRAPH_SEQUENCE = [
    nx.Graph([("a", "b"), ("b", "c")]),
    nx.Graph([("c", "d")]),
    nx.Graph([("d", "a"), ("a", "c")]),
]
RNG = np.random.default_rng(0)
MATRICES = [
    (RNG.standard_normal((row_count, 6)), RNG.standard_normal(row_count)) for row_count in (5, 9, 3, 7)
]


def run_sinc(overrides, **options):
    return swarmsbl.run("sinc", SMALL_OVERRIDES | overrides, **{"in_memory": True} | options)


@pytest.mark.parametrize("graphs", [[nx.Graph(["ab", "bc", "cd", "bd"])], GRAPH_SEQUENCE])
@pytest.mark.parametrize("loss", [0, 0.3])
def test_diffusion_matches_numpy_loop(graphs, loss):
    options = {"rounds": 30, "penalty": 2.0, "step_size": 0.03}
    scenario = {"matrices": {"files": MATRICES}, "estimator": {"method": "diffusion", "options": options}}
    result = swarmsbl.run(scenario, {"swarm.topology": graphs, "radio.loss": loss}, in_memory=True)
    weights, message_count = np.zeros((4, 6)), 0
    for round_index in range(30):
        graph, A = graphs[round_index % len(graphs)], np.zeros((4, 4))
        for a, b in nx.DiGraph(graph).edges:
            A["abcd".index(a), "abcd".index(b)] = 1 / (1 + max(graph.degree[a], graph.degree[b]))
        gradients = [Phi.T @ (Phi @ w - y) for (Phi, y), w in zip(MATRICES, weights, strict=True)]
        combined = (A + np.diag(1 - A.sum(axis=1))) @ (weights - 0.03 * np.array(gradients))
        weights = np.sign(combined) * np.maximum(np.abs(combined) - 0.03 * 2.0 / 4, 0)
        message_count += len(graph)
    assert 0 < np.count_nonzero(weights) < weights.size
    np.testing.assert_allclose(result.arrays["weights"], weights, rtol=0, atol=1e-12)
    assert (result.load.rounds, result.load.values) == (30, 8 * message_count)
    assert result.load.broadcast_bytes > 8 * result.load.values
    assert bool(result.load.repair_bytes) == bool(loss)
    assert (result.check.sum_error, result.estimate.noise_std) == (None, None)
    assert not result.privacy.secure_aggregation


@pytest.mark.parametrize(
    ("scale", "rounds", "has_warning"), [(1, 20, False), (100, 20, True), (5, 300, False)]
)
def test_diffusion_warns_of_columns_too_small_for_its_rounds(scale, rounds, has_warning):
    files = [(Phi * [scale, 1, 1, 1, 1, 1], y) for Phi, y in MATRICES]
    estimator = {"method": "diffusion", "options": {"rounds": rounds}}
    result = swarmsbl.run({"matrices": {"files": files}, "estimator": estimator}, in_memory=True)
    assert any("Scale the columns" in warning for warning in result.warnings) == has_warning


def test_local_equals_each_agent_alone_and_sends_nothing():
    files = [*MATRICES, (np.empty((0, 6)), np.empty(0))]
    scenario = {"matrices": {"files": files}, "estimator": {"method": "local", "noise_std": 0.3}}
    result = swarmsbl.run(scenario, in_memory=True)
    expected = [swarmsbl.fmlm(swarmsbl.Statistics.from_data(*pair), 0.3).weights for pair in MATRICES]
    np.testing.assert_allclose(result.arrays["weights"], [*expected, np.zeros(6)], rtol=1e-12)
    assert result.load.broadcast_bytes == 0
    assert "not masked: the agents sent nothing" in format_summary(result)
    alone = run_sinc({"swarm.agents": 1})
    assert run_sinc({"estimator.method": "local"}).agents[0].rmse == pytest.approx(alone.estimate.rmse)


@pytest.mark.parametrize("module", [pairwise, choco, diffusion, no_cooperation])
def test_baseline_imports_only_public_names(module):
    public_objects = [getattr(api, name) for api in (swarmsbl, extend) for name in api.__all__]
    public_objects += [extend.protocol.__self__, extend.estimator.__self__]
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert all(getattr(module, alias.name) in public_objects for alias in node.names), node.module


@pytest.mark.parametrize(
    "overrides",
    [
        DIFFUSION_OVERRIDES | {"swarm.link_uptime": 0.7},
        {"consensus.protocol": "pairwise", "consensus.max_rounds": 9, "radio.bits_per_second": 1e8},
        {"consensus.protocol": "choco", "consensus.tolerance": 0.01},
    ],
)
def test_trace_is_equal_in_both_drivers_and_ends_at_result(overrides, tmp_path):
    result = run_sinc(overrides, in_memory=False, out=tmp_path)
    assert result.trace == run_sinc(overrides).trace == swarmsbl.open_result(tmp_path).trace
    rmses = [agent.rmse for agent in result.agents]
    assert dict(result.trace[-1]) == {
        "round": result.load.rounds,
        "broadcast_bytes": result.load.broadcast_bytes,
        "sum_error": result.check.sum_error,
        "median_rmse": median(rmses),
        "max_rmse": max(rmses),
    }
    assert result.estimate.max_rmse == max(rmses) > min(rmses)
    assert len(result.trace) > 5
    assert (np.diff([(row.round, row.broadcast_bytes) for row in result.trace], axis=0) > 0).all()
    with (tmp_path / "trace.csv").open() as stream:
        saved_rows = [
            {key: json.loads(cell or "null") for key, cell in row.items()} for row in csv.DictReader(stream)
        ]
    assert saved_rows == list(map(dict, result.trace))


@pytest.mark.parametrize(
    "overrides",
    [{"consensus.protocol": "average"}, {"consensus.protocol": "gossip"}, {"estimator.method": "diffusion"}],
)
def test_trace_row_equals_run_that_stops_there(overrides, gossip_plugin):
    row = run_sinc(overrides | {"consensus.max_rounds": 9}, plugins=[gossip_plugin]).trace[4]
    stopped = run_sinc(
        overrides | {"consensus.max_rounds": 5, "consensus.trace_fits": 0}, plugins=[gossip_plugin]
    )
    assert dict(row) == pytest.approx(dict(stopped.trace[-1]))
    assert row.round == 5
    assert bool(stopped.warnings) == stopped.needs_total


def test_long_trace_is_thinned_and_large_sum_is_sampled(monkeypatch):
    overrides = {
        "swarm.agents": 2,
        "basis.grid": 2,
        "estimator.method": "diffusion",
        "estimator.options.rounds": 1030,
    }
    rounds = [row.round for row in run_sinc(overrides).trace]
    assert rounds == [1, 3, 5, 7, 10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320, 448, 640, 896, 1030]
    overrides = {"consensus.protocol": "average", "consensus.max_rounds": 6}
    expected = [row.sum_error for row in run_sinc(overrides).trace]
    monkeypatch.setattr(trace, "MAX_SWARM_VALUE_COUNT", 1000)
    sampled_trace = run_sinc(overrides).trace
    assert [row.sum_error for row in sampled_trace] == pytest.approx(expected, rel=0.5)
    assert [row.max_rmse is None for row in sampled_trace] == [True] * 5 + [False]


def test_random_generators_are_seeded_and_exchange_is_reported(write_plugin):
    plugin = write_plugin("""
        @extend.protocol("draws")
        class Draws(extend.Tree):
            def __init__(self, place):
                super().__init__(place)
                self.place = place

            def maximum(self, values):
                generators = self.place.random_generator, self.place.shared_random_generator
                yield from ()
                return np.array([generator.random() for generator in generators])

        @extend.estimator("draws", needs_total=False)
        def draw_weights(swarm, problem, exchanges=False):
            weights = swarm.random_generator.random(problem.size)
            weights[1:3] = yield from swarm.maximum([0, 0])
            (weights[3],) = yield from swarm.sum([1.0])
            if exchanges:
                received = yield from swarm.exchange(np.ones((swarm.me, 2), np.int8))
                for peer, rows in received.items():
                    assert (rows.shape, rows.dtype) == ((peer, 2), np.int8)
            return extend.PointEstimate(weights, {"draws": np.int64(2)})
    """)
    overrides = {"estimator.method": "draws", "consensus.protocol": "draws"}
    first, repeated, reseeded = (
        run_sinc(overrides | {"seed": seed}, plugins=[plugin]).arrays["weights"] for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert [len(set(first[:, column])) for column in range(4)] == [4, 4, 1, 1]
    assert len({*first[:, :3].ravel(), *reseeded[:, :3].ravel()}) == 18
    for exchanges in (False, True):
        overrides = {"estimator.method": "draws", "estimator.options.exchanges": exchanges}
        result = run_sinc(overrides, plugins=[plugin])
        assert (result.status, result.estimate.details) == ("ok", {"draws": 2})
        assert result.privacy.secure_aggregation is not exchanges


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "yield from swarm.exchange(problem.total.c)",
            "problem.total does not exist under needs_total=False",
        ),
        ("yield from swarm.exchange('text')", "takes an array of real numbers"),
        ("yield from swarm.exchange([1]); swarm.record_estimate([1])", "weights must have shape (17,)"),
        ("yield from swarm.exchange([1]); swarm.record_estimate(np.full(17, 1j))", "takes real weights"),
        ("yield from swarm.exchange([1]) if swarm.me else ()", "the protocol has a deadlock"),
        ("return extend.PointEstimate([1])", "returned shape (1,) as its weights"),
        ("return extend.PointEstimate(np.full(17, np.inf))", "has diverged"),
    ],
)
def test_faulty_estimator_fails_with_cause(write_plugin, body, message):
    plugin = write_plugin(f"""
        @extend.estimator("faulty", needs_total=False)
        def estimate(swarm, problem):
            {body}
            return extend.PointEstimate(np.zeros(problem.size))
    """)
    result = run_sinc({"estimator.method": "faulty", "swarm.link_uptime": 0.9}, plugins=[plugin])
    assert message in result.error
    assert "estimator 'faulty'" in result.error


@pytest.mark.parametrize(
    ("scenario", "overrides", "message"),
    [
        ("sinc", DIFFUSION_OVERRIDES | {"consensus.payload": "readings"}, "pools all readings"),
        ("sinc", DIFFUSION_OVERRIDES | {"estimator.options.rounds": 0}, "rounds must be an integer from 1"),
        (
            "sinc",
            DIFFUSION_OVERRIDES | {"swarm.topology": "directed-ring", "radio.loss": 0.1},
            "one-way link",
        ),
        ("sinc", {"consensus.protocol": "choco", "consensus.options.bits": 9}, "from 2 to 8"),
        ("sinc", {"swarm.topology": [nx.DiGraph([(0, 1)])]}, "undirected networkx graphs"),
        ("sinc", {"swarm.topology": [nx.Graph([(0, 1)]), nx.Graph([(2, 3)])]}, "not connected"),
        ("explore", {"swarm.link_uptime": 0.5}, "follow their positions"),
    ],
)
def test_conflicting_settings_are_rejected(scenario, overrides, message):
    with pytest.raises(swarmsbl.BadInput, match=message):
        swarmsbl.run(scenario, overrides, in_memory=True)


@pytest.mark.parametrize(("step_size", "status"), [(0.07, "ok"), (1, "failed")])
def test_only_divergence_of_agents_fails_run(step_size, status):
    options = {"rounds": 300, "step_size": step_size}
    scenario = {"matrices": {"files": [(np.eye(2) * 4, np.full(2, y)) for y in range(4)]}}
    result = swarmsbl.run(
        scenario, {"estimator": {"method": "diffusion", "options": options}}, in_memory=True
    )
    assert (result.status, result.check.central_gap) == (status, None)
    assert status == "ok" or "Lower estimator.options.step_size" in result.error


def test_sweep_over_max_rounds_has_worst_error():
    overrides = SMALL_OVERRIDES | {"consensus.protocol": "average"}
    rows = swarmsbl.sweep("sinc", {"consensus.max_rounds": [1]}, 1, overrides=overrides, jobs=1)
    expected = max(agent.rmse for agent in run_sinc(overrides | {"consensus.max_rounds": 1}).agents)
    assert rows[0]["estimate.max_rmse"] == pytest.approx(expected)


def test_survivors_restart_and_trace_counts_lost_bytes():
    result = run_sinc(DIFFUSION_OVERRIDES | {"radio.crash": [{"agent": 2, "round": 6}]})
    assert (result.status, result.contributors) == ("degraded", [0, 1, 3])
    byte_counts = np.diff([row.broadcast_bytes for row in result.trace])
    assert byte_counts[-1] == pytest.approx(2 * byte_counts[0], rel=0.05)  # rounds 11 and 12, and round 2


@pytest.mark.parametrize(
    "overrides",
    [{}, {"basis.grid": 5, "basis.width": 0.3, "survey.transform": "log"}],
    ids=["selected", "grid"],
)
def test_point_estimate_of_survey_is_scored_and_reopens(overrides, tmp_path):
    points = np.random.default_rng(1).random((120, 2))
    table = np.column_stack([points, 3 + np.sin(3 * points[:, 0]) + points[:, 1]])
    overrides = overrides | {"swarm.agents": 3, "estimator.method": "diffusion", "consensus.max_rounds": 100}
    result = swarmsbl.map_survey(table, holdout=0.2, overrides=overrides, in_memory=True, out=tmp_path)
    assert result.estimate.max_rmse < 0.5 * table[:, 2].std() < result.trace[0].max_rmse
    assert result.estimate.coverage is None
    mean, std = swarmsbl.open_result(tmp_path).predict(points)
    assert np.sqrt(np.mean((mean - table[:, 2]) ** 2)) < 0.5 * table[:, 2].std()
    assert np.isnan(std).all()
    assert "a point estimate, with no error bars" in format_summary(result)


def test_report_of_point_estimate_has_trace_and_no_error_bars(tmp_path):
    text = write_report(run_sinc(DIFFUSION_OVERRIDES, out=tmp_path)).read_text(encoding="utf-8")
    figures = {file.stem for file in (tmp_path / "figures").iterdir()}
    assert figures & {"map", "trace", "uncertainty"} == {"map", "trace"}
    assert "± nan" not in text


def test_plugin_protocols_stop_at_tolerance_or_max_rounds(write_plugin):
    plugin = write_plugin("""
        @extend.protocol("laplacian")
        class Laplacian(extend.Gossip):
            def run_round(self, round_, values):
                received = yield from self.place.exchange(round_, extend.Message(values))
                return values + sum(message.values - values for message in received.values()) / 4

        @extend.protocol("endless")
        class Endless(extend.Gossip):
            def sum(self, share, cuts):
                for step in range(1, 10**9):
                    yield extend.Slot(step, [extend.Message(share[:9])], self.place.tells, self.place.hears)
                    self.place.record_estimate(step * share)
    """)
    overrides = {"swarm.link_uptime": 0.6, "radio.loss": 0.3, "consensus.trace_fits": 0}
    result = run_sinc(
        overrides | {"consensus.protocol": "laplacian", "consensus.tolerance": 1e-4}, plugins=[plugin]
    )
    assert 0 < result.check.sum_error < 1e-4
    assert len(result.trace) > 10
    result = run_sinc(
        overrides | {"consensus.protocol": "endless", "consensus.max_rounds": 3}, plugins=[plugin]
    )
    assert (result.status, result.arrays["count"]) == ("ok", [3 * 9])
