"""`GridBasis` against an explicit design matrix."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.posterior import posterior_at


@st.composite
def draw_survey(draw):
    """Draw a basis of any shape and width, points and readings in and around it, and the explicit Φ."""
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=3) | st.just([2, 40]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    lower = rng.normal(size=len(shape)) * 10
    upper = lower + rng.uniform(1, 9, len(shape))
    width = draw(st.sampled_from([0.02, 0.2, 1.0, 30.0])) * rng.uniform(0.5, 2, len(shape))
    basis = GridBasis(lower, upper, shape, width, draw(st.booleans()))
    points = rng.uniform(lower - 1, upper + 1, (draw(st.sampled_from([0, 1, 50])), len(shape)))
    Phi = np.exp(-0.5 * (((points[:, None] - basis.centres) / width) ** 2).sum(axis=2))
    Phi = np.hstack([Phi, np.ones((len(points), int(basis.constant)))])
    return basis, points, rng.normal(size=len(points)), Phi


def is_close(actual, expected):
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-9, atol=1e-90)


@given(draw_survey(), st.booleans())
def test_statistics_accessors_match_design(survey, compact):
    basis, points, y, Phi = survey
    local_stats = basis.statistics(points, y, compact)
    stats, D = local_stats.unpack(local_stats.pack()), Phi.T @ Phi
    indices, column_indices = [basis.size - 1, 0, basis.size // 2], [0, basis.size - 1]
    assert is_close(basis.design(points), Phi)
    assert is_close(stats.gram.to_dense(), D)
    assert is_close(stats.gram.diagonal(), np.diag(D))
    assert is_close(stats.gram.columns(indices), D[:, indices])
    assert is_close(stats.gram.get_block(indices, column_indices), D[np.ix_(indices, column_indices)])
    assert is_close(stats.c, y @ Phi)
    assert (stats.yy, stats.count) == (y @ y, len(y))
    vectors = np.random.default_rng(0).normal(size=(2, basis.size))
    assert np.allclose(stats.gram.multiply(vectors), vectors @ D, atol=1e-11)
    values = stats.pack()[0]
    assert not ((values > 0) & (values < np.finfo(float).tiny)).any()


@given(draw_survey())
def test_predictions_match_design(survey):
    basis, points, y, Phi = survey
    posterior = posterior_at(basis.statistics(points, y), np.arange(basis.size) % 2, 0.3)
    assert np.allclose(basis.predict(posterior, points), posterior.predict(Phi, return_std=True))


def test_centre_order_and_compact_value_count():
    basis = GridBasis((0, 10, 0), (1, 14, 8), (2, 3, 1), (1, 1, 1), True)
    assert basis.centres.tolist() == [[x, y, 4] for x in (0, 1) for y in (10, 12, 14)]
    assert [len(part) for part in basis.statistics(np.empty((0, 3)), []).pack()] == [3 * 5 + 7, 7, 1, 1]


def test_statistics_memory_is_bounded():
    basis = GridBasis((0, 0), (1, 1), (30, 30), (0.05, 0.05), True)
    points = np.random.default_rng(0).uniform(size=(100_000, 2))
    tracemalloc.start()
    stats = basis.statistics(points, points[:, 0])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50e6  # Φ would take 720 MB
    columns = basis.design(points, [5, 36, 900])
    assert is_close(stats.gram.get_block([5, 36, 900]), columns.T @ columns)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("shape", (0,)),
        ("shape", (2,) * 4),
        ("width", (0,)),
        ("width", (1, 1)),
        ("upper", (-1,)),
        ("lower", (np.nan,)),
    ],
)
def test_invalid_grid_error_names_argument(name, value):
    with pytest.raises(ValueError, match=name):
        GridBasis(
            **{"lower": (0,), "upper": (1,), "shape": (2,), "width": (1,), "constant": False, name: value}
        )


@pytest.mark.parametrize("points", [[1.0], [[1.0, 2.0]], [[np.inf]]])
def test_invalid_points_error_names_argument(points):
    with pytest.raises(ValueError, match="points"):
        GridBasis((0,), (1,), (2,), (1,), False).statistics(points, [1.0])
