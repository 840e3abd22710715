"""Kriging from each point's nearest neighbours: a cheap stand-in for the map, in any number of dimensions.

It gives what the lattice cannot: a likelihood that is smooth in the anisotropy and in the noise of each
point, and leave-one-out residuals. The covariance at the scaled distance r is

    variance · exp(−r) · (1 + βr + β²r²/3),    0 < β < 1,

a positive mixture of the Matérn kernels with ν = 1/2, 3/2 and 5/2. The likelihood conditions each point on
its nearest predecessors in a random order (Vecchia, 1988), and is maximised by Fisher scoring.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..linalg.gram import Array, Indices
from .neighbours import find_nearest_rows

NEIGHBOUR_COUNT = 12  # about two rings around a point in a plane
MAX_TERM_COUNT = 1000  # in the likelihood, which then determines a ratio of two ranges to about 5%
RESIDUAL_DOF = 4.0  # of the residuals' Student distribution, so that a few rough areas do not decide the fit
GAUSSIAN_DOF = 1e6  # at which that distribution is normal
ANISOTROPY_STD, ANISOTROPY_DOF = 0.3, 4.0
"""The prior of the horizontal anisotropy's logarithm. It keeps small surveys nearly isotropic, and its
heavy tail lets the axes be in different units."""
MIN_ANISOTROPY_CHI_SQUARE = 12.0
"""The Wald statistic below which a fit is isotropic. Its false-positive rate is 1 in 400."""
_PRIOR_STD = 3.0  # of every other parameter's logarithm: it only keeps undetermined ones finite
_NUGGET_PRIOR_STD = 6.0  # the noise may be anywhere from the field's variance down to rounding errors
_MIN_NUGGET_RATIO = 1e-11  # of the variance, for a well-conditioned solve
_MAX_STEP_LENGTH, _MAX_ITERATION_COUNT, _GAIN_TOLERANCE = 2.5, 30, 0.1
_TIE_BREAKING_JITTER = 1e-9
"""Relative to the survey's size. Without it, rounding errors select among a grid's equidistant neighbours."""
_CHUNK_POINT_COUNT = 2000  # so that the neighbours' covariances fit in the cache
_VARIANCE, _NUGGET, _NOISE_FACTOR, _SMOOTHNESS, _METRIC = 0, 1, 2, 3, slice(4, None)  # parameter indices
_STRAIN = slice(5, 7)  # the horizontal anisotropy, within `_METRIC`


class Samples(NamedTuple):
    """Values at points, with any noise that is known up to a common factor."""

    points: Array
    values: Array
    noise_variances: Array
    """Zeros if nothing is known of the noise."""

    def select_rows(self, rows: Indices) -> Samples:
        """Return the samples selected by `rows`."""
        return Samples(self.points[rows], self.values[rows], self.noise_variances[rows])


class KrigingModel(NamedTuple):
    """A stationary Gaussian process. A sample's noise is `nugget` + `noise_factor` · its known variance."""

    mean: float
    variance: float
    nugget: float
    noise_factor: float
    smoothness: float
    """β."""
    transform: Array
    """The matrix that maps a row of coordinates to one in which the kernel has range 1 in all directions."""
    objective: float = 0.0
    """The log likelihood of the fit, minus the prior's penalty."""
    mean_square_score: float = 1.0
    """Of the fit's standardized residuals. It is 1 to 2, unless the fit has discounted some large ones."""

    def compute_covariance(self, distances: Array) -> Array:
        """Return the field's covariance at the scaled `distances`."""
        scaled = self.smoothness * distances
        return np.asarray(self.variance * np.exp(-distances) * (1 + scaled * (1 + scaled / 3)))

    def compute_noise(self, noise_variances: Array) -> Array:
        """Return the total noise variance of samples with the known `noise_variances`."""
        return max(self.nugget, _MIN_NUGGET_RATIO * self.variance) + self.noise_factor * noise_variances

    def find_neighbours(self, sources: Array, points: Array, count: int) -> Indices:
        """Return the indices of the `count` nearest `sources` for each of `points`, nearest first."""
        return find_nearest_rows(
            (sources - sources[0]) @ self.transform, (points - sources[0]) @ self.transform, count
        )

    def predict(
        self, samples: Samples, points: Array, neighbours: Indices | None = None
    ) -> tuple[Array, Array]:
        """Return the mean and the variance of the field at `points`, which excludes a sample's noise.

        `neighbours` has the rows of `samples` to use for each point, by default the nearest.
        """
        if neighbours is None:
            neighbours = self.find_neighbours(samples.points, points, NEIGHBOUR_COUNT)
        means, variances = np.empty((2, len(points)))
        noise, diagonal = self.compute_noise(samples.noise_variances), np.arange(neighbours.shape[1])
        for offset in range(0, len(points), _CHUNK_POINT_COUNT):
            chunk = slice(offset, offset + _CHUNK_POINT_COUNT)
            rows = neighbours[chunk]
            offsets = np.moveaxis((samples.points[rows] - points[chunk, None]) @ self.transform, -1, 0)
            covariances = self.compute_covariance(
                np.sqrt(np.asarray(sum((x[:, None] - x[..., None]) ** 2 for x in offsets)))
            )
            covariances[:, diagonal, diagonal] += noise[rows]
            targets = self.compute_covariance(np.linalg.norm(offsets, axis=0))
            weights = np.linalg.solve(covariances, targets[..., None])[..., 0]
            means[chunk] = self.mean + np.vecdot(weights, samples.values[rows] - self.mean)
            variances[chunk] = self.variance - np.vecdot(weights, targets)
        return means, variances.clip(min=0)


def fit_kriging(
    samples: Samples,
    units: Array | None = None,
    initial_model: KrigingModel | None = None,
    dof: float = RESIDUAL_DOF,
) -> KrigingModel:
    """Return the model of greatest penalized likelihood for at least two `samples` with different values.

    `units` are lengths along the axes that are equivalent under the prior, by default all equal.
    `initial_model` is an earlier result for the same `units` and similar samples.
    `dof` is that of the residuals' Student distribution.
    """
    likelihood = _Likelihood(samples, np.ones(samples.points.shape[1]) if units is None else units, dof)
    parameters = likelihood.get_parameters(initial_model)
    for _ in range(2):
        likelihood.select_neighbours(parameters)
        previous_metric = parameters[_METRIC]
        parameters, evaluation = likelihood.maximize(parameters)
        # Distances that have changed by less than this select nearly the same neighbours.
        if np.abs(parameters[_METRIC] - previous_metric)[1:].max(initial=0) < 0.5:
            break
    # Positive-part James–Stein shrinkage, since a spurious anisotropy costs more than a slight one gains.
    if len(strain := parameters[_STRAIN]):
        chi_square = strain @ np.linalg.solve(np.linalg.inv(evaluation.information)[_STRAIN, _STRAIN], strain)
        strain *= 1 - MIN_ANISOTROPY_CHI_SQUARE / max(chi_square, MIN_ANISOTROPY_CHI_SQUARE)
    return likelihood.build_model(parameters)._replace(
        objective=evaluation.objective, mean_square_score=evaluation.mean_square_score
    )


class _Evaluation(NamedTuple):
    """The penalized log likelihood at some parameters, its gradient, and the Fisher information."""

    objective: float
    gradient: Array
    information: Array
    mean_square_score: float


class _Likelihood:
    """The penalized likelihood of standardized samples.

    The parameters are the logarithms of the variance, the nugget and the noise factor, the logit of β, and
    the coordinates of the transform's matrix logarithm in `_generators`.
    """

    def __init__(self, samples: Samples, units: Array, dof: float) -> None:
        self._dof = dof
        points, values, noise_variances = samples.select_rows(
            np.random.default_rng(0).permutation(len(samples.values))
        )
        weights = 1 / (1 + noise_variances / np.var(values))
        self._mean = float(np.average(values, weights=weights))
        self._variance = float(np.average((values - self._mean) ** 2, weights=weights))
        self._values = (values - self._mean) / self._variance**0.5
        self._noise_variances = noise_variances / self._variance
        points = (points - np.median(points, axis=0)) / units
        # Most points are within a few of this length of the median, however far the others are.
        length = float(np.median(np.linalg.norm(points, axis=1))) or float(np.abs(points).max()) or 1.0
        self._points, self._units = points / length, units * length
        # Equal values fit any anisotropy that separates them from the few others.
        self._is_isotropic = bool(np.mean(values == np.median(values)) > 0.5)
        self._generators = _build_generators(len(units))
        self._prior_mean = np.zeros(4 + len(self._generators))
        self._prior_mean[_NUGGET], self._prior_mean[_METRIC.start] = -3.0, 1.0
        self._prior_precision = np.full(len(self._prior_mean), _PRIOR_STD**-2)
        self._prior_precision[[_NUGGET, _NOISE_FACTOR]] = _NUGGET_PRIOR_STD**-2, 1.0

    def get_parameters(self, model: KrigingModel | None) -> Array:
        """Return the parameters of `model`, or the prior's mean for None."""
        if model is None:
            return self._prior_mean.copy()
        eigenvalues, eigenvectors = np.linalg.eigh(self._units[:, None] * model.transform)
        logarithm = eigenvectors * np.log(eigenvalues) @ eigenvectors.T
        generators = self._generators.reshape(len(self._generators), -1)
        ratios = model.variance / self._variance, model.nugget / self._variance, model.noise_factor
        return np.append(
            np.log([*ratios, model.smoothness / (1 - model.smoothness)]),
            np.linalg.lstsq(generators.T, logarithm.ravel())[0],
        )

    def build_model(self, parameters: Array) -> KrigingModel:
        """Return the model of `parameters`, in the samples' own units."""
        model = self._build_standard_model(parameters)
        return model._replace(
            mean=self._mean,
            variance=model.variance * self._variance,
            nugget=model.nugget * self._variance,
            transform=model.transform / self._units[:, None],
        )

    def select_neighbours(self, parameters: Array) -> None:
        """Select the likelihood's terms, each a point and its nearest predecessors under `parameters`."""
        jitter = _TIE_BREAKING_JITTER * np.random.default_rng(0).random(self._points.shape)
        points, point_count = (self._points + jitter) @ self._build_transform(parameters), len(self._points)
        # Early points have distant predecessors, so all scales need terms, and late ones need the most.
        targets = np.unique(np.geomspace(1, point_count - 1, MAX_TERM_COUNT // 4).astype(np.intp))
        targets = np.union1d(
            targets, np.linspace(1, point_count - 1, MAX_TERM_COUNT - len(targets)).astype(np.intp)
        )
        count, blocks = min(NEIGHBOUR_COUNT, point_count - 1), []
        ends = np.minimum(2 ** np.ceil(np.log2(np.maximum(targets + 1, 3 * count))), point_count).astype(
            np.intp
        )
        for end in np.unique(ends).tolist():
            block = targets[ends == end, None]
            # At least half of the points before `end` are predecessors, or else all are queried.
            candidates = find_nearest_rows(
                points[:end], points[block[:, 0]], end if end <= 6 * count else 3 * count
            )
            order = np.argsort(candidates >= block, axis=1, kind="stable")[:, :count]
            blocks.append(np.hstack([np.take_along_axis(candidates, order, axis=1), block]))
        # The terms are on the last axis of every array, and each pair of a term's points is stored once.
        rows = np.vstack(blocks).T
        self._term_values, self._term_noise_variances = self._values[rows], self._noise_variances[rows]
        self._is_unused = rows[:-1] >= rows[-1]
        self._pairs = first, second = np.triu_indices(len(rows), 1)
        self._pair_indices = np.zeros((len(rows), len(rows)), np.intp)
        self._pair_indices[first, second] = self._pair_indices[second, first] = np.arange(len(first))
        coordinates = self._points.T[:, rows]
        differences = coordinates[:, first] - coordinates[:, second]
        self._axis_pairs = np.triu_indices(len(differences))
        self._products = np.array(
            [(1 + (a != b)) * differences[a] * differences[b] for a, b in zip(*self._axis_pairs, strict=True)]
        )

    def maximize(self, parameters: Array) -> tuple[Array, _Evaluation]:
        """Return the maximiser from `parameters` on, and its evaluation."""
        evaluation, damping = self._evaluate(parameters), 0.0
        for _ in range(_MAX_ITERATION_COUNT):
            objective, gradient, information, _ = evaluation
            while True:
                step = np.linalg.solve(information + damping * np.eye(len(gradient)), gradient)
                if np.abs(step).max() <= _MAX_STEP_LENGTH:
                    break
                damping = 2 * damping + 0.1
            if step @ gradient < 2 * _GAIN_TOLERANCE:
                break
            trial = self._evaluate(parameters + step)
            if trial.objective > objective:
                parameters, evaluation, damping = parameters + step, trial, damping / 8
            else:
                damping = max(4 * damping, float(step @ gradient / (step @ step)))
        return parameters, evaluation

    def _evaluate(self, parameters: Array) -> _Evaluation:
        """Return the evaluation at `parameters`.

        With u = (−kriging weights, 1), a term's residual is e = uᵀy and its variance v = uᵀKu. So
        dv = uᵀ dK u, and de = −(K⁻¹y)ᵀ dK u over the neighbours.
        """
        model, (first, second) = self._build_standard_model(parameters), self._pairs
        metric, metric_jacobian = self._differentiate_metric(parameters)
        distances = np.sqrt(np.maximum(np.tensordot(metric, self._products, 1), 1e-200))
        decay, beta = model.variance * np.exp(-distances), model.smoothness
        scaled = beta * distances
        field = decay * (1 + scaled * (1 + scaled / 3))
        known_noise = model.noise_factor * self._term_noise_variances
        noise, values = model.compute_noise(self._term_noise_variances), self._term_values
        covariances, diagonal = field[self._pair_indices[:-1, :-1]], np.arange(len(values) - 1)
        covariances[diagonal, diagonal] = model.variance + np.where(self._is_unused, 1e30, noise[:-1])
        targets = field[self._pair_indices[-1, :-1]]
        # The rows are u, and K⁻¹y with a zero for the point itself.
        vectors = np.zeros((2, *values.shape))
        vectors[:, :-1] = np.linalg.solve(covariances.T, np.array([targets, values[:-1]]).T).T
        u = vectors[0] = np.vstack([-vectors[0, :-1], np.ones(values.shape[1])])
        residuals = (u * values).sum(axis=0)
        variances = np.maximum(model.variance + (u[:-1] * targets).sum(axis=0), 0) + noise[-1]

        # For each parameter, both of `vectors` times dK u: the sum over K's pairs and over its diagonal.
        pair_weights = vectors[:, first] * u[second] + vectors[:, second] * u[first]
        diagonal_weights = vectors * u
        contract_pairs = partial(np.einsum, "...kn,wkn->...wn")
        # The kernel's derivative by the squared distance.
        slopes = decay * (beta - 1 + scaled * (2 * beta / 3 - 1 - scaled / 3)) / (2 * distances)
        derivatives = np.array(
            [
                contract_pairs(field, pair_weights) + model.variance * diagonal_weights.sum(axis=1),
                model.nugget * diagonal_weights.sum(axis=1),
                contract_pairs(known_noise, diagonal_weights),
                (1 - beta) * contract_pairs(decay * scaled * (1 + scaled * (2 / 3)), pair_weights),
                *np.tensordot(metric_jacobian, contract_pairs(self._products, slopes * pair_weights), 1),
            ]
        )
        log_variance_slopes = derivatives[:, 0] / variances
        residual_slopes = -derivatives[:, 1] / np.sqrt(variances)

        scores, dof = residuals / np.sqrt(variances), self._dof
        weights = (dof + 1) / (dof + scores**2)
        objective = -0.5 * (np.log(variances) + (dof + 1) * np.log1p(scores**2 / dof)).sum()
        gradient = 0.5 * log_variance_slopes @ (weights * scores**2 - 1) - residual_slopes @ (
            weights * scores
        )
        information = (weights * residual_slopes) @ residual_slopes.T + (
            0.5 * dof / (dof + 3) * log_variance_slopes @ log_variance_slopes.T
        )
        penalty, precision = self._compute_penalty(parameters)
        return _Evaluation(
            float(objective) - penalty,
            gradient - precision * (parameters - self._prior_mean),
            information + np.diag(precision),
            float(np.mean(scores**2)),
        )

    def _compute_penalty(self, parameters: Array) -> tuple[float, Array]:
        """Return the negative log prior of `parameters`, and the precisions that give its gradient."""
        squares, precision = (parameters - self._prior_mean) ** 2, self._prior_precision.copy()
        precision[_STRAIN] = 0
        squared_scale = ANISOTROPY_DOF * ANISOTROPY_STD**2
        exponent = 1e12 if self._is_isotropic else ANISOTROPY_DOF + 2
        penalty = precision @ squares + exponent * np.log1p(squares[_STRAIN].sum() / squared_scale)
        precision[_STRAIN] = exponent / (squared_scale + squares[_STRAIN].sum())
        return 0.5 * float(penalty), precision

    def _build_standard_model(self, parameters: Array) -> KrigingModel:
        variance, nugget, noise_factor, odds = np.exp(parameters[: _METRIC.start]).tolist()
        return KrigingModel(
            0.0, variance, nugget, noise_factor, odds / (1 + odds), self._build_transform(parameters)
        )

    def _build_transform(self, parameters: Array) -> Array:
        """Return the transform of `parameters`, or of each row if it is a matrix."""
        logarithms = np.tensordot(parameters[..., _METRIC], self._generators, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(logarithms)
        return np.asarray(eigenvectors * np.exp(eigenvalues)[..., None, :] @ eigenvectors.mT)

    def _differentiate_metric(self, parameters: Array) -> tuple[Array, Array]:
        """Return the coefficient of each of `_products` in a squared distance, and their Jacobian.

        The Jacobian has a row of central differences for each of `parameters[_METRIC]`.
        """
        steps = 1e-6 * np.eye(len(parameters))[_METRIC]
        transforms = self._build_transform(np.vstack([parameters, parameters + steps, parameters - steps]))
        metrics = (transforms @ transforms)[:, *self._axis_pairs]
        return metrics[0], (metrics[1 : 1 + len(steps)] - metrics[1 + len(steps) :]) / 2e-6


def _build_generators(axis_count: int) -> Array:
    """Return a basis for the transform's logarithm: a common scale, two horizontal strains, and a stretch
    of each further axis. Only the first two axes share a unit, so only they are rotated.
    """
    generators = np.zeros((axis_count + (axis_count > 1), axis_count, axis_count))
    generators[0] = np.eye(axis_count)
    if axis_count > 1:
        generators[1:3, :2, :2] = [[1, 0], [0, -1]], [[0, 1], [1, 0]]
    for axis in range(2, axis_count):
        generators[axis + 1, axis, axis] = 1
    return generators
