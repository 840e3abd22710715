from typing import Annotated

import typer

from ....scenarios.config import addresses
from ....scenarios.config.secret import read_secret
from .. import host_options, options
lazy from ...drivers.sockets import RemoteAgents
lazy from ..console import run_and_exit


def run_command(
    scenario: options.ScenarioName,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where agents call. 0.0.0.0 is every interface.")
    ] = f"{addresses.LOOPBACK_HOST}:{addresses.DEFAULT_COORDINATOR_PORT}",
    secret_file: host_options.SecretFile = None,
    wait: host_options.Wait = host_options.DEFAULT_WAIT_S,
    *,
    run_options: options.RunOptions,
    out: options.Out = None,
    report: options.OptionalReport = None,
) -> None:
    """Run a scenario with agents that are started elsewhere.

    It introduces neighbours and collects the result. The agents' sums go directly from one to another.

    \b
    Examples:
      swarmsbl coordinator sinc --agents 3 --listen 127.0.0.1:7600
      swarmsbl coordinator survey.toml --listen 0.0.0.0:7600 --secret-file swarm.secret
    """
    host, port = addresses.parse_address("--listen", listen, addresses.DEFAULT_COORDINATOR_PORT)
    remote = RemoteAgents(
        addresses.resolve_host("--listen", host or addresses.WILDCARD_HOST),
        port,
        read_secret(secret_file),
        wait,
    )
    run_and_exit(scenario, scenario, run_options, out, report, remote=remote)
