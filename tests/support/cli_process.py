"""Runs `swarmsbl` in a process that is forked from a server with the imports done.

That saves up to a second per command. The documentation's examples, and one test each of hosts, nodes and
signals, start new interpreters, so they cover the imports themselves.
"""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pytest import MonkeyPatch
from shortcuts import active_shortcuts

from swarmsbl.__main__ import main

TIMEOUT_S = 200
PRELOADED_MODULES = [
    "__main__",
    __name__,
    "swarmsbl.agents.missions.live",
    "swarmsbl.coordinator.cli.app",
    "swarmsbl.coordinator.cli.console",
    "swarmsbl.coordinator.report.run",
    "swarmsbl.coordinator.checks.field",
    "swarmsbl.protocols.masking.pairwise_masks",
    "swarmsbl.scenarios.worlds.survey",
    "charset_normalizer",
    "scipy.sparse.csgraph",
    "scipy.spatial",
    "typer._adapters",  # Typer imports it, and so Pydantic, to parse the first option
]


class ForkedCommand:
    """A forked `swarmsbl` process, with the part of the `subprocess.Popen` interface that the tests use."""

    def __init__(self, arguments, directory):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        readers, writers = zip(context.Pipe(duplex=False), context.Pipe(duplex=False), strict=True)
        self.args = arguments
        self.stdout, self.stderr = (os.fdopen(os.dup(reader.fileno())) for reader in readers)
        self._process = context.Process(
            target=run_main, args=(arguments, directory, dict(os.environ), writers, active_shortcuts)
        )
        self._process.start()
        self.pid = self._process.pid
        for connection in (*readers, *writers):
            connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()
        self.stderr.close()
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, signal_number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def kill(self):
        self._process.kill()

    def wait(self, timeout=TIMEOUT_S):
        """Return the exit status. After `timeout` seconds, kill the process and raise `TimeoutExpired`."""
        self._process.join(timeout)
        if self.returncode is None:
            self.kill()
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=TIMEOUT_S):
        """Wait for the exit as `wait` does, and return the unread standard output and error."""
        with ThreadPoolExecutor() as executor:
            outputs = [executor.submit(stream.read) for stream in (self.stdout, self.stderr)]
            try:
                self.wait(timeout)
            finally:
                self.kill()  # after an exception, so that the readers reach the end of their streams
        return tuple(output.result() for output in outputs)


def start_command(arguments, directory, **options):
    """Start `swarmsbl` with `arguments` in `directory`, and return the process, whose output is piped text.

    With `options` for `subprocess.Popen`, it starts a new interpreter.
    """
    if not options and sys.platform == "linux":
        return ForkedCommand(arguments, directory)
    command = [sys.executable, "-P", "-m", "swarmsbl", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=directory, **pipes, **options)


def run_command(arguments, directory, **options):
    """Run `swarmsbl` as `start_command` does, and return the completed process."""
    with start_command(arguments, directory, **options) as process:
        try:
            outputs = process.communicate(timeout=TIMEOUT_S)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, *outputs)


def run_main(arguments, directory, environment, writers, shortcuts):
    """Apply `shortcuts`, and call the entry point with standard output and error redirected to `writers`."""
    for shortcut in shortcuts:
        shortcut(MonkeyPatch())
    for descriptor, writer in enumerate(writers, 1):
        with writer:
            os.dup2(writer.fileno(), descriptor)
    # The inherited streams have cached whether their former files were seekable.
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["swarmsbl", *arguments]
    main()
