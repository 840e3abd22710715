"""Validation of plug-in names and options before a run starts."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from ...agents import plugins
from ...protocols.core.errors import Refusal
from ...protocols.plugins.spec import PluginSpec
from ..errors import BadInput, format_suggestion

PLUGIN_LOADING_HINT = "If it is your own, pass its file or module as --plugin, or as plugins= in Python."


@contextmanager
def activate_plugins(plugin_sources: plugins.Plugins) -> Iterator[None]:
    """Register `plugin_sources` for the duration of the context. A load failure raises `BadInput`."""
    with ExitStack() as stack:
        try:
            stack.enter_context(plugins.load_plugins(plugin_sources))
        except Refusal as error:
            raise BadInput(str(error)) from None
        yield


def validate_plugin_spec(spec: PluginSpec) -> PluginSpec:
    """Return `spec`. Raises `BadInput` if its name is unknown or its options do not fit the signature."""
    registry = spec.registry
    if spec.name not in registry:
        hint = format_suggestion(spec.name, registry)
        raise BadInput(f"{registry.key}: there is no {spec}. {hint} {PLUGIN_LOADING_HINT}")
    table = f"{registry.key.partition('.')[0]}.options"
    signature = inspect.signature(spec.target)
    valid_options = [
        name for name in signature.parameters if spec.accepts_option(name) and not name.startswith("_")
    ]
    for option in spec.options:
        if not spec.accepts_option(option):
            hint = format_suggestion(option, valid_options) if valid_options else "It takes none."
            raise BadInput(f"{table}: the {spec} has no option {option!r}. {hint}")
    try:
        signature.bind(*[None] * registry.positional_count, **spec.options)
    except TypeError as error:
        raise BadInput(
            f"The {spec} is called with {registry.positional_count} argument(s) and then {table}: {error}."
        ) from None
    return spec


def validate_importable_by_workers(specs: Iterable[PluginSpec], alternative_hint: str) -> None:
    """Raise `BadInput`, with `alternative_hint`, if a subprocess cannot import one of `specs`."""
    for spec in specs:
        if not plugins.is_loadable_in_subprocess(spec):
            raise BadInput(
                f"The {spec} is known only to this process. Put it in a file or a module, and pass that "
                f"as plugins=; or {alternative_hint}."
            )
