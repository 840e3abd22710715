"""The options that `coordinator` and `agent` share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_WAIT_S = 120.0

SecretFile = Annotated[
    Path | None,
    typer.Option(
        "--secret-file",
        metavar="FILE",
        envvar="SWARMSBL_SECRET_FILE",
        readable=False,  # `read_secret` has the better message
        help="The swarm's secret, from `swarmsbl secret`. Needed for any address but loopback.",
    ),
]


def _require_positive(seconds: float) -> float:
    """Return `seconds`, or raise a usage error unless it is positive."""
    if not seconds > 0:
        raise typer.BadParameter("it must be greater than 0.")
    return seconds


Wait = Annotated[
    float,
    typer.Option(
        "--wait", metavar="SECONDS", callback=_require_positive, help="How long to wait for the other side."
    ),
]
