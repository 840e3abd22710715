"""The options shared by the commands that run a scenario."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ...scenarios.errors import BadInput
from ..formatting import FigureFormat
lazy from ...scenarios.loader import parse_value

ScenarioName = Annotated[str, typer.Argument(metavar="SCENARIO", help="A built-in's name, or a TOML file.")]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="Where to write. By default a new directory under runs/."),
]
InMemory = Annotated[
    bool, typer.Option("--in-memory", help="The same result from one process, with no sockets.")
]
Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin", metavar="FILE_OR_MODULE", help="Load your own protocols, estimators and more. Repeatable."
    ),
]
Report = Annotated[bool, typer.Option("--report/--no-report", help="Write report.html and its figures.")]
OptionalReport = Annotated[
    bool | None,
    typer.Option(
        "--report/--no-report", help="Write report.html and its figures. --figure-format implies it."
    ),
]
Figures = Annotated[
    FigureFormat | None,
    typer.Option(
        "--figure-format",
        case_sensitive=False,
        metavar="png|pdf|svg",
        help="The figures' format. By default png.",
    ),
]

HeaderRow = Annotated[int | None, typer.Option(metavar="N", help="The header's line, or 0 for none.")]
Delimiter = Annotated[str | None, typer.Option(metavar="C", help="A character, or tab or space.")]
Decimal = Annotated[str | None, typer.Option(metavar="C", help="The decimal mark: . or ,")]
Missing = Annotated[
    list[str] | None, typer.Option(metavar="VALUE", help="A code or word for no data, or none. Repeatable.")
]
Time = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN|none", help="The column of times, if it has no usual name. none ignores times."
    ),
]
TimeUnit = Annotated[
    str | None, typer.Option(metavar="UNIT", help="Of numeric times: s, ms, us, ns, min, h, d or hhmmss.")
]
Crs = Annotated[
    str | None, typer.Option(metavar="EPSG:N", help="The positions' coordinate system. For degrees, WGS 84.")
]
CellSize = Annotated[
    float | None,
    typer.Option(metavar="SIZE", help="The grid's spacing, in the positions' unit. For degrees, in metres."),
]
Thresholds = Annotated[
    list[float] | None,
    typer.Option("--threshold", metavar="VALUE", help="Add the probability of exceeding this. Repeatable."),
]
Exports = Annotated[
    list[str] | None,
    typer.Option("--export", metavar="geotiff|netcdf", help="Also write map.tif or map.nc. Repeatable."),
]


@dataclass
class TableOptions:
    """The options that describe a table's format. Each has the name of its scenario key."""

    header_row: HeaderRow = None
    delimiter: Delimiter = None
    decimal: Decimal = None
    missing: Missing = None
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.")] = None


@dataclass
class RunOptions:
    """The options of every command that runs a scenario."""

    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Set any scenario key, in TOML syntax or as a bare word."
        ),
    ] = None
    agents: Annotated[int | None, typer.Option(metavar="K", help="The number of agents.")] = None
    topology: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="complete, ring, line, star, grid, geometric, random, directed-ring, or an edge-list file.",
        ),
    ] = None
    protocol: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="tree, average, chebyshev, push-sum, pairwise, choco, or a plug-in's."
        ),
    ] = None
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Seeds the data, the links and the radio.")
    ] = None
    json: Annotated[bool, typer.Option("--json", help="Print the result alone, as JSON.")] = False
    figure_format: Figures = None
    plugins: Plugins = None

    def build_overrides(self) -> dict[str, Any]:
        """Return the scenario overrides from the `--set` arguments, and from the shortcuts."""
        settings = (split_setting("--set", text) for text in self.settings or ())
        shortcuts = {"swarm.agents": self.agents, "swarm.topology": self.topology}
        shortcuts |= {"consensus.protocol": self.protocol, "seed": self.seed}
        overrides = {key: parse_value(value) for key, value in settings}
        return overrides | {key: value for key, value in shortcuts.items() if value is not None}


def split_setting(option: str, text: str) -> tuple[str, str]:
    """Split `text`, a value of `option`, into its key and value. Raises `BadInput` without an equals sign."""
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"{option} takes KEY=VALUE, such as radio.loss=0.1, but got {text!r}.")
    return key.strip(), value
