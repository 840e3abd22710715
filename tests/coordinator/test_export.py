"""Tests of the GeoTIFF and NetCDF exports, read back by GDAL and xarray, and of their options."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray
from cli_process import start_command
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod
from rasterio import warp

import swarmsbl
from swarmsbl.coordinator.results.result import get_map_extent
from swarmsbl.scenarios.export.formats import load_formats
from swarmsbl.scenarios.export.raster import parse_unit
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.map_extent import MapExtent
from swarmsbl.scenarios.plan import build_plan
from swarmsbl.scenarios.tables.projection import Projection

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

RNG = np.random.default_rng(0)
UNIT_POINTS, NOISE = RNG.random((80, 2)), RNG.normal(0, 1, 80)
QUANTITY, ONE_AGENT = "lead (mg/kg)", {"swarm.agents": 1}
STORED_MAPS = sorted(
    directory
    for directory in Path(__file__).parents[1].glob("stored/*/*")
    if (directory / "result.json").exists() and directory.name not in ("graph", "linear")
)


def compute_field(unit_points):
    """Return a field on the unit square that every flip or transposition changes by more than 20."""
    return 100 + 60 * unit_points[:, 0] + 200 * unit_points[:, 1] ** 2


def build_table(names, origin, lengths):
    """Return a survey of `compute_field` over the rectangle of `lengths` at `origin`."""
    positions = origin + UNIT_POINTS * lengths
    if names[0] == "lon" and origin[0] < 180:
        positions[:, 0] = (positions[:, 0] + 180) % 360 - 180
    return pd.DataFrame(positions, columns=names).assign(**{QUANTITY: compute_field(UNIT_POINTS) + NOISE})


def map_table(table, **survey):
    return swarmsbl.map_survey(table, QUANTITY, overrides=ONE_AGENT, in_memory=True, **survey)


@pytest.fixture(scope="module")
def planar_result():
    return map_table(build_table(("x", "y"), (0, 0), (900, 600)))


@pytest.mark.parametrize(
    ("names", "origin", "lengths", "options", "epsg"),
    [
        (("lon", "lat"), (-58.4, -34.6), (0.02, 0.01), {}, 4326),
        (("lon", "lat"), (179.99, -17.0), (0.03, 0.01), {"cell_size": 70}, 4326),
        (("lon", "lat"), (205.0, 19.5), (0.02, 0.01), {"cell_size": 70}, 4326),
        (("x", "y"), (8.5, 47.4), (0.02, 0.01), {"crs": "EPSG:4258", "cell_size": 70}, 4258),
        (("x", "y"), (330e3, 6250e3), (900, 600), {"crs": "epsg:32756", "cell_size": 30}, 32756),
        (("x", "y"), (990e3, 200e3), (900, 600), {"crs": 2263, "cell_size": 30}, 2263),
        (("x", "y"), (3500e3, 5400e3), (900, 600), {"crs": "EPSG:31467", "cell_size": 30}, 31467),
        (("x", "y"), (155e3, 463e3), (900, 600), {"crs": "EPSG:7415", "cell_size": 30}, 28992),
        (("x", "y"), (-450, -300), (900, 600), {"cell_size": 30}, None),
    ],
    ids=["south", "antimeridian", "0-360", "datum", "utm", "feet", "north-first", "compound", "local"],
)
def test_rasters_hold_the_predictions_at_their_coordinates(tmp_path, names, origin, lengths, options, epsg):
    table, overrides = build_table(names, origin, lengths), ONE_AGENT | {"basis.grid": 5, "basis.width": 600}
    result = swarmsbl.map_survey(
        table, QUANTITY, overrides=overrides, in_memory=True, threshold=200, **options
    )
    assert not result.warnings
    tif_path, nc_path = result.export(tmp_path / "map.tif"), result.export(str(tmp_path / "map.nc"))
    is_geographic, unit_points = epsg in (4326, 4258), np.array([[0.1, 0.15], [0.9, 0.15], [0.2, 0.85]])
    positions = origin + unit_points * lengths - [360 * (origin[0] == 205), 0]
    dataset = xarray.load_dataset(nc_path)
    x_name, y_name = ("lon", "lat") if is_geographic else ("x", "y")
    for path in (tif_path, f'NETCDF:"{nc_path}":mean'):
        with rasterio.open(path) as raster:
            assert (raster.crs and raster.crs.to_epsg()) == epsg
            assert raster.transform.e < 0
            assert np.isnan(raster.nodata)
            assert raster.units[0] == "mg/kg"
            samples = np.array(list(raster.sample(positions))).T
            centres = np.array([raster.xy(*raster.index(*position)) for position in positions])
        np.testing.assert_allclose(samples[0], compute_field(unit_points), atol=12)
        np.testing.assert_allclose(samples[0], result.predict(centres)[0], rtol=1e-7)
    expected = [*result.predict(centres), result.predict_exceedance(centres, 200)]
    x, y = map(xarray.DataArray, centres.T)
    cells = dataset.sel({x_name: x, y_name: y}, method="nearest")
    np.testing.assert_allclose([cells[name] for name in ("mean", "std", "p_above_200")], expected, atol=1e-5)
    with rasterio.open(tif_path) as raster:
        assert raster.descriptions == ("mean", "std", "field_std", "p_above_200")
        np.testing.assert_array_equal(raster.read()[:, ::-1], [dataset[name] for name in raster.descriptions])
    if epsg == 32756:  # Sydney, by GDAL's own transformation
        np.testing.assert_allclose(
            np.ravel(warp.transform(raster.crs, 4326, [330e3], [6250e3])), [151.16, -33.88], atol=0.01
        )
    if epsg == 2263:
        assert float(dataset.x.units.removesuffix(" m")) == pytest.approx(1200 / 3937)


def test_command_writes_every_output_of_one_grid(cli, tmp_path):
    build_table(("x", "y"), (465e3, 5250e3), (900, 600)).to_csv(tmp_path / "soil.csv", index=False)
    options = (
        "--in-memory --agents 2 --out out --crs EPSG:32632 --cell-size 50 --export netcdf --export GeoTIFF"
    )
    cli("map", "soil.csv", *options.split(), "--threshold", 200, "--threshold", -0.5, "--threshold", 200)
    table, dataset = (
        pd.read_csv(tmp_path / "out/predictions.csv"),
        xarray.load_dataset(tmp_path / "out/map.nc"),
    )
    assert list(table) == ["x", "y", "mean", "std", "field_std", "p_above_200", "p_above_-0.5"]
    assert set(table.x % 50) == set(table.y % 50) == {25}
    assert dataset.sizes == {"y": 12, "x": 18}
    np.testing.assert_allclose(dataset["p_above_minus0_5"].values.ravel(), table["p_above_-0.5"])
    result = swarmsbl.open_result(tmp_path / "out")
    np.testing.assert_allclose(table[["mean", "std"]].T, result.predict(table[["x", "y"]]), rtol=1e-9)
    xarray.testing.assert_allclose(result.to_xarray(), dataset.set_coords("crs"))
    assert (tmp_path / "out/map.tif").exists()
    assert (tmp_path / "out/figures/p_above_200.png").exists()
    assert "probability that lead (mg/kg) exceeds 200" in (tmp_path / "out/report.html").read_text()


def test_points_file_sets_the_table_but_not_the_raster(cli, tmp_path):
    build_table(("x", "y"), (0, 0), (900, 600)).to_csv(tmp_path / "soil.csv", index=False)
    (tmp_path / "at.csv").write_text("x,y\n100,50\n800,550\n")
    options = "--in-memory --agents 1 --no-report --out out --at at.csv --cell-size 50 --export geotiff"
    cli("map", "soil.csv", *options.split(), "--threshold", 200)
    assert pd.read_csv(tmp_path / "out/predictions.csv").p_above_200.round(3).tolist() == [0, 1]
    with rasterio.open(tmp_path / "out/map.tif") as raster:
        assert tuple(raster.bounds) == (0, 0, 900, 600)


@pytest.mark.parametrize("directory", STORED_MAPS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_map_converts_to_xarray(directory):
    result = swarmsbl.open_result(directory)
    dataset = result.to_xarray(cell_size=get_map_extent(result).lengths.max() / 5, threshold=0)
    table = dataset.to_dataframe().reset_index()
    expected = result.predict(table[list(dataset["mean"].dims[::-1])])
    np.testing.assert_allclose(table[["mean", "std"]].T, expected, rtol=1e-9)
    assert table.field_std.between(0, table["std"]).all()
    assert table.p_above_0.between(0, 1).all()


def test_changing_map_is_exported_at_its_time(tmp_path):
    points, fractions = RNG.random((200, 2)), np.linspace(0, 1, 200)
    table = pd.DataFrame(points, columns=["x", "y"]).assign(
        time=pd.Timestamp("2024-05-17 12:00+02:00") + pd.to_timedelta(fractions * 7200, "s").round("s"),
        **{QUANTITY: compute_field(points) + 300 * fractions + RNG.normal(0, 1, 200)},
    )
    result = map_table(table, at_time="2024-05-17 13:00+02:00", cell_size=0.25, threshold=400)
    for map_time, expected_time, offset in ((None, "11:00", 150), ("2024-05-17 10:30Z", "10:30", 75)):
        dataset = xarray.load_dataset(result.export(tmp_path / "map.nc", time=map_time))
        assert dataset.time == np.datetime64(f"2024-05-17T{expected_time}")
        cells = dataset.to_dataframe().reset_index()
        truth = compute_field(cells[["x", "y"]].to_numpy()) + offset
        np.testing.assert_allclose(cells["mean"], truth, atol=8)
        assert np.abs(cells.p_above_400 - (truth > 400))[np.abs(truth - 400) > 15].max() < 0.05
    with rasterio.open(result.export(tmp_path / "map.tiff")) as raster:
        assert pd.Timestamp(raster.tags()["map_time"]) == pd.Timestamp("2024-05-17 11:00Z")


def test_map_in_three_dimensions_has_a_band_per_height(tmp_path):
    table = build_table(("x", "y"), (0, 0), (900, 600)).assign(depth=RNG.uniform(0, 10, 80))
    result = map_table(table.assign(**{QUANTITY: table[QUANTITY] + 20 * table.depth}), z="depth")
    assert result.to_xarray(cell_size=150)["mean"].sizes == {"z": 5, "y": 4, "x": 6}
    with rasterio.open(result.export(tmp_path / "map.tif", cell_size=150, z=[8, 2])) as raster:
        assert raster.descriptions[:3] == ("mean at z=2", "mean at z=8", "std at z=2")
        expected = np.ravel(result.predict([[225, 525, 2], [225, 525, 8]]))
        np.testing.assert_allclose(next(raster.sample([(225, 525)]))[:4], expected, rtol=1e-9)


def test_unit_comes_from_a_row_of_units_or_the_key(tmp_path):
    rows = "".join(f"{x},{y},{x + y}\n" for x, y in UNIT_POINTS[:9])
    (file := tmp_path / "soil.csv").write_text(f"x,y,lead\nm,m,mg/kg\n{rows}")
    for unit, expected in ((None, "mg/kg"), ("mS/cm", "mS/cm")):
        assert (
            build_plan(load_scenario({"survey": {"files": file, "unit": unit}})).scenario.survey.unit
            == expected
        )


def test_transect_exports_a_located_raster(tmp_path):
    result = map_table(build_table(("x", "y"), (0, 70), (900, 0)))
    with rasterio.open(f'NETCDF:"{result.export(tmp_path / "map.nc")}":mean') as raster:
        assert raster.bounds.bottom < 70 < raster.bounds.top < 300
        assert raster.bounds.right > 850


@pytest.mark.parametrize(
    ("names", "origin", "options", "message"),
    [
        (("x", "y"), (465e3, 5250e3), {"crs": "UTM 32"}, "takes a code such as EPSG:32632"),
        (("x", "y"), (465e3, 5250e3), {"crs": "EPSG:999999"}, "no coordinate system EPSG:999999"),
        (("x", "y"), (465e3, 5250e3), {"crs": "EPSG:4978"}, "neither projected nor in degrees"),
        (("x", "y"), (2, 50), {"crs": "EPSG:4807"}, "neither projected nor in degrees"),
        (("x", "y"), (465e3, 5250e3), {"crs": "EPSG:4326"}, "is in degrees, but the positions are not"),
        (("lon", "lat"), (8, 47), {"crs": "EPSG:32632"}, "which are in degrees, but EPSG:32632"),
        (("x", "y"), (8, 47), {"crs": "EPSG:32632"}, "look like degrees"),
        (("lon", "lat"), (8, 47), {"cell_size": 0.001}, "limit of 4,000,000.*in metres"),
        (("lon", "lat"), (8, 47), {"cell_size": 1e9}, "beyond both poles"),
        (("x", "y"), (8, 47), {"cell_size": 0}, "cell_size"),
        (("x", "y"), (8, 47), {"threshold": [np.nan]}, "threshold"),
        (("x", "y"), (8, 47), {"threshold": list(range(21))}, "at most 20"),
    ],
)
def test_bad_option_is_refused_in_the_plan(tmp_path, names, origin, options, message):
    build_table(names, origin, (1, 1)).to_csv(file := tmp_path / "soil.csv", index=False)
    with pytest.raises(swarmsbl.BadInput, match=message):
        build_plan(load_scenario({"survey": {"files": file, **options}}))


@pytest.mark.parametrize(
    ("origin", "crs", "message"),
    [
        ((5250e3, 465e3), "EPSG:32632", "--x and --y swapped"),
        ((9e6, 9e6), "EPSG:2263", "its unit, the US survey foot"),
        ((8, 47), "EPSG:3857", "look like degrees"),
    ],
)
def test_implausible_positions_get_a_note(tmp_path, origin, crs, message):
    build_table(("x", "y"), origin, (1, 1)).to_csv(file := tmp_path / "soil.csv", index=False)
    (note,) = build_plan(load_scenario({"survey": {"files": file, "crs": crs}})).world.input_report.notes
    assert message in note


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("map.png", {}, "must end in .tif"),
        ("map.tif", {"cell_size": -1}, "positive number"),
        ("map.tif", {"cell_size": 1e-90}, "above the limit"),
        ("map.tif", {"threshold": "high"}, "finite numbers"),
        ("map.tif", {"crs": 4326}, "is in degrees"),
        ("map.nc", {"z": 3}, "two dimensions"),
        ("map.nc", {"time": [1, 2]}, "one time"),
    ],
)
def test_bad_argument_writes_nothing(planar_result, tmp_path, name, options, message):
    with pytest.raises(swarmsbl.BadInput, match=message):
        planar_result.export(tmp_path / name, **options)
    assert not any(tmp_path.iterdir())


def test_missing_extra_names_its_install_command(planar_result, monkeypatch):
    for module_name in ("rasterio", "xarray"):
        monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(swarmsbl.BadInput, match="pip install rasterio"):
        load_formats(["geotiff"])
    with pytest.raises(swarmsbl.BadInput, match="pip install netCDF4 xarray"):
        planar_result.to_xarray()


def test_bad_format_is_refused_before_any_file_is_written(cli, tmp_path):
    for command in ("map absent.csv", "node a --listen 127.0.0.1:0 --width 1 --state a"):
        assert "takes geotiff or netcdf" in cli(*command.split(), "--export", "png", status=2).stderr
    assert not any(tmp_path.iterdir())


def test_export_modules_import_no_optional_library():
    code = (
        "import sys, swarmsbl.scenarios.export.formats as formats; formats.load_formats([]);"
        "print({'rasterio', 'xarray', 'netCDF4', 'pyproj'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


@given(st.floats(-180, 179), st.floats(-80, 80), st.floats(1e-3, 0.1), st.floats(50, 5000))
def test_cells_cover_the_extent_at_their_size_in_metres(longitude, latitude, length, cell_size):
    lower = np.array([longitude, latitude])
    extent = MapExtent(Projection((longitude, latitude)), lower, lower + length, np.ones(2))
    x, y = extent.build_grid_ticks(cell_size)
    for ticks, start in zip((x, y), lower, strict=True):
        margin = (ticks[1] - ticks[0]) / 2 + 1e-9
        assert ticks[0] - margin <= start
        assert start + length <= ticks[-1] + margin
    distances = Geod(ellps="WGS84").inv([x[0], x[0]], [y[0], y[0]], [x[1], x[0]], [y[0], y[1]])[2]
    np.testing.assert_allclose(distances, cell_size, rtol=0.02)


def test_node_map_exports_in_degrees(tmp_path):
    table = build_table(("lon", "lat"), (-58.4, -34.6), (0.02, 0.01))
    with swarmsbl.Node(
        "a", width=100, state=tmp_path / "a", quantity=QUANTITY, centre=(-58.4, -34.6)
    ) as node:
        node.add(table[["lon", "lat"]], table[QUANTITY])
        node_map = node.map()
    with rasterio.open(node_map.export(tmp_path / "map.tif", threshold=200)) as raster:
        assert (raster.crs.to_epsg(), raster.units[0]) == (4326, "mg/kg")
        centre = raster.xy(3, 30)
        np.testing.assert_allclose(raster.read()[:2, 3, 30], np.ravel(node_map.predict([centre])), rtol=1e-7)
        np.testing.assert_array_equal(node_map.to_xarray()["field_std"], raster.read(3)[::-1])


def test_node_command_keeps_its_exports_with_its_table(tmp_path):
    build_table(("x", "y"), (465e3, 5250e3), (900, 600)).to_csv(tmp_path / "log.csv", index=False)
    arguments = "node a --listen 127.0.0.1:0 --width 50 --state a --follow log.csv --threshold 200"
    arguments += " --export geotiff --export netcdf --crs EPSG:32632 --cell-size 50"
    with start_command(arguments.split(), tmp_path) as process:
        try:
            deadline = time.monotonic() + 60
            while not (tmp_path / "a/predictions.csv").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
        finally:
            process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0
    table, dataset = pd.read_csv(tmp_path / "a/predictions.csv"), xarray.load_dataset(tmp_path / "a/map.nc")
    assert list(table) == ["x", "y", "mean", "std", "field_std", "p_above_200"]
    np.testing.assert_allclose(dataset.to_dataframe().reset_index()[list(table)], table, rtol=0, atol=1e-5)
    with rasterio.open(tmp_path / "a/map.tif") as raster:
        assert (raster.crs.to_epsg(), raster.units[0]) == (32632, "mg/kg")
        np.testing.assert_array_equal(raster.read(4)[::-1], dataset["p_above_200"])
    assert "lead (mg/kg) exceeds 200" in swarmsbl.write_report(tmp_path / "a").read_text()


def test_array_index_is_not_parsed_as_unit():
    headers = ["/scan.ranges[0]", "accel[2] (m/s2)", "depth[m]", "salinity [1]"]
    assert list(map(parse_unit, headers)) == ["", "m/s2", "m", "1"]
