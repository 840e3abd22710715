"""The prior of a map: one variance for all the bases of a level, from a curve of three parameters.

    γ_l / σ² = gain · 2^(slope · l) / (1 + 2^((slope + d) · (l − top))),    in d dimensions

Below `top`, a slope of 1 is kriging's exponential kernel, and a greater one is a smoother field. Beyond it
the spectrum is flat, as for any field whose correlation has a finite range. With a free γ per level, the
finest would fit unresolved detail with large weights, which do not cancel between the readings.

The curve and the noise maximise the evidence with every basis in the model, by Newton steps on the average
information (Gilmour, Thompson and Cullis, 1995).
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from ..linalg.gram import Array, NotPositiveDefiniteError
from ..progress import PROGRESS_LOGGER
from .dictionary import UNRESOLVED_VARIANCE_FRACTION, Dictionary
from .full_fit import FullFit

# Detail below the finest level counts as noise, so the noise cannot be far below that level's variance.
# Without this limit, that level fits such detail along a track with large weights that do not cancel nearby.
MAX_GAIN = 10.0
# The hyperprior's standard deviations about log gain = 0, log slope = 0 and a top of 1/4 of the extent.
# Few readings determine none of the three.
HYPERPRIOR_STD = np.array([4.0, 0.4, 2.0])
WEAK_HYPERPRIOR_STD = np.array([12.0, 1.5, 2.0])
"""Lets the evidence set the gain and the slope. The above favours a rough field, which is safe for the mean,
but overstates the error of a smooth one."""
GAIN_TOLERANCE_PER_READING = 1e-4
"""The predicted gain in nats per reading that a step needs. In total it needs at least 0.1 nats."""
MIN_PROBED_CELL_COUNT = 5000
"""From this many cells, the gradient is estimated by random probes. That costs the fit about 0.1 nats, which
is well within the tolerance."""
# A step is final, and needs no factorization, if its predicted gain is below this multiple of the tolerance
# and it changes every log γ by less than this length.
FINAL_STEP_GAIN_FACTOR, MAX_FINAL_STEP_LENGTH = 10.0, 0.7
# The finest levels, which the first steps omit. They have 15 in 16 bases, and a smooth field needs none.
INITIAL_SKIPPED_LEVEL_COUNT = 2
DETAIL_Z_SCORE = 4.0  # a false alarm costs only a second fit, and a missed one leaves detail as noise
# Steps to where the sums are inconsistent with any readings. More would only fit their quantization error.
MAX_INFEASIBLE_STEPS = 2
_MAX_STEP_LENGTHS = np.array([3.0, 0.6, 1.5])  # the trust region, in which the evidence is nearly quadratic
_LN2 = float(np.log(2))


class PriorFit(NamedTuple):
    """The fitted prior, with the results of the unpruned fit under it."""

    parameters: Array  # log gain, log slope and top
    variances: Array  # γ per level
    noise_variance: float  # of a cell's mean
    objective: float  # the log evidence, minus the hyperprior's penalty
    weights: Array
    effective_dof: Array  # the fraction of each weight that the readings determine; accurate in sums


def fit_prior(
    dictionary: Dictionary,
    noise_variance: float | None,
    initial_parameters: Array | None = None,
    hyperprior_std: Array = HYPERPRIOR_STD,
) -> PriorFit:
    """Return the prior of maximum penalized evidence for `dictionary`.

    `noise_variance` is that of a cell's mean, or None to estimate it. `initial_parameters` are an earlier
    fit's `parameters`.
    """
    spectrum = _SpectrumModel(dictionary, hyperprior_std)
    optimizer = _NewtonOptimizer(dictionary, spectrum, noise_variance)
    parameters = (spectrum.prior_mean if initial_parameters is None else initial_parameters).clip(
        spectrum.lower, spectrum.upper
    )
    if initial_parameters is not None or len(dictionary.basis.levels) <= INITIAL_SKIPPED_LEVEL_COUNT:
        return optimizer.optimize_parameters(parameters)
    coarse_optimizer = _NewtonOptimizer(dictionary, spectrum, None, INITIAL_SKIPPED_LEVEL_COUNT)
    prior = optimizer.optimize_parameters(coarse_optimizer.optimize_parameters(parameters).parameters)
    if not _has_unfitted_detail(dictionary, prior):
        return prior
    # Fine detail on a smooth trend has a second maximum, which the coarse levels do not lead to.
    return max(prior, optimizer.optimize_parameters(parameters), key=lambda fit: fit.objective)


def _has_unfitted_detail(dictionary: Dictionary, prior: PriorFit) -> bool:
    """Return whether the residuals r of `prior` correlate with the bases of any level more than noise would.

    This is a score test: for white noise, (φᵀr)² has a mean of at most σ² φᵀφ.
    """
    gram, level_indices = dictionary.gram, dictionary.basis.level_indices
    correlations = dictionary.statistics.c - gram.multiply(prior.weights)
    observed, expected = (np.bincount(level_indices, terms) for terms in (correlations**2, gram.diagonal()))
    # Adjacent bases overlap, which about halves the degrees of freedom.
    dof = np.bincount(level_indices).clip(1, max(dictionary.statistics.count, 1)) / 2
    limits = expected * prior.noise_variance * (1 + DETAIL_Z_SCORE * np.sqrt(2 / dof))
    return bool((observed > limits).any())


class _QuadraticModel(NamedTuple):
    """The quadratic approximation of the log evidence around the per-level `log_ratios`, log γ/σ²."""

    log_ratios: Array
    gradient: Array
    curvature: Array


class _Evaluation(NamedTuple):
    """The fit at one parameter vector, with its noise variance and objective."""

    fit: FullFit
    noise_variance: float
    objective: float


class _SpectrumModel:
    """log γ/σ² per level, as a function of log gain, log slope and top."""

    def __init__(self, dictionary: Dictionary, hyperprior_std: Array) -> None:
        level_count, self._axis_count = len(dictionary.basis.levels), dictionary.basis.lattice.axis_count
        self._level_indices = np.arange(level_count)
        # A distant reading adds levels, so the extent may also be the area that the cells would fill.
        cutoff_levels = (
            level_count - 2.0,
            min(level_count - 2.0, np.log2(max(dictionary.cell_statistics.cell_count, 1.0)) / 2),
        )
        self.prior_mean = np.array([0.0, 0.0, np.mean(cutoff_levels)])
        self._prior_std = hyperprior_std + np.array([0.0, 0.0, np.ptp(cutoff_levels)])
        self.lower, self.upper = np.array([-40.0, -3.0, -1.0]), np.array([np.log(MAX_GAIN), 2.5, level_count])
        if level_count == 1:  # one level has no curve, and no finer detail to limit its gain
            self.prior_mean[2] = self.lower[2] = self.upper[2]
            self.upper[0] = np.log(MAX_GAIN / UNRESOLVED_VARIANCE_FRACTION)

    def compute_log_ratios(self, parameters: Array) -> tuple[Array, Array]:
        """Return log γ/σ² per level at `parameters`, and its Jacobian."""
        level, slope = self._level_indices, np.exp(parameters[1])
        rate = (slope + self._axis_count) * _LN2
        exponent = rate * (level - parameters[2])
        softplus = np.logaddexp(0, exponent)
        log_ratios = parameters[0] + slope * _LN2 * level - softplus
        sigmoid = np.exp(exponent - softplus)
        jacobian = np.column_stack(
            [np.ones(len(level)), slope * _LN2 * (level - sigmoid * (level - parameters[2])), rate * sigmoid]
        )
        # The statistics resolve no greater ratio.
        excess = np.logaddexp(0, log_ratios + np.log(UNRESOLVED_VARIANCE_FRACTION))
        return np.maximum(log_ratios - excess, -100), jacobian * np.exp(-excess)[:, None]

    def compute_penalty(self, parameters: Array) -> float:
        """Return the negative log hyperprior of `parameters` in nats, up to a constant."""
        return 0.5 * float((((parameters - self.prior_mean) / self._prior_std) ** 2).sum())

    def maximize_quadratic_model(
        self, initial_parameters: Array, quadratic_model: _QuadraticModel, trust_radius: Array
    ) -> tuple[Array, float]:
        """Return the maximiser of the penalized `quadratic_model`, and its gain over `initial_parameters`.

        It stays within `trust_radius` of them. The evidence is much closer to quadratic in the levels' log γ
        than in the parameters, and these inner Gauss–Newton steps need no factorization.
        """

        def evaluate_objective(parameters: Array) -> float:
            log_changes = self.compute_log_ratios(parameters)[0] - quadratic_model.log_ratios
            gain = log_changes @ (quadratic_model.gradient - 0.5 * quadratic_model.curvature @ log_changes)
            return float(gain) - self.compute_penalty(parameters)

        lower = np.maximum(self.lower, initial_parameters - trust_radius)
        upper = np.minimum(self.upper, initial_parameters + trust_radius)
        parameters, best_objective = initial_parameters, evaluate_objective(initial_parameters)
        for _ in range(50):
            log_ratios, jacobian = self.compute_log_ratios(parameters)
            log_changes = log_ratios - quadratic_model.log_ratios
            evidence_gradient = (
                quadratic_model.gradient - quadratic_model.curvature @ log_changes
            ) @ jacobian
            gradient = evidence_gradient - (parameters - self.prior_mean) / self._prior_std**2
            curvature = jacobian.T @ quadratic_model.curvature @ jacobian + np.diag(self._prior_std**-2)
            step, predicted_gain = _solve_box_qp(gradient, curvature, lower - parameters, upper - parameters)
            while (
                predicted_gain > 1e-3
                and not (objective := evaluate_objective(parameters + step)) > best_objective
            ):
                step, predicted_gain = step / 2, predicted_gain / 2
            if not predicted_gain > 1e-3:
                break
            parameters, best_objective = parameters + step, objective
        return parameters, best_objective - evaluate_objective(initial_parameters)


class _NewtonOptimizer:
    """A trust-region Newton maximiser of the penalized evidence, using the levels from `first_level` on."""

    def __init__(
        self,
        dictionary: Dictionary,
        spectrum: _SpectrumModel,
        noise_variance: float | None,
        first_level: int = 0,
    ) -> None:
        self._dictionary, self._spectrum, self._fixed_noise_variance = dictionary, spectrum, noise_variance
        self._level_mask = np.arange(len(dictionary.basis.levels)) >= first_level

    def optimize_parameters(self, parameters: Array) -> PriorFit:
        """Return the prior at a local maximum of the objective, starting from `parameters`.

        It stops early after `MAX_INFEASIBLE_STEPS` steps that cannot be fitted. If `parameters` cannot be
        fitted, their gain and its lower bound in the spectrum are reduced first.
        """
        spectrum, cell_count = self._spectrum, self._dictionary.cell_statistics.cell_count
        while (evaluation := self._evaluate_objective(parameters)) is None:
            parameters = parameters - [_MAX_STEP_LENGTHS[0], 0, 0]
            spectrum.lower[0] = min(spectrum.lower[0], parameters[0])
        trust_scale = 1.0
        gain_tolerance = max(0.1, GAIN_TOLERANCE_PER_READING * cell_count)
        step_count = infeasible_count = 0
        while True:
            step_count += 1
            PROGRESS_LOGGER.info(
                f"Fitting the prior of {len(evaluation.fit.factored_fit.ratios):,} bases, step {step_count}"
            )
            prior, quadratic_model, weight_norms = self._build_quadratic_model(parameters, *evaluation)
            evaluation = None  # two factors at once would double the memory
            while evaluation is None:
                candidate, predicted_gain = spectrum.maximize_quadratic_model(
                    parameters, quadratic_model, trust_scale * _MAX_STEP_LENGTHS
                )
                log_changes = spectrum.compute_log_ratios(candidate)[0] - quadratic_model.log_ratios
                is_short = np.abs(log_changes[weight_norms > 0]).max(initial=0) < MAX_FINAL_STEP_LENGTH
                if (
                    is_short
                    and predicted_gain < FINAL_STEP_GAIN_FACTOR * gain_tolerance
                    and not infeasible_count
                ):
                    noise_variance = self._fixed_noise_variance
                    if not noise_variance:
                        log_noise_change = -weight_norms @ log_changes / cell_count
                        noise_variance = prior.noise_variance * float(np.exp(log_noise_change))
                    variances = np.exp(quadratic_model.log_ratios + log_changes) * noise_variance
                    objective = prior.objective + predicted_gain
                    return prior._replace(
                        parameters=candidate,
                        variances=variances,
                        noise_variance=noise_variance,
                        objective=objective,
                    )
                if infeasible_count >= MAX_INFEASIBLE_STEPS or not predicted_gain > gain_tolerance:
                    return prior
                evaluation = self._evaluate_objective(candidate)
                infeasible_count += evaluation is None
                if evaluation is None or not evaluation.objective > prior.objective + gain_tolerance / 10:
                    evaluation = None
                    trust_scale = 0.4 * float(np.abs((candidate - parameters) / _MAX_STEP_LENGTHS).max())
            parameters = candidate

    def _evaluate_objective(self, parameters: Array) -> _Evaluation | None:
        """Return the fit and objective at `parameters`, or None if errors in the sums prevent a fit."""
        cell_count = self._dictionary.statistics.count
        ratios = np.exp(self._spectrum.compute_log_ratios(parameters)[0]) * self._level_mask
        try:
            fit = FullFit(self._dictionary, ratios)
        except NotPositiveDefiniteError:
            return None
        ridge_fit = fit.factored_fit
        # This implies a residual far below zero.
        if ridge_fit.penalized_residual < 0.5 * (ridge_fit.weights**2 / ridge_fit.ratios).sum():
            return None
        noise_variance = self._fixed_noise_variance or max(ridge_fit.penalized_residual / cell_count, 1e-300)
        log_evidence = ridge_fit.compute_log_evidence(cell_count, noise_variance)
        return _Evaluation(fit, noise_variance, log_evidence - self._spectrum.compute_penalty(parameters))

    def _build_quadratic_model(
        self, parameters: Array, fit: FullFit, noise_variance: float, objective: float
    ) -> tuple[PriorFit, _QuadraticModel, Array]:
        """Return the prior at `parameters`, the evidence's quadratic model, and Σ w²/γ per level."""
        log_ratios, ridge_fit = self._spectrum.compute_log_ratios(parameters)[0], fit.factored_fit
        effective_dof = fit.compute_effective_dof(self._dictionary.statistics.count < MIN_PROBED_CELL_COUNT)
        level_indicators = np.eye(len(log_ratios))[self._dictionary.basis.level_indices[fit.factored_mask]]
        Q = ridge_fit.weights / ridge_fit.ratios / np.sqrt(noise_variance)
        weight_norms = (Q**2 * ridge_fit.ratios) @ level_indicators
        curvature = np.diag(weight_norms) - ridge_fit.project_covariance(level_indicators * Q[:, None])
        if self._fixed_noise_variance is None:  # the noise variance is profiled out
            curvature -= np.outer(weight_norms, weight_norms) / max(
                self._dictionary.cell_statistics.cell_count, weight_norms.sum()
            )
        prior = PriorFit(
            parameters,
            np.exp(log_ratios) * noise_variance,
            noise_variance,
            objective,
            fit.weights,
            effective_dof,
        )
        gradient = 0.5 * (weight_norms - effective_dof[fit.factored_mask] @ level_indicators)
        return prior, _QuadraticModel(log_ratios, gradient, 0.5 * curvature), weight_norms


def _solve_box_qp(gradient: Array, curvature: Array, lower: Array, upper: Array) -> tuple[Array, float]:
    """Return the maximiser of a concave quadratic between `lower` and `upper`, and its value.

    It enumerates every active set: each variable is at its lower bound, at its upper bound, or free.
    """
    active_sets = np.array(list(product(*zip(lower, upper, np.full(len(gradient), np.nan), strict=True))))
    is_free = np.isnan(active_sets)
    equations = np.where(is_free[:, :, None], curvature, np.eye(len(gradient)))
    steps = np.linalg.solve(equations, np.where(is_free, gradient, active_sets)[:, :, None])[:, :, 0].clip(
        lower, upper
    )
    values = np.vecdot(steps, gradient - 0.5 * steps @ curvature)
    return steps[values.argmax()], float(values.max())
