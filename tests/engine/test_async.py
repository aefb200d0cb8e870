import asyncio
import inspect
import io
import threading

import aiofiles
import anyio
import numpy as np
import pytest
from blake3 import blake3

from casstore import AsyncStore, ConflictError, CorruptError, LimitError, NotFoundError, Store
from casstore._repository import locks
from tests.engine.test_blobs import EMPTY, reusing_one_buffer
from tests.helpers import MIB, assert_same, files_in, flip, noise, weights


@pytest.fixture
def awaited(store):
    return AsyncStore(store.location)


def test_both_faces_have_the_same_methods():
    not_awaited = ("__init__", "stream", "iter_names", "open", "reader", "writer")
    for name, method in inspect.getmembers(Store, inspect.isfunction):
        if not name.startswith("_") or name == "__init__":
            twin = getattr(AsyncStore, name)
            assert inspect.signature(twin).parameters == inspect.signature(method).parameters
            assert inspect.iscoroutinefunction(twin) == (name not in not_awaited)


@pytest.mark.anyio
async def test_the_backend_is_the_one_named(anyio_backend):
    from casstore._runtime.jobs import on_asyncio

    assert on_asyncio() == (anyio_backend == "asyncio")


@pytest.mark.anyio
async def test_every_method(tmp_path):
    value, large = {"w": weights(100_000), "step": 1}, noise(5 * MIB)
    async with AsyncStore(tmp_path, compression="zstd") as store:
        small = await store.put(b"small")
        digests = await store.put_many([large, b""])
        assert await store.get(small) == b"small"
        assert (await store.get_many(digests) == [large, b""]) is True
        assert (b"".join([piece async for piece in store.stream(digests[0])]) == large) is True
        await store.delete_blob(small)
        assert not await store.has_blob(small)
        assert await store.digests() == sorted(digests)

        saved = await store.save("a", value, meta={"note": 1})
        assert saved == await store.info("a") == store.sync.info("a")
        with pytest.raises(ConflictError):
            await store.save("a", 0, overwrite=False)
        await store.copy("a", "b")
        future = await store.save_in_background("c", value)
        assert (await future).name == "c"
        assert_same(await store.load("b"), value)
        assert_same(await store.load_many(["a", "c"]), [value, value])
        assert_same(await store.load_slice("a", "w", np.s_[5:9]), value["w"][5:9])
        await store.delete("a", if_version=saved.version)
        assert (await store.names(), await store.exists("a")) == (["b", "c"], False)
        assert (await store.gc()).removed_chunks == 0
        assert (await store.check()).ok
        assert (await store.stats()).names == 2


@pytest.mark.anyio
async def test_stream_sources(awaited, tmp_path, anyio_backend):
    data = noise(9 * MIB)
    (path := tmp_path / "file").write_bytes(data)

    async def generator():
        for piece in reusing_one_buffer(data):
            await anyio.lowlevel.checkpoint()
            yield piece

    async with await anyio.open_file(path, "rb") as file:
        for source in (path, file, generator(), reusing_one_buffer(data), io.BytesIO(data), [data]):
            assert await awaited.put_stream(source) == blake3(data).hexdigest()
    with pytest.raises(LimitError):
        await awaited.put_stream(path, max_bytes=5 * MIB)
    assert files_in(awaited, "tmp") == []
    with pytest.raises(TypeError, match="needs AsyncStore"):
        awaited.sync.put_stream(generator())


@pytest.mark.asyncio
async def test_aiofiles_handles_and_asyncio_streams_are_sources(awaited, tmp_path):
    data = noise(5 * MIB)
    (path := tmp_path / "file").write_bytes(data)
    reader = asyncio.StreamReader()
    reader.feed_data(data)
    reader.feed_eof()
    async with aiofiles.open(path, "rb") as file:
        for source in (file, reader):
            assert await awaited.put_stream(source) == blake3(data).hexdigest()


@pytest.mark.anyio
async def test_errors_reach_the_caller(awaited):
    with pytest.raises(NotFoundError):
        await awaited.get(EMPTY)
    with pytest.raises(NotFoundError):
        await anext(awaited.stream(EMPTY))
    digest = await awaited.put(b"data")
    flip(files_in(awaited, "blobs")[0], 0)
    with pytest.raises(CorruptError):
        await awaited.get(digest)
    stream = awaited.stream(digest)
    with pytest.raises(CorruptError):
        await anext(stream)
    with pytest.raises(RuntimeError, match="has failed"):
        await anext(stream)


@pytest.mark.anyio
async def test_the_loop_runs_while_a_call_waits(awaited):
    async with anyio.create_task_group() as group:
        with locks.collecting(awaited.sync._repository.local, 5):
            group.start_soon(awaited.save, "v", 1)
            await anyio.sleep(0.05)
            assert not await awaited.exists("v")
    assert await awaited.load("v") == 1


@pytest.mark.anyio
async def test_a_blocking_source_runs_off_the_loop(awaited):
    def source():
        yield threading.current_thread().name.encode()

    assert await awaited.get(await awaited.put_stream(source())) != b"MainThread"


@pytest.mark.asyncio
async def test_queued_saves_do_not_wait_for_a_snapshot_that_is_queued_behind_them(awaited):
    saves = [awaited.save("v", number) for number in range(100)]
    *_, future = await asyncio.wait_for(
        asyncio.gather(*saves, awaited.save_in_background("v", 0)), 60
    )
    assert (await future).name == "v"


@pytest.mark.anyio
async def test_background_saves_commit_in_the_order_of_their_calls(awaited):
    async with awaited, anyio.create_task_group() as group:
        for value in (weights(8 * MIB), "last"):
            group.start_soon(awaited.save_in_background, "v", value)
            await anyio.wait_all_tasks_blocked()
    assert awaited.sync.load("v") == "last"
