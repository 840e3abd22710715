"""A node's status, and the thread that keeps it in `status.json`."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...protocols.core.counters import TrafficCounters
from ...protocols.core.errors import Refusal
from .directory_lock import is_directory_locked
from .private_files import write_private_file

STATUS_FILE_NAME = "status.json"
_POLL_INTERVAL_S = 0.25
_MIN_WRITE_INTERVAL_S = 2.0  # each write costs a disk block or more
_MAX_WRITE_INTERVAL_S = 10.0  # if only the times and the traffic counters have changed


class PeerStatus(Struct):
    """The state of the link with one peer."""

    name: str | None
    """None if a `--peer` has never answered."""
    address: str
    connected: bool = False
    last_contact: float | None = None
    """The Unix time of its last frame or greeting since this node started."""
    problem: str = ""


class OutlierStatus(Struct):
    """One robot's readings in a cell that the map leaves out. The position is in the user's coordinates."""

    robot: str
    position: tuple[float, float]
    value: float
    reading_count: int


class FaultStatus(Struct):
    """A robot whose sensor reads `scale` times the field plus `offset`."""

    kind: str
    corrected: bool
    offset: float
    scale: float


class NodeStatus(Struct, kw_only=True):
    """The content of `status.json`, which docs/live.md specifies. A file of 0.2.0 lacks most fields."""

    name: str
    address: str
    time: float | None = None
    running: bool = True
    swarm: str | None = None
    quantity: str | None = None
    readings: dict[str, int]
    mapped: dict[str, int] = {}
    map_age_s: float | None = None
    changing: bool = False
    map_time: float | None = None
    static: bool = False
    peers: list[PeerStatus] = []
    rejected_rows: dict[str, int] = {}
    outliers: list[OutlierStatus] = []
    spike_counts: dict[str, int] = {}
    faults: dict[str, FaultStatus] = {}
    excluded: list[str] = []
    ledger: TrafficCounters
    warnings: list[str] = []

    def mark_stopped(self) -> NodeStatus:
        """Return this status for a node that no longer runs."""
        return replace(self, running=False, peers=[replace(peer, connected=False) for peer in self.peers])


def encode_status(status: NodeStatus) -> bytes:
    """Return `status` as indented JSON."""
    return msgspec.json.format(msgspec.json.encode(status), indent=1) + b"\n"


def read_status(directory: Path) -> NodeStatus:
    """Return the last status in `directory`, marked as stopped unless a node holds the directory's lock."""
    path = directory / STATUS_FILE_NAME
    try:
        status = msgspec.json.decode(path.read_bytes(), type=NodeStatus)
        return status if is_directory_locked(directory) else status.mark_stopped()
    except FileNotFoundError, NotADirectoryError:
        raise Refusal(f"{directory} is not a node's state directory: it has no {STATUS_FILE_NAME}.") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(f"{path} is not a node's status: {error}.") from None


class StatusWriter:
    """Writes the result of `build_status` into `directory` from a thread, until it is closed."""

    def __init__(
        self, directory: Path, build_status: Callable[[], NodeStatus], warn: Callable[[str], None]
    ) -> None:
        self._path, self._build_status, self._warn = directory / STATUS_FILE_NAME, build_status, warn
        self._stopping = threading.Event()
        self._write_status(status := build_status())
        self._thread = threading.Thread(
            target=self._run_write_loop, args=(status,), name="swarmsbl status", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Stop the thread, and write a final status that is marked as not running."""
        if not self._stopping.is_set():
            self._stopping.set()
            self._thread.join()
            self._write_status(self._build_status().mark_stopped())

    def _run_write_loop(self, written_status: NodeStatus) -> None:
        write_time = time.monotonic() - _MIN_WRITE_INTERVAL_S
        while not self._stopping.wait(_POLL_INTERVAL_S):
            if (elapsed_s := time.monotonic() - write_time) >= _MIN_WRITE_INTERVAL_S:
                status = self._build_status()
                if elapsed_s >= _MAX_WRITE_INTERVAL_S or _strip_times(status) != _strip_times(written_status):
                    self._write_status(status)
                    written_status, write_time = status, time.monotonic()

    def _write_status(self, status: NodeStatus) -> None:
        try:
            write_private_file(self._path, encode_status(status), is_durable=False)
        except OSError as error:
            self._warn(f"{self._path} cannot be written: {error.strerror}.")


def _strip_times(status: NodeStatus) -> NodeStatus:
    """Return `status` without the fields that change even in an idle swarm."""
    peers = [replace(peer, last_contact=None) for peer in status.peers]
    return replace(status, time=None, map_age_s=None, peers=peers, ledger=TrafficCounters())
