"""Readers of a vector network's multivariate samples and of its node positions."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import BadInput
from ...files import get_display_path
from .. import limits
from ..column_names import is_robot_id_name, split_words
from ..formats.cells import is_numeric_column
from ..formats.table import Table, read_table
from ..inference.degrees import convert_to_degrees, may_be_degrees, reject_invalid_lon_lat
from ..inference.partitioning import Tracks, find_robot_column, parse_robot_ids
from ..inference.positions import find_position_columns
from ..inference.row_validation import (
    parse_columns_and_filter_rows,
    parse_columns_strictly,
    reject_invalid_cells,
)
from ..options import TableOptions
from ..projection import Projection
from ..row_report import ColumnRoles, InputReport
from ..source_lines import SourceLines
from .groups import group_by_prefix, group_by_size, read_groups

_LABEL_COLUMN_WORDS = frozenset({"name", "label", "title", "nom", "nombre", "naam"})


@dataclass(frozen=True)
class Samples:
    """The samples of a vector network, with its node layout and the source of each row."""

    data: NDArray[np.float64]  # (samples, columns), each node's columns adjacent; NaN is a gap
    columns: list[str]
    nodes: list[str]
    block_sizes: list[int]
    unused_columns: list[str]  # times, row numbers, robot ids, text and empty columns
    input_report: InputReport
    tracks: Tracks
    sources: list[SourceLines]


def read_samples(
    files: Sequence[Path],
    groups_file: Path | None = None,
    block_size: int | None = None,
    options: TableOptions | None = None,
) -> Samples:
    """Return the samples in `files`, with columns grouped by `groups_file`, `block_size` or else prefix."""
    if groups_file is not None and block_size is not None:
        raise BadInput("Give --groups or --block-size, not both.")
    limits.validate_distinct_files(files)
    first_table = read_table(files[0], options)
    if not len(first_table.line_numbers):
        raise BadInput(f"{first_table.file}: there are no rows below the header.")
    sample_columns = _find_sample_columns(first_table)
    if len(sample_columns) < 2:
        raise BadInput(
            f"{first_table.file}: a network needs at least two columns of numbers, "
            f"and found {len(sample_columns)}."
            + first_table.format_option_hint(
                "If the table was split wrongly, give --delimiter or --header-row."
            )
        )
    if groups_file is not None:
        nodes = read_groups(sample_columns, groups_file)
    else:
        nodes = (
            group_by_prefix(sample_columns)
            if block_size is None
            else group_by_size(sample_columns, block_size, first_table.file)
        )
    if len(nodes) < 2:
        file = get_display_path(groups_file or files[0])
        raise BadInput(f"{file}: a network needs at least two nodes, and found {len(nodes)}.")
    columns = [name for node_columns in nodes.values() for name in node_columns]

    matrices, input_reports, sources = [], [], []
    robots = None
    for file in files:
        table = first_table if file == files[0] else read_table(file, options)
        column_indices = _locate_columns(table, columns, first_table)
        matrix = parse_columns_and_filter_rows(table, column_indices)
        reject_invalid_cells(table, column_indices, matrix, are_readings=True, allow_gaps=True)
        if len(matrix) and not table.row_report.keep_mask.any():
            raise BadInput(f"{table.file}: no row has a reading.")
        robot_column = find_robot_column(table) if len(files) == 1 else None
        if robot_column is not None:
            robots = parse_robot_ids(table, robot_column)
        input_reports.append(
            table.row_report.to_input_report(
                ColumnRoles(
                    value=columns, robot=None if robot_column is None else table.get_unique_name(robot_column)
                )
            )
        )
        sources.append(SourceLines.from_report(table.row_report))
        matrices.append(np.ascontiguousarray(matrix[table.row_report.keep_mask]))
        limits.enforce_limit(
            table.file, sum(map(np.size, matrices)), limits.MAX_CELL_COUNT, "cells with the files before it"
        )
    data = np.concatenate(matrices)
    if not len(data):
        raise BadInput(f"{first_table.file}: no row has both its samples and its robot id.")
    used_columns = set(columns)
    unused_columns = [
        name
        for k, name in enumerate(first_table.names)
        if name not in used_columns and not _is_empty_column(first_table, k)
    ]
    block_sizes = [len(node_columns) for node_columns in nodes.values()]
    tracks = Tracks.from_row_counts(list(map(len, matrices)), robots)
    input_report = InputReport.merge_reports(input_reports)
    return Samples(data, columns, list(nodes), block_sizes, unused_columns, input_report, tracks, sources)


class Stations(NamedTuple):
    """The positions and optional display names of a network's nodes."""

    positions: NDArray[np.float64]
    """Planar coordinates for plots, of shape (nodes, 2)."""
    names: list[str] | None


def read_stations(file: Path, nodes: Sequence[str]) -> Stations:
    """Return the positions and names of `nodes` from `file`. A node with several rows gets their mean."""
    table = read_table(file)
    folded_nodes = [node.casefold() for node in nodes]
    is_headerless = table.header is None and len(table.columns) == 3
    position_columns = (1, 2) if is_headerless else find_position_columns(table)
    labels = [
        [cell.casefold() for cell in table.get_cells(k)]
        for k in range(len(table.columns))
        if k not in position_columns
    ]
    names = max(labels, key=lambda cells: len(set(folded_nodes) & set(cells)), default=[])
    xy = parse_columns_strictly(
        table, position_columns, parse_angles=may_be_degrees(table, position_columns, None)
    )
    rows_by_name: dict[str, list[int]] = {}
    for row_index, name in enumerate(names):
        if table.row_report.keep_mask[row_index] and not np.isnan(xy[row_index]).any():
            rows_by_name.setdefault(name, []).append(row_index)
    if missing_nodes := [node for node in nodes if node.casefold() not in rows_by_name]:
        node_list = ", ".join(missing_nodes[:10])
        raise BadInput(f"{table.file}: no position for {len(missing_nodes)} of the nodes: {node_list}.")
    rows = [row_index for name in folded_nodes for row_index in rows_by_name[name]]
    table.row_report.keep_mask &= np.isin(np.arange(len(xy)), rows)  # ignore the rows of other nodes
    if convert_to_degrees(table, position_columns, xy, None):
        reject_invalid_lon_lat(table, xy)
        table.row_report.validate_malformed_rate(row_count=0)
        xy[rows] = Projection.from_lon_lat(xy[rows]).to_plane(xy[rows])
    positions = np.array([xy[rows_by_name[name]].mean(axis=0) for name in folded_nodes])
    return Stations(
        positions, _find_station_names(table, nodes, [rows_by_name[name][0] for name in folded_nodes])
    )


def _find_station_names(table: Table, nodes: Sequence[str], rows: Sequence[int]) -> list[str] | None:
    """Return the display names of `nodes` from their `rows` of `table`, or None if no column has any.

    A column with a header such as `name` is preferred. For numeric node IDs, any text column that
    distinguishes them qualifies.
    """
    has_numeric_ids = not any(letter.isalpha() for node in nodes for letter in node)
    candidates = []
    for column, column_name in enumerate(table.names):
        cells = table.get_cells(column)
        names = [cells[row_index] or node for row_index, node in zip(rows, nodes, strict=True)]
        has_label_header = not _LABEL_COLUMN_WORDS.isdisjoint(split_words(column_name))
        is_distinctive = len(set(names)) > len(names) / 2 and not is_numeric_column(table.columns[column])
        differs_from_ids = any(
            name.casefold() != node.casefold() for name, node in zip(names, nodes, strict=True)
        )
        if (
            differs_from_ids
            and is_distinctive
            and (has_label_header or (has_numeric_ids and all(name[0].isalpha() for name in names)))
        ):
            candidates.append((not has_label_header, column, names))
    return min(candidates)[2] if candidates else None


def _is_empty_column(table: Table, column: int) -> bool:
    """Return whether `column` of `table` has neither a name nor a non-empty cell."""
    return not (table.header and table.header[column]) and not any(table.get_cells(column))


def _find_sample_columns(table: Table) -> list[str]:
    """Return the names of the numeric columns of `table`, excluding robot IDs, times and row indices."""
    names = [
        name
        for column, name in enumerate(table.names)
        if not is_robot_id_name(name)
        and not table.is_time_or_index(column)
        and is_numeric_column(table.columns[column])
    ]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise BadInput(f"{table.file}: two columns are named {duplicates[0]!r}. Rename or remove one.")
    return names[1:] if names[:1] == table.names[:1] and _is_first_column_uniform_time(table) else names


def _is_first_column_uniform_time(table: Table) -> bool:
    """Return whether the first column of `table` increases in equal steps, which indicates a time.

    A few other rows, such as totals, may lie between the steps.
    """
    cells = table.get_head_and_tail(0, 100)[1][:100]
    times = [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"\d{1,18}(?:[.,]\d*)?", cell)]
    if len(times) < max(10, 0.8 * len(cells)):
        return False
    step = float(np.median(np.diff(times)))
    for start_index in (0, 1):
        previous_time, uniform_count = times[start_index], 1
        for time in times[start_index + 1 :]:
            if abs(time - previous_time - step) < 0.01 * step:
                previous_time, uniform_count = time, uniform_count + 1
        if uniform_count >= max(len(times) - 5, 0.8 * len(times)):
            return True
    return False


def _locate_columns(table: Table, columns: Sequence[str], first_table: Table) -> list[int]:
    """Return the indices of `columns` in `table`, which must have those of `first_table`, in any order."""
    first_table_names = set(first_table.names)
    for name in _find_sample_columns(table) if table is not first_table else ():
        if name not in first_table_names and not first_table.match_columns(name):
            raise BadInput(f"{table.file}: column {name!r} is not in {first_table.file}.")
    name_counts = Counter(table.names)
    index_by_name = {name: column for column, name in enumerate(table.names) if name_counts[name] == 1}
    return [index_by_name[name] if name in index_by_name else table.find_column(name) for name in columns]
