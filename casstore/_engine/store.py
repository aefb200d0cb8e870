"""`Store`: the blocking face of the engine."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from casstore._engine import blobs, copying, loading, saving
from casstore._engine.arguments import batch_of, make_condition, prepare_save
from casstore._engine.background import BackgroundQueue, BackgroundSave, Ticket
from casstore._engine.flatten import Flattened
from casstore._engine.info import Info, describe
from casstore._engine.parts import Parts
from casstore._engine.pieces import pieces_of
from casstore._engine.requests import Request, check_version_argument, path_of
from casstore._engine.saving import Condition
from casstore._engine.snapshots import snapshot
from casstore._format.digests import parse_digest
from casstore._format.names import check_name, check_prefix
from casstore._format.tree import Key
from casstore._runtime.bars import showing_progress
from casstore._runtime.process import PerProcess
from casstore._storage.generations import ReplacedError
from casstore._storage.opening import open_storage, resolve_location

if TYPE_CHECKING:  # upkeep and transfers are imported on first use, for a quicker start
    from casstore._engine.async_store import AsyncStore
    from casstore._engine.checking import CheckReport
    from casstore._engine.collection import GcReport
    from casstore._engine.stats import Stats
    from casstore._engine.transfer.run import TransferReport

Location: TypeAlias = str | os.PathLike[str]
Framework: TypeAlias = Literal["numpy", "torch", "cupy", "jax"]


class Store:
    """Blobs and named values, which any number of threads and processes may share.

    `location` is a directory, or `s3://bucket/prefix` or `gs://bucket/prefix`. The store is created
    if need be, unless `read_only` is set. It pickles as its location and options.

    `compression="zstd"` compresses what this object writes; any store reads both kinds.
    `durable=False` skips the syncs, so a power cut may lose or damage what was written that way.
    `verify=False` skips hashing on reads, so damage may come back as wrong data.
    """

    def __init__(
        self,
        location: Location,
        *,
        compression: Literal["zstd"] | None = None,
        durable: bool = True,
        verify: bool = True,
        read_only: bool = False,
    ) -> None:
        if compression not in (None, "zstd"):
            raise ValueError(f"compression must be None or 'zstd', not {compression!r}")
        flags = {"durable": durable, "verify": verify, "read_only": read_only}
        for option, flag in flags.items():
            if not isinstance(flag, bool):  # None or "" must not switch a promise off
                raise TypeError(f"{option} must be True or False, not {flag!r}")
        self._options: dict[str, Any] = {"compression": compression, **flags}
        storage = open_storage(resolve_location(location), create=not read_only)
        self._parts = Parts(storage, compress=compression is not None, **flags)
        self._background = PerProcess(BackgroundQueue)

    @property
    def location(self) -> str:
        """The absolute path of the directory, or the URL of the bucket and prefix."""
        return self._parts.storage.root

    def __repr__(self) -> str:
        options = ", ".join(f"{option}={value!r}" for option, value in self._options.items())
        return f"Store({self.location!r}, {options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), (self.location,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for background saves, and raise a failure that nobody has seen.

        The store can still be used afterwards.
        """
        self._background().wait()
        self._background().raise_unseen_failure()

    # Blobs

    def put(self, data: Any) -> str:
        """Keep bytes, or any buffer, until `delete_blob`. Returns their BLAKE3 digest in hex."""
        return self.put_many([data])[0]

    def put_many(self, datas: Iterable[Any]) -> list[str]:
        """`put` for each, in order. The batch shares its syncs."""
        return blobs.put_many(self._parts, [blobs.as_data(data) for data in batch_of(datas)])

    def put_stream(
        self, source: Any, *, max_bytes: int | None = None, expected_digest: str | None = None
    ) -> str:
        """`put` from a path, a binary file or an iterable of bytes, in bounded memory.

        Stores nothing if there is more than `max_bytes` (`LimitError`), or if the digest is not
        `expected_digest` (`MismatchError`).
        """
        with closing(pieces_of(source)) as pieces:
            return blobs.put_pieces(self._parts, pieces, max_bytes, expected_digest)

    def get(self, digest: str) -> bytes:
        """The bytes of a blob, checked."""
        return blobs.get(self._parts, parse_digest(digest))

    def get_many(self, digests: Iterable[str]) -> list[bytes]:
        """`get` for each, in order."""
        return blobs.get_many(self._parts, [parse_digest(digest) for digest in batch_of(digests)])

    def stream(self, digest: str) -> Iterator[bytes]:
        """A blob in pieces. If it is damaged, `CorruptError` comes no later than its last piece."""
        if not self.has_blob(digest):
            raise blobs.not_found(self._parts, digest)
        return blobs.stream(self._parts, parse_digest(digest))

    def has_blob(self, digest: str) -> bool:
        """Whether the blob's file exists. It is not read."""
        return bool(self._parts.blobs.present(parse_digest(digest)))

    def delete_blob(self, digest: str) -> None:
        """Remove a blob. No value is affected, even one with the same bytes."""
        blobs.delete(self._parts, parse_digest(digest))

    def digests(self) -> list[str]:
        """The digests of all blobs, sorted."""
        return sorted({at.digest for at in self._parts.blobs})

    # Values

    def save(
        self,
        name: str,
        value: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
    ) -> Info:
        """Store a tree of arrays and plain data under `name`, atomically.

        `meta` is plain data that `info` gives without reading any array. `ConflictError` is raised
        if `overwrite` is false and the name exists, or if the name is not at `if_version`.
        """
        return self._save(*prepare_save(name, value, meta, overwrite, if_version))

    def save_in_background(
        self,
        name: str,
        value: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
    ) -> BackgroundSave:
        """Copy the value's arrays, and return a future while the copy is saved.

        Background saves commit in call order, and a later write to the same name waits for them.
        """
        name, flattened, condition = prepare_save(name, value, meta, overwrite, if_version)
        with self._background().place_for(name, flattened.nbytes) as ticket:
            return self._queue_save(ticket, flattened, condition)

    def load(
        self,
        name: str,
        *,
        device: Any = None,
        framework: Framework | None = None,
        keys: Iterable[Key] | None = None,
        slices: Mapping[Any, Any] | None = None,
        into: Any = None,
        like: Any = None,
        if_version: str | None = None,
    ) -> Any:
        """Read a value back, checked.

        Arrays come back as the kind that they were saved from, on the host, unless `framework` or
        `device` (such as `"cuda:0"`) says otherwise. `keys` selects subtrees, and `slices` maps
        keys to indexes. `into` is a tree whose arrays are filled in place; `like` is a template
        whose types and devices the result takes.
        """
        request = Request(device, framework, keys, slices, into, like, if_version)
        return self._load([name], request)[0]

    def load_many(
        self, names: Iterable[str], *, device: Any = None, framework: Framework | None = None
    ) -> list[Any]:
        """`load` for each, in order, with all their chunks read in parallel."""
        return self._load(batch_of(names), Request(device, framework))

    def load_slice(
        self,
        name: str,
        key: Key,
        index: Any,
        *,
        device: Any = None,
        framework: Framework | None = None,
        if_version: str | None = None,
    ) -> Any:
        """Part of one array, such as `np.s_[2:9, :64]`. Only the chunks it touches are read."""
        request = Request(device, framework, [key], {key: index}, if_version=if_version)
        return self._load_slice(name, key, request)

    def info(self, name: str) -> Info:
        """The version, metadata, and tensors' dtypes and shapes. No tensor is read."""
        while True:
            with suppress(ReplacedError):  # a dataset, rewritten and collected in mid-read
                return describe(self._parts, self._parts.manifests.head(check_name(name)))

    def names(self, prefix: str = "") -> list[str]:
        """Names, sorted. The prefix matches whole segments: `run1` does not list `run10`."""
        return self._parts.manifests.names(check_prefix(prefix))

    def exists(self, name: str) -> bool:
        """Whether the name's manifest exists. It is not read."""
        return self._parts.manifests.exists(check_name(name))

    def copy(
        self, source: str, target: str, *, overwrite: bool = True, if_version: str | None = None
    ) -> Info:
        """Give a value a second name. Its chunks are checked, and shared rather than copied.

        The conditions are on `target`, as for `save`.
        """
        condition = make_condition(overwrite, if_version)
        self._background().wait(check_name(source), check_name(target))
        return copying.copy(self._parts, source, target, condition)

    def delete(self, name: str, *, if_version: str | None = None) -> None:
        """Remove a name. Its chunks stay on disk until `gc`."""
        self._background().wait(check_name(name))
        with self._parts.writer() as writer:
            self._parts.manifests.remove(writer, name, check_version_argument(if_version))

    # Upkeep

    def gc(
        self, *, dry_run: bool = False, offline: bool = False, timeout: float = 60
    ) -> "GcReport":
        """Remove the chunks that no name needs, and the temporary files of dead writers.

        It is safe beside readers and writers, and waits up to `timeout` seconds for running saves.
        Where locks may not span hosts, it needs `offline=True`: your word that nobody is writing.
        """
        from casstore._engine.collection import collect

        return collect(self._parts, dry_run=dry_run, offline=offline, timeout=timeout)

    def check(self) -> "CheckReport":
        """Read and hash everything, even with `verify=False`. Changes nothing."""
        from casstore._engine.checking import check

        return check(self._parts)

    def stats(self) -> "Stats":
        """Logical and stored bytes, and what dedup and compression each saved."""
        from casstore._engine.stats import measure

        return measure(self._parts)

    # Transfers

    def push(
        self,
        target: "Store | AsyncStore | Location",
        prefix: str = "",
        *,
        replace: bool = False,
        progress: bool = False,
    ) -> "TransferReport":
        """Copy all names and blobs, or the names below `prefix`, into another store.

        Only chunks that the target lacks move, as they are stored. Either store may be in use, and
        calling it again resumes. A name that differs at the target is reported and left, unless
        `replace` is set. `progress` draws bars on standard error.
        """
        return _transfer(self, _store_at(target, read_only=False), prefix, replace, progress)

    def pull(
        self,
        source: "Store | AsyncStore | Location",
        prefix: str = "",
        *,
        replace: bool = False,
        progress: bool = False,
    ) -> "TransferReport":
        """`push` from another store into this one."""
        return _transfer(_store_at(source, read_only=True), self, prefix, replace, progress)

    # The blocking halves of the methods whose arguments are resolved on the caller's thread

    def _save(self, name: str, flattened: Flattened, condition: Condition) -> Info:
        self._background().wait(name)
        return saving.save(self._parts, name, flattened, condition)

    def _queue_save(
        self, ticket: Ticket, flattened: Flattened, condition: Condition
    ) -> BackgroundSave:
        self._parts.require_writable()
        queue = self._background()
        queue.wait_for_room(ticket)
        work = partial(saving.save, self._parts, ticket.name, snapshot(flattened), condition)
        queue.submit(ticket, work)
        return ticket.future

    def _load(self, names: list[str], request: Request) -> list[Any]:
        return loading.load_many(self._parts, [check_name(name) for name in names], request)

    def _load_slice(self, name: str, key: Key, request: Request) -> Any:
        value = self._load([name], request)[0]
        for segment in path_of(key):
            value = value[segment]
        return value


def _store_at(other: "Store | AsyncStore | Location", *, read_only: bool) -> Store:
    if isinstance(other, str | os.PathLike):
        return Store(other, read_only=read_only)
    if not isinstance(store := getattr(other, "sync", other), Store):
        raise TypeError(f"expected a store or a location, not {type(other).__name__}")
    return store


def _transfer(
    source: Store, target: Store, prefix: str, replace: bool, progress: bool
) -> "TransferReport":
    from casstore._engine.transfer.run import transfer

    if not isinstance(replace, bool):  # "no" must not replace anything
        raise TypeError(f"replace must be True or False, not {replace!r}")
    for store in (source, target):
        store._background().wait()
    with showing_progress(progress):
        return transfer(source._parts, target._parts, check_prefix(prefix), replace)
