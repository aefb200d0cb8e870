"""`Store`: the blocking API."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from casstore._backends.opening import open_backend, resolve_location, upgrade
from casstore._engine import warn_once_if_fallback
from casstore._format.digests import parse_digest
from casstore._format.names import check_name, check_prefix
from casstore._format.tree import Key
from casstore._repository import blobs, listing
from casstore._repository.ordering import Ticket
from casstore._repository.repository import Repository
from casstore._repository.streams import batch_of, pieces_of
from casstore._repository.transaction import Transaction
from casstore._runtime.jobs import shielded
from casstore._runtime.operations import count_bytes, logged
from casstore._runtime.process import PerProcess
from casstore._runtime.progress import Progress, showing_progress
from casstore._values import loading, saving
from casstore._values.background import BackgroundQueue, BackgroundSave
from casstore._values.files import StoredFile
from casstore._values.info import Info, describe
from casstore._values.reader import Reader
from casstore._values.saving import Save
from casstore._values.tree.flattening import Flattened
from casstore._values.tree.requests import (
    Framework,
    Request,
    check_version_argument,
    make_condition,
)
from casstore._values.uploading import FileUpload
from casstore._values.writer import Writer
from casstore.errors import NotFoundError

if TYPE_CHECKING:  # these are imported on first use, for a quicker start
    from casstore._repository.gc.collector import GcReport
    from casstore._repository.reports.check import CheckReport
    from casstore._repository.reports.stats import Stats
    from casstore._repository.transfer.options import Options, TransferReport
    from casstore._values.comparing import Diff

__all__ = ["Framework", "Key", "Location", "Progress"]  # for annotations

Location: TypeAlias = str | os.PathLike[str]
T = TypeVar("T")


class _LoadOptions(TypedDict, total=False):
    """The options of `load` that do not affect the type of its result."""

    device: Any
    keys: Iterable[Key] | None
    slices: Mapping[Any, Any] | None
    into: Any
    if_version: str | None
    mmap: bool
    incremental: bool
    tied: bool


class AsyncStore(Protocol):
    """The part of `casstore.AsyncStore` that this module uses. Importing it would be a cycle."""

    @property
    def sync(self) -> "Store": ...


class Store:
    """Blobs and named values, which any number of threads and processes may share.

    `location` is a directory, `s3://bucket/prefix` or `gs://bucket/prefix`. The store is created if
    it does not exist, unless `read_only` is set. A `Store` can be pickled.

    `compression="zstd"` compresses what this object writes. Reading needs no option.
    `durable=False` skips the syncs, so a power cut may lose or damage what this object wrote. Reads
    are verified by fast checksums. `verify="digest"` verifies them by BLAKE3 instead, and
    `verify=False` does not verify them, so damage may be returned as wrong data.
    """

    def __init__(
        self,
        location: Location,
        *,
        compression: Literal["zstd"] | None = None,
        durable: bool = True,
        verify: bool | Literal["digest"] = True,
        read_only: bool = False,
    ) -> None:
        if compression not in (None, "zstd"):
            raise ValueError(f"compression must be None or 'zstd', not {compression!r}")
        flags: dict[str, Any] = {"durable": durable, "verify": verify, "read_only": read_only}
        for option, flag in flags.items():
            # A value such as None or "" must not turn a safety option off.
            if not isinstance(flag, bool) and (option, flag) != ("verify", "digest"):
                also = ", or 'digest'" if option == "verify" else ""
                raise TypeError(f"{option} must be True or False{also}, not {flag!r}")
        self._options: dict[str, Any] = {"compression": compression, **flags}
        warn_once_if_fallback()
        backend = open_backend(resolve_location(location), create=not read_only)
        self._repository = Repository(backend, compress=compression is not None, **flags)
        self._background = PerProcess(partial(BackgroundQueue, self._repository))
        self._puts = PerProcess(partial(blobs.group_of_puts, self._repository))
        self._saves = PerProcess(partial(saving.group_of_saves, self._repository))

    @property
    def location(self) -> str:
        """The absolute path of the directory, or the URL of the bucket and prefix."""
        return self._repository.backend.root

    def __repr__(self) -> str:
        options = ", ".join(f"{option}={value!r}" for option, value in self._options.items())
        return f"Store({self.location!r}, {options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), (self.location,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        else:
            self._background().wait()
            self._background().raise_unseen_failure(error)

    def close(self) -> None:
        """Wait for background saves, and raise any failure of one that no caller has retrieved.

        The store can still be used afterwards.
        """
        self._background().wait()
        self._background().raise_unseen_failure()

    # Blobs

    @logged
    def put(self, data: Any) -> str:
        """Store bytes, or any buffer, until `delete_blob`. Return their BLAKE3 digest in hex."""
        if blobs.may_group(self._repository, data):
            return self._puts().call(blobs.as_data(data))
        return self.put_many([data])[0]

    @logged
    def put_many(self, datas: Iterable[Any]) -> list[str]:
        """Store several blobs with shared syncs, and return their digests in order."""
        return blobs.put_many(self._repository, [blobs.as_data(data) for data in batch_of(datas)])

    @logged
    def put_stream(
        self, source: Any, *, max_bytes: int | None = None, expected_digest: str | None = None
    ) -> str:
        """Store a blob from a path, a binary file or an iterable of bytes, in bounded memory.

        Nothing is stored if the source has more than `max_bytes` (`LimitError`), or if its digest
        is not `expected_digest` (`MismatchError`).
        """
        with closing(pieces_of(source)) as pieces:
            return blobs.put_pieces(self._repository, pieces, max_bytes, expected_digest)

    @logged
    def get(self, digest: str) -> bytes:
        """Return the verified bytes of a blob."""
        return blobs.get(self._repository, parse_digest(digest))

    @logged
    def get_many(self, digests: Iterable[str]) -> list[bytes]:
        """Return several blobs, in order."""
        return blobs.get_many(
            self._repository, [parse_digest(digest) for digest in batch_of(digests)]
        )

    def stream(self, digest: str) -> Iterator[bytes]:
        """Yield a blob in pieces, each of which is verified first.

        A large uncompressed blob is read twice, because only its whole digest can verify it.
        """
        if not self.has_blob(digest):
            raise self._repository.no_blob(digest)
        return blobs.stream(self._repository, parse_digest(digest))

    def has_blob(self, digest: str) -> bool:
        """Return whether the blob's file exists. The file is not read."""
        return bool(self._repository.blobs.present(parse_digest(digest)))

    @logged
    def delete_blob(self, digest: str) -> None:
        """Remove a blob. No value is affected, even one with the same bytes."""
        blobs.delete(self._repository, parse_digest(digest))

    def digests(self) -> list[str]:
        """Return the digests of all blobs, sorted."""
        return sorted({at.digest for at, _ in self._repository.blobs.files()})

    # Values

    @logged
    def save(
        self,
        name: str,
        value: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
        base: str | None = None,
    ) -> Info:
        """Store a tree of arrays and plain data under `name`, atomically.

        `meta` is plain data that `info` returns without reading any array. Raises `ConflictError`
        if `overwrite` is false and the name exists, or if the name is not at `if_version`. `base`
        is the name of an earlier version: each chunk is stored as a patch against it, if that is
        smaller.
        """
        with self._repository.ticket(*saving.name_and_base(name, base)) as ticket:
            flattened, condition = Flattened.of(value, meta), make_condition(overwrite, if_version)
            return self._save(ticket, Save(name, flattened, *condition, base, ticket))

    @logged
    def save_many(self, values: Mapping[str, Any], *, overwrite: bool = True) -> list[Info]:
        """Save each value under its name, with shared syncs.

        Each name is saved atomically, but the batch is not: after an error or a crash, only some of
        the names may be saved.
        """
        if not (names := saving.names_of(values)):
            return []
        with self._repository.ticket(*names) as ticket:
            save = partial(saving.save_many, saving.saves_of(values, overwrite))
            return self._repository.write(ticket, save)

    def save_in_background(
        self,
        name: str,
        value: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
        base: str | None = None,
    ) -> BackgroundSave:
        """Copy the value's arrays, and return a future while the copy is saved.

        Background saves commit in call order, and a later write to the same name waits for them.
        """
        with self._background().ticket(name, base) as ticket:
            # The flattened value has no variable, so its views of the arrays are freed early.
            condition = make_condition(overwrite, if_version)
            return self._background().submit(ticket, Flattened.of(value, meta), *condition)

    def writer(
        self,
        name: str,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
        source: str | None = None,
    ) -> Writer:
        """Return a `Writer`, which stores a value a piece at a time and commits it atomically.

        Use it in a `with` block. It starts empty, or as a copy of the value named `source`, whose
        `meta` it keeps unless you pass another. The other options are those of `save`.
        """
        return Writer(self._repository, name, meta, make_condition(overwrite, if_version), source)

    def reader(self, name: str) -> Reader:
        """Return a `Reader`, which reads one version a piece at a time in a `with` block."""
        return Reader(self._repository, name)

    @overload
    def load(
        self,
        name: str,
        *,
        like: None = None,
        framework: Framework | None = None,
        **options: Unpack[_LoadOptions],
    ) -> Any: ...
    @overload
    def load(
        self, name: str, *, like: T, framework: None = None, **options: Unpack[_LoadOptions]
    ) -> T: ...
    @overload
    def load(
        self,
        name: str,
        *,
        like: object,
        framework: Framework | None,
        **options: Unpack[_LoadOptions],
    ) -> Any: ...

    @logged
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
        mmap: bool = False,
        incremental: bool = False,
        tied: bool = False,
    ) -> Any:
        """Load a value, and verify it.

        Arrays are returned in host memory, in the framework that they were saved from, unless
        `framework` or `device` (such as `"cuda:0"`) says otherwise. `keys` selects subtrees, and
        `slices` maps keys to indexes. `into` is a tree whose arrays are filled in place. `like` is
        a template whose types and devices the result takes. `mmap` maps the chunks instead of
        copying them. `incremental` reads only the chunks and patches that the arrays of `into`
        lack. With `tied`, arrays that shared memory when they were saved share it again.
        """
        request = Request(
            device, framework, keys, slices, into, like, if_version, mmap, incremental, tied=tied
        )
        return loading.load_many(self._repository, [name], request)[0]

    @logged
    def load_many(
        self, names: Iterable[str], *, device: Any = None, framework: Framework | None = None
    ) -> list[Any]:
        """Load several values, in order. All of their chunks are read in parallel."""
        return loading.load_many(self._repository, batch_of(names), Request(device, framework))

    @logged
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
        """Load part of one array, such as `np.s_[2:9, :64]`.

        Only the blocks it touches are read.
        """
        request = Request(device, framework, [key], {key: index}, if_version=if_version)
        return loading.part_at(loading.load_many(self._repository, [name], request)[0], key)

    def info(self, name: str) -> Info:
        """Return a value's version, metadata, dtypes and shapes, without reading any tensor."""
        repository = self._repository
        return repository.read(
            check_name(name), lambda found: describe(repository, found.manifest), inline=False
        )

    def names(self, prefix: str = "") -> list[str]:
        """Return the sorted names.

        A prefix matches whole segments: `run1` does not list `run10`.
        """
        return self._repository.manifests.listing(check_prefix(prefix))[0]

    def iter_names(self, prefix: str = "", *, after: str | None = None) -> Iterator[str]:
        """Yield the names that `names` returns, in the same order, without holding them all.

        To continue a listing, pass the last name that it gave as `after`. That name need not exist.
        """
        if not isinstance(after, str | None):
            raise TypeError(f"after must be a name or None, not {type(after).__name__}")
        return listing.iter_names(self._repository.manifests, check_prefix(prefix), after)

    def exists(self, name: str) -> bool:
        """Return whether a name exists. Its manifest is not read."""
        return self._repository.manifests.exists(check_name(name))

    @logged
    def copy(
        self, source: str, target: str, *, overwrite: bool = True, if_version: str | None = None
    ) -> Info:
        """Give a value a second name. Its chunks are verified and shared, not copied.

        `overwrite` and `if_version` apply to `target`, as in `save`.
        """
        with self._repository.ticket(check_name(source), check_name(target)) as ticket:
            return self._copy(ticket, *make_condition(overwrite, if_version))

    @logged
    def delete(self, name: str, *, if_version: str | None = None, recursive: bool = False) -> None:
        """Remove a name, and with `recursive` all names below it.

        Chunks stay on disk until `gc`.
        """
        with self._deletion_ticket(name, if_version, recursive) as ticket:
            self._delete(ticket, name, if_version)

    @logged
    def diff(self, old: str, new: str) -> "Diff":
        """Return the keys that were added, removed and changed from one value to another."""
        from casstore._values.comparing import compare

        return self._repository.read_many([check_name(old), check_name(new)], compare)

    # Files

    @logged
    def save_file(
        self,
        name: str,
        source: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
        max_bytes: int | None = None,
    ) -> Info:
        """Store a path, a binary file or an iterable of bytes under `name`, in bounded memory.

        The file is an ordinary `bytes` value, which appears atomically once the source has ended.
        Nothing is saved if the source raises, or has more than `max_bytes` (`LimitError`). The
        other options are those of `save`.
        """
        condition = make_condition(overwrite, if_version)
        with closing(FileUpload(self._repository, name, meta, condition, max_bytes)) as upload:
            if upload.is_conditional:
                with self._repository.ticket(name) as ticket:
                    upload.check(ticket)
            with closing(pieces_of(source, upload.READ_BYTES)) as pieces:
                for piece in pieces:
                    for chunk in upload.gather(piece):
                        upload.write(chunk)
            upload.finish()
            with self._repository.ticket(name) as ticket:
                if upload.is_small:
                    return self._save(ticket, upload.as_save(ticket))
                return upload.commit(ticket)

    def open(self, name: str, *, key: Key | None = None) -> StoredFile:
        """Open a file, or any `bytes` value, as a seekable binary file for reading.

        Only the blocks that a read needs are fetched, and each is verified first. `key` selects a
        file in an imported folder, as in `"tokenizer/vocab.json"`, or `bytes` inside any value.
        """
        return StoredFile(self._repository, name, key)

    # Upkeep

    @logged
    def gc(
        self,
        *,
        dry_run: bool = False,
        offline: bool = False,
        timeout: float = 60,
        progress: Progress = False,
    ) -> "GcReport":
        """Remove the chunks that no name references, and the temporary files of dead writers.

        It is safe to run beside readers and writers, and waits up to `timeout` seconds for running
        saves. Where it cannot see the writers on other hosts, it raises unless you pass
        `offline=True`, which declares that nobody is writing.
        """
        from casstore._repository.gc.collector import collect

        options = {"dry_run": dry_run, "offline": offline}
        with showing_progress(progress):
            report = shielded(partial(collect, self._repository, timeout=timeout, **options))
        count_bytes(report.freed_bytes)
        return report

    @logged
    def check(self, *, progress: Progress = False) -> "CheckReport":
        """Read and hash every file, even with `verify=False`, and report any damage.

        Nothing is changed. `progress=True` draws bars on standard error. `progress` may also be a
        function, which is called with the stage, the amount done, and the total or None. It runs on
        the store's threads, and must not write to the store.
        """
        from casstore._repository.reports.check import Checker

        with showing_progress(progress):
            return Checker(self._repository).run()

    @logged
    def stats(self, *, progress: Progress = False) -> "Stats":
        """Return the logical and stored sizes, and how much dedup and compression each saved."""
        from casstore._repository.reports.stats import measure

        with showing_progress(progress):
            return measure(self._repository)

    @logged
    def upgrade(self) -> bool:
        """Move the store to the newest format, and return whether it had an older one.

        No data is rewritten. Versions of casstore that are older than that format then refuse the
        store.
        """
        self._repository.require_writable()
        return upgrade(self._repository.backend)

    # Transfers

    @logged
    def push(
        self,
        target: "Store | AsyncStore | Location",
        prefix: str = "",
        *,
        replace: bool | Literal["newer"] | None = None,
        delete: bool = False,
        dry_run: bool = False,
        if_version: str | None = None,
        progress: Progress = False,
    ) -> "TransferReport":
        """Copy all names and blobs, or the names below `prefix`, into another store.

        Only the chunks that the target lacks are copied, in their stored encoding. Either store may
        be in use, and calling `push` again resumes an interrupted one. A name that differs at the
        target is reported and left unchanged, unless `replace` is true, or is `"newer"` and this
        store's version was saved later.

        `delete=True` makes the target a mirror: after copying, it deletes the names and blobs that
        only the target has, and `replace` defaults to true. It refuses if this store is empty or
        cannot be listed whole. `dry_run=True` changes nothing, and reports what would happen. With
        `if_version`, only the name `prefix` is copied, and only if it is at that version.
        `progress` is as in `check`.
        """
        options = transfer_options(prefix, replace, delete, dry_run, if_version)
        other = target_at(target, options)
        with other._repository.ticket() as ticket:
            return other._pull(ticket, self, options, progress)

    @logged
    def pull(
        self,
        source: "Store | AsyncStore | Location",
        prefix: str = "",
        *,
        replace: bool | Literal["newer"] | None = None,
        delete: bool = False,
        dry_run: bool = False,
        if_version: str | None = None,
        progress: Progress = False,
    ) -> "TransferReport":
        """Like `push`, but copy from another store into this one."""
        options = transfer_options(prefix, replace, delete, dry_run, if_version)
        with self._repository.ticket() as ticket:
            return self._pull(ticket, source, options, progress)

    # The parts of writes that follow the ticket. `AsyncStore` takes the ticket on its event loop.

    def _save(self, ticket: Ticket, save: Save) -> Info:
        if saving.may_group(self._repository, save, ticket):
            return self._saves().call(save, ticket.start)
        return saving.save_alone(self._repository, save)

    def _copy(self, ticket: Ticket, overwrite: bool, if_version: str | None) -> Info:
        from casstore._repository.transfer.versions import copy

        repository, (source, target) = self._repository, ticket.names
        use = partial(copy, repository, source, target, overwrite, if_version)
        return repository.write(ticket, lambda transaction: describe(repository, use(transaction)))

    def _deletion_ticket(self, name: str, if_version: str | None, recursive: bool) -> Ticket:
        check_name(name)
        if not isinstance(recursive, bool):  # "no" must not delete anything
            raise TypeError(f"recursive must be True or False, not {recursive!r}")
        if check_version_argument(if_version) is not None and recursive:
            raise ValueError("recursive=True and if_version= cannot both hold")
        return self._repository.ticket() if recursive else self._repository.ticket(name)

    def _delete(self, ticket: Ticket, name: str, if_version: str | None) -> None:
        def delete(transaction: Transaction) -> None:
            if ticket.names:
                return transaction.delete(name, if_version)
            if not (names := self.names(name)):
                raise NotFoundError(f"there is no name at or below {name!r} in {self.location}")
            return transaction.delete_many(names)

        self._repository.write(ticket, delete, frees_space=True)

    def _pull(
        self,
        ticket: Ticket,
        source: "Store | AsyncStore | Location",
        options: "Options",
        progress: Progress,
    ) -> "TransferReport":
        from casstore._repository.transfer.stores import transfer

        ends = store_at(source, read_only=True)._repository, self._repository
        with showing_progress(progress):
            report = shielded(partial(transfer, *ends, options, ticket))
        count_bytes(report.copied_bytes)
        return report


def blocking_of(store: Store | AsyncStore) -> Store:
    """Return the `Store` behind a `Store` or an `AsyncStore`.

    Raise `TypeError` for anything else.
    """
    Repository.of(store)
    return store if isinstance(store, Store) else store.sync


def store_at(other: "Store | AsyncStore | Location", *, read_only: bool) -> Store:
    if isinstance(other, str | os.PathLike):
        return Store(other, read_only=read_only)
    if not isinstance(store := getattr(other, "sync", other), Store):
        raise TypeError(f"expected a store or a location, not {type(other).__name__}")
    return store


def transfer_options(*arguments: Any) -> "Options":
    from casstore._repository.transfer.options import Options

    return Options(*arguments)


def target_at(target: "Store | AsyncStore | Location", options: "Options") -> Store:
    """Open the target of a push. A dry run does not create it, but compares with an empty store."""
    try:
        return store_at(target, read_only=options.dry_run)
    except NotFoundError:
        if not options.dry_run:
            raise
    import shutil
    import tempfile

    empty = Store(tempfile.mkdtemp(prefix="casstore-"), durable=False)
    weakref.finalize(empty, shutil.rmtree, empty.location, ignore_errors=True)
    return empty
