"""Tests that Python objects give the same results as files, and are stored with a saved run."""

import csv
import gc
import pickle
import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import swarmsbl
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.object_store import open_object_store
from swarmsbl.scenarios.worlds.field import load_known_field

BASIS_OVERRIDES = {"basis.grid": 5, "basis.width": 2.5}
SMALL_OVERRIDES = BASIS_OVERRIDES | {"swarm.agents": 3}


@pytest.fixture
def survey_frame():
    x, y = np.random.default_rng(0).uniform(0, 10, (2, 90))
    return pd.DataFrame({"x": x, "y": y, "rain": 20 + np.sin(x / 2) + 0.1 * np.cos(40 * y)})


def load_field(**field):
    """Return the ground-truth field that the settings `field` describe."""
    with open_object_store(None) as object_store:
        return load_known_field(load_scenario(object_store.convert_source({"field": field})).field)


def assert_same_weights(actual, expected):
    np.testing.assert_array_equal(actual.arrays["weights"], expected.arrays["weights"])


def test_dataframe_array_and_file_give_same_map(survey_frame, tmp_path):
    survey_frame.to_csv(tmp_path / "rain.csv", index=False)
    from_file = swarmsbl.map_survey(tmp_path / "rain.csv", overrides=SMALL_OVERRIDES, in_memory=True)
    assert_same_weights(swarmsbl.map_survey(survey_frame, value="rain", overrides=SMALL_OVERRIDES), from_file)
    partitions = [survey_frame[:30], survey_frame[30:60], survey_frame[60:]]
    for data in (
        survey_frame.to_numpy(),
        survey_frame.to_numpy().tolist(),
        survey_frame.to_dict("list"),
        partitions,
    ):
        assert_same_weights(swarmsbl.map_survey(data, overrides=SMALL_OVERRIDES, in_memory=True), from_file)
    with pytest.raises(swarmsbl.BadInput, match="rain"):
        swarmsbl.map_survey(survey_frame, value="snow")


def test_saved_run_can_be_rerun_after_move(survey_frame, tmp_path):
    overrides = BASIS_OVERRIDES | {"swarm.topology": nx.path_graph("abcd")}
    result = swarmsbl.map_survey(survey_frame, overrides=overrides, out=tmp_path / "original", in_memory=True)
    directory = Path(shutil.move(tmp_path / "original", tmp_path / "moved"))
    saved_text = (directory / "result.json").read_text() + (directory / "rerun.toml").read_text()
    assert str(tmp_path) not in saved_text
    assert_same_weights(swarmsbl.run(directory / "rerun.toml", in_memory=True), result)
    assert_same_weights(swarmsbl.run(swarmsbl.open_result(directory).scenario, in_memory=True), result)


def test_unsaved_run_deletes_data_when_garbage_collected(survey_frame):
    result = swarmsbl.map_survey(survey_frame, overrides=SMALL_OVERRIDES, in_memory=True)
    assert_same_weights(swarmsbl.run(result.scenario, in_memory=True), pickle.loads(pickle.dumps(result)))
    (file,) = result.scenario["survey"]["files"]
    del result
    gc.collect()
    assert not Path(file).exists()


def test_graph_is_learned_from_dataframe_and_array():
    planted = swarmsbl.plant([2] * 5, degree=1.5)
    rows = pd.DataFrame(planted.sample(800), columns=list("abcdefghij"))
    groups = {name: f"node {index // 2}" for index, name in enumerate(rows)}
    for result in (
        swarmsbl.learn_graph(rows, groups=groups),
        swarmsbl.learn_graph(rows.to_numpy(), block_size=2, in_memory=True),
    ):
        assert result.kind == "network"
        assert planted.edge_f1(result.arrays["edges"].tolist()) == 1


@pytest.mark.parametrize(
    "graph", [nx.grid_2d_graph(2, 3), nx.cycle_graph([7, 3, 9, 20], nx.DiGraph), nx.empty_graph(1)], ids=str
)
def test_networkx_graph_sets_topology(graph):
    result = swarmsbl.run("sinc", BASIS_OVERRIDES | {"swarm.topology": graph}, in_memory=True)
    nodes = result.network.labels or list(graph)
    assert {(nodes[a], nodes[b]) for a, b, _ in result.network.links} == set(graph.to_directed().edges)
    assert result.check.sum_error < 1e-9
    assert len(result.agents) == len(graph)


def test_graph_delivery_rates_apply_and_disconnected_graph_is_rejected():
    graph = nx.path_graph(3)
    graph.edges[0, 1]["delivery"] = 0.5
    assert swarmsbl.run("sinc", {"swarm.topology": graph}, in_memory=True).load.packets_lost > 0
    graph.add_node(8)
    with pytest.raises(swarmsbl.BadInput, match="parts are: 0-2; 8"):
        swarmsbl.run("sinc", {"swarm.topology": graph})


@pytest.mark.parametrize("scenario", ["sinc", "explore"])
def test_function_field_is_rerun_from_stored_values(cli, scenario, tmp_path):
    field = {"field.name": lambda x, y: 3 + np.sin(x / 3) * y, "field.region": [[0, 10], [-1, 1]]}
    steps = {"explore.steps": 4} if scenario == "explore" else {}
    result = swarmsbl.run(scenario, SMALL_OVERRIDES | field | steps, out=tmp_path / "out")
    (x, y), values = result.arrays["reading_points"].T, result.arrays["reading_values"]
    assert np.std(values - 3 - np.sin(x / 3) * y) < 0.5
    assert y.min() < 0
    rerun = swarmsbl.run(tmp_path / "out/rerun.toml", in_memory=True)
    assert_same_weights(rerun, result)
    assert rerun.estimate.rmse == result.estimate.rmse
    with pytest.raises(swarmsbl.BadInput, match="give the function again"):
        swarmsbl.run(tmp_path / "out/rerun.toml", {"seed": 1}, in_memory=True)


def test_sweep_returns_rows_of_its_csv(survey_frame, tmp_path):
    graphs = [nx.path_graph(3), nx.complete_graph(4)]
    vary = {"swarm.topology": graphs, "radio.loss": np.array([0, 0.2])}
    rows = swarmsbl.sweep(
        {"survey": {"files": survey_frame}}, vary, runs=2, overrides=BASIS_OVERRIDES, out=tmp_path, jobs=1
    )
    table = list(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    assert [
        {name: "" if cell is None else str(cell).lower() for name, cell in row.items()} for row in rows
    ] == [{name: cell.lower() for name, cell in row.items()} for row in table]
    standalone = swarmsbl.map_survey(
        survey_frame, overrides=BASIS_OVERRIDES | {"swarm.topology": graphs[1]}, in_memory=True
    )
    assert len(rows) == 8
    assert rows[4]["load.broadcast_bytes"] == standalone.load.broadcast_bytes
    resumed_rows = swarmsbl.sweep(
        {"survey": {"files": survey_frame}}, vary, runs=2, overrides=BASIS_OVERRIDES, out=tmp_path
    )
    assert resumed_rows == rows


def test_sweep_rejects_resuming_with_different_function(tmp_path):
    def run_sweep(slope):
        field = {"field.name": lambda points: 1 + slope * points[:, 0]}
        return swarmsbl.sweep(
            "sinc", {"field.snr_db": [0, 60]}, 1, overrides=SMALL_OVERRIDES | field, out=tmp_path
        )

    noisy, clean = run_sweep(1)
    assert clean["estimate.rmse"] < noisy["estimate.rmse"]
    assert list(tmp_path.glob("data/function-*.npz"))
    with pytest.raises(swarmsbl.BadInput, match="another sweep"):
        run_sweep(2)


def test_compare_returns_result_for_each_payload(survey_frame):
    results = swarmsbl.compare(
        {"survey": {"files": survey_frame}}, SMALL_OVERRIDES | {"consensus.protocol": "tree"}, in_memory=True
    )
    assert [result.scenario["consensus"]["payload"] for result in results][:2] == ["compact", "dense"]


def test_raster_field_keeps_full_resolution(tmp_path):
    heights = np.random.default_rng(0).normal(size=(130, 200))
    y, x = np.indices(heights.shape).reshape(2, -1)
    cells = np.column_stack([x, y]).astype(float)
    np.save(tmp_path / "heights.npy", heights)
    for source in heights, tmp_path / "heights.npy", pd.DataFrame({"x": x, "y": y, "v": heights.ravel()}):
        np.testing.assert_allclose(load_field(file=source).at(cells), heights.ravel(), atol=1e-9)
    scaled_field = load_field(name=heights, region=[[10, 12], [5, 6]])
    np.testing.assert_allclose(scaled_field.at(cells / [99.5, 129] + [10, 5]), heights.ravel(), atol=1e-9)


def test_masked_raster_in_degrees_keeps_resolution():
    from swarmsbl.scenarios.tables.readers.survey import read_survey

    lon, lat = np.meshgrid(np.linspace(179, 181, 120), np.linspace(60, 61, 100))
    land_mask = (lon - 180) ** 2 + (lat - 60.5) ** 2 < 0.5
    values = np.random.default_rng(0).normal(size=land_mask.sum())
    table = pd.DataFrame({"lon": (lon[land_mask] + 180) % 360 - 180, "lat": lat[land_mask], "v": values})
    with open_object_store(None) as object_store:
        settings = load_scenario(object_store.convert_source({"field": {"file": table}})).field
        points = read_survey([Path(settings.file[0])], ["v"]).points
        np.testing.assert_allclose(load_known_field(settings).at(points), values, atol=1e-5)


@pytest.mark.parametrize(
    "raster", [np.ones(4), np.array([["a"] * 2] * 2), np.full((2, 2), np.nan), np.zeros((2, 2))]
)
def test_invalid_raster_is_rejected(raster):
    with pytest.raises(swarmsbl.BadInput, match=r"raster|0 everywhere"):
        swarmsbl.run("sinc", {"field.file": raster})


def test_result_html_shows_summary_and_map(survey_frame):
    renamed_frame = survey_frame.rename(columns={"rain": "<b>rain"})
    html = swarmsbl.map_survey(renamed_frame, overrides=SMALL_OVERRIDES, in_memory=True)._repr_html_()
    assert "3 agents" in html
    assert html.count("data:image/png") == 2
    assert "<b>" not in html
