"""A multiscale map, computed from global sums on a lattice. It does not depend on the swarm's protocols."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import structs
from numpy.typing import ArrayLike, NDArray

from ..fmlm.pruning import solve_active_weights
from ..linalg.gram import Array, DenseGram, Indices
from ..linalg.retry import retry_with_larger_noise
from ..posterior import Posterior
from ..statistics import Statistics
from .anchors import interpolate_residuals
from .binning import EQUAL_WEIGHTING, BinnedReadings, CellStatistics, Observations, Weighting
from .boxes import BoxEntry, find_points_in_boxes, match_boxes
from .cell_gram import pack_cells, split_cell_table
from .cells import Cells
from .dictionary import Dictionary
from .inexact_lattice import cover_sum_error, project_lattice_statistics
from .lattice import TILE_SIDE, Lattice, LatticeStatistics
from .lattice_index import enumerate_box
from .levels import MultiscaleBasis
from .model import MapModel, MapPredictor, find_remote_points
from .predictive_variance import PredictiveVariance
from .prior import WEAK_HYPERPRIOR_STD, fit_prior

BOUND_TO_PRIOR_RATIO = 1.25
"""A level's bound divided by its prior γ. It exceeds 1, since active bases compensate for pruned ones."""
_MIN_GRADED_CELL_COUNT, _MAX_FOOT_RATIO = 4, 0.25  # peaks that fall so far over so many cells are no glitches
_POINTS_PER_BASIS = 2  # the maximum in a plot or a prediction grid


class LevelModel(MapModel, frozen=True):
    """Gaussians of several widths near the readings, which are averaged per cell."""

    pools_readings: ClassVar[bool] = True
    fits_prior: ClassVar[bool] = True

    lattice: Lattice
    tiles: Indices
    levels: int
    offset: float = 0.0
    """A value near the readings' mean, which is subtracted to preserve their precision."""
    constant: bool = True
    noise_std: float = 1.0
    variances: tuple[float, ...] = ()
    """Per level, `BOUND_TO_PRIOR_RATIO` times its γ in the prior."""
    max_variance: float | None = None
    """A bound on every γ, which overrides `variances`."""
    weighting: Weighting = EQUAL_WEIGHTING
    floor: float | None = None
    wild: tuple[tuple[float, ...], ...] = ()
    """The outliers to exclude, each as a box's lower corner, its upper corner, and the mean value in it."""
    region: tuple[tuple[float, float], ...] | None = None
    """The region to cover with bases, regardless of the readings' positions."""
    rounding: float = 0.0
    """The `consensus.rounding` that gives the precision of the sum, or 0 if it is exact."""
    within_variance: float = 0.0
    """The variance of a reading about its cell's mean, less what the field's slope explains."""
    privacy_variance: float = 0.0
    """The variance that differential privacy adds to a typical cell's mean. `noise_std` includes it."""
    has_independent_errors: bool = False
    """Whether a cell's weight grows with its count."""
    peaks: tuple[tuple[float, ...], ...] = ()
    """The cells that only `anchors` fit, given as in `wild`."""
    anchors: tuple[tuple[float, ...], ...] = ()
    """The cells through which the map passes, each as its position, its radius in steps, and its value."""
    station_variance: float = 0.0
    """If `anchors` has stations, the variance of their means."""
    cell_side_ratio: float = 1.0
    """The side to which cells are merged, over the lattice's `cell_side`."""
    max_track_fraction: float | None = None
    """The part of the readings' variance that the error bars take for errors along a track, if limited."""
    crossover_fraction: float = 0.0
    """As estimated by `Cells.estimate_crossover_fraction`. At 0 it does not bound errors along a track."""
    is_sum_exact: bool = True
    """If false, the sum is projected, and the noise is raised to cover the error that remains."""

    @property
    def value_offset(self) -> float:
        return self.offset

    @property
    def basis_key(self) -> Hashable:
        return self.lattice, self.tiles.tobytes(), self.levels, self.region

    def build_region_basis(self) -> MultiscaleBasis:
        centre_reading = Observations(np.mean(np.array(self.region), axis=1)[None], np.zeros(1))
        return self.build_dictionary(self.compute_local_statistics(centre_reading)).basis

    def get_layout_settings(self) -> dict[str, Any]:
        return {"width": self.lattice.width, "angle": self.lattice.angle, "levels": self.levels}

    def get_outlier_values(self) -> list[float]:
        return [entry[-1] for entry in self.wild]

    def get_doubtful_peaks(self) -> tuple[BoxEntry, ...]:
        heights = np.abs([entry[-1] - self.offset for entry in self.peaks])
        is_graded = len(heights) >= _MIN_GRADED_CELL_COUNT and heights.min() < _MAX_FOOT_RATIO * heights.max()
        return () if is_graded else self.peaks

    def get_outlier_rows(self, readings: Observations) -> Indices:
        return np.flatnonzero(find_points_in_boxes(readings.points, self.wild))

    def prepare_cells(self, cells: Cells) -> Cells:
        """Return `cells` without the outliers and peaks, merged to the lattice's `cell_side`."""
        entries = self.wild + self.peaks
        rows, entry_indices = match_boxes(cells.points, entries)
        values, entry_values = cells.values[rows], np.array([entry[-1] for entry in entries])[entry_indices]
        # The centroid of other readings may lie in the box of a withdrawn outlier.
        excluded_rows = rows[np.abs(values - entry_values) <= np.abs(values - self.offset)]
        return cells.select_rows(np.delete(np.arange(len(cells.values)), excluded_rows)).merge_to_side(
            self.cell_side_ratio * self.lattice.cell_side
        )

    def extend_to_cells(self, cells: Cells) -> Self:
        boxes = (
            np.array([list(product(*self.region))])
            if self.region
            else self.prepare_cells(cells).points[:, None]
        )
        return structs.replace(self, tiles=self.lattice.find_tiles_near(boxes))

    def bin_cells(self, cells: Cells, offset: float) -> BinnedReadings:
        """Return each of the prepared `cells` as one reading, minus `offset`."""
        return self.prepare_cells(cells).to_binned_readings(
            offset, self.weighting, self.within_variance, self.has_independent_errors
        )

    def compute_cell_statistics(self, cells: Cells) -> list[Array]:
        """Return the lattice's sums. For few cells that are the whole swarm's, a table of them follows."""
        binned = self.bin_cells(cells, self.offset)
        sums = self.lattice.compute_binned_statistics(self.tiles, binned, self.offset).pack()
        # The table is not additive, and an exploration's later sums must give the same bases.
        return sums + pack_cells(binned) if cells.fractions is None and self.region is None else sums

    def compute_lattice_statistics(self, readings: Observations) -> LatticeStatistics:
        """Return the lattice statistics of `readings`, without the outliers."""
        inliers = readings.select_rows(~find_points_in_boxes(readings.points, self.wild + self.peaks))
        return self.lattice.compute_statistics(self.tiles, inliers, self.offset, self.weighting)

    def compute_local_statistics(self, readings: Observations) -> list[Array]:
        return self.compute_lattice_statistics(readings).pack()

    def compute_total_statistics(self, partitions: Sequence[Observations]) -> list[Array]:
        return reduce(
            lambda a, b: list(map(np.add, a, b, strict=True)), map(self.compute_local_statistics, partitions)
        )

    def split_cell_table(self, global_sum: list[Array]) -> tuple[list[Array], Array | None]:
        return split_cell_table(global_sum)

    def build_dictionary(self, global_sum: list[Array]) -> Dictionary:
        """Return the dictionary of `global_sum`."""
        region = None if self.region is None else np.array(self.region)
        sums, cell_table = split_cell_table(global_sum)
        statistics = self._build_empty_statistics().unpack(sums)
        if not self.is_sum_exact:
            statistics = project_lattice_statistics(statistics)
        return Dictionary(statistics, self.levels, self.constant, region, cell_table)

    def build_predictor(self, global_sum: list[Array]) -> MultiscalePredictor:
        return MultiscalePredictor(self, global_sum, self.build_dictionary(global_sum))

    def get_entry_coordinates(self) -> tuple[Indices, Indices]:
        axis_count = self.lattice.axis_count
        midpoints = 2 * TILE_SIDE * self.tiles[:, None] + enumerate_box(2 * TILE_SIDE, axis_count)
        return midpoints.reshape(-1, axis_count), self._build_empty_statistics().get_nodes()

    def to_upper_triangle(self, values: Array) -> Array:
        template = self._build_empty_statistics()
        gram = replace(template, h=values.reshape(template.h.shape)).build_sparse_gram()
        return DenseGram(gram.toarray()).get_values()

    def from_upper_triangle(self, triangle: Array) -> Array:
        return self._build_empty_statistics().extract_midpoint_values(triangle)

    def _build_empty_statistics(self) -> LatticeStatistics:
        """Return the statistics of no readings, as a layout template for unpacking."""
        return self.compute_lattice_statistics(
            Observations(np.empty((0, self.lattice.axis_count)), np.empty(0))
        )


def compute_cell_noise_variance(noise_std: float, cell_statistics: CellStatistics) -> float:
    """Return the noise variance of a cell's mean, given the `noise_std` of one reading."""
    return max(
        noise_std**2 - cell_statistics.within_cell_variance, noise_std**2 * cell_statistics.mean_inverse_count
    )


class MultiscalePredictor(MapPredictor):
    """The predictor of a `LevelModel`."""

    model: LevelModel
    basis: MultiscaleBasis

    def __init__(self, model: LevelModel, global_sum: list[Array], dictionary: Dictionary) -> None:
        self.model, self.global_sum, self._dictionary = model, global_sum, dictionary
        self.basis, self.statistics = dictionary.basis, dictionary.statistics
        self.width = model.lattice.coordinate_widths
        self.noise_std = compute_cell_noise_variance(model.noise_std, dictionary.cell_statistics) ** 0.5
        self.offset = dictionary.mean
        self._prior_variances = np.array(model.variances) / BOUND_TO_PRIOR_RATIO
        level_bounds = [model.max_variance] * model.levels if model.max_variance else model.variances
        self.max_variances = np.array(level_bounds)[self.basis.level_indices]
        self.initial_gamma = self._prior_variances[self.basis.level_indices]
        if not model.is_sum_exact:
            self.noise_std = cover_sum_error(self.statistics, self.max_variances, self.noise_std)

    def get_reading_noise(self, posterior: Posterior) -> float:
        return self.model.noise_std

    def get_finest_centres(self) -> Array:
        return self.basis.centres[self.basis.level_indices == 0]

    def get_resolution(self, lengths: Array) -> Array:
        """Return the finest level's width, or more if the bases cover little of the area of `lengths`."""
        oversampling = np.prod(lengths / self.width[:2]) / (_POINTS_PER_BASIS * self.basis.size)
        return np.asarray(self.width[:2] * max(oversampling, 1.0) ** 0.5)

    def find_outlier_positions(self, points: Array) -> NDArray[np.bool_]:
        return find_remote_points(points)  # the bases cover even these

    def to_settings(
        self, posterior: Posterior, grid: Sequence[int] | None, region: ArrayLike | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        model, lattice = self.model, self.model.lattice
        basis: dict[str, Any] = {
            "width": list(lattice.width),
            "levels": model.levels,
            "constant": model.constant,
        }
        if lattice.angle:
            basis["angle"] = lattice.angle
        if grid:
            corners = np.add(lattice.origin, np.outer([0, 1], np.subtract(grid, 1) * lattice.step))
            basis |= {
                "grid": list(grid),
                "region": np.array(corners.T if region is None else region).tolist(),
            }
        estimator: dict[str, Any] = {
            "noise_std": model.noise_std,
            "max_variance": model.max_variance or list(model.variances),
        }
        if model.wild:
            estimator["wild"] = list(map(list, model.wild))
        return basis, estimator

    def compute_cell_statistics(self, cells: Cells) -> Statistics:
        """Return the contribution of `cells` to `statistics`."""
        binned = self.model.bin_cells(cells, self.offset)
        return Statistics.from_data(self.basis.design(binned.points), binned.values, binned.weights)

    def solve_weights(self, posterior: Posterior) -> Array:
        return solve_active_weights(self.statistics, posterior)

    def transfer_posterior(self, posterior: Posterior, source: MapPredictor) -> Posterior:
        """Reindex `posterior` from the basis of `source`, which can differ through the sum's last digits."""
        assert isinstance(source, MultiscalePredictor)
        return posterior.reindex(source.basis.find_basis_indices(self.basis))

    def compute_prior_ratios(self, posterior: Posterior, min_snr: float, max_snr: float) -> Array:
        signal_variance = self._prior_variances.sum() * self.model.lattice.squared_basis_sum
        ratios: Array = (
            self._prior_variances
            / signal_variance
            * np.clip(signal_variance / self.noise_std**2, min_snr, max_snr)
        )
        return ratios[self.basis.level_indices]

    def _predict_mean(self, posterior: Posterior, points: Array) -> Array:
        surface = self.offset + self.basis.evaluate_surface(posterior.weights, points)
        if not (anchor_values := [anchor[-1] for anchor in self.model.anchors]):
            return surface
        # A correction on a sloping surface could otherwise pass the reading that it stands for.
        limits = np.minimum(surface, min(anchor_values)), np.maximum(surface, max(anchor_values))
        return np.asarray(np.clip(surface + self._interpolate_anchors(posterior, points)[0], *limits))

    def _interpolate_anchors(self, posterior: Posterior, points: Array) -> tuple[Array, Array, Array]:
        """Return `interpolate_residuals` at `points` for the model's anchors, of which it has some."""
        table, to_coordinates = np.array(self.model.anchors), self.model.lattice.to_lattice_coordinates
        positions, radii, values = table[:, :-2], table[:, -2], table[:, -1]
        residuals = values - self.offset - self.basis.evaluate_surface(posterior.weights, positions)
        return interpolate_residuals(to_coordinates(positions), radii, residuals, to_coordinates(points))

    def predict_calibrated_variance(self, posterior: Posterior, points: ArrayLike) -> Array:
        """Return the expected squared error of the map, under the prior that the evidence alone selects."""
        positions, full_fit = self._validate_points(points), self._calibrated_variance
        variances = full_fit.compute_calibrated_variance(positions)[None]
        return np.asarray(self._add_map_errors(posterior, positions, full_fit, variances, [0.0])[0])

    def _predict_variances(self, posterior: Posterior, points: Array) -> tuple[Array, Array]:
        model, full_fit = self.model, self._predictive_variance
        variances = full_fit.compute_variances(
            points, model.privacy_variance, model.max_track_fraction, model.crossover_fraction
        )
        reading_variance, field_variance = self._add_map_errors(
            posterior, points, full_fit, np.array(variances), [model.within_variance, 0.0]
        )
        return reading_variance, field_variance

    def _add_map_errors(
        self,
        posterior: Posterior,
        points: Array,
        full_fit: PredictiveVariance,
        variances: Array,
        station_noise_variances: list[float],
    ) -> Array:
        """Return the rows of `variances`, which are about `full_fit`, as variances about the map.

        At a station, each row is at most the variance of its mean plus that row's `station_noise_variances`.
        """
        # The squared difference between the sparse map and the unpruned one.
        variances = variances + self.basis.evaluate_surface(posterior.weights - full_fit.weights, points) ** 2
        if self.model.anchors:
            _, correction_variance, determined_fractions = self._interpolate_anchors(posterior, points)
            variances += correction_variance
            if mean_variance := self.model.station_variance:
                station_variances = mean_variance + np.array(station_noise_variances)[:, None]
                variances += determined_fractions * np.minimum(station_variances - variances, 0)
        return variances

    @cached_property
    def _predictive_variance(self) -> PredictiveVariance:
        return self._build_predictive_variance(self._prior_variances)

    @cached_property
    def _calibrated_variance(self) -> PredictiveVariance:
        prior = fit_prior(self._dictionary, self.noise_std**2, hyperprior_std=WEAK_HYPERPRIOR_STD)
        return self._build_predictive_variance(prior.variances)

    def _build_predictive_variance(self, prior_variances: Array) -> PredictiveVariance:
        return retry_with_larger_noise(
            lambda std: PredictiveVariance(self._dictionary, prior_variances / std**2, std**2), self.noise_std
        )
