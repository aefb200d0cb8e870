"""Makes the key of each call of a memoized function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from casstore.cache._fingerprint.contents import CodeFinder
from casstore.cache._fingerprint.fingerprint import Fingerprint
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key, is_plain
from casstore.cache._fingerprint.libraries import library_class
from casstore.errors import LimitError, UnsupportedValueError

_REMEMBERED_STATES = 1024


def _is_key(value: Any) -> bool:
    try:
        EncodedKey(value, exact=True)
    except (UnsupportedValueError, LimitError):
        return False
    return True


def _encode(arguments: dict[str, Any], name: str | None) -> EncodedKey:
    try:
        return EncodedKey({**arguments, "memoized as": name}, exact=True, root="arguments")
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{error}. Say what counts with memoize(key=...)") from None


class Memoized:
    """A function, and how its calls are told apart."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        key: Callable[..., Any] | None,
        with_globals: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(f"memoize wraps a function, not {function!r}: its options are keywords")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator cannot be memoized: return a list")
        if not (name is None or isinstance(name, str)) or not (key is None or callable(key)):
            raise TypeError(f"name= is a str and key= a function, not {name!r} and {key!r}")
        if type(with_globals) is not bool:
            raise TypeError(f"globals= is True or False, not {with_globals!r}")
        if with_globals and name is not None:
            raise ValueError("name= stands for the function and all it uses: leave out globals=")
        self.function, self.name, self.key = function, name, key
        self.bound = _bound_values(function) if name is None else []
        self.code_finder = None if with_globals else CodeFinder()
        self.origins: dict[str, str] = {}
        """For each state that the function has put itself in, the one that it started from."""
        try:
            self._signature = inspect.signature(function, follow_wrapped=False)
        except ValueError:  # some builtins have none
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        # A default that cannot be a key, such as a sentinel, counts as part of the function.
        parameters = self._signature.parameters.values()
        self._opaque = {p.name: p.default for p in parameters if not _is_key(p.default)}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        arguments = call.arguments
        for name, default in self._opaque.items():
            if arguments[name] is default:
                del arguments[name]
        return {**arguments, "bound to": []}


class Call:
    """The key of one call. The function is described anew, since its helpers may have changed."""

    def __init__(self, memoized: Memoized, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._memoized, name = memoized, memoized.name
        self._problem: str | None = None
        self._classes: list[type] = []
        self._arguments: EncodedKey | Fingerprint
        if memoized.key is not None:
            self._arguments = _encode({"key": memoized.key(*args, **kwargs)}, name)
            kinds = (
                each if isinstance(each, type) else type(each) for each in (*args, *kwargs.values())
            )
            self._classes = [kind for kind in kinds if library_class(kind) is None]
        else:
            self._arguments = self._describe_arguments(memoized.arguments(args, kwargs))
        self._code = None if name is not None else self._describe_code()
        self._state = self._origin = ""
        if self._code is not None and self._code.problem is not None:
            if memoized.key is None:
                _encode({"bound to": memoized.bound}, name)  # they are arguments, so this raises
            self._problem = f"{self._code.problem}. Stand for it with memoize(name=...)"
        self.arrays = self._arguments.arrays + (self._code.arrays if self._code else [])

    def _describe_arguments(self, arguments: dict[str, Any]) -> EncodedKey | Fingerprint:
        memoized = self._memoized
        if is_plain(list(arguments.values()), records=memoized.name is not None):
            return _encode(arguments, memoized.name)
        described = Fingerprint(
            (memoized.name, arguments), code_finder=memoized.code_finder, classes_apart=True
        )
        self._classes = described.classes
        if (problem := described.problem_as_data) is not None:
            _encode(arguments, memoized.name)  # raises for a part that can be no key at all
            self._problem = f"of its arguments, {problem}. Say what counts with memoize(key=...)"
        return described

    def _describe_code(self) -> Fingerprint:
        memoized = self._memoized
        code = memoized.function, memoized.key, *self._classes
        described = Fingerprint(code, code_finder=memoized.code_finder)
        if described.wants_data and memoized.code_finder is not None:
            memoized.code_finder = None  # or it would keep what its helper computes anew
            return Fingerprint(code)
        return described

    def digest(self) -> str:
        if self._problem is not None:
            name = getattr(self._memoized.function, "__qualname__", "a memoized function")
            raise UncacheableError(f"{name} cannot be fingerprinted: {self._problem}")
        if self._code is None:
            return self._arguments.digest()
        self._state = self._code.digest()
        self._origin = self._memoized.origins.get(self._state, self._state)
        return digest_of_key(f"memoized {self._origin} {self._arguments.digest()}")

    def finish(self) -> bool:
        """Note what the call did to the function's own state. Says whether the key still holds."""
        if self._code is None:
            return True
        if not self._code.has_same_variables():
            return False
        origins, after = self._memoized.origins, self._describe_code()
        if after.problem is None and (state := after.digest()) != self._state:
            if len(origins) >= _REMEMBERED_STATES:
                origins.clear()
            origins[state] = self._origin
        return True


def _bound_values(function: Any) -> list[Any]:
    """The arguments that a method or a `partial` passes by itself."""
    if isinstance(function, functools.partial):
        return [*_bound_values(function.func), function.args, function.keywords]
    if not hasattr(function, "__name__"):
        raise TypeError(f"{function!r} has no name to be known by: give memoize one, with name=")
    owner = getattr(function, "__self__", None)
    return [] if owner is None or inspect.ismodule(owner) else [owner]
