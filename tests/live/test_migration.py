"""Tests of state directories that release 0.2.0 wrote.

In `format-1-swarm`, "early" added 30 readings and left when "owner" had added 100 of its 250. "late" has
them all, and `predicted.json` is its map in that release.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from swarmsbl.agents.live import record_log, state
from swarmsbl.agents.live.cell_map import fit_map
from swarmsbl.agents.live.migration import format_1
from swarmsbl.protocols.core.errors import Refusal

STORED_DIRECTORY = Path(__file__).with_name("stored")
SWARM_DIRECTORY = STORED_DIRECTORY / "format-1-swarm"
ALL_COUNTS = {"early": 30, "owner": 250}


def start_migrated(network, name):
    return network.add_node(name, copy_from=SWARM_DIRECTORY / name)


@pytest.mark.parametrize("name", ["owner", "late"])
def test_migrated_map_is_within_a_third_of_an_error_bar(network, name):
    node = start_migrated(network, name)
    expected = json.loads((SWARM_DIRECTORY / "predicted.json").read_bytes())
    mean, std = fit_map((1.0, 1.0), node.state.take_snapshot()).predict(expected["points"])
    assert node.get_reading_counts() == ALL_COUNTS
    assert np.sqrt(np.mean(((mean - expected["mean"]) / expected["std"]) ** 2)) < 1 / 3
    assert 0.5 < np.median(std / expected["std"]) < 1.5
    assert not node.warnings


def test_different_conversions_agree_and_exact_cells_supersede_them(network, monkeypatch):
    early, late, owner = (start_migrated(network, name) for name in ("early", "late", "owner"))
    convert_tile = format_1.convert_tile

    def convert_differently(*tile):
        """Stand for another processor, which assigns the cells of a tile differently."""
        cells = convert_tile(*tile)
        return dict(zip(cells, reversed(cells.values()), strict=True))

    monkeypatch.setattr(format_1, "convert_tile", convert_differently)
    other = start_migrated(network, "late")
    assert other.state.take_snapshot() != late.state.take_snapshot()
    assert early.get_reading_counts() == {"early": 30, "owner": 100}
    exact_cells = [
        cell for node in (early, owner) for cell in node.state.take_snapshot() if cell[0] == node.name
    ]
    network.set_groups([early, late], [late, other])
    assert network.run_until_converged([early, late, other])
    assert early.state.take_snapshot() == late.state.take_snapshot() == other.state.take_snapshot()
    assert early.get_reading_counts() == ALL_COUNTS
    network.set_groups([early, late], [late, other], [other, owner])
    assert network.run_until_converged()
    assert all(list(node.state.take_snapshot()) == exact_cells for node in network.nodes)
    owner.add_readings([(0, 0)], [0])
    assert network.run_until_converged()
    assert early.get_reading_counts() == {"early": 30, "owner": 251}
    assert not any(node.warnings for node in network.nodes)


@pytest.mark.parametrize(
    ("target", "attribute", "surviving_calls"),
    [
        (record_log.RecordLog, "append_records", 1),
        (Path, "replace", 0),  # the new log
        (Path, "replace", 1),  # shares.sqlite
        (Path, "replace", 2),  # journal.sqlite
    ],
)
def test_interrupted_migration_is_repeated(network, monkeypatch, target, attribute, surviving_calls):
    expected = network.add_node("rover", copy_from=STORED_DIRECTORY / "format-1")
    node = network.add_node("rover", copy_from=STORED_DIRECTORY / "format-1", is_started=False)
    original, calls = getattr(target, attribute), []

    def interrupt_call(*args):
        calls.append(args)
        if len(calls) > surviving_calls:
            raise KeyboardInterrupt
        return original(*args)

    with monkeypatch.context() as patch:
        patch.setattr(target, attribute, interrupt_call)
        with pytest.raises(KeyboardInterrupt):
            node.start()
    node.start()
    assert node.get_reading_counts() == {"base": 80, "rover": 120}
    assert node.state.bookmark == b"row 120"
    assert node.state.take_snapshot() == expected.state.take_snapshot()
    assert not list(node.directory.glob("*.sqlite"))


def test_write_ahead_log_of_a_killed_node_is_migrated(network, tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "old")
    with closing(sqlite3.connect(directory / "journal.sqlite", autocommit=True)) as database:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute(
            "INSERT INTO batches VALUES (999, ?, ?)", [np.array([50.0, 50, 7]).tobytes(), b"last"]
        )
        with pytest.raises(Refusal, match="Another node is using"):
            state.NodeState(directory, "rover", (1.0, 1.0), "width 1.0")
        node = network.add_node("rover", copy_from=directory)
    assert node.get_reading_counts() == {"base": 80, "rover": 121}
    assert node.state.bookmark == b"last"


def test_directory_of_another_name_is_left_unchanged(network):
    with pytest.raises(Refusal, match="is the state of 'late'"):
        network.add_node("other", copy_from=SWARM_DIRECTORY / "late")
    assert [path.name for path in network.nodes[0].directory.iterdir()] == ["shares.sqlite"]


def test_undecodable_tile_is_named_and_fetched_again(network, tmp_path):
    directory = shutil.copytree(SWARM_DIRECTORY / "late", tmp_path / "late")
    with closing(sqlite3.connect(directory / "shares.sqlite", autocommit=True)) as database:
        database.execute("UPDATE tiles SET body = x'00' WHERE name = 'owner' AND x = 0 AND y = 0")
    with closing(state.NodeState(directory, "late", (1.0, 1.0), "width 1.0")) as late_state:
        assert "tile of 'owner' at (0, 0) is damaged" in late_state.warnings[0]
    network.set_groups(
        [late := network.add_node("late", copy_from=directory), start_migrated(network, "owner")]
    )
    assert late.get_reading_counts() != ALL_COUNTS
    assert network.run_until_converged()
    assert late.get_reading_counts() == ALL_COUNTS
