"""Tests of the predictions that `swarmsbl map` writes."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.scenarios.map_extent import MapExtent
from swarmsbl.scenarios.tables.projection import Projection

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

FAST_OPTIONS = ("--in-memory", "--no-report", "--agents=2", "--out", "out")


def evaluate_field(points):
    return 40 + 10 * np.sin(3 * points[:, 0]) + 6 * points[:, 1] ** 2


def write_csv(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), delimiter=",", header=header, comments="")


def read_predictions(path):
    """Check the header of the predictions file at `path`, and return its rows."""
    assert path.read_text().startswith("x,y,mean,std\n")
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)


@pytest.fixture
def readings():
    """Return positions in the unit square, and the field's values there with noise of std 0.1."""
    rng = np.random.default_rng(0)
    positions = rng.random((150, 2))
    return positions, evaluate_field(positions) + 0.1 * rng.standard_normal(150)


def test_vector_magnitude_is_predicted_at_query_points_in_order(cli, tmp_path, readings):
    positions, values = readings
    origin = np.array([600_000.0, 6_900_000.0])
    robot_ids = np.arange(150) % 3
    write_csv(
        tmp_path / "survey.csv",
        "who,E,N,bx,by",
        robot_ids,
        origin + 500 * positions,
        0.6 * values,
        -0.8 * values,
    )
    query_points = np.random.default_rng(1).uniform(0.1, 0.9, (20, 2))
    write_csv(tmp_path / "at.csv", "N,E", (origin + 500 * query_points)[:, ::-1])

    column_options = ("--value", "BX,by", "--x", "E", "--y", "N", "--robot", "who")
    process = cli("map", "survey.csv", *column_options, "--at", "at.csv", "--out", "out", "--json")

    assert [agent["readings"] for agent in json.loads(process.stdout)["agents"]] == [50, 50, 50]
    table = read_predictions(tmp_path / "out/predictions.csv")
    np.testing.assert_array_equal(table[:, :2], origin + 500 * query_points)
    np.testing.assert_allclose(table[:, 2], evaluate_field(query_points), atol=0.25)
    assert 0.07 < table[:, 3].min() <= table[:, 3].max() < 0.3
    assert "Map of bx, by from survey.csv" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_grid_in_degrees_crosses_antimeridian(cli, tmp_path, readings):
    positions, values = readings
    write_csv(
        tmp_path / "sea.csv",
        "lon,lat,salt",
        (359 + 2 * positions[:, 0]) % 360 - 180,
        positions[:, 1] - 20,
        values,
    )

    cli("map", "sea.csv", *FAST_OPTIONS)

    x, y, mean, _ = read_predictions(tmp_path / "out/predictions.csv").T
    assert 179 <= np.abs(x).min() <= np.abs(x).max() <= 180
    grid = np.column_stack([(x % 360 - 179) / 2, y + 20])
    np.testing.assert_allclose([grid.min(0), grid.max(0)], [positions.min(0), positions.max(0)], atol=1e-8)
    assert np.sqrt(np.mean((mean - evaluate_field(grid)) ** 2)) < 0.15
    assert not (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ("lon,lat\n0.5,0.5\n0.2,NA\n", "at.csv, line 3"),
        ("x,y\n5e5,6e6\n", "at.csv: The survey is in degrees"),
    ],
)
def test_invalid_query_points_are_rejected_before_run(cli, tmp_path, readings, points, message):
    write_csv(tmp_path / "survey.csv", "lon,lat,v", *readings)
    (tmp_path / "at.csv").write_text(points)
    assert message in cli("map", "survey.csv", "--at", "at.csv", *FAST_OPTIONS, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_query_points_in_other_coordinates_cause_warning(cli, tmp_path, readings):
    write_csv(tmp_path / "survey.csv", "x,y,v", *readings)
    (tmp_path / "at.csv").write_text("lon,lat\n8.5,47.4\n")
    assert "far from the readings" in cli("map", "survey.csv", "--at", "at.csv", *FAST_OPTIONS).stderr


@given(st.tuples(*[st.just(0.0) | st.floats(1e-3, 1e6)] * 2), st.floats(1e-3, 1e3), st.floats(-1e7, 1e7))
def test_padded_extent_has_positive_area_and_bounded_grid(spans, width, offset):
    lower = np.full(2, offset)
    extent = MapExtent(Projection(), lower, lower + spans, np.full(2, width))
    grid = extent.build_grid(None)
    np.testing.assert_array_equal([grid[0], grid[-1]], [extent.lower, extent.upper])
    assert len(np.unique(grid[:, 0])) * len(np.unique(grid[:, 1])) == len(grid) <= 500**2
    assert all(len(ticks) > 1 for ticks in extent.add_margin(0.03).build_ticks(100))
