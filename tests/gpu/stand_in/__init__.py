"""A GPU made of host memory, for machines that have none.

The real kvikio runs on `driver.c` and `cufile.c`, and the real kernels on `host_kernels.cpp`. CuPy
and `torch.cuda` are imitated, and JAX's second host device passes for a GPU. It cannot show
GPUDirect, speed, or races within a kernel.
"""

import ctypes
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
SWITCH = "CASSTORE_TEST_STAND_IN"


def _build(*command):
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/library.so"
        subprocess.run([*command, "-shared", "-fPIC", "-o", library], check=True)
        return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


@cache
def driver():
    """Once it is loaded, it is the `libcuda.so.1` that kvikio finds."""
    return _build("gcc", HERE / "driver.c", HERE / "waits.c", "-Wl,-soname,libcuda.so.1")


@cache
def cufile():
    return _build("gcc", HERE / "cufile.c", "-Wl,-soname,libcufile.so.0")


@cache
def host_kernels():
    import casstore._gpu

    include = f"-I{Path(casstore._gpu.__file__).parent}"
    return _build("g++", "-O2", "-fno-strict-aliasing", include, HERE / "host_kernels.cpp")


@cache
def setting(name):
    """A variable of the driver or of cuFile."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), name)


def install():
    driver()
    cufile()
    from tests.gpu.stand_in import cupy

    sys.modules["cupy"] = cupy
