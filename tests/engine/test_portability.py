"""A Python that was built with old headers, or a system that lacks Linux's own calls."""

import pytest

from tests.helpers import run_python

WITHOUT_OPTIONAL_CALLS = """
import ctypes, fcntl, mmap, os, sys
import anyio, asyncio, numpy as np

for module, prefixes in {
    os: ("RWF_", "O_DIRECT", "POSIX_FADV", "posix_fadvise", "preadv", "pwritev", "sched_",
         "memfd_create", "fdatasync", "posix_fallocate", "copy_file_range"),
    mmap: ("MADV_", "MAP_POPULATE"),
    fcntl: ("F_OFD_",),
}.items():
    for name in dir(module):
        if name.startswith(prefixes) and name != "O_DIRECTORY":
            delattr(module, name)
if sys.argv[2] == "another system":
    import builtins, platform
    real_open, real_symbol = open, ctypes.CDLL.__getitem__

    def guarded_open(path, *arguments, **options):
        if str(path).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(path)
        return real_open(path, *arguments, **options)

    def guarded_symbol(library, name):
        if name in ("syncfs", "syscall", "name_to_handle_at"):
            raise AttributeError(name)
        return real_symbol(library, name)

    builtins.open, ctypes.CDLL.__getitem__ = guarded_open, guarded_symbol
    sys.platform, platform.machine = "freebsd14", lambda: "riscv64"
"""


@pytest.mark.parametrize("system", ["old headers", "another system"])
def test_everything_works_without_the_optional_calls(tmp_path, system):
    code = """
from casstore import AsyncStore, Store
from casstore.cache import AsyncCache, Cache, device_id
from casstore.datasets import Dataset, save_dataset

value = {n: np.full(3_000_000 if n < 2 else 40_000, n) for n in range(80)}

async def main(store):
    digests = await store.put_many([b"%d" % n for n in range(80)] + [bytes(40 << 20)])
    assert await store.get(digests[0]) == b"0"
    assert (await store.get_many(digests))[-1] == bytes(40 << 20)
    await (await store.save_in_background("v", value))
    await store.save("again", value)
    assert all((array == n).all() for n, array in (await store.load("v")).items())
    assert await AsyncCache(store, "c").get_or_compute("key", lambda: 1) == 1
    assert await AsyncCache(store, "c").get("key") == 1

for compression in (None, "zstd"):
    store = AsyncStore(f"{sys.argv[1]}/{compression}", compression=compression)
    asyncio.run(main(store))
    Cache(store, "c", max_bytes=1 << 30).put("large", value)
    assert Cache(store, "c").get("large")[1][-1] == 1
    save_dataset(store, "d", value.values())
    assert [each[-1] for each in Dataset(store, "d")] == list(value)
    assert store.sync.check().ok and store.sync.gc(offline=True).removed_chunks == 0
assert device_id().startswith("cpu")
"""
    run_python(WITHOUT_OPTIONAL_CALLS + code, tmp_path, system)


@pytest.mark.extras
def test_a_forked_child_reaches_a_bucket_without_them(bucket):
    code = """
from casstore import Store
(store := Store(sys.argv[1])).save("v", np.arange(100_000))
if os.fork() == 0:
    os._exit(int(store.load("v")[-1] != 99_999))
assert os.wait()[1] == 0
"""
    run_python(WITHOUT_OPTIONAL_CALLS + code, bucket.location, "old headers")


def test_a_file_that_outlives_the_modules_closes_quietly(tmp_path):
    code = """
        import sys, casstore, casstore.datasets, casstore._runtime.files as files
        store = casstore.Store(sys.argv[1])
        casstore.datasets.save_dataset(store, "d", [1])
        (data := casstore.datasets.Dataset(store, "d"))[0]
        # As the interpreter does at exit to a module that something, such as torch, keeps alive.
        vars(files).update(dict.fromkeys(set(vars(files)) - {"__builtins__"}))
        del data
    """
    assert run_python(code, tmp_path).stderr == ""
