"""Writes to one name land in call order: from tasks, callbacks and signal handlers too."""

import asyncio
import itertools
import os
import signal
import subprocess
import threading

import anyio
import numpy as np
import pytest

from casstore import AsyncStore, ConflictError, Store
from casstore._repository import locks
from casstore._repository.ordering import Ticket
from casstore.datasets import Dataset, DatasetWriter, save_dataset
from tests.helpers import MIB, ROOT, python, run_python, weights
from tests.trials import syscalls


def writes_held(store):
    return locks.collecting(store._repository.local, 5)


def in_pieces(store):
    with store.writer("v") as writer:
        writer[()] = "later"


def by_dcp(store):
    import torch.distributed.checkpoint as dcp

    from casstore.integrations.torch import StorageWriter

    dcp.save({"step": "later"}, storage_writer=StorageWriter(store, "v"))


def by_pull(store):
    Store(f"{store.location}-source").save("v", "later")
    store.pull(f"{store.location}-source", replace=True)


LATER = {
    "save": lambda store: store.save("v", "later"),
    "background": lambda store: store.save_in_background("v", "later").result(),
    "copy": lambda store: store.copy("later", "v"),
    "writer": in_pieces,
    "pull": by_pull,
    "dcp": by_dcp,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("in_a_callback", [False, True], ids=["directly", "in a callback"])
@pytest.mark.parametrize("kind", LATER)
def test_an_older_background_save_does_not_land_on_a_later_write(store, kind, in_a_callback):
    store.save("later", "later")
    with writes_held(store):
        first = store.save_in_background("busy", weights(8 * MIB))
        store.save_in_background("busy too", weights(8 * MIB, 1))
        older = store.save_in_background("v", "older")
        if in_a_callback:
            first.add_done_callback(lambda _: LATER[kind](store))
    if not in_a_callback:
        LATER[kind](store)
    store.close()
    assert older.exception() is None
    assert store.load("v") in ("later", {"step": "later"})


@pytest.mark.parametrize(
    "write", [lambda s: save_dataset(s, "v", [1]), lambda s: DatasetWriter(s, "v")]
)
def test_a_dataset_comes_after_a_background_save(store, write):
    store.save_in_background("busy", weights(8 * MIB))
    store.save_in_background("v", "older")
    with pytest.raises(ConflictError, match="holds a value"):
        write(store)
    store.save_in_background("v", "older")
    store.delete("v")
    save_dataset(store, "v", [1])
    store.close()
    assert list(Dataset(store, "v")) == [1]


@pytest.mark.asyncio
async def test_tasks_write_in_the_order_of_their_calls(tmp_path):
    async with AsyncStore(tmp_path) as store:
        await asyncio.gather(
            store.save("v", weights(8 * MIB), overwrite=False),
            store.delete("v"),
            store.save_in_background("v", "first", overwrite=False),
            store.copy("v", "w"),
            *(store.save("v", np.full(MIB // (1 + 99 * n), n)) for n in range(30)),
        )
    assert (store.sync.load("w"), store.sync.load("v")[0]) == ("first", 29)


def test_a_pull_does_not_land_on_a_save_that_was_called_later(store, tmp_path, monkeypatch):
    from casstore._repository.transfer.objects import Copier

    def save_meanwhile(*arguments, real=Copier.copy):
        (thread := threading.Thread(target=store.save, args=("v", "later"))).start()
        thread.join()
        real(*arguments)

    Store(tmp_path / "source").save("v", weights(100_000))
    monkeypatch.setattr(Copier, "copy", save_meanwhile)
    assert store.pull(tmp_path / "source", replace=True).conflicting_names == ["v"]
    assert store.load("v") == "later"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_save_does_not_land_on_one_that_was_called_later(store):
    import torch.distributed.checkpoint as dcp

    from casstore.integrations.torch import StorageWriter

    reached, resume = threading.Event(), threading.Event()

    class Slow(StorageWriter):
        def write_data(self, plan, planner):
            reached.set()
            resume.wait()
            return super().write_data(plan, planner)

    future = dcp.async_save({"step": "older"}, storage_writer=Slow(store, "v"))
    reached.wait()
    store.save("v", "later")
    resume.set()
    future.result()
    assert store.load("v") == "later"


def test_callbacks_run_in_order_and_may_queue_saves_past_a_full_backlog(store, monkeypatch):
    monkeypatch.setattr("casstore._values.background._BACKLOG_BYTES", 100)
    called = []

    def point_at(future):
        called.append(future.result().name)
        for _ in range(3):
            store.save_in_background("latest", [weights(100), future.result().name])
        store.close()

    with writes_held(store):
        for name in "ab":
            store.save_in_background(name, weights(100)).add_done_callback(point_at)
    store.close()
    assert (called, store.load("latest")[1]) == (["a", "b"], "b")


def test_exit_waits_for_what_callbacks_save(tmp_path):
    code = """
        import sys, numpy, casstore
        store, array = casstore.Store(sys.argv[1]), numpy.arange(5_000_000)
        first = store.save_in_background("v", array)
        first.add_done_callback(lambda _: store.save_in_background("latest", array + 1))
        store.save_in_background("w", array + 2)
    """
    assert run_python(code, tmp_path, timeout=60).stderr == ""
    assert [each[0] for each in Store(tmp_path).load_many(["v", "latest", "w"])] == [0, 1, 2]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, ZeroDivisionError])
def test_leaving_with_an_error_keeps_that_error(store, kind, caplog):
    store.save("v", 0)
    with pytest.raises(kind) as raised, store:
        store.save_in_background("v", 1, overwrite=False)
        store.save_in_background("w", weights(4 * MIB))
        raise kind
    assert "'v' failed too" in raised.value.__notes__[0] and "'v' failed" in caplog.text
    assert store.exists("w")


@pytest.mark.anyio
async def test_leaving_on_cancellation_stays_a_cancellation(tmp_path, caplog):
    with anyio.CancelScope() as scope:
        async with AsyncStore(tmp_path) as store:
            await store.save("v", 0)
            await store.save_in_background("v", 1, overwrite=False)
            scope.cancel()
            await anyio.sleep(60)
    assert scope.cancelled_caught and "'v' failed" in caplog.text


@pytest.fixture
def on_sigterm():
    previous = signal.getsignal(signal.SIGTERM)
    yield lambda handle: signal.signal(signal.SIGTERM, lambda *_: handle())
    signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize("call", ["save", "delete", "gc"])
def test_a_handler_saves_whichever_system_call_is_under_way(store, on_sigterm, call):
    entered, handled = threading.Event(), threading.Event()
    on_sigterm(lambda: (entered.set(), store.save("v", "handler"), handled.set()))
    arguments = {"save": ("v", weights(100_000)), "delete": ("v",), "gc": ()}[call]
    for number in itertools.count(1):
        store.save("v", weights(100_000, 1))
        store.save("v", "old")
        entered.clear(), handled.clear()
        calls = itertools.count(1)

        def hook(name, real, given, calls=calls, number=number):
            if next(calls) == number and not entered.is_set():
                os.kill(os.getpid(), signal.SIGTERM)
                assert entered.wait(60)
            return None if name == "fsync" else real(*given)

        with syscalls.intercepted(hook):
            getattr(store, call)(*arguments)
        if not entered.is_set():
            assert number > 10
            break
        assert handled.is_set() and store.load("v") == "handler"


def test_a_handler_may_close_the_dataset_that_is_being_written(tmp_path):
    code = """
        import itertools, signal, sys, casstore, casstore.datasets
        writer = casstore.datasets.DatasetWriter(casstore.Store(sys.argv[1]), "d")
        signal.signal(signal.SIGTERM, lambda *_: (writer.close(), sys.exit(0)))
        for number in itertools.count():
            writer.append(number)
            if number % 50 == 49:
                writer.flush()
                print(number + 1, flush=True)
    """
    for trial in range(6):
        command = python(code, root := tmp_path / str(trial))
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as child:
            flushed = [int(child.stdout.readline()) for _ in range(trial + 1)]
            child.terminate()
            flushed += map(int, child.stdout)
        data = Dataset(Store(root), "d")
        assert child.returncode == 0 and data.complete
        assert list(data) == list(range(len(data))) and len(data) >= flushed[-1]


@pytest.mark.parametrize("same_name", [False, True])
def test_a_call_examines_few_of_the_open_tickets(store, monkeypatch, same_name):
    tickets = [store._repository.ticket("v" if same_name else str(n)) for n in range(3000)]
    for ticket in tickets:
        ticket.start()
    examined, real = [], Ticket.is_behind
    monkeypatch.setattr(Ticket, "is_behind", lambda *both: examined.append(1) or real(*both))
    try:
        with store._repository.ticket("v") as last:
            assert last.must_wait() == same_name
        assert len(tickets[0]._earlier()) == 0 and len(examined) < 20
    finally:
        for ticket in tickets:
            ticket.close()
