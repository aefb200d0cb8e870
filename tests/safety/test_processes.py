"""Forks, start methods, descriptor limits, and arrays that change under a save."""

import os
import threading

import numpy as np
import pytest

from casstore import Store
from tests.helpers import MIB, python, run_python


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_started_in_the_midst_of_heavy_use(tmp_path, method):
    (script := tmp_path / "script.py").write_text(
        python("""
        import asyncio, multiprocessing, sys, threading, numpy, casstore

        def work(store, awaited, rank):
            array = numpy.full(3_000_000, rank)
            store.save_in_background(f"rank/{rank}", array)
            store.close()
            assert (asyncio.run(awaited.load(f"rank/{rank}")) == array).all()
            assert len(store.get(store.put(bytes(40 << 20)))) == 40 << 20
            store.delete(f"rank/{rank}")
            store.gc()

        def churn(store, stop):
            while not stop.is_set():
                store.save_in_background("busy", numpy.arange(3_000_000))
                store.save("also busy", numpy.ones(2_000_000))
                store.load("also busy")

        if __name__ == "__main__":
            awaited = casstore.AsyncStore(sys.argv[1], compression="zstd")
            store, stop = awaited.sync, threading.Event()
            store.get(asyncio.run(awaited.put(bytes(40 << 20))))
            threading.Thread(target=churn, args=(store, stop)).start()
            context = multiprocessing.get_context(sys.argv[2])
            workers = [context.Process(target=work, args=(store, awaited, r)) for r in range(4)]
            for worker in workers:
                stop.wait(0.03)
                worker.start()
            for worker in workers:
                worker.join()
            stop.set()
            assert [worker.exitcode for worker in workers] == [0] * 4
        """)[2]
    )
    launch = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    run_python(launch, script, tmp_path / "store", method, timeout=120)
    assert Store(tmp_path / "store").check().ok


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_thousands_of_awaits_under_a_low_descriptor_limit(tmp_path, backend):
    run_python(
        """
        import resource, sys, threading, anyio, numpy, casstore
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

        async def work(store, number):
            data = b"%d" % number
            if number % 3 == 0:
                array = numpy.full(10_000, number)
                await store.save(str(number), [array, -array])
                assert ((await store.load(str(number)))[1] == -number).all()
            elif number % 3 == 1:
                assert await store.get(await store.put(data)) == data
            else:
                path = f"{store.location}/in/{number}"
                digest = await store.put_stream([data] if number % 2 else path)
                assert [piece async for piece in store.stream(digest)] == [data]
            assert threading.active_count() < 100

        async def main():
            async with casstore.AsyncStore(sys.argv[1]) as store:
                await anyio.Path(store.location, "in").mkdir()
                for number in range(2, 2400, 6):
                    await anyio.Path(store.location, "in", str(number)).write_text(str(number))
                async with anyio.create_task_group() as group:
                    for number in range(2400):
                        group.start_soon(work, store, number)
                assert (len(await store.names()), len(await store.digests())) == (800, 1600)

        anyio.run(main, backend=sys.argv[2])
        """,
        tmp_path,
        backend,
    )


def test_what_changes_under_a_write_is_still_stored_under_its_own_hash(any_store):
    array, stop = np.zeros(5 * MIB, np.int32), threading.Event()

    def mutate():
        while not stop.is_set():
            np.add(array, 1, out=array)

    (thread := threading.Thread(target=mutate)).start()
    try:
        for round_ in range(3):
            any_store.save(str(round_), [array, array[:1000]])
            any_store.put_many([array, array[:MIB], array[:1000]])
            any_store.put_stream([array])
    finally:
        stop.set()
        thread.join()
    assert any_store.check().ok
    assert any(len(np.unique(any_store.load(name)[0])) > 1 for name in any_store.names())


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as two users needs root")
def test_two_users_share_a_group_store():
    run_python("""
        import os, tempfile, numpy, casstore

        def as_user(user, work):
            if (child := os.fork()) == 0:
                os.setgroups([50_000]), os.setgid(user), os.setuid(user), os.umask(0o077)
                work(casstore.Store(root))
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def first(store):
            store.save("run/a", numpy.arange(99_999))
            store.put(b"data")

        def second(store):
            store.save("run/b", store.load("run/a"))
            store.save("run/a", 0)
            store.delete("run/b")
            store.delete_blob(store.put(b"data"))
            assert store.gc().removed_chunks == 1 and store.check().ok

        with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as other:
            first(casstore.Store(other)), second(casstore.Store(other))  # imports all, as root
            os.chown(root, 0, 50_000), os.chmod(root, 0o2770)
            as_user(50_001, first)
            as_user(50_002, second)
    """)
