"""Finds the files that items and code name, and reads their sizes and modification times."""

import os
import re
import stat
import time
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from casstore.cache._fingerprint.contents import parts_in

_PATH_CHARS = 4096
_HEADER_BYTES = 1 << 20
_MAX_HELD_FILES = 1000
_MAX_MISSING_FILES = 64
_TICK_NANOSECONDS = 20_000_000  # longer than a tick of the clock that dates files

_FILE_NAME = re.compile(r"[^\n]*[^./\n]\.(?!py\Z)[A-Za-z]\w{0,11}")
_ARRAY_FOLDERS = (".zarr", ".n5")
_WORD = re.compile(r"[^/.~]{1,255}")
_PATH_FIELD = re.compile(r"path|dir|folder|root|file|image|img|series", re.I)
_LABEL_FIELD = re.compile(
    r"label|split|class|categor|target|subset|mode(?!l)|phase|tag|lang"
    r"|text|token|word|sentence|prompt|query",
    re.I,
)
_SPLIT = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval", re.I)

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


def paths_in(item: Any) -> Iterator[str]:
    """Yield every string and path in an item, except labels and the keys of its mappings."""
    for field, part in parts_in(item):
        if isinstance(part, os.PathLike):
            yield os.fsdecode(part)
        elif isinstance(part, str) and (part is item or not _is_label(str(field), part)):
            yield part


def _is_label(field: str, text: str) -> bool:
    """Return whether a word names a folder of the working directory only by coincidence."""
    if text == "~":
        return True
    if not _WORD.fullmatch(text) or _PATH_FIELD.search(field):
        return False
    if _LABEL_FIELD.search(field) or _SPLIT.fullmatch(text):
        return not os.path.isfile(text)
    if os.path.isdir(text):  # a needless miss is better than a stale hit
        warnings.warn(
            f"{text!r} is taken for the folder of that name, so its files are part of the key. If "
            f"you mean the folder, write './{text}'. If not, put it in a field called 'label'",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


def files_named_by(
    paths: Sequence[str], ignored: str, bases: Sequence[str] = ()
) -> list[FileState]:
    """Return the state of each of these files, and of its companions.

    A folder stands for every file below it, except those in the folder `ignored`. The name of a
    file is also looked for in each folder of `bases`.
    """
    if bases:
        names = [path for path in paths if _is_file_name(path) and not os.path.isabs(path)]
        paths = [*paths, *(os.path.join(base, name) for base in bases for name in names)]
    if states := list(_all_states(paths, ignored)):
        # A second write within the same tick of the clock would leave a file's time as it is.
        age = time.time_ns() - max(modified for _, _, modified in states)
        if 0 <= age < _TICK_NANOSECONDS:
            time.sleep((_TICK_NANOSECONDS - age) / 1e9)
    return states


def _all_states(paths: Sequence[str], ignored: str) -> Iterator[FileState]:
    for text in paths:
        path = os.path.expanduser(text.removeprefix("file://")) if len(text) < _PATH_CHARS else ""
        if os.path.basename(path.rstrip("/")) in ("", ".", ".."):
            continue
        yield from _states(path, ignored, ())
        if path.lower().endswith(_SUFFIXES):
            for companion in _companions(path):
                yield from _states(companion, ignored, ())


class HeldFiles:
    """The files that code names in its variables and constants.

    `held` has all of its strings and paths. `direct` has those that a function loads itself, which
    may be folders, with whether it lists any folder. Only then do all of a folder's files count.
    """

    def __init__(self, held: Collection[Any], direct: Mapping[str, bool], ignored: str) -> None:
        paths = {str(each) for each in held if type(each) is not str or _is_file_name(each)}
        # The log that a configuration names grows all the time.
        paths = {path for path in paths if path in direct or not path.endswith(".log")}
        if len(paths) > _MAX_MISSING_FILES:
            existing = islice(filter(os.path.exists, paths), 2 * _MAX_HELD_FILES)
            paths = paths.intersection(direct).union(existing)
        paths = {path for path in paths if path.endswith(_ARRAY_FOLDERS) or not os.path.isdir(path)}
        self.folders = sorted(filter(os.path.isdir, direct))
        self.paths = sorted(paths.union(os.path.abspath(f) for f in self.folders if direct[f]))
        self.problem = None
        if any(islice(_all_states(self.paths, ignored), _MAX_HELD_FILES, None)):
            self.paths = []
            self.problem = f"it names over {_MAX_HELD_FILES:,} files, too many to check each time"
        self._ignored = ignored

    def states(self) -> list[FileState]:
        return files_named_by(self.paths, self._ignored)


def _is_file_name(text: str) -> bool:
    return "." in text and len(text) < _PATH_CHARS and bool(_FILE_NAME.fullmatch(text))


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
