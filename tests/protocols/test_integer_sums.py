"""Exact integer sums: their compressed form, and their form as one modular integer. Also the struct codec."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct

from swarmsbl.protocols.core.requests import Message
from swarmsbl.protocols.encoding.integer_sums import BigIntegerSum, TableSum
from swarmsbl.protocols.encoding.struct_codec import decode_struct, encode_struct
from swarmsbl.protocols.link.wire import InvalidFrameError


def make_tables(seed, row_count, magnitude_bits, density):
    """Return three agents' sparse tables, and a `TableSum` whose bounds hold all their partial sums."""
    random = np.random.default_rng(seed)
    tables = random.integers(-(2**magnitude_bits), 2**magnitude_bits, (3, row_count, 2), endpoint=True)
    tables *= random.random((3, row_count, 1)) < density
    lower, upper = np.minimum(tables, 0).sum(axis=0), np.maximum(tables, 0).sum(axis=0)
    return tables, TableSum(lower, upper, random.integers(1, 9, row_count))


TABLES = st.builds(make_tables, st.integers(0, 999), st.integers(0, 70), st.integers(0, 57), st.floats(0, 1))


@given(TABLES)
def test_table_round_trips_through_its_message(case):
    tables, reduction = case
    for table in (*tables, tables.sum(axis=0)):
        np.testing.assert_array_equal(reduction.decode(reduction.encode(table), table), table)


@given(TABLES)
def test_modular_sum_of_tables_equals_their_sum(case):
    tables, reduction = case
    total = sum(map(reduction.to_integer, tables)) % 2**reduction.bit_count
    np.testing.assert_array_equal(reduction.from_integer(total, tables[0]), tables.sum(axis=0))


@given(st.lists(st.lists(st.integers(-(2**200), 2**200), min_size=3, max_size=3), min_size=1, max_size=4))
def test_modular_sum_of_big_integers_equals_their_sum(rows):
    expected = [sum(column) for column in zip(*rows, strict=True)]
    reduction = BigIntegerSum([entry.bit_length() for entry in expected])
    total = sum(map(reduction.to_integer, rows)) % 2**reduction.bit_count
    assert reduction.from_integer(total, rows[0]) == expected
    assert reduction.decode(reduction.encode(expected), rows[0]) == expected


@given(st.binary(max_size=40))
def test_arbitrary_bytes_decode_or_raise_invalid_frame(data):
    tables, reduction = make_tables(0, 9, 5, 0.5)
    try:
        assert reduction.decode(Message(np.frombuffer(data, np.uint8)), tables[0]).shape == (9, 2)
    except InvalidFrameError as error:
        assert error.reason == "malformed"


def test_truncated_message_is_rejected():
    tables, reduction = make_tables(1, 30, 12, 1.0)
    with pytest.raises(InvalidFrameError):
        reduction.decode(Message(reduction.encode(tables[0]).values[:-2]), tables[0])


def test_sparse_and_smooth_tables_take_few_bytes():
    reduction = TableSum(0, np.full((1000, 1), 2**20))
    sparse, smooth = np.zeros((1000, 1), np.int64), 500_000 + np.arange(1000)[:, None] // 3
    sparse[[5, 700]] = 2**19
    assert reduction.encode(sparse).values.size < 14
    assert reduction.encode(smooth).values.size < 1000 * 2 / 8 + 10


class NumberFields(Struct, array_like=True):
    rows: list[int]
    floats: tuple[float, ...]
    flag: bool = False
    count: int | None = None


@given(
    st.builds(
        NumberFields, st.lists(st.integers()), st.lists(st.floats()).map(tuple), st.booleans(), st.integers()
    )
)
def test_struct_round_trips_to_the_bit(struct):
    assert repr(decode_struct(encode_struct(struct), NumberFields)) == repr(struct)


def test_short_floats_and_sorted_rows_take_few_bytes():
    struct = NumberFields(list(range(5000, 5400, 20)), (1.234e-3, 9876.0, 55.55))
    assert len(encode_struct(struct)) <= 21 + 3 * 3 + 6


@given(st.binary(max_size=20))
def test_arbitrary_bytes_decode_as_struct_or_raise_invalid_frame(data):
    with suppress(InvalidFrameError):
        assert isinstance(decode_struct(data, NumberFields), NumberFields)
