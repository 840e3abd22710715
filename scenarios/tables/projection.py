"""Conversion between a file's coordinates and the swarm's planar coordinates."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from pyproj import Proj

from ..errors import BadInput

_MIN_BULK_POINT_COUNT = 100_000  # fewer geodesics take under 0.1 s
_MAX_TANGENT_DISTANCE_M = 25_000.0  # up to here, `_project_near_points` has a relative error below 1e-9
_BLOCK_POINT_COUNT = 8192  # whose temporary arrays fit in the CPU cache
_EQUATORIAL_RADIUS_M, _ECCENTRICITY_SQUARED = 6_378_137.0, 0.006_694_379_990_141_317  # of WGS 84


def is_valid_lon_lat(xy: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return a mask of the rows of `xy` with a longitude in [-180, 360] and a latitude in [-90, 90]."""
    return (xy[:, 0] >= -180) & (xy[:, 0] <= 360) & (np.abs(xy[:, 1]) <= 90)


@dataclass(frozen=True)
class Projection:
    """A map projection to metres east and north of `centre`, in degrees, or the identity if that is None.

    It is azimuthal equidistant on WGS 84, which is continuous at the antimeridian and the poles.
    """

    centre: tuple[float, float] | None = None
    from_zero: bool = False  # longitudes run from 0° to 360°, as they also do for a centre above 180°

    @property
    def min_longitude(self) -> int:
        """The start of the longitude range: 0 or -180."""
        return 0 if self.from_zero or (self.centre and self.centre[0] > 180) else -180

    @classmethod
    def from_lon_lat(cls, lon_lat: NDArray[np.float64]) -> Projection:
        """Return a projection centred on the spherical mean of `lon_lat`: 179° and -179° average to 180°."""
        lon, lat = np.radians(lon_lat).T
        cos_lat = np.cos(lat)
        x, y, z = (cos_lat * np.cos(lon)).mean(), (cos_lat * np.sin(lon)).mean(), np.sin(lat).mean()
        centre_longitude, centre_latitude = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])
        if from_zero := bool(lon_lat[:, 0].max() > 180):
            centre_longitude %= 360
        return cls((round(float(centre_longitude), 6), round(float(centre_latitude), 6)), from_zero)

    def to_plane(self, xy: ArrayLike) -> NDArray[np.float64]:
        """Project the rows of `xy`. Raises `BadInput` for an invalid longitude or latitude."""
        xy = np.asarray(xy, dtype=np.float64)
        if self.centre is not None and not (valid_mask := is_valid_lon_lat(xy)).all():
            x, y = xy[valid_mask.argmin()]
            raise BadInput(f"The survey is in degrees, but ({x:g}, {y:g}) is not a longitude and latitude.")
        if self.centre is not None and len(xy) >= _MIN_BULK_POINT_COUNT:
            blocks = np.array_split(xy, len(xy) // _BLOCK_POINT_COUNT)
            points = np.concatenate([_project_near_points(block, self.centre) for block in blocks])
            far_mask = np.isnan(points[:, 0])
            points[far_mask] = self._transform_points(xy[far_mask])
            return points
        return self._transform_points(xy)

    def from_plane(self, points: ArrayLike) -> NDArray[np.float64]:
        """Return the planar `points` in the file's coordinates."""
        xy = self._transform_points(np.asarray(points, dtype=np.float64), inverse=True)
        if self.centre is not None and self.min_longitude == 0:
            xy[:, 0] %= 360
        return xy

    def _transform_points(self, points: NDArray[np.float64], inverse: bool = False) -> NDArray[np.float64]:
        """Apply the projection, or its `inverse`, to `points`."""
        if self.centre is None:
            return points
        projection = Proj(proj="aeqd", lon_0=self.centre[0], lat_0=self.centre[1], ellps="WGS84")
        # pyproj would treat a one-element NumPy array as a scalar, with a warning.
        x, y = points.T.tolist() if len(points) == 1 else points.T
        return np.column_stack(projection(x, y, inverse=inverse))


def _project_near_points(lon_lat: NDArray[np.float64], centre: tuple[float, float]) -> NDArray[np.float64]:
    """Project `lon_lat` about `centre` without solving geodesics. A distant point becomes NaN.

    A point at distance r in the tangent plane lies at asin(κr)/κ ≈ r·(1 + κ²r²/6) along its normal section,
    whose curvature κ is Euler's. The geodesic's azimuth is less than that section's α by
    e′²·cos²φ₀·(r/N)²·sin(2α)/12.
    """
    e2, lon, lat = _ECCENTRICITY_SQUARED, np.radians(lon_lat[:, 0] - centre[0]), np.radians(lon_lat[:, 1])
    sin_lat, sin_lat0, cos_lat0 = np.sin(lat), np.sin(np.radians(centre[1])), np.cos(np.radians(centre[1]))
    N, N0 = (_EQUATORIAL_RADIUS_M / np.sqrt(1 - e2 * sine**2) for sine in (sin_lat, sin_lat0))
    axis_distances = N * np.cos(lat)
    # Geocentric coordinates relative to the centre, whose meridian is the x-z plane.
    x, east = axis_distances * np.cos(lon) - N0 * cos_lat0, axis_distances * np.sin(lon)
    z = (1 - e2) * (N * sin_lat - N0 * sin_lat0)
    north = z * cos_lat0 - x * sin_lat0
    eta2, east2, north2 = e2 / (1 - e2) * cos_lat0**2, east * east, north * north
    scales = 1 + (east2 + (1 + eta2) ** 2 * north2) / (6 * N0**2)
    scales[x * x + east2 + z * z > _MAX_TANGENT_DISTANCE_M**2] = np.nan
    rotations = eta2 / (6 * N0**2) * east * north
    return np.column_stack([scales * east - rotations * north, scales * north + rotations * east])
