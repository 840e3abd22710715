"""Limits BLAS to one thread, as in every agent."""

from contextlib import AbstractContextManager, nullcontext
from os import environ

lazy from threadpoolctl import threadpool_limits

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
"""Environment variables for a process that has not imported NumPy yet."""


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context that limits BLAS to one thread in a process that has imported NumPy."""
    if SINGLE_THREAD_ENVIRONMENT.items() <= environ.items():
        return nullcontext()
    limits: AbstractContextManager[object] = threadpool_limits(1)
    return limits
