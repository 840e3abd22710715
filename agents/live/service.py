"""A running node: its state, its links, and the threads that update both.

The caller's thread writes the journal. The network thread compacts the journal into cells and transfers
frames, and the fit thread fits the map. `_lock` guards the cell store and the endpoint.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from ...protocols.core.counters import TrafficCounters
from ...protocols.core.errors import Refusal
from ...protocols.gossip.endpoint import GossipEndpoint, compute_gossip_interval_s
from ...protocols.gossip.replica import Replica
from ...protocols.link.settings import EndpointSettings
from ..messaging.sockets import SocketFactory
from .cell_map import LiveMap, fit_map
from .identity import IdentityStore, SwarmIdentity
from .links import NodeTransport
from .snapshot import decode_stored_cell
from .state import NodeState
from .status import NodeStatus

COMPACTION_INTERVAL_S = 0.4
"""Bounds the delay before a reading is published. Each compaction writes about 7 kB to the disk."""
MAX_BUSY_COMPACTION_COUNT = 25
"""After so many consecutive compactions with changes, the interval doubles, to halve the writes."""
FIT_IDLE_FACTOR = 4.0
"""The idle time after a fit, as a multiple of its CPU time and at least 1 s. It leaves CPU time to the robot.
"""
CLOSE_TIMEOUT_S = 2.0  # how long a closing node waits for a neighbour to replicate its last readings


def start_fit_timer() -> Callable[[], float]:
    """Return a function that gives the CPU seconds of a fit that the calling thread starts now.

    Wall time would multiply a busy computer's delay. The process's CPU time includes the factorization's
    second thread, but also the user's threads, so it is limited to twice that of the calling thread.
    """
    process_s, thread_s = time.process_time(), time.thread_time()
    return lambda: min(time.process_time() - process_s, 2 * (time.thread_time() - thread_s))


@dataclass(frozen=True)
class NodeSettings:
    """The validated settings of a live node."""

    name: str
    width: tuple[float, ...]
    compatibility_key: str
    state_directory: Path
    listen: tuple[str, int]
    advertise: tuple[str, int]
    """Port 0 means the listening port."""
    peers: Sequence[str]
    """As `IP:PORT`."""
    discover: bool
    secret: bytes | None
    rounding: float
    identity: SwarmIdentity
    excluded_robots: frozenset[str]
    is_static: bool
    """Whether the node ignores all times."""


class NodeService:
    """Runs a live node's network and fit threads."""

    def __init__(
        self,
        settings: NodeSettings,
        warn: Callable[[str], None],
        on_fatal_error: Callable[[str], None],
        on_map: Callable[[LiveMap], None],
    ) -> None:
        """Open the state and sockets in `settings`, and start both threads.

        `warn` receives warnings, `on_fatal_error` the message of an error that stops the node, and `on_map`
        each newly fitted map.
        """
        self._settings, self._on_fatal_error, self._on_map = settings, on_fatal_error, on_map
        self._lock, self._fit_lock = threading.Lock(), threading.Lock()
        self._stopping = threading.Event()
        self._error: Exception | None = None
        self._cached_map: tuple[int, LiveMap] | None = None
        """The cell store's `change_count` at the last fit, and the map from that fit."""
        self._next_compaction_time = -math.inf
        self._compacted_change_count, self._busy_compaction_count = 0, 0
        self._dialled_membership: tuple[int, int] | None = None
        """The membership checksum and the count of known robots when the members were last dialled."""
        with ExitStack() as stack:
            state = NodeState(
                settings.state_directory,
                settings.name,
                settings.width,
                settings.compatibility_key,
                settings.rounding,
            )
            self.state = stack.enter_context(closing(state))
            for warning in state.warnings:
                warn(warning)
            self._identity_store = IdentityStore(settings.state_directory, settings.name, settings.identity)
            sockets = SocketFactory(settings.secret)
            stack.callback(sockets.close, 200)
            self._transport = NodeTransport(
                sockets,
                settings.listen,
                settings.advertise,
                settings.compatibility_key,
                self._identity_store,
                warn,
            )
            self._resources = stack.pop_all()
        self.address = self._transport.greeting.address
        state.set_address(self.address)
        for peer in settings.peers:
            self._transport.connect_peer(peer)
        if settings.discover and not settings.peers:
            known_names = set(self._identity_store.known_robots.values())
            if known_names == {settings.name} and len(state.store.members) > 1:
                warn(
                    "This node has no IDs of the robots that it remembers, as after an upgrade or without "
                    "its swarm.json, so it calls none of them. Give it or one of them --peer once."
                )
        endpoint_settings = EndpointSettings(0, 1, (), (), encrypted=sockets.encrypted)
        self._replica = Replica(
            state.store,
            decode_stored_cell,
            compute_gossip_interval_s(endpoint_settings),
            state.session_id,
            time.monotonic(),
            warn,
        )
        self._endpoint = GossipEndpoint(endpoint_settings, self._replica, TrafficCounters())
        self._network_thread = threading.Thread(
            target=self._run_network_loop, name="swarmsbl network", daemon=True
        )
        self._fit_thread = threading.Thread(target=self._run_fit_loop, name="swarmsbl fit", daemon=True)
        self._network_thread.start()
        self._fit_thread.start()

    def get_reading_counts(self) -> dict[str, int]:
        """Return the non-zero reading counts by node name, including local readings still in the journal."""
        with self._lock:
            return self.state.get_reading_counts()

    def get_counters(self) -> TrafficCounters:
        """Return a copy of the traffic counters."""
        self.state.raise_if_inherited()
        with self._lock:
            return deepcopy(self._endpoint.counters)

    def build_status(self) -> NodeStatus:
        """Return the status of the state and the links, without the map's fields or the warnings."""
        self.state.raise_if_inherited()
        with self._lock:
            identity = self._identity_store.identity
            status = NodeStatus(
                name=self._settings.name,
                address=self.address,
                time=time.time(),
                swarm=identity.swarm,
                quantity=identity.quantity,
                readings=self.state.get_reading_counts(),
                peers=self._transport.list_peers(),
                excluded=sorted(self._settings.excluded_robots),
                static=self._settings.is_static,
                ledger=deepcopy(self._endpoint.counters),
            )
        return status.mark_stopped() if self._error or self._stopping.is_set() else status

    def get_quantity(self) -> str | None:
        """Return the name of what the swarm measures, if the node knows it."""
        return self._identity_store.identity.quantity

    def merge_identity(self, identity: SwarmIdentity) -> tuple[str, str] | None:
        """Adopt the unknown fields from `identity`, or return its conflict with the node's identity."""
        with self._lock:
            if not (conflict := self._identity_store.identity.find_conflict(identity)):
                self._identity_store.merge_identity(identity, {})
            return conflict

    def get_map(self, wait: bool) -> LiveMap:
        """Return the cached map. If `wait` is true or none is cached, first refit to all readings."""
        if self._cached_map and not wait:
            return self._cached_map[1]
        with self._lock:
            self.state.compact_journal(self._replica, time.monotonic())
        return self._refit_map()

    def raise_if_stopped(self) -> None:
        """Raise the error that stopped the node, or `Refusal` if it is closed."""
        self.state.raise_if_inherited()
        if error := self._error:
            raise error.with_traceback(None)
        if self._stopping.is_set():
            raise Refusal("This node is closed.")

    def close(self) -> None:
        """Stop both threads, and close the sockets and the state. In a forked child, do nothing."""
        if self.state.is_inherited:
            return
        self._stopping.set()
        self._network_thread.join()
        with self._lock:
            self._resources.close()
        self._fit_thread.join(CLOSE_TIMEOUT_S)

    def _run_network_loop(self) -> None:
        """Process events until closed, then wait up to `CLOSE_TIMEOUT_S` for the cells to replicate."""
        transport = self._transport
        close_deadline = math.inf
        try:
            while (now := time.monotonic()) < close_deadline:
                if close_deadline == math.inf and self._stopping.is_set():
                    self._next_compaction_time, close_deadline = now, now + CLOSE_TIMEOUT_S
                with self._lock:
                    self._process_events(now)
                    if close_deadline < math.inf and (
                        self._replica.is_replicated or not transport.recipients
                    ):
                        break
                    wakeup_time = min(self._endpoint.next_deadline, self._next_compaction_time)
                transport.wait_for_events(wakeup_time - time.monotonic())
            with self._lock:
                self.state.compact_journal(self._replica, now)
        except Exception as error:
            self._error = error
            self._on_fatal_error(str(error))

    def _process_events(self, now: float) -> None:
        """Run one iteration at `now`: receive, connect to new members, compact the journal and send."""
        transport, endpoint, store = self._transport, self._endpoint, self.state.store
        for parts in transport.receive_frames(max_count=100):
            endpoint.receive_frame(parts, now)
        if transport.pop_new_link_flag():
            self._replica.handle_link_up(now)
        if error := self.state.write_error:
            raise error
        membership = store.membership_checksum, len(self._identity_store.known_robots)
        if self._settings.discover and membership != self._dialled_membership:
            self._dialled_membership = membership
            for member in store.members.values():
                transport.connect_peer(member.address, member.name)
        if now >= self._next_compaction_time:
            self.state.compact_journal(self._replica, now)
            self._schedule_compaction()
        endpoint.recipients = transport.recipients
        endpoint.handle_timers(time.monotonic())
        while endpoint.events:
            transport.send_frame(endpoint.events.popleft())

    def _schedule_compaction(self) -> None:
        """Set the time of the next compaction, which is later while the cells keep changing."""
        change_count = self.state.store.change_count
        has_changes, self._compacted_change_count = change_count != self._compacted_change_count, change_count
        self._busy_compaction_count = self._busy_compaction_count + 1 if has_changes else 0
        factor = 2 if self._busy_compaction_count > MAX_BUSY_COMPACTION_COUNT else 1
        self._next_compaction_time = time.monotonic() + factor * COMPACTION_INTERVAL_S

    def _refit_map(self) -> LiveMap:
        """Return the map of the current cells, fitting it only if they have changed since the cached fit."""
        store = self.state.store
        with self._fit_lock:
            with self._lock:
                change_count = store.change_count
                if self._cached_map and self._cached_map[0] == change_count:
                    return self._cached_map[1]
                snapshot = self.state.take_snapshot()
            live_map = fit_map(
                self._settings.width, snapshot, self._settings.excluded_robots, self._settings.is_static
            )
            self._cached_map = change_count, live_map
            self._on_map(live_map)
            return live_map

    def _run_fit_loop(self) -> None:
        """Refit the map whenever the cells have changed, idling between fits, until the node is closed."""
        fit_cpu_s, last_change_count = 0.0, 0
        while not self._stopping.wait(max(1.0, FIT_IDLE_FACTOR * fit_cpu_s)):
            get_cpu_s = start_fit_timer()
            if last_change_count != (last_change_count := self.state.store.change_count):
                with suppress(Exception):  # `get_map` raises it again in the caller's thread
                    self._refit_map()
            fit_cpu_s = get_cpu_s()
