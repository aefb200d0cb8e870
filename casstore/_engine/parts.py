"""The parts of an open store that its pipelines work on."""

from contextlib import AbstractContextManager

from casstore._runtime.threads import io_width
from casstore._storage import locks
from casstore._storage.base import Storage, Writer
from casstore._storage.generations import Generations
from casstore._storage.manifests import Manifests
from casstore._storage.objects import Objects
from casstore.errors import ReadOnlyError


def _chunks_in(storage: Storage, **options: bool) -> Objects:
    if not storage.is_remote:
        return Objects(storage, "chunks", **options)
    from casstore._storage.bucket.chunks import CachedChunks

    return CachedChunks(storage, "chunks", **options)


class Parts:
    def __init__(
        self, storage: Storage, *, compress: bool, durable: bool, verify: bool, read_only: bool
    ) -> None:
        self.storage = storage
        self.verify = verify
        self.blobs = Objects(storage, "blobs", compress=compress, verify=verify)
        self.chunks = _chunks_in(storage, compress=compress, verify=verify)
        self.manifests = Manifests(storage)
        self.generations = Generations(storage)
        self.durable = durable
        self.read_only = read_only

    def require_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError(f"the store at {self.storage.root} was opened read-only")

    def writer(self, small_files: int = 0) -> Writer:
        self.require_writable()
        return self.storage.writer(durable=self.durable, small_files=small_files)

    def holding_off_collection(self) -> AbstractContextManager[None]:
        """From before the first look at a chunk until the manifest that lists it is in place."""
        return locks.holding_off_collection(self.storage.local)

    def io_width(self) -> int:
        """Threads for work that mostly waits for the storage."""
        return max(io_width(), self.storage.min_width)
