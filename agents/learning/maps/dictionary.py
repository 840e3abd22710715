"""The bases of all levels near the readings, with their D and c."""

from ..fmlm.pruning import search_by_pruning
from ..linalg.gram import Array
from ..statistics import Statistics
from .cell_gram import build_from_cells
from .lattice import LatticeStatistics
from .lattice_gram import build_from_lattice
from .level_plan import LevelPlan

UNRESOLVED_VARIANCE_FRACTION = 3e-7
"""The fraction of yᵀy that is added as noise, to cover the truncated tails in D and c."""


class Dictionary:
    """The bases of `level_count` levels near the readings, with D and c in nested dissection order.

    If `centred` is true, values are relative to the binned readings' mean, or else to the statistics' offset.
    `region` has the minimum and maximum per axis. If it is given, the bases cover exactly it, regardless of
    the readings.

    `cell_table`, from `pack_cells`, has the cells that `lattice_statistics` sums. With it, D is stored as
    their design matrix, which gives the same fits faster if they are few.
    """

    def __init__(
        self,
        lattice_statistics: LatticeStatistics,
        level_count: int,
        centred: bool,
        region: Array | None = None,
        cell_table: Array | None = None,
    ) -> None:
        lattice, self.cell_statistics = lattice_statistics.lattice, lattice_statistics.cell_statistics
        plan = LevelPlan(lattice, level_count, region)
        self.basis, self.gram, c, shift, explained_sum_of_squares = (
            build_from_lattice(plan, lattice_statistics, centred)
            if cell_table is None
            else build_from_cells(plan, lattice_statistics.get_nodes(), cell_table, centred)
        )
        self.mean = lattice_statistics.offset + shift
        yy = self.cell_statistics.sum_of_squares * (1 + UNRESOLVED_VARIANCE_FRACTION)
        self.statistics = Statistics(
            self.gram,
            c,
            max(yy - explained_sum_of_squares, 0.0),
            self.cell_statistics.cell_count,
            search_by_pruning,
        )
