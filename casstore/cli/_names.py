"""The commands that inspect, copy and remove names. Each docstring is the command's help text."""

import json
import math
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from casstore import CorruptError, FormatError, Info, NotFoundError, Store
from casstore._core import Branch, Node, Path, Repository, Usage, rebuild, tensors_in
from casstore.cli._output import CommandResult, counted, format_size, jsonable, printable, table
from casstore.cli._stores import describe_contents, open_existing, summary

_CELL_CHARACTERS = 72
_GLOB = re.compile(r"[*?[]")


def _natural_key(name: str) -> list[object]:
    """Return a sort key that puts `run/9` before `run/10`."""
    key: list[object] = list(parts := re.split(r"([0-9]+)", name))
    numbers = (digits.lstrip("0") for digits in parts[1::2])
    key[1::2] = [(len(number), number) for number in numbers]
    return key


def _matching(store: Store, pattern: str, *, below: bool = True) -> list[str]:
    """Return the names that match, in natural order. A `*` matches within one segment only."""
    literal = store.names(pattern) if below else list(filter(store.exists, [pattern]))
    # An existing name or prefix is never treated as a glob.
    if literal or not _GLOB.search(pattern) or store.names(pattern):
        return sorted(literal, key=_natural_key)
    wanted = pattern.removesuffix("/").split("/")
    fixed = _GLOB.split(pattern)[0].rpartition("/")[0]

    def matches(segments: list[str]) -> bool:
        fits = len(segments) >= len(wanted) if below else len(segments) == len(wanted)
        return fits and all(map(fnmatchcase, segments, wanted))

    names = [name for name in store.names(fixed) if matches(name.split("/"))]
    return sorted(names, key=_natural_key)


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


def _meta_cell(info: Info) -> str:
    cells = []
    for path, value in () if info.is_dataset else _meta_leaves(info.meta):
        text = f"{value:.6g}" if isinstance(value, float | np.floating) else _as_text(value)
        label = ".".join(path).removeprefix("metrics.")
        cells.append(f"{label}={text}" if path else text)
    return _truncate(" ".join(cells))


def _metric(info: Info | Exception, metric: str) -> float | None:
    entries = _meta_leaves(info.meta) if isinstance(info, Info) else ()
    values = {".".join(path): value for path, value in entries}
    value = values.get(metric, values.get(f"metrics.{metric}"))
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str) and not math.isnan(number := float(value)):  # type: ignore[arg-type]
            return number
    return None


def _infos(store: Store, pattern: str) -> dict[str, Info | Exception]:
    infos: dict[str, Info | Exception] = {}
    for name in _matching(store, pattern):
        try:
            infos[name] = store.info(name)
        except NotFoundError:
            continue
        except (CorruptError, FormatError) as error:
            infos[name] = error
    return infos


def _in_order(infos: dict[str, Info | Exception], metric: str | None, reverse: bool) -> list[str]:
    if metric is None:
        return list(reversed(infos) if reverse else infos)
    values = {name: v for name, info in infos.items() if (v := _metric(info, metric)) is not None}
    if infos and not values:
        raise ValueError(f"cannot sort: no listed name has a number {metric!r} in its metadata")
    ranked = sorted(values, key=values.__getitem__, reverse=reverse)
    return ranked + [name for name in infos if name not in values]


def ls(options: Namespace) -> CommandResult:
    """list names with their metadata, or blobs"""
    store = open_existing(options)
    if options.blobs:
        digests = [digest for digest in store.digests() if digest.startswith(options.prefix)]
        return CommandResult(digests, digests)
    data: list[dict[str, Any]] = []
    rows, infos = [("NAME", "HOLDS", "SIZE", "SAVED", "META")], _infos(store, options.prefix)
    for name in _in_order(infos, options.sort, options.reverse):
        if isinstance(details := infos[name], Exception):
            data.append({"name": name, "error": str(details)})
            rows.append((name, "", "", "unreadable", ""))
        else:
            data.append({**summary(details), "tensors": len(details.tensors), "meta": details.meta})
            contents, size = describe_contents(details), format_size(details.nbytes)
            rows.append((name, contents, size, _local_time(details), _meta_cell(details)))
    unreadable = sum("error" in entry for entry in data)
    failure = f"cannot read {counted(unreadable, 'name')}: run `casstore check`"
    columns = 5 if any(row[-1] for row in rows[1:]) else 4
    lines = table([row[:columns] for row in rows], right=(1, 2)) if data else []
    return CommandResult(data, lines, failure if unreadable else None)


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
    names, usage = _matching(store, options.prefix), Usage(Repository.of(store))
    by_name, total = {name: usage.of([name]) for name in names}, usage.of(names)
    rows: list[tuple[str, ...]] = [("NAME", "NEEDS", "WOULD FREE")]
    rows += [(name, *map(format_size, sizes)) for name, sizes in by_name.items()]
    rows.append((f"all {counted(len(names), 'name')}", *map(format_size, total)))
    fields = ("stored_bytes", "freeable_bytes")
    listed = [{"name": name, **dict(zip(fields, by_name[name], strict=True))} for name in names]
    data = {"names": listed, **dict(zip(fields, total, strict=True))}
    return CommandResult(data, table(rows, right=(1, 2)))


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
