"""Selection of the noise and the bound on γ for one grid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.maps.bound import (
    build_variance_bounds,
    compute_reading_variance,
    compute_squared_basis_sum,
    select_noise_and_bound,
)

BASIS = GridBasis((0, 0), (1, 1), (15, 15), (0.07, 0.07), True)


def sample_readings(weights, seed=0):
    """Return random points, and the readings there of a field with `weights` and an offset of 40."""
    rng = np.random.default_rng(seed)
    points = rng.random((800, 2))
    return points, BASIS.design(points) @ np.append(weights, 40.0) + 0.2 * rng.standard_normal(800)


def test_planted_noise_and_weight_variance_are_recovered():
    stats = BASIS.statistics(*sample_readings(3 * np.random.default_rng(1).standard_normal(225)))
    noise_std, gamma = select_noise_and_bound(stats, None, True)
    assert noise_std == pytest.approx(0.2, rel=0.1)
    assert gamma == pytest.approx(9, rel=0.3)
    assert select_noise_and_bound(stats, 0.25, True)[0] == 0.25


def test_only_constant_is_unbounded():
    assert build_variance_bounds(2, 3, True).tolist() == [2, 2, np.inf]
    assert build_variance_bounds(2, 3, False).tolist() == [2, 2, 2]


def test_reading_variance_is_centred_only_with_constant():
    points, values = sample_readings(np.ones(225))
    stats = BASIS.statistics(points, values)
    assert compute_reading_variance(stats, True) == pytest.approx(values.var())
    assert compute_reading_variance(stats, False) == pytest.approx(np.mean(values**2))


@given(st.integers(1, 9), st.integers(1, 9), st.floats(0.05, 2), st.floats(0.05, 2))
def test_squared_basis_sum_matches_design_at_grid_centre(row_count, column_count, x_width, y_width):
    basis = GridBasis((0, 0), (1, 2), (row_count, column_count), (x_width, y_width), False)
    centre = basis.centres.reshape(row_count, column_count, 2)[row_count // 2, column_count // 2]
    assert compute_squared_basis_sum(basis) == pytest.approx((basis.design([centre]) ** 2).sum())
