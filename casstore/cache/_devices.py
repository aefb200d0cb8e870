"""Identifies kinds of device, so that machines with the same hardware share tuning results."""

import ctypes
import re
import sys
from contextlib import suppress
from typing import Any

from blake3 import blake3

from casstore._core import describe_cpu
from casstore.errors import DeviceError

_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76  # CUdevice_attribute


def device_id(device: Any = "cpu") -> str:
    """Return an id for `TuneCache` that is equal on machines with the same hardware.

    `device` is `"cpu"`, `"cuda"` for the current GPU, `"cuda:N"`, or a torch or JAX device. A CPU's
    id covers its model and usable cores. A GPU's covers its model, multiprocessors and CUDA driver.
    """
    if re.fullmatch(r"cpu(:\d+)?|TFRT_CPU_\d+", text := str(device)):
        return _cpu_id()
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", text)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    # A JAX device's name has its number in the whole job, and not on this machine.
    return _gpu_id(getattr(device, "local_hardware_id", int(match[1]) if match[1] else None))


def _cpu_id() -> str:
    model, fields, cores = describe_cpu()
    # The model is not enough: virtual machines use one for many generations, and ARM has none.
    return f"cpu {model} {blake3(repr(fields).encode()).hexdigest(4)} {cores} cores"


def _gpu_id(ordinal: int | None) -> str:
    """Ask the driver for a GPU's id, so that it does not depend on any framework."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"there is no usable GPU: {error}") from None

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(driver, function)(*arguments):
            wanted = "GPU" if ordinal is None else f"cuda:{ordinal}"
            raise DeviceError(f"there is no usable {wanted}: {function} returned error {status}")

    def number(function: str, *arguments: int) -> int:
        call(function, ctypes.byref(result := ctypes.c_int()), *arguments)
        return result.value

    call("cuInit", 0)
    if ordinal is None and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        ordinal = torch.cuda.current_device()
    if ordinal is None:
        with suppress(DeviceError):  # this thread has no context yet
            ordinal = number("cuCtxGetDevice")
    gpu = number("cuDeviceGet", ordinal or 0)
    call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), gpu)
    major, minor, units = (
        number("cuDeviceGetAttribute", attribute, gpu)
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSORS)
    )
    version = number("cuDriverGetVersion")
    return f"cuda {name.value.decode()} sm_{major}{minor} {units} SMs driver {version}"
