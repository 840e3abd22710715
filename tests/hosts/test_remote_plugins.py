"""Tests of protocol plugins on remote agents."""

import json
from pathlib import Path

GOSSIP_PLUGIN_PATH = Path(__file__).parents[2] / "examples/quantised_gossip.py"


def start_coordinator(start_cli, port):
    """Start a coordinator for two agents with the gossip plugin, and return its process."""
    args = "sinc", "--agents=2", "--set=basis.grid=4", "--protocol=gossip", "--json"
    return start_cli("coordinator", *args, "--listen", f"127.0.0.1:{port}", "--plugin", GOSSIP_PLUGIN_PATH)


def test_agents_run_local_plugin_and_checksum_mismatch_warns(start_cli, port, tmp_path):
    (tmp_path / "edited.py").write_text(
        GOSSIP_PLUGIN_PATH.read_text(encoding="utf-8") + "# edited\n", encoding="utf-8"
    )
    coordinator = start_coordinator(start_cli, port)
    for plugin in GOSSIP_PLUGIN_PATH, "edited.py":
        start_cli("agent", "--coordinator", f"127.0.0.1:{port}", "--plugin", plugin)
    result = json.loads(coordinator.communicate()[0])
    assert result["status"] == "ok"
    assert result["load"]["rounds"] == 100
    assert result["warnings"] == ["The code of the protocol 'gossip' is not the same on every host."]


def test_coordinator_cannot_make_agent_load_plugin(start_cli, port):
    coordinator = start_coordinator(start_cli, port)
    start_cli("agent", "--coordinator", f"127.0.0.1:{port}", "--plugin", GOSSIP_PLUGIN_PATH)
    start_cli("agent", "--coordinator", f"127.0.0.1:{port}", "--id=1")
    assert "Agent 1 has no protocol 'gossip'. Start it with --plugin" in coordinator.communicate()[1]
    assert coordinator.returncode == 2
