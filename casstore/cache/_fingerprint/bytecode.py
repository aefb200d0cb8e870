"""Reads from a function's instructions what it takes from outside itself."""

import dis
import functools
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
_FILLERS = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME"}
_LOOKUPS = {"CALL", "BINARY_SUBSCR"}
_PADDING = 4


class Use(NamedTuple):
    """One load of a global or a captured variable."""

    name: str
    is_captured: bool
    attributes: tuple[str, ...]
    """Those read from it straight away: `np.linalg.norm` has two."""
    argument: tuple[str, Any] | None
    """Its only argument or subscript, if plain to see: a "constant", a "global", or "none"."""
    next_text: str | None
    """The string that comes straight after it, as a first argument does."""
    is_counted: bool
    """Whether this is only `name += 1`, `name[key] += ...` or `name.attribute += ...`."""


class Import(NamedTuple):
    name: str
    level: int
    members: tuple[str, ...]


class Reading(NamedTuple):
    digest: bytes
    uses: tuple[Use, ...]
    imports: tuple[Import, ...]
    assigned: frozenset[str]
    """The outer variables that it assigns, and the attributes that it counts in."""
    names: frozenset[str]


def code_digest(code: CodeType) -> bytes:
    """Digest code without its line numbers, so that moving it or editing comments is no change."""
    return read_code(code).digest


@functools.lru_cache(maxsize=4096)
def read_code(code: CodeType) -> Reading:
    """Read a function's code, and that of the functions and classes inside it."""
    uses: list[Use] = []
    imports: list[Import] = []
    assigned, names = set(), set(code.co_names)
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    steps += steps[:1] * _PADDING  # the end is never taken for part of a pattern
    for at, step in enumerate(steps[:-_PADDING]):
        is_free = step.opcode in dis.hasfree and step.argval in code.co_freevars
        if step.opname in _GLOBAL_LOADS or (step.opname in _CELL_LOADS and is_free):
            uses.append(_use(steps, at))
        elif step.opname == "IMPORT_NAME":
            imports.append(Import(step.argval, steps[at - 2].argval, steps[at - 1].argval or ()))
        elif step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and is_free):
            assigned.add(step.argval)
        elif step.opname == "COPY" and steps[at + 1].opname == "LOAD_ATTR":
            assigned.add(steps[at + 1].argval)
    for inner in (read_code(each) for each in code.co_consts if isinstance(each, CodeType)):
        uses += (use for use in inner.uses if not use.is_captured or use.name in code.co_freevars)
        imports += inner.imports
        assigned |= inner.assigned
        names |= inner.names
    unique = tuple(dict.fromkeys(uses)), tuple(dict.fromkeys(imports))
    return Reading(_digest(code), *unique, frozenset(assigned), frozenset(names))


def _use(steps: list[dis.Instruction], at: int) -> Use:
    load, end = steps[at], at + 1
    while steps[end].opname in _ATTRIBUTE_LOADS:
        end += 1
    attributes = tuple(step.argval for step in steps[at + 1 : end])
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
    is_counted = not attributes and _is_counting(load, first, second, third)
    return Use(load.argval, load.opname in _CELL_LOADS, attributes, argument, text, is_counted)


def _is_counting(load: dis.Instruction, *following: dis.Instruction) -> bool:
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
    return blake3(
        serialise([code.co_code, code.co_exceptiontable, shape, names, constants])
    ).digest()


def _constants(constants: Any) -> Iterator[Any]:
    for each in constants:
        if isinstance(each, CodeType):
            yield "code", each.co_name, code_digest(each)
        elif isinstance(each, frozenset):
            yield "set", sorted(map(serialise, _constants(each)))
        elif isinstance(each, slice):
            yield "slice", each.start, each.stop, each.step
        else:
            yield list(_constants(each)) if isinstance(each, tuple) else each


def serialise(plain: Any) -> bytes:
    """Plain data as bytes, in the last version of `marshal` that does not depend on identity."""
    return marshal.dumps(plain, 2)
