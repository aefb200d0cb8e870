"""Analyses bytecode to find the globals, captured variables and imports that a function uses."""

import dis
import functools
import inspect
import marshal
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from blake3 import blake3

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_SIMPLE_LOADS = {*_CONSTANT_LOADS, *_GLOBAL_LOADS, *_CELL_LOADS, "LOAD_FAST", "LOAD_FAST_BORROW"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}
_STORES_INTO = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE"}
_CONSTRUCTORS = {"__init__", "__post_init__"}
_IGNORED_OPCODES = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME"}
_LOOKUPS = {"CALL", "BINARY_SUBSCR"}
_PADDING = 4

APPEND_METHODS = frozenset({"append", "add", "extend"})
_WRITE_METHODS = {"write_text", "write_bytes", "touch", "mkdir"}
_WRITE_MODE = re.compile(r"[awx][bt]?")


class VariableLoad(NamedTuple):
    """One load of a global or a captured variable."""

    name: str
    is_captured: bool
    attributes: tuple[str, ...]
    """The attributes that are read directly after the load: `np.linalg.norm` has two."""
    argument: tuple[str, Any] | None
    """The first argument or the subscript, if it is simple: "constant", "global" or "none"."""
    next_string: str | None
    """The string constant that is loaded next, as in `folder / "name"`."""
    is_only_written: bool
    """Whether the load is only for `name += ...`, `name[key] = ...`, `next(name)` and the like."""
    is_output: bool
    """Whether a file is written, as in `open(name, "a")` or `name.write_text(...)`."""


class Import(NamedTuple):
    name: str
    level: int
    members: tuple[str, ...]


class CodeInfo(NamedTuple):
    digest: bytes
    uses: tuple[VariableLoad, ...]
    imports: tuple[Import, ...]
    assigned: frozenset[str]
    """The outer variables that the code assigns."""
    updated: frozenset[str]
    """The attributes that it assigns or adds to. A constructor has none."""
    read: frozenset[str]
    """The variables and attributes that it loads for any other purpose, and its strings."""
    strings: frozenset[str]
    """Its string constants, except the names of files that it opens for writing."""
    names: frozenset[str]


def code_digest(code: CodeType) -> bytes:
    """Digest code without its line numbers, so that moving it or editing comments has no effect."""
    return analyse_code(code).digest


@functools.lru_cache(maxsize=4096)
def analyse_code(code: CodeType) -> CodeInfo:
    """Analyse a function's code, including the functions and classes that it defines."""
    uses: list[VariableLoad] = []
    imports: list[Import] = []
    assigned, updated, read, strings = (set[str]() for _ in range(4))
    names = set(code.co_names)
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED_OPCODES]
    targets = _Targets(steps)
    steps += steps[:1] * _PADDING  # lets the patterns look past the end
    for index, step in enumerate(steps[:-_PADDING]):
        is_free = step.opcode in dis.hasfree and step.argval in code.co_freevars
        if step.opname in _GLOBAL_LOADS or (step.opname in _CELL_LOADS and is_free):
            uses.append(_parse_load(steps, index, step in targets))
            read.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            level, members = steps[index - 2].argval, steps[index - 1].argval
            imports.append(Import(step.argval, level, members or ()))
        elif step.opname in _STORES and (is_free or step.opname != "STORE_DEREF"):
            (updated if step.opname == "STORE_ATTR" else assigned).add(step.argval)
        elif step.opname in _ATTRIBUTE_LOADS:
            after = steps[index + 1]
            is_appended_to = after.opname in _ATTRIBUTE_LOADS and after.argval in APPEND_METHODS
            (updated if is_appended_to or step in targets else read).add(step.argval)
        elif _string_of(step) is not None and not _is_output(steps, index):
            strings.add(step.argval)
    for inner in map(analyse_code, filter(inspect.iscode, code.co_consts)):
        uses += (use for use in inner.uses if not use.is_captured or use.name in code.co_freevars)
        imports += inner.imports
        assigned |= inner.assigned
        updated |= inner.updated
        read |= inner.read
        strings |= inner.strings
        names |= inner.names
    if code.co_name in _CONSTRUCTORS:
        updated.clear()
    unique = tuple(dict.fromkeys(uses)), tuple(dict.fromkeys(imports))
    sets = map(frozenset, (assigned, updated, read | strings, strings, names))
    return CodeInfo(_digest(code), *unique, *sets)


class _Targets:
    """The loads that belong to the target of an assignment. They start where its store starts."""

    def __init__(self, steps: list[dis.Instruction]) -> None:
        def starts(wanted: Iterator[dis.Instruction]) -> set[Any]:
            return set(map(_start_of, wanted))

        into = starts(step for step in steps if step.opname in _STORES_INTO)
        self._starts = into - starts(step for step in steps if step.opname.startswith("CALL"))
        self._names = {(step.argval, step.positions) for step in steps if step.opname in _STORES}

    def __contains__(self, load: dis.Instruction) -> bool:
        start = _start_of(load)
        is_target = start in self._starts or (load.argval, load.positions) in self._names
        return is_target and None not in start  # Python can be told to drop the columns


def _start_of(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _string_of(step: dis.Instruction) -> str | None:
    return step.argval if step.opname == "LOAD_CONST" and type(step.argval) is str else None


def _is_output(steps: list[dis.Instruction], index: int) -> bool:
    """Return whether a step loads the name of a file only to write that file."""
    called, following = steps[index - 1].argval, steps[index + 1 : index + _PADDING]
    if called == "Path" and following[0].opname == "CALL":
        del following[0]
    if following[0].opname in _ATTRIBUTE_LOADS:
        called = following.pop(0).argval
        if called in _WRITE_METHODS:
            return True
    return called == "open" and bool(_WRITE_MODE.fullmatch(_string_of(following[0]) or ""))


def _parse_load(steps: list[dis.Instruction], index: int, is_target: bool) -> VariableLoad:
    load, end = steps[index], index + 1
    while steps[end].opname in _ATTRIBUTE_LOADS:
        end += 1
    attributes = tuple(step.argval for step in steps[index + 1 : end])
    first, second, third = steps[end : end + 3]
    is_only_argument = (second.opname in _LOOKUPS and second.arg in (None, 1)) or (
        second.argrepr == "[]"
    )
    has_default = second.opname in _SIMPLE_LOADS and third.opname == "CALL" and third.arg == 2
    argument = None
    if first.opname == "CALL" and first.arg == 0:
        argument = "none", None
    elif first.opname == "CONTAINS_OP" and _is_whole_operand(steps, index - 1):
        argument = "constant", steps[index - 1].argval
    elif (is_only_argument or has_default) and first.opname in _CONSTANT_LOADS:
        argument = "constant", first.argval
    elif (is_only_argument or has_default) and first.opname in _GLOBAL_LOADS:
        argument = "global", first.argval
    is_output = _is_output(steps, index)
    is_next = steps[index - 1].opname in _GLOBAL_LOADS and steps[index - 1].argval == "next"
    is_target |= (
        is_next and first.opname == "CALL" and first.arg == 1 and second.opname == "POP_TOP"
    )
    is_captured = load.opname in _CELL_LOADS
    return VariableLoad(
        load.argval, is_captured, attributes, argument, _string_of(first), is_target, is_output
    )


def _is_whole_operand(steps: list[dis.Instruction], index: int) -> bool:
    """Return whether a step loads a string, and is not one branch of a conditional expression."""
    return _string_of(steps[index]) is not None and not steps[index + 1].is_jump_target


def _digest(code: CodeType) -> bytes:
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    constants = list(_constants(code.co_consts))
    parts = [code.co_code, code.co_exceptiontable, shape, names, constants]
    return blake3(serialise(parts)).digest()


def _constants(constants: Any) -> Iterator[Any]:
    for constant in constants:
        if isinstance(constant, CodeType):
            yield "code", constant.co_name, code_digest(constant)
        elif isinstance(constant, frozenset):
            yield "set", sorted(map(serialise, _constants(constant)))
        elif isinstance(constant, slice):
            yield "slice", constant.start, constant.stop, constant.step
        else:
            yield list(_constants(constant)) if isinstance(constant, tuple) else constant


def serialise(plain: Any) -> bytes:
    """Serialise plain data with version 2 of `marshal`. Later versions depend on identity."""
    return marshal.dumps(plain, 2)
