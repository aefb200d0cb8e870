"""`Fingerprint`: a digest of everything in an object that can change a result.

The digest is the same in every process. If a part cannot be described, `Fingerprint.problem` says
why, and nothing may be cached under the digest.
"""

import importlib.util
import operator
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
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
from typing import Any, Self, TypeVar

import numpy as np
from blake3 import blake3

from casstore._core import KEY_BYTES, Source
from casstore.cache._fingerprint import states
from casstore.cache._fingerprint.bytecode import (
    APPEND_METHODS,
    CodeInfo,
    Import,
    VariableLoad,
    analyse_code,
    code_digest,
    serialise,
)
from casstore.cache._fingerprint.contents import code_in, is_code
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
from casstore.cache._fingerprint.watching import (
    ABSENT,
    LITERALS,
    Attributes,
    Change,
    Watch,
    contents_of,
    lookup,
    namespace_of,
)
from casstore.errors import UnsupportedValueError

R = TypeVar("R")

WRAPPER_ATTRIBUTE = "_casstore_stands_for"
"""Set on the wrappers that `memoize` makes: the wrapper's code, and what to describe instead."""

_MAX_DEPTH = 10_000
_APPENDABLE_TYPES = (list, set, deque)
_APPEND_METHODS = {(name,) for name in APPEND_METHODS}
_MODULE_BOOKKEEPING = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__"),
    *("__path__", "__spec__", "__annotations__", "__warningregistry__"),
}
_SEES_ALL_GLOBALS = {"globals", "eval", "exec"}
_IMPORTS_BY_NAME = {"importlib.import_module", "importlib.__import__", "builtins.__import__"}
_LOADED_MODULES = {"sys.modules", "sys.modules.get"}
_ENVIRONMENT = {"environ", "environb", "getenv", "getenvb"}
_ONE_VARIABLE = {"os.environ", "os.environ.get", "os.environ.setdefault", "os.getenv"}
_LISTS_FOLDERS = {"glob", "iglob", "rglob", "iterdir", "listdir", "scandir", "walk"}
_RUNS_ANY_CODE = {"run_path", "run_module", "spec_from_file_location", "resolve_name"}
_NEW_GENERATORS = {"default_rng", "RandomState", "Random", "SystemRandom"}


@dataclass(frozen=True)
class Options:
    global_data: bool = True
    """Whether the data in global variables counts, or only the user's code inside it."""
    array_content: bool = True
    list_classes: bool = False
    """Whether to collect the user's classes in `Fingerprint.classes`, and not describe them."""
    scratch: Mapping[type, str] = field(default_factory=dict)
    """Maps a class to an attribute to ignore, because it affects no later call."""
    is_sort_key: bool = False


class Fingerprint:
    """A description of `value` and `also`. A problem in `also` is never an error."""

    def __init__(
        self,
        value: Any,
        options: Options = Options(),
        *,
        also: Any = None,
        watch: Watch | None = None,
    ) -> None:
        self.problem: str | None = None
        self.is_error = False
        """Whether the problem is in a part that the value holds or names directly."""
        self.classes: list[type] = []
        """The classes that it met. With `list_classes`, only the user's."""
        self.random_classes: set[type] = set()
        self.seeded: set[str] = set()
        """The packages whose global random generator the code seeds."""
        self.makes_unseeded_generator = False
        self.assigned: set[str] = set()
        self.read: set[str] = set()
        self.unread: set[str] = set()
        """The attributes that the user's code updates, and never reads."""
        self.paths: set[str | PurePath] = set()
        self.direct: dict[str, bool] = {}
        """With `paths`, what `HeldFiles` takes. Only a watched fingerprint collects the two."""
        self._options, self._watch = options, watch
        self._arrays: list[Any] = []
        self._tokenizers: list[Any] = []
        self._has_sentinel = self._lists_folders = False
        # Each object is described once and then referenced by its number, which handles cycles.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._queue: deque[tuple[Any, bool, int]] = deque()
        # Problems in indirect parts, such as a module that is passed on, are only warnings.
        self._is_indirect, self._depth = False, 0
        self._records: list[Any] = []
        self._describe(value)
        self._is_indirect = True
        self._describe(also)
        if self._tokenizers and self.read & {"backend_tokenizer", "_tokenizer"}:
            self._describe([self._read(states.padding_of, each) for each in self._tokenizers])
        self.unread -= self.read
        self.data = serialise(self._records)
        self._records, self._numbers = [], {}

    @classmethod
    def watching(
        cls, parts: Callable[[], tuple[Any, Any]], classes: tuple[type, ...], options: Options
    ) -> Self:
        """Describe the `value` and `also` that `parts` returns, for `changes` to check."""
        watch = Watch(partial(_are_alike, options))
        value, also = watch.read(operator.call, parts)
        return cls(value, options, also=(also, classes) if classes else also, watch=watch)

    @property
    def problem_as_data(self) -> str | None:
        """The problem if the value is an item or an argument, described without the code."""
        # Without the code, one sentinel object cannot be told from another.
        return self.problem or ("it holds a bare object()" if self._has_sentinel else None)

    @property
    def arrays(self) -> list[Source]:
        """The arrays' present content. Get it on the caller's thread, for its CUDA stream."""
        return list(filter(None, map(states.array_of, self._arrays)))

    def digest(self) -> str:
        return digest_with_arrays(self.data, self.arrays)

    def changes(self, *, by_value: bool = False) -> Iterator[Change]:
        """Yield what has changed since it was described, other than the content of arrays."""
        assert self._watch is not None
        return self._watch.changes(by_value)

    def ids_of_unread(self) -> set[int]:
        assert self._watch is not None
        return self._watch.ids_of_attributes(self.unread)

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

    def _read(self, function: Callable[..., R], *arguments: Any) -> R:
        """Read state that can change. All such state must pass through here."""
        return (
            function(*arguments) if self._watch is None else self._watch.read(function, *arguments)
        )

    def _node(self, value: Any, indirect: bool = False) -> Any:
        """Return a simple value itself. Queue any other, and return the number of its record."""
        if (kind := type(value)) in LITERALS:
            if kind is str and self._watch:
                self.paths.add(value)
            return value
        if kind is tuple:
            return self._nodes(value, indirect)
        if issubclass(kind, PurePath) and kind.__module__.startswith("pathlib"):
            if self._watch:
                self.paths.add(value)
            return "path", str(value)
        if issubclass(kind, np.generic) and not value.dtype.hasobject:
            return "scalar", repr(value.dtype), value.tobytes()
        if (known := self._numbers.get(id(value))) is None:
            known = self._numbers[id(value)] = len(self._numbers), value
            self._queue.append((value, indirect or self._is_indirect, self._depth + 1))
        return (known[0],)

    def _nodes(self, values: Sequence[Any], indirect: bool = False) -> list[Any]:
        if self._watch:
            self.paths.update([value for value in values if type(value) is str])
        return [v if type(v) in LITERALS else self._node(v, indirect) for v in values]

    def _items(self, mapping: Mapping[Any, Any], indirect: bool = False) -> Any:
        return self._nodes(list(mapping), indirect), self._nodes(list(mapping.values()), indirect)

    def _record(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is list:
            return "list", self._nodes(self._read(list, value))
        if kind is dict or kind is MappingProxyType:
            contents = self._read(contents_of, value)
            keys, values = contents[: len(contents) // 2], contents[len(contents) // 2 :]
            return kind.__name__, (self._nodes(keys), self._nodes(values))
        if kind is set or kind is frozenset:
            return kind.__name__, self._members(self._read(list, value))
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
        if set(map(type, members)) <= LITERALS:
            return sorted(map(serialise, members)), None
        if self._options.is_sort_key:
            return len(members)
        options = replace(self._options, list_classes=True, is_sort_key=True)
        order = sorted(members, key=lambda member: Fingerprint(member, options).digest())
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
        if (array := states.array_state(value)) is not None:
            array = (self._watch and self._watch.read(states.array_state, value)) or array
            if self._options.array_content:
                self._arrays.append(value)
            return "array", array[0], self._nodes(array[1], indirect=True)
        state = self._state_of(value)
        if isinstance(value, set | frozenset):  # `__reduce__` would list them in hash order
            return self._nodes([kind, frozenset(value), states.attributes_of(value)])
        if state.problem is not None:
            self._report(state.problem, indirect=True)
        return self._node(kind), self._nodes(state.parts), self._nodes(state.hidden, indirect=True)

    def _state_of(self, value: Any) -> states.State:
        """Return an object's state, and watch it in the cheapest way that sees all of it."""
        kind: Any = type(value)
        scratch = self._options.scratch
        if self._watch is None:
            pass
        elif kind is OrderedDict:  # each module of torch has a dozen
            self._watch.read(_ordered_contents, value)
        elif (
            states.is_namespace(kind)
            and not isinstance(value, tuple(scratch))
            and not states.wraps_tokenizer(value)
        ):
            self._watch.read(namespace_of, value)
        else:
            if states.wraps_tokenizer(value):
                self._tokenizers.append(value)
            return states.State(*self._watch.read(_state_as_tuple, value, scratch, by_value=True))
        return states.state_of(value, scratch)

    def _class(self, cls: type) -> Any:
        if class_generators(cls):
            self.random_classes.add(cls)
        named = library_class_name(cls)
        if named is None or not self._options.list_classes:
            self.classes.append(cls)
        if named is not None:
            return named
        if self._options.list_classes:
            return "class", qualified_name(cls)
        members = self._read(states.members_of, cls)
        is_library = library_of_module(cls.__module__) is not None
        ancestry = self._node(cls.__bases__), self._node(type(cls), indirect=True)
        extras = self._nodes(states.class_extras(cls), indirect=True)
        return qualified_name(cls), ancestry, self._items(members, is_library), extras

    # Functions

    def _function(self, function: FunctionType) -> Any:
        code, scope, attributes = function.__code__, function.__globals__, vars(function)
        if (wrapped := attributes.get(WRAPPER_ATTRIBUTE)) and wrapped[0] is code:
            return "wrapper", self._node(wrapped[1])
        library = library_of_globals(scope)
        if library is not None and is_singledispatch(function):
            return "dispatch", self._node(attributes["registry"])
        if library is not None and (named := exported_name(function)):
            return named
        if library is not None and (compiled := attributes.get("_torchdynamo_orig_callable")):
            return "compiled", library, self._node(compiled)
        code, defaults, keywords = self._read(_definition_of, function)
        info = analyse_code(code)
        names = module_name(function.__module__), function.__qualname__, function.__name__
        self._read(namespace_of, function)
        state = self._nodes([defaults, keywords, dict(attributes) or None])
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if library is not None:
            captured = [
                self._node_or_absent(self._read(lookup, cells[name], name)) for name in cells
            ]
            return names, info.digest, library, state, captured
        self.assigned |= info.assigned | info.updated
        self.read |= info.read
        self.unread |= info.updated
        self._lists_folders = bool(info.names & _LISTS_FOLDERS)
        for text in info.strings if self._watch else ():
            self.paths.add(text)
            self._note_direct(text)
        if "__subclasses__" in info.names:
            self._report("it picks code to run with __subclasses__", indirect=True)
        uses = [self._load(use, scope, cells) for use in info.uses]
        loaded = {use.name for use in info.uses if use.is_captured}
        unloaded = [self._read(lookup, cells[name], name) for name in cells if name not in loaded]
        unloaded = list(map(self._node_or_absent, unloaded))
        imports = [self._import(statement, info, scope) for statement in info.imports]
        return names, info.digest, state, uses, unloaded, imports

    def _node_or_absent(self, value: Any, indirect: bool = False) -> Any:
        return ("absent",) if value is ABSENT else self._node(value, indirect)

    def _load(self, use: VariableLoad, scope: dict[str, Any], cells: dict[str, CellType]) -> Any:
        """Describe a variable, as far as this load of it can affect the result."""
        holder = cells[use.name] if use.is_captured else scope
        is_log = (
            use.attributes in _APPEND_METHODS
            and type(lookup(holder, use.name)) in _APPENDABLE_TYPES
        )
        if use.is_only_written or is_log:
            return None
        value = (
            self._read(lookup, holder, use.name)
            if use.is_captured
            else self._global(scope, use.name)
        )
        if value is ABSENT and not use.is_captured:
            if use.name in _SEES_ALL_GLOBALS:
                return self._scope(scope)
            return self._library_call(f"builtins.{use.name}", use, scope)
        if use.name == "__name__":
            return module_name(value)
        return self._follow(value, use, scope)

    def _follow(self, value: Any, use: VariableLoad, scope: dict[str, Any]) -> Any:
        """Follow attributes through modules, to describe only the part that the code uses."""
        attributes = use.attributes
        while isinstance(value, ModuleType):
            if (library := library_of_globals(vars(value))) is not None:
                path = ".".join((value.__name__, *attributes))
                patch = self._read(states.monkeypatch_in, value, attributes)
                replaced = self._node_or_absent(patch, indirect=True)
                return value.__name__, library, replaced, self._library_call(path, use, scope)
            if not attributes or (inner := self._global(vars(value), attributes[0])) is ABSENT:
                return self._node(value, indirect=not use.is_captured)
            value, attributes = inner, attributes[1:]
        reached = None
        if value is sys.modules or value is os.environ:
            root = "sys.modules" if value is sys.modules else "os.environ"
            return self._library_call(".".join((root, *attributes)), use, scope)
        if is_code(value) and library_of_module(module := getattr(value, "__module__", None)):
            reached = self._library_call(f"{module}.{getattr(value, '__name__', '')}", use, scope)
        if isinstance(value, str | PurePath) and self._watch:
            if use.is_output:
                return "output", type(value).__name__, str(value)
            self._note_direct(str(value))
            if use.next_string is not None:
                self.paths.add(os.path.join(value, use.next_string.lstrip("/")))
        return self._node_or_absent(
            value, not use.is_captured and use.name.startswith("__")
        ), reached

    def _note_direct(self, text: str) -> None:
        if self._lists_folders and "*" in text:  # a pattern
            text = os.path.dirname(text.partition("*")[0])
        if text.strip("./"):  # not a separator
            self.direct[text] = self._lists_folders or self.direct.get(text, False)

    def _global(self, scope: dict[str, Any], name: str) -> Any:
        return self._read(lookup if self._options.global_data else _code_of_global, scope, name)

    def _library_call(self, path: str, use: VariableLoad, scope: dict[str, Any]) -> Any:
        """Describe what a library function gives access to, such as an environment variable."""
        package, name = path.partition(".")[0], path.rpartition(".")[2]
        source, argument = use.argument or (None, None)
        if package in ("random", "numpy", "torch"):
            if name in ("seed", "manual_seed") and source != "none":
                self.seeded.add(package)
            self.makes_unseeded_generator |= name in _NEW_GENERATORS and source == "none"
        elif package == "os" and _ENVIRONMENT.intersection(path.split(".")):
            variable = self._read(lookup, scope, str(argument)) if source == "global" else argument
            return self._environment(variable if path in _ONE_VARIABLE else None)
        elif path in _IMPORTS_BY_NAME or path in _LOADED_MODULES or name in _RUNS_ANY_CODE:
            module = self._read(lookup, scope, str(argument)) if source == "global" else argument
            if isinstance(module, str) and name not in _RUNS_ANY_CODE:
                return self._imported(module, (), indirect=True)
            self._report(f"it picks code to run with {path}", indirect=True)
        return None

    def _environment(self, variable: object) -> Any:
        """Describe an environment variable, or all of them if the code computes the name."""
        if not self._options.global_data:
            return None
        if isinstance(variable, str):
            return self._node_or_absent(self._read(lookup, os.environ, variable))
        return self._read(_sorted_items, os.environ)

    # Modules

    def _import(self, statement: Import, info: CodeInfo, scope: dict[str, Any]) -> Any:
        name = "." * statement.level + statement.name
        unseen = info.names & {"import_module", "modules", *_RUNS_ANY_CODE}
        if unseen and name.partition(".")[0] in ("importlib", "runpy", "pkgutil", "sys"):
            self._report(f"it picks code to run with {min(unseen)}", indirect=True)
        if name == "os" and info.names & _ENVIRONMENT:  # `os` is a local variable here
            return self._environment(None)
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
        self._read(lookup, sys.modules, name)
        values = [self._global(vars(module), member) for member in members]
        if members and all(value is not ABSENT for value in values):
            return self._nodes(values, indirect)
        return self._nodes([module, sys.modules.get(name)], indirect)

    def _module(self, module: ModuleType) -> Any:
        library = library_of_globals(vars(module))
        return module_name(module.__name__), library or self._scope(vars(module), indirect=False)

    def _scope(self, scope: dict[str, Any], indirect: bool = True) -> Any:
        """Describe every global of a module, because the code may read any of them."""
        return self._items(self._read(_globals_of, scope, self._options.global_data), indirect)


def digest_with_arrays(data: bytes, arrays: Iterable[Source]) -> str:
    """Return the digest of `data` followed by the content of the arrays."""
    hasher = blake3(data)
    for array in arrays:
        for piece in array.pieces():
            hasher.update(piece.data)
    return hasher.hexdigest(KEY_BYTES)


def _are_alike(options: Options, one: Any, other: Any) -> bool:
    first, second = Fingerprint(one, options), Fingerprint(other, options)
    return not (first.problem_as_data or second.problem) and first.digest() == second.digest()


def _definition_of(function: FunctionType) -> tuple[Any, ...]:
    return function.__code__, function.__defaults__, function.__kwdefaults__


def _state_as_tuple(value: Any, scratch: Mapping[type, str]) -> tuple[Any, ...]:
    return tuple(states.state_of(value, scratch))


def _ordered_contents(mapping: OrderedDict[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values(), *vars(mapping).items()]


def _sorted_items(mapping: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted(mapping.items())


def _code_of_global(scope: dict[str, Any], name: str) -> Any:
    value = lookup(scope, name)
    return value if type(value) is object or is_code(value) else tuple(code_in(value))


def _globals_of(scope: dict[str, Any], with_data: bool) -> Attributes:
    read = lookup if with_data else _code_of_global
    found = ((name, read(scope, name)) for name in sorted(scope.keys() - _MODULE_BOOKKEEPING))
    return Attributes(item for item in found if with_data or item[1] != ())
