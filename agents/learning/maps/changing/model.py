"""The model and the predictor of a changing map, whose global sum is the table of the swarm's cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
lazy from scipy.spatial import KDTree

from ...fmlm.pruning import search_by_pruning, solve_active_weights
from ...linalg.cholesky import DenseCholesky
from ...linalg.gram import Array, Indices
from ...linalg.patch_fit import SparseDesignGram, plan_patches
from ...linalg.patches import partition_points, select_context
from ...posterior import Posterior
from ...statistics import Statistics, validate_array
from ..binning import EQUAL_WEIGHTING, Observations, Weighting
from ..boxes import BoxEntry, find_points_in_boxes
from ..cells import Cells
from ..lattice import Lattice
from ..lattice_index import NodeIndex
from ..model import MapModel, MapPredictor, find_remote_points
from ..multiscale import BOUND_TO_PRIOR_RATIO
from .products import CONSTANT, Product, ProductBasis, compute_covariance, compute_prior_variance

MIN_SNR = 0.04
"""The γ·D_nn/σ² that a basis needs. Weaker ones are half of all, and would change the error by under 1%."""
_CHUNK_POINT_COUNT = 250  # per product of covariances, so that it fits in the cache
_DESIGN_CHUNK_POINT_COUNT = 5000  # whose rows of Φ take about 30 MB
_PATCH_SIZE = 500  # cells, with as many of context, on which the error bars nearby are conditioned
_CACHED_PATCH_COUNT = 8  # of 8 MB each: about all that a map of one time needs


class ChangingModel(MapModel, frozen=True):
    """Products of spatial and temporal levels, fitted to cells whose last coordinate is the time."""

    pools_readings: ClassVar[bool] = True
    fits_prior: ClassVar[bool] = True

    lattice: Lattice
    """The finest spatial level."""
    start_time: float
    latest_time: float
    """That of the last reading, to which a prediction defaults."""
    time_step: float
    """Of the finest temporal level."""
    products: tuple[Product, ...] = ()
    offset: float = 0.0
    nugget: float = 1.0
    noise_factor: float = 0.0
    """With `nugget`, a cell's noise, as in `Spectrum`."""
    noise_std: float = 1.0
    max_variance: float | None = None
    floor: float | None = None
    wild: tuple[BoxEntry, ...] = ()
    """The outliers, as in `LevelModel`. Their boxes have the time as their last axis."""
    rounding: float = 0.0
    weighting: ClassVar[Weighting] = EQUAL_WEIGHTING  # the table has each cell's own weight

    @property
    def time_range(self) -> tuple[float, float]:
        return self.start_time, self.latest_time

    def to_coordinates(self, points: Array) -> Array:
        """Return `points`, whose last column is the time, in finest steps."""
        times = (points[:, -1] - self.latest_time) / self.time_step
        return np.column_stack([self.lattice.to_lattice_coordinates(points[:, :-1]), times])

    def get_layout_settings(self) -> dict[str, Any]:
        return {"width": self.lattice.width, "angle": self.lattice.angle}

    def get_outlier_values(self) -> list[float]:
        return [entry[-1] for entry in self.wild]

    def get_outlier_rows(self, readings: Observations) -> Indices:
        return np.flatnonzero(find_points_in_boxes(readings.with_time_axis().points, self.wild))

    def prepare_cells(self, cells: Cells) -> Cells:
        """Return `cells` without the outliers."""
        return cells.select_rows(~find_points_in_boxes(cells.points, self.wild))

    def compute_cell_statistics(self, cells: Cells) -> list[Array]:
        """Return one flat table of each cell's position, time, value and noise precision."""
        cells = self.prepare_cells(cells)
        precisions = 1 / (self.nugget + self.noise_factor * compute_known_variances(cells))
        if cells.fractions is not None:
            precisions *= cells.fractions
        return [np.column_stack([cells.points, cells.values, precisions]).ravel()]

    def split_cell_table(self, global_sum: list[Array]) -> tuple[list[Array], Array | None]:
        return [], global_sum[0]

    def build_predictor(self, global_sum: list[Array]) -> ChangingPredictor:
        return ChangingPredictor(self, global_sum)


def compute_known_variances(cells: Cells) -> Array:
    """Return the noise variance of each cell's mean, up to a factor, from its count and any std."""
    return np.asarray((cells.get_reported_variances() if cells.weighting else 1) / cells.counts)


@dataclass(frozen=True, eq=False)
class SpaceTimeBasis:
    """The `products` of `model`, at points in the map's own coordinates."""

    model: ChangingModel
    products: ProductBasis
    middle: Array
    """The centre, in finest steps, that stands for the bases that are constant in space."""

    @property
    def size(self) -> int:
        return sum(map(len, self.products.nodes))

    @property
    def centres(self) -> Array:
        return self.model.lattice.from_lattice_coordinates(self.products.compute_centres(self.middle))

    def design(self, points: ArrayLike, indices: ArrayLike | None = None) -> Array:
        """Return Φ at `points`, whose last column is the time, in the columns `indices` if given."""
        design = self.build_sparse_design(np.asarray(points, dtype=np.float64))
        return np.asarray((design if indices is None else design[:, np.asarray(indices, np.intp)]).toarray())

    def build_sparse_design(self, points: Array) -> sparse.csr_array:
        """Return Φ at `points`, whose last column is the time."""
        chunks = np.array_split(points, 1 + len(points) // _DESIGN_CHUNK_POINT_COUNT)
        return sparse.vstack(
            [self.products.build_design(self.model.to_coordinates(chunk)) for chunk in chunks]
        )


class ChangingPredictor(MapPredictor):
    """The predictor of a `ChangingModel`. A point without a last column for the time is at the latest."""

    model: ChangingModel
    basis: SpaceTimeBasis

    def __init__(self, model: ChangingModel, global_sum: list[Array]) -> None:
        self.model, self.global_sum, self.offset = model, global_sum, model.offset
        self._table = global_sum[0].reshape(-1, model.lattice.axis_count + 3)
        self._coordinates, precisions = model.to_coordinates(self._table[:, :-2]), self._table[:, -1]
        products = ProductBasis.from_cells(model.products, self._coordinates, precisions, MIN_SNR)
        self.basis = SpaceTimeBasis(model, products, np.median(self._coordinates[:, :-1], axis=0))
        self.width, self.noise_std = model.lattice.coordinate_widths, float(np.median(precisions) ** -0.5)
        self.initial_gamma = products.prior_variances
        self.max_variances = (
            np.full(self.basis.size, model.max_variance)
            if model.max_variance
            else BOUND_TO_PRIOR_RATIO * self.initial_gamma
        )
        self._factorize_patch = lru_cache(_CACHED_PATCH_COUNT)(self._compute_patch_factor)

    @cached_property
    def statistics(self) -> Statistics:  # type: ignore[override]  # a stored map predicts without them
        return self._build_statistics(self._table)

    def compute_cell_statistics(self, cells: Cells) -> Statistics:
        """Return the contribution of `cells` to `statistics`."""
        return self._build_statistics(self.model.compute_cell_statistics(cells)[0].reshape(self._table.shape))

    def get_reading_noise(self, posterior: Posterior) -> float:
        return self.model.noise_std

    def get_finest_centres(self) -> Array:
        """Return the distinct positions of the cells, since the evidence may prune any fine level whole."""
        rows = np.unique(NodeIndex(np.rint(self._coordinates[:, :-1])).inverse, return_index=True)[1]
        return self._table[rows, :-3]

    def get_resolution(self, lengths: Array) -> Array:
        levels = [
            product.spatial_level for product in self.model.products if product.spatial_level != CONSTANT
        ]
        return np.asarray(self.width[:2] * 2.0 ** min(levels, default=0))

    def find_outlier_positions(self, points: Array) -> NDArray[np.bool_]:
        return find_remote_points(points)

    def to_settings(
        self, posterior: Posterior, grid: Sequence[int] | None, region: ArrayLike | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        lattice = self.model.lattice
        basis = {"width": list(lattice.width)} | ({"angle": lattice.angle} if lattice.angle else {})
        return basis, {"max_variance": self.model.max_variance or "auto"}

    def solve_weights(self, posterior: Posterior) -> Array:
        return solve_active_weights(self.statistics, posterior)

    def transfer_posterior(self, posterior: Posterior, source: MapPredictor) -> Posterior:
        assert isinstance(source, ChangingPredictor)
        return posterior.reindex(source.basis.products.find_basis_indices(self.basis.products))

    def _build_statistics(self, table: Array) -> Statistics:
        """Return the statistics of the cells in `table`, each weighted to have the noise `noise_std`."""
        scales = self.noise_std * np.sqrt(table[:, -1])
        design, values = self.basis.build_sparse_design(table[:, :-2]), scales * (table[:, -2] - self.offset)
        design.data *= np.repeat(scales, np.diff(design.indptr))
        gram = SparseDesignGram(design, values, plan_patches(self._coordinates))
        return Statistics(gram, design.T @ values, float(values @ values), len(values), search_by_pruning)

    def _validate_points(self, points: ArrayLike) -> Array:
        positions = validate_array("points", points, 2)
        if positions.shape[1] == len(self.width) + 1:
            return positions
        return np.insert(super()._validate_points(positions), len(self.width), self.model.latest_time, axis=1)

    def _predict_mean(self, posterior: Posterior, points: Array) -> Array:
        chunks = np.array_split(points, 1 + len(points) // _DESIGN_CHUNK_POINT_COUNT)
        return self.offset + np.concatenate(
            [self.basis.build_sparse_design(chunk) @ posterior.weights for chunk in chunks]
        )

    def _predict_variances(self, posterior: Posterior, points: Array) -> tuple[Array, Array]:
        """Return the variances under the unpruned prior, given the patch of each point's nearest cell."""
        coordinates, products = self.model.to_coordinates(points), self.model.products
        variances = compute_prior_variance(products, coordinates)
        tree, patch_indices = self._patch_index
        point_patches = patch_indices[tree.query(coordinates.clip(tree.mins, tree.maxes))[1]]
        for patch in np.unique(point_patches).tolist():
            cell_coordinates, factor = self._factorize_patch(patch)
            rows = np.flatnonzero(point_patches == patch)
            for chunk in np.array_split(rows, 1 + len(rows) // _CHUNK_POINT_COUNT):
                covariance = compute_covariance(products, coordinates[chunk], cell_coordinates)
                whitened = factor.solve_lower_in_place(covariance.T)
                variances[chunk] -= np.vecdot(whitened, whitened, axis=0)
        variances = variances.clip(min=0)
        return variances + self.model.noise_std**2, variances

    @cached_property
    def _patch_index(self) -> tuple[KDTree, Indices]:
        """A search tree of the cells, and the patch of each. Two patches are each other's whole context."""
        patch_indices = np.zeros(len(self._coordinates), np.intp)
        parts = partition_points(self._coordinates, _PATCH_SIZE)
        for index, rows in enumerate(parts if len(parts) > 2 else ()):
            patch_indices[rows] = index
        return KDTree(self._coordinates), patch_indices

    def _compute_patch_factor(self, patch: int) -> tuple[Array, DenseCholesky]:
        """Return the coordinates of the cells of `patch` and its context, and their covariance's factor."""
        is_member = self._patch_index[1] == patch
        members = np.flatnonzero(is_member)
        rows = np.append(
            members, select_context(self._coordinates, members, np.flatnonzero(~is_member), _PATCH_SIZE)
        )
        coordinates = self._coordinates[rows]
        chunks = np.array_split(coordinates, 1 + len(rows) // _CHUNK_POINT_COUNT)
        covariance = np.vstack(
            [compute_covariance(self.model.products, chunk, coordinates) for chunk in chunks]
        )
        covariance.ravel()[:: len(rows) + 1] += 1 / self._table[rows, -1]
        return coordinates, DenseCholesky(covariance)
