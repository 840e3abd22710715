"""Empirical Bayes shrinkage of Ω on a selected graph.

The maximum-likelihood Ω overfits the sampling error in each of its blocks. So it is fitted to (1 − α) S + α
diag S instead, the posterior mean under an inverse Wishart prior with mean diag S and the weight of ψ rows: α
= ψ / (ψ + T). ψ maximises the evidence over the nodes' closed neighbourhoods. Nearly collinear columns make
it small, whereas an entrywise rule such as Ledoit and Wolf's would overshrink them.
"""

import numpy as np
lazy from scipy.special import gammaln

from .layout import Array, BlockLayout, Graph
from .problem import WhitenedProblem
from .refit import refit_on_graph

PRIOR_WEIGHT_GRID = np.geomspace(1e-9, 3, 150)
"""The values of ψ / T that are tried, 16% apart."""


def estimate_shrinkage(
    covariance: Array, blocks: BlockLayout, graph: Graph, effective_samples: float
) -> float:
    """Return the α of maximum evidence on `graph`, for a `covariance` of `effective_samples` rows."""
    stds = np.sqrt(covariance.diagonal())
    correlation = covariance / stds / stds[:, None]
    psi = PRIOR_WEIGHT_GRID * effective_samples
    neighbourhoods = [blocks.get_columns(row) for row in graph | np.eye(len(graph), dtype=bool)]
    # With ν = ψ + m + 1, m columns whose correlation has the eigenvalues e_i have a log evidence of
    # Σ_i log Γ((ψ + 1 + i + T)/2) − log Γ((ψ + 1 + i)/2) + ν/2 log ψ − (ν + T)/2 log(ψ + T e_i).
    gamma_arguments = (psi + 2 + np.arange(max(map(len, neighbourhoods)))[:, None]) / 2
    log_gamma_sums = np.cumsum(
        gammaln(gamma_arguments + effective_samples / 2) - gammaln(gamma_arguments), axis=0
    )
    log_evidence = np.zeros(len(psi))
    for columns in neighbourhoods:
        m, eigenvalues = len(columns), np.maximum(np.linalg.eigvalsh(correlation[columns][:, columns]), 0)
        nu = psi + m + 1
        log_det = np.log(psi + effective_samples * eigenvalues[:, None]).sum(axis=0)
        log_evidence += (
            log_gamma_sums[m - 1] + (nu * m * np.log(psi) - (nu + effective_samples) * log_det) / 2
        )
    # If every neighbourhood is a single column, there are no correlations and the evidence is monotone.
    weight = PRIOR_WEIGHT_GRID[log_evidence.argmax()] if max(map(len, neighbourhoods)) > 1 else 0.0
    return float(weight / (1 + weight))


def fit_shrunk_precision(
    covariance: Array, samples: float, blocks: BlockLayout, graph: Graph, shrinkage: float, tolerance: float
) -> tuple[Array, bool]:
    """Return Ω on `graph` for α = `shrinkage`, and whether its refit reached `tolerance` per column."""
    shrunk_covariance = (1 - shrinkage) * covariance + shrinkage * np.diag(covariance.diagonal())
    problem = WhitenedProblem(shrunk_covariance, samples, blocks.sizes.tolist())
    estimate, converged = refit_on_graph(problem, graph, problem.S, tolerance * blocks.column_count)
    if estimate is None:
        raise ValueError("the covariance is too nearly singular for a precision on this graph")
    return problem.unwhiten_precision(estimate.precision), converged
