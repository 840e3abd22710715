"""The rules that place a dictionary's bases, whether D comes from a lattice's sums or from the cells."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..linalg.dissection import EliminationTree, compute_nested_dissection
from ..linalg.gram import Array, Indices
from ..linalg.ridge_fit import FactorizableGram
from .coarsening import KERNEL_RADIUS
from .lattice import Lattice
from .lattice_index import NodeIndex
from .levels import MultiscaleBasis

MIN_GRAM_DIAGONAL = 0.02  # the minimum D_nn of a basis: that of one reading two widths away


class LevelPlan(NamedTuple):
    """The levels of a `Dictionary`, whose docstring explains the fields."""

    lattice: Lattice
    level_count: int
    region: Array | None

    def select_nodes(self, level: int, points: Indices, gram_diagonal: Array) -> NDArray[np.bool_]:
        """Return the mask of the nodes `points` of `level` that get a basis, given the D_nn of each."""
        if self.region is None:
            return gram_diagonal >= MIN_GRAM_DIAGONAL
        centres = self.lattice.from_lattice_coordinates(points * 2.0**level)
        margins = 2.0**level * (
            self.lattice.step @ np.abs(self.lattice.directions)
        )  # one step, however turned
        lower, upper = self.region.T
        return np.asarray(((centres > lower - margins) & (centres < upper + margins)).all(axis=1))

    def order_bases(self, levels: list[NodeIndex]) -> tuple[MultiscaleBasis, EliminationTree]:
        """Return the basis of `levels` in nested dissection order, and its elimination tree."""
        centres = np.concatenate([nodes.points << level for level, nodes in enumerate(levels)])
        radii = KERNEL_RADIUS * (2.0 ** np.arange(len(levels)) - 1) + self.lattice.overlap_radius / 2
        radius = np.repeat(radii, list(map(len, levels)))[:, None]
        order, tree = compute_nested_dissection(centres - radius, centres + radius)
        return MultiscaleBasis(self.lattice, levels, order), tree


class LinearSystem(NamedTuple):
    """A basis with its D and c, for values from which `shift` has been subtracted."""

    basis: MultiscaleBasis
    gram: FactorizableGram
    c: Array
    shift: float
    explained_sum_of_squares: float
    """The amount by which `shift` reduces yᵀy."""
