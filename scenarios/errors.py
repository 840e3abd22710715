"""The error for invalid user input, and helpers that format its messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class BadInput(ValueError):
    """Invalid user input. The command line prints only the message, and exits with status 2."""


def format_suggestion(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a hint with the closest match to `unknown_name` among `valid_names`, and a list of them."""
    choices = {choice.lower(): choice for choice in valid_names}
    close_matches = get_close_matches(unknown_name.lower(), choices, n=1)
    hint = f"Did you mean {choices[close_matches[0]]!r}? " if close_matches else ""
    return f"{hint}Choose from: {format_truncated_list(list(choices.values()), 40)}."


def format_truncated_list(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` with commas, and append the number omitted."""
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count:,} more" * (len(names) > max_count)
