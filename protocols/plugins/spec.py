"""A callable reference to a registered target. A plug-in's errors are reported under its name."""

import inspect
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import PluginFault, attribute_errors_to, format_user_traceback
from ..core.requests import Request, Talk
from .registry import Options, Registry, is_builtin


@dataclass(frozen=True)
class PluginSpec:
    """The entry `name` of `registry`, bound to its keyword `options`."""

    registry: Registry
    name: str
    options: Options = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.registry.kind} {self.name!r}"

    @property
    def target(self) -> Callable[..., Any]:
        return self.registry[self.name]

    @property
    def is_builtin(self) -> bool:
        return is_builtin(self.target)

    def __call__(self, *arguments: object) -> Any:
        """Call the target with `arguments` and the options, and return its result."""
        with self.attribute_errors():
            return self.target(*arguments, **self.options)

    def accepts_option(self, option: str) -> bool:
        """Return whether the target accepts the keyword argument `option`."""
        try:
            inspect.signature(self.target).bind_partial(
                *[None] * self.registry.positional_count, **{option: None}
            )
        except TypeError:
            return False
        return True

    def attribute_errors(self) -> AbstractContextManager[None]:
        """Return a context manager that attributes exceptions to the plug-in; a no-op for a built-in."""
        return nullcontext() if self.is_builtin else attribute_errors_to(f"The {self}")

    def build_error(self, description: str) -> PluginFault:
        """Return a `PluginFault` for the invalid result that `description` describes.

        Such an error has no traceback in the plug-in, so the message shows where the plug-in is defined.
        """
        try:
            file, line = inspect.getfile(self.target), inspect.getsourcelines(self.target)[1]
        except OSError, TypeError:
            return PluginFault(f"The {self} {description}.")
        location = format_user_traceback([traceback.FrameSummary(file, line, self.name)])
        return PluginFault(f"The {self} {description}.\n{location}".rstrip())

    def validate_requests[T](
        self, coroutine: Talk[T], find_violation: Callable[[Any], str | None]
    ) -> Talk[T]:
        """Wrap `coroutine` so that it raises `PluginFault` if `find_violation` rejects a request."""
        if not isinstance(coroutine, Generator):
            raise self.build_error(f"must be a generator, but returned {type(coroutine).__name__}")
        return ValidatedCoroutine(self, coroutine, find_violation)


class ValidatedCoroutine(Generator[Request, Any, Any]):
    """A proxy for a plug-in's coroutine that validates its requests and attributes its exceptions."""

    def __init__(
        self, spec: PluginSpec, coroutine: Talk[Any], find_violation: Callable[[Any], str | None]
    ) -> None:
        self.spec, self._find_violation = spec, find_violation
        self.gi_yieldfrom = coroutine  # the generator attribute that `_walk_delegation_chain` follows

    def send(self, response: Any) -> Request:
        with self.spec.attribute_errors():
            return self._validate_request(self.gi_yieldfrom.send(response))

    def throw(self, error: Any, *_: Any) -> Request:
        with self.spec.attribute_errors():
            return self._validate_request(self.gi_yieldfrom.throw(error))

    def close(self) -> None:
        self.gi_yieldfrom.close()

    def _validate_request(self, request: Request) -> Request:
        """Return `request`, or raise `PluginFault` if it is invalid."""
        if violation := self._find_violation(request):
            raise PluginFault(f"The {self.spec} {violation}.\n{_format_stack(self)}".rstrip())
        return request


def describe_suspended_plugin(coroutine: Talk[Any]) -> str | None:
    """Return the name and traceback of the plug-in in which `coroutine` is suspended, or None."""
    proxies = [inner for inner in _walk_delegation_chain(coroutine) if isinstance(inner, ValidatedCoroutine)]
    return f"the {proxies[-1].spec}:\n{_format_stack(proxies[-1])}".rstrip() if proxies else None


def _format_stack(coroutine: Talk[Any]) -> str:
    """Format the user frames of the suspended `coroutine` and its delegates as a traceback."""
    frames = [
        frame for inner in _walk_delegation_chain(coroutine) if (frame := getattr(inner, "gi_frame", None))
    ]
    return format_user_traceback(traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames))


def _walk_delegation_chain(coroutine: object) -> Iterator[object]:
    """Yield `coroutine` and each coroutine in its `yield from` chain, outermost first."""
    while coroutine is not None:
        yield coroutine
        coroutine = getattr(coroutine, "gi_yieldfrom", None)
