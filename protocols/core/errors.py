"""The exceptions that abort a run. A plug-in's error is reported with the plug-in's name and traceback."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import dropwhile

_PACKAGE_DIRECTORY = __file__.rpartition("protocols")[0]
_INTERNAL_DIRECTORIES = tuple(
    _PACKAGE_DIRECTORY + name for name in ("agents", "coordinator", "protocols", "scenarios")
)


class GaveUp(Exception):
    """A protocol or mission cannot produce a correct result. The run fails with this exception's message."""


class Refusal(GaveUp):
    """The user's data or settings are invalid, so the run ends as for any invalid input."""


class PluginFault(GaveUp):
    """A plug-in raised an exception or violated its interface contract."""


@contextmanager
def attribute_errors_to(source: str) -> Iterator[None]:
    """Re-raise an exception from the block as a `PluginFault` that names `source`.

    `GaveUp` propagates unchanged, since its message is already written for the user.
    """
    try:
        yield
    except GaveUp, StopIteration:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        cause = "".join(traceback.format_exception_only(error)).rstrip()
        raise PluginFault(
            f"{source} raised {type(error).__name__}.\n{format_user_traceback(frames)}{cause}"
        ) from error


def format_user_traceback(frames: Iterable[traceback.FrameSummary]) -> str:
    """Format `frames` as a traceback, omitting the internal frames before the first one in user code."""
    user_frames = list(dropwhile(_is_internal, frames))
    lines = traceback.format_list(user_frames)
    return "".join(["Traceback (most recent call last):\n", *lines]) if lines else ""


def _is_internal(frame: traceback.FrameSummary) -> bool:
    is_stdlib_wrapper = frame.filename.endswith(("contextlib.py", "importlib/__init__.py"))
    return is_stdlib_wrapper or frame.filename.startswith((*_INTERNAL_DIRECTORIES, "<frozen"))
