"""Multigrid coarsening from one level of bases to the next, along one axis.

A coarse basis is a binomially weighted sum of seven fine neighbours along each axis. It is within 3% of a
Gaussian of twice the width, and its support is the union of theirs. With the prolongation matrix B, the
coarse level has Φ B, Bᵀ D B and Bᵀ c.

A row of Φ or D is zero outside a small box of nodes. So it is stored as a window: the values in that box.
"""

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from ..linalg.gram import Array, Indices
from .lattice_index import NodeIndex

BINOMIAL_KERNEL = np.array([1, 6, 15, 20, 15, 6, 1]) / 32
KERNEL_RADIUS = len(BINOMIAL_KERNEL) // 2
_CHUNK_VALUE_COUNT = 10_000  # the values per chunk, so that its temporaries fit in the cache


def get_coarsening_matrices(first_nodes: Indices, node_count: int) -> tuple[Indices, Array]:
    """Return the first coarse node and the matrix B for each run of `node_count` from `first_nodes`."""
    return (first_nodes - KERNEL_RADIUS + 1) >> 1, _build_parity_matrices(node_count).take(first_nodes & 1, 0)


def multiply_along_axis(windows: Array, axis: int, matrices: Array) -> Array:
    """Return each of `windows` multiplied along `axis` by the corresponding one of `matrices`."""
    transposed_windows = np.moveaxis(windows, axis + 1, -1)
    rows = transposed_windows.reshape(
        len(transposed_windows), prod(transposed_windows.shape[1:-1]), transposed_windows.shape[-1]
    )
    products = (rows @ matrices).reshape(*transposed_windows.shape[:-1], matrices.shape[-1])
    return np.asarray(np.moveaxis(products, -1, axis + 1))


class CoarseningOperator(NamedTuple):
    """The prolongation matrix B between two levels along one axis, in sparse form."""

    fine_indices: Indices  # per coarse node, the indices of its fine nodes; −1 for a missing one
    fine_node_count: int

    def restrict(self, values: Array) -> Array:
        """Return Bᵀ · `values`, which maps the fine level to the coarse one."""
        coarse_values: Array = np.append(values, 0.0)[self.fine_indices] @ BINOMIAL_KERNEL
        return coarse_values

    def prolong(self, weights: Array) -> Array:
        """Return B · `weights`, which maps the coarse level to the fine one."""
        sums = np.bincount(
            self.fine_indices.ravel() + 1,
            np.outer(weights, BINOMIAL_KERNEL).ravel(),
            self.fine_node_count + 1,
        )
        return np.asarray(sums[1:], dtype=float)


def coarsen_nodes(nodes: NodeIndex, axis: int) -> NodeIndex:
    """Return the nodes at twice the step along `axis` whose bases contain any of `nodes`."""
    axis_mask = np.arange(nodes.points.shape[1]) == axis
    shifts = np.array([1 - KERNEL_RADIUS, 3 - KERNEL_RADIUS, 5 - KERNEL_RADIUS, KERNEL_RADIUS])
    shifted_points = nodes.points[:, None] + axis_mask * shifts[:, None]
    return NodeIndex((shifted_points >> axis_mask).reshape(-1, len(axis_mask)))


def coarsen_axis(nodes: NodeIndex, gram: Array, axis: int) -> tuple[NodeIndex, Array, CoarseningOperator]:
    """Return the coarse nodes that cover `nodes` at twice the step along `axis`, Bᵀ D B, and B.

    `gram` and the result store each row of D as a window centred on its node.
    """
    axis_mask, coarse_nodes = np.arange(nodes.points.shape[1]) == axis, coarsen_nodes(nodes, axis)
    fine_indices = nodes.find_indices(
        (coarse_nodes.points << axis_mask) - KERNEL_RADIUS * axis_mask,
        tuple(np.where(axis_mask, len(BINOMIAL_KERNEL), 1)),
    )
    transposed_windows = np.moveaxis(gram, axis + 1, 1)
    side, slice_size = transposed_windows.shape[1], prod(transposed_windows.shape[2:])
    padded_windows = np.zeros((len(transposed_windows) + 1, *transposed_windows.shape[1:]))
    padded_windows[:-1] = transposed_windows
    matrix = _build_galerkin_matrix(side // 2)
    coarse_gram = np.empty((len(coarse_nodes), len(matrix), slice_size))
    chunk_size = 1 + _CHUNK_VALUE_COUNT // (side * slice_size)
    for offset in range(0, len(coarse_nodes), chunk_size):
        fine_windows = padded_windows.take(fine_indices[offset : offset + chunk_size], 0).reshape(
            -1, len(BINOMIAL_KERNEL) * side, slice_size
        )
        np.matmul(matrix, fine_windows, out=coarse_gram[offset : offset + chunk_size])
    windows = np.moveaxis(
        coarse_gram.reshape(len(coarse_nodes), len(matrix), *transposed_windows.shape[2:]), 1, axis + 1
    )
    return coarse_nodes, windows, CoarseningOperator(fine_indices, len(nodes))


@cache
def _build_galerkin_matrix(radius: int) -> Array:
    """Return the map from a coarse basis's concatenated fine windows of `radius` to its own window."""
    coarse_radius, kernel_indices = radius // 2 + KERNEL_RADIUS, np.arange(len(BINOMIAL_KERNEL))[:, None]
    taps = (
        kernel_indices
        + np.arange(-radius, radius + 1)
        - 2 * np.arange(-coarse_radius, coarse_radius + 1)[:, None, None]
    )
    weights: Array = BINOMIAL_KERNEL[kernel_indices] * _get_kernel_weights(taps)
    return weights.reshape(len(taps), -1)


@cache
def _build_parity_matrices(node_count: int) -> Array:
    """Return B for a run of `node_count` nodes that starts at an even index, and at an odd one."""
    taps = np.arange(node_count)[:, None] - 2 * np.arange((node_count + 1) // 2 + KERNEL_RADIUS)
    return np.stack([_get_kernel_weights(taps + 2 * KERNEL_RADIUS - 1 + parity) for parity in (0, 1)])


def _get_kernel_weights(taps: Indices) -> Array:
    """Return `BINOMIAL_KERNEL` at the indices `taps`, with 0 for those out of range."""
    return np.array([0, *BINOMIAL_KERNEL, 0]).take(taps + 1, mode="clip")
