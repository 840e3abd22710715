from pathlib import Path
from typing import Annotated

import typer

from ....protocols.core.errors import Refusal
from ....scenarios.errors import BadInput
lazy from ....agents.live.status import encode_status, read_status
lazy from ...results.node_status_text import format_status


def run_command(
    directory: Annotated[Path, typer.Argument(metavar="STATE_DIRECTORY", help="A node's --state.")],
    json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Show a node's peers, readings, rejected rows and map, and whether it still runs.

    \b
    Example:
      swarmsbl status rover
    """
    try:
        status = read_status(directory)
    except Refusal as error:
        raise BadInput(str(error)) from None
    print(encode_status(status).decode() if json else format_status(status), end="")
