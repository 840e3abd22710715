"""Tests of the study that reproduces the paper's experiments."""

import json

import numpy as np
import pytest

import swarmsbl
from swarmsbl.coordinator.studies.paper.claims import ADMM_VARIANTS, Experiment, build_load_table
from swarmsbl.coordinator.studies.paper.study import (
    ADMM_PAPER_SCALE,
    DEFAULT_ALGORITHM,
    StudySize,
    build_designs,
)
from swarmsbl.coordinator.studies.sweep.journal import open_journal, read_journal
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan


@pytest.fixture(scope="module")
def designs():
    """Return the sweep designs of a small study, by experiment name."""
    return build_designs(StudySize(8, (0, 20, 30), 10), {}, {})


@pytest.mark.parametrize(
    ("experiment", "basis_count", "reading_count"),
    [("sinc", 225, 90), ("magnetic", 560, 240), ("anomaly", 560, 240)],
)
def test_every_algorithm_uses_paper_sizes_and_same_readings(designs, experiment, basis_count, reading_count):
    readings = []
    for setting in designs[experiment].settings[-7:]:
        scenario = load_scenario(setting.scenario)
        is_paper_algorithm = setting.values[0] != DEFAULT_ALGORITHM
        assert np.prod(scenario.basis.grid) == scenario.field.validation == basis_count
        is_unbounded = scenario.estimator.max_variance == np.inf
        assert (not scenario.basis.constant) == is_unbounded == is_paper_algorithm
        world = build_plan(scenario).world
        readings.append(np.concatenate([partition.values for partition in world.shares]))
        if setting.values[0] == ADMM_PAPER_SCALE:
            assert scenario.estimator.rho * world.noise_std**2 == pytest.approx(2.5)
    assert np.shape(readings) == (7, reading_count)
    np.testing.assert_allclose(readings, [readings[0]] * 7, atol=1e-12)
    assert (np.mean(readings) > 5 * np.std(readings)) == (experiment == "magnetic")


def test_flat_map_equals_mean_of_readings():
    overrides = {"field.remove_offset": True, "basis.grid": 4, "basis.width": 2, "field.readings": 3}
    world = build_plan(load_scenario("lab", overrides)).world
    mean_reading = np.mean([partition.values for partition in world.shares])
    truth = world.sample_validation_set()[1]
    flat_nmse = swarmsbl.run("lab", overrides, in_memory=True).estimate.flat_nmse
    assert flat_nmse == pytest.approx(np.linalg.norm(truth - mean_reading) / np.linalg.norm(truth))
    assert abs(truth.mean()) < 0.1 * truth.std()


def evaluate_claims(directory, design, get_excess, flat_nmse=99):
    """Return the lines of each claim's outcome for synthetic runs where D-R-ARD is worse by `get_excess`."""
    with open_journal(directory, design) as journal:
        for run_index in range(design.run_count):
            setting, seed = design.get_run(run_index)
            excess = get_excess(*setting.values, seed) if setting.values[0] in ADMM_VARIANTS else 0
            estimate = {
                "nmse": 9 + seed + excess,
                "nonzeros": 30 + excess + (run_index == 0),
                "converged": True,
            }
            fields = {
                f"estimate.{key}": value for key, value in (estimate | {"flat_nmse": flat_nmse}).items()
            }
            journal.append_run(run_index, {"status": "ok"} | fields)
        return [text.splitlines() for _, text in Experiment(journal).iter_claims()]


def test_claim_is_decided_where_all_rho_variants_agree(tmp_path, designs):
    equality_claim, sparsity_claim, accuracy_claim, _ = evaluate_claims(
        tmp_path, designs["sinc"], lambda _, snr_db, seed: {0: 1, 20: (-1) ** seed, 30: -1}[snr_db]
    )
    assert equality_claim[0].startswith("Holds in most runs: 23 of 24")
    assert sparsity_claim[:2] == [
        "Holds at 0 dB, with all three settings.",
        "D-R-ARD: holds at 0 dB; does not stand out at 20 dB; the opposite holds at 30 dB.",
    ]
    assert accuracy_claim[0] == "Does not hold, with any of the three settings."


def test_claim_is_undecided_for_conflicting_variants_or_inaccurate_maps(tmp_path, designs):
    def get_excess(name, snr_db, seed):
        return 5 if name == ADMM_PAPER_SCALE else 1e-6  # the other variants differ only by round-off

    _, sparsity_claim, accuracy_claim, _ = evaluate_claims(tmp_path / "a", designs["sinc"], get_excess)
    assert sparsity_claim[0] == accuracy_claim[0] == "Hangs on ρ, and on stopping ADMM early."
    assert accuracy_claim[-1] == "D-R-ARD, auto: does not stand out at 20, 30 dB."
    accuracy_claim = evaluate_claims(tmp_path / "b", designs["sinc"], get_excess, flat_nmse=1)[2]
    assert accuracy_claim == ["No verdict. At 20, 30 dB, all the paper's maps are worse than a flat one."]


@pytest.mark.usefixtures("inline_sweeps")
def test_paper_command_runs_full_study_on_survey(cli, tmp_path):
    (tmp_path / "floor").mkdir()
    rows = np.random.default_rng(0).uniform(0, 9, (200, 4)) * [4, 1, 1, 1]
    np.savetxt(tmp_path / "floor/a.csv", rows, delimiter=",", header="x,y,bx,by", comments="")
    options = [
        "--agents=4",
        "--set=basis.grid=4",
        "--set=basis.width=5",
        "--set=estimator.admm_iterations=20",
    ]
    process = cli(
        "paper", "--runs=1", "--snr=25", "--survey=floor", "--value=bx,by", "--jobs=1", "--json", *options
    )
    summary = json.loads(process.stdout)
    directory = tmp_path / summary["folder"]
    assert len(summary["claims"]) == 13
    assert "the survey in a.csv" in (directory / "report.html").read_text()
    assert {file.stem for file in directory.glob("figures/*.png")} == {
        "figure2",
        *(f"figure{n}{suffix}" for n in "45" for suffix in ("", "-no-offset")),
    }
    assert (directory / "figures/figure2.pdf").exists()
    with read_journal(directory / "load") as journal:
        _, dfmlm, d_r_ard, *_ = build_load_table(journal)[0]
    assert dfmlm[4:] == ["152", "154", "2 for yᵀy and the count"]  # 16 · 19 / 2
    assert d_r_ard[4:] == ["456", "476", "18 for c, yᵀy and the count, 2 votes"]  # 16 · 17 / 2 + 20 · 16
