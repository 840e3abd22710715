from typing import Annotated

import typer

from .. import options
lazy from ...results.edges import write_edges
lazy from ..console import run_and_exit


def run_command(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE", help="Tables with a row per sample: one per agent, or one to partition."
        ),
    ],
    groups: Annotated[
        str | None, typer.Option(metavar="FILE", help="A table of column names and their nodes.")
    ] = None,
    block_size: Annotated[
        int | None, typer.Option(metavar="K", help="Every K columns in a row are one node.")
    ] = None,
    positions: Annotated[
        str | None, typer.Option(metavar="FILE", help="A table of the nodes' positions, to draw them at.")
    ] = None,
    *,
    table_options: options.TableOptions,
    run_options: options.RunOptions,
    out: options.Out = None,
    report: options.Report = True,
    in_memory: options.InMemory = False,
) -> None:
    """Learn which nodes depend directly on which, from your own samples.

    Columns with a shared prefix, as brest_temp and brest_wind, form a node, and a time column is ignored.
    Writes edges.csv, graph.graphml and report.html.

    \b
    Examples:
      swarmsbl graph hourly.csv --positions stations.csv
      swarmsbl graph timeseries.csv --groups regions.csv
      swarmsbl graph site_*.csv --block-size 3 --set estimator.penalty=bic
    """
    source = {"samples": {"files": files, "groups": groups, "block_size": block_size, "positions": positions}}
    source["samples"] |= vars(table_options)
    run_and_exit(files[0], source, run_options, out, report, in_memory, lambda _: write_edges)
