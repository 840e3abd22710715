"""Estimation of the conditional dependence graph of nodes that each have several attributes.

Minimises equation (*) of Yue, Sundaram and Solo, "Fast Block-Sparse Estimation for Vector Networks":

    F(Ω) = −log det Ω + tr(SΩ) + Σ_{i≠j} λ_ij · [Ω_ij ≠ 0]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .descent import Descent, DescentSettings, StopReason, run_descent
from .layout import Array, Graph
from .penalty import Inflation, compute_chi_squared_penalty, compute_lag_one_inflation
from .problem import WhitenedProblem
from .solvers import SOLVERS

SIGNIFICANCE_LEVEL = 0.05
TOLERANCE = 1e-9
PATH_LENGTH = 40
MAX_STALLED_PATH_POINTS = 5
"""The path ends after this many new graphs in a row with no better BIC."""


class Edge(NamedTuple):
    """An edge between the nodes with zero-based indices a < b."""

    a: int
    b: int
    strength: float
    """The nodes' largest partial canonical correlation, from 0 to 1 and independent of units."""


class PathPoint(NamedTuple):
    """One penalty of the regularization path, with its edge count and BIC."""

    penalty: float
    edges: int
    bic: float


@dataclass(frozen=True)
class VectorNetwork:
    """An estimated graph and its precision matrix, with the history of the search."""

    precision: Array
    """Ω in the units of the data: positive definite, and exactly zero between nodes with no edge."""
    edges: tuple[Edge, ...]
    """In descending order of strength."""
    sizes: tuple[int, ...]
    objective: float
    stop: StopReason
    """With "converged", no single block can lower the objective. With "too few samples" one could, but its
    nodes have the maximum degree for the sample count. Otherwise, the limit that ended the search.
    """
    penalty: Array
    """λ for each pair of nodes."""
    effective_samples: float
    """The equivalent number of independent rows, averaged over the pairs of columns."""
    sweeps: int
    history: tuple[float, ...]
    """The objective at the start, and after each sweep and each refit."""
    path: tuple[PathPoint, ...] = ()
    """The penalties among which BIC selected."""
    shrinkage: float = 0.0
    """The fraction by which `Moments.fit` shrank the correlations before it fitted Ω on the graph."""

    @property
    def adjacency(self) -> Graph:
        """The symmetric Boolean adjacency matrix of `edges`."""
        graph = np.zeros((len(self.sizes),) * 2, dtype=bool)
        for a, b, _ in self.edges:
            graph[a, b] = graph[b, a] = True
        return graph


def block_precision(
    covariance: ArrayLike,
    samples: float,
    sizes: Sequence[int],
    *,
    penalty: float | Sequence[float] | Literal["chi2", "bic"] = "chi2",
    level: float = SIGNIFICANCE_LEVEL,
    lag_covariance: ArrayLike | None = None,
    inflation: Inflation | None = None,
    columns: Sequence[str] | None = None,
    nodes: Sequence[str] | None = None,
    solver: Literal["direct", "cg"] = "direct",
    refit: bool = True,
    tolerance: float = TOLERANCE,
    max_sweeps: int = 100,
) -> VectorNetwork:
    """Estimate a block-sparse inverse covariance.

    Args:
        covariance: S, the d × d covariance of the samples about their mean.
        samples: T, the number of rows from which it was computed.
        sizes: the number of consecutive columns of each node.
        penalty: "chi2" tests each pair of nodes, and needs no tuning. A number is the slides' λ. A list of
            them is run from the largest down, with warm starts, and BIC selects one. "bic" generates
            its own list.
        level: for "chi2", the accepted probability of any false edge.
        lag_covariance: for time series, the d × d covariance of each row with the next. Only the nodes'
            diagonal blocks are used. Without it, rows are taken to be independent.
        inflation: alternatively, the effect of autocorrelation, heavy tails and missing values in `Moments`.
        columns, nodes: names for error messages.
        solver: for one block; "cg" is the slides' matrix conjugate gradient.
        refit: False runs only the slides' sweep, which can stall.
        tolerance: how far the objective may be above the best one on the final graph, per column.
        max_sweeps: the limit for each penalty.

    Raises:
        ValueError: naming the bad argument, the constant or duplicated column, or the singular block; or
            when a given λ is too small for the number of samples.
    """
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {', '.join(SOLVERS)}, not {solver!r}")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}")
    if not tolerance > 0:
        raise ValueError(f"tolerance must be positive, not {tolerance}")
    if max_sweeps < 1:
        raise ValueError(f"max_sweeps must be at least 1, not {max_sweeps}")
    problem = WhitenedProblem(covariance, samples, sizes, columns, nodes)
    settings = DescentSettings(SOLVERS[solver], refit, tolerance * problem.blocks.column_count, max_sweeps)
    if lag_covariance is not None:
        inflation = compute_lag_one_inflation(problem, lag_covariance)
    effective_samples = float(
        samples if inflation is None else samples / inflation.get_mean_weight(problem.blocks)
    )

    if isinstance(penalty, str) and penalty == "chi2":
        penalties = compute_chi_squared_penalty(problem.blocks, samples, level, inflation)
        return _build_network(
            problem, run_descent(problem, penalties, settings, effective_samples), effective_samples
        )
    path, best_descent = _follow_path(problem, _list_penalties(problem, penalty), settings, effective_samples)
    return _build_network(problem, best_descent, effective_samples, path)


def _list_penalties(problem: WhitenedProblem, penalty: float | Sequence[float] | str) -> list[float]:
    """Return the values of λ that `penalty` specifies, in descending order, or raise `ValueError`."""
    if isinstance(penalty, str):
        if penalty != "bic":
            raise ValueError(f"penalty must be 'chi2', 'bic', a number or a list of numbers, not {penalty!r}")
        # From the λ at which the first edge enters, down to the expected gain of a false scalar edge.
        min_penalty = 1 / (2 * problem.sample_count)
        max_penalty = max(min_penalty, np.triu(problem.blocks.sum_blocks(problem.S**2), 1).max() / 2)
        return list(np.geomspace(1.01 * max_penalty, min_penalty, PATH_LENGTH))
    values = np.asarray(penalty, dtype=np.float64).ravel()
    if np.ndim(penalty) > 1 or values.size == 0 or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(f"penalty must be finite and not negative, as a number or a list; it is {penalty}")
    return sorted(values, reverse=True)


def _follow_path(
    problem: WhitenedProblem, penalties: Sequence[float], settings: DescentSettings, effective_samples: float
) -> tuple[list[PathPoint], Descent]:
    """Solve `penalties` in order with warm starts. Return the path, and the search with the lowest BIC.

    It stops early when there are too few samples for a penalty, or after `MAX_STALLED_PATH_POINTS` edge
    counts without a lower BIC. Raises `ValueError` if there are too few samples for the first penalty.
    """
    blocks = problem.blocks
    block_sizes = np.outer(blocks.sizes, blocks.sizes)
    path: list[PathPoint] = []
    best_descent = warm_start = None
    for penalty in penalties:
        descent = run_descent(
            problem, np.full(block_sizes.shape, penalty), settings, effective_samples, warm_start
        )
        if descent.stop_reason == "too few samples":
            break
        warm_start = descent.estimate
        parameter_count = block_sizes[warm_start.graph].sum() / 2 + (blocks.sizes @ (blocks.sizes + 1)) / 2
        deviance = effective_samples * (warm_start.negative_log_likelihood + problem.log_det_blocks)
        bic = deviance + parameter_count * np.log(max(effective_samples, np.e))
        if all(bic < point.bic for point in path):
            best_descent, best_index = descent, len(path)
        path.append(PathPoint(float(penalty), int(warm_start.graph.sum()) // 2, float(bic)))
        if len({point.edges for point in path[best_index:]}) > MAX_STALLED_PATH_POINTS:
            break
    if best_descent is None:
        raise ValueError(
            f"penalty {penalties[0]:g} is too small for {problem.sample_count} samples of "
            f"{blocks.column_count} columns: the graph would fill up with false edges. "
            "Increase it, or use the default"
        )
    return path, best_descent


def _build_network(
    problem: WhitenedProblem, descent: Descent, effective_samples: float, path: Sequence[PathPoint] = ()
) -> VectorNetwork:
    """Return the result of `descent` as a `VectorNetwork`, in the units of the data."""
    blocks, estimate = problem.blocks, descent.estimate
    partial_correlations = blocks.compute_coherence(estimate.precision)
    edges = [
        Edge(
            int(a),
            int(b),
            float(np.linalg.svdvals(partial_correlations[blocks.spans[a], blocks.spans[b]])[0]),
        )
        for a, b in np.argwhere(np.triu(estimate.graph))
    ]
    history = tuple(value + problem.log_det_blocks for value in descent.history)
    return VectorNetwork(
        precision=problem.unwhiten_precision(estimate.precision),
        edges=tuple(sorted(edges, key=lambda edge: -edge.strength)),
        sizes=tuple(blocks.sizes.tolist()),
        objective=history[-1],
        stop=descent.stop_reason,
        penalty=descent.penalty,
        effective_samples=effective_samples,
        sweeps=descent.sweeps,
        history=history,
        path=tuple(path),
    )
