"""Sets of versions, as sorted lists of disjoint ranges."""

from collections.abc import Iterable

from .messages import VersionRange


def merge_ranges(ranges: Iterable[VersionRange]) -> list[VersionRange]:
    """Return the union of `ranges`, without the empty ones."""
    merged: list[VersionRange] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif start < end:
            merged.append((start, end))
    return merged


def subtract_ranges(ranges: Iterable[VersionRange], removed: Iterable[VersionRange]) -> list[VersionRange]:
    """Return the versions in `ranges` that are not in `removed`."""
    remaining = merge_ranges(ranges)
    for removed_start, removed_end in removed:
        remaining = merge_ranges(
            part
            for start, end in remaining
            for part in ((start, min(end, removed_start)), (max(start, removed_end), end))
        )
    return remaining
