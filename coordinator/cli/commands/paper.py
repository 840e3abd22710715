from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ....scenarios.errors import BadInput, format_suggestion
from .. import options
from . import sweep
lazy from ....scenarios.tables.formats.workbook import WORKBOOK_SUFFIXES
lazy from ...progress import open_terminal_progress
lazy from ...report.paper import write_report
lazy from ...results.store import format_json
lazy from ...studies.paper.claims import evaluate_claims
lazy from ...studies.paper.study import FIGURES, FULL_STUDY, QUICK_STUDY, build_designs, run_study
lazy from ...studies.sweep.design import hash_design
lazy from ...studies.sweep.values import parse_values
lazy from ...studies.sweep.workers import open_worker_pool
lazy from ..stderr import print_warnings


def run_command(
    figure: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this part: 2, 4, 5 or load. It can be repeated."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="A first look: 3 runs at 3 SNRs, with ADMM cut short.")
    ] = False,
    runs: Annotated[
        int | None, typer.Option(metavar="N", help="Seeds for each point. The paper has 100.")
    ] = None,
    snr: Annotated[
        str | None, typer.Option(metavar="VALUES", help="In dB, as for --vary. By default 0:30:5.")
    ] = None,
    survey: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="A table of readings, or a directory of them, for Figures 4 and 5."
        ),
    ] = None,
    value: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The survey's readings. A,B,C is a vector's length.")
    ] = None,
    x: Annotated[str | None, typer.Option(metavar="COLUMN", help="The survey's x, if unclear.")] = None,
    y: Annotated[str | None, typer.Option(metavar="COLUMN", help="The survey's y, if unclear.")] = None,
    jobs: sweep.Jobs = None,
    dask: sweep.Dask = None,
    *,
    run_options: options.RunOptions,
    out: sweep.Out = None,
    report: options.Report = True,
) -> None:
    """Redraw the paper's study: Figures 2, 4 and 5, and section IV-C. The same command resumes.

    \b
    Examples:
      swarmsbl paper --quick
      swarmsbl paper --figure 2 --set estimator.admm_iterations=5000
      swarmsbl paper --figure 4 --figure 5 --survey floor/ --value bx,by,bz
    """
    figures = [name.strip().lower() for names in figure or FIGURES for name in names.split(",")]
    if unknown_figures := [name for name in figures if name not in FIGURES]:
        raise BadInput(
            f"--figure: there is no part {unknown_figures[0]!r}. "
            f"{format_suggestion(unknown_figures[0], FIGURES)}"
        )
    study_size = QUICK_STUDY if quick else FULL_STUDY
    study_size = replace(study_size, run_count=study_size.run_count if runs is None else runs)
    if snr is not None:
        study_size = replace(study_size, snr_db=parse_values("field.snr_db", snr))
    overrides = run_options.build_overrides()
    with open_terminal_progress() as progress:
        study = build_designs(study_size, overrides, _build_survey_overrides(survey or [], value, x, y))
        directory = out or Path("runs", f"paper-{hash_design(study)}")
        with open_worker_pool(jobs, dask, progress) as workers:
            summaries = run_study(study, figures, directory, workers, progress)
        if report:
            progress.set_status("Drawing the report")
            write_report(directory, run_options.figure_format or "png")
    print_warnings(f"{part}: {note}" for part, summary in summaries.items() for note in summary.notes)
    claims = evaluate_claims(directory)
    if run_options.json:
        sweeps = {part: summary.to_dict() for part, summary in summaries.items()}
        print(format_json({"folder": str(directory), "claims": claims, "sweeps": sweeps}), end="")
    else:
        lines = [
            f"{claim} ({experiment}). {conclusion}".replace("\n", "\n  ")
            for claim, experiment, conclusion in claims
        ]
        print(*lines, f"Saved in {directory}", sep="\n")
    raise typer.Exit(any(summary.failed_count for summary in summaries.values()))


def _build_survey_overrides(
    paths: list[Path], value: str | None, x: str | None, y: str | None
) -> dict[str, Any]:
    """Return the `[field]` overrides for the survey files or directories in `paths`, and their columns."""
    columns = {f"field.{key}": name for key, name in (("value", value), ("x", x), ("y", y)) if name}
    if not paths and columns:
        raise BadInput("--value, --x and --y name the columns of a survey, but there is no --survey.")
    files = []
    for path in paths:
        entries = sorted(path.glob("[!.]*")) if path.is_dir() else None
        tables = [
            file for file in entries or () if file.suffix.lower() in (".csv", ".tsv", *WORKBOOK_SUFFIXES)
        ]
        if entries is not None and not tables:
            raise BadInput(f"--survey: {path} holds no .csv, .tsv or workbook. Name the files themselves.")
        files += tables or [path]
    return {"field.file": files, **columns} if files else {}
