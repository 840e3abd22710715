"""Tests of a sweep's design, journal and summary statistics."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from swarmsbl import BadInput
from swarmsbl.coordinator.report.sweep import write_report
from swarmsbl.coordinator.studies.sweep.design import build_grid_design
from swarmsbl.coordinator.studies.sweep.job import encode_job, run_encoded_job
from swarmsbl.coordinator.studies.sweep.journal import open_journal, read_journal
from swarmsbl.coordinator.studies.sweep.summary import Statistic
from swarmsbl.coordinator.studies.sweep.values import parse_values


def build_design(overrides=None, vary=None, runs=3, processes=False):
    """Return a grid design of the sinc scenario, which varies `field.snr_db` unless `vary` is given."""
    return build_grid_design("sinc", overrides or {}, vary or {"field.snr_db": [0, 10]}, runs, processes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0:30:10", [0, 10, 20, 30]),
        ("0:0.3:0.1", [0, 0.1, 0.2, 0.3]),
        ("5:-5:-5, 8", [5, 0, -5, 8]),
        ("2:4", [2, 3, 4]),
        ("1e-3:1e-9:x1e-3", [1e-3, 1e-6, 1e-9]),
        ("ring, 'a,b.csv',true", ["ring", "a,b.csv", True]),
        ("[3,4],[{agent=1,round=2}]", [[3, 4], [{"agent": 1, "round": 2}]]),
    ],
)
def test_lists_and_ranges_are_parsed(text, expected):
    assert parse_values("key", text) == expected


@pytest.mark.parametrize("text", ["", "1,,2", "0:5:30", "5:1", "0:1:0", "0:8:x2", "1:8:x1", "0:1e99"])
def test_empty_and_unbounded_ranges_are_rejected(text):
    with pytest.raises(BadInput, match="--vary key"):
        parse_values("key", text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"field.snr": [1]}}, "Did you mean 'field.snr_db'"),
        ({"vary": {"radio.loss": [0, 2]}}, "radio.loss = 2"),
        ({"vary": {"estimator.method": ["fmlm", "rard"]}}, "Did you mean 'r-ard'"),
        ({"vary": {"radio.loss": [0, 0.0]}}, "twice"),
        ({"vary": {"seed": [1, 2]}}, "--runs"),
        ({"overrides": {"field.snr_db": 3}}, "both set and varied"),
        ({"overrides": {"radio.crash": [{"agent": 11, "round": 1}]}}, "agent 11"),
        ({"runs": 0}, "--runs"),
        ({"runs": 10**9}, "--runs"),
    ],
)
def test_invalid_designs_are_rejected(arguments, message):
    with pytest.raises(BadInput, match=message):
        build_design(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"runs": 4}, "--runs is 3 there, and 4 here"),
        ({"processes": True}, "network"),
        ({"vary": {"field.snr_db": [0, 20]}}, "0, 10 there"),
        ({"overrides": {"radio.loss": 0.1}}, "radio.loss"),
    ],
)
def test_resuming_with_different_settings_is_rejected(tmp_path, arguments, message):
    with open_journal(tmp_path, build_design()):
        pass
    with pytest.raises(BadInput, match=message), open_journal(tmp_path, build_design(**arguments)):
        pass


def test_changed_input_file_is_rejected(tmp_path):
    links_file = tmp_path / "links.csv"
    links_file.write_text("0,1\n1,2\n")
    original_design = build_design({"swarm.topology": links_file})
    links_file.write_text("0,1\n1,2\n2,0\n")
    assert "checksum" in build_design({"swarm.topology": links_file}).describe_difference(original_design)
    assert "changed" in json.loads(run_encoded_job(encode_job(original_design, 0)))["unfit"]


def test_journal_rejects_concurrent_sweep_and_later_format(tmp_path):
    with open_journal(tmp_path, build_design()), pytest.raises(BadInput, match="Another sweep is running"):
        open_journal(tmp_path, build_design()).__enter__()
    (tmp_path / "sweep.json").write_text('{"format": 99}')
    with pytest.raises(BadInput, match="later swarmsbl"):
        write_report(tmp_path)


@given(st.permutations(range(6)), st.floats(0, 1))
def test_truncated_journal_resumes_with_each_run_once(tmp_path_factory, run_indices, fraction):
    directory, design = tmp_path_factory.mktemp("sweep"), build_design()
    with open_journal(directory, design) as journal:
        for run_index in run_indices:
            journal.append_run(run_index, {"status": "ok", f"extra.{run_index % 2}": run_index})
    content = (directory / "runs.jsonl").read_bytes()
    truncated = content[: int(fraction * len(content))]
    (directory / "runs.jsonl").write_bytes(truncated)
    with open_journal(directory, design) as journal:
        assert list(journal.iter_missing_runs()) == sorted(run_indices[truncated.count(b"\n") :])
        for run_index in journal.iter_missing_runs():
            journal.append_run(run_index, {"status": "ok", f"extra.{run_index % 2}": run_index})
    with read_journal(directory) as journal:
        assert [fields["extra.1"] for _, fields in journal.iter_runs(1)] == [1, 3, 5]
    assert len((directory / "runs.csv").read_text().splitlines()) == 7


def test_confidence_intervals_match_scipy():
    values = np.random.default_rng(0).lognormal(size=100)
    statistic = Statistic.from_values(values)
    t_interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert (statistic.mean_low, statistic.mean_high) == pytest.approx(t_interval)
    assert (statistic.median_low, statistic.median_high) == stats.quantile_test(values).confidence_interval()
    assert Statistic.from_values([2.0]).mean_low is None
    assert Statistic.from_values([1, 2, 3]).median_low is None


def test_unfinished_sweep_has_report_with_escaped_text(tmp_path):
    with open_journal(tmp_path, build_design(vary={"swarm.topology": ["ring", "line"]})) as journal:
        journal.append_run(0, {"status": "ok", "estimate.nmse": 0.25, "</script><b>": 1})
        journal.append_run(1, {"status": "failed", "error": "=<b>", "estimate.nmse": 99.0})
    page = write_report(tmp_path).read_text()
    assert "Only 2 of 6 runs" in page
    assert "0.25" in page
    assert "99.0" not in page
    assert "<b>" not in page
    assert "'=<b>" in (tmp_path / "runs.csv").read_text()
