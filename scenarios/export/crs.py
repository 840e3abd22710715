"""The coordinate reference system of a survey's positions. x is always the easting or the longitude."""

import math
import re

import numpy as np
from numpy.typing import NDArray
lazy from pyproj import CRS, Transformer
lazy from pyproj.exceptions import CRSError, ProjError

from ..errors import BadInput
from ..tables.projection import is_valid_lon_lat

_AREA_MARGIN_DEGREES = 3.0  # half a UTM zone: a survey often keeps one zone across its border


def parse_crs(code: str) -> CRS:
    """Return the horizontal system that `code`, such as EPSG:32632, names. Raises `BadInput` if none."""
    if not (match := re.fullmatch(r"(?:([A-Z]+):)?([A-Z]*[0-9]{1,9})", str(code).strip().upper())):
        raise BadInput(f"--crs takes a code such as EPSG:32632, but got {code!r:.60}.")
    try:
        crs = CRS.from_authority(match[1] or "EPSG", match[2])
    except CRSError:
        raise BadInput(f"--crs: there is no coordinate system {code}.") from None
    if not (crs.is_projected or (crs.is_geographic and crs.axis_info[0].unit_name.startswith("degree"))):
        raise BadInput(f"--crs {code} is {crs.name}, which is neither projected nor in degrees.")
    return crs.to_2d()


def resolve_crs(code: str | None, is_in_degrees: bool) -> CRS | None:
    """Return the system that `code` names. By default degrees are WGS 84, and a plane has no system.

    Raises `BadInput` if the system does not agree with `is_in_degrees`.
    """
    if code is None:
        return CRS.from_epsg(4326) if is_in_degrees else None
    crs = parse_crs(code)
    if is_in_degrees and crs.is_projected:
        raise BadInput(
            f"--crs names the system of the positions, which are in degrees, but {code} ({crs.name}) is "
            "projected. Omit it to export in longitude and latitude, which a GIS can reproject."
        )
    if crs.is_geographic and not is_in_degrees:
        raise BadInput(
            f"--crs {code} ({crs.name}) is in degrees, but the positions are not read as degrees. "
            "Give the code of their projection, such as EPSG:32632."
        )
    return crs


def check_area_of_use(code: str, points: NDArray[np.float64]) -> list[str]:
    """Return a warning if the middle of `points` is implausible in the projected system `code`.

    Raises `BadInput` if they are outside its area of use, and all in the range of degrees.
    """
    crs, (x, y) = parse_crs(code), np.median(points, axis=0).tolist()
    subject = f"The positions, around ({x:.8g}, {y:.8g}),"
    if is_valid_lon_lat(points).all():
        hint = "look like degrees. If they are, give --crs EPSG:4326."
        if not _is_in_area_of_use(crs, x, y, 0):
            raise BadInput(f"{subject} lie outside the area of {code} ({crs.name}), and {hint}")
        return [f"{subject} were read as {code} ({crs.name}), but {hint}"]
    if _is_in_area_of_use(crs, x, y, _AREA_MARGIN_DEGREES):
        return []
    hint = (
        "They fit it with --x and --y swapped: x must be the easting."
        if _is_in_area_of_use(crs, y, x, 0)
        else f"Is it the right system, and are they in its unit, the {crs.axis_info[0].unit_name}?"
    )
    return [f"{subject} lie outside the area of {code} ({crs.name}). {hint}"]


def _is_in_area_of_use(crs: CRS, x: float, y: float, margin_degrees: float) -> bool:
    """Return whether (`x`, `y`) is within `margin_degrees` of the area of `crs`, or PROJ cannot tell."""
    try:
        longitude, latitude = Transformer.from_crs(crs, 4326, always_xy=True).transform(x, y)
    except ProjError:
        return True
    west, south, east, north = crs.area_of_use.bounds if crs.area_of_use else (-180, -90, 180, 90)
    return (
        math.isfinite(longitude)
        and south - margin_degrees <= latitude <= north + margin_degrees
        and (longitude - west + margin_degrees) % 360 <= ((east - west) % 360 or 360) + 2 * margin_degrees
    )
