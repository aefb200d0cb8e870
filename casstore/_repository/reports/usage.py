"""Measures the disk space that names use, and how much deleting them would free."""

from collections import Counter, defaultdict
from collections.abc import Collection

from casstore._format.manifest import Manifest
from casstore._repository.references import References, visit_names
from casstore._repository.repository import Repository
from casstore._runtime.progress import begin_stage


class Usage:
    """The files that each name references, from one walk of the store."""

    def __init__(self, repository: Repository) -> None:
        self._needs: dict[str, set[str]] = {}
        self._sizes: dict[str, int] = defaultdict(int)

        def note(manifest: Manifest, needed: References) -> None:
            own = {f"name {manifest.name}": manifest.file_bytes}
            own |= {f"child {child.name}": child.file_bytes for child in needed.children}
            self._sizes.update(own)
            self._needs[manifest.name] = {*own, *(chunk.digest for chunk in needed.chunks)}

        begin_stage("reading names", None, "names")
        visit_names(repository, note)
        for at, size in repository.chunks.with_sizes():
            self._sizes[at.digest] += size
        self._users = Counter(file for files in self._needs.values() for file in files)

    def of(self, names: Collection[str]) -> tuple[int, int]:
        """Return the bytes that the names reference, and the part that no other name does."""
        users = Counter(file for name in names for file in self._needs.get(name, ()))
        alone = (file for file, count in users.items() if count == self._users[file])
        return sum(map(self._sizes.__getitem__, users)), sum(map(self._sizes.__getitem__, alone))
