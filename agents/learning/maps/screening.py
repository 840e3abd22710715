"""Finds the samples that their surroundings contradict, and distinguishes outliers from narrow peaks.

It is a forward search (Atkinson and Riani, 2000): every sample that might be an outlier becomes a suspect, so
that none can mask another. Suspects are then readmitted while kriging from the other samples explains them.
"""

from typing import NamedTuple

import numpy as np

from ..linalg.gram import Array, Indices
from .local_kriging import NEIGHBOUR_COUNT, KrigingModel, Samples, fit_kriging
from .peaks import Mask, find_peak_samples

MIN_SAMPLE_COUNT = 10  # fewer give no scale against which one could be tested
MAX_SUSPECT_FRACTION = 0.2  # four times the fraction of outliers to be found, as a margin for errors
_BULK_QUANTILES = MAX_SUSPECT_FRACTION / 2, 1 - MAX_SUSPECT_FRACTION / 2
SUSPECT_SCORE = 4.0  # in robust standard deviations, like every score here
OUTLIER_SCORE, TAIL_DOF = 4.3, 8.0
"""If a fraction f of the samples score over OUTLIER_SCORE · f^(−1/TAIL_DOF), they are outliers: 6.3 for one
in twenty, and 10 for one in a thousand. That bounds the false discovery rate under a power-law tail."""
MIN_ABSENCE_FRACTION = 0.8  # of the samples with exactly one value, which makes all others detections
_TALL_PEAK_SCORE = 20.0
"""A peak that its flanks explain still stays out of the model if it misses the other samples by so much.
A prior wide enough for it would fit the noise everywhere else."""
_RIDGE_STRETCH = 3.0  # by which a tall ridge changes the model's anisotropy. Only the model can follow one.
_MIN_MATCH_COUNT, _MAX_MATCH_RATIO = 2, 0.25
"""A suspect is at an edge if so many inliers nearby have its value, to within this fraction of its residual.
One alone may be a spike that was missed."""
_MIN_STD_RATIO = 0.02  # of the median difference between neighbours, as a noise-free field is overfitted
MAD_TO_STD = 1.4826
_MAX_PASS_COUNT = 4  # of the search for suspects; each finds those that stronger ones masked


class Screening(NamedTuple):
    """The result of `screen_samples`."""

    model: KrigingModel | None
    """Fitted without the outliers and peaks. None if the other samples are too few, or all equal."""
    outlier_rows: Indices
    peak_rows: Indices
    """The samples that the model cannot explain, but that their neighbours support."""


def screen_samples(samples: Samples, units: Array | None = None, has_exact_ties: bool = True) -> Screening:
    """Return the outliers and the peaks among `samples`. `units` are as in `fit_kriging`.

    `has_exact_ties` is false if equal values may be an artefact of quantization.
    """
    no_rows = np.empty(0, np.intp)
    if len(samples.values) < MIN_SAMPLE_COUNT or not np.ptp(samples.values):
        return Screening(None, no_rows, no_rows)
    search = _ForwardSearch(
        samples, np.ones(samples.points.shape[1]) if units is None else units, has_exact_ties
    )
    search.add_suspects()
    model = search.refit_model()
    if not (model and search.is_suspect.any()):
        return Screening(model, np.flatnonzero(search.is_suspect), no_rows)
    is_tall_peak, initial_transform = search.find_tall_peaks(), model.transform
    while search.readmit_suspects():
        model = search.refit_model() or model
    is_tall_peak &= np.linalg.cond(np.linalg.solve(initial_transform, model.transform)) < _RIDGE_STRETCH
    is_peak = search.find_peaks()
    search.is_suspect &= is_peak | ~search.find_edges()
    is_peak |= is_tall_peak & ~search.is_suspect
    search.is_suspect |= is_peak
    model = search.refit_model()
    return Screening(model, np.flatnonzero(search.is_suspect & ~is_peak), np.flatnonzero(is_peak))


def find_detection_rows(values: Array) -> Indices:
    """Return the rows that differ from the common value, if nearly all `values` have one."""
    rows = np.flatnonzero(values != np.median(values))
    return rows if len(rows) <= (1 - MIN_ABSENCE_FRACTION) * len(values) else rows[:0]


class _ForwardSearch:
    """The suspects among `samples`, and the model of all others."""

    def __init__(self, samples: Samples, units: Array, has_exact_ties: bool) -> None:
        self._samples, self._units = samples, units
        self._model = KrigingModel(0.0, 1.0, 0.0, 1.0, 0.0, np.diag(1 / units))
        self._fitted_mask: Mask | None = None
        self.is_suspect = np.zeros(len(samples.values), bool)
        self._all_rows = np.arange(len(samples.values))
        self._neighbours = self._find_neighbours(self._all_rows)
        self._residuals, self._scores, self._min_scales = np.zeros((3, len(samples.values)))
        neighbour_values = samples.values[self._neighbours]
        self._medians = np.median(neighbour_values, axis=1)
        # Where most neighbours are equal, their residuals do not bound the field's variation.
        self._is_tied = np.mean(neighbour_values == self._medians[:, None], axis=1) > 0.5
        differences = np.abs(samples.values[:, None] - neighbour_values)
        floor = np.quantile(samples.values, _BULK_QUANTILES[0], method="lower")
        median_step, large_step = (
            np.quantile(differences[differences > 0], [0.5, 0.75]) if differences.any() else (0, 0)
        )
        is_absent = self._is_tied & (self._medians == floor) | (np.median(samples.values) == floor)
        tie_stds = has_exact_ties * np.where(is_absent, large_step, self._is_tied * median_step)
        self._min_stds = np.maximum(tie_stds, _MIN_STD_RATIO * np.median(differences))

    def add_suspects(self) -> None:
        """Mark the samples that are far from their neighbours' median, and then from their kriging."""
        _, values, noise_variances = self._samples
        deviations = np.abs(values - self._medians)
        scales = self._estimate_scales(deviations)
        # A cluster of gross outliers is its own median.
        lower, upper = np.quantile(values, _BULK_QUANTILES)
        excess = np.maximum(lower - values, values - upper)
        self._mark_suspects(
            np.maximum(
                _compute_ratios(
                    deviations, np.hypot(np.maximum(scales, self._min_stds), noise_variances**0.5)
                ),
                _compute_ratios(excess, np.hypot(upper - lower + self._min_stds, noise_variances**0.5)),
            )
        )
        if not self.refit_model():
            return
        for _ in range(_MAX_PASS_COUNT):
            self._update_scores(self._all_rows)
            magnitudes = np.where(self.is_suspect, 0, np.abs(self._scores))
            # An outlier also gives its neighbours large residuals, but smaller ones than its own.
            is_maximum = magnitudes >= magnitudes[self._neighbours].max(axis=1)
            if not self._mark_suspects(
                is_maximum * _compute_ratios(magnitudes, self._estimate_score_scales())
            ):
                break

    def refit_model(self) -> KrigingModel | None:
        """Return the model of the samples that are no suspects, or None if they are all equal."""
        inliers = self._samples.select_rows(np.flatnonzero(~self.is_suspect))
        if not np.ptp(inliers.values):
            return None
        if self._fitted_mask is None or (self._fitted_mask != self.is_suspect).any():
            self._model = fit_kriging(
                inliers, self._units, None if self._fitted_mask is None else self._model
            )
            self._fitted_mask = self.is_suspect.copy()
        return self._model

    def readmit_suspects(self) -> bool:
        """Readmit the suspects that the model explains, until none is left. Return whether there were any."""
        initial_count = self.is_suspect.sum()
        if initial_count:
            self._update_scores(self._all_rows)
        while len(rows := np.flatnonzero(self.is_suspect)):
            neighbours = self._find_neighbours(rows)
            self._update_scores(np.union1d(rows, neighbours))
            # The root mean square grows as the flanks of a peak are readmitted, and so admits its top.
            scales = np.maximum(
                np.sqrt(np.mean(self._scores[neighbours] ** 2, axis=1)),
                self._estimate_global_scale(np.abs(self._scores)),
            )
            scales = np.maximum(scales, self._min_scales[rows])
            threshold = OUTLIER_SCORE * (len(rows) / len(self.is_suspect)) ** (-1 / TAIL_DOF)
            is_explained = np.abs(self._scores[rows]) <= threshold * scales
            if not is_explained.any():
                break
            self.is_suspect[rows[is_explained]] = False
        return bool(self.is_suspect.sum() < initial_count)

    def find_peaks(self) -> Mask:
        """Return the mask of the suspects that are part of a peak."""
        scores = _compute_ratios(np.abs(self._scores), self._estimate_score_scales())
        return find_peak_samples(
            self._samples.points / self._units, self._residuals, scores, self._neighbours, self.is_suspect
        )

    def find_tall_peaks(self) -> Mask:
        """Return `find_peaks` if any of them reaches `_TALL_PEAK_SCORE`, and otherwise an empty mask."""
        self._update_scores(self._all_rows)
        is_peak, magnitudes = self.find_peaks(), np.abs(self._scores)
        scales = np.maximum(self._estimate_global_scale(magnitudes), self._min_scales)
        return np.asarray(is_peak & np.any(is_peak & (magnitudes > _TALL_PEAK_SCORE * scales)))

    def find_edges(self) -> Mask:
        """Return the mask of the suspects whose value continues on one side, as it does at a front."""
        values, neighbours = self._samples.values, self._neighbours
        is_match = np.abs(values[neighbours] - values[:, None]) < _MAX_MATCH_RATIO * np.abs(
            self._residuals[:, None]
        )
        match_counts = np.sum(is_match & ~self.is_suspect[neighbours], axis=1)
        return np.asarray(self.is_suspect & (match_counts >= _MIN_MATCH_COUNT))

    def _estimate_score_scales(self) -> Array:
        """Return the robust standard deviation of the scores around each sample."""
        magnitudes = np.where(self.is_suspect, 0, np.abs(self._scores))
        return np.asarray(np.maximum(self._estimate_scales(magnitudes), self._min_scales))

    def _estimate_global_scale(self, magnitudes: Array) -> float:
        is_informative = ~(self._is_tied | self.is_suspect)
        return MAD_TO_STD * float(
            np.median(magnitudes[is_informative] if is_informative.any() else magnitudes)
        )

    def _estimate_scales(self, magnitudes: Array) -> Array:
        """Return the larger of the local and the global robust standard deviation of `magnitudes`."""
        local_scales = MAD_TO_STD * np.median(magnitudes[self._neighbours], axis=1)
        return np.asarray(np.maximum(local_scales, self._estimate_global_scale(magnitudes)))

    def _mark_suspects(self, scores: Array) -> bool:
        """Mark the samples with the highest `scores` over `SUSPECT_SCORE`. Return whether there were any."""
        free_count = int(MAX_SUSPECT_FRACTION * len(scores)) - int(self.is_suspect.sum())
        rows = np.argsort(-scores, kind="stable")[:free_count]
        rows = rows[scores[rows] > SUSPECT_SCORE]
        self.is_suspect[rows] = True
        return bool(len(rows))

    def _find_neighbours(self, rows: Indices) -> Indices:
        """Return the nearest other samples that are no suspects, for each of `rows`."""
        sources, points = np.flatnonzero(~self.is_suspect), self._samples.points
        candidates = sources[self._model.find_neighbours(points[sources], points[rows], NEIGHBOUR_COUNT + 1)]
        order = np.argsort(candidates == rows[:, None], axis=1, kind="stable")[:, :-1]
        return np.take_along_axis(candidates, order, axis=1)

    def _update_scores(self, rows: Indices) -> None:
        """Compute the leave-one-out residuals of `rows`, and their ratios to their standard deviations."""
        points, values, noise_variances = self._samples.select_rows(rows)
        means, variances = self._model.predict(self._samples, points, self._find_neighbours(rows))
        stds = np.sqrt(variances + self._model.compute_noise(noise_variances))
        self._residuals[rows] = values - means
        self._scores[rows], self._min_scales[rows] = (values - means) / stds, self._min_stds[rows] / stds


def _compute_ratios(numerators: Array, denominators: Array) -> Array:
    """Return the ratios, where 0/0 is 0."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.asarray(np.where(numerators > 0, numerators / denominators, 0.0))
