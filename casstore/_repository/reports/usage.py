"""Measures the disk space that names use, and how much deleting them would free."""

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

from casstore._format import names as name_format
from casstore._format.chunks import objects_of
from casstore._format.manifest import Manifest
from casstore._format.tree import Branch, Key, tensors_in
from casstore._repository.listing import names_below
from casstore._repository.objects.base import is_damage
from casstore._repository.references import references
from casstore._repository.repository import Repository
from casstore._repository.snapshot import retrying
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import parallel_map

_PAGE_NAMES = 1000

_Needs = tuple[int, *tuple[str, ...]]
"""The size of a name's own manifest, and then the files that other names may share."""


@dataclass(slots=True)
class _Share:
    """What is stored for one top-level key."""

    inline_bytes: int = 0
    files: set[str] = field(default_factory=set)


class Usage:
    """The files that the `wanted` names reference, from one walk of the store.

    Its memory grows with the number of chunks. Each wanted name adds only a reference to each.
    With `by_key`, it also records which top-level keys of those names reference each file.
    """

    def __init__(
        self, repository: Repository, wanted: Collection[str], *, by_key: bool = False
    ) -> None:
        self._repository = repository
        self._by_key = by_key
        self._keys = defaultdict[Key, _Share](_Share)
        self._needs: dict[str, _Needs] = dict.fromkeys(wanted, (0,))
        self._sizes: dict[str, int] = {}
        self._users = Counter[str]()
        begin_stage("reading names", None, "names")
        listing = names_below(repository.manifests, "")
        while page := list(itertools.islice(listing, _PAGE_NAMES)):
            found = parallel_map(self._read, page, repository.concurrency)
            for name, (needs, shares) in zip(page, found, strict=True):
                self._users.update(needs[1:])
                for key, share in shares.items():
                    self._keys[key].inline_bytes += share.inline_bytes
                    self._keys[key].files |= share.files
                if name in self._needs:
                    self._needs[name] = needs
            advance(len(page))
        for at, size in repository.chunks.with_sizes():
            if at.digest in self._users:
                self._sizes[sys.intern(at.digest)] = self._sizes.get(at.digest, 0) + size

    def _read(self, name: str) -> tuple[_Needs, dict[Key, _Share]]:
        try:
            return retrying(partial(self._read_once, name))
        except Exception as error:
            if not (is_damage(error) and name_format.is_self_contained(name)):
                raise
        return (0,), {}

    def _read_once(self, name: str) -> tuple[_Needs, dict[Key, _Share]]:
        if (manifest := self._repository.find(name)) is None:
            return (0,), {}
        needed = references(self._repository.generations, manifest)
        self._sizes |= {child.name: child.file_bytes for child in needed.children}
        files = {chunk.digest for chunk in needed.chunks} | {each.name for each in needed.children}
        shares = _shares_of(manifest, files) if self._by_key and name in self._needs else {}
        return (manifest.file_bytes, *map(sys.intern, files)), shares

    def of(self, names: Collection[str]) -> tuple[int, int]:
        """Return the bytes that some wanted names reference, and the part that no other does."""
        own = sum(self._needs[name][0] for name in names)
        files, alone = self._files_of(names)
        return own + self._size_of(files), own + self._size_of(alone)

    def of_keys(self) -> dict[Key, tuple[int, int]]:
        """Return the bytes that each top-level key references in all wanted names together.

        The second number is the part that neither another key nor another name references.
        """
        _, alone = self._files_of(self._needs)
        keys = Counter(file for share in self._keys.values() for file in share.files)
        return {
            key: (
                share.inline_bytes + self._size_of(share.files),
                share.inline_bytes + self._size_of(f for f in share.files & alone if keys[f] == 1),
            )
            for key, share in self._keys.items()
        }

    def _files_of(self, names: Iterable[str]) -> tuple[Iterable[str], set[str]]:
        """Return the files that the names reference, and those that no other name does."""
        users = Counter(file for name in names for file in self._needs[name][1:])
        return users, {file for file, count in users.items() if count == self._users[file]}

    def _size_of(self, files: Iterable[str]) -> int:
        return sum(self._sizes.get(file, 0) for file in files)


def _shares_of(manifest: Manifest, files: set[str]) -> dict[Key, _Share]:
    """Divide a name's files among its keys. A dataset, a file or a bare array has the key `()`."""
    if manifest.is_dataset:
        return {(): _Share(0, files)}
    root, shares = manifest.value, defaultdict[Key, _Share](_Share)
    has_keys = isinstance(root, Branch) and root.spec is None
    for path, tensor in tensors_in(root):
        share = shares[path[0] if has_keys else ()]
        share.inline_bytes += 0 if tensor.chunks else tensor.spec.nbytes
        share.files.update(sys.intern(each.digest) for each in objects_of(tensor.chunks))
    return shares
