"""FMLM on a large grid by block-coordinate ascent over tiles, with no matrix over all active bases.

With the other γ fixed, the evidence in a tile's γ is that of a small problem whose D and c are Schur
complements. Solving it is exact block-coordinate ascent, so the fixed points are still equation (11). The
tiles form strips. Distant Gaussians do not overlap, so all bases on one side of a strip affect it through a
narrow front, and the fronts are computed recursively, as in a Kalman smoother. Each sweep shifts the tiles,
so that no pair of neighbours is always separated.
"""

from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from ..linalg.gram import Array, GridGeometry, Indices
from ..progress import PROGRESS_LOGGER
from .active_set import CONVERGED, ITERATION_LIMIT, NormalizedProblem, SearchResult, maximize_evidence
from .schur import (
    build_bordered_block,
    compute_coupling_radius,
    compute_fixed_point_residual,
    compute_schur_complement,
    solve_subproblem,
    whiten_rows,
)

TILE_BASIS_COUNT = 400
MIN_DISTINCT_BASIS_COUNT = 1200
"""The minimum count of bases at least one width apart. A smaller map is faster to solve without tiles."""
MARGIN_WIDTHS = 3
"""A tile is solved again if a γ within this many widths of it has changed."""
GAMMA_TOLERANCE = 1e-3
"""The relative change below which a γ has converged."""
COARSE_GAMMA_TOLERANCE = 0.05
"""The tolerance that applies if a search over all bases follows the sweeps."""
MAX_FULL_SEARCH_SIZE = 3500
"""The largest N for which a few Newton steps over all bases cost less than the last sweeps."""
MAX_SWEEPS = 300

type Tile = tuple[slice, ...]


class _Front(NamedTuple):
    """The effect of the active bases on one side of a separator, after eliminating the distant ones."""

    boundary: Indices
    """The active bases within the coupling radius of the separator."""
    schur_update: Array
    """The matrix to subtract from D over `boundary` and the shared bases, bordered by c."""


def should_use_tiles(grid: GridGeometry) -> bool:
    """Return whether `grid` has enough tiles and distinct bases to amortize the Schur complements."""
    tile_count = prod(max(n / side, 1) for n, side in zip(grid.shape, _compute_tile_shape(grid), strict=True))
    distinct_count = prod(max(n * min(step, 1), 1) for n, step in zip(grid.shape, grid.spacing, strict=True))
    return tile_count >= 3 and distinct_count >= MIN_DISTINCT_BASIS_COUNT


def search_block_coordinate(
    problem: NormalizedProblem, grid: GridGeometry, initial_gamma: Array
) -> SearchResult:
    """Sweep the tiles of `grid` from `initial_gamma` until γ converges, or for `MAX_SWEEPS` sweeps.

    Each sweep counts as one iteration. A small problem is then refined by a full active-set search.
    """
    use_full_search = len(initial_gamma) <= MAX_FULL_SEARCH_SIZE
    sweeper = _TileSweeper(
        problem, grid, initial_gamma, COARSE_GAMMA_TOLERANCE if use_full_search else GAMMA_TOLERANCE
    )
    sweep_count = 0
    while sweeper.relative_change.max() >= sweeper.tolerance:
        if sweep_count == MAX_SWEEPS:
            return SearchResult(sweeper.gamma, ITERATION_LIMIT, sweep_count)
        unconverged_fraction = np.mean(sweeper.relative_change >= sweeper.tolerance)
        PROGRESS_LOGGER.info(
            f"FMLM, sweep {sweep_count + 1}: {unconverged_fraction:.0%} of the γ not converged"
        )
        sweeper.run_sweep(shift=sweep_count * 0.382 % 1)  # golden-ratio shifts have low discrepancy
        sweep_count += 1
    result = (
        maximize_evidence(problem, sweeper.gamma)
        if use_full_search
        else SearchResult(sweeper.gamma, CONVERGED, 0)
    )
    return result._replace(iterations=sweep_count + result.iterations)


def _compute_tile_shape(grid: GridGeometry) -> list[int]:
    """Return a tile's side lengths: at least the overlap radius, so a strip's fronts are uncoupled."""
    side = round(TILE_BASIS_COUNT ** (1 / max(1, sum(n > 1 for n in grid.shape))))
    return [max(side, steps) for steps in grid.overlap_radius]


class _TileSweeper:
    """The state of the block-coordinate ascent: γ, and each γ's latest relative change."""

    def __init__(
        self, problem: NormalizedProblem, grid: GridGeometry, initial_gamma: Array, tolerance: float
    ) -> None:
        self.problem, self.grid, self.tolerance = problem, grid, tolerance
        self.gamma = initial_gamma.copy()
        self.basis_indices = np.arange(prod(grid.shape)).reshape(grid.shape)
        # The constant belongs to every tile.
        self.shared_indices = np.arange(self.basis_indices.size, len(initial_gamma))
        self.relative_change = np.full(grid.shape, np.inf)  # of each γ, when its tile was last solved
        self.axis = int(np.argmax(grid.shape))
        self.coupling_radius = grid.overlap_radius[self.axis]
        self.axis_coordinates = np.indices(grid.shape)[self.axis].ravel()

    def run_sweep(self, shift: float) -> None:
        """Solve every unconverged tile, with the tiles offset by the fraction `shift` of a side."""
        if self.gamma.any():
            self.coupling_radius = compute_coupling_radius(self.grid, self.gamma)[self.axis]
        spans = [
            _partition_axis(n, side, shift)
            for n, side in zip(self.grid.shape, _compute_tile_shape(self.grid), strict=True)
        ]
        strips, pending_tiles = spans[self.axis], []
        for strip in strips:
            spans[self.axis] = [strip]
            pending_tiles.append(list(filter(self._needs_update, product(*spans))))
        first_strip_index, *_, last_strip_index = [i for i, tiles in enumerate(pending_tiles) if tiles] * 2
        empty_front = _Front(np.empty(0, dtype=np.intp), np.zeros((len(self.shared_indices) + 1,) * 2))
        next_fronts, previous_front = {len(strips) - 1: empty_front}, empty_front
        for i in range(len(strips) - 1, first_strip_index, -1):
            next_fronts[i - 1] = self._advance_front(next_fronts[i], strips[i], backwards=True)
        for i, strip in enumerate(strips[: last_strip_index + 1]):
            if pending_tiles[i]:
                self._solve_strip(strip, pending_tiles[i], previous_front, next_fronts.pop(i))
            if i < last_strip_index:
                previous_front = self._advance_front(previous_front, strip, backwards=False)

    def _solve_strip(
        self, strip: slice, tiles: list[Tile], previous_front: _Front, next_front: _Front
    ) -> None:
        """Solve the `tiles` of `strip` in turn, given the fronts on both sides of it."""
        needed_mask = self.gamma > 0
        for tile in tiles:
            needed_mask[self.basis_indices[tile]] = True
        strip_indices, radius = self._get_strip_indices(strip), self.coupling_radius
        strip_indices = strip_indices[needed_mask[strip_indices]]
        indices = np.concatenate([strip_indices, self.shared_indices])
        matrix = build_bordered_block(self.problem, indices, indices)
        previous_overlap_end, next_overlap_start = self.axis_coordinates[strip_indices].searchsorted(
            [strip.start + radius, strip.stop - radius]
        )
        self._apply_front(previous_front, matrix, strip_indices, slice(0, previous_overlap_end))
        self._apply_front(next_front, matrix, strip_indices, slice(next_overlap_start, len(strip_indices)))
        offsets = self._invert_indices(indices)
        for tile in tiles:
            tile_indices = np.concatenate([self.basis_indices[tile].ravel(), self.shared_indices])
            fixed_indices = np.setdiff1d(
                strip_indices[self.gamma[strip_indices] > 0], tile_indices, assume_unique=True
            )
            order = np.concatenate([offsets[fixed_indices], offsets[tile_indices], [len(indices)]])
            submatrix = matrix.take(order, 0).take(order, 1)
            self._solve_tile(
                tile, tile_indices, compute_schur_complement(submatrix, self.gamma[fixed_indices])
            )

    def _solve_tile(self, tile: Tile, indices: Indices, bordered: Array) -> None:
        """Update γ at `tile`'s `indices` from their Schur complement `bordered`, and record the change."""
        if compute_fixed_point_residual(self.problem, self.gamma, indices, bordered) < GAMMA_TOLERANCE:
            self.relative_change[tile] = 0
            return
        relative_change = solve_subproblem(self.problem, self.gamma, indices, bordered)
        tile_change = relative_change[: len(relative_change) - len(self.shared_indices)]
        self.relative_change[tile] = tile_change.reshape(self.relative_change[tile].shape)

    def _needs_update(self, tile: Tile) -> bool:
        """Return whether a γ within `MARGIN_WIDTHS` of `tile` changed by at least the tolerance."""
        margins = zip(tile, self.grid.count_steps(MARGIN_WIDTHS), strict=True)
        neighbourhood = tuple(
            slice(max(span.start - margin, 0), span.stop + margin) for span, margin in margins
        )
        return bool(self.relative_change[neighbourhood].max() >= self.tolerance)

    def _get_strip_indices(self, strip: slice) -> Indices:
        """Return the indices of the bases in `strip`, sorted along the sweep axis."""
        return np.moveaxis(self.basis_indices, self.axis, 0)[strip].ravel()

    def _advance_front(self, front: _Front, strip: slice, backwards: bool) -> _Front:
        """Return `front` advanced across `strip`. Two half steps cost less than one full step."""
        middle = (strip.start + strip.stop) // 2
        halves = [slice(strip.start, middle), slice(middle, strip.stop)]
        for half in reversed(halves) if backwards else halves:
            front = self._eliminate_strip(front, half, (half.start if backwards else half.stop) - 0.5)
        return front

    def _eliminate_strip(self, front: _Front, strip: slice, separator: float) -> _Front:
        """Return the front at `separator`, which is on the opposite side of `strip` from `front`."""
        strip_indices = self._get_strip_indices(strip)
        active = np.concatenate([front.boundary, strip_indices[self.gamma[strip_indices] > 0]])
        is_coupled = np.abs(self.axis_coordinates[active] - separator) < self.coupling_radius
        eliminated, boundary = active[~is_coupled], active[is_coupled]
        order = np.concatenate([eliminated, boundary, self.shared_indices])
        matrix = build_bordered_block(self.problem, order, order)
        original_block = matrix[len(eliminated) :, len(eliminated) :].copy()
        front_indices = np.concatenate([front.boundary, self.shared_indices])
        offsets = np.append(self._invert_indices(order)[front_indices], len(order))
        matrix[np.ix_(offsets, offsets)] -= front.schur_update
        return _Front(boundary, original_block - compute_schur_complement(matrix, self.gamma[eliminated]))

    def _apply_front(self, front: _Front, matrix: Array, strip_indices: Indices, coupled: slice) -> None:
        """Subtract from a strip's `matrix`, in place, the Schur update of all bases behind `front`.

        `coupled` selects the `strip_indices` that overlap the front's boundary.
        """
        boundary_size, border_size = len(front.boundary), len(self.shared_indices) + 1
        if not front.schur_update.any() and not boundary_size:
            return
        column_indices = np.concatenate([front.boundary, strip_indices[coupled], self.shared_indices])
        rows = build_bordered_block(self.problem, front.boundary, column_indices)[:-1]
        rows[:, :boundary_size] -= front.schur_update[:boundary_size, :boundary_size]
        rows[:, -border_size:] -= front.schur_update[:boundary_size, boundary_size:]
        whitened_rows = whiten_rows(rows, self.gamma[front.boundary])
        update = whitened_rows.T @ whitened_rows
        matrix[coupled, coupled] -= update[:-border_size, :-border_size]
        matrix[coupled, -border_size:] -= update[:-border_size, -border_size:]
        matrix[-border_size:, coupled] -= update[-border_size:, :-border_size]
        matrix[-border_size:, -border_size:] -= (
            update[-border_size:, -border_size:] + front.schur_update[boundary_size:, boundary_size:]
        )

    def _invert_indices(self, indices: Indices) -> Indices:
        """Return the offset in `indices` of each basis that it contains. Other entries are undefined."""
        offsets = np.empty(len(self.gamma), dtype=np.intp)
        offsets[indices] = np.arange(len(indices))
        return offsets


def _partition_axis(length: int, side: int, shift: float) -> list[slice]:
    """Split `range(length)` into slices of `side` steps, offset by the fraction `shift` of a side.

    An end slice of at most a fifth of `side` is merged with its neighbour.
    """
    splits = [
        split for split in range(round(shift * side), length, side) if side / 5 < split < length - side / 5
    ]
    splits = splits if length > side else []
    return [slice(low, high) for low, high in zip([0, *splits], [*splits, length], strict=True)]
