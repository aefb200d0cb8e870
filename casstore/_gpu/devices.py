"""Parses device arguments, and checks whether this process can use a GPU."""

import os
import re
import sys
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from casstore._repository.objects.sources import Source
from casstore._runtime.memory import DeviceSpan
from casstore._runtime.process import optional_module
from casstore.errors import CasStoreError, DeviceError

INSTALL_HINT = "install casstore's cu12 or cu13 extra, whichever matches the driver"

_gpu_owner_pid: int | None = None
_cupy_runs: dict[int, bool] = {}
_warned: dict[None, object] = {}


class DeviceSource(Source):
    """Content on a GPU."""

    on_device = True
    device: int

    @abstractmethod
    def spans(self, start: int, stop: int) -> list[DeviceSpan]:
        """Return the spans of GPU memory that make up this range of bytes."""


def _refuse_after_fork() -> None:
    if _gpu_owner_pid not in (None, os.getpid()):
        raise DeviceError(
            "a forked process cannot use the GPU once its parent has: start workers with 'spawn'"
        )


def require_gpu(gpu: int) -> None:
    global _gpu_owner_pid
    _refuse_after_fork()
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(f"cuda:{gpu} needs CuPy ({error}): {INSTALL_HINT}") from None
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        forked = "InitializationError" in str(error)
        hint = ". If this process was forked, start it with 'spawn'" if forked else ""
        raise DeviceError(f"there is no usable GPU: {error}{hint}") from None
    _gpu_owner_pid = os.getpid()
    if gpu >= count:
        raise DeviceError(f"there is no cuda:{gpu}: this process sees {count} GPU(s)")


def cupy_runs_on(gpu: int) -> bool:
    """Return whether CuPy can use a GPU. Importing CuPy works even with the wrong driver."""
    _refuse_after_fork()
    if optional_module("cupy") is None:
        return False
    if gpu not in _cupy_runs:
        try:
            _try_cupy(gpu)
        except DeviceError as error:
            _cupy_runs[gpu] = False
            # Warn once, though many threads may get here.
            if _warned.setdefault(None, error) is error:
                warnings.warn(
                    f"CuPy cannot use cuda:{gpu} ({error}). Arrays are copied by their own "
                    f"framework instead, which is slower: {INSTALL_HINT}",
                    RuntimeWarning,
                    stacklevel=1,
                )
    return _cupy_runs.setdefault(gpu, True)


def _try_cupy(gpu: int) -> None:
    require_gpu(gpu)
    from casstore._gpu.contexts import using_device

    with as_device_errors(gpu), using_device(gpu), unless_out_of_memory():
        sys.modules["cupy"].cuda.Stream(non_blocking=True).synchronize()


def parse_device(device: object) -> int | None:
    """Parse a string, or a torch or JAX device, into a CUDA ordinal, or None for the host."""
    text = str(device)
    if device is None or re.fullmatch(r"cpu(:\d+)?|TFRT_CPU_\d+", text):
        return None
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", text)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if hasattr(device, "local_hardware_id"):
        gpu = _ordinal_of_jax(device)
    else:
        gpu = int(match[1]) if match[1] else _current_gpu()
    require_gpu(gpu)
    return gpu


def _ordinal_of_jax(device: Any) -> int:
    """Return a JAX device's local ordinal. The number in its name is global to the job."""
    if device.process_index != device.client.process_index():
        raise DeviceError(f"{device} belongs to another process: use one of jax.local_devices()")
    return int(device.local_hardware_id)


def _current_gpu() -> int:
    require_gpu(0)
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(sys.modules["cupy"].cuda.runtime.getDevice())


def is_out_of_memory(error: Exception) -> bool:
    """Only CuPy's pool raises `MemoryError`. The runtime and the driver raise `RuntimeError`."""
    return isinstance(error, MemoryError) or "out of memory" in str(error)


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Leave the block if the driver has no memory for it.

    That is normal in training, where the framework's allocator has reserved nearly all of it.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise


@contextmanager
def as_device_errors(gpu: int) -> Iterator[None]:
    """Convert the built-in exceptions that CuPy, kvikio and torch raise to `DeviceError`."""
    try:
        yield
    except CasStoreError:
        raise
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise DeviceError(f"cuda:{gpu} is out of memory: {error}") from None
        raise DeviceError(f"cuda:{gpu} failed: {error}") from error
