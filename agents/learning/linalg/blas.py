"""Calls BLAS and LAPACK in place without the GIL, which the wrappers in `scipy.linalg.blas` hold."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from .gram import Array

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call_routine(name: str, flags: str, *arguments: int | float | Array) -> int:
    """Call the Fortran routine `name` with a character per letter of `flags`, and then `arguments`.

    A matrix must have contiguous columns, and stands for itself and its leading dimension.
    Returns LAPACK's `info`.
    """
    # On a little-endian machine, a pointer to 64 bits also serves a library with 32-bit integers.
    info = ctypes.c_int64()
    pointers: list[Any] = [letter.encode() for letter in flags]
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            assert argument.dtype == np.float64 and (len(argument) == 1 or argument.strides[0] == 8)
            leading_dimension = ctypes.c_int64(max(argument.strides[1] // 8, len(argument)))
            pointers += [ctypes.c_void_p(argument.ctypes.data), ctypes.byref(leading_dimension)]
        elif isinstance(argument, float):
            pointers.append(ctypes.byref(ctypes.c_double(argument)))
        else:
            pointers.append(ctypes.byref(ctypes.c_int64(argument)))
    _load_routine(name)(*pointers, *[ctypes.byref(info)] * (name in cython_lapack.__pyx_capi__))
    return info.value


@cache
def _load_routine(name: str) -> Callable[..., None]:
    """Return the routine `name` of SciPy's Cython interface. ctypes releases the GIL while it runs."""
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    return ctypes.CFUNCTYPE(None)(_get_capsule_pointer(capsule, _get_capsule_name(capsule)))
