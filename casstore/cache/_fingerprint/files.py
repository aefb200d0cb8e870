"""Finds the files that an item stands for, and says what state they are in."""

import os
import re
import stat
from collections.abc import Iterator
from typing import Any

from casstore.cache._fingerprint.contents import paths_in

_PATH_CHARS = 4096
_HEADER_BYTES = 1 << 20

# Formats whose readers are given one file and open the others. "" is the bare stem.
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
        _others = (each for each in _family if each != _suffix)
        _COMPANIONS[_suffix] = (*_COMPANIONS.get(_suffix, ()), *_others)
_SUFFIXES = tuple(_COMPANIONS)
_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.I | re.M)

FileState = tuple[str, int, int]


def files_named_by(item: Any, ignored: str) -> list[FileState]:
    """The path, size and time of each file that the item names, with all that belong to it.

    The folder `ignored` is left out of any folder that holds it.
    """
    found: list[FileState] = []
    for text in paths_in(item):
        path = os.path.expanduser(text.removeprefix("file://")) if len(text) < _PATH_CHARS else ""
        if os.path.basename(path.rstrip("/")) in ("", ".", ".."):
            continue
        found += _states(path, ignored, ())
        if path.lower().endswith(_SUFFIXES):
            found += (state for each in _companions(path) for state in _states(each, ignored, ()))
    return found


def _states(path: str, ignored: str, parents: tuple[tuple[int, int], ...]) -> Iterator[FileState]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return
    if not stat.S_ISDIR(status.st_mode):
        yield os.path.abspath(path), status.st_size, status.st_mtime_ns
    elif (folder := (status.st_dev, status.st_ino)) not in parents:  # a link may lead back up
        try:
            names = [] if os.path.realpath(path) == ignored else sorted(os.listdir(path))
        except OSError:  # the transform cannot list it either
            return
        for name in names:
            yield from _states(os.path.join(path, name), ignored, (*parents, folder))


def _companions(path: str) -> Iterator[str]:
    suffix = next(each for each in _SUFFIXES if path.lower().endswith(each))
    for other in _COMPANIONS[suffix]:
        spellings = other, other.upper(), other.upper().replace(".GZ", ".gz")
        yield from (path[: -len(suffix)] + each for each in dict.fromkeys(spellings))
    if suffix in (".mhd", ".nhdr"):
        yield from _data_files(path)


def _data_files(header: str) -> Iterator[str]:
    """The files that a MetaImage or NRRD header points to."""
    try:
        with open(header, "rb") as file:
            text = file.read(_HEADER_BYTES)
    except (OSError, ValueError):
        return
    if (match := _DATA_FILE.search(text)) is None:
        return
    names = [os.fsdecode(match[1])]
    if names[0].startswith("LIST"):
        names = [
            name for line in os.fsdecode(text[match.end() :]).splitlines() if (name := line.strip())
        ]
    elif "%" in names[0]:  # a numbered series
        names = [os.path.dirname(names[0])]
    yield from (os.path.join(os.path.dirname(os.path.abspath(header)), name) for name in names)
