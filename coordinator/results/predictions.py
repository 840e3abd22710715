"""Writes a survey's map: `predictions.csv`, and any rasters."""

from collections.abc import Sequence

import numpy as np

from ...protocols.core.requests import Array
from ...scenarios.config.schema import SurveySettings
from ...scenarios.export.formats import RasterFormat
from ...scenarios.files import write_atomic
from ...scenarios.fitted_map import parse_thresholds
from ...scenarios.tables.csv_writer import write_csv
from ..blas_threads import limit_blas_threads
from .result import Result, build_raster, get_map_extent


def write_predictions(
    result: Result, xy: Array | None = None, times: Array | None = None, formats: Sequence[RasterFormat] = ()
) -> None:
    """Write the map at `xy`, in the survey's coordinates, or by default on a grid over the readings.

    `times` has the seconds of each point. By default all are at the map's time. The rasters in `formats` are
    always of the grid, at the map's time.
    """
    assert result.folder
    survey, field_map = result.settings.survey or SurveySettings(), result.get_field_map()
    raster = build_raster(result) if formats else None
    if xy is None and raster and survey.cell_size:  # a fine grid is too costly to evaluate twice
        xy, layers = raster.positions, raster.layers
    else:
        xy = get_map_extent(result).build_grid(survey.cell_size) if xy is None else xy
        with limit_blas_threads():
            layers = field_map.predict_layers(
                field_map.project_positions(xy),
                result.get_map_time() if times is None else times,
                parse_thresholds(survey.threshold) or None,
            )
    names = list(layers) if survey.threshold else ["mean", "std"]
    table = np.column_stack([xy, *(layers[name].ravel() for name in names)])
    write_csv(result.folder / "predictions.csv", (*"xyz"[: xy.shape[1]], *names), table)
    for raster_format in formats:
        assert raster
        write_atomic(result.folder / raster_format.file_name, raster_format.encode_raster(raster))
