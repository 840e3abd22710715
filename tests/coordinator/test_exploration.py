"""End-to-end tests of the exploration mission, checked against its results."""

import json
import re
from functools import cache

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist

import swarmsbl
from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.missions.explore import fits
from swarmsbl.coordinator.report.explore import build_sections, predict_at_step
from swarmsbl.coordinator.report.page import write_page
from swarmsbl.protocols.encoding.integer_codec import LatticeCodec
from swarmsbl.protocols.simulation.network import MemoryNetwork
from swarmsbl.scenarios.fields import load_terrain_field
from swarmsbl.scenarios.plan import build_plan

SMALL_OVERRIDES = {"swarm.agents": 5, "explore.steps": 6, "basis.grid": [6, 6], "field.validation": 200}
SMALL_OVERRIDES |= {"consensus.rounding": 0}
REGION_SIDE = load_terrain_field().region[1][1]


def run_exploration(overrides=(), in_memory=True):
    return swarmsbl.run("explore", SMALL_OVERRIDES | dict(overrides), in_memory=in_memory)


def record_value(values, value):
    """Append `value` to `values`, and return it."""
    values.append(value)
    return value


def assert_each_reading_summed_once(result, tolerance=1e-12):
    """Assert that the sums in `result` match those from the explicit Φ, within the relative `tolerance`."""
    arrays, basis = result.arrays, GridBasis(**result.steps[-1]["basis"])
    points = arrays["tracks"][:, result.contributors].reshape(-1, 2)
    values = arrays["track_values"][:, result.contributors].ravel()
    c = values @ basis.design(points)
    assert np.linalg.norm(arrays["c"] - c) <= tolerance * np.linalg.norm(c)
    assert round(arrays["count"][0]) == len(values) == result.steps[-1]["readings"]
    assert result.check.sum_error <= tolerance
    assert sum(step["broadcast_bytes"] for step in result.steps) == result.load.broadcast_bytes


@pytest.mark.parametrize("policy", ["uncertainty", "random", "meander"])
def test_robots_obey_constraints_and_sum_every_reading(policy):
    result = run_exploration({"explore.policy": policy, "explore.steps": 12, "swarm.radius": 0.25})
    tracks = result.arrays["tracks"]
    assert result.status == "ok"
    assert_each_reading_summed_once(result)
    assert result.check.central_gap < 1e-8
    assert result.steps[-1]["rmse"] == pytest.approx(result.estimate.rmse)
    assert [step["readings"] for step in result.steps] == list(range(5, 65, 5))
    assert [agent.readings for agent in result.agents] == [12] * 5
    assert 0.09 * REGION_SIDE < np.linalg.norm(np.diff(tracks, axis=0), axis=2).max() <= 0.1 * REGION_SIDE
    assert tracks.min() >= 0
    assert (tracks <= np.array(load_terrain_field().region)[:, 1]).all()
    assert all(
        nx.is_biconnected(nx.from_numpy_array(cdist(positions, positions) <= 0.25 * REGION_SIDE))
        for positions in tracks
    )


def test_no_frames_are_delivered_out_of_range(monkeypatch):
    deliveries = set()
    deliver_frame = MemoryNetwork.deliver_frame

    def record_delivery(network, sender, receiver, frame):
        deliveries.add((len(network.counters[sender].sensed) - 1, sender, receiver))
        deliver_frame(network, sender, receiver, frame)

    monkeypatch.setattr(MemoryNetwork, "deliver_frame", record_delivery)
    tracks = run_exploration({"swarm.radius": 0.2, "explore.steps": 10}).arrays["tracks"]
    assert pdist(tracks[-1]).max() > 0.3 * REGION_SIDE
    distances = [np.linalg.norm(tracks[step, a] - tracks[step, b]) for step, a, b in deliveries]
    assert max(distances) <= 0.2 * REGION_SIDE


def test_bytes_per_step_are_constant():
    step_bytes = [
        step["broadcast_bytes"]
        for step in run_exploration({"swarm.topology": "ring", "explore.steps": 20}).steps
    ]
    assert max(step_bytes[10:]) < 1.02 * max(step_bytes[1:10])
    assert min(step_bytes[10:-1]) < 0.9 * step_bytes[5]  # γ is sent only when the readings have grown


@pytest.mark.parametrize("field", ["terrain", "sinc"])
def test_encoded_variances_reproduce_fmlm_map_in_few_bytes(field, monkeypatch):
    payloads, posteriors = [], []
    encode = LatticeCodec.encode
    monkeypatch.setattr(LatticeCodec, "encode", lambda *args: record_value(payloads, encode(*args)))
    monkeypatch.setattr(
        fits, "fmlm", lambda *args, **kwargs: record_value(posteriors, swarmsbl.fmlm(*args, **kwargs))
    )
    result = run_exploration(
        {"field.name": field, "basis.grid": 12, "explore.reach": 1e9, "explore.steps": 21}
    )
    assert max(map(len, payloads)) < 120  # for 145 bases
    points = result.arrays["tracks"].reshape(-1, 2)
    Phi = GridBasis(**result.steps[0]["basis"]).design(points)
    for step in (4, 9):
        mean, std = predict_at_step(result, step, points)
        assert np.sqrt(np.mean(((mean - Phi @ posteriors[step].weights) / std) ** 2)) < 0.02


def test_uncertainty_policy_spreads_robots_and_beats_random():
    overrides = {"field.name": "lab", "basis.grid": [12, 9], "explore.steps": 24, "swarm.topology": "ring"}
    uncertainty_result, random_result = (
        run_exploration(overrides),
        run_exploration(overrides | {"explore.policy": "random"}),
    )
    assert uncertainty_result.steps[16]["rmse"] < random_result.steps[-1]["rmse"]
    assert min(pdist(positions).min() for positions in uncertainty_result.arrays["tracks"][1:]) > 0.05


def test_target_uncertainty_stops_mission_only_after_initial_coverage():
    uncertainties = [step["uncertainty"] for step in run_exploration({"explore.steps": 25}).steps]
    target = 1.001 * min(uncertainties[:20])
    result = run_exploration({"explore.steps": 25, "explore.target": target})
    assert len(result.steps) <= 20
    assert result.steps[-1]["uncertainty"] < target
    assert_each_reading_summed_once(result)
    loose_target_result = run_exploration({"explore.steps": 25, "explore.target": 1e9})
    assert len(loose_target_result.steps) < 25
    assert loose_target_result.arrays["tracks"].max() > REGION_SIDE / 2


@pytest.mark.parametrize("protocol", ["average", "chebyshev", "push-sum"])
def test_every_protocol_gives_same_tracks_under_loss(protocol):
    overrides = {"swarm.radius": 0.15, "explore.steps": 4}
    result = run_exploration(overrides | {"consensus.protocol": protocol, "radio.loss": 0.1})
    assert_each_reading_summed_once(result, 1e-9)
    np.testing.assert_allclose(result.arrays["tracks"], run_exploration(overrides).arrays["tracks"])


@cache
def get_crash_free_tracks(**overrides):
    return run_exploration(overrides).arrays["tracks"]


@settings(max_examples=6)
@given(
    st.integers(0, 4), st.integers(0, 40), st.sampled_from(["geometric", "ring"]), st.sampled_from([0, 0.2])
)
def test_survivors_continue_tracks_after_crash(agent, crash_round, topology, loss):
    overrides = {"swarm.topology": topology, "swarm.radius": 0.15, "radio.loss": loss}
    result = run_exploration(overrides | {"radio.crash": [{"agent": agent, "round": crash_round}]})
    tracks = result.arrays["tracks"]
    assert (result.status, len(result.steps)) == ("degraded", 6)
    assert_each_reading_summed_once(result)
    assert np.nanmax(np.linalg.norm(np.diff(tracks, axis=0), axis=2)) <= 0.1 * REGION_SIDE
    alive_mask = np.isfinite(tracks[:, agent, 0])
    np.testing.assert_array_equal(tracks[alive_mask], get_crash_free_tracks(**overrides)[alive_mask])


def test_each_partition_of_split_swarm_finishes():
    result = run_exploration({"swarm.topology": "line", "radio.crash": [{"agent": 2, "round": 30}]})
    assert result.status == "failed"
    assert [part.contributors for part in result.parts] == [[0, 1], [3, 4]]
    assert all(part.check.sum_error < 1e-12 for part in result.parts)


@pytest.mark.parametrize("crash", [[], [{"agent": 0, "round": 12}]])
def test_process_and_memory_drivers_are_bit_identical(crash):
    overrides = {"swarm.agents": 4, "swarm.radius": 0.15, "radio.crash": crash}
    memory_result, process_result = run_exploration(overrides), run_exploration(overrides, in_memory=False)
    for name in ("tracks", "weights", "step_gamma"):
        np.testing.assert_array_equal(process_result.arrays[name], memory_result.arrays[name])
    assert crash or process_result.steps == memory_result.steps


def test_basis_is_selected_during_exploration():
    overrides = {"field.name": "sinc", "basis.grid": None, "explore.steps": 14, "explore.reach": 5.0}
    result = run_exploration(overrides | {"radio.crash": [{"agent": 1, "round": 100}]})
    assert result.status == "degraded"
    assert result.steps[0]["basis"]
    assert not result.steps[-2]["basis"]
    assert result.chosen["basis"]["levels"] > 1
    assert result.check.sum_error < 1e-12
    assert result.check.central_gap < 1e-6
    assert result.steps[-1]["nmse"] == pytest.approx(result.estimate.nmse)
    assert result.estimate.nmse < 0.15
    # The playback reconstructs each step's map.
    points, truth, _ = build_plan(result.settings).world.sample_validation_set()
    for step in (-2, -1):
        error = predict_at_step(result, step, points)[0] - truth
        assert np.sqrt(np.mean(error**2)) == pytest.approx(result.steps[step]["rmse"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"explore.policy": "rand"}, "Did you mean 'random'"),
        ({"explore.reach": 0}, "explore.reach"),
        ({"estimator.method": "r-ard"}, "cannot use 'r-ard'"),
        ({"basis.grid": None, "basis.width": 0.01}, "at most 4,096 bases"),
        ({"swarm.agents": 101}, "at most 100"),
        ({"swarm.agents": 100, "explore.steps": 10_000}, "fewer steps"),
    ],
)
def test_invalid_settings_are_rejected(overrides, message):
    with pytest.raises(swarmsbl.BadInput, match=message):
        run_exploration(overrides)


def test_playback_shows_map_of_each_step(tmp_path):
    overrides = {"explore.policy": "random"}
    result = run_exploration(overrides | {"radio.crash": [{"agent": 2, "round": 15}]})
    points = load_terrain_field().scale_to_region(np.random.default_rng(0).random((50, 2)))
    np.testing.assert_allclose(predict_at_step(result, -1, points)[0], result.predict(points)[0])
    mean, std = run_exploration(overrides | {"explore.steps": 1}).predict(points)
    first_mean = predict_at_step(result, 0, points)[0]
    assert (np.abs(first_mean - mean) < 0.05 * std).all()  # γ was quantized for transmission

    page = write_page(tmp_path, "", "", build_sections(result.answer, result)).read_text()
    mission = json.loads(re.search(r"const mission = (.*);", page)[1])
    assert [len(panel["images"]) for panel in mission["panels"]] == [6, 6]
    assert [len(track) == 6 for track in mission["tracks"]] == [True, True, False, True, True]
    assert 'type="range"' in page
    assert (tmp_path / "figures/error-by-bytes.png").exists()


def test_coarse_first_sum_is_refined_before_planning():
    for seed in range(4):  # with seed 1, the first ten readings appear nearly noiseless
        result = swarmsbl.run("explore", {"seed": seed, "explore.steps": 2}, in_memory=True)
        assert result.status == "ok"
        assert result.check.map_gap < 0.1


@pytest.mark.parametrize(("seed", "max_step_length"), [(63, None), (125, None), (1, 1e9), (3, 1e9)])
def test_planning_succeeds_with_apparently_noiseless_first_readings(seed, max_step_length):
    overrides = {"seed": seed, "field.name": "sinc", "explore.steps": 4, "explore.reach": max_step_length}
    assert swarmsbl.run("explore", overrides, in_memory=True).status == "ok"


def test_underestimated_noise_std_keeps_error_below_flat_map():
    overrides = {
        "explore.steps": 15,
        "explore.reach": 1e9,
        "basis.grid": 7,
        "basis.width": 9,
        "swarm.agents": 4,
    }
    estimate = run_exploration(overrides | {"estimator.noise_std": 1}).estimate
    assert estimate.nmse < estimate.flat_nmse


def test_noise_is_reestimated_after_10_percent_more_readings_and_at_end():
    noise_stds = [
        step["noise_std"] for step in run_exploration({"explore.steps": 16, "basis.width": 5}).steps
    ]
    assert (np.flatnonzero(np.diff(noise_stds) == 0) + 2).tolist() == [12, 14]
