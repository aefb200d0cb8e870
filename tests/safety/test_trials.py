"""The quick form of `python -m tests.trials`, and proof that its trials can fail."""

import errno
import itertools
import os
import re
import subprocess
import sys
from unittest.mock import patch

import pytest

from casstore import Store
from casstore._backends.directory_writer import DirectoryWriter
from casstore._backends.local import LocalFolder
from casstore._backends.staging import StagedFile
from casstore._engine import engine
from casstore._runtime import files
from tests.helpers import MIB, ROOT, assert_same, files_in, noise, python, weights
from tests.trials import disks, power_cuts, sync_order
from tests.trials.__main__ import TRIALS, why_impossible

needs_a_disk_image = pytest.mark.skipif(
    disks.why_impossible() is not None, reason=str(disks.why_impossible())
)


@pytest.mark.parametrize("trial", TRIALS)
def test_nothing_is_lost(trial, tmp_path):
    if reason := why_impossible(trial):
        pytest.skip(reason)
    command = [sys.executable, "-m", "tests.trials", "--quick", "--dir", tmp_path, trial]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "nothing lost" in done.stdout


def without(owner, method, when=lambda *_: True):
    real = getattr(owner, method)
    return patch.object(owner, method, lambda *a: None if when(*a) else real(*a))


def called_from(function):
    frame = sys._getframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def without_calls(is_removed):
    """Take calls out of what the engine is asked to do."""

    def call(*stages, real=engine.call):
        harmless = "status", "/"
        return real(*([harmless if is_removed(*each) else each for each in at] for at in stages))

    return patch.object(engine, "call", call)


def without_syncfs(nth):
    calls = itertools.count()
    return without_calls(lambda name, *_: name == "sync_file_system" and next(calls) == nth)


def without_file_syncs_in(function):
    def options(*arguments, real=DirectoryWriter._options, **named):
        found = real(*arguments, **named)
        return found._replace(sync=False) if called_from(function) else found

    return patch.object(DirectoryWriter, "_options", options)


def without_syncs_of_chunks(kind):
    return without_calls(
        lambda name, path, *_: name == "sync" and "/store/chunks" in path and kind(path)
    )


def with_one_identity():
    return patch.object(LocalFolder, "_identities_of", lambda _, at: dict.fromkeys(at, b"same"))


# Each kind of sync, and for those that ext4 can show, whether its journal must be eager.
SYNCS = {
    "a batch of new chunks": (lambda: without_file_syncs_in("write_objects"), False),
    "a single chunk or blob": (lambda: without_file_syncs_in("add"), False),
    "a stream's file": (lambda: without(StagedFile, "sync"), False),
    "a manifest": (lambda: without_file_syncs_in("prepare"), False),
    "the marker, or a repair": (lambda: without_file_syncs_in("overwrite_durably"), False),
    "a batch of dedup hits": (lambda: without_syncs_of_chunks(os.path.isfile), False),
    "a single dedup hit": (lambda: without(files.File, "sync"), False),
    "a name's folder": (
        lambda: without(LocalFolder, "sync", lambda *_: called_from("_all_or_nothing")),
        False,
    ),
    "the folders of a batch of names": (
        lambda: without(LocalFolder, "sync", lambda *_: called_from("together")),
        False,
    ),
    "all of a group of puts": (
        lambda: without(DirectoryWriter, "flush", lambda *_: called_from("run_batch")),
        False,
    ),
    "a blob's folder": (
        lambda: without(LocalFolder, "sync", lambda *_: called_from("put_many")),
        False,
    ),
    "a batch's data": (lambda: without_syncfs(0), True),
    "a batch's renames": (lambda: without_syncfs(1), False),
    "a chunk's folder": (lambda: without_syncs_of_chunks(os.path.isdir), None),
    "the root's ancestors": (lambda: without(LocalFolder, "_sync_root_parents"), None),
    "the path to a folder that came back": (with_one_identity, None),
    "gc's names": (lambda: without(LocalFolder, "sync", lambda *_: called_from("collect")), None),
}


@pytest.mark.native
@pytest.mark.parametrize("sync", SYNCS)
def test_the_order_of_calls_shows_any_one_missing_sync(tmp_path, sync):
    with SYNCS[sync][0](), pytest.raises(AssertionError, match="synced|could come back"):
        sync_order.run(tmp_path, 1, 0)


@pytest.mark.native
@needs_a_disk_image
@pytest.mark.parametrize("sync", [sync for sync in SYNCS if SYNCS[sync][1] is not None])
def test_a_power_cut_shows_a_missing_sync(tmp_path, sync):
    remove, eager_journal = SYNCS[sync]
    with remove(), pytest.raises(AssertionError, match="lost or wrong|Damage|cut short|damaged"):
        power_cuts.cut_everywhere(tmp_path, 0, eager_journal=eager_journal)


@pytest.mark.parametrize(
    ("lock", "race"), [("blocking_gc", "shared_content"), ("changing_name", "counter")]
)
def test_the_races_show_a_missing_lock(tmp_path, lock, race):
    code = """
        import contextlib, pathlib, sys
        from tests.trials import races
        from casstore._repository import locks
        from unittest.mock import patch
        patch.object(locks, sys.argv[2], lambda *_: contextlib.nullcontext()).start()
        for seed in range(100):
            getattr(races, sys.argv[3])(pathlib.Path(sys.argv[1], str(seed)), 20, seed)
    """
    done = subprocess.run(python(code, tmp_path, lock, race), capture_output=True, cwd=ROOT)
    # Whoever loses a file to the collector fails, in a way that depends on which file it is.
    complaint = rb"is missing|chunks have gone|FileNotFoundError|\.ok\n|an increment was lost"
    assert re.search(complaint, done.stderr), done.stderr.decode()


@needs_a_disk_image
def test_a_disk_that_is_really_full(tmp_path):
    with disks.mounted(disks.make_image(tmp_path / "disk.img")) as disk:
        store = Store(disk / "store")
        store.save("v", weights(MIB // 2))
        with pytest.raises(OSError, match="No space") as raised:
            store.save("v", weights(MIB, 1))
        assert (raised.value.errno, files_in(store, "tmp")) == (errno.ENOSPC, [])
        disks.fill(disk)
        assert_same(store.load("v"), weights(MIB // 2))
        store.delete("v")
        assert store.gc().freed_bytes == 2 * MIB
        store.put(noise(MIB))


@needs_a_disk_image
def test_a_read_only_mount(tmp_path):
    with disks.mounted(image := disks.make_image(tmp_path / "disk.img")) as disk:
        Store(disk / "store").save("v", weights(100_000))
    with disks.mounted(image, options="ro") as disk:
        store = Store(disk / "store")
        assert_same(store.load("v"), weights(100_000))
        assert store.check().ok and store.stats().names == 1
        with pytest.raises(OSError, match="Read-only file system"):
            store.save("v", 0)


@pytest.mark.parametrize(
    ("removal", "complaint"),
    [
        (
            "ordering.Ticket.supersede_earlier = lambda *_, **__: None",
            b"landed on top of the handler",
        ),
        ("jobs._has_signal_handlers = lambda: False", b"Timeout"),
    ],
    ids=["overtaking", "leaving the main thread"],
)
def test_the_handlers_show_a_missing_safeguard(tmp_path, removal, complaint):
    code = f"""
        import pathlib, sys
        from tests.trials import signals
        from casstore._repository import ordering
        from casstore._runtime import jobs
        {removal}
        signals._PATIENCE_SECONDS = 5
        signals.run(pathlib.Path(sys.argv[1]), 12, 0)
    """
    assert complaint in subprocess.run(python(code, tmp_path), capture_output=True, cwd=ROOT).stderr
