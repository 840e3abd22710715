"""End-to-end tests of random feature combinations. Each run must be correct, or rejected for a valid reason.

The expected values come from NumPy, from the ground-truth field, and from the same run on an ideal radio.
`CROSSED_SEEDS=1000:1100 pytest tests/test_crossed_features.py` uses other seeds, and also renders reports.
"""

import os
import re
from pathlib import Path
from random import Random

import networkx as nx
import numpy as np
import pytest

import swarmsbl
from swarmsbl.coordinator.report.run import write_report

SEEDS = [0, 1, 2, 3, 4, 5, 8, 9]  # each protocol in memory, and two runs over sockets
if "CROSSED_SEEDS" in os.environ:
    SEEDS = range(*map(int, os.environ["CROSSED_SEEDS"].split(":")))
PROTOCOLS = ["tree", "average", "chebyshev", "push-sum"]
IN_MEMORY_PROTOCOLS = [*PROTOCOLS, "relay", "tree", "tree", "tree"]
"""The protocols of eight seeds in ten, weighted towards the default. The other two run over sockets."""
MISSIONS = ["grid", "chosen", "survey", "matrices", "network", "explore", "live"]
TOPOLOGIES = ["ring", "complete", "line", "star", "grid", "geometric", "random", "chords"]
GREEDY_PLUGIN = Path(__file__).parents[1] / "examples/greedy_estimator.py"
PLUGIN_SOURCE = """
import numpy as np
from swarmsbl import extend

@extend.field("ripple")
def build_ripple_field():
    return extend.KnownField(((-10, 10), (-10, 10)), lambda points: 3 + np.cos(points[:, 0] / 4))

@extend.topology("chords")
def build_chord_topology(agents, settings, random):
    return extend.Topology.of(agents, [(a, (a + gap) % agents) for a in range(agents) for gap in (1, 2)])

@extend.policy("fixed-goal")
def select_fixed_goal(turn):
    return turn.swarm.course.lattice(9)[-1]

@extend.protocol("relay")
class Relay:
    one_way = False

    def __init__(self, place):
        tree = extend.Tree(place)
        self.sum, self.maximum = tree.sum, tree.maximum
"""
NOISE_STD = 0.1


def evaluate_field(points):
    """Return the ground truth of every survey at `points`, without its offset."""
    x, y, *z = points.T
    return np.sin(x / 3) + y / 5 + (z[0] / 40 if z else 0)


class RandomCase:
    """A random scenario. The method `configure_<mission>` adds the mission's keys to `settings`."""

    def __init__(self, mission, seed):
        self.choice_rng, self.data_rng = Random(f"{mission} {seed}"), np.random.default_rng(seed)
        self.mission = mission
        self.agent_count = self.choice_rng.choice([2, 3, 4, 4, 5])
        self.settings = {"seed": seed, "swarm.agents": self.agent_count}
        self.columns = self.test_columns = None
        self.choose_setting("swarm.topology", *TOPOLOGIES, nx.wheel_graph(self.agent_count))
        iterative_protocol = PROTOCOLS[1 + (seed // 10 + MISSIONS.index(mission)) % 3]
        protocol = [*IN_MEMORY_PROTOCOLS, "tree", iterative_protocol][seed % 10]
        self.in_memory = seed % 10 < len(IN_MEMORY_PROTOCOLS)
        self.settings["consensus.protocol"] = protocol
        if self.choice_rng.random() < (0.5 if protocol == "push-sum" else 0.03):
            self.settings["swarm.topology"] = "directed-ring"
        self.configure_radio()
        getattr(self, f"configure_{mission}")()

    def choose_setting(self, key, *values):
        """Set `key` to a random one of `values`, and return that value. None leaves the key unset."""
        if (value := self.choice_rng.choice(values)) is not None:
            self.settings[key] = value
        return value

    def configure_radio(self):
        if self.choose_setting("radio.loss", None, *[0.1] * (1 if self.in_memory else 3)):
            self.choose_setting("radio.burst", None, 3)
        crash_agent = self.choice_rng.randrange(self.agent_count)
        crash = {"agent": crash_agent, "round": int(40 ** self.choice_rng.random()) - 1}
        has_crash = self.choose_setting("radio.crash", None, *[[crash]] * (1 if self.in_memory else 3))
        self.crash = crash if has_crash else None
        # Iterative protocols would send a hundred times as many frames.
        sends_few_frames = (
            self.settings["consensus.protocol"] in ("tree", "relay") or self.mission == "matrices"
        )
        if (
            sends_few_frames
            and self.in_memory
            and self.choose_setting("radio.preset", None, None, "802.15.4", "lora-sf7", "wifi")
        ):
            self.choose_setting("radio.access", None, "separate", "csma", "aloha", "tdma")
            self.choose_setting("radio.delay_ms", None, 20)

    def configure_estimator(self, *methods):
        if self.choose_setting("estimator.method", None, None, None, *methods) == "greedy":
            self.settings |= {"estimator.options.bases": 3, "estimator.noise_std": NOISE_STD}

    def configure_payload(self, *payloads):
        self.choose_setting("consensus.payload", None, None, *payloads)
        self.choose_setting("consensus.rounding", None, None, 0, "auto", 1e-6)
        # Over lossy sockets, the byte count depends on when retransmissions arrive.
        if self.in_memory or "radio.loss" not in self.settings:
            self.choose_setting("consensus.max_bytes", None, None, None, 3e3, 3e4)

    def configure_known_field(self):
        self.choose_setting("field.name", "sinc", "ripple")
        self.settings["field.validation"] = 50

    def generate_survey(self, axis_count=2):
        """Generate a survey with `axis_count` coordinates, in which each robot's rows are consecutive."""
        last_row_count = self.choice_rng.choice([1, 12, 12, 12, 12] if self.mission == "survey" else [12])
        robot_ids = np.repeat(np.arange(self.agent_count), [12] * (self.agent_count - 1) + [last_row_count])
        row_count = len(robot_ids)
        points = self.data_rng.uniform(0, [10, 10, 40][:axis_count], (row_count + 20, axis_count))
        std = self.data_rng.uniform(NOISE_STD / 2, 2 * NOISE_STD, len(points))
        values = 50 * self.settings.get("basis.constant", True) + evaluate_field(points)
        values += std * self.data_rng.standard_normal(len(points))
        columns = dict(zip("xyz", points.T, strict=False)) | {"v": values, "sigma": std}
        self.columns = {name: column[:row_count] for name, column in columns.items()}
        self.columns |= {"robot": robot_ids, "time": np.arange(row_count) % 12}
        self.settings |= {"survey.files": self.columns, "survey.value": "v"}
        if not self.choose_setting("survey.holdout", None, None, 0.2):
            self.test_columns = self.choose_setting(
                "survey.test", None, {name: column[row_count:] for name, column in columns.items()}
            )

    def configure_grid(self):
        self.configure_known_field()
        self.settings |= {"field.readings": 12, "basis.grid": [4, 4], "basis.width": 6.0}
        self.choose_setting("basis.constant", None, False)
        self.choose_setting("estimator.noise_std", None, "estimate")
        self.configure_estimator(
            "r-ard", "greedy", *["d-r-ard"] * (self.settings["consensus.protocol"] == "tree")
        )
        self.configure_payload("dense", "readings")

    def configure_chosen(self):
        """Configure a map of a known field whose basis the swarm selects."""
        self.configure_known_field()
        self.settings |= {"field.readings": 6, "field.snr_db": 10}
        self.choose_setting("basis.grid", [4, 4], None)
        self.choose_setting("basis.levels", None, None, 1, 2)
        self.configure_estimator("greedy", "r-ard")
        self.configure_payload("readings", *["dense"] * ("basis.grid" in self.settings))

    def configure_survey(self):
        # Sums in three dimensions are large, and retransmissions over sockets take wall-clock time.
        has_z = self.in_memory and self.choose_setting("survey.z", "z", None, None)
        self.choose_setting("basis.constant", None, None, None, False)
        self.generate_survey(3 if has_z else 2)
        self.choose_setting("survey.std", None, "sigma")
        widths = [[3, 3, 80]] * 7 if has_z else [3.0]  # selecting the width is slow in 3-D
        if has_z:
            self.settings["consensus.trace_fits"] = 0  # each fit of an inexact 3-D total takes 0.2 s
            if self.settings["consensus.protocol"] not in ("tree", "relay"):
                self.settings["radio.packet_bytes"] = 50_000  # every round sends the whole sum
        if self.choose_setting("basis.width", None, *widths):
            self.choose_setting("basis.levels", None, 2)
        self.choose_setting("estimator.noise_std", None, None, None, NOISE_STD)
        self.configure_payload("readings")

    def configure_matrices(self):
        designs = self.data_rng.normal(size=(self.agent_count, 12, 4))
        self.matrix_pairs = [
            (Phi, Phi @ [1, 2, 0, -1] + NOISE_STD * self.data_rng.normal(size=12)) for Phi in designs
        ]
        self.settings["matrices.files"] = self.matrix_pairs
        self.choose_setting("estimator.noise_std", None, NOISE_STD)
        self.configure_estimator("r-ard", "d-r-ard", "greedy")
        if self.settings.get("estimator.method") == "d-r-ard":
            local_curvature = 12 / NOISE_STD**2
            self.choose_setting("estimator.rho", None, local_curvature)
            self.in_memory |= self.settings["consensus.protocol"] != "tree"  # too many rounds for sockets

    def configure_network(self):
        self.planted = swarmsbl.plant([2] * 4, 1, seed=self.settings["seed"])
        self.samples = self.planted.sample(80 * self.agent_count, self.settings["seed"])
        if self.choice_rng.random() < 0.3:
            self.samples[self.data_rng.random(self.samples.shape) < 0.02] = np.nan
        self.settings |= {"samples.files": self.samples, "samples.block_size": 2}
        self.choose_setting("estimator.penalty", None, None, "bic", 0.1)

    def configure_explore(self):
        self.configure_known_field()
        self.settings |= {"explore.steps": 3, "basis.grid": [4, 4]}
        self.choose_setting("basis.width", 6.0, None)
        self.choose_setting("basis.levels", None, None, 2)
        self.choose_setting("estimator.noise_std", None, "estimate")
        self.choose_setting("explore.policy", None, "random", "meander", "fixed-goal")
        self.configure_payload("dense", "readings")
        if self.settings["swarm.topology"] == "geometric":
            self.settings["swarm.radius"] = 0.5

    def configure_live(self):
        """Configure a patrol or a replay, which has no protocol and uses wall-clock time over sockets."""
        del self.settings["consensus.protocol"]
        if self.choice_rng.random() < 0.5:
            self.configure_known_field()
            table, reach_settings = "patrol", {"patrol.reach": 3.0}
        else:
            self.generate_survey()
            table, reach_settings = "replay", {}
        self.settings |= reach_settings | {f"{table}.steps": 8, f"{table}.snapshots": 1, "basis.width": 3.0}
        self.settings[f"{table}.real_step_s"] = 0.02
        if self.choose_setting(f"{table}.range", None, 0, 5):
            self.settings["swarm.topology"] = "complete"
        elif f"{table}.range" in self.settings:
            del self.settings["swarm.topology"]
        self.choose_setting("consensus.rounding", None, 1e-4)

    @property
    def may_isolate_agent(self):
        """Whether the crash may isolate an agent that has too few readings for a map."""
        is_biconnected = self.settings.get("swarm.topology") in ("complete", "ring", "chords")
        is_easily_split = self.agent_count == 2 or not is_biconnected
        return self.crash and is_easily_split and self.mission in ("survey", "explore")

    @property
    def is_rejected(self):
        """Whether the protocol rejects the one-way links. A directed ring of two agents is two-way."""
        one_way = self.settings.get("swarm.topology") == "directed-ring" and self.agent_count > 2
        return one_way and self.settings.get("consensus.protocol") != "push-sum"


def check_weights(result, Phi, y):
    """Assert that the weights are equation (4)'s posterior mean for the pooled `Phi` and `y`."""
    answer, noise_std = result.answer, result.estimate.noise_std
    Phi_active = Phi[:, answer.support]
    weights = np.linalg.solve(
        Phi_active.T @ Phi_active + noise_std**2 * np.diag(1 / answer.gamma[answer.support]), Phi_active.T @ y
    )
    settings = result.settings
    is_approximate = settings.consensus.rounding or settings.estimator.method in ("r-ard", "d-r-ard")
    differences = (Phi @ answer.weights.T).T - Phi_active @ weights
    assert np.sqrt(np.mean(differences**2)) <= (0.3 if is_approximate else 1e-4) * noise_std


def check_map(case, result):
    """Assert that the map in `result` uses the expected readings of `case`, and predicts them accurately."""
    answer, settings = result.answer, result.settings
    points, values = answer.reading_points, answer.reading_values
    if case.mission != "live":  # there, a lost robot may have sent some of its readings
        # A robot's only reading may be held out.
        assert set(answer.reading_agents) == {
            k for k in result.contributors if result.agents[k].readings != 0
        }
    mean, std = result.predict(points)
    assert (std > 0).all()
    if case.mission == "grid":
        assert len(values) == 12 * len(result.contributors)
        Phi = np.exp(-((points[:, None] - answer.centres) ** 2).sum(axis=2) / (2 * 6.0**2))
        check_weights(
            result, np.column_stack([Phi, np.ones((len(Phi), int(settings.basis.constant)))]), values
        )
    elif case.mission != "explore" and settings.estimator.method != "greedy":
        assert np.sqrt(np.mean(((mean - values) / std) ** 2)) < 3
    if case.columns is None:
        return
    survey_points = np.column_stack([case.columns[axis] for axis in "xyz"[: points.shape[1]]])
    row_indices = np.linalg.norm(points[:, None] - survey_points, axis=2).argmin(axis=1)
    assert len(set(row_indices)) == len(row_indices)
    assert (case.columns["robot"][row_indices] == answer.reading_agents).all()
    assert np.abs(values - case.columns["v"][row_indices]).max() < NOISE_STD / 10
    if len(points) >= 20:
        assert np.std(mean - evaluate_field(points)) < 4 * NOISE_STD  # the field's std is about 0.7
    held_out = None
    if case.test_columns:
        held_out = (
            np.column_stack([case.test_columns[axis] for axis in "xyz"[: points.shape[1]]]),
            case.test_columns["v"],
        )
    elif settings.survey.holdout and not case.crash:
        held_out = np.delete(survey_points, row_indices, axis=0), np.delete(case.columns["v"], row_indices)
        assert len(held_out[1]) == round(0.2 * len(survey_points))
    if held_out:
        assert result.estimate.held_out == len(held_out[1])
        errors = result.predict(held_out[0])[0] - held_out[1]
        assert result.estimate.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-6)


def check_network(case, result):
    """Assert that the inverse of the estimated precision equals the shrunk sample covariance on the graph."""
    answer, details = result.answer, result.estimate.details
    rows = case.samples.reshape(case.agent_count, -1, 8)[result.contributors].reshape(-1, 8)
    if details["treatment"]["wild_rows"] or details["treatment"]["wild_cells"]:
        return
    tolerance = 0.1 if np.isnan(rows).any() else 1e-4
    true_precision = case.planted.precision
    for row, missing in zip(rows, np.isnan(rows), strict=True):  # impute the conditional mean
        row[missing] = -np.linalg.solve(
            true_precision[missing][:, missing], true_precision[missing][:, ~missing] @ row[~missing]
        )
    S = np.cov(rows, rowvar=False, bias=True)
    shrinkage, scale = details["shrinkage"], np.sqrt(S.diagonal())
    assert np.abs((answer.mean - rows.mean(axis=0)) / scale).max() < tolerance
    differences = np.linalg.inv(answer.precision) - (1 - shrinkage) * S - shrinkage * np.diag(S.diagonal())
    assert np.abs(differences / np.outer(scale, scale))[answer.precision != 0].max() < tolerance


def check_status_and_load(case, result):
    """Assert that the status, contributors, accuracy and traffic of `result` are consistent with `case`."""
    parts, load, consensus = result.parts or [result], result.load, result.settings.consensus
    survivors = set(range(case.agent_count)) - {case.crash and case.crash["agent"]}
    assert result.status == ("failed" if result.parts else "degraded" if case.crash else "ok"), result.error
    assert survivors <= {agent for part in parts for agent in part.contributors}
    links = nx.DiGraph([link[:2] for link in result.network.links]).subgraph(survivors)
    assert not result.parts or not nx.is_strongly_connected(links) or case.mission == "explore"
    for part in parts:
        if consensus.rounding:
            assert part.check.map_gap <= 0.3 or (consensus.max_bytes and result.warnings)
        else:
            assert part.check.sum_error <= 1e-9
            assert part.check.central_gap <= (0.05 if result.settings.estimator.method == "d-r-ard" else 1e-5)
    assert load.broadcast_bytes == sum(agent.load.broadcast_bytes for agent in result.agents if agent.load)
    assert load.broadcast_bytes - load.repair_bytes - load.keepalive_bytes <= (consensus.max_bytes or np.inf)
    assert (load.frames is not None) == ("radio.preset" in case.settings)
    assert not load.repair_bytes or "radio.loss" in case.settings or result.settings.radio.has_shared_channel


def check_saved(case, result, plugins):
    """Assert that `result` reopens unchanged, and that a rerun on an ideal radio reproduces it."""
    reopened = swarmsbl.open_result(result.folder)
    assert reopened.to_dict() == result.to_dict()
    np.testing.assert_equal(reopened.arrays, result.arrays)
    if result.kind not in ("linear", "network"):
        points = result.answer.reading_points
        np.testing.assert_equal(reopened.predict(points), result.predict(points))
    # The radio and the driver affect the result only if they change what is sent or averaged.
    consensus, radio = result.settings.consensus, result.settings.radio
    if (
        case.crash
        or consensus.max_bytes
        or (consensus.protocol == "push-sum" and (radio.loss or radio.has_shared_channel))
    ):
        return
    overrides = {"radio.loss": 0, "radio.access": "separate", "consensus.trace_fits": 0}
    rerun = swarmsbl.run(result.folder / "rerun.toml", overrides, in_memory=True, plugins=plugins)
    name = "precision" if result.kind == "network" else "weights"
    np.testing.assert_equal(rerun.arrays[name], result.arrays[name])


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    file = tmp_path_factory.mktemp("plugins") / "crossed.py"
    file.write_text(PLUGIN_SOURCE)
    return [file, GREEDY_PLUGIN]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mission", MISSIONS)
def test_random_scenario_is_correct_or_validly_rejected(mission, seed, plugins, tmp_path):
    case = RandomCase(mission, seed)
    print(
        {key: value for key, value in case.settings.items() if not key.endswith(("files", "test"))},
        case.in_memory,
    )

    def run():
        return swarmsbl.run(case.settings, out=tmp_path / "out", in_memory=case.in_memory, plugins=plugins)

    if case.is_rejected:
        with pytest.raises(swarmsbl.BadInput, match="needs two-way links"):
            run()
        return
    # The error names a sufficient budget, but that cannot allow for a crash or for ADMM's iterations.
    for _ in range(3 if case.crash or case.settings.get("estimator.method") == "d-r-ard" else 1):
        try:
            result = run()
            break
        except swarmsbl.BadInput as error:
            if case.may_isolate_agent and re.match("It takes at least 3|The quantized sums", str(error)):
                return
            min_bytes_match = re.search(r"max_bytes .* The minimum budget in bytes is (\d+)", str(error))
            assert min_bytes_match, error
            assert int(min_bytes_match[1]) > case.settings["consensus.max_bytes"], error
            case.settings["consensus.max_bytes"] = int(min_bytes_match[1])
    else:
        result = run()

    check_status_and_load(case, result)
    if mission == "matrices":
        Phi, y = map(np.concatenate, zip(*(case.matrix_pairs[k] for k in result.contributors), strict=True))
        check_weights(result, Phi, y)
    else:
        (check_network if mission == "network" else check_map)(case, result)
    check_saved(case, result, plugins)
    if "CROSSED_SEEDS" in os.environ and seed % 3 == 0:
        write_report(swarmsbl.open_result(result.folder))
