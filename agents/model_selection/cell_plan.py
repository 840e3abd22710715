"""What a selection returns, and the replay of its cells from the pooled readings for the central check."""

from collections.abc import Callable, Mapping
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ...protocols.collectives import Swarm
from ...protocols.core.requests import Talk
from ...protocols.simulation.network import run_single_agent
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells
from ..learning.maps.model import MapPredictor
from ..learning.statistics import Statistics
from .budget import MeteredSwarm
from .cell_tree import FINEST_PRECISION_BITS, CellTree, Precision
from .config import ModelConfig
from .data_summary import DataSummary
from .local_fit import get_initial_weighting
from .reading_report import ReadingReport
from .reading_review import ReviewOutcome


class CellPlan(Struct):
    """The public steps by which a swarm reached its cells."""

    splits: list[tuple[int, ...]]
    precision: Precision
    summary: DataSummary
    review: ReviewOutcome = ReviewOutcome()
    has_long_time_bins: bool = False
    """Whether the budget has prevented the time bins that a changing map needs."""

    @property
    def divisions(self) -> list[int]:
        """The number of cells along each axis."""
        return [
            prod(factors[axis] for factors in self.splits)
            for axis in range(len(self.precision.position_bits))
        ]


class SelectedMap(NamedTuple):
    """A model with the swarm's statistics, and this agent's part in them."""

    predictor: MapPredictor
    compute_local_statistics: Callable[[], Statistics]
    cell_plan: CellPlan | None
    """None if the swarm summed no cells."""
    reading_report: ReadingReport = ReadingReport()


def replay_cell_plan(
    agent_readings: Mapping[int, Observations],
    reports: Mapping[int, ReadingReport],
    config: ModelConfig,
    plan: CellPlan,
) -> tuple[Cells, Callable[[], Cells]] | None:
    """Return the cells that `plan` gives for `agent_readings`, and a function for them without quantization.

    Return None if `reports` do not account for every revised reading, because an agent was lost first.
    """
    faults, values, masks, replaced_count = dict(plan.review.faults), [], [], 0
    for agent, readings in agent_readings.items():
        report, fault = reports.get(agent, ReadingReport()), faults.get(agent)
        local_values, is_included = readings.values.copy(), np.ones(len(readings.values), bool)
        local_values[list(report.replaced_rows)] = report.replacements
        is_included[list(report.withdrawn_rows)] = False
        values.append(fault.correct_values(local_values) if fault else local_values)
        masks.append(is_included & (not fault or fault.is_correctable))
        replaced_count += len(report.replaced_rows)
    is_included = np.concatenate(masks)
    if agent_readings.keys() - reports.keys() and (
        replaced_count != plan.review.replaced_count
        or np.count_nonzero(~is_included) != plan.review.withdrawn_count
    ):
        return None
    readings = Observations.concatenate(list(agent_readings.values()))._replace(values=np.concatenate(values))

    def sum_alone(precision: Precision, swarm: Swarm) -> Talk[Cells]:
        weighting = get_initial_weighting(plan.summary.typical_std, config)
        tree = CellTree(MeteredSwarm(swarm), readings, plan.summary, weighting)
        for factors in plan.splits:
            yield from tree.split_leaves(factors)
        tree.revise_readings(readings.values, is_included, tree.counts > 0)
        return (yield from tree.sum_cells(tree.limit_precision(precision)))

    def replay_cells(extra_bit_count: int) -> Cells:
        return run_single_agent(lambda swarm: sum_alone(plan.precision.add_bits(extra_bit_count), swarm))

    return replay_cells(0), lambda: replay_cells(FINEST_PRECISION_BITS)
