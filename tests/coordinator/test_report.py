"""Tests of the HTML reports and their figures."""

import base64
import json
import re
import tomllib
from html import unescape
from itertools import compress

import numpy as np
import pytest
from matplotlib import rcParams
from matplotlib.figure import Figure
from msgspec import structs

import swarmsbl
from swarmsbl.coordinator.progress import Progress
from swarmsbl.coordinator.report import comparison, field, page, swarm, sweep
from swarmsbl.coordinator.report.run import describe_lost_agents, write_report
from swarmsbl.coordinator.result_loader import open_result
from swarmsbl.coordinator.studies.compare import plan_variants, run_comparison
from swarmsbl.coordinator.studies.sweep.summary import Statistic

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

SMALL_OVERRIDES = {"basis.grid": [7, 5], "basis.width": 3, "swarm.agents": 5, "field.readings": 30}
MAP_FIGURES, SWARM_FIGURES = {"map", "map-unmarked", "uncertainty", "truth", "error"}, {"topology", "load"}


def run_and_report(directory, scenario, overrides=None):
    """Save a run in `directory`, reopen it, and return its report's HTML and figure names."""
    swarmsbl.run(scenario, overrides, out=directory, in_memory=True)
    return read_report(write_report(open_result(directory)))


def read_report(path):
    """Return the HTML and figure names of the report at `path`, after checking that it is self-contained."""
    text = path.read_text(encoding="utf-8")
    images = {file.stem: file.read_bytes() for file in path.parent.glob("figures/*.png")}
    urls = re.findall(r'(?:src|href)="([^"]*)"', text)
    assert all(url.startswith("data:") for url in urls)
    assert {base64.b64decode(url.partition(",")[2]) for url in urls} == {b"", *images.values()}
    return text, set(images)


def draw_figure(sections, name):
    """Draw the figure called `name` in `sections`, and return its first axes."""
    (figure_spec,) = (
        block for section in sections for block in section.blocks if getattr(block, "name", "") == name
    )
    figure_spec.draw((figure := Figure()).subplots())
    return figure.axes[0]


@pytest.mark.full_figures
def test_user_text_is_escaped_and_rcparams_are_unchanged(tmp_path):
    unsafe_text = r"<script>$\oops{$ 温度"
    original_rcparams = dict(rcParams)
    blocks = [
        page.Text(unsafe_text),
        page.Code(unsafe_text),
        page.Highlights([(unsafe_text, unsafe_text)]),
        page.DefinitionList([(unsafe_text, unsafe_text)]),
        page.Table([unsafe_text], [[unsafe_text]]),
        page.FigureSpec("p", unsafe_text, lambda axes: axes.set_title(page.escape_label(unsafe_text))),
        page.TrustedHtml("<hr>"),
    ]
    text, _ = read_report(
        page.write_page(tmp_path, unsafe_text, unsafe_text, [page.Section(unsafe_text, blocks)])
    )
    assert "<script" not in text
    assert unsafe_text in unescape(text)
    assert "<hr>" in text
    assert dict(rcParams) == original_rcparams


def test_map_figure_shows_predictions_and_active_bases():
    result = swarmsbl.run("sinc", SMALL_OVERRIDES, in_memory=True)
    axes = draw_figure(field.build_sections(result.answer, result), "map")
    image = axes.images[0].get_array()
    corners = result.predict([[-10, -10], [10, -10], [-10, 10]])[0]
    np.testing.assert_allclose([image[0, 0], image[0, -1], image[-1, 0]], corners)
    assert axes.images[0].origin == "lower"
    active_mask = result.arrays["weights"][0, :-1] != 0
    np.testing.assert_array_equal(axes.lines[-1].get_xydata(), result.arrays["centres"][active_mask])
    bars = draw_figure(swarm.build_swarm_sections(result), "load").patches[0].get_data().values[::2]
    assert bars.sum() == result.load.broadcast_bytes


def test_map_highlights_show_range_peak_and_errors(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 10, (2, 600))
    value = 20 + 5 * np.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4) + rng.normal(0, 0.1, 600)
    np.savetxt(tmp_path / "a.csv", np.column_stack([x, y, value]), delimiter=",", header="x,y,v", comments="")
    survey = {"files": tmp_path / "a.csv", "holdout": 0.2}
    text, _ = run_and_report(tmp_path / "out", {"survey": survey, "basis": {"grid": 9, "width": 1.3}})
    highlights = " ".join(re.findall(r"<li><strong>(.*?)</li>", text)[:4])
    metrics = [float(match) for match in re.findall(r"\d+\.\d+", highlights)]
    assert metrics[:5] == pytest.approx([20, 25, 25, 7, 3], abs=0.4)
    assert metrics[5:] == pytest.approx([0.1, 0.1], abs=0.04)
    assert highlights.endswith("RMSE on held-out readings")


def test_model_in_report_reproduces_run(tmp_path):
    scenario = {"swarm": {"agents": 3}, "field": {"name": "sinc", "readings": 15}}
    overrides = {"consensus.protocol": "chebyshev", "swarm.topology": "line", "consensus.trace_fits": 9}
    text, figures = run_and_report(tmp_path, scenario, overrides)
    assert figures == MAP_FIGURES | SWARM_FIGURES | {"convergence", "trace"}
    model_settings = tomllib.loads(unescape(re.search(r"<pre>(\[basis\].*?)</pre>", text, re.S)[1]))
    rerun = swarmsbl.run(scenario | model_settings, in_memory=True)
    assert rerun.estimate.rmse == pytest.approx(open_result(tmp_path).estimate.rmse, rel=1e-4)


def test_split_is_reported_before_figures(tmp_path):
    crash = {"swarm.topology": "line", "radio.crash": [{"agent": 1, "round": 1}], "radio.loss": 0.2}
    text, figures = run_and_report(tmp_path, "sinc", SMALL_OVERRIDES | crash)
    assert figures == MAP_FIGURES | SWARM_FIGURES
    assert text.index("The swarm split") < text.index("data of 3 of 5 agents") < text.index("<img")
    banner = unescape(text[: text.index("<img")])
    assert "Lost: agent 1, which crashed at round 1, as the scenario asks." in banner
    assert "held by agents 2-4, from the data of 3 of 5 agents (2-4): 90 readings." in banner
    assert "150 readings, 90 of them in the first part's estimate" in unescape(text)


def test_crash_after_last_round_is_explained():
    result = swarmsbl.run(
        "sinc", SMALL_OVERRIDES | {"radio.crash": [{"agent": 1, "round": 500}]}, in_memory=True
    )
    assert "at its run's end, short of the round 500" in result.lost[0].cause


@pytest.mark.parametrize("crash", [[], [{"agent": 3, "round": 20}]])
@pytest.mark.parametrize("protocol", ["push-sum", "average"])
def test_convergence_figure_extends_to_final_rounds(protocol, crash):
    overrides = {"swarm.agents": 10, "basis.grid": 3, "consensus.protocol": protocol, "radio.crash": crash}
    result = swarmsbl.run("sinc", overrides | {"consensus.trace_fits": 1}, in_memory=True)
    rounds, errors = np.transpose(result.error_by_round)
    assert errors[-1] < 1e-8
    assert rounds[-1] > 0.7 * result.load.rounds
    assert (np.diff(rounds) <= np.maximum(rounds[:-1] / 2, 1)).all()


def test_run_without_estimate_or_counters_has_report(tmp_path):
    result = swarmsbl.run(
        "sinc", SMALL_OVERRIDES | {"swarm.topology": "random"}, out=tmp_path, in_memory=True
    )
    result.status, result.error, result.contributors = "failed", "Every agent was lost.", []
    result.answers, result.chosen, result.estimate = [], None, type(result.estimate)()
    for agent in result.agents:
        agent.load = agent.readings = None
    text, figures = read_report(write_report(result))
    assert figures == SWARM_FIGURES
    assert "Every agent was lost." in text


def test_collinear_readings_get_profile_and_remote_readings_get_map(tmp_path):
    x = np.linspace(7, 7.1, 60)
    rows = np.column_stack([x, np.full(60, 47), np.sin(60 * x) + np.random.default_rng(0).normal(0, 0.1, 60)])
    np.savetxt(tmp_path / "line.csv", rows, delimiter=",", header="lon,lat,v", comments="")
    _, figures = run_and_report(
        tmp_path, {"survey": {"files": tmp_path / "line.csv"}, "swarm": {"agents": 1}}
    )
    assert figures == {"profile", "map", "map-unmarked", "uncertainty", "readings"}

    remote = open_result(tmp_path)
    remote.answers = [
        structs.replace(
            remote.answer, extent=None, reading_points=None, reading_values=None, reading_agents=None
        )
    ]
    west, east = draw_figure(field.build_sections(remote.answer, remote), "map").get_xlim()
    assert 6.9 < west < 7
    assert 7.1 < east < 7.2


def test_matrices_report_shows_weights(tmp_path):
    Phi = np.random.default_rng(0).standard_normal((40, 6))
    np.savez(tmp_path / "agent.npz", Phi=Phi, y=2.5 * Phi[:, 4])
    scenario = {"matrices": {"files": tmp_path / "agent.npz"}, "estimator": {"noise_std": 1e-4}}
    text, figures = run_and_report(tmp_path, scenario)
    assert figures == {"weights"}
    assert '<td>4</td><td class="number">2.5</td>' in text


def test_report_command_renders_saved_comparison(cli, tmp_path):
    options = (
        "--set=basis.grid=4",
        "--set=consensus.tolerance=1e-3",
        "--set=consensus.trace_fits=3",
        "--agents=3",
        "--in-memory",
        "--no-report",
    )
    results = json.loads(cli("compare", "sinc", *options, "--out", "out", "--json").stdout)
    cli("report", "out")
    text, figures = read_report(tmp_path / "out/report.html")
    assert figures == {"trace", "bytes", "costs", "convergence"}
    assert "computed: K x I_cons" in text
    assert all(f">{result['load']['values']:,}<" in text for result in results)


def test_report_command_explains_invalid_directory(cli, tmp_path):
    swarmsbl.run("sinc", SMALL_OVERRIDES, out=tmp_path / "runs/one", in_memory=True)
    assert "Did you mean runs/one?" in cli("report", "runs", status=2).stderr
    np.savez(tmp_path / "runs/one/estimate.npz", centres=[])
    assert "does not hold a complete result" in cli("report", "runs/one", status=2).stderr


def test_negative_band_limit_is_clipped_on_log_axis():
    wide, narrow = Statistic.from_values([1, 2, 3000]), Statistic.from_values([1, 1.1, 1.2])
    assert wide.mean_low < 0
    axes = Figure().subplots()
    sweep.draw_curves(axes, {"line": [sweep.CurvePoint(0, wide, False), sweep.CurvePoint(1, narrow, False)]})
    corners = axes.collections[0].get_paths()[0].vertices
    assert axes.get_yscale() == "log"
    assert {*corners[corners[:, 0] == 0, 1]} == {wide.mean, wide.mean_high}
    assert {*corners[corners[:, 0] == 1, 1]} == {narrow.mean_low, narrow.mean_high}


def test_text_and_figures_use_agent_ids_with_edge_list_from_1(tmp_path):
    (tmp_path / "links.txt").write_text("1 2\n2 3\n3 4\n4 5\n5 1\n")
    overrides = {"swarm.topology": str(tmp_path / "links.txt"), "radio.crash": [{"agent": 2, "round": 1}]}
    result = swarmsbl.run("sinc", SMALL_OVERRIDES | overrides, in_memory=True)
    (alert,) = describe_lost_agents(result)
    assert alert.startswith("Lost: agent 2 (3 in the edge list), ")
    axes = draw_figure(swarm.build_swarm_sections(result), "topology")
    is_orange = (axes.collections[-1].get_facecolor()[:, 0] > 0.8).tolist()
    assert [text.get_text() for text in compress(axes.texts, is_orange)] == ["2"]
    assert draw_figure(swarm.build_swarm_sections(result), "load").xaxis.get_major_formatter().format_ticks(
        [2]
    ) == ["2"]
    assert [row[:2] for row in swarm.build_agent_table(result).rows] == [
        [str(i), str(i + 1)] for i in range(5)
    ]


def test_degraded_mark_is_clear_of_error_bar_on_non_numeric_axis():
    axes = Figure().subplots()
    statistic = Statistic(**dict.fromkeys(Statistic.__struct_fields__, 2) | {"mean_low": 1, "mean_high": 3})
    sweep.draw_curves(
        axes, {"": [sweep.CurvePoint("a", statistic, True), sweep.CurvePoint("b", statistic, False)]}
    )
    axes.figure.draw_without_rendering()
    (mark,) = axes.texts
    assert mark.get_window_extent().x1 < axes.transData.transform((0, 2))[0] - 2


def test_comparison_ranks_matched_run_and_tells_payloads_apart(tmp_path):
    plans = plan_variants(
        "sinc", SMALL_OVERRIDES | {"consensus.protocol": "average", "consensus.trace_fits": 0}
    )
    runs = run_comparison(plans, tmp_path, Progress(), in_memory=True)
    assert "the bytes of average, compact, for the paper's method" in runs.format_summary()
    sections = list(comparison._build_sections(runs))
    (highlights,) = (block for block in sections[0].blocks if isinstance(block, page.Highlights))
    values = {caption.partition(":")[0]: value for value, caption in highlights.items}
    matched_run = runs.matched_paper_run
    assert matched_run.check.sum_error > 1e-6 > max(result.check.sum_error for result in runs.results)
    assert values["worst error in an agreed sum"] == f"{matched_run.check.sum_error:.1e}"
    assert int(values["fewest rounds"]) == min(result.load.rounds for result in [matched_run, *runs.results])
    panel = draw_figure(sections, "trace")
    assert len({line.get_marker() for line in panel.lines}) == 4
