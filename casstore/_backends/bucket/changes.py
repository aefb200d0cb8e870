"""Replaces and deletes manifests on a bucket, although any request may take effect late or twice.

Every request requires the state that it saw: one ETag, or no object at all. It is therefore
harmless once that state has passed, unless the state comes back. That can happen, because a delete
frees the path, and a push restores the same bytes. So a state that an unanswered request requires
is recorded as "awaited" in the metadata of the next object, and later changes avoid it.
"""

import errno
import time
from collections.abc import Callable
from contextlib import suppress

from casstore._backends import tombstones
from casstore._backends.base import ABSENT, ANY, Check, Fence, Guard
from casstore._backends.bucket.client import Client, Entry
from casstore._backends.bucket.conditions import Conditions
from casstore._backends.bucket.failures import RefusedError, may_still_arrive
from casstore._format import manifest
from casstore._format.digests import digest_of
from casstore._runtime.cancellation import Backoff
from casstore._runtime.memory import Data
from casstore.errors import ConflictError, CorruptError, FormatError, NotFoundError

_FALSE_REFUSALS = 10
_RACING_SECONDS = 180
_MAX_AWAITED = 64  # S3 allows 2 KB of metadata
_GUESSING_BYTES = 64 << 10  # up to this size, an upload in vain costs no more than a HEAD


class ManifestChange:
    """One change of one manifest. Its path is in `unanswered` while a request may do harm."""

    def __init__(
        self, client: Client, conditions: Conditions, path: str, unanswered: set[str]
    ) -> None:
        self._client, self._conditions = client, conditions
        self._path, self._unanswered = path, unanswered
        self._awaited: list[str] = []  # the states that this change's unanswered requests require
        self._earlier = client.unrecorded.get(path, ())  # those of earlier calls that raised
        self._refused: list[str] = []
        self._retries = client.new_retries()
        self._backoff = Backoff(0.005, 0.25)
        self._deadline = float("inf")

    # Replacing

    def replace(self, data: Data, check: Check | None, guard: Guard | None) -> None:
        if check is not None and not self._conditions.hold_on_puts():
            features = "overwrite=False, if_version=, datasets and push"
            raise self._conditions.unsupported("PUT", features)
        try:
            self._replace(data, check, guard)
        except OSError as error:
            if check is not None or error.errno != errno.ENOTSUP:
                raise
            # The service's conditions do not work. This caller needs none.
            if guard is not None:
                guard(Fence(self._path, ANY))
            self._unanswered.add(self._path)
            self._client.put(self._path, data, late := set[str]())
            if not (late or self._awaited):
                self._unanswered.discard(self._path)

    def _replace(self, data: Data, check: Check | None, guard: Guard | None) -> None:
        is_guess = check is None and guard is None and len(data) <= _GUESSING_BYTES
        current, guarded = None if is_guess else self._client.head(self._path), None
        while True:
            try:
                if check is not None:
                    check()
            except ConflictError:
                # An earlier try may have arrived just now, and be the cause.
                current, is_stored = self._look_for(data) if self._awaited else (None, False)
                if not is_stored:
                    raise
            else:
                if guard is not None and guarded != _token_of(current):
                    guard(Fence(self._path, guarded := _token_of(current)))
                current, is_stored = self._put_and_look(data, current)
            if current is not None and is_stored:
                if self._protect(current, data):
                    return
                current = self._client.head(self._path)

    def _put_and_look(self, data: Data, current: Entry | None) -> tuple[Entry | None, bool]:
        # A gateway may have repeated the request, so even a refusal may hide a success.
        return (stored, True) if (stored := self._put(data, current)) else self._look_for(data)

    def _look_for(self, data: Data) -> tuple[Entry | None, bool]:
        """Return the current object, and whether it is this manifest."""
        try:
            response = self._client.get(self._path, range=(0, manifest.PREAMBLE_BYTES))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return self._client.head(self._path), False  # an empty object has no range
        if response is None:
            return None, False
        start = b"".join(response.body)  # it has the hash of the head
        is_same = response.entry.size == len(data) and start == data[: manifest.PREAMBLE_BYTES]
        return response.entry, is_same

    def _protect(self, stored: Entry, data: Data) -> bool:
        """Put a manifest that was just stored beyond late requests. Return False if it is gone."""
        while _state_of(stored) in (*stored.awaited, *self._awaited):
            current, is_stored = self._put_and_look(new := _restamped(data, self._path), stored)
            if current is None or not (is_stored or current.e_tag == stored.e_tag):
                return False
            if is_stored:
                stored, data = current, new
        if set(self._awaited) <= set(stored.awaited):
            self._unanswered.discard(self._path)
        else:  # the first request did succeed, and it could not know that it would get no answer
            with suppress(OSError):
                self._client.put_if(self._path, data, stored, self._retries, self._all(stored))
        return True

    # Deleting

    def delete(self, check: Check | None) -> bool:
        """Delete the manifest, and return whether it existed."""
        try:
            return self._delete(check)
        except OSError as error:
            if check is not None or error.errno != errno.ENOTSUP:
                raise
        self._client.delete(self._path, self._unanswered)  # the service's conditions do not work
        return True

    def _delete(self, check: Check | None) -> bool:
        target: Entry | None = None
        while True:
            current = self._client.head(self._path)
            is_gone = current is None or tombstones.has_size_of_one(self._path, current.size)
            if target is not None and _state_of(target) in self._awaited:
                # The request may have succeeded. Then a new manifest here is a later write.
                if is_gone:
                    self._record_awaited(current)
                if is_gone or (check is None and _state_of(current) != _state_of(target)):
                    return True
            try:
                if check is not None:
                    check()
            except NotFoundError:
                if is_gone or not self._awaited:
                    raise
                continue  # an earlier try may have arrived just now
            if current is None or is_gone:
                if check is None:
                    return False
                self._note_refusal(current)  # it was created between the look and the check
            elif self._remove(target := current):
                return True

    def _remove(self, current: Entry) -> bool:
        conditions = self._conditions
        if (self._all(current) or not conditions.hold_on_deletes()) and conditions.hold_on_puts():
            return self._put(tombstones.new(), current) is not None
        if conditions.hold_on_deletes():
            return self._send(current, lambda: self._client.delete_if(current))
        raise conditions.unsupported("DELETE", "deletes with if_version=")

    def _record_awaited(self, current: Entry | None) -> None:
        """Record the awaited states in a tombstone, unless a write has taken the path by now."""
        if current is None or not set(self._awaited) <= set(current.awaited):
            with suppress(OSError):
                if self._conditions.hold_on_puts():
                    awaited = self._all(current)
                    self._client.put_if(
                        self._path, tombstones.new(), current, self._retries, awaited
                    )

    # For collectors

    def fence_off(self, token: str) -> bool:
        """Stop a PUT that requires the ETag `token`, by giving the manifest a new version.

        Return False if that PUT can still be stopped later, but was not stopped now.
        """
        if token in (ABSENT, ANY) or token != _token_of(self._client.head(self._path)):
            return True
        if not self._conditions.hold_on_puts():
            return True
        if (response := self._client.get(self._path)) is None or response.entry.e_tag != token:
            return True
        try:
            data = _restamped(b"".join(response.body), self._path)
        except (CorruptError, FormatError):
            return False
        return self._put(data, response.entry) is not None

    def clear_tombstone(self, is_old: Callable[[float], bool]) -> None:
        """Remove a tombstone. No write may be running, unless the service can delete safely."""
        current = self._client.head(self._path)
        if current is None or not tombstones.has_size_of_one(self._path, current.size):
            return
        if current.awaited and not is_old(current.written_at):
            return
        if self._conditions.hold_on_deletes():
            self._send(current, lambda: self._client.delete_if(current))
            return
        try:
            self._client.delete_once(self._path)
        except OSError as error:
            if may_still_arrive(error):
                error.add_note("The DELETE may still arrive, so do not write that name for a day")
            raise

    # Requests

    def _all(self, current: Entry | None) -> tuple[str, ...]:
        """Return the awaited states that the object after `current` must record."""
        inherited = () if current is None else current.awaited
        return tuple(dict.fromkeys([*inherited, *self._earlier, *self._awaited]))[-_MAX_AWAITED:]

    def _put(self, data: Data, current: Entry | None) -> Entry | None:
        """Try to replace `current`. Return the new object, or None if that may have failed."""
        stored: list[Entry] = []

        def put() -> None:
            awaited = self._all(current)
            stored.append(self._client.put_if(self._path, data, current, self._retries, awaited))

        return stored[0] if self._send(current, put) else None

    def _send(self, current: Entry | None, request: Callable[[], None]) -> bool:
        """Send a request that requires `current`. If it fails, pause and return False, or raise."""
        unrecorded, before = self._client.unrecorded, self._all(None)
        # Assume that there will be no answer, in case the call is interrupted.
        self._unanswered.add(self._path)
        unrecorded[self._path] = (*before, _state_of(current))
        try:
            request()
        except OSError as error:
            if may_still_arrive(error):
                self._awaited.append(_state_of(current))
            else:
                if not self._awaited:
                    self._unanswered.discard(self._path)
                unrecorded[self._path] = before
                if not before:
                    unrecorded.pop(self._path, None)
            if isinstance(error, RefusedError):
                self._note_refusal(current)
            else:
                self._retries.wait_or_raise(error)
            return False
        unrecorded.pop(self._path, None)
        return True

    def _note_refusal(self, current: Entry | None) -> None:
        """Pause after a lost race. Raise if there is no hope of winning one."""
        url = f"{self._conditions.location}/{self._path}"
        self._refused.append(state := _state_of(current))
        if self._refused[-_FALSE_REFUSALS:] == [state] * _FALSE_REFUSALS:
            problem = "The service keeps refusing a request whose condition holds. Try again later"
            raise OSError(errno.ENOTSUP, problem, url)
        self._deadline = min(self._deadline, time.monotonic() + _RACING_SECONDS)
        if time.monotonic() > self._deadline:
            raise OSError(errno.EBUSY, "Other writers keep changing the name first. Try again", url)
        if len(self._refused) > 1:
            self._backoff.sleep()


def _token_of(current: Entry | None) -> str:
    return ABSENT if current is None else current.e_tag or ANY


def _state_of(current: Entry | None) -> str:
    return ABSENT if current is None else digest_of(_token_of(current).encode())[:16]


def _restamped(data: Data, path: str) -> bytes:
    """Return a manifest with a new version, and so a new ETag. Its content and time stay."""
    if tombstones.is_one(data := bytes(data)):
        return tombstones.new()
    size = manifest.head_size(data, len(data), path)
    old, inline = manifest.decode_head(data[:size], len(data), path), data[size:]
    if digest_of(inline) != old.inline_digest.hex():
        raise CorruptError(f"the small tensors in {path} are damaged")
    body = manifest.Body(old.table, old.document, old.rest, old.features)
    return manifest.encode_head(old.name, body, inline, old.saved_at_ns) + inline
