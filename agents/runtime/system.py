"""Platform-specific queries and settings. On other platforms, queries return None and settings are no-ops."""

import ctypes
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import resource

_TCPI_BYTES_RECEIVED = slice(128, 136)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def read_tcp_received_bytes(descriptor: int) -> int | None:
    """Return the kernel's count of bytes received on the TCP socket `descriptor`; None if unavailable."""
    if sys.platform == "linux":
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
            tcp_info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCPI_BYTES_RECEIVED.stop)
            if len(tcp_info) == _TCPI_BYTES_RECEIVED.stop:
                return int.from_bytes(tcp_info[_TCPI_BYTES_RECEIVED], sys.byteorder)
    return None


def read_memory_mb() -> tuple[float | None, float | None]:
    """Return this process's peak resident set size and current proportional set size (PSS), in MB."""
    return _read_proc_field_mb("status", "VmHWM:"), _read_proc_field_mb("smaps_rollup", "Pss:")


def raise_descriptor_limit(required_count: int) -> None:
    """Raise the soft open-file limit to `required_count`, or raise `ValueError` if the hard limit is lower.

    ZeroMQ busy-loops without an error when it runs out of descriptors.
    """
    if sys.platform == "win32":
        return
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard_limit < required_count:
        raise ValueError(
            f"This swarm needs {required_count} open files per process, but `ulimit -Hn` allows {hard_limit}."
        )
    if 0 <= soft_limit < required_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_count, hard_limit))


def lower_thread_priority() -> None:
    """Increase the calling thread's nice value, so that messaging threads are scheduled first."""
    if sys.platform == "linux":
        thread_id = threading.get_native_id()
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread_id, os.getpriority(os.PRIO_PROCESS, thread_id) + 8)


def _read_proc_field_mb(file: str, label: str) -> float | None:
    """Return the kB field `label` of `file` in /proc/self, converted to MB, or None if unavailable."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/self", file).read_text().split(label)[1].split()[0]) * 1024 / 1e6
    return None


def configure_malloc() -> None:
    """Make glibc retain freed blocks up to 32 MB. Page faults take up to a fifth of a fit's time."""
    with suppress(AttributeError):  # only glibc has mallopt
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in {_M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26, _M_ARENA_MAX: 1}.items():
            mallopt(option, value)
