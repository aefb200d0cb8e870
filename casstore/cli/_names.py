"""Finds the names that an argument stands for, and has the commands that copy and remove them."""

import re
from argparse import Namespace
from fnmatch import fnmatchcase
from typing import Any

from casstore import NotFoundError, Store
from casstore.cli._output import CommandResult, printable
from casstore.cli._stores import open_existing, summary
from casstore.interop._step_names import resolve_name

_GLOB = re.compile(r"[*?[]")
_NUMBER = re.compile(r"0*([0-9]+)")


def _natural_key(name: str) -> str:
    """Return a sort key that puts `run/9` before `run/10`. As text, it takes little memory."""
    return _NUMBER.sub(lambda match: f"\0{chr(len(match[1]))}{match[1]}", name)


def matching(store: Store, pattern: str, *, below: bool = True) -> list[str]:
    """Return the names that match, in natural order. A `*` matches within one segment only."""
    # An existing name or prefix is never treated as a glob.
    if not _GLOB.search(pattern) or any(store.iter_names(pattern)):
        literal = store.iter_names(pattern) if below else filter(store.exists, [pattern])
        return sorted(literal, key=_natural_key)
    wanted = pattern.removesuffix("/").split("/")
    fixed = _GLOB.split(pattern)[0].rpartition("/")[0]

    def matches(name: str) -> bool:
        segments = name.split("/")
        fits = len(segments) >= len(wanted) if below else len(segments) == len(wanted)
        return fits and all(map(fnmatchcase, segments, wanted))

    return sorted(filter(matches, store.iter_names(fixed)), key=_natural_key)


def cp(options: Namespace) -> CommandResult:
    """copy a value or a dataset to a new name, sharing its chunks"""
    store = open_existing(options, writable=True)
    source, replaced = resolve_name(store, options.source), store.exists(options.target)
    copied = store.copy(source, options.target, overwrite=not options.no_overwrite)
    line = f"copied {source} to {options.target}{', which it replaced' if replaced else ''}"
    return CommandResult({**summary(copied), "replaced": replaced}, [printable(line)])


def _to_remove(store: Store, wanted: str, options: Namespace) -> list[str]:
    if options.blob:
        if not store.has_blob(wanted):
            raise NotFoundError(f"there is no blob {wanted} in {store.location}")
        return [wanted]
    if not wanted:  # for example, an unset shell variable
        raise ValueError("a name cannot be empty")
    if not (names := matching(store, wanted, below=options.recursive)):
        advice = ": -r removes the names below it" if matching(store, wanted) else ""
        raise NotFoundError(f"there is no value named {wanted!r} in {store.location}{advice}")
    return names


def rm(options: Namespace) -> CommandResult:
    """remove names, or blobs"""
    store = open_existing(options, writable=not options.dry_run)
    # Resolve every argument first, so that nothing is removed if any argument is wrong.
    matches = [name for wanted in options.name for name in _to_remove(store, wanted, options)]
    names = list(dict.fromkeys(matches))
    for name in () if options.dry_run else names:
        (store.delete_blob if options.blob else store.delete)(name)
    verb = "would remove" if options.dry_run else "removed"
    data: dict[str, Any] = {"removed": names, "dry_run": options.dry_run}
    if names == options.name[:1] and not (options.recursive or options.dry_run):
        data = {"removed": names[0]}
    return CommandResult(data, [f"{verb} {printable(name)}" for name in names])
