"""Handles `/upload`. An upload blocks neither writers nor gc until its whole body has arrived."""

from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from casstore import Info, Store, TensorSpec
from casstore._core import (
    Chunk,
    Flattened,
    MemorySource,
    Repository,
    Tensor,
    Traits,
    Transaction,
    save,
)
from casstore.errors import ConflictError
from casstore.server import _protocol as protocol
from casstore.server._jobs import JobQueue, StoreThreads
from casstore.server._requests import Body, Parameters, content_type, parse_flag
from casstore.server._tars import save_members


class Uploads:
    def __init__(self, store: Store, max_bytes: int, threads: StoreThreads) -> None:
        self._store, self._repository = store, Repository.of(store)
        self._max_bytes = max_bytes
        self._threads = threads

    async def receive(self, request: Request) -> Response:
        replace = parse_flag(request.headers.get(protocol.REPLACE, "false"), protocol.REPLACE)
        receivers = {protocol.TENSOR: self._tensor, protocol.TAR: self._tar}
        info = await receivers.get(content_type(request), self._file)(request, replace)
        return Response(headers=None if info is None else {protocol.VERSION: info.version})

    async def _tensor(self, request: Request, replace: bool) -> Info | None:
        parameters = Parameters(request, "path", "name", "dtype", "dims")
        name, spec = parameters.name(), protocol.parse_spec(parameters["dtype"], parameters["dims"])
        kind, traits = protocol.parse_traits(request.headers.get(protocol.TRAITS))
        body = Body(request, self._max_bytes, spec)
        if not replace and spec.nbytes > Flattened.INLINE_BYTES:
            # Fail before receiving a large body. The commit checks the condition again.
            await self._threads.run(partial(self._repository.check_condition, name, False))
        return await self._save(name, body, kind, spec, traits, replace)

    async def _file(self, request: Request, replace: bool) -> Info | None:
        name, body = Parameters(request, "path", "name").name(), Body(request, self._max_bytes)
        try:
            return await self._save(name, body, "bytes", None, {}, replace)
        except ConflictError:
            return None  # MLFS keeps the old file and returns 200, and its clients rely on that

    async def _tar(self, request: Request, replace: bool) -> Info | None:
        prefix = Parameters(request, "prefix").get("prefix", "")
        body, pending = Body(request, self._max_bytes), self._repository.pending_chunks()
        try:
            with await self._threads.run(pending.staging.create, wait_if_cancelled=True) as file:
                async with aclosing(body.chunks()) as chunks:
                    async for chunk in chunks:
                        await self._threads.run(
                            partial(file.write, [chunk.data]), wait_if_cancelled=True
                        )
                await self._threads.run(
                    file.close, wait_if_cancelled=True
                )  # NFS reports write errors here
            unpack = partial(save_members, self._store, file.location, prefix, overwrite=replace)
            await self._threads.run_write(unpack)
        finally:
            await self._threads.clean_up(pending.close)
        return None

    async def _save(
        self,
        name: str,
        body: Body,
        kind: str,
        spec: TensorSpec | None,
        traits: Traits,
        replace: bool,
    ) -> Info:
        """Store a body as one tensor. Without `spec`, store it as a file of any length."""
        async with aclosing(body.chunks()) as chunks:
            if (chunk := await anext(chunks)).size < Transaction.CHUNK_BYTES:
                value = chunk.tobytes() if spec is None else MemorySource(kind, spec, traits, chunk)
                save_small = partial(self._store.save, name, value, overwrite=replace)
                return await self._threads.run_write(save_small)
            pending = self._repository.pending_chunks()
            tensor = Tensor(kind, spec or TensorSpec("uint8", (0,)), traits)

            def commit(transaction: Transaction) -> Info:
                self._repository.check_condition(name, replace)
                pending.publish(transaction)
                return save(name, Flattened(tensor), replace, None, transaction)

            try:
                async with JobQueue[Chunk]() as spooling:
                    spooling.start(partial(pending.spool, tensor, chunk))
                    async for chunk in chunks:
                        while spooling and not spooling.has_room:
                            tensor.chunks.append(await spooling.next_result())
                        if chunk.size:
                            spooling.start(partial(pending.spool, tensor, chunk))
                    while spooling:
                        tensor.chunks.append(await spooling.next_result())
                tensor.spec = spec or TensorSpec("uint8", (body.size,))
                return await self._threads.run_write(partial(self._repository.write, name, commit))
            finally:
                await self._threads.clean_up(pending.close)
