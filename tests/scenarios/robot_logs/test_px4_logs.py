"""Tests of the topics, frames and losses of PX4 logs."""

import numpy as np
import pytest
from log_writers import encode_ulog_message, write_ulog

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables import limits
from swarmsbl.scenarios.tables.options import LogOptions
from swarmsbl.scenarios.tables.readers.survey import read_survey

STEPS = np.arange(20.0)
TIMESTAMPS = 5e6 + 1e6 * STEPS
VALUES = 20 + np.sin(STEPS)
TOPICS = {
    "vehicle_local_position": {"timestamp": TIMESTAMPS, "x": STEPS**2, "y": STEPS, "xy_valid": STEPS > 1},
    "sensor_mag": {"timestamp": TIMESTAMPS, "field": np.outer(VALUES, [0, 3, 4.0])},
    ("sensor_mag", 1): {"timestamp": TIMESTAMPS, "field": np.outer(VALUES, [1, 2, 3.0])},
}


def test_local_position_is_east_and_north_also_in_rerun(tmp_path):
    file = write_ulog(tmp_path / "log.ulg", TOPICS)
    survey = read_survey([file], ["sensor_mag.field[1]", "sensor_mag.field[2]"])
    assert np.array_equal(survey.points, np.column_stack([STEPS, STEPS**2])[2:])
    np.testing.assert_allclose(survey.values, 5 * VALUES[2:])
    assert survey.input_report.time_format.format_time(survey.times[0]) == "7 s"
    roles = survey.input_report.columns
    assert np.array_equal(read_survey([file], roles.value, roles.x, roles.y).points, survey.points)


@pytest.mark.parametrize(("topic", "factor"), [("sensor_mag", 3), ("sensor_mag_0", 3), ("sensor_mag_1", 2)])
def test_instance_is_selected_by_suffix(tmp_path, topic, factor):
    survey = read_survey([write_ulog(tmp_path / "log.ulg", TOPICS)], [f"{topic}.field[1]"])
    assert np.array_equal(survey.values, factor * VALUES[2:])


def test_unsorted_gps_is_interpolated_across_antimeridian_at_sample_time(tmp_path):
    order = np.random.default_rng(0).permutation(20)
    longitudes_e7 = (1_799_999_050 + 100 * STEPS + 18e8) % 36e8 - 18e8
    gps = {"timestamp": TIMESTAMPS, "lon": longitudes_e7.astype("i4"), "lat": np.full(20, -17e7, "i4")}
    gps["fix_type"] = np.where(STEPS < 18, 3, 1).astype("u1")
    baro = {
        "timestamp": TIMESTAMPS + 9e5,
        "timestamp_sample": (TIMESTAMPS + 6e5).astype("u8"),
        "pressure": VALUES,
    }
    topics = TOPICS | {"sensor_gps": {name: values[order] for name, values in gps.items()}, "baro": baro}
    survey = read_survey(
        [write_ulog(tmp_path / "log.ulg", topics)], ["baro"], log_options=LogOptions("sensor_gps")
    )
    longitudes = survey.projection.from_plane(survey.points)[:, 0] % 360
    np.testing.assert_allclose(longitudes, 179.999905 + 1e-5 * (STEPS[:17] + 0.6), atol=1e-9, rtol=0)
    assert survey.input_report.set_aside[0].lines == [18, 19, 20]


def test_log_without_any_fix_names_its_topic(tmp_path):
    position = TOPICS["vehicle_local_position"] | {"xy_valid": STEPS < 0}
    with pytest.raises(BadInput, match="as vehicle_local_position has no valid fix"):
        read_survey(
            [write_ulog(tmp_path / "log.ulg", TOPICS | {"vehicle_local_position": position})],
            ["sensor_mag.field[1]"],
        )


@pytest.mark.parametrize(
    ("tail", "note"),
    [
        (encode_ulog_message("O", b"\xfa\0"), "dropped messages 1 time(s), for 0.25 s"),
        (encode_ulog_message("D", b"\x63\0unknown id"), "corrupt in parts"),
        (encode_ulog_message("D", b"\0") + bytes(40), "its last 40 bytes could not be read"),
        (encode_ulog_message("D", bytes(30))[:-1], "truncated"),
        (b"\x1e", "truncated"),
    ],
)
def test_losses_are_reported(tmp_path, capsys, tail, note):
    file = write_ulog(tmp_path / "log.ulg", TOPICS)
    file.write_bytes(file.read_bytes() + tail)
    (actual_note,) = read_survey([file], ["sensor_mag.field[1]"]).input_report.notes
    assert note in actual_note
    assert capsys.readouterr().out == ""


def test_oversized_logs_are_rejected(tmp_path, monkeypatch):
    file = write_ulog(tmp_path / "log.ulg", TOPICS)
    formats = b"".join(encode_ulog_message("F", text) for text in (b"a:b[60000] b;", b"b:float[60000] x;"))
    file.write_bytes(file.read_bytes()[:16] + formats)
    with pytest.raises(BadInput, match="3,600,000,000 fields in one message"):
        read_survey([file], [])
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 20)
    with pytest.raises(BadInput, match="bytes, but the limit is 20"):
        read_survey([file], [])
