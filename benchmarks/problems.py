"""Seeded regression problems for the solver's benchmark. Each is a tuple (Φ, y, noise std)."""

import numpy as np

from swarmsbl.agents.learning.basis import GridBasis


def sample_bump_field(rng, points, upper, bases_per_bump=5):
    """Return, at `points`, a sum of random Gaussians that lie off the grid and are 1.2 basis widths wide."""
    field = np.zeros(len(points))
    bump_count = max(3, round(np.prod(np.add(upper, 1)) / bases_per_bump))
    for x, y in rng.uniform(0, upper, (bump_count, 2)):
        nearby_indices = np.flatnonzero(np.abs(points[:, 0] - x) < 10)
        field[nearby_indices] += rng.normal() * np.exp(
            -((points[nearby_indices] - (x, y)) ** 2).sum(1) / (2 * 1.2**2)
        )
    return field


def sample_sparse_field(rng, points, upper):
    """Return, at `points`, a sparse field with one Gaussian per 100 bases."""
    return sample_bump_field(rng, points, upper, bases_per_bump=100)


def sample_cosine_field(rng, points, length_scales):
    """Return, at `points`, a sum of random cosine waves, one per entry of `length_scales`."""
    frequencies = rng.normal(size=(2, len(length_scales))) / length_scales
    return np.cos(points @ frequencies + rng.uniform(0, 2 * np.pi, len(length_scales))).sum(axis=1)


def sample_smooth_field(rng, points, upper):
    """Return, at `points`, a random field with a length scale of four basis widths."""
    return sample_cosine_field(rng, points, np.full(50, 4.0))


def sample_rough_field(rng, points, upper):
    """Return, at `points`, a random field with equal variance in each octave from 0.5 to 8 basis widths."""
    return sample_cosine_field(rng, points, np.geomspace(0.5, 8, 200))


def sample_uniform_points(rng, count, upper):
    """Return `count` uniform points between the origin and `upper`."""
    return rng.uniform(0, upper, (count, 2))


def sample_clustered_points(rng, count, upper):
    """Return `count` points in eight Gaussian clusters between the origin and `upper`."""
    centres = rng.uniform(0, upper, (8, 2))
    points = rng.choice(centres, count) + rng.normal(size=(count, 2)) * np.divide(upper, 12)
    return upper - np.abs(upper - np.abs(points))  # reflected at the edges


FIELD_KINDS = {
    "smooth": (sample_smooth_field, sample_uniform_points),
    "bumps": (sample_bump_field, sample_uniform_points),
    "rough": (sample_rough_field, sample_uniform_points),
    "a few peaks": (sample_sparse_field, sample_uniform_points),
    "clustered": (sample_bump_field, sample_clustered_points),
}


def add_noise(rng, signal, snr_db):
    """Return `signal` plus Gaussian noise at `snr_db`, and the noise std."""
    noise_std = np.sqrt(np.mean(signal**2) / 10 ** (snr_db / 10))
    return signal + noise_std * rng.normal(size=len(signal)), noise_std


def build_survey(
    shape, reading_count, snr_db, seed, sample_field=sample_bump_field, sample_points=sample_uniform_points
):
    """Return a grid basis of `shape` with unit spacing and width, the points, readings and noise std."""
    rng = np.random.default_rng(seed)
    basis = GridBasis((0, 0), (shape[0] - 1, shape[1] - 1), shape, (1.0, 1.0), False)
    points = sample_points(rng, reading_count, basis.upper)
    return basis, points, *add_noise(rng, sample_field(rng, points, basis.upper), snr_db)


def build_field_problem(shape, reading_count, kind, seed, snr_db=20):
    """Return (Φ, y, noise std) for `reading_count` readings of the field `kind` on a grid of `shape`."""
    basis, points, y, noise_std = build_survey(shape, reading_count, snr_db, seed, *FIELD_KINDS[kind])
    return basis.design(points), y, noise_std


def sample_independent_design(rng, shape):
    """Return a design matrix of `shape` with independent standard normal entries."""
    return rng.normal(size=shape)


def sample_ar1_design(rng, shape):
    """Return a design matrix of `shape` whose adjacent columns have correlation 0.9, as in a spectrum."""
    Phi = rng.normal(size=shape)
    for n in range(1, shape[1]):
        Phi[:, n] = 0.9 * Phi[:, n - 1] + np.sqrt(1 - 0.9**2) * Phi[:, n]
    return Phi


def sample_equicorrelated_design(rng, shape):
    """Return a design matrix of `shape` in which any two columns have a correlation of 0.5."""
    return (rng.normal(size=shape) + rng.normal(size=(shape[0], 1))) / np.sqrt(2)


SENSING_KINDS = {
    "independent, 50 weights": (sample_independent_design, lambda rng: rng.normal(size=50)),
    "independent, 10 of ±1": (sample_independent_design, lambda rng: rng.choice([-1.0, 1.0], 10)),
    "independent, 500 that decay": (
        sample_independent_design,
        lambda rng: rng.normal(size=500) / np.arange(1, 501),
    ),
    "neighbours alike, 50": (sample_ar1_design, lambda rng: rng.normal(size=50)),
    "all alike, 50": (sample_equicorrelated_design, lambda rng: rng.normal(size=50)),
}


def build_sensing_problem(shape, kind, seed, snr_db=20):
    """Return (Φ, y, noise std) for the compressed sensing problem `kind`, with Φ of `shape`."""
    rng = np.random.default_rng(seed)
    sample_design, sample_weights = SENSING_KINDS[kind]
    Phi = sample_design(rng, shape)
    weights = sample_weights(rng)
    support = rng.choice(shape[1], len(weights), replace=False)
    return Phi, *add_noise(rng, Phi[:, support] @ weights, snr_db)
