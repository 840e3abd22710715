"""The sums by which a swarm obtains its map's model and statistics."""

from ...protocols.collectives import Swarm
from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Talk
from ..learning.maps.binning import Observations
from ..learning.maps.changing.model import ChangingModel
from ..learning.maps.grid import GridModel
from ..learning.maps.model import MapPredictor
from ..learning.maps.multiscale import LevelModel
from .budget import MeteredSwarm
from .cell_plan import SelectedMap
from .config import ModelConfig
from .data_summary import check_magnitude, summarize_data
from .grid_selection import select_grid_model
from .level_selection import LevelSelector
from .reading_review import NO_REVIEW, ReviewSettings

AnyModel = GridModel | LevelModel | ChangingModel

MIN_READING_COUNT = 3
"""One each for the mean, the variation and the noise."""


def select_model(
    swarm: Swarm,
    readings: Observations,
    config: ModelConfig,
    covers_region: bool = False,
    review_settings: ReviewSettings = NO_REVIEW,
) -> Talk[SelectedMap]:
    """Return the model for all members' `readings`, with their statistics.

    A fully configured grid with exact entries costs one sum and nothing else. If `covers_region` is true,
    selected bases cover all of `config.region`. `review_settings` apply only to selected bases.
    """
    metered_swarm, payload = MeteredSwarm(swarm), config.payload
    check_magnitude(readings.values)
    summary = None
    if (
        not (config.is_grid and config.region and readings.std is None)
        or payload.rounding
        or payload.sends_cells
    ):
        summary = yield from summarize_data(metered_swarm, readings, separates_extremes=not config.is_grid)
        if summary.reading_count < MIN_READING_COUNT and config.noise_std is None:
            raise Refusal(
                f"It takes at least {MIN_READING_COUNT} readings to tell a field from its noise, "
                f"and the swarm has {summary.reading_count}. Add readings, or set estimator.noise_std."
            )
        yield from metered_swarm.start_budget(payload.max_bytes if payload.rounding else None)
    if config.is_grid:
        return (yield from select_grid_model(metered_swarm, readings, config, summary))
    assert summary
    selector = LevelSelector(metered_swarm, readings, summary, config, review_settings, covers_region)
    return (yield from selector.select_map())


def get_model(predictor: MapPredictor) -> AnyModel:
    """Return the model of `predictor` as one of the serializable model types."""
    assert isinstance(predictor.model, AnyModel)
    return predictor.model
