"""The `swarmsbl` command. Each subcommand loads what it needs only when it runs, so `--help` is quick."""

import gc
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from importlib import import_module
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, NoReturn
lazy from importlib.metadata import version

import typer

from ...protocols.core.errors import PluginFault
from ...scenarios.errors import BadInput
from ...scenarios.tables.column_names import escape_control_characters
from ..parallel import use_all_cores
lazy from ...agents.learning.numpy_tools import defer_numpy_tools
lazy from ...agents.runtime.system import configure_malloc
lazy from ...scenarios.config.validation import activate_plugins
lazy from ..drivers.launcher import ensure_fork_server

COMMANDS = (
    "run",
    "scenarios",
    "map",
    "graph",
    "compare",
    "sweep",
    "paper",
    "report",
    "coordinator",
    "agent",
    "node",
    "status",
    "secret",
)
"""Each is the function `run_command` in the module of that name."""

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _wrap_command(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` wrapped to start any fork server first, while this process has no data.

    The wrapper loads any plug-ins. In its signature, a dataclass parameter is replaced by its fields.
    """
    parameters, groups = list[Parameter](), dict[str, Any]()
    for parameter in signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)

    def run_command(**options: Any) -> None:
        with ExitStack() as stack:
            if "plugins" in options:
                defer_numpy_tools()
            if "in_memory" in options and not options["in_memory"]:
                stack.enter_context(ensure_fork_server(fork_from_self=not options["plugins"]))
            if "plugins" in options:  # its imports are faster before the garbage collector is enabled
                import_module(f"{__package__}.{'console' if 'settings' in options else 'join'}")
            configure_malloc()
            gc.freeze()
            gc.enable()
            if options.get("plugins"):
                stack.enter_context(activate_plugins(options["plugins"]))
            for name, group in groups.items():
                options[name] = group(*(options.pop(field.name) for field in fields(group)))
            command(**options)

    run_command.__doc__ = command.__doc__
    vars(run_command)["__signature__"] = Signature(
        [item.replace(kind=item.KEYWORD_ONLY) for item in parameters]
    )
    return run_command


for name in COMMANDS:
    app.command(name)(_wrap_command(import_module(f"{__package__}.commands.{name}").run_command))


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if `is_requested`."""
    if is_requested:
        print("swarmsbl", version("swarmsbl"))
        raise typer.Exit


@app.callback()
def _configure_app(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A robot swarm that maps a field by distributed sparse Bayesian learning, with every byte counted.

    Start with: swarmsbl run sinc
    """


def main() -> None:
    """Run the CLI, and convert errors to one message and an exit status."""
    if not callable(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with use_all_cores():
            app(prog_name="swarmsbl")
    except BadInput as error:
        _exit_with_error(str(error), 2)
    except (OSError, PluginFault) as error:
        _exit_with_error(str(error), 1)
    except MemoryError:
        _exit_with_error("This run needs more memory than there is.", 1)


def _exit_with_error(message: str, status: int) -> NoReturn:
    """Print `message` to standard error, and exit with `status`."""
    print("swarmsbl:", escape_control_characters(message, allowed_character="\n"), file=sys.stderr)
    sys.exit(status)
