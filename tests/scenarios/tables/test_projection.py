"""Tests of the projection of many points against geodesics."""

import numpy as np
import pytest
from pyproj import Geod

from swarmsbl.scenarios.tables.projection import Projection


@pytest.mark.parametrize("centre", [(8.5, 0), (-70.6, -33.4), (179.99, 47.4), (200, 70), (0, -89.99)])
def test_many_points_keep_distance_and_azimuth(centre):
    rng = np.random.default_rng(0)
    azimuths, distances = rng.uniform(0, 360, 1000), np.geomspace(10, 1.9e7, 1000)
    lon, lat, _ = Geod(ellps="WGS84").fwd(*np.tile(centre, (1000, 1)).T, azimuths, distances)
    xy = np.vstack([np.column_stack([lon, lat]), np.tile(centre, (100_000, 1))])
    expected = distances * np.array([np.sin(np.radians(azimuths)), np.cos(np.radians(azimuths))])
    points = Projection(centre).to_plane(xy)
    assert (np.hypot(*(points[:1000].T - expected)) < 1e-9 * distances + 1e-8).all()
    assert np.abs(points[1000:]).max() < 1e-8
