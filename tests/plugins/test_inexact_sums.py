"""Tests that an inexact sum gives a usable estimate, and a diverged one a score."""

import numpy as np
import pytest

import swarmsbl
from swarmsbl.agents.learning import inexact
from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.statistics import Statistics

PLUGIN_SOURCE = """
    @extend.protocol("noisy")
    class NoisyTree:
        def __init__(self, place, error=0.0, factor=1.0, seed=0):
            self.tree, self.error, self.factor, self.seed = extend.Tree(place), error, float(factor), seed
            self.maximum = self.tree.maximum

        def sum(self, share, cuts):
            parts = np.split((yield from self.tree.sum(share, cuts)), cuts)
            rng = np.random.default_rng(self.seed)
            for part in parts:
                noise = rng.standard_normal(len(part))
                part += self.error * np.linalg.norm(part) / np.linalg.norm(noise) * noise
            with np.errstate(all="ignore"):
                return self.factor * np.concatenate(parts)
"""
TWO_AGENTS = {"swarm.agents": 2, "field.readings": 45}  # the 90 readings of sinc, in fewer messages
SELECTED_BASIS = TWO_AGENTS | {"basis.grid": None, "basis.width": None}


@pytest.fixture
def run_noisy(write_plugin):
    """Return a function that runs a scenario in memory, with the `options` of the noisy protocol."""
    file = write_plugin(PLUGIN_SOURCE)

    def run(overrides, scenario="sinc", out=None, **options):
        overrides = overrides | {"consensus.protocol": "noisy", "consensus.options": options}
        return swarmsbl.run(scenario, overrides, plugins=file, in_memory=True, out=out)

    return run


def test_small_sum_error_barely_changes_nmse(run_noisy):
    ratios = []
    for seed, error in enumerate(np.linspace(1e-3, 5e-3, 5).tolist()):
        overrides = TWO_AGENTS | {"seed": seed}
        result = run_noisy(overrides, error=error, seed=seed)
        assert result.check.sum_error == pytest.approx(error)
        ratios.append(result.estimate.nmse / swarmsbl.run("sinc", overrides, in_memory=True).estimate.nmse)
    assert np.median(ratios) <= 1.1
    assert max(ratios) <= 1.5


@pytest.mark.parametrize("overrides", [TWO_AGENTS | {"estimator.noise_std": "estimate"}, SELECTED_BASIS])
def test_small_sum_error_with_selected_settings(run_noisy, overrides, tmp_path):
    result = run_noisy(overrides, out=tmp_path / "run", error=3e-3)
    assert result.estimate.nmse < 1.5 * run_noisy(overrides).estimate.nmse
    points = np.random.default_rng(0).uniform(-5, 5, (4, 2))
    expected = result.predict(points)
    np.testing.assert_allclose(swarmsbl.open_result(tmp_path / "run").predict(points), expected)


def test_exact_plugin_sum_is_not_projected(run_noisy):
    expected = swarmsbl.run("sinc", TWO_AGENTS | {"privacy.secure_aggregation": False}, in_memory=True)
    np.testing.assert_array_equal(run_noisy(TWO_AGENTS).answer.weights, expected.answer.weights)


@pytest.mark.parametrize(
    ("overrides", "options", "sum_error"),
    [
        (TWO_AGENTS, {"factor": "nan"}, 1e100),
        (TWO_AGENTS, {"factor": "inf"}, 1e100),
        (TWO_AGENTS, {"factor": -1}, 2),
        (TWO_AGENTS, {"error": 1e9}, 1e9),
        (TWO_AGENTS | {"consensus.rounding": "auto"}, {"factor": "nan"}, 1e100),
        (SELECTED_BASIS, {"factor": "nan"}, 1e100),
    ],
)
def test_diverged_sum_is_scored(run_noisy, overrides, options, sum_error, tmp_path):
    run_noisy(overrides, out=tmp_path / "run", **options)
    result = swarmsbl.open_result(tmp_path / "run")
    assert result.status == "ok"
    assert result.check.sum_error == pytest.approx(sum_error)
    assert 0.8 < result.estimate.nmse < 1.2
    assert np.isfinite(result.predict([[0, 0]])).all()
    assert any("diverged" in warning for warning in result.warnings) == (sum_error == 1e100)


def test_coarse_gossip_that_stops_early_is_scored(gossip_plugin):
    overrides = {"consensus.protocol": "gossip", "consensus.options": {"rounds": 5, "bits": 4}}
    result = swarmsbl.run(
        "sinc", overrides | {"consensus.trace_fits": 0}, plugins=gossip_plugin, in_memory=True
    )
    assert result.status == "ok"
    assert result.check.sum_error > 0.05
    assert result.estimate.nmse < 1


def test_linear_model_survives_sum_error(run_noisy):
    rng = np.random.default_rng(0)
    weights, designs = np.repeat([1.0, 0.0], [4, 36]), rng.standard_normal((2, 15, 40))
    scenario = {"matrices": {"files": [(Phi, Phi @ weights + rng.normal(0, 0.05, 15)) for Phi in designs]}}
    assert np.linalg.norm(run_noisy({}, scenario, error=5e-3).answer.weights[0] - weights) < 0.2
    assert not run_noisy({}, scenario, factor="nan").answer.weights.any()


@pytest.mark.parametrize("factor", ["nan", 0])
def test_diverged_sum_fails_a_graph(run_noisy, factor):
    result = run_noisy({"swarm.agents": 2, "planted.nodes": 4}, "vector-network", factor=factor)
    assert "has diverged" in result.error


def test_invalid_sum_of_a_graph_names_the_protocol(run_noisy):
    with pytest.raises(swarmsbl.BadInput, match=r"sums of consensus\.protocol give no graph"):
        run_noisy({"swarm.agents": 2, "planted.nodes": 4}, "vector-network", factor=-1)


@pytest.mark.parametrize("max_basis_count", [2000, 0], ids=["spectral", "loading"])
@pytest.mark.parametrize("seed", range(12))
def test_projection_is_positive_semidefinite(seed, max_basis_count, monkeypatch):
    monkeypatch.setattr(inexact, "MAX_SPECTRAL_BASIS_COUNT", max_basis_count)
    rng = np.random.default_rng(seed)
    points = rng.random((rng.integers(2, 60), 2))
    values = 10.0 ** rng.uniform(-20, 20) * rng.standard_normal(len(points))
    basis = GridBasis((0, 0), (1, 1), (5, 5), (0.3, 0.3), True)
    exact = (
        basis.statistics(points, values) if seed % 2 else Statistics.from_data(basis.design(points), values)
    )
    noise_std = values.std() if seed % 3 else None
    assert inexact.project_sum(exact, exact.pack(), noise_std).gram.to_dense().tolist() == (
        exact.unpack(exact.pack()).gram.to_dense().tolist()
    )

    error = 10.0 ** rng.uniform(-5, 0)
    parts = [part + error * np.abs(part).mean() * rng.standard_normal(len(part)) for part in exact.pack()]
    stats = inexact.project_sum(exact, parts, noise_std)
    c = stats.c[:, None] / np.linalg.norm(values)
    augmented = np.block([[stats.gram.to_dense(), c], [c.T, stats.yy / (values @ values)]])
    eigenvalues = np.linalg.eigvalsh(augmented)
    assert eigenvalues[0] >= -1e-7 * eigenvalues[-1]
    vectors = rng.standard_normal((2, stats.size))
    np.testing.assert_allclose(stats.gram.multiply(vectors), vectors @ augmented[:-1, :-1], atol=1e-9)
