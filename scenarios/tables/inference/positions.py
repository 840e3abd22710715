"""Inference of the position columns."""

from collections.abc import Collection, Iterable

from ...errors import BadInput
from ..column_names import AXIS_NAME_PAIRS, get_length_unit, score_position_name
from ..formats.table import Table

ColumnPair = tuple[int, int]
_NamePair = tuple[str | None, str | None]
_PartialPair = tuple[int | None, int | None]
_CandidateColumns = tuple[list[int], list[int]]  # the columns that could be x, and those that could be y


def find_position_columns(
    table: Table, x_name: str | None = None, y_name: str | None = None, excluded_columns: Collection[int] = ()
) -> ColumnPair:
    """Return the indices of the columns named `x_name` and `y_name`, inferring any that is None.

    Neither may be one of `excluded_columns`.
    """
    x_column, y_column = (None if name is None else table.find_column(name) for name in (x_name, y_name))
    if x_column is None or y_column is None:
        x_column, y_column = _infer_position_columns(
            table, (x_column, y_column), (x_name, y_name), excluded_columns
        )
    if x_column == y_column:
        raise BadInput(f"{table.file}: column {table.get_name(x_column)!r} cannot be both x and y.")
    if conflicts := [table.get_name(column) for column in (x_column, y_column) if column in excluded_columns]:
        raise BadInput(f"{table.file}: column {conflicts[0]!r} cannot be both a position and a reading.")
    return _validate_same_unit(table, (x_column, y_column), (x_name, y_name))


def find_matching_position_columns(
    table: Table, x_name: str | None, y_name: str | None, excluded_columns: Collection[int] = ()
) -> ColumnPair:
    """Return the position columns of an additional `table`, given the first file's `x_name` and `y_name`.

    If `table` lacks those names, conventional ones are used, of the same kind if possible.
    """
    if all(name is None or table.match_columns(name, allow_column_number=False) for name in (x_name, y_name)):
        return find_position_columns(table, x_name, y_name, excluded_columns)
    return _validate_same_unit(
        table,
        _infer_position_columns(table, (None, None), (x_name, y_name), excluded_columns),
        (x_name, y_name),
    )


def _validate_same_unit(
    table: Table, position_columns: ColumnPair, reference_names: Iterable[str | None]
) -> ColumnPair:
    """Return `position_columns`, or raise `BadInput` if they and `reference_names` differ in length unit.

    Converting would make the unit of a width, or of a prediction point, ambiguous.
    """
    names = {
        get_length_unit(name): name
        for name in (*filter(None, reference_names), *map(table.get_name_with_unit, position_columns))
    }
    if len(names_with_units := [name for unit, name in names.items() if unit]) > 1:
        raise BadInput(
            f"{table.file}: the positions {names_with_units[0]!r} and {names_with_units[1]!r} "
            "are in different units. Convert them to one."
        )
    return position_columns


def _infer_position_columns(
    table: Table, configured_columns: _PartialPair, name_hints: _NamePair, excluded_columns: Collection[int]
) -> ColumnPair:
    """Return the most likely position columns of `table` that complete `configured_columns`.

    Names of the same kind as `name_hints` are preferred. A narrow table without a header uses its first two
    columns outside `excluded_columns`.
    """
    is_unconfigured = configured_columns == (None, None)
    if table.position_columns and is_unconfigured:
        return table.position_columns
    if candidates := _rank_candidates(table, configured_columns, name_hints, excluded_columns):
        x_columns, y_columns = candidates[0]
        selected_columns = (
            _select_varying_column(table, x_columns, "x"),
            _select_varying_column(table, y_columns, "y"),
        )
        if name_hints == (None, None):
            _report_alternative_pair(table, selected_columns, candidates)
        return selected_columns
    available_columns = [column for column in range(len(table.columns)) if column not in excluded_columns]
    if (
        table.header is None
        and is_unconfigured
        and len(available_columns) >= 2
        and len(table.columns) <= max(3, len(excluded_columns) + 2)
    ):
        return available_columns[0], available_columns[1]
    qualifier = " beside the value" if _rank_candidates(table, configured_columns, name_hints, ()) else ""
    raise BadInput(
        f"{table.file}: found no position columns{qualifier}, such as x and y or longitude and latitude."
        f" Name them with --x and --y.{table.header_hint}"
        f" The columns are: {', '.join(table.names[:40])[:1000]}."
    )


def _rank_candidates(
    table: Table, configured_columns: _PartialPair, name_hints: _NamePair, excluded_columns: Collection[int]
) -> list[_CandidateColumns]:
    """Return the candidate x and y columns for each conventional name pair in `table`, most likely first."""
    scored_candidates = []
    for pair in AXIS_NAME_PAIRS:
        (x_score, x_columns), (y_score, y_columns) = (
            _find_best_named_columns(table, axis_names, excluded_columns) for axis_names in pair
        )
        x_columns = x_columns if configured_columns[0] is None else [configured_columns[0]]
        y_columns = y_columns if configured_columns[1] is None else [configured_columns[1]]
        if x_columns and y_columns:
            matches_hint = any(
                hint and score_position_name(hint, axis_names)
                for hint, axis_names in zip(name_hints, pair, strict=True)
            )
            # Indoors, a GPS position is constant.
            is_varying = any(map(table.has_distinct_values, x_columns + y_columns))
            scored_candidates.append(
                ((matches_hint, is_varying, min(x_score, y_score) > 1), (x_columns, y_columns))
            )
    return [candidate for _, candidate in sorted(scored_candidates, key=lambda entry: entry[0], reverse=True)]


def _find_best_named_columns(
    table: Table, axis_names: set[str], excluded_columns: Collection[int]
) -> tuple[int, list[int]]:
    """Return the best score for `axis_names` outside `excluded_columns`, and the columns with that score."""
    columns = range(len(table.columns))
    scores = [
        0 if k in excluded_columns else score_position_name(table.get_name_with_unit(k), axis_names)
        for k in columns
    ]
    best_score = max(scores)
    return best_score, [k for k, score in enumerate(scores) if score == best_score > 0]


def _select_varying_column(table: Table, columns: list[int], axis_name: str) -> int:
    """Return the only one of `columns` that varies, such as a pose's x beside a constant orientation's x.

    If the selection is ambiguous, raises `BadInput` citing `axis_name`.
    """
    if len(columns) > 1:
        columns = list(filter(table.has_distinct_values, columns)) or columns
    return table.require_single_match(columns, axis_name)


def _report_alternative_pair(
    table: Table, selected_columns: ColumnPair, candidates: list[_CandidateColumns]
) -> None:
    """Add a note to `table` if `candidates` has a pair that is disjoint from `selected_columns`."""
    pairs = (pair for x_columns, y_columns in candidates for pair in zip(x_columns, y_columns, strict=False))
    if alternative_pair := next((pair for pair in pairs if set(pair).isdisjoint(selected_columns)), None):
        x_name, y_name = map(table.get_unique_name, alternative_pair)
        table.row_report.add_note(
            f"the positions are {' and '.join(map(table.get_unique_name, selected_columns))}."
            + table.format_option_hint(f"For the other pair, add --x {x_name!r} --y {y_name!r}.")
        )
