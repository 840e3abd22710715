"""The built-in exploration policies, each of which returns a robot's next goal."""

from math import ceil, sqrt

import numpy as np

from ....protocols.core.requests import Array
from ....protocols.plugins.registry import Registry
from .links import compute_distances
from .motion import Turn

LOOKAHEAD_WEIGHT = 0.5
"""The weight of a later reading's gain, relative to the next reading's."""
DISCOUNT = 0.8
"""The factor on a later reading's gain, per step of travel."""
MIN_MOVE_COUNT = 5

POLICIES = Registry("policy", "explore.policy", positional_count=1, builtin_modules=(__name__,))


@POLICIES.register("uncertainty")
def select_most_informative_move(turn: Turn) -> Array:
    """Return the move that most reduces the map's variance, with a discounted one-reading lookahead.

    It adds the move, and a lookahead point that is out of reach, to the swarm's planned readings.
    """
    acquisition, reach = turn.swarm.variance_reduction, turn.swarm.course.reach
    candidates, candidate_gains = acquisition.candidates, acquisition.compute_candidate_gains()
    is_reachable = compute_distances(candidates, turn.position[None])[:, 0] <= reach
    is_reachable[is_reachable] = turn.is_feasible(candidates[is_reachable]) & (
        compute_distances(candidates[is_reachable], turn.positions) != 0
    ).all(axis=1)
    moves, gains = candidates[is_reachable], candidate_gains[is_reachable]
    if len(moves) < MIN_MOVE_COUNT:
        sampled_moves = turn.sample_moves()
        moves = np.vstack([sampled_moves, moves])
        gains = np.append(acquisition.compute_gains(sampled_moves), gains)
    lookahead_gains = candidate_gains * DISCOUNT ** np.maximum(
        compute_distances(moves, candidates) / reach, 1
    )
    best_index = np.argmax(gains + LOOKAHEAD_WEIGHT * lookahead_gains.max(axis=1))
    # Later robots condition on both planned readings, and so select other positions.
    acquisition.add_planned_reading(moves[best_index])
    if not is_reachable[lookahead_index := lookahead_gains[best_index].argmax()]:
        acquisition.add_planned_reading(candidates[lookahead_index])
    return np.asarray(moves[best_index])


@POLICIES.register("random")
def select_random_waypoint(turn: Turn) -> Array:
    """Return the current waypoint, or a new uniform one if it is reached or the links block it."""
    constraints = turn.swarm.course
    if (turn.position == turn.goal).all() or not turn.is_feasible(turn.step_toward(turn.goal)[None])[0]:
        return turn.swarm.random.uniform(constraints.lower, constraints.upper)
    return turn.goal


@POLICIES.register("meander")
def select_meander_waypoint(turn: Turn) -> Array:
    """Return the next point of a boustrophedon path over the robot's own strip of the region."""
    constraints = turn.swarm.course
    strip_size = constraints.span / (len(constraints.starts), 1)
    corner = constraints.lower + strip_size * (turn.robot, 0)
    travel_steps = max(ceil(np.linalg.norm(corner - constraints.starts[turn.robot]) / constraints.reach), 1)
    reading_count = max(constraints.steps - travel_steps, 1)
    column_count = max(round(sqrt(reading_count * strip_size[0] / strip_size[1])), 1)
    row, column = divmod(max(turn.swarm.step_count - travel_steps, 0), column_count)
    x_fraction = (column + 0.25) / column_count  # which staggers the rows
    y_fraction = (row + 0.5) / max(reading_count // column_count, 1)
    return np.asarray(corner + strip_size * (1 - x_fraction if row % 2 else x_fraction, y_fraction))
