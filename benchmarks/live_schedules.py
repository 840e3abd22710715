"""Seeded fault schedules for a live swarm, with real state and frames on a simulated network.

The faults are partitions, lost, late and repeated frames, kills, joins, spikes, wrong clocks, restored
backups and flipped bits in stored records. All nodes must end with the same cells, and each accepted reading
must count once, in the right time bin.
"""

import heapq
import shutil
from collections import Counter
from contextlib import contextmanager
from itertools import combinations, count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from swarmsbl.agents.live.cell_codec import format_compatibility_key
from swarmsbl.agents.live.cell_map import fit_map
from swarmsbl.agents.live.snapshot import decode_stored_cell
from swarmsbl.agents.live.state import NodeState
from swarmsbl.agents.live.state_records import LOG_FILE_NAME
from swarmsbl.protocols.core.counters import TrafficCounters
from swarmsbl.protocols.gossip.endpoint import GossipEndpoint, compute_gossip_interval_s
from swarmsbl.protocols.gossip.replica import Replica
from swarmsbl.protocols.link.settings import EndpointSettings, RadioSettings

WIDTH = (1.0, 1.0)
SPIKE_VALUE = 1e6
BAD_TIMES = np.nan, 0.0, -1e14, 1e14
TMPFS_DIRECTORY = Path("/dev/shm")  # on a disk, I/O would take ten times as long as everything else


class SimulatedNode:
    """A simulated node that can be killed and restarted."""

    def __init__(self, network, name, directory, width):
        self.network = network
        self.name = name
        self.directory = directory
        self.width = width
        self.clock_offset_s = 0.0
        self.is_damaged = False
        self.owed_readings = set()
        """The session ID and version of each reading that must reach the swarm if this node does."""
        self.warnings = []
        self.counters = TrafficCounters()
        self.state = self.endpoint = None

    def start(self):
        """Open the state directory in a new session, and return this node."""
        network = self.network
        with patch("secrets.randbits", network.rng.getrandbits), self._patch_wall_clock():
            self.state = NodeState(
                self.directory, self.name, self.width, format_compatibility_key(self.width)
            )
        assert bool(self.state.warnings) == self.is_damaged
        self.warnings += self.state.warnings
        self.is_damaged = False
        self.state.set_address(f"port {next(network.ports)}")
        settings = EndpointSettings(0, 1, (), (), radio=network.radio)
        seed = network.rng.random()
        interval_s = compute_gossip_interval_s(settings)
        self.replica = Replica(
            self.state.store, decode_stored_cell, interval_s, seed, network.now, self.warnings.append
        )
        self.endpoint = GossipEndpoint(settings, self.replica, self.counters)
        return self

    def kill(self):
        """Close the state without compacting the journal or sending anything."""
        if self.endpoint:
            self.state.close()
            self.endpoint = None

    def add_readings(self, points, values, compact=True, bookmark=None, times=None):
        """Append readings to the log, and compact them into cells if `compact` is true."""
        times = np.full(len(values), np.nan) if times is None else np.array(times, float)
        with self._patch_wall_clock():
            self.state.add_readings(np.array(points, float), np.array(values, float), bookmark, times)
        rows = self.network.session_readings.setdefault(self.state.session_id, [])
        for row in np.column_stack([points, values, times]).tolist():
            rows.append(row)
            self.owed_readings.add((self.state.session_id, len(rows)))
        if compact:
            self.compact_journal()

    def compact_journal(self):
        with self._patch_wall_clock():
            self.state.compact_journal(self.replica, self.network.now)

    def get_reading_counts(self):
        return self.state.get_reading_counts()

    def flip_stored_bit(self, bit_index):
        """Flip one bit of the stopped node's log. `bit_index` wraps around."""
        data = bytearray((path := self.directory / LOG_FILE_NAME).read_bytes())
        data[bit_index // 8 % len(data)] ^= 1 << bit_index % 8
        path.write_bytes(data)
        self.is_damaged = self.network.has_damage = True

    @property
    def store(self):
        return self.state.store

    @contextmanager
    def _patch_wall_clock(self):
        """Give this node its own wall clock, on which nothing may depend."""
        time_s = 1.8e9 + self.network.now + self.clock_offset_s
        with patch("time.time", lambda: time_s), patch("time.time_ns", lambda: int(1e9 * time_s)):
            yield


class SimulatedNetwork:
    """A discrete-event network that drops, duplicates and delays frames, also across a restart.

    `loss` is the probability of a drop. `fault_probability` is that of a duplicate, and that of a long delay.
    """

    def __init__(self, seed=0, loss=0.0, fault_probability=0.0, radio=None):
        self._temporary_directory = TemporaryDirectory(
            dir=TMPFS_DIRECTORY if TMPFS_DIRECTORY.is_dir() else None
        )
        self.directory = Path(self._temporary_directory.name)
        self.rng = Random(seed)
        self.loss = loss
        self.fault_probability = fault_probability
        self.radio = radio or RadioSettings()
        self.now = 0.0
        self.has_damage = False
        self.nodes = []
        self.links = set()
        self.ports = count(1)
        self.session_readings = {}
        """The test's record of every accepted reading, by session ID."""
        self._sequence_numbers = count()
        self._in_flight = []  # a heap of (arrival time, sequence number, receiver, frame parts)

    def add_node(self, name, width=WIDTH, copy_from=None, is_started=True):
        """Return the new node `name`, with a copy of the state directory of `copy_from` if set."""
        directory = self.directory / str(len(self.nodes))
        if copy_from:
            shutil.copytree(copy_from, directory)
        self.nodes.append(node := SimulatedNode(self, name, directory, width))
        node.is_damaged = any(other.directory == copy_from and other.is_damaged for other in self.nodes)
        return node.start() if is_started else node

    @property
    def running_nodes(self):
        return [node for node in self.nodes if node.endpoint]

    @property
    def broadcast_bytes(self):
        return sum(node.counters.broadcast_bytes for node in self.nodes)

    def set_links(self, pairs):
        """Replace all links by a bidirectional link for each of `pairs`."""
        self.links = {link for a, b in pairs for link in ((a, b), (b, a))}

    def set_groups(self, *groups):
        """Replace all links, so that each of `groups` is a complete graph."""
        self.set_links(pair for group in groups for pair in combinations(group, 2))

    def run(self, duration_s, until=lambda: False):
        """Advance the clock until `until()` is true or `duration_s` passes. Return whether it became true."""
        end_time = self.now + duration_s
        while not until():
            node = min(self.running_nodes, key=lambda node: node.endpoint.next_deadline, default=None)
            deadline = node.endpoint.next_deadline if node else end_time
            arrival_time = self._in_flight[0][0] if self._in_flight else end_time
            self.now = max(self.now, min(deadline, arrival_time, end_time))
            if self.now >= end_time:
                return False
            if arrival_time <= deadline:
                _, _, node, parts = heapq.heappop(self._in_flight)
                if node.endpoint:
                    node.endpoint.receive_frame(parts, self.now)
            else:
                node.endpoint.handle_timers(self.now)
                while node.endpoint.events:
                    self._broadcast_frame(node, node.endpoint.events.popleft().to_parts(0))
        return True

    def run_until_converged(self, nodes=None, timeout_s=3600):
        """Run until `nodes` (default: all running) store the same cells. Return False after `timeout_s`."""

        def is_converged():
            stores = (node.store for node in nodes or self.running_nodes)
            return (
                len(
                    {
                        (
                            store.membership_checksum,
                            *((item.watermark, item.checksum) for item in store.partitions),
                        )
                        for store in stores
                    }
                )
                == 1
            )

        return self.run(timeout_s, is_converged)

    def close(self):
        for node in self.nodes:
            node.kill()
        self._temporary_directory.cleanup()

    def _broadcast_frame(self, sender, parts):
        """Schedule the delivery of the frame `parts` to each running out-neighbour of `sender`."""
        random = self.rng.random
        for node in self.running_nodes:
            if (sender, node) in self.links and random() >= self.loss:
                for _ in range(1 + (random() < self.fault_probability)):
                    delay_s = 20 * random() ** 4 if random() < self.fault_probability else 0.001
                    heapq.heappush(
                        self._in_flight, (self.now + delay_s, next(self._sequence_numbers), node, parts)
                    )


def run_schedule(seed, compare_maps=False):
    """Run the fault schedule of `seed`. Raises `AssertionError` unless the nodes converge correctly.

    Equal cells give equal maps, so those are fitted only if `compare_maps`.
    """
    rng = Random(seed)
    slow_radio = RadioSettings(
        packet_bytes=rng.choice([64, 114, 222]), bits_per_second=rng.choice([5e3, 25e4])
    )
    radio = slow_radio if rng.random() < 0.3 else None
    network = SimulatedNetwork(seed, rng.choice([0, 0.1, 0.4]), rng.choice([0, 0.2]), radio)
    try:
        network.add_node("robot 0")
        for _ in range(rng.randint(10, 40)):
            _apply_random_event(network, rng)
            network.run(rng.choice([0, 0.03, 0.1, 0.3, 2]))
        # Some nodes stop permanently, possibly with their last readings only partly replicated.
        stopped_nodes = [node for node in network.nodes[1:] if rng.random() < 0.2]
        for node in network.nodes:
            if node in stopped_nodes:
                node.kill()
            else:
                (node if node.endpoint else node.start()).compact_journal()
        running_nodes = rng.sample(network.running_nodes, len(network.running_nodes))
        network.set_links(
            (node, rng.choice(running_nodes[:index])) for index, node in enumerate(running_nodes) if index
        )
        network.run(20)  # deliver the delayed frames
        assert network.run_until_converged(), "the nodes did not converge"
        _assert_consistent(network, running_nodes, compare_maps)
    finally:
        network.close()


def _apply_random_event(network, rng):
    """Apply one random event to `network`: a join, a fault, a restart, a topology change or new readings."""
    node = rng.choice(network.nodes)
    event_sample = rng.random()
    if event_sample < 0.15 and len(network.nodes) < 6:
        network.add_node(f"robot {len(network.nodes)}")
    elif event_sample < 0.2 and len(network.nodes) < 8:
        # A backup, restored at any later time, and possibly while the original is running.
        network.add_node(node.name, copy_from=node.directory, is_started=False)
    elif event_sample < 0.25:
        node.clock_offset_s = rng.choice([-1e9, -86_400, 0, 86_400])
    elif event_sample < 0.32 and node is not network.nodes[0]:
        _damage_log(node, rng)
    elif not node.endpoint:
        node.start()
    elif event_sample < 0.42:
        node.kill()
    elif event_sample < 0.6:
        density = rng.random()
        network.links = {
            (a, b) for a in network.nodes for b in network.nodes if a is not b and rng.random() < density
        }
    else:
        radius = rng.choice([0.7, 8])  # the small area's cells get enough readings to reject spikes and merge
        points = [[rng.uniform(-radius, radius) for _ in "xy"] for _ in range(rng.choice([1, 2, 4, 20, 50]))]
        first_index = sum(map(len, network.session_readings.values()))
        true_times = 10 * first_index + rng.choice([0, 0.1, 10]) * np.arange(len(points))
        values = [
            SPIKE_VALUE if rng.random() < 0.03 else 1000 + 5 * x + time / 50 + rng.gauss(0, 1)
            for (x, _), time in zip(points, true_times, strict=True)
        ]
        times = [
            rng.choice(BAD_TIMES) if rng.random() < 0.02 else 1e9 + node.clock_offset_s + time
            for time in true_times
        ]
        node.add_readings(points, values, rng.random() < 0.7, rng.choice([None, b"offset"]), times)


def _damage_log(node, rng):
    """Kill `node` and flip a bit of its log. Only the readings that the first node has stored stay owed."""
    network, witness = node.network, node.network.nodes[0]
    if not witness.endpoint:
        witness.start()
    if node.endpoint and rng.random() < 0.7:
        node.compact_journal()
        network.links |= {(node, witness), (witness, node)}
        network.run(10)
    witness.compact_journal()
    witness.owed_readings |= _check_stored_readings(network, witness)
    node.kill()
    if not node.is_damaged:  # two flips could take both copies of its name, and it would refuse to start
        node.flip_stored_bit(rng.getrandbits(32))
        node.owed_readings.clear()


def _assert_consistent(network, running_nodes, compare_maps):
    """Assert that `running_nodes` store identical cells, which hold every owed reading once."""
    snapshot = running_nodes[0].state.take_snapshot()
    stored_readings = _check_stored_readings(network, running_nodes[0])
    names = [node.name for node in network.nodes]
    for node in running_nodes:
        assert node.state.take_snapshot() == snapshot
        assert node.owed_readings <= stored_readings
        assert sum(node.get_reading_counts().values()) == len(stored_readings)
        assert not node.warnings or len(set(names)) < len(names) or network.has_damage
    if compare_maps and len(stored_readings) >= 3:
        points = np.random.default_rng(0).uniform(-8, 8, (50, 2))
        first, last = (fit_map(WIDTH, running_nodes[index].state.take_snapshot()) for index in (0, -1))
        assert np.array_equal(first.predict(points), last.predict(points))


def _check_stored_readings(network, node):
    """Return the session ID and version of each reading in the cells of `node`.

    Assert that its time bins divide its session's first readings in that square, with their means and times.
    """
    stored_readings = set()
    for partition in node.store.partitions:
        if partition.session.is_prefix:
            continue
        rows = np.reshape(network.session_readings[partition.session.id], (-1, 4))
        for cell in partition.ordered_cells:
            row_indices = np.flatnonzero((rows[: cell.version, :2] // 1 == cell.cell_index).all(axis=1))
            bins = [summary for _, summary in decode_stored_cell(partition.session, cell)][::-1]
            ends = np.cumsum([summary.reading_count for summary in bins])
            assert ends[-1] == len(row_indices)
            assert len(bins) <= max(6, 1 + np.log2(len(row_indices)))
            for summary, indices in zip(bins, np.split(row_indices, ends[:-1]), strict=True):
                _check_time_bin(summary, *rows[indices, 2:].T)
                assert summary.timestamp.sequence_number == partition.session.reading_offset + indices[-1] + 1
            stored_readings.update((partition.session.id, index + 1) for index in row_indices.tolist())
    return stored_readings


def _check_time_bin(summary, values, times):
    """Assert that `summary` has the mean of `values` but its spikes, and the last and mean of `times`."""
    values = values[np.argsort(np.abs(values - np.median(values)))]
    assert abs(values[: len(values) - summary.rejected_count].mean() / summary.value - 1) < 1e-9
    _, end_time, lag_s = summary.timestamp
    assert (end_time is None) == np.isnan(times).any()
    if end_time is not None:
        assert abs(end_time - times[-1]) < 1e-3
        assert abs(end_time - lag_s - times.mean()) < 0.06 + 1e-12 * np.abs(times).max()


def run_restore_schedule(seed):
    """Follow one log through the backups, restores and kills of `seed`. Assert that each row counts once."""
    rng = Random(seed)
    radius = rng.choice([0.4, 2, 8])
    rows = np.random.default_rng(seed).uniform((0, 0, 10), (radius, radius, 20), (2000, 3))
    network = SimulatedNetwork(seed, rng.choice([0, 0.2]), rng.choice([0, 0.2]))
    try:
        bases = [network.add_node(f"base {index}") for index in range(2)]
        rover, row_count = network.add_node("rover"), 0
        backups = [None]  # None is a lost directory

        def read_log(stop):
            start = int(rover.state.bookmark or 0)
            batch = rows[start : max(start, stop)]
            # A row without a time of its own gets another one when it is read again.
            times = 3 * np.arange(start, start + len(batch)) + rng.choice([0, 0, 1e6, np.nan])
            rover.add_readings(
                batch[:, :2], batch[:, 2], rng.random() < 0.7, b"%d" % (start + len(batch)), times
            )

        for _ in range(rng.randint(5, 40)):
            match rng.choice(["write", "write", "read", "back up", "restore", "restart", "link", "link"]):
                case "write":
                    read_log(row_count := row_count + rng.choice([1, 3, 40]))
                case "read":
                    read_log(rng.randint(0, row_count))
                case "back up":
                    backups.append(network.add_node("rover", copy_from=rover.directory, is_started=False))
                case "restore":
                    rover.kill()
                    backup = rng.choice(backups)
                    rover = network.add_node("rover", copy_from=backup and backup.directory)
                case "restart":
                    rover.kill()
                    rover.start()
                case "link":
                    network.set_groups(rng.sample([rover, *bases], rng.choice([1, 2, 2, 3])))
            network.run(rng.choice([0, 0.1, 0.3, 2]))
            if rng.random() < 0.5:
                rover.compact_journal()
        read_log(row_count)
        network.set_groups([rover, *bases])
        for _ in range(3):  # the rover answers received cells at its next compaction
            network.run(20)
            rover.compact_journal()
            assert network.run_until_converged(), "the nodes did not converge"
        for node in network.running_nodes:
            counts = Counter()
            for _, cell_index, cell in node.state.take_snapshot():
                counts[cell_index] += cell.reading_count
            assert counts == Counter(map(tuple, rows[:row_count, :2].astype(int).tolist()))
    finally:
        network.close()


def measure_resync_bytes(step_count, side, seed=0):
    """Return the bytes that six nodes send to resynchronize after a partition of 20 steps.

    They are first connected for `step_count` steps. They move between random waypoints in a square of `side`
    basis widths or, if `side` is None, in straight lines. Their paths during the partition do not depend on
    `step_count`.
    """
    network = SimulatedNetwork(seed)
    nodes = [network.add_node(f"robot {index}") for index in range(6)]
    tracks = []
    for index in range(len(nodes)):
        rng = np.random.default_rng([seed, index])
        waypoints = (
            side * rng.random((step_count, 2)) if side else np.array([[0, 0], [1e5, 3e4]]) + 50 * index
        )
        distances = np.append(0, np.linalg.norm(np.diff(waypoints, axis=0), axis=1).cumsum())
        tracks.append(
            np.column_stack([np.interp(np.arange(step_count + 20), distances, axis) for axis in waypoints.T])
        )

    def add_readings(step_slice):
        for node, track in zip(nodes, tracks, strict=True):
            points = track[step_slice]
            node.add_readings(
                points, np.sin(points / 4).sum(axis=1) + [network.rng.gauss(0, 0.1) for _ in points]
            )
        network.run(10)

    try:
        network.set_groups(nodes)
        add_readings(np.s_[20:])
        assert network.run_until_converged()
        network.set_groups(nodes[:3], nodes[3:])
        add_readings(np.s_[:20])
        network.set_groups(nodes)
        initial_bytes = network.broadcast_bytes
        assert network.run_until_converged()
        return network.broadcast_bytes - initial_bytes
    finally:
        network.close()
