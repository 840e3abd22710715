"""The acquisition function: how much a reading would reduce the map's variance, given the global statistics.

The sparse posterior has no variance wherever it has no bases, which is just where nothing is known. So
plans rest on a model that keeps every basis. Its covariance Σ does not depend on the readings' values, and
can be updated for a reading that is only planned.
"""

import numpy as np
from scipy.linalg import blas

from ....protocols.core.requests import Array
from ...learning.maps.model import MapPredictor
from ...learning.posterior import Posterior, factorize_scaled_precision

# The first few readings can pass for pure noise, or for none, and neither gives a useful plan. Later,
# much of the "noise" is detail that the basis misses, which a second reading nearby does not average away.
MIN_SNR, MAX_SNR = 50.0, 1000.0


class VarianceReduction:
    """The map's covariance at `candidates`, which cover the region evenly, in units of the noise variance.

    Σ is never formed. Each point has a vector v, such that two points' covariance is vᵀ(I − UᵀU)v′, where U
    has a row for each planned reading.
    """

    def __init__(self, predictor: MapPredictor, posterior: Posterior, candidates: Array) -> None:
        self.basis, self.candidates = predictor.basis, candidates
        self._prior_std = np.sqrt(predictor.compute_prior_ratios(posterior, MIN_SNR, MAX_SNR))
        self._factor = factorize_scaled_precision(
            predictor.statistics, np.arange(self.basis.size), self._prior_std
        )
        self._vectors = self._compute_vectors(candidates)
        self._planned = np.empty((0, self.basis.size))
        self._candidate_covariance = (self._vectors @ self._vectors.T).T

    def compute_gains(self, points: Array) -> Array:
        """Return the reduction in the candidates' total variance from a reading at each of `points`."""
        vectors = self._compute_vectors(points)
        conditioned = self._condition_on_plan(vectors)
        return _compute_gains(conditioned @ self._vectors.T, np.vecdot(conditioned, vectors))

    def compute_candidate_gains(self) -> Array:
        """Return `compute_gains(candidates)`, much faster, from the cached covariance."""
        return _compute_gains(self._candidate_covariance.T, self._candidate_covariance.diagonal())

    def add_planned_reading(self, point: Array) -> None:
        """Condition on a future reading at `point`: Σ ← Σ − Σφφᵀ Σ / (1 + φᵀΣφ)."""
        matching_indices = np.flatnonzero((self.candidates == point).all(axis=1))
        vector = (
            self._vectors[matching_indices[0]]
            if len(matching_indices)
            else self._compute_vectors(point[None])[0]
        )
        conditioned = self._condition_on_plan(vector)
        scale = (1 + max(conditioned @ vector, 0.0)) ** -0.5
        covariance_downdate = scale * (
            self._candidate_covariance[:, matching_indices[0]]
            if len(matching_indices)
            else self._vectors @ conditioned
        )
        self._planned = np.vstack([self._planned, scale * conditioned])
        self._candidate_covariance = blas.dger(
            -1.0, covariance_downdate, covariance_downdate, a=self._candidate_covariance, overwrite_a=True
        )

    def _compute_vectors(self, points: Array) -> Array:
        """Return the vector v of each of `points`, one per row."""
        return self._factor.solve_lower((self.basis.design(points) * self._prior_std).T).T

    def _condition_on_plan(self, vectors: Array) -> Array:
        """Return `vectors` times I − UᵀU."""
        return np.asarray(vectors - vectors @ self._planned.T @ self._planned)


def _compute_gains(covariances: Array, variances: Array) -> Array:
    """Return each row's summed squared `covariances`, over its predictive variance 1 + `variances`."""
    gains: Array = np.vecdot(covariances, covariances) / (1 + np.maximum(variances, 0))
    return gains
