"""Sums the statistics of a configured grid, the paper's model, and derives its unset parameters."""

from functools import partial

import numpy as np
from msgspec import structs

from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array, Talk
from ..learning.basis import GridBasis
from ..learning.maps.binning import EQUAL_WEIGHTING, Observations
from ..learning.maps.bound import (
    MAX_SIGNAL_VARIANCE_RATIO,
    compute_reading_variance,
    compute_squared_basis_sum,
    select_noise_and_bound,
)
from ..learning.maps.grid import GridModel, GridPredictor
from .budget import SELECTION_BITS, MeteredSwarm
from .cell_plan import CellPlan, SelectedMap
from .cell_planning import MAX_SUM_COUNT, CellPlanner, get_cell_rounding, get_extra_bit_count
from .cell_tree import FINEST_PRECISION_BITS, CellTree
from .config import ModelConfig
from .data_summary import MIN_VALUE_STD, NO_READINGS_MESSAGE, UNDERFLOW_MESSAGE, DataSummary, tighten_bounds
from .entry_sums import sum_entries
from .local_fit import MIN_VARIANCE, get_initial_weighting

_GRID_CELLS_PER_WIDTH = 32  # at which a field's slope across a cell adds under 1% of its std to the noise


def select_grid_model(
    metered_swarm: MeteredSwarm, readings: Observations, config: ModelConfig, summary: DataSummary | None
) -> Talk[SelectedMap]:
    """Return the map on a configured grid. Each agent derives the unset parameters from the sum."""
    swarm, payload = metered_swarm.swarm, config.payload
    model = yield from build_grid_model(metered_swarm, readings.points, config, summary)
    if not payload.sends_cells:
        local_statistics = yield from swarm.work(lambda: model.compute_statistics(readings))
        global_sum, step = yield from sum_entries(
            metered_swarm, payload, model, local_statistics.pack(), summary
        )
        predictor = yield from swarm.run_shared_task(
            partial(build_grid_predictor, structs.replace(model, rounding=step), global_sum, config)
        )
        return SelectedMap(predictor, lambda: local_statistics, None)

    assert summary
    tree = CellTree(metered_swarm, readings, summary, get_initial_weighting(summary.typical_std, config))
    predictor = yield from _fit_to_cells(metered_swarm, tree, model, config)
    plan = CellPlan(tree.splits, tree.precision, summary)
    return SelectedMap(predictor, partial(model.compute_statistics, readings), plan)


def build_grid_model(
    swarm: MeteredSwarm, points: Array, config: ModelConfig, summary: DataSummary | None
) -> Talk[GridModel]:
    """Return the model of `config`, whose grid spans its region or else all members' `points`."""
    assert config.grid and config.width
    if config.region:
        lower, upper = np.array(config.region, dtype=float).T
    else:
        assert summary
        bounds = yield from tighten_bounds(swarm, points, summary)
        lower, upper = bounds.lower[:-1], bounds.upper[:-1]
    basis = GridBasis(tuple(lower), tuple(upper), config.grid, config.width, config.constant)
    weighting = get_initial_weighting(summary.typical_std, config) if summary else None
    return GridModel(basis, config.noise_std or 1.0, np.inf, weighting or EQUAL_WEIGHTING)


def _fit_to_cells(
    metered_swarm: MeteredSwarm, tree: CellTree, model: GridModel, config: ModelConfig
) -> Talk[GridPredictor]:
    """Return the predictor of `model` for the cells of `tree`, summed with the bits that its noise needs."""
    swarm, payload, summary, basis = metered_swarm.swarm, config.payload, tree.summary, model.basis
    planner, width = CellPlanner(metered_swarm, tree, config), np.array(config.width)
    cell_count = _GRID_CELLS_PER_WIDTH ** (1 if payload.rounding else 4)
    yield from planner.refine_to_side(width / cell_count, width)
    precision = planner.select_precision(width, min(basis.size, summary.reading_count))
    metered_swarm.require_budget(tree.estimate_sum_bits(precision), SELECTION_BITS)
    for _ in range(MAX_SUM_COUNT):
        cells = yield from tree.sum_cells(precision)
        model = structs.replace(model, rounding=get_cell_rounding(payload.rounding, tree))
        global_sum = yield from swarm.run_shared_task(partial(model.compute_cell_statistics, cells))
        predictor = yield from swarm.run_shared_task(partial(build_grid_predictor, model, global_sum, config))
        quantization_variance = cells.estimate_quantization_variance((summary.std[-1] / width) ** 2)
        extra_bit_count = (
            get_extra_bit_count(quantization_variance, predictor.noise_std**2) if summary.std[-1] else 0
        )
        (extra_bit_count,) = yield from swarm.broadcast_bytes(
            bytes([min(extra_bit_count, FINEST_PRECISION_BITS)])
        )
        metered_swarm.record_message(SELECTION_BITS)
        if (precision := planner.add_precision(tree.precision, extra_bit_count)) == tree.precision:
            break
    return predictor


def build_grid_predictor(model: GridModel, global_sum: list[Array], config: ModelConfig) -> GridPredictor:
    """Return the predictor for `global_sum`, with the noise and the bound estimated unless configured."""
    model = structs.replace(model, is_sum_exact=config.is_sum_exact)
    basis, total = model.basis, model.unpack_sum(global_sum, config.noise_std)
    if total.count < 0.5:
        raise Refusal(NO_READINGS_MESSAGE)
    if total.c.any() and abs(total.yy) < total.count * MIN_VALUE_STD**2:
        raise Refusal(UNDERFLOW_MESSAGE)
    noise_std, bound = model.noise_std, config.max_variance
    if config.noise_std is None or bound == "auto":
        noise_std, gamma = select_noise_and_bound(total, config.noise_std, basis.constant)
        if bound == "auto":
            signal_variance = MAX_SIGNAL_VARIANCE_RATIO * compute_reading_variance(total, basis.constant)
            bound = max(min(gamma, signal_variance / compute_squared_basis_sum(basis)), MIN_VARIANCE)
    if config.noise_std is None and not config.is_sum_exact:
        total = model.unpack_sum(global_sum, noise_std)
    model = structs.replace(model, noise_std=noise_std, max_variance=float(np.max(bound)))
    return GridPredictor(model, total, global_sum)
