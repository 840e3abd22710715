"""Fits a map to the cells that a node holds, by the local fit of every map. Equal cells give equal maps."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...protocols.core.errors import Refusal
from ..learning.fmlm.solve import fmlm
from ..learning.linalg.gram import Array
from ..learning.maps.cells import Cells
from ..learning.maps.changing.model import ChangingPredictor
from ..learning.maps.multiscale import MultiscalePredictor
from ..learning.maps.peaks import Mask
from ..learning.posterior import Posterior
from ..learning.statistics import validate_array
from ..model_selection.cell_analysis import analyze_cells
from ..model_selection.changing_fit import build_changing_model, select_change
from ..model_selection.config import MAX_BASIS_COUNT, ModelConfig
from ..model_selection.fault_detection import Fault
from ..model_selection.local_fit import SelectionInput, are_ties_exact, build_model, select_from_cells
from ..model_selection.selection import MIN_READING_COUNT
from .cell_table import CellTable, RobotCell
from .change_test import find_changing_times
from .faulty_robots import correct_faults, find_faults
from .spike_parts import find_spike_rows, find_spikes_among_bins
from .time_bins import add_fault_time_axis, pool_timed_cells


class OutlierCell(NamedTuple):
    """One robot's readings in a cell that the map leaves out, since all those nearby contradict it."""

    robot: str
    position: tuple[float, float]
    value: float
    reading_count: int


@dataclass(frozen=True)
class LiveMap:
    """A map fitted to a snapshot of a node's cells."""

    predictor: MultiscalePredictor | ChangingPredictor
    posterior: Posterior
    readings: dict[str, int]
    """The number of readings from which the map was made, by node name. It includes any that it rejects."""
    points: Array
    """The centroid of each cell with readings, one per row."""
    outliers: list[OutlierCell]
    spike_counts: dict[str, int]
    """The number of readings that each robot has rejected within its cells, if any."""
    faults: dict[str, Fault]
    """The fault of each robot that the map corrects or leaves out."""
    disputed_robots: list[str]
    """The robots that disagree with others where no majority shows which is at fault. The map uses all."""

    @property
    def extent(self) -> Array:
        """The minimum and the maximum of `points`, per axis."""
        return np.column_stack([self.points.min(axis=0), self.points.max(axis=0)])

    @property
    def time(self) -> float | None:
        """The time of the latest reading in seconds, or None if the map is static."""
        time_range = self.predictor.model.time_range
        return time_range[1] if time_range else None

    def predict(self, points: ArrayLike, time: ArrayLike | None = None) -> tuple[Array, Array]:
        """Return the mean and the predictive standard deviation of a new reading at each row of `points`.

        `time` is in seconds: one for all points or one for each, by default the latest.
        """
        return self.predictor.predict(self.posterior, self._build_coordinates(points, time))

    def mean(self, points: ArrayLike, time: ArrayLike | None = None) -> Array:
        """Return only the mean of `predict`, which is much faster."""
        return self.predictor.mean(self.posterior, self._build_coordinates(points, time))

    def _build_coordinates(self, points: ArrayLike, time: ArrayLike | None) -> Array:
        """Return `points`, with any `time` as a last column if the map is changing."""
        if time is not None and np.asarray(time).dtype.kind not in "iuf":
            raise ValueError(f"time must be in seconds, as in add, not {time!r:.80}.")
        times = None if time is None else validate_array("time", np.atleast_1d(time), 1)
        return self.predictor.append_times(points, times)


class _Fit(NamedTuple):
    """A predictor, with what its selection found in a `CellTable`."""

    predictor: MultiscalePredictor | ChangingPredictor
    cells: Cells
    points: Array
    outlier_table: CellTable
    faults: dict[str, Fault]
    disputed_robots: list[str]
    spike_counts: Counter[str]


def fit_map(
    width: tuple[float, ...],
    robot_cells: Iterable[RobotCell],
    excluded_robots: Collection[str] = (),
    is_static: bool = False,
) -> LiveMap:
    """Return the map of `robot_cells`, whose sides are `width`, without the `excluded_robots`.

    The cells must be in a canonical order. Raise `Refusal` if they are too few, or need too many bases.
    If `is_static`, their times are ignored.
    """
    robot_cells = [robot_cell for robot_cell in robot_cells if robot_cell[0] not in excluded_robots]
    reading_counts, spike_counts = Counter[str](), Counter[str]()
    for robot, _, cell in robot_cells:
        reading_counts[robot] += cell.reading_count
        spike_counts[robot] += cell.rejected_count
    if reading_counts.total() < MIN_READING_COUNT:
        raise Refusal(
            f"It takes at least {MIN_READING_COUNT} readings to make a map, "
            f"and this node holds {reading_counts.total()}."
        )
    table = CellTable.from_cells(robot_cells)
    if is_static:
        table.end_times[:] = np.nan
    fit = _select_predictor(width, table)
    predictor, outlier_table = fit.predictor, fit.outlier_table
    posterior = fmlm(
        predictor.statistics,
        predictor.noise_std,
        max_variance=predictor.max_variances,
        start=predictor.initial_gamma,
    )
    outliers = [
        OutlierCell(str(robot), (x, y), float(value), int(count))
        for robot, (x, y), value, count in zip(
            outlier_table.robots,
            (outlier_table.points * width).tolist(),
            outlier_table.values,
            outlier_table.counts,
            strict=True,
        )
    ]
    return LiveMap(
        predictor,
        posterior,
        dict(reading_counts),
        fit.points,
        outliers,
        dict(spike_counts + fit.spike_counts),
        fit.faults,
        fit.disputed_robots,
    )


def pool_map_cells(width: tuple[float, ...], robot_cells: Iterable[RobotCell]) -> Cells:
    """Return the cells to which `fit_map` fits `robot_cells`. Those of a changing map have a time axis."""
    return _select_predictor(width, CellTable.from_cells(robot_cells)).cells


def _select_predictor(width: tuple[float, ...], raw_table: CellTable) -> _Fit:
    """Return a changing fit of `raw_table` if revisits and the evidence show change, else a static one."""
    is_spike = find_spikes_among_bins(raw_table)
    faults, disputed_robots = find_faults(raw_table.select_rows(~is_spike))
    table, is_usable = correct_faults(raw_table, faults)
    table = table.select_rows(is_usable & ~is_spike)
    is_outlier = find_spike_rows(table)
    cells, cell_rows = table.select_rows(~is_outlier).pool_cells(np.array(width))
    problem = _build_problem(width, cells, table, ~is_outlier)
    analysis = analyze_cells(cells, problem.config, np.array(width), are_ties_exact(problem))
    timed_table = find_changing_times(raw_table, faults, cells, analysis)
    with suppress(Refusal):  # a remote position can exceed a changing map's range, but not a static one's
        if timed_table and (fit := _select_changing_predictor(width, timed_table)):
            return fit
    selection, dictionary = select_from_cells(problem, analysis)
    is_outlier[~is_outlier] = np.isin(cell_rows, selection.outlier_rows)
    model = build_model(replace(problem, has_negative=bool(table.has_negative[~is_outlier].any())), selection)
    predictor = MultiscalePredictor(model, model.compute_cell_statistics(cells), dictionary)
    spike_counts = Counter(raw_table.robots[is_spike].repeat(raw_table.counts[is_spike].astype(int)).tolist())
    return _Fit(
        predictor, cells, cells.points, table.select_rows(is_outlier), faults, disputed_robots, spike_counts
    )


def _select_changing_predictor(width: tuple[float, ...], table: CellTable) -> _Fit | None:
    """Return the changing fit of `table`, or None if the evidence shows no change."""
    faults, disputed_robots = find_faults(add_fault_time_axis(table))
    table, is_usable = correct_faults(table, faults)
    table = table.select_rows(is_usable)
    # What is a spike among all times may be a change, so these rows are tested among their contemporaries.
    is_suspect = find_spikes_among_bins(table)
    is_suspect[~is_suspect] = find_spike_rows(table.select_rows(~is_suspect))
    cells, cell_rows = pool_timed_cells(table, width, is_suspect)
    problem = _build_problem(width, cells, table, ~is_suspect)
    selection = select_change(problem)
    if not selection.products:
        return None
    is_outlier = np.isin(cell_rows, selection.outlier_rows)
    model = build_changing_model(
        replace(problem, has_negative=bool(table.has_negative[~is_outlier].any())),
        selection,
        (float(cells.points[:, -1].min()), float(np.nanmax(table.end_times))),
    )
    predictor = model.build_predictor(model.compute_cell_statistics(cells))
    points = table.pool_cells(np.array(width))[0].points
    return _Fit(predictor, cells, points, table.select_rows(is_outlier), faults, disputed_robots, Counter())


def _build_problem(width: tuple[float, ...], cells: Cells, table: CellTable, mask: Mask) -> SelectionInput:
    """Return the input of a selection from `cells`, which pool the rows of `table` in `mask`."""
    zero_fraction = float(np.average(table.values[mask] == 0, weights=table.counts[mask]))
    return SelectionInput(
        cells, ModelConfig(), False, MAX_BASIS_COUNT, zero_fraction=zero_fraction, mean_width=width
    )
