from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .. import options
lazy from ....scenarios.export.formats import load_formats
lazy from ..console import run_and_exit
lazy from ..points import plan_predictions


def run_command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE", help="One table or log per robot, or one to partition.")
    ],
    value: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The column, or a log's TOPIC.FIELD. Several, as bx,by,bz, give a vector's length.",
        ),
    ] = None,
    position_topic: Annotated[
        str | None, typer.Option(metavar="TOPIC", help="A log's GPS or pose topic, if it has several.")
    ] = None,
    x: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The easting or longitude, if it has no usual name.")
    ] = None,
    y: Annotated[str | None, typer.Option(metavar="COLUMN", help="The northing or latitude.")] = None,
    z: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A third position, such as a depth, in any unit.")
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Each reading's own noise, as a standard deviation.")
    ] = None,
    transform: Annotated[
        str | None,
        typer.Option(
            metavar="log|none", help="log fits skewed values on logarithms, and reports in their own unit."
        ),
    ] = None,
    test: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Readings that the swarm does not get, to score its map on."),
    ] = None,
    holdout: Annotated[
        float | None,
        typer.Option(metavar="FRACTION", help="Or score it on this fraction of the survey, such as 0.2."),
    ] = None,
    robot: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that says which robot read each row.")
    ] = None,
    at: Annotated[
        Path | None,
        typer.Option(metavar="POINTS_FILE", help="A table of positions to predict at. By default a grid."),
    ] = None,
    time: options.Time = None,
    time_unit: options.TimeUnit = None,
    at_time: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="The time to map, written as in the survey. By default the latest."
        ),
    ] = None,
    crs: options.Crs = None,
    cell_size: options.CellSize = None,
    thresholds: options.Thresholds = None,
    exports: options.Exports = None,
    *,
    table_options: options.TableOptions,
    run_options: options.RunOptions,
    out: options.Out = None,
    report: options.Report = True,
    in_memory: options.InMemory = False,
) -> None:
    """Map a field from your own readings, with no tuning.

    Reads CSV and other text, workbooks, GPX, GeoJSON, Parquet, NetCDF, ROS bags and PX4 logs.
    Writes predictions.csv and report.html. A column may be given by its number, as column3.

    \b
    Examples:
      swarmsbl map readings.csv --value rainfall
      swarmsbl map robot_*.csv --value bx,by,bz --at route.csv
      swarmsbl map wells.xlsx --value depth --x E --y N --agents 4
      swarmsbl map soil.csv --value lead --crs EPSG:28992 --threshold 200 --export geotiff
      swarmsbl map survey.mcap --value /sonar.range --position-topic /gps/fix
    """
    survey: dict[str, object] = {"files": files, "value": value, "x": x, "y": y, "robot": robot, "z": z}
    survey |= {"std": std, "transform": transform, "test": test, "holdout": holdout}
    survey |= {"time": time, "time_unit": time_unit, "at_time": at_time, "position_topic": position_topic}
    survey |= {"crs": crs, "cell_size": cell_size, "threshold": thresholds or None} | vars(table_options)
    plan_outputs = partial(plan_predictions, at, load_formats(exports or ()))
    run_and_exit(files[0], {"survey": survey}, run_options, out, report, in_memory, plan_outputs)
