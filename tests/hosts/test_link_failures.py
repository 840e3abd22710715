"""Tests of reset, slow, failed and forwarded connections, through a TCP relay on loopback."""

import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.runtime import control_messages as control
from swarmsbl.agents.runtime.control_channel import ControlChannel
from swarmsbl.agents.runtime.transport import Transport
from swarmsbl.coordinator.cli.join import join_swarm
from swarmsbl.coordinator.drivers import sockets
from swarmsbl.coordinator.run import execute_plan
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

LOOPBACK = "127.0.0.1"
SMALL_SETTINGS = {"basis.grid": [7, 7], "basis.width": 3}


class Relay:
    """A TCP relay to `target_port` that injects faults.

    The first connection to carry more than `reset_after_bytes` in one direction is reset, and loses its last
    chunk. With `stays_down`, later connections are closed at once. `bytes_per_second` limits the rate.
    """

    def __init__(self, target_port, reset_after_bytes=None, stays_down=False, bytes_per_second=None):
        self.target_port = target_port
        self.reset_after_bytes = reset_after_bytes
        self.stays_down = stays_down
        self.bytes_per_second = bytes_per_second
        self.server = socket.create_server((LOOPBACK, 0))
        self.port = self.server.getsockname()[1]
        self.connection_count = self.reset_count = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.accept_connections, daemon=True).start()

    def accept_connections(self):
        with suppress(OSError):
            while True:
                downstream = self.server.accept()[0]
                self.connection_count += 1
                try:
                    if self.reset_count and self.stays_down:
                        raise ConnectionError
                    upstream = socket.create_connection((LOOPBACK, self.target_port))
                except OSError:
                    downstream.close()
                    continue
                for endpoints in ((downstream, upstream), (upstream, downstream)):
                    threading.Thread(target=self.forward_bytes, args=endpoints, daemon=True).start()

    def forward_bytes(self, source, sink):
        """Copy bytes from `source` to `sink` until either closes or the reset is injected."""
        forwarded_bytes = 0
        with source, suppress(OSError):
            while chunk := source.recv(256):
                forwarded_bytes += len(chunk)
                with self.lock:
                    if (
                        self.reset_after_bytes
                        and forwarded_bytes > self.reset_after_bytes
                        and not self.reset_count
                    ):
                        self.reset_count += 1
                        source.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                        break
                if self.bytes_per_second:
                    time.sleep(len(chunk) / self.bytes_per_second)
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        with self.server, suppress(OSError):
            self.server.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def swarm(port):
    """Return a launcher that runs a coordinator and agents as threads, and starts relays."""

    class Swarm:
        def start_relay(self, target_port, **faults):
            stack.callback((relay := Relay(target_port, **faults)).close)
            return relay

        def start_coordinator(self, settings, secret=None):
            plan = build_plan(load_scenario("sinc", SMALL_SETTINGS | settings), remote=True)
            remote = sockets.RemoteAgents(LOOPBACK, port, secret, 60)
            return pool.submit(execute_plan, plan, time.monotonic(), remote=remote)

        def start_agent(self, agent_id, coordinator_port=port, listen=None, advertise=None, secret=None):
            return pool.submit(
                join_swarm, f"{LOOPBACK}:{coordinator_port}", listen, advertise, secret, agent_id, None, 60
            )

        def run_three_agents(self, settings, **faults):
            """Run three agents with a relay in front of agent 0, and return the relay and the result."""
            reservation = stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((LOOPBACK, 0))
            relay = self.start_relay(reservation.getsockname()[1], **faults)
            coordinator = self.start_coordinator({"swarm.agents": 3} | settings)
            self.start_agent(0, listen=f":{relay.target_port}", advertise=f"{LOOPBACK}:{relay.port}")
            self.start_agent(1)
            self.start_agent(2)
            return relay, coordinator.result()

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        yield Swarm()


def assert_complete_run(result):
    """Assert that the run succeeded, with an exact sum to which every agent contributed."""
    assert result.status == "ok", result.error
    assert len(result.contributors) == len(result.agents)
    assert result.check.sum_error < 1e-14


@pytest.mark.parametrize("protocol", ["tree", "push-sum"])
def test_link_recovers_from_reset(swarm, protocol):
    relay, result = swarm.run_three_agents(
        {"consensus.protocol": protocol, "consensus.tolerance": 1e-13}, reset_after_bytes=1000
    )
    assert result.status == "ok"
    assert result.contributors == [0, 1, 2]
    assert result.check.sum_error < 1e-12
    assert relay.reset_count == 1
    assert result.load.repair_bytes > 100
    assert not result.warnings


def test_run_completes_after_permanent_link_failure(swarm):
    _, result = swarm.run_three_agents({"radio.deadline_s": 1.5}, reset_after_bytes=1000, stays_down=True)
    assert_complete_run(result)
    assert "stopped hearing agent 0, so the swarm went on without that link" in result.warnings[0]


def test_slow_frame_causes_no_link_timeout(swarm):
    _, result = swarm.run_three_agents(
        {"radio.deadline_s": 1.5, "basis.grid": [12, 12]}, bytes_per_second=2400
    )
    assert_complete_run(result)
    assert result.seconds.consensus > 2
    assert not result.warnings


def test_dropped_frame_is_retransmitted(swarm, monkeypatch):
    dropped = []
    send = Transport.send_frame

    def drop_first_frame(transport, frame):
        if frame.value_count > 100 and frame.is_broadcast and not dropped:
            return dropped.append(frame)
        send(transport, frame)

    monkeypatch.setattr(Transport, "send_frame", drop_first_frame)
    _, result = swarm.run_three_agents({"radio.deadline_s": 1.5})
    assert_complete_run(result)
    assert result.load.repair_bytes > len(dropped[0].body)
    assert not result.warnings


def test_slow_control_link_causes_no_timeout(swarm, port, monkeypatch):
    monkeypatch.setattr(sockets, "_GRACE_PERIOD_S", 0.5)  # keeps the required transfer time short
    coordinator = swarm.start_coordinator(
        {"swarm.agents": 1, "radio.deadline_s": 1.5, "basis.grid": [12, 12]}
    )
    agent = swarm.start_agent(0, coordinator_port=swarm.start_relay(port, bytes_per_second=7000).port)
    assert_complete_run(coordinator.result())
    assert coordinator.result().load.control_bytes > 3 * 7000
    assert agent.result() is None


def test_control_link_recovers_from_reset(swarm, port):
    coordinator = swarm.start_coordinator({"swarm.agents": 2})
    relay = swarm.start_relay(port, reset_after_bytes=2000)
    agents = swarm.start_agent(0, coordinator_port=relay.port), swarm.start_agent(1)
    assert_complete_run(coordinator.result())
    assert relay.reset_count == 1
    assert [agent.result() for agent in agents] == [None, None]


@pytest.mark.parametrize("secret", [None, bytes(range(32))], ids=["open", "secret"])
def test_agent_retries_forwarded_port_until_coordinator_starts(swarm, port, secret):
    relay = swarm.start_relay(port)
    agent = swarm.start_agent(0, coordinator_port=relay.port, secret=secret)
    while relay.connection_count < 10 and not agent.done():
        time.sleep(0.05)
    assert not agent.done()
    assert_complete_run(swarm.start_coordinator({"swarm.agents": 1}, secret).result())


def test_malformed_report_fails_run_and_names_agent(swarm, monkeypatch):
    monkeypatch.setattr(control, "Heartbeat", lambda *_: {"type": "Heartbeat", "rounds": "many"})
    coordinator = swarm.start_coordinator({"swarm.agents": 1})
    swarm.start_agent(0)
    assert "A report of agent 0 cannot be read: Expected `int`" in coordinator.result().error


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_control_channel_delivers_exactly_once_across_resets(sizes, rng):
    agent, coordinator = endpoints = ControlChannel(), ControlChannel()
    messages = [bytes([index]) * size for index, size in enumerate(sizes)]
    received = {endpoint: [] for endpoint in endpoints}
    for message in messages:
        agent.send_message(message), coordinator.send_message(message)
    remaining_resets = 5
    while pending_senders := [endpoint for endpoint in endpoints if endpoint.outgoing]:
        sender = rng.choice(pending_senders)
        receiver = agent if sender is coordinator else coordinator
        if (message := receiver.receive_fragment(*sender.outgoing.popleft())) is not None:
            received[receiver].append(message)
        if remaining_resets and rng.random() < 0.2:
            remaining_resets -= 1
            agent.outgoing.clear(), coordinator.outgoing.clear()
            agent.resume_session()
    assert received[agent] == received[coordinator] == messages
