"""`push` and `pull`: copy names and blobs from one store into another.

A transfer compares the names, and then copies them in batches: first a batch's chunks, then its
manifests. It records no progress. An interrupted transfer resumes by finding the chunks that are
there.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from casstore._backends.base import Writer
from casstore._format.chunks import Chunk
from casstore._format.digests import RAW
from casstore._repository.objects.base import SMALL_FILE_BYTES, MissingObjectError
from casstore._repository.ordering import Ticket
from casstore._repository.references import References, references
from casstore._repository.repository import Repository
from casstore._repository.snapshot import ATTEMPTS, ReplacedError, Snapshot
from casstore._repository.transaction import Transaction
from casstore._repository.transfer.objects import Copier
from casstore._repository.transfer.versions import deliver, identity_of
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import parallel_map
from casstore.errors import ConflictError, CorruptError, NotFoundError

# A batch blocks the target's gc(), and its manifests are held in memory.
_BATCH_NAMES = 256
_BATCH_CHUNK_BYTES = 1 << 30
_BATCH_MANIFEST_BYTES = 64 << 20
_BATCH_BLOBS = 4096
_KEPT_NAMES = 4
_PROBLEMS_NAMED = 5

Replace: TypeAlias = bool | Literal["newer"]


@dataclass(frozen=True)
class TransferReport:
    """What `push` or `pull` did. The lists are sorted."""

    copied_names: list[str]
    unchanged_names: list[str]
    """Names that the target had already, with the same content."""
    conflicting_names: list[str]
    """Names that have other content at the target, and were left unchanged there."""
    copied_chunks: int
    copied_blobs: int
    copied_bytes: int
    """The sizes of all files that were written, as they are stored."""

    @property
    def ok(self) -> bool:
        """Whether there are no conflicting names."""
        return not self.conflicting_names


class _Version(NamedTuple):
    """One version of a name, with all that it references."""

    snapshot: Snapshot
    needed: References

    @classmethod
    def read(cls, repository: Repository, name: str, *, whole: bool) -> "_Version":
        snapshot = repository.snapshot(name, inline=whole, verify=True)
        return cls(snapshot, references(repository.generations, snapshot.manifest, visible=True))

    @property
    def identity(self) -> str:
        return identity_of(self.snapshot.manifest, self.needed)

    @property
    def written_at_ns(self) -> int:
        """The time of the last write. Children count, since a dataset grows under the same root."""
        return max(each.saved_at_ns for each in (self.snapshot.manifest, *self.needed.children))


class _AtTarget(NamedTuple):
    """What the target has under a name. The defaults describe a value that cannot be read."""

    identity: str = "unknown"
    version: str | None = None
    written_at_ns: float = math.inf


class _Planned(NamedTuple):
    name: str
    version: str
    chunks: list[Chunk]
    manifest_bytes: int
    """0 if the target has the name already."""

    @classmethod
    def of(cls, found: _Version, *, is_there: bool = False) -> "_Planned":
        manifest = found.snapshot.manifest
        size = 0 if is_there else manifest.file_bytes
        return cls(manifest.name, manifest.version, found.needed.chunks, size)


def transfer(
    source: Repository, target: Repository, prefix: str, replace: Replace, ticket: Ticket
) -> TransferReport:
    """Copy names and blobs. `ticket` covers all names of the target."""
    target.require_writable()
    if source.backend.root == target.backend.root:
        raise ValueError(f"{source.backend.root} is both the source and the target")
    ticket.wait()
    with source.ticket() as reading:
        reading.wait()
    names, nameless = source.manifests.listing(prefix)
    if prefix and not names and not nameless:
        raise NotFoundError(f"there is no name at or below {prefix!r} in {source.backend.root}")
    run = _Transfer(source, target, replace, ticket)
    run.note_lost_names(nameless)
    run.move_names(names)
    if not prefix:
        run.move_blobs()
    return run.report()


class _Transfer:
    def __init__(
        self, source: Repository, target: Repository, replace: Replace, ticket: Ticket
    ) -> None:
        self._source, self._target, self._replace = source, target, replace
        self._ticket = ticket
        self._slower = source if source.concurrency > target.concurrency else target
        self._copied: list[str] = []
        self._unchanged: list[str] = []
        self._conflicts: list[str] = []
        self._problems: list[str] = []
        self._stale: list[str] = []  # replaced at the source meanwhile
        self._kept: dict[str, _Version] = {}
        self._chunk_sizes: list[int] = []
        self._blob_sizes: list[int] = []
        self._manifest_sizes: list[int] = []

    def report(self) -> TransferReport:
        if self._problems:
            named = "; ".join(sorted(self._problems)[:_PROBLEMS_NAMED])
            also = f", apart from {len(self._conflicts):,} that differ" if self._conflicts else ""
            raise CorruptError(
                f"damage in {self._source.backend.root} kept {len(self._problems):,} of its names "
                f"and blobs from being copied. All others were{also}. {named}"
            )
        if self._stale:
            raise ConflictError(
                f"{self._stale[0]!r} was replaced and collected {ATTEMPTS} times during the copy: "
                "run the transfer again"
            )
        return TransferReport(
            sorted(self._copied),
            sorted(self._unchanged),
            sorted(self._conflicts),
            len(self._chunk_sizes),
            len(self._blob_sizes),
            sum(self._chunk_sizes + self._blob_sizes + self._manifest_sizes),
        )

    def note_lost_names(self, paths: list[str]) -> None:
        still_there = (path for path in paths if self._source.backend.existing([path]))
        self._problems += (f"{path} has lost its name" for path in still_there)

    def move_names(self, names: list[str]) -> None:
        self._stale = names
        for _ in range(ATTEMPTS):
            if not (names := self._stale):
                return
            self._stale = []
            begin_stage("comparing", len(names), "names")
            compare = partial(self._compare, keep=len(names) <= _KEPT_NAMES)
            compared = parallel_map(compare, names, self._slower.concurrency)
            plan = [each for each in compared if each]
            chunks = {chunk for each in plan for chunk in each.chunks}
            copier = Copier(self._source.chunks, self._target.chunks, len(chunks))
            size = sum(chunk.size for chunk in chunks) + sum(each.manifest_bytes for each in plan)
            begin_stage("copying", size)
            secured: set[Chunk] = set()
            for batch in _batches(plan):
                self._target.write(None, partial(self._move_batch, copier, batch, secured))
            self._chunk_sizes += copier.moved

    def _compare(self, name: str, *, keep: bool) -> _Planned | None:
        """Return the plan for a name, or None if it is not to be copied.

        With `keep`, a manifest that the target lacks stays in memory, which saves a second read.
        """
        there = self._at_target(name)
        found = self._read(name, whole=keep and there is None)
        advance(1)
        if found is None:
            return None
        if keep and there is None:
            self._kept[name] = found
        if there is None or self._is_newer(found, there):
            return _Planned.of(found)
        if (is_same := there.identity == found.identity) or self._replace is True:
            return _Planned.of(found, is_there=is_same)
        self._conflicts.append(name)
        return None

    def _is_newer(self, found: _Version, there: _AtTarget) -> bool:
        # Equal content is copied too. If it kept its old time, an older version could replace it.
        return self._replace == "newer" and found.written_at_ns > there.written_at_ns

    def _read(self, name: str, *, whole: bool = True) -> _Version | None:
        try:
            return _Version.read(self._source, name, whole=whole)
        except NotFoundError:
            pass  # deleted since it was listed
        except ReplacedError:
            self._stale.append(name)
        except CorruptError as error:
            self._problems.append(f"{name!r}: {error}")
        return None

    def _at_target(self, name: str) -> _AtTarget | None:
        try:
            found = _Version.read(self._target, name, whole=self._target.verify)
        except NotFoundError:
            return None
        except (CorruptError, ReplacedError):
            return _AtTarget()
        return _AtTarget(found.identity, found.snapshot.manifest.version, found.written_at_ns)

    def _move_batch(
        self, copier: Copier, batch: list[_Planned], secured: set[Chunk], transaction: Transaction
    ) -> None:
        """Copy a batch of names. `secured` has the chunks that earlier batches found valid."""
        names = [each.name for each in batch if each.manifest_bytes]
        read = self._slower.parallel_map(lambda n: self._kept.pop(n, None) or self._read(n), names)
        new = [found for found in read if found]
        there = [each for each in batch if not each.manifest_bytes]
        chunks = dict.fromkeys(c for each in (*there, *map(_Planned.of, new)) for c in each.chunks)
        writer, failures = transaction.writer, dict[Chunk, Exception]()
        writer.expect(sum(chunk.size <= SMALL_FILE_BYTES for chunk in chunks))

        def move(chunk: Chunk) -> None:
            if chunk in secured:
                with suppress(MissingObjectError):  # gc() may have removed it between batches
                    return self._target.chunks.adopt(writer, chunk, checked=True)
            try:
                copier.copy(writer, chunk.digest, chunk.size)
                secured.add(chunk)
            except CorruptError as error:
                failures[chunk] = error
            return advance(chunk.size)

        self._slower.parallel_map(move, list(chunks))
        for each in there:
            if self._is_whole(each, failures):
                transaction.keep_manifest(each.name)
                self._unchanged.append(each.name)
        writer.flush()
        whole = [found for found in new if self._is_whole(_Planned.of(found), failures)]
        self._slower.parallel_map(partial(self._deliver, transaction), whole)

    def _is_whole(self, each: _Planned, failures: dict[Chunk, Exception]) -> bool:
        error = next((failures[chunk] for chunk in each.chunks if chunk in failures), None)
        if error is None:
            return True
        if self._source.manifests.is_at(each.name, each.version):
            self._problems.append(f"{each.name!r}: {error}")
        else:
            self._stale.append(each.name)
        return False

    def _deliver(self, transaction: Transaction, found: _Version) -> None:
        name, there = found.snapshot.name, None
        transaction.ticket = self._ticket
        condition: dict[str, Any] = {"overwrite": self._replace is True}
        while True:
            try:
                size = deliver(self._target, transaction, *found, **condition)
                if self._ticket.is_superseded(name):
                    raise ConflictError
            except ConflictError:  # the name is taken, or has been written since the last look
                before, there = there, self._at_target(name)
                if there and there != before and self._is_newer(found, there):
                    condition = {"overwrite": True, "if_version": there.version}
                    continue
                is_same = there is not None and there.identity == found.identity
                (self._unchanged if is_same else self._conflicts).append(name)
            else:
                self._manifest_sizes.append(size)
                is_same = there is not None and there.identity == found.identity
                (self._unchanged if is_same else self._copied).append(name)
            return advance(found.snapshot.manifest.file_bytes)

    def move_blobs(self) -> None:
        blobs = list({each[0].digest: each for each in self._source.blobs.with_sizes()}.values())
        if not blobs:
            return
        copier = Copier(self._source.blobs, self._target.blobs, len(blobs))
        begin_stage("copying blobs", sum(size for _, size in blobs))

        def move(writer: Writer, number: int) -> None:
            at, size = blobs[number]
            try:
                copier.copy(writer, at.digest, size if at.suffix == RAW else None)
            except (CorruptError, ConflictError) as error:
                if self._source.blobs.present(at.digest):  # otherwise it was deleted meanwhile
                    self._problems.append(str(error))
            advance(size)

        for start in range(0, len(blobs), _BATCH_BLOBS):
            batch = range(len(blobs))[start : start + _BATCH_BLOBS]
            with self._target.writer() as writer:
                writer.expect(sum(blobs[number][1] <= SMALL_FILE_BYTES for number in batch))
                self._slower.parallel_map(partial(move, writer), batch)
                writer.flush()
        self._blob_sizes = copier.moved


def _batches(plan: list[_Planned]) -> Iterator[list[_Planned]]:
    batch: list[_Planned] = []
    chunk_bytes = manifest_bytes = 0
    for each in plan:
        batch.append(each)
        chunk_bytes += sum(chunk.size for chunk in each.chunks)
        manifest_bytes += each.manifest_bytes
        if (
            len(batch) >= _BATCH_NAMES
            or chunk_bytes >= _BATCH_CHUNK_BYTES
            or manifest_bytes >= _BATCH_MANIFEST_BYTES
        ):
            yield batch
            batch, chunk_bytes, manifest_bytes = [], 0, 0
    if batch:
        yield batch
