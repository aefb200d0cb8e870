"""Sets up kvikio, and chooses between it and casstore's own streams for each load."""

import os
import threading
from functools import cache
from types import ModuleType

from casstore._runtime.process import optional_module, usable_cores

MINIMUM_KVIKIO = (26, 10)  # in older versions, a failed read returns while its tasks still write
SETTING = "CASSTORE_GPU_READS"
_MAX_THREADS = 16
_NVIDIA_FS = "/dev/nvidia-fs0"  # a container may lack this even if procfs lists the module

_setting_up = threading.Lock()


def has_nvidia_fs() -> bool:
    return os.path.exists(_NVIDIA_FS)


def usable_kvikio() -> ModuleType | None:
    with _setting_up:  # two threads that resize kvikio's pool at once deadlock
        if (kvikio := _set_up_kvikio()) is not None:
            _choose_mode(kvikio)
        return kvikio


@cache
def _set_up_kvikio() -> ModuleType | None:
    kvikio = optional_module("kvikio")
    if kvikio is None or tuple(map(int, kvikio.__version__.split(".")[:2])) < MINIMUM_KVIKIO:
        return None
    from kvikio import defaults

    # The default is one thread, and changing it rebuilds a pool that the whole process shares.
    chosen = {"KVIKIO_NTHREADS", "KVIKIO_NUM_THREADS"} & os.environ.keys()
    if not chosen and defaults.get("num_threads") == 1:
        defaults.set("num_threads", max(4, min(usable_cores(), _MAX_THREADS)))
    return kvikio


def _choose_mode(kvikio: ModuleType) -> None:
    """Turn compat mode on where there is no GPUDirect, unless the user has chosen a mode.

    AUTO uses cuFile whenever that library loads, and cuFile registers each file and bypasses the
    page cache. This runs for every load, because leaving a `with kvikio.defaults.set(...)` block
    can restore AUTO.
    """
    from kvikio import defaults

    is_auto = defaults.get("compat_mode") == kvikio.CompatMode.AUTO
    if is_auto and "KVIKIO_COMPAT_MODE" not in os.environ and not has_nvidia_fs():
        defaults.set("compat_mode", kvikio.CompatMode.ON)


def uses_cufile() -> bool:
    from kvikio import defaults

    return not defaults.is_compat_mode_preferred()


def uses_page_cache() -> bool:
    """Return whether kvikio's reads go through the page cache."""
    from kvikio import defaults

    return not uses_cufile() and not defaults.get("auto_direct_io_read")


def chosen_route() -> str | None:
    if (route := os.environ.get(SETTING) or None) not in (None, "kvikio", "streams"):
        raise ValueError(f"{SETTING} must be 'kvikio' or 'streams', not {route!r}")
    return route


def must_avoid_kvikio(*, beside_work: bool) -> bool:
    """Return whether a load should use casstore's own streams.

    `beside_work` means that the default stream is busy. In compat mode, kvikio copies on blocking
    streams, so its copies and that work would wait for each other. With cuFile, it waits for the
    default stream before every read.
    """
    route = chosen_route()
    return route == "streams" or (beside_work and route != "kvikio")


def kvikio_for_load(*, beside_work: bool) -> ModuleType | None:
    """Return kvikio, or None if the load should use casstore's own streams."""
    return None if must_avoid_kvikio(beside_work=beside_work) else usable_kvikio()
