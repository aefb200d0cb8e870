"""The one fingerprint: a digest of all in an object that can change a result, in any process.

What it cannot describe, it reports as its `problem`, and then nothing may be cached under it.
"""

import enum
import importlib.util
import os
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from blake3 import blake3

from casstore._core import KEY_BYTES, PLAIN_TYPES
from casstore.cache._fingerprint import states
from casstore.cache._fingerprint.bytecode import (
    Import,
    Reading,
    Use,
    code_digest,
    read_code,
    serialise,
)
from casstore.cache._fingerprint.contents import CodeFinder, is_code
from casstore.cache._fingerprint.libraries import (
    library_class,
    library_name_of,
    library_named,
    library_of,
    library_to_import,
    module_name,
    qualified_name,
)
from casstore.cache._fingerprint.randomness import generators_of, is_generator
from casstore.errors import UnsupportedValueError

STANDS_FOR = "_casstore_stands_for"
"""An attribute of a wrapper: its code, what to describe instead, and whether with all data."""

_ABSENT: Any = object()
_LITERALS = PLAIN_TYPES | {bytes, complex, type(...)}
_DEEPEST = 10_000
_LOGS = (list, set, deque)
_LOGGING = {("append",), ("add",), ("extend",)}
_MODULE_BOOKKEEPING = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__"),
    *("__path__", "__spec__", "__annotations__", "__warningregistry__"),
}
_SEES_ALL_GLOBALS = {"globals", "eval", "exec"}
_IMPORTS_BY_NAME = {"importlib.import_module", "importlib.__import__", "builtins.__import__"}
_LOADED_MODULES = {"sys.modules", "sys.modules.get"}
_ENVIRONMENT = {"os.environ", "os.environ.get", "os.getenv"}
_RUNS_ANY_CODE = {"run_path", "run_module", "spec_from_file_location", "resolve_name"}
_NEW_GENERATORS = {"default_rng", "RandomState", "Random", "SystemRandom"}


class Fingerprint:
    """Describes `value`, and `also`, whose problems are never errors.

    With `code_finder`, only the code in global variables counts, and not their data. With
    `classes_apart`, the user's classes are only listed, in `classes`, for the caller to describe.
    `scratch` names an attribute of each class that affects no later call.
    """

    def __init__(
        self,
        value: Any,
        *,
        also: Any = None,
        code_finder: CodeFinder | None = None,
        classes_apart: bool = False,
        scratch: Mapping[type, str] | None = None,
        _is_sort_key: bool = False,
    ) -> None:
        self.problem: str | None = None
        self.is_error = False
        """Whether the problem lies in what the value plainly holds or names."""
        self.arrays: list[Any] = []
        """Only noted here, on the thread whose CUDA stream matters. `digest` reads them."""
        self.classes: list[type] = []
        self._has_sentinel = False
        self.random_classes: set[type] = set()
        self.seeded: set[str] = set()
        """The packages whose global random generator the code seeds."""
        self.makes_unseeded_generator = False
        self.wants_data = False
        """Whether it met a function that is memoized with `globals=True`."""
        self._code_finder, self._scratch = code_finder, scratch or {}
        self._classes_apart, self._is_sort_key = classes_apart, _is_sort_key
        self._variables: list[tuple[Any, str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._assigned: set[str] = set()
        # An object is described once and then known by its number, so cycles need no care.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._waiting: deque[tuple[Any, bool, int]] = deque()
        self._is_indirect, self._depth = False, 0
        self._records: list[Any] = []
        self._describe(value)
        self._is_indirect = True
        self._describe(also)
        self._data = serialise(self._records)
        self._records, self._numbers = [], {}
        self._variables = [each for each in self._variables if each[1] not in self._assigned]
        self._attributes = [each for each in self._attributes if each[1] not in self._assigned]

    @property
    def problem_as_data(self) -> str | None:
        """The problem, for an item or an argument, which is described apart from the code."""
        # Nothing then shows which of the code's sentinels it is.
        return self.problem or ("it holds a bare object()" if self._has_sentinel else None)

    def digest(self) -> str:
        hasher = blake3(self._data)
        for array in self.arrays:
            for piece in array.pieces():
                hasher.update(piece.data)
        return hasher.hexdigest(KEY_BYTES)

    def has_same_variables(self) -> bool:
        """Whether no variable that it read has been assigned since, but by the described code."""
        return all(map(_is_unchanged, self._variables))

    def is_current(self) -> bool:
        """Whether that also holds for the attributes of the user's objects and classes."""
        return self.has_same_variables() and all(map(_is_unchanged, self._attributes))

    def accept_changes(self) -> None:
        """Stop watching what has changed: the described code has run, and that is its own state."""
        self._variables = list(filter(_is_unchanged, self._variables))
        self._attributes = list(filter(_is_unchanged, self._attributes))

    # The walk

    def _describe(self, root: Any) -> None:
        self._waiting.append(([root], self._is_indirect, 0))
        while self._waiting and not self.is_error:
            value, self._is_indirect, self._depth = self._waiting.popleft()
            try:
                if self._depth > _DEEPEST:
                    raise RecursionError
                self._records.append(self._record(value))
            except UnsupportedValueError as error:
                self._refuse(str(error))
            except Exception as error:  # anything that an object's own hooks may raise
                self._refuse(f"it holds a {qualified_name(type(value))}: {error!r}")

    def _refuse(self, problem: str, *, indirect: bool = False) -> None:
        is_error = not (indirect or self._is_indirect)
        if self.problem is None or (is_error and not self.is_error):
            self.problem, self.is_error = problem, is_error

    def _node(self, value: Any, indirect: bool = False) -> Any:
        """What stands for a value inside a record: itself, or the number of its own record."""
        if (kind := type(value)) in _LITERALS:
            return value
        if kind is tuple:
            return self._nodes(value, indirect)
        if issubclass(kind, PurePath) and kind.__module__.startswith("pathlib"):
            return "path", str(value)
        if issubclass(kind, np.generic) and not value.dtype.hasobject:
            return "scalar", repr(value.dtype), value.tobytes()
        if (known := self._numbers.get(id(value))) is None:
            known = self._numbers[id(value)] = len(self._numbers), value
            self._waiting.append((value, indirect or self._is_indirect, self._depth + 1))
        return (known[0],)

    def _nodes(self, values: Iterable[Any], indirect: bool = False) -> list[Any]:
        return [v if type(v) in _LITERALS else self._node(v, indirect) for v in values]

    def _items(self, mapping: Mapping[Any, Any], indirect: bool = False) -> Any:
        return self._nodes(list(mapping), indirect), self._nodes(list(mapping.values()), indirect)

    def _record(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is list:
            return "list", self._nodes(value)
        if kind is dict or kind is MappingProxyType:
            return kind.__name__, self._items(value)
        if kind is set or kind is frozenset:
            return kind.__name__, self._members(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return self._module(value)
        if kind is MethodType:
            return "method", self._nodes([value.__func__, value.__self__])
        if kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            return "method", value.__name__, self._node(value.__self__)
        if kind is CodeType:
            return "code", code_digest(value)
        return self._object(value)

    def _members(self, members: Any) -> Any:
        """Describe a set's members in an order that does not depend on their hashes."""
        if set(map(type, members)) <= _LITERALS:
            return sorted(map(serialise, members)), None
        if self._is_sort_key:
            return len(members)
        options = {"code_finder": self._code_finder, "classes_apart": True, "_is_sort_key": True}
        order = sorted(members, key=lambda each: Fingerprint(each, **options).digest())  # type: ignore[arg-type]
        return self._nodes(order)

    # Objects

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if is_generator(value):
            raise UnsupportedValueError("it holds a random generator")
        if kind is object:
            self._has_sentinel = True
        if callable(value) and (named := library_name_of(value)) and not states.is_open(value):
            return named
        if (array := states.array_of(value)) is not None:
            self.arrays.append(array)
            spec = array.kind, array.spec.dtype, list(array.spec.shape), repr(array.traits)
            return "array", spec, self._nodes(states.beside_array(value), indirect=True)
        state = states.state_of(value, self._scratch)
        if isinstance(value, set | frozenset):  # the recipe of a subclass lists them as they lie
            return self._nodes([kind, frozenset(value), states.attributes_of(value)])
        if library_class(kind) is None and not isinstance(value, enum.Enum):
            self._watch_attributes(getattr(value, "__dict__", {}))
        if state.problem is not None:
            self._refuse(state.problem, indirect=True)
        return self._node(kind), self._nodes(state.parts), self._nodes(state.hidden, indirect=True)

    def _watch_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._attributes += [(attributes, name, each) for name, each in attributes.items()]

    def _class(self, cls: type) -> Any:
        if generators_of(cls):
            self.random_classes.add(cls)
        if (named := library_class(cls)) is not None:
            return named
        if self._classes_apart:
            self.classes.append(cls)
            return "class", qualified_name(cls)
        members = states.members_of(cls)
        self._attributes += [(vars(cls), name, vars(cls).get(name, _ABSENT)) for name in members]
        is_library = library_named(cls.__module__) is not None
        ancestry = self._node(cls.__bases__), self._node(type(cls), indirect=True)
        extras = self._nodes(states.beside_members(cls), indirect=True)
        return qualified_name(cls), ancestry, self._items(members, is_library), extras

    # Functions

    def _function(self, function: FunctionType) -> Any:
        code, attributes = function.__code__, vars(function)
        if (stands_for := attributes.get(STANDS_FOR)) and stands_for[0] is code:
            self.wants_data |= stands_for[2]
            return "wrapper", self._node(stands_for[1])
        library = library_of(function.__globals__)
        if library is not None and states.is_open(function):  # `singledispatch`
            return "dispatch", self._items(attributes["registry"])
        if library is not None and (named := library_name_of(function)):
            return named
        reading = read_code(code)
        names = module_name(function.__module__), function.__qualname__, function.__name__
        state = self._nodes([function.__defaults__, function.__kwdefaults__, attributes or None])
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if library is not None:
            captured = [self._found(_held_by(cell, "")) for cell in cells.values()]
            return names, reading.digest, library, state, captured
        self._assigned |= reading.assigned
        if "__subclasses__" in reading.names:
            self._refuse("it picks code to run with __subclasses__", indirect=True)
        if attributes:
            self._watch_attributes(attributes)
        uses = [self._use(use, function.__globals__, cells) for use in reading.uses]
        loaded = {use.name for use in reading.uses if use.is_captured}
        unloaded = [
            self._found(_held_by(cells[name], name)) for name in cells if name not in loaded
        ]
        imports = [self._import(each, reading, function.__globals__) for each in reading.imports]
        return names, reading.digest, state, uses, unloaded, imports

    def _found(self, value: Any, indirect: bool = False) -> Any:
        return ("absent",) if value is _ABSENT else self._node(value, indirect)

    def _read(self, holder: Any, name: str) -> Any:
        self._variables.append((holder, name, value := _held_by(holder, name)))
        return value

    def _use(self, use: Use, scope: dict[str, Any], cells: dict[str, CellType]) -> Any:
        """Describe a variable as far as this use of it can affect the result."""
        if use.is_counted:
            return None
        value = self._read(cells[use.name] if use.is_captured else scope, use.name)
        if type(value) in _LOGS and use.attributes in _LOGGING:
            self._variables.pop()
            return None
        if value is _ABSENT and not use.is_captured:
            if use.name in _SEES_ALL_GLOBALS:
                return self._scope(scope)
            return self._reach(f"builtins.{use.name}", use, scope)
        if use.name == "__name__":
            return module_name(value)
        return self._follow(value, use, scope)

    def _follow(self, value: Any, use: Use, scope: dict[str, Any]) -> Any:
        """Follow attributes through modules, so that only what is used of a module counts."""
        is_global, indirect = not use.is_captured, use.name.startswith("__")
        attributes = use.attributes
        while isinstance(value, ModuleType):
            if (library := library_of(vars(value))) is not None:
                path = ".".join((value.__name__, *attributes))
                replaced = self._found(states.replacement_in(value, attributes), indirect=True)
                return value.__name__, library, replaced, self._reach(path, use, scope)
            if not attributes or (inner := self._read(vars(value), attributes[0])) is _ABSENT:
                return self._node(value, indirect=not use.is_captured)
            value, attributes, is_global = inner, attributes[1:], True
        reached = None
        if value is sys.modules or value is os.environ:
            root = "sys.modules" if value is sys.modules else "os.environ"
            return self._reach(".".join((root, *attributes)), use, scope)
        if is_code(value) and library_named(module := getattr(value, "__module__", None)):
            reached = self._reach(f"{module}.{getattr(value, '__name__', '')}", use, scope)
        described = self._global(value, indirect) if is_global else self._found(value)
        return described, reached

    def _global(self, value: Any, indirect: bool) -> Any:
        if self._code_finder is None or type(value) is object or is_code(value):
            return self._found(value, indirect)
        if type(value) in _LITERALS:
            return "data", []
        return "data", self._nodes(self._code_finder.find(value), indirect)

    def _reach(self, path: str, use: Use, scope: dict[str, Any]) -> Any:
        """Describe what the code reaches through the library function at this dotted path."""
        package, name = path.partition(".")[0], path.rpartition(".")[2]
        how, argument = use.argument or (None, None)
        if package in ("random", "numpy", "torch"):
            if name in ("seed", "manual_seed") and how != "none":
                self.seeded.add(package)
            self.makes_unseeded_generator |= name in _NEW_GENERATORS and how == "none"
        elif path in _ENVIRONMENT and self._code_finder is None:
            variable = self._read(scope, str(argument)) if how == "global" else use.next_text
            return os.environ.get(variable) if isinstance(variable, str) else None
        elif path in _IMPORTS_BY_NAME or path in _LOADED_MODULES or name in _RUNS_ANY_CODE:
            module = self._read(scope, str(argument)) if how == "global" else argument
            if isinstance(module, str) and name not in _RUNS_ANY_CODE:
                return self._imported(module, (), indirect=True)
            self._refuse(f"it picks code to run with {path}", indirect=True)
        return None

    # Modules

    def _import(self, statement: Import, reading: Reading, scope: dict[str, Any]) -> Any:
        name = "." * statement.level + statement.name
        unseen = reading.names & {"import_module", "modules", *_RUNS_ANY_CODE}
        if unseen and name.partition(".")[0] in ("importlib", "runpy", "pkgutil", "sys"):
            self._refuse(f"it picks code to run with {min(unseen)}", indirect=True)
        if statement.level:
            name = importlib.util.resolve_name(name, scope.get("__package__"))
        return self._imported(name, statement.members, indirect=False)

    def _imported(self, name: str, members: tuple[str, ...], indirect: bool) -> Any:
        """Describe an import. The user's module is imported now, to see what it holds."""
        if (library := library_to_import(name)) is not None:
            return library
        try:
            module = __import__(name, fromlist=members)
        except ModuleNotFoundError as error:
            return "absent", error.name
        except Exception as error:
            return self._refuse(f"importing {name} raises {error!r}", indirect=indirect)
        values = [self._read(vars(module), member) for member in members]
        if members and all(value is not _ABSENT for value in values):
            return [self._global(value, indirect) for value in values]
        return self._nodes([module, sys.modules.get(name)], indirect)

    def _module(self, module: ModuleType) -> Any:
        library = library_of(vars(module))
        return module_name(module.__name__), library or self._scope(vars(module), indirect=False)

    def _scope(self, scope: dict[str, Any], indirect: bool = True) -> Any:
        """Describe every global of a module, because the code may pick any."""
        names = sorted(scope.keys() - _MODULE_BOOKKEEPING)
        described = [(name, self._global(scope[name], indirect)) for name in names]
        # Not its data: a script's loop variables are among that.
        self._variables += [(scope, name, scope[name]) for name in names if is_code(scope[name])]
        return [each for each in described if each[1] != ("data", [])]


def _held_by(holder: Any, name: str) -> Any:
    if type(holder) is not CellType:
        return holder.get(name, _ABSENT)
    try:
        return holder.cell_contents
    except ValueError:  # not assigned yet
        return _ABSENT


def _is_unchanged(variable: tuple[Any, str, Any]) -> bool:
    holder, name, value = variable
    return _held_by(holder, name) is value
