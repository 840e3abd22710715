"""A bound on the true error of a mixing protocol, which every agent can compute locally.

After n rounds the agents' rows are P(W) X, for a polynomial P with P(1) = 1. With W = V Λ Vᵀ, agent k
differs from the mean m by at most

    ‖V[k, :] P(Λ)‖ · ‖X − 1 mᵀ‖        where  ‖X − 1 mᵀ‖² = Σ ‖x_k‖² − K ‖m‖²,

excluding the eigenvalue 1. The first factor needs the links, and the second each input's squared norm.
A protocol without such a polynomial measures its error on a `Sketch`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from ..core.requests import Array

MACHINE_EPSILON = float(np.finfo(float).eps)
PROJECTION_COUNT = 8
SAFETY_FACTOR = 30
"""The error exceeds the estimate from 8 projections by this factor with probability 2e-11 (a χ² tail)."""


def compute_metropolis_weight(degree: int, other_degree: int) -> float:
    """Return the Metropolis weight of a link between agents of `degree` and `other_degree`."""
    return 1 / (1 + max(degree, other_degree))


def compute_squared_norms(values: Array, part_boundaries: NDArray[np.intp]) -> Array:
    """Return the squared 2-norm of each of `np.split(values, part_boundaries)`."""
    return np.array([part @ part for part in np.split(values, part_boundaries)])


class Spectrum:
    """The diameter of a connected graph, and the decaying eigenmodes of its Metropolis matrix."""

    def __init__(self, links: Mapping[int, Sequence[int]]) -> None:
        row_index = {agent_id: index for index, agent_id in enumerate(sorted(links))}
        weights = np.zeros((len(row_index), len(row_index)))
        for agent_id, peers in links.items():
            for peer in peers:
                weights[row_index[agent_id], row_index[peer]] = compute_metropolis_weight(
                    len(peers), len(links[peer])
                )
        values, vectors = np.linalg.eigh(weights + np.diag(1 - weights.sum(axis=1)))
        self.eigenvalues: Array = values[:-1]
        self.squared_modes: Array = vectors[:, :-1] ** 2

        reachable_masks = {agent_id: 1 << row_index[agent_id] for agent_id in links}  # sets of agents
        self.diameter = 0
        while min(reachable_masks.values()) < 2 ** len(row_index) - 1:
            reachable_masks = {
                agent_id: reduce(
                    or_, map(reachable_masks.__getitem__, links[agent_id]), reachable_masks[agent_id]
                )
                for agent_id in links
            }
            self.diameter += 1


class Contraction:
    """The maximum of ‖V[k, :] P(Λ)‖ over k, from running the protocol's recurrence on the eigenvalues."""

    def __init__(
        self,
        spectrum: Spectrum,
        accelerate: Callable[[Spectrum, int, Array, Array, Array], Array],
        unaccelerated_rounds: int,
    ) -> None:
        self.spectrum = spectrum
        self._accelerate = accelerate
        self._unaccelerated_rounds = unaccelerated_rounds
        self._current = self._previous = np.ones_like(spectrum.eigenvalues)
        self._factors = [1.0]

    def compute_factor(self, round_count: int) -> float:
        """Return the contraction factor after `round_count` rounds. Factors are cached."""
        while (round_ := len(self._factors)) <= round_count:
            mixed = self.spectrum.eigenvalues * self._current
            if round_ > self._unaccelerated_rounds:
                mixed = self._accelerate(
                    self.spectrum, round_ - self._unaccelerated_rounds, mixed, self._current, self._previous
                )
            self._previous, self._current = self._current, mixed
            self._factors.append(float(np.max(self.spectrum.squared_modes @ mixed**2)) ** 0.5)
        return self._factors[round_count]


def is_within_tolerance(
    estimate_norms: Array,
    input_norms: Array,
    member_count: int,
    current_factor: float,
    final_factor: float,
    tolerance: float,
) -> bool:
    """Return whether every agent will be within `tolerance` in each part at the contraction `final_factor`.

    `estimate_norms` holds the squared norms of this agent's estimate at the contraction `current_factor`, and
    `input_norms` holds Σ ‖x_k‖² over the `member_count` members.
    """
    for estimate_norm, input_squared_norm in zip(
        np.sqrt(estimate_norms).tolist(), input_norms.tolist(), strict=True
    ):
        deviation_bound = input_squared_norm**0.5
        for _ in range(4):  # a lower bound on ‖m‖ tightens ‖X − 1 mᵀ‖, which tightens the lower bound
            min_mean_norm = max(estimate_norm - current_factor * deviation_bound, 0.0)
            deviation_bound = (
                max(input_squared_norm - member_count * min_mean_norm**2, 1e-12 * input_squared_norm) ** 0.5
            )
        # Reserve 10% for rounding error. Inputs that cancel cannot be summed beyond machine precision.
        if final_factor * deviation_bound > max(
            0.9 * tolerance * min_mean_norm, MACHINE_EPSILON * (input_squared_norm / member_count) ** 0.5
        ):
            return False
    return True


class Sketch:
    """Gaussian random projections, identical at all agents, that preserve expected squared norms."""

    def __init__(self, local_values: Array, part_boundaries: NDArray[np.intp]) -> None:
        self._part_boundaries = part_boundaries
        self.shape = len(part_boundaries) + 1, PROJECTION_COUNT
        directions = (
            np.random.default_rng(0).standard_normal((PROJECTION_COUNT, local_values.size))
            / PROJECTION_COUNT**0.5
        )
        self._directions = np.split(directions, part_boundaries, axis=1)

    def project_parts(self, values: Array) -> Array:
        """Return the projections of `values`, one row per part."""
        parts = np.split(values, self._part_boundaries)
        return np.array([directions @ part for directions, part in zip(self._directions, parts, strict=True)])
