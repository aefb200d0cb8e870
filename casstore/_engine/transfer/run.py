"""Compares the names, and then moves them in batches: all of a batch's chunks, then its manifests.

Nothing records how far a transfer has come. The next one finds the chunks that have landed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from casstore._engine.parts import Parts
from casstore._engine.saving import SMALL_BYTES
from casstore._engine.transfer.parcels import Parcel, read_parcel
from casstore._engine.transfer.shipping import Shipper
from casstore._format.digests import RAW
from casstore._format.tree import Chunk
from casstore._runtime import task
from casstore._runtime.threads import parallel_map
from casstore._storage.base import Writer
from casstore._storage.generations import ReplacedError
from casstore.errors import ConflictError, CorruptError, NotFoundError

# The target's gc() waits for a batch, and a batch's manifests are in memory.
_BATCH_NAMES = 256
_BATCH_CHUNK_BYTES = 1 << 30
_BATCH_MANIFEST_BYTES = 64 << 20
_BATCH_BLOBS = 4096
_ATTEMPTS = 8
_PROBLEMS_NAMED = 5


@dataclass(frozen=True)
class TransferReport:
    """What `push` or `pull` did. The lists are sorted."""

    copied_names: list[str]
    unchanged_names: list[str]
    """The target had them already, with the same content."""
    conflicting_names: list[str]
    """They differ at the target, and were left as they are."""
    copied_chunks: int
    copied_blobs: int
    copied_bytes: int
    """The sizes of all files that were written, as they are stored."""

    @property
    def ok(self) -> bool:
        """Whether no name conflicts."""
        return not self.conflicting_names


class _Planned(NamedTuple):
    name: str
    version: str
    chunks: list[Chunk]
    manifest_bytes: int
    is_there: bool


def transfer(source: Parts, target: Parts, prefix: str, replace: bool) -> TransferReport:
    target.require_writable()
    if source.storage.root == target.storage.root:
        raise ValueError(f"{source.storage.root} is both the source and the target")
    names, nameless = source.manifests.listing(prefix)
    if prefix and not names and not nameless:
        raise NotFoundError(f"there is no name at or below {prefix!r} in {source.storage.root}")
    run = _Transfer(source, target, replace)
    run.note_lost_names(nameless)
    run.move_names(names)
    if not prefix:
        run.move_blobs()
    return run.report()


class _Transfer:
    def __init__(self, source: Parts, target: Parts, replace: bool) -> None:
        self._source, self._target, self._replace = source, target, replace
        self._width = max(source.io_width(), target.io_width())
        self._copied: list[str] = []
        self._unchanged: list[str] = []
        self._conflicts: list[str] = []
        self._problems: list[str] = []
        self._stale: list[str] = []  # replaced at the source meanwhile
        self._chunk_sizes: list[int] = []
        self._blob_sizes: list[int] = []
        self._manifest_sizes: list[int] = []

    def report(self) -> TransferReport:
        if self._problems:
            named = "; ".join(sorted(self._problems)[:_PROBLEMS_NAMED])
            also = f", apart from {len(self._conflicts):,} that differ" if self._conflicts else ""
            raise CorruptError(
                f"damage in {self._source.storage.root} kept {len(self._problems):,} of its names "
                f"and blobs from being copied. All others were{also}. {named}"
            )
        if self._stale:
            raise ConflictError(
                f"{self._stale[0]!r} was replaced and collected {_ATTEMPTS} times during the copy"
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
        still_there = (path for path in paths if self._source.storage.size(path) is not None)
        self._problems += (f"{path} has lost its name" for path in still_there)

    def move_names(self, names: list[str]) -> None:
        self._stale = names
        for _ in range(_ATTEMPTS):
            if not (names := self._stale):
                return
            self._stale = []
            task.begin("comparing", len(names), "names")
            width = max(self._source.storage.min_width, self._target.storage.min_width)
            plan = [each for each in parallel_map(self._compare, names, width) if each]
            chunks = {chunk for each in plan for chunk in each.chunks}
            shipper = Shipper(self._source.chunks, self._target.chunks, len(chunks))
            task.begin("copying", sum(c.size for c in chunks) + sum(p.manifest_bytes for p in plan))
            secured: set[Chunk] = set()
            for batch in _batches(plan):
                self._move_batch(shipper, batch, secured)
            self._chunk_sizes += shipper.moved

    def _compare(self, name: str) -> _Planned | None:
        parcel = self._read(name, whole=False)
        task.advance(1)
        if parcel is None:
            return None
        there = self._identity_at_target(name)
        if there not in (None, parcel.identity) and not self._replace:
            self._conflicts.append(name)
            return None
        is_there = there == parcel.identity
        size = 0 if is_there else parcel.manifest_bytes
        return _Planned(name, parcel.version, parcel.chunks, size, is_there)

    def _read(self, name: str, *, whole: bool) -> Parcel | None:
        try:
            return read_parcel(self._source, name, whole=whole)
        except NotFoundError:
            pass  # deleted since it was listed
        except ReplacedError:
            self._stale.append(name)
        except CorruptError as error:
            self._problems.append(f"{name!r}: {error}")
        return None

    def _identity_at_target(self, name: str) -> str | None:
        try:
            return read_parcel(self._target, name, whole=self._target.verify).identity
        except NotFoundError:
            return None
        except (CorruptError, ReplacedError):
            return "unknown"

    def _move_batch(self, shipper: Shipper, batch: list[_Planned], secured: set[Chunk]) -> None:
        """`secured` has the chunks that earlier batches found sound."""
        new = [each.name for each in batch if not each.is_there]
        parcels = [p for p in parallel_map(partial(self._read, whole=True), new, self._width) if p]
        there = [each for each in batch if each.is_there]
        lists = [each.chunks for each in there] + [parcel.chunks for parcel in parcels]
        chunks = dict.fromkeys(chunk for listed in lists for chunk in listed)
        small_files = sum(chunk.size <= SMALL_BYTES for chunk in chunks)
        failures: dict[Chunk, Exception] = {}
        with self._target.writer(small_files) as writer, self._target.holding_off_collection():

            def ship(chunk: Chunk) -> None:
                # Between batches, gc() may have taken it.
                if chunk in secured and shipper.adopt_if_present(writer, *chunk):
                    return
                try:
                    shipper.ship(writer, *chunk)
                except CorruptError as error:
                    failures[chunk] = error
                else:
                    secured.add(chunk)
                task.advance(chunk.size)

            parallel_map(ship, list(chunks), self._width)
            for each in there:
                if self._is_whole(each, failures):
                    self._target.manifests.adopt(writer, each.name)
                    self._unchanged.append(each.name)
            writer.flush()
            whole = [parcel for parcel in parcels if self._is_whole(parcel, failures)]
            parallel_map(partial(self._deliver, writer), whole, self._width)

    def _is_whole(self, each: _Planned | Parcel, failures: dict[Chunk, Exception]) -> bool:
        error = next((failures[chunk] for chunk in each.chunks if chunk in failures), None)
        if error is None:
            return True
        if self._source.manifests.is_at(each.name, each.version):
            self._problems.append(f"{each.name!r}: {error}")
        else:
            self._stale.append(each.name)
        return False

    def _deliver(self, writer: Writer, parcel: Parcel) -> None:
        try:
            self._manifest_sizes.append(parcel.deliver(self._target, writer, self._replace))
        except ConflictError:  # it has appeared since the comparison
            same = self._identity_at_target(parcel.name) == parcel.identity
            (self._unchanged if same else self._conflicts).append(parcel.name)
        else:
            self._copied.append(parcel.name)
        task.advance(parcel.manifest_bytes)

    def move_blobs(self) -> None:
        blobs = list(
            {at.digest: (at, size) for at, size in self._source.blobs.with_sizes()}.values()
        )
        if not blobs:
            return
        shipper = Shipper(self._source.blobs, self._target.blobs, len(blobs))
        task.begin("copying blobs", sum(size for _, size in blobs))

        def ship(writer: Writer, number: int) -> None:
            at, size = blobs[number]
            try:
                shipper.ship(writer, at.digest, size if at.suffix == RAW else None)
            except (CorruptError, ConflictError) as error:
                if self._source.blobs.present(at.digest):  # or else it was deleted meanwhile
                    self._problems.append(str(error))
            task.advance(size)

        for start in range(0, len(blobs), _BATCH_BLOBS):
            batch = range(len(blobs))[start : start + _BATCH_BLOBS]
            with self._target.writer(sum(blobs[n][1] <= SMALL_BYTES for n in batch)) as writer:
                parallel_map(partial(ship, writer), batch, self._width)
                writer.flush()
        self._blob_sizes = shipper.moved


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
