"""Runs an agent that a user starts: resolves its addresses, reads its data file, and joins the run."""

import time
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import msgspec

from ...agents.messaging.sockets import InvalidAddressError, SecretRequiredError
from ...agents.missions.registry import get_task_type
from ...agents.missions.task import LocalData, MissionKind
from ...agents.runtime.options import AgentOptions, FinishedRun
from ...agents.runtime.process import run_agent
from ...scenarios.config.addresses import (
    DEFAULT_COORDINATOR_PORT,
    LOOPBACK_HOST,
    WILDCARD_HOST,
    Address,
    find_route,
    parse_address,
    resolve_host,
)
from ...scenarios.errors import BadInput
from .stderr import print_message
lazy from ...scenarios.config.schema import Scenario
lazy from ...scenarios.tables.log_formats import list_bag_files
lazy from ...scenarios.tables.row_report import InputReport, InvalidCellError
lazy from ...scenarios.worlds.registry import get_world_type
lazy from ..results.store import create_output_directory
lazy from .agent_result import save_agent_result


class _LocalDataFile:
    """An agent's `--data` file. It is read when the run starts, because the scenario names the columns."""

    def __init__(self, path: Path) -> None:
        if not (path.is_file() or list_bag_files(path)):
            raise BadInput(f"--data: there is no file {path}.")
        self._path = path
        self.error: BadInput | None = None
        self.row_report: object = None
        """The row report for the coordinator, without any cell contents."""

    def read(self, source: dict[str, Any]) -> LocalData:
        """Return the agent's data, read with the scenario tables in `source`.

        An error that quotes a cell is kept in `error`; the coordinator gets only its location.
        """
        scenario = msgspec.convert(source, Scenario)
        parsed: tuple[LocalData, InputReport | None]
        try:
            parsed = get_world_type(scenario).read_share(scenario, self._path)
        except ValueError as error:
            self.error = BadInput(str(error))
            if isinstance(error, InvalidCellError):
                raise BadInput(
                    f"{error.location} cannot be read. The agent's own message says why."
                ) from None
            raise
        local_data, row_report = parsed
        if row_report:
            for entry in (*row_report.set_aside, *row_report.notes):
                print_message(str(entry))
            self.row_report = row_report.redact_cells()
        return local_data


def join_swarm(
    coordinator: str,
    listen: str | None,
    advertise: str | None,
    secret: bytes | None,
    requested_id: int | None,
    data_path: Path | None,
    timeout_s: float,
    output_directory: Path | None = None,
) -> None:
    """Run one agent for the `coordinator`, and save its result in `output_directory` if that is given.

    Raises `BadInput` for an invalid address or `data_path`, and `ConnectionError` with the reason if the run
    fails.
    """
    start_time = time.monotonic()
    host, port = parse_address("--coordinator", coordinator, DEFAULT_COORDINATOR_PORT)
    if port == 0:
        raise BadInput("--coordinator needs the port that the coordinator printed, not 0.")
    listen_address = _parse_optional_address("--listen", listen)
    advertised_address = _parse_optional_address("--advertise", advertise)
    if advertised_address[0] == WILDCARD_HOST:
        raise BadInput(f"--advertise needs an address that neighbours can call, not {WILDCARD_HOST}.")
    data_file = _LocalDataFile(data_path) if data_path else None

    if output_directory:
        with create_output_directory(output_directory, "agent"):
            pass  # reject an unusable directory before the run

    print_message(f"Calling the coordinator at {host or LOOPBACK_HOST}:{port}.")
    coordinator_ip, routed_host = _find_coordinator_route(host or LOOPBACK_HOST, port, secret, timeout_s)
    listen_address, advertised_address = complete_addresses(listen_address, advertised_address, routed_host)
    for address in (coordinator_ip, listen_address[0], advertised_address[0]):
        if secret is None and not ip_address(address).is_loopback:
            raise BadInput(str(SecretRequiredError(address)))
    get_task_type(MissionKind.FIELD)  # loads SciPy now, since a later import could cause a timeout
    read_local_data = data_file.read if data_file else None
    finished_runs: list[FinishedRun] = []
    options = AgentOptions(
        (coordinator_ip, port),
        listen_address,
        advertised_address,
        secret,
        requested_id,
        read_local_data,
        timeout_s,
        is_remote=True,
        log_message=print_message,
        describe_input=lambda: data_file and data_file.row_report,
        save_result=finished_runs.append if output_directory else None,
    )
    try:
        failure_reason = run_agent(options)
    except InvalidAddressError as error:
        raise BadInput(str(error)) from None
    if output_directory and finished_runs:
        with create_output_directory(output_directory, "agent") as directory:
            result = save_agent_result(finished_runs[0], directory, start_time)
        print_message(f"Saved this agent's result in {result.folder}.")
    if data_file and data_file.error:
        raise data_file.error
    if failure_reason:
        raise ConnectionError(failure_reason)


def complete_addresses(listen: Address, advertise: Address, routed_host: str) -> tuple[Address, Address]:
    """Return `listen` and `advertise` with defaults for an empty host or a zero port.

    `routed_host` is this host's address on its route to the coordinator.
    """
    host, advertised_host = listen[0], advertise[0]
    if not host and advertised_host:
        # The advertised address may belong to a forwarding router, and cannot then be bound.
        host = advertised_host if ip_address(advertised_host).is_loopback else WILDCARD_HOST
    host = host or routed_host
    advertised_host = advertised_host or (routed_host if host == WILDCARD_HOST else host)
    return (host, listen[1] or advertise[1]), (advertised_host, advertise[1])


def _parse_optional_address(option: str, text: str | None) -> Address:
    """Return the resolved address in `text`, the value of `option`, or ("", 0) if it is None."""
    host, port = ("", 0) if text is None else parse_address(option, text, 0)
    return host and resolve_host(option, host), port


def _find_coordinator_route(host: str, port: int, secret: bytes | None, timeout_s: float) -> tuple[str, str]:
    """Return the IP addresses of the coordinator and of this host, retrying for up to `timeout_s`."""
    # Without a secret only loopback is allowed, which needs no retry.
    try:
        return find_route(host, port, time.monotonic() + (timeout_s if secret else 0))
    except OSError as error:
        if secret is None:
            raise BadInput(f"Cannot find {host}: {error.strerror}. {SecretRequiredError(host)}") from None
        raise ConnectionError(
            f"The coordinator at {host}:{port} was not found within {timeout_s:g} s: {error.strerror}."
        ) from None
