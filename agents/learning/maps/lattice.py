"""The finest Gaussians of a map, on an infinite lattice, and the sufficient statistics of readings on it.

A product of two Gaussians is a Gaussian at their midpoint, so

    D[i, j] = exp(−‖μ_i − μ_j‖² / 4σ²) · h((μ_i + μ_j) / 2),    h(m) = Σ_x weight · exp(−‖x − m‖² / σ²).

h and c are stored in square tiles. Both are smooth, and exactly zero beyond a few steps from the readings.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import ceil, cos, erf, prod, radians, sin, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..linalg.gram import Array, Indices
from .binning import BinnedReadings, CellStatistics, Observations, Weighting, bin_readings
from .lattice_index import NodeIndex, enumerate_box

# The ratio of step to width at which `coarsening` doubles the width. Gaussians at this spacing still sum to
# a constant within 1e-4, and in two dimensions there are half as many as at one per width.
DEFAULT_SPACING = sqrt(2)
TILE_SIDE = 4  # nodes along a tile's side
TAIL_CUTOFF = 1e-5  # the value of a Gaussian, or of the overlap of two, below which it is truncated
CHUNK_VALUE_COUNT = 40_000  # the terms of a sum per chunk, so that they fit in the cache


@dataclass(frozen=True)
class Lattice:
    """Gaussians of one width at origin + step · i, for all integer vectors i."""

    width: tuple[float, ...]
    step: tuple[float, ...]
    origin: tuple[float, ...]
    angle: float = 0.0
    """The rotation of the first two axes about `origin`, in degrees from x towards y."""

    @classmethod
    def from_width(
        cls, width: Sequence[float], spacing: float = DEFAULT_SPACING, angle: float = 0.0
    ) -> Lattice:
        """Return the lattice through the origin whose step is `spacing` times `width`."""
        return cls(tuple(width), tuple(spacing * side for side in width), (0.0,) * len(width), angle)

    @property
    def axis_count(self) -> int:
        return len(self.width)

    @property
    def directions(self) -> Array:
        """The unit vector of each of the lattice's axes, one per row."""
        return build_rotation(self.angle, self.axis_count)

    @property
    def coordinate_widths(self) -> Array:
        """The width of a Gaussian's section along each axis of the coordinates: `width`, unless rotated."""
        if not self.angle:
            return np.array(self.width)
        return np.asarray(1 / np.linalg.norm(self.directions.T / self.width, axis=1))

    @property
    def spacing(self) -> Array:
        """The step divided by the width, per axis."""
        return np.divide(self.step, self.width)

    @property
    def basis_sum(self) -> float:
        """Σ φ, the constant sum of all the Gaussians."""
        return float(np.prod(np.sqrt(2 * np.pi) / self.spacing))

    @property
    def squared_basis_sum(self) -> float:
        """Σ φ², on average: the field's variance when every γ is 1."""
        return float(np.prod(np.sqrt(np.pi) / self.spacing))

    @property
    def support_radius(self) -> int:
        """The number of steps from a reading's nearest node within which it contributes."""
        return ceil(sqrt(-2 * np.log(TAIL_CUTOFF)) / float(self.spacing.min()) - 0.5)

    @property
    def overlap_radius(self) -> int:
        """The number of steps within which two Gaussians overlap."""
        return max(ceil(sqrt(-4 * np.log(TAIL_CUTOFF)) / float(self.spacing.min()) - 1), 1)

    @property
    def cell_side(self) -> Array:
        """The side of the cells in which readings are averaged, per axis: one width.

        A denser lattice is a single level as wide as the field's features, which such cells would blur. Its
        cells are a quarter of a width.
        """
        return np.multiply(self.coordinate_widths, 1.0 if self.spacing.min() > 1.2 else 0.25)

    def to_lattice_coordinates(self, points: Array) -> Array:
        """Return `points` in steps from the origin."""
        offsets = points - self.origin
        return np.asarray((offsets @ self.directions.T if self.angle else offsets) / self.step)

    def from_lattice_coordinates(self, coordinates: Array) -> Array:
        """Invert `to_lattice_coordinates`."""
        offsets = coordinates * self.step
        return np.asarray((offsets @ self.directions if self.angle else offsets) + self.origin)

    def evaluate_axis_factors(self, coordinates: Array, subdivisions: int = 1) -> tuple[Indices, list[Array]]:
        """Return the first node of each point's window, and per axis the Gaussians' values in that window.

        `coordinates` are in steps. The nodes are those of a lattice with `subdivisions` nodes per step.
        """
        first_nodes = np.rint(coordinates).astype(np.intp) - self.support_radius
        offsets = np.arange(2 * self.support_radius * subdivisions + 1) / subdivisions
        axes = zip((coordinates - first_nodes).T, self.spacing, strict=True)
        factors = [np.exp(-0.5 * (spacing * (x[:, None] - offsets)) ** 2) for x, spacing in axes]
        return first_nodes * subdivisions, factors

    def compute_overlaps(self, shifts: Indices) -> Array:
        """Return D[i, j] / h for each row j − i of `shifts`, rescaled to compensate for truncation."""
        overlaps, radius = np.ones(len(shifts)), self.overlap_radius
        for shift, spacing in zip(shifts.T, self.spacing, strict=True):
            kernel = np.exp(-((np.arange(-2 * radius, 2 * radius + 1) * spacing) ** 2) / 4)
            overlaps *= kernel[2 * radius + shift] * kernel.sum() / kernel[radius : 3 * radius + 1].sum()
        return overlaps

    def find_tiles_near(self, polygons: Array) -> Indices:
        """Return the tiles to which readings can contribute from `polygons`, each given by its vertices."""
        nodes = np.rint(self.to_lattice_coordinates(polygons)).astype(np.intp)
        lower_nodes, upper_nodes = nodes.min(axis=1), nodes.max(axis=1)
        first_tiles = (lower_nodes - self.support_radius) // TILE_SIDE
        last_tiles = (upper_nodes + self.support_radius) // TILE_SIDE
        shifts = enumerate_box(tuple((last_tiles - first_tiles).max(axis=0, initial=0) + 1), self.axis_count)
        tiles = np.minimum(first_tiles[:, None] + shifts, last_tiles[:, None])
        return NodeIndex(tiles.reshape(-1, self.axis_count)).points

    def bin_readings(self, readings: Observations, offset: float, weighting: Weighting) -> BinnedReadings:
        """Return the distinct `readings`, minus `offset`, averaged in cells of `cell_side`."""
        side = self.cell_side
        readings = readings.drop_duplicates()
        cell_coordinates = (readings.points - self.origin) / side
        binned = bin_readings(
            Observations(cell_coordinates, readings.values - offset, readings.std), weighting
        )
        return binned._replace(points=binned.points * side + self.origin)

    def compute_statistics(
        self, tiles: Indices, readings: Observations, offset: float, weighting: Weighting
    ) -> LatticeStatistics:
        """Return the statistics of local `readings`, minus `offset`. `tiles` must cover their support."""
        return self.compute_binned_statistics(tiles, self.bin_readings(readings, offset, weighting), offset)

    def compute_binned_statistics(
        self, tiles: Indices, binned: BinnedReadings, offset: float
    ) -> LatticeStatistics:
        """Return the statistics of `binned`, whose values are relative to `offset`."""
        tile_index = NodeIndex(tiles)
        coordinates = self.to_lattice_coordinates(binned.points)
        h = self._scatter_add(tile_index, coordinates, binned.weights, 2)
        # Compensating for the truncated tails keeps yᵀy − cᵀw accurate to 1e-7 for a smooth field.
        retained_fraction = prod(
            erf((self.support_radius + 0.5) * spacing / sqrt(2)) for spacing in self.spacing
        )
        c = self._scatter_add(tile_index, coordinates, binned.weights * binned.values / retained_fraction, 1)
        return LatticeStatistics(self, tile_index.points, h, c, binned.cell_statistics, offset)

    def _scatter_add(self, tiles: NodeIndex, coordinates: Array, coefficients: Array, power: int) -> Array:
        """Return Σ `coefficients` · Gaussian^`power` in `tiles`, on a lattice with `power` nodes per step."""
        side, window = TILE_SIDE * power, 2 * self.support_radius * power + 1
        flat_sums = np.zeros(len(tiles) * side**self.axis_count)
        chunk_size = max(1, max(CHUNK_VALUE_COUNT, len(flat_sums)) // window**self.axis_count)
        for offset in range(0, len(coordinates), chunk_size):
            first_nodes, factors = self.evaluate_axis_factors(
                coordinates[offset : offset + chunk_size], power
            )
            terms = compute_row_outer(
                [coefficients[offset : offset + chunk_size, None], *(factor**power for factor in factors)]
            )
            flat_sums += np.bincount(
                _compute_flat_indices(tiles, side, first_nodes, window).ravel(), terms.ravel(), len(flat_sums)
            )
        return flat_sums.reshape(len(tiles), *[side] * self.axis_count)


@dataclass(frozen=True, eq=False)
class LatticeStatistics:
    """The statistics of binned readings on a lattice. They are additive for equal `tiles` and `offset`."""

    lattice: Lattice
    tiles: Indices  # in ascending order, one per row; tile t starts at node TILE_SIDE · t
    h: Array  # per tile, at every half step
    c: Array  # per tile, at every node
    cell_statistics: CellStatistics
    offset: float  # subtracted from every value

    def pack(self) -> list[Array]:
        """Return h, c and each cell statistic as the arrays to sum over a network."""
        return [
            self.h.ravel(),
            self.c.ravel(),
            *(np.array([value], dtype=float) for value in self.cell_statistics),
        ]

    def unpack(self, parts: Sequence[Array]) -> LatticeStatistics:
        """Return the statistics on this instance's tiles whose `pack()` is `parts`."""
        h, c = parts[0].reshape(self.h.shape), parts[1].reshape(self.c.shape)
        return replace(self, h=h, c=c, cell_statistics=self.unpack_cell_statistics(parts))

    @staticmethod
    def unpack_cell_statistics(parts: Sequence[Array]) -> CellStatistics:
        """Return the cell statistics in `parts`, a result of `pack()`."""
        return CellStatistics(*(float(part[0]) for part in parts[2:]))

    def extract_midpoint_values(self, triangle: Array) -> Array:
        """Return h from D's upper `triangle`, using the entry between the two nodes around each midpoint."""
        nodes, node_count, axis_count = self.get_nodes(), self.c.size, self.lattice.axis_count
        tiles, h = NodeIndex(self.tiles), np.zeros(self.h.size)
        neighbours = _compute_flat_indices(tiles, TILE_SIDE, nodes, 2)
        rows, columns = np.sort(
            [np.broadcast_to(np.arange(node_count)[:, None], neighbours.shape), neighbours], axis=0
        )
        entries = triangle.take(rows * (2 * node_count - rows - 1) // 2 + columns, mode="clip") * (
            neighbours >= 0
        )
        overlaps = self.lattice.compute_overlaps(enumerate_box(2, axis_count))
        h[_compute_flat_indices(tiles, 2 * TILE_SIDE, 2 * nodes, 2)] = entries / overlaps
        return h

    def get_nodes(self) -> Indices:
        """Return the lattice coordinates of the tiles' nodes, one per row, in the order of `c`."""
        nodes: Indices = TILE_SIDE * self.tiles[:, None] + enumerate_box(TILE_SIDE, self.lattice.axis_count)
        return nodes.reshape(-1, self.lattice.axis_count)

    def compute_gram_windows(self) -> Array:
        """Return each node's row of D, as a flat window over the nodes within `overlap_radius` of it."""
        node_offsets = enumerate_box(TILE_SIDE, self.lattice.axis_count)[:, None]
        shifts = self._window_offsets
        overlaps = self.lattice.compute_overlaps(shifts - self.lattice.overlap_radius)
        overlaps[overlaps <= TAIL_CUTOFF**2] = 0
        values: Array = self._gather_neighbours(self.h, 2 * node_offsets + shifts, 0.0)
        values *= overlaps
        values *= self._gather_neighbours(np.ones(self.c.shape, bool), node_offsets + shifts, False)
        return values

    def build_sparse_gram(self) -> sparse.csr_array:
        """Return D over all the tiles' nodes as a sparse matrix."""
        node_offsets = enumerate_box(TILE_SIDE, self.lattice.axis_count)[:, None]
        values = self.compute_gram_windows()
        column_indices = self._gather_neighbours(
            np.arange(self.c.size).reshape(self.c.shape), node_offsets + self._window_offsets, 0
        )
        is_nonzero = values != 0
        indptr = np.append(0, is_nonzero.sum(axis=1).cumsum())
        return sparse.csr_array(
            (values[is_nonzero], column_indices[is_nonzero], indptr), shape=(self.c.size,) * 2
        )

    @property
    def _window_offsets(self) -> Indices:
        return enumerate_box(2 * self.lattice.overlap_radius + 1, self.lattice.axis_count)

    def _gather_neighbours(self, tiled: NDArray[Any], offsets: Indices, fill_value: float) -> NDArray[Any]:
        """Return, per node, the entries of `tiled` at `offsets`, or `fill_value` outside the tiles.

        The offsets are relative to the entry `overlap_radius` before the start of the node's tile.
        """
        radius, side = self.lattice.overlap_radius, tiled.shape[-1]
        window = side + 2 * radius
        window_indices = np.ravel_multi_index(
            tuple(np.moveaxis(offsets, -1, 0)), [window] * self.lattice.axis_count
        )
        flat_indices = _compute_flat_indices(NodeIndex(self.tiles), side, side * self.tiles - radius, window)
        patches = np.append(tiled, fill_value)[flat_indices.clip(min=-1)]
        return np.reshape(patches.take(window_indices, axis=1), (self.c.size, -1))


def build_rotation(angle: float, axis_count: int) -> Array:
    """Return the unit vectors of `axis_count` axes as rows, with the first two turned by `angle` degrees."""
    rotation = np.eye(axis_count)
    if angle:
        cosine, sine = cos(radians(angle)), sin(radians(angle))
        rotation[:2, :2] = [[cosine, sine], [-sine, cosine]]
    return rotation


def compute_row_outer(factors: Sequence[NDArray[Any]], combine: np.ufunc = np.multiply) -> NDArray[Any]:
    """Return the flattened row-wise outer product of `factors`, with `combine` as the product."""
    return reduce(
        lambda a, b: combine(a[:, :, None], b[:, None, :]).reshape(len(a), a.shape[1] * b.shape[1]), factors
    )


def _compute_flat_indices(tiles: NodeIndex, side: int, corners: Indices, window: int) -> Indices:
    """Return the flat index in a tiled array of each point in the `window` at each of `corners`.

    `side` is a tile's side. The index is negative for a point outside all `tiles`.
    """
    axis_count, span = corners.shape[1], (window + side - 2) // side + 1
    nearby_tiles = tiles.find_indices(corners // side, span)
    # The pattern is the same for all corners with the same offset within their tile.
    corner_offsets = NodeIndex(corners % side)
    coordinates = corner_offsets.points.T[:, :, None] + np.arange(window)
    powers = np.arange(axis_count)[::-1, None, None]
    tile_offsets = compute_row_outer(list(coordinates // side * span**powers), np.add)
    entry_offsets = compute_row_outer(list(coordinates % side * side**powers), np.add)
    flat_indices: Indices = (
        np.take_along_axis(nearby_tiles, tile_offsets[corner_offsets.inverse], axis=1) * side**axis_count
    )
    flat_indices += entry_offsets[corner_offsets.inverse]
    return flat_indices
