"""Browser tests of the interactive and printed reports."""

import re

import numpy as np
import pytest

import swarmsbl
from swarmsbl.coordinator.progress import Progress
from swarmsbl.coordinator.report import comparison, sweep
from swarmsbl.coordinator.report import page as report_page
from swarmsbl.coordinator.report.map_figures import get_figure_extent
from swarmsbl.coordinator.report.run import write_report
from swarmsbl.coordinator.studies.compare import plan_variants, run_comparison

pytestmark = pytest.mark.browser

SMALL_OVERRIDES = {"basis.grid": [7, 5], "basis.width": 3, "swarm.agents": 5, "field.readings": 30}
NUMBER_PATTERN = r"-?[\d,]*\.?\d+"


@pytest.fixture(scope="module")
def map_report(tmp_path_factory):
    """Return a map's result and the path of its report."""
    overrides = SMALL_OVERRIDES | {"consensus.protocol": "average", "field.region": [[-10, 10], [-3, 8]]}
    result = swarmsbl.run("sinc", overrides, out=tmp_path_factory.mktemp("map"), in_memory=True)
    return result, write_report(result)


@pytest.fixture(scope="module")
def sweep_report(tmp_path_factory):
    """Return a sweep's rows and report path. The late crash loses no data, so both series are equal."""
    vary = {"field.snr_db": [0, 10, 20], "radio.crash": [[], [{"agent": 1, "round": 500}]]}
    directory = tmp_path_factory.mktemp("sweep")
    rows = swarmsbl.sweep("sinc", vary, 2, overrides=SMALL_OVERRIDES, out=directory, jobs=1)
    return rows, sweep.write_report(directory)


@pytest.fixture(scope="module")
def exploration_report(tmp_path_factory):
    """Return an exploration's result and the path of its report."""
    overrides = {"explore.steps": 6, "swarm.agents": 3, "field.name": "terrain"}
    result = swarmsbl.run("explore", overrides, out=tmp_path_factory.mktemp("explore"), in_memory=True)
    return result, write_report(result)


def parse_numbers(text):
    return [float(match.replace(",", "")) for match in re.findall(NUMBER_PATTERN, text)]


def navigate_away_and_back(page, tmp_path):
    """Load another document in `page`, then go back in the history."""
    (tmp_path / "other.html").write_text("<p>Elsewhere")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.wait_for_timeout(300)  # the browser restores controls after the load


def print_to_pdf(page, tmp_path):
    """Print `page` on A4 paper, and return a reader of the PDF."""
    from pypdf import PdfReader

    page.pdf(path=tmp_path / "page.pdf", format="A4", margin={"left": "2cm", "right": "2cm"})
    return PdfReader(tmp_path / "page.pdf")


@pytest.mark.parametrize("phone", [False, True])
def test_hover_or_tap_shows_map_values(open_report, map_report, phone):
    result, path = map_report
    page = open_report(path, phone)
    area = page.locator(".area").first
    box = area.bounding_box()
    for x_fraction, y_fraction in (0.5, 0.1), (0.15, 0.8):
        (area.tap if phone else area.hover)(
            position={"x": x_fraction * box["width"], "y": y_fraction * box["height"]}
        )
        value, half_width, _, truth, x, y = parse_numbers(page.locator("figure output").first.inner_text())
        assert (x, y) == pytest.approx((-10 + 20 * x_fraction, 8 - 11 * y_fraction), abs=0.2)
        (mean,), (std,) = result.predict([[x, y]])
        assert (value, half_width, truth) == pytest.approx(
            (mean, 1.96 * std, np.sinc(x / np.pi) + y / 10), abs=0.02
        )


def test_each_figure_reads_off_its_own_quantity(open_report, map_report):
    result, path = map_report
    page = open_report(path)
    for name in ("uncertainty", "truth", "error"):
        figure = page.locator(f"figure:has([data-figure={name}])")
        figure.locator(".area").hover(position={"x": 90, "y": 40})
        value, *_, x, y = parse_numbers(figure.locator("output").inner_text())
        (mean,), (std,) = result.predict([[x, y]])
        truth = np.sinc(x / np.pi) + y / 10
        assert value == pytest.approx(
            {"uncertainty": std, "truth": truth, "error": mean - truth}[name], abs=0.003
        )


def test_error_bar_is_exact_at_isolated_readings(open_report, tmp_path):
    rng = np.random.default_rng(0)
    points = np.vstack([rng.uniform(0, 100, (30, 2)), rng.uniform(0, 6, (150, 2))]).round(1)
    values = np.sin(points[:, 0]) * np.cos(points[:, 1]) + rng.normal(0, 0.01, len(points))
    np.savetxt(tmp_path / "a.csv", np.c_[points, values], delimiter=",", header="x,y,v", comments="")
    scenario = {"survey": {"files": tmp_path / "a.csv"}, "swarm": {"agents": 2}}
    result = swarmsbl.run(scenario, out=tmp_path / "out", in_memory=True)
    figure = open_report(write_report(result)).locator("figure:has(.area)").first
    box, extent = figure.locator(".area").bounding_box(), get_figure_extent(result)
    for x_fraction, y_fraction in (points[:5] - extent.lower) / (extent.upper - extent.lower):
        figure.locator(".area").hover(
            position={"x": x_fraction * box["width"], "y": (1 - y_fraction) * box["height"]}
        )
        _, half_width, _, x, y = parse_numbers(figure.locator("output").inner_text())
        assert half_width == pytest.approx(1.96 * result.predict([[x, y]])[1][0], rel=0.03)


def test_sweep_mark_is_clear_of_error_bar_on_non_numeric_axis(open_report, sweep_report):
    page = open_report(sweep_report[1], phone=True)
    page.select_option("[name=along]", "radio.crash")
    get_spans = "all => all.map(item => item.getBBox()).map(box => [box.x, box.x + box.width])"
    marker_spans, lines = (
        page.locator(f"#chart {name}").evaluate_all(get_spans) for name in (".degraded", "line")
    )
    bar_positions = [left for left, right in lines if left == right]
    assert (len(marker_spans), len(bar_positions)) == (3, 6)
    assert not any(left <= x <= right for left, right in marker_spans for x in bar_positions)


def test_names_and_values_are_in_view_together_on_phone(open_report, tmp_path):
    plans = plan_variants("sinc", SMALL_OVERRIDES | {"consensus.protocol": "tree"})
    run_comparison(plans, tmp_path, Progress(), in_memory=True)
    page = open_report(comparison.write_report(tmp_path), phone=True)
    for name in ("bytes", "costs"):
        box = page.locator("figure", has_text=f"figures/{name}.png").locator("img").bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 375
    assert page.locator(".table").evaluate("table => (table.scrollLeft = 1e4, table.scrollLeft)") > 100
    assert page.locator("td").first.bounding_box()["x"] >= 0


def test_pointer_area_matches_rendered_map(open_report, map_report):
    from io import BytesIO

    from matplotlib.image import imread

    figure = open_report(map_report[1]).locator("figure:has(.area)").first
    pixels = imread(BytesIO(figure.locator(".image").screenshot()))[..., :3]
    image, area = (figure.locator(part).bounding_box() for part in (".image", ".area"))
    colour_mask = np.ptp(pixels, axis=2) > 0.2
    centre = (
        round(area["y"] - image["y"] + area["height"] / 2),
        round(area["x"] - image["x"] + area["width"] / 2),
    )
    for line, start, size in (
        (colour_mask[centre[0]], "x", "width"),
        (colour_mask[:, centre[1]], "y", "height"),
    ):
        first_index = line.argmax()
        assert (first_index, (~line[first_index:]).argmax()) == pytest.approx(
            (area[start] - image[start], area[size]), abs=3
        )


def test_basis_markers_can_be_toggled(open_report, map_report):
    figure = open_report(map_report[1]).locator("figure:has(.marked)")
    unmarked_screenshot = figure.locator(".image").screenshot()
    figure.get_by_role("checkbox").check()
    assert figure.locator(".image").screenshot() != unmarked_screenshot
    figure.get_by_role("checkbox").uncheck()
    assert figure.locator(".image").screenshot() == unmarked_screenshot


def test_sweep_shows_values_degraded_runs_and_overlapping_series(open_report, sweep_report):
    rows, path = sweep_report
    page = open_report(path)
    assert "6 runs degraded" in page.locator(".alert").inner_text()
    page.select_option("[name=result]", "estimate.rmse")
    assert page.locator(".y-label").text_content() == "mean of estimate.rmse"
    table_rows = [row.split("\t") for row in page.locator("#values tbody tr").all_inner_texts()]
    assert [row[-1] for row in table_rows] == ["0"] * 3 + ["2"] * 3
    means = [
        np.mean([row["estimate.rmse"] for row in rows if row["field.snr_db"] == snr_db])
        for snr_db in (0, 10, 20)
    ]
    assert [float(row[2]) for row in table_rows] == pytest.approx(2 * means, rel=1e-5)
    markers = [marker.bounding_box() for marker in page.locator("#chart .mark").all()]
    assert len(markers) == 6
    assert page.locator("#chart .degraded").count() == 3
    assert np.diff(sorted(marker["x"] for marker in markers)).min() > 5


def test_sweep_chart_matches_controls_after_back_navigation(open_report, sweep_report, tmp_path):
    page = open_report(sweep_report[1])
    page.select_option("[name=result]", "load.rounds")
    page.select_option("[name=centre]", "median")
    navigate_away_and_back(page, tmp_path)
    centre, result = (page.input_value(f"[name={name}]") for name in ("centre", "result"))
    assert page.locator(".y-label").text_content() == f"{centre} of {result}"


def test_playback_plays_and_matches_slider_after_back_navigation(open_report, exploration_report, tmp_path):
    page = open_report(exploration_report[1])
    caption, canvas = page.locator("#playback output"), page.locator("#playback canvas").first
    final_screenshot = canvas.screenshot()
    page.get_by_role("slider").fill("1")
    assert caption.inner_text().startswith("Step 2 of 6")
    assert canvas.screenshot() != final_screenshot
    navigate_away_and_back(page, tmp_path)
    assert caption.inner_text().startswith(f"Step {int(page.get_by_role('slider').input_value()) + 1} of 6")
    # A frame is too brief to wait for, so a MutationObserver records each caption.
    caption.evaluate(
        """output => {
            captions = [];
            new MutationObserver(() => captions.push(output.value)).observe(output, {childList: true});
        }"""
    )
    page.get_by_role("button", name="Play").click()
    page.get_by_text("Step 6 of 6").wait_for()
    page.get_by_role("button", name="Play").wait_for()
    assert [text[:6] for text in page.evaluate("captions")][-4:] == [f"Step {step}" for step in (3, 4, 5, 6)]
    assert canvas.screenshot() == final_screenshot


def test_playback_has_axes_and_units(open_report, exploration_report):
    result, path = exploration_report
    panel = open_report(path).locator("#playback .half").first
    assert all(name in panel.inner_text() for name in ("x (km)", "y (km)", "(m)"))
    canvas, tick = panel.locator("canvas").bounding_box(), panel.locator(".x").last
    x_fraction = (tick.bounding_box()["x"] + tick.bounding_box()["width"] / 2 - canvas["x"]) / canvas["width"]
    assert x_fraction * result.answer.extent[0, 1] == pytest.approx(float(tick.inner_text()), rel=0.01)


def test_printout_keeps_all_cells_and_collapsed_sections(open_report, tmp_path):
    cells = [[f"{row}{column:02}.25 ± 8.{row}7" for column in range(14)] for row in range(1, 70)]
    table = report_page.Table([f"estimate.result_{column}" for column in range(14)], cells)
    sections = [
        report_page.Section("Open", [table]),
        report_page.Section("Shut", [report_page.Code("word " * 60 + "end")], is_collapsed=True),
    ]
    pages = print_to_pdf(
        open_report(report_page.write_page(tmp_path, "A table", "", sections)), tmp_path
    ).pages
    text = "".join(page.extract_text() for page in pages)
    assert all(cell in text for row in cells for cell in row)
    assert "word end" in " ".join(text.split())

    x_positions = []

    def record_x_position(fragment, matrix, text_matrix, *_):
        if "8.17" in fragment:
            x_positions.append(matrix[0] * text_matrix[4] + matrix[4])

    pages[0].extract_text(visitor_text=record_x_position)
    assert x_positions
    assert max(x_positions) < 19 / 21 * pages[0].mediabox.width


def test_printout_keeps_colour_bars(open_report, exploration_report, tmp_path):
    pages = print_to_pdf(open_report(exploration_report[1]), tmp_path).pages
    assert sum(len(page["/Resources"].get("/Pattern", ())) for page in pages) >= 2


@pytest.mark.parametrize("report", ["map_report", "sweep_report", "exploration_report"])
def test_chart_text_is_legible_on_phone(open_report, request, report):
    page = open_report(request.getfixturevalue(report)[1], phone=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    # Figures are rendered at 170 dpi, with 9.5 pt tick labels.
    image_scales = page.locator("img:visible").evaluate_all(
        "all => all.map(image => image.width / image.naturalWidth)"
    )
    font_sizes = [9.5 / 72 * 170 * scale for scale in image_scales]
    font_sizes += page.locator("#chart text").evaluate_all(
        "all => all.map(text => 13 * text.getScreenCTM().a || 13)"
    )
    assert font_sizes
    assert min(font_sizes) > 8
