"""The vectorized splitter and number parser against `csv` and `float`, on seeded tables with faults."""

import math
import random
from itertools import batched

import numpy as np
import pytest

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.formats import cells, columns, splitting
from swarmsbl.scenarios.tables.inference import sentinels
from swarmsbl.scenarios.tables.readers.survey import read_survey

IRREGULAR_CELLS = [
    "",
    " ",
    "NA",
    "nan",
    "null",
    "?",
    "-9999",
    "+1",
    ".5",
    "1e3",
    "07",
    " 2 ",
    "1_0",
    "true",
    "[1]",
]
IRREGULAR_CELLS += ["é", "−3", '"4"', '"a\nb"', '"', "1,234", "1.234.567", "inf", "1e999", "\t", "\f", "\xa0"]
IRREGULAR_CELLS += ['""', '"1,5"', '"1""5"', '" 2"', '"3" ', '"a b"', "0" * 250, "0" * 300]
IRREGULAR_LINES = [
    "",
    "  ",
    "# 1 2 3",
    "Second leg",
    "{header}",
    "{row}{delimiter}",
    "1{delimiter}2",
    " {row} ",
]


def generate_table(seed, row_count=40):
    """Return the text of a table with a random layout and a few faults."""
    generator = random.Random(seed)
    delimiter = generator.choice([",", ",", ", ", ";", "\t", " ", "   ", "|"])
    names = generator.sample(["x", "y", "v", "robot", "time"][: (count := generator.randint(3, 5))], count)
    fault_rate = generator.choice([0, 0.3, 1, 3]) / row_count
    lines = [header := delimiter.join(names)]
    for index in range(row_count):
        known_cells = {"robot": generator.choice(["a1", "A1", '"b2"']), "time": str(index / 2)}
        row = [known_cells.get(name, f"{generator.uniform(-9, 9):.2f}") for name in names]
        if generator.random() < fault_rate:
            row[generator.randrange(count)] = generator.choice(IRREGULAR_CELLS)
        lines.append(delimiter.join(row))
        if generator.random() < fault_rate:
            lines.append(
                generator.choice(IRREGULAR_LINES).format(header=header, row=lines[-1], delimiter=delimiter)
            )
    lines += [delimiter.join(["note"] * count)] * generator.choice([0, 0, 1, 9])
    text = "\n".join(lines) + generator.choice(["\n", ""])
    return text.replace(".", ",") if delimiter == ";" else text


def read_outcome(file):
    """Return all that a user sees of the survey in `file`: its rows, lines and report, or its error."""
    try:
        survey = read_survey([file], ["v"])
    except BadInput as error:
        return str(error)
    arrays = [survey.points, survey.values, survey.times, *survey.tracks.row_indices]
    arrays.append(survey.sources[0].line_numbers)
    return survey.input_report, [np.asarray(array).tolist() for array in arrays]


@pytest.mark.parametrize("seed", range(60))
def test_results_lines_and_messages_equal_those_of_csv(write_file, monkeypatch, seed):
    file = write_file(generate_table(seed))
    with monkeypatch.context() as patch:
        patch.setattr(splitting, "_split_columns", lambda *_: None)
        expected = read_outcome(file)
    monkeypatch.setattr(splitting, "_CHUNK_LENGTH", 80)
    monkeypatch.setattr(columns, "_CHUNK_LENGTH", 20)
    assert read_outcome(file) == expected


@pytest.mark.parametrize("seed", range(5))
def test_numbers_equal_those_of_float(monkeypatch, seed):
    generator = random.Random(seed)
    expected = {"": math.nan, "NA": math.nan, "?": math.nan, "null": math.nan, "+1": 1, ".5": 0.5, " 2 ": 2}
    expected |= dict.fromkeys(["true", "[1]", '"1"', '"nan"', "1,2", ",", "1]", "1e999", "1-2"], math.inf)
    texts = list(expected) * 10
    for _ in range(300):
        number = generator.uniform(-9, 9) * 10.0 ** generator.randint(-30, 30)
        texts += [repr(number), f"{number:.25e}", f"{number:.3f}", str(int(number))]
    generator.shuffle(texts)
    monkeypatch.setattr(columns, "_CHUNK_LENGTH", 60)
    cells.parse_floats("\0".join(texts), frozenset(), "", values := np.zeros(len(texts)))
    np.testing.assert_array_equal(
        values, [expected[text] if text in expected else float(text) for text in texts]
    )


@pytest.mark.parametrize("codes", [[-9999], [-9999, -999, 32767], [99], [-200.5] * 3])
def test_sentinels_are_found_among_rows_outside_sample(codes):
    column = np.random.default_rng(0).uniform(1, 5, 10_000).round(2)
    column[1 : len(codes) + 1] = codes
    assert sentinels.detect_sentinels(column, True).confirmed == sorted(set(codes))


@pytest.mark.parametrize("row_count", [7, 30, 31, 500])
@pytest.mark.parametrize("part_size", [None, 2, 40])
def test_cell_selection_equals_that_of_a_list(monkeypatch, row_count, part_size):
    monkeypatch.setattr(columns, "_CHUNK_LENGTH", 20)
    texts = random.Random(row_count).choices(["", "é", "r1", "r12", "1.5"], k=row_count)
    column = list(map("\0".join, batched(texts, part_size, strict=False))) if part_size else "\0".join(texts)
    assert columns.split_head_and_tail(column, 3) == texts[:3] + texts[-3:]
    assert columns.sample_raw_cells(column, 30) == texts[:: row_count // 30 + 1]
    codes, labels = columns.factorize_cells(column)
    assert [labels[code] for code in codes] == texts
