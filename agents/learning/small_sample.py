"""Hyperparameter selection for a regression with few rows per feature and unknown noise.

The evidence that FMLM maximises has no penalty for selecting k features out of N, so with a large N it
overfits and underestimates the noise. This module compares three models, each with a complexity penalty: the
null model, a sparse model of a few strong features, and a dense model of many weak ones.
"""

from math import lgamma
from typing import NamedTuple

import numpy as np

from .linalg.gram import Array, DenseGram
from .ridge import fit_ridge
from .statistics import RELATIVE_RESOLUTION, Statistics

SUFFICIENT_ROWS_PER_FEATURE = 2
"""The number of rows per feature from which FMLM needs no extra regularization."""
MIN_DENSE_LOG_ODDS = 2.0
"""The log odds, 7 to 1, that the dense model needs over the null model. Few rows barely separate them."""
BEAM_WIDTH = 20
"""The models retained per size. Greedy search selects spurious features if several real ones have signal."""
MAX_LOG_ODDS_DROP = 20.0
"""The decrease of the log odds from their maximum at which the beam search stops."""
MIN_INCLUSION_PROBABILITY = 0.02
"""A feature with a lower posterior inclusion probability is pruned."""
_LOG_G_GRID = np.arange(-4.0, 36.0, 0.5)


class Hyperparameters(NamedTuple):
    """The arguments for `fmlm`."""

    max_variance: Array
    noise_std: float | None


class _SubsetFit(NamedTuple):
    """A least-squares fit of a unit-norm target by a subset of unit-norm features."""

    features: frozenset[int]
    orthonormal_basis: Array
    """Orthonormal rows that span `features`."""
    residual_vector: Array
    orthogonal_squared_norms: Array
    """The squared norm of each feature's component orthogonal to that span."""

    @property
    def residual_sum_of_squares(self) -> float:
        return max(float(self.residual_vector @ self.residual_vector), RELATIVE_RESOLUTION)

    def compute_candidate_residuals(self, unit_design: Array) -> Array:
        """Return the residual sum of squares that results from adding each column of `unit_design`."""
        gains = np.where(
            self.orthogonal_squared_norms > 1e-9,
            (self.residual_vector @ unit_design) ** 2 / np.maximum(self.orthogonal_squared_norms, 1e-9),
            0.0,
        )
        return np.asarray(np.maximum(self.residual_sum_of_squares - gains, RELATIVE_RESOLUTION))

    def add_feature(self, feature_index: int, unit_design: Array) -> _SubsetFit:
        """Return the fit extended by column `feature_index` of `unit_design`, by one Gram–Schmidt step."""
        column = unit_design[:, feature_index]
        direction = column - self.orthonormal_basis @ column @ self.orthonormal_basis
        direction /= np.linalg.norm(direction)
        residual = self.residual_vector - direction * (direction @ self.residual_vector)
        squared_norms = self.orthogonal_squared_norms - (direction @ unit_design) ** 2
        basis = np.vstack([self.orthonormal_basis, direction])
        return _SubsetFit(self.features | {feature_index}, basis, residual, squared_norms)


def select_hyperparameters(
    design: Array, y: Array, degrees_of_freedom: float, max_variance: Array
) -> Hyperparameters:
    """Return the bounds on γ and the noise's standard deviation of the most probable of the three models.

    `design` and `y` are already centred and weighted. `max_variance` is the user's bound on each prior
    variance. If `degrees_of_freedom` suffices for FMLM, that bound is returned with a `noise_std` of None.
    """
    norms, y_norm = np.linalg.norm(design, axis=0), float(np.linalg.norm(y))
    usable_indices = np.flatnonzero((norms > 0) & (max_variance > 0))
    if not 0 < degrees_of_freedom < SUFFICIENT_ROWS_PER_FEATURE * len(usable_indices) or y_norm < 1e-100:
        return Hyperparameters(max_variance, None)
    unit_design, target = design[:, usable_indices] / norms[usable_indices], y / y_norm
    model, sparse_log_odds, variance = _fit_sparse_model(unit_design, target, degrees_of_freedom)
    dense_log_odds, dense_variance = _fit_dense_model(unit_design, target, degrees_of_freedom)
    if dense_log_odds > max(sparse_log_odds, MIN_DENSE_LOG_ODDS):
        return Hyperparameters(max_variance, y_norm * float(np.sqrt(dense_variance)))
    # A prior variance of r σ² / ‖x‖² shrinks a weight by r / (1 + r): by its probability, if r is its odds.
    k = len(model.features)
    ratios = np.zeros(len(usable_indices))
    if k < min(len(usable_indices), degrees_of_freedom - 2):
        residuals = model.compute_candidate_residuals(unit_design)
        log_odds = _compute_log_odds(residuals, k + 1, len(usable_indices), degrees_of_freedom)
        probabilities = np.exp(log_odds - np.logaddexp(sparse_log_odds, np.logaddexp.reduce(log_odds)))
        inclusion_odds = probabilities / np.maximum(1 - probabilities, 1e-9)
        inclusion_odds = np.where(probabilities > MIN_INCLUSION_PROBABILITY, inclusion_odds, 0.0)
        ratios = inclusion_odds / np.maximum(model.orthogonal_squared_norms, 1e-9)
    ratios[list(model.features)] = np.inf
    bound = np.zeros(len(norms))
    bound[usable_indices] = ratios * variance * (y_norm / norms[usable_indices]) ** 2
    return Hyperparameters(np.minimum(max_variance, bound), y_norm * float(np.sqrt(variance)))


def _fit_sparse_model(
    unit_design: Array, target: Array, degrees_of_freedom: float
) -> tuple[_SubsetFit, float, float]:
    """Return the best model of a beam search, its log odds against the null model, and the noise variance.

    The variance is averaged over that model and the best smaller ones, weighted by their odds, so that an
    uncertain feature does not reduce the predictive variance.
    """
    feature_count = unit_design.shape[1]
    best_model = _SubsetFit(frozenset(), np.empty((0, len(target))), target, np.ones(feature_count))
    best_log_odds = 0.0
    beam, history = [best_model], [(0.0, 1.0)]
    for k in range(1, int(min(feature_count, degrees_of_freedom - 2)) + 1):
        residuals = np.array([model.compute_candidate_residuals(unit_design) for model in beam])
        next_beam: dict[frozenset[int], _SubsetFit] = {}
        # Round before sorting, so that ties go to the lowest index.
        for flat_index in np.argsort(np.log(residuals).round(6), axis=None, kind="stable"):
            model, feature_index = beam[flat_index // feature_count], int(flat_index % feature_count)
            if (
                model.orthogonal_squared_norms[feature_index] > 1e-9
                and model.features | {feature_index} not in next_beam
            ):
                next_beam[model.features | {feature_index}] = model.add_feature(feature_index, unit_design)
            if len(next_beam) == BEAM_WIDTH:
                break
        if not (beam := list(next_beam.values())):
            break
        log_odds = float(
            _compute_log_odds(
                np.array([beam[0].residual_sum_of_squares]), k, feature_count, degrees_of_freedom
            )[0]
        )
        history.append((log_odds, beam[0].residual_sum_of_squares))
        if log_odds > best_log_odds:
            best_model, best_log_odds = beam[0], log_odds
        if (
            log_odds < best_log_odds - MAX_LOG_ODDS_DROP
            or best_model.residual_sum_of_squares <= RELATIVE_RESOLUTION
        ):
            break
    log_odds_by_size, residual_by_size = np.transpose(history[: len(best_model.features) + 1])
    # The posterior mean of σ² at each size.
    variances = residual_by_size / np.maximum(degrees_of_freedom - np.arange(len(residual_by_size)) - 2, 1)
    return (
        best_model,
        best_log_odds,
        float(np.average(variances, weights=np.exp(log_odds_by_size - best_log_odds))),
    )


def _compute_log_odds(relative_rss: Array, k: int, feature_count: int, degrees_of_freedom: float) -> Array:
    """Return the log odds against the null model of models with `k` features and each `relative_rss`.

    `relative_rss` holds residual sums of squares, as fractions of the null model's.

    The prior on k is uniform. The weights have Zellner's g-prior, with the hyper-g/n prior on its scale g
    (Liang et al., 2008).
    """
    g = np.exp(_LOG_G_GRID)
    log_prior = _LOG_G_GRID - 1.5 * np.log1p(g / degrees_of_freedom)
    residual_term = degrees_of_freedom / 2 * np.log1p(np.outer(relative_rss, g))
    log_bayes_factors = (degrees_of_freedom - k) / 2 * np.log1p(g) - residual_term
    log_subset_count = lgamma(feature_count + 1) - lgamma(k + 1) - lgamma(feature_count - k + 1)
    return np.asarray(
        np.logaddexp.reduce(log_prior + log_bayes_factors, axis=1)
        - np.logaddexp.reduce(log_prior)
        - log_subset_count
    )


def _fit_dense_model(unit_design: Array, target: Array, degrees_of_freedom: float) -> tuple[float, float]:
    """Return the ridge model's log odds against the null model, and its leave-one-out mean squared error."""
    U, singular_values, _ = np.linalg.svd(unit_design, full_matrices=False)
    keep_mask = singular_values > 1e-6 * singular_values[0]
    eigenvalues, U = singular_values[keep_mask] ** 2, U[:, keep_mask]
    ridge = fit_ridge(
        Statistics(
            DenseGram(np.diag(eigenvalues)), np.sqrt(eigenvalues) * (target @ U), 1.0, degrees_of_freedom
        )
    )
    log_odds = ridge.log_evidence + degrees_of_freedom / 2 * (np.log(2 * np.pi / degrees_of_freedom) + 1)
    # A row's variance given the others is 1 / (C⁻¹)_ii, for the covariance C of y.
    noise_variance = ridge.noise_std**2
    trace = (1 / (noise_variance + ridge.gamma * eigenvalues)).sum() + max(
        degrees_of_freedom - len(eigenvalues), 0
    ) / noise_variance
    return float(log_odds), float(degrees_of_freedom / trace)
