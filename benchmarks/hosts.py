"""Compare the traffic counters with the interfaces' counters under real packet loss, and time compose runs.

    sudo .venv/bin/python benchmarks/hosts.py [--quick]

The comparison needs root, iproute2 and nftables, and compose needs Docker. A table whose requirements are
missing is skipped.

Headers are 66 bytes of Ethernet, IP and TCP per frame, acknowledgements included. The rest is about 950 bytes
per link to open it, and TCP's retransmissions, which a busy machine also causes.
"""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from measure import parse_arguments, print_header, print_row, time_run  # isort: skip

import numpy as np
from namespaces import HEADER_BYTES, NamespaceHosts, is_available

import swarmsbl

ROOT = Path(__file__).resolve().parents[1]
CASES = {
    "tree, compact": {},
    "tree, dense": {"consensus.payload": "dense"},
    "average, compact": {"consensus.protocol": "average"},
}


def compare_weights(directory, settings):
    """Return a table cell that says whether the weights in `directory` equal those of an in-memory run."""
    with np.load(directory / "estimate.npz") as arrays:
        expected = swarmsbl.run("sinc", settings, in_memory=True)
        return (
            "the same bits" if np.array_equal(arrays["weights"], expected.arrays["weights"]) else "DIFFERENT"
        )


def measure_interface_traffic(agent_count, settings, loss_percent):
    """Run `sinc` with CURVE and one network namespace per agent, and return the cells of its table row."""
    with tempfile.TemporaryDirectory() as directory, NamespaceHosts(agent_count, directory) as hosts:
        if loss_percent:
            hosts.set_packet_loss(loss_percent)
        overrides = [f"--set={key}={value}" for key, value in settings.items()]
        result = hosts.run_swarm(
            "sinc", "--out", "out", *overrides, get_agent_options=hosts.get_data_network_options
        )
        interface_bytes, frame_count = hosts.read_tx_counters("data")
        link_bytes = result["load"]["link_bytes"]
        header_bytes = HEADER_BYTES * frame_count
        other_bytes = interface_bytes - link_bytes - header_bytes
        byte_counts = link_bytes, result["load"]["kernel_bytes"], interface_bytes, header_bytes, other_bytes
        return (
            *(f"{count:,}" for count in byte_counts),
            f"{interface_bytes / link_bytes - 1:.1%}",
            f"{hosts.count_dropped_packets() / (frame_count + hosts.read_tx_counters('control')[1]):.1%}",
            compare_weights(Path(directory, "out"), settings | {"swarm.agents": agent_count}),
        )


def find_compose_command():
    """Return the Docker Compose command that works on this machine, or None."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and not subprocess.run([*command, "ls"], capture_output=True).returncode:
            return command
    return None


def benchmark_compose(compose, cases):
    """Print the times of compose's `up` and `down` for each (scenario, agent count) in `cases`."""
    print_header(
        "Compose, with the image built", "Scenario", "Agents", "Hosts", "`up`", "`down`", "Local run"
    )
    with tempfile.TemporaryDirectory() as directory:
        project = Path(directory, f"swarmsbl-{secrets.token_hex(4)}")
        shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache", "runs"))

        def time_compose(*args, **variables):
            start_time = time.perf_counter()
            environment = os.environ | variables
            subprocess.run([*compose, *args], cwd=project, env=environment, capture_output=True, check=True)
            return f"{time.perf_counter() - start_time:.1f} s"

        time_compose("build")
        for scenario, agent_count in cases:
            try:
                up_time = time_compose("up", SCENARIO=scenario, AGENTS=str(agent_count))
            finally:
                down_time = time_compose("down", "--volumes")
            (result_path,) = project.glob(f"runs/{scenario}-*/result.json")
            host_names = {agent["host"] for agent in json.loads(result_path.read_text())["agents"]}
            local_s, _ = time_run(scenario, {"swarm.agents": agent_count})
            print_row(f"`{scenario}`", agent_count, len(host_names), up_time, down_time, f"{local_s:.1f} s")


def main():
    quick = parse_arguments(__doc__).quick
    agent_count = 4 if quick else 10
    if is_available():
        print_header(
            f"Bytes between {agent_count} agents, each in a network namespace",
            *("`sinc`", "`link_bytes`", "`kernel_bytes`", "Interfaces", "Headers", "Rest", "Overhead"),
            *("Dropped", "Weights, against a local run"),
        )
        for loss in (0, 5):
            for name, settings in list(CASES.items())[: 1 if quick else None]:
                print_row(
                    name + f", {loss}% loss" * bool(loss),
                    *measure_interface_traffic(agent_count, settings, loss),
                )
    else:
        print("\nNetwork namespaces are skipped: they need root, iproute2 and nftables.")
    if compose := find_compose_command():
        benchmark_compose(compose, [("sinc", 10), ("terrain", 20)][: 1 if quick else None])
    else:
        print("\nCompose is skipped: no Docker engine responds.")


if __name__ == "__main__":
    main()
