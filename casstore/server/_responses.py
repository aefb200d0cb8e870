"""A streaming response that reads ahead of the socket on the store's threads."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import anyio
import numpy as np
from blake3 import blake3
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from casstore._core import AsyncRunner, Memory
from casstore.server._jobs import JobQueue
from casstore.server._protocol import DIGEST_BYTES
from casstore.server._slots import SMALL_BYTES, NeedsSlotError

_EMPTY = np.empty(0, np.uint8)
_SEND_TIMEOUT_SECONDS = 300.0  # per piece, for ASGI servers that never drop a stalled client


class Download(Response):
    """Streams the pieces that `reads` return. The reads run concurrently unless `sequential`.

    Create it on a worker thread: the constructor reads the first piece, so that a failure there
    becomes an error status. A later failure closes the connection before `Content-Length` bytes
    have been sent, which clients detect.
    """

    def __init__(
        self,
        reads: Iterable[Callable[[], Memory]],
        size: int,
        headers: Mapping[str, str],
        status: int = 200,
        *,
        has_slot: bool,
        head_only: bool = False,
        sequential: bool = False,
        append_digest: bool = False,
    ) -> None:
        if size > SMALL_BYTES and not (has_slot or head_only):
            raise NeedsSlotError
        length = size + DIGEST_BYTES if append_digest else size
        headers = {**headers, "content-length": str(length)}
        super().__init__(None, status, headers, "application/octet-stream")
        self._reads = iter(() if head_only else reads)
        self._sequential = sequential
        self._piece = next(self._reads, lambda: _EMPTY)()
        self._unread = 0 if head_only else size - self._piece.size
        self._hasher = blake3(self._piece.data) if append_digest and not head_only else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with anyio.move_on_after(_SEND_TIMEOUT_SECONDS) as self._timeout:
            await self._respond(receive, send)

    async def _respond(self, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        if not self._unread:
            await self._send_last(send)
            return
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_on_disconnect)
                await self._stream(send)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _stream(self, send: Send) -> None:
        async with JobQueue[Memory](sequential=self._sequential) as reading:
            while self._unread:
                while reading.has_room and (read := next(self._reads, None)):
                    reading.start(read)
                await self._send_piece(send)
                if not reading:
                    await self._send_piece(send)  # an empty send waits for the socket to drain
                    reading.start(next(self._reads))
                self._piece = await reading.next_result()
                self._unread -= self._piece.size
                self._timeout.deadline = anyio.current_time() + _SEND_TIMEOUT_SECONDS
                if self._hasher is not None:
                    await AsyncRunner().run(partial(self._hasher.update, self._piece.data))
        await self._send_last(send)

    async def _send_piece(self, send: Send) -> None:
        piece, self._piece = self._piece, _EMPTY
        await send({"type": "http.response.body", "body": piece.data, "more_body": True})

    async def _send_last(self, send: Send) -> None:
        await self._send_piece(send)
        digest = b"" if self._hasher is None else self._hasher.digest()
        await send({"type": "http.response.body", "body": digest})
