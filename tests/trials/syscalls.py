"""Steps in between casstore and its system calls, whether Python or the native engine makes them.

A hook gets one of these names, with these arguments:

| Name | Arguments |
|---|---|
| `open`, `stat`, `opendir`, `unlink`, `mkdir`, `rmdir` | The path, or for `stat` a descriptor |
| `rename`, `link` | Both paths |
| `close`, `fsync`, `syncfs`, `flock` | The descriptor |
| `fcntl` | The descriptor, the command and its argument |
| `read`, `write` | The descriptor and the size, which the hook may reduce |
| `mmap`, `madvise` | The address, the size, and the protection or advice. Only on request. |
"""

import ctypes
import errno
import fcntl  # noqa: F401 - it must be loaded before its calls are redirected
import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from casstore._engine import ENGINE
from casstore._runtime.memory import libc

CHANGING = ("write", "fsync", "syncfs", "rename", "link", "unlink", "mkdir", "rmdir")
ON_MEMORY = ("mmap", "madvise")

# Each function of the C library, its name here, and how to decode its arguments: a `p`ath, an
# `i`nt, a `l`ong, the size in a `v`ector of buffers, or `-` for one that is left out.
SYMBOLS = {
    **dict.fromkeys(("open", "open64"), ("open", "p")),
    **dict.fromkeys(("stat", "stat64", "lstat", "lstat64"), ("stat", "p")),
    **dict.fromkeys(("fstat", "fstat64"), ("stat", "i")),
    **dict.fromkeys(("pread", "pread64"), ("read", "i-l")),
    **dict.fromkeys(("preadv", "preadv64", "preadv2", "preadv64v2"), ("read", "iv")),
    **dict.fromkeys(("fcntl", "fcntl64"), ("fcntl", "iii")),
    **{name: (name, "p") for name in ("opendir", "unlink", "mkdir", "rmdir")},
    **{name: (name, "i") for name in ("close", "fsync", "syncfs", "flock")},
    **{name: (name, "pp") for name in ("rename", "link")},
    **{name: (name, "lli") for name in ON_MEMORY},
    "statx": ("stat", "-p"),
    "linkat": ("link", "-p-p"),
    "pwrite64": ("write", "i-l"),
    "writev": ("write", "iv"),
}
_SLOTS = list(SYMBOLS.items())
_RETURN_A_LONG = ("read", "write", "opendir", "mmap")
_THROUGH_CTYPES = ("syncfs", *ON_MEMORY)

_Arguments = ctypes.POINTER(ctypes.c_long)
_Callback = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_int, _Arguments)
_hooks = []


@cache
def _shim():
    """Build the shim, and redirect the calls of Python and of the native engine to it."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("shim.c"), f"{folder}/shim.so"
        subprocess.run(["gcc", "-shared", "-fPIC", "-O1", "-o", built, source, "-ldl"], check=True)
        shim = ctypes.CDLL(built, use_errno=True)
    shim.stub_for.restype, shim.call_original.restype = ctypes.c_void_p, ctypes.c_long
    loaded = []
    shim.for_each_library(ctypes.CFUNCTYPE(None, ctypes.c_char_p)(loaded.append))
    python = [name for name in loaded if re.search(rb"^$|/libpython|/fcntl\.", name)]
    native = [name for name in loaded if re.search(rb"casstore/_engine/_native\.", name)]
    assert native or ENGINE == "python"
    for slot, (symbol, _) in enumerate(_SLOTS):
        if stub := shim.stub_for(slot, symbol.encode()):
            # Python's own calls on memory are its allocator's, which a hook must not interrupt.
            for library in native if symbol in ON_MEMORY else native + python:
                shim.redirect(library, symbol.encode(), ctypes.c_void_p(stub))
            if symbol in _THROUGH_CTYPES:
                original = getattr(libc, symbol)
                setattr(libc, symbol, redirected := type(original)(stub))
                redirected.restype = original.restype
                if original.argtypes:
                    redirected.argtypes = original.argtypes
    return shim


class _Call:
    def __init__(self, slot, raw):
        self._slot, self._raw = slot, raw[:6]
        self.name, self._kinds = _SLOTS[slot][1]

    def _vector(self):
        return ctypes.cast(self._raw[1], _Arguments)[: 2 * ctypes.c_int(self._raw[2]).value]

    def arguments(self):
        decode = {
            "p": lambda value: os.fsdecode(ctypes.string_at(value)) if value else "",
            "i": lambda value: ctypes.c_int(value).value,
            "l": int,
            "v": lambda _: sum(self._vector()[1::2]),
        }
        pairs = zip(self._kinds, self._raw, strict=False)
        return tuple(decode[kind](value) for kind, value in pairs if kind != "-")

    def make(self, *arguments):
        raw = self._raw.copy()
        if arguments and self._kinds == "i-l":
            raw[2] = arguments[1]
        elif arguments and self._kinds == "iv":
            vector, left = self._vector(), arguments[1]
            for at in range(1, len(vector), 2):
                vector[at] = min(vector[at], left)
                left -= vector[at]
            raw[1] = ctypes.addressof(shortened := (ctypes.c_long * len(vector))(*vector))  # noqa: F841
        result = _shim().call_original(self._slot, (ctypes.c_long * 6)(*raw))
        if self.name not in _RETURN_A_LONG:
            result = ctypes.c_int(result).value
        if result == (0 if self.name == "opendir" else -1):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        return result


class _Interception:
    def __init__(self, hook, also):
        self._hook, self._unwanted = hook, set(ON_MEMORY) - set(also)
        self._turn = threading.Lock()
        self.errors = []

    def __call__(self, call):
        def out_of_turn(*arguments):
            self._turn.release()  # whoever holds the file's lock needs turns to get to its release
            try:
                return call.make(*arguments)
            finally:
                self._turn.acquire()

        if call.name in self._unwanted:
            return call.make()
        with self._turn:
            real = out_of_turn if call.name == "flock" else call.make
            return self._hook(call.name, real, call.arguments()) or 0


@_Callback
def _on_call(slot, raw):
    call, interception = _Call(slot, raw), _hooks[-1] if _hooks else None
    caller = sys._getframe().f_back  # a thread of the native engine has none
    module = caller.f_globals.get("__name__", "") if caller else "casstore"
    try:
        # That one module only reads facts about the system from /proc.
        if interception and module.startswith("casstore") and module != "casstore._runtime.process":
            return interception(call)
        return call.make()
    except OSError as error:
        return -error.errno
    except BaseException as error:
        interception.errors.append(error)
        return -errno.EIO


@contextmanager
def intercepted(hook, also=()):
    """Send casstore's system calls to `hook(name, real, arguments)`, one call at a time.

    `real(*arguments)` makes the call. The hook returns the call's result, or raises `OSError`.
    Any other exception fails the call, and is raised again at the end of the block.
    """
    _shim().set_hook(_on_call)
    _hooks.append(interception := _Interception(hook, also))
    try:
        yield
    finally:
        _hooks.remove(interception)
        if not _hooks:
            _shim().set_hook(None)
        if interception.errors:
            raise interception.errors[0]


def failing(when, code=errno.EIO, also=()):
    """Fail each call for which `when(name, arguments)` is true."""

    def hook(name, real, arguments):
        if when(name, arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments)

    return intercepted(hook, also)


@contextmanager
def recorded(also=()):
    """Yield a list that gets the name, the arguments and the result of each call that succeeds.

    A descriptor is replaced by the path that it had.
    """
    calls = []

    def hook(name, real, arguments):
        first, *rest = arguments
        if name in ("read", "write", "fsync"):
            first = path_of(first)
        calls.append((name, (first, *rest), result := real(*arguments)))
        return result

    with intercepted(hook, also):
        yield calls


def bytes_read(work):
    with recorded() as calls:
        work()
    return sum(count for name, _, count in calls if name == "read")


def path_of(fd):
    return os.readlink(f"/proc/self/fd/{fd}")


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
