"""The retries of a factorization are bounded."""

from dataclasses import replace

import numpy as np
import pytest

from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.linalg.gram import DenseGram, NotPositiveDefiniteError
from swarmsbl.agents.learning.linalg.multifrontal import MultifrontalCholesky
from swarmsbl.agents.learning.linalg.retry import retry_with_larger_noise
from swarmsbl.agents.learning.maps.binning import Observations
from swarmsbl.agents.learning.maps.lattice import Lattice
from swarmsbl.agents.learning.maps.multiscale import LevelModel
from swarmsbl.agents.learning.posterior import posterior_at
from swarmsbl.agents.learning.statistics import Statistics


def test_smallest_sufficient_noise_is_used():
    def fit(noise_std):
        if noise_std < 3:
            raise NotPositiveDefiniteError
        return noise_std

    assert retry_with_larger_noise(fit, 0.5) == 4
    assert retry_with_larger_noise(fit, 3.5) == 3.5


def test_exhausted_noise_retries_report_range(monkeypatch):
    points = np.random.default_rng(0).uniform(0, 10, (30, 2))
    lattice = Lattice.from_width((1.0, 1.0))
    model = LevelModel(lattice, lattice.find_tiles_near(points[:, None]), 2, variances=(1.0, 1.0))
    predictor = model.build_predictor(
        model.compute_local_statistics(Observations(points, np.sin(points[:, 0])))
    )
    posterior = fmlm(predictor.statistics, 1.0, max_variance=predictor.max_variances)

    def raise_indefinite(*args):
        raise NotPositiveDefiniteError

    monkeypatch.setattr(MultifrontalCholesky, "__init__", raise_indefinite)
    with pytest.raises(NotPositiveDefiniteError, match=r"every noise_std from 1 to 1\.07e\+09"):
        fmlm(predictor.statistics, 1.0, max_variance=predictor.max_variances)
    with pytest.raises(NotPositiveDefiniteError, match=r"every noise_std from 1 to 1\.07e\+09"):
        predictor.predict(posterior, points)


def test_exhausted_jitter_retries_report_range():
    stats = Statistics.from_data(np.eye(2), [1, 1])
    with pytest.raises(NotPositiveDefiniteError, match="every relative jitter from 0 to 1"):
        posterior_at(replace(stats, gram=DenseGram(np.array([[1.0, 9.0], [9.0, 1.0]]))), [1, 1], 0.1)
