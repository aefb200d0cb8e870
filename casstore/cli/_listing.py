"""The `ls` command."""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from casstore import CorruptError, FormatError, Info, NotFoundError, Store
from casstore._core import Repository, Snapshot, describe, is_bytes, parallel_map
from casstore.cli._names import matching
from casstore.cli._output import CommandResult, as_text, counted, format_size, long_table, truncate
from casstore.cli._stores import describe_contents, local_time, open_existing, summary

_Path = tuple[str, ...]

_PAGE_NAMES = 256


def _meta_leaves(meta: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if isinstance(meta, dict):
        for key, item in meta.items():
            yield from _meta_leaves(item, (*path, str(key)))
    elif path or meta is not None:
        yield path, meta


def _is_archived(info: Info) -> bool:
    return isinstance(info.meta, dict) and {"archived", "step"} <= info.meta.keys()


def _metric_entry(info: Info, metric: str) -> tuple[_Path, Any]:
    """Return the path and the value of a metric in the metadata, or `((), None)`."""
    entries = {".".join(path): (path, value) for path, value in _meta_leaves(info.meta)}
    return entries.get(metric) or entries.get(f"metrics.{metric}", ((), None))


def _metric(info: Info, metric: str) -> float | None:
    _, value = _metric_entry(info, metric)
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str) and not math.isnan(number := float(value)):
            return number
    return None


def _meta_cell(info: Info, metric: str | None) -> str:
    """Format the metadata. It starts with the `metric`, which is never cut off."""

    def cell(path: _Path, value: Any) -> str:
        text = f"{value:.6g}" if isinstance(value, float | np.floating) else as_text(value)
        return f"{'.'.join(path).removeprefix('metrics.')}={text}" if path else text

    first, value = _metric_entry(info, metric) if metric else ((), None)
    hidden = [("archived",)] * _is_archived(info) + [("best_by", "metric"), ("best_by", "mode")]
    leaves = () if info.is_dataset else _meta_leaves(info.meta)
    rest = [cell(*leaf) for leaf in leaves if leaf[0] not in (*hidden, first or None)]
    start = [cell(first, value)] if first else []
    return truncate(" ".join(start + rest), keep=len("".join(start)))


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
    return listed.name, contents, size, local_time(info), _meta_cell(info, metric)


def ls(options: Namespace) -> CommandResult:
    """list names with their metadata, or blobs"""
    store = open_existing(options)
    if options.blobs:
        digests = [digest for digest in store.digests() if digest.startswith(options.prefix)]
        return CommandResult(digests, digests)
    names, unreadable = matching(store, options.prefix), list[str]()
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
