"""A map's slope and curvature at its readings, which decide how finely they must be summed."""

from typing import NamedTuple

import numpy as np

from ..linalg.gram import Array
from .cells import Cells
from .levels import MultiscaleBasis

_SAMPLE_POINT_COUNT = 500  # which gives a mean square to about a tenth


class Derivatives(NamedTuple):
    """Mean squares over a sample of the readings."""

    squared_gradients: Array
    """Per axis."""
    squared_cell_bias: float
    """Of a cell's mean less the field at its centroid: ½ Σ variance · ∂²f over the axes of its positions."""


def estimate_derivatives(basis: MultiscaleBasis, weights: Array, cells: Cells) -> Derivatives:
    """Return central differences of the map with `weights`, over one width, at the readings of `cells`."""
    steps, cumulative_counts = basis.lattice.coordinate_widths / 2, np.cumsum(cells.counts)
    quantiles = np.linspace(0, cumulative_counts[-1], _SAMPLE_POINT_COUNT, endpoint=False)
    points = cells.points[np.searchsorted(cumulative_counts, quantiles, "right")]
    shifts = np.vstack([np.zeros(len(steps)), np.diag(steps), -np.diag(steps)])
    values = basis.evaluate_surface(weights, np.concatenate(points + shifts[:, None])).reshape(
        len(shifts), -1
    )
    forward, backward = np.split((values[1:] - values[0]) / np.tile(steps, 2)[:, None], 2)
    biases = cells.scatter[:-1] / cells.weights.sum() / steps @ (forward + backward) / 2
    return Derivatives(np.mean((forward - backward) ** 2, axis=1) / 4, float(np.mean(biases**2)))
