"""The blocking and async clients. They only do the I/O for the requests in `_client_requests`."""

import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, Self, TypeVar, cast

import anyio
import httpx

from casstore import Info
from casstore._core import AsyncRunner, PerProcess
from casstore.server import _client_requests as requests
from casstore.server._client_requests import RETRYABLE_ERRORS, ClientRequest, Query, Upload
from casstore.server._protocol import check_token
from casstore.store import Framework, Key

R = TypeVar("R")


def _settings(url: str, token: str | None, timeout: float | None, retries: int) -> dict[str, Any]:
    """Validate a client's options, and return the arguments for its httpx client."""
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
    # No pool timeout: waiting for a free connection does not mean that the server is slow.
    return {"base_url": url, "headers": headers, "timeout": httpx.Timeout(timeout, pool=None)}


class Client:
    """A client for `casstore serve`. It is thread-safe, and reconnects in a forked child.

    `timeout` limits each wait for the server, not a whole transfer. A failed read is retried up to
    `retries` times. A failed write is retried only if it cannot have taken effect. Pass an httpx
    `transport` to configure TLS or to use a Unix socket.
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
        """Store one array, of any framework and device, under `name`, and return its version."""
        return self._send(Upload(name, tensor, overwrite))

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
        """Fetch and verify an array, or a slice such as `np.s_[2:9, :64]`.

        The arguments are those of `Store.load_slice`.
        """
        return self._send(Query(name, index, key, device, framework, if_version))

    def info(self, name: str) -> Info:
        """Fetch a value's version and metadata, and the key, dtype and shape of each tensor."""
        return self._send(requests.info(name))

    def names(self, prefix: str = "") -> list[str]:
        """List the names at or below `prefix`, as `Store.names` does."""
        return self._send(requests.names(prefix))

    def delete(self, name: str, *, recursive: bool = False) -> None:
        """Remove a name. With `recursive`, also remove every name below it."""
        self._send(requests.delete(name, recursive))

    def _send(self, request: ClientRequest[R]) -> R:
        while True:
            try:
                return cast(R, self._send_once(request))
            except RETRYABLE_ERRORS as failure:
                delay = request.retry_delay(failure, self._retries, self._url)
            time.sleep(delay)

    def _send_once(self, request: ClientRequest[Any]) -> Any:
        body = None
        if isinstance(request, Upload):
            request.compute_digest()
            body = request.body()
        method, url, headers = request.method, request.url, request.headers
        with self._http().stream(method, url, headers=headers, content=body) as response:
            if not isinstance(request, Query) or response.status_code != 200:
                response.read()
                return request.result(response)
            receiver = request.receiver(response.headers)
            for piece in response.iter_bytes():
                for buffer in receiver.gather(piece):
                    receiver.deliver(buffer)
        return receiver.finish()


class AsyncClient:
    """The async version of `Client`, with the same methods. It runs on asyncio and trio."""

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
        self._runner = AsyncRunner()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http().aclose()

    aclose = close

    async def upload(self, name: str, tensor: Any, *, overwrite: bool = False) -> str:
        return await self._send(Upload(name, tensor, overwrite))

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
        return await self._send(Query(name, index, key, device, framework, if_version))

    async def info(self, name: str) -> Info:
        return await self._send(requests.info(name))

    async def names(self, prefix: str = "") -> list[str]:
        return await self._send(requests.names(prefix))

    async def delete(self, name: str, *, recursive: bool = False) -> None:
        await self._send(requests.delete(name, recursive))

    async def _send(self, request: ClientRequest[R]) -> R:
        while True:
            try:
                return cast(R, await self._send_once(request))
            except RETRYABLE_ERRORS as failure:
                delay = request.retry_delay(failure, self._retries, self._url)
            await anyio.sleep(delay)

    async def _send_once(self, request: ClientRequest[Any]) -> Any:
        body = None
        if isinstance(request, Upload):
            await self._runner.run(request.compute_digest)
            body = self._body(request)
        method, url, headers = request.method, request.url, request.headers
        async with self._http().stream(method, url, headers=headers, content=body) as response:
            if not isinstance(request, Query) or response.status_code != 200:
                await response.aread()
                return request.result(response)
            receiver = request.receiver(response.headers)
            async for piece in response.aiter_bytes():
                for buffer in receiver.gather(piece):
                    if receiver.is_small:
                        receiver.deliver(buffer)
                    else:
                        await self._runner.run(partial(receiver.deliver, buffer))
        return receiver.finish()

    async def _body(self, upload: Upload) -> AsyncIterator[bytes]:
        pieces = upload.body()
        while piece := await self._runner.run(lambda: next(pieces, b"")):
            yield piece
