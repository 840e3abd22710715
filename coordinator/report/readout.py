"""The values of a map, which the page displays at the pointer or a tap."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...protocols.core.requests import Array
from ...scenarios.map_extent import MapExtent


@dataclass(frozen=True, eq=False)
class Readout:
    """A map's values at the nodes of `ticks` in row-major order, and then at any `extra_coordinates`.

    The page shows the point nearest to the pointer. It does not interpolate, because the std can fall
    tenfold between two nodes, at a reading.
    """

    quantity: str
    axis_names: tuple[str, str]
    extent: MapExtent
    ticks: list[Array]
    mean: Array
    std: Array
    truth: Array | None = None
    extra_coordinates: Array | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON data for the page's script. Positions are fractions of the axes."""
        lower, upper, projection = self.extent.lower, self.extent.upper, self.extent.projection
        coordinates = np.stack(np.meshgrid(*self.ticks), axis=-1).reshape(-1, 2)
        if self.extra_coordinates is not None:
            coordinates = np.vstack([coordinates, self.extra_coordinates])
        x, y = ((coordinates - lower) / (upper - lower)).T
        columns = {"x": x, "y": y, "mean": self.mean, "std": self.std, "truth": self.truth}
        return {
            "quantity": self.quantity,
            "names": self.axis_names,
            "lower": lower.tolist(),
            "upper": upper.tolist(),
            "west": projection.min_longitude if projection.centre else None,
            "columns": {name: _pack_values(values) for name, values in columns.items() if values is not None},
        }


def _pack_values(values: Array) -> dict[str, Any]:
    """Return `values` as base64 float32 fractions of their range, which holds any offset and magnitude."""
    finite_values = values[np.isfinite(values)]
    low, span = (float(finite_values.min()), float(np.ptp(finite_values))) if finite_values.size else (0, 0)
    fractions = ((values - low) / (span or 1)).astype("<f4")
    return {"low": low, "span": span, "fractions": base64.b64encode(fractions.tobytes()).decode()}
