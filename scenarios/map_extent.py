"""The rectangle that a map covers, and the grids over it, in the user's own coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from ..agents.learning.linalg.gram import Array
from ..agents.learning.maps.model import MapPredictor
from .errors import BadInput
from .tables.projection import Projection
lazy from ..agents.live.cell_map import LiveMap

MAX_CELL_COUNT = 4_000_000  # 2,000 by 2,000, for which predictions.csv takes 300 MB
_GRID_POINTS_PER_AXIS = 100
_SLICE_COUNT, _SLICE_POINTS_PER_AXIS = 5, 40  # for maps in three dimensions
_LIVE_POINTS_PER_AXIS = 40  # a node renews a smaller file more often; a large area still gets more points
_METRES_PER_DEGREE = 111_200.0
_SINGLE_POINT_MARGIN = 3  # in steps of `width`, around readings that all lie at one position
_MAX_POINTS_PER_AXIS = 500  # along one axis
_SMALL_SITE_CELLS = 250  # below this, the predictor's test finds fewer than its ten stray points
_REMOTE_DISTANCE_RATIO = 50  # in site radii; the site would then span 4 of a grid's 100 points


def validate_cell_size(cell_size: object) -> None:
    """Raise `BadInput` unless `cell_size` is None or a positive number."""
    if cell_size is not None and not (isinstance(cell_size, Real) and 1e-100 <= float(cell_size) <= 1e100):
        raise BadInput(f"--cell-size takes a positive number, but got {cell_size!r:.60}.")


def validate_cell_count(counts: Sequence[float], hint: str) -> None:
    """Raise `BadInput` with `hint` if a grid with `counts` cells along its axes has too many."""
    if not math.prod(counts) <= MAX_CELL_COUNT:
        shape = " × ".join(f"{count:,.10g}" for count in counts)
        raise BadInput(f"The grid would have {shape} cells, above the limit of {MAX_CELL_COUNT:,}. {hint}")


def find_stray_cells(live_map: LiveMap) -> NDArray[np.bool_]:
    """Return the mask of the few cells of the planar `live_map` that lie far beyond all others.

    The predictor's test needs dozens of points, and a small site has few cells. So up to a quarter of those
    are stray if they are so remote that a grid over all would miss the site.
    """
    points, predictor = live_map.points, live_map.predictor
    is_stray = predictor.find_outlier_positions(points)
    if len(points) < _SMALL_SITE_CELLS:
        distances = np.abs(points - np.median(points, axis=0)).max(axis=1)
        site_radius = max(np.quantile(distances, 0.75, method="lower"), predictor.width.max())
        is_stray |= distances > _REMOTE_DISTANCE_RATIO * site_radius
    return is_stray


@dataclass(frozen=True)
class MapExtent:
    """A map's bounding box. Longitudes continue past ±180°, to stay contiguous at the antimeridian."""

    projection: Projection
    lower: Array
    upper: Array
    resolution: Array
    """The smallest detail to show along x and y, in the plane."""
    z_range: Array | None = None
    """The minimum and maximum third coordinate, if there is one."""
    min_tick_count: int = _GRID_POINTS_PER_AXIS
    """Along the longer side of the default grid."""

    @classmethod
    def from_points(cls, points: Array, projection: Projection, resolution: Array) -> MapExtent:
        """Return the bounding box of the planar `points`, which may have a third column."""
        extent = cls(projection, np.zeros(2), np.zeros(2), resolution)
        if points.shape[1] > 2:
            z_range = np.array([points[:, 2].min(), points[:, 2].max()])
            extent = replace(extent, z_range=z_range, min_tick_count=_SLICE_POINTS_PER_AXIS)
        xy = extent.from_plane(points)
        return replace(extent, lower=xy.min(axis=0), upper=xy.max(axis=0))

    @classmethod
    def from_predictor(
        cls, predictor: MapPredictor, projection: Projection, box: Array | None, reading_points: Array | None
    ) -> MapExtent:
        """Return the extent of `box`, which has each axis's range in the plane, or else of the finest bases.

        In degrees, it is that of the `reading_points` in the box.
        """
        centres = predictor.get_finest_centres()
        bounds = np.array([centres.min(axis=0), centres.max(axis=0)]) if box is None else box.T
        extent = cls.from_points(bounds, projection, predictor.get_resolution(np.ptp(bounds[:, :2], axis=0)))
        if not projection.centre:
            return extent
        points = centres if reading_points is None else reading_points
        is_inside = (points == np.clip(points, *bounds)).all(axis=1)  # excludes outlier positions
        # Rounding removes the error of the projection's round trip.
        xy = extent.from_plane(points[is_inside] if is_inside.any() else points).round(9)
        return replace(extent, lower=xy.min(axis=0), upper=xy.max(axis=0))

    @classmethod
    def from_live_map(cls, live_map: LiveMap, projection: Projection) -> MapExtent:
        """Return the bounding box of the planar `live_map`'s cells, without the few far beyond the rest."""
        points = live_map.points[~find_stray_cells(live_map)]
        extent = cls.from_points(
            points, projection, live_map.predictor.get_resolution(np.ptp(points, axis=0))
        )
        return replace(extent, min_tick_count=_LIVE_POINTS_PER_AXIS)

    def get_slice_heights(self, slice_count: int = _SLICE_COUNT) -> Array:
        """Return the third coordinate at the middle of each of `slice_count` equal layers."""
        assert self.z_range is not None
        return np.unique(np.linspace(self.z_range[0], self.z_range[1], 2 * slice_count + 1)[1::2])

    @property
    def scale(self) -> Array:
        """The length in the plane of one unit along each axis."""
        if not self.projection.centre:
            return np.ones(2)
        latitude = np.radians((self.lower[1] + self.upper[1]) / 2)
        return np.array([_METRES_PER_DEGREE * max(np.cos(latitude), 1e-3), _METRES_PER_DEGREE])

    @property
    def lengths(self) -> Array:
        """The box's sides, in the plane."""
        return (self.upper - self.lower) * self.scale

    def add_margin(self, fraction: float) -> MapExtent:
        """Return the extent widened by `fraction` on each side. A degenerate axis gets a positive length."""
        max_length = self.lengths.max()
        margins = np.where(
            self.lengths > 1e-9 * max_length,
            fraction * self.lengths,
            max_length / 6 or _SINGLE_POINT_MARGIN * self.resolution,
        )
        lower, upper = self.lower - margins / self.scale, self.upper + margins / self.scale
        if self.projection.centre:
            lower[1], upper[1] = max(lower[1], -90), min(upper[1], 90)
        return replace(self, lower=lower, upper=upper)

    def build_ticks(self, min_count: int) -> list[Array]:
        """Return evenly spaced ticks per axis: `min_count` on the longer, or more to resolve the bases."""
        proportional_counts = min_count * self.lengths / (self.lengths.max() or 1.0)
        resolving_counts = 1 + self.lengths / self.resolution
        counts = np.minimum(
            np.ceil(np.maximum(proportional_counts, resolving_counts)), _MAX_POINTS_PER_AXIS
        ).astype(int)
        return [np.linspace(*axis) for axis in zip(self.lower, self.upper, counts, strict=True)]

    def build_grid_ticks(self, cell_size: float | None) -> list[Array]:
        """Return the ticks along x, y and any z: the centres of cells of `cell_size`, or the default grid's.

        The cells' edges are multiples of `cell_size`, so that the grids of different surveys align. Raises
        `BadInput` for more than `MAX_CELL_COUNT` cells.
        """
        heights = [] if self.z_range is None else [self.get_slice_heights()]
        if cell_size is None:
            return self.build_ticks(self.min_tick_count) + heights
        validate_cell_size(cell_size)
        steps = cell_size / self.scale
        first_indices = np.floor(self.lower / steps)
        counts = np.maximum(np.ceil(self.upper / steps) - first_indices, 2)  # two centres define the step
        unit = "metres" if self.projection.centre else "the positions' unit"
        hint = f"Give a --cell-size above {cell_size:g}, in {unit}."
        validate_cell_count([*counts.tolist(), *map(len, heights)], hint)
        x, y = ((first_indices[axis] + np.arange(counts[axis]) + 0.5) * steps[axis] for axis in (0, 1))
        if self.projection.centre:
            if np.ptp(y) > 180:
                raise BadInput(f"--cell-size {cell_size:g} is in metres, and makes a grid beyond both poles.")
            y = (y - max(y[-1] - 90, 0) - min(y[0] + 90, 0)).clip(-90, 90)
        return [x, y, *heights]

    def build_grid(self, cell_size: float | None) -> Array:
        """Return the points of `build_grid_ticks`."""
        return self.expand_ticks(self.build_grid_ticks(cell_size))

    def expand_ticks(self, ticks: list[Array]) -> Array:
        """Return the grid points of `ticks`, with x fastest, and longitudes in the user's range."""
        xy = np.stack(np.meshgrid(*ticks[::-1], indexing="ij")[::-1], axis=-1).reshape(-1, len(ticks))
        if self.projection.centre:
            min_longitude = self.projection.min_longitude
            is_out_of_range = (xy[:, 0] < min_longitude) | (xy[:, 0] > min_longitude + 360)
            xy[is_out_of_range, 0] = (xy[is_out_of_range, 0] - min_longitude) % 360 + min_longitude
        return xy

    def from_plane(self, points: Array) -> Array:
        """Return `points` in the user's coordinates, with longitudes continuous around the centre."""
        xy = self.projection.from_plane(points[:, :2])
        if self.projection.centre:
            xy[:, 0] -= 360 * np.round((xy[:, 0] - self.projection.centre[0]) / 360)
        return xy
