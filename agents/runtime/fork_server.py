"""Starts local agents: `python -m swarmsbl.agents.runtime.fork_server [PORT KIND PLUGINS]`.

This process never holds any readings. It imports once and forks each agent, which costs a tenth of a new
interpreter's time and memory. Its standard input is a socket, on which it accepts runs sequentially. With
arguments it runs a single agent instead, for systems where forking is unsafe.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import NamedTuple
lazy import fcntl

from ...protocols.masking.key_exchange import KEY_BYTES
from ...protocols.plugins.registry import PROTOCOLS
from .. import plugins
from ..messaging.local_secret import LocalSecret
from ..missions.estimators import ESTIMATORS
from ..missions.registry import get_task_type
from ..missions.task import MissionKind
from .options import AgentOptions
from .process import run_agent
from .system import configure_malloc
lazy from ...protocols.masking.pairwise_masks import PairwiseMasks

_LAZY_MODULES = ("scipy.special", "scipy.spatial", "scipy.sparse.csgraph")
"""Imported lazily elsewhere, which would cost each agent 0.1 s. Here it overlaps the coordinator's start."""
_MAX_REQUEST_BYTES = 2**17
SECRET_VARIABLE = "SWARMSBL_RUN_SECRET"
"""Passes a run's secret to a single agent. Unlike its arguments, its environment is private."""


class Request(NamedTuple):
    """A request for the agents of one run."""

    arguments: list[str]
    """The secret, the coordinator's port, the mission kind and the plug-ins."""
    agent_count: int
    needs_lazy_modules: bool


def start_fork_server(server_socket: socket.socket, client_socket: socket.socket) -> int:
    """Fork a server that reads requests from `server_socket`, and return its PID.

    The child closes `client_socket`.
    """

    def run_server() -> None:
        client_socket.close()
        os.dup2(server_socket.fileno(), 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        warnings.simplefilter("ignore")
        main()

    _preload_modules(MissionKind.FIELD)
    os.setpgid(pid := _fork_child(run_server), pid)
    return pid


def main(*arguments: str) -> None:
    """Serve run requests from standard input, or run one agent if `arguments` are given."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator ends the run
    os.dup2(2, 1)  # show a plug-in's output to the user on stderr
    sys.stdout = sys.stderr
    if arguments:
        return _start_with_plugins([os.environ.pop(SECRET_VARIABLE), *arguments], run_agent)
    gc.disable()
    _preload_modules(MissionKind.FIELD)
    _preload_masking()
    import_module("zmq.utils.garbage")  # which pyzmq imports at its first zero-copy send
    server_socket = socket.socket(fileno=os.dup(0))
    for name in _LAZY_MODULES:
        if not select.select([0], [], [], 0)[0]:  # a waiting request may not need it
            import_module(name)
    with suppress(ConnectionError):
        while (message := socket.recv_fds(server_socket, _MAX_REQUEST_BYTES, 2))[0]:
            request, pipes = Request(*json.loads(message[0])), message[1]
            for name in _LAZY_MODULES if request.needs_lazy_modules else ():
                import_module(name)
            job_pid = _fork_child(partial(_run_job, server_socket, pipes, request))
            for pipe in pipes:
                os.close(pipe)
            os.waitpid(job_pid, 0)
            server_socket.send(b"!")


def _preload_modules(kind: MissionKind) -> None:
    """Load the modules and the decoders of the mission `kind`, so that forked agents share them."""
    get_task_type(kind).compile_decoders()
    PROTOCOLS.list_builtin_names()
    ESTIMATORS.list_builtin_names()


def _preload_masking() -> None:
    """Import the ciphers of secure aggregation and use them once, which would cost each agent 20 ms."""
    masks = PairwiseMasks(bytes(KEY_BYTES))
    masks.add_partners([masks.public_key])


def _fork_child(child_main: Callable[[], object]) -> int:
    """Fork a process that runs `child_main`, and return its PID.

    It exits with 1 on a truthy result or an exception.
    """
    gc.freeze()  # or the collector would touch, and so copy, every shared page
    if pid := os.fork():
        return pid
    try:
        gc.enable()
        os._exit(bool(child_main()))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _run_job(server_socket: socket.socket, pipes: list[int], request: Request) -> None:
    """Fork the agents of one run, as `request` specifies, and wait for them.

    Each run has a separate process, so that its plug-ins cannot affect the next. `pipes` holds the descriptor
    whose closing kills the agents, and the one that reports their exits.
    """
    server_socket.close()
    liveness_pipe, exit_pipe = pipes
    os.dup2(liveness_pipe, 0)
    _start_with_plugins(request.arguments, partial(_fork_agents, request.agent_count, exit_pipe))


def _start_with_plugins(arguments: Sequence[str], run_agents: Callable[[AgentOptions], object]) -> None:
    """Parse `arguments` (secret, port, mission kind, plug-ins), load the plug-ins, and call `run_agents`."""
    secret, port, kind, plugins_json = arguments
    with plugins.load_plugins(plugins.deserialize_plugins(plugins_json)):
        _preload_modules(MissionKind(kind))
        run_agents(AgentOptions(("127.0.0.1", int(port)), secret=LocalSecret.fromhex(secret)))


def _fork_agents(agent_count: int, exit_pipe: int, options: AgentOptions) -> None:
    """Fork `agent_count` agents with `options`, and write each one's PID to `exit_pipe` when it exits."""

    def run_child() -> str:
        _kill_on_stdin_close()
        return run_agent(options)

    configure_malloc()
    for _ in range(agent_count):
        _fork_child(run_child)
    for _ in range(agent_count):
        pid, _ = os.wait()
        with suppress(BrokenPipeError):
            os.write(exit_pipe, b"%d\n" % pid)


def _kill_on_stdin_close() -> None:
    """Have the kernel kill this process when standard input closes, even if it is stopped or inside BLAS."""
    pipe = os.open("/proc/self/fd/0", os.O_RDONLY | os.O_NONBLOCK)  # reopened: each description has one owner
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(pipe, 1)
        os._exit(1)  # standard input was already closed


if __name__ == "__main__":
    main(*sys.argv[1:])
