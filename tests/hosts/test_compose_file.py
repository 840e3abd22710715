"""Static checks of the compose file, which need no Docker."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml

from swarmsbl.coordinator.cli.app import app

ROOT = Path(__file__).parents[2]


def load_services(**variables):
    """Return the compose file's services, with `variables` interpolated."""
    text = (ROOT / "docker-compose.yml").read_text()
    interpolated = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda match: variables.get(match[1], match[2]), text)
    interpolated = re.sub(
        r"\$\{(\w+):\+([^}]*)\}", lambda match: match[2] * (match[1] in variables), interpolated
    )
    return yaml.safe_load(interpolated)["services"]


def parse_service_command(service):
    """Return the parameters that the CLI parses from the command of `service`."""
    name, *args = shlex.split(service["command"])
    return typer.main.get_command(app).commands[name].make_context(name, args).params


@pytest.mark.parametrize(
    ("variables", "scenario", "agents"),
    [({}, "sinc", 10), ({"AGENTS": "20", "SCENARIO": "/data/my field.toml"}, "/data/my field.toml", 20)],
)
def test_service_commands_parse_and_are_consistent(variables, scenario, agents):
    compose = load_services(**variables)
    coordinator, agent = (
        parse_service_command(compose["coordinator"]),
        parse_service_command(compose["agent"]),
    )
    assert coordinator["scenario"] == scenario
    assert coordinator["agents"] == compose["agent"]["deploy"]["replicas"] == agents
    port = int(coordinator["listen"].rpartition(":")[2])
    assert agent["coordinator"] == f"coordinator:{port}"
    assert f":{port:04X} " in compose["coordinator"]["healthcheck"]["test"][-1]


def test_agents_mount_plugin_but_not_data():
    compose = load_services(PLUGIN="./mine.py")
    for service in compose["coordinator"], compose["agent"]:
        (plugin,) = parse_service_command(service)["plugins"]
        assert f"./mine.py:{plugin}:ro" in service["volumes"]
    assert not any("/data" in volume for volume in compose["agent"]["volumes"])


def test_services_are_unprivileged_and_publish_no_ports():
    compose = load_services()
    assert compose["setup"]["network_mode"] == "none"
    assert not any("ports" in service or "restart" in service for service in compose.values())
    for service in compose["coordinator"], compose["agent"]:
        assert int(service["user"].partition(":")[0]) > 0
        assert "cap_add" not in service
        assert "secret:/secret:ro" in service["volumes"]
        assert service["environment"] == {"SWARMSBL_SECRET_FILE": "/secret/swarm.secret"}


def test_base_image_is_build_argument():
    assert "BASE_IMAGE" in load_services()["setup"]["build"]["args"]
    assert re.match(r"ARG BASE_IMAGE=python:[\d.]+-slim\n", (ROOT / "Dockerfile").read_text())
