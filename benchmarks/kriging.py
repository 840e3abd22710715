"""Central kriging, the maps' peer: constant × Matérn(½) + white noise, by marginal likelihood."""

import warnings

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

MAX_TUNING_POINT_COUNTS = {2: 2000, 3: 1000}  # by the number of axes; kriging then predicts from all
MAX_LOG_PARAMETER = 11.5  # scikit-learn's bound


def predict_with_kriging(points, values, test_points, is_anisotropic=False, nu=0.5, includes_noise=True):
    """Return scikit-learn's mean and std at `test_points`. If `is_anisotropic`, each axis has a range.

    `nu` is the Matérn kernel's smoothness. The std is a new reading's if `includes_noise`, else the field's.
    """
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    origin, scale = points.mean(axis=0), np.ptp(points, axis=0).max()
    points, test_points = (points - origin) / scale, (test_points - origin) / scale
    length_scale = np.full(points.shape[1], 0.1) if is_anisotropic else 0.1
    kernel = ConstantKernel() * Matern(length_scale, nu=nu) + WhiteKernel(0.1)
    rows = np.random.default_rng(0).permutation(len(points))[: MAX_TUNING_POINT_COUNTS[points.shape[1]]]
    with warnings.catch_warnings(action="ignore"):
        kernel = GaussianProcessRegressor(kernel, normalize_y=True).fit(points[rows], values[rows]).kernel_
    model = GaussianProcessRegressor(kernel, normalize_y=True, optimizer=None).fit(points, values)
    mean, std = model.predict(test_points, return_std=True)
    if not includes_noise:
        std = np.sqrt(np.maximum(std**2 - kernel.k2.noise_level * values.var(), 1e-300))
    return mean, std


def predict_with_anisotropic_kriging(points, values, test_points):
    """Return two means at `test_points` in a plane: with a range per axis, and with axes at any angle.

    scikit-learn has no rotated kernel. The parameters are the logarithms of the variance, the noise and the
    diagonal of a triangular transform of the points, and then its shear.
    """
    origin, scale = points.mean(axis=0), np.ptp(points, axis=0).max()
    points, test_points = (points - origin) / scale, (test_points - origin) / scale
    targets, identity = (values - values.mean()) / values.std(), np.eye(len(values))
    dx, dy = (column[:, None] - column for column in points.T)

    def build_transform(parameters):
        return np.array([[np.exp(parameters[2]), 0], [10 * parameters[4], np.exp(parameters[3])]])

    def compute_loss(parameters):
        transform = build_transform(parameters)
        u, v = dx * transform[0, 0] + dy * transform[1, 0], dy * transform[1, 1]
        distances = np.hypot(u, v)
        kernel = np.exp(parameters[0] - distances)
        factor = cho_factor(kernel + np.exp(parameters[1]) * identity)
        weights = cho_solve(factor, targets)
        # Rasmussen and Williams, equation (5.9).
        slopes = cho_solve(factor, identity) - np.outer(weights, weights)
        radial = -slopes * kernel / np.maximum(distances, 1e-12)
        gradient = [
            np.vdot(slopes, kernel),
            np.trace(slopes) * np.exp(parameters[1]),
            np.vdot(radial, u * dx) * transform[0, 0],
            np.vdot(radial, v * v),
            10 * np.vdot(radial, u * dy),
        ]
        return targets @ weights / 2 + np.log(factor[0].diagonal()).sum(), np.divide(gradient, 2)

    parameters, means = np.array([0, -2.3, 2.3, 2.3, 0]), []
    for shear_bounds in (0, 0), (None, None):
        bounds = [(-MAX_LOG_PARAMETER, MAX_LOG_PARAMETER)] * 4 + [shear_bounds]
        parameters = minimize(compute_loss, parameters, jac=True, bounds=bounds, tol=1e-6).x
        sources, queries = points @ build_transform(parameters), test_points @ build_transform(parameters)
        covariance = np.exp(parameters[0] - cdist(sources, sources)) + np.exp(parameters[1]) * identity
        standard_means = np.exp(parameters[0] - cdist(queries, sources)) @ np.linalg.solve(
            covariance, targets
        )
        means.append(values.mean() + values.std() * standard_means)
    return means
