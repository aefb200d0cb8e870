"""Compares the names of two stores, and copies them in batches: first chunks, then manifests.

It records no progress. An interrupted transfer resumes by finding the chunks that are there.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from casstore._backends.base import Writer
from casstore._format.chunks import Chunk
from casstore._format.digests import RAW
from casstore._format.names import TREE, folder_of
from casstore._repository.objects.base import SMALL_FILE_BYTES, MissingObjectError, ObjectFile
from casstore._repository.ordering import Ticket
from casstore._repository.references import References, references
from casstore._repository.repository import Repository
from casstore._repository.snapshot import ATTEMPTS, ReplacedError, Snapshot
from casstore._repository.transaction import Transaction
from casstore._repository.transfer.listings import Listing
from casstore._repository.transfer.objects import Copier
from casstore._repository.transfer.options import Options, TransferReport
from casstore._repository.transfer.versions import deliver, identity_of
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import parallel_map
from casstore.errors import ConflictError, CorruptError, NotFoundError

T = TypeVar("T")

# A batch blocks the target's gc(), and its manifests are held in memory.
BATCH_NAMES = 256
_BATCH_CHUNK_BYTES = 1 << 30
_BATCH_MANIFEST_BYTES = 64 << 20
_BATCH_BLOBS = 4096
_KEPT_NAMES = 4
_PROBLEMS_NAMED = 5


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
    def manifest_bytes(self) -> int:
        return sum(each.file_bytes for each in (self.snapshot.manifest, *self.needed.children))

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
    is_same: bool = False
    """Whether the target has the same content, if perhaps from an earlier save."""

    @classmethod
    def of(cls, found: _Version, *, is_there: bool = False, is_same: bool = False) -> "_Planned":
        manifest = found.snapshot.manifest
        size = 0 if is_there else found.manifest_bytes
        return cls(manifest.name, manifest.version, found.needed.chunks, size, is_there or is_same)


class Transfer:
    def __init__(
        self, source: Repository, target: Repository, options: Options, ticket: Ticket
    ) -> None:
        self._source, self._target, self._options = source, target, options
        self._replace = options.delete if options.replace is None else options.replace
        self._ticket = ticket
        self._slower = source if source.concurrency > target.concurrency else target
        # The manifests of the store in a bucket are compared with those of the other by a listing.
        self._near, self._far = (target, source) if target.directory else (source, target)
        self._listing = Listing(self._far.backend, "", 0)
        self._valid_at: dict[str, float] = {}  # by digest, for `Copier.is_listed`
        self._vanished: set[str] = set()  # deleted at the source meanwhile
        self._deleted_names: list[str] = []
        self._deleted_blobs: list[str] = []
        self._copied: list[str] = []
        self._unchanged: list[str] = []
        self._conflicts: list[str] = []
        self._problems: list[str] = []
        self._stale: list[str] = []  # replaced at the source meanwhile
        self._kept: dict[str, _Version] = {}
        self._chunk_sizes: list[int] = []
        self._blob_sizes: list[int] = []
        self._manifest_sizes: list[int] = []

    def _require_all_copied(self) -> None:
        if self._problems:
            named = "; ".join(sorted(self._problems)[:_PROBLEMS_NAMED])
            also = f", apart from {len(self._conflicts):,} that differ" if self._conflicts else ""
            also += ", and nothing was deleted" if self._options.delete else ""
            raise CorruptError(
                f"damage in {self._source.backend.root} kept {len(self._problems):,} of its names "
                f"and blobs from being copied. All others were{also}. {named}"
            )
        if self._stale:
            raise ConflictError(
                f"{self._stale[0]!r} was replaced and collected {ATTEMPTS} times during the copy: "
                "run the transfer again"
            )

    def report(self) -> TransferReport:
        self._require_all_copied()
        return TransferReport(
            sorted(self._copied),
            sorted(self._unchanged),
            sorted(self._conflicts),
            len(self._chunk_sizes),
            len(self._blob_sizes),
            sum(self._chunk_sizes + self._blob_sizes + self._manifest_sizes),
            sorted(self._deleted_names),
            len(self._deleted_blobs),
            self._options.dry_run,
        )

    def list_names(self) -> list[str]:
        """Return the source's names. A manifest whose name cannot be read is a problem."""
        prefix, source = self._options.prefix, self._source
        names, nameless = source.manifests.listing(prefix)
        if prefix and not names and not nameless:
            raise NotFoundError(f"there is no name at or below {prefix!r} in {source.location}")
        lost = [f"{path} has lost its name" for path in nameless if source.backend.existing([path])]
        if lost and self._options.delete:
            raise CorruptError(
                f"{source.location} cannot be listed whole, so nothing is deleted from "
                f"{self._target.location}: {lost[0]}. Run `casstore check`"
            )
        self._problems += lost
        return names

    def move_names(self, names: list[str]) -> None:
        self._stale = names
        if len(names) > _KEPT_NAMES:
            prefix = self._options.prefix
            folder = folder_of(prefix.removesuffix("/")) if prefix else TREE
            self._listing = Listing(self._far.backend, folder, len(names))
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
                if self._options.dry_run:
                    self._count_batch(copier, batch, secured)
                else:
                    self._target.write(None, partial(self._move_batch, copier, batch, secured))
            self._chunk_sizes += copier.moved

    def _compare(self, name: str, *, keep: bool) -> _Planned | None:
        """Return the plan for a name, or None if it is not to be copied.

        With `keep`, a manifest that the target lacks stays in memory, which saves a second read.
        """
        if (found := self._read_if_copied(name)) is not None:
            advance(1)
            return _Planned.of(found, is_there=True)
        there = self._at_target(name)
        found = self._read(name, whole=keep and there is None)
        advance(1)
        if found is None:
            return None
        if keep and there is None:
            self._kept[name] = found
        if there is None or self._is_newer(found, there):
            return _Planned.of(
                found, is_same=there is not None and there.identity == found.identity
            )
        if (is_same := there.identity == found.identity) or self._replace is True:
            if is_same:
                self._note_valid_chunks(found)
            return _Planned.of(found, is_there=is_same)
        self._conflicts.append(name)
        return None

    def _read_if_copied(self, name: str) -> _Version | None:
        """Return a name's version if the listing shows that both stores have the same manifest."""
        if (path := self._far.manifests.path_of(name)) not in self._listing.entries:
            return None
        try:
            found = _Version.read(self._near, name, whole=True)
        except (NotFoundError, CorruptError, ReplacedError):
            return None
        stored = found.snapshot.stored
        if found.needed.generations or not self._listing.holds(
            path, [stored.head, stored.inline or b""]
        ):
            return None
        self._note_valid_chunks(found)
        return found

    def _note_valid_chunks(self, found: _Version) -> None:
        """Record that a version's chunks were valid when the target's manifest was written."""
        if self._far is self._target and found.needed.chunks:
            written_at = self._listing.written_at(self._far.manifests.path_of(found.snapshot.name))
            for chunk in found.needed.chunks:
                earliest = self._valid_at.get(chunk.digest, math.inf)
                self._valid_at[chunk.digest] = min(earliest, written_at)

    def _is_newer(self, found: _Version, there: _AtTarget) -> bool:
        # Equal content is copied too. If it kept its old time, an older version could replace it.
        return self._replace == "newer" and found.written_at_ns > there.written_at_ns

    def _read(self, name: str, *, whole: bool = True) -> _Version | None:
        try:
            found = _Version.read(self._source, name, whole=whole)
            if self._options.if_version in (None, found.snapshot.version):
                return found
        except NotFoundError:
            self._vanished.add(name)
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

    def _count_batch(self, copier: Copier, batch: list[_Planned], counted: set[Chunk]) -> None:
        """Report what `_move_batch` would do, if the files at the target are valid."""
        failures: dict[Chunk, Exception] = {}

        def count(chunk: Chunk) -> None:
            try:
                copier.count(chunk.digest, chunk.size)
                counted.add(chunk)
            except CorruptError as error:
                failures[chunk] = error
            advance(chunk.size)

        self._slower.parallel_map(count, list({c for each in batch for c in each.chunks} - counted))
        for each in batch:
            if self._is_whole(each, failures):
                (self._unchanged if each.is_same else self._copied).append(each.name)
                self._manifest_sizes.append(each.manifest_bytes)
                advance(each.manifest_bytes)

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

        # A new manifest needs each chunk protected from gc(), which a listing cannot do.
        referenced = {chunk for found in new for chunk in found.needed.chunks}

        def move(chunk: Chunk) -> None:
            valid_at = self._valid_at.get(chunk.digest, 0)
            if chunk not in referenced and copier.is_listed(chunk.digest, chunk.size, valid_at):
                return advance(chunk.size)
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
            return advance(found.manifest_bytes)

    def move_blobs(self) -> None:
        if self._options.prefix:
            return
        listed = list({each[0].digest: each for each in self._source.blobs.with_sizes()}.values())
        if not listed:
            return
        copier = Copier(self._source.blobs, self._target.blobs, len(listed))
        begin_stage("copying blobs", sum(size for _, size in listed))

        def move(writer: Writer | None, blob: tuple[ObjectFile, int]) -> None:
            at, stored_size = blob
            size = stored_size if at.suffix == RAW else None
            try:
                if writer is None:
                    copier.count(at.digest, size)
                elif not copier.is_listed(at.digest, size):
                    copier.copy(writer, at.digest, size)
            except (CorruptError, ConflictError) as error:
                if self._source.blobs.present(at.digest):  # otherwise it was deleted meanwhile
                    self._problems.append(str(error))
            advance(stored_size)

        for batch in slices(listed, _BATCH_BLOBS):
            if self._options.dry_run:
                self._slower.parallel_map(partial(move, None), batch)
                continue
            with self._target.writer() as writer:
                writer.expect(sum(size <= SMALL_FILE_BYTES for _, size in batch))
                self._slower.parallel_map(partial(move, writer), batch)
                writer.flush()
        self._blob_sizes = copier.moved


def slices(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _batches(plan: list[_Planned]) -> Iterator[list[_Planned]]:
    batch: list[_Planned] = []
    chunk_bytes = manifest_bytes = 0
    for each in plan:
        batch.append(each)
        chunk_bytes += sum(chunk.size for chunk in each.chunks)
        manifest_bytes += each.manifest_bytes
        if (
            len(batch) >= BATCH_NAMES
            or chunk_bytes >= _BATCH_CHUNK_BYTES
            or manifest_bytes >= _BATCH_MANIFEST_BYTES
        ):
            yield batch
            batch, chunk_bytes, manifest_bytes = [], 0, 0
    if batch:
        yield batch
