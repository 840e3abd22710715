"""The reader of edge lists: a sender, a receiver and an optional delivery probability per line."""

import re
from itertools import takewhile
from pathlib import Path

import numpy as np

from ...errors import BadInput
from ..column_names import split_words
from ..formats.table import Table, read_table
from ..inference.row_validation import parse_columns_strictly
from .link_quantities import LinkProbability, is_other_quantity_name

_ENDPOINT_COLUMN_NAMES = (
    {"sender", "source", "src", "from", "tx", "transmitter"},
    {"receiver", "target", "dst", "destination", "to", "rx"},
)
_AGENT_ID_LIMIT = 2**53  # above it, float64 cannot distinguish consecutive IDs
# Matches the attribute dict that networkx.write_edgelist appends to a line.
_ATTRIBUTE_DICT_PATTERN = re.compile(r"(?m)(?<=\d)([ \t,;])[ \t]*(\{.{0,2000}\})")
_ATTRIBUTE_PATTERN = re.compile(r"""['"](\w+)['"]: (?:np\.\w+\()?([-+.\de]+)""")


def read_links(file: Path, warnings: list[str] | None = None) -> list[tuple[int, int, float | None]]:
    """Return the (sender, receiver, probability) of each line of `file`, including self-loops and duplicates.

    The probability is that of delivery, also where the file gives that of loss. The caller interprets the
    lines. Rejected lines and notes are appended to `warnings`.
    """
    warnings = [] if warnings is None else warnings
    name_in_text = None

    def preprocess_text(text: str) -> str:
        nonlocal name_in_text
        text, attribute_name = _flatten_attributes(text, file, warnings)
        name_in_text = attribute_name or _find_commented_name(text)
        # A comment may end any line, and is never the header. An all-numeric one is retained, to be counted.
        return re.sub(r"(?m)^([ \t]*#[\d \t.,;]*$)|#.*", r"\1", text)

    table = read_table(file, ragged=True, preprocess=preprocess_text)
    if not len(table.line_numbers):
        raise BadInput(f"{file}: no links. Each line needs a sender and a receiver, as integers.")
    columns, quantity = _find_link_columns(table), LinkProbability()
    if len(columns) > 2 and (name := table.get_name_with_unit(columns[2]) if table.header else name_in_text):
        quantity = _parse_quantity(name, file, warnings)
    matrix = parse_columns_strictly(table, columns)
    keep_mask = table.row_report.keep_mask
    endpoints, probabilities = matrix[:, :2], matrix[:, 2:]
    error_masks = {
        "a link needs a sender and a receiver": np.isnan(endpoints),
        "agent IDs are integers from 0": (endpoints < 0)
        | (endpoints >= _AGENT_ID_LIMIT)
        | (endpoints != np.floor(endpoints)),
        f"the third column is {quantity.describe_range()}": (probabilities < 0)
        | (probabilities > quantity.scale),
    }
    for cause, invalid_mask in error_masks.items():
        if (row_mask := keep_mask & invalid_mask.any(axis=1)).any():
            row_index = int(row_mask.argmax())
            row_text = " ".join(f"{value:g}" for value in matrix[row_index] if not np.isnan(value))
            raise BadInput(
                f"{table.format_location(row_index)}: {cause}, but the line says {row_text or 'nothing'}."
            )
    warnings += table.row_report.messages
    return [
        (int(a), int(b), None if not p or np.isnan(p[0]) else quantity.to_delivery(p[0]))
        for a, b, *p in matrix[keep_mask].tolist()
    ]


def _parse_quantity(name: str, file: Path, warnings: list[str]) -> LinkProbability:
    """Return the meaning of the third column, `name`. Raises `BadInput` if it is no probability.

    An unknown name is taken as the delivery probability, and that is appended to `warnings`.
    """
    if is_other_quantity_name(name):
        raise BadInput(
            f"{file}: the third column, {name!r:.60}, is no probability of delivery or of loss. "
            "Remove it, or if it is one, name it `delivery` or `loss`."
        )
    if quantity := LinkProbability.from_name(name):
        return quantity
    warnings.append(
        f"{file}: the column {name!r:.60} is used as the delivery probability. "
        "If it is not, remove it, or name it `loss`."
    )
    return LinkProbability()


def _find_commented_name(text: str) -> str | None:
    """Return the third name in a comment such as `# src dst loss` above the links, or None.

    A comment may be any prose, so it must have just three words or name the ends, and end in a known name.
    """
    for comment in reversed(list(takewhile(lambda line: line.lstrip()[:1] in "#", text.splitlines()))):
        *ends, name = re.split(r"[\s,;]+", comment.strip("# \t"), maxsplit=2)
        if len(ends) == 2 and (LinkProbability.from_name(name) or is_other_quantity_name(name)):
            has_endpoint_names = all(
                map(set.intersection, _ENDPOINT_COLUMN_NAMES, map(split_words, ends), strict=True)
            )
            if has_endpoint_names or not re.search(r"\s\w", name):
                return name
    return None


def _flatten_attributes(text: str, file: Path, warnings: list[str]) -> tuple[str, str | None]:
    """Return `text` with a networkx attribute as a third column, and its name if that denotes a probability.

    `0 1 {'weight': 0.5}` becomes `0 1 0.5`. Weights are used as probabilities only if all are in [0, 1]. The
    decision is appended to `warnings`.
    """
    attributes = [
        pair
        for match in _ATTRIBUTE_DICT_PATTERN.finditer(text)
        for pair in _ATTRIBUTE_PATTERN.findall(match[2])
    ]
    key = probability_key = next(filter(LinkProbability.from_name, dict(attributes)), None)
    if key is None and (weights := [weight for name, weight in attributes if name == "weight"]):
        if all(re.fullmatch(r"0(?:\.\d*)?|1(?:\.0*)?|[\d.]+e-\d+", weight) for weight in weights):
            key = "weight"
            warnings.append(
                f"{file}: the weights are used as delivery probabilities. "
                "If they are not, write the file with data=False."
            )
        else:
            warnings.append(f"{file}: the weights are not all from 0 to 1, so they are not used.")

    def format_probability(match: re.Match[str]) -> str:
        value = dict(_ATTRIBUTE_PATTERN.findall(match[2])).get(key)
        return match[1] + value if value else ""

    return _ATTRIBUTE_DICT_PATTERN.sub(format_probability, text), probability_key


def _find_link_columns(table: Table) -> list[int]:
    """Return the sender, receiver and any probability column of `table`, by name or else by position."""
    sender_columns, receiver_columns = (
        [column for column, name in enumerate(table.names) if keywords & set(split_words(name))]
        for keywords in _ENDPOINT_COLUMN_NAMES
    )
    filled_columns = [column for column in range(len(table.columns)) if any(table.get_cells(column))]
    if len(sender_columns) == len(receiver_columns) == 1 and sender_columns != receiver_columns:
        remaining_columns = [
            column
            for column in filled_columns
            if column not in sender_columns + receiver_columns and not table.is_time_or_index(column)
        ]
        quantities = {
            k: quantity for k in remaining_columns if (quantity := LinkProbability.from_name(table.names[k]))
        }
        # Delivery is preferred to its complement.
        probability_columns = [k for k in quantities if not quantities[k].is_loss] or list(quantities)
        columns = sender_columns + receiver_columns + (probability_columns or remaining_columns)
    else:
        columns = filled_columns if len(filled_columns) > 1 else [0, 1]
    if len(columns) > 3:
        raise BadInput(f"{table.file}: {len(columns)} columns, but a link is: sender, receiver, probability.")
    return columns
