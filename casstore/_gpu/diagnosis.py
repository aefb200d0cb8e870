"""Reports what GPU loads can use on this machine, and how to make them faster."""

import ctypes
import warnings
from collections.abc import Iterator

from casstore._gpu import routes
from casstore._gpu.devices import INSTALL_HINT, require_gpu
from casstore._gpu.routes import MINIMUM_KVIKIO, usable_kvikio
from casstore._repository.reports.diagnosis import Finding
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.process import optional_module
from casstore.errors import DeviceError


def examine() -> Iterator[Finding]:
    driver = _driver_version()
    extra = f"install casstore's cu{min(driver[0], 13)} extra" if driver else INSTALL_HINT
    if driver is None:
        yield Finding("driver", "not found", "only GPU loads need an NVIDIA driver")
    elif driver < (12, 0):
        yield Finding("driver", "CUDA {}.{}".format(*driver), "update it to CUDA 12 or later")
    else:
        yield Finding("driver", "CUDA {}.{}".format(*driver))
    if (cupy := optional_module("cupy")) is None:
        yield Finding("CuPy", "not installed", f"for GPU loads, {extra}")
    else:
        yield Finding("CuPy", cupy.__version__)
    if (kvikio := optional_module("kvikio")) is None:
        yield Finding("kvikio", "not installed", f"for the fastest GPU loads, {extra}")
    else:
        yield Finding("kvikio", kvikio.__version__, _kvikio_advice())
    if driver is None or cupy is None:
        return
    try:
        require_gpu(0)
        yield from _examine_gpus()
    except DeviceError as error:
        yield Finding(
            "GPU", str(error), "check CUDA_VISIBLE_DEVICES, and that CuPy matches the driver"
        )


def _driver_version() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if status == 0 else None


def _kvikio_advice() -> str | None:
    if usable_kvikio() is None:
        return "upgrade it to {}.{} or later: this version is not used".format(*MINIMUM_KVIKIO)
    return None


def _examine_gpus() -> Iterator[Finding]:
    import cupy

    from casstore._gpu.kernels import kernels_for
    from casstore._gpu.streams import copy_stream

    for gpu in range(cupy.cuda.runtime.getDeviceCount()):
        name = cupy.cuda.runtime.getDeviceProperties(gpu)["name"].decode()
        with warnings.catch_warnings(record=True) as caught, copy_stream(gpu) as stream:
            warnings.simplefilter("always")
            works = kernels_for(stream) is not None
        problems = " ".join(str(warning.message) for warning in caught)
        advice = (
            None if works else problems or "hashing on the device needs a few MiB of free memory"
        )
        yield Finding(
            f"cuda:{gpu}", f"{name}, hashing on the {'device' if works else 'host'}", advice
        )
    yield _examine_reads()
    yield _examine_pinned_memory()


def _examine_reads() -> Finding:
    try:
        route = routes.chosen_route()
    except ValueError as error:
        return Finding("reads", "refused", str(error))
    if route == "streams" or usable_kvikio() is None:
        return Finding("reads", "casstore's own streams, through pinned host memory")
    from kvikio import defaults

    threads = f"{defaults.get('num_threads')} threads"
    if routes.uses_cufile() and routes.has_nvidia_fs():
        return Finding("reads", f"cuFile, with GPUDirect where the file system has it; {threads}")
    if routes.uses_cufile():
        advice = "unless GPUDirect works here without that module, unset KVIKIO_COMPAT_MODE"
        return Finding("reads", f"cuFile, with no nvidia-fs; {threads}", advice)
    advice = "GPUDirect needs the nvidia-fs module"
    if routes.has_nvidia_fs():
        advice = "GPUDirect needs libcufile, /run/udev, and KVIKIO_COMPAT_MODE not set to ON"
    return Finding("reads", f"compat mode, through pinned host memory; {threads}", advice)


def _examine_pinned_memory() -> Finding:
    from casstore._gpu.streams import BATCH_STREAMS, COPY_STREAMS, LOAD_STREAMS, STAGING_BYTES

    own = (COPY_STREAMS + LOAD_STREAMS) * BUFFER_BYTES + BATCH_STREAMS * STAGING_BYTES
    state = f"up to {own >> 20} MiB for each GPU"
    if usable_kvikio() is not None:
        from kvikio import defaults

        # Each load's own thread needs a buffer too, because it reads the smallest files itself.
        buffers = defaults.get("num_threads") + LOAD_STREAMS
        state += f", and {buffers * defaults.get('bounce_buffer_size') >> 20} MiB in kvikio"
    return Finding("pinned memory", state)
