"""`swarmsbl.Node`: one robot in a live swarm. See docs/live.md."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from .agents.learning.linalg.gram import Array
from .agents.live.cell_codec import DEFAULT_ROUNDING, MAX_ROUNDING, MIN_ROUNDING, format_compatibility_key
from .agents.live.cell_map import LiveMap
from .agents.live.history_codec import MAX_TIME_S
from .agents.live.identity import MAX_LABEL_LENGTH, SwarmIdentity
from .agents.live.map_monitor import MapMonitor
from .agents.live.service import NodeService, NodeSettings
from .agents.live.status import NodeStatus, StatusWriter
from .agents.messaging.sockets import InvalidAddressError
from .protocols.core.counters import TrafficCounters
from .protocols.core.errors import Refusal
from .scenarios.config.addresses import resolve_node_addresses
from .scenarios.config.secret import read_secret
from .scenarios.errors import BadInput
from .scenarios.geographic_map import NodeMap, format_frame_name
from .scenarios.tables.projection import Projection, is_valid_lon_lat

_MAX_WARNING_COUNT = 100
_MAX_NAME_LENGTH = 64
_logger = logging.getLogger("swarmsbl")


class Node:
    """A live swarm member that gossips its statistics to reachable peers and maps all that it stores.

    `name` is the robot's permanent identifier, and `state` is its state directory. `width` is the width of
    the finest Gaussians, as one number or one per axis. `width` and `frame`, an optional name of the
    coordinate system, must be equal on every node. `peers` needs one member's address. With `discover`, the
    node also connects to members that it learns of through gossip. Any non-loopback address requires
    `secret_file`. `rounding` is the quantization step; a larger one saves bytes. Invalid input raises
    `BadInput`.

    Nodes exchange only if their `swarm` names and their `quantity` match. One that is None is taken from the
    first peer that has it, and stored. With `centre`, a longitude and latitude that is equal on every node,
    all positions are in degrees and `width` is in metres. The map leaves out the robots in `exclude`.
    A `static` node publishes no times, and its map ignores those of others.
    """

    def __init__(
        self,
        name: str,
        listen: str = "127.0.0.1:0",
        peers: Sequence[str] = (),
        *,
        width: float | Sequence[float],
        state: str | PathLike[str],
        secret_file: str | PathLike[str] | None = None,
        advertise: str | None = None,
        discover: bool = True,
        frame: str = "",
        rounding: float = DEFAULT_ROUNDING,
        swarm: str | None = None,
        quantity: str | None = None,
        centre: Sequence[float] | None = None,
        exclude: Iterable[str] = (),
        static: bool = False,
    ) -> None:
        _validate_label("A node's name", name, _MAX_NAME_LENGTH)
        for parameter, label in (("swarm", swarm), ("quantity", quantity)):
            if label is not None:
                _validate_label(parameter, label, MAX_LABEL_LENGTH)
        excluded_robots = (
            list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
        )
        for robot in excluded_robots:
            _validate_label("A robot's name in exclude", robot, _MAX_NAME_LENGTH)
        self._projection = _build_projection(centre)
        if centre is not None and frame:
            raise BadInput("centre determines the coordinate frame, so frame cannot be given with it.")
        if not (len(frame) <= 48 and frame.isprintable()):
            raise BadInput(f"frame must be at most 48 printable characters, not {frame!r:.80}.")
        widths = _to_finite_array("width", width)
        if widths.shape not in ((), (2,)) or not ((widths >= 1e-100) & (widths <= 1e100)).all():
            raise BadInput(f"width must be a positive number, or one for x and one for y, not {width!r:.80}.")
        if not MIN_ROUNDING <= rounding <= MAX_ROUNDING:
            raise BadInput(
                f"rounding must be a quantization step from {MIN_ROUNDING:g} to {MAX_ROUNDING:g}, "
                f"not {rounding}."
            )
        axis_widths = tuple(np.broadcast_to(widths, 2).tolist())
        secret = read_secret(None if secret_file is None else Path(secret_file))
        addresses = resolve_node_addresses(
            listen, advertise, [peers] if isinstance(peers, str) else peers, bool(secret)
        )
        settings = NodeSettings(
            name,
            axis_widths,
            format_compatibility_key(axis_widths, frame or format_frame_name(self._projection)),
            Path(state),
            *addresses,
            discover,
            secret,
            rounding,
            SwarmIdentity(swarm, quantity),
            frozenset(excluded_robots),
            static,
        )
        self.name, self._is_static = name, static
        self.warnings: list[str] = []
        """Problems with peers, readings and the state, each once. They also go to the logger `swarmsbl`."""
        self._warning_lock = threading.Lock()
        self._map_monitor = MapMonitor(axis_widths, self._projection.from_plane, self._log_warning)
        with _convert_errors_to_bad_input():
            self._service = NodeService(
                settings,
                self._log_warning,
                partial(self._log_warning, fatal=True),
                self._map_monitor.record_map,
            )
        self._status_writer = StatusWriter(Path(state), self._build_status, self._log_warning)

    @property
    def address(self) -> str:
        """The address that another node can list in its `peers`."""
        return self._service.address

    @property
    def bookmark(self) -> bytes | None:
        """The last `bookmark` passed to `add`. It persists across restarts."""
        return self._service.state.bookmark

    def add(
        self,
        points: ArrayLike,
        values: ArrayLike,
        bookmark: bytes | None = None,
        *,
        times: ArrayLike | None = None,
    ) -> None:
        """Atomically store `values` measured at `points`, one (x, y) row per value. They survive `kill -9`.

        `bookmark`, such as an offset in a log, is stored in the same transaction, so no reading is added
        twice. `times` are in seconds, one for all readings or one for each. None is the present.
        """
        point_array = np.atleast_2d(_to_finite_array("points", points))
        value_array = np.atleast_1d(_to_finite_array("values", values))
        if not point_array.size:
            point_array = point_array.reshape(0, 2)
        if value_array.ndim != 1 or point_array.shape != (len(value_array), 2):
            raise BadInput(
                f"add takes a row of x and y for each value, but points has shape {point_array.shape} "
                f"and values {value_array.shape}."
            )
        time_array = _to_times(time.time() if times is None else times, len(value_array))
        # With a bookmark the order stays, since it identifies the readings if they are added again.
        order = slice(None) if bookmark or self.bookmark else np.argsort(time_array, kind="stable")
        self._add_planar_readings(
            self._projection.to_plane(point_array)[order], value_array[order], bookmark, time_array[order]
        )

    def readings(self) -> dict[str, int]:
        """Return the number of stored readings by member name."""
        with _convert_errors_to_bad_input():
            self._service.raise_if_stopped()
        return self._service.get_reading_counts()

    def map(self, wait: bool = True) -> NodeMap:
        """Return the map of all stored readings. If `wait` is false, return the last fitted map, if any."""
        return NodeMap.from_planar_map(
            self._get_planar_map(wait), self._projection, self._service.get_quantity()
        )

    def get_status(self) -> dict[str, Any]:
        """Return the current status, as the dictionary that `status.json` holds."""
        with _convert_errors_to_bad_input():
            return dict(msgspec.json.decode(msgspec.json.encode(self._build_status())))

    def ledger(self) -> TrafficCounters:
        """Return the counters of bytes sent and frames dropped since the node started."""
        with _convert_errors_to_bad_input():
            return self._service.get_counters()

    def close(self) -> None:
        """Leave the swarm once a neighbour has the latest readings, or after a timeout of two seconds."""
        if not self._service.state.is_inherited:
            try:
                self._status_writer.close()  # while this node still holds the directory's lock
            finally:
                self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_planar_readings(
        self, points: Array, values: Array, bookmark: bytes | None, times: Array
    ) -> None:
        with _convert_errors_to_bad_input():
            self._service.raise_if_stopped()
            self._service.state.add_readings(points, values, bookmark, None if self._is_static else times)

    def _get_planar_map(self, wait: bool) -> LiveMap:
        with _convert_errors_to_bad_input():
            self._service.raise_if_stopped()
            return self._service.get_map(wait)

    def _build_status(self) -> NodeStatus:
        status = self._map_monitor.complete_status(self._service.build_status())
        status.warnings = list(self.warnings)
        return status

    def _log_warning(self, warning: str, fatal: bool = False) -> None:
        """Record and log `warning` once. Only a `fatal` one may exceed `_MAX_WARNING_COUNT`."""
        with self._warning_lock:
            if warning in self.warnings or not (fatal or len(self.warnings) < _MAX_WARNING_COUNT):
                return
            self.warnings.append(warning)
        _logger.log(logging.ERROR if fatal else logging.WARNING, "%s: %s", self.name, warning)


def _validate_label(description: str, label: object, max_length: int) -> None:
    """Raise `BadInput`, citing `description`, unless `label` is printable text of up to `max_length`."""
    if not (isinstance(label, str) and 0 < len(label) <= max_length and label.isprintable()):
        raise BadInput(f"{description} must be 1 to {max_length} printable characters, not {label!r:.80}.")


def _build_projection(centre: Sequence[float] | None) -> Projection:
    """Return the projection about `centre`, or the identity if it is None."""
    if centre is None:
        return Projection()
    lon_lat = _to_finite_array("centre", centre)
    if lon_lat.shape != (2,) or not is_valid_lon_lat(lon_lat[None]).all():
        raise BadInput(f"centre must be a longitude and a latitude, such as (8.5, 47.4), not {centre!r:.80}.")
    return Projection((float(lon_lat[0]), float(lon_lat[1])))


def _to_finite_array(name: str, values: ArrayLike) -> Array:
    """Return `values` as float64. Raises `BadInput`, citing the parameter `name`, unless all are finite."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except TypeError, ValueError:
        raise BadInput(f"{name} must contain only numbers.") from None
    if not np.isfinite(array).all():
        raise BadInput(f"{name} must be finite, but contains NaN or infinity.")
    return array


def _to_times(times: ArrayLike, reading_count: int) -> Array:
    """Return `times` as one float64 for each of `reading_count` readings, or raise `BadInput`."""
    time_array = _to_finite_array("times", times)
    if np.asarray(times).dtype.kind not in "iuf":  # a datetime64 would convert to its own unit
        raise BadInput(f"times must be numbers of seconds, such as time.time(), not {times!r:.80}.")
    if time_array.size and np.abs(time_array).min() > MAX_TIME_S:
        raise BadInput(
            f"times must be in seconds, but all exceed {MAX_TIME_S:g}, as Unix times in us or ns do."
        )
    if time_array.shape not in ((), (reading_count,)):
        raise BadInput(
            f"times must be one number, or one for each of the {reading_count:,} values, "
            f"but has shape {time_array.shape}."
        )
    return np.full(reading_count, time_array)


@contextmanager
def _convert_errors_to_bad_input() -> Iterator[None]:
    """Re-raise `Refusal` and `InvalidAddressError` as `BadInput`."""
    try:
        yield
    except (Refusal, InvalidAddressError) as error:
        raise BadInput(str(error)) from None
