"""The prior of a changing map: one variance for each product of a spatial and a temporal level.

The cells' covariance is linear in the variances, C = Σ x_k K_k. They maximise the evidence by Newton steps on
the average information (Gilmour, Thompson and Cullis, 1995) under x ≥ 0, which prunes most products whole.

The evidence is a composite likelihood of small blocks of cells (Varin, Reid and Firth, 2011), so its cost
does not grow with the survey. Blocks of one period show the fast scales, and blocks of one area the slow.
"""

from collections.abc import Iterator
from math import ceil, log2
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
lazy from scipy.optimize import nnls

from ...linalg.cholesky import DenseCholesky
from ...linalg.gram import Array, Indices, NotPositiveDefiniteError
from ...linalg.patches import partition_points
from ...progress import PROGRESS_LOGGER
from .products import CONSTANT, Product, compute_level_kernels

BLOCK_SIZE, BLOCKS_PER_PARTITION = 250, 4
"""For 1,000 cells, two such partitions have half the pairs of the exact evidence, and small inverses."""
MAX_LEVEL_COUNT = 16
SMOOTHING_WEIGHTS = 0.12, 0.6, 0.35
"""The fractions of a level's variance that go to the next finer level, itself and the next coarser.
The maximum of the evidence has gaps that it does not determine, and they make a map overshoot where it
extrapolates. The fractions leave the roughness, Σ variance / 2^level, about the same."""
MIN_NOISE_RATIO = 2e-5  # of the values' variance: what the kernels' single precision resolves
_MIN_OVERLAP = 0.3  # a cell's Σ correlation² with all others, below which a product looks like noise
_DAMPING = 1e-3  # of the curvature's diagonal, since neighbouring levels are nearly collinear
_MAX_STEP_COUNT, _MIN_GAIN_PER_CELL = 12, 1e-3  # in nats
_MAX_NOISE_SHRINKAGE = 10.0  # per step, as the quadratic model cannot see the evidence fall towards no noise
_TIE_BREAK = 1e-9  # scales the axes along which a partition splits only if the others do not vary


class Spectrum(NamedTuple):
    """The fitted prior. A cell's noise variance is `nugget` + `noise_factor` · its known variance."""

    products: list[Product]
    nugget: float
    noise_factor: float


def fit_spectrum(coordinates: Array, values: Array, known_variances: Array, min_noise: float) -> Spectrum:
    """Return the prior of greatest evidence for cells at `coordinates`, with the centred `values`.

    `known_variances` are those of the cells' noise up to a factor, or zeros. `min_noise` limits the nugget.
    """
    extents = np.ptp(coordinates, axis=0)
    spatial_levels, temporal_levels = map(_list_levels, (extents[:-1].max(), extents[-1]))
    variance, known_scale = float(np.mean(values**2)), float(np.median(known_variances)) or 1.0
    noise_terms = np.column_stack([np.ones(len(values)), known_variances / known_scale])
    noise_terms = noise_terms[:, : 1 + bool(np.ptp(known_variances))]
    blocks = [
        _Block(
            coordinates[rows],
            values[rows] / variance**0.5,
            noise_terms[rows],
            spatial_levels,
            temporal_levels,
        )
        for rows in _iter_block_rows(coordinates)
    ]
    is_free = np.max([block.compute_overlaps() for block in blocks], axis=0) > _MIN_OVERLAP
    # A fixed pattern is part of the map even where no two cells share it. The mean's variance is fixed.
    is_free[:, -1], is_free[-1, -1] = True, False
    product_count = int(is_free.sum())
    lower = np.zeros(product_count + noise_terms.shape[1])
    lower[product_count] = max(min_noise / variance, MIN_NOISE_RATIO)
    parameters = variance * _maximize_evidence(blocks, is_free, lower)
    variances = np.zeros(is_free.shape)
    variances[is_free] = parameters[:product_count]
    variances = _build_smoother(len(spatial_levels)) @ variances @ _build_smoother(len(temporal_levels)).T
    products = [
        Product(spatial_levels[row], temporal_levels[column], float(variances[row, column]))
        for row, column in np.argwhere(variances)
    ]
    nugget, noise_factor = np.append(parameters[product_count:], 0.0)[:2].tolist()
    return Spectrum([*products, Product(CONSTANT, CONSTANT, variance)], nugget, noise_factor / known_scale)


def _build_smoother(level_count: int) -> Array:
    """Return the matrix that applies `SMOOTHING_WEIGHTS` to each level but the last, the constant."""
    smoother, indices = np.zeros((level_count, level_count)), np.arange(level_count - 1)
    smoother[-1, -1] = 1
    for shift, fraction in enumerate(SMOOTHING_WEIGHTS, -1):
        np.add.at(smoother, ((indices + shift).clip(0, level_count - 2), indices), fraction)
    return smoother


def _list_levels(extent: float) -> list[int]:
    """Return the levels up to a step of about `extent` finest steps, and last the constant."""
    return [*range(min(int(log2(max(extent, 1.0))) + 1, MAX_LEVEL_COUNT)), CONSTANT]


def _iter_block_rows(coordinates: Array) -> Iterator[Indices]:
    """Yield the rows of blocks by time and by area. A large survey's are of all cells, and of a sample."""
    all_rows, sample_size = np.arange(len(coordinates)), BLOCK_SIZE * BLOCKS_PER_PARTITION
    if len(all_rows) <= BLOCK_SIZE:
        yield all_rows
        return
    is_time = np.arange(coordinates.shape[1]) == coordinates.shape[1] - 1
    samples = [all_rows]
    if len(all_rows) > 1.5 * sample_size:
        samples.append(np.random.default_rng(0).choice(all_rows, sample_size, replace=False))
    for rows in samples:
        # Up to 1.5 samples, the blocks grow instead, and cover every cell.
        block_size = BLOCK_SIZE if len(samples) > 1 else max(BLOCK_SIZE, ceil(len(rows) / 6))
        for is_split in is_time, ~is_time:
            parts = partition_points(coordinates[rows] * np.where(is_split, 1, _TIE_BREAK), block_size)
            count = BLOCKS_PER_PARTITION if len(samples) > 1 else len(parts)
            for index in np.linspace(0, len(parts) - 1, count).round().astype(int):
                yield rows[parts[index]]


class _Block:
    """Some cells, with the kernel of every spatial and temporal level between them."""

    def __init__(
        self,
        coordinates: Array,
        values: Array,
        noise_terms: Array,
        spatial_levels: list[int],
        temporal_levels: list[int],
    ) -> None:
        positions, times = coordinates[:, :-1], coordinates[:, -1:]
        self.values, self._noise_terms = values, noise_terms
        self._spatial = compute_level_kernels(positions, positions, spatial_levels, np.float32)
        self._temporal = compute_level_kernels(times, times, temporal_levels, np.float32)

    def compute_overlaps(self) -> Array:
        """Return, per product, the mean over the cells of their squared correlations with all others."""
        spatial, temporal = self._spatial**2, self._temporal**2
        diagonal_sums = spatial.diagonal(axis1=0, axis2=2) @ temporal.diagonal(axis1=0, axis2=2).T
        return np.asarray((spatial @ temporal.mT).sum(axis=0) / diagonal_sums - 1, float)

    def factorize(self, is_free: np.ndarray, parameters: Array) -> DenseCholesky:
        """Return the factor of C for `parameters`: the variances of the free products, then the noise's."""
        spectrum = np.zeros(is_free.shape, np.float32)
        spectrum[is_free], noise_parameters = np.split(parameters, [is_free.sum()])
        spectrum[-1, -1] = 1
        covariance = np.einsum("alb,alb->ab", self._spatial, spectrum @ self._temporal).astype(float)
        covariance.ravel()[:: len(covariance) + 1] += self._noise_terms @ noise_parameters
        return DenseCholesky(covariance)

    def compute_derivatives(self, is_free: np.ndarray, factor: DenseCholesky) -> Array:
        """Return the rows αᵀK_kα and tr(C⁻¹K_k), for α = C⁻¹y, followed by the matrix αᵀK_jC⁻¹K_kα.

        It overwrites `factor`.
        """
        alpha, _ = factor.solve(self.values)
        inverse = factor.compute_inverse()
        images, traces = (
            ((self._spatial * weights.astype(np.float32)) @ self._temporal.mT)[:, is_free]
            for weights in (alpha, inverse[:, None])
        )
        images = np.hstack([images, self._noise_terms * alpha[:, None]])
        traces = np.append(traces.sum(axis=0, dtype=float), inverse.diagonal() @ self._noise_terms)
        return np.vstack([alpha @ images, traces, images.T @ inverse @ images])


def _maximize_evidence(blocks: list[_Block], is_free: np.ndarray, lower: Array) -> Array:
    """Return the parameters of `_Block.factorize` that maximise the evidence, each at least `lower`."""
    product_count, cell_count = int(is_free.sum()), sum(len(block.values) for block in blocks)

    def evaluate_evidence(parameters: Array) -> tuple[float, list[DenseCholesky]]:
        factors = [block.factorize(is_free, parameters) for block in blocks]
        terms = (f.log_determinant + f.solve(b.values)[1] for b, f in zip(blocks, factors, strict=True))
        return -0.5 * sum(terms), factors

    parameters = lower + np.where(np.arange(len(lower)) < product_count, 0.9 / product_count, 0.03)
    log_evidence, factors = evaluate_evidence(parameters)
    for step in range(_MAX_STEP_COUNT):
        PROGRESS_LOGGER.info(f"Fitting the prior of {product_count} products of levels, step {step + 1}")
        sums = np.sum([b.compute_derivatives(is_free, f) for b, f in zip(blocks, factors, strict=True)], 0)
        observed, expected, curvature = sums[0], sums[1], sums[2:]
        if step:
            floor = lower.copy()
            floor[product_count] = max(lower[product_count], parameters[product_count] / _MAX_NOISE_SHRINKAGE)
            target = floor + _solve_nonnegative_step(parameters - floor, observed - expected, curvature)
        else:  # MacKay's update finds each order of magnitude, from which Newton's steps converge
            target = np.maximum(parameters * observed / expected, lower)
        for fraction in 0.5 ** np.arange(6):
            candidate = parameters + fraction * (target - parameters)
            try:
                candidate_evidence, factors = evaluate_evidence(candidate)
            except NotPositiveDefiniteError:  # the kernels' rounding error exceeds the candidate's noise
                continue
            if candidate_evidence > log_evidence or not step:
                break
        else:
            break
        parameters, gain, log_evidence = candidate, candidate_evidence - log_evidence, candidate_evidence
        if step and fraction == 1 and gain < _MIN_GAIN_PER_CELL * cell_count:
            break
    return parameters


def _solve_nonnegative_step(start: Array, gradient: Array, curvature: Array) -> Array:
    """Return the x ≥ 0 that maximises the quadratic with `gradient` and `curvature` at `start`."""
    scale = np.sqrt(curvature.diagonal().clip(min=1e-30))
    factor = np.linalg.cholesky(
        curvature / np.outer(scale, scale) + _DAMPING * np.eye(len(scale)), upper=True
    )
    target = factor @ (start * scale) + solve_triangular(factor, gradient / scale, trans="T")
    return np.asarray(nnls(factor, target, maxiter=30 * len(scale))[0] / scale)
