from pathlib import Path
from typing import Annotated

import typer

from ....protocols.link.settings import MAX_AGENTS
from ....scenarios.config.secret import read_secret
from .. import host_options, options
lazy from ..join import join_swarm


def run_command(
    coordinator: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the coordinator listens.")],
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="This agent's own table, log, matrices or samples.")
    ] = None,
    secret_file: host_options.SecretFile = None,
    agent_id: Annotated[
        int | None,
        typer.Option("--id", metavar="N", min=0, max=MAX_AGENTS - 1, help="Its id in the topology."),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST][:PORT]",
            help="Where it listens for neighbours. By default a free port, on its way to the coordinator.",
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Where neighbours should call, if that differs, as behind a forwarded port.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save this agent's own result, also if the coordinator dies."),
    ] = None,
    wait: host_options.Wait = host_options.DEFAULT_WAIT_S,
    plugins: options.Plugins = None,
) -> None:
    """Be one agent in a coordinator's run.

    \b
    Examples:
      swarmsbl agent --coordinator 127.0.0.1:7600
      swarmsbl agent --coordinator base:7600 --secret-file swarm.secret --data robot3.csv
    """
    join_swarm(coordinator, listen, advertise, read_secret(secret_file), agent_id, data, wait, out)
