"""The clients, blocking and async."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, Self, TypeVar

import anyio
import httpx

from casstore import Info
from casstore._core import Bridge, PerProcess
from casstore.server import _calls as calls
from casstore.server._calls import FAILURES, Call, Query, Upload
from casstore.server._protocol import VERSION, check_token, parse_info
from casstore.store import Framework, Key

R = TypeVar("R")


def _settings(url: str, token: str | None, timeout: float | None, retries: int) -> dict[str, Any]:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.userinfo:
        raise ValueError("the URL must look like http://host:port, with no user or query")
    if retries < 0 or (timeout is not None and timeout <= 0):
        raise ValueError("timeout must be positive or None, and retries cannot be negative")
    headers = {"accept-encoding": "identity"}
    if token is not None:
        headers["authorization"] = f"Bearer {check_token(token)}"
    # A call that waits for one of this client's connections has not met a slow server.
    return {"base_url": url, "headers": headers, "timeout": httpx.Timeout(timeout, pool=None)}


class Client:
    """Talks to `casstore serve`. Threads may share it, and a forked child connects anew.

    `timeout` bounds each wait for the server, not a whole transfer. A read is tried again up to
    `retries` times, and a write only if it cannot have taken effect. `transport` is httpx's, for
    TLS settings or a Unix socket.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: float | None = 60,
        retries: int = 3,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        settings = _settings(url, token, timeout, retries)
        self._url = url
        self._retries = retries
        self._http = PerProcess(partial(httpx.Client, transport=transport, **settings))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http().close()

    def upload(self, name: str, tensor: Any, *, overwrite: bool = False) -> str:
        """Store one array, of any framework and device, under `name`. Returns its version."""
        call = Upload(name, tensor, overwrite)

        def attempt() -> httpx.Response:
            call.take_digest()
            return self._send(call, call.body())

        return self._retrying(call, attempt).headers[VERSION]

    def query(
        self,
        name: str,
        index: Any = ...,
        *,
        key: Key = (),
        device: Any = None,
        framework: Framework | None = None,
        if_version: str | None = None,
    ) -> Any:
        """Fetch an array, or a part such as `np.s_[2:9, :64]`, checked, as `Store.load_slice`."""
        call = Query(name, index, key, device, framework, if_version)

        def attempt() -> Any:
            with self._http().stream(call.method, call.url, headers=call.headers) as response:
                if response.status_code != 200:
                    response.read()
                    call.check(response)
                receiver = call.receiver(response.headers)
                for piece in response.iter_bytes():
                    for batch in receiver.gather(piece):
                        receiver.deliver(batch)
            return receiver.finish()

        return self._retrying(call, attempt)

    def info(self, name: str) -> Info:
        """Fetch a name's version, metadata, and tensors' keys, dtypes and shapes."""
        call = calls.info(name)
        return parse_info(self._retrying(call, partial(self._send, call)).json())

    def names(self, prefix: str = "") -> list[str]:
        """List the names at or below `prefix`, as `Store.names` does."""
        call = calls.names(prefix)
        return list(self._retrying(call, partial(self._send, call)).json())

    def delete(self, name: str, *, recursive: bool = False) -> None:
        """Remove a name, and with `recursive` every name below it too."""
        call = calls.delete(name, recursive)
        self._retrying(call, partial(self._send, call))

    def _send(self, call: Call, body: Any = None) -> httpx.Response:
        response = self._http().request(call.method, call.url, headers=call.headers, content=body)
        call.check(response)
        return response

    def _retrying(self, call: Call, attempt: Callable[[], R]) -> R:
        while True:
            try:
                return attempt()
            except FAILURES as failure:
                pause = call.pause_after(failure, self._retries, self._url)
            time.sleep(pause)


class AsyncClient:
    """The methods of `Client`, awaited, on asyncio or trio."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: float | None = 60,
        retries: int = 3,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        settings = _settings(url, token, timeout, retries)
        self._url = url
        self._retries = retries
        self._http = PerProcess(partial(httpx.AsyncClient, transport=transport, **settings))
        self._bridge = Bridge()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http().aclose()

    aclose = close

    async def upload(self, name: str, tensor: Any, *, overwrite: bool = False) -> str:
        call = Upload(name, tensor, overwrite)

        async def body() -> AsyncIterator[bytes]:
            pieces = call.body()
            while piece := await self._bridge.run(lambda: next(pieces, b"")):
                yield piece

        async def attempt() -> httpx.Response:
            await self._bridge.run(call.take_digest)
            return await self._send(call, body())

        return (await self._retrying(call, attempt)).headers[VERSION]

    async def query(
        self,
        name: str,
        index: Any = ...,
        *,
        key: Key = (),
        device: Any = None,
        framework: Framework | None = None,
        if_version: str | None = None,
    ) -> Any:
        call = Query(name, index, key, device, framework, if_version)

        async def attempt() -> Any:
            async with self._http().stream(call.method, call.url, headers=call.headers) as response:
                if response.status_code != 200:
                    await response.aread()
                    call.check(response)
                receiver = call.receiver(response.headers)
                async for piece in response.aiter_bytes():
                    for batch in receiver.gather(piece):
                        if receiver.is_light:
                            receiver.deliver(batch)
                        else:
                            await self._bridge.run(partial(receiver.deliver, batch))
            return receiver.finish()

        return await self._retrying(call, attempt)

    async def info(self, name: str) -> Info:
        call = calls.info(name)
        return parse_info((await self._retrying(call, partial(self._send, call))).json())

    async def names(self, prefix: str = "") -> list[str]:
        call = calls.names(prefix)
        return list((await self._retrying(call, partial(self._send, call))).json())

    async def delete(self, name: str, *, recursive: bool = False) -> None:
        call = calls.delete(name, recursive)
        await self._retrying(call, partial(self._send, call))

    async def _send(self, call: Call, body: Any = None) -> httpx.Response:
        http = self._http()
        response = await http.request(call.method, call.url, headers=call.headers, content=body)
        call.check(response)
        return response

    async def _retrying(self, call: Call, attempt: Callable[[], Awaitable[R]]) -> R:
        while True:
            try:
                return await attempt()
            except FAILURES as failure:
                pause = call.pause_after(failure, self._retries, self._url)
            await anyio.sleep(pause)
