"""Selection of the noise level and the bound on γ for one grid of Gaussians, from the statistics."""

import numpy as np

from ..basis import GridBasis
from ..linalg.gram import Array
from ..ridge import fit_ridge
from ..statistics import Statistics

# The maximum ratio of the field's prior variance to the readings' variance. Above it, wide Gaussians
# approximate narrow ones by large weights of opposite signs, which do not cancel away from the readings.
MAX_SIGNAL_VARIANCE_RATIO = 10.0


def select_noise_and_bound(stats: Statistics, noise_std: float | None, constant: bool) -> tuple[float, float]:
    """Return the noise standard deviation, which is `noise_std` if given, and the upper bound on γ.

    The bound is the ridge model's γ₀. FMLM may then prune or shrink a basis, but cannot give a large weight
    to one that the readings barely constrain.
    """
    ridge = fit_ridge(stats, noise_std, constant)
    return noise_std or ridge.noise_std, ridge.gamma


def build_variance_bounds(max_variance: float, basis_count: int, constant: bool) -> Array:
    """Return `basis_count` bounds of `max_variance`. If `constant` is true, the last one is infinite."""
    bounds = np.full(basis_count, float(max_variance))
    if constant:
        bounds[-1] = np.inf
    return bounds


def compute_reading_variance(stats: Statistics, constant: bool) -> float:
    """Return the readings' mean square: about their mean if `constant` is true, or else about zero."""
    if stats.count < 0.5:
        return 0.0
    total_weight = get_total_weight(stats) if constant else stats.count
    mean = stats.c[-1] / total_weight if constant else 0.0
    return max(float(stats.yy / total_weight - mean**2), 0.0)


def get_total_weight(stats: Statistics) -> float:
    """Return the readings' total weight, their count if unweighted. The last basis must be the constant."""
    return max(float(stats.gram.diagonal()[-1]), 1e-12)


def compute_squared_basis_sum(basis: GridBasis) -> float:
    """Return Σ φ_n(x)² at the centre of `basis`, which is the field's prior variance if every γ is 1."""
    steps = np.subtract(basis.upper, basis.lower) / np.maximum(np.subtract(basis.shape, 1), 1) / basis.width
    axis_offsets = [(np.arange(n) - n // 2) * step for n, step in zip(basis.shape, steps, strict=True)]
    return float(np.prod([np.exp(-(offsets**2)).sum() for offsets in axis_offsets]))
