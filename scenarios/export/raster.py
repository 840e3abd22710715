"""A map's layers on a regular grid, with the metadata that every file format stores."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from ...agents.learning.linalg.gram import Array
from ..errors import BadInput
from ..fitted_map import FittedMap, format_exceedance_name, format_threshold, parse_thresholds
from ..map_extent import MapExtent, validate_cell_count
from ..tables.column_names import BRACKETED_PATTERN
from ..tables.time_format import TimeFormat
from .crs import resolve_crs
lazy from ...agents.runtime.control_messages import PACKAGE_VERSION

if TYPE_CHECKING:  # a dataclass would resolve a lazy import
    from pyproj import CRS


def parse_unit(header: str) -> str:
    """Return the text in the brackets that end `header`, such as m for `depth (m)`, or else "".

    An array index, as in `ranges[0]`, is no unit.
    """
    match = re.search(rf"(?!(?<=\w)\[\d+\])(?:{BRACKETED_PATTERN.pattern})$", header)
    return match[0][1:-1].strip() if match else ""


@dataclass(frozen=True)
class MapDescription:
    """What a map shows, and at what time."""

    quantity: str
    unit: str
    time_s: float | None
    """None for a static map."""
    time_format: TimeFormat
    z_name: str = "z"


@dataclass(frozen=True)
class MapRaster:
    """The `layers` of a map, each indexed by [y, x] or [z, y, x], at the ascending cell centres `ticks`."""

    description: MapDescription
    crs: CRS | None
    ticks: list[Array]
    """Along x, y and any z. Longitudes start in [-180°, 180°), and continue past the antimeridian."""
    thresholds: tuple[float, ...]
    layers: dict[str, Array]
    positions: Array
    """The centre of each cell as the survey would write it, in the order of the flattened `layers`."""

    @classmethod
    def from_map(
        cls,
        fitted_map: FittedMap,
        extent: MapExtent,
        description: MapDescription,
        *,
        threshold: ArrayLike | None,
        cell_size: float | None,
        crs: str | None,
        z: ArrayLike | None = None,
    ) -> Self:
        """Evaluate `fitted_map` over `extent`, on cells of `cell_size` or else on its default grid.

        `z` has the heights of the slices in three dimensions. Raises `BadInput` for an invalid option.
        """
        thresholds, resolved_crs = (
            parse_thresholds(threshold),
            resolve_crs(crs, bool(extent.projection.centre)),
        )
        ticks = extent.add_margin(0).build_grid_ticks(cell_size)  # a GIS cannot locate a raster of one row
        if z is not None:
            if extent.z_range is None:
                raise BadInput("z gives the heights of slices, but this map has two dimensions.")
            ticks[2] = _parse_heights(z)
            validate_cell_count(list(map(len, ticks)), "Give fewer heights in z, or a larger cell_size.")
        positions = extent.expand_ticks(ticks)
        layers = fitted_map.predict_layers(
            fitted_map.project_positions(positions), description.time_s, thresholds
        )
        layers = {
            name: values.reshape([len(axis) for axis in ticks[::-1]]) for name, values in layers.items()
        }
        if extent.projection.centre:
            ticks[0] = ticks[0] - 360 * np.floor((ticks[0][0] + 180) / 360)
        return cls(description, resolved_crs, ticks, thresholds, layers, positions)

    def iter_layers(self) -> Iterator[tuple[str, Array, dict[str, str | float]]]:
        """Yield the name, the values and the CF attributes of each layer."""
        quantity, unit = self.description.quantity, self.description.unit
        long_names = {
            "mean": quantity,
            "std": f"standard deviation of a new reading of {quantity}",
            "field_std": f"standard deviation of {quantity} without sensor noise",
        }
        for name, long_name in long_names.items():
            yield name, self.layers[name], {"long_name": long_name, **({"units": unit} if unit else {})}
        for threshold in self.thresholds:
            name = format_exceedance_name(threshold)
            long_name = f"probability that {quantity} exceeds {format_threshold(threshold)}"
            yield name, self.layers[name], {"long_name": long_name, "units": "1", "threshold": threshold}

    def build_attributes(self) -> dict[str, str]:
        """Return the attributes of the whole file. Only a changing map has `map_time`."""
        description = self.description
        attributes = {"title": f"Map of {description.quantity}", "source": f"swarmsbl {PACKAGE_VERSION}"}
        if description.time_s is not None:
            attributes["map_time"] = description.time_format.format_time(description.time_s)
        return attributes


def _parse_heights(z: ArrayLike) -> Array:
    """Return the distinct numbers in `z` in ascending order, or raise `BadInput`."""
    heights = np.ravel(z)
    if not (heights.size and heights.dtype.kind in "iuf" and np.isfinite(heights).all()):
        raise BadInput(f"z must be one or more finite numbers, not {z!r:.60}.")
    return np.unique(heights).astype(np.float64)
