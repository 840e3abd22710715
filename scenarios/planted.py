"""Synthetic vector networks with a known graph, with sampling and accuracy metrics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigvalsh, solve_triangular

from ..agents.learning.precision.layout import Array, BlockLayout, Graph


@dataclass(frozen=True)
class PlantedNetwork:
    """A Gaussian graphical model with a known `precision` matrix and `sizes` columns per node."""

    precision: Array
    sizes: tuple[int, ...]
    edges: frozenset[tuple[int, int]]
    """Pairs of nodes a < b."""

    def sample(self, count: int, seed: int = 0, autocorrelation: float = 0.0) -> Array:
        """Return `count` zero-mean Gaussian rows, each with the planted precision.

        The rows are a stationary AR(1) series with the coefficient `autocorrelation`.
        """
        if not -1 < autocorrelation < 1:
            raise ValueError(f"autocorrelation must lie between -1 and 1, not {autocorrelation}")
        # A separate random stream, so that one seed can serve both the graph and its samples.
        noise = np.random.default_rng([seed, 1]).standard_normal((count, len(self.precision)))
        if autocorrelation:
            for t in range(1, count):
                noise[t] = autocorrelation * noise[t - 1] + np.sqrt(1 - autocorrelation**2) * noise[t]
        rows: Array = solve_triangular(np.linalg.cholesky(self.precision).T, noise.T, overwrite_b=True).T
        return rows

    def edge_f1(self, edges: Iterable[Sequence[float]]) -> float:
        """Return the F1 score of `edges`, which each begin with two nodes. Two empty graphs score 1."""
        estimated_edges = {(min(edge[:2]), max(edge[:2])) for edge in edges}
        total_edge_count = len(estimated_edges) + len(self.edges)
        return 2 * len(estimated_edges & self.edges) / total_edge_count if total_edge_count else 1.0

    def kl_loss(self, precision: Array) -> float:
        """Return the Kullback–Leibler divergence of `precision`, in nats: ½(tr ΣΩ − log det ΣΩ − d)."""
        eigenvalues = eigvalsh(precision, self.precision)
        return float(np.sum(eigenvalues - np.log(eigenvalues) - 1) / 2) if eigenvalues[0] > 0 else np.inf


def plant(sizes: Sequence[int], degree: float = 3, condition: float = 20, seed: int = 0) -> PlantedNetwork:
    """Return a random network with `sizes` columns per node and the condition number `condition`.

    The graph has the mean degree `degree`, or is complete if there are too few nodes for that.
    """
    if not degree >= 0:
        raise ValueError(f"degree must not be negative, but is {degree}")
    if not 1 < condition < np.inf:
        raise ValueError(f"condition must be above 1 and finite, not {condition}")
    blocks, rng = BlockLayout(sizes), np.random.default_rng(seed)
    graph = _sample_graph(blocks.node_count, min(degree, blocks.node_count) * blocks.node_count / 2, rng)
    couplings = _sample_sign_matrix(blocks, graph, rng)
    min_eigenvalue, max_eigenvalue = eigvalsh(couplings)[[0, -1]]
    shift = (
        (max_eigenvalue - condition * min_eigenvalue) / (condition - 1)
        if max_eigenvalue > min_eigenvalue
        else 1.0
    )
    return _build_planted_network(couplings / shift + np.eye(blocks.column_count), blocks, graph)


def plant_paper_benchmark(column_count: int, seed: int = 0) -> PlantedNetwork:
    """Return the test problem of Yue, Sundaram and Solo with `column_count` columns.

    They draw 10 samples per column. Nodes have 3, 6, 9, 12 or 15 columns, and the last has the remainder. 30%
    of the node pairs are edges, and the diagonal is shifted so that the smallest eigenvalue is 1e-4.
    """
    rng = np.random.default_rng(seed)
    sizes: list[int] = []
    while (remaining_count := column_count - sum(sizes)) > 0:
        sizes.append(min(remaining_count, 3 * int(rng.integers(1, 6))))
    blocks = BlockLayout(sizes)
    graph = _sample_graph(blocks.node_count, 0.3 * blocks.node_count * (blocks.node_count - 1) / 2, rng)
    couplings = _sample_sign_matrix(blocks, graph, rng)
    return _build_planted_network(
        couplings + (1e-4 - eigvalsh(couplings)[0]) * np.eye(column_count), blocks, graph
    )


def _sample_graph(node_count: int, edge_count: float, rng: np.random.Generator) -> Graph:
    """Return the adjacency matrix of a random graph with `node_count` nodes and `edge_count` edges."""
    a, b = np.triu_indices(node_count, 1)
    selected_indices = rng.choice(len(a), min(round(edge_count), len(a)), replace=False)
    graph = np.zeros((node_count, node_count), dtype=bool)
    graph[a[selected_indices], b[selected_indices]] = True
    return graph | graph.T


def _sample_sign_matrix(blocks: BlockLayout, graph: Graph, rng: np.random.Generator) -> Array:
    """Return a symmetric matrix with zero diagonal and random ±1 in the node and edge blocks of `graph`."""
    upper: Array = np.triu(
        rng.choice([-1.0, 1.0], (blocks.column_count, blocks.column_count)) * blocks.build_entry_mask(graph),
        1,
    )
    return upper + upper.T


def _build_planted_network(precision: Array, blocks: BlockLayout, graph: Graph) -> PlantedNetwork:
    """Return the network of `precision`, with the sizes of `blocks` and the edges of `graph`."""
    edges = frozenset((a, b) for a, b in np.argwhere(np.triu(graph)).tolist())
    return PlantedNetwork(precision, tuple(blocks.sizes.tolist()), edges)
