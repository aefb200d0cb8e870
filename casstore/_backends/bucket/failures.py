"""Converts obstore's errors to `OSError`, and decides which requests are sent again."""

import errno
import re
import time

from casstore._backends.bucket.profiles import no_credentials
from casstore._backends.bucket.settings import Service
from casstore._runtime.cancellation import POLL_SECONDS, Backoff

_TRANSIENT = (errno.EBUSY, errno.ECONNRESET, errno.EHOSTUNREACH, errno.EREMOTE, errno.ETIMEDOUT)
_WITHOUT_EFFECT = (errno.EACCES, errno.EBUSY, errno.EHOSTUNREACH, errno.ENOTSUP, errno.ENXIO)
# The codes of a 409 that mean that a competing request was in progress.
_COMPETING = ("", "ConditionalRequestConflict", "OperationAborted")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 10


class NoBucketError(OSError):
    pass


class RefusedError(OSError):
    """A request's condition does not hold."""


def may_still_arrive(error: OSError) -> bool:
    """Return whether a request that failed with `error` may have taken effect, or may do so later.

    That is true of any 5xx, since a gateway may have sent it after it passed the request on.
    """
    return not isinstance(error, RefusedError) and error.errno not in _WITHOUT_EFFECT


class Retries:
    """The retries of one request. They end after `count`, or `seconds` after the first failure."""

    def __init__(self, count: int, seconds: float) -> None:
        self._left, self._seconds = count, seconds
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._deadline = float("inf")
        self.exceeded_timeout = 0.0
        """The time limit of the last upload that timed out. A large upload then gets more time."""

    def wait_or_raise(self, error: OSError) -> None:
        """Pause before the next try, or raise `error` if there should be none."""
        now = time.monotonic()
        self._deadline = min(self._deadline, now + self._seconds)
        if error.errno not in _TRANSIENT or self._left <= 0 or now >= self._deadline:
            raise error
        self._left -= 1
        until, polling = now + self._backoff.next_pause(), Backoff(POLL_SECONDS, POLL_SECONDS)
        while time.monotonic() < until:  # in short steps, so that it can be cancelled
            polling.sleep()


def explain(error: Exception, service: Service, path: str, *, has_worked: bool) -> OSError:
    """Convert obstore's error. The status and the code are only in its text.

    `has_worked` means that the service has accepted an earlier request.
    """
    text, url = str(error), f"{service.location}/{path}"
    summary = " ".join(text.partition("Debug source:")[0].split())
    status, code, message = (
        match[1] if (match := re.search(pattern, summary)) else ""
        for pattern in (r"status code: (\d+)", "<Code>(.*?)<", "<Message>(.*?)<")
    )
    reason = f"{code}: {message}" if code else summary
    if code == "NoSuchBucket":
        return NoBucketError(errno.ENXIO, f"There is no bucket {service.bucket!r}", url)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if re.search("/latest/api/token|/latest/meta-data/|/computeMetadata/", summary):
        if has_worked:
            return ConnectionError(errno.EHOSTUNREACH, f"Cannot renew credentials ({reason})", url)
        advice = "none are in the environment or on the instance, and a profile needs boto3"
        return no_credentials(service.location, advice)
    if "External AWS credential provider" in summary:
        return no_credentials(service.location, summary.partition("provider: ")[2] or summary)
    # obstore gives these two types to every 409, whatever its cause.
    if type(error).__name__ in ("AlreadyExistsError", "PreconditionError") and (
        status != "409" or code.endswith("AlreadyExists")
    ):
        return RefusedError(errno.EEXIST, f"The request's condition was refused ({reason})", url)
    if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
        reason = reason if code else f"status {status}"
        return PermissionError(errno.EACCES, f"The credentials were refused ({reason})", url)
    if status == "416":
        return OSError(errno.ERANGE, "The requested range is beyond the object's end", url)
    if status == "501" or code == "NotImplemented":
        return OSError(errno.ENOTSUP, f"The service does not support the request ({reason})", url)
    if "kind: Timeout" in text or status == "408" or code == "RequestTimeout":
        return TimeoutError(errno.ETIMEDOUT, f"The service does not answer ({reason})", url)
    if re.search(r"kind: Connect\b", text):
        return ConnectionError(errno.EHOSTUNREACH, f"Cannot reach the service ({reason})", url)
    if re.search(r"kind: (Request|Interrupted|Unknown|Decode)\b", text):
        return ConnectionError(errno.ECONNRESET, f"The connection was cut ({reason})", url)
    if status == "429" or (status == "409" and code in _COMPETING):
        return OSError(errno.EBUSY, f"The service is busy ({reason})", url)
    if status.startswith("5") or code in ("InternalError", "SlowDown"):
        return OSError(errno.EREMOTE, f"The service is busy or failing ({reason})", url)
    # Not EIO, which callers treat as damaged data.
    return OSError(errno.EPROTO, f"The service failed ({reason})", url)
