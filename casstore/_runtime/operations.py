"""Logs one debug record for each operation, with its name, bytes, time and dedup hits."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_log = logging.getLogger("casstore")
_MESSAGE = "%(operation)s %(name)r: %(bytes)d bytes in %(seconds).4f s, %(dedup_hits)d dedup hits"
_FAILURE_MESSAGE = f"{_MESSAGE}, and raised %(error)s"


class _Counts:
    """The counts of one operation. They are lists, because threads can append without a lock."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.dedup_hits: list[None] = []


_counts: ContextVar[_Counts | None] = ContextVar("operation", default=None)


def count_bytes(size: int) -> None:
    if (counts := _counts.get()) is not None:
        counts.sizes.append(size)


def count_dedup_hit() -> None:
    if (counts := _counts.get()) is not None:
        counts.dedup_hits.append(None)


def _should_log() -> bool:
    return _log.isEnabledFor(logging.DEBUG) and _counts.get() is None


@contextmanager
def _recording(operation: str, name: Any) -> Iterator[dict[str, Any]]:
    fields: dict[str, Any] = {"operation": operation, "name": name, "error": None}
    token, start = _counts.set(counts := _Counts()), time.perf_counter()
    try:
        yield fields
    except BaseException as error:
        fields["error"] = type(error).__name__
        raise
    finally:
        _counts.reset(token)
        fields["seconds"] = time.perf_counter() - start
        fields |= {"bytes": sum(counts.sizes), "dedup_hits": len(counts.dedup_hits)}
        _log.debug(_FAILURE_MESSAGE if fields["error"] else _MESSAGE, fields)


def call_logged(operation: str, name: Any, function: Callable[[], R]) -> R:
    """Call a function and log it as an operation, unless it is part of a running operation."""
    if not _should_log():
        return function()
    with _recording(operation, name):
        return function()


def logged(method: F) -> F:
    """Log each call of a store's method, blocking or async.

    The record names the call's name, digest, prefix or target argument, or the digest that it
    returns. If there is none, it names the store's location.
    """
    parameters = list(inspect.signature(method).parameters)[1:]
    wanted = ("name", "digest", "prefix", "target")
    subject = next((item for item in wanted if item in parameters), None)
    is_get = method.__name__.startswith("get")

    def recording(store: Any, args: Any, options: Any) -> Any:
        name = (dict(zip(parameters, args, strict=False)) | options).get(subject)
        return _recording(method.__name__, name or store.location)

    def record_result(result: Any, fields: dict[str, Any]) -> Any:
        if isinstance(result, str):
            fields["name"] = result
        for item in result if isinstance(result, list) else [result]:
            count_bytes(len(item) if is_get else 0)
        return result

    def blocking(store: Any, /, *args: Any, **options: Any) -> Any:
        if not _should_log():
            return method(store, *args, **options)
        with recording(store, args, options) as fields:
            return record_result(method(store, *args, **options), fields)

    async def awaited(store: Any, /, *args: Any, **options: Any) -> Any:
        if not _should_log():
            return await method(store, *args, **options)
        with recording(store, args, options) as fields:
            return record_result(await method(store, *args, **options), fields)

    wrapper = awaited if inspect.iscoroutinefunction(method) else blocking
    return cast(F, functools.wraps(method)(wrapper))
