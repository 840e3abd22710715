"""Loads user-specified plug-ins for the duration of one call."""

import hashlib
import inspect
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module, invalidate_caches
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

from ..protocols.core.errors import Refusal, attribute_errors_to
from ..protocols.plugins.registry import (
    Registrations,
    get_package_name,
    list_installed_packages,
    scoped_registrations,
)
from ..protocols.plugins.spec import PluginSpec

type PluginName = str | os.PathLike[str]


class PluginSource(NamedTuple):
    """The location from which another process can load the same plug-in."""

    name: str
    """An absolute path, or a module name."""
    import_directory: str
    """The directory that is appended to `sys.path` for its imports."""


type Plugins = PluginName | Iterable[PluginName | PluginSource] | None

_active_plugins: ContextVar[tuple[PluginSource, ...]] = ContextVar("active", default=())
_loaded_plugins: dict[PluginSource, tuple[str, Registrations]] = {}
"""Each plug-in's source checksum and registrations. A module is executed once, but may serve many calls."""


@contextmanager
def load_plugins(requested_plugins: Plugins) -> Iterator[None]:
    """Activate `requested_plugins` within the block.

    Raise `Refusal` if one cannot be found or two register the same name, and `PluginFault` if one fails to
    load.
    """
    items = (
        [requested_plugins] if isinstance(requested_plugins, str | os.PathLike) else requested_plugins or ()
    )
    plugins = (
        *_active_plugins.get(),
        *(item if isinstance(item, PluginSource) else _resolve_plugin(item) for item in items),
    )
    registrations: Registrations = dict(scoped_registrations.get() or {})
    for plugin in [plugin for plugin in dict.fromkeys(plugins) if plugin not in _active_plugins.get()]:
        for (kind, name), target in _load_plugin(plugin).items():
            if registrations.setdefault((kind, name), target) is not target:
                raise Refusal(f"Two plug-ins register the {kind} {name!r}. The second is {plugin.name}.")
    tokens = scoped_registrations.set(registrations), _active_plugins.set(plugins)
    try:
        yield
    finally:
        scoped_registrations.reset(tokens[0])
        _active_plugins.reset(tokens[1])


def serialize_active_plugins() -> str:
    """Return the active plug-ins as JSON, for the command line of a subprocess."""
    return json.dumps(_active_plugins.get())


def deserialize_plugins(text: str) -> list[PluginSource]:
    """Return the plug-in sources in `text`, the output of `serialize_active_plugins`."""
    return [PluginSource(*plugin) for plugin in json.loads(text)]


def is_loadable_in_subprocess(spec: PluginSpec) -> bool:
    """Return whether a subprocess could load `spec`. It cannot if a script or notebook defines it."""
    if spec.is_builtin or any(
        spec.target in _loaded_plugins[plugin][1].values() for plugin in _active_plugins.get()
    ):
        return True
    imported_packages = {plugin.name.partition(".")[0] for plugin in _active_plugins.get()}
    return get_package_name(spec.target) in imported_packages | list_installed_packages()


def compute_checksums(specs: Iterable[PluginSpec]) -> dict[str, str]:
    """Return the checksum of the source file of each plug-in in `specs`, by its description.

    The checksums show whether two hosts or two attempts run the same code.
    """
    checksums = {}
    for spec in specs:
        if not spec.is_builtin:
            with suppress(OSError, TypeError):  # it has no file
                checksums[str(spec)] = _hash_bytes(
                    Path(inspect.getfile(inspect.unwrap(spec.target))).read_bytes()
                )
    return checksums


def _resolve_plugin(name_or_path: PluginName) -> PluginSource:
    """Return the source of the file, package directory or module `name_or_path`, or raise `Refusal`."""
    text = os.fspath(name_or_path)
    path = Path(os.path.expanduser(text))
    if os.path.isfile(path) or os.path.isfile(path / "__init__.py"):
        return PluginSource(str(path.resolve()), str(path.resolve().parent))
    package = text.partition(".")[0]
    if not text.endswith(".py") and all(component.isidentifier() for component in text.split(".")):
        invalidate_caches()
        with suppress(ValueError):
            if spec := find_spec(package):
                location = [*(spec.submodule_search_locations or ()), spec.origin or "."][0]
                return PluginSource(text, str(Path(location).resolve().parent))
    hint = f" Did you mean {text}.py?" if os.path.isfile(f"{text}.py") else ""
    raise Refusal(f"The plug-in {text!r} is neither a file nor a module that Python can import.{hint}")


def _load_plugin(plugin: PluginSource) -> Registrations:
    """Load `plugin` and return its registrations. An edited file is executed again, as in a notebook."""
    path = Path(plugin.name)
    file = path / "__init__.py" if path.is_dir() else path
    try:
        source = file.read_bytes() if path.is_absolute() else b""
    except OSError as error:
        raise Refusal(f"The plug-in {file} cannot be read: {error.strerror}.") from None
    previous_checksum, registrations = _loaded_plugins.get(plugin, (None, {}))
    if previous_checksum == _hash_bytes(source):
        return registrations
    if plugin.import_directory not in sys.path:
        sys.path.append(plugin.import_directory)  # last, so that a user's random.py shadows nothing
    name = f"swarmsbl_plugin_{_hash_bytes(os.fsencode(path))}"
    registrations = {key: target for key, target in registrations.items() if target.__module__ != name}
    token = scoped_registrations.set(registrations)
    try:
        with attribute_errors_to(f"The plug-in {plugin.name}"):
            if path.is_absolute():
                _execute_module(name, file, source)
            else:
                import_module(plugin.name)
    finally:
        scoped_registrations.reset(token)
    _loaded_plugins[plugin] = _hash_bytes(source), registrations
    return registrations


def _execute_module(name: str, file: Path, source: bytes) -> None:
    """Execute `source`, the content of `file`, as the module `name`.

    This bypasses cached bytecode, which misses an edit that preserves the file's size and mtime in seconds.
    """
    loader: Any = SourceFileLoader(name, str(file))  # accepts any file suffix
    spec = spec_from_file_location(name, file, loader=loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    exec(compile(source, file, "exec"), vars(module))


def _hash_bytes(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:16]
