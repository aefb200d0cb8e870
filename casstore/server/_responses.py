"""Responses whose bytes are read, ahead of the socket, on the store's threads."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import anyio
import numpy as np
from blake3 import blake3
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from casstore._core import Bridge, Memory
from casstore.server._jobs import Jobs
from casstore.server._protocol import DIGEST_BYTES
from casstore.server._transfers import SMALL_BYTES, NeedsSlotError

_NOTHING = np.empty(0, np.uint8)
_LONGEST_SEND_SECONDS = 300.0  # of one piece, under a server that drops no stalled reader itself


class Download(Response):
    """Streams the pieces that `reads` give, which run concurrently unless `in_turn` is set.

    Make it on a thread: it reads its first piece, so that a failure there gets a status.
    A later failure breaks the connection off short of the `Content-Length`, which clients notice.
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
        in_turn: bool = False,
        append_digest: bool = False,
    ) -> None:
        if size > SMALL_BYTES and not (has_slot or head_only):
            raise NeedsSlotError
        headers = {**headers, "content-length": str(size + DIGEST_BYTES * append_digest)}
        super().__init__(None, status, headers, "application/octet-stream")
        self._reads = iter(() if head_only else reads)
        self._in_turn = in_turn
        self._piece = next(self._reads, lambda: _NOTHING)()
        self._unread = 0 if head_only else size - self._piece.size
        self._hasher = blake3(self._piece.data) if append_digest and not head_only else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with anyio.move_on_after(_LONGEST_SEND_SECONDS) as self._patience:
            await self._answer(receive, send)

    async def _answer(self, receive: Receive, send: Send) -> None:
        async def stop_when_the_client_leaves() -> None:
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
                tasks.start_soon(stop_when_the_client_leaves)
                await self._stream(send)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _stream(self, send: Send) -> None:
        async with Jobs[Memory](in_turn=self._in_turn) as reading:
            while self._unread:
                while reading.has_room and (read := next(self._reads, None)):
                    reading.start(read)
                await self._send_piece(send)
                if not reading:
                    await self._send_piece(send)  # empty: returns once the socket took the last
                    reading.start(next(self._reads))
                self._piece = await reading.next_result()
                self._unread -= self._piece.size
                self._patience.deadline = anyio.current_time() + _LONGEST_SEND_SECONDS
                if self._hasher is not None:
                    await Bridge().run(partial(self._hasher.update, self._piece.data))
        await self._send_last(send)

    async def _send_piece(self, send: Send) -> None:
        piece, self._piece = self._piece, _NOTHING
        await send({"type": "http.response.body", "body": piece.data, "more_body": True})

    async def _send_last(self, send: Send) -> None:
        await self._send_piece(send)
        digest = b"" if self._hasher is None else self._hasher.digest()
        await send({"type": "http.response.body", "body": digest})
