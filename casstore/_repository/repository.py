"""An open store, as the core and the layers see it. `read` and `write` are the entry points."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from casstore._backends.base import Backend, Writer
from casstore._format import marker
from casstore._format.manifest import Manifest
from casstore._repository import locks
from casstore._repository.generations import Generations
from casstore._repository.manifests import ManifestFile, Manifests
from casstore._repository.objects.base import MissingObjectError, Objects, Verify
from casstore._repository.objects.chunks import Chunks, LazyLease
from casstore._repository.objects.content import Content
from casstore._repository.ordering import Ticket
from casstore._repository.pending import PendingChunks
from casstore._repository.snapshot import Snapshot, retrying
from casstore._repository.transaction import Transaction
from casstore._runtime.jobs import shielded
from casstore._runtime.locks import Lock
from casstore._runtime.memory import Memory
from casstore._runtime.operations import call_logged
from casstore._runtime.threads import cpu_concurrency, parallel_map
from casstore.errors import CorruptError, NotFoundError, ReadOnlyError

T = TypeVar("T")
R = TypeVar("R")


class Repository:
    def __init__(
        self, backend: Backend, *, compress: bool, durable: bool, verify: Verify, read_only: bool
    ) -> None:
        self.backend = backend
        self.local = backend.local
        self.durable, self.verify, self.read_only = durable, bool(verify), read_only
        self.blobs = Objects(backend, "blobs", compress=compress, verify=verify, cached=False)
        self.chunks = Chunks(backend, compress=compress, verify=verify)
        self.check = self.chunks.check
        """How reads are verified."""
        self.manifests = Manifests(backend)
        self.generations = Generations(self.manifests)
        self.location = backend.root
        self.directory = backend.directory
        """The location as a path, or None if the store's files are not on a file system."""
        self.concurrency = backend.concurrency
        """The number of threads for small requests. It is above 1 where each has a long latency."""
        self.compress = compress
        self.shares_syncs = durable and not read_only and backend.directory is not None

    @staticmethod
    def of(store: object) -> "Repository":
        """Return the repository of a `Store` or an `AsyncStore`."""
        if not isinstance(found := getattr(store, "_repository", None), Repository):
            raise TypeError(f"expected a Store or an AsyncStore, not {type(store).__name__}")
        return found

    def store_exists(self) -> bool:
        """Return whether the store still exists."""
        return self.backend.size(marker.PATH) is not None

    def parallel_map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply a function that mostly waits for the back end, on a suitable number of threads."""
        return self.backend.parallel_map(function, items)

    def lock(self, name: str) -> Lock:
        """Open one of the store's lock files on this machine, without taking the lock."""
        return self.local.lock(name)

    @property
    def local_root(self) -> str:
        """The folder with this machine's locks and temporary files. A directory uses its root."""
        return self.local.root

    # Reading

    def find(self, name: str) -> Manifest | None:
        """Return the current manifest of a name, or None if the name does not exist."""
        return self.manifests.find(name)

    def check_condition(self, name: str, overwrite: bool, if_version: str | None = None) -> None:
        """Raise `ConflictError` if a write with these options would be refused now."""
        self.manifests.check_condition(name, overwrite, if_version)

    def snapshot(self, name: str, *, inline: bool = True, verify: bool = False) -> Snapshot:
        """Return the current version of a name.

        `inline` reads the inline tensors now. `verify` checks their digest, whatever the store's
        option is.
        """
        snapshot = self.snapshot_of(self.manifests.read(name, inline=inline), verify=verify)
        if inline:
            snapshot.read_inline()
        return snapshot

    def snapshot_of(self, stored: ManifestFile, *, verify: bool = False) -> Snapshot:
        return Snapshot(self.manifests, self.chunks, stored, verify)

    def read(self, name: str, use: Callable[[Snapshot], R], *, inline: bool = True) -> R:
        """Call `use` with a snapshot of a name.

        If that version is replaced and its chunks are collected meanwhile, call it again with the
        new one.
        """
        return self.read_many([name], lambda snapshots: use(*snapshots), inline=inline)

    def read_many(
        self, names: Sequence[str], use: Callable[[list[Snapshot]], R], *, inline: bool = True
    ) -> R:
        concurrency = max(self.concurrency, cpu_concurrency()) if len(names) > 1 else 1

        def attempt() -> R:
            found = parallel_map(
                lambda name: self.snapshot(name, inline=inline), names, concurrency
            )
            try:
                return use(found)
            except CorruptError as error:
                for explained in filter(None, (snapshot.explain(error) for snapshot in found)):
                    raise explained from None
                raise

        return call_logged(
            "read", names[0] if len(names) == 1 else names, lambda: retrying(attempt)
        )

    def open_blob(self, digest: str, *, whole: bool = True) -> Content:
        try:
            return self.blobs.open(digest, whole=whole)
        except MissingObjectError:
            raise self.no_blob(digest) from None

    def read_blob_range(self, digest: str, size: int, start: int, stop: int) -> Memory:
        """Return the verified bytes from `start` to `stop` of a blob that has `size` bytes."""
        return self.blobs.read_range(digest, size, start, stop)

    def no_blob(self, digest: str) -> NotFoundError:
        return NotFoundError(f"there is no blob {digest} in {self.backend.root}")

    # Writing

    def require_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError(
                f"the store at {self.location} was opened read-only: "
                "open it without read_only=True to write"
            )

    def ticket(self, *names: str, lengthy: bool = False) -> Ticket:
        """Reserve a place in the order of writes, for a later call of `write`."""
        return Ticket(self, self.local.root, *names, lengthy=lengthy)

    def write(
        self,
        order: str | Ticket | None,
        use: Callable[[Transaction], R],
        *,
        frees_space: bool = False,
    ) -> R:
        """Call `use` with a transaction, after the earlier writes to the name or ticket in `order`.

        This takes a function, and is not a context manager, so that the work can move off the main
        thread. A signal handler there may write too, and must find no lock held. `use` must not run
        the user's code. With `frees_space`, the write works on a full disk, where `use` may be
        called twice.
        """
        if isinstance(order, str):
            with self.ticket(order) as ticket:
                return self.write(ticket, use, frees_space=frees_space)

        def attempt() -> R:
            with (
                self.writer() as writer,
                locks.blocking_gc(self.local),
                LazyLease(self.chunks, writer),
            ):
                return use(Transaction(writer, self.chunks, self.manifests, order))

        def run() -> R:
            with nullcontext() if order is None else order.turn():
                return self.local.even_if_full(attempt) if frees_space else attempt()

        # Where requests can arrive late, Ctrl-C must cancel those of every thread, including the
        # clean-up's.
        call = partial(shielded, run, from_ctrl_c=self.backend.requests_may_arrive_late)
        if order is None or not order.names:
            return call()
        return call_logged("write", order.names[0], call)

    def writer(self) -> Writer:
        """Return a writer without a transaction, for blobs, which `gc()` never removes."""
        self.require_writable()
        return self.backend.writer(durable=self.durable)

    def pending_chunks(self) -> PendingChunks:
        return PendingChunks(self.chunks, self.writer())
