"""`check()`: reads every file, and reports which are damaged and which names they affect."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress

from casstore._engine import engine, jobs
from casstore._format import digests, names
from casstore._format.chunks import Chunk, Recipe, objects_of
from casstore._format.tree import tensors_in
from casstore._repository.objects.base import MissingObjectError, ObjectFile, Objects, is_damage
from casstore._repository.objects.reading import ChunkReader
from casstore._repository.references import references
from casstore._repository.repository import Repository
from casstore._repository.snapshot import ReplacedError
from casstore._runtime.buffers import scratch
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import parallel_map
from casstore.errors import CorruptError

_BATCH_FILES = 4096


@dataclass(frozen=True)
class Damage:
    """A damaged or missing file."""

    path: str
    """The file's path below the store's root."""
    problem: str
    names: list[str]
    """The names of the values that need this file."""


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


class Checker:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._damage: list[Damage] = []
        self._read: list[int] = []
        self._referrers: dict[Chunk, list[tuple[str, str]]] = {}  # names and versions
        self._patched: dict[tuple[Chunk, Recipe], tuple[Chunk, list[str]]] = {}  # with its names

    def run(self) -> CheckReport:
        repository, links = self._repository, list[CorruptError]()
        folders = list(repository.manifests.walk(None, links))
        paths = [path for _, found in folders for path in found]
        begin_stage("checking names", len(paths), "names")
        parallel_map(self._check_manifest, paths, repository.concurrency)
        listed = {chunk.digest for chunk in self._referrers}
        stored = [at for at, _ in repository.chunks.files(links)]
        if stored and not folders and not links:
            self._damage.append(Damage(names.TREE, f"{names.TREE} is missing", []))
        others: list[tuple[Objects, ObjectFile]]
        others = [(repository.chunks, at) for at in stored if at.digest not in listed]
        others += [(repository.blobs, at) for at, _ in repository.blobs.files(links)]
        self._damage += [Damage(str(link.path), str(link), []) for link in links]
        begin_stage("checking content", len(self._referrers) + len(others), "files")
        files_of = defaultdict[str, list[ObjectFile]](list)
        for at in stored:
            files_of[at.digest].append(at)
        # One batch finds the valid files. The others are checked alone, to describe their problems.
        simple = {each: files_of[each.digest] for each in self._referrers}
        simple = {chunk: files for chunk, files in simple.items() if len(files) == 1}
        passed = self._verify([(at, chunk.size) for chunk, [at] in simple.items()])
        valid = set(compress(simple, passed))
        repository.parallel_map(
            self._check_listed_chunk, [c for c in self._referrers if c not in valid]
        )
        passed = self._verify([(at, None) for _, at in others])
        others = [other for other, is_valid in zip(others, passed, strict=True) if not is_valid]
        repository.parallel_map(lambda other: self._check_other(*other), others)
        self._check_recipes()
        self._damage.sort(key=lambda damage: damage.path)
        return CheckReport(len(self._read), sum(self._read), self._damage)

    def _verify(self, files: list[tuple[ObjectFile, int | None]]) -> list[bool]:
        """Return whether each file is valid, by one engine batch. On a bucket, all are false."""
        if (root := self._repository.backend.folder("")) is None:
            return [False] * len(files)
        passed = []
        for first in range(0, len(files), _BATCH_FILES):
            batch = files[first : first + _BATCH_FILES]
            wanted = [jobs.Verify(root.path + at.path, at.digest, size) for at, size in batch]
            results = engine.verify(wanted, may_be_cold=root.may_be_cold, counted=True)
            self._read += [size for size in results if isinstance(size, int)]
            passed += [isinstance(size, int) for size in results]
        return passed

    @contextmanager
    def _reporting(self, path: str, affected: Callable[[], list[str]]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_damage(error):
                raise
            path, problem = getattr(error, "path", None) or path, str(error)
            if reason := getattr(error, "strerror", None):
                problem = f"{path} cannot be read: {reason}"
            self._damage.append(Damage(path, problem, affected()))

    def _check_manifest(self, path: str) -> None:
        manifests = self._repository.manifests
        with (
            suppress(ReplacedError),
            self._reporting(path, lambda: list(filter(None, [manifests.name_at(path)]))),
        ):
            if (stored := manifests.read_at(path, inline=True)) is not None:
                manifest = stored.manifest
                stored.check_inline()
                for _, tensor in () if manifest.is_dataset else tensors_in(manifest.value):
                    for chunk in tensor.chunks:
                        if chunk.recipe is not None:
                            key = chunk, chunk.recipe
                            self._patched.setdefault(key, (chunk, []))[1].append(manifest.name)
                needed = references(self._repository.generations, manifest)
                self._read += [each.file_bytes for each in (manifest, *needed.children)]
                for chunk in set(needed.chunks):
                    self._referrers.setdefault(chunk, []).append((manifest.name, manifest.version))
        advance(1)

    def _check_listed_chunk(self, chunk: Chunk) -> None:
        chunks, referrers = self._repository.chunks, self._referrers[chunk]
        present = chunks.present(chunk.digest)
        found = [self._check_file(chunks, at, chunk.size, referrers) for at in present]
        # Its names may have been replaced, and the chunk collected, since they were read.
        is_at = self._repository.manifests.is_at
        if not any(found) and (current := [name for name, at in referrers if is_at(name, at)]):
            path = digests.path_of(chunks.tree, chunk.digest)
            self._damage.append(Damage(path, f"{path} is missing", sorted(current)))
        advance(1)

    def _check_recipes(self) -> None:
        """Rebuild each patched chunk whose files are valid, and hash the result."""
        manifests = self._repository.manifests
        reader = ChunkReader(self._repository.chunks, jobs.Check.DIGEST)
        damaged = {parsed[0] for at in self._damage if (parsed := digests.parse_path(at.path))}

        def rebuild(found: tuple[Chunk, list[str]]) -> None:
            chunk, referrers = found
            if damaged.isdisjoint(each.digest for each in objects_of([chunk])):
                with (
                    self._reporting(
                        manifests.path_of(referrers[0]), lambda: sorted(set(referrers))
                    ),
                    suppress(MissingObjectError),  # collected since it was checked
                    scratch(chunk.size) as content,
                ):
                    reader.read(jobs.Read.whole(chunk, content))
            advance(1)

        if self._patched:
            begin_stage("checking patches", len(self._patched), "chunks")
            self._repository.parallel_map(rebuild, list(self._patched.values()))

    def _check_other(self, objects: Objects, at: ObjectFile) -> None:
        if not self._check_file(objects, at, None, []):
            with self._reporting(at.path, list):
                objects.backend.open(at.path)  # raises if it is a dangling link
        advance(1)

    def _check_file(
        self, objects: Objects, at: ObjectFile, size: int | None, referrers: list[tuple[str, str]]
    ) -> bool:
        """Verify one file, and return whether it exists."""
        with self._reporting(at.path, lambda: sorted(name for name, _ in referrers)):
            if (content := objects.open_file(at, size)) is None:
                return False
            with content:
                content.check()
            self._read.append(content.file.size)
        return True
