"""Converts a policy's goals to feasible moves: within reach, inside the region, and connected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ....protocols.core.requests import Array
from ...learning.maps.model import MapPredictor
from ...learning.posterior import Posterior
from .acquisition import VarianceReduction
from .links import ConnectivityConstraint, compute_distances

MIN_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT = 256, 1600
USEFUL_READING_FRACTION = 0.85  # of a mission's readings; the rest are in transit, or in the last gaps
_HEADINGS = np.exp(2j * np.pi * np.arange(12) / 12)
_STRIDES = np.concatenate([[0], _HEADINGS[::2] / 2, _HEADINGS])
_REACH_SAFETY_FACTOR = 1 - 1e-9  # so that rounding never carries a robot past its reach


@dataclass(frozen=True)
class MotionConstraints:
    """The region, start positions and limits of an exploration, in the field's units of length."""

    lower: tuple[float, float]
    upper: tuple[float, float]
    starts: tuple[tuple[float, float], ...]
    steps: int
    reach: float
    radio_range: float | None
    """None where the links do not depend on the robots' positions. With `pair_ranges`, their minimum."""
    pair_ranges: tuple[tuple[float, ...], ...] | None = None
    """The range of each pair of robots, where shadowing makes them differ."""

    def get_link_ranges(self) -> float | Array | None:
        """Return the matrix of `pair_ranges`, or else `radio_range`."""
        return self.radio_range if self.pair_ranges is None else np.array(self.pair_ranges)

    @property
    def span(self) -> Array:
        return np.subtract(self.upper, self.lower, dtype=float)

    def is_half_covered(self, plans: Sequence[Array]) -> bool:
        """Return whether the positions in `plans` occupy half of 4 × 4 cells of the region.

        Readings from one corner underestimate the field's variance.
        """
        points = np.array(plans)[:, np.isfinite(plans[-1][:, 0]), :2].reshape(-1, 2)
        cell_counts, _ = np.histogramdd(points, 4, list(zip(self.lower, self.upper, strict=True)))
        return bool(np.mean(cell_counts > 0) >= 0.5)

    def lattice(self, count: float) -> Array:
        """Return about `count` points that cover the region evenly, in staggered rows."""
        width, height = self.span
        column_count = int(np.clip(round((count * width / height * 3**0.5 / 2) ** 0.5), 1, count))
        row_count = max(round(count / column_count), 1)
        row, column = np.divmod(np.arange(row_count * column_count), column_count)
        cells = np.column_stack([column + 0.25 + row % 2 / 2, row + 0.5])
        points: Array = self.lower + cells / (column_count, row_count) * self.span
        return points


@dataclass(frozen=True)
class SwarmState:
    """The swarm's map after a step, as policies see it."""

    course: MotionConstraints
    step_count: int
    """The number of steps so far."""
    mapper: MapPredictor
    """`mapper.mean(posterior, points)` is the map, and `mapper.predict` adds its error bars."""
    posterior: Posterior
    random: np.random.Generator

    @cached_property
    def variance_reduction(self) -> VarianceReduction:
        """The acquisition function, with about one candidate point per reading of the mission."""
        constraints, robot_count = self.course, len(self.course.starts)
        useful_count = USEFUL_READING_FRACTION * robot_count * constraints.steps
        candidate_count = min(
            max(useful_count, self.mapper.basis.size, MIN_CANDIDATE_COUNT), MAX_CANDIDATE_COUNT
        )
        candidates = constraints.lattice(candidate_count)
        if robot_count * self.step_count > candidate_count / USEFUL_READING_FRACTION:
            # Shifted, so that no position is read twice.
            candidates = (
                constraints.lower + (candidates + self.random.random(2) * constraints.span) % constraints.span
            )
        return VarianceReduction(self.mapper, self.posterior, candidates)


@dataclass(frozen=True)
class Turn:
    """One robot's turn to choose its goal. The robots with lower ids have already moved."""

    swarm: SwarmState
    robot: int
    positions: Array
    """Every robot's position, or NaN for a lost one."""
    goal: Array
    """This robot's previous goal, or initially its start."""
    connectivity: ConnectivityConstraint | None

    @property
    def position(self) -> Array:
        return np.asarray(self.positions[self.robot])

    def is_feasible(self, points: Array) -> NDArray[np.bool_]:
        """Return, for each of `points`, whether the swarm would stay connected with the robot there."""
        return (
            self.connectivity.is_feasible(points) if self.connectivity else np.ones(len(points), dtype=bool)
        )

    def step_toward(self, goal: Array) -> Array:
        """Return the position after one straight step toward `goal`, limited by the reach and the region."""
        constraints = self.swarm.course
        goal = np.clip(goal, constraints.lower, constraints.upper)
        distance = np.linalg.norm(goal - self.position)
        if distance <= constraints.reach:
            return goal
        end_position: Array = self.position + (goal - self.position) * (
            _REACH_SAFETY_FACTOR * constraints.reach / distance
        )
        return end_position

    def sample_moves(self) -> Array:
        """Return feasible positions around the robot, at a random rotation, including its current one."""
        constraints = self.swarm.course
        step_length = _REACH_SAFETY_FACTOR * min(
            constraints.reach, constraints.span.max() / 8, constraints.radio_range or np.inf
        )
        displacements = step_length * _STRIDES * np.exp(2j * np.pi * self.swarm.random.random())
        points: Array = self.position + np.column_stack([displacements.real, displacements.imag])
        points = np.clip(points, constraints.lower, constraints.upper)
        return points[self.is_feasible(points)]

    def find_nearest_move(self, goal: Array) -> Array:
        """Return the feasible next position that is nearest to `goal`."""
        direct_move = self.step_toward(goal)
        if self.is_feasible(direct_move[None])[0]:
            return direct_move
        partial_moves = np.linspace(self.position, direct_move, 8, endpoint=False)
        moves = np.vstack([self.sample_moves(), partial_moves[self.is_feasible(partial_moves)]])
        nearest_move: Array = moves[compute_distances(moves, goal[None]).argmin()]
        return nearest_move


type Policy = Callable[[Turn], Array]
"""Returns a robot's goal, which may be any distance away."""


def plan_moves(policy: Policy, swarm: SwarmState, plan: Array) -> Array:
    """Return the plan after `plan`, with each robot's goal from `policy` and its feasible move toward it.

    A plan has a row for each robot: its position and its goal, or NaN if it is lost.
    """
    plan, radio_range = plan.copy(), swarm.course.get_link_ranges()
    positions, goals = plan[:, :2], plan[:, 2:]
    for robot_id in np.flatnonzero(np.isfinite(plan[:, 0])).tolist():
        connectivity = (
            None if radio_range is None else ConnectivityConstraint(robot_id, positions, radio_range)
        )
        turn = Turn(swarm, robot_id, positions, goals[robot_id], connectivity)
        goals[robot_id] = policy(turn)
        positions[robot_id] = turn.find_nearest_move(goals[robot_id])
    return plan
