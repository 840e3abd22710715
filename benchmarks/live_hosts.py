"""Live nodes in network namespaces, whose network is partitioned and then reconnected."""

import json
import time

import numpy as np


def measure_partition_recovery(hosts, directory, partition_s):
    """Partition the nodes on `hosts` for `partition_s` seconds, and return the seconds they take to converge.

    One node is killed and restarted during the partition. Raises `TimeoutError` if the nodes do not converge,
    and `AssertionError` if their maps differ.
    """
    node_count = hosts.agent_count
    rng = np.random.default_rng(0)
    halves = range(node_count // 2), range(node_count // 2, node_count)

    def start_node(host):
        # Every node's only configured peer is node 0, from which the second half will be partitioned.
        peer = ["--peer", f"{hosts.get_address(0, 'data')}:7701"] * bool(host)
        follow = "--follow", f"log{host}.csv", "--value", "depth"
        listen = "--listen", f"{hosts.get_address(host, 'data')}:7701"
        return hosts.start_swarmsbl(
            host, "node", f"rover-{host}", *listen, *peer, "--width", 1, "--state", host, *follow
        )

    def append_readings(host_ids):
        for host in host_ids:
            x, y = rng.uniform(0, 20, (2, 50))
            rows = np.column_stack([x, y, np.sin(x / 3) + y / 10])
            with open(directory / f"log{host}.csv", "a") as log:
                header = "" if log.tell() else "x,y,depth"
                np.savetxt(log, rows, "%.4f", ",", header=header, comments="")

    def wait_for_counts(status_key, get_expected):
        """Wait until `status_key` has `get_expected(host, robot)` on every host. Return the seconds taken."""
        start_time = time.monotonic()
        files = [directory / str(host) / "status.json" for host in range(node_count)]
        expected_counts = [
            {f"rover-{robot}": get_expected(host, robot) for robot in range(node_count)}
            for host in range(node_count)
        ]
        while True:
            counts = [json.loads(file.read_text())[status_key] if file.exists() else {} for file in files]
            if counts == expected_counts:
                return time.monotonic() - start_time
            if time.monotonic() > start_time + 150:
                raise TimeoutError(f"After 150 s, the nodes' {status_key!r} counts are {counts}.")
            time.sleep(0.1)

    def attach_to_bridge(host_ids, bridge):
        script = "\n".join(f"link set data{host} master {bridge}" for host in host_ids)
        hosts.run_command("switch", "ip", "-batch", "-", script=script)

    append_readings(range(node_count))
    nodes = [start_node(host) for host in range(node_count)]
    wait_for_counts("readings", lambda host, robot: 50)

    # Frames are dropped silently: neither side receives a reset or an error.
    hosts.run_command("switch", "ip", "link", "add", "isolated", "up", "type", "bridge")
    attach_to_bridge(halves[1], "isolated")
    reconnect_time = time.monotonic() + partition_s
    append_readings(range(node_count))
    nodes[-1].kill()
    nodes[-1].wait()
    start_node(node_count - 1)
    wait_for_counts(
        "readings", lambda host, robot: 100 if (host in halves[0]) == (robot in halves[0]) else 50
    )
    time.sleep(max(reconnect_time - time.monotonic(), 0))

    attach_to_bridge(halves[1], "data")
    recovery_s = wait_for_counts("readings", lambda host, robot: 100)
    wait_for_counts("mapped", lambda host, robot: 100)
    if len({(directory / str(host) / "predictions.csv").read_bytes() for host in range(node_count)}) > 1:
        raise AssertionError("The nodes store the same readings, but their maps differ.")
    return recovery_s
