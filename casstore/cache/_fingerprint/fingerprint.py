"""`Fingerprint`: a digest of everything in an object that can change a result.

The digest is the same in every process. If a part cannot be described, `Fingerprint.problem` says
why, and nothing may be cached under the digest.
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

from casstore._core import KEY_BYTES, PLAIN_TYPES, Source
from casstore.cache._fingerprint import states
from casstore.cache._fingerprint.bytecode import (
    CodeInfo,
    Import,
    VariableLoad,
    analyse_code,
    code_digest,
    serialise,
)
from casstore.cache._fingerprint.contents import CodeFinder, is_code
from casstore.cache._fingerprint.libraries import (
    exported_name,
    library_class_name,
    library_of_globals,
    library_of_module,
    library_to_import,
    module_name,
    qualified_name,
)
from casstore.cache._fingerprint.randomness import class_generators, is_random_generator
from casstore.cache._fingerprint.states import is_singledispatch
from casstore.errors import UnsupportedValueError

WRAPPER_ATTRIBUTE = "_casstore_stands_for"
"""Set on the wrappers that `memoize` makes, to a tuple of three values.

They are the wrapper's code, the value to describe in its place, and the `globals=` option.
"""

_ABSENT: Any = object()
_LITERALS = PLAIN_TYPES | {bytes, complex, type(...)}
_MAX_DEPTH = 10_000
_APPENDABLE_TYPES = (list, set, deque)
_APPEND_METHODS = {("append",), ("add",), ("extend",)}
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


_Binding = tuple[Any, str, Any]
"""A namespace or a closure's cell, a name, and the value that the name had when it was read."""


class Fingerprint:
    """A description of `value` and `also`. A problem in `also` is never an error.

    With `code_finder`, only the code in global variables is described, and not their data. With
    `list_classes`, the user's classes are collected in `classes` for the caller to describe.
    `scratch` maps a class to an attribute to ignore, because it affects no later call.
    """

    def __init__(
        self,
        value: Any,
        *,
        also: Any = None,
        code_finder: CodeFinder | None = None,
        list_classes: bool = False,
        scratch: Mapping[type, str] | None = None,
        _is_sort_key: bool = False,
    ) -> None:
        self.problem: str | None = None
        self.is_error = False
        """Whether the problem is in a part that the value holds or names directly."""
        self.arrays: list[Source] = []
        """Collected on the caller's thread, to capture its CUDA stream. `digest` reads them."""
        self.classes: list[type] = []
        self._has_sentinel = False
        self.random_classes: set[type] = set()
        self.seeded: set[str] = set()
        """The packages whose global random generator the code seeds."""
        self.makes_unseeded_generator = False
        self.wants_global_data = False
        """Whether the value includes a function that is memoized with `globals=True`."""
        self._code_finder, self._scratch = code_finder, scratch or {}
        self._list_classes, self._is_sort_key = list_classes, _is_sort_key
        self._variables: list[_Binding] = []
        self._attributes: list[_Binding] = []
        self._assigned: set[str] = set()
        # Each object is described once and then referenced by its number, which handles cycles.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._queue: deque[tuple[Any, bool, int]] = deque()
        # Problems in indirect parts, such as a module that is passed on, are only warnings.
        self._is_indirect, self._depth = False, 0
        self._records: list[Any] = []
        self._describe(value)
        self._is_indirect = True
        self._describe(also)
        self._data = serialise(self._records)
        self._records, self._numbers = [], {}
        self._variables = self._not_assigned(self._variables)
        self._attributes = self._not_assigned(self._attributes)

    def _not_assigned(self, bindings: list[_Binding]) -> list[_Binding]:
        return [binding for binding in bindings if binding[1] not in self._assigned]

    @property
    def problem_as_data(self) -> str | None:
        """The problem if the value is an item or an argument, described without the code."""
        # Without the code, one sentinel object cannot be told from another.
        return self.problem or ("it holds a bare object()" if self._has_sentinel else None)

    def digest(self) -> str:
        return digest_with_arrays(self._data, self.arrays)

    def has_same_variables(self) -> bool:
        """Return whether the variables are unchanged, ignoring those that the code assigns."""
        return all(map(_is_unchanged, self._variables))

    def is_current(self) -> bool:
        """Return whether the variables, and the attributes of the user's objects, are unchanged."""
        return self.has_same_variables() and all(map(_is_unchanged, self._attributes))

    def accept_changes(self) -> None:
        """Stop watching what has changed. Call this after the code ran, to allow its own state."""
        self._variables = list(filter(_is_unchanged, self._variables))
        self._attributes = list(filter(_is_unchanged, self._attributes))

    # The walk

    def _describe(self, root: Any) -> None:
        self._queue.append(([root], self._is_indirect, 0))
        while self._queue and not self.is_error:
            value, self._is_indirect, self._depth = self._queue.popleft()
            try:
                if self._depth > _MAX_DEPTH:
                    raise RecursionError
                self._records.append(self._record(value))
            except UnsupportedValueError as error:
                self._report(str(error))
            except Exception as error:  # an object's own hooks may raise anything
                self._report(f"it holds a {qualified_name(type(value))}: {error!r}")

    def _report(self, problem: str, *, indirect: bool = False) -> None:
        """Record the first problem. A later error replaces a problem that is not an error."""
        is_error = not (indirect or self._is_indirect)
        if self.problem is None or (is_error and not self.is_error):
            self.problem, self.is_error = problem, is_error

    def _node(self, value: Any, indirect: bool = False) -> Any:
        """Return a simple value itself. Queue any other, and return the number of its record."""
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
            self._queue.append((value, indirect or self._is_indirect, self._depth + 1))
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
        options = {"code_finder": self._code_finder, "list_classes": True, "_is_sort_key": True}
        order = sorted(members, key=lambda member: Fingerprint(member, **options).digest())  # type: ignore[arg-type]
        return self._nodes(order)

    # Objects

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if is_random_generator(value):
            raise UnsupportedValueError("it holds a random generator")
        if kind is object:
            self._has_sentinel = True
        if callable(value) and (named := exported_name(value)) and not is_singledispatch(value):
            return named
        if (array := states.array_of(value)) is not None:
            self.arrays.append(array)
            spec = array.kind, array.spec.dtype, list(array.spec.shape), repr(array.traits)
            return "array", spec, self._nodes(states.tensor_extras(value), indirect=True)
        state = states.state_of(value, self._scratch)
        if isinstance(value, set | frozenset):  # `__reduce__` would list them in hash order
            return self._nodes([kind, frozenset(value), states.attributes_of(value)])
        if library_class_name(kind) is None and not isinstance(value, enum.Enum):
            self._watch_attributes(getattr(value, "__dict__", {}))
        if state.problem is not None:
            self._report(state.problem, indirect=True)
        return self._node(kind), self._nodes(state.parts), self._nodes(state.hidden, indirect=True)

    def _watch_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._attributes += [(attributes, name, value) for name, value in attributes.items()]

    def _class(self, cls: type) -> Any:
        if class_generators(cls):
            self.random_classes.add(cls)
        if (named := library_class_name(cls)) is not None:
            return named
        if self._list_classes:
            self.classes.append(cls)
            return "class", qualified_name(cls)
        members = states.members_of(cls)
        self._attributes += [(vars(cls), name, vars(cls).get(name, _ABSENT)) for name in members]
        is_library = library_of_module(cls.__module__) is not None
        ancestry = self._node(cls.__bases__), self._node(type(cls), indirect=True)
        extras = self._nodes(states.class_extras(cls), indirect=True)
        return qualified_name(cls), ancestry, self._items(members, is_library), extras

    # Functions

    def _function(self, function: FunctionType) -> Any:
        code, scope, attributes = function.__code__, function.__globals__, vars(function)
        if (wrapped := attributes.get(WRAPPER_ATTRIBUTE)) and wrapped[0] is code:
            self.wants_global_data |= wrapped[2]
            return "wrapper", self._node(wrapped[1])
        library = library_of_globals(scope)
        if library is not None and is_singledispatch(function):
            return "dispatch", self._items(attributes["registry"])
        if library is not None and (named := exported_name(function)):
            return named
        info = analyse_code(code)
        names = module_name(function.__module__), function.__qualname__, function.__name__
        state = self._nodes([function.__defaults__, function.__kwdefaults__, attributes or None])
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if library is not None:
            captured = [self._node_or_absent(_lookup(cell, "")) for cell in cells.values()]
            return names, info.digest, library, state, captured
        self._assigned |= info.assigned
        if "__subclasses__" in info.names:
            self._report("it picks code to run with __subclasses__", indirect=True)
        if attributes:
            self._watch_attributes(attributes)
        uses = [self._load(use, scope, cells) for use in info.uses]
        loaded = {use.name for use in info.uses if use.is_captured}
        unloaded = [_lookup(cells[name], name) for name in cells if name not in loaded]
        unloaded = list(map(self._node_or_absent, unloaded))
        imports = [self._import(statement, info, scope) for statement in info.imports]
        return names, info.digest, state, uses, unloaded, imports

    def _node_or_absent(self, value: Any, indirect: bool = False) -> Any:
        return ("absent",) if value is _ABSENT else self._node(value, indirect)

    def _watch(self, holder: Any, name: str) -> Any:
        """Return a variable's value, and record it so that a later assignment is noticed."""
        self._variables.append((holder, name, value := _lookup(holder, name)))
        return value

    def _load(self, use: VariableLoad, scope: dict[str, Any], cells: dict[str, CellType]) -> Any:
        """Describe a variable, as far as this load of it can affect the result."""
        if use.is_counter:
            return None
        value = self._watch(cells[use.name] if use.is_captured else scope, use.name)
        if type(value) in _APPENDABLE_TYPES and use.attributes in _APPEND_METHODS:
            self._variables.pop()
            return None
        if value is _ABSENT and not use.is_captured:
            if use.name in _SEES_ALL_GLOBALS:
                return self._scope(scope)
            return self._library_call(f"builtins.{use.name}", use, scope)
        if use.name == "__name__":
            return module_name(value)
        return self._follow(value, use, scope)

    def _follow(self, value: Any, use: VariableLoad, scope: dict[str, Any]) -> Any:
        """Follow attributes through modules, to describe only the part that the code uses."""
        is_global, indirect = not use.is_captured, use.name.startswith("__")
        attributes = use.attributes
        while isinstance(value, ModuleType):
            if (library := library_of_globals(vars(value))) is not None:
                path = ".".join((value.__name__, *attributes))
                patch = states.monkeypatch_in(value, attributes)
                replaced = self._node_or_absent(patch, indirect=True)
                return value.__name__, library, replaced, self._library_call(path, use, scope)
            if not attributes or (inner := self._watch(vars(value), attributes[0])) is _ABSENT:
                return self._node(value, indirect=not use.is_captured)
            value, attributes, is_global = inner, attributes[1:], True
        reached = None
        if value is sys.modules or value is os.environ:
            root = "sys.modules" if value is sys.modules else "os.environ"
            return self._library_call(".".join((root, *attributes)), use, scope)
        if is_code(value) and library_of_module(module := getattr(value, "__module__", None)):
            reached = self._library_call(f"{module}.{getattr(value, '__name__', '')}", use, scope)
        described = self._global(value, indirect) if is_global else self._node_or_absent(value)
        return described, reached

    def _global(self, value: Any, indirect: bool) -> Any:
        if self._code_finder is None or type(value) is object or is_code(value):
            return self._node_or_absent(value, indirect)
        if type(value) in _LITERALS:
            return "data", []
        return "data", self._nodes(self._code_finder.find(value), indirect)

    def _library_call(self, path: str, use: VariableLoad, scope: dict[str, Any]) -> Any:
        """Describe what a library function gives access to, such as an environment variable."""
        package, name = path.partition(".")[0], path.rpartition(".")[2]
        source, argument = use.argument or (None, None)
        if package in ("random", "numpy", "torch"):
            if name in ("seed", "manual_seed") and source != "none":
                self.seeded.add(package)
            self.makes_unseeded_generator |= name in _NEW_GENERATORS and source == "none"
        elif path in _ENVIRONMENT and self._code_finder is None:
            variable = self._watch(scope, str(argument)) if source == "global" else use.next_string
            return os.environ.get(variable) if isinstance(variable, str) else None
        elif path in _IMPORTS_BY_NAME or path in _LOADED_MODULES or name in _RUNS_ANY_CODE:
            module = self._watch(scope, str(argument)) if source == "global" else argument
            if isinstance(module, str) and name not in _RUNS_ANY_CODE:
                return self._imported(module, (), indirect=True)
            self._report(f"it picks code to run with {path}", indirect=True)
        return None

    # Modules

    def _import(self, statement: Import, info: CodeInfo, scope: dict[str, Any]) -> Any:
        name = "." * statement.level + statement.name
        unseen = info.names & {"import_module", "modules", *_RUNS_ANY_CODE}
        if unseen and name.partition(".")[0] in ("importlib", "runpy", "pkgutil", "sys"):
            self._report(f"it picks code to run with {min(unseen)}", indirect=True)
        if statement.level:
            name = importlib.util.resolve_name(name, scope.get("__package__"))
        return self._imported(name, statement.members, indirect=False)

    def _imported(self, name: str, members: tuple[str, ...], indirect: bool) -> Any:
        """Describe an import. A user's module is imported now, so that its content is known."""
        if (library := library_to_import(name)) is not None:
            return library
        try:
            module = __import__(name, fromlist=members)
        except ModuleNotFoundError as error:
            return "absent", error.name
        except Exception as error:
            return self._report(f"importing {name} raises {error!r}", indirect=indirect)
        values = [self._watch(vars(module), member) for member in members]
        if members and all(value is not _ABSENT for value in values):
            return [self._global(value, indirect) for value in values]
        return self._nodes([module, sys.modules.get(name)], indirect)

    def _module(self, module: ModuleType) -> Any:
        library = library_of_globals(vars(module))
        return module_name(module.__name__), library or self._scope(vars(module), indirect=False)

    def _scope(self, scope: dict[str, Any], indirect: bool = True) -> Any:
        """Describe every global of a module, because the code may read any of them."""
        names = sorted(scope.keys() - _MODULE_BOOKKEEPING)
        described = [(name, self._global(scope[name], indirect)) for name in names]
        # Watch only the code. A script's data includes loop variables, which change all the time.
        self._variables += [(scope, name, scope[name]) for name in names if is_code(scope[name])]
        return [(name, node) for name, node in described if node != ("data", [])]


def digest_with_arrays(data: bytes, arrays: Iterable[Source]) -> str:
    """Return the digest of `data` followed by the content of the arrays."""
    hasher = blake3(data)
    for array in arrays:
        for piece in array.pieces():
            hasher.update(piece.data)
    return hasher.hexdigest(KEY_BYTES)


def _lookup(holder: Any, name: str) -> Any:
    if type(holder) is not CellType:
        return holder.get(name, _ABSENT)
    try:
        return holder.cell_contents
    except ValueError:  # not assigned yet
        return _ABSENT


def _is_unchanged(variable: _Binding) -> bool:
    holder, name, value = variable
    return _lookup(holder, name) is value
