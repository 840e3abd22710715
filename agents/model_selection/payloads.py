"""Payloads: the form in which an agent sends its readings, with its quantization and byte budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal

import numpy as np
from msgspec import Struct

from ...protocols.collectives import Swarm
from ...protocols.core.errors import GaveUp, Refusal
from ...protocols.core.requests import Array, Talk
from ...protocols.encoding.integer_codec import LatticeCodec
from ...protocols.encoding.table_codec import decode_table, encode_table, quantize_table
from ...protocols.link.wire import InvalidFrameError
from ..learning.linalg.gram import NotPositiveDefiniteError
from ..learning.maps.binning import Observations
from ..learning.maps.model import MapModel
from ..learning.maps.neighbours import query_nearest

READINGS_STEP = 2**-7
"""A fraction of the distance between neighbouring readings. Twice this degrades smooth, low-noise maps."""
_TIME_STEP_RATIO = 16  # a field changes far less between successive readings than between neighbours
SMALL_SAMPLE_SIZE, MIN_SAMPLE_SIZE = 100, 8
"""With fewer readings or bases, one near tie between bases or priors moves much of the map. A finer step
makes that less likely, and so short a sum can take three more bits per halving.
"""


def get_small_sample_factor(sample_size: float) -> float:
    """Return the factor on the quantization step for `sample_size` readings or bases."""
    return (min(max(sample_size, MIN_SAMPLE_SIZE), SMALL_SAMPLE_SIZE) / SMALL_SAMPLE_SIZE) ** 3


class Compact(Struct, frozen=True, tag=True):
    """Sends the distinct values of D, and c."""

    rounding: float | Literal["auto"] = 0.0
    max_bytes: float | None = None
    sends_cells: ClassVar[bool] = False
    amplification: ClassVar[float] = 1.0
    """The factor by which `decode_sums` magnifies an error in the transmitted values of D."""

    @property
    def cell_rounding(self) -> float | Literal["auto"]:
        """The quantization of the cells from which a model is selected."""
        return "auto" if self.rounding else 0.0

    def encode_sums(self, model: MapModel, local_sums: list[Array]) -> list[Array]:
        """Return the arrays to sum over the network, for the `local_sums` of `model`."""
        return local_sums

    def decode_sums(self, model: MapModel, total: list[Array]) -> list[Array]:
        """Invert `encode_sums` for the summed arrays `total`."""
        return total

    def build_codes(self, model: MapModel) -> list[LatticeCodec]:
        """Return the codecs for the quantized D and c of `model`."""
        return list(map(LatticeCodec, model.get_entry_coordinates()))

    def count_values(self, basis_count: int, axis_count: int) -> int:
        """Return the approximate number of values in a message for `basis_count` bases."""
        return int(basis_count * (2**axis_count + 1))


class Dense(Compact, frozen=True):
    """Sends the paper's N(N+3)/2 values."""

    amplification = 3.0  # diagonal neighbours overlap by 1/e

    def encode_sums(self, model: MapModel, local_sums: list[Array]) -> list[Array]:
        return [model.to_upper_triangle(local_sums[0]), *local_sums[1:]]

    def decode_sums(self, model: MapModel, total: list[Array]) -> list[Array]:
        return [model.from_upper_triangle(total[0]), *total[1:]]

    def build_codes(self, model: MapModel) -> list[LatticeCodec]:
        nodes = model.get_entry_coordinates()[1]
        return [LatticeCodec.for_list(len(nodes) * (len(nodes) + 1) // 2), LatticeCodec(nodes)]

    def count_values(self, basis_count: int, axis_count: int) -> int:
        return basis_count * (basis_count + 3) // 2


class CellSums(Compact, frozen=True):
    """Sends D and c in factored form: each occupied cell's count, sum of values and sum of offsets."""

    sends_cells = True

    @property
    def cell_rounding(self) -> float | Literal["auto"]:
        return self.rounding


class RawReadings(Compact, frozen=True):
    """The baseline for sums: every agent receives every reading, and computes the statistics itself."""

    def allgather_readings(self, swarm: Swarm, readings: Observations) -> Talk[Observations]:
        """Return every member's `readings`, quantized by their owner, in order of agent id."""
        table = _to_table(readings)
        block = yield from swarm.work(
            lambda: encode_table(table, self._get_quantization_steps(readings, len(swarm.members)))
        )
        return _from_table(np.vstack((yield from allgather_tables(swarm, block, table.shape[1]))), readings)

    def quantize_readings(self, readings: Observations, agent_count: int) -> Observations:
        """Return `readings` as the other agents of a swarm of `agent_count` decode them."""
        table = quantize_table(_to_table(readings), self._get_quantization_steps(readings, agent_count))
        return _from_table(table, readings)

    def _get_quantization_steps(self, readings: Observations, agent_count: int) -> list[float]:
        """Return a step per column: a fraction of the median difference between nearest `readings`.

        Each agent chooses its own, so they need no agreement.
        """
        points, values, std, times = readings.drop_duplicates()
        default_fraction = READINGS_STEP * get_small_sample_factor(agent_count * len(values))
        fraction = default_fraction if self.rounding == "auto" else self.rounding
        steps = np.zeros(points.shape[1] + 1)
        if fraction and len(values) > 1:
            units = np.ptp(points, axis=0)
            scaled_points = points / np.where(units > 0, units, 1)
            distances, neighbour_indices = query_nearest(
                scaled_points, scaled_points[:: 1 + len(values) // 1000], 2
            )
            value_differences = np.abs(np.subtract(*values[neighbour_indices.T]))
            steps = fraction * np.append(np.median(distances[:, 1]) * units, np.median(value_differences))
        if std is not None:
            steps = np.append(steps, fraction * std.min(initial=1e100))
        if times is not None:
            gaps = np.diff(np.unique(times))
            steps = np.append(steps, _TIME_STEP_RATIO * fraction * np.median(gaps) if len(gaps) else 0.0)
        return list(steps.tolist())


@contextmanager
def reject_indefinite_sums(rounding: object) -> Iterator[None]:
    """Convert an indefinite D in the block to a `Refusal`, if `rounding` can have caused it."""
    try:
        yield
    except NotPositiveDefiniteError:
        if not rounding:
            raise
        raise Refusal(
            "The quantized sums are too coarse to fit. Lower consensus.rounding, "
            "or raise consensus.max_bytes."
        ) from None


type Payload = CellSums | Compact | Dense | RawReadings
PAYLOADS: dict[str, type[Payload]] = {
    "cells": CellSums,
    "compact": Compact,
    "dense": Dense,
    "readings": RawReadings,
}


def build_payload(name: str | None) -> Payload:
    """Return the payload `name` without quantization. An unset `name` means the paper's `compact`."""
    return PAYLOADS[name or "compact"]()


def allgather_tables(swarm: Swarm, block: bytes, column_count: int) -> Talk[list[Array]]:
    """All-gather the encoded table `block`, and return each member's table of `column_count` columns."""
    blocks = yield from swarm.allgather(block)
    try:
        return (
            yield from swarm.run_shared_task(
                lambda: [decode_table(member_block, column_count) for member_block in blocks.values()]
            )
        )
    except InvalidFrameError as error:
        raise GaveUp(f"An agent's readings were {error.reason}. Do all have the same columns?") from None


def _to_table(readings: Observations) -> Array:
    """Return `readings` as one array, with columns for the position, the value, and any std and time."""
    return np.column_stack([column for column in readings if column is not None])


def _from_table(table: Array, like: Observations) -> Observations:
    """Invert `_to_table` for readings with the columns of `like`."""
    axis_count = like.points.shape[1]
    columns = iter(table[:, axis_count:].T)
    values = next(columns)
    return Observations(
        table[:, :axis_count], values, *(None if c is None else next(columns) for c in like[2:])
    )
