"""A store's files as the fsspec file system `casstore://`, for pandas, Arrow and other tools."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

try:
    from fsspec import AbstractFileSystem
    from fsspec.compression import compr
    from fsspec.core import get_compression
except ModuleNotFoundError:
    _ADVICE = "fsspec is not installed: install casstore with its extra [fsspec]"
    raise ModuleNotFoundError(_ADVICE, name="fsspec") from None

from casstore import AsyncStore, Info, Store, StoredFile
from casstore._core import Repository, children_of, names_below, parallel_map, resolve_location
from casstore.errors import CorruptError, FormatError, NotFoundError
from casstore.integrations._fsspec_writing import NewFile, exists_error
from casstore.store import Key, Location, blocking_of

__all__ = ["CasStoreFileSystem"]

_Details = dict[str, Any]


class CasStoreFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The names of a store as paths. A directory exists while there is a name below it.

    `store` is a `Store`, an `AsyncStore` or a location. A location that has no store yet gets one
    at the first write.
    """

    protocol = "casstore"
    cachable = False  # the same relative location may mean another store later

    def __init__(self, store: Store | AsyncStore | Location | None = None, **options: Any) -> None:
        super().__init__(**options)
        if store is None:
            raise TypeError(
                "casstore:// needs to know the store: pass storage_options={'store': LOCATION}, "
                "or set FSSPEC_CASSTORE_STORE"
            )
        self._stores: dict[bool, Store] = {}  # by whether each is for writing
        if isinstance(store, str | os.PathLike):
            self._given: Store | str = resolve_location(store)
        else:
            self._given = blocking_of(store)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given,)

    def _store(self, *, writing: bool = False) -> Store:
        if isinstance(self._given, Store):
            return self._given
        if (store := self._stores.get(True) or self._stores.get(writing)) is None:
            with _as_missing(self._given):
                store = self._stores[writing] = Store(self._given, read_only=not writing)
        return store

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        stripped = super()._strip_protocol(path)
        return stripped.lstrip("/") if isinstance(stripped, str) else stripped

    # Listing

    def info(self, path: Any, **_: Any) -> _Details:
        name = self._strip_protocol(path)
        if name and (details := self._details_of(name)) is not None:
            return details
        if not self.isdir(name):
            raise _missing(name)
        return _directory(name)

    def _details_of(self, name: str) -> _Details | None:
        try:
            return _file(self._store().info(name))
        except NotFoundError:
            return None
        except (CorruptError, FormatError) as error:  # it can be listed and removed, but not opened
            return {"name": name, "type": "file", "size": 0, "error": str(error)}

    def _details_of_all(self, names: list[str]) -> list[_Details]:
        repository = Repository.of(self._store())
        return list(filter(None, parallel_map(self._details_of, names, repository.concurrency)))

    # fsspec's own versions of these three would report a network's failure as a missing file.

    def exists(self, path: Any, **_: Any) -> bool:
        return self.isfile(path) or self.isdir(path)

    def isfile(self, path: Any) -> bool:
        with suppress(FileNotFoundError):
            return bool(name := self._strip_protocol(path)) and self._store().exists(name)
        return False

    def isdir(self, path: Any) -> bool:
        with suppress(FileNotFoundError):
            return not (name := self._strip_protocol(path)) or any(self._names_below(name))
        return False

    def _names_below(self, name: str) -> Iterator[str]:
        return filter(_is_path, names_below(Repository.of(self._store()).manifests, name))

    def ls(self, path: Any, detail: bool = True, **_: Any) -> list[Any]:
        name = self._strip_protocol(path)
        found = children_of(Repository.of(self._store()).manifests, name)
        files, folders = (list(filter(_is_path, each)) for each in found)
        if name and not (files or folders):
            if not self.isfile(name):
                raise _missing(name)
            files = [name]
        if not detail:
            return sorted({*files, *folders})
        entries = [*self._details_of_all(files), *map(_directory, folders)]
        return sorted(entries, key=lambda entry: entry["name"])

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> list[str] | dict[str, _Details]:
        """List the files below a path. Unlike fsspec's `walk`, this does not hide errors."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        top, files, folders = self._strip_protocol(path), list[str](), set[str]()
        depth = len(top.split("/")) if top else 0
        with suppress(FileNotFoundError):
            files += [top] * self.isfile(top)
            for name in self._names_below(top):
                segments = name.split("/")
                last = len(segments) if maxdepth is None else depth + maxdepth
                files += [name] * (len(segments) <= last)
                ends = range(max(depth, 1), min(len(segments), last + 1)) if withdirs else ()
                folders.update("/".join(segments[:end]) for end in ends)
        if not detail:
            return sorted({*files, *folders})
        entries = [*map(_directory, folders), *(self._details_of_all(files) if files else ())]
        return {entry["name"]: entry for entry in sorted(entries, key=lambda each: each["name"])}

    def modified(self, path: Any) -> datetime:
        with _as_missing(name := self._strip_protocol(path)):
            return self._store().info(name).saved_at

    # Reading and writing

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if compression is not None and "b" in mode and "r" not in mode:
            # fsspec would return the compressor, and closing that does not close the file.
            options["encode"] = compr[get_compression(self._strip_protocol(path), compression)]
            compression = None
        return super().open(path, mode, block_size, cache_options, compression, **options)

    def _open(
        self,
        path: str,
        mode: str = "rb",
        *,
        autocommit: bool = True,
        key: Key | None = None,
        meta: Any = None,
        encode: Callable[..., Any] | None = None,
        **_: Any,
    ) -> "StoredFile | NewFile":
        if mode == "rb":
            try:
                return self._store().open(_require_path(path), key=key)
            except NotFoundError as error:
                if key is None and self.isdir(path):
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None
                raise FileNotFoundError(errno.ENOENT, str(error), path) from None
        if mode not in ("wb", "xb", "ab") or key is not None:
            raise ValueError(
                f"cannot open {path!r} with the mode {mode!r}{'' if key is None else ' and key='}: "
                "a file is either read, or written whole"
            )
        store = self._store(writing=True)
        if mode == "xb" and store.exists(_require_path(path)):
            raise exists_error(path)
        if mode == "ab" and store.exists(_require_path(path)):
            with store.open(path) as old:
                kept = old.info.meta if meta is None else meta
                file = NewFile(store, path, mode, kept, old.info.version, autocommit)
                file.copy(old)
        else:
            file = NewFile(store, _require_path(path), mode, meta, None, autocommit)
        return file.encoded_by(encode)

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        with self.open(path, "rb", **options) as file:
            if not isinstance(file, StoredFile):  # it is being decompressed
                return bytes(file.read()[start:end])
            first, stop, _ = slice(start, end).indices(file.size)
            file.seek(first)
            return file.read(max(stop - first, 0))

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **options: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb", **options) as file:
            file.write(value)

    # Copying and removing

    def cp_file(
        self, path1: Any, path2: Any, moved: dict[str, str] | None = None, **_: Any
    ) -> None:
        source, target = self._strip_protocol(path1), self._strip_protocol(path2)
        if not self.isfile(source) and self.isdir(source):
            return
        if source == target or target in (moved or ()):
            raise OSError(errno.EINVAL, "The target is also a source", target)
        with _as_missing(source):
            version = self._store().info(source).version
            self._store(writing=True).copy(source, _require_path(target))
        if moved is not None:
            moved[source] = version

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """Copy, and then delete exactly the versions that were copied."""
        if isinstance(path1, str | os.PathLike) and isinstance(path2, str | os.PathLike):
            path1, path2 = os.fspath(path1), os.fspath(path2)
            source, target = self._strip_protocol(path1), self._strip_protocol(path2)
            if source == target:
                return
            if not source or target.startswith(f"{source}/"):
                raise OSError(errno.EINVAL, "Cannot move a directory into itself", source)
            if not recursive and not self.isfile(source) and self.isdir(source):
                raise IsADirectoryError(errno.EISDIR, "Moving it needs recursive=True", source)
        moved: dict[str, str] = {}
        self.copy(path1, path2, recursive, maxdepth, on_error="raise", moved=moved)
        for name, version in moved.items():
            with suppress(NotFoundError):
                self._store(writing=True).delete(name, if_version=version)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if "" in self._strip_protocol(path if isinstance(path, list) else [path]):
            raise ValueError("the path is empty: to remove every name, use the pattern '**'")
        for name in self.expand_path(path, recursive=recursive, maxdepth=maxdepth):
            if not recursive or self.isfile(name):
                self.rm_file(name)

    def rm_file(self, path: Any) -> None:
        if self.isfile(name := self._strip_protocol(path)):
            with _as_missing(name):
                return self._store(writing=True).delete(name)
        if self.isdir(name):
            raise IsADirectoryError(errno.EISDIR, "Removing it needs recursive=True", name)
        raise _missing(name)

    def rmdir(self, path: Any) -> None:
        if self.isdir(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), self._strip_protocol(path))


def _is_path(name: str) -> bool:
    """Return whether a name can be a path. fsspec would confuse `a/` with `a`."""
    return all(name.split("/"))


def _require_path(name: str) -> str:
    if not name:
        raise IsADirectoryError(errno.EISDIR, "The root is not a file", "casstore://")
    if not _is_path(name):
        raise ValueError(f"the path {name!r} has an empty segment")
    return name


def _file(info: Info) -> _Details:
    times = {"mtime": info.saved_at.timestamp(), "etag": info.version}
    return {"name": info.name, "type": "file", "size": info.nbytes, **times}


def _directory(name: str) -> _Details:
    return {"name": name, "type": "directory", "size": 0}


def _missing(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


@contextmanager
def _as_missing(path: str) -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, str(error), path) from None
