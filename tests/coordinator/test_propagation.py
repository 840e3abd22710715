"""Tests of `radio.propagation`: ranges, shadowing, distant interference and moving robots."""

import re

import networkx as nx
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import ndtr

import swarmsbl
from swarmsbl.protocols.channel.collisions import CollisionModel
from swarmsbl.protocols.channel.mac import Tdma
from swarmsbl.protocols.channel.propagation import Propagation
from swarmsbl.protocols.link.presets import resolve_preset
from swarmsbl.protocols.link.settings import RadioSettings
from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

PROPAGATION = {"radio.propagation": "log-distance", "radio.preset": "802.15.4", "field.validation": 5}
SINC = PROPAGATION | {"basis.grid": [3, 3], "basis.width": 6, "swarm.topology": "line"}
RANGE_M = 66.94  # 0 dBm, 40.23 dB at 1 m, an exponent of 3 and −95 dBm


def plan_line(agent_count, area_m, overrides=()):
    """Return the plan of `agent_count` agents evenly spaced over `area_m`."""
    settings = SINC | {"swarm.agents": agent_count, "radio.area_m": area_m} | dict(overrides)
    return build_plan(load_scenario("sinc", settings))


@pytest.mark.parametrize(("preset", "range_m"), [("802.15.4", 67), ("lora-sf7", 2920), ("lora-sf12", 6470)])
def test_link_ends_at_reference_range(preset, range_m):
    assert plan_line(2, 0.998 * range_m, {"radio.preset": preset}).topology.tells == ((1,), (0,))
    with pytest.raises(BadInput, match=r"not connected.*0; 1.*radio\.area_m"):
        plan_line(2, 1.002 * range_m, {"radio.preset": preset})


def test_disconnected_swarm_error_gives_minimum_tx_power():
    overrides = {"swarm.topology": "random", "radio.shadowing_db": 4, "radio.path_loss_exponent": 3.5}
    with pytest.raises(BadInput) as error:
        plan_line(8, 500, overrides)
    tx_power_dbm = float(re.search(r"tx_power_dbm to (\S+)\.$", str(error.value))[1])
    plan_line(8, 500, overrides | {"radio.tx_power_dbm": tx_power_dbm})
    with pytest.raises(BadInput, match="not connected"):
        plan_line(8, 500, overrides | {"radio.tx_power_dbm": tx_power_dbm - 0.1})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"radio.propagation": None}, "area_m applies only with radio.propagation"),
        ({"swarm.radius": 0.3}, "swarm.radius does not apply"),
        ({"radio.tx_power_dbm": -60}, "at least -54"),
    ],
)
def test_conflicting_keys_are_rejected(overrides, message):
    with pytest.raises(BadInput, match=message):
        plan_line(2, 10, overrides)


def test_shadowing_is_symmetric_seeded_and_log_normal():
    """Two clusters are 3 dB short of a link, so a pair has one with a probability of Φ(−3 / 4)."""
    positions = np.repeat([[0, 0], [RANGE_M * 10**0.1, 0]], 60, axis=0)
    radio = RadioSettings(**resolve_preset("802.15.4", {"shadowing_db": 4}))
    first, repeated, other = (
        np.array([propagation.compute_in_range_mask(sender, positions) for sender in range(120)])
        for propagation in (Propagation(radio, seed, positions) for seed in (0, 0, 1))
    )
    assert first[:60, 60:].mean() == pytest.approx(ndtr(-3 / 4), abs=0.02)
    assert (first == first.T).all()
    assert (first == repeated).all()
    assert (first != other).any()


def test_separate_channel_has_delivery_of_full_frame():
    """At 0.6 dB above the sensitivity the SNR is 1 dB, where 98.6% of full frames arrive."""
    plan = plan_line(2, RANGE_M * 10**-0.02, {"radio.access": "separate"})
    assert plan.build_endpoint_settings()[0].get_arrival_probability(1) == pytest.approx(0.986, abs=1e-3)


def test_station_beyond_neighbours_interferes_and_gets_another_slot():
    """On a line with hops of 66 m, agent 3 is out of range of agent 1, but cuts its SINR from 0.6 to 0 dB."""
    plan = plan_line(7, 6 * 66, {"radio.access": "tdma"})
    propagation, radio = plan.build_propagation(), plan.scenario.radio
    model, airtime_s, delivery_count = CollisionModel(7, radio, 0), radio.compute_airtime_s(116), 0
    for model.now in range(1000):
        frames = [
            model.begin_frame(sender, receivers, airtime_s, snrs)
            for sender in (0, 3)
            for receivers, snrs in [propagation.get_signal(sender, 0)]
        ]
        delivery_count += 1 not in model.end_frame(frames[0])
    assert 1 not in plan.topology.tells[3]
    assert delivery_count / 1000 == pytest.approx(0.842, abs=0.04)
    colours = Tdma(model, radio, 0, plan.build_endpoint_settings(), propagation.find_interferers()).colours
    assert all(len(set(colours[index : index + 4])) == 4 for index in range(4))


@pytest.mark.parametrize(("distance_m", "expected"), [(110, {2}), (130, set())])
def test_wifi_sender_that_prevents_lock_on_is_an_interferer(distance_m, expected):
    """The SINR of the link of 83 m is 3.0 or 4.9 dB. Neither corrupts a bit, but locking on needs 4 dB."""
    positions = np.array([[0, 0], [83, 0], [-distance_m, 0]])
    assert (
        Propagation(RadioSettings(**resolve_preset("wifi", {})), 0, positions).find_interferers()[0]
        == expected
    )


@pytest.mark.parametrize("access", ["separate", "csma", "aloha", "tdma"])
def test_weak_links_lose_frames_but_preserve_the_sum(access):
    overrides = {"swarm.agents": 5, "radio.area_m": 4 * 66.9, "radio.access": access, "basis.grid": [5, 5]}
    result = swarmsbl.run("sinc", SINC | overrides, in_memory=True)
    assert (result.status, result.check.disagreement) == ("ok", 0)
    assert result.check.sum_error < 1e-4
    assert result.load.packets_lost > 0


def test_exploring_robots_stay_connected_under_shadowing():
    overrides = {"swarm.agents": 3, "explore.steps": 5, "basis.grid": [3, 3], "radio.area_m": 600}
    settings = PROPAGATION | overrides | {"radio.shadowing_db": 4}
    result = swarmsbl.run("explore", settings, in_memory=True)
    link_ranges = build_plan(load_scenario("explore", settings)).build_propagation().link_ranges
    range_ratios = [cdist(positions, positions) / link_ranges for positions in result.arrays["tracks"]]
    assert (result.status, result.check.disagreement) == ("ok", 0)
    assert all(nx.is_connected(nx.Graph(ratios <= 1)) for ratios in range_ratios)
    assert np.max(range_ratios) > 0.9


def test_patrol_links_follow_tracks_in_kilometres():
    overrides = {"radio.preset": "lora-sf12", "swarm.agents": 4, "patrol.steps": 30}
    plan = build_plan(load_scenario("patrol", PROPAGATION | overrides))
    propagation, tracks = plan.build_propagation(), plan.world.tracks
    expected = np.linalg.norm(tracks - tracks[:, :1], axis=2) < 6.474
    assert 0 < expected[:, 1:].mean() < 1
    assert (plan.world.shares[0].in_range == expected).all()
    for step, is_in_range in enumerate([*expected, np.ones(4)]):
        receivers = propagation.get_signal(0, 60 * step).receivers
        assert list(receivers) == np.flatnonzero(is_in_range)[1:].tolist()
