"""End-to-end tests that cross a survey's features with random swarms, radios and protocols.

The expected values come from the ground-truth field and from the planted defects. `CROSSED_SEEDS=1000:1100`
selects other seeds.
"""

import os
from random import Random

import numpy as np
import pytest
import xarray
from scipy.stats import norm

import swarmsbl

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

SEEDS = range(*map(int, os.environ.get("CROSSED_SEEDS", "0:2").split(":")))
SIDE, NOISE_STD, DURATION_S, LEVEL = 10.0, 0.1, 600.0, 20.0


class RandomSurvey:
    """A random scenario of a survey with the `feature` "spike", "offset", "change" or "epsilon"."""

    def __init__(self, feature, seed):
        choice_rng, rng = Random(f"{feature} {seed}"), np.random.default_rng(seed)
        self.feature, self.agent_count = feature, choice_rng.choice([4, 5, 6])
        row_count = {"epsilon": 12_000, "change": 360}.get(feature, 240)
        points, times = rng.uniform(0, SIDE, (row_count, 2)), np.linspace(0, DURATION_S, row_count)
        robot_ids = np.arange(row_count) % self.agent_count
        values = self.evaluate_field(points, times) + NOISE_STD * rng.standard_normal(row_count)
        self.defect_index = choice_rng.randrange(self.agent_count)  # of the spike's row, and of its robot
        values[self.defect_index] += 30 * (feature == "spike")
        values[robot_ids == self.defect_index] += 3 * (feature == "offset")
        columns = {"x": points[:, 0], "y": points[:, 1], "v": values, "robot": robot_ids}
        if feature == "change" or choice_rng.random() < 0.5:
            columns["time (s)"] = times
        self.settings = {"seed": seed, "survey.files": columns, "survey.value": "v"}
        choices = {
            "swarm.topology": ["ring", "complete", "star"],
            "survey.transform": [None, None, "log"],
            "radio.loss": [None, 0.1],
        }
        if feature == "epsilon":
            self.settings |= {"privacy.epsilon": 4.0, "privacy.value_range": [LEVEL - 2, LEVEL + 4]}
            self.settings |= {"basis.region": [[0, SIDE]] * 2, "basis.width": 2.0}
        else:
            choices["privacy.secure_aggregation"] = [None, False]
            choices["consensus.payload"] = [None, None, None, "readings"]
        if choice_rng.random() < 0.5:
            choices["radio.preset"] = ["802.15.4", "lora-sf7", "wifi"]
            choices["radio.access"] = ["separate", "csma", "tdma"]
            choices["radio.capture"] = [None, False]
            choices["radio.sleep_mw"] = [None, 0.06]
        elif feature != "epsilon":
            choices["consensus.protocol"] = [None, None, None, "average", "chebyshev", "push-sum"]
            choices["consensus.trace_fits"] = [0]
        for key, options in choices.items():
            if (value := choice_rng.choice(options)) is not None:
                self.settings[key] = value

    def evaluate_field(self, points, times):
        """Return the ground truth at `points` and `times`."""
        phases = 2.5 * np.asarray(times) / DURATION_S * (self.feature == "change")
        return LEVEL + np.sin(points[:, 0] / 3 + phases) + points[:, 1] / 5


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("feature", ["spike", "offset", "change", "epsilon"])
def test_random_survey_is_mapped_saved_and_exported(feature, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "urandom", np.random.default_rng(seed).bytes)  # the source of the privacy noise
    case = RandomSurvey(feature, seed)
    print({key: value for key, value in case.settings.items() if key != "survey.files"})
    result = swarmsbl.run(case.settings, out=tmp_path / "out", in_memory=True)

    assert result.status == "ok", result.error
    assert result.load.broadcast_bytes == sum(agent.load.broadcast_bytes for agent in result.agents)
    assert result.privacy.epsilon == case.settings.get("privacy.epsilon")
    assert bool(result.estimate.time_range) == (feature == "change")
    if case.settings.get("consensus.payload") != "readings":  # which pools the robots before the fit
        faulty_ids = [entry.agent for entry in result.faulty_agents]
        assert faulty_ids == [case.defect_index] * (feature == "offset")
    elif feature == "offset":
        return
    if feature == "spike":
        locations = [(outlier.agent, outlier.format_location()) for outlier in result.outliers]
        assert locations == [(case.defect_index, f"survey-1.npz, row {case.defect_index + 1}")]

    reopened = swarmsbl.open_result(result.folder)
    assert reopened.to_dict() == result.to_dict()
    reopened.export(tmp_path / "map.nc", threshold=LEVEL + 1, cell_size=1.0)
    with xarray.open_dataset(tmp_path / "map.nc") as dataset:
        table = dataset.to_dataframe().reset_index()
    points = table[["x", "y"]].to_numpy()
    np.testing.assert_allclose(table[["mean", "std"]].T, result.predict(points), rtol=1e-9)
    truth = case.evaluate_field(points, DURATION_S)
    assert np.sqrt(np.mean((table["mean"] - truth) ** 2)) < 2.5 * NOISE_STD  # the field's std is about 0.7
    expected = norm.sf(LEVEL + 1, table["mean"], table["field_std"])
    tolerance = 0.03 if "survey.transform" in case.settings else 1e-9  # a lognormal is only nearly normal
    np.testing.assert_allclose(table[f"p_above_{LEVEL + 1:g}"], expected, atol=tolerance)
