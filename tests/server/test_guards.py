"""Who a server without a token admits, and the limits on each part of a request."""

import os
import socket
import tarfile
import tracemalloc
from contextlib import contextmanager, suppress

import httpx
import pytest

from casstore.cli import main
from casstore.server import _access, _tars, create_app
from tests.helpers import MIB, noise
from tests.server.running import assert_refused, status_on
from tests.server.test_mlfs import TAR, member

NOBODY = 65534
NO_HTTPTOOLS = "import sys; sys.modules.update(uvloop=None, httptools=None)"


def test_a_foreign_host_is_refused_on_every_route(server):
    server.store.save("f", b"secret")
    routes = [("GET", "/query"), ("POST", "/upload"), ("DELETE", "/delete"), ("GET", "/health")]
    for host in ("rebound.example:80", "localhost.example", "127.0.0.1.example", "10.0.0.1", "a"):
        for method, route in routes:
            answer = server.request(method, route, {"Host": host, "x-replace": "true"}, path="f")
            assert_refused(answer, 403, f"does not answer to the Host {host!r}")
    for host in ("localhost", "LocalHost.:1", "127.0.0.2:80", "[::1]:80", socket.gethostname()):
        assert server.query("f", {"Host": host}).content == b"secret"


@pytest.mark.anyio
async def test_the_hosts_of_an_app_that_is_not_on_loopback(store):
    async def status(host, **options):
        transport = httpx.ASGITransport(create_app(store, **options))  # in memory, with no socket
        async with httpx.AsyncClient(transport=transport) as http:
            headers = {"Host": host, "Authorization": "Bearer t"}
            return (await http.get("http://app/names", headers=headers)).status_code

    for host, expected in {
        "node17:80": 200,
        "10.0.0.1": 200,
        "a.example": 403,
        "com.": 403,
    }.items():
        assert await status(host) == expected
    assert await status("A.example:80", allowed_hosts=["a.Example"]) == 200
    assert await status("a.example", token="t") == 200
    with pytest.raises(TypeError, match="a list of names"):
        create_app(store, allowed_hosts="a.example")
    with pytest.raises(ValueError, match="without a scheme or port"):
        create_app(store, allowed_hosts=["a.example:80"])


@contextmanager
def connection_of(user, port):
    os.seteuid(user)  # a socket belongs to the user who creates it
    try:
        connection = socket.socket()
    finally:
        os.seteuid(0)
    with connection:
        connection.settimeout(30)
        connection.connect(("127.0.0.1", port))
        yield connection


def status_for(user, server, request):
    with connection_of(user, server.port) as connection:
        connection.sendall(f"{request} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        return status_on(connection)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_other_users_are_admitted_only_on_request(server, serve):
    server.store.save("f", b"secret")
    for request in ("GET /query?path=f", "GET /names", "DELETE /delete?path=f"):
        assert status_for(NOBODY, server, request) == 403
    assert status_for(NOBODY, server, "GET /health") == 200
    assert status_for(0, server, "GET /query?path=f") == 200
    shared = serve("--no-auth", "--allow-host", "a.example")
    assert status_for(NOBODY, shared, "GET /names") == 200
    assert shared.request("GET", "/names", {"Host": "a.example"}).status_code == 200
    assert shared.request("GET", "/names", {"Host": "b.example"}).status_code == 403


def test_a_closed_socket_or_a_listener_is_nobody_s_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address) as client:
            accepted, peer = listener.accept()
            assert _access.user_of(peer, address) == os.geteuid()
            client.shutdown(socket.SHUT_WR)
            assert _access.user_of(peer, address) == os.geteuid()
        with accepted:
            assert _access.user_of(peer, address) is None
        assert _access.user_of(address, ("127.0.0.1", 1)) is None


def test_it_does_not_start_if_users_cannot_be_told_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(socket, "AF_NETLINK")
    assert main(["serve", str(tmp_path / "store"), "--port", "0"]) == 1
    assert "every user of this machine" in capsys.readouterr().err


def answer_to(server, request):
    """All that the server sends until it ends the connection."""
    received = bytearray()
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        with suppress(ConnectionError):
            connection.sendall(request)
            while piece := connection.recv(MIB):
                received += piece
        return bytes(received)


@pytest.mark.parametrize("parser", ["httptools", "h11"])
def test_every_part_of_a_request_has_a_limit(server, serve, parser):
    server = server if parser == "httptools" else serve(setup=NO_HTTPTOOLS)
    assert server.request("GET", "/names", {"x": "a" * 60_000}).status_code == 200
    refusal = server.request("GET", "/names", {"x": "a" * 66_000})
    assert refusal.status_code in ((431,) if parser == "httptools" else (400, 431))
    assert_refused(server.request("GET", "/names", data=bytes(70_000)), 413, "takes no body")
    upload = b"POST /upload?path=f HTTP/1.1\r\nHost: localhost\r\n"
    chunked = upload + b"Transfer-Encoding: chunked\r\n\r\n"
    for unfinished in [
        b"GET /" + b"a" * MIB,
        upload + b"x: " + b"a" * MIB,
        upload + b"x: a\r\n" * (MIB // 6),
        chunked + b"1;" + b"a" * MIB,
        chunked + b"1\r\na\r\n0\r\nx: " + b"a" * MIB,
    ]:
        assert answer_to(server, unfinished)[9:12] in (b"400", b"431")
    pipelined = b"GET /names HTTP/1.1\r\nHost: localhost\r\n\r\n" * 20_000
    assert answer_to(server, pipelined).count(b"200 OK") < 20_000
    assert server.store.names() == [] and "Traceback" not in server.log()


def test_a_refusal_is_never_written_into_a_download(server):
    server.store.save("f", data := noise(20 * MIB))
    with server.begin("GET", "/query?path=f", {}) as connection:
        received = connection.recv(4096)
        connection.sendall(b"not HTTP\r\n\r\n")
        with suppress(ConnectionError):
            while piece := connection.recv(MIB):
                received += piece
    assert data.startswith(received.partition(b"\r\n\r\n")[2])


def test_the_headers_of_a_tar_have_limits(server):
    def with_pax(name, **headers):
        (info := tarfile.TarInfo(name)).pax_headers = headers
        return info.tobuf()

    shared, last = tarfile.TarInfo.create_pax_global_header, member("last", b"x" * 5000)
    for body, cause in [
        (shared({f"k{n}": "" for n in range(60_000)}), "limit is 16,384 bytes"),
        (shared({f"k{n}": "" for n in range(17)}), "global headers are too large"),
        (b"".join(shared({f"k{n}": ""}) + member("a") for n in range(17)), "global headers"),
        (shared({"comment": "a" * 2000}), "global headers are too large"),
        (with_pax("a", comment="a")[:1024] * 100, "limit is 16,384 bytes"),
        (with_pax("a", **{"GNU.sparse.realsize": "4000"}), "'a' is truncated"),
    ]:
        assert_refused(server.post(body + last, TAR), 400, cause)
    assert_refused(server.post(last, TAR, prefix="p" * 4095), 400, "length of the name")
    assert server.store.names() == []
    assert server.post(shared({"comment": "0" * 40}) + last, TAR).status_code == 200
    assert server.store.load("last") == b"x" * 5000


def test_a_tar_s_folders_take_no_memory(store, tmp_path):
    (path := tmp_path / "a.tar").write_bytes(member("d", type=tarfile.DIRTYPE) * 5000)
    tracemalloc.start()
    try:
        _tars.save_members(store, str(path), "", overwrite=False)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * MIB  # it reads the end in 1 MiB
    finally:
        tracemalloc.stop()
