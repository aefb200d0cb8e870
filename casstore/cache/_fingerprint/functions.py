"""Makes the key of each call of a memoized function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import cachetools

from casstore.cache._fingerprint.contents import CodeFinder, memo_lock
from casstore.cache._fingerprint.fingerprint import Fingerprint
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key, is_plain
from casstore.cache._fingerprint.libraries import library_class_name
from casstore.errors import LimitError, UnsupportedValueError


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
        raise UnsupportedValueError(f"{error}. Pass memoize(key=...) to identify calls") from None


class MemoizedFunction:
    """A function and the options that decide the keys of its calls."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        key: Callable[..., Any] | None,
        with_globals: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(f"memoize takes a function, not {function!r}: pass options as keywords")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator cannot be memoized: return a list instead")
        if not (name is None or isinstance(name, str)) or not (key is None or callable(key)):
            raise TypeError(f"name= must be a str and key= a function, not {name!r} and {key!r}")
        if type(with_globals) is not bool:
            raise TypeError(f"globals= must be True or False, not {with_globals!r}")
        if with_globals and name is not None:
            raise ValueError("name= replaces the whole fingerprint, so leave out globals=")
        self.function, self.name, self.key = function, name, key
        self.bound = _bound_values(function) if name is None else []
        self.code_finder = None if with_globals else CodeFinder()
        self.origins = cachetools.Cache[str, str](maxsize=1024)
        """Maps each fingerprint that the function's own calls led to, to the original one."""
        try:
            self._signature = inspect.signature(function, follow_wrapped=False)
        except ValueError:  # some builtins have none
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        # A default that cannot be a key, such as a sentinel, is left to the function's fingerprint.
        parameters = self._signature.parameters.values()
        self._opaque_defaults = {p.name: p.default for p in parameters if not _is_key(p.default)}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        arguments = call.arguments
        for name, default in self._opaque_defaults.items():
            if arguments[name] is default:
                del arguments[name]
        return {**arguments, "bound to": []}  # this constant is part of every stored key


class CallKey:
    """The key of one call. Each call fingerprints the function again, as it may have changed."""

    def __init__(
        self, memoized: MemoizedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._memoized, name = memoized, memoized.name
        self._problem: str | None = None
        self._classes: list[type] = []
        self._arguments: EncodedKey | Fingerprint
        if memoized.key is not None:
            self._arguments = _encode({"key": memoized.key(*args, **kwargs)}, name)
            values = *args, *kwargs.values()
            kinds = (value if isinstance(value, type) else type(value) for value in values)
            self._classes = [kind for kind in kinds if library_class_name(kind) is None]
        else:
            self._arguments = self._describe_arguments(memoized.arguments(args, kwargs))
        self._code = None if name is not None else self._describe_code()
        self._state = self._origin = ""
        if self._code is not None and self._code.problem is not None:
            if memoized.key is None:
                # Bound values are arguments, so an unsupported one is an error.
                _encode({"bound to": memoized.bound}, name)
            self._problem = f"{self._code.problem}. Pass memoize(name=...) to identify the function"
        self.arrays = self._arguments.arrays + (self._code.arrays if self._code else [])

    def _describe_arguments(self, arguments: dict[str, Any]) -> EncodedKey | Fingerprint:
        memoized = self._memoized
        if is_plain(list(arguments.values()), records=memoized.name is not None):
            return _encode(arguments, memoized.name)
        fingerprint = Fingerprint(
            (memoized.name, arguments), code_finder=memoized.code_finder, list_classes=True
        )
        self._classes = fingerprint.classes
        if (problem := fingerprint.problem_as_data) is not None:
            _encode(arguments, memoized.name)  # raises if a part is not supported in keys
            self._problem = f"in its arguments, {problem}. Pass memoize(key=...) to identify calls"
        return fingerprint

    def _describe_code(self) -> Fingerprint:
        memoized = self._memoized
        code = memoized.function, memoized.key, *self._classes
        fingerprint = Fingerprint(code, code_finder=memoized.code_finder)
        if fingerprint.wants_global_data and memoized.code_finder is not None:
            # A helper has `globals=True`. Without its data, this function would keep stale results.
            memoized.code_finder = None
            return Fingerprint(code)
        return fingerprint

    def digest(self) -> str:
        if self._problem is not None:
            name = getattr(self._memoized.function, "__qualname__", "a memoized function")
            raise UncacheableError(f"{name} cannot be fingerprinted: {self._problem}")
        if self._code is None:
            return self._arguments.digest()
        self._state = self._code.digest()
        with memo_lock():
            self._origin = self._memoized.origins.get(self._state, self._state)
        return digest_of_key(f"memoized {self._origin} {self._arguments.digest()}")

    def finish(self) -> bool:
        """Record how the call changed the function's own state. Return whether the key is valid."""
        if self._code is None:
            return True
        if not self._code.has_same_variables():
            return False
        after = self._describe_code()
        if after.problem is None and (state := after.digest()) != self._state:
            with memo_lock():
                self._memoized.origins[state] = self._origin
        return True


def _bound_values(function: Any) -> list[Any]:
    """Return the arguments that a method or a `partial` has already bound."""
    if isinstance(function, functools.partial):
        return [*_bound_values(function.func), function.args, function.keywords]
    if not hasattr(function, "__name__"):
        raise TypeError(f"{function!r} has no __name__: pass memoize(name=...) to identify it")
    owner = getattr(function, "__self__", None)
    return [] if owner is None or inspect.ismodule(owner) else [owner]
