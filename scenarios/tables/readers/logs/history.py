"""The hashes of the lines that were read, by which they are recognised in a trimmed, edited or copied log."""

from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....files import open_atomic, write_atomic

type Hashes = NDArray[np.uint64]

MAX_LINE_COUNT = 2**21  # at least so many latest lines are remembered: 16 MB, or 58 hours at ten a second
_MAX_CHANGED_LINE_COUNT = 8  # any longer run of changed lines is outweighed by one more known line than this
_HASH_BYTES = 8


def hash_lines(lines: Iterable[bytes]) -> Hashes:
    """Return a hash of each of `lines`, which ignores the white space around it."""
    digests = (blake2b(line.strip(), digest_size=_HASH_BYTES).digest() for line in lines)
    return np.frombuffer(b"".join(digests), "<u8")


class LineHistory:
    """A file of the index of its first line, and then one hash per line.

    Hashes are appended before their readings are stored. So only the first `line_count` are valid, a number
    that is stored with the readings.
    """

    def __init__(self, file: Path, line_count: int) -> None:
        self._file, self.line_count = file, line_count
        stored = np.fromfile(file, "<u8") if file.exists() else np.empty(0, np.uint64)
        first_index = int(stored[0]) if len(stored) else line_count
        hashes = stored[1 : 1 + max(line_count - first_index, 0)]
        self.is_complete = (len(stored) > 0 and first_index + len(hashes) == line_count) or not line_count
        """False if hashes were lost, as by a power cut."""
        self._stored_count = len(hashes)
        self._needs_rewrite = len(hashes) + 1 != len(stored) or not self.is_complete

    def add_hashes(self, hashes: Hashes) -> None:
        """Append `hashes`, and forget the oldest if there are far too many."""
        if self._needs_rewrite or self._stored_count > 2 * MAX_LINE_COUNT:
            retained = self._read_hashes()[-MAX_LINE_COUNT:]
            write_atomic(
                self._file,
                (self.line_count - len(retained)).to_bytes(_HASH_BYTES, "little") + retained.tobytes(),
            )
            self._stored_count, self._needs_rewrite = len(retained), False
        with open_atomic(self._file, append=True) as stream:
            stream.write(hashes.tobytes())
        self._stored_count += len(hashes)
        self.line_count += len(hashes)

    def find_known_prefix(self, hashes: Hashes) -> NDArray[np.bool_]:
        """Return the longest prefix of `hashes` that was mostly read before, as the mask of its known lines.

        A line that was read n times is known in its first n occurrences.
        """
        known = np.sort(self._read_hashes())
        order = np.argsort(hashes, kind="stable")
        occurrences = np.empty(len(hashes), np.intp)
        occurrences[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
        is_known = occurrences < np.searchsorted(known, hashes, "right") - np.searchsorted(known, hashes)
        # The known lines less the unknown ones so far, reflected at a lower limit.
        scores = np.append(0, np.cumsum(np.where(is_known, 1, -1)))
        scores -= np.minimum.accumulate(scores + _MAX_CHANGED_LINE_COUNT).clip(max=0)
        return np.asarray(is_known[: int(scores.argmax())])

    def _read_hashes(self) -> Hashes:
        if not self._stored_count:
            return np.empty(0, np.uint64)
        return np.fromfile(self._file, "<u8", self._stored_count, offset=_HASH_BYTES)
