"""Clients that stall, and more transfers than the server takes at once."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import numpy as np
import pytest

from casstore import Store
from casstore.server import Client, _protocol, _responses, create_app
from tests.server.running import TENSOR, assert_refused, assert_tensor, eventually, status_on

LARGE = np.random.default_rng(0).random(3 << 20)
IMPATIENT = """
from casstore.server import _connections, _requests
_requests.IDLE_SECONDS = _connections.KEEP_ALIVE_SECONDS = 0.3
"""
SHORT_WAIT = "from casstore.server import _slots; _slots.WAIT_SECONDS = 0.05"


def sockets_of(server):
    folder, found = f"/proc/{server.process.pid}/fd", 0
    for entry in os.scandir(folder):
        try:
            found += os.readlink(entry.path).startswith("socket:")
        except FileNotFoundError:
            continue
    return found


def stalled_download(server):
    reader = server.begin("GET", "/query?name=large", TENSOR)
    assert reader.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
    return reader


def test_stalled_readers_unfinished_headers_and_silent_connections_are_dropped(serve):
    server = serve("--max-transfers", "1", setup=IMPATIENT)
    server.store.save("large", LARGE)
    with server.begin("GET", "/health", {"Connection": "close"}) as first:
        assert first.makefile("rb").read().startswith(b"HTTP/1.1 200")
    before = sockets_of(server)
    silent, unfinished = (socket.create_connection(("127.0.0.1", server.port), 30) for _ in "ab")
    with silent, unfinished, server.begin("GET", "/health", {}) as second_unfinished:
        unfinished.sendall(b"GET /health HTTP/1.1\r\nHo")
        assert status_on(second_unfinished) == 200
        second_unfinished.sendall(b"GET /heal")
        with stalled_download(server):
            eventually(lambda: sockets_of(server) <= before)
    with server.begin("GET", "/query?name=large", TENSOR) as reader:  # the slot is free again
        assert status_on(reader) == 200
    assert "Traceback" not in server.log()


def test_a_request_that_the_server_is_slow_with_is_not_dropped(serve):
    slow = "import time, casstore; casstore.Store.names = lambda *_: time.sleep(1) or ['late']"
    assert serve(setup=IMPATIENT + slow).request("GET", "/names").json() == ["late"]


def test_past_the_cap_large_transfers_get_503_and_small_ones_go_on(serve):
    server = serve("--max-transfers", "2", setup=SHORT_WAIT)
    server.store.save("large", LARGE)
    digest = server.store.put(LARGE)
    with stalled_download(server), stalled_download(server):
        for refused in (
            server.query("large"),
            server.request("GET", f"/blobs/{digest}"),
            server.request("GET", f"/blobs/{digest}", {"Range": "bytes=1-"}),
            server.upload("new", LARGE),
            server.post(iter([b"of no stated length"]), path="new"),
        ):
            assert_refused(refused, 503, "busy with its 2 large transfers")
            assert refused.headers["retry-after"] == "2"
        assert not server.store.exists("new")
        assert_tensor(server.query("large", range="5:9"), LARGE[5:9])
        assert server.upload("small", LARGE[:100]).status_code == 200
        assert server.request("HEAD", f"/blobs/{digest}").status_code == 200
        assert server.request("GET", "/health").status_code == 200
    eventually(lambda: server.query("large").status_code == 200)


def test_transfers_wait_in_a_queue_and_a_full_queue_is_refused_at_once(serve):
    server = serve("--max-transfers", "1")
    server.store.save("large", LARGE)

    def fetch(_):
        return httpx.get(f"{server.url}/query?name=large", headers=TENSOR, timeout=60)

    with ThreadPoolExecutor(5) as pool:
        with stalled_download(server):
            fetches = [pool.submit(fetch, each) for each in range(5)]
            eventually(lambda: any(each.done() for each in fetches))
        answers = sorted((each.result() for each in fetches), key=lambda each: each.status_code)
    assert [each.status_code for each in answers] == [200, 200, 200, 200, 503]
    for answer in answers[:4]:
        assert_tensor(answer, LARGE)


def test_the_client_repeats_an_upload_that_was_not_let_in(serve, monkeypatch):
    monkeypatch.setattr(_protocol, "RETRY_AFTER_SECONDS", 0)
    server = serve("--max-transfers", "1", setup=SHORT_WAIT)
    server.store.save("large", LARGE)
    statuses = []

    class Watching(httpx.HTTPTransport):
        def handle_request(self, request):
            statuses.append((response := super().handle_request(request)).status_code)
            if len(statuses) == 3:
                stalled.close()
            return response

    with stalled_download(server) as stalled:
        with Client(server.url, retries=0) as client, pytest.raises(ConnectionError, match="busy"):
            client.upload("new", LARGE[: 1 << 16])
        with Client(server.url, retries=1, transport=Watching()) as client:
            client.upload("new", LARGE[: 1 << 16])
    assert statuses[:3] == [503] * 3
    assert np.array_equal(server.store.load("new"), LARGE[: 1 << 16])


def test_under_any_asgi_server_a_stalled_download_gives_its_slot_back(tmp_path, monkeypatch):
    monkeypatch.setattr(_responses, "_SEND_TIMEOUT_SECONDS", 0.05)
    Store(tmp_path).save("large", LARGE)
    app, statuses = create_app(tmp_path, max_transfers=1), []

    async def send(message):
        if "status" not in message:
            await anyio.sleep_forever()
        statuses.append(message["status"])

    async def main():
        scope = {"type": "http", "method": "GET", "path": "/query", "headers": []}
        for _ in range(2):
            await app(scope | {"query_string": b"name=large&range=:"}, anyio.sleep_forever, send)

    anyio.run(main)
    assert statuses == [200, 200]
    with pytest.raises(ValueError, match="max_transfers must be at least 1"):
        create_app(tmp_path, max_transfers=0)
