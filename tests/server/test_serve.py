"""The command's flags, the app's options, and who gets in."""

import shutil
import signal
import socket

import httpx
import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from casstore import AsyncStore, Store
from casstore.cli import main
from casstore.cli._arguments import make_parser
from casstore.server import AsyncClient, Client, create_app
from tests.helpers import MIB, assert_same, files_in, flip, run_python, weights
from tests.server.running import TENSOR, assert_refused, assert_tensor, eventually, status_on

ARRAY = weights(12)


def test_the_defaults():
    options = make_parser().parse_args(["serve", "store"])
    assert (options.host, options.port, options.max_body_bytes) == ("127.0.0.1", 20010, 64 << 30)


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """Runs `serve` up to the point where it would bind."""

    def bind(_, address):
        raise OSError(0, f"would bind {address[0]}")

    def run(*flags):
        try:
            status = main(["serve", str(tmp_path / "store"), *flags])
        except SystemExit as exit_:
            status = exit_.code
        assert status != 0
        assert not (tmp_path / "store").exists()
        (line,) = capsys.readouterr().err.splitlines()
        return line

    monkeypatch.setattr(socket.socket, "bind", bind)
    return run


def test_beyond_loopback_it_needs_a_token_or_no_auth(command, tmp_path, monkeypatch):
    for host in ("127.0.0.1", "localhost"):
        assert "would bind 127.0.0.1" in command("--host", host)
    for host in ("0.0.0.0", "0", "::"):
        assert "give --no-auth" in command("--host", host)
    assert "would bind 0.0.0.0" in command("--host", "0.0.0.0", "--no-auth")
    (file := tmp_path / "token").write_text("\n")
    assert "a token is one or more" in command("--host", "0.0.0.0", "--token-file", str(file))
    file.write_text("secret\n")
    assert "would bind 0.0.0.0" in command("--host", "0.0.0.0", "--token-file", str(file))
    monkeypatch.setenv("CASSTORE_TOKEN", "")
    assert "a token is one or more" in command("--host", "0.0.0.0")
    monkeypatch.setenv("CASSTORE_TOKEN", "secret")
    assert "would bind 0.0.0.0" in command("--host", "0.0.0.0")
    assert "choose one" in command("--no-auth")


def test_bad_flags(command):
    assert "not a port" in command("--port", "70000")
    assert "not a size" in command("--max-body-bytes", "lots")
    assert "No such file" in command("--token-file", "missing")


def test_a_port_in_use_and_a_missing_store(server, tmp_path, capsys):
    assert main(["serve", str(tmp_path / "new"), "--port", str(server.port)]) == 1
    assert "Address already in use" in capsys.readouterr().err
    assert main(["serve", str(tmp_path / "new"), "--port", "0", "--read-only"]) == 1
    assert "there is no store" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_a_token_guards_every_route_but_health(serve):
    server = serve("--access-log", env={"CASSTORE_TOKEN": "secret"})
    server.store.save("t", ARRAY)
    digest = server.store.put(b"blob")
    routes = [("GET", "/query"), ("POST", "/upload"), ("DELETE", "/delete"), ("GET", "/names")]
    for method, route in [*routes, ("GET", "/info"), ("GET", f"/blobs/{digest}")]:
        for given in (None, "Bearer secre", "Bearer secreté", "Basic secret", "Bearer"):
            answer = server.request(method, route, {"Authorization": given}, path="t")
            assert_refused(answer, 401, "token is missing or wrong")
            assert answer.headers["www-authenticate"] == "Bearer"
    assert server.request("GET", "/health").status_code == 200
    assert_tensor(server.query("t", TENSOR | {"Authorization": "bearer secret"}), ARRAY)
    with Client(server.url, token="secret") as client:
        assert client.names() == ["t"]
    with Client(server.url) as client, pytest.raises(PermissionError, match="token"):
        client.names()
    assert '"GET /names' in server.log()
    assert "secret" not in server.log()


def test_a_web_page_cannot_write_to_an_open_server(server):
    assert_refused(server.post(b"1", {"Origin": "null"}, path="f"), 403, "web pages")
    assert server.store.names() == []


def test_read_only(serve, store):
    store.save("t", ARRAY)
    before = files_in(store, "")
    server = serve("--read-only")
    assert_tensor(server.query("t"), ARRAY)
    assert_refused(server.upload("u", ARRAY), 403, "read-only")
    assert_refused(server.delete("t"), 403, "read-only")
    assert server.request("GET", "/health").json()["read_only"] is True
    assert files_in(store, "") == before


def test_the_body_limit_is_enforced_before_the_body_is_read(serve):
    server = serve("--max-body-bytes", "1KiB")
    health = server.request("GET", "/health").json()
    assert health == {"status": "ok", "read_only": False, "max_body_bytes": 1024}
    for query, headers in [
        ("path=t&dtype=u8&dims=1025", TENSOR | {"Transfer-Encoding": "chunked"}),
        ("path=t", {"Content-Length": 1025, "Expect": "100-continue"}),
        ("", {"Content-Type": "application/x-tar", "Content-Length": 1 << 50}),
    ]:
        with server.begin("POST", f"/upload?{query}", headers) as connection:
            assert status_on(connection) == 413
    assert_refused(server.post(iter([bytes(1000)] * 2), path="t"), 413, "limit of 1,024 bytes")
    assert_refused(server.post(bytes(30 * MIB), path="t"), 413, "limit of 1,024 bytes")
    assert server.store.names() == []
    assert server.post(bytes(1024), path="t").status_code == 200
    shutil.rmtree(server.store.location)
    assert server.request("GET", "/health").status_code == 503


def test_compression_logs_and_stopping_without_the_optional_speedups(serve):
    setup = "import sys; sys.modules.update(uvloop=None, httptools=None, httpx=None)"
    server = serve("--compression", "zstd", "--access-log", setup=setup)
    array, name = weights(3 * MIB), "t\nERROR: forged\x1b[2J"
    server.upload(name, array)
    assert {path.suffix for path in files_in(server.store, "chunks")} == {".planes"}
    assert_tensor(server.query(name), array)
    for path in files_in(server.store, "chunks"):
        flip(path, 100)
    assert server.query(name).status_code == 500
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait() == 130
    lines = server.log().split("\n")
    assert any("is damaged" in line for line in lines)
    assert all(line.isprintable() and not line.startswith("ERROR: forged") for line in lines)


def test_sigterm_lets_a_running_upload_finish(serve):
    server = serve()
    with server.begin_upload("t", 3, {"Expect": "100-continue"}) as connection:
        assert status_on(connection) == 100
        server.process.terminate()
        eventually(lambda: not is_listening(server.port))
        connection.sendall(b"abc")
        assert status_on(connection) == 200
    assert server.process.wait() == -signal.SIGTERM
    assert server.store.load("t").tobytes() == b"abc"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.anyio
async def test_the_app_mounts_inside_another(tmp_path):
    store, array = AsyncStore(tmp_path / "store"), weights(5 * MIB)
    outer = Starlette(routes=[Mount("/tensors", create_app(store, token="secret"))])
    transport = httpx.ASGITransport(outer)
    async with AsyncClient(
        "http://localhost/tensors", token="secret", transport=transport
    ) as client:
        await client.upload("t", array)
        assert_same(await client.query("t", np.s_[1:]), array[1:])
    assert_same(await store.load("t"), array)


@pytest.mark.asyncio
async def test_the_app_can_be_read_only_over_a_writable_store(store):
    for app in (
        create_app(store, read_only=True),
        create_app(Store(store.location, read_only=True)),
    ):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            assert (await http.post("http://localhost/upload?path=f")).status_code == 403


def test_bad_options_of_the_app(store):
    with pytest.raises(ValueError, match="a token is"):
        create_app(store, token="")
    with pytest.raises(ValueError, match="negative"):
        create_app(store, max_body_bytes=-1)
    with pytest.raises(TypeError, match="True or False"):
        create_app(store, read_only=None)


def test_each_part_needs_only_its_own_packages(tmp_path):
    done = run_python(
        """
        import sys, casstore, casstore.cli, casstore.server
        assert not {"httpx", "starlette", "uvicorn", "torch", "jax", "cupy"} & set(sys.modules)
        sys.modules.update(starlette=None, uvicorn=None, httpx=None)
        try:
            from casstore.server import Client
        except ImportError as error:
            print(error)
        del sys.modules["httpx"]
        from casstore.server import AsyncClient, Client
        assert casstore.cli.main(["serve", sys.argv[1], "--port", "0"]) == 1
        """,
        tmp_path,
    )
    assert done.stdout == "httpx is not installed: install casstore with its extra [server]\n"
    assert (
        done.stderr
        == "casstore: uvicorn is not installed: install casstore with its extra [server]\n"
    )
