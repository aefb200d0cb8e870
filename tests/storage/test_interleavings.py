"""Writers and collectors on a bucket, in every order of their requests, and with steps removed.

With `EXHAUSTIVE=1`, every kind of writer meets every rival, which takes some minutes.
"""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest

from casstore._backends import lease_files
from casstore._backends.bucket.backend import _BucketWriter
from casstore._format import manifest
from casstore._repository.committing import LeasedCommit
from casstore._repository.gc.garbage import Garbage
from casstore._repository.gc.leasing import LeaseCollector
from casstore._repository.leases import Lease
from casstore.cache import Cache
from casstore.datasets import Dataset, DatasetWriter, save_dataset
from tests.storage import interleaving
from tests.storage.interleaving import TICK_SECONDS, Actor, explore
from tests.trials.workload import content, in_memory, nudged

OLD, NEW = content(0, 600), content(1, 600)
BASE = content(2, 40_000)
EMPTY = {"casstore.json": (b'{"format": 2}', 0, ())}


@pytest.fixture(autouse=True)
def model(tmp_path):
    with in_memory(tmp_path) as folder, interleaving.repeatable(folder):
        yield


def read(store):
    """What "v" holds."""
    if not store.exists("v"):
        return None
    if not (info := store.info("v")).is_dataset:
        return store.load("v")
    return b"".join(Dataset(store, "v")) if info.meta["complete"] else None


def litter(store):
    store.save("v", NEW)
    store.save("v", OLD)


def litter_alone(store):
    store.save("v", NEW)
    store.delete("v")


def deferred_litter(store):
    """With a proposal whose writers have gone since."""
    litter(store)
    with patch.object(LeaseCollector, "_live_leases", lambda _: {"0" * 32}):
        assert store.gc(timeout=0).deferred_chunks


def in_pieces(store):
    with store.writer("v") as writer:
        writer[()] = NEW


def append(store):
    with DatasetWriter(store, "v", append=True) as writer:
        writer.append(NEW)


class Case(NamedTuple):
    set_up: object
    write: object
    old: bytes | None = OLD
    new: bytes = NEW
    rival: object = None
    """It runs whole, at any moment."""


def save(store):
    store.save("v", NEW)


def drop_source(store):
    store.delete("source")


CASES = {
    "an overwrite onto garbage": Case(litter, save),
    "an overwrite that uploads": Case(lambda s: s.save("v", OLD), save),
    "a new name onto garbage": Case(litter_alone, save, None),
    "a conditional save": Case(litter, lambda s: s.save("v", NEW, if_version=s.info("v").version)),
    "a batch": Case(litter, lambda s: s.save_many({"v": NEW})),
    "a writer": Case(litter, in_pieces),
    "a patch": Case(
        lambda s: s.save("source", BASE),
        lambda s: s.save("v", nudged(BASE, 0), base="source"),
        None,
        nudged(BASE, 0),
        drop_source,
    ),
    "a copy": Case(
        lambda s: s.save_many({"source": NEW, "v": OLD}),
        lambda s: s.copy("source", "v"),
        rival=drop_source,
    ),
    "a copy of a dataset": Case(
        lambda s: (save_dataset(s, "source", [NEW[:200]]), s.save("v", OLD)),
        lambda s: s.copy("source", "v"),
        new=NEW[:200],
        rival=drop_source,
    ),
    "an append": Case(lambda s: save_dataset(s, "v", [b"old"]), append, b"old", b"old" + NEW),
}


def collector(name):
    return Actor(name, lambda store: store.gc(timeout=0) and None)


def search(case, *, whole=0, stepwise=True, also=lambda *_: None, tick=TICK_SECONDS, **options):
    """Beside one collector that goes a request at a time, and some that run `whole`."""
    objects, outcome = Actor("set-up", case.set_up).alone(EMPTY)
    assert outcome[0] == "returned"
    reader, results, outcomes = Actor("reader", read), {}, set()

    def require(objects, outcome, now):
        data = frozenset(each for each in objects.items() if not each[0].startswith("leases/"))
        if data not in results:
            results[data] = reader.alone(objects)[1]
        allowed = [("returned", case.new)]
        if outcome != ("returned", None):
            allowed.append(("returned", case.old))
        # A day late, a new name may land without its chunks. Its writer then takes it back.
        if case.old is None and now >= TICK_SECONDS and outcome is None:
            allowed.append(("raised", "CorruptError"))
        assert results[data] in allowed, f"a value is lost: {outcome}, {results[data][0]}"
        if outcome and not (now or case.rival):
            assert outcome[0] == "returned", f"a live writer has failed: {outcome}"
        outcomes.add(outcome)
        also(objects, now)

    actors = [Actor("writer", lambda store: case.write(store) and None)]
    actors += [collector("collector")] * stepwise
    at_once = [Actor("rival", case.rival)] * bool(case.rival)
    at_once += [collector(f"collector {number}") for number in range(whole)]
    states = explore(objects, actors, require, at_once=at_once, tick=tick, **options)
    assert ("returned", None) in outcomes
    print(f"{states:,} states")


FIRST = CASES["an overwrite onto garbage"]
DEFERRED = Case(deferred_litter, save)
# This outlasts a lease, but not the day within which a late request arrives.
AN_HOUR = {"ticks": 1, "tick": 3600}
PROPOSALS = "leases/collectors/proposal"


@pytest.mark.parametrize("case", CASES)
def test_no_writer_loses_a_chunk_to_collectors_that_run_between_its_requests(case):
    search(CASES[case], ticks=1, whole=2, stepwise=False)


@pytest.mark.parametrize("case", CASES if "EXHAUSTIVE" in os.environ else list(CASES)[:3:2])
def test_no_order_of_requests_loses_a_chunk_however_long_the_pauses(case):
    search(CASES[case], ticks=1)


@pytest.mark.parametrize("case", [FIRST, DEFERRED] if "EXHAUSTIVE" in os.environ else [FIRST])
def test_nor_does_a_second_collector(case):
    search(case, whole=1, ticks=int("EXHAUSTIVE" in os.environ))


@pytest.mark.parametrize("case", CASES if "EXHAUSTIVE" in os.environ else list(CASES)[:3:2])
def test_nor_does_a_writers_request_that_arrives_late_or_twice(case):
    search(CASES[case], whole=2, stepwise=False, cuts=1, **AN_HOUR)


def test_nor_does_a_lease_that_is_never_answered_at_the_first_try():
    with patch("casstore._repository.leases._LEASE_TRIES", 1):
        search(FIRST, whole=1, stepwise=False, cuts=1, of="leases/writers/lease", **AN_HOUR)


@pytest.mark.parametrize("of", ["", "chunks/"] if "EXHAUSTIVE" in os.environ else ["chunks/"])
def test_nor_does_a_collectors_request_that_arrives_late_or_twice(of):
    search(FIRST, cuts=1, of=of)


def test_wherever_both_die_the_store_takes_the_same_content_and_later_frees_it():
    def go_on(store):
        store.save("v", NEW)
        assert store.load("v") == NEW and store.check().ok
        store.delete("v")

    writer, later, tried = Actor("next writer", go_on), collector("next collector"), []

    def require_recovery(objects, now):
        if objects not in tried:
            tried.append(objects)
            objects, outcome = writer.alone(objects, now)
            assert outcome == ("returned", None)
            left = later.alone(objects, now + TICK_SECONDS)[0]
            assert all("/sweep-" in path for path in left.keys() - EMPTY.keys())

    search(FIRST, also=require_recovery)


def changed(owner, method, change):
    real = getattr(owner, method)
    return patch.object(owner, method, lambda *args, **options: change(real, *args, **options))


def unwritten(kind):
    def write(real, note, *rest):
        return None if note.kind == kind else real(note, *rest)

    return changed(lease_files.LeaseFile, "write", write)


@contextmanager
def no_proposal():
    with (
        unwritten("proposal"),
        patch.object(LeaseCollector, "_open_proposals", lambda s: set(s._proposals)),
    ):
        yield


@contextmanager
def no_lease():
    with unwritten("lease"), patch.object(Lease, "holds", lambda _: True):
        yield


def unread(kind):
    return changed(Lease, "_read", lambda real, s, notes, k: [] if k == kind else real(s, notes, k))


def passing_over_a_withdrawn_proposal(real, *arguments):
    return [found or {} for found in real(*arguments)]


def unconditionally(real, writer, payload, path, check, guard=None):
    def put(at, data, *_):
        writer._client.put_once(at, data)
        return writer._client.head(at)

    with patch.object(writer._client, "put_if", put):
        return real(writer, payload, path, check, guard)


def replaced_meanwhile(store):
    store.save("v", OLD)


def withdraw_proposals(store):
    """As a collector does that finds their chunks in use."""
    backend = store._repository.backend
    for file in lease_files.list_files(backend, lease_files.COLLECTORS):
        if file.kind == lease_files.PROPOSAL:
            backend.client.delete_once(file.path)


# Each step, and the least that it takes to show that it is missing.
STEPS = {
    "the lease": (no_lease, FIRST, {}),
    "reading the proposals": (lambda: unread("proposal"), FIRST, {}),
    "reading the sweeps": (lambda: unread("sweep"), FIRST, {}),
    "the claim's pin": (
        lambda: changed(Lease, "add", lambda real, s, at: real(s, at if " " in at[0] else [])),
        FIRST,
        {},
    ),
    "the listing after a claim": (
        lambda: patch.object(Lease, "_sweeps_by_now", lambda self: self._sweeps),
        FIRST,
        {},
    ),
    "securing what was found earlier": (
        lambda: patch.object(LeasedCommit, "secure", lambda _: None),
        CASES["a copy"],
        {},
    ),
    "the commit's pin": (
        lambda: changed(Lease, "pin", lambda real, self, _, fence: real(self, [], fence)),
        FIRST,
        AN_HOUR | {"whole": 1, "stepwise": False},
    ),
    "the look at the lease": (
        lambda: patch.object(Lease, "holds", lambda _: True),
        FIRST,
        {"ticks": 1, "whole": 1, "stepwise": False},
    ),
    "the condition of the commit": (
        lambda: changed(_BucketWriter, "replace", unconditionally),
        FIRST._replace(rival=replaced_meanwhile),
        {"ticks": 1, "whole": 1, "stepwise": False},
    ),
    "the confirmation": (
        lambda: patch.object(LeasedCommit, "_confirm", lambda *_, **__: None),
        CASES["a new name onto garbage"],
        {"ticks": 1, "whole": 1, "stepwise": False},
    ),
    "the confirmation's look at the sweeps": (
        lambda: patch.object(Lease, "being_swept", lambda *_: set()),
        CASES["a new name onto garbage"],
        {"ticks": 1},
    ),
    "the fence": (
        lambda: patch.object(_BucketWriter, "fence_off", lambda *_: True),
        FIRST,
        {"ticks": 1, "whole": 1, "stepwise": False},
    ),
    "the proposal": (no_proposal, FIRST, {}),
    "the wait for leases": (
        lambda: patch.object(LeaseCollector, "_live_leases", lambda _: set()),
        FIRST,
        {},
    ),
    "the sweep's list": (lambda: unwritten("sweep"), FIRST, {}),
    "the look at the proposal": (
        lambda: patch.object(LeaseCollector, "_open_proposals", lambda self: set(self._proposals)),
        FIRST,
        {"whole": 1},
    ),
    "the last look at the pins": (
        lambda: patch.object(LeaseCollector, "_read_pins_twice", lambda _: set()),
        FIRST,
        {},
    ),
    "the last marking": (
        lambda: patch.object(Garbage, "confirm", lambda self, pins: self.live.update(pins)),
        FIRST,
        {},
    ),
    "the second round of pins": (
        lambda: patch.object(LeaseCollector, "_read_pins_twice", LeaseCollector.read_pins),
        FIRST,
        AN_HOUR | {"whole": 1},
    ),
    "listing again after a withdrawal": (
        lambda: changed(Lease, "_read", passing_over_a_withdrawn_proposal),
        DEFERRED,
        {"whole": 1},
    ),
    "doubting a lease that may reappear": (
        lambda: patch.object(Lease, "may_reappear", False),
        FIRST,
        AN_HOUR | {"whole": 1, "stepwise": False, "cuts": 1, "of": "leases/writers/lease"},
    ),
    "doubting a proposal that may reappear": (
        lambda: patch.object(LeaseCollector, "_may_reappear", lambda *_: False),
        FIRST._replace(rival=withdraw_proposals),
        {"cuts": 1, "of": PROPOSALS},
    ),
    "keeping the sweep of an unanswered delete": (
        lambda: patch.object(_BucketWriter, "discard", lambda s, at: s._client.delete(at, set())),
        FIRST,
        {"cuts": 1, "of": "chunks/"},
    ),
}


if "EXHAUSTIVE" in os.environ:

    def test_a_proposal_may_reappear_after_it_was_withdrawn():
        search(FIRST._replace(rival=withdraw_proposals), cuts=1, of=PROPOSALS)


@pytest.mark.parametrize("step", STEPS)
def test_a_value_is_lost_without(step):
    remove, case, options = STEPS[step]
    with remove(), pytest.raises(AssertionError, match="a value is lost"):
        search(case, **options)


# One caller's changes, each of which must stand until the next.


def changes_of_a_name(value, store):
    for each in (value(1), value(2), None, value(3), None):
        store.delete("v") if each is None else store.save("v", each)
        yield partial(read, store), each


def changes_with_conditions(store):
    version = store.save("v", b"1", overwrite=False).version
    store.delete("v", if_version=store.save("v", b"2", if_version=version).version)
    yield partial(read, store), None
    store.save("v", b"3", overwrite=False)
    yield partial(read, store), b"3"


def changes_by_push(store):
    """A push copies a manifest byte for byte, so an ETag comes back."""
    head = manifest.encode_head("v", manifest.encode_body("pushed", None, b""), b"")
    for change in (partial(store.delete, "v"), partial(store.save, "v", "saved"), lambda: None):
        store._repository.write("v", lambda transaction: transaction.commit("v", head))
        yield partial(read, store), "pushed"
        change()


def changes_of_a_blob(store):
    store.delete_blob(digest := store.put(b"blob"))
    store.put(b"blob")
    yield partial(store.get, digest), b"blob"


def changes_of_a_cache(store):
    cache = Cache(store, "c")
    for each in (1, 2, None, 3):
        cache.clear() if each is None else cache.put("key", each)
        yield partial(cache.get, "key"), each


def changes_after_an_offline_gc(store):
    litter_alone(store)
    for _ in range(2):
        try:
            store.gc(offline=True)
        except ConnectionError as error:  # no condition can protect the DELETE of a tombstone
            assert "do not write that name for a day" in error.__notes__[0]
    store.save("w", NEW)
    yield partial(store.load, "w"), NEW


CHANGES = {
    "small values": partial(changes_of_a_name, int),
    "values with chunks": partial(changes_of_a_name, lambda seed: content(seed, 600)),
    "conditions": changes_with_conditions,
    "pushes": changes_by_push,
    "a blob": changes_of_a_blob,
    "a cache": changes_of_a_cache,
    "an offline gc": changes_after_an_offline_gc,
}


@pytest.mark.parametrize("service", [nullcontext, interleaving.without_conditional_deletes])
@pytest.mark.parametrize("changes", CHANGES)
def test_no_request_that_arrives_late_or_twice_undoes_a_later_change(changes, service):
    def run(store):
        for number, (look, expected) in enumerate(CHANGES[changes](store)):
            if look() != expected:
                return f"change {number} is undone"
        return None

    def require(objects, outcome, now):
        assert outcome in (None, ("returned", None)), outcome

    with service():
        cuts = 1 + ("EXHAUSTIVE" in os.environ)
        explore(EMPTY, [Actor("caller", run)], require, cuts=cuts, of="(?!leases/)")
