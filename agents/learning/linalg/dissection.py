"""The elimination order of local bases, by nested dissection (George, 1973).

Each basis has a bounding box. A separating hyperplane partitions the bases into those on either side, which
do not overlap, and those that intersect it, which are eliminated after both sides. Each side is partitioned
recursively.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from .gram import Array, Indices

MAX_LEAF_SIZE = 300
"""The basis count below which copying a front's entries takes longer than a separator saves."""
MIN_PARALLEL_SIZE = 8000
"""The basis count below which the threads mostly wait for the GIL."""


class Front(NamedTuple):
    """A node of the elimination tree."""

    pivots: slice  # the bases that are eliminated here
    boundary: Indices
    """The bases that overlap this subtree's region, and are eliminated in an ancestor."""
    separator: tuple[int, float] | None
    """The axis and the coordinate that separate the two children, or None in a leaf."""

    @property
    def pivot_count(self) -> int:
        """The number of bases in `pivots`."""
        return int(self.pivots.stop - self.pivots.start)

    @property
    def indices(self) -> Indices:
        """The indices of all the front's bases: the pivots, then the boundary."""
        return np.concatenate([np.arange(self.pivots.start, self.pivots.stop), self.boundary])


@dataclass(frozen=True)
class EliminationTree:
    """The fronts in postorder, which is the elimination order: lower child, upper child, parent."""

    fronts: list[Front]

    def restrict(self, keep_mask: NDArray[np.bool_]) -> EliminationTree:
        """Return the tree of the bases in `keep_mask`, reindexed. Small subtrees are merged into leaves."""
        new_indices = np.append(0, keep_mask.cumsum())
        fronts: list[Front] = []
        subtree_starts: list[int] = []  # the first front of each subtree whose parent is pending
        for pivots, boundary, separator in self.fronts:
            start, stop = new_indices[pivots.start], new_indices[pivots.stop]
            if separator:
                subtree_starts.pop()
                if stop - fronts[subtree_starts[-1]].pivots.start <= MAX_LEAF_SIZE:
                    start, separator = fronts[subtree_starts[-1]].pivots.start, None
                    del fronts[subtree_starts[-1] :]
            else:
                subtree_starts.append(len(fronts))
            fronts.append(Front(slice(start, stop), new_indices[boundary[keep_mask[boundary]]], separator))
        return EliminationTree(fronts)

    @cached_property
    def children(self) -> list[tuple[int, ...]]:
        """Per front, the indices of its lower and its upper child, or none for a leaf."""
        children: list[tuple[int, ...]] = []
        stack: list[int] = []
        for index, front in enumerate(self.fronts):
            children.append((stack.pop(-2), stack.pop()) if front.separator else ())
            stack.append(index)
        return children

    @cached_property
    def boundary_runs(self) -> list[list[tuple[slice, int]]]:
        """Per front, the contiguous runs of its boundary, each with its offset in the parent's `indices`."""
        runs: list[list[tuple[slice, int]]] = [[] for _ in self.fronts]
        for front, children in zip(self.fronts, self.children, strict=True):
            for child in children:
                offsets = np.searchsorted(front.indices, self.fronts[child].boundary)
                starts = np.flatnonzero((np.diff(offsets, prepend=-2) > 1) | (offsets == front.pivot_count))
                run_bounds = pairwise([*starts.tolist(), len(offsets)])
                runs[child] = list(zip(starmap(slice, run_bounds), offsets[starts].tolist(), strict=True))
        return runs

    def map_children[T](self, function: Callable[[int], T], index: int) -> list[T]:
        """Return `function` of each child of the front `index`. Those of a large tree's root run in parallel.

        The two subtrees share no entry, so the result does not depend on the threads' timing.
        """
        children = self.children[index]
        is_large_root = index == len(self.fronts) - 1 and self.fronts[index].pivots.stop >= MIN_PARALLEL_SIZE
        with ExitStack() as stack:
            getters: list[Callable[[], T]] = [partial(function, child) for child in children]
            if children and is_large_root:
                # No executor starts at the thread limit, or once the caller's main thread has returned.
                with suppress(RuntimeError):
                    getters[1] = stack.enter_context(ThreadPoolExecutor(1)).submit(getters[1]).result
            return [get_result() for get_result in getters]


def compute_nested_dissection(lower: Array, upper: Array) -> tuple[Indices, EliminationTree]:
    """Return an elimination order for bases with the boxes `lower` to `upper`, and its elimination tree."""
    nodes: list[tuple[Indices, Indices, tuple[int, float] | None]] = []

    def dissect_region(interior: Indices, boundary: Indices) -> None:
        """Append the fronts of the subtree that eliminates `interior`, in postorder."""
        separator = (
            _find_best_separator(lower[interior], upper[interior]) if len(interior) > MAX_LEAF_SIZE else None
        )
        if separator:
            axis, coordinate = separator
            is_below, is_above = upper[interior, axis] < coordinate, lower[interior, axis] > coordinate
            sides, interior = (interior[is_below], interior[is_above]), interior[~is_below & ~is_above]
            # Sort by width, then along the separator, so that each descendant's boundary has few runs.
            sort_keys = np.delete(lower[interior], axis, axis=1).T[::-1]
            interior = interior[np.lexsort((*sort_keys, (upper[interior] - lower[interior]).sum(axis=1)))]
            child_boundary = np.concatenate([interior, boundary])
            dissect_region(sides[0], child_boundary[lower[child_boundary, axis] < coordinate])
            dissect_region(sides[1], child_boundary[upper[child_boundary, axis] > coordinate])
        nodes.append((interior, boundary, separator))

    dissect_region(np.arange(len(lower)), np.empty(0, np.intp))
    order = np.concatenate([pivots for pivots, _, _ in nodes])
    new_indices = np.argsort(order)
    ends = np.cumsum([len(pivots) for pivots, _, _ in nodes]).tolist()
    fronts = [
        Front(slice(end - len(pivots), end), new_indices[front_boundary], separator)
        for (pivots, front_boundary, separator), end in zip(nodes, ends, strict=True)
    ]
    return order, EliminationTree(fronts)


def _find_best_separator(lower: Array, upper: Array) -> tuple[int, float] | None:
    """Return the axis and coordinate that separate the most pairs of boxes per intersected box, or None."""
    best_separator, best_score = None, 0.0
    for axis in range(lower.shape[1]):
        starts, ends = np.sort(lower[:, axis]), np.sort(upper[:, axis])
        coordinates = np.unique(ends) + 0.25  # box edges are multiples of 0.5
        lower_counts = np.searchsorted(ends, coordinates)
        upper_counts = len(starts) - np.searchsorted(starts, coordinates)
        separator_sizes = len(starts) - lower_counts - upper_counts
        is_balanced = np.minimum(lower_counts, upper_counts) > MAX_LEAF_SIZE / 10
        scores = lower_counts * upper_counts / (separator_sizes + MAX_LEAF_SIZE / 10) * is_balanced
        if scores.max() > best_score:
            best_separator, best_score = (axis, float(coordinates[scores.argmax()])), scores.max()
    return best_separator
