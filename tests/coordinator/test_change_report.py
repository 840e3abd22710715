"""Tests of the summary and the report of a field that changes."""

import base64
import io
import json
import re

import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.image import imread
from msgspec import structs

import swarmsbl
from swarmsbl.coordinator.report import change, field
from swarmsbl.coordinator.results.change_text import iter_map_time_warnings
from swarmsbl.coordinator.results.text import format_summary
from swarmsbl.scenarios.tables.time_format import TimeFormat

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

START_S = 1715932800  # 2024-05-17 08:00:00 UTC
DURATION_S = 12_000


def evaluate_field(x, y, elapsed_s):
    return 0.3 * x - 0.1 * y + 4 * np.sin(elapsed_s / 2000)


def run_survey(overrides=None, is_changing=True, **options):
    """Return the map of 201 readings, one a minute, of a plane that rises and falls."""
    rng = np.random.default_rng(0)
    (x, y), elapsed_s = rng.uniform(0, 10, (2, 201)), np.linspace(0, DURATION_S, 201)
    value = evaluate_field(x, y, elapsed_s * is_changing) + rng.normal(0, 0.05, 201)
    table = {"x": x, "y": y, "time": START_S + elapsed_s, "value": value}
    scenario = {"survey": {"files": table, "value": "value"}, "swarm": {"agents": 1}}
    return swarmsbl.run(scenario, overrides, in_memory=True, **options)


@pytest.fixture(scope="module")
def stored_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("changing")
    run_survey({"survey.at_time": "2024-05-17 08:51"}, out=directory)
    return swarmsbl.open_result(directory)


def replace_at_time(result, at_time):
    survey = structs.replace(result.settings.survey, at_time=at_time)
    return structs.replace(result, settings=structs.replace(result.settings, survey=survey))


def draw_figure(section, name):
    (spec,) = (block for block in section.blocks if getattr(block, "name", "") == name)
    spec.draw(axes := Figure().subplots())
    return axes


def decode_colours(colours, panel):
    """Return the values that the RGB `colours` stand for in `panel`."""
    palette = colormaps["viridis"](np.arange(256))[:, :3]
    levels = np.linalg.norm(np.asarray(colours)[..., None, :3] - palette, axis=-1).argmin(axis=-1)
    return np.interp(levels, [0, 255], [float(panel["low"]), float(panel["high"])])


def test_first_time_has_no_negative_zero():
    assert TimeFormat("elapsed").format_time(-0.0) == "0 s"


def test_summary_names_mapped_time_and_options(stored_result):
    summary = format_summary(stored_result)
    assert "the field changes; the map shows 2024-05-17 08:51:00 UTC\n" in summary
    assert "span 2024-05-17 08:00:00 UTC to 2024-05-17 11:20:00 UTC" in summary
    assert re.search(r"time scales? (is|are) [\d.]+ (min|h).*\n.*--at-time.*--time none", summary)
    assert "11:20:00 UTC, the latest time" in format_summary(replace_at_time(stored_result, None))


@pytest.mark.parametrize(
    ("at_time", "expected"),
    [
        ("2024-05-17 11:25", None),
        ("2024-05-20 11:20", "3 days after the last reading, at 2024-05-17 11:20:00 UTC"),
        ("2024-05-16 08:00", "24 h before the first reading, at 2024-05-17 08:00:00 UTC"),
    ],
)
def test_distant_map_time_gets_warning(stored_result, at_time, expected):
    warnings = list(iter_map_time_warnings(replace_at_time(stored_result, at_time)))
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({}, "no revisit showed a change"),
        ({"basis.grid": 4, "basis.width": 4}, "basis.grid with basis.width ignores the times"),
        (
            {"swarm.agents": 2, "privacy.epsilon": 5, "privacy.value_range": [-6, 8]}
            | {"basis.region": [[0, 10], [0, 10]], "basis.width": 4},
            "privacy.epsilon ignores any times",
        ),
    ],
)
def test_static_map_gives_its_reason(overrides, reason):
    result = run_survey(overrides | {"survey.at_time": START_S}, is_changing=bool(overrides))
    assert f"Change     the map is static: {reason}\n" in format_summary(result)
    assert f"--at-time has no effect, because the map is static: {reason}." in result.warnings
    assert "reading_times" not in result.arrays
    assert not list(change.build_sections(result.answer, result))


def test_figures_show_field_and_readings_at_mapped_time(stored_result):
    (section,) = field.build_sections(stored_result.answer, stored_result)
    assert section.title == "The map at 2024-05-17 08:51:00 UTC"
    axes = draw_figure(section, "map")
    image = axes.images[0].get_array()
    assert image.mean() == pytest.approx(evaluate_field(5, 5, 51 * 60), abs=0.2)
    assert "08:51:00" in axes.get_title()
    assert not axes.lines
    dots = draw_figure(section, "readings").collections[0]
    assert 20 <= len(dots.get_array()) < 100
    # Over the whole survey the readings differ from this time's field by up to 8.
    assert np.abs(dots.get_array() - evaluate_field(*dots.get_offsets().T, 51 * 60)).max() < 3


def test_playback_and_time_series_follow_field(stored_result):
    (section,) = change.build_sections(stored_result.answer, stored_result)
    playback = json.loads(re.search(r"const mission = (.*);", section.blocks[0].html)[1])
    labels, panel = [frame["text"] for frame in playback["frames"]], playback["panels"][0]
    assert labels[playback["start"]] == "2024-05-17 08:51:00 UTC"
    assert (labels[0], labels[20], labels[-1]) == tuple(
        f"2024-05-17 {time}:00 UTC" for time in ("08:00", "09:40", "11:20")
    )
    assert sum(map(len, panel["dots"])) == 201
    for frame_index in (5, 20, 31):
        elapsed_s = frame_index * DURATION_S / 40
        png = base64.b64decode(panel["images"][frame_index].partition(",")[2])
        values = decode_colours(imread(io.BytesIO(png)), panel)
        # The image's rows run from the top, so these pixels are near (2.4, 7.4) and (7.6, 2.4).
        expected = evaluate_field(np.array([2.4, 7.6]), np.array([7.4, 2.4]), elapsed_s)
        np.testing.assert_allclose([values[10, 10], values[29, 29]], expected, atol=0.3)
        x, y, colours = map(np.array, zip(*panel["dots"][frame_index], strict=True))
        expected = evaluate_field(10 * x, 10 * y, elapsed_s)
        np.testing.assert_allclose(decode_colours(list(map(to_rgb, colours)), panel), expected, atol=0.5)

    lines = {line.get_label(): line for line in draw_figure(section, "over-time").lines}
    days, means = lines["mean over the area"].get_data()
    np.testing.assert_allclose(means, evaluate_field(5, 5, 86400 * days - START_S), atol=0.3)
    assert 86400 * lines["mapped time"].get_xdata()[0] - START_S == pytest.approx(51 * 60)


@pytest.mark.parametrize(
    ("time_format", "start_s", "axis_label", "tick_label"),
    [
        (TimeFormat("epoch", utc_offset_s=7200), START_S, "time (UTC+2)", "13:00"),
        (TimeFormat("clock"), 8 * 3600, "time", "09:00:00"),
        (TimeFormat("elapsed", "min"), 0, "time (min)", "100"),
    ],
)
def test_time_axis_has_notation_of_survey(time_format, start_s, axis_label, tick_label):
    axes = Figure().subplots()
    scale, offset = change._configure_time_axis(axes, time_format)
    axes.set_xlim(scale * start_s + offset, scale * (start_s + DURATION_S) + offset)
    assert axes.get_xlabel() == axis_label
    assert tick_label in [label.get_text() for label in axes.get_xticklabels()]
