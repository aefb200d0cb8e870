"""`store.writer()` and `store.reader()`."""

import gc
import subprocess
import tracemalloc
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

from casstore import (
    AsyncStore,
    ConflictError,
    CorruptError,
    LimitError,
    MismatchError,
    NotFoundError,
    ReadOnlyError,
    Store,
    UnsupportedValueError,
)
from casstore.datasets import save_dataset
from tests.helpers import (
    MIB,
    ROOT,
    assert_same,
    files_in,
    flip,
    noise,
    open_descriptors,
    python,
    weights,
)


def state():
    model = OrderedDict(large=weights(100_000), small=weights(9), empty=np.zeros((0, 3)))
    return {"model": model, 7: [weights(70_000, 1), "text"], "step": 1, "file": noise(100_000)}


def test_it_stores_what_save_would(place):
    store = Store(place.location, compression="zstd")
    with store.writer("v", meta={"loss": 0.5}) as writer:
        for key, subtree in state().items():
            writer[key] = subtree
            assert not store.exists("v")
    assert_same(store.load("v"), state())
    assert writer.info == store.info("v") and writer.info.meta == {"loss": 0.5}
    store.save("saved", state(), meta={"loss": 0.5})
    pieced, saved = (store._repository.snapshot(name).manifest for name in ("v", "saved"))
    assert (pieced.table, pieced.document) == (saved.table, saved.document)
    assert pieced.inline_digest == saved.inline_digest and place.paths("tmp") == []


def test_paths_make_dicts_and_a_key_may_be_set_again(store):
    with store.writer("v") as writer:
        writer["a", "b", 0] = weights(100_000, 1)
        writer["list"] = [1]
        writer["list", 1] = weights(5)
        writer["a", "b", 0] = 2
        writer["gone"] = weights(5)
        del writer["gone"]
    assert_same(store.load("v"), {"a": {"b": {0: 2}}, "list": [1, weights(5)]})
    assert store.gc().removed_chunks == 1
    with store.writer("bare") as writer:
        writer[()] = weights(3)
    with store.writer("empty"):
        pass
    assert_same(store.load_many(["bare", "empty"]), [weights(3), {}])


def test_a_piece_is_stored_at_once_and_its_array_may_be_reused(store):
    with store.writer("v") as writer:
        for size in (5, 100_000):
            buffer = np.empty(size)
            for number in range(3):
                buffer[:] = number
                writer[size, number] = buffer
    assert_same(
        store.load("v"), {s: {n: np.full(s, float(n)) for n in range(3)} for s in (5, 100_000)}
    )


@pytest.mark.parametrize("size", [60_000, MIB])
def test_memory_stays_bounded(tmp_path, monkeypatch, size):
    monkeypatch.setattr("casstore._values.saving._INLINE_BUDGET", MIB)
    store, count = Store(tmp_path, durable=False), 32 * MIB // size
    tracemalloc.start()
    try:
        with store.writer("v") as writer:
            for number in range(count):
                writer[number] = np.full(size // 8, number)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * MIB
    assert [each[-1] for each in store.load("v").values()] == list(range(count))


def test_an_exception_commits_nothing_and_frees_the_pieces(store):
    store.save("v", "old")
    descriptors = open_descriptors()
    with pytest.raises(ZeroDivisionError), store.writer("v") as writer:
        writer["w"] = weights(100_000)
        raise ZeroDivisionError
    assert (store.load("v"), store.gc().removed_chunks) == ("old", 1)
    assert (files_in(store, "tmp"), open_descriptors()) == ([], descriptors)
    for use in (lambda: writer.info, lambda: writer.set("w", 1), writer.__enter__):
        with pytest.raises(ValueError, match="the writer of 'v'"):
            use()


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("bad", {"w": weights(100_000), "f": print}, UnsupportedValueError, r"\['bad'\]\['f'\]"),
        (1.5, 0, TypeError, "a key is"),
        (("step", "below"), 0, MismatchError, "not a container"),
        (("list", 2), 0, MismatchError, "list of 1"),
        (("list", "a"), 0, MismatchError, "list of 1"),
        (("a",) * 101, 0, LimitError, "nesting"),
        (("a",) * 99, [[0]], LimitError, "nesting"),
    ],
)
def test_a_refused_piece_leaves_the_writer_as_it_was(store, key, value, error, message):
    with store.writer("v") as writer:
        writer["step"], writer["list"] = 1, [0]
        with pytest.raises(error, match=message):
            writer[key] = value
    assert (store.load("v"), files_in(store, "chunks")) == ({"step": 1, "list": [0]}, [])


def test_it_holds_no_lock_and_gc_spares_its_pieces(store):
    store.save("garbage", [weights(100_000), weights(100_000, 1)])
    store.save("base", {"kept": weights(100_000, 2)})
    store.delete("garbage")
    with store.writer("v", source="base") as writer:
        writer["found in place"], writer["new"] = weights(100_000), weights(100_000, 3)
        store.delete("base")
        store.save("v", "meanwhile")
        assert store.gc(timeout=0).removed_chunks == 1
    assert_same(list(store.load("v").values()), [weights(100_000, n) for n in (2, 0, 3)])
    store.delete("v")
    assert store.gc().removed_chunks == 3


def test_pieces_that_were_removed_all_the_same_stop_the_commit(store):
    store.save("v", "old")
    with pytest.raises(ConflictError, match="1 of its chunks"), store.writer("v") as writer:
        writer["w"] = weights(100_000)
        files_in(store, "chunks")[0].unlink()
    assert store.load("v") == "old"


def test_the_pieces_of_a_killed_or_dropped_writer_are_garbage(store):
    code = """
        import sys, numpy, casstore
        with casstore.Store(sys.argv[1]).writer("v") as writer:
            writer["w"] = numpy.arange(100_000)
            print(flush=True)
            input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(code, store.location), cwd=ROOT, **pipes) as child:
        child.stdout.readline()
        assert store.gc(timeout=0).removed_chunks == 0
        child.kill()
    store.writer("v").__enter__()["w"] = weights(100_000)
    gc.collect()
    assert (store.gc().removed_chunks, store.names(), files_in(store, "tmp")) == (2, [], [])


def test_it_starts_from_a_source_without_copying_it(store):
    store.save_in_background("v", state(), meta="kept")
    with store.writer("v", source="v") as writer:
        writer["model", "small"], writer["step"] = weights(4), 2
        del writer["file"]
    expected = state() | {"step": 2}
    expected["model"]["small"] = weights(4)
    del expected["file"]
    assert_same(store.load("v"), expected)
    assert (writer.info.meta, len(files_in(store, "chunks"))) == ("kept", 3)
    with store.writer("w", source="v", meta="new") as writer:
        pass
    assert store.info("w").meta == "new"


def test_damage_in_a_source_is_not_spread_and_can_be_replaced(store):
    store.save("bad", {"w": weights(100_000)})
    store.save("v", "valid")
    flip(files_in(store, "chunks")[0], 5)
    with pytest.raises(CorruptError), store.writer("v", source="bad") as writer:
        writer["step"] = 1
    assert store.load("v") == "valid"
    with store.writer("v", source="bad") as writer:
        writer["w"] = 0
    assert store.load("v") == {"w": 0}


def test_what_cannot_work_is_refused_before_any_piece(store):
    store.save("v", 0)
    save_dataset(store, "data", [1])
    for options, error in (
        ({"overwrite": False}, ConflictError),
        ({"if_version": "0"}, ConflictError),
        ({"source": "absent"}, NotFoundError),
        ({"source": "data"}, UnsupportedValueError),
        ({"meta": weights(3)}, UnsupportedValueError),
    ):
        with pytest.raises(error), store.writer("v", **options):
            pytest.fail("it opened")
    with pytest.raises(ReadOnlyError):
        Store(store.location, read_only=True).writer("v")
    assert files_in(store, "tmp") == []


def test_conditions_hold_at_the_commit(store):
    for options in (lambda: {"overwrite": False}, lambda: {"if_version": store.info("v").version}):
        with pytest.raises(ConflictError), store.writer("v", **options()):
            store.save("v", "rival")
    assert store.load("v") == "rival"


def test_threads_set_different_keys(store):
    with store.writer("v") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: writer.set(("w", n), weights(20_000 * (n % 3), n)), range(40)))
        assert store.gc().removed_chunks == 0
    found = store.load("v")["w"]
    assert_same([found[n] for n in range(40)], [weights(20_000 * (n % 3), n) for n in range(40)])


def test_a_reader_stays_on_its_version(place):
    store = Store(place.location)
    info = store.save("v", state(), meta="note")
    with store.reader("v") as reader:
        store.save("v", {"step": 2})
        assert (reader.info, reader.keys(), list(reader)) == (info, [*state()], [*state()])
        assert_same({key: reader[key] for key in reader}, state())
        assert_same(reader["model", "small"], weights(9))
        assert_same(reader.load_slice((7, 0), np.s_[5:9]), weights(70_000, 1)[5:9])
        assert ("model", "large") in reader and "absent" not in reader
        with pytest.raises(NotFoundError, match="no key 'absent'"):
            reader["absent"]
    with pytest.raises(ValueError, match="inside its `with`"):
        reader["step"]


def test_a_reader_reads_only_its_piece_and_tells_damage_from_collection(store):
    store.save("v", {"a": weights(100_000), "b": weights(100_001)})
    flip(max(files_in(store, "chunks"), key=lambda path: path.stat().st_size), 5)
    with Store(store.location, read_only=True).reader("v") as reader:
        assert_same(reader["a"], weights(100_000))
        with pytest.raises(CorruptError, match="'v' is damaged"):
            reader["b"]
        store.save("v", {"a": weights(100_000, 1)})
        store.gc(timeout=0)
        with pytest.raises(ConflictError, match="replaced and collected"):
            reader["a"]


@pytest.mark.extras
def test_a_reader_of_a_bare_array_of_a_dataset_and_of_nothing(store):
    store.save("v", weights(9))
    save_dataset(store, "data", [1])
    with store.reader("v") as reader:
        assert reader.keys() == [()]
        assert type(reader.load((), framework="torch")).__module__ == "torch"
    for name, error in (("data", UnsupportedValueError), ("absent", NotFoundError)):
        with pytest.raises(error), store.reader(name):
            pytest.fail("it opened")


@pytest.mark.anyio
async def test_the_awaited_twins(tmp_path):
    store = AsyncStore(tmp_path)
    async with store.writer("v", meta=1) as writer, anyio.create_task_group() as group:
        for key, subtree in state().items():
            group.start_soon(writer.set, key, subtree)
        with pytest.raises(TypeError, match="await writer.set"):
            writer["step"] = 2
    async with store.reader("v") as reader:
        assert reader.info == writer.info and set(reader.keys()) == set(state())
        assert_same({key: await reader[key] for key in state()}, state())
        assert_same(await reader.load_slice(("model", "large"), 3), np.asarray(weights(100_000)[3]))


@pytest.mark.anyio
async def test_a_cancelled_writer_commits_nothing(tmp_path):
    store = AsyncStore(tmp_path)
    with anyio.CancelScope() as scope:
        async with store.writer("v") as writer:
            await writer.set("w", weights(100_000))
            scope.cancel()
    assert (await store.names(), (await store.gc()).removed_chunks) == ([], 1)
    assert files_in(store, "tmp") == []
