"""`/upload`. No lock that could keep anyone waiting is held until the last byte has come."""

from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from casstore._arrays.base import Traits
from casstore._arrays.sources import MemorySource
from casstore._engine import saving
from casstore._engine.info import Info
from casstore._engine.receiving import IncomingTensor
from casstore._engine.saving import Condition
from casstore._engine.store import Store
from casstore._format.dtypes import TensorSpec, plane_width
from casstore._format.tree import BYTES, Chunk, Tensor
from casstore._storage.staging import Staging
from casstore.errors import ConflictError
from casstore.server import _protocol as protocol
from casstore.server._jobs import Jobs, Threads
from casstore.server._requests import Body, Parameters, content_type, parse_flag
from casstore.server._tar import save_members


class Uploads:
    def __init__(self, store: Store, max_bytes: int, threads: Threads) -> None:
        self._store = store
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
        if not replace and spec.nbytes > saving.SMALL_BYTES:  # again at the commit
            manifests = self._store._parts.manifests
            await self._threads.run(partial(manifests.check_condition, name, False, None))
        return await self._save(name, body, kind, spec, traits, replace)

    async def _file(self, request: Request, replace: bool) -> Info | None:
        name, body = Parameters(request, "path", "name").name(), Body(request, self._max_bytes)
        try:
            return await self._save(name, body, BYTES, None, {}, replace)
        except ConflictError:
            return None  # MLFS keeps the old file and answers 200, which its clients rely on

    async def _tar(self, request: Request, replace: bool) -> Info | None:
        prefix = Parameters(request, "prefix").get("prefix", "")
        body, staging = Body(request, self._max_bytes), Staging(self._store._parts.storage.local)
        try:
            with await self._threads.run(staging.create, outlast=True) as file:
                async with aclosing(body.chunks()) as chunks:
                    async for chunk in chunks:
                        await self._threads.run(partial(file.write, [chunk.data]), outlast=True)
                await self._threads.run(file.close, outlast=True)  # NFS reports write errors here
            save = partial(save_members, self._store, file.location, prefix, overwrite=replace)
            await self._threads.change(save)
        finally:
            await self._threads.clean_up(staging.close)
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
        """Without `spec`, the body is a file of any length."""
        async with aclosing(body.chunks()) as chunks:
            if (chunk := await anext(chunks)).size < saving.CHUNK_BYTES:
                value = chunk.tobytes() if spec is None else MemorySource(kind, spec, traits, chunk)
                save = partial(self._store.save, name, value, overwrite=replace)
                return await self._threads.change(save)
            incoming = IncomingTensor(self._store._parts)
            width = None if spec is None else plane_width(spec.dtype)
            staged: list[Chunk] = []
            try:
                async with Jobs[Chunk]() as staging:
                    staging.start(partial(incoming.stage, chunk, width))
                    async for chunk in chunks:
                        while staging and not staging.has_room:
                            staged.append(await staging.next_result())
                        if chunk.size:
                            staging.start(partial(incoming.stage, chunk, width))
                    while staging:
                        staged.append(await staging.next_result())
                tensor = Tensor(kind, spec or TensorSpec("uint8", (body.size,)), traits, staged)
                commit = partial(self._commit, incoming, name, tensor, replace)
                return await self._threads.change(commit)
            finally:
                await self._threads.clean_up(incoming.close)

    def _commit(self, incoming: IncomingTensor, name: str, tensor: Tensor, replace: bool) -> Info:
        self._store._background().wait(name)
        self._store._parts.manifests.check_condition(name, replace, None)
        return incoming.commit(name, tensor, Condition(overwrite=replace))
