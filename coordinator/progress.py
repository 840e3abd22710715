"""Progress output on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.text import Text

LOG_INTERVAL_S = 10.0
"""The interval between status lines where standard error is not a terminal."""


class Progress:
    """A progress sink that discards everything, as the library does."""

    is_interactive = False
    """Whether `set_status` updates a line on a terminal."""

    def set_status(self, status_text: str) -> None:
        """Replace the transient status line by `status_text`."""

    def log_message(self, message: str) -> None:
        """Print `message` as a permanent line."""


class _LogProgress(Progress):
    """Progress for a file or a pipe, where no line can be replaced."""

    def __init__(self) -> None:
        self._last_log_time = time.monotonic()

    def set_status(self, status_text: str) -> None:
        """Log `status_text` if nothing was logged for `LOG_INTERVAL_S`."""
        if time.monotonic() - self._last_log_time > LOG_INTERVAL_S:
            self.log_message(status_text)

    def log_message(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)
        self._last_log_time = time.monotonic()


@contextmanager
def open_terminal_progress() -> Iterator[Progress]:
    """Yield a `Progress` with a spinner if standard error is a terminal, or else one that logs lines."""
    if not sys.stderr.isatty():
        yield _LogProgress()
        return
    with Console(stderr=True).status("Reading the scenario") as status:

        class SpinnerProgress(_LogProgress):
            is_interactive = True

            def set_status(self, status_text: str) -> None:
                status.update(Text(status_text))

        yield SpinnerProgress()
