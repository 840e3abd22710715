"""The memory and CPU limits of this process, including those of its container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def get_memory_limit_bytes(root: Path = Path("/")) -> float:
    """Return the minimum of physical memory and the cgroup limits under `root`, or infinity if unknown."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for cgroup in _iter_cgroup_directories(root, "memory"):
        limits += _read_integers(cgroup / "memory.max") + _read_integers(cgroup / "memory.limit_in_bytes")
    return min(limits)


def get_cpu_limit(root: Path = Path("/")) -> int:
    """Return the number of usable cores, given the CPU affinity and the cgroup quotas under `root`."""
    limits = [os.process_cpu_count() or 1]
    for cgroup in _iter_cgroup_directories(root, "cpu"):
        files = cgroup / "cpu.max", cgroup / "cpu.cfs_quota_us", cgroup / "cpu.cfs_period_us"
        match [value for file in files for value in _read_integers(file)]:
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _iter_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) for `controller`, and its ancestors, whose limits also apply."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                process_cgroup = PurePosixPath(path.lstrip("/"))
                yield from (
                    root / "sys/fs/cgroup" / controllers / cgroup
                    for cgroup in (process_cgroup, *process_cgroup.parents)
                )


def _read_integers(file: Path) -> list[int]:
    """Return the integers in `file`, or an empty list if it is missing or contains "max"."""
    with suppress(OSError, ValueError):
        return [int(token) for token in file.read_text().split()]
    return []
