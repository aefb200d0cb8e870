import socket
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import ml_dtypes
import numpy as np
import pytest
import torch

import casstore
from casstore.server import AsyncClient, Client
from tests.helpers import MIB, assert_same, files_in, flip, run_python, series, weights
from tests.server.running import eventually

GRID = weights(5 * MIB).reshape(80, 256, 256)
SMALL = weights(12).reshape(3, 4)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("casstore.server._client_requests._FIRST_PAUSE", 0.001)


class Blocking:
    """`AsyncClient`, made to look like `Client` so that both face the same tests."""

    def __init__(self, *arguments, **options):
        self._make = lambda: AsyncClient(*arguments, **options)

    def __getattr__(self, method):
        async def call(arguments, options):
            async with self._make() as client:
                return await getattr(client, method)(*arguments, **options)

        return lambda *arguments, **options: anyio.run(call, arguments, options)

    def close(self):
        pass


@pytest.fixture(params=[Client, Blocking], ids=["blocking", "async"])
def connect(request):
    made = []
    yield lambda url, **options: made.append(request.param(url, **options)) or made[-1]
    for client in made:
        client.close()


@pytest.fixture
def client(connect, server):
    return connect(server.url)


@pytest.fixture
def faulty(connect, server):
    """A client whose requests reach the server through `faults`, one each, while they last."""

    def make(*faults, **options):
        def handle(request):
            seen.append(request)
            fault = faults[len(seen) - 1] if len(seen) <= len(faults) else lambda r, send: send(r)
            return fault(request, forward)

        def forward(request, body=None):
            headers, body = dict(request.headers), request.content if body is None else body
            answer = server.http.request(request.method, str(request.url), None, body, headers)
            return httpx.Response(
                answer.status_code, headers=answer.headers, content=answer.content
            )

        seen = []
        return connect(server.url, transport=httpx.MockTransport(handle), **options), seen

    return make


def unreachable(request, send):
    raise httpx.ConnectError("refused")


def answer_lost(request, send):
    send(request)
    raise httpx.ReadError("reset")


def busy(request, send):
    return httpx.Response(503, text="busy")


def garbled_request(request, send):
    return send(request, b"\xff" + request.content[1:])


def changed_answer(change):
    def fault(request, send):
        answer = send(request)
        return httpx.Response(200, headers=answer.headers, content=change(answer.content))

    return fault


def test_upload_query_list_and_delete(client, server):
    version = client.upload("run/w", GRID)
    assert version == server.store.info("run/w").version
    for index in (..., np.s_[30:35], np.s_[::-3, 7, None, -9:], np.s_[np.int64(1), 2, 3, ...]):
        found = client.query("run/w", index, if_version=version)
        assert_same(found, GRID[index])
        assert found.flags.writeable and found.flags.owndata
    server.store.save("run", {"layers": [SMALL]})
    assert_same(client.query("run", 1, key=("layers", 0)), SMALL[1])
    client.upload("run1/w", SMALL)
    assert client.names("run") == ["run", "run/w"]
    client.delete("run")
    assert client.names() == ["run/w", "run1/w"]
    client.delete("run", recursive=True)
    assert client.names() == ["run1/w"]


def test_info_is_the_stores(client, server):
    meta = {"step": 1 << 70, 3: (b"x", float("inf"), np.float16(2), None)}
    for value in (SMALL, {"w": SMALL, 0: [SMALL.T], "step": 1}):
        saved = server.store.save("v", value, meta=meta)
        assert client.info("v") == saved
        assert_same(client.info("v").meta, meta)


def test_arrays_come_back_as_they_went(client, server):
    parameter = torch.nn.Parameter(torch.from_numpy(SMALL).bfloat16())
    float8, strided = SMALL.astype(ml_dtypes.float8_e4m3fn), GRID[:9].T[::-1]
    for array in (np.array(True), np.empty((0, 3)), float8, strided, parameter.data.T, parameter):
        client.upload("t", array, overwrite=True)
        assert_same(client.query("t"), array)
        assert_same(server.store.load("t"), array)
    assert client.query("t").requires_grad
    assert_same(client.query("t", framework="numpy"), SMALL.astype(ml_dtypes.bfloat16))
    client.upload("big-endian", SMALL.astype(">f4"))
    assert_same(client.query("big-endian", device="cpu"), SMALL)


def test_names_are_not_normalized(client, server):
    names = ["/a", "a", "a/", "a//b", ".", "a b+c&d=e%41#\n\0é\udc80"]
    for number, name in enumerate(names):
        client.upload(name, np.array(number))
    assert client.names() == server.store.names() == sorted(names)
    assert [client.query(name) for name in names] == list(range(len(names)))
    client.delete("/a")
    assert client.names() == sorted(names[1:])


def test_errors_are_the_engines(client):
    client.upload("t", SMALL)
    for kind, cause, call in [
        (casstore.ConflictError, "exists already", lambda: client.upload("t", GRID)),
        (casstore.ConflictError, "not old", lambda: client.query("t", if_version="old")),
        (casstore.NotFoundError, "no value named 'u'", lambda: client.query("u")),
        (casstore.NotFoundError, "no key 'k'", lambda: client.query("t", key="k")),
        (casstore.NotFoundError, "nothing to delete", lambda: client.delete("u")),
        (casstore.UnsupportedValueError, "one array", lambda: client.upload("u", {"w": SMALL})),
        (IndexError, "out of bounds", lambda: client.query("t", 3)),
        (TypeError, "not list", lambda: client.query("t", [0, 1])),
        (TypeError, "True or False", lambda: client.delete("t", recursive="no")),
        (ValueError, "cannot be empty", lambda: client.delete("", recursive=True)),
        (ValueError, "device must be", lambda: client.query("t", device="tpu")),
    ]:
        with pytest.raises(kind, match=cause):
            call()


def test_damage_far_into_a_download_raises_corrupt_error(client, server):
    client.upload("t", GRID)
    flip(min(files_in(server.store, "chunks"), key=lambda path: path.stat().st_size), 0)
    with pytest.raises(casstore.CorruptError, match="'t' is damaged"):
        client.query("t")


def test_reads_are_tried_again(faulty, server):
    server.store.save("t", SMALL)
    changes = (lambda body: b"\xff" + body[1:], lambda body: body[:-1], lambda body: body + b"x")
    client, seen = faulty(unreachable, answer_lost, busy, *map(changed_answer, changes), retries=6)
    assert_same(client.query("t"), SMALL)
    assert len(seen) == 7
    client, seen = faulty(*[changed_answer(changes[0])] * 2, retries=1)
    with pytest.raises(casstore.CorruptError, match="does not match its digest"):
        client.query("t")
    client, seen = faulty(*[unreachable] * 9)
    with pytest.raises(ConnectionError, match="failed 4 time"):
        client.names()
    client, seen = faulty()
    with pytest.raises(casstore.NotFoundError):
        client.query("u")
    assert len(seen) == 1


def test_a_write_is_tried_again_only_if_it_cannot_have_committed(faulty, server):
    client, seen = faulty(unreachable, garbled_request)
    client.upload("t", SMALL)
    assert len(seen) == 3
    assert_same(server.store.load("t"), SMALL)
    client, seen = faulty(garbled_request, retries=0)
    with pytest.raises(casstore.MismatchError, match="has the digest"):
        client.upload("u", SMALL)
    assert server.store.names() == ["t"]
    for fault in (answer_lost, busy):
        client, seen = faulty(fault, fault)
        with pytest.raises(ConnectionError, match="may or may not have taken effect"):
            client.upload("t", SMALL, overwrite=True)
        with pytest.raises(ConnectionError, match="may or may not have taken effect"):
            client.delete("t")
        assert len(seen) == 2


def test_an_answer_without_a_digest_is_refused(faulty):
    client, _ = faulty(lambda *_: httpx.Response(200, content=bytes(48)))
    with pytest.raises(OSError, match="no digest"):
        client.query("t")


def test_a_silent_server_times_out(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = connect(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05, retries=1)
        with pytest.raises(TimeoutError, match="failed 2 time"):
            client.query("t")


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_bad_options(kind):
    for url in ("localhost:1", "http://", "ftp://localhost", "http://localhost:x"):
        with pytest.raises(ValueError, match="must look like"):
            kind(url)
    for options in ({"retries": -1}, {"timeout": 0}, {"token": "a\nb"}):
        with pytest.raises(ValueError, match="positive|token"):
            kind("http://localhost", **options)


def test_threads_share_a_client(server):
    server.store.save("t", GRID)
    with Client(server.url) as client, ThreadPoolExecutor(8) as pool:
        assert_same(np.stack(list(pool.map(lambda row: client.query("t", row), range(80)))), GRID)


def test_a_forked_child_has_connections_of_its_own(server):
    server.store.save("t", np.arange(2))
    run_python(
        """
        import os, sys
        from casstore.server import Client
        client = Client(sys.argv[1], retries=0, timeout=10)
        client.names()
        index = int(bool(child := os.fork()))
        assert all(client.query("t", index) == index for _ in range(50))
        assert not child or os.waitpid(child, 0)[1] == 0
        """,
        server.url,
    )


@pytest.mark.anyio
async def test_tasks_share_a_client_and_a_cancelled_upload_stores_nothing(server):
    async def fetch(row):
        assert_same(await client.query("t", row), GRID[row])

    async with AsyncClient(server.url) as client:
        await client.upload("t", GRID)
        async with anyio.create_task_group() as tasks:
            for row in range(16):
                tasks.start_soon(fetch, row)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.upload, "endless", np.broadcast_to(np.uint8(1), 1024 * MIB))
            await anyio.to_thread.run_sync(eventually, lambda: files_in(server.store, "tmp"))
            tasks.cancel_scope.cancel()
        await anyio.to_thread.run_sync(eventually, lambda: not files_in(server.store, "tmp"))
        assert await client.names() == ["t"]


def test_a_patched_value_is_served_like_any_other(client, server):
    *_, value = series(server.store, 3, count=3 * MIB)
    assert_same(client.query("v/2", key="w"), value["w"])
    assert_same(client.query("v/2", np.s_[9::1000], key="w"), value["w"][9::1000].copy())
