"""End-to-end tests of graph learning."""

import csv

import networkx as nx
import numpy as np
import pytest

import swarmsbl
from swarmsbl.agents.learning.moments import Moments
from swarmsbl.coordinator.results.text import format_summary
from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan
from swarmsbl.scenarios.planted import plant

NODE_NAMES = ["brest", "=rennes", "<b>&", "caen", "metz", "nice"]
PLANTED_GRAPH = plant([2] * 6, degree=1.4, seed=1)
SMALL_OVERRIDES = {
    "planted.nodes": 8,
    "planted.block_sizes": [2, 3],
    "swarm.agents": 4,
    "planted.samples": 500,
}


@pytest.fixture
def write_table(tmp_path):
    """Return a function that writes `rows` in kelvin, with a time column, and returns the file's path."""

    def write(rows):
        header = ",".join(
            ["time", *(f"{node}_{quantity}" for node in NODE_NAMES for quantity in ("temp", "wind"))]
        )
        cells = np.column_stack([np.arange(len(rows)), 280 + rows])
        np.savetxt(tmp_path / "hourly.csv", cells, delimiter=",", header=header, comments="")
        return tmp_path / "hourly.csv"

    return write


def test_graph_command_writes_planted_edges_by_name(cli, tmp_path, write_table):
    write_table(PLANTED_GRAPH.sample(2000))
    position_lines = "".join(f"{node},{k},{k * k}\n" for k, node in enumerate(NODE_NAMES))
    (tmp_path / "positions.csv").write_text(f"station,x,y\n{position_lines}")

    process = cli("graph", "hourly.csv", "--positions", "positions.csv", "--agents", 3, "--out", "out")

    assert "(set aside: time)" in process.stdout
    expected_edges = {frozenset((NODE_NAMES[a], NODE_NAMES[b])) for a, b in PLANTED_GRAPH.edges}
    header, *rows = csv.reader((tmp_path / "out/edges.csv").read_text().splitlines())
    assert header == ["a", "b", "strength"]
    assert {frozenset(name.lstrip("'") for name in row[:2]) for row in rows} == expected_edges
    assert not any(cell.startswith("=") for row in rows for cell in row)
    graph = nx.read_graphml(tmp_path / "out/graph.graphml")
    assert list(graph) == NODE_NAMES
    assert set(map(frozenset, graph.edges)) == expected_edges
    assert (graph.nodes["caen"]["x"], graph.nodes["caen"]["y"]) == (3, 9)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;&amp;" in page
    assert "<b>" not in page


@pytest.mark.parametrize("protocol", ["tree", "push-sum"])
def test_distributed_graph_matches_central_fit(protocol):
    result = swarmsbl.run(
        "vector-network", SMALL_OVERRIDES | {"consensus.protocol": protocol}, in_memory=True
    )

    truth = plant([2, 3] * 4)
    central = Moments.from_rows(truth.sample(2000), truth.sizes).fit()
    np.testing.assert_allclose(result.arrays["precision"], central.precision, atol=1e-6)
    assert result.check.sum_error < 1e-9
    assert result.check.central_gap < 1e-6
    assert result.check.same_support
    assert result.estimate.f1 == 1
    assert result.estimate.details["same_edges_as_central"]
    ratio = np.linalg.solve(truth.precision, central.precision)
    kl_loss = (np.trace(ratio) - np.linalg.slogdet(ratio)[1] - len(ratio)) / 2
    assert result.estimate.kl_loss == pytest.approx(kl_loss, rel=1e-4)


def test_outlier_rows_are_reported_by_file_and_line(tmp_path):
    files, rows = [tmp_path / "a.csv", tmp_path / "b.csv"], 20 + plant([1] * 4).sample(400)
    rows[[30, 250, 399]] = 0
    rows[210] = np.nan
    for file, file_rows in zip(files, np.split(rows, 2), strict=True):
        np.savetxt(file, file_rows, delimiter=",", header="p,q,r,s", comments="")

    result = swarmsbl.run({"samples": {"files": files}, "swarm": {"agents": 5}}, in_memory=True)

    outliers = [(entry.file, entry.lines) for entry in result.input.set_aside if "wild" in entry.reason]
    assert outliers == [(str(files[0]), [32]), (str(files[1]), [52, 201])]
    assert (result.input.rows_read, result.input.rows_used) == (400, 396)


@pytest.mark.parametrize("protocol", ["tree", "push-sum"])
def test_preprocessing_is_reported_and_matches_central_check(write_table, tmp_path, protocol):
    rows = np.exp(PLANTED_GRAPH.sample(1500, autocorrelation=0.5))
    rows[np.random.default_rng(0).random(rows.shape) < 0.05] = np.nan
    rows[9], rows[20, 3] = -280, 7654321
    scenario = {
        "samples": {"files": write_table(rows)},
        "swarm": {"agents": 3},
        "consensus": {"protocol": protocol},
    }

    result = swarmsbl.run(scenario, in_memory=True)

    assert result.check.sum_error < 1e-9
    assert result.check.central_gap < 1e-6
    assert not result.warnings
    assert set(map(tuple, result.arrays["edges"].tolist())) == PLANTED_GRAPH.edges
    preprocessing = result.estimate.details["treatment"]
    assert (preprocessing["wild_rows"], preprocessing["wild_cells"]) == (1, 1)
    assert preprocessing["empty_cells"] == np.isnan(rows).sum()
    for phrase in (
        "(line 11): wild",
        "treated as missing: 1",
        "Missing values imputed",
        "selected by rank",
        "Autocorrelation",
        "shrunk",
    ):
        assert phrase in format_summary(result)


def test_random_walk_is_inconclusive_but_independent_columns_are_conclusive(cli, tmp_path, write_table):
    increments = PLANTED_GRAPH.sample(500)
    write_table(increments.cumsum(axis=0))
    process = cli("graph", "hourly.csv", "--agents", 2, "--out", "out")
    assert "cannot support a graph" in process.stdout
    assert "0 edges" not in process.stdout
    assert "changes from row to row" in process.stderr
    assert "No finding" in (tmp_path / "out/report.html").read_text(encoding="utf-8")

    independent_file = write_table(np.random.default_rng(0).standard_normal(increments.shape))
    result = swarmsbl.run({"samples": {"files": independent_file}}, in_memory=True)
    assert (result.estimate.edges, result.estimate.details["conclusive"], result.warnings) == (0, True, [])


def test_clean_rows_send_few_values_beyond_covariance():
    result = swarmsbl.run("vector-network", {"swarm.agents": 2, "planted.samples": 500}, in_memory=True)
    assert result.load.broadcast_bytes < 1.2 * 7 * 2 * 160 * 161 / 2  # 7 bytes in a masked value


def test_samples_of_crashed_agent_are_excluded():
    result = swarmsbl.run(
        "vector-network", SMALL_OVERRIDES | {"radio.crash": [{"agent": 3, "round": 1}]}, in_memory=True
    )
    assert result.status == "degraded"
    assert result.check.sum_error < 1e-9
    np.testing.assert_allclose(result.arrays["mean"], plant([2, 3] * 4).sample(2000)[:1500].mean(axis=0))


def test_constant_column_is_named_in_error(write_table):
    rows = PLANTED_GRAPH.sample(200)
    rows[:, 7] = 0.1
    with pytest.raises(BadInput, match=r"caen_wind.* constant"):
        swarmsbl.run({"samples": {"files": write_table(rows)}}, in_memory=True)


def test_agent_reads_local_file_like_coordinator(write_table):
    scenario = load_scenario(
        {"samples": {"files": write_table(PLANTED_GRAPH.sample(50)), "block_size": 4}, "swarm": {"agents": 1}}
    )
    world = build_plan(scenario).world
    local_samples, _ = world.read_share(
        load_scenario(world.get_source_settings()), write_table(PLANTED_GRAPH.sample(50))
    )
    assert local_samples.layout == world.shares[0].layout
    assert local_samples.layout.sizes == [4, 4, 4]
    assert local_samples.lines.tolist() == list(range(2, 52))
    assert world.message_value_count == sum(
        map(len, Moments.from_rows(local_samples.rows, [4, 4, 4]).first_sum)
    )


def test_oversized_planted_graph_is_rejected():
    with pytest.raises(BadInput, match="limit"):
        swarmsbl.run("vector-network", {"planted.nodes": 10_000}, in_memory=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_check_of_extreme_values_does_not_overflow(tmp_path, scale):
    np.savetxt(tmp_path / "rows.csv", scale * PLANTED_GRAPH.sample(200), delimiter=",")
    result = swarmsbl.run({"samples": {"files": [tmp_path / "rows.csv"]}}, in_memory=True)
    assert result.check.central_gap < 1e-6
