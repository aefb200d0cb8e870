"""The ASGI app: its routes and access control."""

import hmac
import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from casstore import AsyncStore, Store
from casstore._core import Repository
from casstore.errors import ReadOnlyError
from casstore.server import _file_tree
from casstore.server import _protocol as protocol
from casstore.server._access import Hosts
from casstore.server._downloads import Queries, blob_response
from casstore.server._errors import EXPECTED, http_error, response_to
from casstore.server._jobs import StoreThreads
from casstore.server._requests import Parameters, check_limits, content_type, parse_flag
from casstore.server._slots import NeedsSlotError, Slot
from casstore.server._uploads import Uploads
from casstore.store import Location

Handler = Callable[[Request], Awaitable[Response]]


def create_app(
    store: Store | AsyncStore | Location,
    *,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    read_only: bool = False,
    max_body_bytes: int = protocol.DEFAULT_MAX_BODY_BYTES,
    max_transfers: int = protocol.DEFAULT_MAX_TRANSFERS,
) -> Starlette:
    """Create an ASGI app that serves a store, given as an object or a location.

    With `token`, every route except `/health` requires `Authorization: Bearer TOKEN`. Without a
    token, anyone who can reach the app may use it, but a request's `Host` must be an IP address, a
    local name, or one of `allowed_hosts`.

    At most `max_transfers` large uploads and downloads run at once. Further requests wait in a
    queue, and get status 503 if the queue is full or too slow.
    """
    if not isinstance(read_only, bool):
        raise TypeError(f"read_only must be True or False, not {read_only!r}")
    if max_body_bytes < 0:
        raise ValueError(f"max_body_bytes cannot be negative, but is {max_body_bytes!r}")
    if not isinstance(max_transfers, int) or max_transfers < 1:
        raise ValueError(f"max_transfers must be at least 1, not {max_transfers!r}")
    token = None if token is None else protocol.check_token(token)
    hosts = Hosts(allowed_hosts)
    if isinstance(store, AsyncStore):
        store = store.sync
    elif not isinstance(store, Store):
        store = Store(store, read_only=read_only)
    read_only = read_only or Repository.of(store).read_only
    server = _Server(store, token, hosts, read_only, max_body_bytes, max_transfers)
    return Starlette(
        routes=[
            _route(server, "POST", "/upload", server.uploads.receive),
            _route(server, "GET", "/query", server.query),
            _route(server, "DELETE", "/delete", server.delete),
            _route(server, "GET", "/info", server.info),
            _route(server, "GET", "/names", server.names),
            _route(server, "GET", "/blobs/{digest}", server.blob),
            _route(server, "GET", "/health", server.health, public=True),
        ]
    )


def _route(
    server: "_Server", method: str, path: str, handler: Handler, public: bool = False
) -> Route:
    endpoint = _Endpoint(server, handler, public)
    return Route(path, endpoint, methods=[method], name=path.split("/")[1])


@dataclass(eq=False)
class _Endpoint:
    """One route. It is an ASGI app so that it can hold a slot until the response has been sent."""

    server: "_Server"
    handler: Handler
    public: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with Slot(self.server.slots, request):
            try:
                check_limits(request)
                self.server.authorize(request, public=self.public)
                response = await self.handler(request)
            except EXPECTED as error:
                response = response_to(error, self.server.location)
            response.raw_headers.append((b"x-content-type-options", b"nosniff"))
            await response(scope, receive, send)


class _Server:
    def __init__(
        self,
        store: Store,
        token: str | None,
        hosts: Hosts,
        read_only: bool,
        max_bytes: int,
        max_transfers: int,
    ) -> None:
        self.slots = anyio.CapacityLimiter(max_transfers)
        self.location = store.location
        self._store = store
        self._token = token
        self._hosts = hosts
        self._read_only = read_only
        self._max_bytes = max_bytes
        self._threads = StoreThreads()
        self._queries = Queries(store)
        self.uploads = Uploads(store, max_bytes, self._threads)

    def authorize(self, request: Request, *, public: bool) -> None:
        """Raise if the request lacks the token, or is one that this server refuses."""
        writes = request.method not in ("GET", "HEAD")
        if self._token is None:
            self._hosts.check(request)
            # Any web page open in a browser on this machine can send a POST to loopback.
            if writes and "origin" in request.headers:
                raise http_error(403, PermissionError, "web pages cannot write without a token")
        elif not public:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(), self._token.encode())
            if not (matches and scheme.lower() == "bearer"):
                raise http_error(401, PermissionError, "the bearer token is missing or wrong")
        if writes and self._read_only:
            raise ReadOnlyError("this server is read-only")

    async def query(self, request: Request) -> Response:
        if (kind := content_type(request)) == protocol.LISTING:
            prefix = Parameters(request, "path", "name").name(allow_root=True)
            text = await self._threads.run(partial(_file_tree.listing, self._store, prefix))
            return PlainTextResponse(text, headers={"dtype": "txt", "cache-control": "no-store"})
        parameters = Parameters(request, "path", "name", "key", "range", "index", "if_version")
        # One MLFS client sends its range with no Content-Type.
        as_tensor = kind == protocol.TENSOR or bool(parameters.keys() & {"range", "index"})
        respond = partial(self._queries.respond, request, parameters, as_tensor=as_tensor)
        return await self._download(request, respond)

    async def _download(self, request: Request, respond: Callable[..., Response]) -> Response:
        """Build a download. If it turns out to need a slot, wait for a slot and build it again."""
        slot = Slot.of(request)
        with suppress(NeedsSlotError):
            return await self._threads.run(partial(respond, has_slot=slot.take_if_free()))
        await slot.take()
        return await self._threads.run(partial(respond, has_slot=True))

    async def delete(self, request: Request) -> Response:
        parameters = Parameters(request, "path", "name", "recursive")
        recursive = parse_flag(parameters.get("recursive", "true"), "recursive")
        delete = partial(_file_tree.delete, self._store, parameters.name(), recursive=recursive)
        files, folders = await self._threads.run_write(delete)
        return PlainTextResponse(f"{files} {folders}\n")

    async def info(self, request: Request) -> Response:
        name = Parameters(request, "path", "name").name()
        return await self._json(lambda: protocol.format_info(self._store.info(name)))

    async def names(self, request: Request) -> Response:
        prefix = Parameters(request, "prefix").get("prefix", "")
        return await self._json(lambda: json.dumps(self._store.names(prefix)))

    async def _json(self, make_json: Callable[[], str]) -> Response:
        text = await self._threads.run(make_json)
        return Response(text, headers={"cache-control": "no-store"}, media_type="application/json")

    async def blob(self, request: Request) -> Response:
        return await self._download(request, partial(blob_response, self._store, request))

    async def health(self, request: Request) -> Response:
        exists = await self._threads.run(Repository.of(self._store).store_exists)
        limits = {"read_only": self._read_only, "max_body_bytes": self._max_bytes}
        status = "ok" if exists else "the store is gone"
        return JSONResponse({"status": status, **limits}, 200 if exists else 503)
