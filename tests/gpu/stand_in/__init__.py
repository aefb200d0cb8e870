"""A GPU made of host memory, for machines that have none.

The real kvikio runs on `driver.c`, and the real kernels run on `host_kernels.cpp`. Only CuPy is
imitated. It cannot show GPUDirect, or races within a kernel.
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
        return ctypes.CDLL(library)


@cache
def driver():
    """Once it is loaded, it is the `libcuda.so.1` that kvikio finds."""
    return _build("gcc", HERE / "driver.c", "-Wl,-soname,libcuda.so.1")


@cache
def host_kernels():
    import casstore._gpu

    include = f"-I{Path(casstore._gpu.__file__).parent}"
    return _build("g++", "-O2", "-fno-strict-aliasing", include, HERE / "host_kernels.cpp")


def setting(name):
    return ctypes.c_long.in_dll(driver(), name)


def install():
    from tests.gpu.stand_in import cupy

    driver()
    sys.modules["cupy"] = cupy
