"""Uploads that fail, kills, collection at any moment, and damage."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
import requests
from blake3 import blake3

from casstore import Store
from casstore._repository import locks
from casstore.server import create_app
from tests.helpers import MIB, assert_same, files_in, flip, noise, weights
from tests.server.running import TENSOR, assert_refused, assert_tensor, eventually, status_on
from tests.trials import syscalls

DATA = noise(20 * MIB)
ARRAY = np.frombuffer(DATA, np.uint8)


def chunk_file(store, number):
    digest = blake3(DATA[number * 8 * MIB :][: 8 * MIB]).hexdigest()
    return next(path for path in files_in(store, "chunks") if path.stem == digest)


def assert_nothing_stored(store):
    eventually(lambda: not files_in(store, "tmp"))
    assert store.names() == files_in(store, "chunks") == []


def send_most(server, path):
    """Two chunks of three have been staged when this returns."""
    connection = server.begin_upload(path, len(DATA))
    connection.sendall(DATA[:-MIB])
    eventually(lambda: len(files_in(server.store, "tmp")) == 2)
    return connection


@pytest.mark.parametrize(
    ("size", "cause"), [(20 * MIB + 1, "too short"), (20 * MIB - 1, "too long"), (8 * MIB, "long")]
)
def test_a_chunked_body_of_the_wrong_length_stores_nothing(server, size, cause):
    sent = server.post(iter([DATA]), TENSOR, path="t", dtype="u8", dims=size)
    assert_refused(sent, 400, cause)
    assert_nothing_stored(server.store)


def test_a_large_body_with_the_wrong_digest_stores_nothing(server):
    assert_refused(server.upload("t", ARRAY, {"x-blake3": "0" * 64}), 400, "has the digest")
    assert_nothing_stored(server.store)
    assert server.upload("t", ARRAY, {"x-blake3": blake3(DATA).hexdigest()}).status_code == 200


@pytest.mark.parametrize("kind", ["x-tensor", "text/plain", "application/x-tar"])
def test_an_abandoned_upload_stores_nothing(server, kind):
    query = {"x-tensor": f"path=t&dtype=u8&dims={len(DATA)}", "text/plain": "path=t"}.get(kind, "")
    headers = {"Content-Type": kind, "Content-Length": len(DATA)}
    with server.begin("POST", f"/upload?{query}", headers) as connection:
        connection.sendall(DATA[:-1])
        eventually(lambda: files_in(server.store, "tmp"))
    assert_nothing_stored(server.store)


def test_a_stalled_upload_is_dropped(serve):
    server = serve(setup="import casstore.server._requests as r; r.IDLE_SECONDS = 0.1")
    with server.begin_upload("t", len(DATA)) as connection:
        assert status_on(connection) == 408
    assert_nothing_stored(server.store)


def test_gc_neither_waits_for_an_upload_nor_harms_it(server):
    server.store.save("garbage", ARRAY[: 8 * MIB])  # the upload's first chunk
    server.store.delete("garbage")
    with send_most(server, "t") as connection:
        report = server.store.gc(timeout=0)
        assert (report.removed_chunks, report.removed_temporary_files) == (1, 0)
        connection.sendall(DATA[-MIB:])
        assert status_on(connection) == 200
    assert_same(server.store.load("t"), ARRAY)


def test_uploads_that_wait_for_gc_do_not_stop_reads(server):
    server.upload("old", ARRAY[:5])
    with locks.collecting(server.store._repository.local, 5):
        waiting = [server.begin_upload(f"t{number}", 0) for number in range(40)]
        for _ in range(20):
            assert_tensor(server.query("old"), ARRAY[:5])
        assert server.store.names() == ["old"]
    for connection in waiting:
        with connection:
            assert status_on(connection) == 200


def test_of_two_uploads_to_one_path_the_second_to_finish_is_refused(server):
    with send_most(server, "t") as connection:
        assert server.upload("t", ARRAY[:5]).status_code == 200
        connection.sendall(DATA[-MIB:])
        assert status_on(connection) == 409
    assert_same(server.store.load("t"), ARRAY[:5])


def test_kill_keeps_what_was_acknowledged_and_nothing_else(serve):
    server = serve()
    large = weights(5 * MIB)
    with send_most(server, "torn"):
        assert server.upload("large", large).status_code == 200
        assert server.upload("small", large[:9]).status_code == 200
        assert server.post(b"5", path="iter").status_code == 200
        server.kill()
    assert server.store.gc().removed_temporary_files == 2
    again = serve(port=server.port)
    assert again.store.names() == ["iter", "large", "small"]
    assert_tensor(again.query("large"), large)
    assert_tensor(again.query("small"), large[:9])
    assert again.store.check().ok


@pytest.mark.asyncio
@pytest.mark.parametrize("durable", [True, False])
async def test_an_upload_is_synced_in_order_before_it_is_acknowledged(tmp_path, durable):
    """A kill cannot show a missing sync."""

    store, events = Store(tmp_path.resolve(), durable=durable), []
    async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(store))) as http:
        with syscalls.recorded() as calls:
            answer = await http.post("http://localhost/upload?path=f", content=DATA)
    assert answer.status_code == 200
    for name, paths, _ in calls:
        if name == "fsync":
            events.append(("sync", paths[0]))
        elif name == "rename":
            events.append(("rename", paths[1]))
            assert not durable or ("sync", paths[0]) in events
    assert (store.load("f") == DATA, files_in(store, "tmp")) == (True, [])
    if not durable:
        assert [kind for kind, _ in events] == ["rename"]
        return
    (manifest,) = files_in(store, "names")
    committed = events.index(("rename", str(manifest)))
    for chunk in files_in(store, "chunks"):
        assert ("sync", str(chunk.parent)) in events[
            events.index(("rename", str(chunk))) : committed
        ]
    assert ("sync", str(manifest.parent)) in events[committed:]


def test_a_full_disk_is_507_and_stores_nothing(serve):
    server = serve(
        setup="import errno\n"
        "from tests.trials import syscalls\n"
        "is_large = lambda name, given: name == 'write' and given[1] > 4096\n"
        "(full := syscalls.failing(is_large, errno.ENOSPC)).__enter__()"
    )
    assert_refused(server.upload("t", ARRAY), 507, "No space left")
    assert_nothing_stored(server.store)


def test_uploading_again_repairs_a_chunk_and_shares_the_others(server):
    server.store.save("saved", ARRAY)
    flip(chunk_file(server.store, 1), 5)
    assert server.upload("t", ARRAY).status_code == 200
    assert len(files_in(server.store, "chunks")) == 3
    assert files_in(server.store, "tmp") == []
    assert server.store.check().ok


def test_a_slice_reads_only_the_chunks_it_touches(server):
    grid = ARRAY.reshape(20, MIB)
    server.upload("t", grid)
    chunk_file(server.store, 0).unlink()
    chunk_file(server.store, 2).unlink()
    assert_tensor(server.query("t", range="8:16"), grid[8:16])
    assert_tensor(server.query("t", range="8:16,3:9"), grid[8:16, 3:9])
    assert_refused(server.query("t", range="7:9"), 500, "is missing")


@pytest.mark.parametrize(
    "damage",
    [lambda path: flip(path, 70_000), Path.unlink, lambda path: path.write_bytes(b"")],
    ids=["flipped", "missing", "empty"],
)
@pytest.mark.parametrize("number", [0, 1, 2])
def test_damage_is_never_a_complete_200(server, number, damage):
    server.upload("t", ARRAY)
    small = f"{number * 8 * MIB + 69_990}:{number * 8 * MIB + 70_010}"
    assert server.query("t", range=small).status_code == 200  # which must not vouch for later ones
    damage(chunk_file(server.store, number))
    try:
        assert_refused(server.query("t"), 500, "'t' is damaged")
    except requests.exceptions.ChunkedEncodingError:
        assert number > 0
    assert_refused(server.query("t"), 500, "'t' is damaged")
    assert_refused(server.query("t", range=small), 500, "'t' is damaged")
    server.store.save("t", ARRAY)
    assert_tensor(server.query("t"), ARRAY)


def test_a_damaged_manifest_is_500_and_can_be_listed_and_deleted(server):
    for offset in (60, -1):
        server.upload("d/t", ARRAY[:100])
        assert server.query("d/t").status_code == 200
        flip(files_in(server.store, "names")[0], offset)
        assert server.query("d/t").status_code == 500
        assert server.listing("d").text.startswith("/d/t")
        assert server.delete("d").status_code == 200


def test_a_download_never_mixes_two_versions(server):
    old = np.tile(ARRAY[: 8 * MIB], 12)
    server.store.save("t", old)
    with server.http.get(f"{server.url}/query?path=t", stream=True, timeout=60) as answer:
        server.store.save("t", ~old)
        assert server.store.gc(timeout=0).removed_chunks == 1
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            for piece in answer.iter_content(8 * MIB):
                assert DATA.startswith(piece)
    assert_tensor(server.query("t", range="5:9"), ~old[5:9])


def test_the_server_stops_reading_when_the_client_leaves(server):
    def bytes_read():
        return int(re.match(r"rchar: (\d+)", Path(f"/proc/{server.process.pid}/io").read_text())[1])

    server.store.save("t", np.broadcast_to(np.uint8(1), 512 * MIB))
    before = bytes_read()
    with server.begin("GET", "/query?path=t", {}) as connection:
        assert status_on(connection) == 200
    for _ in range(30):
        assert server.query("t", range="0:0").status_code == 200
    assert bytes_read() - before < 64 * MIB


def test_a_crowd_of_downloads_is_served_while_others_stall(server):
    server.store.save("t", ARRAY)
    server.store.save("long", np.broadcast_to(np.uint8(1), 128 * MIB))
    with ExitStack() as stalled:
        for _ in range(20):
            connection = stalled.enter_context(server.begin("GET", "/query?path=long", {}))
            assert status_on(connection) == 200
        assert_tensor(server.query("t"), ARRAY)
        assert server.upload("u", ARRAY).status_code == 200
        assert server.request("GET", f"/blobs/{server.store.put(DATA)}").content == DATA


def test_many_clients_beside_gc(server):
    def work(number):
        with requests.Session() as http:
            for seed in range(3):
                array = weights((9 * MIB if number < 2 else 70_000) // 4, seed)
                url = f"{server.url}/upload?path=t{number}&dtype=f32&dims={array.size}"
                sent = http.post(url, array.tobytes(), headers=TENSOR | {"x-replace": "true"})
                assert sent.status_code == 200
                assert_tensor(http.get(f"{server.url}/query?path=t{number}&range=9:"), array[9:])
                if number % 4 == 0:
                    server.store.gc()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))
    assert server.store.check().ok
