"""The commands that look inside values. Each docstring is the command's help text."""

import math
from argparse import Namespace
from collections.abc import Hashable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from casstore import CorruptError, FormatError, Info, NotFoundError, Store, UnsupportedValueError
from casstore._core import (
    Branch,
    Node,
    Path,
    Repository,
    Snapshot,
    arrays_in,
    compare,
    describe,
    key_of,
    path_of,
    rebuild,
    tensors_in,
)
from casstore.checkpoints import Checkpoints
from casstore.cli._output import (
    CommandResult,
    as_text,
    counted,
    format_size,
    key_label,
    printable,
    table,
    truncate,
)
from casstore.cli._statistics import Change, StoredArray, Summary, measure_changes, summarize
from casstore.cli._stores import describe_contents, local_time, open_existing, summary
from casstore.interop._step_names import resolve_name
from casstore.store import Key

_STATS = "min", "max", "mean", "norm", "nan", "inf"
_STATS_HEADINGS = tuple(map(str.upper, _STATS))
_CHANGE_HEADINGS = "KEY", "CHANGED", "OF", "SHARE", "MAX", "MEAN", "NORM", "RELATIVE", "NAN/INF"


def _arrays_of(snapshot: Snapshot) -> dict[Key, StoredArray]:
    return {key_of(path): StoredArray(snapshot, each) for path, each in arrays_in(snapshot.node())}


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _stats_of(found: Summary | None) -> dict[str, Any]:
    return {field: getattr(found, field, None) for field in _STATS}


def _stats_cells(found: Summary | None) -> list[str]:
    return [_number(value) for value in _stats_of(found).values()]


def info(options: Namespace) -> CommandResult:
    """show a value's version, metadata, tensors and plain entries"""
    store, name = open_existing(options), options.name
    if not store.exists(name) and (steps := (run := Checkpoints(store, name)).steps()):
        if options.stats:
            return _scan_run(store, {step: run.name(step) for step in steps})
        raise NotFoundError(
            f"{name!r} is a run, not a value: name a step, such as {run.name(steps[-1])!r}, or "
            "pass --stats to search all steps for NaN and infinity"
        )
    repository, name = Repository.of(store), resolve_name(store, name)
    return repository.read(name, partial(_describe, repository, options.stats), inline=False)


def _describe(repository: Repository, with_stats: bool, snapshot: Snapshot) -> CommandResult:
    details = describe(repository, snapshot.manifest)
    if with_stats and details.is_dataset:
        raise ValueError(f"--stats reads the tensors of a value, and {details.name!r} is a dataset")
    entries = [] if details.is_dataset else list(_plain_entries(snapshot.node()))
    data: dict[str, Any] = {
        **summary(details),
        "meta": details.meta,
        "tensors": [{"key": key, **asdict(spec)} for key, spec in details.tensors.items()],
        "entries": [{"key": key, "value": value} for key, value in entries],
    }
    rows = [["KEY", "DTYPE", "SHAPE", "SIZE"]]
    for key, spec in details.tensors.items():
        rows.append([key_label(key), spec.dtype, str(list(spec.shape)), format_size(spec.nbytes)])
    if with_stats:
        found = summarize(_arrays_of(snapshot), "reading")
        total = Summary.merged(found.values())
        data["stats"] = _stats_of(total)
        rows[0] += _STATS_HEADINGS
        for row, tensor in zip(rows[1:], data["tensors"], strict=True):
            row += _stats_cells(found.get(tensor["key"]))
            tensor |= _stats_of(found.get(tensor["key"]))
        rows.append([f"all {describe_contents(details)}", "", "", "", *_stats_cells(total)])
    lines = table(_facts(details))
    if details.tensors:
        lines += ["", *table(rows, right=range(3, len(rows[0])))]
    if entries:
        plain = [(key_label(key), truncate(as_text(value))) for key, value in entries]
        lines += ["", *table([("KEY", "VALUE"), *plain])]
    return CommandResult(data, lines)


def _facts(details: Info) -> list[tuple[str, str]]:
    facts = [("name", details.name), ("version", details.version), ("saved", local_time(details))]
    facts.append(("size", format_size(details.nbytes)))
    if details.is_dataset:
        facts += [("dataset", describe_contents(details)), ("shards", details.meta["shards"])]
        if "error" in details.meta:
            facts.append(("error", as_text(details.meta["error"])))
    if (meta := details.meta.get("meta") if details.is_dataset else details.meta) is not None:
        facts.append(("meta", as_text(meta)))
    return facts


def _plain_entries(node: Node, path: Path = ()) -> Iterator[tuple[Any, Any]]:
    """Yield the key and value of each largest subtree that holds no tensor."""
    has_tensors = any(tensors_in(node))
    if isinstance(node, Branch) and (has_tensors or (not path and node.kind == "dict")):
        for segment, child in node.children.items():
            yield from _plain_entries(child, (*path, segment))
    elif not has_tensors:
        yield path[0] if len(path) == 1 else path, rebuild(node)


def _scan_run(store: Store, names: dict[int, str]) -> CommandResult:
    """Summarize every step, since an attention mask may hold infinity long before a NaN appears."""
    repository, previous = Repository.of(store), dict[Hashable, Summary]()

    def read_step(snapshot: Snapshot) -> dict[Key, Summary]:
        nonlocal previous  # so that frozen tensors are read only once
        arrays = _arrays_of(snapshot)
        identities = {key: array.identity for key, array in arrays.items()}
        new = {at: arrays[key] for key, at in identities.items() if at not in previous}
        known = previous | summarize(new, printable(f"reading {snapshot.name}"))
        previous = {at: known[at] for at in identities.values() if at in known}
        return {key: known[at] for key, at in identities.items() if at in known}

    steps: list[dict[str, Any]] = []
    rows = [["STEP", *_STATS_HEADINGS, "NAN OR INF IN"]]
    for step, name in names.items():
        try:
            found = repository.read(name, read_step)
        except NotFoundError:  # it was pruned meanwhile
            continue
        except (CorruptError, FormatError, UnsupportedValueError) as error:
            steps.append({"step": step, "name": name, "error": str(error)})
            rows.append([str(step), *_stats_cells(None), "unreadable"])
            continue
        total = Summary.merged(found.values())
        keys = [key for key, each in found.items() if each.nan or each.inf]
        steps.append({"step": step, "name": name, **_stats_of(total), "nonfinite_keys": keys})
        rows.append([str(step), *_stats_cells(total), truncate(" ".join(map(key_label, keys)))])

    first, first_nan = (
        next((each["step"] for each in steps if each.get(field)), None)
        for field in ("nonfinite_keys", "nan")
    )
    unreadable = sum("error" in each for each in steps)
    lines = table(rows, right=range(len(rows[0]) - 1))
    if first is None:
        lines.append(f"no NaN or infinity in {counted(len(steps) - unreadable, 'step')}")
    else:
        lines.append(printable(f"first step with NaN or infinity: {names[first]}"))
    if first_nan not in (None, first):
        lines.append(printable(f"first step with NaN: {names[first_nan]}"))
    data = {"steps": steps, "first_nonfinite_step": first, "first_nan_step": first_nan}
    failure = f"cannot read {counted(unreadable, 'step')}: run `casstore check`"
    return CommandResult(data, lines, failure if unreadable else None)


def diff(options: Namespace) -> CommandResult:
    """show the keys that were added, removed and changed from A to B"""
    store = open_existing(options)
    names = [resolve_name(store, name) for name in (options.old, options.new)]
    return Repository.of(store).read_many(names, partial(_compare, options.stats))


def _compare(with_stats: bool, snapshots: list[Snapshot]) -> CommandResult:
    changes = asdict(compare(snapshots))
    marked = [
        (sign, key) for sign, keys in zip("+-~", changes.values(), strict=True) for key in keys
    ]
    counts = ", ".join(f"{len(keys):,} {kind}" for kind, keys in changes.items())
    if not with_stats:
        lines = [printable(f"{sign} {key_label(key)}") for sign, key in marked]
        return CommandResult(changes, [*lines, counts])

    old, new = map(_arrays_of, snapshots)
    common = [key for key in new if key in old and old[key].spec.shape == new[key].spec.shape]
    changed = set(map(path_of, changes["changed"]))  # an object's key stands for its inner arrays
    pairs = {key: (old[key], new[key]) for key in common if changed & _prefixes(path_of(key))}
    found = measure_changes(pairs)
    tensors = [{"key": key} | _change_stats(each) for key, each in found.items()]
    unchanged = sum(math.prod(new[key].spec.shape) for key in common if key not in pairs)
    total = _change_stats(Change.merged(found.values()), unchanged)
    lines = [
        printable(f"{sign} {key_label(key)}{_versions(snapshots, key) if sign == '~' else ''}")
        for sign, key in marked
        if key not in found or old[key].spec != new[key].spec
    ]
    if found:
        rows = [[key_label(each["key"]), *_change_cells(each)] for each in tensors]
        rows.append([f"all {counted(len(common), 'tensor')}", *_change_cells(total)])
        lines += [""] * bool(lines) + [*table([_CHANGE_HEADINGS, *rows], right=range(1, 9)), ""]
    return CommandResult({**changes, "tensors": tensors, "stats": total}, [*lines, counts])


def _prefixes(path: Path) -> set[Path]:
    return {path[:length] for length in range(len(path) + 1)}


def _versions(snapshots: list[Snapshot], key: Key) -> str:
    """Describe the old and the new version of a leaf: its spec, or its plain value."""
    texts = []
    for node in (snapshot.node(key) for snapshot in snapshots):
        if (spec := getattr(node, "spec", None)) is None and any(tensors_in(node)):
            return ""
        texts.append(str(spec) if spec else truncate(as_text(rebuild(node))))
    return f": {texts[0]} -> {texts[1]}" if texts[0] != texts[1] else ""


def _change_stats(change: Change, unchanged: int = 0) -> dict[str, Any]:
    """`unchanged` counts the elements of other tensors, which were not read."""
    old, distances = change
    norm = distances.norm or 0.0
    return {
        "changed": distances.elements,
        "elements": old.elements + unchanged,
        "max": distances.max,
        "mean": distances.mean,
        "norm": norm,
        "relative_norm": norm / old.norm if old.norm else None,
        "nonfinite": distances.nan + distances.inf,
    }


def _change_cells(stats: dict[str, Any]) -> list[str]:
    share = f"{100 * stats['changed'] / max(stats['elements'], 1):.3g}%"
    changed, elements, *sizes = (_number(value) for key, value in stats.items() if key != "key")
    return [changed, elements, share, *sizes]
