"""Converts a tile of state format 1, which holds D and c of one robot's cells, back into such cells.

Every cell had weight 1, so h is a sum of as many unit Gaussians as there were cells, and gives their
centroids. c is linear in their values. It has fewer entries than a full tile has cells, so the part of the
values that it does not show is arbitrary, with the norm that the stored yᵀy requires. D, c and yᵀy do not
depend on it.
"""

import numpy as np
lazy from scipy import optimize

from ....protocols.gossip.records import CellIndex
from ...learning.linalg.gram import Array, Indices
from ...learning.maps.lattice import TILE_SIDE
from ...learning.maps.lattice_index import enumerate_box
from ..cell_blocks import BLOCK_SIDE
from ..cell_codec import CellSummary
from .tiles import UNIT_LATTICE, TileHeader, decode_tile, find_covered_tiles

_CANDIDATES_PER_SIDE = 3  # of a cell, for the first estimate of the centroids
_MIN_SINGULAR_VALUE = 1e-3  # of Φ: the values' parts below it barely show in c, and its quantization would
_MIN_POSITION_VARIANCE = 0.02
"""In squared cell sides. The stored variance has the field's slope removed already, so little more may be
removed; but it exceeds that of a station."""


def convert_tile(tile_index: CellIndex, body: bytes, reading_count: int) -> dict[CellIndex, CellSummary]:
    """Return cells that give the D, c and yᵀy of the tile `body`, which holds `reading_count` readings."""
    header, h, c = decode_tile(body)
    corner = BLOCK_SIDE * np.array(tile_index)
    lattice_tiles = find_covered_tiles(np.array([tile_index]))[0]

    def get_nodes(subdivisions: int) -> Array:
        side = subdivisions * TILE_SIDE
        coordinates = (side * lattice_tiles[:, None] + enumerate_box(side, 2)).reshape(-1, 2) / subdivisions
        return UNIT_LATTICE.from_lattice_coordinates(coordinates) - corner

    cells, centroids = _fit_centroids(get_nodes(2), h.ravel(), header.cell_count)
    values = _fit_values(_evaluate_gaussians(get_nodes(1), centroids) ** 0.5, c.ravel(), header)
    counts = np.diff(np.arange(len(cells) + 1) * reading_count // len(cells))
    variance = max(header.residual_variance_sum, 0) / (header.residual_dof_sum or 1)

    def compute_scatter(count: int) -> tuple[float, float, float]:
        position_scatter = (count - 1) * _MIN_POSITION_VARIANCE
        return position_scatter, position_scatter, (count - 1) * variance

    return {
        (int(x), int(y)): CellSummary(
            count, tuple(offset), value, compute_scatter(count), 0, header.has_negative
        )
        for (x, y), offset, value, count in zip(
            corner + cells, (centroids - cells).tolist(), values.tolist(), counts.tolist(), strict=True
        )
    }


def _evaluate_gaussians(nodes: Array, points: Array) -> Array:
    """Return what a cell at each of `points` adds to h at `nodes`, one column per point."""
    return np.asarray(np.exp(-np.sum((nodes[:, None] - points) ** 2, axis=2)))


def _fit_centroids(nodes: Array, h: Array, cell_count: int) -> tuple[Indices, Array]:
    """Return `cell_count` distinct cells of a tile, and a centroid in each, that give `h` at `nodes`."""
    is_near = (np.abs(nodes - BLOCK_SIDE / 2) < BLOCK_SIDE / 2 + 2).all(axis=1)
    nodes, h = nodes[is_near], h[is_near]
    candidates = enumerate_box(BLOCK_SIDE * _CANDIDATES_PER_SIDE + 1, 2) / _CANDIDATES_PER_SIDE
    masses = optimize.nnls(_evaluate_gaussians(nodes, candidates), h, maxiter=100 * len(candidates))[0]
    # Equal parts of the mass give one centroid each: an optimal transport from it to the heaviest cells.
    all_cells = enumerate_box(BLOCK_SIDE, 2)
    cell_masses = (
        (1 - _CANDIDATES_PER_SIDE * (np.abs(candidates[:, None] - all_cells - 0.5) - 0.5))
        .clip(0, 2)
        .prod(axis=2)
    )
    cell_masses *= (masses / cell_masses.sum(axis=1))[:, None]
    heaviest = np.argsort(-cell_masses.sum(axis=0), kind="stable")[:cell_count]
    centroids = (cell_masses[:, heaviest].T @ candidates + 1e-9 * (all_cells[heaviest] + 0.5)) / (
        cell_masses[:, heaviest].sum(axis=0)[:, None] + 1e-9
    )

    def compute_residuals(flat: Array) -> Array:
        return np.asarray(_evaluate_gaussians(nodes, flat.reshape(-1, 2)).sum(axis=1) - h)

    def compute_jacobian(flat: Array) -> Array:
        points = flat.reshape(-1, 2)
        return np.reshape(
            2 * (nodes[:, None] - points) * _evaluate_gaussians(nodes, points)[..., None], (len(nodes), -1)
        )

    centroids = optimize.least_squares(
        compute_residuals, centroids.ravel(), compute_jacobian, method="lm"
    ).x.reshape(-1, 2)
    distances = (np.abs(centroids[:, None] - all_cells - 0.5) - 0.5).clip(min=0)
    cells = all_cells[optimize.linear_sum_assignment(np.vecdot(distances, distances))[1]]
    return cells, centroids.clip(cells, cells + 1)


def _fit_values(transposed_design: Array, c: Array, header: TileHeader) -> Array:
    """Return values y for which `transposed_design` · y is `c`, with the offset and yᵀy of `header`."""
    left, singular_values, right = np.linalg.svd(transposed_design, full_matrices=False)
    is_shown = singular_values > _MIN_SINGULAR_VALUE
    components = np.where(is_shown, c @ left / np.maximum(singular_values, _MIN_SINGULAR_VALUE), 0)
    hidden_norm = max(header.sum_of_squares - float(components @ components), 0.0) ** 0.5
    components[~is_shown] = hidden_norm / max(int((~is_shown).sum()), 1) ** 0.5
    return np.asarray(header.offset + components @ right)
