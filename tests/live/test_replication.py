"""Tests of gossip replication, on a simulated clock."""

import shutil
from itertools import pairwise

import live_schedules
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.protocols.gossip import cell_store, fragmentation, records, send_queue
from swarmsbl.protocols.gossip.messages import CellBatch, CellRun, encode_message
from swarmsbl.protocols.gossip.records import Cell, pack_cells, unpack_cells
from swarmsbl.protocols.link.settings import RadioSettings
from swarmsbl.protocols.link.wire import BROADCAST_TOPIC, InvalidFrameError


def create_readings(cell_count, y=0):
    """Return points and values for one reading in each of `cell_count` cells, at the ordinate `y`."""
    return [(x + 0.5, y) for x in range(cell_count)], np.arange(cell_count)


def deliver_message(node, message):
    """Deliver the encoded `message` to `node` as broadcast frames."""
    for fragment in fragmentation.split_message(message, 0, np.inf, fragmentation.FORMAT_ID):
        node.endpoint.receive_frame([BROADCAST_TOPIC + fragment], node.network.now)


def encode_batch(store, cells, position=0):
    """Return a message with `cells` of the partition at `position` of `store`."""
    return encode_message(CellBatch(store.membership_checksum, (CellRun(position, 0, 0, pack_cells(cells)),)))


@given(st.lists(st.tuples(*[st.integers(1, 2**50)] * 2, *[st.integers(-(10**8), 10**8)] * 2, st.binary())))
def test_packed_cells_round_trip(rows):
    cells = sorted(Cell(max(a, b), (x, y), min(a, b), body) for a, b, x, y, body in rows)
    assert list(unpack_cells(pack_cells(cells, 1), 1)) == cells


def test_random_schedules_converge_and_count_each_reading_once():
    for seed in range(20):
        live_schedules.run_schedule(seed, compare_maps=seed == 15)


def test_cells_of_departed_node_replicate_to_new_node(network, monkeypatch):
    monkeypatch.setattr(send_queue, "MAX_RESPONSE_BYTES", 500)
    departed, relay = network.add_node("departed"), network.add_node("relay")
    departed.add_readings(*create_readings(300))  # needs more than one request
    network.set_groups([departed, relay])
    assert network.run_until_converged()
    departed.kill()
    relay.compact_journal()
    relay.kill()
    network.set_groups([relay.start(), new_node := network.add_node("newcomer")])
    assert network.run_until_converged()
    assert new_node.get_reading_counts() == {"departed": 300}


def test_partial_updates_of_departed_node_are_merged(network):
    departed, left, right = (network.add_node(name) for name in ("departed", "left", "right"))
    departed.add_readings(*create_readings(1))
    network.set_groups([departed, left, right])
    assert network.run_until_converged()
    departed.add_readings(*create_readings(3, y=1))
    departed.kill()
    first, second, third = departed.store.local_partition.ordered_cells[1:]
    # Both nodes reach the same highest version.
    deliver_message(left, encode_batch(departed.store, [first, third]))
    deliver_message(right, encode_batch(departed.store, [second, third]))
    assert network.run_until_converged()
    assert left.get_reading_counts() == right.get_reading_counts() == {"departed": 4}


def test_resync_bytes_are_nearly_independent_of_mission_length():
    """Both missions cover the same region, so more cells of the longer one have several readings."""
    short_bytes, long_bytes = (
        live_schedules.measure_resync_bytes(step_count, 40, seed=1) for step_count in (100, 1000)
    )
    assert long_bytes <= 1.5 * short_bytes


def test_idle_traffic_is_low_and_new_readings_replicate_quickly(network):
    nodes = [network.add_node(f"rover-{index}") for index in range(10)]
    for node in nodes:
        node.add_readings(*create_readings(2))
    network.set_links(pairwise(nodes))
    assert network.run_until_converged()
    network.run(60)
    initial_bytes = network.broadcast_bytes
    network.run(300)
    assert 0 < (network.broadcast_bytes - initial_bytes) / 300 / 10 < 2
    nodes[0].add_readings(*create_readings(1))
    assert network.run_until_converged(nodes[:4], timeout_s=0.5)


def test_broadcast_response_suppresses_duplicates(network):
    nodes = [network.add_node(f"rover-{index}") for index in range(10)]
    network.set_groups(nodes)
    nodes[0].add_readings(*create_readings(20))
    assert network.run_until_converged()
    assert sum(node.counters.values for node in nodes) < 2 * nodes[0].counters.values


def test_one_way_link_causes_bounded_traffic(network):
    send_only, other = network.add_node("send-only"), network.add_node("other")
    send_only.add_readings(*create_readings(1))
    network.set_groups([send_only, other])
    assert network.run_until_converged()
    network.links = {(send_only, other)}
    send_only.add_readings(*create_readings(1))
    other.add_readings(*create_readings(1))
    network.run(120)
    initial_bytes = other.counters.broadcast_bytes
    network.run(600)
    assert other.counters.broadcast_bytes - initial_bytes < 600 * 3


def test_fragmented_batches_replicate_under_heavy_loss():
    network = live_schedules.SimulatedNetwork(
        loss=0.4, radio=RadioSettings(packet_bytes=64, bits_per_second=1e5)
    )
    network.set_groups([full := network.add_node("full"), network.add_node("empty")])
    full.add_readings(points := np.random.default_rng(0).uniform(0, 6, (500, 2)), points[:, 0] ** 2)
    assert network.run_until_converged()
    assert full.counters.broadcast_bytes <= 64 * full.counters.messages
    network.close()


def test_width_mismatch_warns_both_nodes_and_blocks_replication(network):
    narrow, wide = network.add_node("narrow"), network.add_node("wide", width=(2.0, 2.0))
    for node in (narrow, wide):
        node.add_readings(*create_readings(2))
    network.set_groups([narrow, wide])
    network.run(120)
    assert "'wide' has 'width 2.0', but this one has 'width 1.0'" in narrow.warnings[0]
    assert "'narrow' has 'width 1.0'" in wide.warnings[0]
    assert narrow.get_reading_counts() == {"narrow": 2}
    assert wide.get_reading_counts() == {"wide": 2}
    assert network.broadcast_bytes < 2000


@pytest.mark.parametrize("reading_count", [0, 9])
def test_two_robots_with_one_name_both_count(network, reading_count):
    first, left, second, right = (network.add_node(name) for name in ("rover", "left", "rover", "right"))
    first.add_readings(*create_readings(3))
    if reading_count:
        second.add_readings(*create_readings(reading_count))
    network.set_groups([first, left], [second, right])
    network.run(10)
    network.set_groups([first, left], [left, right], [second, right])
    network.run(60)
    for node in network.nodes:
        assert node.get_reading_counts() == {"rover": 3 + reading_count}
        assert ["two robots have that name" in text for text in node.warnings] == [True] * bool(reading_count)
    initial_bytes = network.broadcast_bytes
    network.run(600)
    assert network.broadcast_bytes - initial_bytes < 600 * 4 * 2  # the two do not contend for the address


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("reading_count", [0, 1, 400])
def test_restored_backup_deletes_and_repeats_nothing(network, tmp_path, reading_count, is_running):
    """The backup has readings that are not compacted yet, so both directories compact them."""
    rover, observer = network.add_node("rover"), network.add_node("observer")
    rover.add_readings(*create_readings(6))
    rover.add_readings(*create_readings(4), compact=False)
    shutil.copytree(rover.directory, tmp_path / "backup")
    if not is_running:
        rover.kill()
        rover.start()
    rover.add_readings(*create_readings(300))
    network.set_groups([rover, observer])
    assert network.run_until_converged()
    rover.kill()
    restored = network.add_node("rover", copy_from=tmp_path / "backup")
    restored.kill()
    restored.clock_offset_s = -86_400
    restored.start()
    if reading_count:
        restored.add_readings(*create_readings(reading_count))
    network.set_groups([restored, observer])
    assert network.run_until_converged()
    assert restored.get_reading_counts() == observer.get_reading_counts() == {"rover": 310 + reading_count}
    assert len(observer.warnings) == len(restored.warnings) == bool(reading_count)
    assert observer.store.members["rover"].address == ("port 4" if is_running else "port 5")
    restored.kill()
    rover.start().add_readings(*create_readings(1))
    network.set_groups([rover, observer])
    assert network.run_until_converged()
    assert rover.get_reading_counts() == observer.get_reading_counts() == {"rover": 311 + reading_count}


def test_restarts_do_not_enlarge_the_digest(network):
    network.set_groups([rover := network.add_node("rover"), base := network.add_node("base")])
    digest_sizes, expected_count = [], 0
    for restart_count in (1, 48, 2):
        for _ in range(restart_count):
            rover.kill()
            rover.start().add_readings(*create_readings(1))
        assert network.run_until_converged()
        assert base.get_reading_counts() == {"rover": (expected_count := expected_count + restart_count)}
        digest_sizes.append(len(encode_message(base.store.build_digest("base"))))
    assert not base.warnings
    assert max(digest_sizes) < 15


def test_invalid_messages_are_dropped_and_counted(network):
    network.set_groups([sender := network.add_node("sender"), node := network.add_node("robot")])
    sender.add_readings(*create_readings(1))
    assert network.run_until_converged()
    sender.add_readings(*create_readings(1))
    (cell,), expected_snapshot = sender.store.local_partition.ordered_cells, node.state.take_snapshot()
    encoded = encode_batch(sender.store, [cell])
    node.counters.dropped.clear()
    for length in range(len(encoded)):
        deliver_message(node, encoded[:length])
    for invalid_cell in (cell._replace(body=b"short"), cell._replace(reading_count=3)):
        deliver_message(node, encode_batch(sender.store, [invalid_cell]))
    deliver_message(node, encode_batch(sender.store, [cell], position=1))
    node.endpoint.receive_frame([b"\0\0 not a frame"], network.now)
    node.endpoint.receive_frame([bytes(2**17)], network.now)
    deliver_message(node, encode_batch(network.add_node("stranger").store, [cell]))
    assert node.counters.dropped == {"malformed": len(encoded) + 4, "oversized": 1, "stale": 1}
    assert node.state.take_snapshot() == expected_snapshot


def test_store_enforces_cell_and_member_limits(network, monkeypatch):
    monkeypatch.setattr(cell_store, "MAX_STORED_CELLS", 10)
    network.set_groups([big := network.add_node("big"), small := network.add_node("small")])
    big.add_readings(*create_readings(30))
    network.run(300)
    assert small.get_reading_counts() == {"big": 10}
    assert "This node is full" in small.warnings[0]
    assert big.get_reading_counts() == {"big": 30}

    monkeypatch.setattr(cell_store, "MAX_MEMBERS", 2)
    network.set_groups([small, network.add_node("third")])
    network.run(5)
    assert len(small.store.members) == 2
    assert f"the limit of {records.MAX_MEMBERS}" in small.warnings[-1]


def test_reassembler_evicts_incomplete_messages(monkeypatch):
    monkeypatch.setattr(fragmentation, "MAX_PENDING_BYTES", 10_000)
    reassembler = fragmentation.Reassembler()
    first, second = (
        fragmentation.decode_fragment([BROADCAST_TOPIC + fragment], 0)
        for fragment in fragmentation.split_message(bytes(80), 0, 64, 0)
    )
    assert reassembler.add_fragment(first) is None
    for message in range(100):
        reassembler.add_fragment(fragmentation.GossipFragment(0, bytes(100), message, 0, 2))
    assert reassembler.add_fragment(second) is None
    assert reassembler.add_fragment(first) == bytes(80)
    with pytest.raises(InvalidFrameError):
        reassembler.add_fragment(fragmentation.GossipFragment(0, bytes(1000), 1, 0, 2**16))


def test_replication_lag_is_bounded_under_continuous_updates():
    """Unrelated incoming cells must not count as the response to a lost request."""
    network = live_schedules.SimulatedNetwork(loss=0.2)
    network.set_groups(nodes := [network.add_node(f"rover-{index}") for index in range(5)])
    lags = []
    for step in range(1, 41):
        for node in nodes:
            node.add_readings([(1, 1)], [step])
            network.run(0.04)
        lags += [step - node.get_reading_counts().get(other.name, 0) for node in nodes for other in nodes]
    network.close()
    assert np.mean(lags) < 1
    assert max(lags) <= 5
