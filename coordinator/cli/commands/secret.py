import sys
from pathlib import Path
from typing import Annotated

import typer

from ....scenarios.config.secret import read_secret, write_secret


def run_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it.")] = Path("swarm.secret"),
    keep: Annotated[bool, typer.Option("--keep", help="Keep a secret that is there already.")] = False,
) -> None:
    """Make the secret that a swarm on several hosts needs.

    Copy the file to every host, and give it to `coordinator`, `agent` and `node` as --secret-file.

    \b
    Example:
      swarmsbl secret swarm.secret
    """
    if keep and file.exists():
        read_secret(file)
    else:
        write_secret(file)
        print(f"Wrote a new secret to {file}.", file=sys.stderr)
