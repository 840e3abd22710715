"""An agent's report on which of its readings a map omits."""

import numpy as np
from msgspec import Struct

from ...protocols.core.requests import Array
from ..learning.linalg.gram import Indices
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells
from ..learning.maps.local_kriging import Samples, fit_kriging
from ..learning.maps.neighbours import find_nearest_rows
from ..learning.maps.peaks import Mask
from ..learning.maps.screening import MIN_SAMPLE_COUNT

_NEIGHBOUR_COUNT = 30  # of the cells around an excluded one, which suffice to fit a covariance


class ReadingReport(Struct, frozen=True):
    """The rows of one agent's readings that the map omits. A faulty agent's are not listed for its fault."""

    replaced_rows: tuple[int, ...] = ()
    """Spikes in whose place the sums have `replacements`."""
    replacements: tuple[float, ...] = ()
    withdrawn_rows: tuple[int, ...] = ()
    """Spikes that are not in the sums."""
    excluded_rows: tuple[int, ...] = ()
    """The readings for which the local fit excludes a cell."""
    cell_mate_rows: tuple[int, ...] = ()
    """The other readings of the excluded cells."""

    @property
    def omitted_rows(self) -> list[int]:
        """All the rows, in ascending order."""
        return sorted({*self.replaced_rows, *self.withdrawn_rows, *self.excluded_rows, *self.cell_mate_rows})

    def select_matches(self, readings: Observations, local_readings: Observations) -> ReadingReport:
        """Return this report on `readings` for the rows of `local_readings`, which are some of them."""
        hashes, local_hashes = readings.compute_hashes(), local_readings.compute_hashes()

        def match_rows(rows: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(np.flatnonzero(np.isin(local_hashes, hashes[list(rows)])).tolist())

        replacement_by_hash = dict(zip(hashes[list(self.replaced_rows)], self.replacements, strict=True))
        replaced_rows = match_rows(self.replaced_rows)
        return ReadingReport(
            replaced_rows,
            tuple(replacement_by_hash[local_hashes[row]] for row in replaced_rows),
            *map(match_rows, (self.withdrawn_rows, self.excluded_rows, self.cell_mate_rows)),
        )


def find_causes(cells: Cells, outlier_rows: list[int], cell_indices: Indices, values: Array) -> Mask:
    """Return the mask of the readings for which their cells are among the `outlier_rows` of `cells`.

    The readings have `values`, and lie in the cells `cell_indices`.
    """
    inlier_rows = np.delete(np.arange(len(cells.values)), outlier_rows)
    if not (len(values) and len(inlier_rows)):
        return np.ones(len(values), bool)
    coordinates = cells.get_grid_coordinates()
    points = coordinates[cell_indices]
    rows = inlier_rows[np.unique(find_nearest_rows(coordinates[inlier_rows], points, _NEIGHBOUR_COUNT))]
    samples = Samples(coordinates[rows], cells.values[rows], np.zeros(len(rows)))
    # One spike moves a crowded cell by less than the field varies between cells, so a median would not do.
    if len(rows) >= MIN_SAMPLE_COUNT and np.ptp(samples.values):
        predictions = fit_kriging(samples).predict(samples, points)[0]
    else:
        predictions = np.full(len(values), np.median(samples.values))
    cell_deviations = cells.values[cell_indices] - predictions
    # A cell's deviation is the mean of its readings', so at least one has over half of it.
    return np.asarray((values - predictions) * np.sign(cell_deviations) >= np.abs(cell_deviations) / 2)
