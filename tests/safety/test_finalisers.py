"""A finaliser may use a store at any point. Its call finishes or raises, and never hangs."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from casstore import ConflictError, Store
from casstore._repository.transaction import Change
from casstore._runtime import finalisers
from tests.helpers import run_python, weights
from tests.trials.workload import in_one_batch


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(finalisers, "PATIENCE_SECONDS", 0.05)


def in_a_collection(call):
    """Have the garbage collector run `call` on this thread, and return its result or its error."""

    class Cycle:
        pass

    def finalise():
        try:
            outcomes.append(call())
        except Exception as error:
            outcomes.append(error)

    outcomes, garbage = [], Cycle()
    garbage.me = garbage
    weakref.finalize(garbage, finalise)
    del garbage
    gc.collect()
    return outcomes[0]


def while_committing(monkeypatch, name, call):
    """Run `call` while the next write of `name` holds its locks. Return a list for its result."""
    apply, pending, outcomes = Change.apply, [call], []

    def interrupted(change):
        if change.name == name and pending:
            outcomes.append(pending.pop()())
        apply(change)

    monkeypatch.setattr(Change, "apply", interrupted)
    return outcomes


def save_in_a_batch(store):
    with in_one_batch(store._saves(), 2), ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda name: store.save(name, 1), ["v", "w"]))


WRITES = {
    "alone": lambda store: store.save("v", 1),
    "in a batch": save_in_a_batch,
    "in the background": lambda store: store.save_in_background("v", 1).result(),
}
CALLS = {
    "delete": lambda store: store.delete("v"),
    "save": lambda store: store.save("v", 2),
    "save through another object": lambda store: Store(store.location).save("v", 2),
    "gc": lambda store: store.gc(),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_it_raises_if_it_needs_the_write_that_it_interrupted(store, monkeypatch, write, call):
    store.save("v", weights(100_000))
    store.save("v", 0)  # without garbage, gc() would need no lock
    outcomes = while_committing(monkeypatch, "v", lambda: in_a_collection(lambda: call(store)))
    write(store)
    assert isinstance(outcomes[0], ConflictError)
    assert "a finaliser cannot use the store now" in str(outcomes[0])
    assert store.load("v") == 1


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_it_finishes_if_it_needs_nothing_of_that_write(store, monkeypatch, write):
    store.save("spill", weights(100_000))
    outcomes = while_committing(
        monkeypatch, "v", lambda: in_a_collection(lambda: store.delete("spill"))
    )
    write(store)
    assert not isinstance(outcomes[0], Exception)
    assert (store.exists("spill"), store.load("v")) == (False, 1)


def test_it_waits_for_a_write_on_another_thread(store, monkeypatch):
    has_locks, may_commit = threading.Event(), threading.Event()
    while_committing(monkeypatch, "v", lambda: has_locks.set() or may_commit.wait())
    with ThreadPoolExecutor(1) as threads:
        saved = threads.submit(store.save, "v", 1)
        has_locks.wait()
        threading.Timer(6 * finalisers.PATIENCE_SECONDS, may_commit.set).start()
        assert not isinstance(in_a_collection(lambda: store.delete("v")), Exception)
        saved.result()
    assert not store.exists("v")


def test_only_the_collecting_thread_is_in_a_finaliser():
    with ThreadPoolExecutor(1) as threads:
        threads.submit(gc.collect, 0).result()

        def ask_both():
            return finalisers.in_finaliser(), threads.submit(finalisers.in_finaliser).result()

        assert in_a_collection(ask_both) == (True, False)
    assert not finalisers.in_finaliser()


def test_at_exit_it_does_not_wait_for_a_stopped_thread(tmp_path):
    program = """
        import os, sys, threading
        from casstore import Store
        from casstore._repository.transaction import Change
        from casstore._runtime import finalisers

        finalisers.PATIENCE_SECONDS = 0.05
        store, has_locks, apply = Store(sys.argv[1]), threading.Event(), Change.apply
        store.save_many({"v": 0, "spill": 0})

        class Owner:
            def __init__(self, name):
                self.store, self.name, self.write = store, name, os.write

            def __del__(self):
                try:
                    self.store.delete(self.name)
                    self.write(1, b"deleted ")
                except Exception as error:
                    self.write(1, type(error).__name__.encode() + b" ")

        # The thread must not refer to this module, or the module would never be finalised.
        stuck = "lambda _: (setattr(Change, 'apply', apply), has_locks.set(), never.wait())"
        names = dict(Change=Change, apply=apply, has_locks=has_locks, never=threading.Event())
        Change.apply = eval(stuck, names)
        threading.Thread(target=store.save, args=("v", 1), daemon=True).start()
        has_locks.wait()
        owners = Owner("v"), Owner("spill")
    """
    printed = run_python(program, tmp_path, timeout=60).stdout
    assert sorted(printed.split()) == ["ConflictError", "deleted"]
    assert Store(tmp_path).names() == ["v"]
