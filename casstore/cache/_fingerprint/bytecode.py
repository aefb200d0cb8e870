"""Analyses bytecode to find the globals, captured variables and imports that a function uses."""

import dis
import functools
import inspect
import marshal
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from blake3 import blake3

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF"}
_IGNORED_OPCODES = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME"}
_LOOKUPS = {"CALL", "BINARY_SUBSCR"}
_PADDING = 4


class VariableLoad(NamedTuple):
    """One load of a global or a captured variable."""

    name: str
    is_captured: bool
    attributes: tuple[str, ...]
    """The attributes that are read directly after the load: `np.linalg.norm` has two."""
    argument: tuple[str, Any] | None
    """The only argument or subscript, if it is simple, tagged "constant", "global" or "none"."""
    next_string: str | None
    """The string constant that is loaded next, which is usually the first argument."""
    is_counter: bool
    """Whether the load is only for `name += 1`, `name[key] += ...` or `name.attribute += ...`."""


class Import(NamedTuple):
    name: str
    level: int
    members: tuple[str, ...]


class CodeInfo(NamedTuple):
    digest: bytes
    uses: tuple[VariableLoad, ...]
    imports: tuple[Import, ...]
    assigned: frozenset[str]
    """The outer variables that the code assigns, and the attributes that it updates with `+=`."""
    names: frozenset[str]


def code_digest(code: CodeType) -> bytes:
    """Digest code without its line numbers, so that moving it or editing comments has no effect."""
    return analyse_code(code).digest


@functools.lru_cache(maxsize=4096)
def analyse_code(code: CodeType) -> CodeInfo:
    """Analyse a function's code, including the functions and classes that it defines."""
    uses: list[VariableLoad] = []
    imports: list[Import] = []
    assigned, names = set(), set(code.co_names)
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED_OPCODES]
    steps += steps[:1] * _PADDING  # lets the patterns look past the end
    for index, step in enumerate(steps[:-_PADDING]):
        is_free = step.opcode in dis.hasfree and step.argval in code.co_freevars
        if step.opname in _GLOBAL_LOADS or (step.opname in _CELL_LOADS and is_free):
            uses.append(_parse_load(steps, index))
        elif step.opname == "IMPORT_NAME":
            level, members = steps[index - 2].argval, steps[index - 1].argval
            imports.append(Import(step.argval, level, members or ()))
        elif step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and is_free):
            assigned.add(step.argval)
        elif step.opname == "COPY" and steps[index + 1].opname == "LOAD_ATTR":
            assigned.add(steps[index + 1].argval)
    for inner in map(analyse_code, filter(inspect.iscode, code.co_consts)):
        uses += (use for use in inner.uses if not use.is_captured or use.name in code.co_freevars)
        imports += inner.imports
        assigned |= inner.assigned
        names |= inner.names
    unique = tuple(dict.fromkeys(uses)), tuple(dict.fromkeys(imports))
    return CodeInfo(_digest(code), *unique, frozenset(assigned), frozenset(names))


def _parse_load(steps: list[dis.Instruction], index: int) -> VariableLoad:
    load, end = steps[index], index + 1
    while steps[end].opname in _ATTRIBUTE_LOADS:
        end += 1
    attributes = tuple(step.argval for step in steps[index + 1 : end])
    first, second, third = steps[end : end + 3]
    argument = None
    if first.opname == "CALL" and first.arg == 0:
        argument = "none", None
    elif (second.opname in _LOOKUPS and second.arg in (None, 1)) or second.argrepr == "[]":
        if first.opname in _CONSTANT_LOADS:
            argument = "constant", first.argval
        elif first.opname in _GLOBAL_LOADS:
            argument = "global", first.argval
    text = first.argval if first.opname == "LOAD_CONST" and type(first.argval) is str else None
    is_counter = not attributes and _is_counter_update(load, first, second, third)
    is_captured = load.opname in _CELL_LOADS
    return VariableLoad(load.argval, is_captured, attributes, argument, text, is_counter)


def _is_counter_update(load: dis.Instruction, *following: dis.Instruction) -> bool:
    first, second, third = following
    if first.opname == "COPY":
        return first.arg == 1 and second.opname == "LOAD_ATTR"
    if first.opname not in _CONSTANT_LOADS and first.opname != "LOAD_FAST":
        return False
    if second.opname == "COPY":
        return second.arg == 2 and third.opname == "COPY"
    return second.argrepr == "+=" and third.opname in _STORES and third.argval == load.argval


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
