"""Fuzz tests: for any input, the readers return finite numbers or raise `BadInput`."""

import io
import random
from contextlib import suppress

import numpy as np
import openpyxl
from hypothesis import given
from hypothesis import strategies as st
from table_readers import read_points

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.readers.links import read_links
from swarmsbl.scenarios.tables.readers.matrices import read_matrices
from swarmsbl.scenarios.tables.readers.samples import read_samples, read_stations
from swarmsbl.scenarios.tables.readers.survey import read_survey

SEED_CORPUS = [
    "x,y,v\n1,2,3\n4,5.5,6\n7,8,9\n",
    "lon;lat;robot;v\n1,5;2;a;1.234,5\n4;5;b;6\n",
    "0 1 0.5\n1 2\n2 0 1\n",
    "id\tx\ty\na\t1\t2\nb\t3\t4\n",
    "a,1\nb,2\n",
    "",
]
MUTATION_TOKENS = [
    *',;\t \n\r"#%.-−_()|0١²\x1a\x0c\xa0\u200b',
    "NA",
    "1e400",
    "1,234",
    ".234.567",
    "x",
    "t",
    "Total",
    "\n\n",
]


def generate_mutated_text(rng):
    """Return a random entry of `SEED_CORPUS` with 1 to 8 tokens inserted or substituted, drawn from `rng`."""
    text = rng.choice(SEED_CORPUS)
    for _ in range(rng.randint(1, 8)):
        offset = rng.randint(0, len(text))
        text = text[:offset] + rng.choice(MUTATION_TOKENS) + text[offset + rng.choice([0, 0, 1, 3]) :]
    return text


def compute_row_maxima(samples):
    """Return the largest magnitude in each row of `samples`, which is NaN only if the entire row is."""
    return np.fmax.reduce(np.abs(samples.data), axis=1)


def assert_readers_return_finite_or_reject(file, samples_file):
    """Assert that each reader, given `file` and a valid `samples_file`, returns finite values or rejects."""
    for read in (
        lambda: read_survey([file], []).points,
        lambda: read_survey([file], ["v"]).values,
        lambda: read_points(file),
        lambda: compute_row_maxima(read_samples([file])),
        lambda: compute_row_maxima(read_samples([samples_file, file])),
        lambda: compute_row_maxima(read_samples([samples_file], groups_file=file)),
        lambda: read_stations(file, ["a", "b"]).positions,
        lambda: [link[:2] for link in read_links(file)],
    ):
        with suppress(BadInput):
            result = np.asarray(read())
            assert result.size
            assert np.isfinite(result).all()


def test_mutated_text_is_parsed_or_rejected(write_file):
    rng, samples_file = random.Random(0), write_file("a,b\n1,2\n", "samples.csv")
    for _ in range(150):
        assert_readers_return_finite_or_reject(write_file(generate_mutated_text(rng)), samples_file)


@given(st.binary(max_size=60), st.sampled_from(["a.csv", "a.xlsx"]))
def test_arbitrary_bytes_are_parsed_or_rejected(write_file, content, name):
    assert_readers_return_finite_or_reject(write_file(content, name), write_file("a,b\n1,2\n", "samples.csv"))


def iter_corrupted_copies(content, count):
    """Yield `count` copies of `content`, each with one byte set to a random value."""
    rng = random.Random(0)
    for _ in range(count):
        copy = bytearray(content)
        copy[rng.randrange(len(copy))] = rng.randrange(256)
        yield bytes(copy)


def test_corrupt_archive_is_rejected_or_read_unchanged(write_file):
    npz_stream, xlsx_stream, workbook = io.BytesIO(), io.BytesIO(), openpyxl.Workbook()
    np.savez_compressed(npz_stream, Phi=np.eye(2), y=np.ones(2))
    for content in iter_corrupted_copies(npz_stream.getvalue(), 300):
        with suppress(BadInput):
            assert read_matrices([write_file(content, "a.npz")])[0][0].tolist() == [[1, 0], [0, 1]]
    workbook.active.append(["x", "y"])
    workbook.active.append([1, 2])
    workbook.save(xlsx_stream)
    for content in iter_corrupted_copies(xlsx_stream.getvalue(), 100):
        with suppress(BadInput):
            assert read_points(write_file(content, "a.xlsx")).tolist() == [[1, 2]]
