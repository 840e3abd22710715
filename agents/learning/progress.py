"""Progress logging for long-running solvers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PROGRESS_LOGGER = logging.getLogger("swarmsbl.progress")
PROGRESS_LOGGER.setLevel(logging.INFO)
PROGRESS_LOGGER.propagate = False


@contextmanager
def forward_progress(callback: Callable[[str], None]) -> Iterator[None]:
    """Pass each progress message of this process's solvers to `callback` while the context is active."""

    class CallbackHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            callback(record.getMessage())

    PROGRESS_LOGGER.addHandler(handler := CallbackHandler())
    try:
        yield
    finally:
        PROGRESS_LOGGER.removeHandler(handler)
