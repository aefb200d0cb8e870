"""Checks that a library still has the private functions that an integration patches."""

import inspect
from collections.abc import Iterable, Iterator
from pkgutil import resolve_name
from types import CodeType
from typing import Any, NamedTuple


class Hook(NamedTuple):
    path: str
    """The function, such as `"package.module:Class.method"`."""
    parameters: tuple[str, ...] = ()
    """The names that its parameters must start with."""
    used_by: str | None = None
    """A class, module or function whose code must refer to it."""


def require_hooks(library: str, hooks: Iterable[Hook]) -> None:
    """Raise `RuntimeError` if a hook is missing, has different parameters, or is unused."""
    for hook in hooks:
        if (problem := _problem(hook)) is not None:
            version = resolve_name(library).__version__
            raise RuntimeError(
                f"casstore does not support the checkpoints of {library} {version}: {problem}. "
                "Upgrade casstore, or use that library's own checkpoints"
            )


def _problem(hook: Hook) -> str | None:
    try:
        function = resolve_name(hook.path)
        caller = hook.used_by and resolve_name(hook.used_by)
    except (ImportError, AttributeError) as error:
        return str(error)
    name = hook.path.replace(":", ".").rpartition(".")[2]
    if hook.parameters:
        parameters = tuple(inspect.signature(function).parameters)
        if parameters[: len(hook.parameters)] != hook.parameters:
            return f"{name} takes ({', '.join(parameters)})"
    if caller and name not in names_in(caller):
        return f"{hook.used_by} no longer uses {name}"
    return None


def names_in(owner: Any) -> set[str]:
    """Return the globals and attributes used by a function, or by a class or module's functions."""
    members = vars(owner).values() if inspect.isclass(owner) or inspect.ismodule(owner) else [owner]
    functions = (inspect.unwrap(member) for member in members if inspect.isroutine(member))
    codes = (function.__code__ for function in functions if hasattr(function, "__code__"))
    return {name for code in codes for name in _names_of(code)}


def _names_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_of(inner)
