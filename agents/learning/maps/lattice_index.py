"""An index for sparse sets of points with integer coordinates."""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from ..linalg.gram import Indices

_MAX_LOOKUP_TABLE_SIZE = 2**21
"""The largest bounding box with a lookup table. Larger ones use binary search, ten times slower."""
_MAX_VOLUME_PER_POINT = 16  # up to which scanning the bounding box is faster than sorting the points


def enumerate_box(side: int | tuple[int, ...], axis_count: int) -> Indices:
    """Return every integer point from 0 to `side` − 1 on each of `axis_count` axes, in row-major order."""
    return np.indices(np.broadcast_to(side, axis_count).tolist()).reshape(axis_count, -1).T


class NodeIndex:
    """The distinct `points` in ascending order. `inverse` maps each input point to its index among them."""

    def __init__(self, points: ArrayLike) -> None:
        coordinates = np.ascontiguousarray(np.asarray(points, dtype=np.intp).T)
        # One empty layer of padding on each side represents all points outside.
        self._lower_corner = (
            coordinates.min(axis=1) - 1 if coordinates.size else np.zeros(len(coordinates), np.intp)
        )
        self._shape = (
            coordinates.max(axis=1) + 2 if coordinates.size else self._lower_corner + 1
        ) - self._lower_corner
        keys = np.ravel_multi_index(tuple(coordinates - self._lower_corner[:, None]), self._shape)
        if (volume := prod(self._shape.tolist())) > _MAX_VOLUME_PER_POINT * len(keys):
            self._keys, self.inverse = np.unique(keys, return_inverse=True)
        else:
            is_present, ranks = np.zeros(volume, bool), np.empty(volume, np.intp)
            is_present[keys] = True
            self._keys = is_present.nonzero()[0]
            ranks[self._keys] = np.arange(len(self._keys))
            self.inverse = ranks[keys]
        self.points: Indices = np.column_stack(np.unravel_index(self._keys, self._shape)) + self._lower_corner
        self._padded_table: tuple[int, Indices] | None = None

    def __len__(self) -> int:
        return len(self.points)

    def find_indices(self, corners: Indices, side: int | tuple[int, ...] = 1) -> Indices:
        """Return the index of each point in the box of `side` at each of `corners`, or −1 if it is absent."""
        sides = side if isinstance(side, tuple) else (side,) * len(self._shape)
        offsets = corners - self._lower_corner
        if prod((self._shape + 2 * max(sides)).tolist()) > _MAX_LOOKUP_TABLE_SIZE:
            distinct_offsets = NodeIndex(offsets.clip(-max(sides), self._shape))
            return self._search_keys(distinct_offsets.points, sides).take(distinct_offsets.inverse, 0)
        padding, table = self._get_lookup_table(max(sides))
        positions = np.subtract(table.shape, sides)
        boxes = as_strided(table, (*positions, *sides), table.strides * 2)
        offsets = np.minimum(np.maximum(offsets + padding, 0), positions - 1)
        return np.reshape(boxes[tuple(offsets.T)], (len(corners), prod(sides)))

    def _get_lookup_table(self, min_padding: int) -> tuple[int, Indices]:
        """Return a padding of at least `min_padding`, and the index at each point of the padded box."""
        padded_table = self._padded_table  # read once, since another thread may replace it
        if not padded_table or padded_table[0] < min_padding:
            table = np.full(self._shape + 2 * min_padding, -1)
            table[tuple((self.points - self._lower_corner + min_padding).T)] = np.arange(len(self))
            self._padded_table = padded_table = min_padding, table
        return padded_table

    def _search_keys(self, offsets: Indices, sides: tuple[int, ...]) -> Indices:
        """Return `find_indices` by binary search, for corners at `offsets` in the bounding box."""
        keys = np.zeros((len(offsets), 1), np.intp)
        for axis_offsets, side, axis_size in zip(offsets.T, sides, self._shape, strict=True):
            coordinates = np.clip(axis_offsets[:, None] + np.arange(side), 0, axis_size - 1)
            keys = (keys[:, :, None] * axis_size + coordinates[:, None, :]).reshape(
                len(offsets), keys.shape[1] * side
            )
        indices = np.searchsorted(self._keys, keys).clip(max=len(self) - 1)
        return np.where(self._keys[indices] == keys, indices, -1)
