"""Tests that a client without the secret can neither read nor inject messages, on data or control sockets."""

import select
import socket
import time
from contextlib import ExitStack, closing, suppress

import pytest
import zmq

from swarmsbl.agents.messaging.local_secret import LocalSecret
from swarmsbl.agents.messaging.sockets import HANDSHAKE_FAILED_EVENTS, SocketFactory, receive_events
from swarmsbl.agents.runtime import control_messages as control
from swarmsbl.agents.runtime.control_client import ControlClient, ShutdownRequested
from swarmsbl.agents.runtime.transport import Transport
from swarmsbl.coordinator.drivers.control_server import ControlServer
from swarmsbl.protocols.link.settings import EndpointSettings

SECRET = bytes(range(32))
LOOPBACK = "127.0.0.1"
PRIVATE_MESSAGE = b"\0\0a private reading"
HANDSHAKE_RESULT_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILED_EVENTS | zmq.EVENT_DISCONNECTED
CLIENT_TYPES = ["member", "no secret", "wrong secret", "server's public key"]


@pytest.fixture(params=[SECRET, LocalSecret(SECRET)], ids=["secret file", "local secret"])
def secret(request):
    return request.param


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def create_factory(stack):
    """Return a function that creates a `SocketFactory` for a secret. They are closed after the test."""

    def build_factory(secret):
        factory = SocketFactory(secret)
        stack.callback(factory.close, 0)
        return factory

    return build_factory


@pytest.fixture
def connect_client(create_factory, secret):
    """Return a function that connects a `client_type` client, checks its handshake and returns its socket.

    The "member" client is the positive control: it shows that the tests detect a delivered message.
    """

    def attempt_handshake(client_type, socket_type, port):
        factory = create_factory(secret if client_type == "member" else type(secret)(32))
        client = factory.create_client(socket_type, is_metered=socket_type == zmq.SUB)
        if client_type == "no secret":
            client = factory._create_socket(socket_type)
        if client_type == "server's public key":  # rejected only by the authenticator
            client = factory.create_client(socket_type)
            client.curve_serverkey = zmq.curve_public(create_factory(secret)._derive_key(b"server"))
        monitor = factory.create_monitor(client, HANDSHAKE_RESULT_EVENTS)
        client.connect(f"tcp://{LOOPBACK}:{port}")
        assert is_handshake_successful(monitor) == (client_type == "member")
        return client

    return attempt_handshake


def is_handshake_successful(monitor):
    """Wait for the first event on `monitor`, and return whether it is a successful handshake."""
    assert monitor.poll(30_000)
    return next(receive_events(monitor))[0] == zmq.EVENT_HANDSHAKE_SUCCEEDED


def get_timeout_ms(client_type):
    """Return a long poll timeout for a member, whose message must arrive, and a short one for others."""
    return 30_000 if client_type == "member" else 200


@pytest.mark.parametrize("client_type", CLIENT_TYPES)
def test_only_members_can_send_reports(client_type, connect_client, stack, secret):
    server = stack.enter_context(closing(ControlServer(LOOPBACK, 0, secret)))
    hello = control.Hello(control.PACKAGE_VERSION)
    with suppress(zmq.Again):  # a rejected client may have no connection to send on
        connect_client(client_type, zmq.DEALER, server.port).send(control.encode_message(hello), zmq.NOBLOCK)
    reports = [report for _, report in server.poll_reports(get_timeout_ms(client_type) / 1000)]
    assert reports == [hello] * (client_type == "member")


@pytest.mark.timeout(30)
@pytest.mark.parametrize("secret", [None, bytes(32)])
def test_agent_rejected_before_first_report_does_not_block(secret, create_factory, stack):
    server = stack.enter_context(closing(ControlServer(LOOPBACK, 0, SECRET)))
    client = ControlClient(create_factory(secret), LOOPBACK, server.port, 20, is_remote=True)
    time.sleep(0.3)
    client.send_report(control.Hello(control.PACKAGE_VERSION))
    with pytest.raises(ShutdownRequested, match="refused the handshake"):
        while True:
            client.poll_sockets(time.monotonic() + 20, control.Heartbeat())
            list(client.receive_commands())


@pytest.mark.parametrize("client_type", CLIENT_TYPES)
def test_only_members_can_subscribe(client_type, connect_client, create_factory, secret):
    transport = Transport(create_factory(secret), LOOPBACK, 0)
    client = connect_client(client_type, zmq.SUB, transport.port)
    client.subscribe(b"")
    assert bool(transport.publisher.poll(get_timeout_ms(client_type))) == (client_type == "member")
    transport.publisher.send(PRIVATE_MESSAGE)
    assert bool(client.poll(get_timeout_ms(client_type))) == (client_type == "member")


@pytest.mark.parametrize("client_type", CLIENT_TYPES[:3])
def test_only_members_can_publish_to_agent(client_type, create_factory):
    neighbour = Transport(
        create_factory({"member": SECRET, "no secret": None}.get(client_type, bytes(32))), LOOPBACK, 0
    )
    transport = Transport(create_factory(SECRET), LOOPBACK, 0)
    transport.connect_peers(EndpointSettings(0, 2, (1,), ()), {1: f"tcp://{LOOPBACK}:{neighbour.port}"})
    assert transport.monitor.poll(30_000)
    neighbour.publisher.poll(get_timeout_ms(client_type))
    neighbour.publisher.send(PRIVATE_MESSAGE)
    assert bool(transport.subscriber.poll(get_timeout_ms(client_type))) == (client_type == "member")


@pytest.mark.parametrize("secret", [SECRET, None])
def test_relay_sees_plaintext_only_without_secret(secret, create_factory, stack):
    sender, receiver = (Transport(create_factory(secret), LOOPBACK, 0) for _ in range(2))
    relay = stack.enter_context(socket.create_server((LOOPBACK, 0)))
    receiver.connect_peers(
        EndpointSettings(0, 2, (1,), ()), {1: f"tcp://{LOOPBACK}:{relay.getsockname()[1]}"}
    )
    downstream = stack.enter_context(relay.accept()[0])
    upstream = stack.enter_context(socket.create_connection((LOOPBACK, sender.port)))
    captured = b""
    while not receiver.subscriber.poll(0):
        if sender.publisher.poll(0):
            sender.publisher.recv()
            sender.publisher.send(PRIVATE_MESSAGE)
        for connection in select.select([downstream, upstream], [], [], 0.01)[0]:
            captured += (chunk := connection.recv(4096))
            (upstream if connection is downstream else downstream).sendall(chunk)
    assert receiver.subscriber.recv() == PRIVATE_MESSAGE
    assert (PRIVATE_MESSAGE in captured) == (secret is None)
