"""Blocks of cells, one for each tile of a migrated state directory.

Nodes may have converted different versions of a tile, or one version into different cells. So a block is
replicated as a unit, under the tile's index and version. Between equal versions the greater bytes win, and
the first byte ranks an owner's exact cells above converted ones.

    is exact (1 byte) | msgpack: [[cell's position in the block, reading count, body], ...]
"""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from ...protocols.gossip.messages import encode_message
from ...protocols.gossip.records import MAX_CELL_COORDINATE, Cell, CellIndex
from ...protocols.link.wire import InvalidFrameError
from .cell_codec import MIN_ROUNDING, CellSummary, decode_cell, encode_cell

BLOCK_SIDE = 6  # in cells

_decode_entries = msgspec.msgpack.Decoder(
    list[
        tuple[Annotated[int, msgspec.Meta(ge=0, lt=BLOCK_SIDE**2)], Annotated[int, msgspec.Meta(ge=1)], bytes]
    ]
).decode


def encode_block(cells: Mapping[CellIndex, CellSummary], is_exact: bool) -> bytes:
    """Return the body of the block of `cells`."""
    entries = [
        (x % BLOCK_SIDE * BLOCK_SIDE + y % BLOCK_SIDE, cell.reading_count, encode_cell(cell, MIN_ROUNDING))
        for (x, y), cell in sorted(cells.items())
    ]
    return bytes([is_exact]) + encode_message(entries)


def decode_block(block: Cell) -> list[tuple[CellIndex, CellSummary]]:
    """Return the cells of `block`. Raise `InvalidFrameError` if it is malformed."""
    try:
        entries = _decode_entries(block.body[1:])
    except msgspec.DecodeError:
        raise InvalidFrameError("malformed") from None
    x, y = (BLOCK_SIDE * coordinate for coordinate in block.cell_index)
    if sum(entry[1] for entry in entries) != block.reading_count or max(abs(x), abs(y)) > MAX_CELL_COORDINATE:
        raise InvalidFrameError("malformed")
    return [
        ((x + position // BLOCK_SIDE, y + position % BLOCK_SIDE), decode_cell(body, reading_count))
        for position, reading_count, body in entries
    ]
