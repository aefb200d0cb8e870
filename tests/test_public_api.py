"""Pins what programs may rely on. A line of `public_api.txt` may be added, and never changed.

`python -m tests.test_public_api` prints the present lines.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import casstore
from casstore.cli._arguments import make_parser

PINNED = Path(__file__).with_name("public_api.txt")
HANDLES = {
    *("Reader", "Writer", "AsyncReader", "AsyncWriter"),
    *("StoredFile", "AsyncStoredFile", "DerivedDataset"),
}
PROTOCOLS = {
    *("__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__", "__await__"),
    *("__len__", "__getitem__", "__getitems__", "__contains__", "__setitem__", "__delitem__"),
}


def public_modules(package=casstore):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def signature(function):
    found = inspect.signature(function)
    parameters = []
    for each in found.parameters.values():
        default = each.default
        if default is not each.empty and callable(default):
            default = default.__name__
        parameters.append(each.replace(annotation=each.empty, default=default))
    bare = found.replace(parameters=parameters, return_annotation=found.empty)
    return f"{bare}{' async' * inspect.iscoroutinefunction(function)}"


def describe_class(name, kind):
    bases = [base.__name__ for base in kind.__bases__] if issubclass(kind, Exception) else []
    yield f"{name}: class({', '.join(bases)})"
    if dataclasses.is_dataclass(kind):  # a result: programs read it, and do not make it
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    members = {}
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("casstore"):
            members |= vars(owner)
    for member, value in members.items():
        is_made_by_a_store = dataclasses.is_dataclass(kind) or kind.__name__ in HANDLES
        is_constructor = member == "__init__" and not is_made_by_a_store
        if member in PROTOCOLS:
            yield f"{name}.{member}"
        elif is_constructor or not member.startswith("_"):
            if inspect.isroutine(value) and callable(found := getattr(kind, member)):
                yield f"{name}.{member}{signature(found)}"
            else:
                yield f"{name}.{member}"


def describe_commands():
    [verbs] = [a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for verb, parser in verbs.choices.items():
        places = [a for a in parser._actions if not a.option_strings]
        yield f"$ casstore {verb} " + " ".join(
            f"[{each.metavar}]" if each.nargs == "?" else each.metavar for each in places
        )
        flags = {flag for action in parser._actions for flag in action.option_strings}
        yield from (f"$ casstore {verb} {flag}" for flag in flags - {"-h", "--help"})


def present():
    lines = set(describe_commands())
    for module in public_modules():
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                lines.update(describe_class(name, value))
            else:
                lines.add(name + (signature(value) if inspect.isroutine(value) else ""))
    return sorted(lines)


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(present())
    assert sorted(pinned - found) == [], "programs written against a release would break"
    assert sorted(found - pinned) == [], "make it private, or pin it for good"


if __name__ == "__main__":
    print(*present(), sep="\n")
