"""Tests of the fork server's lifetime across runs."""

import sys

import psutil
import pytest

import swarmsbl
from swarmsbl.coordinator.drivers.launcher import _current_server, ensure_fork_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="agents are forked only on Linux")


def test_runs_share_fork_server_and_survive_its_exit():
    def get_new_children():
        return set(psutil.Process().children()) - existing_children

    existing_children = set(psutil.Process().children())
    with _current_server.set(None), ensure_fork_server():  # not the session's server
        (server,) = get_new_children()
        for agent_count in (2, 3):
            assert len(swarmsbl.run("sinc", {"swarm.agents": agent_count}).contributors) == agent_count
            assert get_new_children() == {server}
        server.kill()
        while server.status() != psutil.STATUS_ZOMBIE:
            pass
        assert swarmsbl.run("sinc", {"swarm.agents": 2}).status == "ok"
    assert not get_new_children()
