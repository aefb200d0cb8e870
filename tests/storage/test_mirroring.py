"""`push(delete=True)`, dry runs, and the comparison by listing."""

import json
import os
import shutil

import pytest

from casstore import AsyncStore, CorruptError, NotFoundError, Store
from casstore._backends.bucket.client import Client
from casstore._repository.transfer import copying as transfer
from casstore.cli import main
from casstore.datasets import Dataset, save_dataset
from tests.helpers import noise
from tests.storage.places import spoil
from tests.storage.test_transfer import (  # noqa: F401
    before_shipping,
    between,
    both_targets,
    model,
    places,
    source,
    target,
)

# ruff: noqa: F811


def contents(place):
    return {path: place.read(path) for path in place.paths()}


@both_targets
def test_a_mirror_and_its_dry_run(source, target, places):
    source.save_many({"kept": model(1), "changed": 1, "customer/a": noise(70_000), "x" * 300: 1})
    save_dataset(source, "customer/rows", [1, 2])
    gone = source.put(b"gone")
    source.push(target)
    source.delete("customer", recursive=True), source.delete("x" * 300), source.delete_blob(gone)
    source.save_many({"changed": 2, "new": model(1, 7)}), source.put(b"new")
    save_dataset(source, "rows", [3])
    before = contents(places[1])
    planned = source.push(places[1].location, delete=True, dry_run=True)
    assert contents(places[1]) == before
    report = source.push(target, delete=True)
    assert report.deleted_names == ["customer/a", "customer/rows", "x" * 300]
    assert (report.copied_names, report.deleted_blobs) == (["changed", "new", "rows"], 1)
    assert planned.dry_run and planned.copied_bytes == report.copied_bytes
    assert vars(planned) == vars(report) | {"dry_run": True}
    assert (target.names(), target.digests()) == (source.names(), source.digests())
    assert target.load("changed") == 2 and list(Dataset(target, "rows")) == [3]
    assert target.gc().removed_chunks == 2 and target.check().ok


def test_a_prefix_limits_the_deletions_and_replace_can_be_turned_off(source, target):
    target.save_many(dict.fromkeys(["run1", "run1/a", "run1/old", "run10/a"], "theirs"))
    target.put(b"blob")
    source.save("run1/a", "ours")
    report = target.pull(source, "run1", delete=True, replace=False)
    assert (report.deleted_names, report.conflicting_names) == (["run1", "run1/old"], ["run1/a"])
    assert target.names() == ["run1/a", "run10/a"] and len(target.digests()) == 1


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_doubtful_source_deletes_nothing(source, target, places, dry_run):
    def refused(kind, cause, *prefix):
        with pytest.raises(kind, match=cause):
            source.push(target, *prefix, delete=True, dry_run=dry_run)
        assert target.exists("a/backup")

    target.save("a/backup", 1)
    refused(NotFoundError, "is empty.*nothing is deleted")
    source.save("v", model(1))
    refused(NotFoundError, "no name at or below", "a")
    (link := places[0].root / "names/a.d").symlink_to("unmounted")
    refused(CorruptError, "link to something that is missing")
    link.unlink()
    places[0].remove(places[0].paths("chunks")[0])
    refused(CorruptError, "nothing was deleted")
    source.delete("v"), source.save("x" * 300, 1)
    places[0].write(places[0].paths("names")[0], b"")
    refused(CorruptError, "cannot be listed whole")
    source.put(b"blob"), shutil.rmtree(places[0].root / "names")
    refused(NotFoundError, "has no names")
    target.delete("a/backup"), target.put(b"other")
    assert source.push(target, delete=True, dry_run=dry_run).deleted_blobs == 1


def test_a_run_that_moves_on_during_the_push_keeps_a_step_in_the_mirror(
    source, target, monkeypatch
):
    def rotate(run, name, **options):
        if name == "run/2":
            source.save("run/3", 3), source.delete("run/2")
        return compare(run, name, **options)

    compare = transfer.Transfer._compare
    monkeypatch.setattr(transfer.Transfer, "_compare", rotate)
    target.save("run/1", 1), source.save("run/2", 2)
    assert source.push(target, delete=True).deleted_names == ["run/1"]
    assert target.names() == ["run/3"]


def test_a_name_that_is_written_during_the_push_stays(source, target, monkeypatch):
    def meanwhile():
        target.save_many({"new": 1, "rewritten": 2}), source.save("restored", 0)

    target.save_many({"rewritten": 0, "restored": 0, "old": 0}), source.save("v", model(1))
    before_shipping(monkeypatch, meanwhile)
    assert source.push(target, delete=True).deleted_names == ["old"]
    assert target.names() == ["new", "restored", "rewritten", "v"]


def test_if_version_copies_one_version_of_one_name(source, target):
    old = source.save("v", 1).version
    new, _ = source.save("v", 2).version, source.save("v/below", 3)
    assert source.push(target, "v", if_version=old).copied_names == []
    assert source.push(target, "missing", if_version=old).copied_names == []
    assert source.push(target, "v", if_version=new).copied_names == target.names() == ["v"]
    for options in ({"if_version": new}, {"prefix": "v", "if_version": new, "delete": True}):
        with pytest.raises(ValueError, match="copies one name"):
            source.push(target, **options)
    for options in ({"delete": "no"}, {"dry_run": None}):
        with pytest.raises(TypeError, match="True or False"):
            source.push(target, **options)


@pytest.mark.anyio
async def test_awaited_and_on_the_command_line(source, tmp_path, capsys):
    source.save_many({"a": 1, "b": 2})
    awaited, backup = AsyncStore(source.location), str(tmp_path / "backup")
    assert (await awaited.push(backup, dry_run=True)).copied_names == ["a", "b"]
    assert main(["push", source.location, backup, "--dry-run"]) == 0
    assert "would copy a\n" in capsys.readouterr().out and not os.path.exists(backup)
    await awaited.push(backup, delete=True)
    source.delete("a")
    assert main(["push", source.location, backup, "--delete", "--dry-run"]) == 0
    assert "would delete a\n" in capsys.readouterr().out
    assert main(["pull", backup, source.location, "--delete", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["deleted_names"] == ["a"]
    assert Store(backup).names() == ["b"]


@between(("directory", "bucket"), ("bucket", "directory"))
def test_nothing_to_copy_takes_a_few_requests(proxy, places, another_host, small_chunks):
    source = Store(places[0].location, compression="zstd")
    source.save_many({f"n{n}": [noise(5000, n), bytes(4000 + n), noise(100)] for n in range(5)})
    source.put_many([noise(99, n) for n in range(5)])
    source.push(places[1].location)
    another_host()
    source, target = (Store(place.location) for place in places)
    proxy.log.clear()
    report = source.push(target)
    assert (len(report.unchanged_names), report.copied_bytes) == (5, 0)
    assert len(proxy.log) <= 5
    for tree in ("chunks", "blobs", "names"):
        spoil(places[1], places[1].paths(tree)[0])
    report = source.push(target, replace=True)
    assert (report.copied_names, report.copied_chunks, report.copied_blobs) == (["n0"], 1, 1)
    assert target.check().ok


def test_without_md5_tags_a_chunk_older_than_its_manifest_needs_no_request(
    bucket, proxy, source, monkeypatch
):
    def encrypted(client, folder):
        for entry in entries(client, folder):
            changed = entry._replace(e_tag="opaque", written_at=entry.written_at - age)
            yield changed if folder == "chunks" else entry

    source.save_many({f"n{n}": model(1, n) for n in range(5)})
    source.push(target := Store(bucket.location))
    entries = Client.entries
    monkeypatch.setattr(Client, "entries", encrypted)
    for age, lookups in [(100, 0), (-100, 5)]:  # noqa: B007
        proxy.log.clear()
        assert source.push(target).copied_bytes == 0
        assert len(proxy.seen("HEAD", "/chunks/")) == lookups
        assert source.push(target, "n0").copied_bytes == 0
        assert len(proxy.seen("HEAD", "/chunks/")) == lookups + bool(lookups)
