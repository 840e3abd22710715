"""Parsing and resolution of network addresses."""

import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address

from ..errors import BadInput
lazy from ...agents.messaging.sockets import SecretRequiredError

type Address = tuple[str, int]

DEFAULT_COORDINATOR_PORT = 7600
LOOPBACK_HOST, WILDCARD_HOST = "127.0.0.1", "0.0.0.0"

_DNS_LABEL_PATTERN = r"[\w-]{1,63}"
_ADDRESS_PATTERN = re.compile(
    rf"(?P<host>\*|(?:{_DNS_LABEL_PATTERN}\.)*{_DNS_LABEL_PATTERN}\.?)?(?::(?P<port>\d{{1,5}}))?", re.ASCII
)


def parse_address(option_name: str, text: str, default_port: int) -> Address:
    """Parse `text` as HOST:PORT, HOST or :PORT, with an optional tcp:// prefix.

    An omitted host is returned as "", and an omitted port as `default_port`. Errors cite `option_name`.
    """
    match = _ADDRESS_PATTERN.fullmatch(text.strip().removeprefix("tcp://"))
    if (
        not match
        or not match[0]
        or int(match["port"] or 0) > 65535
        or _is_malformed_ip_address(match["host"] or "")
    ):
        raise BadInput(
            f"{option_name} takes HOST:PORT, with a name or an IPv4 address, "
            f"such as 192.168.1.10:{DEFAULT_COORDINATOR_PORT}, but got {text!r:.80}."
        )
    host = WILDCARD_HOST if match["host"] == "*" else match["host"] or ""
    return host, int(match["port"] or default_port)


def resolve_host(option_name: str, host: str) -> str:
    """Return the IPv4 address of `host`. Errors cite `option_name`."""
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise BadInput(f"{option_name}: cannot find {host}: {error.strerror}.") from None


def find_route(host: str, port: int, deadline: float) -> tuple[str, str]:
    """Return the IP address of `host` and the local IP address that routes to it.

    Retries until the monotonic time `deadline`, since DNS or the network may start late.
    """
    while True:
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((host, port))  # this sends nothing: it only selects the route
                return probe.getpeername()[0], probe.getsockname()[0]
        except OSError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.25)


def _is_malformed_ip_address(host: str) -> bool:
    """Return whether `host` is numeric but not a valid IP address.

    The resolver would interpret 7600 as 0.0.29.176, and 10.1.5 as 10.1.0.5.
    """
    try:
        ip_address(host)
    except ValueError:
        return host.replace(".", "").isdigit()
    return False


def resolve_node_addresses(
    listen: str, advertise: str | None, peers: Sequence[str], has_secret: bool
) -> tuple[Address, Address, list[str]]:
    """Return a live node's listen address, its advertised address, and `peers` as `IP:PORT`.

    Non-loopback addresses are rejected unless `has_secret` is true.
    """

    def resolve_address(option_name: str, text: str, default_host: str) -> Address:
        host, port = parse_address(option_name, text, 0)
        ip = resolve_host(option_name, host) if host else default_host
        if not (has_secret or ip_address(ip).is_loopback):
            raise BadInput(str(SecretRequiredError(ip)))
        return ip, port

    listen_address = resolve_address("--listen", listen, LOOPBACK_HOST)
    peer_addresses = [resolve_address("--peer", peer, LOOPBACK_HOST) for peer in peers]
    if any(host == WILDCARD_HOST or not port for host, port in peer_addresses):
        raise BadInput("--peer needs a member's own address and its port, such as 192.168.1.10:7701.")
    advertised_address = (
        resolve_address("--advertise", advertise, listen_address[0]) if advertise else (listen_address[0], 0)
    )
    if advertised_address[0] == WILDCARD_HOST and peer_addresses and not advertise:
        with suppress(OSError):
            advertised_address = find_route(*peer_addresses[0], deadline=0)[1], 0
    if advertised_address[0] == WILDCARD_HOST and (peer_addresses or advertise):
        raise BadInput(
            f"Peers cannot connect to {WILDCARD_HOST}. Give this node's own address with --advertise."
        )
    return listen_address, advertised_address, [f"{host}:{port}" for host, port in peer_addresses]
