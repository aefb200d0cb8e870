"""`push` and `pull`, between directories and buckets."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from casstore import AsyncStore, CorruptError, NotFoundError, ReadOnlyError, Store
from casstore._repository.transfer.objects import Copier
from casstore.cache import Cache
from casstore.cli import main
from casstore.datasets import Dataset, DatasetWriter, save_dataset
from tests.helpers import MIB, ROOT, assert_same, noise, python, weights
from tests.storage.places import spoil

KINDS = ["directory", "bucket"]


@pytest.fixture
def places(request, new_place):
    return [new_place(kind) for kind in getattr(request, "param", ["directory"] * 2)]


@pytest.fixture
def source(places):
    return Store(places[0].location, compression="zstd")


@pytest.fixture
def target(places):
    return Store(places[1].location)


def between(*pairs):
    return pytest.mark.parametrize("places", pairs, indirect=True, ids="-to-".join)


every_pair = between(*((a, b) for a in KINDS for b in KINDS))
both_targets = between(*(("directory", kind) for kind in KINDS))


def model(count=3, seed=0):
    return {f"w{n}": weights(50_000, seed + n) for n in range(count)} | {"bias": weights(9)}


def before_shipping(monkeypatch, action, nth=1):
    real, calls = Copier.copy, iter(range(1, 10**6))

    def ship(*arguments):
        if next(calls) == nth:
            action()
        real(*arguments)

    monkeypatch.setattr(Copier, "copy", ship)


@every_pair
def test_everything_arrives_as_it_is_stored(source, target, places, small_packs):
    info = source.save("run/1", model(), meta="note")
    source.save("x" * 3000, 1)
    source.save("garbage", model(1, 9))
    source.delete("garbage")
    blobs = source.put_many([b"", b"text" * 9999, noise(9 * MIB)])
    save_dataset(source, "data", elements := [weights(600, n) for n in range(9)])
    Cache(source, "cache").put("key", 5)
    report = target.pull(source)
    assert report.ok and report.copied_names == source.names() == target.names()
    assert target.info("run/1") == info
    assert_same(target.load("run/1"), model())
    assert_same(list(Dataset(target, "data")), elements)
    assert Cache(target, "cache").get("key") == 5
    assert target.digests() == sorted(blobs) and target.check().ok
    assert (report.copied_chunks, report.copied_blobs) == (source.stats().chunks - 1, 3)
    assert report.copied_bytes == target.stats().stored_bytes
    moved = places[1].paths("chunks") + places[1].paths("blobs")
    assert {".planes", ".zst", ""} == {os.path.splitext(path)[1] for path in moved}
    assert all(places[1].read(path) == places[0].read(path) for path in moved)
    for again in (source.push(target), target.push(source)):
        assert (again.unchanged_names, again.copied_bytes) == (source.names(), 0)


def test_a_prefix_takes_whole_segments_and_no_blob(source, target):
    for seed, name in enumerate(["run1", "run1/a", "run10/a"]):
        source.save(name, model(1, seed))
    source.put(b"blob")
    assert source.push(target.location, "run1").copied_chunks == 2
    assert (target.names(), target.digests()) == (["run1", "run1/a"], [])


def test_only_missing_chunks_move_and_before_their_manifest(bucket, proxy, source, another_host):
    source.save("a", model(20))
    source.push(bucket.location)
    puts = [each.path for each in proxy.seen("PUT") if "casstore.json" not in each.path]
    lasting = [path for path in puts if "/leases/" not in path and "/tmp/" not in path]
    assert ["/chunks/" in path for path in lasting] == [True] * 20 + [False]
    source.save("b", model(20) | model(2, 99))
    proxy.log.clear()
    another_host()
    assert source.push(bucket.location).copied_chunks == 2
    assert sum(len(each.sent) + each.received > 50_000 for each in proxy.log) == 2


@both_targets
def test_a_name_that_differs_is_replaced_only_on_request(source, target, places):
    for store in (source, target):
        store.save("same", model(1))
        store.save("value", model(1, 5 + (store is source)))
        store.save("meta", 1, meta=store is source)
        store.save("damaged", model(1))
        save_dataset(store, "data", [1, 2 if store is source else 3])
    spoil(places[1], "names/damaged.manifest")
    before = {path: places[1].read(path) for path in places[1].paths()}
    report = source.push(target)
    assert (report.ok, report.unchanged_names) == (False, ["same"])
    assert report.conflicting_names == ["damaged", "data", "meta", "value"]
    assert before == {path: places[1].read(path) for path in places[1].paths()}
    assert source.push(target, replace=True).copied_names == report.conflicting_names
    assert_same(target.load("value"), model(1, 6))
    assert list(Dataset(target, "data")) == [1, 2] and target.check().ok


@both_targets
def test_a_name_that_appears_at_the_target_meanwhile_is_kept(source, target, monkeypatch):
    source.save("v", model())
    before_shipping(monkeypatch, lambda: target.save("v", "theirs"))
    assert source.push(target).conflicting_names == ["v"]
    assert target.load("v") == "theirs"


@both_targets
@pytest.mark.parametrize("kind", ["value", "dataset"])
def test_only_a_later_save_is_newer_whichever_way_it_came(source, target, tmp_path, kind):
    write = Store.save if kind == "value" else save_dataset
    read = Store.load if kind == "value" else lambda store, name: list(Dataset(store, name))
    stores = [Store(tmp_path / str(number)) for number in range(4)]
    for store, content in zip(stores, "abcb", strict=True):
        write(store, "latest", [content])
    assert stores[0].push(target, replace="newer").copied_names == ["latest"]
    assert stores[1].push(target, replace="newer").copied_names == ["latest"]
    assert stores[3].push(target, replace="newer").unchanged_names == ["latest"]
    stores[2].push(source)  # a copy that is made later is no newer
    for stale in (source, stores[0]):
        assert stale.push(target, replace="newer").conflicting_names == ["latest"]
    assert read(target, "latest") == ["b"]
    assert stores[3].push(target, replace="newer").copied_bytes == 0


def test_a_dataset_that_has_grown_is_newer(source, target):
    with DatasetWriter(source, "d") as writer:
        writer.append(0)
        writer.flush()
        source.push(target)
        writer.append(1)
    assert target.push(source, replace="newer").conflicting_names == ["d"]
    assert source.push(target, replace="newer").ok and list(Dataset(target, "d")) == [0, 1]


@both_targets
@pytest.mark.parametrize("winner", ["rival", "source"])
def test_newer_holds_against_a_rival_just_before_the_commit(
    source, target, tmp_path, monkeypatch, winner
):
    from casstore._repository.transfer import copying as transfer

    stores = {"source": source, "rival": Store(tmp_path / "rival")}
    target.save("v", "oldest")
    for name in sorted(stores, key=winner.__eq__):
        stores[name].save("v", name)
    real, rivals = transfer.deliver, [stores["rival"]]

    def deliver(*arguments, **condition):
        if condition.get("if_version") and rivals:
            assert elsewhere.submit(rivals.pop().push, target.location, replace="newer").result().ok
        return real(*arguments, **condition)

    monkeypatch.setattr(transfer, "deliver", deliver)
    with ThreadPoolExecutor(1) as elsewhere:
        assert source.push(target, replace="newer").ok == (winner == "source")
    assert target.load("v") == winner and not rivals


def test_a_manifest_of_unknown_age_is_not_replaced_as_older(source, target, places):
    target.save("v", 1)
    source.save("v", 2)
    spoil(places[1], "names/v.manifest")
    assert source.push(target, replace="newer").conflicting_names == ["v"]


@both_targets
def test_a_killed_push_shows_no_name_and_resumes(source, target):
    code = """
        import os, sys, threading
        from casstore import Store
        from casstore._repository.transfer.objects import Copier
        real, turn = Copier.copy, threading.Lock()
        def ship(shipper, *arguments):
            with turn:
                real(shipper, *arguments)
                if len(shipper.moved) == 4:
                    os.kill(os.getpid(), 9)
        Copier.copy = ship
        Store(sys.argv[1]).push(sys.argv[2])
    """
    source.save("v", model(10))
    killed = subprocess.run(python(code, source.location, target.location), cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert target.names() == [] and target.check().ok
    assert source.push(target).copied_chunks == 6
    assert_same(target.load("v"), model(10))


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_the_source_may_change_and_be_collected(source, target, monkeypatch, change):
    def meanwhile():
        if change == "replaced":
            source.save("v", model(1, 7))
            save_dataset(source, "d", ["new"])
        else:
            source.delete("v")
            source.delete("d")
        source.delete_blob(blob)
        source.gc()

    source.save("v", model(1))
    save_dataset(source, "d", ["old"])
    blob = source.put(b"soon gone")
    monkeypatch.setattr("casstore._runtime.threads.io_concurrency", lambda: 1)
    before_shipping(monkeypatch, meanwhile)
    assert source.push(target).copied_names == target.names() == source.names()
    if change == "replaced":
        assert_same(target.load("v"), model(1, 7))
        assert list(Dataset(target, "d")) == ["new"]
    assert target.check().ok


def test_gc_at_the_target_takes_nothing_from_a_push(source, target, monkeypatch):
    from casstore import ConflictError

    def collect():
        with pytest.raises(ConflictError, match="running writes"):
            target.gc(timeout=0.05)

    source.save("v", model())
    monkeypatch.setattr("casstore._runtime.threads.io_concurrency", lambda: 1)
    before_shipping(monkeypatch, collect, nth=3)
    source.push(target)
    assert_same(target.load("v"), model())


def test_a_chunk_collected_between_batches_is_sent_again(source, target, monkeypatch):
    from casstore._repository.transfer import copying as transfer

    def batches(plan):
        yield plan[:1]
        target.delete("a")
        assert target.gc().removed_chunks == 3
        yield plan[1:2]
        yield plan[2:]

    for name in "abc":
        source.save(name, model())
    monkeypatch.setattr(transfer, "_batches", batches)
    assert source.push(target).copied_chunks == 6
    assert target.names() == ["b", "c"] and target.check().ok


@both_targets
def test_a_dataset_that_is_being_written(source, target, small_packs):
    with DatasetWriter(source, "d") as writer:
        for number in range(7):
            writer.append(number)
            writer.flush()
        writer.append(7)
        source.push(target)
        assert list(Dataset(target, "d")) == [*range(7)] and not Dataset(target, "d").complete
    assert source.push(target).conflicting_names == ["d"]
    assert source.push(target, replace=True).copied_chunks == 1
    assert list(Dataset(target, "d")) == [*range(8)] and Dataset(target, "d").complete
    assert target.gc(offline=True).removed_chunks == 0 and target.check().ok


@between(("directory", "directory"), ("bucket", "directory"))
@pytest.mark.parametrize("tree", ["chunks", "blobs", "names"])
def test_damage_is_not_spread_and_does_not_stop_the_rest(places, target, tree):
    source = Store(places[0].location, verify=False)
    source.save("bad", model(1))
    source.put(noise(9 * MIB))
    spoil(places[0], places[0].paths(tree)[0])
    source.save("good", model(1, 5))
    with pytest.raises(CorruptError, match="1 of its names and blobs.*All others were"):
        source.push(target)
    assert target.names() == (["bad", "good"] if tree == "blobs" else ["good"])
    assert len(target.digests()) == (tree != "blobs")
    assert target.check().ok and places[1].paths("tmp") == []


def test_a_manifest_too_damaged_to_give_its_name_is_not_passed_over(source, target, places):
    source.save("x" * 3000, 1)
    places[0].write(places[0].paths("names")[0], b"")
    with pytest.raises(CorruptError, match="lost its name"):
        source.push(target)


@both_targets
def test_pushing_again_repairs_the_target(source, target, places):
    source.save("v", model())
    source.put(noise(999))
    source.push(target)
    spoil(places[1], places[1].paths("blobs")[0])
    spoil(places[1], places[1].paths("chunks")[0])
    places[1].remove(places[1].paths("chunks")[1])
    report = source.push(target)
    assert (report.unchanged_names, report.copied_chunks, report.copied_blobs) == (["v"], 2, 1)
    assert target.check().ok


def test_bad_arguments(source, target, tmp_path):
    source.save("v", 1)
    for attempt, kind in [
        (lambda: source.push(target, "typo"), NotFoundError),
        (lambda: source.pull(tmp_path / "typo"), NotFoundError),
        (lambda: source.push(source.location), ValueError),
        (lambda: source.push(Store(target.location, read_only=True)), ReadOnlyError),
        (lambda: source.push(5), TypeError),
        (lambda: source.push(target, None), TypeError),
        (lambda: source.push(target, replace="no"), TypeError),
    ]:
        with pytest.raises(kind):
            attempt()
    assert target.names() == [] and not (tmp_path / "typo").exists()


@pytest.mark.anyio
async def test_awaited_with_bars_after_a_background_save(places, tmp_path, capsys):
    first, second = (AsyncStore(place.location) for place in places)
    await first.save_in_background("v", model())
    assert (await first.push(second)).copied_names == ["v"]
    assert capsys.readouterr().err == ""
    assert (await AsyncStore(tmp_path / "third").pull(second, progress=True)).copied_names == ["v"]
    assert "copying" in capsys.readouterr().err


def test_the_commands(source, bucket, tmp_path, capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    source.save("a/v", model())
    source.save("b", 1)
    Store(tmp_path / "old").save("b", 0)
    assert "copied 2 names, 3 chunks and 0 blobs" in run("push", source.location, bucket.location)
    assert "no store" in run("pull", tmp_path / "new", f"{bucket.location}-typo", status=1)
    assert not (tmp_path / "new").exists()
    printed = run("pull", tmp_path / "new", bucket.location, "a", "--json")
    assert json.loads(printed)["copied_names"] == ["a/v"]
    source.save("b", 2)
    assert "differs at the target: b" in run("push", source.location, bucket.location, status=1)
    run("push", source.location, bucket.location, "--replace", "--no-verify")
    assert Store(bucket.location).load("b") == 2
    assert "not newer" in run(
        "push", tmp_path / "old", bucket.location, "--replace-newer", status=1
    )
    run("pull", tmp_path / "old", bucket.location, "--replace-newer")
    assert Store(tmp_path / "old").load("b") == 2
    assert run("check", bucket.location).startswith("ok")
    assert "removed" in run("gc", bucket.location)
    assert os.environ["CASSTORE_CACHE_DIR"] in run("doctor", bucket.location)
