"""Plans the finest level from the readings' occupancy: the Gaussians' width, and the number of levels."""

from collections.abc import Sequence
from math import ceil, log2

import numpy as np

from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array
from ..learning.maps.lattice import DEFAULT_SPACING, TILE_SIDE, Lattice, build_rotation
from ..learning.maps.lattice_index import NodeIndex
from .config import ModelConfig, round_significant

BASES_PER_POSITION = 6.4  # four lose 1% of accuracy on real surveys, and more cost time
MIN_STEPS_PER_AXIS = 6  # across the readings along any axis, which may be in other units than the rest
MAX_LEVEL_COUNT = 16
MAX_WIDTH_RATIO = 16.0
"""Between two axes, in the coordinates' units or in the readings' extents. Beyond it, the narrow widths leave
gaps between the readings, and the wide ones cannot follow a trend."""
BASES_PER_BOX = TILE_SIDE**2
"""Occupancy is measured in boxes of so many bases, which are large enough to have few gaps by chance."""
_MAX_STEP_COUNT = 2.0**46  # from the origin, beyond which float64 no longer resolves a step


def get_target_box_count(position_count: int, max_bases: float) -> float:
    """Return the number of occupied boxes for `position_count` positions and at most `max_bases` bases."""
    return min(BASES_PER_POSITION * position_count, max_bases) / BASES_PER_BOX


def interpolate_step(occupancy: Sequence[tuple[float, int]], target_count: float, extent: Array) -> float:
    """Return the lattice step at which about `target_count` boxes are occupied.

    `occupancy` pairs decreasing box sides with their numbers of occupied boxes. `extent` is the readings'.
    """
    log_sides, log_counts = np.log(occupancy).T
    is_first = np.diff(log_counts, prepend=-1) > 0
    end = min(int(np.searchsorted(log_counts, np.log(target_count))), int(np.flatnonzero(is_first)[-1]))
    span = slice(max(end - 1, 0), end + 1)
    side = float(np.exp(np.interp(np.log(target_count), log_counts[span], log_sides[span])))
    axis_count = max(int(np.count_nonzero(extent)), 2)
    return min(side / float(BASES_PER_BOX ** (1 / axis_count)), occupancy[0][0] / MIN_STEPS_PER_AXIS)


def plan_width(
    points: Array, max_bases: float, levels: int | None, aspect: Array | None
) -> tuple[float, ...]:
    """Return the finest widths for the distinct `points`, with at most about `max_bases` bases.

    The widths are proportional to `aspect`. Without it they are equal, unless that leaves an axis with too
    few steps.
    """
    extent = np.ptp(points, axis=0)
    proportions = np.ones(len(extent)) if aspect is None else aspect / aspect.max()
    side = 1.001 * float((extent / proportions).max()) or 1.0
    coordinates = (points - points.min(axis=0)) / proportions / side
    target_count, occupancy = get_target_box_count(len(points), max_bases), [(side, 1)]
    for depth in range(1, 54 // len(extent)):  # so that a box's coordinates fit in one integer
        if occupancy[-1][1] >= target_count:
            break
        occupancy.append((side / 2**depth, len(NodeIndex(np.floor(coordinates * 2.0**depth)))))
    step = proportions * interpolate_step(occupancy, target_count, extent)
    if aspect is None and (is_thin := (extent > 0) & (extent < 0.9 * MIN_STEPS_PER_AXIS * step)).any():
        # The other axes give up the steps that the thin ones gain.
        gain = (MIN_STEPS_PER_AXIS / np.maximum(extent / step, 1)[is_thin]).prod()
        other_count = max(max(int(np.count_nonzero(extent)), 2) - int(is_thin.sum()), 1)
        thin_aspect = np.where(is_thin, extent / MIN_STEPS_PER_AXIS, step * gain ** (1 / other_count))
        return plan_width(points, max_bases, levels, thin_aspect)
    return tuple(map(round_significant, step / get_spacing(levels)))


def plan_lattice(
    points: Array,
    max_bases: float,
    levels: int | None,
    transform: Array,
    mean_width: tuple[float, ...] | None,
) -> tuple[tuple[float, ...], float]:
    """Return the finest widths and their angle, for a field that is isotropic in `points` @ `transform`.

    If `mean_width` is given, the widths have its product. Otherwise they are as in `plan_width`.
    """
    metric, angle = transform @ transform.T, 0.0
    if len(metric) > 1 and abs(metric[0, 1]) > 1e-9 * np.sqrt(metric[0, 0] * metric[1, 1]):
        # The principal axis within 45° of x, so that a slight rotation has a small angle with all its digits.
        with np.errstate(divide="ignore"):
            angle = round_significant(
                np.degrees(np.arctan(2 * metric[0, 1] / (metric[0, 0] - metric[1, 1]))) / 2
            )
    directions = build_rotation(angle, len(metric))
    ranges, points = 1 / np.linalg.norm(directions @ transform, axis=1), (points - points[0]) @ directions.T
    extent = np.ptp(points, axis=0)
    max_range_count = (extent / ranges).max() or 1.0  # a single station has no extent
    ranges = ranges.clip(max=MAX_WIDTH_RATIO * np.maximum(extent / max_range_count, ranges.min()))
    if mean_width:
        return tuple(map(round_significant, ranges * np.exp(np.log(mean_width / ranges).mean()))), angle
    return plan_width(points, max_bases, levels, ranges), angle


def build_configured_lattice(config: ModelConfig, lower: Array, upper: Array) -> Lattice:
    """Return the lattice for a configured width or grid, for readings between `lower` and `upper`."""
    if not config.grid:
        assert config.width
        return Lattice.from_width(config.width, get_spacing(config.levels or 1), config.angle)
    if config.region:
        lower, upper = np.transpose(config.region)
    step = (upper - lower) / np.maximum(np.subtract(config.grid, 1), 1)
    default_step = np.multiply(config.width, DEFAULT_SPACING) if config.width else step.max() or 1.0
    step = np.where(step > 0, step, default_step)
    origin = np.where(np.equal(config.grid, 1), (lower + upper) / 2, lower)
    width = config.width or tuple((step / DEFAULT_SPACING).tolist())
    return Lattice(width, tuple(step.tolist()), tuple(origin.tolist()))


def validate_lattice(lattice: Lattice, points: Array) -> None:
    """Raise `Refusal` if `lattice` cannot be coarsened, or cannot resolve `points`."""
    if not 0.4 < lattice.spacing.min() <= lattice.spacing.max() < 2.5:
        raise Refusal(
            "With several levels, the grid's step must be 0.4 to 2.5 times the width, but they are "
            f"{list(lattice.step)} and {list(lattice.width)}. Set only one of basis.grid and basis.width."
        )
    step_counts = np.ptp(lattice.to_lattice_coordinates(points), axis=0) / TILE_SIDE
    if step_counts.max() > 2.0 ** (54 // lattice.axis_count):
        raise Refusal(
            f"A width of {min(lattice.width):g} is too narrow for readings that span "
            f"{np.ptp(points, axis=0).max():g}. Set a larger basis.width, or none."
        )
    if np.abs(lattice.to_lattice_coordinates(points)).max() > _MAX_STEP_COUNT:
        raise Refusal("The positions differ only in their last digits. Subtract an origin from them.")


def get_spacing(levels: int | None) -> float:
    """Return the lattice step in widths. A single level is denser, as no other fills its gaps."""
    return 1.0 if levels == 1 else DEFAULT_SPACING


def get_level_count(extent_in_steps: float) -> int:
    """Return the number of levels for an extent of `extent_in_steps` lattice steps.

    The widest is about a quarter of the extent, as a wider one is indistinguishable from the mean. With fewer
    than three, a smooth field would look like a rough one with little noise.
    """
    return min(max(ceil(log2(max(extent_in_steps, 1.0))) - 1, 3), MAX_LEVEL_COUNT)
