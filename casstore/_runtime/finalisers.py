"""Keeps a finaliser that uses a store from waiting for ever.

The garbage collector can run a finaliser on any thread, in the middle of a write. If the finaliser
then waits for a lock or a ticket of the write that it has interrupted, neither can finish. The same
holds late in interpreter exit, when daemon threads have been stopped with their locks held. In
those two cases, every wait has a time limit.
"""

import gc
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from casstore.errors import ConflictError

R = TypeVar("R")

PATIENCE_SECONDS = 1.0

# The collector calls these with its phase, "start" or "stop", and a new dict. They are C methods
# because Python discards a Ctrl-C that arrives during a callback written in Python.
_phases = OrderedDict.fromkeys(["start", "stop"])  # the current phase is last
_latest: dict[str, object] = {}
_latest_on_thread = threading.local()
gc.callbacks.extend([_latest.__setitem__, _latest_on_thread.__setattr__, _phases.move_to_end])

_depth = ContextVar("depth", default=0)


def call_tracked(function: Callable[[], R]) -> R:
    """Call a function that holds or waits for locks, so that nested ones can be recognised."""
    token = _depth.set(_depth.get() + 1)
    try:
        return function()
    finally:
        _depth.reset(token)


def in_finaliser() -> bool:
    """Return whether this thread is running a garbage collection, or the interpreter's teardown."""
    if sys.is_finalizing():
        return True
    is_collecting = list(_phases)[-1] == "start"  # one call, in which the order cannot change
    return is_collecting and getattr(_latest_on_thread, "start", None) is _latest["start"]


def may_wait_for_itself() -> bool:
    """Return whether a wait here may depend on a thread that cannot continue."""
    if not in_finaliser():
        return False
    on_own_thread = threading.current_thread().name.startswith("casstore-")
    return sys.is_finalizing() or on_own_thread or _depth.get() > 1


def give_up_after(waiting_since: float) -> None:
    """Raise `ConflictError` if a wait that may never end has used up its time."""
    if time.monotonic() - waiting_since > PATIENCE_SECONDS:
        raise ConflictError(
            "a finaliser cannot use the store now: it would wait for a write that it has "
            "interrupted, or whose thread has stopped at exit. Make this call from ordinary code"
        )
