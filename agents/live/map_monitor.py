"""Tracks a node's latest map for its status, and warns once about each thing that a map rejects."""

import time
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from ..learning.linalg.gram import Array
from .cell_map import LiveMap
from .status import FaultStatus, NodeStatus, OutlierStatus

_MAX_OUTLIER_WARNING_COUNT = 20  # so that they displace no other warnings; the status lists all


class MapMonitor:
    """Records maps with cells of `width`. `from_plane` converts positions to the user's coordinates."""

    def __init__(
        self, width: tuple[float, ...], from_plane: Callable[[Array], Array], warn: Callable[[str], None]
    ) -> None:
        self._width, self._from_plane, self._warn = width, from_plane, warn
        self._latest: tuple[float, LiveMap, list[OutlierStatus]] | None = None
        self._reported_keys: set[tuple[object, ...]] = set()
        self._reported_cells: set[tuple[object, ...]] = set()

    def record_map(self, live_map: LiveMap) -> None:
        """Make `live_map` the latest, and warn about its new outliers, spikes and faults."""
        points = np.reshape([outlier.position for outlier in live_map.outliers], (-1, 2))
        outliers = [
            OutlierStatus(outlier.robot, (x, y), outlier.value, outlier.reading_count)
            for outlier, (x, y) in zip(live_map.outliers, self._from_plane(points).tolist(), strict=True)
        ]
        for outlier, cell_index in zip(outliers, (points // self._width).tolist(), strict=True):
            cell = outlier.robot, *cell_index
            if cell not in self._reported_cells and len(self._reported_cells) < _MAX_OUTLIER_WARNING_COUNT:
                self._reported_cells.add(cell)
                self._warn(
                    "The map leaves out {:,} reading(s) of {!r} near ({:.8g}, {:.8g}), of mean {:.6g}. "
                    "The readings nearby contradict them.".format(
                        outlier.reading_count, outlier.robot, *outlier.position, outlier.value
                    )
                )
        for key, warning in _describe_robot_problems(live_map):
            if key not in self._reported_keys:
                self._reported_keys.add(key)
                self._warn(warning)
        self._latest = time.monotonic(), live_map, outliers

    def complete_status(self, status: NodeStatus) -> NodeStatus:
        """Return `status` with the fields of the latest map, if there is one."""
        if not self._latest:
            return status
        fit_time, live_map, outliers = self._latest
        return replace(
            status,
            mapped=live_map.readings,
            map_age_s=round(time.monotonic() - fit_time, 3),
            changing=live_map.time is not None,
            map_time=live_map.time,
            outliers=outliers,
            spike_counts=live_map.spike_counts,
            faults={
                robot: FaultStatus(
                    fault.kind.name.lower(), fault.is_correctable, float(fault.offset), float(fault.scale)
                )
                for robot, fault in live_map.faults.items()
            },
        )


def _describe_robot_problems(live_map: LiveMap) -> Iterator[tuple[tuple[object, ...], str]]:
    """Yield a key and a warning for each robot with spikes or a fault. The key is the same in later maps."""
    for robot, spike_count in live_map.spike_counts.items():
        yield (
            (robot, "spikes"),
            f"The map leaves out {spike_count:,} spike(s) of {robot!r}, far from its other readings at the "
            "same position. The status counts any later ones.",
        )
    if robots := live_map.disputed_robots:
        yield (
            ("disputed", *robots),
            f"The readings of {', '.join(map(repr, robots))} disagree with other robots' on the same ground, "
            "and no majority shows which sensor is faulty. The map uses all of them, so it may be wrong. "
            "Leave a robot out with --exclude.",
        )
    for robot, fault in live_map.faults.items():
        action = (
            f"corrects its readings, as {fault.scale:.4g} times the field plus {fault.offset:.4g}"
            if fault.is_correctable
            else "leaves its readings out"
        )
        kind = fault.kind.name.lower()
        yield (robot, kind), f"The sensor of {robot!r} disagrees with the others ({kind}). The map {action}."
