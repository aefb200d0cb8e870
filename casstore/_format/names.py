"""Names, and the paths of their manifests.

A path contains only lower-case ASCII, so that different names get different files even on file
systems that ignore case or normalise Unicode.
"""

import re

from casstore._format import limits
from casstore._format.digests import digest_of

TREE = "names"

SUFFIX = ".manifest"
_FOLDER = ".d"
_SEGMENT_CHARS = 128  # eCryptfs allows 143
_PATH_CHARS = 640  # object stores allow 1,024, with their prefix

_UNSAFE = re.compile(rb"^\.|[^a-z0-9_.\-]")
_ESCAPED = re.compile(rb"%([0-9a-f]{2})")
_HASHED = re.compile(r"~[0-9a-f]{64}\.manifest")


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name is a str such as 'run1/model', not {type(name).__name__}")
    if not name:
        raise ValueError("a name cannot be empty")
    limits.enforce("the length of the name in bytes", len(encode_text(name)), limits.NAME_BYTES)
    return name


def check_prefix(prefix: object) -> str:
    """Return `prefix` if it is a valid name or "", which matches all names."""
    return "" if prefix == "" else check_name(prefix)


def self_contained_group(namespace: str) -> str:
    """Return the name segment under which a cache keeps entries that reference no chunks.

    The segment contains a hash of the namespace, so that no ordinary name uses it by accident.
    """
    return f"cache-{digest_of(encode_text(namespace))[:16]}"


def is_self_contained(name: str) -> bool:
    """Return whether a name is in a `self_contained_group`, and so references no chunks."""
    namespace, _, group = name.rpartition("/")[0].rpartition("/")
    return group == self_contained_group(namespace)


def _escape(segment: str) -> str:
    escaped = _UNSAFE.sub(lambda match: b"%%%02x" % match[0][0], encode_text(segment))
    return escaped.decode("ascii") or "%"


def _unescape(segment: str) -> str:
    data = _ESCAPED.sub(lambda match: bytes([int(match[1], 16)]), encode_text(segment))
    return "" if segment == "%" else decode_text(data)


def _split_path(name: str, tree: str) -> tuple[str, str | None]:
    """Return the folder of a name's manifest, and the name's escaped last segment.

    If the name is too long for a path, return the deepest folder that fits, and None.
    """
    folder, last = tree, None
    for segment in map(_escape, name.split("/")):
        if last is not None:
            folder = f"{folder}/{last}{_FOLDER}"
        if len(segment) > _SEGMENT_CHARS or len(folder) + len(segment) > _PATH_CHARS:
            return folder, None
        last = segment
    return folder, last


def path_of(name: str, tree: str = TREE) -> str:
    """Return the path of a name's manifest. A name that is too long for a path is hashed."""
    folder, last = _split_path(name, tree)
    if last is None:
        last = "~" + digest_of(encode_text(name))
    return f"{folder}/{last}{SUFFIX}"


def folder_of(prefix: str, tree: str = TREE) -> str:
    """Return a folder that contains the manifests of all names below `prefix`."""
    folder, last = _split_path(prefix, tree)
    return folder if last is None else f"{folder}/{last}{_FOLDER}"


def is_name_folder(folder: str) -> bool:
    return folder.endswith(_FOLDER) and not folder.startswith(".")


def is_hashed(path: str) -> bool:
    """Return whether the path holds a hash, so that the name must be read from the manifest."""
    return _HASHED.fullmatch(path.rpartition("/")[2]) is not None


def name_at(path: str) -> str | None:
    """Return the name that a path encodes, or None for a hashed path or an unrelated file."""
    tree, *folders, file = path.split("/")
    segments = [folder.removesuffix(_FOLDER) for folder in folders] + [file.removesuffix(SUFFIX)]
    try:
        name = "/".join(map(_unescape, segments))
    except UnicodeError:
        return None
    return name if name and path_of(name, tree) == path else None
