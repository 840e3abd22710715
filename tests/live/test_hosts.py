"""A test of ten nodes on separate hosts, simulated by network namespaces."""

import namespaces
import pytest
from live_hosts import measure_partition_recovery


@pytest.mark.containers
@pytest.mark.timeout(600)
@pytest.mark.skipif(not namespaces.is_available(), reason="needs root, iproute2 and nftables")
def test_nodes_converge_after_network_partition(tmp_path):
    with namespaces.NamespaceHosts(10, tmp_path) as hosts:
        measure_partition_recovery(hosts, tmp_path, partition_s=20)
