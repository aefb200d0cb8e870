"""The commands that inspect, copy and remove names. Each docstring is the command's help text."""

import json
import math
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from casstore import CorruptError, FormatError, Info, NotFoundError, Store
from casstore._core import (
    Branch,
    Node,
    Path,
    Repository,
    Snapshot,
    Usage,
    describe,
    is_bytes,
    parallel_map,
    rebuild,
    tensors_in,
)
from casstore.cli._output import (
    CommandResult,
    counted,
    format_size,
    jsonable,
    long_table,
    printable,
    table,
)
from casstore.cli._stores import describe_contents, open_existing, summary

_CELL_CHARACTERS = 72
_GLOB = re.compile(r"[*?[]")
_NUMBER = re.compile(r"0*([0-9]+)")
_PAGE_NAMES = 256


def _natural_key(name: str) -> str:
    """Return a sort key that puts `run/9` before `run/10`. As text, it takes little memory."""
    return _NUMBER.sub(lambda match: f"\0{chr(len(match[1]))}{match[1]}", name)


def _matching(store: Store, pattern: str, *, below: bool = True) -> list[str]:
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


def _local_time(info: Info) -> str:
    return f"{info.saved_at.astimezone():%Y-%m-%d %H:%M:%S}"


def _label(key: object) -> str:
    return ("/".join(map(str, key)) or "()") if isinstance(key, tuple) else str(key)


def _truncate(text: str) -> str:
    return text if len(text) <= _CELL_CHARACTERS else f"{text[: _CELL_CHARACTERS - 3]}..."


def _as_text(value: Any) -> str:
    return json.dumps(jsonable(value), ensure_ascii=False)


def _meta_leaves(meta: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(meta, dict):
        for key, item in meta.items():
            yield from _meta_leaves(item, (*path, str(key)))
    elif path or meta is not None:
        yield path, meta


def _is_archived(info: Info) -> bool:
    return isinstance(info.meta, dict) and {"archived", "step"} <= info.meta.keys()


def _meta_cell(info: Info, first: str | None) -> str:
    """Format the metadata, starting with the metric `first`, so that it is never cut off."""
    cells: list[str] = []
    for path, value in () if info.is_dataset else _meta_leaves(info.meta):
        if path == ("archived",) and _is_archived(info):
            continue
        text = f"{value:.6g}" if isinstance(value, float | np.floating) else _as_text(value)
        label = ".".join(path).removeprefix("metrics.")
        at = 0 if first in (label, ".".join(path)) else len(cells)
        cells.insert(at, f"{label}={text}" if path else text)
    return _truncate(" ".join(cells))


def _metric(info: Info, metric: str) -> float | None:
    values = {".".join(path): value for path, value in _meta_leaves(info.meta)}
    value = values.get(metric, values.get(f"metrics.{metric}"))
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str) and not math.isnan(number := float(value)):  # type: ignore[arg-type]
            return number
    return None


class _Listed(NamedTuple):
    name: str
    info: Info | Exception
    is_file: bool = False


def _listing(store: Store, names: list[str]) -> Iterator[_Listed]:
    """Describe the names that still exist, a page at a time."""
    repository = Repository.of(store)

    def list_snapshot(snapshot: Snapshot) -> _Listed:
        is_file = not snapshot.manifest.is_dataset and is_bytes(snapshot.node())
        return _Listed(snapshot.name, describe(repository, snapshot.manifest), is_file)

    def list_name(name: str) -> _Listed | None:
        try:
            return repository.read(name, list_snapshot, inline=False)
        except NotFoundError:
            return None
        except (CorruptError, FormatError) as error:
            return _Listed(name, error)

    for start in range(0, len(names), _PAGE_NAMES):
        page = names[start : start + _PAGE_NAMES]
        yield from filter(None, parallel_map(list_name, page, repository.concurrency))


def _by_metric(store: Store, names: list[str], metric: str, reverse: bool) -> list[str]:
    values = {
        name: value
        for name, info, _ in _listing(store, names)
        if isinstance(info, Info) and (value := _metric(info, metric)) is not None
    }
    if names and not values:
        raise ValueError(f"cannot sort: no listed name has a number {metric!r} in its metadata")
    ranked = sorted(values, key=values.__getitem__, reverse=reverse)
    return ranked + [name for name in names if name not in values]


def _entry(listed: _Listed) -> dict[str, Any]:
    if isinstance(info := listed.info, Exception):
        return {"name": listed.name, "error": str(info)}
    kind = {"is_file": listed.is_file, "archived": _is_archived(info)}
    return {**summary(info), **kind, "tensors": len(info.tensors), "meta": info.meta}


def _row(listed: _Listed, metric: str | None) -> tuple[str, ...]:
    if isinstance(info := listed.info, Exception):
        return listed.name, "", "", "unreadable", ""
    contents = "a file" if listed.is_file else describe_contents(info)
    contents += ", archived" if _is_archived(info) else ""
    size = format_size(info.nbytes)
    return listed.name, contents, size, _local_time(info), _meta_cell(info, metric)


def ls(options: Namespace) -> CommandResult:
    """list names with their metadata, or blobs"""
    store = open_existing(options)
    if options.blobs:
        digests = [digest for digest in store.digests() if digest.startswith(options.prefix)]
        return CommandResult(digests, digests)
    names, unreadable = _matching(store, options.prefix), list[str]()
    if options.sort is not None:
        names = _by_metric(store, names, options.sort, options.reverse)
    elif options.reverse:
        names.reverse()

    def listing() -> Iterator[_Listed]:
        for listed in _listing(store, names):
            if isinstance(listed.info, Exception):
                unreadable.append(listed.name)
            yield listed

    def lines() -> Iterator[str]:
        rows = (_row(listed, options.sort) for listed in listing())
        if first := list(islice(rows, _PAGE_NAMES)):
            has_meta = len(names) > _PAGE_NAMES or any(row[-1] for row in first)
            heading = "NAME", "HOLDS", "SIZE", "SAVED", "META" if has_meta else ""
            yield from long_table(chain([heading], first, rows), right=(1, 2))

    def failure() -> str | None:
        advice = f"cannot read {counted(len(unreadable), 'name')}: run `casstore check`"
        return advice if unreadable else None

    return CommandResult(map(_entry, listing()), lines(), failure)


def _plain_entries(node: Node, path: Path = ()) -> Iterator[tuple[Any, Any]]:
    """Yield the key and value of each largest subtree that holds no tensor."""
    has_tensors = any(tensors_in(node))
    if isinstance(node, Branch) and (has_tensors or (not path and node.kind == "dict")):
        for segment, child in node.children.items():
            yield from _plain_entries(child, (*path, segment))
    elif not has_tensors:
        yield path[0] if len(path) == 1 else path, rebuild(node)


def info(options: Namespace) -> CommandResult:
    """show a value's version, metadata, tensors and plain entries"""
    store = open_existing(options)
    while True:  # retry until both reads see the same version
        details = store.info(options.name)
        manifest = Repository.of(store).snapshot(options.name, inline=False).manifest
        if manifest.version == details.version:
            break
    entries = [] if details.is_dataset else list(_plain_entries(manifest.value))
    facts = [("name", details.name), ("version", details.version), ("saved", _local_time(details))]
    facts.append(("size", format_size(details.nbytes)))
    if details.is_dataset:
        facts += [("dataset", describe_contents(details)), ("shards", details.meta["shards"])]
        if "error" in details.meta:
            facts.append(("error", _as_text(details.meta["error"])))
    if (meta := details.meta.get("meta") if details.is_dataset else details.meta) is not None:
        facts.append(("meta", _as_text(meta)))
    lines = table(facts)
    if details.tensors:
        rows = [("KEY", "DTYPE", "SHAPE", "SIZE")]
        for key, spec in details.tensors.items():
            rows.append((_label(key), spec.dtype, str(list(spec.shape)), format_size(spec.nbytes)))
        lines += ["", *table(rows, right=(3,))]
    if entries:
        plain = [(_label(key), _truncate(_as_text(value))) for key, value in entries]
        lines += ["", *table([("KEY", "VALUE"), *plain])]
    data = {
        **summary(details),
        "meta": details.meta,
        "tensors": [{"key": key, **asdict(spec)} for key, spec in details.tensors.items()],
        "entries": [{"key": key, "value": value} for key, value in entries],
    }
    return CommandResult(data, lines)


def diff(options: Namespace) -> CommandResult:
    """show the keys that were added, removed and changed from A to B"""
    changes = asdict(open_existing(options).diff(options.old, options.new))
    lines = [
        printable(f"{sign} {_label(key)}")
        for sign, keys in zip("+-~", changes.values(), strict=True)
        for key in keys
    ]
    lines.append(", ".join(f"{len(keys):,} {kind}" for kind, keys in changes.items()))
    return CommandResult(changes, lines)


def du(options: Namespace) -> CommandResult:
    """show the disk space that each name uses, and how much deleting it would free"""
    store = open_existing(options)
    names = _matching(store, options.prefix)
    usage = Usage(Repository.of(store), names)
    total, fields = usage.of(names), ("stored_bytes", "freeable_bytes")
    rows = chain(
        [("NAME", "NEEDS", "WOULD FREE")],
        ((name, *map(format_size, usage.of([name]))) for name in names),
        [(f"all {counted(len(names), 'name')}", *map(format_size, total))],
    )
    listed = ({"name": name, **dict(zip(fields, usage.of([name]), strict=True))} for name in names)
    data = {"names": listed, **dict(zip(fields, total, strict=True))}
    return CommandResult(data, long_table(rows, right=(1, 2)))


def cp(options: Namespace) -> CommandResult:
    """copy a value or a dataset to a new name, sharing its chunks"""
    store = open_existing(options, writable=True)
    replaced = store.exists(options.target)
    copied = store.copy(options.source, options.target, overwrite=not options.no_overwrite)
    line = f"copied {options.source} to {options.target}{', which it replaced' if replaced else ''}"
    return CommandResult({**summary(copied), "replaced": replaced}, [printable(line)])


def _to_remove(store: Store, wanted: str, options: Namespace) -> list[str]:
    if options.blob:
        if not store.has_blob(wanted):
            raise NotFoundError(f"there is no blob {wanted} in {store.location}")
        return [wanted]
    if not wanted:  # for example, an unset shell variable
        raise ValueError("a name cannot be empty")
    if not (names := _matching(store, wanted, below=options.recursive)):
        advice = ": -r removes the names below it" if _matching(store, wanted) else ""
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
