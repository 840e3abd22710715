"""Hosts simulated by network namespaces, for benchmarks and tests. Needs root, iproute2 and nftables.

Every host is on two Ethernets, `control` and `data`, with frames of at most 1,514 bytes. The bridges are in a
separate namespace, so the machine's network is not affected.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

SUBNET_PREFIXES = {"control": "10.76.0", "data": "10.76.1"}
HEADER_BYTES = 14 + 20 + 32
"""The header size of a frame: Ethernet, IPv4, and TCP with timestamps."""


def is_available():
    """Return whether this process can create the namespaces."""
    return sys.platform == "linux" and os.geteuid() == 0 and all(map(shutil.which, ("ip", "nft", "unshare")))


class NamespaceHosts(ExitStack):
    """A context manager that creates one network namespace per host, and deletes them on exit.

    Hosts 0 to `agent_count` − 1 run the agents, and host `agent_count` runs the coordinator.
    """

    def __init__(self, agent_count, directory):
        super().__init__()
        self.agent_count = agent_count
        self._directory = Path(directory)
        self._prefix = f"swarmsbl-{secrets.token_hex(4)}"
        (self._directory / "swarm.secret").write_text(secrets.token_hex(32))

    def __enter__(self):
        try:
            self._create_network()
        except BaseException:
            self.close()
            raise
        return self

    def get_address(self, host, network="control"):
        """Return the IPv4 address of `host` on `network`."""
        return f"{SUBNET_PREFIXES[network]}.{host + 1}"

    def run_command(self, host, *command, script=None):
        """Run `command` on `host` with `script` as its stdin, and return its stdout."""
        command = ["ip", "netns", "exec", f"{self._prefix}-{host}", *command]
        return subprocess.run(command, input=script, stdout=subprocess.PIPE, text=True, check=True).stdout

    def add_firewall_rule(self, host, rule):
        """Add the nftables `rule` to the input chain of `host`."""
        chain = f"chain inbound {{ type filter hook input priority 0; {rule}; }}"
        self.run_command(host, "nft", "-f", "-", script=f"table ip swarm {{\n{chain}\n}}\n")

    def set_packet_loss(self, percent):
        """Drop `percent` percent of packets at random, on both networks and in both directions."""
        for host in range(self.agent_count + 1):
            self.add_firewall_rule(host, f"numgen random mod 100 < {percent} counter drop")

    def count_dropped_packets(self):
        """Return the number of packets that the rules of `set_packet_loss` have dropped."""
        rulesets = (self.run_command(host, "nft", "list", "ruleset") for host in range(self.agent_count + 1))
        return sum(int(rules.split("packets ")[1].split()[0]) for rules in rulesets if rules)

    def read_tx_counters(self, network):
        """Return the total bytes and frames that all interfaces on `network` have sent."""
        outputs = (
            self.run_command(host, "ip", "-j", "-s", "link", "show", network)
            for host in range(self.agent_count + 1)
        )
        counters = [json.loads(output)[0]["stats64"]["tx"] for output in outputs]
        return sum(tx["bytes"] for tx in counters), sum(tx["packets"] for tx in counters)

    def start_coordinator(self, scenario, *options):
        """Start `swarmsbl coordinator` on the last host, and return its process."""
        options = "--listen", "0.0.0.0:7600", "--agents", self.agent_count, "--json", *options
        return self.start_swarmsbl(self.agent_count, "coordinator", scenario, *options)

    def start_agent(self, host, *options):
        """Start `swarmsbl agent` on `host`, and return its process."""
        return self.start_swarmsbl(
            host, "agent", "--coordinator", self.get_address(self.agent_count), "--id", host, *options
        )

    def start_swarmsbl(self, host, *arguments):
        """Start `swarmsbl` with `arguments` on `host`, and return its process, which is killed on exit."""
        hostname_wrapper = ["unshare", "--uts", "sh", "-c", f'hostname host{host} && exec "$@"', "sh"]
        program = [sys.executable, "-P", "-m", "swarmsbl", *arguments, "--secret-file", "swarm.secret"]
        process = subprocess.Popen(
            ["ip", "netns", "exec", f"{self._prefix}-{host}", *hostname_wrapper, *map(str, program)],
            cwd=self._directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def run_swarm(self, scenario, *options, get_agent_options=lambda host: ()):
        """Run `scenario` on all hosts, and return its JSON result. Raises `RuntimeError` if a process fails.

        `options` go to the coordinator, and `get_agent_options(host)` to each agent.
        """
        agents = [self.start_agent(host, *get_agent_options(host)) for host in range(self.agent_count)]
        processes = [self.start_coordinator(scenario, *options), *agents]
        outputs = [process.communicate() for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError("".join(stderr for _, stderr in outputs))
        return json.loads(outputs[0][0])

    def get_data_network_options(self, host):
        """Return the agent options that put only the peer traffic of `host` on the data network."""
        return "--listen", self.get_address(host, "data")

    def _create_network(self):
        """Create the namespaces, bridges, veth pairs, addresses and static neighbour entries."""
        hosts = range(self.agent_count + 1)
        for host in ("switch", *hosts):
            subprocess.run(["ip", "netns", "add", f"{self._prefix}-{host}"], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", f"{self._prefix}-{host}"])
        # No IPv6, multicast or ARP, so that the counters include only TCP.
        no_ipv6 = "addrgenmode none"
        switch_commands = []
        host_commands = {host: ["link set lo up"] for host in hosts}
        for index, network in enumerate(SUBNET_PREFIXES):
            switch_commands += [
                f"link add {network} type bridge mcast_snooping 0",
                f"link set {network} {no_ipv6}",
            ]
            switch_commands += [f"link set {network} up"]
            macs = [f"02:00:00:00:{index:02x}:{host:02x}" for host in hosts]
            for host, commands in host_commands.items():
                port = f"{network}{host}"
                veth_peer = f"{network} address {macs[host]} gso_max_segs 1"
                switch_commands += [
                    f"link add {port} type veth peer name {veth_peer} netns {self._prefix}-{host}"
                ]
                switch_commands += [f"link set {port} {no_ipv6}", f"link set {port} master {network} up"]
                commands += [f"link set {network} {no_ipv6}", f"link set {network} up"]
                commands += [f"address add {self.get_address(host, network)}/24 dev {network}"]
                commands += [
                    f"neigh add {self.get_address(peer, network)} lladdr {macs[peer]} dev {network}"
                    for peer in hosts
                ]
        for host, lines in {"switch": switch_commands, **host_commands}.items():
            self.run_command(host, "ip", "-batch", "-", script="\n".join(lines))
