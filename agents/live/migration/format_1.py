"""Migrates the two SQLite files of format 1.

They are merged into the cell store, which is idempotent, and renamed only once that store is on disk. So a
migration that is interrupted at any point is simply repeated.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
lazy import sqlite3

import msgspec
import numpy as np

from ....protocols.core.errors import Refusal
from ....protocols.gossip.cell_store import CellStore
from ....protocols.gossip.records import Cell, CellIndex, MemberRecord, Session
from ....protocols.link.wire import InvalidFrameError
from ...learning.linalg.gram import Array
from ..cell_accumulator import CellAccumulator
from ..cell_blocks import BLOCK_SIDE, decode_block, encode_block
from ..directory_lock import create_in_use_error
from .tile_conversion import convert_tile

_SHARES_FILE_NAME, _JOURNAL_FILE_NAME = "shares.sqlite", "journal.sqlite"
_CELL_DTYPE = np.dtype([("count", "<f8"), ("mean", "<f8", 3), ("moments", "<f8", (3, 3)), ("lowest", "<f8")])
"""The mean and covariance of x, y and the value. Positions are in widths."""
_decode_member = msgspec.msgpack.Decoder(tuple[str, list[tuple[int, int]], int, str]).decode


def read_format_1_identity(directory: Path) -> tuple[str, str] | None:
    """Return the name and the compatibility key of the state of format 1 in `directory`, if there is one."""
    with _open_database(directory / _SHARES_FILE_NAME) as database:
        return database.execute("SELECT name, terms FROM node").fetchone() if database else None


def merge_format_1(
    directory: Path, store: CellStore, width: tuple[float, ...], warn: Callable[[str], None]
) -> bytes | None:
    """Merge the state in `directory`, whose cells have `width`, into `store`. Return its bookmark."""
    with _open_database(directory / _SHARES_FILE_NAME) as database:
        assert database
        last_compacted_batch, bookmark = database.execute("SELECT folded, bookmark FROM node").fetchone()
        readings, journal_bookmark = _read_journal(directory, last_compacted_batch)
        for packed_member, watermark in database.execute("SELECT card, floor FROM cards").fetchall():
            name, history, start_time, address = _decode_member(packed_member)
            query = "SELECT x, y, version, readings, body FROM tiles WHERE name = ?"
            tiles = [Cell(row[2], row[:2], *row[3:]) for row in database.execute(query, [name])]
            if name == store.name:
                blocks = _build_exact_blocks(database, tiles, readings / (*width, 1))
            else:
                blocks = list(_convert_tiles(name, tiles, warn))
            # The ID of the directory's creation, so every node derives the same session.
            sessions = (Session(history[0][1], is_migrated=True),) * bool(blocks)
            store.merge_members([MemberRecord(name, sessions, start_time, address)])
            if blocks:
                store.put_cells(store.get_partition(name, sessions[0].id), sorted(blocks), (0, watermark))
    return journal_bookmark or bookmark or None


def archive_format_1(directory: Path) -> None:
    """Give the files of format 1 in `directory` the suffix `.migrated`."""
    for path in (directory / _SHARES_FILE_NAME, directory / _JOURNAL_FILE_NAME):
        if path.exists():
            path.replace(f"{path}.migrated")


def _read_journal(directory: Path, last_compacted_batch: int) -> tuple[Array, bytes | None]:
    """Return the readings of the journal after `last_compacted_batch`, and their latest bookmark."""
    with _open_database(directory / _JOURNAL_FILE_NAME) as database:
        query = "SELECT readings, bookmark FROM batches WHERE number > ? ORDER BY number"
        batches = database.execute(query, [last_compacted_batch]).fetchall() if database else []
    readings = np.frombuffer(b"".join(packed for packed, _ in batches), "<f8").reshape(-1, 3)
    return readings, next((bookmark for _, bookmark in reversed(batches) if bookmark), None)


def _build_exact_blocks(database: sqlite3.Connection, tiles: list[Cell], readings: Array) -> list[Cell]:
    """Return the blocks of the node's own `tiles` and the journal's `readings`, with positions in widths."""
    blocks = defaultdict[CellIndex, dict[CellIndex, CellAccumulator]](dict)
    negative_indices = set()
    for tile_x, tile_y, packed in database.execute("SELECT x, y, records FROM cells"):
        for position, record in enumerate(np.frombuffer(packed, _CELL_DTYPE)):
            if count := int(record["count"]):
                x = BLOCK_SIDE * tile_x + position // BLOCK_SIDE
                y = BLOCK_SIDE * tile_y + position % BLOCK_SIDE
                blocks[tile_x, tile_y][x, y] = CellAccumulator.from_moments(
                    count, record["mean"] - (x, y, 0), count * record["moments"].diagonal().clip(min=0)
                )
                if record["lowest"] < 0:
                    negative_indices.add((x, y))
    versions = {tile.cell_index: tile.version for tile in tiles}
    rows_by_cell = defaultdict[CellIndex, list[Array]](list)
    for version, row in enumerate(readings, max(versions.values(), default=0) + 1):
        x, y = map(int, np.floor(row[:2]))
        rows_by_cell[x, y].append(row - (x, y, 0))
        versions[x // BLOCK_SIDE, y // BLOCK_SIDE] = version
    for (x, y), rows in rows_by_cell.items():
        block = blocks[x // BLOCK_SIDE, y // BLOCK_SIDE]
        block[x, y] = block.get((x, y), CellAccumulator()).add_readings(np.array(rows))
    exact_blocks = []
    for tile_index, block in blocks.items():
        cells = {cell_index: accumulator.summarize() for cell_index, accumulator in block.items()}
        cells |= {
            index: cells[index]._replace(has_negative=True, parts=())
            for index in negative_indices & cells.keys()
        }
        reading_count = sum(cell.reading_count for cell in cells.values())
        exact_blocks.append(Cell(versions[tile_index], tile_index, reading_count, encode_block(cells, True)))
        decode_block(exact_blocks[-1])
    return exact_blocks


def _convert_tiles(name: str, tiles: list[Cell], warn: Callable[[str], None]) -> Iterator[Cell]:
    """Yield the block of each of the `tiles` of the robot `name`, and warn about any that is damaged."""
    for tile in tiles:
        try:
            cells = convert_tile(tile.cell_index, tile.body, tile.reading_count)
            decode_block(block := tile._replace(body=encode_block(cells, False)))
        except InvalidFrameError:
            warn(
                f"A stored tile of {name!r} at {tile.cell_index} is damaged. It is fetched again from peers."
            )
        else:
            yield block


@contextmanager
def _open_database(path: Path) -> Iterator[sqlite3.Connection | None]:
    """Open `path`, or yield None if it has no tables. Re-raise any error in reading it as a `Refusal`."""
    if not path.exists():
        yield None
        return
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            yield database if database.execute("PRAGMA user_version").fetchone()[0] else None
    except (sqlite3.Error, msgspec.DecodeError, InvalidFrameError, KeyError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise create_in_use_error(path.parent) from None
        raise Refusal(f"The state in {path.parent} cannot be read: {error}.") from None
