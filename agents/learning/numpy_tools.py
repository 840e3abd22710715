"""Defers the import of `numpy.f2py` and `numpy.testing`.

SciPy imports both by `from numpy import *`, and no run uses either. They add up to 30% to a small run, as
they import `unittest`, and pytest if it is installed.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np


class _ModuleProxy(ModuleType):
    """Imports the module of its name on the first attribute access.

    Unlike `LazyLoader`, it needs no entry in `sys.modules`, where it would break a caller's iteration.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self.__name__), name)

    def __dir__(self) -> list[str]:
        return dir(import_module(self.__name__))


def defer_numpy_tools() -> None:
    """Bind a proxy in `numpy` for each module, until its import replaces that. Call it before SciPy's."""
    for name in ("f2py", "testing"):
        vars(np).setdefault(name, _ModuleProxy(f"numpy.{name}"))
