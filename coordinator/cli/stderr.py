"""Messages and warnings. They go to standard error, so that the output of `--json` stays valid."""

import sys
from collections.abc import Iterable


def print_message(message: str) -> None:
    """Print `message` to standard error at once."""
    print(message, file=sys.stderr, flush=True)


def print_warnings(warnings: Iterable[str]) -> None:
    """Print each of `warnings` to standard error, with a prefix."""
    for warning in warnings:
        print_message(f"warning: {warning}")
