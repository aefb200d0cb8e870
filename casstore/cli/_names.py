"""The verbs that look at names, and copy and remove them."""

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
from casstore.cli._output import Outcome, counted, jsonable, printable, size, table
from casstore.cli._stores import contents, existing, summary

_CELL_CHARACTERS = 72
_GLOB = re.compile(r"[*?[]")


def _natural(name: str) -> list[object]:
    """A sort key that puts `run/9` before `run/10`."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(n := part.lstrip("0")), n) if at % 2 else part for at, part in enumerate(parts)]


def _matching(store: Store, pattern: str, *, below: bool = True) -> list[str]:
    """The names that a pattern means, in natural order. A `*` stays within one segment."""
    literal = store.names(pattern) if below else [pattern] * store.exists(pattern)
    if literal or not _GLOB.search(pattern) or store.names(pattern):
        return sorted(literal, key=_natural)
    wanted = pattern.removesuffix("/").split("/")
    fixed = _GLOB.split(pattern)[0].rpartition("/")[0]

    def matches(segments: list[str]) -> bool:
        fits = len(segments) >= len(wanted) if below else len(segments) == len(wanted)
        return fits and all(map(fnmatchcase, segments, wanted))

    return sorted((name for name in store.names(fixed) if matches(name.split("/"))), key=_natural)


def _local_time(found: Info) -> str:
    return f"{found.saved_at.astimezone():%Y-%m-%d %H:%M:%S}"


def _label(key: object) -> str:
    return ("/".join(map(str, key)) or "()") if isinstance(key, tuple) else str(key)


def _brief(text: str) -> str:
    return text if len(text) <= _CELL_CHARACTERS else f"{text[: _CELL_CHARACTERS - 3]}..."


def _as_text(value: Any) -> str:
    return json.dumps(jsonable(value), ensure_ascii=False)


def _entries(meta: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(meta, dict):
        for key, item in meta.items():
            yield from _entries(item, (*path, str(key)))
    elif path or meta is not None:
        yield path, meta


def _meta_cell(found: Info) -> str:
    cells = []
    for path, value in () if found.is_dataset else _entries(found.meta):
        text = f"{value:.6g}" if isinstance(value, float | np.floating) else _as_text(value)
        label = ".".join(path).removeprefix("metrics.")
        cells.append(f"{label}={text}" if path else text)
    return _brief(" ".join(cells))


def _metric(found: Info | Exception, metric: str) -> float | None:
    entries = _entries(found.meta) if isinstance(found, Info) else ()
    values = {".".join(path): value for path, value in entries}
    value = values.get(metric, values.get(f"metrics.{metric}"))
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str) and not math.isnan(number := float(value)):  # type: ignore[arg-type]
            return number
    return None


def _infos(store: Store, pattern: str) -> dict[str, Info | Exception]:
    found: dict[str, Info | Exception] = {}
    for name in _matching(store, pattern):
        try:
            found[name] = store.info(name)
        except NotFoundError:
            continue
        except (CorruptError, FormatError) as error:
            found[name] = error
    return found


def _in_order(found: dict[str, Info | Exception], metric: str | None, reverse: bool) -> list[str]:
    if metric is None:
        return list(found)[:: -1 if reverse else 1]
    values = {name: v for name, each in found.items() if (v := _metric(each, metric)) is not None}
    if found and not values:
        raise ValueError(f"none of these names has a number {metric!r} in its metadata")
    ranked = sorted(values, key=values.__getitem__, reverse=reverse)
    return ranked + [name for name in found if name not in values]


def ls(options: Namespace) -> Outcome:
    """list names with their metadata, or blobs"""
    store = existing(options)
    if options.blobs:
        digests = [digest for digest in store.digests() if digest.startswith(options.prefix)]
        return Outcome(digests, digests)
    data: list[dict[str, Any]] = []
    rows, infos = [("NAME", "HOLDS", "SIZE", "SAVED", "META")], _infos(store, options.prefix)
    for name in _in_order(infos, options.sort, options.reverse):
        if isinstance(found := infos[name], Exception):
            data.append({"name": name, "error": str(found)})
            rows.append((name, "", "", "unreadable", ""))
        else:
            data.append({**summary(found), "tensors": len(found.tensors), "meta": found.meta})
            cells = contents(found), size(found.nbytes), _local_time(found), _meta_cell(found)
            rows.append((name, *cells))
    unreadable = sum("error" in each for each in data)
    failure = f"{unreadable} unreadable: run `casstore check`" if unreadable else None
    columns = 5 if any(row[-1] for row in rows[1:]) else 4
    lines = table([row[:columns] for row in rows], right=(1, 2)) if data else []
    return Outcome(data, lines, failure)


def _plain_entries(node: Node, path: Path = ()) -> Iterator[tuple[Any, Any]]:
    """The largest parts of a tree that hold no tensor."""
    has_tensors = any(tensors_in(node))
    if isinstance(node, Branch) and (has_tensors or (not path and node.kind == "dict")):
        for segment, child in node.children.items():
            yield from _plain_entries(child, (*path, segment))
    elif not has_tensors:
        yield path[0] if len(path) == 1 else path, rebuild(node)


def info(options: Namespace) -> Outcome:
    """show a value's version, metadata, tensors and plain entries"""
    store = existing(options)
    while True:  # until both reads have seen one version
        found = store.info(options.name)
        manifest = Repository.of(store).snapshot(options.name, inline=False).manifest
        if manifest.version == found.version:
            break
    entries = [] if found.is_dataset else list(_plain_entries(manifest.value))
    facts = [("name", found.name), ("version", found.version), ("saved", _local_time(found))]
    facts.append(("size", size(found.nbytes)))
    if found.is_dataset:
        facts += [("dataset", contents(found)), ("shards", found.meta["shards"])]
    if (meta := found.meta.get("meta") if found.is_dataset else found.meta) is not None:
        facts.append(("meta", _as_text(meta)))
    lines = table(facts)
    if found.tensors:
        rows = [("KEY", "DTYPE", "SHAPE", "SIZE")]
        for key, spec in found.tensors.items():
            rows.append((_label(key), spec.dtype, str(list(spec.shape)), size(spec.nbytes)))
        lines += ["", *table(rows, right=(3,))]
    if entries:
        plain = [(_label(key), _brief(_as_text(value))) for key, value in entries]
        lines += ["", *table([("KEY", "VALUE"), *plain])]
    data = {
        **summary(found),
        "meta": found.meta,
        "tensors": [{"key": key, **asdict(spec)} for key, spec in found.tensors.items()],
        "entries": [{"key": key, "value": value} for key, value in entries],
    }
    return Outcome(data, lines)


def diff(options: Namespace) -> Outcome:
    """show the keys that were added, removed and changed from A to B"""
    found = asdict(existing(options).diff(options.old, options.new))
    lines = [
        printable(f"{sign} {_label(key)}")
        for sign, keys in zip("+-~", found.values(), strict=True)
        for key in keys
    ]
    lines.append(", ".join(f"{len(keys):,} {kind}" for kind, keys in found.items()))
    return Outcome(found, lines)


def du(options: Namespace) -> Outcome:
    """show what each name needs on disk, and what deleting it would free"""
    store = existing(options)
    names, usage = _matching(store, options.prefix), Usage(Repository.of(store))
    each, total = {name: usage.of([name]) for name in names}, usage.of(names)
    rows = [("NAME", "NEEDS", "WOULD FREE")]
    rows += [(name, size(needs), size(frees)) for name, (needs, frees) in each.items()]
    rows.append((f"all {counted(len(names), 'name')}", size(total[0]), size(total[1])))
    fields = ("stored_bytes", "freeable_bytes")
    listed = [{"name": name, **dict(zip(fields, each[name], strict=True))} for name in names]
    data = {"names": listed, **dict(zip(fields, total, strict=True))}
    return Outcome(data, table(rows, right=(1, 2)))


def cp(options: Namespace) -> Outcome:
    """give a value or a dataset a second name, which shares its chunks"""
    store = existing(options, writable=True)
    replaced = store.exists(options.target)
    copied = store.copy(options.source, options.target, overwrite=not options.no_overwrite)
    line = f"copied {options.source} to {options.target}{', which it replaced' * replaced}"
    return Outcome({**summary(copied), "replaced": replaced}, [printable(line)])


def _to_remove(store: Store, wanted: str, options: Namespace) -> list[str]:
    if options.blob:
        if not store.has_blob(wanted):
            raise NotFoundError(f"there is no blob {wanted} in {store.location}")
        return [wanted]
    if not wanted:  # such as an unset variable of the shell
        raise ValueError("a name cannot be empty")
    if not (found := _matching(store, wanted, below=options.recursive)):
        advice = ": -r removes the names below it" * bool(_matching(store, wanted))
        raise NotFoundError(f"there is no value named {wanted!r} in {store.location}{advice}")
    return found


def rm(options: Namespace) -> Outcome:
    """remove names, or blobs"""
    store = existing(options, writable=not options.dry_run)
    # All are found first, so that a mistake in one removes nothing.
    found = [name for wanted in options.name for name in _to_remove(store, wanted, options)]
    names = list(dict.fromkeys(found))
    for name in () if options.dry_run else names:
        (store.delete_blob if options.blob else store.delete)(name)
    verb = "would remove" if options.dry_run else "removed"
    data: dict[str, Any] = {"removed": names, "dry_run": options.dry_run}
    if names == options.name[:1] and not (options.recursive or options.dry_run):
        data = {"removed": names[0]}
    return Outcome(data, [f"{verb} {printable(name)}" for name in names])
