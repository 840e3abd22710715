"""The fit without pruning, which the prior and the predictive variance use."""

from functools import cached_property

import numpy as np

from ..linalg.gram import Array
from ..linalg.multifrontal import NEGLIGIBLE_SNR
from .dictionary import Dictionary


class FullFit:
    """The fit of all bases at the per-level `ratios` γ/σ².

    Bases with γ·D_nn/σ² of at most `min_snr` are omitted from the factorization, since they barely affect the
    others. On a smooth field these are the finest levels, and nine tenths of all bases.
    """

    def __init__(self, dictionary: Dictionary, ratios: Array, min_snr: float = NEGLIGIBLE_SNR) -> None:
        self._gram, self._c = dictionary.gram, dictionary.statistics.c
        self.ratios = ratios[dictionary.basis.level_indices]
        self.factored_mask = self.ratios * self._gram.diagonal() > min_snr
        self.factored_fit = self._gram.restrict(self.factored_mask).fit_ridge(
            self._c[self.factored_mask],
            dictionary.statistics.yy,
            self.ratios[self.factored_mask],
        )

    @cached_property
    def weights(self) -> Array:
        """The posterior mean. Each omitted basis is fitted independently to the others' residual."""
        weights = np.zeros(len(self.factored_mask))
        weights[self.factored_mask] = self.factored_fit.weights
        if self.factored_mask.all():
            return weights
        return np.where(self.factored_mask, weights, self.ratios * (self._c - self._gram.multiply(weights)))

    def compute_effective_dof(self, is_exact: bool = True) -> Array:
        """Return each weight's effective degrees of freedom. An omitted basis is treated as uncoupled.

        If `is_exact` is false, only sums over many weights are accurate, which costs a tenth as much.
        """
        fit, effective_dof = self.factored_fit, self.ratios * self._gram.diagonal()
        variances = fit.compute_variances().clip(max=fit.ratios) if is_exact else fit.estimate_variances()
        effective_dof[self.factored_mask] = 1 - variances / fit.ratios
        return effective_dof
