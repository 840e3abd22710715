"""A live map in the user's coordinates, which may be degrees, and the name of its coordinate frame."""

import re
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..agents.learning.linalg.gram import Array
from ..agents.live.cell_map import LiveMap
from .errors import BadInput
from .extras import import_extra
from .files import write_atomic
from .tables.projection import Projection
lazy from .export.formats import load_format_of_file
lazy from .export.netcdf import build_dataset
lazy from .export.raster import MapDescription, MapRaster, parse_unit
lazy from .fitted_map import FittedMap
lazy from .map_extent import MapExtent
lazy from .tables.time_format import TimeFormat
lazy from .tables.time_numbers import is_unix_time


@dataclass(frozen=True)
class NodeMap(LiveMap):
    """A `LiveMap` whose positions are those of `Node.add`. Only its `predictor` is always in the plane."""

    projection: Projection
    quantity: str | None
    _planar_map: LiveMap

    @classmethod
    def from_planar_map(cls, live_map: LiveMap, projection: Projection, quantity: str | None) -> NodeMap:
        """Return `live_map`, which is in the plane of `projection`, in the user's coordinates."""
        positions = projection.from_plane(np.reshape([item.position for item in live_map.outliers], (-1, 2)))
        outliers = [
            outlier._replace(position=(x, y))
            for outlier, (x, y) in zip(live_map.outliers, positions.tolist(), strict=True)
        ]
        converted_map = replace(live_map, points=projection.from_plane(live_map.points), outliers=outliers)
        return cls(**vars(converted_map), projection=projection, quantity=quantity, _planar_map=live_map)

    def export(
        self,
        path: str | PathLike[str],
        *,
        threshold: ArrayLike | None = None,
        cell_size: float | None = None,
        crs: str | None = None,
        time: float | None = None,
    ) -> Path:
        """Write the map to `path` as `Result.export` does, and return `path`. `time` is in seconds."""
        raster_format = load_format_of_file(path)
        raster = build_live_raster(
            self._planar_map, self.projection, self.quantity, threshold, cell_size, crs, time
        )
        write_atomic(Path(path), raster_format.encode_raster(raster))
        return Path(path)

    def to_xarray(
        self,
        *,
        threshold: ArrayLike | None = None,
        cell_size: float | None = None,
        crs: str | None = None,
        time: float | None = None,
    ) -> Any:
        """Return the map as `Result.to_xarray` does. `time` is in seconds."""
        import_extra("xarray", "to_xarray")
        return build_dataset(
            build_live_raster(
                self._planar_map, self.projection, self.quantity, threshold, cell_size, crs, time
            )
        )

    def _build_coordinates(self, points: ArrayLike, time: ArrayLike | None) -> Array:
        if self.projection.centre and (np.ndim(points) != 2 or np.shape(points)[1] != 2):
            raise BadInput(
                f"points must be rows of a longitude and a latitude, but has shape {np.shape(points)}."
            )
        return super()._build_coordinates(
            self.projection.to_plane(points) if self.projection.centre else points, time
        )


def build_live_raster(
    live_map: LiveMap,
    projection: Projection,
    quantity: str | None,
    threshold: ArrayLike | None,
    cell_size: float | None,
    crs: str | None,
    time_s: float | None = None,
) -> MapRaster:
    """Return the raster of the planar `live_map` of `quantity` at `time_s`, by default the latest time."""
    if time_s is not None and not (np.ndim(time_s) == 0 and np.asarray(time_s).dtype.kind in "iuf"):
        raise BadInput(f"time must be one number of seconds, as in add, not {time_s!r:.80}.")
    time_s = live_map.time if time_s is None or live_map.time is None else float(time_s)
    time_format = (
        TimeFormat("epoch", utc_offset_s=0)
        if is_unix_time(np.array(time_s or 0.0))
        else TimeFormat("elapsed")
    )
    return MapRaster.from_map(
        FittedMap(live_map.predictor, live_map.posterior, projection),
        MapExtent.from_live_map(live_map, projection),
        MapDescription(quantity or "value", parse_unit(quantity or ""), time_s, time_format),
        threshold=threshold,
        cell_size=cell_size,
        crs=crs,
    )


def format_frame_name(projection: Projection) -> str:
    """Return the coordinate frame's name that nodes compare, or "" if `projection` has no centre."""
    return "metres about {:.12g},{:.12g}".format(*projection.centre) if projection.centre else ""


def parse_frame_projection(compatibility_key: str) -> Projection:
    """Return the projection whose frame name ends `compatibility_key`, or else the identity."""
    number = r"(-?\d+(?:\.\d+)?(?:e-\d+)?)"
    match = re.search(rf"metres about {number},{number}$", compatibility_key)
    return Projection((float(match[1]), float(match[2])) if match else None)
