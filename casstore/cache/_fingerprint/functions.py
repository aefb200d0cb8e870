"""Makes the key of each call of a memoized function."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import PurePath
from typing import Any

from casstore.cache._fingerprint.contents import parts_in
from casstore.cache._fingerprint.files import FileState, files_named_by, paths_in
from casstore.cache._fingerprint.fingerprint import Options
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key, is_plain
from casstore.cache._fingerprint.libraries import library_class_name
from casstore.cache._fingerprint.tracking import Reading, Refusals, Tracker, changed_file, read_once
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
        store_folder: str,
    ) -> None:
        if not callable(function):
            raise TypeError(f"memoize takes a function, not {function!r}: pass options as keywords")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator cannot be memoized: return a list instead")
        if not (name is None or isinstance(name, str)) or not (key is None or callable(key)):
            raise TypeError(f"name= must be a str and key= a function, not {name!r} and {key!r}")
        if type(with_globals) is not bool:
            raise TypeError(f"globals= must be True or False, not {with_globals!r}")
        self.function, self.name, self.key = function, name, key
        self.bound = _bound_values(function) if name is None else []
        self.store_folder, self.refusals = store_folder, Refusals()
        options = Options(global_data=with_globals)
        self.tracker = Tracker(lambda: ((function, key), None), options, store_folder)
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
    """The key of one call: its arguments, the files that they name, and all that the code reads."""

    def __init__(
        self, memoized: MemoizedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._memoized, name = memoized, memoized.name
        self._problem: str | None = None
        self._plain: dict[str, Any] | None = None
        self._arguments: EncodedKey | Reading
        self.classes: list[type] = []
        """The classes that the call's arguments and code use, and so may return."""
        if memoized.key is not None:
            key = memoized.key(*args, **kwargs)
            self._arguments = _encode({"key": key}, name)
            parts = parts_in(key) if name is None else ()
            self._paths = [str(part) for _, part in parts if isinstance(part, PurePath)]
            values = *args, *kwargs.values()
            kinds = (value if isinstance(value, type) else type(value) for value in values)
            self.classes = [kind for kind in kinds if library_class_name(kind) is None]
        else:
            arguments = memoized.arguments(args, kwargs)
            self._arguments = self._describe_arguments(arguments)
            self._paths = list(paths_in(arguments))
        self._code = None if name is not None else self._read_code()
        self._digest, self._files = "", list[FileState]()
        hashes = (
            self._arguments.may_block
            if isinstance(self._arguments, Reading)
            else self._arguments.arrays
        )
        self.may_block = bool(hashes or self._paths or (self._code and self._code.may_block))

    def _describe_arguments(self, arguments: dict[str, Any]) -> EncodedKey | Reading:
        name = self._memoized.name
        if is_plain(list(arguments.values()), records=name is not None):
            self._plain = arguments
            return _encode(arguments, name)
        reading = read_once((name, arguments), Options(list_classes=True))
        self.classes = reading.fingerprint.classes
        if (problem := reading.fingerprint.problem_as_data) is not None:
            _encode(arguments, name)  # raises if a part is not supported in keys
            self._problem = f"in its arguments, {problem}. Pass memoize(key=...) to identify calls"
        return reading

    def _read_code(self) -> Reading:
        memoized = self._memoized
        code = memoized.tracker.read(self.classes)
        self.classes = code.fingerprint.classes
        if code.problem is not None:
            if memoized.key is None:
                # Bound values are arguments, so an unsupported one is an error.
                _encode({"bound to": memoized.bound}, None)
            self._problem = (
                f"{code.problem}. Pass memoize(name=...) to identify the function, or "
                "globals=False to leave out its global data"
            )
        return code

    @property
    def _label(self) -> str:
        return getattr(self._memoized.function, "__qualname__", "a memoized function")

    def _read_files(self) -> list[FileState]:
        bases = () if self._code is None else self._code.folders
        return files_named_by(self._paths, self._memoized.store_folder, bases)

    def digest(self) -> str:
        if self._problem is not None:
            raise UncacheableError(f"{self._label} cannot be fingerprinted: {self._problem}")
        self._digest, self._files = self._arguments.digest(), self._read_files()
        digest = digest_of_key((self._digest, self._files)) if self._files else self._digest
        if self._code is None:
            return digest
        return digest_of_key(f"memoized {self._code.digest()} {digest}")

    def computing(self) -> AbstractContextManager[None]:
        return nullcontext() if self._code is None else self._code.computing()

    def finish(self) -> Callable[[], bool]:
        """Check the variables at once, before another task can put one back.

        Return a function for any thread, which checks the arrays and files too, and returns
        whether the key describes all that the call has read.
        """
        code, arguments, same = self._code, self._arguments, None
        in_code = code.changed_state() if code else None
        in_arguments = arguments.changed_state(code) if isinstance(arguments, Reading) else None
        try:
            same = None if self._plain is None else _encode(self._plain, self._memoized.name)
        except (UnsupportedValueError, LimitError):
            in_arguments = "an argument"

        def still_holds() -> bool:
            change, option = in_code or (code.changed_content() if code else None), "name"
            if change is None:
                change, option = in_arguments or self._changed_argument(same), "key"
            self._memoized.refusals.report(change, self._label, f"pass memoize({option}=...)")
            return change is None

        return still_holds

    def _changed_argument(self, plain: EncodedKey | None) -> str | None:
        with suppress(UncacheableError):
            if plain is None or plain.digest() == self._digest:
                array = (
                    self._arguments.changed_content()
                    if isinstance(self._arguments, Reading)
                    else None
                )
                return array or changed_file(self._files, self._read_files())
        return "an argument"


def _bound_values(function: Any) -> list[Any]:
    """Return the arguments that a method or a `partial` has already bound."""
    if isinstance(function, functools.partial):
        return [*_bound_values(function.func), function.args, function.keywords]
    if not hasattr(function, "__name__"):
        raise TypeError(f"{function!r} has no __name__: pass memoize(name=...) to identify it")
    owner = getattr(function, "__self__", None)
    return [] if owner is None or inspect.ismodule(owner) else [owner]
