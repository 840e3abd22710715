"""Runs long computations in worker threads, so that the event loop keeps serving the sockets."""

import socket
import threading
from collections import deque
from concurrent.futures import Future
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import Any

from ...protocols.core.requests import Work
from . import system

type _WorkQueue = SimpleQueue[tuple[Work, Context]]


class WorkExecutor:
    """An unbounded thread pool that appends each finished `Work` and its future to `results`."""

    def __init__(self) -> None:
        self.results: deque[tuple[Work, Future[Any]]] = deque()
        self._idle_workers: dict[bool, list[_WorkQueue]] = {False: [], True: []}
        """The queues of the idle threads, keyed by whether they have high priority."""
        self._reader, self._writer = socket.socketpair()
        self.wakeup_descriptor = self._reader.fileno()
        """Becomes readable with each result, which wakes the event loop."""

    def submit_work(self, work: Work, high_priority: bool = False) -> None:
        """Run `work` in an idle or new thread. Unless `high_priority`, it gets a lower CPU priority."""
        # Work of an abandoned attempt cannot be cancelled, so new work never queues behind it.
        if idle_queues := self._idle_workers[high_priority]:
            work_queue = idle_queues.pop()
        else:
            threading.Thread(
                target=self._run_worker, args=[work_queue := SimpleQueue(), high_priority], daemon=True
            ).start()
        work_queue.put((work, copy_context()))

    def clear_wakeup(self) -> None:
        """Consume pending notifications from `wakeup_descriptor`."""
        self._reader.recv(64)

    def _run_worker(self, work_queue: _WorkQueue, high_priority: bool) -> None:
        """Run the work in `work_queue` indefinitely.

        Threads are reused, since starting one costs as much as a small fit.
        """
        if not high_priority:
            system.lower_thread_priority()
        while True:
            self.results.append(_run_work(*work_queue.get()))
            self._idle_workers[high_priority].append(work_queue)
            self._writer.send(b"!")


def _run_work(work: Work, context: Context) -> tuple[Work, Future[Any]]:
    """Run `work` in `context`, and return it with a future that holds its result or exception."""
    future: Future[Any] = Future()
    try:
        future.set_result(context.run(work.task))
    except BaseException as error:  # even SystemExit, or the agent would wait for this thread for ever
        future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
    return work, future
