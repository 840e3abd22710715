"""A map on a configured grid whose statistics are never summed, for an estimator that needs no total."""

import numpy as np

from ...protocols.collectives import Swarm
from ...protocols.core.requests import Array, Talk
from ..learning.maps.binning import Observations
from ..learning.maps.grid import GridModel, GridPredictor
from ..model_selection.budget import MeteredSwarm
from ..model_selection.config import ModelConfig
from ..model_selection.data_summary import check_magnitude, summarize_data
from ..model_selection.grid_selection import build_grid_model, build_grid_predictor


def build_local_predictor(swarm: Swarm, readings: Observations, config: ModelConfig) -> Talk[GridPredictor]:
    """Return the predictor of this agent's `readings` alone, on the grid that all members share.

    The members sum a summary only if `config` has no region, or if the readings have a `std`. An unset noise
    or bound on γ is estimated from `readings`.
    """
    check_magnitude(readings.values)
    metered_swarm, summary = MeteredSwarm(swarm), None
    if not config.region or readings.std is not None:
        summary = yield from summarize_data(metered_swarm, readings)
    model = yield from build_grid_model(metered_swarm, readings.points, config, summary)

    def build_predictor() -> GridPredictor:
        local_sums = model.compute_local_statistics(readings)
        if not len(readings.values):
            return model.build_predictor(local_sums)
        return build_grid_predictor(model, local_sums, config)

    return (yield from swarm.work(build_predictor))


def build_placeholder_sum(model: GridModel, weights: Array) -> list[Array]:
    """Return the sum of no readings for `model`, with the constant's weight in `weights` as their mean.

    Outside its grid a map decays to the readings' mean, which is unknown without a sum.
    """
    no_readings = Observations(np.empty((0, len(model.basis.shape))), np.empty(0))
    D_values, c, *scalars = model.compute_local_statistics(no_readings)
    if model.basis.constant:
        D_values[-1], c[-1] = 1.0, weights[-1]
    return [D_values, c, *scalars]
