"""What only the native engine does: few hand-overs of the GIL, its threads, and the page cache."""

import errno
import fcntl
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import casstore
from bench.harness import evict, may_be_cached
from casstore import CorruptError, Store
from casstore._engine import engine
from casstore._engine.jobs import Check, Destination, OpenFile, Read
from casstore._format.chunks import Chunk
from casstore._runtime.memory import HUGE_PAGE, MADV_HUGEPAGE, MADV_POPULATE_READ, huge_memory
from casstore._runtime.mounts import Mount
from casstore._runtime.page_cache import cached_bytes
from casstore.datasets import Dataset, save_dataset
from tests.helpers import MIB, assert_same, drifted, files_in, flip, noise, run_python, weights
from tests.trials import syscalls

pytestmark = pytest.mark.native

ODD = MIB // 4 + 25  # float32 elements: whole pages, and 100 bytes more
MADV_COLLAPSE = 25


def test_it_is_the_engine_in_use():
    assert casstore.ENGINE == "native"


def test_the_trials_see_every_call_by_which_it_can_change_a_file():
    from casstore._engine import _native

    listing = subprocess.check_output(["nm", "-D", "--undefined-only", _native.__file__], text=True)
    changing = "p?writev?2?|f(data)?sync|sync.*|rename.*|(un|sym)?link(at)?|(mk|rm)dir.*|f?truncate"
    imported = [line.split()[-1].partition("@")[0] for line in listing.splitlines()]
    used = {name for name in imported if re.fullmatch(f"({changing})(64)?", name)}
    # Rust's runtime has `write` for the message of a panic.
    assert {"fsync", "rename"} <= used <= {*syscalls.SYMBOLS, "write"}


def many_tensors(count, step=0):
    return {
        n: drifted(weights(20_000, n), step) if step else weights(20_000, n) for n in range(count)
    }


WORKS = {
    "save": lambda store, new: store.save("new", new),
    "save again": lambda store, new: store.save("again", store.load("old")),
    "patch": lambda store, new: store.save("new", new, base="old"),
    "load": lambda store, new: store.load("old"),
    "into": lambda store, new: store.load("old", into=new),
    "slices": lambda store, new: store.load("old", slices=dict.fromkeys(new, np.s_[::3])),
    "check": lambda store, new: store.check(),
}


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("work", WORKS)
def test_python_touches_no_chunk_and_runs_as_many_batches_for_any_number(
    tmp_path, monkeypatch, compression, work
):
    """Beside a busy thread, each system call from Python waits 5 ms for the GIL."""
    from casstore._engine import native

    def batches_for(count):
        store, calls = Store(tmp_path / str(count), compression=compression), Counter()
        store.save("old", many_tensors(count))
        new = many_tensors(count, 1)

        def profile(frame, event, function):
            if event == "c_call" and function.__name__ in ("open", "rename", "mkdir", "preadv"):
                calls["files"] += 1
            elif event == "call" and frame.f_code is native._run.__code__:
                calls["batches"] += 1

        # Not on the main thread, which hands its writes over while there is a signal handler.
        with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=[profile]) as thread:
            thread.submit(WORKS[work], store, new).result()
        return calls

    monkeypatch.setattr(Mount, "suits_syncfs", lambda _: False)
    few, many = batches_for(20), batches_for(80)
    assert 0 < many["batches"] == few["batches"] and many["files"] <= few["files"] + 2


@pytest.mark.parametrize("cores", [1, 3])
def test_a_warm_load_takes_a_thread_for_each_core(on_disk, monkeypatch, cores):
    from casstore._engine import native

    on_disk.save("v", value := [weights(MIB // 4, seed) for seed in range(40)])
    on_disk.load("v")
    threads, seen = native.Threads(cores, 32), set()
    monkeypatch.setattr(native, "_threads", lambda: threads)

    def note(name, real, arguments):
        if name == "read" and "/chunks/" in syscalls.path_of(arguments[0]):
            seen.add(threading.get_native_id())
        return real(*arguments)

    with syscalls.intercepted(note):
        assert_same(on_disk.load("v"), value)
    assert len(seen) == cores and threading.get_native_id() not in seen


def test_it_works_where_no_thread_can_be_started(store):
    code = """
        import sys, numpy as np, casstore
        store, value = casstore.Store(sys.argv[1]), [np.full(100_000, n) for n in range(40)]
        store.save("v", value)
        assert all(map(np.array_equal, store.load("v"), value))
    """
    run_python(code, store.location, env={**os.environ, "RUST_MIN_STACK": str(1 << 60)})


@pytest.fixture
def on_disk(store):
    assert store._repository.local.mount.on_block_device, "the temporary folder needs ext4 or XFS"
    return store


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


def direct_writes(work):
    sizes = []

    def watch(name, real, arguments):
        result = real(*arguments)
        if name == "write" and is_direct(arguments[0]):
            sizes.append(result)
        return result

    with syscalls.intercepted(watch):
        work()
    return sizes


@pytest.mark.parametrize("step", [1, -1], ids=["in a batch", "alone"])
def test_a_durable_chunk_bypasses_the_page_cache_but_for_its_last_bytes(on_disk, step):
    value = weights(ODD)[::step]
    assert direct_writes(lambda: on_disk.save("v", value)) == [MIB]
    assert [path.read_bytes() for path in files_in(on_disk, "chunks")] == [value.tobytes()]


def test_other_writes_stay_in_the_page_cache(on_disk, tmp_path):
    remote = Store(tmp_path / "remote")
    remote._repository.local._mount = Mount("nfs4")
    for store in (Store(on_disk.location, durable=False), remote):
        assert direct_writes(lambda store=store: store.save("v", weights(ODD))) == []
        assert_same(store.load("v"), weights(ODD))


@pytest.mark.parametrize(
    ("call", "code"), [("fcntl", errno.EINVAL), ("write", errno.EINVAL), ("write", errno.EFAULT)]
)
def test_a_refused_direct_write_is_made_the_plain_way(on_disk, call, code):
    refused = []

    def is_refused(name, given):
        if name == call and (given[2] == os.O_DIRECT if name == "fcntl" else is_direct(given[0])):
            refused.append(name)
            return True
        return False

    with syscalls.failing(is_refused, code):
        on_disk.save("v", weights(ODD))
    assert refused == [call]
    assert_same(on_disk.load("v"), weights(ODD))


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_direct_write_that_fails_fails_the_save(on_disk, code):
    with (
        syscalls.failing(lambda name, given: name == "write" and is_direct(given[0]), code),
        pytest.raises(OSError, match=os.strerror(code)),
    ):
        on_disk.save("v", weights(ODD))
    assert on_disk.names() == files_in(on_disk, "tmp") == files_in(on_disk, "chunks") == []


def test_a_short_direct_write_is_completed(on_disk):
    def shorten(name, real, arguments):
        if name == "write" and is_direct(arguments[0]):
            return real(arguments[0], 8192)
        return real(*arguments)

    with syscalls.intercepted(shorten):
        on_disk.save("v", weights(ODD))
    assert_same(on_disk.load("v"), weights(ODD))


def test_a_large_save_syncs_while_it_writes_and_fails_if_that_does(on_disk, monkeypatch):
    monkeypatch.setattr(Mount, "suits_syncfs", lambda _: True)
    value = [np.full(MIB // 8, n) for n in range(40)]
    with syscalls.failing(lambda name, _: name == "fsync"), pytest.raises(OSError, match="/tmp/w"):
        on_disk.save("v", value)
    assert files_in(on_disk, "chunks") == files_in(on_disk, "tmp") == []


def test_a_cold_load_leaves_its_chunks_in_the_page_cache(on_disk):
    value = [weights(size, seed) for seed, size in enumerate([20_000, 100_000] * 10 + [3 * MIB])]
    on_disk.save("v", value)
    evict(chunks := Path(on_disk.location, "chunks"))
    assert not may_be_cached(chunks)
    assert_same(on_disk.load("v"), value)
    for path in files_in(on_disk, "chunks"):
        with path.open("rb") as file:
            assert cached_bytes(file.fileno(), 0, size := path.stat().st_size) >= size
    flip(chunk := files_in(on_disk, "chunks")[0], 0)
    evict(chunks)
    with pytest.raises(CorruptError, match=chunk.name):
        on_disk.load("v")


@pytest.mark.parametrize("is_batch", [True, False], ids=["in a batch", "alone"])
def test_a_cold_chunk_is_fetched_whole_and_a_warm_one_is_not(on_disk, is_batch):
    on_disk.save("v", weights(MIB))
    snapshot = on_disk._repository.snapshot("v")
    [read_alone] = snapshot.stream(snapshot.node())
    for expected in ([HUGE_PAGE] * 2, []):
        with syscalls.recorded(also=["madvise"]) as calls:
            on_disk.load("v") if is_batch else read_alone()
        advised = [given for name, given, _ in calls if name == "madvise"]
        assert [size for _, size, advice in advised if advice == MADV_POPULATE_READ] == expected


def test_a_cold_pack_is_fetched_whole_after_a_few_reads_and_not_before(on_disk):
    save_dataset(on_disk, "d", elements := [weights(3000, seed) for seed in range(600)])
    evict(pack := files_in(on_disk, "chunks")[0])
    data = Dataset(on_disk, "d")
    with open(pack) as file:
        for indexes, is_whole in (([300], False), (range(0, 600, 100), True)):
            assert_same(data[indexes], [elements[index] for index in indexes])
            assert (cached_bytes(file.fileno(), 0, 0) >= pack.stat().st_size) == is_whole


def test_only_a_cached_file_is_read_without_waiting(on_disk, tmp_path):
    (path := tmp_path / "file").write_bytes(data := noise(50_000))
    assert engine.read_if_cached(str(path), 50_000, False) == data
    os.mkfifo(tmp_path / "pipe")
    for refused, most in ((path, 49_999), (tmp_path, MIB), (tmp_path / "pipe", MIB), ("none", MIB)):
        assert engine.read_if_cached(str(refused), most, False) is None


def test_only_frames_that_new_arrays_cover_get_huge_pages_and_each_once():
    memory = huge_memory(42 * MIB)
    memory = memory[-memory.ctypes.data % HUGE_PAGE :]
    spans = [(n * MIB + 64, (n + 1) * MIB) for n in (*range(1, 20), 24)] + [(29 * MIB, 37 * MIB)]
    chunk, files = Chunk("0" * 64, 8 * MIB), {"0" * 64: OpenFile(bytes(8 * MIB))}
    jobs = [Read(chunk, memory[start:stop], 0, stop - start) for start, stop in spans]
    frames = {MADV_COLLAPSE: [], MADV_HUGEPAGE: []}

    def note(name, real, arguments):
        address, size, advice = arguments
        start = address - memory.ctypes.data
        frames[advice] += range(start // MIB, (start + size) // MIB, 2)

    with syscalls.intercepted(note, also=["madvise"]):
        assert not any(engine.read(jobs, files, Check.NOTHING, Destination.FRESH))
    assert sorted(frames[MADV_COLLAPSE]) == list(range(2, 20, 2))
    assert frames[MADV_HUGEPAGE] == [30, 32, 34]
