from pathlib import Path
from typing import Annotated

import typer

from .. import options
lazy from ...report.saved import write_report


def run_command(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A saved run, comparison or sweep, or a node's state.")
    ],
    figure_format: options.Figures = None,
) -> None:
    """Write report.html, and its figures as images, from saved results.

    \b
    Example:
      swarmsbl run terrain --out hills
      swarmsbl report hills --figure-format pdf
    """
    print(write_report(directory, figure_format or "png"))
