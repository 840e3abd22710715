"""Tests of the error bars of surveys along tracks, whose errors show at crossovers."""

import numpy as np
import pytest
from scipy.signal import lfilter

from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.maps.cells import Cells
from swarmsbl.agents.model_selection.config import MAX_BASIS_COUNT, ModelConfig
from swarmsbl.agents.model_selection.local_fit import SelectionInput, build_model, select_from_cells


def build_cells(points, values, side):
    """Return the `Cells` of `side` that hold the readings."""
    rows = np.unique(points // side, axis=0, return_inverse=True)[1]
    table, counts = np.column_stack([points, values]), np.bincount(rows).astype(float)
    means = np.column_stack([np.bincount(rows, column) / counts for column in table.T])
    scatter = ((table - means[rows]) ** 2).sum(axis=0)
    return Cells(
        np.zeros(2), np.full(2, side), means[:, :2], means[:, 2], counts, counts, None, scatter, np.zeros(3)
    )


def sample_random_walk(rng, count):
    """Return `count` points on a smooth random path that is reflected into the unit square."""
    headings = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.08, count).cumsum()
    path = rng.random(2) + 0.004 * np.column_stack([np.cos(headings), np.sin(headings)]).cumsum(axis=0)
    return np.abs((path + 1) % 2 - 1)


def compute_rms_z_score(seed, width, drift_std, std_factor=1.0):
    """Return the RMS of error / std on new tracks, for a map of `width` from tracks with `drift_std`.

    `std_factor` multiplies every fitted standard deviation of the model.
    """
    rng = np.random.default_rng(seed)
    frequencies = rng.normal(0, 8, (2, 100)) / np.sqrt(rng.chisquare(3, 100) / 3)  # Matérn 3/2
    phases = rng.uniform(0, 2 * np.pi, 100)
    points = np.vstack([sample_random_walk(rng, 2500) for _ in range(8)])
    drift = lfilter([drift_std * np.sqrt(1 - 0.98**2)], [1, -0.98], rng.standard_normal(len(points)))
    values = np.cos(points @ frequencies + phases).sum(axis=1) / 50**0.5 + rng.normal(drift, 0.03)
    cells = build_cells(points[:7500], values[:7500], width)
    problem = SelectionInput(cells, ModelConfig(width=(width, width), levels=4), True, MAX_BASIS_COUNT)
    selection, _ = select_from_cells(problem)
    selection.noise_std *= std_factor
    selection.within_variance *= std_factor**2
    selection.variances = tuple(std_factor**2 * variance for variance in selection.variances)
    model = build_model(problem, selection)
    predictor = model.build_predictor(model.compute_cell_statistics(cells))
    posterior = fmlm(
        predictor.statistics,
        predictor.noise_std,
        max_variance=predictor.max_variances,
        start=predictor.initial_gamma,
    )
    mean, std = predictor.predict(posterior, points[7500::10])
    return np.sqrt(np.mean(((values[7500::10] - mean) / std) ** 2))


@pytest.mark.parametrize("drift_std", [0.0, 0.2])
def test_error_bars_match_errors_in_coarse_cells(drift_std):
    z_scores = [compute_rms_z_score(seed, 0.04, drift_std) for seed in range(2)]
    # The ideal is 1. Without drift, the misfit of coarse cells also counts as a disagreement of passes.
    assert 2 / 3 < np.mean(z_scores) < 1.25


def test_local_scale_corrects_variances_that_are_configured_too_low():
    assert compute_rms_z_score(0, 0.04, 0.0, std_factor=0.25) < 1.5


@pytest.mark.parametrize("stationary_count", [0, 5000])
def test_crossover_fraction_matches_scatter_of_pass_offsets(stationary_count):
    # Ten rows with an offset of +1 cross ten columns with an offset of −1: a difference of variance 2T = 4.
    along, across = np.meshgrid(np.arange(0.05, 50, 0.1), np.arange(2.5, 50, 5))
    rows = np.column_stack([along.ravel(), across.ravel()])
    points = np.vstack([rows, rows[:, ::-1], np.tile(rows[0], (stationary_count, 1))])
    offsets = np.repeat([1.0, -1.0, 1.0], [len(rows), len(rows), stationary_count])
    cells = build_cells(points, offsets, 1.0)
    expected = cells.estimate_within_variance(np.zeros(2)) / 2
    assert cells.estimate_crossover_fraction() == pytest.approx(expected, rel=0.1)


def test_single_pass_has_no_crossovers():
    x = np.arange(0.05, 50, 0.1)
    assert build_cells(np.column_stack([x, 0.37 * x]), x, 1.0).estimate_crossover_fraction() == 0
