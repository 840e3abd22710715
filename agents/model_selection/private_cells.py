"""Estimates the cells' means, and their errors, from noisy sums. This post-processing costs no ε."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from ...protocols.core.requests import Array
from ..learning.linalg.gram import Indices
from ..learning.maps.cells import sum_by_group
from ..learning.maps.lattice_index import NodeIndex, enumerate_box
from .private_sums import NoisySums, PublicGrid

FALSE_BLOCK_COUNT = 0.1
"""The expected number of empty blocks of one size that pass for occupied."""
MIN_BLOCK_COUNT = 3
"""One each for the mean, the variation and the noise."""
_MAX_FRACTION_VARIANCE = 0.25  # of any variable between 0 and 1


class _Blocks(NamedTuple):
    """Groups of cells, one per row."""

    sums: Array
    """Σv and Σ(1 − v)."""
    cell_counts: Array
    centroids: Array
    """In cell sides from the region's lower corner."""


@dataclass(frozen=True)
class NoisyMeans:
    """The blocks of cells whose counts stand out from the noise, one per row."""

    points: Array
    values: Array
    counts: Array
    noise_variances: Array
    """The variance that the privacy noise adds to each of `values`."""
    within_variance: float
    """The variance of a reading about its block's mean."""
    is_significant: bool
    """False if the noise hides nearly all counts. The blocks are then the largest, whatever their counts."""


def estimate_means(sums: NoisySums, grid: PublicGrid) -> NoisyMeans:
    """Return the means in `sums`, over the smallest blocks of `grid` in which the noise leaves one."""
    blocks = _find_significant_blocks(sums, grid.shape)
    if not (is_significant := len(blocks.sums) >= min(MIN_BLOCK_COUNT, prod(grid.shape))):
        coordinates = enumerate_box(grid.shape, len(grid.shape))
        block_indices = NodeIndex(2 * coordinates // grid.shape).inverse
        blocks = _pool_cells(sums.cell_sums, coordinates + 0.5, block_indices, sums.cell_noise_variance)

    entry_variances = blocks.cell_counts * sums.cell_noise_variance
    counts = np.maximum(blocks.sums.sum(axis=1), np.sqrt(2 * entry_variances))
    fractions = (0.5 + (blocks.sums[:, 0] - blocks.sums[:, 1]) / (2 * counts)).clip(0, 1)
    # By the delta method, for a / (a + b).
    noise_variances = entry_variances * (fractions**2 + (1 - fractions) ** 2) / counts**2
    # Σ(v − mean)² = n · mean · (1 − mean) − Σv(1 − v), and noise in the mean lowers the first term.
    scatter = counts @ (fractions * (1 - fractions) + noise_variances) - sums.moment
    scatter_variance = sums.moment_noise_variance + entry_variances @ (fractions**4 + (1 - fractions) ** 4)
    # Two standard errors are added, because error bars that are too narrow do more harm than wide ones.
    within_variance = (max(scatter, 0.0) + 2 * np.sqrt(scatter_variance)) / counts.sum()
    low, high = grid.value_range
    return NoisyMeans(
        grid.lower + blocks.centroids * grid.side,
        low + fractions * (high - low),
        np.maximum(counts, 1),
        np.minimum(noise_variances, _MAX_FRACTION_VARIANCE) * (high - low) ** 2,
        float(min(within_variance, _MAX_FRACTION_VARIANCE)) * (high - low) ** 2,
        is_significant,
    )


def _find_significant_blocks(sums: NoisySums, shape: tuple[int, ...]) -> _Blocks:
    """Return the cells with significant counts, and the blocks of 2, 4, … cells a side of the other cells.

    Pooling k cells multiplies the count by k, and its noise only by √k.
    """
    coordinates, cell_sums = enumerate_box(shape, len(shape)), sums.cell_sums
    accepted_blocks = []
    for level in range(max(shape).bit_length() + 1):
        block_indices = NodeIndex(coordinates >> level).inverse
        blocks = _pool_cells(cell_sums, coordinates + 0.5, block_indices, sums.cell_noise_variance)
        # The noise of a count exceeds its threshold with a probability of about exp(−log_odds). Its tail is
        # Gaussian for many cells, and exponential for few.
        log_odds = np.log(len(blocks.sums) / FALSE_BLOCK_COUNT)
        scale = np.sqrt(sums.cell_noise_variance / 2)
        thresholds = scale * np.maximum(np.sqrt(8 * blocks.cell_counts * log_odds), log_odds + 1)
        is_accepted = blocks.sums.sum(axis=1) > np.maximum(thresholds, 0.5)
        accepted_blocks.append([column[is_accepted] for column in blocks])
        is_remaining = ~is_accepted[block_indices]
        if not is_remaining.any():
            break
        coordinates, cell_sums = coordinates[is_remaining], cell_sums[is_remaining]
    return _Blocks(*map(np.concatenate, zip(*accepted_blocks, strict=True)))


def _pool_cells(cell_sums: Array, centres: Array, block_indices: Indices, noise_variance: float) -> _Blocks:
    """Return the blocks of the cells at `centres`, grouped by `block_indices`."""
    # A count within its noise barely locates the block's readings.
    weights = np.maximum(cell_sums.sum(axis=1, keepdims=True), np.sqrt(noise_variance))
    centroids = sum_by_group(weights * centres, block_indices) / sum_by_group(weights, block_indices)
    return _Blocks(
        sum_by_group(cell_sums, block_indices), np.bincount(block_indices).astype(float), centroids
    )
