import os
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
MIB = 1 << 20


def weights(count, seed=0, dtype="float32"):
    return (np.random.default_rng(seed).standard_normal(count, np.float32) * 0.02).astype(dtype)


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def files_in(store, tree):
    return sorted(path for path in Path(store.location, tree).rglob("*") if path.is_file())


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def raw_bytes(array):
    """The content of any framework's array, in C order."""
    module = type(array).__module__
    if module.startswith("torch"):
        import torch

        dense = array.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        return (
            dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        )
    return np.asarray(array.get() if module.startswith("cupy") else array).tobytes()


def assert_same(found, expected):
    """The same types, order and bits all the way down."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert [(type(key), key) for key in found] == [(type(key), key) for key in expected]
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "dtype"):
        assert (found.dtype, tuple(found.shape)) == (expected.dtype, tuple(expected.shape))
        same = raw_bytes(found) == raw_bytes(expected)
        assert same
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected)
    else:
        assert found == expected


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, **options):
    done = subprocess.run(
        python(code, *arguments), capture_output=True, text=True, cwd=ROOT, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
