"""Changes names: stores chunks, makes them durable, and then replaces manifests."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice

from casstore._backends.base import Check, Payload, Writer
from casstore._format.chunks import Chunk, objects_of
from casstore._format.digests import digest_of
from casstore._format.manifest import Manifest, decode_head
from casstore._format.tree import Node, Tensor
from casstore._repository import locks
from casstore._repository.committing import Dependencies, LeasedCommit
from casstore._repository.manifests import Manifests, check_version
from casstore._repository.objects.chunks import Chunks
from casstore._repository.objects.patching import Base
from casstore._repository.objects.sources import Part, Source
from casstore._repository.objects.storing import ChunkStorer
from casstore._repository.ordering import Ticket
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.cancellation import OperationCancelled, check_cancelled
from casstore._runtime.memory import Data
from casstore._runtime.operations import count_dedup_hit
from casstore._runtime.threads import parallel_map
from casstore.errors import ConflictError, CorruptError

_ROUND_NAMES = 4096  # other writers may be waiting for this round's locks
_SYNC_BOUND_BYTES = 4 << 20  # below this, a file's sync takes as long as its write


@dataclass(eq=False)
class Change:
    """A prepared change to one name. Only that name's lock is needed to apply it."""

    name: str
    make: Callable[[], None]
    condition: Check | None
    ticket: Ticket | None
    context: Context = field(default_factory=copy_context)
    """The caller's context, which shows whether the caller has been cancelled."""
    error: BaseException | None = None
    _is_made: bool = False

    def apply(self) -> None:
        """Make the change, unless a later write has superseded it."""
        check_cancelled()  # a cancelled write must not overwrite a later one
        if self.ticket is None or not self.ticket.is_superseded(self.name):
            self.make()
            self._is_made = True
        elif self.condition is not None:
            self.condition()
            raise ConflictError(
                f"{self.name!r} was changed by a later call, so this write is refused"
            )

    def record_commit(self) -> None:
        if self._is_made and self.ticket is not None:
            self.ticket.supersede_earlier(self.name, conditional=self.condition is not None)


class Transaction:
    """The argument of `Repository.write`. While it lasts, `gc()` removes no chunk that it uses."""

    CHUNK_BYTES = BUFFER_BYTES

    def __init__(
        self, writer: Writer, chunks: Chunks, manifests: Manifests, ticket: Ticket | None
    ) -> None:
        self.writer = writer
        self.manifests = manifests
        self.ticket = ticket
        self._chunks = chunks
        self._backend = chunks.backend
        self._storer = ChunkStorer(chunks, writer)

    def put(
        self,
        sources: Mapping[Tensor, Source],
        bases: Mapping[Tensor, Sequence[Chunk]] | None = None,
    ) -> list[Chunk]:
        """Store the content of each tensor, set its `chunks`, and return all of those chunks.

        `bases` maps a tensor to the chunks of an earlier version, against which it may be patched.
        """
        self.count_dedup_hits(chunks := self.store_tensors(sources, bases))
        return chunks

    def count_dedup_hits(self, chunks: Iterable[Chunk]) -> None:
        self._storer.count_dedup_hits(chunks)

    def store_tensors(
        self,
        sources: Mapping[Tensor, Source],
        bases: Mapping[Tensor, Sequence[Chunk]] | None,
        other_small_files: int = 0,
    ) -> list[Chunk]:
        """Like `put`, but leave the counting of dedup hits to the caller.

        `other_small_files` is the number of manifests that will share the flush with the chunks.
        """
        small = sum(tensor.spec.nbytes <= _SYNC_BOUND_BYTES for tensor in sources)
        self.writer.expect(other_small_files + small)
        parts: list[Part] = []
        for tensor, source in sources.items():
            earlier = _by_offset(bases.get(tensor, ())) if bases else {}
            for start in range(0, nbytes := tensor.spec.nbytes, self.CHUNK_BYTES):
                size, base = min(self.CHUNK_BYTES, nbytes - start), earlier.get(start)
                parts.append(
                    Part(source, start, size, base if base and base.size == size else None)
                )
        remaining = iter(chunks := self._storer.store(parts))
        for tensor in sources:
            tensor.chunks = list(islice(remaining, -(-tensor.spec.nbytes // self.CHUNK_BYTES)))
        return chunks

    def base(self, name: str) -> Node:
        """Return the tree to patch against, or None if it is damaged or cannot be a base."""
        try:
            found = self.manifests.read(name).manifest
            value = found.value if found.may_be_base else None
        except CorruptError:
            return None
        if isinstance(name, Base):
            self._storer.limit_patches(name, value)
        return value

    def put_bytes(self, data: bytes, width: int | None) -> Chunk:
        chunk = Chunk(digest_of(data), len(data))
        if not self._chunks.add(self.writer, chunk.digest, data, width):
            count_dedup_hit()
        return chunk

    def keep(self, chunks: Iterable[Chunk]) -> None:
        """Reference chunks that are stored already. They are verified and made durable."""
        self._backend.parallel_map(partial(self._chunks.adopt, self.writer), objects_of(chunks))

    def keep_manifest(self, name: str, tree: Manifests | None = None) -> None:
        """Make an existing manifest durable, because its writer may have died before the sync."""
        tree = tree or self.manifests
        if self.writer.syncs and (file := tree.backend.open(tree.path_of(name))) is not None:
            with file:
                self.writer.adopt(file)

    def count_missing(self, chunks: Iterable[Chunk]) -> int:
        """Return how many of these chunks, which earlier transactions stored, no longer exist."""
        return self._chunks.secure(self.writer, objects_of(chunks)).count(False)

    def flush(self) -> None:
        self.writer.flush()

    def prepare(
        self,
        name: str,
        head: bytes,
        inline: Data = b"",
        overwrite: bool = True,
        if_version: str | None = None,
        *,
        tree: Manifests | None = None,
        needs: Dependencies | None = None,
    ) -> tuple[Manifest, Change]:
        """Write a manifest to a temporary file. Flush before applying the returned change.

        `needs` is for a dataset's manifests, whose own tables do not show what they start to
        reference.
        """
        manifests, check = tree or self.manifests, None
        if not overwrite or if_version is not None:
            check = partial(manifests.check_condition, name, overwrite, if_version)
        path = manifests.path_of(name)
        manifest = decode_head(head, len(head) + len(inline), path, name)
        make: Callable[[Payload, str, Check | None], None] = self.writer.replace
        has_needs = any(needs) if needs is not None else tree is None and bool(manifest.table)
        if has_needs and (lease := self._chunks.lease_of(self.writer, look_again=True)):
            needs = needs or Dependencies(manifest.chunks)
            leased = LeasedCommit(self.writer, lease, self._chunks, manifests, manifest, needs)
            leased.secure()
            make = leased.make
        replace = partial(make, self.writer.prepare([head, inline]), path, check)
        return manifest, Change(name, replace, check, None if tree else self.ticket)

    def commit(
        self,
        name: str,
        head: bytes,
        inline: Data = b"",
        overwrite: bool = True,
        if_version: str | None = None,
        *,
        tree: Manifests | None = None,
        needs: Dependencies | None = None,
    ) -> Manifest:
        """Flush, and then atomically replace the manifest of a name, or of a child in `tree`."""
        condition = overwrite, if_version
        manifest, change = self.prepare(name, head, inline, *condition, tree=tree, needs=needs)
        self.flush()
        self.apply(change)
        return manifest

    def delete(self, name: str, if_version: str | None) -> None:
        def check() -> None:
            if if_version is not None:
                check_version(self.manifests.read(name).manifest, if_version)
            elif not self.manifests.exists(name):
                raise self.manifests.not_found(name)

        def delete() -> None:
            if condition is None:
                check()
            self.writer.delete(self.manifests.path_of(name), condition)

        condition = None if if_version is None else check
        self.apply(Change(name, delete, condition, self.ticket))

    def delete_many(self, names: Iterable[str]) -> None:
        """Delete the names that exist, with shared syncs."""

        def delete(name: str) -> None:
            if self.manifests.exists(name):
                self.writer.delete(self.manifests.path_of(name), None)

        changes = [Change(name, partial(delete, name), None, self.ticket) for name in names]
        for change in list(self.apply_many(changes, wait=True)):
            if change.error is not None:
                raise change.error

    def apply(self, change: Change) -> None:
        with locks.changing_name(self._backend.local, change.name):
            change.apply()
            change.record_commit()

    def apply_many(self, changes: list[Change], *, wait: bool) -> Iterator[Change]:
        """Apply changes in rounds that share a sync. Yield each when it is durable or has failed.

        A failure is stored in `Change.error`, except that a single change with `wait` raises it.
        Without `wait`, changes whose names are locked by other writers are not applied or yielded.
        """
        if wait and len(changes) == 1:
            self.apply(changes[0])
            yield changes[0]
            return
        while changes:
            firsts = {change.name: change for change in reversed(changes[:_ROUND_NAMES])}
            with locks.changing_names(self._backend.local, firsts, wait=wait) as locked:
                self._apply_together(taken := [firsts[name] for name in locked])
            if not taken:
                return
            yield from taken
            changes = [c for c in changes if c.name not in locked or c is not firsts[c.name]]

    def _apply_together(self, changes: list[Change]) -> None:
        def apply(change: Change) -> None:
            try:
                change.context.run(change.apply)
            except (Exception, OperationCancelled) as error:
                change.error = error

        try:
            with self.writer.together():
                parallel_map(apply, changes, self._backend.concurrency)
        except OSError as error:
            for change in changes:
                change.error = change.error or error
        else:
            for change in changes:
                change.record_commit()


def _by_offset(chunks: Sequence[Chunk]) -> dict[int, Chunk]:
    return dict(zip(accumulate((chunk.size for chunk in chunks), initial=0), chunks, strict=False))
