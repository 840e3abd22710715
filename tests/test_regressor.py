"""`FMLMRegressor`: scikit-learn compatibility, predictive intervals and small samples."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

from swarmsbl import FMLMRegressor


@pytest.fixture
def regression_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 4))
    return X, 3 + 2 * X[:, 0] - X[:, 2] + 0.1 * rng.normal(size=80)


@parametrize_with_checks([FMLMRegressor(), FMLMRegressor(noise_std=0.5, fit_intercept=False)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_pipeline_fits_data_frame(regression_data):
    X, y = regression_data
    frame, y = pd.DataFrame(X, columns=list("abcd")), pd.Series(y + X[:, 0] * X[:, 1])
    model = make_pipeline(PolynomialFeatures(), FMLMRegressor()).set_output(transform="pandas").fit(frame, y)
    weights = pd.Series(model[-1].coef_, model[-1].feature_names_in_)
    assert weights[weights.abs() > 0.1].to_dict() == pytest.approx({"a": 2, "c": -1, "a b": 1}, abs=0.05)
    assert weights["1"] == 0
    assert model[-1].intercept_ == pytest.approx(3, abs=0.05)
    assert model.predict(frame, return_std=True)[1] == pytest.approx(0.1, rel=0.3)
    assert cross_val_score(model, frame, y).min() > 0.99


def test_predictive_std_includes_intercept_and_is_shift_invariant(regression_data):
    X, y = regression_data
    model = FMLMRegressor(noise_std=0.1).fit(X, y)
    design = np.column_stack([X[:, model.support_], np.ones(80)])
    precision = design.T @ design / 0.01 + np.diag(np.append(1 / model.gamma_[model.support_], 0))
    expected = np.sqrt(0.01 + np.diag(design @ np.linalg.solve(precision, design.T)))
    assert np.allclose(model.predict(X, return_std=True)[1], expected)
    mean, std = FMLMRegressor(noise_std=0.1).fit(X + 1e8, y + 1e6).predict(X + 1e8, return_std=True)
    assert np.allclose(std, expected)
    assert np.allclose(mean - 1e6, model.predict(X), atol=1e-5)


def measure_error_and_coverage(row_count, feature_count, weights, seed_count=12):
    """Return the mean test error relative to the training mean's, and the 95% intervals' coverage."""
    scores = []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(row_count + 100, feature_count))
        y = X[:, : len(weights)] @ weights + 0.3 * rng.normal(size=len(X))
        mean, std = FMLMRegressor().fit(X[:row_count], y[:row_count]).predict(X[row_count:], return_std=True)
        errors, baseline_errors = mean - y[row_count:], y[:row_count].mean() - y[row_count:]
        scores.append(
            (np.linalg.norm(errors) / np.linalg.norm(baseline_errors), np.mean(np.abs(errors) < 1.96 * std))
        )
    return np.mean(scores, axis=0)


@pytest.mark.parametrize(
    ("row_count", "weights"), [(7, [1, 1, 1]), (12, [2, 1, 1]), (20, [0]), (20, [0.1] * 200)]
)
def test_small_sample_fit_is_calibrated(row_count, weights):
    error, coverage = measure_error_and_coverage(row_count, 400, weights)
    assert error < 1.1
    assert coverage > 0.85


def test_jointly_significant_features_are_selected():
    error, coverage = measure_error_and_coverage(24, 400, [1, 1, 1])
    assert error < 0.25
    assert coverage > 0.85  # The noise alone is 0.17.


def test_many_weak_correlated_features_improve_prediction():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=240)
    X, y = signal[:, None] + 2 * rng.normal(size=(240, 300)), signal + 0.2 * rng.normal(size=240)
    mean, std = FMLMRegressor().fit(X[:40], y[:40]).predict(X[40:], return_std=True)
    assert np.std(mean - y[40:]) < 0.75 * y.std()
    assert np.mean(np.abs(mean - y[40:]) < 1.96 * std) > 0.8


def test_max_variance_is_respected_with_few_rows():
    X = np.random.default_rng(0).normal(size=(20, 50))
    model = FMLMRegressor(max_variance=[0] + [0.5] * 49).fit(X, X[:, 0] + 5 * X[:, 1])
    assert model.gamma_[:2].tolist() == [0, 0.5]


def test_integer_weight_equals_repetition(regression_data):
    X, y = regression_data
    sample_weight = np.arange(80) % 3
    weighted = FMLMRegressor().fit(X, y, sample_weight)
    repeated = FMLMRegressor().fit(X.repeat(sample_weight, axis=0), y.repeat(sample_weight))
    assert np.allclose(weighted.predict(X, return_std=True), repeated.predict(X, return_std=True))


def test_small_total_weight_is_rejected_for_noise_estimation(regression_data):
    with pytest.raises(ValueError, match="sample_weight"):
        FMLMRegressor().fit(*regression_data, np.full(80, 1 / 80))


def test_warm_start_saves_iterations(regression_data):
    model = FMLMRegressor(noise_std=0.1, warm_start=True)
    assert model.fit(*regression_data).n_iter_ > model.fit(*regression_data).n_iter_


def test_only_regressor_requires_scikit_learn():
    script = "import sys; sys.modules['sklearn'] = None; import swarmsbl; from swarmsbl import *; "
    script += "help(swarmsbl); swarmsbl.FMLMRegressor"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "map_survey(" in process.stdout
    last_line = process.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError")
    assert "pip install -U scikit-learn" in last_line
