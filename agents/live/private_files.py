"""Atomic writes of the small files in a state directory."""

import os
from pathlib import Path


def write_private_file(path: Path, content: bytes, *, is_durable: bool) -> None:
    """Replace `path` atomically by a file of mode 0600. If `is_durable`, wait until it is on the disk."""
    temporary_path = path.with_name(f".{path.name}.partial")
    with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        if is_durable:
            file.flush()
            os.fsync(file.fileno())
    temporary_path.replace(path)
    if is_durable:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make the names in `directory` survive a power cut."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
