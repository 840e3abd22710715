"""Grouping of the columns of a sample table into nodes."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...errors import BadInput, format_suggestion
from ..column_names import canonicalize_labels, get_name_variants
from ..formats.table import read_table

ColumnGroups = dict[str, list[str]]  # each node's columns
_GROUP_COLUMN_NAMES = ("group", "node", "block", "network", "station", "cluster")
_NAME_SEPARATOR_PATTERN = re.compile(r"[_.:/ -]+")


def group_by_prefix(columns: Sequence[str]) -> ColumnGroups:
    """Group `columns` into nodes by their common name prefixes.

    A name like `north_pier_wind_speed` can be split at three separators. Nodes usually measure the same
    quantities, so the split whose suffixes recur most is selected. If none recur, names are split at the last
    separator.
    """
    candidate_splits = [[_split_name(name, index) for name in columns] for index in (-1, 0, 1, 2, -2)]
    best_splits = max(candidate_splits, key=_score_splits)
    prefixes = [
        prefix for prefix, _ in (best_splits if _score_splits(best_splits)[0] else candidate_splits[0])
    ]
    prefix_counts = Counter(prefixes)
    if len(prefix_counts) == 1:  # sensor_1, sensor_2, … are nodes, not the attributes of one
        return _group_by_node(columns, columns)
    return _group_by_node(
        columns,
        [
            prefix if prefix_counts[prefix] > 1 else name
            for prefix, name in zip(prefixes, columns, strict=True)
        ],
    )


def _split_name(name: str, separator_index: int) -> tuple[str, str]:
    """Split `name` at the separator `separator_index`, clamped to those that exist outside its unit."""
    separators = list(_NAME_SEPARATOR_PATTERN.finditer(re.sub(r" ?[(\[].*", "", name), 1))
    if not separators:
        return name, ""
    separator = separators[max(-len(separators), min(separator_index, len(separators) - 1))]
    return name[: separator.start()], name[separator.end() :]


def _score_splits(splits: list[tuple[str, str]]) -> tuple[int, int]:
    """Return the number of `splits` whose prefix and suffix both recur, and minus the number of prefixes."""
    prefixes, suffixes = Counter(prefix for prefix, _ in splits), Counter(suffix for _, suffix in splits)
    return sum(prefixes[prefix] > 1 and suffixes[suffix] > 1 for prefix, suffix in splits), -len(prefixes)


def group_by_size(columns: Sequence[str], block_size: int, file: Path) -> ColumnGroups:
    """Group `columns` into consecutive nodes of `block_size`. Errors cite `file`."""
    if block_size < 1 or len(columns) % block_size:
        raise BadInput(
            f"{file}: its {len(columns)} columns of samples do not divide into blocks of {block_size}."
        )
    blocks = [list(columns[offset : offset + block_size]) for offset in range(0, len(columns), block_size)]
    prefix_groups = group_by_prefix(columns)
    if list(prefix_groups.values()) == blocks:
        return prefix_groups
    return {block[0] if block_size == 1 else f"{block[0]}..{block[-1]}": block for block in blocks}


def read_groups(columns: Sequence[str], file: Path) -> ColumnGroups:
    """Group `columns` by `file`, which lists each column with its node. Blank nodes are omitted."""
    table = read_table(file)
    file = table.file
    table.row_report.validate_malformed_rate(row_count=0)
    if len(table.columns) < 2:
        raise BadInput(f"{file}: a groups file needs two columns: each column's name, and its node.")
    folded_names = {name.casefold() for name in columns}
    name_column = max(
        range(len(table.columns)),
        key=lambda k: len(folded_names & {cell.casefold() for cell in table.get_cells(k)}),
    )
    other_columns = [k for k in range(len(table.columns)) if k != name_column]
    node_column = next(
        (k for k in other_columns if get_name_variants(table.get_name(k))[2] in _GROUP_COLUMN_NAMES),
        other_columns[0],
    )
    pairs = list(zip(table.get_cells(name_column), table.get_cells(node_column), strict=True))
    # In an all-text table, only the sample column names distinguish a first row from a header.
    if table.header and table.header[name_column].casefold() in folded_names:
        pairs.insert(0, (table.header[name_column], table.header[node_column]))

    canonical_nodes = canonicalize_labels(node for _, node in pairs)
    pairs = [(name, canonical_nodes[node]) for name, node in pairs]
    if not pairs:
        raise BadInput(f"{file}: there are no rows below the header.")
    exact_names = set(columns)
    node_by_name: dict[str, str] = {}
    for name, node in pairs:
        if name and node_by_name.setdefault(name if name in exact_names else name.casefold(), node) != node:
            raise BadInput(f"{file}: column {name!r} is listed under two nodes.")
    nodes = []
    for name in columns:
        if name not in node_by_name and name.casefold() not in node_by_name:
            suggestion = format_suggestion(name, [listed_name for listed_name, _ in pairs])
            raise BadInput(f"{file}: column {name!r} is not listed. {suggestion}")
        nodes.append(node_by_name.get(name, node_by_name.get(name.casefold(), "")))
    return {node: node_columns for node, node_columns in _group_by_node(columns, nodes).items() if node}


def _group_by_node(columns: Sequence[str], nodes: Sequence[str]) -> ColumnGroups:
    """Return `columns` grouped by their corresponding entries in `nodes`."""
    groups: ColumnGroups = {}
    for name, node in zip(columns, nodes, strict=True):
        groups.setdefault(node, []).append(name)
    return groups
