"""Runs a command's final jobs, such as predictions and figures, in forked processes.

Threads would not help, because matplotlib and SciPy's LAPACK hold the GIL. Each process has a pipe of its
own: a `ProcessPoolExecutor` shares one, and hangs if a worker is terminated while it sends a result.
"""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
lazy import multiprocessing
lazy from multiprocessing.connection import Connection

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}

_process_count = ContextVar("process_count", default=1)


@contextmanager
def use_all_cores() -> Iterator[None]:
    """Allow one process per core. For the CLI only: a library caller may hold locks that a fork breaks."""
    with _process_count.set(len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1):
        yield


def run_parallel[T](jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Return the results of `jobs` in order. The jobs are assigned to processes round-robin."""
    batch_count = max(min(_process_count.get(), len(jobs)), 1)

    def run_batch(batch_index: int) -> list[T]:
        return [job() for job in jobs[batch_index::batch_count]]

    with ExitStack() as stack:
        getters = [
            stack.enter_context(run_in_background(partial(run_batch, batch_index)))
            for batch_index in range(1, batch_count)
        ]
        batches = [run_batch(0), *(get_result() for get_result in getters)]
    return [batches[index % batch_count][index // batch_count] for index in range(len(jobs))]


@contextmanager
def run_in_background[T](job: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start `job` in a child process, and yield a function to call once for its result.

    That function runs `job` itself if the child did not start, failed or warned, so the parent raises every
    error and warning. The child is terminated when the block ends.
    """
    if _process_count.get() == 1:
        yield job
        return
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_run_child, args=(job, receiver, sender))

    def get_result() -> T:
        with suppress(EOFError, OSError):
            result: T = receiver.recv()
            return result
        return job()

    try:
        # Python warns of forking beside the progress spinner's thread, which no job uses.
        with sender, _block_stop_signals(), suppress(OSError), warnings.catch_warnings(action="ignore"):
            process.start()
        yield get_result
    finally:
        receiver.close()
        if process.is_alive():
            process.terminate()  # the CLI's SIGTERM handler lets the child remove a partly written file
            process.join()


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM, so that a child forked in the block gets neither before it is ready."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _run_child(job: Callable[[], object], receiver: Connection, sender: Connection) -> None:
    """Send the result of `job` to `sender`, or nothing on an exception, a warning or a stop signal."""
    receiver.close()  # so that `send` fails instead of blocking if the parent is killed
    warnings.simplefilter("error", RuntimeWarning)
    warnings.simplefilter("error", UserWarning)
    with suppress(BaseException):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        try:
            sender.send(job())
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
