"""A robot's own readings in one time bin of a cell, in a size that does not grow with their count.

The most extreme readings are kept as they are, outside the running moments. So a spike can be rejected
whenever later readings show it to be one, and readmitted if they come to support it. A few readings that
the cell alone cannot classify are published apart, for the map to compare with the cells around.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..learning.linalg.gram import Array
from ..learning.maps.peaks import Mask
from ..model_selection.spike_screening import MIN_HAMPEL_COUNT
from .cell_codec import CellSummary

EXTREME_COUNT = 16  # kept on each side. Further spikes dilute the mean, and the map then drops the cell.
_SPIKE_SCORE = 10.0  # in standard deviations of the other readings, which include the field's slope
_SMALL_SAMPLE_SIZE = 8  # of those readings, at which that score is doubled, since their std is uncertain
MIN_GAP_RATIO = 10.0  # to the rest of the range. Few cells of normal readings have one, which saves bytes.


class _Moments(NamedTuple):
    """The count, the mean and the sum of squares about it, of rows of x, y and the value."""

    count_: float
    mean: Array
    scatter: Array

    def add_rows(self, rows: Array) -> _Moments:
        """Return the moments with `rows` added, by the stable update of Chan, Golub and LeVeque (1983)."""
        if not len(rows):
            return self
        mean = rows[0] + (rows - rows[0]).mean(axis=0)  # exact for equal rows
        return self.add_moments(_Moments(len(rows), mean, np.sum((rows - mean) ** 2, axis=0)))

    def add_moments(self, other: _Moments) -> _Moments:
        """Return the moments of these rows and those of `other`."""
        if not (self.count_ and other.count_):
            return self if self.count_ else other
        total_count, difference = self.count_ + other.count_, other.mean - self.mean
        return _Moments(
            total_count,
            self.mean + difference * (other.count_ / total_count),
            self.scatter + other.scatter + difference**2 * (self.count_ * other.count_ / total_count),
        )

    def summarize(self, rows: Array, rejected_count: int = 0) -> CellSummary:
        """Return the summary of these moments, `rows` and `rejected_count` spikes."""
        count, (x, y, value), scatter = self.add_rows(rows)
        return CellSummary(
            int(count) + rejected_count,
            (float(x), float(y)),
            float(value),
            tuple(scatter.tolist()),
            rejected_count,
            bool(value < 0 or (rows[:, 2] < 0).any()),
        )


_NO_MOMENTS = _Moments(0.0, np.zeros(3), np.zeros(3))


class CellAccumulator(NamedTuple):
    """The readings of one cell, as rows of x and y in cell sides from its corner, and the value."""

    moments: _Moments = _NO_MOMENTS
    extremes: Array = np.empty((0, 3))
    """The rows that `moments` omits, by increasing value."""

    @classmethod
    def from_moments(cls, count: int, mean: Array, scatter: Array) -> CellAccumulator:
        """Return the cell of `count` readings of which only `mean` and `scatter` are known."""
        return cls(_Moments(count, mean, scatter)) if count > 1 else cls(extremes=mean[None])

    @classmethod
    def merge(cls, cells: Sequence[CellAccumulator], rows: Array) -> CellAccumulator:
        """Return the cell of the readings of `cells` and `rows`."""
        if not cells and len(rows) == 1:  # the usual case on a new area
            return cls(extremes=rows)
        moments = _NO_MOMENTS
        for cell in cells:
            moments = moments.add_moments(cell.moments)
        return cls(moments).add_readings(np.vstack([*(cell.extremes for cell in cells), rows]))

    @classmethod
    def from_bytes(cls, data: bytes) -> CellAccumulator:
        """Invert `to_bytes`."""
        floats = np.frombuffer(data, "<f8")
        if len(floats) % 3 == 0:
            return cls(extremes=floats.reshape(-1, 3))
        return cls(_Moments(float(floats[0]), floats[1:4], floats[4:7]), floats[7:].reshape(-1, 3))

    def to_bytes(self) -> bytes:
        """Return any moments and then the extremes, as float64."""
        floats = np.hstack([*self.moments, self.extremes.ravel()]) if self.moments.count_ else self.extremes
        return floats.astype("<f8").tobytes()

    @property
    def reading_count(self) -> int:
        return int(self.moments.count_) + len(self.extremes)

    def add_readings(self, rows: Array) -> CellAccumulator:
        """Return this cell with the readings `rows` added."""
        rows = np.vstack([self.extremes, rows])
        sorted_cell = CellAccumulator(self.moments, rows[np.argsort(rows[:, 2], kind="stable")])
        return sorted_cell._limit_extremes(EXTREME_COUNT)

    def trim_extremes(self, summary: CellSummary) -> CellAccumulator:
        """Return this cell, whose summary is `summary`, with only the extremes that may be spikes."""
        if self.reading_count < MIN_HAMPEL_COUNT:
            return self
        suspect_count = summary.rejected_count + sum(part.reading_count for part in summary.parts[1:])
        return self._limit_extremes(suspect_count)

    def _limit_extremes(self, count: int) -> CellAccumulator:
        """Return this cell with at most `count` extremes on each side."""
        if len(rows := self.extremes) <= 2 * count:
            return self
        central = np.s_[count : len(rows) - count]
        return CellAccumulator(self.moments.add_rows(rows[central]), np.delete(rows, central, axis=0))

    def summarize(self) -> CellSummary:
        """Return what the robot publishes: the cell without its spikes, in two parts if it has a wide gap."""
        moments, rows = self.moments, self.extremes
        if len(rows) == self.reading_count == 1:  # the usual case on a new area
            x, y, value = rows[0].tolist()
            return CellSummary(1, (x, y), value, has_negative=value < 0)
        is_spike = self.find_spikes()
        rows, rejected_count = rows[~is_spike], int(is_spike.sum())
        if not (is_apart := _find_rows_beyond_gap(moments, rows[:, 2])).any():
            return moments.summarize(rows, rejected_count)
        return CellSummary.from_parts(
            moments.summarize(rows[~is_apart], rejected_count), _NO_MOMENTS.summarize(rows[is_apart])
        )

    def find_spikes(self) -> Mask:
        """Return the mask of the spikes among `extremes`.

        From the more central half on, readings are admitted in order until one is far beyond the rest.
        """
        moments, values = self.moments, self.extremes[:, 2]
        is_spike = np.zeros(len(values), bool)
        if self.reading_count >= MIN_HAMPEL_COUNT:
            deviations = values - (moments.mean[2] if moments.count_ else np.median(values))
            deviations = deviations[order := np.argsort(np.abs(deviations), kind="stable")]
            counts = np.maximum(moments.count_ + np.arange(len(values)), 1)  # before each row is admitted
            sums, squares = (np.append(0, terms.cumsum())[:-1] for terms in (deviations, deviations**2))
            variances = (moments.scatter[2] + squares - sums**2 / counts).clip(min=0) / counts
            thresholds = _SPIKE_SCORE * (1 + (_SMALL_SAMPLE_SIZE / counts) ** 2) * np.sqrt(variances)
            # Equal readings give no scale, so a rare detection among them stays.
            is_far = (2 * counts > self.reading_count) & (variances > 0) & (np.abs(deviations) > thresholds)
            is_spike[order] = np.logical_or.accumulate(is_far)
        return is_spike


def _find_rows_beyond_gap(moments: _Moments, values: Array) -> Mask:
    """Return the mask of the few `values` that a dominant gap separates from the others and `moments`."""
    ordered = np.sort(np.append(values, moments.mean[2]) if moments.count_ else values)
    if len(gaps := np.diff(ordered)) and gaps.max() > MIN_GAP_RATIO * (gaps.sum() - gaps.max()):
        is_above = values > (threshold := ordered[gaps.argmax()])
        is_rest_above = moments.mean[2] > threshold if moments.count_ else 2 * is_above.sum() > len(values)
        if (is_apart := is_above != is_rest_above).sum() < MIN_HAMPEL_COUNT:
            return np.asarray(is_apart)
    return np.zeros(len(values), bool)
