"""The report of a node's state directory. It takes no lock, so the node may be running."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from ...agents.live.cell_map import LiveMap, fit_map
from ...agents.live.map_monitor import MapMonitor
from ...agents.live.snapshot import CellSnapshot, count_readings
from ...agents.live.status import NodeStatus, read_status
from ...agents.live.stored_state import read_stored_state
from ...protocols.core.counters import TrafficCounters
from ...protocols.core.errors import Refusal
from ...scenarios.errors import BadInput
from ...scenarios.fitted_map import FittedMap
from ...scenarios.geographic_map import parse_frame_projection
from ...scenarios.map_extent import MapExtent
from ...scenarios.tables.projection import Projection
from ..results.node_status_text import format_headline, list_peer_rows, list_robot_rows, list_summary_rows
from . import exceedance
from .map_axes import MapAxes, build_colour_norm
from .page import (
    Block,
    DefinitionList,
    FigureSpec,
    Section,
    Table,
    Text,
    write_page,
)
from .readout import Readout

_RASTER_SIZE = 120


def write_report(directory: Path, figure_format: str = "png") -> Path:
    """Fit the map of the cells in `directory`, write it with the status, and return the page's path."""
    try:
        state = read_stored_state(directory)
    except Refusal as error:
        raise BadInput(str(error)) from None
    status = NodeStatus(
        name=state.identity.name, address="", running=False, readings={}, ledger=TrafficCounters()
    )
    with suppress(Refusal):  # a backup need not have a status
        status = read_status(directory)
    status.readings = dict(count_readings(state.store))
    if state.is_damaged:
        status.warnings.append("The state has damaged records, so this map lacks their readings.")
    projection, width = parse_frame_projection(state.identity.compatibility_key), state.identity.width
    map_blocks: list[Block]
    try:
        live_map = fit_map(width, CellSnapshot.from_store(state.store), status.excluded, status.static)
    except Refusal as error:
        map_blocks = [Text(f"There is no map. {error}", is_alert=True)]
    else:
        map_warnings: list[str] = []
        monitor = MapMonitor(width, projection.from_plane, map_warnings.append)
        monitor.record_map(live_map)
        status.warnings = list(dict.fromkeys([*status.warnings, *map_warnings]))
        status = monitor.complete_status(status)
        status.map_age_s = None  # this map is new, whatever the age of the status
        map_blocks = list(_build_figures(live_map, projection, status, _read_thresholds(directory)))
    peer_headings, *peer_rows = list_peer_rows(status)
    robot_headings, *robot_rows = list_robot_rows(status)
    sections = [
        Section("The map", map_blocks),
        Section("Status", [DefinitionList(list_summary_rows(status))]),
        Section("Robots", [Table(robot_headings, robot_rows, 2)] if robot_rows else []),
        Section("Peers", [Table(peer_headings, peer_rows, len(peer_headings))] if peer_rows else []),
        Section("Warnings", [Text(warning, is_alert=True) for warning in status.warnings]),
    ]
    return write_page(directory, f"Node {status.name}", format_headline(status), sections, figure_format)


def _read_thresholds(directory: Path) -> list[float]:
    """Return the node's `--threshold` values, from the header of its `predictions.csv` if there is one."""
    with suppress(OSError, ValueError), (directory / "predictions.csv").open(encoding="utf-8") as file:
        return list(map(float, re.findall(r"p_above_([^,\s]+)", file.readline())))
    return []


def _build_figures(
    live_map: LiveMap, projection: Projection, status: NodeStatus, thresholds: list[float]
) -> Iterator[FigureSpec]:
    """Yield the figures of the planar `live_map`: the mean, the std and each of `thresholds`."""
    extent = MapExtent.from_live_map(live_map, projection).add_margin(0.03)
    ticks = extent.build_ticks(_RASTER_SIZE)
    layers = FittedMap(live_map.predictor, live_map.posterior).predict_layers(
        projection.to_plane(extent.expand_ticks(ticks)), None, thresholds or None
    )
    mean, std = (layers[name].reshape(len(ticks[1]), -1) for name in ("mean", "std"))
    axis_names = ("longitude", "latitude") if projection.centre else ("x", "y")
    map_axes = MapAxes(extent, (*axis_names, status.quantity or "value"))
    readout = Readout(map_axes.quantity, axis_names, extent, ticks, layers["mean"], layers["std"])
    build_spec = partial(FigureSpec, size_inches=map_axes.size_inches, readout=readout)

    def draw_map(axes: Axes) -> None:
        map_axes.draw_raster(axes, "Estimate", mean, "viridis", build_colour_norm(mean))
        outlier_points = np.reshape([outlier.position for outlier in live_map.outliers], (-1, 2))
        axes.plot(*extent.from_plane(outlier_points).T, "x", color="red", markersize=7)

    yield build_spec(
        "map",
        "The estimate from the readings that this node holds."
        + " The field changes, so it is of the latest time." * status.changing
        + " Crosses are outliers." * bool(live_map.outliers),
        draw_map,
    )
    yield build_spec(
        "uncertainty",
        "The standard deviation of a new reading, noise included. Dots are cells with readings.",
        partial(map_axes.draw_std, std=std, coordinates=extent.from_plane(live_map.points)),
    )
    yield from (exceedance.build_figure(map_axes, ticks, layers, threshold) for threshold in thresholds)
