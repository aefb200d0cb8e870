"""A tree of manifests: `names/`, or the parts of datasets in `datasets/`."""

from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from casstore._format import limits, manifest, names
from casstore._format.manifest import Manifest
from casstore._runtime.memory import Data
from casstore._storage.base import Readable, Storage, Writer
from casstore._storage.files import InMemory
from casstore.errors import ConflictError, NotFoundError

_FIRST_READ_BYTES = 64 << 10


def check_version(found: Manifest, wanted: str | None) -> None:
    if wanted is not None and found.version != wanted:
        raise ConflictError(f"{found.name!r} is at version {found.version}, not {wanted}")


class Manifests:
    def __init__(self, storage: Storage, tree: str = names.TREE) -> None:
        self._storage = storage
        self.tree = tree

    def path_of(self, name: str) -> str:
        return names.path_of(name, self.tree)

    def exists(self, name: str) -> bool:
        return self._storage.size(self.path_of(name)) is not None

    def head(self, name: str) -> Manifest:
        return self.head_at(self.path_of(name)) or self._not_found(name)

    def head_at(self, path: str) -> Manifest | None:
        if (file := self._storage.open(path)) is None:
            return None
        with file:
            return _read_head(file)[0]

    def is_at(self, name: str, version: str) -> bool:
        current = self.head_at(self.path_of(name))
        return current is not None and current.version == version

    def whole(self, name: str, *, verify: bool) -> tuple[Manifest, Data]:
        """The head and the small tensors."""
        return self.whole_at(self.path_of(name), verify=verify) or self._not_found(name)

    def whole_at(self, path: str, *, verify: bool) -> tuple[Manifest, Data] | None:
        if (file := self._storage.open(path)) is None:
            return None
        with file:
            head, start = _read_head(file)
            inline: Data = memoryview(start)[head.head_bytes :]
            if len(inline) < head.inline_bytes:
                inline = file.read(head.head_bytes, head.inline_bytes)
        if verify:
            head.check_inline(inline)
        return head, inline

    def verbatim(self, name: str) -> tuple[Manifest, bytes]:
        """The head, and all of the file, checked."""
        with self._storage.open(self.path_of(name)) or self._not_found(name) as file:
            data = file.read(0, file.size)
        head = _read_head(InMemory(data, file.label))[0]
        head.check_inline(memoryview(data)[head.head_bytes :])
        return head, data

    def walk(self, prefix: str | None = None) -> Iterator[tuple[str, dict[str, str | None]]]:
        """Each folder, with its manifests' paths and the names that those spell out, if any."""
        top = self.tree if prefix is None else names.folder_of(prefix, self.tree)
        for folder, paths in self._storage.walk(top, names.is_name_folder):
            found = {path: names.name_at(path) for path in paths}
            yield folder, {at: name for at, name in found.items() if name or names.is_hashed(at)}

    def paths(self) -> list[str]:
        return [path for _, found in self.walk() for path in found]

    def names(self, prefix: str) -> list[str]:
        return self.listing(prefix)[0]

    def listing(self, prefix: str) -> tuple[list[str], list[str]]:
        """The names, sorted, and the paths that `name_at` has no name for."""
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

    def name_at(self, path: str) -> str | None:
        """None if the manifest is gone, or the only record of a long name is damaged."""
        if (name := names.name_at(path)) is not None:
            return name
        if (file := self._storage.open(path)) is None:
            return None
        with file:
            return manifest.name_in(file.read(0, min(file.size, 2 * limits.NAME_BYTES)), path)

    def check_condition(self, name: str, overwrite: bool, if_version: str | None) -> None:
        if not overwrite and self.exists(name):
            raise ConflictError(f"{name!r} exists already")
        if if_version is not None:
            if (current := self.head_at(self.path_of(name))) is None:
                raise ConflictError(f"{name!r} is not at version {if_version}: it does not exist")
            check_version(current, if_version)

    def adopt(self, writer: Writer, name: str) -> None:
        """Have `writer` make a manifest durable that is in place already."""
        if self._storage.is_remote:
            return
        if (file := self._storage.open(self.path_of(name))) is not None:
            with file:
                writer.adopt(file)

    def commit(
        self,
        writer: Writer,
        name: str,
        pieces: list[Data],
        overwrite: bool,
        if_version: str | None,
    ) -> None:
        """The caller holds off collection, and has flushed the chunks."""
        condition = partial(self.check_condition, name, overwrite, if_version)
        always = overwrite and if_version is None
        writer.commit(name, self.path_of(name), pieces, None if always else condition)

    def remove(self, writer: Writer, name: str, if_version: str | None) -> None:
        def condition() -> None:
            if if_version is not None:
                check_version(self.head(name), if_version)
            elif not self.exists(name):
                self._not_found(name)

        writer.delete(name, self.path_of(name), condition, any_version=if_version is None)

    def _not_found(self, name: str) -> NoReturn:
        raise NotFoundError(f"there is no value named {name!r} in {self._storage.root}")


def _read_head(file: Readable) -> tuple[Manifest, bytes]:
    """Also gives the start of the file, which for a small value is all of it."""
    start = file.read(0, min(file.size, _FIRST_READ_BYTES))
    size = manifest.head_size(start, file.size, file.label)
    head = start[:size] if size <= len(start) else file.read(0, size)
    return manifest.decode_head(head, file.size, file.label), start
