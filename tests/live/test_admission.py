"""Tests of which nodes exchange: swarm names, quantities, remembered addresses and secrets, on loopback."""

import itertools
import random
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import zmq

import swarmsbl
from swarmsbl.agents.live import dialler, links
from swarmsbl.agents.live.identity import IdentityStore, SwarmIdentity
from swarmsbl.agents.messaging.local_secret import generate_local_secret
from swarmsbl.agents.messaging.sockets import HANDSHAKE_FAILED_EVENTS, SocketFactory, receive_events

pytestmark = pytest.mark.usefixtures("short_intervals")


@pytest.fixture
def create_sockets():
    """Return a function that creates a `SocketFactory` for a secret. They are closed after the test."""
    with ExitStack() as stack:

        def build_factory(secret=None):
            stack.callback((sockets := SocketFactory(secret)).close, 0)
            return sockets

        yield build_factory


@pytest.fixture
def create_transport(create_sockets, tmp_path):
    """Return a function that creates a `NodeTransport` with a name, a swarm and a quantity."""

    def build_transport(name, swarm=None, quantity=None):
        (tmp_path / name).mkdir()
        store = IdentityStore(tmp_path / name, name, SwarmIdentity(swarm, quantity))
        address = "127.0.0.1", 0
        return links.NodeTransport(create_sockets(), address, address, "width 1", store, lambda _: None)

    return build_transport


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [("swarm", "lake", "field"), ("quantity", "temp", "humidity"), ("width", 1, 2)],
)
def test_mismatched_nodes_send_nothing_and_both_report_the_cause(start_node, wait_until, key, first, second):
    listener = start_node("listener", **{key: first})
    listener.add((0, 0), 1)
    caller = start_node("caller", listener, **{key: second})
    caller.add((0, 0), 1)
    wait_until(lambda: all(node.warnings and node.ledger().broadcast_bytes for node in (listener, caller)))
    for node in (listener, caller):
        (warning,), (peer,) = node.warnings, node.get_status()["peers"]
        assert str(first) in warning
        assert str(second) in warning
        assert (peer["connected"], peer["problem"]) == (False, warning)
        assert node.readings() == {node.name: 1}
        assert not node.ledger().links


def test_base_station_adopts_first_identity_and_keeps_it(start_node, wait_until):
    base = start_node("base")
    rover = start_node("rover", base, swarm="lake", quantity="Depth")
    rover.add((0, 0), 1)
    start_node("other", base, quantity="depth").add((0, 0), 1)
    wait_until(lambda: base.readings() == rover.readings() == {"other": 1, "rover": 1})
    base.close()
    with pytest.raises(
        swarmsbl.BadInput, match="is in the swarm 'lake', but this one is in the swarm 'field'"
    ):
        start_node("base", swarm="field")
    base = start_node("base")
    assert base.get_status()["swarm"] == "lake"
    stranger = start_node("stranger", base, swarm="field")
    wait_until(lambda: stranger.warnings)
    assert stranger.readings() == {}


@pytest.mark.parametrize("seed", range(6))
def test_frames_never_pass_between_swarms(create_transport, wait_until, seed):
    """In a chain of unnamed nodes with a named one at each end, every node floods its labels."""
    rng = random.Random(seed)
    identities = [("lake", "depth"), *[(None, None)] * 3, rng.choice([("field", None), (None, "temp")])]
    transports = [create_transport(f"node-{index}", *identity) for index, identity in enumerate(identities)]
    labels = [{b"first"}, set(), set(), set(), {b"last"}]
    pending_links = [rng.sample(pair, 2) for pair in itertools.pairwise(transports)]
    rng.shuffle(pending_links)

    def run_step():
        if pending_links and rng.random() < 0.5:
            caller, listener = pending_links.pop()
            caller.connect_peer(listener.greeting.address)
        for transport, held_labels in rng.sample(list(zip(transports, labels, strict=True)), 3):
            held_labels.update(bytes(frame[2:]) for (frame,) in transport.receive_frames(100))
            for label in held_labels:
                transport.send_frame(SimpleNamespace(head=label))
        assert all(len(held_labels) <= 1 for held_labels in labels)
        return all(labels) and any(peer.problem for item in transports for peer in item.list_peers())

    wait_until(run_step)
    for _ in range(20):
        run_step()


def test_remembered_address_is_used_only_for_the_same_robot(start_node, wait_until):
    base = start_node("base")
    rover = start_node("rover", base)
    rover.add((0, 0), 1)
    wait_until(base.readings)
    rover.close()
    base.close()
    namesake = start_node("rover", state="unrelated", listen=rover.address)
    namesake.add([(5, 5), (6, 6)], [2, 2])
    base = start_node("base")
    wait_until(lambda: base.warnings and namesake.ledger().broadcast_bytes)
    assert "now belongs to another robot" in base.warnings[0]
    assert (base.readings(), namesake.readings()) == ({"rover": 1}, {"rover": 2})
    assert not (base.ledger().links)
    assert not (namesake.ledger().links)
    assert not (namesake.get_status()["peers"])
    namesake.close()
    start_node("rover", listen=rover.address, discover=False).add((1, 1), 1)
    wait_until(lambda: base.readings() == {"rover": 2})


def test_node_without_robot_ids_says_that_it_needs_a_peer(start_node, wait_until, tmp_path):
    with start_node("base") as base, start_node("rover", base) as rover:
        rover.add((0, 0), 1)
        wait_until(base.readings)
    with start_node("base") as base:
        assert not base.warnings
    (tmp_path / "base/swarm.json").unlink()
    assert "--peer once" in start_node("base").warnings[0]


@pytest.mark.parametrize("has_other_secret", [False, True])
def test_socket_without_the_user_secret_fails_the_handshake(start_node, create_sockets, has_other_secret):
    sockets = create_sockets(generate_local_secret())
    client = sockets.create_client(zmq.SUB) if has_other_secret else sockets._create_socket(zmq.SUB)
    events = zmq.EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILED_EVENTS | zmq.EVENT_DISCONNECTED
    monitor = sockets.create_monitor(client, events)
    client.connect(f"tcp://{start_node('rover').address}")
    assert monitor.poll(30_000)
    assert next(receive_events(monitor))[0] != zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_link_recovers_after_another_program_had_the_port(start_node, wait_until):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        rover = start_node("rover", SimpleNamespace(address=address))
        with server.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n" * 4)
            time.sleep(0.05)
    start_node("base", rover, listen=address).add((0, 0), 1)
    wait_until(rover.readings)


def test_link_timeout_covers_every_keepalive_probe():
    """Linux applies `TCP_USER_TIMEOUT` from the last received segment, in place of the probe count."""
    options = dialler._SUBSCRIBER_OPTIONS
    probing_s = options[zmq.TCP_MAXRT] / 1000 - options[zmq.TCP_KEEPALIVE_IDLE]
    assert probing_s / options[zmq.TCP_KEEPALIVE_INTVL] >= options[zmq.TCP_KEEPALIVE_CNT] > 1
