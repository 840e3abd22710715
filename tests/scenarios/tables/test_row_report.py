"""Tests that every row is either used or rejected for the correct reason."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_readers import read_points

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.inference.sentinels import detect_sentinels
from swarmsbl.scenarios.tables.inference.summary_rows import find_summary_rows
from swarmsbl.scenarios.tables.options import TableOptions
from swarmsbl.scenarios.tables.readers.samples import read_samples
from swarmsbl.scenarios.tables.readers.survey import read_survey
from swarmsbl.scenarios.tables.row_report import RejectionReason


def generate_readings(row_count=40, seed=0, mean=20):
    """Return `row_count` random (x, y, value) rows with two decimals, and values within 3 of `mean`."""
    rng = np.random.default_rng(seed)
    return np.column_stack(
        [rng.uniform(0, 100, (row_count, 2)), rng.uniform(mean - 3, mean + 3, row_count)]
    ).round(2)


def format_lines(rows, label=None):
    """Return `rows` as CSV lines with two decimals, each starting with `label` unless that is None."""
    return [",".join([label] * (label is not None) + [f"{cell:.2f}" for cell in row]) for row in rows]


def write_and_read_survey(write_file, rows, header="x,y,v", final_newline="\n", **options):
    """Write `header` and `rows` to a file, and return its survey and its rejected line numbers by reason."""
    survey = read_survey(
        [write_file("\n".join([header, *rows]) + final_newline)], ["v"], options=TableOptions(**options)
    )
    return survey, {entry.reason: entry.lines for entry in survey.input_report.set_aside}


REASON_BY_IRREGULAR_LINE = {
    "a,1.5,2.5,NA": RejectionReason.MISSING,
    "a,,2.5,20": RejectionReason.MISSING,
    ",1.5,2.5,20": RejectionReason.MISSING,
    "a,1.5,2.5,-9999": RejectionReason.SENTINEL,
    "# a,1.5,2.5,20": RejectionReason.COMMENT,
    "robot,x,y,v": RejectionReason.REPEATED_HEADER,
    "battery changed": RejectionReason.ANNOTATION,
    "# a remark": None,
    "": None,
    ",,,": None,
}


@given(
    st.integers(0, 999),
    st.lists(st.tuples(st.integers(1, 40), st.sampled_from(list(REASON_BY_IRREGULAR_LINE))), max_size=8),
)
def test_rows_read_equal_rows_used_plus_rows_rejected(write_file, seed, insertions):
    valid_rows = generate_readings(seed=seed)
    rows = format_lines(valid_rows, "a")
    for index, irregular_line in insertions:
        rows.insert(index, irregular_line)
    expected = {}
    for line, row in enumerate(rows, 2):
        if REASON_BY_IRREGULAR_LINE.get(row):
            expected.setdefault(REASON_BY_IRREGULAR_LINE[row], []).append(line)

    survey, rejected_lines = write_and_read_survey(write_file, rows, "robot,x,y,v")
    assert survey.values.tolist() == valid_rows[:, 2].tolist()
    assert rejected_lines == expected
    assert survey.input_report.rows_used == 40
    assert survey.input_report.rows_read == 40 + sum(map(len, expected.values()))
    assert [rows[int(survey.format_location(k).split()[-1]) - 2] for k in range(40)] == format_lines(
        valid_rows, "a"
    )


@pytest.mark.parametrize("statistic", [np.sum, np.mean, np.median, np.min, np.max])
@pytest.mark.parametrize("label", ["Total 2023", "Summe", "合計", "", "s40"])
@pytest.mark.parametrize("index", [0, 17, 40])
def test_summary_row_is_detected_by_values_regardless_of_label(write_file, statistic, label, index):
    data = generate_readings(seed=3)
    rows = [f"s{k},{row}" for k, row in enumerate(format_lines(data))]
    rows.insert(index, *format_lines([statistic(data, axis=0)], label))
    survey, rejected_lines = write_and_read_survey(write_file, rows, "id,x,y,v")
    assert (rejected_lines, survey.values.tolist()) == (
        {RejectionReason.SUMMARY_ROW: [index + 2]},
        data[:, 2].tolist(),
    )


def test_subtotals_and_footer_statistics_are_rejected(write_file):
    groups = [generate_readings(12, seed) for seed in range(3)]
    data = np.vstack(groups)
    block = [np.median(data, axis=0), data.sum(axis=0), data.std(axis=0, ddof=1), data.max(axis=0)]
    rows = [row for group in groups for row in format_lines([*group, group.sum(axis=0)])] + format_lines(
        block
    )
    survey, rejected_lines = write_and_read_survey(write_file, [*rows, "Source: our survey"])
    assert rejected_lines == {
        RejectionReason.ANNOTATION: [45],
        RejectionReason.SUMMARY_ROW: [14, 27, 40, 41, 42, 43, 44],
    }
    assert survey.values.tolist() == data[:, 2].tolist()


@pytest.mark.parametrize("row_count", [30, 21_000])
@pytest.mark.parametrize("label", ["Gesamt", "", "sum"])
def test_summary_rows_are_excluded_from_samples(write_file, row_count, label):
    data = np.random.default_rng(1).normal(5, 1, (row_count, 4)).round(2)
    rows = [f"{k},{row}" for k, row in enumerate(format_lines(data))]
    stale_sums = 1.02 * data.sum(axis=0)
    rows += format_lines([stale_sums], str(sum(range(row_count))) if label == "sum" else label)
    samples = read_samples([write_file("\n".join(["Zeit,a,b,c,d", *rows]))])
    assert samples.data.tolist() == data.tolist()


def iter_tables_without_summaries():
    """Yield grids, tracks and random matrices that have no summary row."""
    rng = np.random.default_rng(0)
    for side in (3, 5, 11, 41):
        x, y = (axis.ravel() for axis in np.meshgrid(*[np.linspace(-1, 1, side)] * 2))
        for field in (x + 2**0.5 * y, np.exp(-9 * (x**2 + y**2)).round(2), np.hypot(x, y), 0 * x + 7):
            yield np.column_stack([x, y, field])
    for row_count in (5, 12, 61, 2001):
        yield np.arange(row_count)[:, None] * [1.0, 2.5, 0.1]
        yield np.vstack([np.zeros((3, 3)), rng.random((row_count, 3)).cumsum(axis=0)])
        for column_count in (2, 3, 8):
            yield rng.poisson(2, (row_count, column_count)).astype(float)
            yield rng.normal(size=(row_count, column_count)).round(1)
            yield rng.lognormal(0, 2, (row_count, column_count)).round(2)
            yield (rng.normal(size=(row_count, 1)) + 0.01 * rng.normal(size=(row_count, column_count))).round(
                1
            )


def test_summary_detection_has_no_false_positives():
    assert [
        table
        for table in iter_tables_without_summaries()
        if find_summary_rows(table, np.zeros(len(table), bool)).any()
    ] == []


@pytest.mark.parametrize("name", ["Max", "Total", "Mean"])
def test_rows_of_robot_named_like_statistic_are_retained(write_file, name):
    survey, rejected_lines = write_and_read_survey(
        write_file,
        format_lines(generate_readings(), "Ada") + format_lines(generate_readings(9, 1), name),
        "robot,x,y,v",
    )
    assert (rejected_lines, [len(rows) for rows in survey.tracks.row_indices]) == ({}, [40, 9])


@pytest.mark.parametrize(
    "sentinel",
    [
        "9999",
        "-99",
        "99",
        "-999.9999",
        "8888",
        "32767",
        "255",
        "1.70141e38",
        "-3.4028235e38",
        "1e30",
        "-1.7976931348623157e308",
    ],
)
@pytest.mark.parametrize("repeat_count", [1, 5])
def test_sentinel_rows_are_rejected(write_file, sentinel, repeat_count):
    survey, rejected_lines = write_and_read_survey(
        write_file, [f"{k},3,{sentinel}" for k in range(repeat_count)] + format_lines(generate_readings())
    )
    assert (rejected_lines, survey.input_report.lost_reading_count) == (
        {RejectionReason.SENTINEL: list(range(2, 2 + repeat_count))},
        repeat_count,
    )


@pytest.mark.parametrize(
    ("min_inlier", "max_inlier", "outliers", "expected"),
    [
        (17, 23, [9999, -9999, 8888], [-9999, 8888, 9999]),
        (17, 23, [471.3] * 3, [471.3]),
        (17, 23, [471.3] * 2, [471.3]),
        (17, 23, [85] * 2, []),
        (17, 23, [471.3, 1499], []),
        (17, 23, [1499, 9999], [9999]),
        (17, 23, [55], []),
        (20.1, 20.5, [29] * 2, []),
        (50_010, 50_030, [0] * 4, [0]),
        (50_010, 50_030, [65535], [65535]),
        (0, 600, [-999], [-999]),
        (0, 3000, [9999], [9999]),
        (0.1, 30, [0] * 20, []),
        (-850, -10, [-999], []),
        (1005, 1006, [999], []),
        (990, 992, [999], []),
        (97.1, 97.3, [99], []),
        (-80, -60, [-99] * 3, []),
        (40, 80, [99], []),
        (0, 0, [255] * 9, []),
    ],
)
def test_sentinel_requires_evidence_and_distance_from_inliers(min_inlier, max_inlier, outliers, expected):
    assert (
        detect_sentinels(np.r_[np.linspace(min_inlier, max_inlier, 40), outliers], is_reading=True).confirmed
        == expected
    )


@pytest.mark.parametrize(
    ("inliers", "outliers", "is_sentinel"),
    [
        (range(50, 150), [1023] * 9, False),  # a saturated converter
        (range(40, 48), [100] * 4, False),  # humidity in fog
        (range(85, 99), [0] * 9, False),  # bare ground
        (range(-48, -40), [-100] * 4, False),  # a radio's noise floor
        (range(10), [99], False),  # a large count
        (range(10), [99] * 2, True),
        (np.arange(0, 10, 0.3), [99], True),
        (range(10, 40), [-200] * 3, True),
    ],
)
def test_plausible_outlier_is_suspected_but_not_confirmed(inliers, outliers, is_sentinel):
    sentinels = detect_sentinels(np.array([*inliers, *outliers], float), is_reading=True)
    assert (sentinels.confirmed, sentinels.suspected) == (
        (outliers[:1], []) if is_sentinel else ([], outliers[:1])
    )


def test_repeated_distant_position_is_not_sentinel(write_file):
    assert (
        write_and_read_survey(
            write_file, format_lines(generate_readings()) + [f"5000,5000,{20 + k / 7}" for k in range(5)]
        )[1]
        == {}
    )


def test_missing_option_overrides_detection_and_suspects_add_notes(write_file):
    rows = [*format_lines(generate_readings()), "1,1,9999", "1,2,21.5", "1,3,NA"]
    assert write_and_read_survey(write_file, rows, missing=("none",))[0].values.max() == 9999
    survey, rejected_lines = write_and_read_survey(write_file, [*rows, "2,2,ERR_1"], missing=(21.5, "err_1"))
    assert rejected_lines == {RejectionReason.SENTINEL: [43], RejectionReason.MISSING: [44, 45]}
    assert "--missing 9999" in survey.input_report.notes[0]
    survey, rejected_lines = write_and_read_survey(
        write_file, format_lines(generate_readings()) + [f"{k},1,0" for k in range(3)]
    )
    assert not rejected_lines
    assert "--missing 0" in survey.input_report.notes[0]


@pytest.mark.parametrize("length", [2, 5, 7, 12, 13, 15, 17, 18, 19])
@pytest.mark.parametrize("delimiter", ", ")
def test_truncated_last_line_is_rejected(write_file, length, delimiter):
    rows = [*format_lines(generate_readings(mean=50_020)), "51.25,49.75,50021.37"[:length]]
    survey, rejected_lines = write_and_read_survey(
        write_file, [row.replace(",", delimiter) for row in rows], delimiter.join("xyv"), final_newline=""
    )
    assert len(survey.values) == 40
    assert rejected_lines in (
        {RejectionReason.TRUNCATED: [42]},
        {RejectionReason.MISSING: [42]} if length == 12 else None,
    )


@given(st.integers(0, 9999), st.sampled_from(["{:.2f}", "{:g}", "{:.0f}"]))
def test_complete_last_line_needs_no_newline(write_file, seed, value_format):
    rows = [f"{x},{y},{value_format.format(v)}" for x, y, v in generate_readings(12, seed, mean=11)]
    assert write_and_read_survey(write_file, rows, final_newline="")[1] == {}


@pytest.mark.parametrize("last_cell", ["0", "7", "-3"])
def test_small_last_value_is_not_treated_as_truncated(write_file, last_cell):
    survey, rejected_lines = write_and_read_survey(
        write_file, [*format_lines(generate_readings()), f"1.25,2.25,{last_cell}"], final_newline=""
    )
    assert (rejected_lines, survey.values[-1]) == ({}, float(last_cell))


def test_concatenated_logs_require_identical_headers(write_file):
    first, second = format_lines(generate_readings(900)), format_lines(generate_readings(900, 1))
    assert write_and_read_survey(write_file, [*first, "\ufeffx,y,v", *second])[1] == {
        RejectionReason.REPEATED_HEADER: [902]
    }
    with pytest.raises(BadInput, match="line 902: this header differs"):
        write_and_read_survey(write_file, [*first, "v,x,y", *second])


@pytest.mark.parametrize("row_count", [250, 255, 256, 510])
def test_footer_is_detected_across_block_boundaries(write_file, row_count):
    survey, rejected_lines = write_and_read_survey(
        write_file, format_lines(generate_readings(row_count)) + ["Signed,by,us"] * 8
    )
    assert (rejected_lines, len(survey.values)) == (
        {RejectionReason.ANNOTATION: list(range(row_count + 2, row_count + 10))},
        row_count,
    )


@pytest.mark.parametrize(
    "malformed_line", ["1,2,3,4,5", "1,2,3x7", "1,2", '1,"2,3', "1\0\0\0,2,3", "7,461,20"]
)
def test_malformed_line_is_tolerated_only_in_long_log(write_file, malformed_line):
    rows = format_lines(generate_readings(1100) / 2)
    rows.insert(500, malformed_line)
    survey, rejected_lines = write_and_read_survey(write_file, rows, "lon,lat,v")
    assert (rejected_lines, len(survey.values)) == ({RejectionReason.MALFORMED: [502]}, 1100)
    if malformed_line != "1,2":  # in a short file, this is just a missing value
        with pytest.raises(BadInput, match="line 502"):
            write_and_read_survey(write_file, rows[:1000], "lon,lat,v")


def test_quotes_spanning_data_rows_raise_error(write_file):
    rows = [
        f"{row},{note}"
        for row, note in zip(format_lines(generate_readings(5)), ["dry", '"', '"', "wet", ""], strict=True)
    ]
    with pytest.raises(BadInput, match="line 3: a quotation mark"):
        write_and_read_survey(write_file, rows, "x,y,v,note")


def test_read_points_warns_of_summary_and_comment_rows(write_file):
    points, warnings = generate_readings()[:, :2], []
    text = "\n".join(
        ["id,x,y", *format_lines(points, "p"), *format_lines([points.sum(axis=0)], "Somme"), "#p,1,2"]
    )
    assert read_points(write_file(text), warnings=warnings).tolist() == points.tolist()
    assert [warning.split("row (")[1] for warning in warnings] == [
        "line 43): data in a comment.",
        "line 42): totals of other rows.",
    ]


def test_centroid_point_is_not_summary_row(write_file):
    text = "name,x,y\nP1,0,0\nP2,100,0\nP3,0,100\nP4,100,100\ncentre,50,50\n"
    assert read_points(write_file(text))[-1].tolist() == [50, 50]
