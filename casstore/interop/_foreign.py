"""Names what a file or folder is, if it is not a model that casstore can read."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from casstore.errors import FormatError

START_BYTES = 512
"""How much of a file the functions here need."""

_POINTERS = {
    rb"version https://git-lfs": "a Git LFS pointer: fetch the real file with `git lfs pull`",
    rb"# xet version": "a Xet pointer: download the real file",
    rb"(/annex/objects/|[./]*\.git/annex/objects/)": (
        "a git-annex pointer: fetch the real file with `git annex get`"
    ),
    rb"outs:\s+- ": "a DVC pointer: fetch the real file with `dvc pull`",
    rb"(\.\.[/\\])+blobs[/\\][0-9a-f]{40}|XSym\n": (
        "a symlink that was copied as text: copy the folder again, following its links"
    ),
}
_FAILED_DOWNLOADS = {
    rb"(?i)<!doctype|<html": "a web page, perhaps from a download that failed",
    rb"<\?xml[^>]*>\s*<Error>|Entry not found|Invalid username or password|Access to model ": (
        "a server's error message, from a download that failed"
    ),
}
_ARCHIVES = {
    rb"\x1f\x8b": "compressed with gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\xfd7zXZ": "compressed with xz",
    rb"BZh\d": "compressed with bzip2",
    rb"(?s).{257}ustar": "a tar archive",
}
_SIGNATURES = {
    rb"GGUF": "a GGUF file",
    rb"\x89HDF": "an HDF5 file, as Keras and TensorFlow save",
    rb"(?s).{4}TFL3": "a TensorFlow Lite model",
    rb"(?s)\x08[\x01-\x20](\x12[\x01-\x40][ -~]|\x3a)": "an ONNX model",
}
_NAMES = {
    r"\.onnx([._]data)?$|\.ort$": "an ONNX model",
    r"\.keras$|\.(h5|hdf5)$": "a Keras or TensorFlow model",
    r"\.tflite$": "a TensorFlow Lite model",
    r"\.pb(txt)?$": "a TensorFlow graph or SavedModel",
    r"\.data-\d+-of-\d+$|(\.ckpt(-\d+)?|^variables)\.index$": "a TensorFlow checkpoint",
    r"\.gguf$": "a GGUF file",
    r"\.msgpack$": "a Flax msgpack file",
    r"^(_checkpoint_metadata|manifest\.ocdbt)$": "an Orbax checkpoint",
    r"\.ml(model|package)$": "a Core ML model",
}


def _match(kinds: dict[bytes, str], start: bytes) -> str | None:
    return next((kind for pattern, kind in kinds.items() if re.match(pattern, start)), None)


def describe_pointer(start: bytes) -> str | None:
    """Describe a file that only refers to its content, and say how to get that."""
    return _match(_POINTERS, start[:START_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip())


def describe_placeholder(start: bytes) -> str | None:
    """Describe a pointer, or whatever else a failed download leaves in the place of weights."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return describe_pointer(start) or _match(_FAILED_DOWNLOADS, text) if start else "empty"


def format_of(names: Iterable[str]) -> str | None:
    """Return the unsupported format that the names of some files belong to."""
    lower = [name.lower() for name in names]
    kinds = (kind for end, kind in _NAMES.items() if any(re.search(end, name) for name in lower))
    return next(kinds, None)


def refuse_by_content(path: Path, start: bytes) -> None:
    if (placeholder := describe_placeholder(start)) is not None:
        raise FormatError(f"{path} is {placeholder}")
    if (archive := _match(_ARCHIVES, start)) is not None:
        raise FormatError(f"{path} is {archive}: unpack it first")
    if (kind := _match(_SIGNATURES, start)) is not None:
        raise unsupported_error(path, kind)


def refuse_by_name(path: Path) -> None:
    if (kind := format_of([path.name])) is not None:
        raise unsupported_error(path, kind)
    refuse_checkpoint_file(path)


def refuse_checkpoint_file(path: Path) -> None:
    """Raise for a file that is part of a TensorFlow checkpoint, as the files beside it show."""
    stem = "*" if path.name == "checkpoint" else glob.escape(path.stem)
    has_index = stem == "*" or path.with_suffix(".index").exists()
    if has_index and any(path.parent.glob(f"{stem}.data-*-of-*")):
        raise unsupported_error(path, "a part of a TensorFlow checkpoint")


def unsupported_error(path: Path, kind: str) -> FormatError:
    verb, folder = ("holds", "it") if path.is_dir() else ("is", "a folder with them")
    return FormatError(
        f"{path} {verb} {kind}, whose tensors casstore cannot read: to keep the files as they "
        f"are, import {folder} with import_folder, or the command's --folder"
    )
