"""Migrates the fields of an earlier `result.json` in memory. Stored files are never changed."""

import json
from typing import Any

from ...protocols.core.requests import Array


def migrate_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` in format 2, deriving the `kind` and `title` that format 1 lacks."""
    scenario, data = fields["scenario"], fields["data"]
    if scenario["matrices"]:
        kind, title = "linear", data[:1].upper() + data[1:]
    elif scenario["samples"] or scenario["planted"]:
        kind, title = "network", "Vector network: " + data.partition(" (set aside")[0]
    else:
        kind, title = "explore" if scenario["explore"] else "field", f"Map of {data}"
    return fields | {"format": 2, "kind": kind, "title": title}


def migrate_format_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` in format 3, whose new maps a reader of format 2 would predict wrongly."""
    return fields | {"format": 3, "scenario": complete_scenario(fields["scenario"])}


def complete_scenario(scenario: dict[str, Any]) -> dict[str, Any]:
    """Return a stored `scenario` with the keys that it predates, set to the values with which it ran."""
    radio = scenario["radio"]
    implied_radio: dict[str, object] = {"capture": False, "guard_us": 0.0}
    if "listen_mw" in radio:
        implied_radio["sleep_mw"] = radio["listen_mw"]
    return {"privacy": {"secure_aggregation": False}} | scenario | {"radio": implied_radio | radio}


def migrate_level_sums(model_json: str, sums: list[Array]) -> list[Array]:
    """Return the stored `sums` of the multilevel model in `model_json`, in the current layout.

    A model with `marks`, a MinHash signature, has one more sum: the agents' matches with that signature. Its
    other sums count a reading once for each agent that stored it.
    """
    if (signature := json.loads(model_json).get("marks")) is None:
        return sums
    *parts, (match_count,) = sums
    copy_count = max(round(match_count) / max(sum(entry >= 0 for entry in signature), 1), 1.0)
    return [part / copy_count for part in parts]


MIGRATIONS = {1: migrate_format_1, 2: migrate_format_2}
"""The migration from each format to the next."""
