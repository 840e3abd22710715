"""Every reader of text gives the same result in each supported encoding."""

import random

import numpy as np
import pytest

from swarmsbl.scenarios.files import decode_text
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.tables.options import TableOptions, TimeOptions
from swarmsbl.scenarios.tables.projection import Projection
from swarmsbl.scenarios.tables.readers.logs.parser import LogParser, ParserSettings
from swarmsbl.scenarios.tables.readers.survey import read_survey
from swarmsbl.scenarios.tables.row_report import ColumnRoles

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_short_texts_round_trip(encoding):
    generator = random.Random(0)
    characters = "x,1 \n\x01(°µ±³€“" + ("" if encoding == "cp1252" else "Δ温Ã©−")
    for length in [*range(40)] * 10:
        text = "".join(generator.choices(characters, k=length))
        assert decode_text(text.encode(encoding)) == text


def test_bytes_that_windows_1252_lacks_are_decoded():
    assert decode_text(b"1,\x81\xb0") == "1,\x81°"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_units_in_header_are_recognised(tmp_path, encoding):
    file = tmp_path / "log.csv"
    file.write_bytes("time (µs),x (°),y (°),Größe\n0,8,47,1\n2500000,8,47.001,2\n".encode(encoding))
    survey = read_survey([file], ["Größe"])
    assert survey.times.tolist() == [0, 2.5]
    assert np.ptp(survey.points[:, 1]) == pytest.approx(111.2, abs=0.1)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_scenario_file_is_decoded(tmp_path, encoding):
    (tmp_path / "run.toml").write_bytes("seed = 7  # 20 °C\r\n[field]\r\n".encode(encoding))
    assert load_scenario(tmp_path / "run.toml").seed == 7


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_corrupt_byte_in_followed_log_does_not_change_header(tmp_path, encoding):
    lines = "time (µs),x,y,Größe\n0,1,2,3\n1500000,2,3,5\n".encode(encoding).splitlines(keepends=True)
    lines.append(b"3000000,3,\xff,6\n")
    settings = ParserSettings(ColumnRoles(value="Größe"), Projection(), TableOptions(), TimeOptions())
    parser = LogParser(tmp_path, settings)
    assert parser.read_head(lines, [])
    rows = list(parser.parse_lines(list(enumerate(lines, 1))[1:]))
    assert [(row.time, row.reason) for row in rows] == [(0, ""), (1.5, ""), (None, "a garbled line")]


def test_invalid_byte_does_not_join_byte_order_mark_to_first_name(tmp_path):
    file = tmp_path / "log.csv"
    file.write_bytes("time,x (°),y (°),v,note\n0,8,47,1,a\n2,8,47.001,2,".encode("utf-8-sig") + b"\xff\n")
    survey = read_survey([file], ["v"])
    assert survey.times.tolist() == [0, 2]
    assert np.ptp(survey.points[:, 1]) == pytest.approx(111.2, abs=0.1)
