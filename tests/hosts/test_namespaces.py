"""Tests of agents on separate hosts, simulated by network namespaces."""

import signal
import sys

import namespaces
import numpy as np
import pytest

import swarmsbl

pytestmark = [
    pytest.mark.containers,
    pytest.mark.skipif(not namespaces.is_available(), reason="needs root, iproute2 and nftables"),
]


@pytest.fixture
def hosts(tmp_path):
    with namespaces.NamespaceHosts(3, tmp_path) as hosts:
        yield hosts


@pytest.mark.parametrize("loss", [0, 5])
def test_agents_with_local_files_match_in_memory_run(hosts, survey_files, tmp_path, loss):
    hosts.set_packet_loss(loss)
    result = hosts.run_swarm(
        "survey.toml", "--out", "out", get_agent_options=lambda host: ("--data", survey_files[host])
    )
    expected = swarmsbl.run(tmp_path / "survey.toml", {"survey.files": survey_files}, in_memory=True)
    with np.load(tmp_path / "out/estimate.npz") as arrays:
        assert np.array_equal(arrays["weights"], expected.arrays["weights"])
    assert [agent["host"] for agent in result["agents"]] == ["host0", "host1", "host2"]
    assert result["load"]["kernel_bytes"] == result["load"]["link_bytes"]
    assert (hosts.count_dropped_packets() > 0) == (loss > 0)


def test_interface_counters_match_link_bytes_and_coordinator_relays_nothing(hosts):
    hosts.run_command(hosts.agent_count, "ip", "link", "set", "data", "down")
    for host in range(hosts.agent_count):  # on a busy machine, early retransmission would add frames
        hosts.run_command(host, "sh", "-c", "echo 0 > /proc/sys/net/ipv4/tcp_early_retrans")
    result = hosts.run_swarm(
        "sinc", "--set", "consensus.payload=dense", get_agent_options=hosts.get_data_network_options
    )
    interface_bytes, frame_count = hosts.read_tx_counters("data")
    link_bytes = result["load"]["link_bytes"]
    link_count = len(result["network"]["links"])
    handshake_bytes = interface_bytes - namespaces.HEADER_BYTES * frame_count - link_bytes
    # TCP retransmits some segments even with no loss.
    nstat_outputs = (
        hosts.run_command(host, "nstat", "-asz", "TcpRetransSegs") for host in range(hosts.agent_count)
    )
    retransmission_count = sum(int(text.split()[2]) for text in nstat_outputs)
    assert 800 * link_count < handshake_bytes < 1000 * link_count + 1514 * retransmission_count
    assert 1000 * link_count < link_bytes / 100
    assert 1000 * link_count + 1514 * retransmission_count < link_bytes / 10


def test_agent_behind_nat_advertises_forwarded_port(hosts):
    public_address = hosts.get_address(0, "data")
    rule = f"ip daddr {public_address} tcp dport 9000 dnat to {hosts.get_address(0)}:7601"
    chain = f"chain inward {{ type nat hook prerouting priority -100; {rule}; }}"
    hosts.run_command(0, "nft", "-f", "-", script=f"table ip router {{\n{chain}\n}}\n")
    options = "--listen", ":7601", "--advertise", f"{public_address}:9000"
    assert (
        hosts.run_swarm("sinc", get_agent_options=lambda host: options if host == 0 else ())["status"] == "ok"
    )
    assert hosts.read_tx_counters("data")[0] > 0


def test_agent_waits_for_network_and_exits_when_coordinator_is_unreachable(hosts, wait_for_stderr):
    hosts.run_command(0, "ip", "link", "set", "control", "down")
    agents = [hosts.start_agent(0, "--wait", 20)]
    wait_for_stderr(agents[0], "Calling")
    hosts.run_command(0, "ip", "link", "set", "control", "up")
    hosts.start_coordinator("sinc", "--set", "radio.delay_ms=15000")
    agents += [hosts.start_agent(host, "--wait", 20) for host in (1, 2)]
    wait_for_stderr(agents[0], "Running as agent")
    hosts.run_command(hosts.agent_count, "ip", "link", "set", "control", "down")
    for agent in agents:
        wait_for_stderr(agent, "has gone")
        assert agent.wait() == 1


def test_agent_detects_suspended_coordinator(hosts, wait_for_stderr):
    coordinator, agent = hosts.start_coordinator("sinc"), hosts.start_agent(0, "--wait", 20)
    wait_for_stderr(coordinator, "has joined")
    coordinator.send_signal(signal.SIGSTOP)
    wait_for_stderr(agent, "has stopped answering")


def test_error_names_blocked_port(hosts):
    hosts.add_firewall_rule(0, "tcp dport 7601 drop")
    with pytest.raises(RuntimeError, match=f"no link with agent 0 at tcp://{hosts.get_address(0)}:7601"):
        hosts.run_swarm(
            "sinc", "--set", "radio.deadline_s=1", get_agent_options=lambda _: ("--listen", ":7601")
        )


def test_agent_requires_secret_for_non_loopback_address(hosts):
    command = f"'{sys.executable}' -P -m swarmsbl agent --coordinator {hosts.get_address(3)} 2>&1; echo $?"
    output = hosts.run_command(0, "sh", "-c", command)
    assert "needs a secret" in output
    assert output.endswith("\n2\n")
