"""Starts one process per agent on this machine, and leaves none behind."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol

from ...agents import plugins
from ...agents.missions.task import Task
from ...agents.runtime import fork_server
from ..blas_threads import SINGLE_THREAD_ENVIRONMENT

USE_FORK_SERVER = sys.platform == "linux"
_EXIT_TIMEOUT_S = 10

_current_server: ContextVar[_ForkServer | None] = ContextVar("shared", default=None)


class LocalAgents(Protocol):
    """The agent processes of one run."""

    def get_exited_pids(self) -> set[int]:
        """Return the pids of the agents that have exited."""

    def have_all_exited(self) -> bool:
        """Return whether every agent has exited."""

    def close(self) -> None:
        """Kill the agents that are still running."""


@contextmanager
def ensure_fork_server(fork_from_self: bool = False) -> Iterator[None]:
    """Provide a fork server for all runs in the block, which use it one at a time.

    Set `fork_from_self` only in a process with no data, threads or plug-ins yet. The server is then a fork of
    it, and need not repeat its imports.
    """
    with ExitStack() as stack:
        if USE_FORK_SERVER and not ((server := _current_server.get()) and server.is_idle()):
            stack.callback(
                _current_server.reset,
                _current_server.set(stack.enter_context(closing(_ForkServer(fork_from_self)))),
            )
        yield


@contextmanager
def launch_local_agents(
    port: int, secret: bytes, task: Task[Any, Any], agent_count: int
) -> Iterator[LocalAgents]:
    """Start `agent_count` agents for `task`, which connect to `port` with `secret`."""
    arguments = [str(port), task.kind, plugins.serialize_active_plugins()]
    with ensure_fork_server():
        server = _current_server.get() if USE_FORK_SERVER else None
        with closing(
            _ForkedAgents(
                server, fork_server.Request([secret.hex(), *arguments], agent_count, task.needs_lazy_modules)
            )
            if server
            else _SpawnedAgents(arguments, secret, agent_count)
        ) as agents:
            yield agents


def _spawn_interpreter(arguments: list[str], stdin: int, **environment: str) -> subprocess.Popen[bytes]:
    """Start the fork server's module in a new interpreter, with `arguments` and the descriptor `stdin`."""
    return subprocess.Popen(
        # -P keeps the user's own files, such as a random.py, off the import path.
        [sys.executable, "-P", "-W", "ignore", "-m", fork_server.__name__, *arguments],
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        env=os.environ | SINGLE_THREAD_ENVIRONMENT | environment,
        process_group=0,  # Ctrl-C is for the coordinator; a new session would reset `nice`
    )


class _ForkServer:
    """The client side of the process that forks the agents."""

    def __init__(self, fork_from_self: bool) -> None:
        self._socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._is_busy = False
        with server_socket:
            self._process = None if fork_from_self else _spawn_interpreter([], server_socket.fileno())
            self._pid = (
                self._process.pid
                if self._process
                else fork_server.start_fork_server(server_socket, self._socket)
            )

    def request_agents(self, request: fork_server.Request, pipes: list[int]) -> None:
        """Send the server the `request` for a run, and the descriptors `pipes`."""
        self._is_busy = True
        with suppress(ConnectionError):  # the server has died, which `has_finished` reports
            socket.send_fds(self._socket, [json.dumps(request).encode()], pipes)

    def has_finished(self, timeout_s: float = 0) -> bool:
        """Return whether the server reports the end of a run, or dies, within `timeout_s`."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * timeout_s))

    def is_idle(self) -> bool:
        """Wait for the previous run's agents to exit, and return whether the server can take another run."""
        with suppress(ConnectionError):
            if self._is_busy and self.has_finished(_EXIT_TIMEOUT_S) and self._socket.recv(1):
                self._is_busy = False
        return not self._is_busy and not self.has_finished()  # the socket of a dead server stays readable

    def close(self) -> None:
        """Kill the server and every process that it forked."""
        try:
            self.is_idle()
        finally:
            self._socket.close()
            with suppress(ProcessLookupError, ChildProcessError):
                os.killpg(self._pid, signal.SIGKILL)
                self._process.wait() if self._process else os.waitpid(self._pid, 0)


class _ForkedAgents:
    """Agents that a `_ForkServer` started."""

    def __init__(self, server: _ForkServer, request: fork_server.Request) -> None:
        self._server, self._exit_notices = server, b""
        # The agents exit when this pipe closes, however this process ends.
        liveness_reader, self._liveness_pipe = os.pipe()
        self._exit_pipe, exit_writer = os.pipe()
        os.set_blocking(self._exit_pipe, False)
        server.request_agents(request, [liveness_reader, exit_writer])
        os.close(liveness_reader)
        os.close(exit_writer)

    def get_exited_pids(self) -> set[int]:
        with suppress(BlockingIOError):
            self._exit_notices += os.read(self._exit_pipe, 2**16)
        return set(map(int, self._exit_notices.split()))

    def have_all_exited(self) -> bool:
        return self._server.has_finished()

    def close(self) -> None:
        os.close(self._liveness_pipe)
        os.close(self._exit_pipe)


class _SpawnedAgents:
    """Agents in new interpreters, for systems where forking is not safe."""

    def __init__(self, arguments: list[str], secret: bytes, agent_count: int) -> None:
        environment = {fork_server.SECRET_VARIABLE: secret.hex()}
        self._processes = [
            _spawn_interpreter(arguments, subprocess.DEVNULL, **environment) for _ in range(agent_count)
        ]

    def get_exited_pids(self) -> set[int]:
        return {process.pid for process in self._processes if process.poll() is not None}

    def have_all_exited(self) -> bool:
        return len(self.get_exited_pids()) == len(self._processes)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
