"""Tests of how agents join a coordinator, and of the errors on both sides. Both run as threads."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.runtime import control_messages as control
from swarmsbl.coordinator.cli.join import complete_addresses, join_swarm
from swarmsbl.coordinator.drivers.admission import Admission
from swarmsbl.coordinator.drivers.sockets import RemoteAgents
from swarmsbl.coordinator.progress import Progress
from swarmsbl.coordinator.run import execute_plan
from swarmsbl.scenarios.config.addresses import parse_address
from swarmsbl.scenarios.config.secret import read_secret
from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

SECRET = bytes(range(32))


@pytest.fixture
def swarm(port):
    """Return a launcher of coordinator and agent threads. Its `log_text` is the coordinator's log."""

    class Swarm(Progress):
        log_text = ""

        def log_message(self, message):
            self.log_text += message

        def start_coordinator(self, agent_count, scenario="sinc", secret=SECRET, wait_s=60):
            plan = build_plan(load_scenario(scenario, {"swarm.agents": agent_count}), remote=True)
            remote = RemoteAgents("127.0.0.1", port, secret, wait_s)
            return pool.submit(execute_plan, plan, time.monotonic(), self, remote=remote)

        def start_agent(
            self, secret=SECRET, requested_id=None, data=None, listen=None, advertise=None, wait_s=60
        ):
            return pool.submit(
                join_swarm, f"localhost:{port}", listen, advertise, secret, requested_id, data, wait_s
            )

    with ThreadPoolExecutor(8) as pool:
        yield Swarm()


def test_join_timeout_names_missing_agents(swarm):
    agent = swarm.start_agent(requested_id=1)
    result = swarm.start_coordinator(3, wait_s=1).result()
    assert result.exit_status == 1
    assert result.error == "Only 1 of 3 agents joined within 1 s. Missing: --id 0, 2."
    assert result.error in str(agent.exception())


def test_agent_times_out_without_coordinator(swarm):
    assert "did not answer within 0.2 s" in str(swarm.start_agent(wait_s=0.2).exception())


@pytest.mark.parametrize(
    ("coordinator_secret", "agent_secret"),
    [(SECRET, bytes(32)), (SECRET, None), (None, SECRET)],
    ids=["wrong", "missing", "unexpected"],
)
def test_secret_mismatch_is_rejected_and_run_continues(swarm, coordinator_secret, agent_secret):
    coordinator = swarm.start_coordinator(1, secret=coordinator_secret)
    assert "another secret" in str(swarm.start_agent(agent_secret).exception())
    swarm.start_agent(coordinator_secret).result()
    assert coordinator.result().status == "ok"
    assert not coordinator.result().warnings
    assert "did not have this swarm's secret" in swarm.log_text


def test_version_mismatch_is_rejected(swarm, monkeypatch):
    coordinator = swarm.start_coordinator(1)
    with monkeypatch.context() as patch:
        patch.setattr(control, "PACKAGE_VERSION", "0.0.1")
        error_message = str(swarm.start_agent().exception())
    swarm.start_agent().result()
    coordinator.result()
    assert "runs swarmsbl 0.0.1" in error_message
    assert error_message in swarm.log_text


def test_code_checksum_mismatch_warns(swarm, monkeypatch):
    monkeypatch.setattr(control, "compute_code_checksum", lambda: "edited")
    swarm.start_agent()
    assert "differs from the coordinator's" in swarm.start_coordinator(1).result().warnings[0]


def test_port_in_use_is_rejected(swarm):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(BadInput, match="Cannot listen"):
        swarm.start_agent(listen=f":{server.getsockname()[1]}").result()


def test_local_matrices_must_have_equal_column_counts(swarm, tmp_path):
    coordinator = swarm.start_coordinator(2, {"matrices": {}})
    agents = []
    for column_count in (3, 4):
        np.savez(tmp_path / f"{column_count}.npz", Phi=np.eye(column_count), y=np.ones(column_count))
        agents.append(swarm.start_agent(data=tmp_path / f"{column_count}.npz"))
    assert isinstance(coordinator.exception(), BadInput)
    for future in (coordinator, *agents):
        assert "files do not match" in str(future.exception())


def test_agent_validates_options_before_connecting(swarm, tmp_path):
    for options, expected_error in [
        ({"data": tmp_path / "none.csv"}, "there is no file"),
        ({"secret": None, "listen": "0.0.0.0"}, "needs a secret"),
        ({"advertise": "0.0.0.0"}, "neighbours can call"),
    ]:
        with pytest.raises(BadInput, match=expected_error):
            swarm.start_agent(wait_s=0.1, **options).result()


def test_admission_detects_duplicate_and_unreachable_addresses():
    admission = Admission(build_plan(load_scenario("sinc")))

    def admit_agent(routing_id, address, host):
        return admission.admit_agent(
            routing_id, control.Hello(control.PACKAGE_VERSION, f"tcp://{address}", host)
        )

    assert admit_agent(b"a", "127.0.0.1:1", "base") is None
    assert admit_agent(b"b", "10.0.0.1:1", "base") is None
    assert admission.describe_unreachable_agent() is None
    assert "Check --advertise" in admit_agent(b"c", "10.0.0.1:1", "rover")
    assert admit_agent(b"c", "10.0.0.2:1", "rover") is None
    assert "'base' listens on loopback" in admission.describe_unreachable_agent()


@pytest.mark.parametrize(
    ("listen", "advertise", "expected_listen", "expected_advertise"),
    [
        (("", 0), ("", 0), ("10.0.0.5", 0), ("10.0.0.5", 0)),
        (("", 7601), ("", 0), ("10.0.0.5", 7601), ("10.0.0.5", 0)),
        (("0.0.0.0", 0), ("", 0), ("0.0.0.0", 0), ("10.0.0.5", 0)),
        (("10.1.0.5", 0), ("", 0), ("10.1.0.5", 0), ("10.1.0.5", 0)),
        (("", 0), ("10.2.0.1", 9000), ("0.0.0.0", 9000), ("10.2.0.1", 9000)),
        (("", 7601), ("10.2.0.1", 9000), ("0.0.0.0", 7601), ("10.2.0.1", 9000)),
        (("", 0), ("127.0.0.2", 0), ("127.0.0.2", 0), ("127.0.0.2", 0)),
    ],
)
def test_omitted_addresses_get_defaults(listen, advertise, expected_listen, expected_advertise):
    assert complete_addresses(listen, advertise, "10.0.0.5") == (expected_listen, expected_advertise)


@given(st.ip_addresses(v=4), st.integers(0, 65535), st.sampled_from(["", "tcp://"]))
def test_parse_address_round_trips(host, port, scheme):
    assert parse_address("--listen", f"{scheme}{host}:{port}", 1) == (str(host), port)
    assert parse_address("--listen", f"{scheme}{host}", port) == (str(host), port)


@pytest.mark.parametrize(
    "text",
    ["", "7600", "10.1.5:1", "base:", "base:65536", "base:http", "ipc:///x", "[::1]:1", "a;b:1", "a..b"],
)
def test_parse_address_rejects_invalid_text(text):
    with pytest.raises(BadInput, match="takes HOST:PORT"):
        parse_address("--listen", text, 1)


def test_read_secret_accepts_bom_and_whitespace_and_never_leaks_secret(tmp_path):
    file = tmp_path / "swarm.secret"
    file.write_bytes(b"\xef\xbb\xbf" + SECRET.hex().upper().encode() + b" \r\n")
    assert read_secret(file) == SECRET
    file.write_text(SECRET.hex()[:-1])
    for path in (file, type(file)(SECRET.hex())):
        with pytest.raises(BadInput) as error:
            read_secret(path)
        assert SECRET.hex()[:16] not in str(error.value)
