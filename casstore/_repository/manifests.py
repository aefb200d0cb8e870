"""Reads and lists a tree of manifests: `names/`, or the child manifests in `datasets/`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from casstore._backends import tombstones
from casstore._backends.base import Backend, Damage
from casstore._engine import engine
from casstore._engine.jobs import Check, PackFile, Stack
from casstore._format import limits, manifest, names
from casstore._format.manifest import Manifest
from casstore._format.packs import ENTRY, HASH_BYTES
from casstore._runtime.files import File, Readable, again_if_stale, mark_used
from casstore._runtime.memory import Memory
from casstore.errors import CasStoreError, ConflictError, CorruptError, NotFoundError

_FIRST_READ_BYTES = 64 << 10
_CACHED_INLINE_BYTES = 1 << 20
_MAX_RECORD_BYTES = (1 << 32) - 1


@dataclass(slots=True)  # quicker to construct than a named tuple
class ManifestFile:
    """A manifest with the bytes of its file."""

    manifest: Manifest
    head: bytes
    inline: bytes | None
    """The inline tensors, not yet verified. None if they have not been read."""
    file: File | None = None
    """The open file, if `Manifests.open_at` has left the inline tensors in it."""

    def check_inline(self, *, by_checksum: bool = False) -> None:
        checksum = manifest.inline_checksum_in(self.manifest.rest) if by_checksum else b""
        if not engine.matches(self.inline or b"", checksum, self.manifest.inline_digest):
            name = self.manifest.name
            raise CorruptError(f"the small tensors in the manifest of {name!r} are damaged")

    def with_inline(self) -> "ManifestFile":
        """Return a copy with the inline tensors of the open file."""
        assert self.file is not None
        size, start = self.manifest.inline_bytes, len(self.head)
        inline = os.pread(self.file.fd, size, start)  # only this makes `bytes` without zeroing them
        return replace(self, inline=inline if len(inline) == size else self.file.read(start, size))

    def read_inline_into(self, starts: list[int], outs: list[Memory], check: Check) -> bool:
        """Read the open file's inline tensors into their memory, as one record.

        Return whether that worked and they are valid. If not, `with_inline` will find the cause.
        """
        assert self.file is not None
        if (size := self.manifest.inline_bytes) > _MAX_RECORD_BYTES:
            return False
        entry = ENTRY.pack(len(self.head), size, 0, self.manifest.inline_digest[:HASH_BYTES])
        checksum = check is Check.CHECKSUMS and manifest.inline_checksum_in(self.manifest.rest)
        file = PackFile(self.file.fd, self.file.size, entry, checksum or b"", bool(check))
        return engine.stack([Stack([file], [0], starts, outs, size)]) == [[b""]]


def check_version(found: Manifest, wanted: str | None) -> None:
    if wanted is not None and found.version != wanted:
        raise ConflictError(f"{found.name!r} is at version {found.version}, not {wanted}")


class Manifests:
    def __init__(self, backend: Backend, tree: str = names.TREE) -> None:
        self.backend = backend
        self.tree = tree

    def path_of(self, name: str) -> str:
        return names.path_of(name, self.tree)

    def exists(self, name: str) -> bool:
        return bool(self.backend.existing([self.path_of(name)]))

    def find(self, name: str) -> Manifest | None:
        return None if (found := self.read_at(self.path_of(name), name)) is None else found.manifest

    def read(self, name: str, *, inline: bool = False) -> ManifestFile:
        if (found := self.read_at(self.path_of(name), name, inline=inline)) is None:
            raise self.not_found(name)
        return found

    def read_at(
        self, path: str, name: str | None = None, *, inline: bool = False
    ) -> ManifestFile | None:
        most = _CACHED_INLINE_BYTES if inline else _FIRST_READ_BYTES
        return self.read_if_cached(path, name, most) or self._read(path, name, inline=inline)

    def read_if_cached(
        self, path: str, name: str | None, max_bytes: int = _FIRST_READ_BYTES, touch: bool = False
    ) -> ManifestFile | None:
        """Return a small manifest with a valid head if that needs no waiting, or else None."""
        if (data := self.backend.read_if_cached(path, max_bytes, touch)) is None:
            return None
        size = int.from_bytes(data[manifest.HEAD_SIZE_FIELD], "little")
        try:
            decoded = manifest.decode_head(head := data[:size], len(data), path, name)
        except CasStoreError:
            return None  # `_read` tells the cause
        return ManifestFile(decoded, head, data[size:]) if size <= len(data) else None

    def open_at(self, path: str, name: str, touch: bool) -> ManifestFile | None:
        """Like `read_at`, but leave a local file open in place of reading large inline tensors.

        The caller must release it. With `touch`, a local file counts as used in its `LruFolder`.
        """
        return self._read(path, name, inline=True, keep_open=True, touch=touch)

    def _read(
        self,
        path: str,
        name: str | None,
        *,
        inline: bool,
        keep_open: bool = False,
        touch: bool = False,
    ) -> ManifestFile | None:
        def read() -> ManifestFile | None:
            if (file := self.backend.open(path)) is None:
                return None
            with ExitStack() as opened:
                stored = _read_head(opened.enter_context(file), name)
                if touch and isinstance(file, File):
                    mark_used(file.fd)
                if stored is None or stored.inline is not None or not inline:
                    return stored
                if keep_open and isinstance(file, File):
                    stored.file = file
                    opened.pop_all()
                else:
                    stored.inline = file.read(len(stored.head), stored.manifest.inline_bytes)
                return stored

        try:
            return again_if_stale(read)
        except CorruptError as error:
            error.path, error.name = path, names.name_at(path)
            raise

    def is_at(self, name: str, version: str) -> bool:
        return (current := self.find(name)) is not None and current.version == version

    def walk(
        self, prefix: str | None = None, damage: Damage | None = None
    ) -> Iterator[tuple[str, dict[str, str | None]]]:
        """Yield each folder, with a map from its manifests' paths to their names.

        The name is None if it is too long to be spelled out in the path.
        """
        top = self.tree if prefix is None else names.folder_of(prefix, self.tree)
        for folder, paths in self.backend.walk(top, names.is_name_folder, damage):
            found = {path: names.name_at(path) for path in paths}
            yield folder, {at: name for at, name in found.items() if name or names.is_hashed(at)}

    def listing(self, prefix: str) -> tuple[list[str], list[str]]:
        """Return the sorted names, and the paths of manifests whose names cannot be recovered."""
        group = prefix.removesuffix("/")
        found = {
            path: name or self.name_at(path)
            for _, paths in self.walk(group if prefix else None)
            for path, name in paths.items()
        }
        below = f"{group}/" if prefix else ""
        listed = {name for name in found.values() if name and name.startswith(below)}
        if prefix and self.exists(prefix):
            listed.add(prefix)
        return sorted(listed), [path for path, name in found.items() if name is None]

    def siblings(self, name: str) -> list[str]:
        """Return the names whose manifests are in the same folder as the manifest of `name`."""
        listing = self.backend.walk(self.path_of(name).rpartition("/")[0], None)
        return [found for _, paths in listing for path in paths if (found := self.name_at(path))]

    def name_at(self, path: str) -> str | None:
        """Return the name of the manifest at a path.

        A long name is stored only inside its file, so the result is None if that is missing or
        damaged.
        """

        def read() -> str | None:
            if (file := self.backend.open(path)) is None:
                return None
            with file:
                return manifest.name_in(file.read(0, min(file.size, 2 * limits.NAME_BYTES)), path)

        if (name := names.name_at(path)) is None and names.is_hashed(path):
            with suppress(CorruptError):
                return again_if_stale(read)
        return name

    def check_condition(self, name: str, overwrite: bool, if_version: str | None = None) -> None:
        if not overwrite and self.exists(name):
            raise ConflictError(f"{name!r} exists already")
        if if_version is not None:
            if (current := self.find(name)) is None:
                raise ConflictError(f"{name!r} is not at version {if_version}: it does not exist")
            check_version(current, if_version)

    def not_found(self, name: str) -> NotFoundError:
        return NotFoundError(f"there is no value named {name!r} in {self.backend.root}")


def _read_head(file: Readable, name: str | None) -> ManifestFile | None:
    start = file.read(0, min(file.size, _FIRST_READ_BYTES))
    if tombstones.is_one(start):  # another tool has copied it from a bucket
        return None
    size = manifest.head_size(start, file.size, file.label)
    head = start[:size] if size <= len(start) else file.read(0, size)
    decoded = manifest.decode_head(head, file.size, file.label, name)
    is_whole = len(start) == file.size or not decoded.inline_bytes
    return ManifestFile(decoded, head, start[size:] if is_whole else None)
