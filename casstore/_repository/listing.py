"""Lists names a folder at a time, without reading manifests or holding all names in memory."""

import itertools
import os
import re
from collections.abc import Iterator

from casstore._format import names
from casstore._repository.manifests import Manifests
from casstore._runtime.cancellation import check_cancelled

# A short segment that needs no escaping, in a short path, is spelled in the path as it is.
_PLAIN_FILE = re.compile(r"([a-z0-9_\-][a-z0-9_.\-]{0,99})\.manifest")
_PLAIN_FOLDER_CHARS = 500


def iter_names(manifests: Manifests, prefix: str, after: str | None) -> Iterator[str]:
    """Yield the sorted names at and below `prefix` that follow `after`."""
    after = after or ""
    if prefix > after and manifests.exists(prefix):
        yield prefix
    below = _stem_of(prefix)
    if manifests.backend.directory is None:
        # A bucket lists 1,000 objects in a request, in the order of their escaped paths.
        found = iter(sorted(name for name in names_below(manifests, prefix) if name > after))
    else:
        found = _descend(manifests, _top_of(manifests, prefix), after)
    yield from (name for name in found if name.startswith(below) and name != prefix)


def names_below(manifests: Manifests, prefix: str) -> Iterator[str]:
    """Yield the names below `prefix` in any order. The first comes without a whole listing."""
    below = _stem_of(prefix)
    found: Iterator[str | None]
    if manifests.backend.directory is None:
        listing = manifests.walk(below[:-1] if prefix else None)
        found = (
            name or manifests.name_at(at) for _, paths in listing for at, name in paths.items()
        )
    else:
        found = _in_any_order(manifests, _top_of(manifests, prefix))
    return (name for name in found if name and name.startswith(below))


def children_of(manifests: Manifests, prefix: str) -> tuple[list[str], list[str]]:
    """Return the names directly below `prefix`, and the prefixes there that have names below."""
    below, found, groups = _stem_of(prefix), set[str](), set[str]()
    if manifests.backend.directory is None:
        listed = names_below(manifests, prefix)
    else:
        entries = _scan(manifests, _top_of(manifests, prefix))
        # A deleted name leaves its folder behind, so look for one name in each.
        listed = (n if at is None else next(_in_any_order(manifests, at), "") for n, at in entries)
    for name in listed:
        if name and name.startswith(below):
            segment, slash, _ = name[len(below) :].partition("/")
            (groups if slash else found).add(below + segment)
    return sorted(found), sorted(groups)


def _stem_of(prefix: str) -> str:
    return prefix and f"{prefix.removesuffix('/')}/"


def _top_of(manifests: Manifests, prefix: str) -> str:
    return names.folder_of(prefix.removesuffix("/"), manifests.tree) if prefix else manifests.tree


def _descend(manifests: Manifests, folder: str, after: str) -> Iterator[str]:
    """Yield the sorted names in and below a folder. Skip folders that lie before `after`."""
    found, folders = [], {}
    for name, path in _scan(manifests, folder):
        if path is None:
            if name > after:
                found.append(name)
        elif name > after or after.startswith(name):
            folders[name] = path
    found += folders
    found.sort()
    for name, _ in itertools.groupby(found):  # a name that is being replaced can be listed twice
        if name in folders:
            yield from _descend(manifests, folders[name], after)
        else:
            yield name


def _in_any_order(manifests: Manifests, folder: str) -> Iterator[str]:
    folders = []
    for name, path in _scan(manifests, folder):
        if path is None:
            yield name
        else:
            folders.append(path)
    for path in folders:
        yield from _in_any_order(manifests, path)


def _scan(manifests: Manifests, folder: str) -> Iterator[tuple[str, str | None]]:
    """Yield each name in a directory's folder with None, and each subfolder with its path.

    A subfolder is described by how its names start, such as `"run1/"`.
    """
    check_cancelled()
    stem = "" if folder == manifests.tree else _start_of_names_in(folder)
    try:
        entries = os.scandir(manifests.backend.local.locate(folder))
    except (FileNotFoundError, NotADirectoryError):
        next(manifests.backend.walk(folder, None), None)  # raises if it is a dangling link
        return
    with entries:
        for entry in entries:
            if names.is_name_folder(entry.name) and not entry.is_file():
                if start := _start_of_names_in(path := f"{folder}/{entry.name}"):
                    yield start, path
            elif entry.is_file() or entry.is_symlink():
                plain = len(folder) <= _PLAIN_FOLDER_CHARS and _PLAIN_FILE.fullmatch(entry.name)
                name = stem + plain[1] if plain else manifests.name_at(f"{folder}/{entry.name}")
                if name:
                    yield name, None


def _start_of_names_in(folder: str) -> str:
    """Return how the names in a folder start, or "" if no name can be stored there."""
    tree, *segments = folder.split("/")
    # Each segment is decoded as a name of its own. `%` is the empty segment, which is not a name.
    decoded = (names.name_at(f"{tree}/{each[:-2]}{names.SUFFIX}") or "" for each in segments)
    prefix = "/".join(decoded)
    return f"{prefix}/" if names.folder_of(prefix, tree) == folder else ""
