"""The entry point of the `swarmsbl` command."""

import gc
import os
import signal
import sys


def main() -> None:
    """Run the command line, and exit with status 130 on SIGINT, even during imports.

    A node runs until it is stopped, so SIGINT and SIGTERM end it with status 0.
    """
    is_node, interrupted = sys.argv[1:2] == ["node"], False

    def handle_stop_signal(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    try:
        try:
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, handle_stop_signal)
            if is_node:
                signal.signal(signal.SIGTERM, handle_stop_signal)
            _run_cli()
        finally:
            if is_node:  # the interpreter restores the default handlers while it exits
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except BaseException:
        # A library interrupted during import may raise ImportError, or any other error, instead.
        if not interrupted:
            raise
        sys.exit(0 if is_node else 128 + signal.SIGINT)


def _run_cli() -> None:
    """Limit BLAS to one thread, then import and run the command line."""
    # Must precede the NumPy import. Agents are parallel processes, and one thread is bit-reproducible.
    from swarmsbl.coordinator.blas_threads import SINGLE_THREAD_ENVIRONMENT

    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    gc.disable()  # until the command begins: imports make many objects and no garbage
    from swarmsbl.coordinator.cli.app import main as run_app

    try:
        run_app()
    finally:
        gc.freeze()  # saves 40 ms of module teardown at exit


if __name__ == "__main__":
    main()
