"""FMLM as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from swarmsbl.agents.learning.fmlm.solve import fmlm, validate_max_variance
from swarmsbl.agents.learning.linalg.gram import Array
from swarmsbl.agents.learning.small_sample import select_hyperparameters
from swarmsbl.agents.learning.statistics import Statistics, validate_vector

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("FMLMRegressor needs scikit-learn 1.6 or later: pip install -U scikit-learn") from error


class FMLMRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Sparse Bayesian linear regression by fast marginal likelihood maximisation.

    Parameters
    ----------
    noise_std : float or None
        The noise's standard deviation. None estimates it. With under two rows per feature, the selection
        of features then includes a penalty for multiple comparisons.
    max_variance : float or array of shape (n_features,)
        An upper bound on each weight's prior variance.
    fit_intercept : bool
        Whether to fit an offset. It has a flat prior, so it is never pruned.
    warm_start : bool
        Whether `fit` starts from the previous fit's prior variances.

    Attributes
    ----------
    coef_, intercept_ : the posterior mean; a pruned feature's weight is exactly 0.
    gamma_, support_ : the prior variances, and the indices of those that are not 0.
    noise_std_, log_evidence_, n_iter_ : the noise, given or estimated; the log evidence; the iterations.
    posterior_ : the full `Posterior`, for centred features if `fit_intercept` is true.
    """

    def __init__(
        self,
        *,
        noise_std: float | None = None,
        max_variance: ArrayLike = np.inf,
        fit_intercept: bool = True,
        warm_start: bool = False,
    ) -> None:
        self.noise_std = noise_std
        self.max_variance = max_variance
        self.fit_intercept = fit_intercept
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model to `X` and `y`, and return `self`. A `sample_weight` of 2 counts a sample twice."""
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        weights = (
            np.ones(len(y))
            if sample_weight is None
            else validate_vector("sample_weight", sample_weight, len(y))
        )
        if weights.sum() <= 0:
            raise ValueError("sample_weight must not be negative or all zero")
        if self.noise_std is None and weights.sum() < 1.5 and np.count_nonzero(weights) > 1:
            raise ValueError(
                f"sample_weight counts samples, and its sum of {weights.sum():.3g} is too small to estimate "
                "the noise: scale it to a mean of 1"
            )
        self._feature_means, target_mean = np.zeros(X.shape[1]), 0.0
        self._intercept_variance_ratio = 0.0
        if self.fit_intercept:
            self._feature_means = _compute_weighted_mean(X, weights)
            target_mean = float(_compute_weighted_mean(y.astype(np.float64), weights))
            self._intercept_variance_ratio = 1 / weights.sum()
        X, y = X - self._feature_means, y - target_mean
        stats = Statistics.from_data(X, y, weights)
        # The intercept consumes one degree of freedom.
        stats = Statistics(stats.gram, stats.c, stats.yy, max(stats.count - self.fit_intercept, 0.0))
        start = getattr(self, "posterior_", None) if self.warm_start else None
        noise_std, bound = self.noise_std, self.max_variance
        if noise_std is None:
            user_bound = validate_max_variance(bound, stats.size)
            sqrt_weights = np.sqrt(weights)
            bound, noise_std = select_hyperparameters(
                X * sqrt_weights[:, None], y * sqrt_weights, stats.count, user_bound
            )
        self.posterior_: Any = fmlm(stats, noise_std, max_variance=bound, start=start)
        self.coef_ = self.posterior_.weights
        self.intercept_ = target_mean - float(self._feature_means @ self.coef_)
        self.gamma_ = self.posterior_.gamma
        self.support_ = self.posterior_.support
        self.noise_std_ = self.posterior_.noise_std
        self.log_evidence_ = self.posterior_.log_evidence
        self.n_iter_ = self.posterior_.iterations
        self._target_mean = target_mean
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive mean at `X`, and with `return_std` a new reading's standard deviation."""
        check_is_fitted(self)
        centred = validate_data(self, X, dtype=np.float64, reset=False) - self._feature_means
        if not return_std:
            return self.posterior_.predict(centred) + self._target_mean
        mean, std = self.posterior_.predict(centred, return_std=True)
        return mean + self._target_mean, np.sqrt(std**2 + self._intercept_variance_ratio * self.noise_std_**2)


def _compute_weighted_mean(values: Array, weights: Array) -> Array:
    """Return the mean of `values` along axis 0, weighted by `weights`.

    It is exact for a constant column, whose rounding error would otherwise become a spurious feature.
    """
    origin = values[weights.argmax()]
    mean: Array = origin + weights @ (values - origin) / weights.sum()
    return mean
