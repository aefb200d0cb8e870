"""Opens a store at its location, and creates it where that is allowed."""

import os
import re

from casstore._backends.base import Backend
from casstore._backends.directory import Directory
from casstore._format import marker, names
from casstore.errors import NotFoundError

_MARKER_BYTES = 64 << 10
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.\-]*)://([^/]*)(.*)", re.DOTALL)
_BUCKET_SCHEMES = ("s3", "gs")
_BUCKET_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9._\-]*")
_PREFIX_BYTES = 255  # a key can have 1,024 bytes, and a path in a store up to 768


def resolve_location(location: str | os.PathLike[str]) -> str:
    """Make a location absolute, so that neither `chdir` nor pickling moves the store."""
    path = os.fsdecode(location)
    if not path:
        raise ValueError("the store's location is empty")
    if url := _URL.fullmatch(path):
        scheme, host, path = url[1].lower(), url[2], url[3]
        if scheme in _BUCKET_SCHEMES:
            return _bucket_location(scheme, host, path)
        if scheme != "file":
            raise ValueError(
                f"{scheme}:// is not supported: a location is a path, file://, s3:// or gs://"
            )
        if host not in ("", "localhost") or not path:
            raise ValueError(f"{url[0]} is not an absolute path: write file:///path")
        from urllib.parse import unquote  # slow to import, and seldom needed

        path = unquote(path, errors="surrogateescape")
    elif path.startswith(tuple(f"{scheme}:/" for scheme in _BUCKET_SCHEMES)):
        raise ValueError(f"{path} has lost a slash, as in a Path: pass a bucket's URL as a str")
    path = os.path.expanduser(path)
    # `abspath` would drop "link/.." without following the link.
    return os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.abspath(path)


def _bucket_location(scheme: str, bucket: str, path: str) -> str:
    if not _BUCKET_NAME.fullmatch(bucket):
        raise ValueError(f"a location on a bucket is {scheme}://BUCKET/PREFIX, with a plain name")
    prefix = path.rstrip("/")
    if {"", ".", ".."} & set(prefix.split("/")[1:]) or not prefix.isprintable():
        raise ValueError(f"the prefix {path!r} has an empty, relative or unprintable part")
    if len(prefix.encode()) > _PREFIX_BYTES:
        raise ValueError(f"a prefix can have {_PREFIX_BYTES} bytes at most")
    return f"{scheme}://{bucket}{prefix}"


def is_bucket(root: str) -> bool:
    """Return whether a resolved location is on a bucket."""
    return not root.startswith("/")


def open_backend(root: str, *, create: bool) -> Backend:
    return _open_bucket(root, create) if is_bucket(root) else _open_directory(root, create)


def _open_directory(root: str, create: bool) -> Backend:
    directory = Directory(root)
    try:
        exists = _check_marker(directory, create)
    except NotADirectoryError as error:
        raise NotADirectoryError(error.errno, "A store must be a directory", root) from None
    if not exists:
        os.makedirs(root, exist_ok=True)
        directory.local.make_folder(names.TREE)
        _write_marker(directory)
    return directory


def _open_bucket(root: str, create: bool) -> Backend:
    from casstore._backends.bucket import settings
    from casstore._backends.bucket.caching import CachedBucket
    from casstore._backends.bucket.failures import NoBucketError

    cache_bytes, cache = settings.cache_bytes(), settings.cache_folder()
    bucket = CachedBucket(root, cache, cache_bytes)
    try:
        if not _check_marker(bucket, create):
            _write_marker(bucket)
    except NoBucketError:
        name = root.split("/")[2]
        raise NotFoundError(f"there is no bucket {name!r} for {root}: create it first") from None
    return bucket


def format_of(backend: Backend) -> int:
    """Return the store's current format. If its marker is missing, assume format 1."""
    return _check_marker(backend, True) or 1


def upgrade(backend: Backend) -> bool:
    """Move a store to the newest format, and return whether it had an older one."""
    if is_older := _check_marker(backend, False) != marker.FORMAT:
        _write_marker(backend)
    return is_older


def _check_marker(backend: Backend, may_be_missing: bool) -> int | None:
    """Return the store's format, or None if it has no marker."""
    if (file := backend.open(marker.PATH)) is not None:
        with file:
            return marker.check_marker(file.read(0, min(file.size, _MARKER_BYTES)), backend.root)
    if not may_be_missing:
        raise NotFoundError(f"there is no store at {backend.root}")
    return None


def _write_marker(backend: Backend) -> None:
    """Write the marker. All creators write the same bytes, so they may race."""
    with backend.writer(durable=True) as writer:
        writer.overwrite_durably([marker.CONTENT], marker.PATH)
