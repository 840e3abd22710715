"""Text decoding, atomic file writes and temporary directories."""

import math
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

lazy from charset_normalizer import from_bytes

SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
"""Matches the bytes of a path that are not UTF-8, which JSON and TOML cannot store."""


class FileWriteError(OSError):
    """A write failure unrelated to the input, such as a full disk. The message names the file and cause."""


class ScratchDirectory:
    """A temporary directory, deleted on garbage collection without the warning of `TemporaryDirectory`."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="swarmsbl-"))
        _scratch_directories[self.path] = self
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


_scratch_directories = weakref.WeakValueDictionary[Path, ScratchDirectory]()


def get_display_path(file: Path) -> Path:
    """Return `file` as messages cite it: without a `ScratchDirectory`, which the user never named."""
    return Path(file.name) if file.parent in _scratch_directories else file


def decode_text(data: bytes) -> str:
    """Return `data` as text: UTF-8, UTF-16 or UTF-32 with a byte order mark, or else Windows-1252."""
    # Numbers have no language, and scoring one misreads short UTF-8 tables. With a one-byte sample, validity
    # alone decides. Latin-1 accepts the five bytes that Windows-1252 leaves undefined.
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
    matches = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    )
    return str(matches.best())


@contextmanager
def open_atomic(path: Path, *, append: bool = False) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path`, or extends it if `append`, only if the block succeeds."""
    target = path if append else path.with_name(f".{path.name}.{os.getpid()}.partial")
    original_size = None
    try:
        with target.open("ab" if append else "wb") as stream:
            original_size = stream.tell()
            yield stream
        target.replace(path)
    except BaseException as error:
        with suppress(OSError):
            if not append:
                target.unlink()
            elif original_size is not None:
                os.truncate(target, original_size)
        if isinstance(error, OSError):
            cause = error.strerror or error
            raise FileWriteError(f"{path} could not be written: {cause}. No file is left cut off.") from error
        raise


def write_atomic(path: Path, content: str | bytes) -> None:
    """Atomically write `content` to `path`. Text is UTF-8, with escapes for undecodable file names."""
    with open_atomic(path) as stream:
        stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
