"""Selects the model of a changing field locally, from cells whose last axis is the time."""

from dataclasses import replace
from math import prod

import numpy as np
from msgspec import Struct, structs

from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array
from ..learning.maps.cells import Cells
from ..learning.maps.changing.model import ChangingModel, compute_known_variances
from ..learning.maps.changing.products import CONSTANT, Product
from ..learning.maps.changing.spectrum import fit_spectrum
from ..learning.maps.lattice import Lattice
from ..learning.maps.lattice_index import NodeIndex
from .cell_analysis import CellAnalysis, analyze_cells
from .config import ModelConfig, round_significant
from .lattice_planning import plan_lattice, plan_width
from .local_fit import SelectionInput, are_ties_exact
from .outliers import build_outlier_entries

_MAX_FINEST_BASIS_COUNT = 4000  # in space; the evidence prunes the levels that are finer than the field
_MIN_CHANGE_FRACTION = 0.01
"""Of the field's variance. A change below both this and the noise may be a misfit along the tracks."""
_MIN_TIME_STEP_FRACTION = 2.0**-32  # of the survey, for cells whose times are not quantized
_MAX_NODE_COUNT = 2.0**60  # in the bounding box, so that a node's coordinates fit in one integer


class ChangeSelection(Struct, array_like=True):
    """What one member decides for all, as in `Selection`. The fields are those of `ChangingModel`."""

    width: tuple[float, ...] = ()
    angle: float = 0.0
    time_step: float = 0.0
    outlier_rows: list[int] = []
    products: tuple[Product, ...] = ()
    """Empty if the evidence shows no change."""
    nugget: float = 1.0
    noise_factor: float = 0.0
    noise_std: float = 1.0


def select_change(problem: SelectionInput, bin_duration: float = 0.0) -> ChangeSelection:
    """Return the selection of greatest evidence for the cells of `problem`.

    Revisits show no change within `bin_duration`. A shorter basis would fit a pattern along a robot's track.
    """
    cells, config = problem.cells, problem.config
    positions, times = cells.points[:, :-1], cells.points[:, -1]
    if not (duration := float(np.ptp(times))):
        return ChangeSelection()
    resolution = max(float(cells.steps[-2]), _MIN_TIME_STEP_FRACTION * duration)
    gaps = np.diff(np.unique(np.rint((times - times.min()) / resolution)))
    time_step = round_significant(
        max(resolution * float(np.median(gaps)) if len(gaps) else duration, bin_duration)
    )
    sites = positions[np.unique(NodeIndex(np.floor(cells.get_grid_coordinates()[:, :-1])).inverse, True)[1]]
    width = config.width or problem.mean_width or plan_width(sites, _MAX_FINEST_BASIS_COUNT, None, None)
    # The prior expects the field to change over the survey about as much as it varies across it.
    units = np.append(width, duration * np.min(width / np.maximum(np.ptp(positions, axis=0), width)))
    analysis, angle = _analyze_timed_cells(problem, units), config.angle
    if analysis.model and not config.width:
        transform = analysis.model.transform[:-1, :-1]
        width, angle = plan_lattice(sites, _MAX_FINEST_BASIS_COUNT, None, transform, problem.mean_width)
    selection = ChangeSelection(width, angle, time_step, analysis.outlier_rows)
    model = build_changing_model(problem, selection, (float(times.min()), float(times.max())))
    return _fit_prior(model, model.prepare_cells(cells), config, selection)


def _analyze_timed_cells(problem: SelectionInput, units: Array) -> CellAnalysis:
    """Return `analyze_cells` for `problem`, with only those outliers that no brief event could explain.

    A value that the field takes elsewhere may be the start of a change, which no neighbour confirms yet.
    """
    cells, config = problem.cells, problem.config
    if config.outliers:  # whose boxes hold at all times
        size = cells.points.shape[1] - 1
        boxes = tuple((*box[:size], -np.inf, *box[size:-1], np.inf, box[-1]) for box in config.outliers)
        return analyze_cells(cells, replace(config, outliers=boxes), units, are_ties_exact(problem))
    analysis = analyze_cells(cells, config, units, are_ties_exact(problem))
    other_values = np.delete(cells.values, analysis.outlier_rows)
    lower, upper = other_values.min(), other_values.max()
    return analysis._replace(
        outlier_rows=[row for row in analysis.outlier_rows if not lower <= cells.values[row] <= upper]
    )


def _fit_prior(
    model: ChangingModel, cells: Cells, config: ModelConfig, selection: ChangeSelection
) -> ChangeSelection:
    """Return `selection` with the products and the noise that fit `cells` in the coordinates of `model`."""
    coordinates = model.to_coordinates(cells.points)
    if prod(np.ptp(coordinates, axis=0) + 8) > _MAX_NODE_COUNT:
        raise Refusal(
            "The readings span too many bases in space and time for a changing map. "
            "Drop any bad positions or times, or add --time none."
        )
    if not np.ptp(cells.values):
        return ChangeSelection()
    known_variances, mean_inverse_count = compute_known_variances(cells), float(np.mean(1 / cells.counts))
    min_noise = (config.noise_std or 0.0) ** 2 / cells.counts.max()
    products, nugget, noise_factor = fit_spectrum(
        coordinates, cells.values - model.offset, known_variances, min_noise
    )
    typical_variance = float(np.median(known_variances)) if cells.weighting else mean_inverse_count
    cell_noise = nugget + noise_factor * typical_variance
    noise_variance = cell_noise + cells.repeat_variance * (1 - mean_inverse_count)
    change_variance = sum(product.variance for product in products if product.temporal_level != CONSTANT)
    if change_variance <= min(noise_variance, _MIN_CHANGE_FRACTION * cells.values.var()):
        return ChangeSelection()
    return structs.replace(
        selection,
        products=tuple(
            product._replace(variance=round_significant(product.variance)) for product in products
        ),
        nugget=round_significant(nugget),
        noise_factor=round_significant(noise_factor),
        noise_std=round_significant(noise_variance**0.5),
    )


def build_changing_model(
    problem: SelectionInput, selection: ChangeSelection, time_range: tuple[float, float]
) -> ChangingModel:
    """Return the model of `selection`, for readings from the first to the last time in `time_range`."""
    cells, bound = problem.cells, problem.config.max_variance
    values = np.delete(cells.values, selection.outlier_rows)
    return ChangingModel(
        Lattice.from_width(selection.width, angle=selection.angle),
        *time_range,
        selection.time_step,
        selection.products,
        offset=float(values.mean()),
        nugget=selection.nugget,
        noise_factor=selection.noise_factor,
        noise_std=selection.noise_std,
        max_variance=None if isinstance(bound, tuple | str) else bound,
        floor=None if problem.has_negative or values.min() < -cells.steps[-1] else 0.0,
        wild=build_outlier_entries(cells, selection.outlier_rows),
    )
