"""The exploration loop: measure, sum, fit and move."""

from functools import partial

import numpy as np
from msgspec import field

from ....protocols.collectives import Swarm
from ....protocols.consensus.flood import find_reachable
from ....protocols.core.errors import GaveUp
from ....protocols.core.requests import Array, Talk
from ....protocols.encoding.payloads import MAXIMUM
from ....protocols.endpoint.outcome import Mission
from ....protocols.link.failures import filter_connected_peers
from ....protocols.plugins.registry import Options
from ....protocols.plugins.spec import PluginSpec
from ....protocols.plugins.validation import validate_array
from ...learning.basis import GridBasis
from ...learning.maps.model import MapPredictor
from ...learning.posterior import Posterior
from ...model_selection.config import ModelConfig
from ...model_selection.payloads import Payload, RawReadings, reject_indefinite_sums
from ...model_selection.selection import get_model
from ..estimators import Fit
from ..field import FieldAgentResult
from ..task import LocalData, MissionKind, Task
from .fits import run_final_fit
from .history import History, StepFit, from_wire, resynchronize_history, to_wire
from .links import find_neighbours
from .model import AllGatherMap, IncrementalMap
from .motion import MotionConstraints, SwarmState, Turn, plan_moves
from .policies import POLICIES

UNCERTAINTY_POINT_COUNT = 1600
"""The number of points over which the uncertainty is averaged."""
_POLICY_RANDOM_STREAM = 6
"""Separates the policies' random stream from the world's."""


class ExploreAgentResult(FieldAgentResult, kw_only=True):
    """The final map, with every robot's track and each step's fit."""

    tracks: Array
    fits: list[StepFit]
    uncertainties: list[float]


class Explore(Task[LocalData, ExploreAgentResult], frozen=True):
    """The task of an exploration."""

    kind = MissionKind.EXPLORE

    config: ModelConfig
    basis: GridBasis
    """The initial basis, and the only one if a grid is configured."""
    constraints: MotionConstraints
    policy: str
    target: float | None
    seed: int

    options: Options = field(default_factory=dict)
    """The policy's keyword arguments."""

    def list_plugin_specs(self) -> list[PluginSpec]:
        return [PluginSpec(POLICIES, self.policy, self.options)]

    def start(self, data: LocalData) -> Mission:
        starts = np.array(self.constraints.starts)
        return partial(self._run_attempt, History([np.hstack([starts, starts])]))

    def _run_attempt(self, history: History, swarm: Swarm) -> Talk[ExploreAgentResult]:
        """Run one attempt, continuing from `history`."""
        with reject_indefinite_sums(self.config.payload.rounding):
            return (yield from self._run_steps(history, swarm))

    def _run_steps(self, history: History, swarm: Swarm) -> Talk[ExploreAgentResult]:
        """Measure, fit and move until the last step or the target uncertainty, and return the result."""
        constraints = self.constraints
        if len(swarm.members) < len(constraints.starts) or swarm.place.failed_links:
            yield from resynchronize_history(swarm, history, constraints.get_link_ranges())
        map_type = AllGatherMap if isinstance(self.config.payload, RawReadings) else IncrementalMap
        current_map, is_half_covered = map_type(self.config, self.basis), False

        while True:
            is_half_covered = is_half_covered or constraints.is_half_covered(history.plans)
            self._update_links(swarm, history.plans[-1])
            if len(history.values) == history.step:
                history.values.append(
                    (yield from swarm.read_sensor(history.step, history.plans[-1][swarm.me, :2].tolist()))
                )
            is_last_step = history.step + 1 == constraints.steps
            posterior = yield from current_map.update_from_history(
                swarm, history, is_last_step, is_half_covered
            )
            history.record_fit(predictor := current_map.predictor, posterior)
            if not (yield from self._plan_next_step(swarm, history, predictor, posterior, is_half_covered)):
                break

        if not is_last_step:  # the target was met
            posterior = yield from run_final_fit(swarm, predictor)
            history.record_fit(predictor, posterior)
        steps = range(len(history.plans))
        return ExploreAgentResult(
            Fit(posterior),
            predictor.global_sum,
            model=get_model(predictor),
            cell_plan=current_map.cell_plan,
            tracks=np.array(history.plans)[:, :, :2],
            fits=[history.fits[step] for step in steps],
            uncertainties=[history.uncertainties[step] for step in steps],
        )

    def _update_links(self, swarm: Swarm, plan: Array) -> None:
        """Set the links of `swarm` to the robots in range under `plan`, except for failed links.

        Does nothing without a radio range. Raises `GaveUp` if the failed links disconnect the robots.
        """
        if (link_ranges := self.constraints.get_link_ranges()) is None:
            return
        in_range = find_neighbours(plan[:, :2], link_ranges)
        failed_links = frozenset(swarm.place.failed_links)
        usable_neighbours = [
            filter_connected_peers(robot_id, peers, failed_links) if failed_links else peers
            for robot_id, peers in enumerate(in_range)
        ]
        members = np.flatnonzero(np.isfinite(plan[:, 0])).tolist()
        if failed_links and not find_reachable(swarm.me, usable_neighbours).issuperset(members):
            raise GaveUp("The robots have moved to where only links that have failed would join them.")
        swarm.update_links(usable_neighbours[swarm.me], members, usable_neighbours)

    def _plan_next_step(
        self,
        swarm: Swarm,
        history: History,
        predictor: MapPredictor,
        posterior: Posterior,
        is_half_covered: bool,
    ) -> Talk[bool]:
        """All-reduce the uncertainty and the next plan into `history`. Return whether a next step exists.

        All members have the same statistics, but their last digits may differ, and a near tie would send two
        robots to one position. So the first member plans, while the last computes the uncertainty.
        """
        decision = np.full(1 + history.plans[-1].size, np.nan)
        if swarm.me == swarm.members[-1]:
            decision[0] = yield from swarm.work(partial(self._compute_uncertainty, predictor, posterior))
        if swarm.me == swarm.members[0] and history.step + 1 < self.constraints.steps:
            rng = np.random.default_rng([self.seed, _POLICY_RANDOM_STREAM, history.step])
            swarm_state = SwarmState(self.constraints, history.step + 1, predictor, posterior, rng)
            plan = yield from swarm.work(
                partial(plan_moves, self._call_policy, swarm_state, history.plans[-1])
            )
            decision[1:] = plan.ravel()
        # An all-reduce needs every member, so a robot that resynchronizes has this step's fit.
        decision = from_wire((yield from swarm.allreduce(to_wire(decision), MAXIMUM)))
        history.uncertainties[history.step] = uncertainty = float(decision[0])
        # Readings from one flat corner underestimate the uncertainty of the whole field.
        if np.isnan(decision[1:]).all() or (is_half_covered and uncertainty < (self.target or 0)):
            return False
        history.plans.append(decision[1:].reshape(-1, 4))
        return True

    def _compute_uncertainty(self, predictor: MapPredictor, posterior: Posterior) -> float:
        """Return the RMS standard deviation of the field over the region, for `posterior`."""
        points = self.constraints.lattice(UNCERTAINTY_POINT_COUNT)
        return float(np.sqrt(np.mean(predictor.predict_field_variance(posterior, points))))

    def _call_policy(self, turn: Turn) -> Array:
        """Return the policy's goal for `turn`. Raises `PluginFault` unless it is a finite point."""
        (policy,) = self.list_plugin_specs()
        goal = validate_array(policy, policy(turn), (2,), "as a goal")
        if not np.isfinite(goal).all():
            raise policy.build_error(f"returned the goal {goal.tolist()}")
        return goal


def sends_readings(payload: Payload, is_exploring: bool = True) -> bool:
    """Return whether agents receive each other's readings. Under `cells`, only robots that explore do."""
    return (payload.sends_cells and is_exploring) or isinstance(payload, RawReadings)


def predict_mean_and_field_std(
    predictor: MapPredictor, posterior: Posterior, points: Array
) -> tuple[Array, Array]:
    """Return the mean at `points`, and the field's standard deviation, which excludes the noise."""
    mean, variance = predictor.mean(posterior, points), predictor.predict_field_variance(posterior, points)
    return mean, np.sqrt(variance)
