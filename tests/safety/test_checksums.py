"""Block checksums: what each way of reading catches, and how little it reads for that."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from warnings import catch_warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from blake3 import blake3
from starlette.testclient import TestClient

from casstore import CorruptError, Store
from casstore._backends import verified_files
from casstore._engine import engine
from casstore._format import checksums, manifest, packs
from casstore._format.checksums import BLOCK_BYTES
from casstore.cache import Cache
from casstore.datasets import Dataset, save_dataset
from casstore.integrations.torch import StorageReader, StorageWriter
from casstore.server import create_app
from tests.helpers import MIB, assert_same, files_in, flip, weights
from tests.trials.syscalls import bytes_read

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

ROWS = weights(4 * BLOCK_BYTES // 4 + 512).reshape(-1, 256)  # four blocks, and two rows more
PER_BLOCK = BLOCK_BYTES // ROWS[0].nbytes


def over_http(store, index):
    answer = TestClient(create_app(store)).get("/query", params={"path": "v", "index": index})
    if answer.status_code == 500:
        raise CorruptError(answer.text)
    return np.frombuffer(answer.content, np.float32).reshape(-1, 256)


def by_reader(store):
    with store.reader("v") as reader:
        return reader[()]


WHOLE_READS = {
    "load": lambda store: store.load("v"),
    "into": lambda store: store.load("v", into=np.empty_like(ROWS)),
    "mmap": lambda store: store.load("v", mmap=True),
    "reversed": lambda store: store.load_slice("v", (), np.s_[::-1])[::-1],
    "reader": by_reader,
    "server": lambda store: over_http(store, ":"),
}


@pytest.mark.parametrize("verify", [True, "digest"])
@pytest.mark.parametrize("way", WHOLE_READS)
def test_a_flip_at_either_end_of_any_block_is_caught(store, way, verify):
    store.save("v", ROWS)
    (chunk,), reading = files_in(store, "chunks"), Store(store.location, verify=verify)
    assert_same(WHOLE_READS[way](reading), ROWS)
    for edge in range(0, ROWS.nbytes, BLOCK_BYTES):
        for at in (edge - 1, edge):
            flip(chunk, at)
            with pytest.raises(CorruptError):
                WHOLE_READS[way](reading)
            flip(chunk, at)


@pytest.mark.parametrize("verify", [True, "digest"])
def test_every_flipped_byte_is_caught_by_every_way_of_reading(tmp_path, small_chunks, verify):
    store, value = Store(tmp_path, verify=verify, durable=False), weights(80)
    store.save("v", value)
    reads = [
        lambda: store.load("v", mmap=True),
        lambda: store.load("v", into=np.empty_like(value)),
        lambda: store.load_slice("v", (), np.s_[3:5]),
        lambda: store.load_slice("v", (), np.s_[::7]),
    ]
    for path in (*files_in(store, "chunks"), *files_in(store, "names")):
        for at in range(path.stat().st_size):
            flip(path, at)
            for read in reads:
                with pytest.raises(CorruptError):
                    read()
            flip(path, at)


def test_blocks_that_have_changed_places_are_caught(store):
    store.save("v", ROWS)
    data = (chunk := files_in(store, "chunks")[0]).read_bytes()
    chunk.write_bytes(data[BLOCK_BYTES : 2 * BLOCK_BYTES] + data[:BLOCK_BYTES] + data[MIB:])
    for index in (np.s_[:1], np.s_[PER_BLOCK : PER_BLOCK + 1], np.s_[:]):
        with pytest.raises(CorruptError, match="does not match its digest"):
            store.load_slice("v", (), index)


SLICES = {
    "engine": lambda store, at: store.load_slice("v", (), np.s_[at : at + 2]),
    "server": lambda store, at: over_http(store, f"{at}:{at + 2}"),
}


@pytest.mark.parametrize("way", SLICES)
def test_a_slice_reads_and_checks_only_its_blocks(any_store, way):
    any_store.save("v", ROWS)
    flip(files_in(any_store, "chunks")[0], 100)
    at = 3 * PER_BLOCK - 1  # the last row of one block, and the first of the next
    assert_same(SLICES[way](any_store, at), ROWS[at : at + 2])
    assert bytes_read(lambda: SLICES[way](any_store, at)) < 2 * BLOCK_BYTES + 8192
    with pytest.raises(CorruptError):
        SLICES[way](any_store, 0)
    if not any_store._repository.chunks.compress:
        with pytest.raises(CorruptError):
            SLICES[way](Store(any_store.location, verify="digest"), at)


def test_a_rank_of_a_distributed_load_reads_only_its_blocks(store):
    dcp.save({"w": torch.tensor(ROWS)}, storage_writer=StorageWriter(store, "v"), no_dist=True)

    class LastRows(dcp.DefaultLoadPlanner):
        def create_local_plan(self):
            chunk = dcp.ChunkStorageMetadata(torch.Size([len(ROWS) - 2, 0]), torch.Size([2, 256]))
            stored = self.metadata.state_dict_metadata["w"]
            make = dcp.planner_helpers.create_read_items_for_chunk_list
            return dcp.LoadPlan(make("w", stored, [chunk]))

        def lookup_tensor(self, index):
            return self.state_dict["w"]

    state = {"w": torch.empty(2, 256)}
    options = {"storage_reader": StorageReader(store, "v"), "planner": LastRows(), "no_dist": True}
    assert bytes_read(lambda: dcp.load(state, **options)) < BLOCK_BYTES
    assert_same(state["w"].numpy(), ROWS[-2:])


def stored_four_ways(store):
    """Functions that each read one kind of thing back, and compare it."""
    cache, element = Cache(store, "c"), {"small": weights(9), "large": ROWS}
    store.save("v", element)
    save_dataset(store, "d", [element])
    cache.put("small", weights(9))
    cache.put("large", ROWS)
    return [
        lambda store: assert_same(store.load("v"), element),
        lambda store: assert_same(store.load("v", mmap=True), element),
        lambda store: assert_same(store.load_slice("v", "large", np.s_[5:7]), ROWS[5:7]),
        lambda store: assert_same(Dataset(store, "d")[0], element),
        lambda store: assert_same(Cache(store, "c").get("small"), weights(9)),
        lambda store: assert_same(Cache(store, "c").get("large"), ROWS),
    ]


def forge_digests(monkeypatch):
    """Have saves state wrong digests beside right checksums, which shows what a read goes by."""

    def wrong(digest):
        return blake3(digest.encode()).hexdigest()

    def forged(chunk):
        return replace(chunk, digest=wrong(chunk.digest))

    def write(*arguments, real=engine.write, **options):
        return [each._replace(chunk=forged(each.chunk)) for each in real(*arguments, **options)]

    def encode_head(name, body, inline, *time, real=manifest.encode_head):
        return real(name, body, bytes(len(inline)), *time)

    def short_hash(data, real=packs.short_hash):
        return real(b"") if weights(9).tobytes() in bytes(data) else real(data)

    monkeypatch.setattr(engine, "write", write)
    monkeypatch.setattr(manifest, "encode_head", encode_head)
    monkeypatch.setattr(packs, "short_hash", short_hash)


def test_a_read_goes_by_checksums_unless_the_digest_is_asked_for(store, monkeypatch):
    with monkeypatch.context() as patched:
        forge_digests(patched)
        reads = stored_four_ways(store)
    for read in reads:
        read(Store(store.location))
    for read in reads:
        with pytest.raises((CorruptError, AssertionError)), catch_warnings(action="ignore"):
            read(Store(store.location, verify="digest", read_only=True))  # a cache misses


def test_the_digest_has_the_last_word_over_a_wrong_checksum(any_store, monkeypatch):
    def wrong(chunk):
        return replace(chunk, checksums=b"wrong checksum.." * (len(chunk.checksums) // 16))

    def write(*arguments, real=engine.write, **options):
        return [each._replace(chunk=wrong(each.chunk)) for each in real(*arguments, **options)]

    with monkeypatch.context() as patched:
        for module in ("_format.manifest", "_format.packs"):
            patched.setattr(f"casstore.{module}.checksum", lambda _: b"wrong checksum..")
        patched.setattr(engine, "write", write)
        reads = stored_four_ways(any_store)
    assert b"wrong checksum.." * 5 in any_store._repository.snapshot("v").manifest.rest
    for read in reads:
        read(any_store)
    assert any_store.check().ok


def test_checksums_follow_a_value_through_copies_writers_and_pushes(store, tmp_path):
    store.save("v", {"rows": ROWS})
    store.copy("v", "copy")
    with store.writer("edited", source="v") as writer:
        writer["more"] = 1
    store.push(other := Store(tmp_path / "other"))
    for name in other.names():
        [chunk] = other._repository.snapshot(name).manifest.chunks
        assert chunk.checksums == checksums.checksums_of(ROWS.tobytes())


@pytest.mark.parametrize("base", [None, "first"])
def test_an_array_that_changes_during_its_save_keeps_hashes_that_agree(any_store, base):
    array, stop = weights(2 * MIB, 7), threading.Event()
    any_store.save("first", array)

    def change():
        while not stop.is_set():
            array.view("u4")[::257] += 1

    with ThreadPoolExecutor() as threads:
        threads.submit(change)
        try:
            for _ in range(10):
                any_store.save("v", array, base=base)
                [chunk] = any_store._repository.snapshot("v").node().chunks
                data = Store(any_store.location, verify=False).load("v").tobytes()
                assert chunk.digest == blake3(data).hexdigest()
                assert chunk.checksums == checksums.checksums_of(data)
        finally:
            stop.set()


@pytest.mark.parametrize("verify", ["Digest", "checksum", "", None, 1])
def test_no_other_value_of_verify_is_taken(tmp_path, verify):
    with pytest.raises(TypeError, match="True or False, or 'digest'"):
        Store(tmp_path, verify=verify)


class TestDedupHits:
    def saving_again(self, store):
        return bytes_read(lambda: Store(store.location).save("again", ROWS))

    def test_what_this_process_wrote_is_not_read(self, any_store):
        any_store.save("v", ROWS)
        assert self.saving_again(any_store) < 1000
        assert_same(any_store.load("again"), ROWS)

    def test_content_that_only_starts_alike_is_stored(self, store):
        store.save("v", ROWS)
        (changed := ROWS.copy())[-1, -1] += 1
        store.save("changed", changed)
        assert_same(store.load_many(["v", "changed"]), [ROWS, changed])

    def test_what_another_process_wrote_is_read_once(self, store):
        store.save("v", ROWS)
        os.utime(files_in(store, "chunks")[0], (1, 1))
        verified_files._files().clear()
        assert self.saving_again(store) >= ROWS.nbytes
        assert self.saving_again(store) < 1000

    def test_what_was_adopted_unchecked_or_unsynced_is_not_trusted(self, tmp_path):
        Store(tmp_path, durable=False).save("v", ROWS)
        os.utime(files_in(Store(tmp_path), "chunks")[0], (1, 1))
        Store(tmp_path, durable=False).save("checked", ROWS)
        Store(tmp_path, verify=False).save("synced", ROWS)
        assert self.saving_again(Store(tmp_path)) >= ROWS.nbytes

    @pytest.mark.parametrize("hours", [1.01, -1])
    def test_trust_lasts_an_hour(self, store, monkeypatch, hours):
        store.save("v", ROWS)
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600 * hours)
        assert self.saving_again(store) >= ROWS.nbytes

    @pytest.mark.parametrize("keeping_its_time", [False, True])
    def test_a_changed_file_is_repaired(self, store, keeping_its_time):
        store.save("v", ROWS)
        status = (chunk := files_in(store, "chunks")[0]).stat()
        time.sleep(0.02 * keeping_its_time)
        flip(chunk, 7)
        if keeping_its_time:
            os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))
        store.save("v", ROWS)
        assert store.check().ok

    @pytest.mark.parametrize("way", [*WHOLE_READS, "check"])
    def test_rot_that_any_read_has_found_is_repaired(self, store, monkeypatch, way):
        # Rot changes no time.
        verified_files._files().clear()
        real = verified_files.FileVersion.of
        timeless = classmethod(lambda _, path, status: real(path, status)._replace(state=path))
        monkeypatch.setattr(verified_files.FileVersion, "of", timeless)
        store.save("v", ROWS)
        flip(files_in(store, "chunks")[0], 7)
        assert self.saving_again(store) < 1000
        if way == "check":
            assert not Store(store.location).check().ok
        else:
            with pytest.raises(CorruptError):
                WHOLE_READS[way](Store(store.location))
        store.save("v", ROWS)
        assert store.check().ok

    def test_a_collected_chunk_is_written_again(self, store):
        store.save("v", ROWS)
        store.delete("v")
        store.gc()
        store.save("v", ROWS)
        assert store.check().ok
