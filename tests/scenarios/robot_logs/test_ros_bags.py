"""Tests of the topics, fields, positions and losses of ROS bags."""

import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from log_writers import write_bag
from rosbags import typesys
from rosbags.interfaces import MessageDefinition, MessageDefinitionFormat, Nodetype

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables import limits
from swarmsbl.scenarios.tables.options import LogOptions, TimeOptions
from swarmsbl.scenarios.tables.readers.survey import read_survey
from swarmsbl.scenarios.tables.robot_logs.ros_types import MessageType

STEPS = np.arange(20.0)
TIMES = 1.7e9 + STEPS
VALUES = 20 + np.sin(STEPS)
WATER = ("sensor_msgs/msg/Temperature", TIMES, {"temperature": VALUES})
FIX_FIELDS = {"longitude": 8 + STEPS / 1e4, "latitude": 47 + STEPS**2 / 1e5}
FIX = ("sensor_msgs/msg/NavSatFix", TIMES, FIX_FIELDS)
ODOMETRY = ("nav_msgs/msg/Odometry", TIMES, {"pose.pose.position.x": STEPS, "pose.pose.position.y": STEPS**2})


def list_rejections(survey):
    return [(entry.reason.name, entry.lines) for entry in survey.input_report.set_aside]


def edit_database(bag, statement, *parameters):
    with closing(sqlite3.connect(next(bag.glob("*.db3")), autocommit=True)) as database:
        database.execute(statement, parameters)


@pytest.mark.parametrize(
    ("type_name", "prefix"),
    [
        ("nav_msgs/msg/Odometry", "pose.pose.position"),
        ("geometry_msgs/msg/PoseWithCovarianceStamped", "pose.pose.position"),
        ("geometry_msgs/msg/PoseStamped", "pose.position"),
        ("geometry_msgs/msg/Pose", "position"),
        ("geometry_msgs/msg/PointStamped", "point"),
        ("geometry_msgs/msg/TransformStamped", "transform.translation"),
    ],
)
def test_pose_types_give_positions(tmp_path, type_name, prefix):
    pose = (type_name, TIMES, {f"{prefix}.x": STEPS, f"{prefix}.y": STEPS**2})
    survey = read_survey(
        [write_bag(tmp_path / "bag", {"/water": WATER, "/pose": pose})], ["/water.temperature"]
    )
    assert np.array_equal(survey.points, np.column_stack([STEPS, STEPS**2]))
    assert np.array_equal(survey.values, VALUES)


def test_readings_without_nearby_fix_are_counted(tmp_path):
    fields = FIX_FIELDS | {"status.status": np.where((STEPS >= 4) & (STEPS < 9), -1, 0), "altitude": VALUES}
    fields["latitude"] = np.select([STEPS == 12, STEPS == 15], [np.nan, 0], fields["latitude"])
    fields["longitude"] = np.where(STEPS == 15, 0, fields["longitude"])
    bag = write_bag(tmp_path / "bag", {"/water": WATER, "/fix": (FIX[0], TIMES, fields)})
    survey = read_survey([bag], ["/water.temperature"])
    assert list_rejections(survey) == [("NO_NEARBY_FIX", [5, 6, 7, 8, 9])]
    assert "/fix or in a gap of over 3.5 s" in str(survey.input_report.set_aside[0])
    assert survey.input_report.lost_reading_count == 5
    assert np.abs(survey.points).max() < 500
    assert not list_rejections(read_survey([bag], ["/water.temperature"], log_options=LogOptions(None, 6)))
    assert list_rejections(read_survey([bag], ["/fix.altitude"])) == [("NO_GPS_FIX", [5, 6, 7, 8, 9, 13, 16])]


def test_candidates_are_listed(tmp_path):
    topics = {"/a/water": WATER, "/b/water": WATER, "/fix": FIX, "/odom": ODOMETRY, "/goal_pose": ODOMETRY}
    bag = write_bag(tmp_path / "bag", topics)
    for value, position_topic, message in [
        ([], None, "--value. The candidates are: /a/water.temperature, /a/water.variance, /b/water."),
        (["water.temperature"], None, "'water' could be /a/water, /b/water."),
        (["variance"], None, "could be /a/water.variance, /b/water.variance."),
        (["/a/watr.temperature"], None, "Did you mean '/a/water'?"),
        (["/a/water.salinity"], None, "candidates are: /a/water.temperature, /a/water.variance."),
        (["/odom.twist.twist.linear"], None, "candidates are: /odom.twist.twist.linear.x, "),
        (["altitude"], None, "--position-topic: /fix (20 messages, degrees), /odom (20 messages, local)."),
        (["altitude"], "/a/water", "/a/water does not have the robot's GPS position"),
    ]:
        with pytest.raises(BadInput, match=re.escape(message)):
            read_survey([bag], value, log_options=LogOptions(position_topic))
    survey = read_survey([bag], ["/a/water.temperature"], log_options=LogOptions("goal_pose"))
    assert survey.points[-1].tolist() == [19, 361]
    with pytest.raises(BadInput, match="its positions are x and y, but 'lon' and 'lat' are expected"):
        read_survey([bag], ["/a/water.temperature"], "lon", "lat", log_options=LogOptions("odom"))


@pytest.mark.parametrize("storage", ["mcap", "ros1"])
def test_custom_type_with_arrays_gives_vector_length_std_and_z(tmp_path, storage):
    definitions = {
        "lab/msg/Axes": "float64[3] from\nfloat32[] spectrum",
        "lab/msg/Probe": "string label\nlab/Axes axes\nfloat64 sigma\nfloat64 e\nfloat64 n\nint8 rover",
    }
    fields = {"axes.from_": np.outer(VALUES, [3, 0, 4.0]), "sigma": 1 + STEPS, "e": STEPS, "n": -STEPS}
    fields |= {
        "axes.spectrum": [np.arange(k % 19, dtype="f4") + k for k in range(1, 21)],
        "rover": [1, 2] * 10,
    }
    depth = ("std_msgs/msg/Float64", TIMES[0] + np.arange(-0.5, 20), {"data": 2 * np.arange(-0.5, 20)})
    topics = {"/probe": ("lab/msg/Probe", TIMES, fields), "/depth": depth}
    bag = write_bag(tmp_path / ("log.bag" if storage == "ros1" else "log"), topics, storage, definitions)
    xy = "/probe.e", "/probe.n"
    survey = read_survey([bag], [f"/probe.axes.from[{k}]" for k in range(3)], *xy, z="/depth", std="sigma")
    np.testing.assert_allclose(survey.values, 5 * VALUES)
    np.testing.assert_allclose(survey.coordinates, np.outer(STEPS, [1, -1, 2]))
    assert np.array_equal(survey.std, 1 + STEPS)
    survey = read_survey([bag], ["/probe.axes.spectrum[1]"], *xy, robot="/probe.rover")
    assert list_rejections(survey) == [("MISSING", [1, 19, 20])]
    assert (survey.values.tolist(), survey.tracks.robot_count) == (list(range(3, 20)), 2)
    with pytest.raises(BadInput, match="--robot needs all fields in one topic"):
        read_survey([bag], ["/depth"], *xy, robot="/probe.rover")


def test_unsynchronized_stamps_are_reported_and_can_be_selected(tmp_path):
    water = (WATER[0], TIMES + 12, {"header.stamp": TIMES, "temperature": VALUES})
    bag = write_bag(tmp_path / "bag", {"/water": water, "/odom": ODOMETRY})
    survey = read_survey([bag], ["/water.temperature"])
    assert survey.points[:, 0].tolist() == list(range(12, 20))
    assert "header.stamp of /water is over 10 s" in survey.input_report.notes[0]
    survey = read_survey([bag], ["/water.temperature"], time_options=TimeOptions("header.stamp"))
    assert np.array_equal(survey.points[:, 0], STEPS)
    assert np.array_equal(survey.times, TIMES)


def test_corrupt_infinite_and_missing_messages_are_counted(tmp_path):
    water = (
        WATER[0],
        TIMES,
        {"temperature": np.where(STEPS == 6, np.inf, VALUES), "raw": {2: b"\0\1\0\0cut"}},
    )
    topics = {"/water": water, "/fix": (FIX[0], TIMES, FIX_FIELDS | {"raw": {9: b"?"}})}
    bag = write_bag(tmp_path / "bag", topics, "sqlite3")
    edit_database(bag, "DELETE FROM messages WHERE topic_id = 1 AND timestamp = ?", int(TIMES[-1]) * 10**9)
    next(bag.glob("*.db3")).with_suffix(".db3-wal").write_text("pages")
    survey = read_survey([bag], ["/water.temperature"])
    assert list_rejections(survey) == [("CORRUPT", [3]), ("MISSING", [7])]
    notes = " ".join(survey.input_report.notes)
    assert "1 of the 20 messages of /fix are corrupt" in notes
    assert "1 of the 20 messages that the bag's index lists for /water are missing" in notes
    assert "-wal were not read" in notes


def test_bag_without_definitions_uses_standard_types(tmp_path):
    topics = {"/water": WATER, "/fix": FIX, "/custom": ("lab/msg/Custom", TIMES, {})}
    bag = write_bag(tmp_path / "bag", topics, "sqlite3", {"lab/msg/Custom": "float64 level"})
    edit_database(bag, "DELETE FROM message_definitions")
    edit_database(bag, "UPDATE topics SET type_description_hash = 'RIHS01_other'")  # unlike the metadata's
    assert np.array_equal(read_survey([bag], ["/water.temperature"]).values, VALUES)
    with pytest.raises(BadInput, match="no definition of lab/msg/Custom"):
        read_survey([bag], ["/custom.level"])


def test_empty_and_oversized_bags_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="the ROS bag holds no data"):
        read_survey([write_bag(tmp_path / "empty", {"/water": (WATER[0], TIMES[:0], {})})], ["/water"])
    monkeypatch.setattr(limits, "MAX_ROW_COUNT", 19)
    with pytest.raises(BadInput, match="20 messages in one topic, but the limit is 19"):
        read_survey([write_bag(tmp_path / "bag", {"/water": WATER, "/fix": FIX})], ["/water.temperature"])


def test_local_positions_of_several_logs_get_note(tmp_path):
    bags = [write_bag(tmp_path / name, {"/water": WATER, "/odom": ODOMETRY}) for name in "ab"]
    assert "share one origin" in read_survey(bags, ["/water.temperature"]).input_report.notes[0]


def test_idl_definition_gives_fields():
    text = "module lab { module msg { struct Probe { double level; sequence<float> bands; }; }; };"
    definition = MessageDefinition(MessageDefinitionFormat.IDL, f"{'=' * 80}\nIDL: lab/msg/Probe\n{text}")
    message_type = MessageType("lab/msg/Probe", definition, is_ros1=False)
    data = b"\0\1\0\0" + np.float64(2.5).tobytes() + np.uint32(1).tobytes() + np.float32(7).tobytes()
    assert message_type.fields == ["level", "bands[N]"]
    assert message_type.build_decoder(["level", "bands[0]"])(data) == [2.5, 7]


@pytest.mark.parametrize(
    "field",
    [
        ("x = print()", (Nodetype.BASE, ("float64", 0))),
        ("x", (Nodetype.BASE, ("float64 = print()", 0))),
        ("x", (Nodetype.ARRAY, ((Nodetype.BASE, ("float64", 0)), "print()"))),
    ],
)
def test_source_code_that_passes_parser_is_rejected(monkeypatch, field):
    monkeypatch.setattr(typesys, "get_types_from_msg", lambda *_: {"lab/msg/Probe": ([], [field])})
    with pytest.raises(ValueError, match=r"not a valid name|not an integer"):
        MessageType("lab/msg/Probe", MessageDefinition(MessageDefinitionFormat.MSG, "text"), is_ros1=False)


@pytest.mark.parametrize(
    "text", ["float64 x; print()", "std_msgs/Empty[999999999] items", "lab/Probe parent"]
)
def test_invalid_definition_affects_only_its_topic(tmp_path, capsys, text):
    topics = {"/water": WATER, "/fix": FIX, "/probe": ("lab/msg/Probe", TIMES, {})}
    bag = write_bag(tmp_path / "bag", topics, "sqlite3", {"lab/msg/Probe": "float64 x"})
    edit_database(bag, "UPDATE message_definitions SET encoded_message_definition = ? WHERE id = 3", text)
    assert len(read_survey([bag], ["/water.temperature"]).values) == 20
    with pytest.raises(BadInput, match="the messages of /probe cannot be decoded"):
        read_survey([bag], ["/probe.x"])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("package", "ticks_per_second", "latency_s"), [("lab", 1, 0), ("lab", 1e9, 0), ("px4_msgs", 1e6, 0.5)]
)
def test_timestamp_is_in_microseconds_only_in_px4_types(tmp_path, package, ticks_per_second, latency_s):
    type_name = f"{package}/msg/Sample"
    fields = FIX_FIELDS | {"timestamp": (TIMES - 0.5) * ticks_per_second, "depth": VALUES}
    fields = {name: fields[name] for name in ("timestamp", "longitude", "latitude", "depth")}
    definitions = {type_name: "\n".join(f"float64 {name}" for name in fields)}
    bag = write_bag(tmp_path / "bag", {"/sample": (type_name, TIMES, fields)}, definitions=definitions)
    np.testing.assert_allclose(read_survey([bag], ["depth"]).times, TIMES - latency_s, rtol=0, atol=1e-5)
