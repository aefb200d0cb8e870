"""Responses whose bytes are read, a step ahead of the socket, on the store's threads."""

from collections.abc import Generator, Iterable, Mapping
from typing import TypeAlias

import anyio
from blake3 import blake3
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from casstore._runtime.memory import Memory, as_memory
from casstore.server._jobs import Jobs

Pieces: TypeAlias = Generator[Memory, None, None]

_HOP_BYTES = 1 << 20
_HOP_PIECES = 16
_SEND_BYTES = 1 << 20


def with_digest(pieces: Iterable[Memory]) -> Pieces:
    hasher = blake3()
    for piece in pieces:
        hasher.update(piece.data)
        yield piece
    yield as_memory(hasher.digest())


class Download(Response):
    """Make it on a thread: it reads its first pieces, so that a failure there gets a status.

    A later failure breaks the connection off short of the `Content-Length`, which every client
    notices. So `pieces` must give its last piece only if all were right. None is for `HEAD`.
    """

    def __init__(
        self, pieces: Pieces | None, size: int, headers: Mapping[str, str], status: int = 200
    ) -> None:
        headers = {**headers, "content-length": str(size)}
        super().__init__(None, status, headers, "application/octet-stream")
        self._pieces = pieces
        self._unread = 0 if pieces is None else size
        self._ready = self._read()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            if self._unread:
                await self._stream(receive, send)
            else:
                await self._send_ready(send, ends=True)
        finally:
            if self._pieces is not None:
                self._pieces.close()

    def _read(self) -> list[Memory]:
        batch, size = [], 0
        for piece in self._pieces or ():
            batch.append(piece)
            if (size := size + piece.size) >= _HOP_BYTES or len(batch) == _HOP_PIECES:
                break
        self._unread -= size
        return batch

    async def _stream(self, receive: Receive, send: Send) -> None:
        async def stop_when_the_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks, Jobs[list[Memory]]() as reading:
                tasks.start_soon(stop_when_the_client_leaves)
                while self._unread:
                    reading.start(self._read)
                    await self._send_ready(send, ends=False)
                    self._ready = await reading.next_result()
                    assert self._ready, "the pieces ended early"
                await self._send_ready(send, ends=True)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _send_ready(self, send: Send, *, ends: bool) -> None:
        parts = [
            piece.data[at : at + _SEND_BYTES]
            for piece in self._ready
            for at in range(0, piece.size, _SEND_BYTES)
        ] or [memoryview(b"")]
        self._ready = []
        for number, part in enumerate(parts, 1):
            more = not ends or number < len(parts)
            await send({"type": "http.response.body", "body": part, "more_body": more})
