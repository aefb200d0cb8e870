"""Digests, and the paths under which objects are stored."""

import re

from blake3 import blake3

from casstore._runtime.memory import Data

DIGEST_BYTES = 32

RAW, ZSTD, PLANES = SUFFIXES = ("", ".zst", ".planes")

_DIGEST = re.compile(r"[0-9a-f]{64}")
_PATH = re.compile(
    r"(?:(chunks|blobs)|[a-z]+)/([0-9a-f]{2})/([0-9a-f]{2})/(?(1)(?:[0-9a-f]{32}-)?)"
    r"(\2\3[0-9a-f]{60})(|\.zst|\.planes)"
)
_FAN_OUT_FOLDER = re.compile(r"[0-9a-f]{2}")


def digest_of(data: Data) -> str:
    return blake3(data).hexdigest()


def parse_digest(text: object) -> str:
    """Return a digest in lower case. Raise if `text` is not a digest."""
    if not isinstance(text, str):
        raise TypeError(f"a digest is a str of 64 hex digits, not {type(text).__name__}")
    if not _DIGEST.fullmatch(digest := text.lower()):
        raise ValueError(f"{text[:80]!r} is not a digest: expected 64 hex digits")
    return digest


def path_of(tree: str, digest: str, suffix: str = RAW) -> str:
    return f"{tree}/{digest[:2]}/{digest[2:4]}/{digest}{suffix}"


def spare_path_of(digest: str, suffix: str, unique: str) -> str:
    """Return the path of a spare copy of a chunk. `unique` has 32 hex digits."""
    return f"chunks/{digest[:2]}/{digest[2:4]}/{unique}-{digest}{suffix}"


def parse_path(path: str) -> tuple[str, str] | None:
    """Return the digest and suffix in a path, or None if it is not the path of an object."""
    match = _PATH.fullmatch(path)
    return (match[4], match[5]) if match else None


def is_fan_out_folder(folder: str) -> bool:
    return _FAN_OUT_FOLDER.fullmatch(folder) is not None
