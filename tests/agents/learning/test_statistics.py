"""The arithmetic, packing and input validation of `Statistics`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.statistics import Statistics


def assert_statistics_match(stats, Phi, y):
    assert np.allclose(stats.gram.to_dense(), Phi.T @ Phi)
    assert np.allclose(stats.c, Phi.T @ y)
    assert (stats.yy, stats.count) == pytest.approx((y @ y, len(y)))


@given(st.integers(0, 20), st.integers(1, 9))
def test_statistics_add_subtract_and_pack(split_index, size):
    rng = np.random.default_rng(split_index)
    Phi, y = rng.normal(size=(20, size)), rng.normal(size=20)
    first = Statistics.from_data(Phi[:split_index], y[:split_index])
    second = Statistics.from_data(Phi[split_index:], y[split_index:])
    assert_statistics_match(first + second, Phi, y)
    assert_statistics_match(Statistics.from_data(Phi, y) - second, Phi[:split_index], y[:split_index])
    assert_statistics_match(
        first.unpack([a + b for a, b in zip(first.pack(), second.pack(), strict=True)]), Phi, y
    )
    assert [len(part) for part in first.pack()] == [size * (size + 1) // 2, size, 1, 1]


def test_integer_weight_equals_repetition():
    rng = np.random.default_rng(0)
    Phi, y, weights = rng.normal(size=(4, 3)), rng.normal(size=4), [2, 0, 1, 3]
    assert_statistics_match(
        Statistics.from_data(Phi, y, weights), Phi.repeat(weights, axis=0), y.repeat(weights)
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("Phi", bad) for bad in ([[np.nan], [1]], [1, 2], [[1j], [1]], [["a"], ["b"]], [[1], [1, 2]], [[], []])]
    + [("Phi", [[1e200], [1]])]
    + [("y", bad) for bad in ([1, np.inf], [1, 2, 3], [[1], [2]], [1e200, 1], None)]
    + [("sample_weight", bad) for bad in ([1], [1, -1], [1, np.nan])],
)
def test_invalid_data_error_names_argument(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        Statistics.from_data(**{"Phi": [[1], [2]], "y": [1, 2], name: value})


def test_mismatched_layouts_are_rejected():
    narrow, wide = (GridBasis((0,), (1,), (3,), (w,), False).statistics([[0.5]], [1]) for w in (1, 2))
    for other in (wide, Statistics.from_data(np.eye(3), np.ones(3))):
        with pytest.raises(ValueError, match="different bases"):
            narrow + other
    for parts in (narrow.pack()[:3], narrow.pack()[::-1]):
        with pytest.raises(ValueError, match="parts"):
            narrow.unpack(parts)


def test_builtin_sum_adds_statistics():
    total = sum(Statistics.from_data([[row]], [1.0]) for row in (1.0, 2.0, 3.0))
    assert [part.item() for part in total.pack()] == [14, 6, 3, 3]
