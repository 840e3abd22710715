"""Tests of each radio's reception rule, through the collision model."""

import pytest

from swarmsbl.protocols.channel.collisions import CollisionModel
from swarmsbl.protocols.channel.reception import compute_oqpsk_ber, get_reception_rule
from swarmsbl.protocols.link.presets import resolve_preset
from swarmsbl.protocols.link.settings import RadioSettings

RECEIVER_COUNT = 2000
BYTE_S = 32e-6  # on 802.15.4


def measure_deliveries(preset, *frames):
    """Return the fraction of receivers that decode each of `frames`: (start, airtime, power in dB) tuples."""
    model = CollisionModel(RECEIVER_COUNT + len(frames), RadioSettings(**resolve_preset(preset, {})), 0)
    receivers, transmissions = range(RECEIVER_COUNT), []
    for index, (model.now, airtime_s, power_db) in enumerate(frames):
        snrs = dict.fromkeys(receivers, 10 ** (power_db / 10))
        transmissions.append(model.begin_frame(RECEIVER_COUNT + index, receivers, airtime_s, snrs))
    return [1 - len(model.end_frame(frame)) / RECEIVER_COUNT for frame in transmissions]


@pytest.mark.parametrize(
    ("sinr_db", "expected_ber", "expected_deliveries"),
    [
        (-3, 1.642e-2, {26: 0.032, 133: 0.000}),
        (-2, 5.197e-3, {26: 0.338, 133: 0.004}),
        (-1, 1.149e-3, {26: 0.787, 133: 0.294}),
        (0, 1.615e-4, {26: 0.967, 133: 0.842}),
        (1, 1.291e-5, {26: 0.997, 133: 0.986}),
        (2, 5.131e-7, {26: 0.9999, 133: 0.9995}),
    ],
)
def test_oqpsk_delivery_matches_reference_table(sinr_db, expected_ber, expected_deliveries):
    sinr, rule = 10 ** (sinr_db / 10), get_reception_rule(RadioSettings(**resolve_preset("802.15.4", {})))
    assert compute_oqpsk_ber(sinr) == pytest.approx(expected_ber, rel=5e-4)
    for byte_count, expected in expected_deliveries.items():
        airtime_s = byte_count * BYTE_S
        probability = rule.compute_success_probability(sinr, airtime_s, 8 * byte_count)
        assert probability == pytest.approx(expected, abs=6e-4)
        assert measure_deliveries("802.15.4", (0, airtime_s, sinr_db)) == pytest.approx([expected], abs=0.03)
        deliveries = measure_deliveries("802.15.4", (0, airtime_s, 60 + sinr_db), (0, airtime_s, 60))
        assert deliveries == pytest.approx([expected, 0], abs=0.03)


def test_oqpsk_delivery_multiplies_over_intervals_of_interference():
    """Two frames 2 dB stronger, in turn, each cover 26 bytes of the first."""
    frames = (0, 133 * BYTE_S, 60), (10 * BYTE_S, 26 * BYTE_S, 62), (107 * BYTE_S, 133 * BYTE_S, 62)
    assert measure_deliveries("802.15.4", *frames) == pytest.approx([0.338**2, 0, 0], abs=0.03)


@pytest.mark.parametrize(("first_db", "expected"), [(-5.1, 1), (-4.9, 0)])
def test_oqpsk_receiver_locks_on_above_minus_5_db(first_db, expected):
    assert measure_deliveries("802.15.4", (0, 0.004, first_db), (0.001, 0.004, 30))[1] == expected


@pytest.mark.parametrize(
    ("other_frames", "expected"),
    [
        ([(0.76, 1, 20)], [1, 1]),
        ([(0.74, 1, 20)], [0, 0]),
        ([(0, 1, 26.1)], [0, 1]),
        ([(0, 1, 25.9)], [0, 0]),
        ([(0, 1, 12), (0, 1, 12)], [0, 0, 0]),
        ([(0, 1, 10), (0, 1, 10)], [1, 0, 0]),
    ],
)
def test_lora_frame_needs_6_db_more_energy_than_its_interference(other_frames, expected):
    assert measure_deliveries("lora-sf7", (0, 1, 20), *other_frames) == expected


@pytest.mark.parametrize(
    ("second_start_s", "second_db", "expected"),
    [(0, 60, [0, 0]), (0, 64.1, [0, 1]), (0, 55.9, [1, 0]), (20e-6, 60, [1, 0]), (20e-6, 70, [0, 0])],
)
def test_wifi_receiver_keeps_the_first_detected_preamble(second_start_s, second_db, expected):
    assert measure_deliveries("wifi", (0, 0.01, 60), (second_start_s, 0.01, second_db)) == expected


@pytest.mark.parametrize("preset", ["802.15.4", "lora-sf7", "wifi"])
def test_transmitting_radio_receives_nothing(preset):
    model = CollisionModel(2, RadioSettings(**resolve_preset(preset, {})), 0)
    first = model.begin_frame(0, [1], 1)
    model.now = 0.99
    second = model.begin_frame(1, [0], 1)
    assert (model.end_frame(first), model.end_frame(second)) == ({1}, {0})
