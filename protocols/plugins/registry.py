"""Registries of protocols, estimators, fields, topologies and policies, keyed by their names in scenarios.

Built-ins and plug-ins register in the same way. A lookup never loads a user's file: only this package's
modules and the entry points of installed packages.
"""

from collections.abc import Callable, Iterator, Mapping
from contextvars import Context, ContextVar
from functools import cache
from importlib import import_module
from re import fullmatch
from typing import Any
lazy from importlib.metadata import entry_points

from ..core.errors import attribute_errors_to

ENTRY_POINT_GROUP = "swarmsbl.plugins"

type Options = dict[str, Any]
"""The keyword arguments passed to a plug-in."""
type Registrations = dict[tuple[str, str], Callable[..., Any]]
"""Registered targets, keyed by (kind, name)."""

scoped_registrations: ContextVar[Registrations | None] = ContextVar("scope", default=None)
"""The registrations of the current call's plug-ins. They do not leak into later calls."""


class Registry(Mapping[str, Callable[..., Any]]):
    """A mapping from names to the built-in and plug-in targets of one kind."""

    def __init__(
        self, kind: str, key: str, *, positional_count: int, builtin_modules: tuple[str, ...]
    ) -> None:
        """Create the registry of `kind`, whose name the scenario key `key` selects.

        Each target takes `positional_count` positional arguments, then its options. Importing
        `builtin_modules` registers the built-ins.
        """
        self.kind, self.key, self.positional_count = kind, key, positional_count
        self._builtin_modules, self._has_builtins = builtin_modules, False
        self._global_targets: dict[str, Callable[..., Any]] = {}

    def register[Target: Callable[..., Any]](self, name: str) -> Callable[[Target], Target]:
        """Return a decorator that registers its target under `name`, in lower case."""
        if not isinstance(name, str) or not fullmatch(r"\w[\w.+-]{0,63}", name) or name.lower() == "auto":
            raise ValueError(
                f'A {self.kind} needs a short name, as in @extend.{self.kind}("mine"): {name!r}.'
            )
        name = name.lower()  # scenarios use lower case

        def register_target(target: Target) -> Target:
            scoped = None if is_builtin(target) else scoped_registrations.get()
            if not is_builtin(target) and is_builtin(self._get_loaded_targets().get(name)):
                raise ValueError(f"{name!r} is a built-in {self.kind}. Choose another name.")
            if scoped is None:
                self._global_targets[name] = target
            else:
                scoped[self.kind, name] = target
            return target

        return register_target

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._get_loaded_targets():
            _load_entry_points()
        return self._get_loaded_targets()[name]

    def __iter__(self) -> Iterator[str]:
        _load_entry_points()
        return iter(self._get_loaded_targets())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def list_builtin_names(self) -> list[str]:
        """Return the names of the built-in targets, in the order of their modules."""
        modules_by_name = {
            name: target.__module__
            for name, target in self._get_loaded_targets().items()
            if is_builtin(target)
        }
        return sorted(modules_by_name, key=lambda name: self._builtin_modules.index(modules_by_name[name]))

    def _get_loaded_targets(self) -> dict[str, Callable[..., Any]]:
        """Import the built-in modules, and return the global and scoped targets by name."""
        if not self._has_builtins:
            for module in self._builtin_modules:
                import_module(module)
            self._has_builtins = True
        scoped = {
            name: target
            for (kind, name), target in (scoped_registrations.get() or {}).items()
            if kind == self.kind
        }
        return self._global_targets | scoped


def get_package_name(target: object) -> str:
    """Return the name of the top-level package that defines `target`."""
    return str(getattr(target, "__module__", "")).partition(".")[0]


def is_builtin(target: object) -> bool:
    """Return whether swarmsbl itself defines `target`."""
    return get_package_name(target) == "swarmsbl"


def list_installed_packages() -> set[str]:
    """Return the names of the installed packages that declare a swarmsbl entry point."""
    return {entry_point.module.partition(".")[0] for entry_point in entry_points(group=ENTRY_POINT_GROUP)}


@cache
def _load_entry_points() -> None:
    """Load all installed plug-ins once. This is deferred until needed, since the search slows startup."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        with attribute_errors_to(f"The installed plug-in {entry_point.name!r}"):
            Context().run(entry_point.load)  # an empty context makes its registrations global


PROTOCOLS = Registry(
    "protocol",
    "consensus.protocol",
    positional_count=1,
    builtin_modules=tuple(
        f"swarmsbl.protocols.consensus.{name}"
        for name in ("tree", "average", "chebyshev", "push_sum", "pairwise", "choco")
    ),
)
