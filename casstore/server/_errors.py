"""Converts exceptions to HTTP error responses."""

import errno
import logging

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response

from casstore import errors
from casstore.server._protocol import ERROR, ERRORS, BadIndexError, BadRequestError

log = logging.getLogger("casstore.server")


# The first matching class decides the status.
_STATUSES: dict[type[Exception], int] = {
    errors.ReadOnlyError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.CorruptError: 500,
    errors.FormatError: 500,
    errors.CasStoreError: 400,
    BadRequestError: 400,
    BadIndexError: 400,
    ClientDisconnect: 400,
    OSError: 500,
}
EXPECTED: tuple[type[Exception], ...] = (HTTPException, *_STATUSES)


def http_error(status: int, kind: type[Exception], message: str) -> HTTPException:
    """Return an error with a specific status, which casstore's clients raise as `kind`."""
    challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
    return HTTPException(status, message, {ERROR: kind.__name__, **challenge})


def response_to(error: Exception, location: str) -> Response:
    """Convert an `EXPECTED` error to a response, removing the store's location from the text."""
    if isinstance(error, HTTPException):
        return PlainTextResponse(f"{error.detail}\n", error.status_code, error.headers)
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    message = str(error).replace(f"the store at {location}", "the store")
    message = message.replace(f" in {location}", "")
    if isinstance(error, OSError) and status == 500:
        message = f"the server's storage failed: {error.strerror}"
        status = 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 500
    if status >= 500:
        log.error("%r", error)
    kinds = (kind.__name__ for kind in type(error).__mro__ if kind.__name__ in ERRORS)
    headers = {ERROR: next(kinds, "ValueError")}
    return PlainTextResponse(f"{message}\n".encode("utf-8", "backslashreplace"), status, headers)
