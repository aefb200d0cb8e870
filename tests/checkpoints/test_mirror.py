"""`Checkpoints(mirror=)`."""

import errno
import threading
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import anyio
import pytest

from casstore import AsyncStore, ConflictError, CorruptError, NotFoundError, ReadOnlyError, Store
from casstore.checkpoints import AsyncCheckpoints, Checkpoints
from tests.checkpoints.test_run import chunk_of, state, train
from tests.helpers import assert_same, drifted, files_in, flip, run_python, weights
from tests.storage.proxy import error

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(casstore|tests).*")


@pytest.fixture
def mirror(tmp_path):
    return Store(tmp_path / "mirror")


@pytest.fixture
def empty(tmp_path):
    return Store(tmp_path / "empty")


def steps_in(store):
    return Checkpoints(store, "run").steps()


@contextmanager
def slow_line():
    """Each upload waits for `go`. Gives that, and a semaphore that counts those that have begun."""
    go, begun, real = threading.Semaphore(0), threading.Semaphore(0), Store.push

    def push(*arguments, **options):
        begun.release()
        assert go.acquire(timeout=60)
        return real(*arguments, **options)

    with patch.object(Store, "push", push):
        try:
            yield go, begun
        finally:
            go.release(1000)


def save_locally(run, *steps):
    for step in steps:
        run.save(step, state(step))
    run._store.close()


def test_a_run_moves_to_an_empty_machine_and_keeps_its_best(store, empty, place, another_host):
    options = {"keep_last": 2, "keep_best": 1, "metric": "loss", "mirror": place.location}
    losses = [9, 8, 1, 7, 6, 5, 4, 3]
    train(Checkpoints(store, "run", **options), range(6), losses)
    assert steps_in(store) == steps_in(Store(place.location)) == [2, 4, 5]
    another_host()
    run = Checkpoints(empty, "run", **options)
    assert (run.steps(), run.latest, run.best, empty.names()) == ([2, 4, 5], 5, 2, [])
    assert_same(run.resume(), (5, state(5)))
    assert empty.names() == ["run/5"]
    train(run, [6, 7], losses)
    assert steps_in(Store(place.location)) == [2, 6, 7] and Store(place.location).check().ok
    assert_same(run.load(run.best), state(2))
    pytest.raises(NotFoundError, run.load, 3)


def test_the_mirror_frees_its_space(store, place):
    run = Checkpoints(store, "run", keep_last=2, mirror=place.location)
    for step in range(5):
        train(run, [step])
    if place.location.startswith("/"):
        assert len(place.paths("chunks")) == 2


def test_only_patches_cross_the_line(store, empty, bucket, proxy):
    w = weights(200_000)
    with Checkpoints(store, "run", deltas=True, mirror=bucket.location) as run:
        for step in range(4):
            run.save(step, w := drifted(w, step))
    assert sum(len(each.sent) for each in proxy.log) < 1.1 * w.nbytes
    assert_same(Checkpoints(empty, "run", mirror=bucket.location).resume(), (3, w))


def test_a_slow_line_finishes_its_step_and_skips_those_that_expire(store, mirror):
    run = Checkpoints(store, "run", keep_last=1, keep_every=10, mirror=mirror)
    with slow_line() as (go, begun):
        save_locally(run, 9)
        begun.acquire()
        save_locally(run, 10, 11, 12)
        assert (steps_in(store), steps_in(mirror)) == ([9, 10, 12], [])
        go.release()
        begun.acquire()
        assert (steps_in(store), steps_in(mirror)) == ([10, 12], [9])
        assert_same(mirror.load("run/9"), state(9))
    run.close()
    assert steps_in(store) == steps_in(mirror) == [10, 12]


def test_an_outage_warns_and_the_upload_follows_by_itself(store, bucket, proxy, no_retries):
    run = train(Checkpoints(store, "run", keep_last=1, mirror=bucket.location), [1])
    warned, landed = threading.Event(), threading.Event()
    proxy.meddle = lambda exchange: error(503, "SlowDown") if exchange.method == "PUT" else None
    with warnings.catch_warnings():
        warnings.filterwarnings("always", "the upload to the mirror .* is delayed.*SlowDown")
        warnings.showwarning = lambda *_: warned.set()
        save_locally(run, 2)
        assert warned.wait(60)
        assert steps_in(store) == [2] and bucket.paths("names") == ["names/run.d/1.manifest"]
        proxy.meddle = lambda exchange: landed.set() if "2.manifest" in exchange.path else None
        assert landed.wait(60)
    run.close()
    assert steps_in(Store(bucket.location)) == [2]


@pytest.mark.filterwarnings("ignore:the upload to the mirror")
def test_close_raises_in_an_outage_and_can_be_called_again(store, empty, bucket, proxy, no_retries):
    proxy.meddle = lambda _: error(503, "SlowDown")
    with pytest.warns(UserWarning, match="cannot be reached"):
        run, other = (Checkpoints(each, "run", mirror=bucket.location) for each in (store, empty))
    with pytest.raises(OSError, match="SlowDown(.|\n)*in the upload to the mirror"):
        train(run, [1])
    with pytest.raises(ZeroDivisionError, match="to its mirror failed too"), run:
        raise ZeroDivisionError
    pytest.raises(OSError, other.resume)  # None would start the run again
    with pytest.warns(UserWarning, match="resuming without"):
        assert run.resume()[0] == 1
    proxy.meddle = lambda _: None
    run.close()
    assert_same(other.resume(), (1, state(1)))
    proxy.meddle = lambda _: error(503, "SlowDown")
    other.close()  # it has nothing to upload


def test_the_next_run_uploads_what_a_killed_one_left(store, mirror):
    train(Checkpoints(store, "run", mirror=mirror), [1, 2])
    train(Checkpoints(store, "run"), [3])
    store.save("run/1", "again")
    with Checkpoints(store, "run", mirror=mirror) as run:
        assert run.resume()[0] == 3
    assert steps_in(mirror) == [1, 2, 3] and mirror.load("run/1") == "again"


def test_a_program_that_ends_without_close_uploads(store, mirror):
    code = """
        import sys, numpy
        from casstore import Store
        from casstore.checkpoints import Checkpoints
        run = Checkpoints(Store(sys.argv[1]), "run", keep_last=1, mirror=sys.argv[2])
        for step in (1, 2):
            run.save(step, numpy.full(1 << 20, step))
    """
    assert run_python(code, store.location, mirror.location).stderr == ""
    assert steps_in(mirror) == [2]


def test_a_stale_machine_takes_nothing_from_the_mirror(store, empty, mirror):
    train(Checkpoints(empty, "run"), [1, 2, 3])
    empty.save("run/5", "stale")
    train(Checkpoints(store, "run", keep_last=2, mirror=mirror), [4, 5])
    with pytest.warns(UserWarning, match="'run/5' is not mirrored.*saved later"):
        Checkpoints(empty, "run", keep_last=2, mirror=mirror).close()
    assert steps_in(mirror) == [4, 5]
    with Checkpoints(empty, "run", keep_last=2, mirror=mirror) as run:
        assert_same(run.resume(), (5, state(5)))


def test_close_raises_if_the_mirror_has_a_later_save_of_a_step(store, mirror):
    run = Checkpoints(store, "run", mirror=mirror)
    with pytest.warns(UserWarning, match="not mirrored"):
        with slow_line() as (_, begun):
            save_locally(run, 1)
            begun.acquire()
            mirror.save("run/1", "later")
        pytest.raises(ConflictError, run.close)
    assert mirror.load("run/1") == "later"


def test_a_step_that_rots_before_its_upload_displaces_nothing(store, mirror):
    run = train(Checkpoints(store, "run", keep_last=1, mirror=mirror), [1])
    with pytest.warns(UserWarning, match="'run/2' is not mirrored"):
        with slow_line() as (_, begun):
            save_locally(run, 2)
            begun.acquire()
            flip(chunk_of(store, "run/2"), 9)
        pytest.raises(CorruptError, run.close)
    with pytest.warns(UserWarning, match="skipping the checkpoint 'run/2'"), run:
        assert_same(run.resume(), (1, state(1)))


def test_nothing_goes_from_the_mirror_for_a_step_that_is_damaged_there(store, empty, mirror):
    train(Checkpoints(store, "run", mirror=mirror), [1, 2])
    chunk_of(mirror, "run/2").unlink()
    with Checkpoints(empty, "run", keep_last=1, mirror=mirror) as run:
        with pytest.warns(UserWarning, match="skipping the checkpoint 'run/2'"):
            assert run.resume()[0] == 1
        run.prune()
    assert steps_in(mirror) == [1, 2]
    with Checkpoints(store, "run", keep_last=1, mirror=mirror) as run:
        run.prune()
    assert steps_in(mirror) == [2] and mirror.check().ok


@pytest.mark.parametrize("tree", ["chunks", "names"])
def test_either_side_repairs_the_other(store, mirror, tree):
    train(Checkpoints(store, "run", mirror=mirror), [1])
    flip(files_in(store, tree)[0], 60)
    repairing = pytest.warns(UserWarning, match="taking the checkpoint 'run/1' from the mirror")
    with Checkpoints(store, "run", mirror=mirror) as run, repairing:
        assert_same(run.resume(), (1, state(1)))
    flip(files_in(mirror, tree)[0], 60)
    with Checkpoints(store, "run", mirror=mirror) as run:
        assert_same(run.resume(), (1, state(1)))
    assert store.check().ok and mirror.check().ok


def test_a_failed_save_does_not_keep_earlier_ones_from_the_mirror(store, mirror):
    run = Checkpoints(store, "run", mirror=mirror)
    run.save(1, 1).result()
    full = patch("casstore._values.saving.save", side_effect=OSError(errno.ENOSPC, "No space"))
    with pytest.warns(UserWarning), pytest.raises(OSError, match="No space"), full, run:
        run.save(2, 2)
    assert steps_in(mirror) == [1]


def test_bad_mirrors(store, mirror, s3_client):
    for bad, kind in [
        (5, TypeError),
        ("az://container", ValueError),
        ("s3://absent/run", NotFoundError),
        (store.location, ValueError),
        (Store(mirror.location, read_only=True), ReadOnlyError),
    ]:
        pytest.raises(kind, Checkpoints, store, "run", mirror=bad)


@pytest.mark.anyio
async def test_awaited(tmp_path, mirror):
    options = {"keep_last": 2, "mirror": AsyncStore(mirror.location)}
    async with AsyncCheckpoints(AsyncStore(tmp_path / "a"), "run", **options) as run:
        for step in (1, 2, 3):
            await run.save(step, state(step))
    run = AsyncCheckpoints(AsyncStore(tmp_path / "b"), "run", **options)
    assert_same((await run.resume(), await run.load(2)), ((3, state(3)), state(2)))
    await run.close()
    with slow_line():
        await (await run.save(4, state(4)))
        with anyio.move_on_after(0.1) as scope:
            await run.close()
        assert scope.cancelled_caught
    await run.close()
    assert steps_in(mirror) == [3, 4]
