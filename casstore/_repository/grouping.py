"""What puts and saves that share their syncs have in common."""

from collections.abc import Iterable
from typing import Any

from casstore._backends.base import Writer
from casstore._runtime.groups import Call

GROUPED_BYTES = 1 << 20  # a larger write spends its time on its bytes, and would hold the others up


def flush_for(calls: Iterable[Call[Any, Any]], writer: Writer) -> None:
    """Flush a batch. A failed sync fails every call, since a second one could hide the loss."""
    try:
        writer.flush()
    except OSError as error:
        for call in calls if writer.sync_failed else ():
            call.fail_with(error)
        raise
