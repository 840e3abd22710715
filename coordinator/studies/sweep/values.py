"""The lists and ranges of `--vary`."""

import re
from decimal import Decimal
from itertools import count
from typing import Any

from ....scenarios.errors import BadInput
from ....scenarios.loader import parse_value

MAX_SETTINGS = 10_000

_NUMBER = r"\s*([-+]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,3})?)\s*"
_RANGE = re.compile(rf"{_NUMBER}:{_NUMBER}(?::\s*([x*]?){_NUMBER})?")
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|.""", re.DOTALL)


def parse_values(key: str, text: str) -> list[Any]:
    """Parse the comma-separated values and ranges of `key` in `text`.

    A range is FIRST:LAST, with an optional :STEP or :xFACTOR.
    """
    values = []
    for item in _split_items(text):
        if not item.strip():
            raise BadInput(f"--vary {key} has an empty value. Write a list, 2,5,10, or a range, 0:30:5.")
        range_match = _RANGE.fullmatch(item)
        values += _expand_range(key, range_match) if range_match else [parse_value(item)]
    return values


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets and quotes."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += token
    return items


def _expand_range(key: str, range_match: re.Match[str]) -> list[Any]:
    """Return the values of `range_match`, in decimal arithmetic so that 0:0.3:0.1 ends at exactly 0.3."""
    first_value, last_value = Decimal(range_match[1]), Decimal(range_match[2])
    is_geometric, step = bool(range_match[3]), Decimal(range_match[4] or 1)
    low, high = sorted([first_value, last_value])
    values: list[Decimal] = []
    for index in count():
        value = first_value * step**index if is_geometric and index else first_value + step * index
        if not low <= value <= high:
            break
        if len(values) == MAX_SETTINGS:
            raise BadInput(
                f"--vary {key}: {range_match[0]} has more than the limit of {MAX_SETTINGS:,} values."
            )
        values.append(value)
    if len(values) == 1 and first_value != last_value:
        raise BadInput(
            f"--vary {key}: "
            f"the step of {range_match[0]} does not lead from {first_value} towards {last_value}. "
            "A range is FIRST:LAST:STEP, such as 0:30:5, or FIRST:LAST:xFACTOR, such as 2:64:x2."
        )
    are_integers = all(value == value.to_integral_value() for value in values)
    return list(map(int if are_integers else float, values))
