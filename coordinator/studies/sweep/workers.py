"""Worker pools for a sweep: local processes, the calling process, or a Dask cluster."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from queue import LifoQueue

from ....agents import plugins
from ....scenarios.errors import BadInput
from ....scenarios.resource_limits import get_cpu_limit
from ...blas_threads import SINGLE_THREAD_ENVIRONMENT
from ...progress import Progress
from .job import encode_failure, run_encoded_job

MAX_JOBS = 1024
MAX_ATTEMPTS = 2  # a worker may be killed for reasons that have nothing to do with its run


@dataclass(frozen=True)
class WorkerPool:
    """Runs encoded jobs. `submit` returns a future of the encoded response."""

    description: str
    get_capacity: Callable[[], int]
    """Returns how many jobs to keep in flight."""
    submit: Callable[[str], Future[str]]


def open_worker_pool(
    worker_count: int | None, dask_address: str | None, progress: Progress
) -> AbstractContextManager[WorkerPool]:
    """Return a context with `worker_count` local processes, or the Dask cluster at `dask_address`."""
    if dask_address is not None and worker_count is not None:
        raise BadInput("--jobs is for this machine's cores, and --dask for a cluster. Give one of the two.")
    if worker_count is not None and not 1 <= worker_count <= MAX_JOBS:
        raise BadInput(f"--jobs must be between 1 and {MAX_JOBS:,}, but is {worker_count}.")
    return (
        _open_local_pool(worker_count or get_cpu_limit())
        if dask_address is None
        else _open_dask_pool(dask_address, progress)
    )


def open_inline_pool() -> AbstractContextManager[WorkerPool]:
    """Return a context with a pool that runs jobs in this process, for objects that cannot leave it."""

    def submit(encoded_job: str) -> Future[str]:
        future: Future[str] = Future()
        future.set_result(run_encoded_job(encoded_job))
        return future

    return nullcontext(WorkerPool("this process", lambda: 1, submit))


class _Worker:
    """One subprocess that runs one job at a time, so that a crash is attributed to its job."""

    def __init__(self, plugin_argument: str) -> None:
        self._plugin_argument = plugin_argument
        self._process: subprocess.Popen[str] | None = None
        self._is_shut_down = False

    def run_job(self, encoded_job: str) -> str:
        """Return the response to `encoded_job`, restarting the subprocess up to `MAX_ATTEMPTS` times."""
        for _ in range(MAX_ATTEMPTS):
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", run_encoded_job.__module__, self._plugin_argument],
                stdin=subprocess.PIPE,  # it dies when this closes, however the sweep ends
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | SINGLE_THREAD_ENVIRONMENT,
                process_group=0,  # Ctrl-C is for the sweep alone; a new session would reset `nice`
            )
            assert process.stdin and process.stdout
            with suppress(OSError, ValueError):  # it has died, or was shut down
                print(encoded_job, file=process.stdin, flush=True)
                if not self._is_shut_down and (response := process.stdout.readline()).endswith("\n"):
                    return response
            self.close()
            if self._is_shut_down:
                break
        return encode_failure(f"Its worker died {MAX_ATTEMPTS} times, with exit status {process.returncode}.")

    def shut_down(self) -> None:
        """Kill the subprocess, and prevent restarts. It may be called from another thread."""
        self._is_shut_down = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        """Kill the subprocess and reap it."""
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()
            process.wait()


@contextmanager
def _open_local_pool(worker_count: int) -> Iterator[WorkerPool]:
    """Yield a pool of `worker_count` local subprocesses."""
    workers = [_Worker(plugins.serialize_active_plugins()) for _ in range(worker_count)]
    idle_workers: LifoQueue[_Worker] = LifoQueue()
    for worker in workers:
        idle_workers.put(worker)

    def run_on_idle_worker(encoded_job: str) -> str:
        worker = idle_workers.get()
        try:
            return worker.run_job(encoded_job)
        finally:
            idle_workers.put(worker)

    executor = ThreadPoolExecutor(worker_count)
    try:
        description = f"{worker_count} local worker{'s' * (worker_count > 1)}"
        yield WorkerPool(
            description,
            lambda: 2 * worker_count,
            lambda encoded_job: executor.submit(run_on_idle_worker, encoded_job),
        )
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.shut_down()
        executor.shutdown()
        for worker in workers:
            worker.close()


@contextmanager
def _open_dask_pool(address: str, progress: Progress) -> Iterator[WorkerPool]:
    """Yield a pool that submits jobs to the Dask scheduler at `address`."""
    try:
        from distributed import Client
        from distributed.comm import resolve_address
    except ImportError:
        raise BadInput("--dask needs Dask: pip install 'dask[distributed]'.") from None

    for name in ("distributed", "distributed.client"):  # they log tracebacks of what is reported below
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        resolve_address(address)  # a Client given a malformed one hangs as it closes
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BadInput(f"--dask: no scheduler answers at {address!r}: {error}.") from None

    def count_threads() -> int:
        return int(sum(client.nthreads().values()))

    def submit(encoded_job: str) -> Future[str]:
        future: Future[str] = Future()
        task = client.submit(
            _run_cluster_job, client.id, encoded_job, plugins.serialize_active_plugins(), pure=False
        )
        pending_tasks.add(task)

        def resolve_future(_: object) -> None:
            try:
                future.set_result(task.result())
            except BaseException as error:  # a cluster error, not a run error
                future.set_exception(OSError(f"The Dask cluster failed: {error!r}."))
            pending_tasks.discard(task)

        task.add_done_callback(resolve_future)
        return future

    pending_tasks: set[object] = set()  # Dask cancels a task that nothing references
    with client:
        if not (thread_count := count_threads()):
            progress.log_message(
                f"The scheduler at {address} has no workers yet. The runs will wait for them."
            )
        try:
            yield WorkerPool(
                f"Dask at {address} ({thread_count} threads)", _cache_capacity(count_threads), submit
            )
        finally:
            with suppress(Exception):  # the cluster has gone, and these processes with it
                client.cancel(list(pending_tasks))
                client.run(_shut_down_cluster_workers, client.id)


_cluster_workers: defaultdict[str, dict[int, _Worker]] = defaultdict(dict)
"""In a Dask worker: each thread's subprocess, by sweep id."""


def _run_cluster_job(sweep_id: str, encoded_job: str, plugin_argument: str) -> str:
    """Run `encoded_job` in a subprocess, because Dask fails every task of a worker that dies."""
    return (
        _cluster_workers[sweep_id]
        .setdefault(threading.get_ident(), _Worker(plugin_argument))
        .run_job(encoded_job)
    )


def _shut_down_cluster_workers(sweep_id: str) -> None:
    """Kill this Dask worker's subprocesses for sweep `sweep_id`."""
    for worker in _cluster_workers.pop(sweep_id, {}).values():
        worker.shut_down()
        worker.close()


def _cache_capacity(count_threads: Callable[[], int]) -> Callable[[], int]:
    """Return a function for the cluster's job capacity, refreshed every 5 s as workers may join."""

    @lru_cache(1)
    def get_capacity(_: float) -> int:
        try:
            return 4 * max(count_threads(), 2)
        except Exception as error:
            raise OSError(f"The Dask cluster failed: {error!r}.") from None

    return lambda: get_capacity(time.monotonic() // 5)
