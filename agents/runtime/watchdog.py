"""Detects code that blocks or spins in an agent's event loop, which the loop itself cannot detect."""

import sys
import threading
import traceback
from collections.abc import Callable
from contextvars import copy_context
from itertools import dropwhile
from types import FrameType

from ...protocols.core.errors import format_user_traceback
from ...protocols.plugins.spec import PluginSpec, ValidatedCoroutine

_CHECKS_PER_TIMEOUT = 8
"""Counting checks instead of seconds ignores a suspension of the entire process."""


class Watchdog:
    """A context manager that reports, from another thread, a block that runs longer than `timeout_s`."""

    def __init__(self, timeout_s: float, on_timeout: Callable[[str | None, str], None]) -> None:
        """Start monitoring. `on_timeout` receives the blocking plug-in (or None) and the traceback."""
        self._timeout_s, self._on_timeout = timeout_s, on_timeout
        self._loop_thread_id = threading.get_ident()
        self._call_count = 0
        self._socket_lock = threading.Lock()
        """Held by the loop, except while it runs the mission, since ZeroMQ sockets are not thread-safe."""
        self._socket_lock.acquire()
        self._stopped = threading.Event()
        threading.Thread(target=copy_context().run, args=[self._monitor_loop], daemon=True).start()

    def __enter__(self) -> None:
        """Start timing a call that may run the mission, and release the socket lock."""
        self._call_count += 1
        self._socket_lock.release()

    def __exit__(self, *_: object) -> None:
        self._socket_lock.acquire()

    def close(self) -> None:
        """Stop the monitor thread."""
        self._stopped.set()

    def _monitor_loop(self) -> None:
        """Call `on_timeout` when one call exceeds the timeout.

        Return after reporting a plug-in, or on `close`.
        """
        last_call_count, check_count = 0, 0
        while not self._stopped.wait(self._timeout_s / _CHECKS_PER_TIMEOUT):
            check_count = check_count + 1 if last_call_count == self._call_count else 0
            last_call_count = self._call_count
            if check_count >= _CHECKS_PER_TIMEOUT and self._socket_lock.acquire(blocking=False):
                try:
                    frame = sys._current_frames()[self._loop_thread_id]
                    plugin = _find_running_plugin(frame)
                    if plugin or check_count == _CHECKS_PER_TIMEOUT:
                        self._on_timeout(plugin, _format_stack(frame))
                    if plugin:
                        return
                finally:
                    self._socket_lock.release()


def _format_stack(innermost_frame: FrameType) -> str:
    """Format the stack that ends at `innermost_frame`, omitting the frames before the endpoint's."""
    frames = traceback.extract_stack(innermost_frame)
    return format_user_traceback(dropwhile(lambda frame: not frame.filename.endswith("endpoint.py"), frames))


def _find_running_plugin(innermost_frame: FrameType) -> str | None:
    """Return the name of the innermost plug-in on the stack that ends at `innermost_frame`, or None."""
    for frame, _ in traceback.walk_stack(innermost_frame):
        for value in frame.f_locals.values():
            spec = value.spec if isinstance(value, ValidatedCoroutine) else value
            if isinstance(spec, PluginSpec) and not spec.is_builtin:
                return str(spec)
    return None
