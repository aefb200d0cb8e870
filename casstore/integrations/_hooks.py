"""Overrides methods of one object, and checks that its library still has them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from types import CodeType
from typing import Any, NamedTuple


class _Override:
    """A wrapped method of one object. It is pickled and copied together with that object."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self.__name__, self._wrapper = owner, name, wrapper
        self._previous = vars(owner).get(name)

    @property
    def __wrapped__(self) -> Any:
        if self._previous is not None:
            return self._previous
        cls = type(self._owner)
        return inspect.getattr_static(cls, self.__name__).__get__(self._owner, cls)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._wrapper(self.__wrapped__, *arguments, **options)


def override(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`. Its class is not changed."""
    setattr(owner, name, _Override(owner, name, wrapper))


def is_overridden(owner: Any, name: str) -> bool:
    return isinstance(vars(owner).get(name), _Override)


@contextmanager
def assigned(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of one object for the duration of a block."""
    state = vars(owner)
    previous = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del state[name]
        state.update(previous)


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
    return {name for code in codes for name in names_of(code)}


def names_of(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(names_of, inner))
