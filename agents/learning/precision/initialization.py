"""Initial graphs for the search.

From the empty graph, the first node of a sweep connects to every node that it correlates with, however
indirectly. On strongly dependent data, that star is a local minimum for single-block changes.
"""

from itertools import product

import numpy as np

from .layout import Array, Graph
from .problem import WhitenedProblem
from .refit import invert_positive_definite


def find_significant_partial_correlations(
    problem: WhitenedProblem, penalty: Array, effective_samples: float
) -> Graph:
    """Return the graph of node pairs whose partial correlations in S⁻¹ gain more than twice `penalty`."""
    blocks = problem.blocks
    gains = blocks.sum_blocks(blocks.compute_coherence(invert_positive_definite(problem.S)) ** 2)
    # Conditioning on the other columns consumes one degree of freedom each.
    conditioning_counts = blocks.column_count - np.add.outer(blocks.sizes, blocks.sizes)
    graph: Graph = gains * (1 - conditioning_counts / effective_samples) > 2 * penalty
    np.fill_diagonal(graph, False)
    return graph


def find_chow_liu_forest(problem: WhitenedProblem, penalty: Array) -> tuple[Graph, float]:
    """Return the Chow–Liu forest under `penalty`, computed by Prim's algorithm, and its objective."""
    blocks = problem.blocks
    gains = _compute_edge_gains(problem, penalty)
    graph = np.zeros(gains.shape, dtype=bool)
    unvisited_mask = np.ones(blocks.node_count, dtype=bool)
    best_gain, parent = np.zeros(blocks.node_count), np.zeros(blocks.node_count, dtype=np.intp)
    for _ in range(blocks.node_count):
        node = int(np.argmax(np.where(unvisited_mask, best_gain, -1)))
        if best_gain[node] > 0 and problem.can_add_edge(graph, node, int(parent[node])):
            graph[node, parent[node]] = graph[parent[node], node] = True
        unvisited_mask[node] = False
        is_improved = gains[node] > best_gain
        best_gain[is_improved], parent[is_improved] = gains[node, is_improved], node
    return graph, blocks.column_count - float(gains[graph].sum()) / 2


def _compute_edge_gains(problem: WhitenedProblem, penalty: Array) -> Array:
    """Return the objective's decrease for each edge of a forest: −log det(I − S_ij S_ji) − 2λ_ij.

    It is 0 for an edge that a sweep would reject, since the χ² rule is too permissive for this larger gain.
    """
    blocks = problem.blocks
    is_admissible = np.triu(blocks.sum_blocks(problem.S**2) > 2 * penalty, 1)
    gains = np.zeros(is_admissible.shape)
    for (nodes, rows), (other_nodes, columns) in product(blocks.size_groups, repeat=2):
        i, j = np.nonzero(is_admissible[np.ix_(nodes, other_nodes)])
        cross_covariances = problem.S[rows[i, :, None], columns[j, None, :]]
        log_det = np.linalg.slogdet(
            np.eye(rows.shape[1]) - cross_covariances @ cross_covariances.swapaxes(1, 2)
        ).logabsdet
        gains[nodes[i], other_nodes[j]] = -log_det - 2 * penalty[nodes[i], other_nodes[j]]
    return gains + gains.T
