"""Describes the program that opens a writer, which identifies a job that has no name.

A cache's fingerprint does not suit this. It includes the data that the code reads, and that differs
between the writers of one job. So this takes only code: the functions that the caller reaches, and
the user's source files, which have the constants.
"""

import dis
import functools
import importlib.machinery
import importlib.util
import inspect
import itertools
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from casstore._core import names, short_hash
from casstore.cache._fingerprint.bytecode import Import, analyse_code
from casstore.cache._fingerprint.libraries import library_of_globals

_MAX_FILES = 100
_MAX_MEMBERS = 100
"""How many members of a container are searched for code. A longer one is data."""
_CONSTANTS = (bool, int, float, str, bytes, type(None))

Arguments = list[list[str]]
"""For each argument, the hashes of which another writer of the same job must have one."""


def _hash(value: object) -> str:
    return short_hash(names.encode_text(repr(value))).hex()


def same_arguments(ours: Arguments | None, theirs: Arguments | None) -> bool:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(set(one) & set(other) for one, other in zip(ours, theirs, strict=True))


class Program:
    """The user's code that is calling now. Only `digest` reads source files."""

    def __init__(self) -> None:
        self._code: set[tuple[str, object]] = set()
        self._files: dict[str, str] = {}
        """The package of each source file."""
        self._seen: dict[int, object] = {}
        self._values: list[tuple[str, object]] = []
        frames = [frame for frame in _stack() if _is_users(frame.f_globals)]
        # A notebook's cell has no file, so its code stands for the variables that it assigns.
        cells = [f for f in frames if f.f_code.co_name == "<module>" and not _source(f.f_globals)]
        self._cells = {id(cell.f_globals): cell.f_code for cell in cells}
        self._code |= {("", analyse_code(cell.f_code).digest) for cell in cells}
        main = getattr(sys.modules.get("__main__"), "__dict__", {})
        for scope in (main, *(frame.f_globals for frame in frames)):
            self._add_file(scope)
        if _source(main) and _is_users(main):
            self._values += [(str(number), word) for number, word in enumerate(sys.argv[1:])]
        if frames:
            self._add_caller(frames[0])
        self._seen = {}

    def arguments(self, shard: int) -> Arguments:
        """Describe the caller's numbers, texts and paths. The shard's number may vary."""
        return [
            [_hash((name, str(value)))[:12], *[_hash(name)[:12]] * (str(value) == str(shard))]
            for name, value in self._values
        ]

    def digest(self) -> str:
        files, sources = list(self._files.items()), set()
        for path, package in files:  # it grows, so the nearest files come first
            with suppress(OSError, SyntaxError, ValueError):
                status = os.stat(path)
                digest, imported = _read_source(path, package, status.st_mtime_ns, status.st_size)
                sources.add(digest)
                files += [file for file in imported if file not in files][: _MAX_FILES - len(files)]
        return _hash([sorted(map(repr, self._code)), sorted(sources)])

    def _add_file(self, scope: Mapping[str, Any]) -> None:
        if (path := _source(scope)) and _is_users(scope) and len(self._files) < _MAX_FILES:
            self._files.setdefault(path, scope.get("__package__") or "")

    def _add_caller(self, frame: FrameType) -> None:
        code, reached = frame.f_code, self._add_code("", frame.f_code, frame.f_globals)
        if code.co_flags & inspect.CO_OPTIMIZED:  # a function
            variables = dict(frame.f_locals)
            reached += [pair for pair in variables.items() if not _is_callback(pair[1], code)]
            for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                value = variables.get(name)
                if type(value) in (int, float, str) or issubclass(type(value), PurePath):
                    self._values.append((name, value))
        for name, value in reached:  # it grows
            reached += self._add(name, value)

    def _add(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Add a value if it is the user's code, and return the values that it leads to."""
        if (kind := type(value)) is FunctionType and _is_users(value.__globals__):
            self._code.add((name, analyse_code(value.__code__).digest))
        if id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        parts: list[Any] = [kind]
        if kind is FunctionType:
            parts = [*(value.__defaults__ or ()), vars(value).get("__wrapped__")]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # not assigned yet
                    parts.append(cell.cell_contents)
            reached = self._add_code(name, value.__code__, value.__globals__)
            return [*reached, *(("", part) for part in parts)]
        if kind is GeneratorType and value.gi_frame is not None:
            return self._add_code(name, value.gi_code, value.gi_frame.f_globals)
        if kind in (MethodType, staticmethod, classmethod):
            parts = [value.__func__, getattr(value, "__self__", None)]
        elif kind is functools.partial:
            parts = [value.func, *value.args, *value.keywords.values()]
        elif kind in (map, filter):
            parts = [value.__reduce__()[1][0]]
        elif issubclass(kind, type):
            if _is_users_class(value):
                return [*vars(value).items(), *(("", base) for base in value.__bases__)]
        elif kind in (list, tuple, dict) or _is_users_class(kind):
            held = value if kind in (list, tuple, dict) else getattr(value, "__dict__", ())
            members = itertools.islice(held.values() if type(held) is dict else held, _MAX_MEMBERS)
            parts += [member for member in members if callable(member)]
        return [(name, part) for part in parts]

    def _add_code(self, name: str, code: CodeType, scope: dict[str, Any]) -> list[tuple[str, Any]]:
        if not _is_users(scope):
            return []
        self._add_file(scope)
        info, reached = analyse_code(code), []
        self._code.add((name, info.digest))
        has_source, cell = bool(_source(scope)), self._cells.get(id(scope))
        for use in info.uses:
            if use.is_captured or use.name not in scope or use.name.startswith("__"):
                continue
            value = scope[use.name]
            for attribute in use.attributes:
                if type(value) is ModuleType and _is_users(vars(value)):
                    value = vars(value).get(attribute)
            reached.append((use.name, value))
            if not has_source and _is_constant(value) and not _assigns(cell, use.name):
                self._code.add((use.name, _hash(value)))
        return reached


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _source(scope: Mapping[str, Any]) -> str | None:
    path = scope.get("__file__")
    return path if isinstance(path, str) and path.endswith(".py") else None


def _is_users(scope: Mapping[str, Any]) -> bool:
    # A library's own `__main__`, such as that of a Dask worker, is not the user's script.
    path = _source(scope)
    return library_of_globals(scope if path is None else {"__file__": path}) is None


def _is_users_class(cls: type) -> bool:
    # A class that was sent to a worker by value names a module that does not have it.
    module = sys.modules.get(name := getattr(cls, "__module__", ""))
    return module is None or name == "__main__" or _is_users(vars(module))


def _is_callback(value: Any, caller: CodeType) -> bool:
    """Return whether a value is one of the caller's own lambdas, and takes no element."""
    if type(value) is not FunctionType or value.__name__ != "<lambda>":
        return False
    return not value.__code__.co_argcount and value.__code__ in caller.co_consts


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or (type(value) is tuple and all(map(_is_constant, value)))


@functools.lru_cache(maxsize=1024)
def _assigns(code: CodeType | None, name: str) -> bool:
    steps = () if code is None else dis.get_instructions(code)
    return any(
        step.opname in ("STORE_NAME", "STORE_GLOBAL") and step.argval == name for step in steps
    )


@functools.lru_cache(maxsize=1024)
def _read_source(path: str, package: str, *_version: int) -> tuple[bytes, list[tuple[str, str]]]:
    """Return the digest of a file's code, and the user's files that it imports."""
    info = analyse_code(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True))
    files: dict[str, str] = {}
    for statement in info.imports:
        with suppress(ImportError, ValueError):
            for spec in _specs_of(statement, package):
                if spec.origin is not None and spec.origin.endswith(".py"):
                    files[spec.origin] = spec.parent or ""
    return info.digest, list(files.items())


def _specs_of(statement: Import, package: str) -> Iterator[importlib.machinery.ModuleSpec]:
    """Find the user's modules that an import statement loads, without importing any."""
    name = importlib.util.resolve_name("." * statement.level + statement.name, package)
    top, *rest = name.split(".")
    spec = importlib.util.find_spec(top)
    if spec is None or library_of_globals({"__spec__": spec}) is not None:
        return
    yield spec
    for part in rest:
        if (spec := _submodule(spec, part)) is None:
            return
        yield spec
    yield from filter(None, (_submodule(spec, member) for member in statement.members))


def _submodule(
    package: importlib.machinery.ModuleSpec, name: str
) -> importlib.machinery.ModuleSpec | None:
    for folder in package.submodule_search_locations or ():
        finder = pkgutil.get_importer(folder)
        if finder is not None and (spec := finder.find_spec(f"{package.name}.{name}")):
            return spec
    return None
