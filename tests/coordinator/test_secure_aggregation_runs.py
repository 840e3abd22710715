"""Tests of `privacy.secure_aggregation` in whole runs."""

import numpy as np
import pytest

import swarmsbl
from swarmsbl.coordinator.drivers.memory import run_in_memory
from swarmsbl.coordinator.results.text import format_summary
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

UNMASKED = {"privacy.secure_aggregation": False}
SMALL_GRID = {"basis.grid": [3, 3], "basis.width": 5, "swarm.agents": 3}


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("sinc", {}, True),
        ("vector-network", {}, True),
        ("sinc", UNMASKED, False),
        ("sinc", {"consensus.protocol": "average"}, False),
        ("sinc", {"swarm.topology": "directed-ring"}, False),
        ("sinc", {"consensus.payload": "readings"}, False),
        ("sinc", {"swarm.agents": 1}, False),
        ("explore", {}, False),
        ("patrol", {}, False),
    ],
)
def test_masks_apply_only_to_sums_under_tree(name, overrides, expected):
    assert build_plan(load_scenario(name, overrides)).is_masked is expected


@pytest.mark.parametrize(
    ("overrides", "is_masked", "expected_text"),
    [
        ({}, True, "masked sums:"),
        (UNMASKED, False, "not masked"),
        ({"swarm.agents": 2}, True, "a swarm of two hides nothing"),
        ({"radio.crash": [{"agent": 1, "round": 0}]}, True, "a swarm of two hides nothing"),
    ],
)
def test_result_and_summary_state_what_was_in_force(overrides, is_masked, expected_text):
    result = swarmsbl.run("sinc", SMALL_GRID | overrides, in_memory=True)
    assert result.to_dict()["privacy"] == {"secure_aggregation": is_masked, "epsilon": None}
    assert expected_text in format_summary(result)


def test_masked_sinc_has_the_same_bits_and_bytes_over_sockets_and_in_memory():
    socket_result, memory_result = swarmsbl.run("sinc"), swarmsbl.run("sinc", in_memory=True)
    assert np.array_equal(socket_result.answer.weights, memory_result.answer.weights)
    assert socket_result.load.link_bytes == memory_result.load.link_bytes
    assert socket_result.load.kernel_bytes in (None, socket_result.load.link_bytes)
    assert memory_result.check.sum_error < 1e-14
    unmasked_load = swarmsbl.run("sinc", UNMASKED, in_memory=True).load
    assert memory_result.load.broadcast_bytes <= 1.05 * unmasked_load.broadcast_bytes


@pytest.mark.parametrize(("max_exponent", "max_byte_ratio"), [(7, 1.05), (90, 4)])
def test_matrices_are_accurate_in_each_columns_own_scale(tmp_path, max_exponent, max_byte_ratio):
    rng, scales = np.random.default_rng(0), np.logspace(-max_exponent, max_exponent, 21)
    tables = rng.standard_normal((10, 30, 21)) * scales
    tables[:, :, 3] = 0
    files = [str(tmp_path / f"{agent}.npz") for agent in range(10)]
    for file, table in zip(files, tables, strict=True):
        np.savez(file, Phi=table[:, :-1], y=table[:, -1])
    masked, unmasked = (
        run_in_memory(build_plan(load_scenario({"matrices": {"files": files}}, overrides)))
        for overrides in ({}, UNMASKED)
    )
    pooled = np.vstack(tables).astype(np.longdouble)
    products = pooled.T @ pooled
    limits = 1e-14 * np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    plan = build_plan(load_scenario({"matrices": {"files": files}}))
    D, c, yy, count = plan.world.task.decode_agent_result(masked.outcomes[9].result).global_sum
    upper = np.triu_indices(20)
    assert (np.abs(D - products[upper]) <= limits[upper]).all()
    assert (np.abs(np.append(c, yy) - products[-1]) <= limits[-1]).all()
    assert count == 300
    masked_bytes, unmasked_bytes = (
        sum(record.final_counters.counters.broadcast_bytes for record in run.agent_records)
        for run in (masked, unmasked)
    )
    assert masked_bytes <= max_byte_ratio * unmasked_bytes
