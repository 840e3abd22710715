"""Decodes a tile of format 1: the quantized contribution to D and c of one robot's readings in one square.

header | h | c        each array: the bounding box of its nonzeros (4 bytes), its length (2), its encoding
"""

import struct
from functools import lru_cache
from math import isfinite, ldexp
from typing import NamedTuple

import numpy as np

from ....protocols.encoding.integer_codec import LatticeCodec
from ....protocols.link.wire import InvalidFrameError
from ...learning.linalg.gram import Array, Indices
from ...learning.maps.lattice import TILE_SIDE, Lattice
from ...learning.maps.lattice_index import enumerate_box
from ..cell_blocks import BLOCK_SIDE
from ..cell_codec import MAX_VALUE

UNIT_LATTICE = Lattice.from_width((1.0, 1.0))
_LATTICE_TILES_PER_SIDE = 4  # lattice tiles in the support of one tile's readings, per axis
_HEADER = struct.Struct("<dddffBB?bh")
_BOX = struct.Struct("<4BH")
_get_codec = lru_cache(maxsize=256)(LatticeCodec.for_grid)


class TileHeader(NamedTuple):
    """A tile's scalar statistics and quantization exponents."""

    offset: float
    """The mean of the cells' mean values."""
    sum_of_squares: float
    residual_variance_sum: float
    inverse_count_sum: float
    residual_dof_sum: float
    collinear_cell_count: int
    cell_count: int
    has_negative: bool
    """Whether any reading is negative."""
    h_exponent: int
    """The quantization step of h is 2 to this power."""
    c_exponent: int


def decode_tile(body: bytes) -> tuple[TileHeader, Array, Array]:
    """Return the header, h and c in `body`, with the arrays split into lattice tiles.

    Raise `InvalidFrameError` if `body` is malformed or has values that no readings could produce.
    """
    try:
        header = TileHeader(*_HEADER.unpack_from(body))
        max_sum_of_squares = BLOCK_SIDE**2 * 4 * MAX_VALUE**2
        is_in_range = (
            abs(header.offset) <= MAX_VALUE
            and 0 <= header.sum_of_squares <= max_sum_of_squares
            and abs(header.residual_variance_sum) <= max_sum_of_squares
        )
        if not (
            is_in_range
            and 0 < header.inverse_count_sum <= header.cell_count <= BLOCK_SIDE**2
            and isfinite(header.residual_dof_sum)
        ):
            raise InvalidFrameError("malformed")
        h, remaining_bytes = _decode_array(
            body[_HEADER.size :], 2 * TILE_SIDE, header.h_exponent, BLOCK_SIDE**2
        )
        c, remaining_bytes = _decode_array(
            remaining_bytes,
            TILE_SIDE,
            header.c_exponent,
            2 * BLOCK_SIDE * header.sum_of_squares**0.5 + 1e-150,
        )
    except struct.error, OverflowError:
        raise InvalidFrameError("malformed") from None
    if remaining_bytes or h.min() < 0 or not h.any():
        raise InvalidFrameError("malformed")
    return header, h, c


def find_covered_tiles(tile_indices: Indices) -> Indices:
    """Return, for each of `tile_indices`, the lattice tiles in the support of its readings."""
    origins = UNIT_LATTICE.to_lattice_coordinates(BLOCK_SIDE * tile_indices.astype(float))
    first_tiles = (np.rint(origins).astype(np.intp) - UNIT_LATTICE.support_radius) // TILE_SIDE
    return first_tiles[:, None] + enumerate_box(_LATTICE_TILES_PER_SIDE, 2)


def _decode_array(encoded: bytes, side: int, exponent: int, max_magnitude: float) -> tuple[Array, bytes]:
    """Return the array at the start of `encoded` as lattice tiles of `side`, and the remaining bytes.

    The quantization step is `2**exponent`. Raise `InvalidFrameError` if an entry exceeds `max_magnitude`.
    """
    top, bottom, left, right, byte_count = _BOX.unpack_from(encoded)
    grid = np.zeros((_LATTICE_TILES_PER_SIDE * side, _LATTICE_TILES_PER_SIDE * side))
    end_offset = _BOX.size + byte_count
    if byte_count:
        if not (top < bottom <= len(grid) and left < right <= len(grid)):
            raise InvalidFrameError("malformed")
        shape = bottom - top, right - left
        quantized = _get_codec(shape).decode(encoded[_BOX.size : end_offset]).reshape(shape).astype(float)
        if ldexp(np.abs(quantized).max(), exponent) > max_magnitude:
            raise InvalidFrameError("malformed")
        grid[top:bottom, left:right] = np.ldexp(quantized, exponent)
    blocks = grid.reshape(_LATTICE_TILES_PER_SIDE, side, _LATTICE_TILES_PER_SIDE, side).swapaxes(1, 2)
    return blocks.reshape(-1, side, side), encoded[end_offset:]
