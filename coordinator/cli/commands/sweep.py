from pathlib import Path
from typing import Annotated, Any

import typer

from ....scenarios.errors import BadInput, format_suggestion
from .. import options
lazy from ....scenarios.loader import normalize_key
lazy from ...formatting import format_table
lazy from ...progress import open_terminal_progress
lazy from ...report.sweep import write_summary
lazy from ...results.store import format_json
lazy from ...studies.sweep.design import build_grid_design, hash_design
lazy from ...studies.sweep.journal import check_column
lazy from ...studies.sweep.runner import DRIVER_DESCRIPTIONS, run_sweep
lazy from ...studies.sweep.values import parse_values
lazy from ...studies.sweep.workers import open_worker_pool
lazy from ..stderr import print_warnings

Jobs = Annotated[int | None, typer.Option(metavar="J", help="Runs at a time. By default, one for each core.")]
Dask = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on the cluster of this Dask scheduler.")
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Where to write. By default a directory under runs/, named by the settings."
    ),
]


def run_command(
    scenario: options.ScenarioName,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUES",
            help="A list, A,B,C; or a range, FIRST:LAST:STEP or FIRST:LAST:xFACTOR. Repeat it for more keys.",
        ),
    ] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Seeds for each setting.")] = 10,
    jobs: Jobs = None,
    dask: Dask = None,
    processes: Annotated[
        bool,
        typer.Option(
            "--processes/--in-memory", help="One process per agent, over sockets; or the in-memory network."
        ),
    ] = False,
    plot: Annotated[
        list[str] | None,
        typer.Option(metavar="RESULT", help="Also tabulate and draw this column of runs.csv."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="RESULT", help="Draw each --plot against this result too.")
    ] = None,
    *,
    run_options: options.RunOptions,
    out: Out = None,
    report: options.Report = True,
) -> None:
    """Vary scenario keys over many seeds. If it is stopped, the same command resumes.

    \b
    Examples:
      swarmsbl sweep sinc --vary field.snr_db=0:30:5 --runs 100
      swarmsbl sweep sinc --vary swarm.agents=4:64:x2 --vary swarm.topology=ring,grid
      swarmsbl sweep sinc --vary basis.grid=5:20:5 --plot estimate.rmse --against load.broadcast_bytes
      swarmsbl sweep lab --vary radio.loss=0,0.1,0.3 --dask tcp://127.0.0.1:8786
    """
    overrides, plot = run_options.build_overrides(), plot or []
    options_by_metric = {**dict.fromkeys(plot, "--plot"), **({against: "--against"} if against else {})}
    for name, option in options_by_metric.items():
        check_column(option, name)
    with open_terminal_progress() as progress:
        design = build_grid_design(scenario, overrides, _parse_varied_keys(vary or []), runs, processes)
        directory = out or Path("runs", f"sweep-{Path(scenario).stem}-{hash_design(design)}")
        with open_worker_pool(jobs, dask, progress) as workers:
            summary = run_sweep(design, directory, workers, progress)
        if report:
            progress.set_status("Drawing the report")
            write_summary(directory, summary, plot, against, run_options.figure_format or "png")
    available_metrics = summary.list_metrics()
    print_warnings(summary.notes)
    print_warnings(
        f"{option}: no run has a number {name!r}. {format_suggestion(name, available_metrics)}"
        for name, option in options_by_metric.items()
        if name not in available_metrics
    )
    if run_options.json:
        print(format_json(summary.to_dict() | {"folder": str(directory)}), end="")
    else:
        print(*format_table(summary.build_table(list(options_by_metric)), len(design.keys)), sep="\n")
        print(
            "\nMeans and 95% confidence intervals, "
            f"{DRIVER_DESCRIPTIONS[design.driver]}.\nSaved in {directory}"
        )
    raise typer.Exit(bool(summary.failed_count))


def _parse_varied_keys(texts: list[str]) -> dict[str, list[Any]]:
    """Return the values of each `--vary` argument in `texts`, by normalized key."""
    values_by_key = {}
    for text in texts:
        key, values = options.split_setting("--vary", text)
        if normalize_key(key) in values_by_key:
            raise BadInput(f"--vary names {key} twice. Give all its values at once, between commas.")
        values_by_key[normalize_key(key)] = parse_values(key, values)
    return values_by_key
