"""The GPU path on a machine with no GPU."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from casstore._gpu import capture
from tests.gpu import stand_in
from tests.gpu.test_values import NUMPY_DTYPES
from tests.helpers import ROOT, run_python


@pytest.mark.timeout(480)
@pytest.mark.parametrize(
    "modules",
    [
        "kernels loading saving values datasets caches client buckets",
        "driver_faults routes",
        "torch training jax benchmark",
    ],
)
def test_the_gpu_tests_pass_on_the_stand_in(modules):
    """In a process of its own, because a driver cannot be unloaded."""
    environment = {name: text for name, text in os.environ.items() if "KVIKIO" not in name}
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            *(f"tests/gpu/test_{each}.py" for each in modules.split()),
        ],
        env={**environment, stand_in.SWITCH: "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    summary = done.stdout.splitlines()[-1]
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed" in summary
    assert "skipped" not in summary


def test_the_imitation_has_no_name_that_cupy_lacks():
    import cupy

    from tests.gpu.stand_in import cupy as imitation

    for path in ("cuda", "cuda.driver", "cuda.runtime", "cuda.Stream", "ndarray"):
        names = {name for name in vars(attrgetter(path)(imitation)) if not name.startswith("_")}
        assert names - {"queue"} <= set(dir(attrgetter(path)(cupy)))


def test_the_imitation_refuses_the_dtypes_that_cupy_refuses():
    import cupy

    from tests.gpu.stand_in.cupy import takes

    def is_taken(dtype):
        try:
            with suppress(cupy.cuda.runtime.CUDARuntimeError):  # only later does it need a GPU
                cupy.empty(0, dtype)
        except ValueError:
            return False
        return True

    dtypes = {np.dtype(getattr(ml_dtypes, name, name)) for name in NUMPY_DTYPES}
    assert set(filter(is_taken, dtypes)) == set(filter(takes, dtypes))
    assert is_taken(np.dtype(ml_dtypes.float8_e4m3b11fnuz))


def test_the_capture_mode_is_set_as_cudas_header_says():
    import nvidia.cu13

    header = Path(nvidia.cu13.__path__[0], "include/cuda.h").read_text()
    assert "cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode);" in header
    assert re.search(rf"CU_STREAM_CAPTURE_MODE_RELAXED += {capture._RELAXED}\n", header)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_the_kernels(architecture):
    from cupy.cuda import nvrtc

    from casstore._gpu import kernels

    program = nvrtc.createProgram(kernels.source(), "kernels.cu", [], [])
    nvrtc.compileProgram(program, [*kernels.OPTIONS, f"-arch={architecture}"])
    machine_code = nvrtc.getCUBIN(program)
    assert machine_code.startswith(b"\x7fELF")
    assert b"hash_messages" in machine_code
    assert b"join_planes" in machine_code


@pytest.mark.parametrize("missing", ["the GPU", "CuPy"])
def test_asking_for_a_gpu_that_cannot_be_had_never_gives_host_arrays(tmp_path, missing):
    run_python(
        """
        import sys, numpy, pytest, casstore
        if sys.argv[2] == "CuPy":
            sys.modules["cupy"] = None
        store = casstore.Store(sys.argv[1])
        store.save("v", {"w": numpy.zeros(3), "step": 1})
        hint = "cu12 or cu13 extra" if sys.argv[2] == "CuPy" else "no usable GPU"
        for options in (
            {"device": "cuda:0"},
            {"device": "cuda", "framework": "torch"},
            {"device": "cuda:0", "keys": ["step"]},
            {"framework": "cupy"},
        ):
            with pytest.raises(casstore.DeviceError, match=hint):
                store.load("v", **options)
        """,
        tmp_path,
        missing,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
