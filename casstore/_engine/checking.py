"""`check()`: reads every file, and says which are damaged and what they affect."""

from dataclasses import dataclass

from casstore._engine.parts import Parts
from casstore._format import digests
from casstore._format.tree import Chunk
from casstore._runtime import task
from casstore._runtime.threads import parallel_map
from casstore._storage.generations import DamagedPartError, ReplacedError
from casstore._storage.objects import DAMAGED_MEDIUM, ObjectFile, Objects
from casstore.errors import CorruptError, LimitError


@dataclass(frozen=True)
class Damage:
    """A damaged or missing file."""

    path: str
    """Below the store's root."""
    problem: str
    names: list[str]
    """The values that need this file."""


@dataclass(frozen=True)
class CheckReport:
    """What `check()` read, and what it found."""

    checked_files: int
    checked_bytes: int
    damage: list[Damage]

    @property
    def ok(self) -> bool:
        return not self.damage

    @property
    def damaged_names(self) -> list[str]:
        return sorted({name for damage in self.damage for name in damage.names})

    @property
    def damaged_blobs(self) -> list[str]:
        in_blobs = (damage.path for damage in self.damage if damage.path.startswith("blobs/"))
        return sorted({parsed[0] for path in in_blobs if (parsed := digests.parse_path(path))})


def check(parts: Parts) -> CheckReport:
    return _Check(parts).run()


def _problem(path: str, error: Exception) -> str:
    """Only damage is reported. Being out of descriptors, say, is an error of the check itself."""
    if isinstance(error, OSError):
        if error.errno not in DAMAGED_MEDIUM:
            raise error
        return f"{path} cannot be read: {error.strerror}"
    return str(error)


class _Check:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._damage: list[Damage] = []
        self._read: list[int] = []
        self._users: dict[Chunk, list[tuple[str, str]]] = {}  # names and versions

    def run(self) -> CheckReport:
        parts = self._parts
        paths = parts.manifests.paths()
        task.begin("checking names", len(paths), "names")
        parallel_map(self._check_manifest, paths, parts.storage.min_width)
        listed = {chunk.digest for chunk in self._users}
        others = [(parts.blobs, at) for at in parts.blobs]
        others += [(parts.chunks, at) for at in parts.chunks if at.digest not in listed]
        task.begin("checking content", len(self._users) + len(others), "files")
        parallel_map(self._check_listed_chunk, list(self._users), parts.io_width())
        parallel_map(lambda other: self._check_other(*other), others, parts.io_width())
        self._damage.sort(key=lambda damage: damage.path)
        return CheckReport(len(self._read), sum(self._read), self._damage)

    def _check_manifest(self, path: str) -> None:
        try:
            if (found := self._parts.manifests.whole_at(path, verify=True)) is not None:
                manifest = found[0]
                holders = [manifest]
                if manifest.is_dataset:
                    holders += self._parts.generations.all_parts(manifest)
                else:
                    _ = manifest.value
                self._read += [each.head_bytes + each.inline_bytes for each in holders]
                for chunk in {chunk for holder in holders for chunk in holder.chunks}:
                    self._users.setdefault(chunk, []).append((manifest.name, manifest.version))
        except ReplacedError:
            pass
        except (CorruptError, LimitError, OSError) as error:
            problem, name = _problem(path, error), self._parts.manifests.name_at(path)
            damaged = error.path if isinstance(error, DamagedPartError) else path
            self._damage.append(Damage(damaged, problem, [name] if name else []))
        task.advance(1)

    def _check_listed_chunk(self, chunk: Chunk) -> None:
        chunks, users = self._parts.chunks, self._users[chunk]
        present = chunks.present(chunk.digest)
        found = [self._check_file(chunks, at, chunk.size, users) for at in present]
        # Its names may have been replaced, and the chunk collected, since they were read.
        is_at = self._parts.manifests.is_at
        if not any(found) and (current := [name for name, at in users if is_at(name, at)]):
            path = digests.path_of(chunks.tree, chunk.digest)
            self._damage.append(Damage(path, f"{path} is missing", sorted(current)))
        task.advance(1)

    def _check_other(self, objects: Objects, at: ObjectFile) -> None:
        self._check_file(objects, at, None, [])
        task.advance(1)

    def _check_file(
        self, objects: Objects, at: ObjectFile, size: int | None, users: list[tuple[str, str]]
    ) -> bool:
        """Says whether the file exists."""
        try:
            if (content := objects.open_file(at, size)) is None:
                return False
            with content:
                content.check()
            self._read.append(content.file.size)
        except (CorruptError, LimitError, OSError) as error:
            names = sorted(name for name, _ in users)
            self._damage.append(Damage(at.path, _problem(at.path, error), names))
        return True
