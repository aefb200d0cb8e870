"""`AsyncStore`: the API of `Store` for asyncio and trio. Each call runs on the store's threads."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar, Unpack, overload

import anyio

from casstore._format.digests import parse_digest
from casstore._format.names import check_name
from casstore._repository import blobs
from casstore._repository.ordering import Ticket
from casstore._repository.streams import AsyncStream, async_pieces_of, batch_of, turn_for
from casstore._runtime.jobs import AsyncRunner, let_others_run
from casstore._runtime.operations import logged
from casstore._runtime.process import PerProcess
from casstore._values import loading, saving
from casstore._values.background import BackgroundSave
from casstore._values.files import AsyncStoredFile
from casstore._values.info import Info
from casstore._values.reader import AsyncReader
from casstore._values.saving import Save
from casstore._values.tree.flattening import Flattened
from casstore._values.tree.requests import Request, make_condition
from casstore._values.uploading import FileUpload
from casstore._values.writer import AsyncWriter
from casstore.store import (
    Framework,
    Key,
    Location,
    Progress,
    Store,
    _LoadOptions,
    target_at,
    transfer_options,
)

if TYPE_CHECKING:
    from casstore._repository.gc.collector import GcReport
    from casstore._repository.reports.check import CheckReport
    from casstore._repository.reports.stats import Stats
    from casstore._repository.transfer.options import TransferReport
    from casstore._values.comparing import Diff

__all__: list[str] = []  # `AsyncStore` comes from `casstore`

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_NAMES_PER_STEP = 1000


class AsyncStore:
    """The methods of `Store` as coroutines, for asyncio or trio.

    A cancelled write leaves either the old value or the new one, and never overwrites a later
    write.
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
        self._store = Store(
            location, compression=compression, durable=durable, verify=verify, read_only=read_only
        )
        self._repository = self._store._repository
        self._runner = PerProcess(AsyncRunner)

    @property
    def sync(self) -> Store:
        """The blocking `Store` that this one uses."""
        return self._store

    @property
    def location(self) -> str:
        return self._store.location

    def __repr__(self) -> str:
        return f"Async{self._store!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._store._options), (self.location,)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._runner().drain()
            await self._run(self._store.__exit__, None, error, None)

    async def close(self) -> None:
        """Like `Store.close`, and also wait for cancelled calls to finish cleaning up."""
        await self._runner().drain()
        await self._run(self._store.close)

    aclose = close

    async def _run(self, method: Callable[P, R], *args: P.args, **options: P.kwargs) -> R:
        return await self._runner().run(partial(method, *args, **options))

    async def _write(self, ticket: Ticket, function: Callable[..., R], *args: Any) -> R:
        return await self._runner().run(partial(function, ticket, *args), on_queued=ticket.start)

    async def _feed(self, upload: blobs.Upload | FileUpload, source: Any) -> None:
        write: Callable[[Any], None] = upload.write
        async with aclosing(async_pieces_of(source, upload.READ_BYTES)) as pieces:
            async for piece in pieces:
                for batch in upload.gather(piece):
                    await self._runner().run(partial(write, batch), wait_if_cancelled=True)

    # Blobs

    @logged
    async def put(self, data: Any) -> str:
        if blobs.may_group(self._repository, data):
            start = partial(self._store._puts().start, blobs.as_data(data))
            return await self._runner().run_job(start)
        return await self._run(self._store.put, data)

    async def put_many(self, datas: Iterable[Any]) -> list[str]:
        return await self._run(self._store.put_many, batch_of(datas))

    @logged
    async def put_stream(
        self, source: Any, *, max_bytes: int | None = None, expected_digest: str | None = None
    ) -> str:
        """Like `Store.put_stream`. The source may also be an async iterable or an async file."""
        runner = self._runner()
        upload = blobs.Upload(self._repository, max_bytes, expected_digest)
        async with turn_for(source):
            try:
                await self._feed(upload, source)
                return await runner.run(upload.finish, wait_if_cancelled=True)
            finally:
                await runner.clean_up(upload.close)

    @logged
    async def get(self, digest: str) -> bytes:
        if (data := blobs.get_if_cached(self._repository, parse_digest(digest))) is None:
            return await self._run(self._store.get, digest)
        await let_others_run()
        return data

    async def get_many(self, digests: Iterable[str]) -> list[bytes]:
        return await self._run(self._store.get_many, batch_of(digests))

    def stream(self, digest: str) -> AsyncIterator[bytes]:
        """Return a blob's pieces, for `async for`. A missing blob raises at the first iteration."""
        pieces = blobs.stream(self._repository, parse_digest(digest))
        return AsyncStream(self._runner(), pieces)

    async def has_blob(self, digest: str) -> bool:
        return await self._run(self._store.has_blob, digest)

    async def delete_blob(self, digest: str) -> None:
        # Wait even if cancelled: a late delete could remove a blob that the caller has put again.
        await self._runner().run(partial(self._store.delete_blob, digest), wait_if_cancelled=True)

    async def digests(self) -> list[str]:
        return await self._run(self._store.digests)

    # Values

    @logged
    async def save(
        self,
        name: str,
        value: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
        base: str | None = None,
    ) -> Info:
        with self._repository.ticket(*saving.name_and_base(name, base)) as ticket:
            flattened, condition = Flattened.of(value, meta), make_condition(overwrite, if_version)
            return await self._save(ticket, Save(name, flattened, *condition, base, ticket))

    async def _save(self, ticket: Ticket, save: Save) -> Info:
        if saving.may_group(self._repository, save, ticket):
            start = partial(self._store._saves().start, save)
            return await self._runner().run_job(start, on_queued=ticket.start)
        alone = partial(saving.save_alone, self._repository, save)
        return await self._runner().run(alone, on_queued=ticket.start)

    @logged
    async def save_many(self, values: Mapping[str, Any], *, overwrite: bool = True) -> list[Info]:
        if not (names := saving.names_of(values)):
            return []
        with self._repository.ticket(*names) as ticket:
            save = partial(saving.save_many, saving.saves_of(values, overwrite))
            return await self._write(ticket, self._repository.write, save)

    async def save_in_background(
        self,
        name: str,
        value: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
        base: str | None = None,
    ) -> BackgroundSave:
        """Copy the value's arrays, and return a future. Await that future to wait for the save."""
        with (queue := self._store._background()).ticket(name, base) as ticket:
            flattened, condition = Flattened.of(value, meta), make_condition(overwrite, if_version)
            ticket.nbytes = flattened.nbytes
            return await self._write(ticket, queue.submit, flattened, *condition)

    def writer(
        self,
        name: str,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
        source: str | None = None,
    ) -> AsyncWriter:
        """Like `Store.writer`, for `async with`."""
        options: dict[str, Any] = {"overwrite": overwrite, "if_version": if_version}
        writer = self._store.writer(name, meta=meta, source=source, **options)
        return AsyncWriter(writer, self._runner())

    def reader(self, name: str) -> AsyncReader:
        """Like `Store.reader`, for `async with`."""
        return AsyncReader(self._repository, name, self._runner())

    @overload
    async def load(
        self,
        name: str,
        *,
        like: None = None,
        framework: Framework | None = None,
        **options: Unpack[_LoadOptions],
    ) -> Any: ...
    @overload
    async def load(
        self, name: str, *, like: T, framework: None = None, **options: Unpack[_LoadOptions]
    ) -> T: ...
    @overload
    async def load(
        self,
        name: str,
        *,
        like: object,
        framework: Framework | None,
        **options: Unpack[_LoadOptions],
    ) -> Any: ...

    @logged
    async def load(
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
        """Like `Store.load`. After a cancelled call has returned, nothing writes to `into`."""
        request = Request(
            device, framework, keys, slices, into, like, if_version, mmap, incremental, tied=tied
        )
        load = partial(loading.load_many, self._repository, [name], request)
        return (await self._runner().run(load, wait_if_cancelled=request.in_place))[0]

    @logged
    async def load_many(
        self, names: Iterable[str], *, device: Any = None, framework: Framework | None = None
    ) -> list[Any]:
        request = Request(device, framework)
        return await self._run(loading.load_many, self._repository, batch_of(names), request)

    @logged
    async def load_slice(
        self,
        name: str,
        key: Key,
        index: Any,
        *,
        device: Any = None,
        framework: Framework | None = None,
        if_version: str | None = None,
    ) -> Any:
        request = Request(device, framework, [key], {key: index}, if_version=if_version)
        [value] = await self._run(loading.load_many, self._repository, [name], request)
        return loading.part_at(value, key)

    async def info(self, name: str) -> Info:
        return await self._run(self._store.info, name)

    async def names(self, prefix: str = "") -> list[str]:
        return await self._run(self._store.names, prefix)

    def iter_names(self, prefix: str = "", *, after: str | None = None) -> AsyncIterator[str]:
        """Like `Store.iter_names`, for `async for`."""
        return AsyncStream(
            self._runner(), self._store.iter_names(prefix, after=after), _NAMES_PER_STEP
        )

    async def exists(self, name: str) -> bool:
        return await self._run(self._store.exists, name)

    @logged
    async def copy(
        self, source: str, target: str, *, overwrite: bool = True, if_version: str | None = None
    ) -> Info:
        with self._repository.ticket(check_name(source), check_name(target)) as ticket:
            condition = make_condition(overwrite, if_version)
            return await self._write(ticket, self._store._copy, *condition)

    @logged
    async def delete(
        self, name: str, *, if_version: str | None = None, recursive: bool = False
    ) -> None:
        with self._store._deletion_ticket(name, if_version, recursive) as ticket:
            await self._write(ticket, self._store._delete, name, if_version)

    async def diff(self, old: str, new: str) -> "Diff":
        return await self._run(self._store.diff, old, new)

    # Files

    @logged
    async def save_file(
        self,
        name: str,
        source: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
        max_bytes: int | None = None,
    ) -> Info:
        """Like `Store.save_file`. The source may also be an async iterable or an async file."""
        runner, condition = self._runner(), make_condition(overwrite, if_version)
        upload = FileUpload(self._repository, name, meta, condition, max_bytes)
        if upload.is_conditional:
            with self._repository.ticket(name) as ticket:
                await self._run(upload.check, ticket)
        async with turn_for(source):
            try:
                await self._feed(upload, source)
                if not upload.is_small:
                    await runner.run(upload.finish, wait_if_cancelled=True)
                    with self._repository.ticket(name) as ticket:
                        commit = partial(upload.commit, ticket)
                        return await runner.run(
                            commit, wait_if_cancelled=True, on_queued=ticket.start
                        )
            finally:
                if not upload.is_small:
                    await runner.clean_up(upload.close)
        with self._repository.ticket(name) as ticket:
            return await self._save(ticket, upload.as_save(ticket))

    def open(self, name: str, *, key: Key | None = None) -> AsyncStoredFile:
        """Like `Store.open`, for `async with`."""
        return AsyncStoredFile(self._repository, name, key, self._runner())

    # Upkeep

    async def gc(
        self,
        *,
        dry_run: bool = False,
        offline: bool = False,
        timeout: float = 60,
        progress: Progress = False,
    ) -> "GcReport":
        return await self._run(
            self._store.gc, dry_run=dry_run, offline=offline, timeout=timeout, progress=progress
        )

    async def check(self, *, progress: Progress = False) -> "CheckReport":
        return await self._run(self._store.check, progress=progress)

    async def stats(self, *, progress: Progress = False) -> "Stats":
        return await self._run(self._store.stats, progress=progress)

    async def upgrade(self) -> bool:
        return await self._run(self._store.upgrade)

    # Transfers

    @logged
    async def push(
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
        options = transfer_options(prefix, replace, delete, dry_run, if_version)
        if not isinstance(target, Store | AsyncStore):
            target = await self._run(target_at, target, options)
        with (other := target_at(target, options))._repository.ticket() as ticket:
            return await self._write(ticket, other._pull, self, options, progress)

    @logged
    async def pull(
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
        options = transfer_options(prefix, replace, delete, dry_run, if_version)
        with self._repository.ticket() as ticket:
            return await self._write(ticket, self._store._pull, source, options, progress)
