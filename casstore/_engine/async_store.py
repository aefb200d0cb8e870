"""`AsyncStore`: the same engine, awaited. Each call is one hop to the store's threads."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar

import anyio

from casstore._engine import blobs
from casstore._engine.arguments import batch_of, prepare_save
from casstore._engine.background import BackgroundSave
from casstore._engine.bridge import Bridge, let_others_run
from casstore._engine.info import Info
from casstore._engine.requests import Request
from casstore._engine.store import Framework, Location, Store
from casstore._engine.streams import AsyncBlobStream, async_pieces_of, turn_for
from casstore._format.digests import parse_digest
from casstore._format.tree import Key
from casstore._runtime.process import PerProcess

if TYPE_CHECKING:
    from casstore._engine.checking import CheckReport
    from casstore._engine.collection import GcReport
    from casstore._engine.stats import Stats
    from casstore._engine.transfer.run import TransferReport

P = ParamSpec("P")
R = TypeVar("R")


class AsyncStore:
    """The methods of `Store`, awaited, on asyncio or trio.

    A cancelled write leaves the old value or the new one, and never lands on top of a later write.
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
        self._store = Store(
            location, compression=compression, durable=durable, verify=verify, read_only=read_only
        )
        self._bridge = PerProcess(Bridge)

    @property
    def sync(self) -> Store:
        """The blocking `Store` underneath."""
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

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.close()

    async def close(self) -> None:
        """Also waits for the threads of cancelled calls."""
        await self._bridge().drain()
        await self._run(self._store.close)

    aclose = close

    async def _run(self, method: Callable[P, R], *args: P.args, **options: P.kwargs) -> R:
        return await self._bridge().run(partial(method, *args, **options))

    # Blobs

    async def put(self, data: Any) -> str:
        return await self._run(self._store.put, data)

    async def put_many(self, datas: Iterable[Any]) -> list[str]:
        return await self._run(self._store.put_many, batch_of(datas))

    async def put_stream(
        self, source: Any, *, max_bytes: int | None = None, expected_digest: str | None = None
    ) -> str:
        """Also takes async iterables, and async files such as those of aiofiles and anyio."""
        bridge = self._bridge()
        upload = blobs.Upload(self._store._parts, max_bytes, expected_digest)
        async with turn_for(source):
            try:
                async with aclosing(async_pieces_of(source)) as pieces:
                    async for piece in pieces:
                        for batch in upload.gather(piece):
                            await bridge.run(partial(upload.write, batch), outlast=True)
                return await bridge.run(upload.finish, outlast=True)
            finally:
                await bridge.clean_up(upload.close)

    async def get(self, digest: str) -> bytes:
        if (data := blobs.get_if_cached(self._store._parts, parse_digest(digest))) is None:
            return await self._run(self._store.get, digest)
        await let_others_run()
        return data

    async def get_many(self, digests: Iterable[str]) -> list[bytes]:
        return await self._run(self._store.get_many, batch_of(digests))

    def stream(self, digest: str) -> AsyncIterator[bytes]:
        """For `async for`. A missing blob raises at the first step."""
        pieces = blobs.stream(self._store._parts, parse_digest(digest))
        return AsyncBlobStream(self._bridge(), pieces)

    async def has_blob(self, digest: str) -> bool:
        return await self._run(self._store.has_blob, digest)

    async def delete_blob(self, digest: str) -> None:
        # Landing late, it could remove a blob that the caller has put again.
        await self._bridge().run(partial(self._store.delete_blob, digest), outlast=True)

    async def digests(self) -> list[str]:
        return await self._run(self._store.digests)

    # Values

    async def save(
        self,
        name: str,
        value: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
    ) -> Info:
        prepared = prepare_save(name, value, meta, overwrite, if_version)
        return await self._run(self._store._save, *prepared)

    async def save_in_background(
        self,
        name: str,
        value: Any,
        *,
        meta: Any = None,
        overwrite: bool = True,
        if_version: str | None = None,
    ) -> BackgroundSave:
        """Await this for the snapshot, and its result for the save."""
        name, flattened, condition = prepare_save(name, value, meta, overwrite, if_version)
        with self._store._background().place_for(name, flattened.nbytes) as ticket:
            return await self._run(self._store._queue_save, ticket, flattened, condition)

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
    ) -> Any:
        """Once a cancelled call has returned, nothing writes to the arrays of `into` any more."""
        request = Request(device, framework, keys, slices, into, like, if_version)
        load = partial(self._store._load, [name], request)
        return (await self._bridge().run(load, outlast=request.in_place))[0]

    async def load_many(
        self, names: Iterable[str], *, device: Any = None, framework: Framework | None = None
    ) -> list[Any]:
        return await self._run(self._store._load, batch_of(names), Request(device, framework))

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
        return await self._run(self._store._load_slice, name, key, request)

    async def info(self, name: str) -> Info:
        return await self._run(self._store.info, name)

    async def names(self, prefix: str = "") -> list[str]:
        return await self._run(self._store.names, prefix)

    async def exists(self, name: str) -> bool:
        return await self._run(self._store.exists, name)

    async def copy(
        self, source: str, target: str, *, overwrite: bool = True, if_version: str | None = None
    ) -> Info:
        return await self._run(
            self._store.copy, source, target, overwrite=overwrite, if_version=if_version
        )

    async def delete(self, name: str, *, if_version: str | None = None) -> None:
        await self._run(self._store.delete, name, if_version=if_version)

    # Upkeep

    async def gc(
        self, *, dry_run: bool = False, offline: bool = False, timeout: float = 60
    ) -> "GcReport":
        return await self._run(self._store.gc, dry_run=dry_run, offline=offline, timeout=timeout)

    async def check(self) -> "CheckReport":
        return await self._run(self._store.check)

    async def stats(self) -> "Stats":
        return await self._run(self._store.stats)

    # Transfers

    async def push(
        self,
        target: "Store | AsyncStore | Location",
        prefix: str = "",
        *,
        replace: bool = False,
        progress: bool = False,
    ) -> "TransferReport":
        return await self._run(self._store.push, target, prefix, replace=replace, progress=progress)

    async def pull(
        self,
        source: "Store | AsyncStore | Location",
        prefix: str = "",
        *,
        replace: bool = False,
        progress: bool = False,
    ) -> "TransferReport":
        return await self._run(self._store.pull, source, prefix, replace=replace, progress=progress)


def blocking(store: Store | AsyncStore) -> Store:
    found = store.sync if isinstance(store, AsyncStore) else store
    if not isinstance(found, Store):
        raise TypeError(f"expected a Store or an AsyncStore, not {type(store).__name__}")
    return found
