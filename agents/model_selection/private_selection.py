"""Selects a map's model under differential privacy, from one noisy sum and nothing else."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ...protocols.collectives import Swarm
from ...protocols.core.requests import Talk
from ..learning.basis import GridBasis
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells
from ..learning.maps.dictionary import Dictionary
from ..learning.maps.grid import GridModel
from ..learning.maps.lattice import DEFAULT_SPACING
from ..learning.maps.model import MapPredictor
from ..learning.maps.multiscale import MultiscalePredictor
from .budget import broadcast_selection
from .config import ModelConfig, round_significant
from .grid_selection import build_grid_predictor
from .lattice_planning import get_level_count
from .local_fit import Selection, SelectionInput, build_model, get_initial_weighting, select_from_cells
from .private_cells import NoisyMeans, estimate_means
from .private_sums import PrivacyAccountant, PublicGrid, sum_with_noise

_MIN_CELLS_PER_AXIS = 3  # to distinguish a slope from noise


class NoiseReport(NamedTuple):
    """The noise of a map's sum, as `estimate.details` gives it."""

    noisy_sum_count: int
    sum_epsilon: float
    """The ε of the last sum, which gave the map."""
    cell_noise_std: float
    """The median that the noise adds to a mean."""
    has_significant_counts: bool


def select_private_model(
    swarm: Swarm, readings: Observations, config: ModelConfig, accountant: PrivacyAccountant
) -> Talk[tuple[MapPredictor, NoiseReport]]:
    """Return the predictor for the members' `readings` under `config.privacy`, and a report of its noise."""
    assert config.privacy
    grid = PublicGrid.from_config(config)
    sum_epsilon = yield from accountant.reserve_epsilon(swarm, config.privacy.epsilon)
    sums = yield from sum_with_noise(swarm, readings, grid, sum_epsilon)
    means = yield from swarm.run_shared_task(partial(estimate_means, sums, grid))
    means = replace(means, within_variance=max(means.within_variance, (config.noise_std or 0.0) ** 2))
    cell_noise_std = round_significant(np.sqrt(np.median(means.noise_variances)))
    report = NoiseReport(accountant.sum_count, sum_epsilon, cell_noise_std, means.is_significant)
    if config.is_grid:
        return (yield from swarm.run_shared_task(partial(_fit_grid_model, means, grid, config))), report
    return (yield from _fit_level_model(swarm, means, grid, config)), report


def _fit_level_model(
    swarm: Swarm, means: NoisyMeans, grid: PublicGrid, config: ModelConfig
) -> Talk[MapPredictor]:
    """Return the predictor of a multilevel model of `means`. The first member fits the prior for all."""
    config = replace(
        _plan_levels(grid, config),
        noise_std=None,
        outliers=config.outliers or (),  # a Laplace tail is no outlier, and values are clipped already
    )
    problem = SelectionInput(_build_cells(means, grid, config), config, grid.value_range[0] < 0, np.inf)
    selection, dictionary = yield from broadcast_selection(
        swarm, partial(_select_with_noise_floor, problem), Selection
    )

    def build_predictor() -> MapPredictor:
        privacy_variance = round_significant(np.median(means.noise_variances))
        model = structs.replace(build_model(problem, selection), privacy_variance=privacy_variance)
        global_sum = model.compute_cell_statistics(problem.cells)
        return MultiscalePredictor(model, global_sum, dictionary or model.build_dictionary(global_sum))

    return (yield from swarm.run_shared_task(build_predictor))


def _plan_levels(grid: PublicGrid, config: ModelConfig) -> ModelConfig:
    """Return `config` with its levels, and with the width of the finest.

    Unless they are configured, they reach from half a cell to the region's scale. Gaussians as wide as a cell
    are too few to follow every cell's mean, and only wide ones average the noise over many cells.
    """
    assert config.width
    if config.levels:
        return config
    step_counts = np.divide(grid.shape, DEFAULT_SPACING)
    if (2 * step_counts).prod() <= config.max_selected_bases:
        config = replace(config, width=tuple(width / 2 for width in config.width))
        step_counts = 2 * step_counts
    return replace(config, levels=get_level_count(step_counts.max()))


def _select_with_noise_floor(problem: SelectionInput) -> tuple[Selection, Dictionary]:
    """Return `select_from_cells(problem)`, with at least the noise that the cells are known to have."""
    selection, dictionary = select_from_cells(problem)
    cells = problem.cells
    assert cells.weighting
    min_variance = cells.weighting.typical**2 + dictionary.cell_statistics.within_cell_variance
    if selection.noise_std < (min_std := round_significant(min_variance**0.5)):
        floor_config = replace(problem.config, noise_std=min_std)
        selection, dictionary = select_from_cells(replace(problem, config=floor_config))
        selection.noise_std = selection.noise_std or min_std
    if len(cells.values) >= _MIN_CELLS_PER_AXIS ** len(cells.side):
        return selection, dictionary
    # So few means can agree by chance, and then do not bound the variance within their cells.
    selection.within_variance = round_significant(cells.repeat_variance)
    selection.noise_std = round_significant(np.hypot(selection.noise_std, selection.within_variance**0.5))
    model = build_model(problem, selection)
    return selection, model.build_dictionary(model.compute_cell_statistics(cells))


def _build_cells(means: NoisyMeans, grid: PublicGrid, config: ModelConfig) -> Cells:
    """Return `means` as cells whose reported noise is that of the privacy noise and of sampling."""
    variances = means.noise_variances + means.within_variance / means.counts
    weighting = get_initial_weighting(round_significant(np.sqrt(np.median(variances))), config)
    assert weighting
    return Cells(
        origin=grid.lower,
        side=grid.side,
        points=means.points,
        values=means.values,
        counts=means.counts,
        weights=means.counts * weighting.compute_weights(np.sqrt(variances * means.counts)),
        weighting=weighting,
        scatter=np.append(grid.side**2 / 12, means.within_variance) * (means.counts - 1).sum(),
        steps=np.zeros(len(grid.shape) + 1),
    )


def _fit_grid_model(means: NoisyMeans, grid: PublicGrid, config: ModelConfig) -> MapPredictor:
    """Return the predictor on a configured grid. Each mean has an effective reading count."""
    assert config.grid and config.width
    variance = max(means.within_variance, float(np.median(means.noise_variances)))
    weights = variance / (means.noise_variances + variance / means.counts)
    scatter = np.append(np.zeros(len(grid.shape)), variance * np.maximum(weights - 1, 0).sum())
    cells = replace(_build_cells(means, grid, config), counts=weights, weights=weights, scatter=scatter)
    basis = GridBasis(tuple(grid.lower), tuple(grid.upper), config.grid, config.width, config.constant)
    model = GridModel(basis, round_significant(variance**0.5), np.inf)
    global_sum = model.compute_cell_statistics(cells)
    return build_grid_predictor(model, global_sum, replace(config, noise_std=model.noise_std))
