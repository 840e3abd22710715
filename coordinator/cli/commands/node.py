import os
from pathlib import Path
from typing import Annotated, get_args

import typer

from .. import host_options, options
lazy from ....agents.live.cell_codec import DEFAULT_ROUNDING, MAX_VALUE
lazy from ....agents.live.identity import MAX_LABEL_LENGTH
lazy from ....protocols.gossip.records import MAX_CELL_COORDINATE
lazy from ....scenarios.config.schema import TimeUnit
lazy from ....scenarios.errors import BadInput
lazy from ....scenarios.tables.log_formats import get_log_format
lazy from ....scenarios.tables.options import TableOptions, TimeOptions
lazy from ....scenarios.tables.readers.tail import LogFollower, read_quantity
lazy from ....scenarios.tables.row_report import ColumnRoles
lazy from ..node_console import ConsoleNode, parse_centre
lazy from ..node_outputs import NodeOutputs, read_prediction_points
lazy from ..stderr import print_message


def run_command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="This robot's name, which no other may have.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where other nodes call this one.")],
    width: Annotated[
        float, typer.Option(metavar="W", help="Of the finest Gaussians. The same at every node.")
    ],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Stores the node's state and its map.")],
    peers: Annotated[
        list[str] | None, typer.Option("--peer", metavar="HOST:PORT", help="A member's address. Repeatable.")
    ] = None,
    follow: Annotated[
        Path | None, typer.Option(metavar="FILE", help="This robot's log, read as it grows.")
    ] = None,
    value: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to map. Several give a vector's length.")
    ] = None,
    x: Annotated[str | None, typer.Option(metavar="COLUMN", help="The easting or longitude.")] = None,
    y: Annotated[str | None, typer.Option(metavar="COLUMN", help="The northing or latitude.")] = None,
    centre: Annotated[
        str | None,
        typer.Option(
            metavar="LON,LAT", help="For positions in degrees: a point nearby, the same at every node."
        ),
    ] = None,
    time: options.Time = None,
    time_unit: options.TimeUnit = None,
    day_first: Annotated[
        bool | None, typer.Option("--day-first/--month-first", help="The order in dates such as 01/02/2024.")
    ] = None,
    header_row: options.HeaderRow = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    missing: options.Missing = None,
    secret_file: host_options.SecretFile = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Where others should call, if not at --listen.")
    ] = None,
    discover: Annotated[
        bool, typer.Option("--discover/--no-discover", help="Also call the members that peers announce.")
    ] = True,
    rounding: Annotated[
        float | None,
        typer.Option(metavar="STEP", help="The quantization step: 1e-6, or up to 1e-3 for fewer bytes."),
    ] = None,
    swarm: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Exchange only within this swarm. By default, the first peer's."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="ROBOT", help="Leave a robot out of this node's map. Repeatable."),
    ] = None,
    at: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Predict at this table's points, not on a grid.")
    ] = None,
    crs: options.Crs = None,
    cell_size: options.CellSize = None,
    thresholds: options.Thresholds = None,
    exports: options.Exports = None,
) -> None:
    """Be one robot in a live swarm, with no coordinator, until stopped.

    Keeps predictions.csv and status.json up to date in the state directory.

    \b
    Examples:
      swarmsbl node base --listen 127.0.0.1:7701 --width 0.5 --state base
      swarmsbl node rover --listen 127.0.0.1:7702 --peer 127.0.0.1:7701 --width 0.5 --state rover \\
          --follow log.csv --value depth
    """
    if follow and (log_format := get_log_format(follow)):
        raise BadInput(f"{follow}: --follow reads a text table, not a {log_format}. Use `swarmsbl map`.")
    if follow is None and (value or ((x or y) and not at)):
        raise BadInput("--value, --x and --y name the columns of a log. Give it with --follow FILE.")
    time_options = TimeOptions(time, time_unit, day_first)
    if not (follow or at) and (time_unit or (time and not time_options.is_disabled)):
        raise BadInput("--time and --time-unit describe a column of a log. Give it with --follow FILE.")
    if time_unit and time_unit not in (units := get_args(TimeUnit.__value__)):
        raise BadInput(f"--time-unit takes one of {', '.join(units)}, but got {time_unit!r:.80}.")
    os.umask(0o077)  # every file that this command writes is part of the private state
    projection = parse_centre(centre)
    table_options = TableOptions(header_row, delimiter, decimal, tuple(missing) if missing else None)
    columns = ColumnRoles(x=x, y=y, value=value.split(",") if value else None)
    quantity = read_quantity(follow, columns, projection, table_options, time_options) if follow else None
    points = read_prediction_points(at, x, y, projection, time_options) if at else None
    with ConsoleNode(
        NodeOutputs(state, projection, points, crs, cell_size, thresholds or (), exports or ()),
        name,
        listen,
        peers or (),
        width=width,
        state=state,
        secret_file=secret_file,
        advertise=advertise,
        discover=discover,
        centre=projection.centre,
        swarm=swarm,
        quantity=quantity and quantity[:MAX_LABEL_LENGTH],
        exclude=exclude or (),
        static=time_options.is_disabled,
        rounding=DEFAULT_ROUNDING if rounding is None else rounding,
    ) as node:
        print_message(f"Node {name!r} is listening on {node.address}.")
        max_magnitudes = (MAX_CELL_COORDINATE - 1) * width, (MAX_CELL_COORDINATE - 1) * width, MAX_VALUE
        log = (
            LogFollower(
                follow,
                columns,
                projection,
                table_options,
                node.bookmark,
                state,
                print_message,
                max_magnitudes,
                time_options,
            )
            if follow
            else None
        )
        node.serve_forever(log, quantity is not None)
