"""Local corrections that make a map pass through single cells, and leave it unchanged away from them.

They hold what a stationary prior would take for noise or spread over the whole map: a narrow peak, a rare
detection, a precise station. The map's residuals at these anchors are kriged, and the result fades to zero
at each anchor's radius. An anchor of radius 0 is an ordinary cell, which only shapes the correction.
"""

import numpy as np

from ..linalg.gram import Array, Indices
from .local_kriging import NEIGHBOUR_COUNT, KrigingModel, Samples
from .neighbours import query_nearest

_RING_RANK = 6  # an anchor reaches to the ordinary cell of this rank: the ring of its neighbours
_KERNEL_SHAPES = (1.0, 0.2), (1.0, 0.35), (1.0, 0.5), (1.0, 1.0), (1.0, 2.0), (0.0, 10.0)
"""The kernel's smoothness, and its range over the distance to the next anchors. These correlate by 0.1 to
0.96. The long ranges bridge the gaps between tracks. The last interpolates nearly linearly, for a plateau."""
_NUGGET = 1e-4  # of the residuals' variance: only anchors within a hundredth of their spacing are averaged
_RELATIVE_VARIANCE = 0.1  # of a correction, since few readings show it


def compute_ring_radii(coordinates: Array, rows: Indices) -> tuple[Array, Indices]:
    """Return the distance from each of `rows` of `coordinates` to its ring of other rows, and all those."""
    other_rows = np.delete(np.arange(len(coordinates)), rows)
    distances, ring_indices = query_nearest(coordinates[other_rows], coordinates[rows], _RING_RANK)
    return distances[:, -1], other_rows[np.unique(ring_indices)]


def interpolate_residuals(
    anchors: Array, radii: Array, residuals: Array, coordinates: Array
) -> tuple[Array, Array, Array]:
    """Return the correction at `coordinates` for the `residuals` at `anchors`, and its variance.

    The third array is the fraction of the map that the anchors determine: 1 at an anchor, and 0 far from all.
    """
    distances, neighbours = query_nearest(anchors, coordinates, NEIGHBOUR_COUNT)
    # 1 within half of an anchor's radius, and falling smoothly to 0 at the radius.
    ramps = (
        (2 * (radii[neighbours] - distances) / np.maximum(radii[neighbours], 1e-30)).max(axis=1).clip(0, 1)
    )
    rows = np.flatnonzero(ramps)
    windows, neighbours = np.sin(np.pi / 2 * ramps[rows]) ** 2, neighbours[rows]
    samples = Samples(anchors, residuals, np.zeros(len(anchors)))
    means, fractions = _select_kernel(samples).predict(samples, coordinates[rows], neighbours)
    limits = residuals[neighbours]
    corrections, variances, determined_fractions = np.zeros((3, len(coordinates)))
    corrections[rows] = windows * means.clip(limits.min(axis=1, initial=0), limits.max(axis=1, initial=0))
    variances[rows] = windows * fractions * np.mean(residuals[neighbours] ** 2, axis=1)
    determined_fractions[rows] = windows * (1 - fractions)
    return corrections, variances + _RELATIVE_VARIANCE * corrections**2, determined_fractions


def _select_kernel(samples: Samples) -> KrigingModel:
    """Return the kernel that best predicts each of `samples` from the others.

    So a peak is as wide as its readings prove, and narrow where they are few.
    """
    points, values, _ = samples
    distances, neighbours = query_nearest(points, points, NEIGHBOUR_COUNT + 1)
    spacing = float(np.median(distances[:, :4].max(axis=1))) or 1.0
    kernels = [
        KrigingModel(0.0, 1.0, _NUGGET, 0.0, smoothness, np.eye(points.shape[1]) / (ratio * spacing))
        for smoothness, ratio in _KERNEL_SHAPES
    ]
    errors = [
        np.linalg.norm(kernel.predict(samples, points, neighbours[:, 1:])[0] - values) for kernel in kernels
    ]
    return kernels[int(np.argmin(errors))]
