"""Tests of what a publication needs: vector figures, checksums of the inputs, and the citation file."""

import hashlib
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import typer
import yaml
from typer.testing import CliRunner

import swarmsbl
from swarmsbl.coordinator.cli.app import app
from swarmsbl.coordinator.report import page
from swarmsbl.coordinator.results.text import format_summary

ROOT = Path(__file__).parents[2]
SMALL_SENSING = ["sensing", "--agents", "2", "--set", "sensing.features=12", "--in-memory"]
GRID = {"basis.grid": 3, "basis.width": 0.5, "swarm.agents": 2}
PLUGIN_SOURCE = 'from swarmsbl import extend\n@extend.protocol("mine")\nclass Mine(extend.Tree):\n    pass\n'


def hash_file(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def list_edit_warnings(result):
    return [warning for warning in result.warnings if "has been edited" in warning]


@pytest.fixture
def survey_files(tmp_path):
    """Return the paths of two surveys with the same name."""
    files = [tmp_path / robot / "Log.A.csv" for robot in ("north", "south")]
    for seed, file in enumerate(files):
        file.parent.mkdir()
        np.savetxt(file, np.random.default_rng(seed).random((9, 3)), "%.3f", ",", header="x,y,v", comments="")
    return files


def test_rerun_names_edited_data_and_plugin(survey_files, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    options = {"in_memory": True, "plugins": plugin}
    swarmsbl.map_survey(
        survey_files, overrides=GRID | {"consensus.protocol": "mine"}, out=tmp_path / "a", **options
    )
    assert swarmsbl.open_result(tmp_path / "a").input.checksums == {
        "north/Log.A.csv": hash_file(survey_files[0]),
        "south/Log.A.csv": hash_file(survey_files[1]),
        "protocol 'mine'": hash_file(plugin),
    }
    rerun_file = tmp_path / "a/rerun.toml"
    assert not list_edit_warnings(swarmsbl.run(rerun_file, **options))

    survey_files[1].write_text(survey_files[1].read_text() + "0.5,0.5,0.5\n")
    plugin.write_text(PLUGIN_SOURCE + "# edited\n")
    data_warning, plugin_warning = list_edit_warnings(swarmsbl.run(rerun_file, out=tmp_path / "b", **options))
    assert "south/Log.A.csv" in data_warning
    assert "protocol 'mine'" in plugin_warning
    assert len(list_edit_warnings(swarmsbl.run(tomllib.loads(rerun_file.read_text()), **options))) == 2
    assert not list_edit_warnings(swarmsbl.run(tmp_path / "b/rerun.toml", **options))


@pytest.mark.parametrize(
    "scenario",
    [
        {"matrices": {"files": [(np.eye(2), np.ones(2))]}},
        {"field": {"name": lambda x, y: x + y, "validation": 5}, "basis": {"grid": 3, "width": 0.5}},
    ],
)
def test_checksums_cover_saved_objects(scenario, tmp_path):
    result = swarmsbl.run(scenario, in_memory=True, out=tmp_path)
    (file,) = (tmp_path / "data").iterdir()
    assert result.input.checksums == {file.name: hash_file(file)}
    assert "Columns" not in format_summary(result)
    assert not list_edit_warnings(swarmsbl.run(tmp_path / "rerun.toml", in_memory=True))


def test_private_readings_get_no_checksum(survey_files, tmp_path):
    (links := tmp_path / "links.txt").write_text("0 1\n")
    overrides = {"privacy": {"epsilon": 1, "value_range": [0, 1]}, "swarm.topology": links}
    overrides |= {"basis.region": [[0, 1], [0, 1]], "basis.width": 0.5}
    result = swarmsbl.map_survey(survey_files, overrides=overrides, in_memory=True, out=tmp_path / "run")
    assert result.input.checksums == {"links.txt": hash_file(links)}
    assert (result.input.rows_read, result.input.rows_used) == (0, 0)
    saved_text = "".join((tmp_path / "run" / name).read_text() for name in ("result.json", "rerun.toml"))
    assert not any(hash_file(file)[:12] in saved_text for file in survey_files)


def test_every_command_with_report_has_figure_format():
    commands = typer.main.get_command(app).commands
    options = {
        name: {word for item in command.params for word in item.opts} for name, command in commands.items()
    }
    expected = {"report", *(name for name in options if "--report" in options[name])}
    assert {name for name in options if "--figure-format" in options[name]} == expected


@pytest.mark.full_figures
def test_figure_format_implies_report(tmp_path):
    arguments = ["run", *SMALL_SENSING, "--figure-format", "pdf", "--out"]
    assert CliRunner().invoke(app, [*arguments, str(tmp_path / "a")]).exit_code == 0
    assert {file.read_bytes()[:5] for file in (tmp_path / "a/figures").iterdir()} == {b"%PDF-"}
    assert "figures/weights.pdf" in (tmp_path / "a/report.html").read_text("utf-8")
    assert CliRunner().invoke(app, [*arguments, str(tmp_path / "b"), "--no-report"]).exit_code == 0
    assert not (tmp_path / "b/figures").exists()


@pytest.mark.usefixtures("inline_sweeps")
def test_library_writes_report_in_format(tmp_path):
    swarmsbl.sweep(
        "sensing", {"sensing.features": [10, 12]}, 1, overrides={"swarm.agents": 1}, jobs=1, out=tmp_path
    )
    assert swarmsbl.write_report(tmp_path, figure_format="svg") == tmp_path / "report.html"
    assert {file.suffix for file in (tmp_path / "figures").iterdir()} == {".svg"}
    with pytest.raises(swarmsbl.BadInput, match="png, pdf, svg, but is 'jpg'"):
        swarmsbl.write_report(tmp_path, figure_format="jpg")


@pytest.mark.full_figures
def test_vector_figure_exists_with_and_without_overlay(tmp_path):
    def draw_axes(axes):
        axes.plot([0, 1], gid=page.OVERLAY_GID)

    spec = page.FigureSpec("line", "A line.", draw_axes, overlay_description="the line")
    page.write_page(tmp_path, "", "", [page.Section("", [spec])], "svg")
    for name, has_overlay in (("line", True), ("line-unmarked", False)):
        root = ElementTree.parse(tmp_path / f"figures/{name}.svg").getroot()
        assert (root.find(f".//*[@id='{page.OVERLAY_GID}']") is not None) == has_overlay


def test_citation_file_matches_package():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert (citation["title"], citation["version"]) == (project["name"], project["version"])
    assert all({"type", "title", "authors", "year"} <= entry.keys() for entry in citation["references"])
