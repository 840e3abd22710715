"""Tests that saved results open in later releases. Add a directory for each new format; never edit one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import swarmsbl
from swarmsbl.coordinator.cli.commands import report

STORED_DIRECTORY = Path(__file__).with_name("stored")
EXPECTED_REPORT_CONTENT = {  # by stored run: a phrase of its report, and one of its figures
    "run": ("tree", "truth"),
    "map": ("Map of rain", "readings"),
    "graph": ("Vector network: 3 nodes of 6 columns", "blocks"),
    "exploration": ("Step 5 of ", "error-by-bytes"),
    "split": ("split into 2 parts", "map"),
    "linear": ("Weights in use", "weights"),
    "patrol": ("patrol", "map"),
    "radio": ("802.15.4", "channel"),
    "changing": ("The map at ", "map"),
    "repaired": ("Map of lead", "p_above_30"),
    "private": ("epsilon = 4", "map"),
    "trace": ("pairwise", "map"),
    "comparison": ("dense", "bytes"),
    "sweep": ("snr_db", "estimate_nmse"),
}


def list_stored_runs(pattern):
    """Return the stored directories, as "format-N/name", that contain a file matching `pattern`."""
    files = STORED_DIRECTORY.glob(f"*/*/{pattern}")
    return sorted({file.parent.relative_to(STORED_DIRECTORY).as_posix() for file in files})


RESULT_NAMES = list_stored_runs("result.json")
MAP_NAMES = [name for name in RESULT_NAMES if not name.endswith(("graph", "linear"))]
# Format 1 kept no copy of its input files, so only its simulated fields can run again. A private
# map has fresh noise in each run.
RERUNNABLE_NAMES = [
    "format-1/run",
    "format-1/split",
    *(name for name in RESULT_NAMES if "format-1" not in name and name != "format-3/private"),
]


@pytest.fixture
def directory(request, tmp_path):
    """Return a writable copy of the stored directory that the parameter names."""
    return shutil.copytree(STORED_DIRECTORY / request.param, tmp_path / request.param)


def is_superset(actual, expected):
    """Return whether `actual` contains all of `expected`. Later formats may add fields at any depth."""
    if isinstance(expected, dict):
        return all(key in actual and is_superset(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_superset, actual, expected, strict=True))
    return actual == expected


@pytest.mark.parametrize("directory", RESULT_NAMES, indirect=True)
def test_result_opens_with_all_fields_and_arrays(directory):
    result = swarmsbl.open_result(directory)
    expected = json.loads((directory / "result.json").read_bytes())
    del expected["format"]
    assert is_superset(result.to_dict(), expected)
    with np.load(directory / "estimate.npz") as arrays:
        for name in arrays:
            np.testing.assert_array_equal(result.arrays[name], arrays[name])


@pytest.mark.parametrize("name", MAP_NAMES)
def test_map_predicts_the_stored_values(name):
    directory = STORED_DIRECTORY / name
    expected = json.loads(directory.with_name("predicted.json").read_bytes())[directory.name]
    actual = swarmsbl.open_result(directory).predict(expected["points"])
    np.testing.assert_allclose(actual, [expected["mean"], expected["std"]], rtol=1e-9)


@pytest.mark.parametrize("directory", RERUNNABLE_NAMES, indirect=True)
def test_rerun_reproduces_the_stored_estimate(directory):
    stored = swarmsbl.open_result(directory)
    rerun = swarmsbl.run(directory / "rerun.toml", in_memory=True)
    assert rerun.status == stored.status
    if stored.kind in ("network", "linear"):
        name = "precision" if stored.kind == "network" else "weights"
        np.testing.assert_allclose(rerun.arrays[name], stored.arrays[name], rtol=1e-3, atol=1e-9)
    else:
        points = json.loads((STORED_DIRECTORY / directory.parent.name / "predicted.json").read_bytes())
        points = points[directory.name]["points"][:1]
        (mean, std), (stored_mean, stored_std) = rerun.predict(points), stored.predict(points)
        # The steps of quantized sums may change between releases, and with them an exploration's tracks.
        # The stored patrol summed Gaussian tiles, and a rerun fits pooled cells.
        tolerance = 0.1 if stored.settings.consensus.rounding else 1e-3
        np.testing.assert_allclose(mean, stored_mean, rtol=1e-3, atol=tolerance * stored_std.max())
        np.testing.assert_allclose(std, stored_std, rtol=tolerance)


@pytest.mark.parametrize(
    "directory",
    [
        pytest.param(name, marks=[pytest.mark.full_figures] * name.startswith("format-2"))
        for name in list_stored_runs("*.json")
    ],
    indirect=True,
)
def test_report_is_rendered(directory):
    phrase, figure = EXPECTED_REPORT_CONTENT[directory.name]
    report.run_command(directory)
    assert phrase in (directory / "report.html").read_text(encoding="utf-8")
    assert (directory / "figures" / f"{figure}.png").is_file()


def run_stored_sweep(directory):
    overrides = {"swarm.agents": 3, "basis.grid": [5, 5], "basis.width": 3.0, "field.validation": 50}
    return swarmsbl.sweep("sinc", {"field.snr_db": [10, 20]}, 2, jobs=1, overrides=overrides, out=directory)


@pytest.mark.parametrize("directory", ["format-3/sweep"], indirect=True)
def test_sweep_resumes_without_changing_its_rows(directory):
    expected = (directory / "runs.csv").read_bytes()
    assert len(run_stored_sweep(directory)) == 4
    assert (directory / "runs.csv").read_bytes() == expected


@pytest.mark.parametrize("directory", ["format-2/sweep"], indirect=True)
def test_sweep_of_another_version_is_not_resumed(directory):
    expected = (directory / "runs.jsonl").read_bytes()
    with pytest.raises(swarmsbl.BadInput, match="version"):
        run_stored_sweep(directory)
    assert (directory / "runs.jsonl").read_bytes() == expected


def test_format_2_shows_the_settings_with_which_it_ran():
    settings = swarmsbl.open_result(STORED_DIRECTORY / "format-2/radio").settings
    assert not settings.privacy.secure_aggregation
    assert (settings.radio.capture, settings.radio.guard_us, settings.radio.sleep_mw) == (False, 0, 56.4)


@pytest.mark.parametrize("directory", ["format-2/run"], indirect=True)
def test_later_format_is_rejected(cli, directory):
    file = directory / "result.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"format": 99}))
    assert "later swarmsbl" in cli("report", directory, status=2).stderr
