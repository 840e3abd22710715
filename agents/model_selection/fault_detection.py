"""Tests one robot's cells against all other robots' cells for an offset, a wrong unit or a stuck sensor.

Nothing here uses the network. Only ground that the two sets share is evidence, since a step between two
territories may be real.
"""

from enum import IntEnum
from math import floor, log10
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ...protocols.core.requests import Array
from ..learning.linalg.gram import Indices
from ..learning.maps.cells import Cells
from ..learning.maps.local_kriging import NEIGHBOUR_COUNT, KrigingModel, Samples
from ..learning.maps.neighbours import find_nearest_rows
from ..learning.maps.screening import MAD_TO_STD, MIN_SAMPLE_COUNT, screen_samples
from .config import round_significant
from .interleaving import MIN_CELL_COUNT, find_interleaved_rows, find_retest_rows

MIN_WITNESS_COUNT = 2  # of robots that pass the test in a suspect's area: one against one is a tie
MIN_COMPARED_COUNT = 5  # of the robot's cells; fewer could be spikes
_MIN_EFFECT = 1.2
"""The median error, in standard deviations of the others' prediction. A smaller one in a tenth of the
readings costs a map little, and healthy sensors drift by that much."""
_MIN_T_SCORE, _PRETEST_T_SCORE = 5.0, 2.0
_MAX_RESIDUAL_STD = 2.0  # of a corrected robot's errors, in the same standard deviations
_MAX_SCALE_ERROR = 0.05  # the relative standard error of a unit that is corrected
_STUCK_STD_RATIO = 0.05  # of the others' std in the same area, which allows for jitter
_MAX_TIE_PROBABILITY, _MAX_TIE_FRACTION = 1e-6, 0.25
_MIN_STUCK_EFFECT = 2.0  # as `_MIN_EFFECT`, for a sensor that is stuck in only some of its cells
_MIN_DIFFERING_FRACTION = 0.9  # of the cells, where the others are constant; fewer could be real detections
_MIN_RESIDUAL_COUNT, _NOISE_QUANTILE, _MAX_NOISE_RATIO = 10, 0.8, 1.5
"""Spikes in a few cells barely move that quantile. The product is twice the std of normal noise, which
allows for skewed noise."""
_CAUCHY_SCALE, _REWEIGHTING_COUNT = 2.385, 8  # the scale is 95% efficient for normal errors


class FaultKind(IntEnum):
    OFFSET = 0
    UNIT = 1
    STUCK = 2


class Fault(Struct, frozen=True, array_like=True):
    """A sensor that reads `scale` times the field plus `offset`."""

    kind: FaultKind
    offset: float = 0.0
    scale: float = 0.0
    """0 if the readings cannot be corrected."""

    @property
    def is_correctable(self) -> bool:
        return self.scale != 0

    def correct_values(self, values: Array) -> Array:
        """Return the field's values for the sensor's `values`, or those unchanged if that is impossible."""
        return (values - self.offset) / self.scale if self.is_correctable else values


class Comparison(NamedTuple):
    """The result of `compare_with_others`."""

    is_interleaved: bool
    fault: Fault | None = None
    median_error: float = 0.0
    """In the unit of the values. One robot's fault gives the others smaller errors, whatever their noise."""


class _LineFit(NamedTuple):
    """A robust fit of residuals by a constant, or by a constant and a slope."""

    coefficients: Array
    errors: Array
    """The coefficients' standard errors."""
    residual_std: float
    """The robust standard deviation of what remains, in units of the residuals' own."""

    @property
    def t_score(self) -> float:
        """The last coefficient over its standard error."""
        return float(abs(self.coefficients[-1]) / self.errors[-1])


def compare_with_others(local: Samples, others: Samples, initial_points: Array | None = None) -> Comparison:
    """Return whether the cells of one robot, `local`, interleave with `others`, and any fault that they show.

    A unit of distance should mean about the same along every axis. In a repeated test, `initial_points` are
    the others' positions before the suspects' cells were withdrawn.
    """
    if len(local.values) < MIN_CELL_COUNT or len(others.values) < MIN_SAMPLE_COUNT:
        return Comparison(False)
    rows = (
        find_interleaved_rows(local.points, others.points)
        if initial_points is None
        else find_retest_rows(local.points, others.points, initial_points)
    )
    if len(rows) < MIN_COMPARED_COUNT:
        return Comparison(len(rows) > 0)
    local = local.select_rows(rows)
    neighbours = find_nearest_rows(others.points, local.points, NEIGHBOUR_COUNT)
    nearest_values = others.values[neighbours[:, :2]]
    tolerance = _STUCK_STD_RATIO * _compute_robust_std(nearest_values - np.median(nearest_values))
    is_constant = np.abs(local.values - np.median(local.values)) <= tolerance
    if not np.ptp(nearest_values):
        return _compare_with_constant(local, float(nearest_values[0, 0]))
    # Fitting a covariance takes 20 times as long as this test, which nearly every healthy robot passes.
    if is_constant.mean() < 0.5 and not _fails_pretest(local, others, neighbours):
        return Comparison(True)
    others = others.select_rows(np.unique(neighbours))
    model, outlier_rows, _ = screen_samples(others)
    if model is None:
        return _compare_with_constant(local, float(np.median(others.values)))
    others = others.select_rows(np.delete(np.arange(len(others.values)), outlier_rows))
    means, variances = model.predict(others, local.points)
    noise_variances = model._replace(noise_factor=max(model.noise_factor, 1)).compute_noise(
        local.noise_variances
    )
    stds = np.sqrt(variances + noise_variances)
    scores = np.abs(local.values - means) / stds
    median_error = float(np.median(scores * stds))
    fault = _fit_calibration(local.values, means, stds) if np.median(scores) > _MIN_EFFECT else None
    # A sensor in a much larger unit also varies little, but it follows the field.
    if (
        is_constant.mean() >= 0.5
        and tolerance
        and not (fault and fault.kind == FaultKind.UNIT and fault.is_correctable)
    ):
        tie_fraction = np.mean(np.abs(nearest_values - np.median(local.values)) <= 2 * tolerance)
        tie_probability = (tie_fraction + 1 / nearest_values.size) ** (len(rows) - 1)
        is_always_constant = (
            is_constant.all() and tie_fraction < _MAX_TIE_FRACTION and tie_probability < _MAX_TIE_PROBABILITY
        )
        is_contradicted = (
            is_constant.sum() >= MIN_COMPARED_COUNT and np.median(scores[is_constant]) > _MIN_STUCK_EFFECT
        )
        if is_always_constant or is_contradicted or fault:
            return Comparison(True, Fault(FaultKind.STUCK), median_error)
    return Comparison(True, fault, median_error)


def limit_estimated_noise(
    local: Samples, others: Samples, cells: Cells, residuals: Array
) -> tuple[Samples, Samples]:
    """Return both sets with their noise scaled down, if a fault or spikes have inflated it.

    That noise is estimated from the scatter within `cells`. It cannot exceed the variance of the values of
    `others`, or be far above that of most `residuals`: the local readings minus their cell mates' means.
    """
    variance = cells.repeat_variance
    if not (len(others.values) and variance):
        return local, others
    factor = min(float(others.values.var() / others.noise_variances.mean()), 1.0)
    if len(residuals) >= _MIN_RESIDUAL_COUNT:
        max_std = _MAX_NOISE_RATIO * np.quantile(np.abs(residuals - np.median(residuals)), _NOISE_QUANTILE)
        factor = min(factor, float(min(max_std, variance**0.5) ** 2 / variance))
    rounding_variance = cells.steps[-1] ** 2 / 12
    return (
        local._replace(noise_variances=factor * local.noise_variances + (1 - factor) * rounding_variance),
        others._replace(noise_variances=factor * others.noise_variances),
    )


def _compare_with_constant(local: Samples, constant: float) -> Comparison:
    """Return the test of `local` against others that all read `constant`.

    A robot with a much smaller unit can inflate the quantization step until the others' cells are equal. It
    must then become a suspect, so that its test is repeated with a finer step.
    """
    errors, stds = local.values - constant, np.sqrt(local.noise_variances)
    if not stds.all() or np.mean(np.abs(errors) > _MIN_EFFECT * stds) < _MIN_DIFFERING_FRACTION:
        return Comparison(True)
    fault = _fit_calibration(local.values, np.full_like(stds, constant), stds) or Fault(FaultKind.UNIT)
    return Comparison(True, fault, float(np.median(np.abs(errors))))


def _fails_pretest(local: Samples, others: Samples, neighbours: Indices) -> bool:
    """Return whether kriging with a generic covariance leaves a bias or a trend in `local`."""
    radius = float(np.median(np.linalg.norm(others.points[neighbours[:, -1]] - local.points, axis=1))) or 1.0
    transform = np.eye(local.points.shape[1]) / (2 * radius)
    model = KrigingModel(float(np.median(others.values[neighbours])), 1.0, 1e-3, 0.0, 0.9, transform)
    means, variances = model.predict(others, local.points, neighbours)
    stds = np.sqrt(variances + model.nugget)
    fits = (_fit_line(local.values - means, covariate, stds, 0.0) for covariate in (None, means))
    return any(fit.t_score > _PRETEST_T_SCORE for fit in fits)


def _fit_calibration(values: Array, means: Array, stds: Array) -> Fault | None:
    """Return the offset or the unit by which `values` differ from the others' `means` ± `stds`, if any."""
    offset_fit = _fit_line(values - means, None, stds, 1.0)
    scale = 1 + float(_fit_line(values - means, means, stds, 1.0).coefficients[-1])
    # A sensor's noise scales with its unit.
    line_fit = _fit_line(values, means, stds, min(abs(scale), 1.0))
    scale, scale_error = float(line_fit.coefficients[-1]), float(line_fit.errors[-1])
    has_offset = offset_fit.t_score > _MIN_T_SCORE
    # Once there is a fault, less evidence decides on its kind.
    if abs(scale - 1) > _MIN_T_SCORE * (0.6 if has_offset else 1) * scale_error and (
        has_offset or line_fit.t_score > _MIN_T_SCORE
    ):
        is_exact = line_fit.residual_std < _MAX_RESIDUAL_STD * abs(scale)
        if not (is_exact and scale_error < _MAX_SCALE_ERROR * abs(scale)):
            return Fault(FaultKind.UNIT) if has_offset or is_exact else None
        scale = round_significant(scale)
        return Fault(
            FaultKind.UNIT, _round_offset(_fit_line(values - scale * means, None, stds, abs(scale))), scale
        )
    if not has_offset:
        return None
    is_exact = offset_fit.residual_std < _MAX_RESIDUAL_STD
    return Fault(FaultKind.OFFSET, _round_offset(offset_fit), 1.0) if is_exact else Fault(FaultKind.OFFSET)


def _fit_line(residuals: Array, covariate: Array | None, stds: Array, min_std: float) -> _LineFit:
    """Return the M-estimate with Cauchy weights of `residuals` ± `stds`, with a slope in any `covariate`.

    The standard errors assume a `residual_std` of at least `min_std`.
    """
    design, coefficients = np.ones((len(residuals), 1)), np.median(residuals, keepdims=True)
    if covariate is not None:
        covariate, order = covariate - np.median(covariate), np.argsort(covariate)
        left, right = order[: len(order) // 2], order[len(order) - len(order) // 2 :]
        runs = covariate[right] - covariate[left]
        if not runs.any():
            return _LineFit(np.zeros(2), np.full(2, np.inf), np.inf)
        slope = np.median((residuals[right] - residuals[left])[runs > 0] / runs[runs > 0])
        design = np.column_stack([design, covariate])
        coefficients = np.array([np.median(residuals - slope * covariate), slope])
    design, targets = design / stds[:, None], residuals / stds
    norms, dof = np.linalg.norm(design, axis=0), len(residuals) - design.shape[1]
    design, coefficients = design / norms, coefficients * norms
    min_std, ridge = max(min_std, 1e-12 * float(np.median(np.abs(targets)))), 1e-12 * np.eye(len(norms))
    for _ in range(_REWEIGHTING_COUNT):
        scores = targets - design @ coefficients
        residual_std = _compute_robust_std(scores) * (len(residuals) / dof) ** 0.5
        scale = max(residual_std, min_std) or 1.0
        weights = 1 / (1 + np.minimum(np.abs(scores) / (_CAUCHY_SCALE * scale), 1e100) ** 2)
        covariance = np.linalg.inv(design.T * weights @ design + ridge)
        coefficients = coefficients + covariance @ (design.T @ (weights * scores))
    return _LineFit(coefficients / norms, scale * np.sqrt(covariance.diagonal()) / norms, residual_std)


def _round_offset(fit: _LineFit) -> float:
    """Return the constant of `fit`, rounded to a tenth of its standard error or less."""
    return round(float(fit.coefficients[0]), 1 - floor(log10(fit.errors[0])))


def _compute_robust_std(deviations: Array) -> float:
    """Return the standard deviation that the median magnitude of `deviations` implies."""
    return MAD_TO_STD * float(np.median(np.abs(deviations)))
