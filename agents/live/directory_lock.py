"""An exclusive lock on a state directory.

It is `flock` on the directory itself. Unlike a POSIX record lock, that survives when the program opens and
closes the same files, as a copy does. A forked child shares it, and so closes its own descriptor at once.
"""

import fcntl
import os
from pathlib import Path

from ...protocols.core.errors import Refusal

_held_locks: set[DirectoryLock] = set()


def create_in_use_error(directory: Path) -> Refusal:
    return Refusal(f"Another node is using {directory}. Each node needs a separate state directory.")


class DirectoryLock:
    """Locks `directory`, or raises `Refusal` if another node has done so."""

    def __init__(self, directory: Path) -> None:
        self._descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._descriptor)
            raise create_in_use_error(directory) if isinstance(error, BlockingIOError) else error from None
        _held_locks.add(self)

    def close(self) -> None:
        if self in _held_locks:
            _held_locks.remove(self)
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)


def is_directory_locked(directory: Path) -> bool:
    """Return whether a `DirectoryLock` on `directory` is held. Unlike a PID, it cannot outlast its node."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _close_inherited_locks() -> None:
    """Close a child's descriptors without unlocking, so that the locks last as long as the parent does."""
    while _held_locks:
        os.close(_held_locks.pop()._descriptor)


os.register_at_fork(after_in_child=_close_inherited_locks)
