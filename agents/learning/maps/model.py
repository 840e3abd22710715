"""The interfaces of map models and predictors, on which missions, checks and reports depend."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from ..basis import GridBasis
from ..linalg.gram import Array, Indices
from ..posterior import Posterior, posterior_at
from ..statistics import Statistics, validate_array
from .binning import Observations, Weighting
from .boxes import BoxEntry
from .cells import Cells

# Up to 10 readings, and one in 25, are remote if they lie 8 times further from the median than all others.
_MAX_REMOTE_COUNT, _READINGS_PER_REMOTE_POINT, _REMOTE_DISTANCE_RATIO = 10, 25, 8


class Basis(Protocol):
    """The interface of a set of basis functions."""

    @property
    def size(self) -> int:
        """The basis count N."""

    @property
    def centres(self) -> Array:
        """The centres, one per row. A constant basis comes last, and has no centre."""

    def design(self, points: ArrayLike, indices: ArrayLike | None = None) -> Array:
        """Return the design matrix Φ with one row per point, restricted to the columns `indices` if given."""


class MapModel(Struct, frozen=True, tag=True):
    """The parameters fixed before FMLM runs: bit-identical at every agent, and small enough to send."""

    pools_readings: ClassVar[bool] = False
    """Whether readings are averaged per cell, so that splitting them changes the statistics."""
    fits_prior: ClassVar[bool] = False
    """Whether the prior variances are fitted to the sum, and the noise raised to cover the residual."""

    if TYPE_CHECKING:

        @property
        def noise_std(self) -> float:
            """The standard deviation of a reading about the map."""

        @property
        def floor(self) -> float | None:
            """The lower limit to which the map is clipped, if any."""

        @property
        def weighting(self) -> Weighting:
            """The parameters that convert a reading's noise standard deviation to its weight."""

    @property
    def has_constant_basis(self) -> bool:
        """Whether the last basis is a constant, so that `shift_statistics` can apply an offset."""
        return False

    @property
    def value_offset(self) -> float:
        """The value that is subtracted from every reading in the statistics."""
        return 0.0

    @property
    def time_range(self) -> tuple[float, float] | None:
        """The times in seconds of the first and the last reading, or None for a static map."""
        return None

    @property
    def fixed_grid(self) -> GridBasis | None:
        """The basis, if it is one regular grid that does not depend on the readings."""
        return None

    @property
    def basis_key(self) -> Hashable:
        """A value that is equal for models whose `build_region_basis` returns the same basis."""
        raise NotImplementedError

    def build_region_basis(self) -> Basis:
        """Return the basis that covers the model's whole region, independently of the readings."""
        raise NotImplementedError

    def get_layout_settings(self) -> dict[str, Any]:
        """Return the selected `[basis]` settings that make a later selection use the same lattice."""
        return {}

    def get_outlier_values(self) -> list[float]:
        """Return the value of each outlier that the model excludes."""
        return []

    def get_doubtful_peaks(self) -> tuple[BoxEntry, ...]:
        """Return the cells that the model keeps as peaks, but that may be adjacent outliers."""
        return ()

    def get_outlier_rows(self, readings: Observations) -> Indices:
        """Return the indices of those `readings` that the model excludes as outliers."""
        return np.empty(0, np.intp)

    def compute_local_statistics(self, readings: Observations) -> list[Array]:
        """Return the arrays that an agent with `readings` contributes to the global sum."""
        raise NotImplementedError

    def compute_total_statistics(self, partitions: Sequence[Observations]) -> list[Array]:
        """Return the global sum, computed centrally from each agent's readings in `partitions`."""
        raise NotImplementedError

    def compute_cell_statistics(self, cells: Cells) -> list[Array]:
        """Return the global sum for the swarm's `cells`."""
        raise NotImplementedError

    def extend_to_cells(self, cells: Cells) -> Self:
        """Return this model with the entries that `compute_cell_statistics(cells)` needs."""
        return self

    def split_cell_table(self, global_sum: list[Array]) -> tuple[list[Array], Array | None]:
        """Return the additive parts of `global_sum`, and any table of the cells that follows them."""
        return global_sum, None

    def build_predictor(self, global_sum: list[Array]) -> MapPredictor:
        """Return this model's predictor for the statistics in `global_sum`."""
        raise NotImplementedError

    def get_entry_coordinates(self) -> tuple[Indices, Indices]:
        """Return the lattice coordinates of each value in the statistics' first two arrays, D and c."""
        raise NotImplementedError

    def to_upper_triangle(self, values: Array) -> Array:
        """Return the full upper triangle of D, given its distinct `values`."""
        raise NotImplementedError

    def from_upper_triangle(self, triangle: Array) -> Array:
        """Return the distinct values of D, given its upper `triangle`. This inverts `to_upper_triangle`."""
        raise NotImplementedError

    def shift_statistics(self, local_statistics: list[Array], offset: float) -> list[Array]:
        """Return `local_statistics` as if `offset` were added to every reading.

        They are unchanged if the model subtracts its own offset, or lacks the sums to compute the shift.
        """
        return local_statistics


class MapPredictor(ABC):
    """A model bound to a global sum. It provides an estimator's inputs, and predicts from its posterior."""

    model: MapModel
    global_sum: list[Array]
    basis: Basis
    width: Array  # of the narrowest bases, per axis
    statistics: Statistics  # in `basis`
    noise_std: float  # of the readings in `statistics`
    offset: float = 0.0  # subtracted from the readings' values
    max_variances: Array  # the upper bound on each γ
    initial_gamma: Array | None = None  # FMLM's initial γ, or None for the empty model

    def mean(self, posterior: Posterior, points: ArrayLike) -> Array:
        """Return the map of `posterior` at `points`, one per row, clipped to the model's `floor`."""
        mean = self._predict_mean(posterior, self._validate_points(points))
        return mean if self.model.floor is None else np.maximum(mean, self.model.floor)

    def predict(self, posterior: Posterior, points: ArrayLike) -> tuple[Array, Array]:
        """Return the map of `posterior` at `points`, and the standard deviation of a new reading there.

        The sparse posterior's variance vanishes away from the active bases, where the uncertainty is largest.
        So the standard deviation comes from a model without pruning.
        """
        mean = self.mean(posterior, points)
        variance, _ = self._predict_variances(posterior, self._validate_points(points))
        return mean, np.sqrt(variance)

    def append_times(self, points: ArrayLike, times: ArrayLike | None) -> Array:
        """Return `points` at `times` in seconds, as this predictor takes them. A static map ignores times.

        There is one time, or one per point. None is the latest.
        """
        positions = MapPredictor._validate_points(self, points)
        if times is not None and np.size(times) not in (1, len(positions)):
            raise ValueError(f"time must be one time or {len(positions)}, but has shape {np.shape(times)}")
        if times is None or not self.model.time_range:
            return positions
        return np.insert(positions, positions.shape[1], validate_array("time", np.ravel(times), 1), axis=1)

    def predict_field_variance(self, posterior: Posterior, points: ArrayLike) -> Array:
        """Return the variance of the field at `points`, which excludes a reading's noise."""
        return self._predict_variances(posterior, self._validate_points(points))[1]

    def predict_calibrated_variance(self, posterior: Posterior, points: ArrayLike) -> Array:
        """Return `predict_field_variance` without a safety margin, for probabilities. It can cost a fit."""
        return self.predict_field_variance(posterior, points)

    def transfer_posterior(self, posterior: Posterior, source: MapPredictor) -> Posterior:
        """Return `posterior` mapped to this basis from that of `source`, whose sum differs slightly."""
        return posterior

    def solve_weights(self, posterior: Posterior) -> Array:
        """Return the posterior mean for `statistics`, at the γ and the noise of `posterior`."""
        return posterior_at(self.statistics, posterior.gamma, posterior.noise_std).weights

    def get_reading_noise(self, posterior: Posterior) -> float:
        """Return the noise standard deviation of one reading, by default `posterior.noise_std`."""
        return posterior.noise_std

    def get_finest_centres(self) -> Array:
        """Return the centres of the narrowest bases, one per row."""
        return self.basis.centres

    @abstractmethod
    def get_resolution(self, lengths: Array) -> Array:
        """Return the spacing along x and y that resolves the map in a rectangle with sides `lengths`."""

    @abstractmethod
    def find_outlier_positions(self, points: Array) -> NDArray[np.bool_]:
        """Return a mask of those reading positions in `points` that lie far outside the map."""

    @abstractmethod
    def to_settings(
        self, posterior: Posterior, grid: Sequence[int] | None, region: ArrayLike | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the `[basis]` and `[estimator]` tables of a scenario that configures this model.

        `grid` and `region` are the values that the user configured, if any.
        """

    def compute_prior_ratios(self, posterior: Posterior, min_snr: float, max_snr: float) -> Array:
        """Return each basis's γ/σ², such that the field's variance over σ² is from `min_snr` to `max_snr`."""
        raise NotImplementedError

    @abstractmethod
    def _predict_mean(self, posterior: Posterior, points: Array) -> Array:
        """Return the unclipped map of `posterior` at the validated `points`."""

    @abstractmethod
    def _predict_variances(self, posterior: Posterior, points: Array) -> tuple[Array, Array]:
        """Return the variances of a new reading and of the field at the validated `points`."""

    def _validate_points(self, points: ArrayLike) -> Array:
        """Return `points` as a finite matrix with one column per axis, or raise `ValueError`."""
        positions = validate_array("points", points, 2)
        if positions.shape[1] != len(self.width):
            raise ValueError(f"points must have {len(self.width)} columns, but has shape {positions.shape}")
        return positions


def find_remote_points(points: Array) -> NDArray[np.bool_]:
    """Return the mask of the few `points` that lie far beyond all others."""
    distances = np.abs(points - np.median(points, axis=0))[:, :2].max(axis=1)
    max_count = min(len(points) // _READINGS_PER_REMOTE_POINT, _MAX_REMOTE_COUNT)
    inlier_radius = np.sort(distances)[-1 - max_count]
    return np.greater(distances, _REMOTE_DISTANCE_RATIO * inlier_radius or np.inf)
