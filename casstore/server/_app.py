"""The routes, and who may use them."""

import hmac
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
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
from casstore.server import _errors, _tree
from casstore.server import _protocol as protocol
from casstore.server._downloads import Queries, answer_blob
from casstore.server._errors import ForbiddenError, UnauthorizedError
from casstore.server._jobs import Threads
from casstore.server._requests import Parameters, content_type, parse_flag
from casstore.server._transfers import NeedsSlotError, Slot
from casstore.server._uploads import Uploads
from casstore.store import Location

Handler = Callable[[Request], Awaitable[Response]]


def create_app(
    store: Store | AsyncStore | Location,
    *,
    token: str | None = None,
    read_only: bool = False,
    max_body_bytes: int = protocol.DEFAULT_MAX_BODY_BYTES,
    max_transfers: int = protocol.DEFAULT_MAX_TRANSFERS,
) -> Starlette:
    """An ASGI app that serves a store, given as an object or a location.

    With `token`, every route but `/health` needs `Authorization: Bearer TOKEN`. Without one,
    whoever can reach the app may use it: the app cannot know which address it is served on.
    Large uploads and downloads past `max_transfers` wait in a short line, and then get 503.
    """
    if not isinstance(read_only, bool):
        raise TypeError(f"read_only must be True or False, not {read_only!r}")
    if max_body_bytes < 0:
        raise ValueError("max_body_bytes cannot be negative")
    if not isinstance(max_transfers, int) or max_transfers < 1:
        raise ValueError(f"max_transfers must be at least 1, not {max_transfers!r}")
    token = None if token is None else protocol.check_token(token)
    if isinstance(store, AsyncStore):
        store = store.sync
    elif not isinstance(store, Store):
        store = Store(store, read_only=read_only)
    read_only = read_only or Repository.of(store).read_only
    server = _Server(store, token, read_only, max_body_bytes, max_transfers)
    return Starlette(
        routes=[
            server.route("POST", "/upload", server.uploads.receive),
            server.route("GET", "/query", server.query),
            server.route("DELETE", "/delete", server.delete),
            server.route("GET", "/info", server.info),
            server.route("GET", "/names", server.names),
            server.route("GET", "/blobs/{digest}", server.blob),
            server.route("GET", "/health", server.health, public=True),
        ]
    )


class _Endpoint:
    """Answers a request. If that takes one of the slots, it keeps it until the last byte."""

    def __init__(self, answer: Handler, slots: anyio.CapacityLimiter) -> None:
        self._answer = answer
        self._slots = slots

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Slot(self._slots, request := Request(scope, receive)):
            response = await self._answer(request)
            await response(scope, receive, send)


class _Server:
    def __init__(
        self, store: Store, token: str | None, read_only: bool, max_bytes: int, max_transfers: int
    ) -> None:
        self._slots = anyio.CapacityLimiter(max_transfers)
        self._store = store
        self._token = token
        self._read_only = read_only
        self._max_bytes = max_bytes
        self._threads = Threads()
        self._queries = Queries(store)
        self.uploads = Uploads(store, max_bytes, self._threads)

    def route(self, method: str, path: str, handler: Handler, *, public: bool = False) -> Route:
        async def answer(request: Request) -> Response:
            try:
                if not public:
                    self._admit(request, writes=method != "GET")
                response = await handler(request)
            except _errors.EXPECTED as error:
                response = _errors.response_to(error, self._store.location)
            response.raw_headers.append((b"x-content-type-options", b"nosniff"))
            return response

        endpoint = _Endpoint(answer, self._slots)
        return Route(path, endpoint, methods=[method], name=path.split("/")[1])

    def _admit(self, request: Request, *, writes: bool) -> None:
        if self._token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode(), self._token.encode())
            if not (right and scheme.lower() == "bearer"):
                raise UnauthorizedError("the bearer token is missing or wrong")
        elif writes and "origin" in request.headers:
            # Any page that is open in a browser on this machine can post to loopback.
            raise ForbiddenError("web pages cannot write to a server that has no token")
        if writes and self._read_only:
            raise ReadOnlyError("this server is read-only")

    async def query(self, request: Request) -> Response:
        if (kind := content_type(request)) == protocol.LISTING:
            top = Parameters(request, "path", "name").name(or_root=True)
            text = await self._threads.run(partial(_tree.listing, self._store, top))
            return PlainTextResponse(text, headers={"dtype": "txt", "cache-control": "no-store"})
        parameters = Parameters(request, "path", "name", "key", "range", "index", "if_version")
        # One MLFS client sends its range with no Content-Type.
        as_tensor = kind == protocol.TENSOR or bool(parameters.keys() & {"range", "index", "key"})
        answer = partial(self._queries.answer, request, parameters, as_tensor=as_tensor)
        return await self._download(request, answer)

    async def _download(self, request: Request, answer: Callable[..., Response]) -> Response:
        """Make an answer. Its size shows only then, so one that needs a slot is made again."""
        slot = Slot.of(request)
        with suppress(NeedsSlotError):
            return await self._threads.run(partial(answer, has_slot=slot.take_if_free()))
        await slot.take()
        return await self._threads.run(partial(answer, has_slot=True))

    async def delete(self, request: Request) -> Response:
        parameters = Parameters(request, "path", "name", "recursive")
        recursive = parse_flag(parameters.get("recursive", "true"), "recursive")
        delete = partial(_tree.delete, self._store, parameters.name(), recursive=recursive)
        files, folders = await self._threads.change(delete)
        return PlainTextResponse(f"{files} {folders}\n")

    async def info(self, request: Request) -> Response:
        name = Parameters(request, "path", "name").name()
        return await self._json(lambda: protocol.format_info(self._store.info(name)))

    async def names(self, request: Request) -> Response:
        prefix = Parameters(request, "prefix").get("prefix", "")
        return await self._json(lambda: json.dumps(self._store.names(prefix)))

    async def _json(self, make: Callable[[], str]) -> Response:
        text = await self._threads.run(make)
        return Response(text, headers={"cache-control": "no-store"}, media_type="application/json")

    async def blob(self, request: Request) -> Response:
        return await self._download(request, partial(answer_blob, self._store, request))

    async def health(self, request: Request) -> Response:
        there = await self._threads.run(Repository.of(self._store).is_there)
        facts = {"read_only": self._read_only, "max_body_bytes": self._max_bytes}
        status = "ok" if there else "the store is gone"
        return JSONResponse({"status": status, **facts}, 200 if there else 503)
