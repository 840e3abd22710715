"""Section IV of the paper, as four sweeps in one directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import log
from pathlib import Path
from shutil import rmtree
from typing import Any

from ....scenarios.errors import BadInput
from ....scenarios.loader import load_scenario
from ....scenarios.plan import build_plan
from ....scenarios.worlds.field import GroundTruthWorld, load_known_field
from ...progress import Progress
from ...results.store import create_output_directory, write_json
from ...run import run
from ..sweep.design import SWEEP_FORMAT, Design, build_design, check_values
from ..sweep.journal import open_journal
from ..sweep.runner import run_sweep
from ..sweep.summary import Summary
from ..sweep.workers import WorkerPool

Overrides = Mapping[str, Any]

DEFAULT_ALGORITHM = "swarmsbl default"
ADMM_PAPER_SCALE = "D-R-ARD"
"""D-R-ARD as the paper most likely ran it."""
ADMM_OTHER_SCALE, ADMM_AUTO = "D-R-ARD, other scale", "D-R-ARD, auto"
MAPPED_ALGORITHMS = ("FMLM", "DFMLM", "R-ARD", ADMM_PAPER_SCALE, ADMM_AUTO)
MAP_SNR_DB = 10
PAPER_RHO = 2.5
EXPERIMENTS = {"sinc": "2", "magnetic": "4", "anomaly": "4"}
"""The figure of each sweep against the SNR. The anomaly is the magnetic field less its offset."""
MAP_DIRECTORY_NAMES = {"magnetic": "maps", "anomaly": "anomaly-maps"}
"""The subdirectories with the runs of Figure 5."""
FIGURES = ("2", "4", "5", "load")

_UNMASKED = {"privacy.secure_aggregation": False}
"""The paper counts a load in values, and a masked message consists of bytes."""
_PUBLISHED_SETTINGS = {"basis.constant": False, "estimator.max_variance": "inf"} | _UNMASKED
_RESERVED_KEYS = ("estimator.method", "estimator.admm_blocks", "field.snr_db", "field.remove_offset")


@dataclass(frozen=True)
class StudySize:
    """The seeds per point, the SNR levels and the ADMM iteration limit of a study."""

    run_count: int
    snr_db: Sequence[float]
    admm_iterations: int


FULL_STUDY = StudySize(100, range(0, 31, 5), 1500)
QUICK_STUDY = StudySize(3, (0, 15, 30), 300)


def build_designs(study_size: StudySize, overrides: Overrides, survey: Overrides) -> dict[str, Design]:
    """Return the design of each part. `survey` has the `[field]` keys of a user's survey, or is empty."""
    if reserved_keys := [key for key in _RESERVED_KEYS if key in map(str.lower, overrides)]:
        raise BadInput(f"The study varies {reserved_keys[0]} itself. Use --snr, or `swarmsbl sweep`.")
    check_values("field.snr_db", study_size.snr_db)
    magnetic_overrides = {**survey, **_select_survey_basis(survey), **overrides} if survey else overrides
    anomaly_overrides = {**magnetic_overrides, "field.remove_offset": True}
    single_run_size = replace(study_size, run_count=1, snr_db=[MAP_SNR_DB])
    return {
        "sinc": _build_snr_design("sinc", overrides, study_size),
        "magnetic": _build_snr_design("lab", magnetic_overrides, study_size),
        "anomaly": _build_snr_design("lab", anomaly_overrides, study_size),
        "load": _build_load_design(overrides, study_size),
        MAP_DIRECTORY_NAMES["magnetic"]: _build_snr_design("lab", magnetic_overrides, single_run_size),
        MAP_DIRECTORY_NAMES["anomaly"]: _build_snr_design("lab", anomaly_overrides, single_run_size),
    }


def _build_algorithm_overrides(
    source: str, overrides: Overrides, study_size: StudySize, snr_db: float
) -> dict[str, Overrides]:
    """Return the scenario overrides of each algorithm at `snr_db`, by name."""
    overrides = {**overrides, "field.snr_db": snr_db}
    plan = build_plan(load_scenario(source, overrides))
    assert isinstance(plan.world, GroundTruthWorld)
    if unequal_keys := plan.world.field_settings.list_unequal_keys():
        raise BadInput(f"The paper's agents are all alike. Omit {unequal_keys[0]}, or use `swarmsbl sweep`.")
    published_overrides = _PUBLISHED_SETTINGS | overrides
    admm_overrides = published_overrides | {"estimator.method": "d-r-ard"}
    limited_admm = {"estimator.admm_iterations": study_size.admm_iterations} | admm_overrides
    # estimator.rho is relative to a D that includes λ. The paper's ρ is most likely relative to ΦᵀΦ.
    rho = PAPER_RHO / plan.world.noise_std**2
    return {
        "FMLM": published_overrides,
        "DFMLM": {"consensus.protocol": "push-sum" if plan.topology.directed else "average"}
        | {"consensus.trace_fits": 0}  # the study uses only the final map
        | published_overrides,
        "R-ARD": published_overrides | {"estimator.method": "r-ard"},
        ADMM_PAPER_SCALE: {"estimator.rho": rho} | limited_admm,
        ADMM_OTHER_SCALE: limited_admm | {"estimator.rho": PAPER_RHO},
        ADMM_AUTO: admm_overrides | {"estimator.rho": "auto"},
        DEFAULT_ALGORITHM: overrides,
    }


def _reduce_to_one_agent(source: str, algorithm: str, overrides: Overrides) -> Overrides:
    """Return `overrides` for a single agent with the same readings, where `algorithm` allows it.

    That is the central baseline. With one block per agent, it also takes D-R-ARD's steps under exact sums,
    with no messages.
    """
    scenario = load_scenario(source, overrides)
    agent_count = build_plan(scenario).agent_count
    assert scenario.field
    single_agent = {
        "swarm.agents": 1,
        "swarm.topology": "ring",
        "field.readings": scenario.field.readings * agent_count,
    }
    if algorithm in ("FMLM", "R-ARD"):
        return {**overrides, **single_agent, "radio.crash": []}
    is_exact = scenario.consensus.protocol in (None, "tree") and not scenario.radio.crash
    if scenario.estimator.method == "d-r-ard" and is_exact:
        return {**overrides, **single_agent, "estimator.admm_blocks": agent_count}
    return overrides


def _build_snr_design(source: str, overrides: Overrides, study_size: StudySize) -> Design:
    """Return the sweep over algorithms and SNR levels for the scenario `source`."""
    design_points = [
        ([name, snr_db], _reduce_to_one_agent(source, name, algorithm_overrides))
        for snr_db in study_size.snr_db
        for name, algorithm_overrides in _build_algorithm_overrides(
            source, overrides, study_size, snr_db
        ).items()
    ]
    return build_design(
        source, ["algorithm", "field.snr_db"], design_points, study_size.run_count, use_processes=False
    )


def _build_load_design(overrides: Overrides, study_size: StudySize) -> Design:
    """Return the sweep for section IV-C: the dense payload, average consensus, and no loss."""
    overrides_by_algorithm = _build_algorithm_overrides("sinc", overrides, study_size, MAP_SNR_DB)
    paper_method = {"consensus.protocol": "average", "consensus.payload": "dense"}
    rows = [(name, "complete") for name in ("DFMLM", ADMM_PAPER_SCALE, ADMM_AUTO)] + [
        ("DFMLM", "ring"),
        (DEFAULT_ALGORITHM, "ring"),
    ]
    design_points = []
    for name, topology in rows:
        algorithm_overrides = {
            key: value for key, value in overrides_by_algorithm[name].items() if not key.startswith("radio.")
        }
        algorithm_overrides |= {"swarm.topology": topology} | (
            _UNMASKED if name == DEFAULT_ALGORITHM else paper_method
        )
        design_points.append(([name, topology], algorithm_overrides))
    return build_design("sinc", ["algorithm", "swarm.topology"], design_points, 1, use_processes=False)


def _select_survey_basis(survey: Overrides) -> Overrides:
    """Return the grid for `survey` with the paper's N and the squarest cells, and a width of one step."""
    scenario = load_scenario("lab", survey)
    assert scenario.field and scenario.basis.grid
    basis_count = scenario.basis.grid[0] * scenario.basis.grid[1]
    width, height = (high - low for low, high in load_known_field(scenario.field).region)
    grids = [
        (column_count, basis_count // column_count)
        for column_count in range(2, basis_count // 2 + 1)
        if basis_count % column_count == 0
    ]
    steps = {
        (column_count, row_count): (width / (column_count - 1), height / (row_count - 1))
        for column_count, row_count in grids
    }
    grid = min(grids, key=lambda grid: abs(log(steps[grid][0] / steps[grid][1])))
    return {"basis.grid": grid, "basis.width": float(f"{(steps[grid][0] * steps[grid][1]) ** 0.5:.3g}")}


def run_study(
    study: Mapping[str, Design],
    figures: Sequence[str],
    directory: Path,
    workers: WorkerPool,
    progress: Progress,
) -> dict[str, Summary]:
    """Run or resume the parts of `study` that `figures` need, fastest first, and return their summaries."""
    if not (directory / "paper.json").is_file():
        with create_output_directory(directory, "paper"):
            write_json(directory / "paper.json", {"format": SWEEP_FORMAT})
    for part in (*EXPERIMENTS, "load"):
        with open_journal(directory / part, study[part]):  # rejects different settings before any run
            pass
    summaries = {}
    if "load" in figures:
        summaries["load"] = run_sweep(study["load"], directory / "load", workers, progress)
    for part in MAP_DIRECTORY_NAMES if "5" in figures else ():
        with open_journal(directory / part, study[part]):
            _save_maps(study[MAP_DIRECTORY_NAMES[part]], get_map_directories(directory, part), progress)
    for part, figure in EXPERIMENTS.items():
        if figure in figures:
            summaries[part] = run_sweep(study[part], directory / part, workers, progress)
    return summaries


def get_map_directories(directory: Path, part: str) -> dict[str, Path]:
    """Return the directory of each algorithm's Figure 5 run in `part`."""
    return {name: directory / MAP_DIRECTORY_NAMES[part] / name for name in MAPPED_ALGORITHMS}


def _save_maps(design: Design, directories: Mapping[str, Path], progress: Progress) -> None:
    """Save the complete first-seed runs of `design` in `directories`. A sweep stores only their metrics."""
    for setting in design.settings:
        if (directory := directories.get(name := setting.values[0])) and not (
            directory / "result.json"
        ).is_file():
            progress.set_status(f"Figure 5: {name}")
            rmtree(directory, ignore_errors=True)  # the files of an interrupted run
            run(setting.scenario, out=directory, in_memory=True)
