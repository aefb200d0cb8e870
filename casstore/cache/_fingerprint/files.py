"""Finds the files that a dataset's item names, and reads their sizes and modification times."""

import os
import re
import stat
from collections.abc import Iterator
from typing import Any

from casstore.cache._fingerprint.contents import paths_in

_PATH_CHARS = 4096
_HEADER_BYTES = 1 << 20

# The readers of these formats are given one file, and also open its companions with other suffixes.
# The suffix "" means the bare stem.
_FAMILIES = (
    (".hdr", ".img", ".hdr.gz", ".img.gz", ".hdr.bz2", ".img.bz2"),  # Analyze, NIfTI pairs
    (".par", ".rec"),  # Philips
    (".head", ".brik", ".brik.gz"),  # AFNI
    (".hdr", ".cfl"),  # BART
    (".shp", ".shx", ".dbf", ".prj"),  # shapefiles
    (".vhdr", ".vmrk", ".eeg"),  # BrainVision
)
_COMPANIONS = {
    ".hdr": ("", ".mat", ".dat", ".raw", ".bil", ".bip", ".bsq"),  # SPM, ENVI
    ".img": (".mat",),
    ".mrxs": ("",),
    ".set": (".fdt",),
    ".hea": (".dat",),
    ".mhd": (),
    ".nhdr": (),
    **dict.fromkeys((".bil", ".bip", ".bsq"), (".hdr",)),
}
for _family in _FAMILIES:
    for _suffix in _family:
        _others = (other for other in _family if other != _suffix)
        _COMPANIONS[_suffix] = (*_COMPANIONS.get(_suffix, ()), *_others)
_SUFFIXES = tuple(_COMPANIONS)
_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.I | re.M)

FileState = tuple[str, int, int]
"""A path, a size and a modification time."""


def files_named_by(item: Any, ignored: str) -> list[FileState]:
    """Return the state of each file that an item names, and of that file's companions.

    A folder stands for every file below it, except those in the folder `ignored`.
    """
    states: list[FileState] = []
    for text in paths_in(item):
        path = os.path.expanduser(text.removeprefix("file://")) if len(text) < _PATH_CHARS else ""
        if os.path.basename(path.rstrip("/")) in ("", ".", ".."):
            continue
        states += _states(path, ignored, ())
        if path.lower().endswith(_SUFFIXES):
            for companion in _companions(path):
                states += _states(companion, ignored, ())
    return states


def _states(path: str, ignored: str, parents: tuple[tuple[int, int], ...]) -> Iterator[FileState]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return
    if not stat.S_ISDIR(status.st_mode):
        yield os.path.abspath(path), status.st_size, status.st_mtime_ns
    elif (folder := (status.st_dev, status.st_ino)) not in parents:  # links can form a cycle
        try:
            names = [] if os.path.realpath(path) == ignored else sorted(os.listdir(path))
        except OSError:  # the transform cannot list it either
            return
        for name in names:
            yield from _states(os.path.join(path, name), ignored, (*parents, folder))


def _companions(path: str) -> Iterator[str]:
    suffix = next(filter(path.lower().endswith, _SUFFIXES))
    for other in _COMPANIONS[suffix]:
        spellings = other, other.upper(), other.upper().replace(".GZ", ".gz")
        yield from (path[: -len(suffix)] + spelling for spelling in dict.fromkeys(spellings))
    if suffix in (".mhd", ".nhdr"):
        yield from _data_files(path)


def _data_files(header: str) -> Iterator[str]:
    """Yield the files that a MetaImage or NRRD header points to."""
    try:
        with open(header, "rb") as file:
            text = file.read(_HEADER_BYTES)
    except (OSError, ValueError):
        return
    if (match := _DATA_FILE.search(text)) is None:
        return
    names = [os.fsdecode(match[1])]
    if names[0].startswith("LIST"):
        lines = os.fsdecode(text[match.end() :]).splitlines()
        names = [line.strip() for line in lines if line.strip()]
    elif "%" in names[0]:  # a numbered series, so use its whole folder
        names = [os.path.dirname(names[0])]
    yield from (os.path.join(os.path.dirname(os.path.abspath(header)), name) for name in names)
