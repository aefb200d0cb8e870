"""Opens a store's directory, and creates it where that is allowed."""

import os
import re

from casstore._format import marker, names
from casstore._storage.directory import Directory
from casstore.errors import NotFoundError

_MARKER_BYTES = 64 << 10


def resolve_location(location: str | os.PathLike[str]) -> str:
    """Absolute, so that neither `chdir` nor pickling moves the store."""
    path = os.fsdecode(location)
    if not path:
        raise ValueError("the store's location is empty")
    if scheme := re.match(r"[a-zA-Z][a-zA-Z0-9+.\-]*://", path):
        raise ValueError(f"{scheme[0]} locations are not supported: a store is a directory")
    path = os.path.expanduser(path)
    # `abspath` would drop "link/.." without following the link.
    return os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.abspath(path)


def open_directory(root: str, *, create: bool) -> Directory:
    directory = Directory(root)
    try:
        file = directory.open(marker.PATH)
    except NotADirectoryError as error:
        raise NotADirectoryError(error.errno, "A store must be a directory", root) from None
    if file is not None:
        with file:
            marker.check_marker(file.read(0, min(file.size, _MARKER_BYTES)), root)
    elif create:
        # Every creator writes the same bytes, so any number may race.
        os.makedirs(root, exist_ok=True)
        directory.make_folder(names.TREE)
        with directory.writer(durable=True) as writer, writer.stage([marker.CONTENT]) as staged:
            writer.overwrite_durably(staged, marker.PATH)
    else:
        raise NotFoundError(f"there is no store at {root}")
    return directory
