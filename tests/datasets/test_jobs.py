"""Which writer continues what: jobs with and without a name, retries, and cursors."""

import importlib
import itertools
import sys
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from casstore import CorruptError, LimitError, Store
from casstore._format.datasets import encode_root
from casstore._repository.manifests import Manifests
from casstore.datasets import (
    AsyncDatasetWriter,
    Dataset,
    DatasetError,
    DatasetWriter,
    _roots,
    save_dataset,
)
from tests.helpers import files_in


class Crash(Exception):
    pass


@pytest.fixture
def store(quick_store):
    return quick_store


def write(store, elements, *, crash=False, counts=False, name="d", **options):
    with suppress(Crash), DatasetWriter(store, name, **options) as writer:
        for element in elements[writer.count :] if counts else elements:
            writer.append(element)
        if crash:
            raise Crash


def read(store, name="d"):
    return list(Dataset(store, name))


# Without a name


def test_a_plain_loop_is_not_resumed(store):
    write(store, [0, 1], crash=True)
    with pytest.raises(DatasetError, match="has not read count.*job=.*resume=True.*resume=False"):
        write(store, [0, 1, 2])
    with pytest.raises(DatasetError, match="has not read count"):
        write(store, [])
    write(store, [0, 1, 2], counts=True)
    write(store, [0, 1, 2], counts=True)
    with pytest.raises(DatasetError, match="is sealed"):
        write(store, [0, 1, 2])
    assert read(store) == [0, 1, 2]


SCRIPT = """
from casstore.datasets import DatasetWriter
from settings import SCALE

class Rows:
    def prepare(self, row):
        return row * SCALE + 0

def main(store, stop):
    with DatasetWriter(store, "d") as writer:
        for row in range(4)[writer.count :]:
            if row == stop:
                raise KeyError
            writer.append(Rows().prepare(row))
"""


@pytest.mark.parametrize("stop", [2, None], ids=["crashed", "finished"])
@pytest.mark.parametrize("in_files", [True, False], ids=["files", "notebook"])
@pytest.mark.parametrize("edit", [("+ 0", "+ 10"), ("SCALE = 1", "SCALE = 10"), ("\nc", "\n#\nc")])
def test_only_the_same_code_resumes(store, tmp_path, monkeypatch, stop, in_files, edit):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(edit, stop):
        for name, text in (("settings", "SCALE = 1"), ("script", SCRIPT)):
            (tmp_path / f"{name}.py").write_text(text.replace(*edit))
        importlib.invalidate_caches()
        scope = {"__name__": "script"}
        try:
            if in_files:
                scope = vars(importlib.import_module("script"))
            else:
                exec(SCRIPT.replace(*edit), scope)
            scope["main"](store, stop)
        finally:
            sys.modules.pop("script", None), sys.modules.pop("settings", None)

    with suppress(KeyError):
        run(("", ""), stop)
    if "#" in edit[1]:
        run(edit, None)
        assert read(store) == [0, 1, 2, 3]
    else:
        with pytest.raises(DatasetError, match="other code.*job=.*resume=True.*resume=False"):
            run(edit, None)


class Step:
    def __init__(self, function):
        self.first = function

    def __call__(self, row):
        return self.first(row)


@pytest.mark.parametrize("wrap", [lambda f: f, partial, lambda f: lambda row: f(row), Step])
def test_a_function_that_is_passed_in_counts_as_code(store, wrap):
    def run(prepare, shard):
        with DatasetWriter(store, "d", shard=shard, shards=2) as writer:
            writer.append(prepare(shard))

    run(wrap(lambda row: row), 0)
    with pytest.raises(DatasetError, match="other code"):
        run(wrap(lambda row: -row), 1)


def test_other_code_replaces_a_run_that_wrote_nothing(store):
    write(store, [], crash=True, meta="old")
    with DatasetWriter(store, "d") as writer:
        writer.append(1)
    assert (read(store), Dataset(store, "d").meta) == ([1], None)


def test_resume_true_continues_whatever_is_there(store):
    write(store, [0], crash=True, job="first")
    write(store, [1], crash=True, resume=True)
    write(store, [2], resume=True, job="second")
    assert read(store) == [0, 1, 2]


def test_a_sharded_rewrite_without_a_name_raises_where_it_cannot_tell(store):
    def run(word, shard):
        with DatasetWriter(store, "d", shard=shard, shards=3, resume=False) as writer:
            writer.append(word)

    run("old", 0), run("old", 1)
    for word, shard in (("new", 2), ("old", 1)):
        with pytest.raises(DatasetError, match="Pass the same job="):
            run(word, shard)
    run("old", 2)
    assert read(store) == ["old"] * 3


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_retry_of_the_last_append_does_not_halve_the_next(store, order):
    def run(shard, rows):
        with DatasetWriter(store, "d", shard=shard, shards=2, append=True) as writer:
            for row in range(shard, rows, 2)[writer.count :]:
                writer.append(row)

    run(0, 4), run(1, 4), run(0, 4)
    for shard in order:
        run(shard, 8)
    assert read(store) == list(range(8))
    for shard, rows in ((0, 8), (0, 10), (1, 10)):  # here, no argument shows that the source grew
        write(store, range(shard, rows, 2), counts=True, shard=shard, shards=2, append=True)
    assert read(store) == list(range(10))
    write(store, range(0, 10, 2), counts=True, shard=0, shards=2, append=True)
    write(store, [10, 11], job="in between", append=True)
    for shard in order:
        write(store, range(shard, 14, 2), counts=True, shard=shard, shards=2, append=True)
    assert read(store) == list(range(14))


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"job": "j"}])
@pytest.mark.parametrize("crash", [True, False])
@pytest.mark.parametrize("first", [None, 1])
def test_metadata_never_labels_elements_written_without_it(store, options, crash, first):
    write(store, [0], crash=crash, meta=first, **options)
    with pytest.raises(DatasetError, match="another meta=.*resume=False"):
        write(store, [0, 1], counts=True, meta=2, **options)
    write(store, [5], meta=2, job="new")
    assert (read(store), Dataset(store, "d").meta) == ([5], 2)


# With a name


@pytest.mark.parametrize(
    ("job", "error"), [(1, TypeError), ("", ValueError), ("j" * 2000, LimitError)]
)
def test_a_bad_name_is_refused(store, job, error):
    with pytest.raises(error, match="job"):
        DatasetWriter(store, "d", job=job)


def test_a_shard_that_starts_again_tells_its_readers(store, small_packs):
    old, new = ([bytes([byte]) * 900 + b"%d" % n for n in range(9)] for byte in (1, 2))
    writer = DatasetWriter(store, "d", job="j")
    for element in old:
        writer.append(element)
    writer.flush()
    data = Dataset(store, "d")
    writer._ownership.release()
    write(store, new, job="j")
    assert store.gc().removed_chunks == 9 and store.check().ok
    for call in (data.refresh, lambda: data[0]):
        with pytest.raises(DatasetError, match="was written again"):
            call()
    store.copy("d", "copy")
    assert read(store) == read(store, "copy") == new


def test_a_late_retry_of_a_replaced_job_disturbs_nothing(store):
    def run(job, shard, **options):
        write(store, [job], job=job, shard=shard, shards=2, **options)

    run("a", 0), run("a", 1), run("b", 0), run("b", 1), run("c", 0)
    run("a", 0)
    run("c", 1)
    run("more", 0, append=True), run("more", 1, append=True)
    assert read(store) == ["c", "c", "more", "more"]
    with pytest.raises(DatasetError, match="has 2 shards, not 1"):
        write(store, [], job="c")


def test_an_append_by_count_is_refused_once_another_has_overtaken_it(store):
    def run(job, shard, rows):
        options = {"shard": shard, "shards": 2, "append": True}
        write(store, range(shard, rows, 2), counts=True, job=job, **options)

    run("first", 0, 2), run("first", 1, 2)
    run("monday", 0, 4)
    run("tuesday", 0, 6), run("tuesday", 1, 6)
    with pytest.raises(DatasetError, match="has changed since this append read count"):
        run("monday", 1, 4)
    run("wednesday", 0, 8), run("wednesday", 1, 8)
    assert read(store) == list(range(8))


@pytest.mark.parametrize("by_count", [True, False])
def test_an_overtaken_append_keeps_its_elements_unless_it_read_count(store, by_count):
    def run(crash):
        with suppress(Crash), DatasetWriter(store, "d", job="slow", append=True) as writer:
            first = writer.count if by_count else writer.cursor or 0
            for number in range(first, 3):
                writer.append(number)
                writer.flush(cursor=None if by_count else number + 1)
                if crash:
                    raise Crash
        return first

    run(crash=True)
    write(store, [0, 1], job="quick", append=True)
    assert (run(crash=False), read(store)) == ((2, [0, 1, 2]) if by_count else (1, [0, 1, 0, 1, 2]))


def test_an_append_that_is_overtaken_is_held_to_the_new_spec(store):
    write(store, ["text"], job="late", append=True, shard=0, shards=2)
    early = Dataset(store, "d")
    write(store, [1], job="other", append=True)
    with pytest.raises(DatasetError, match="but the spec has"):
        write(store, ["text"], job="late", append=True, shard=1, shards=2)
    early.refresh()
    assert (read(store), list(early)) == ([1], ["text"] * 2)


def test_an_append_to_a_sealed_generation_that_0_2_did_not_mark(store):
    save_dataset(store, "d", [0])
    write(store, [1], append=True)
    repository = store._repository
    first, last = (listing := repository.generations.listing_of(repository.find("d"))).generations
    head = encode_root("d", listing._replace(generations=(first._replace(complete=False), last)))
    repository.write("d", lambda transaction: transaction.commit("d", head))
    write(store, [2], append=True)
    assert read(store) == [0, 1, 2]


def test_a_retry_finishes_a_job_that_died_just_after_its_seal(store, monkeypatch):
    save_dataset(store, "d", ["old"])
    with monkeypatch.context() as patch:
        patch.setattr(_roots.Root, "complete_if_sealed", lambda *_: None)
        write(store, ["new"], job="j")
    assert read(store) == ["old"]
    write(store, ["ignored"], job="j")
    assert read(store) == ["new"]


# Many appends


@pytest.fixture
def short_history(monkeypatch):
    monkeypatch.setattr("casstore.datasets._history._APPENDS_IN_ROOT", 2)
    monkeypatch.setattr("casstore.datasets._history._JOBS_PER_NODE", 2)


def test_the_cost_of_an_append_does_not_grow(store, monkeypatch):
    sizes, read_at = [], Manifests.read_at

    def counting(*args, **options):
        found = read_at(*args, **options)
        sizes.append(found.manifest.file_bytes if found else 0)
        return found

    monkeypatch.setattr(Manifests, "read_at", counting)
    costs = []
    for start in range(0, 160, 32):
        sizes.clear()
        for number in range(start, start + 32):
            write(store, [number], job=f"{number:03}", append=True, meta=number)
        costs.append((len(sizes), sum(sizes)))
    assert costs[-1][0] < 1.2 * costs[1][0] and costs[-1][1] < 1.2 * costs[1][1]
    assert (read(store), Dataset(store, "d").meta) == (list(range(160)), 159)


def test_old_appends_are_found_by_retries_readers_and_upkeep(store, tmp_path, short_history):
    write(store, [0], job="base", meta="first")
    data, other = Dataset(store, "d"), Store(tmp_path / "other", durable=False)
    for number in range(1, 20):
        write(store, [number], job=str(number), append=True)
    store.copy("d", "copy")
    store.push(other, "d")
    assert store.gc().removed_chunks == 0 and store.check().ok
    data.refresh()
    assert list(data) == list(range(20))
    for place, name in ((store, "d"), (store, "copy"), (other, "d")):
        write(place, [-1], job="base", name=name)
        for number in (20, *range(1, 21)):
            write(place, [number], job=str(number), append=True, name=name)
        place.gc()
        assert (read(place, name), Dataset(place, name).meta) == (list(range(21)), "first")
    store.delete("d"), store.delete("copy"), store.gc()
    assert files_in(store, "datasets") == files_in(store, "chunks") == []


@pytest.mark.parametrize("kind", ["history", "jobs"])
def test_a_lost_part_of_the_history_is_damage(store, short_history, kind):
    for number in range(4):
        write(store, [number], job=str(number), append=True)
    [path] = (path for path in files_in(store, "datasets") if path.name.startswith(kind))
    path.unlink()
    retry = partial(write, store, [1], job="1", append=True)
    for call in (store.gc, partial(read, store) if kind == "history" else retry):
        with pytest.raises(CorruptError, match="missing"):
            call()
    assert [damage.names for damage in store.check().damage] == [["d"]]


# Cursors


def expand(row):
    """Give none, one or two elements. Some fill a pack, and some have chunks."""
    return [np.full(300_000 if row == 4 else 100, 10 * row + copy) for copy in range(row % 3)]


@pytest.mark.parametrize("job", [None, "j"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_cursor_resumes_a_loop_that_filters_and_expands(store, small_packs, job, is_killed):
    def run(name, budget):
        with suppress(Crash), DatasetWriter(store, name, job=job) as writer:
            for row in range(writer.cursor or 0, 9):
                for element in expand(row):
                    writer.append(element)
                    if (budget := budget - 1) == 0:
                        store.gc()
                        if is_killed:
                            writer._closing().close()
                        raise Crash
                if row % 3 == 2 and row < 8:
                    writer.flush(cursor=row + 1)
            store.gc()

    expected = [element[0] for row in range(9) for element in expand(row)]
    for budget in range(1, len(expected) + 1):
        for each in (budget, 2, -1, -1):
            run(str(budget), each)
        assert [element[0] for element in read(store, str(budget))] == expected
    assert store.check().ok


def test_jobs_history_and_cursors_on_a_bucket(bucket, short_history, small_packs):
    store = Store(bucket.location)
    for number in (0, 1, 2, 3, 1):
        with DatasetWriter(store, "d", job=str(number), append=True) as writer:
            for _ in range(writer.cursor or 0, 2):
                writer.append(bytes([number]) * 900)
            if number == 3:  # the first element is stored, and only a pin keeps it
                assert store.gc(timeout=0).removed_chunks == 0
            writer.flush(cursor=2)
    assert [element[0] for element in read(store)] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert store.check().ok


def test_a_cursor_is_never_older_than_the_elements(store):
    write(store, [0, 1], crash=True, job="j")
    writer = DatasetWriter(store, "d", resume=True)
    with pytest.raises(DatasetError, match="has no cursor"), writer:
        writer.append(writer.cursor)
    with DatasetWriter(store, "d", job="j") as writer:
        assert writer.cursor is None
        writer.append(5)
        with pytest.raises(DatasetError, match="pass cursor="):
            writer.flush()
        writer.flush(cursor={"file": "a", "line": 0})
        assert (writer.cursor, read(store)) == ({"file": "a", "line": 0}, [5])
    with DatasetWriter(store, "d", job="next", append=True) as writer:
        assert (writer.cursor, writer.count) == (None, 1)


@pytest.mark.anyio
async def test_awaited_jobs_and_cursors(store):
    for job, attempt in itertools.product((None, "j"), range(3)):
        with suppress(Crash):
            async with AsyncDatasetWriter(store, str(job), job=job) as writer:
                for row in range(writer.cursor or 0, 3):
                    await writer.append(row)
                    if (attempt, row) == (0, 1):
                        raise Crash
                    await writer.flush(cursor=row + 1)
    assert read(store, "None") == read(store, "j") == [0, 1, 2]
