from pathlib import Path

import typer

from .. import options
lazy from ...progress import open_terminal_progress
lazy from ...report.comparison import write_report
lazy from ...results.store import create_output_directory, format_json
lazy from ...studies.compare import plan_variants, run_comparison
lazy from ..stderr import print_warnings


def run_command(
    scenario: options.ScenarioName,
    *,
    run_options: options.RunOptions,
    out: options.Out = None,
    report: options.Report = True,
    in_memory: options.InMemory = False,
) -> None:
    """Run every protocol and payload on the same data, and show them side by side.

    If estimator.method or a plug-in has an estimator that needs no sum, all such estimators run too. The
    report draws each run's error against its bytes.

    \b
    Examples:
      swarmsbl compare sinc
      swarmsbl compare sinc --set estimator.method=diffusion --in-memory
      swarmsbl compare sinc --topology grid --in-memory
      swarmsbl compare sinc --set consensus.payload=compact --set radio.loss=0.1
    """
    with open_terminal_progress() as progress:
        plans = plan_variants(scenario, run_options.build_overrides())
        with create_output_directory(out, f"compare-{Path(scenario).stem}") as directory:
            comparison = run_comparison(plans, directory, progress, in_memory)
        if report:
            progress.set_status("Drawing the report")
            write_report(directory, run_options.figure_format or "png")
    print_warnings(
        dict.fromkeys(
            warning for result in comparison.results for warning in (*result.local_warnings, *result.warnings)
        )
    )
    if run_options.json:
        print(format_json([result.to_dict() for result in comparison.results]), end="")
    else:
        print(f"{comparison.format_summary()}\nSaved in {directory}")
    statuses = {result.exit_status for result in comparison.results}
    raise typer.Exit(1 if 1 in statuses else max(statuses))
