"""Measures the disk space that names use, and how much deleting them would free."""

import itertools
import sys
from collections import Counter
from collections.abc import Collection
from functools import partial

from casstore._format import names as name_format
from casstore._repository.listing import names_below
from casstore._repository.objects.base import is_damage
from casstore._repository.references import references
from casstore._repository.repository import Repository
from casstore._repository.snapshot import retrying
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import parallel_map

_PAGE_NAMES = 1000


class Usage:
    """The files that the `wanted` names reference, from one walk of the store.

    Its memory grows with the number of chunks. Each wanted name adds only a reference to each.
    """

    def __init__(self, repository: Repository, wanted: Collection[str]) -> None:
        self._repository = repository
        # The size of each name's own manifest, and then the files that other names may share.
        self._needs: dict[str, tuple[int, *tuple[str, ...]]] = dict.fromkeys(wanted, (0,))
        self._sizes: dict[str, int] = {}
        self._users = Counter[str]()
        begin_stage("reading names", None, "names")
        listing = names_below(repository.manifests, "")
        while page := list(itertools.islice(listing, _PAGE_NAMES)):
            found = parallel_map(self._read, page, repository.concurrency)
            for name, needs in zip(page, found, strict=True):
                self._users.update(needs[1:])
                if name in self._needs:
                    self._needs[name] = needs
            advance(len(page))
        for at, size in repository.chunks.with_sizes():
            if at.digest in self._users:
                self._sizes[sys.intern(at.digest)] = self._sizes.get(at.digest, 0) + size

    def _read(self, name: str) -> tuple[int, *tuple[str, ...]]:
        try:
            return retrying(partial(self._read_once, name))
        except Exception as error:
            if not (is_damage(error) and name_format.is_self_contained(name)):
                raise
        return (0,)

    def _read_once(self, name: str) -> tuple[int, *tuple[str, ...]]:
        if (manifest := self._repository.find(name)) is None:
            return (0,)
        needed = references(self._repository.generations, manifest)
        self._sizes |= {child.name: child.file_bytes for child in needed.children}
        files = {chunk.digest for chunk in needed.chunks} | {each.name for each in needed.children}
        return manifest.file_bytes, *map(sys.intern, files)

    def of(self, names: Collection[str]) -> tuple[int, int]:
        """Return the bytes that some wanted names reference, and the part that no other does."""
        own = sum(self._needs[name][0] for name in names)
        users = Counter(file for name in names for file in self._needs[name][1:])
        alone = (file for file, count in users.items() if count == self._users[file])
        needed, freed = (sum(self._sizes.get(file, 0) for file in each) for each in (users, alone))
        return own + needed, own + freed
