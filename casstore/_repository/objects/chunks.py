"""The tree of chunks. Unlike blobs, chunks can be collected, so their writers may need leases."""

import stat
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import compress

from casstore._backends import lease_files, verified_files
from casstore._backends.base import Backend, Payload, Writer
from casstore._backends.directory_writer import DirectoryWriter
from casstore._backends.lease_files import LeaseFile
from casstore._engine import engine, jobs
from casstore._engine.jobs import Folder, Status
from casstore._format import digests
from casstore._format.chunks import Chunk
from casstore._repository.leases import Lease, Lines
from casstore._repository.objects.base import ObjectFile, Objects, Verify
from casstore._repository.objects.content import Content
from casstore._runtime.memory import Data, Memory, as_memory


class LazyLease:
    """The lease of one transaction, as a context manager.

    It is taken at the first use of a chunk.
    """

    def __init__(self, chunks: "Chunks", writer: Writer) -> None:
        self._chunks, self._writer = chunks, writer
        self._lease: Lease | None = None
        self._has_looked = False
        self._taking = threading.Lock()

    def __enter__(self) -> None:
        self._chunks.leasing[self._writer] = self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        del self._chunks.leasing[self._writer]
        if self._lease is not None:
            self._lease.close(hurried=error is not None)

    def lease(self, *, look_again: bool) -> Lease | None:
        if self._lease is None and (look_again or not self._has_looked):
            with self._taking:
                if self._lease is None and self._chunks.backend.needs_leases():
                    lease = Lease(self._chunks.backend, self._chunks.known_lease_files)
                    try:
                        lease.begin()
                    except BaseException:
                        lease.close(hurried=True)
                        raise
                    self._lease = lease
                self._has_looked = True
        return self._lease


class Chunks(Objects):
    """Objects whose writers never rely on a file that a collector has announced for removal.

    A writer that needs such a chunk stores a spare: a second file under a random path.
    """

    def __init__(self, backend: Backend, *, compress: bool, verify: Verify) -> None:
        super().__init__(backend, "chunks", compress=compress, verify=verify, cached=True)
        self.leasing: dict[Writer, LazyLease] = {}
        self.known_lease_files: dict[LeaseFile, Lines] = {}

    def lease_of(self, writer: Writer, *, look_again: bool = False) -> Lease | None:
        """Return the lease of a transaction's writer, or None where locks are enough.

        `look_again` checks anew whether leases are needed, since a host without locks may have
        joined.
        """
        leasing = self.leasing.get(writer)
        return None if leasing is None else leasing.lease(look_again=look_again)

    def present(self, digest: str) -> list[ObjectFile]:
        """Return the files of a chunk. This lists its folder, so that spares are included."""
        return self._listed(digest)

    def restore(self, writer: Writer, digest: str) -> bool:
        """Copy a spare to its ordinary path, if that has no file. Return whether it has one now.

        Without leases, a spare is a file that a collector has set aside, and may remove.
        """
        if self.exists(digest):
            return True
        for at in self.present(digest):
            if (file := self.backend.open(at.path)) is not None:
                with file:
                    data = file.read(0, file.size)
                    Content(file, digest, at.suffix, None).check()
                writer.overwrite_durably([data], digests.path_of(self.tree, digest, at.suffix))
                return True
        return self.exists(digest)

    def add_file(
        self,
        writer: Writer,
        digest: str,
        size: int | None,
        make: Callable[[], tuple[Payload, str]],
        data: Data | None = None,
        listed: list[ObjectFile] | None = None,
    ) -> bool:
        if (lease := self.lease_of(writer)) is None:
            listed = super().present(digest) if listed is None else listed
            return super().add_file(writer, digest, size, make, data, listed)
        if announced := lease.announced(digest):
            is_new = not self._adopt(writer, digest, size, data, self._staying(digest, announced))[
                0
            ]
            if is_new:
                self._add_spare(writer, digest, *make())
            # Remove damaged files, because a reader would open them in place of the spare.
            for path in self._adopt(writer, digest, size, data)[1]:
                writer.retire(path)
        else:
            is_new = super().add_file(writer, digest, size, make, data, listed)
        lease.secured.add(digest)
        return is_new

    def batch_target(self, writer: Writer) -> tuple[DirectoryWriter, Folder] | None:
        """Return what the engine needs to look up and write chunks itself, or None if it may not.

        It may not under a lease, where each chunk must be claimed between its hashing and its
        lookup.
        """
        if (folder := self.backend.folder(self.tree)) is None or self.lease_of(writer):
            return None
        return (writer, folder) if isinstance(writer, DirectoryWriter) else None

    def add_raw(self, writer: Writer, datas: list[bytes]) -> list[Chunk]:
        """Store content that does not compress, such as packs of patches."""
        if not datas:
            return []
        if (target := self.batch_target(writer)) is None:
            results = [jobs.Written(chunk, None) for chunk in engine.hash(datas)]
        else:
            directory, folder = target
            writes = [jobs.Write(as_memory(data), 1, writer.staging.reserve()) for data in datas]
            results = directory.write_objects(writes, folder, compress=False, counted=False)
            paths = {}
            for job, (chunk, suffix) in zip(writes, results, strict=True):
                if suffix is not None:
                    paths[job.location] = digests.path_of(self.tree, chunk.digest, suffix)
            directory.add_written(paths)

        def add_alone(number: int) -> None:
            chunk, data = results[number].chunk, datas[number]
            self.add_file(writer, chunk.digest, chunk.size, lambda: ([data], digests.RAW), data)

        unwritten = [number for number, each in enumerate(results) if each.suffix is None]
        self.backend.parallel_map(add_alone, unwritten)
        return [each.chunk for each in results]

    def find_files(self, chunks: Collection[Chunk]) -> dict[Chunk, dict[str, Status]]:
        """Return the status of each chunk's files, by path. On a bucket, no file is reported."""
        found: dict[Chunk, dict[str, Status]] = {chunk: {} for chunk in chunks}
        if found and self.backend.folder(self.tree) is not None:
            stems = {chunk: digests.path_of(self.tree, chunk.digest) for chunk in found}
            paths = [(c, stem + end) for c, stem in stems.items() for end in digests.SUFFIXES]
            locate = self.backend.local.locate
            [statuses] = engine.require([("status", locate(path)) for _, path in paths])
            for (chunk, path), status in zip(paths, statuses, strict=True):
                if isinstance(status, Status):
                    found[chunk][path] = status
        return found

    def adopt_valid(self, writer: Writer, wanted: Mapping[Chunk, Memory | None]) -> set[Chunk]:
        """Adopt stored chunks, and return those that need no writing and no repair.

        A chunk may come with the memory that it was hashed from, which makes its check faster.
        """
        target = self.batch_target(writer) if wanted else None
        valid = set() if target is None else self._adopt_batch(*target, wanted)
        left = [chunk for chunk in wanted if chunk not in valid]
        return valid.union(
            compress(left, self.backend.parallel_map(partial(self._holds, writer), left))
        )

    def _adopt_batch(
        self, writer: DirectoryWriter, folder: Folder, wanted: Mapping[Chunk, Memory | None]
    ) -> set[Chunk]:
        """Adopt the chunks that have exactly one file, if that file is valid."""
        now, valid, unknown = time.time_ns(), set(), dict[Chunk, tuple[str, Status]]()
        for chunk, files in self.find_files(wanted).items():
            for path, status in files.items() if len(files) == 1 else ():
                if verified_files.is_verified(
                    verified_files.FileVersion.of(path, status), durable=writer.syncs
                ):
                    valid.add(chunk)
                elif self.verify and stat.S_ISREG(status.st_mode):
                    unknown[chunk] = path, status
        if unknown:
            checks = []
            for chunk, (path, _) in unknown.items():
                original = None if (memory := wanted[chunk]) is None else (memory, chunk.checksums)
                location = self.backend.local.locate(path)
                checks.append(jobs.Verify(location, chunk.digest, chunk.size, original))
            results = engine.verify(checks, may_be_cold=folder.may_be_cold)
            passed = list(compress(unknown, (isinstance(each, int) for each in results)))
            writer.adopt_checked(dict(map(unknown.__getitem__, passed)), now)
            valid.update(passed)
        return valid

    def _holds(self, writer: Writer, chunk: Chunk) -> bool:
        """Adopt a chunk, and return whether there is nothing to write or repair."""
        if (lease := self.lease_of(writer)) is None:
            found = super().present(chunk.digest)
        else:
            found = self._staying(chunk.digest, lease.announced(chunk.digest))
        is_held = self._adopt(writer, chunk.digest, chunk.size, None, found) == (True, [])
        if is_held and lease is not None:
            lease.secured.add(chunk.digest)
        return is_held

    def adopt(self, writer: Writer, chunk: Chunk, *, checked: bool = False) -> None:
        lease = self.lease_of(writer)
        if lease is None:
            self.restore(writer, chunk.digest)
        is_safe = lease is not None and not lease.announced(chunk.digest)
        super().adopt(writer, chunk, checked=checked)
        if lease is not None and is_safe:  # the commit secures the others
            lease.secured.add(chunk.digest)

    def secure(self, writer: Writer, chunks: Sequence[Chunk]) -> list[bool]:
        """Make sure that stored chunks have files that will stay. Return whether each existed."""
        if (lease := self.lease_of(writer)) is None:
            restore = partial(self.restore, writer)
            return self.backend.parallel_map(restore, [chunk.digest for chunk in chunks])
        left = [chunk for chunk in chunks if chunk.digest not in lease.secured]
        lease.claim(chunk.digest for chunk in left)
        self.backend.parallel_map(partial(self._secure, writer, lease), left)
        return [chunk.digest in lease.secured for chunk in chunks]

    def _secure(self, writer: Writer, lease: Lease, chunk: Chunk) -> None:
        announced = lease.announced(chunk.digest)
        for at in sorted(self.present(chunk.digest), key=lambda at: at.path in announced):
            if at.path in announced:
                if (file := self.backend.open(at.path)) is None:
                    continue
                with file:
                    data = file.read(0, file.size)
                    Content(file, at.digest, at.suffix, chunk.size).check()
                self._add_spare(writer, at.digest, [data], at.suffix)
            elif announced:  # another writer's spare, which may not be synced yet
                self._adopt(writer, at.digest, chunk.size, None, [at])
            lease.secured.add(chunk.digest)
            return

    def _staying(self, digest: str, announced: set[str]) -> list[ObjectFile]:
        return [at for at in self.present(digest) if at.path not in announced]

    def _add_spare(self, writer: Writer, digest: str, payload: Payload, suffix: str) -> None:
        """Store a chunk under a new random path, which no collector can have announced."""
        path = digests.spare_path_of(digest, suffix, lease_files.new_id())
        writer.overwrite_durably(payload, path)
