"""Grouping of rows by robot, and their partition among agents. Rows are never shuffled."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..column_names import canonicalize_labels, is_robot_id_name
from ..formats.cells import is_missing
from ..formats.columns import factorize_cells
from ..formats.table import Table
from ..row_report import RejectionReason

RowIndices = NDArray[np.intp]

_NUMBERED_LABEL_PATTERN = re.compile(r"([^\d]*)(\d{1,16})(?:[.,]0*)?")  # such as 7, 7.0 or mote-07


class RobotColumn(NamedTuple):
    """The robot of each row, as an index into `labels`."""

    indices: NDArray[np.integer]  # of the smallest type, which NumPy sorts by radix
    labels: list[str]


@dataclass(frozen=True)
class Tracks:
    """Each robot's row indices, in file order. Without robot IDs, one track has all rows."""

    row_indices: list[RowIndices]
    robot_count: int | None
    """The default agent count: the number of files if there are several, else of robot IDs."""
    robot_ids: Sequence[int] = ()
    """The number in each track's robot label, or empty unless all have distinct ones."""

    @classmethod
    def from_row_counts(cls, row_counts: Sequence[int], robots: RobotColumn | None) -> Tracks:
        """Return one track per file of `row_counts`, or for a single file one per robot of `robots`."""
        if len(row_counts) > 1:
            return cls(np.split(np.arange(sum(row_counts)), np.cumsum(row_counts)[:-1]), len(row_counts))
        if robots is None:
            return cls([np.arange(sum(row_counts))], None)
        indices = np.flatnonzero(track_lengths := np.bincount(robots.indices))
        return cls(
            np.split(np.argsort(robots.indices, kind="stable"), np.cumsum(track_lengths[indices])[:-1]),
            len(indices),
            _parse_label_numbers([robots.labels[index] for index in indices]),
        )

    def partition_rows(self, agent_count: int) -> list[RowIndices]:
        """Return the row indices of each of `agent_count` agents.

        With no more agents than tracks, each gets entire tracks. With more, tracks are split into contiguous
        segments, greedily minimizing the longest segment.
        """
        if agent_count < 1:
            raise ValueError(f"agents must be at least 1, not {agent_count}")
        if agent_count <= len(self.row_indices):
            track_groups = np.array_split(np.arange(len(self.row_indices)), agent_count)
            return [
                np.concatenate([self.row_indices[track_index] for track_index in track_group])
                for track_group in track_groups
            ]
        segment_counts = [1] * len(self.row_indices)
        length_heap = sorted(
            (-float(len(rows)), track_index) for track_index, rows in enumerate(self.row_indices)
        )
        for _ in range(agent_count - len(self.row_indices)):
            track_index = length_heap[0][1]
            segment_counts[track_index] += 1
            heapq.heapreplace(
                length_heap, (-len(self.row_indices[track_index]) / segment_counts[track_index], track_index)
            )
        return [
            segment
            for rows, segment_count in zip(self.row_indices, segment_counts, strict=True)
            for segment in np.array_split(rows, segment_count)
        ]


def find_robot_column(table: Table, name: str | None = None) -> int | None:
    """Return the index of the column `name`, or else of the first named like a robot ID, or None."""
    if name is not None:
        return table.find_column(name)
    matches = [column for column, column_name in enumerate(table.names) if is_robot_id_name(column_name)]
    return matches[0] if matches else None


def parse_robot_ids(table: Table, column: int) -> RobotColumn:
    """Return the robot of each retained row of `table`, from the labels in `column`.

    Labels are ordered by length first, so robot 2 precedes robot 10. A row without a label is rejected.
    """
    codes, labels = factorize_cells(table.columns[column])
    missing_words = table.options.missing_words if table.options else ()
    present_labels = (
        label for label in labels if not is_missing(label) and label.lower() not in missing_words
    )
    canonical_labels = canonicalize_labels(present_labels)
    index_by_robot = {
        robot_label: k
        for k, robot_label in enumerate(
            sorted(set(canonical_labels.values()), key=lambda text: (len(text), text))
        )
    }
    index_by_label = {label: index_by_robot[robot_label] for label, robot_label in canonical_labels.items()}
    robot_ids = np.array(
        [index_by_label.get(label, -1) for label in labels], np.min_scalar_type(-len(labels))
    ).take(codes[: len(table.line_numbers)])  # a column without rows splits into one empty cell
    table.row_report.reject_rows(RejectionReason.MISSING, robot_ids < 0, f"in {table.get_name(column)}")
    return RobotColumn(robot_ids[table.row_report.keep_mask], list(index_by_robot))


def _parse_label_numbers(labels: Sequence[str]) -> list[int]:
    """Return the number in each of `labels`, or [] unless they are one prefix with distinct numbers."""
    matches = list(filter(None, (_NUMBERED_LABEL_PATTERN.fullmatch(label.strip()) for label in labels)))
    numbers, prefixes = [int(match[2]) for match in matches], {match[1].casefold() for match in matches}
    return numbers if len(set(numbers)) == len(labels) and len(prefixes) == 1 and prefixes != {"-"} else []
