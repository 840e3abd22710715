"""A dictionary's D and c from the cells themselves, for maps of few cells.

The lattice's sums need a window of D around every node near a reading, whatever the number of cells. In three
dimensions a window has up to 13³ values, and most nodes are margin. The cells' design matrix is far smaller.
"""

from functools import reduce

import numpy as np

from ..linalg.dense_fit import DesignGram
from ..linalg.gram import Array, Indices
from .binning import BinnedReadings, CellStatistics
from .coarsening import coarsen_nodes
from .lattice_index import NodeIndex
from .level_plan import LevelPlan, LinearSystem
from .levels import MultiscaleBasis

MAX_CELL_COUNTS = {1: 600, 2: 600, 3: 2000}
"""By the number of axes: up to this many cells, dense fits are faster than multifrontal ones."""
_ADDITIVE_PART_COUNT = 2 + len(CellStatistics._fields)  # of `LatticeStatistics.pack`


def pack_cells(binned: BinnedReadings) -> list[Array]:
    """Return a list of one flat table of each cell's position, value and weight, or [] if they are many."""
    cell_count, axis_count = binned.points.shape
    if not 0 < cell_count <= MAX_CELL_COUNTS[axis_count]:
        return []
    return [np.column_stack([binned.points, binned.values, binned.weights]).ravel()]


def split_cell_table(global_sum: list[Array]) -> tuple[list[Array], Array | None]:
    """Return the additive parts of `global_sum`, and the table from `pack_cells` if one follows them."""
    return global_sum[:_ADDITIVE_PART_COUNT], next(iter(global_sum[_ADDITIVE_PART_COUNT:]), None)


def build_from_cells(
    plan: LevelPlan, lattice_nodes: Indices, cell_table: Array, centred: bool
) -> LinearSystem:
    """Return the system of the cells in `cell_table`. `lattice_nodes` must cover their support."""
    table = cell_table.reshape(-1, plan.lattice.axis_count + 2)
    points, values, weights = table[:, :-2], table[:, -2], table[:, -1]
    shift = float(np.average(values, weights=weights)) if centred else 0.0
    sqrt_weights = np.sqrt(weights)

    candidate_levels = [NodeIndex(lattice_nodes)]
    for _ in range(plan.level_count - 1):
        candidate_levels.append(reduce(coarsen_nodes, range(plan.lattice.axis_count), candidate_levels[-1]))
    candidates = MultiscaleBasis(plan.lattice, candidate_levels, np.arange(sum(map(len, candidate_levels))))
    windows = [
        (indices, window * sqrt_weights[:, None]) for indices, window in candidates.evaluate_by_level(points)
    ]
    # An absent node has the index −1, which is the extra last entry of each array below.
    diagonal = np.zeros(candidates.size + 1)
    for indices, window in windows:
        np.add.at(diagonal, indices.ravel(), window.ravel() ** 2)
    masks = [
        plan.select_nodes(level, nodes.points, diagonal[candidates.node_basis_indices[level][:-1]])
        for level, nodes in enumerate(candidate_levels)
    ]
    basis, _ = plan.order_bases(
        [NodeIndex(nodes.points[mask]) for nodes, mask in zip(candidate_levels, masks, strict=True)]
    )
    basis_indices = np.full(candidates.size + 1, -1)
    basis_indices[np.flatnonzero(np.concatenate(masks))[basis.order]] = np.arange(basis.size)
    transposed_design = np.zeros((basis.size + 1, len(points)))
    for indices, window in windows:
        transposed_design[basis_indices[indices], np.arange(len(points))[:, None]] = window
    gram = DesignGram(transposed_design[:-1], sqrt_weights * (values - shift))
    return LinearSystem(
        basis, gram, gram.transposed_design @ gram.values, shift, shift**2 * float(weights.sum())
    )
