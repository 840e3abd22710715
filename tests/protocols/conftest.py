from functools import cache

import networkx as nx
import numpy as np
import pytest

from swarmsbl.protocols.link.settings import EndpointSettings, RadioSettings
from swarmsbl.protocols.simulation.network import MemoryNetwork


class SimulatedSwarm:
    """Agents on the networkx `graph`, whose default mission sums a seeded input of three arrays."""

    def __init__(
        self, graph, protocol="tree", seed=0, size=40, tolerance=1e-9, network_factory=MemoryNetwork, **radio
    ):
        agent_count = len(graph)
        links = nx.DiGraph(graph)
        out_neighbours = tuple(tuple(sorted(links.successors(agent))) for agent in range(agent_count))
        self.endpoint_settings = [
            EndpointSettings(
                agent,
                agent_count,
                tuple(sorted(links.predecessors(agent))),
                out_neighbours[agent],
                protocol=protocol,
                tolerance=tolerance,
                radio=RadioSettings(**radio),
                seed=seed,
                directed_links=out_neighbours if graph.is_directed() else None,
            )
            for agent in range(agent_count)
        ]
        rng = np.random.default_rng(seed)
        self.inputs = [
            [rng.random(size), 1e6 * rng.standard_normal(7), np.array([9.0])] for _ in range(agent_count)
        ]
        self.network_factory = network_factory

    def sum_inputs(self, swarm):
        return {"total": (yield from swarm.sum(self.inputs[swarm.me]))}

    def run(self, mission=None):
        """Run `mission` at every agent, store the outcomes and counters, and return this object."""
        missions = [mission or self.sum_inputs] * len(self.endpoint_settings)
        self.network = self.network_factory(self.endpoint_settings, missions)
        self.outcomes, self.counters = self.network.run(), self.network.counters
        return self

    def compute_max_error(self):
        """Return the largest relative error of any agent's part, against the exact sum over its members."""

        @cache
        def compute_exact_sum(members, part):
            return sum(self.inputs[member][part] for member in members)

        errors = [0.0]
        for outcome in self.outcomes.values():
            for part, total in enumerate(outcome.result["total"]):
                expected = compute_exact_sum(outcome.members, part)
                errors.append(np.linalg.norm(total - expected) / np.linalg.norm(expected))
        return max(errors)

    def get_result_bytes(self):
        """Return each agent's total as bytes, for bitwise comparison."""
        return [np.concatenate(outcome.result["total"]).tobytes() for outcome in self.outcomes.values()]

    def get_counter(self, name):
        """Return the traffic counter `name` summed over the agents, or its maximum for `rounds`."""
        return (max if name == "rounds" else sum)(getattr(counters, name) for counters in self.counters)


@pytest.fixture(scope="session")
def make_swarm():
    return SimulatedSwarm
