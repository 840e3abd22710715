import time
from contextlib import ExitStack

import live_schedules
import pytest

import swarmsbl
from swarmsbl.agents.live import service, status


@pytest.fixture
def network():
    simulation = live_schedules.SimulatedNetwork()
    yield simulation
    simulation.close()


@pytest.fixture
def short_intervals(monkeypatch):
    """Make the nodes in this process publish, close and write their status without the usual delays."""
    monkeypatch.setattr(service, "COMPACTION_INTERVAL_S", 0.02)
    monkeypatch.setattr(status, "_MIN_WRITE_INTERVAL_S", 0)
    monkeypatch.setattr(status, "_POLL_INTERVAL_S", 0.05)


@pytest.fixture
def start_node(tmp_path):
    """Return a function that starts a `Node` connected to `peers`. The nodes are closed after the test."""
    with ExitStack() as stack:

        def create_node(name, *peers, state=None, width=1, **options):
            addresses = [peer.address for peer in peers]
            state_directory = tmp_path / (state or name)
            return stack.enter_context(
                swarmsbl.Node(name, peers=addresses, width=width, state=state_directory, **options)
            )

        yield create_node


@pytest.fixture
def wait_until():
    """Return a function that polls `condition` and returns its first truthy value. It fails after 60 s."""

    def poll_condition(condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return result

    return poll_condition
