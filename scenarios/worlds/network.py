"""The `[samples]` and `[planted]` worlds: samples of a vector network, from tables or a planted graph."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import to_builtins
from msgspec.structs import replace
from numpy.typing import NDArray

from ...agents.missions.network import LearnNetwork, NodeLayout, SampleRows
from ...protocols.core.requests import Array
from ...protocols.link.wire import MAX_MESSAGE_BYTES
from ..config.schema import ConsensusSettings, Scenario
from ..errors import format_truncated_list
from ..planted import PlantedNetwork, plant
from ..robot_placement import assign_rows_to_agents
from ..tables import limits
from ..tables.readers.samples import Samples, Stations, read_samples, read_stations
from ..tables.row_report import InputReport, RejectedRows, RejectionReason
from ..tables.source_lines import SourceLines, report_rejected_rows
from .world import World


class NetworkWorld(World[SampleRows]):
    """The base class of worlds whose agents estimate a block-sparse precision matrix."""

    estimator_methods = ("block-precision",)
    task: LearnNetwork
    truth: PlantedNetwork | None = None
    unused_columns: Sequence[str] = ()
    data_label = "the agents' own samples"

    def __init__(self, scenario: Scenario, agent_count: int | None) -> None:
        super().__init__(
            replace(scenario, consensus=replace(scenario.consensus, payload="dense")), agent_count
        )
        self.task = LearnNetwork(scenario.estimator)

    def configure_consensus(self, consensus: ConsensusSettings) -> ConsensusSettings:
        self.task = replace(self.task, is_sum_exact=consensus.is_exact)
        return super().configure_consensus(consensus)

    @property
    def title(self) -> str:
        return f"Vector network: {self.data_label}"

    def load_stations(self, nodes: Sequence[str]) -> Stations | None:
        """Return the positions and labels of `nodes` from `samples.positions`, or None if that is unset."""
        file = self.scenario.samples and self.scenario.samples.positions
        return read_stations(Path(file), nodes) if file else None

    def report_outlier_rows(self, outlier_rows: Mapping[int, NDArray[np.int64]]) -> list[RejectedRows]:
        """Convert `outlier_rows`, each agent's outlier indices, to rejected rows by file and line."""
        return []


class SamplesWorld(NetworkWorld):
    """A vector network whose samples are read from tables."""

    _samples: Samples | None = None

    def __init__(self, scenario: Scenario, agent_count: int | None) -> None:
        super().__init__(scenario, agent_count)
        settings = scenario.samples
        assert settings
        self.description = self.data_label
        if files := [Path(file) for file in settings.files]:
            groups = Path(settings.groups) if settings.groups else None
            samples = read_samples(files, groups, settings.block_size, settings.table_options)
            self.load_stations(samples.nodes)  # validate the positions file before the run
            self.agent_count = (
                agent_count or samples.tracks.robot_count or min(self.agent_count, len(samples.data))
            )
            self._rows_by_agent, self.input_report = assign_rows_to_agents(
                samples.tracks, scenario.swarm, self.agent_count, samples.input_report, samples.sources
            )
            self.shares = [_build_sample_rows(samples.data[rows], samples) for rows in self._rows_by_agent]
            self.message_value_count = _count_message_values(samples.block_sizes)
            self._samples = samples
            self.unused_columns = samples.unused_columns
            source_name = files[0].name if len(files) == 1 else f"{len(files)} files"
            self.data_label = f"{_describe_shape(samples.block_sizes)} from {source_name}"
            self.description = (
                self.data_label
                + f" (set aside: {format_truncated_list(self.unused_columns)})" * bool(self.unused_columns)
            )

    def report_outlier_rows(self, outlier_rows: Mapping[int, NDArray[np.int64]]) -> list[RejectedRows]:
        reason, entries = RejectionReason.OUTLIER, []
        if self._samples and outlier_rows:
            rows = [self._rows_by_agent[agent_id][indices] for agent_id, indices in outlier_rows.items()]
            return report_rejected_rows(self._samples.sources, np.unique(np.concatenate(rows)), reason)
        for agent_id, lines in outlier_rows.items():  # an agent with its own file sends line numbers
            source = SourceLines(f"agent {agent_id}'s table", "line", lines)
            entries += report_rejected_rows([source], np.arange(len(lines)), reason)
        return entries

    @classmethod
    def read_share(cls, scenario: Scenario, file: Path) -> tuple[SampleRows, InputReport]:
        settings = scenario.samples
        assert settings
        # The coordinator's paths are invalid on this host, so expect the groups file next to `file`.
        groups = file.parent / Path(settings.groups).name if settings.groups else None
        samples = read_samples([file], groups, settings.block_size, settings.table_options)
        sample_rows = replace(
            _build_sample_rows(samples.data, samples), lines=samples.sources[0].line_numbers
        )
        return sample_rows, samples.input_report

    def get_source_settings(self) -> dict[str, Any]:
        settings = self.scenario.samples
        assert settings
        groups = settings.groups and Path(settings.groups).name
        return {"samples": to_builtins(replace(settings, files=(), groups=groups, positions=None))}


class PlantedWorld(NetworkWorld):
    """A vector network whose samples are drawn from a planted graph."""

    def __init__(self, scenario: Scenario, agent_count: int | None) -> None:
        super().__init__(scenario, agent_count)
        settings = scenario.planted
        assert settings
        block_sizes = list(islice(cycle(settings.block_sizes), settings.nodes))
        # Planting takes cubic time in the column count, so check the limits before `build_plan` does.
        self.message_value_count = _count_message_values(block_sizes)
        limits.enforce_limit(
            "[planted]", 8 * self.message_value_count, MAX_MESSAGE_BYTES, "bytes in a message"
        )
        sample_count = self.agent_count * settings.samples
        limits.enforce_limit(
            "[planted]", sample_count * sum(block_sizes), limits.MAX_CELL_COUNT, "cells of samples"
        )
        self.truth = plant(block_sizes, settings.degree, seed=scenario.seed)
        columns = [
            f"{node}_{column}" for node, block_size in enumerate(block_sizes) for column in range(block_size)
        ]
        layout = NodeLayout(block_sizes, list(map(str, range(len(block_sizes)))), columns)
        series = self.truth.sample(sample_count, scenario.seed, settings.autocorrelation)
        self.shares = [SampleRows(rows, layout) for rows in np.split(series, self.agent_count)]
        self.description = self.data_label = (
            f"{_describe_shape(block_sizes)}, with {len(self.truth.edges):,} planted edges"
        )


def _build_sample_rows(rows: Array, samples: Samples) -> SampleRows:
    """Return `rows` as an agent's local data, with the node layout of `samples`."""
    return SampleRows(rows, NodeLayout(list(samples.block_sizes), list(samples.nodes), list(samples.columns)))


def _count_message_values(block_sizes: Sequence[int]) -> int:
    """Return the length of the first global sum (count, sums and Gram triangle) for `block_sizes`.

    Only the spectra of a few large nodes can be longer.
    """
    return 1 + sum(block_sizes) + sum(block_sizes) * (sum(block_sizes) + 1) // 2


def _describe_shape(block_sizes: Sequence[int]) -> str:
    """Return the node and column counts of `block_sizes` as text."""
    return f"{len(block_sizes):,} nodes of {sum(block_sizes):,} columns"
