"""The `du` command."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from casstore._core import Repository, Usage
from casstore.cli._names import matching
from casstore.cli._output import CommandResult, counted, format_size, key_label, long_table
from casstore.cli._stores import open_existing
from casstore.interop._step_names import resolve_name

_ALIASES = "/latest", "/best"
_FIELDS = "stored_bytes", "freeable_bytes"


def du(options: Namespace) -> CommandResult:
    """show the disk space that each name, run or key uses, and how much deleting it would free"""
    store, unit = open_existing(options), options.by
    if not (names := matching(store, options.prefix)) and options.prefix.endswith(_ALIASES):
        names = [resolve_name(store, options.prefix)]
    usage = Usage(Repository.of(store), names, by_key=unit == "key")

    def sizes() -> Iterator[tuple[object, tuple[int, int]]]:
        if unit == "key":
            yield from sorted(usage.of_keys().items(), key=lambda item: -item[1][0])
        elif unit == "run":
            yield from ((run, usage.of(members)) for run, members in _by_run(names).items())
        else:
            yield from ((name, usage.of([name])) for name in names)

    total = usage.of(names)
    rows = chain(
        [(unit.upper(), "NEEDS", "WOULD FREE")],
        ((key_label(label), *map(format_size, pair)) for label, pair in sizes()),
        [(f"all {counted(len(names), 'name')}", *map(format_size, total))],
    )
    listed = ({unit: label, **dict(zip(_FIELDS, pair, strict=True))} for label, pair in sizes())
    data = {f"{unit}s": listed, **dict(zip(_FIELDS, total, strict=True))}
    return CommandResult(data, long_table(rows, right=(1, 2)))


def _by_run(names: list[str]) -> dict[str, list[str]]:
    """Group names by all but their last segment. Abandoned steps belong to their run."""
    runs = defaultdict(list)
    for name in names:
        runs[name.rpartition("/")[0].removesuffix("/abandoned") or name].append(name)
    return runs
