"""The tensor server on loopback, against the same uvicorn serving a plain file."""

import asyncio
import http.client
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Mount, Route

from bench.harness import Contender, Session, fsync
from casstore import Store
from casstore.server import Client, _serving, create_app

MIB = 1 << 20
COLUMNS = 4096
ROW_BYTES = 4 * COLUMNS
FILE_READ_BYTES = (64 << 10, MIB, 4 * MIB, 16 * MIB)  # the first is Starlette's default


class Server(NamedTuple):
    port: int
    pid: int

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) / 1024


class Fetch(NamedTuple):
    port: int
    target: str
    headers: dict[str, str]


@contextmanager
def _running(*arguments: object) -> Iterator[Server]:
    command = [sys.executable, "-m", *map(str, arguments)]
    root = Path(__file__).parents[2]
    env = {name: value for name, value in os.environ.items() if name != "CASSTORE_TOKEN"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root, env=env) as process:
        try:
            port = re.search(r"http://127.0.0.1:(\d+)", process.stdout.readline())[1]
            yield Server(int(port), process.pid)
        finally:
            process.kill()


def _serve_peers(path: str, location: str) -> None:
    """The plain file, and a store that checks nothing, which shows what the hash costs."""

    async def file(request: Request) -> FileResponse:
        response = FileResponse(path)
        response.chunk_size = request.path_params["read_bytes"]
        return response

    listener = _serving.listen("127.0.0.1", 0, beyond_loopback=False)
    print(_serving.url_of(listener), flush=True)
    unchecked = Mount("/unchecked", create_app(Store(location, verify=False)))
    _serving.run(Starlette(routes=[Route("/{read_bytes:int}", file), unchecked]), listener)


def _rows_of_tensor(server: Server, start: int, stop: int) -> Fetch:
    return Fetch(server.port, f"/query?path=tensor&range={start}:{stop}", {})


def _rows_of_file(server: Server, read_bytes: int, start: int, stop: int) -> Fetch:
    wanted = {"Range": f"bytes={start * ROW_BYTES}-{stop * ROW_BYTES - 1}"}
    return Fetch(server.port, f"/{read_bytes}", wanted)


def _download(fetch: Fetch, out: np.ndarray) -> np.ndarray:
    """Straight into memory that exists, so that the server is what gets measured."""
    with closing(http.client.HTTPConnection("127.0.0.1", fetch.port, timeout=60)) as connection:
        connection.request("GET", fetch.target, headers=fetch.headers)
        response = connection.getresponse()
        if response.length != out.nbytes or response.readinto(out.data.cast("B")) != out.nbytes:
            raise AssertionError(f"status {response.status}, and not {out.nbytes:,} bytes")
    return out


def _require_equal(expected: np.ndarray, found: np.ndarray) -> None:
    if not np.array_equal(expected, found):
        raise AssertionError("the data is wrong")


def _large_slices(
    session: Session, tensor: np.ndarray, served: Server, plain: Server, client: Client
) -> None:
    start, stop = len(tensor) // 4 + 3, 3 * len(tensor) // 4 + 3  # not on chunks' edges
    rows, columns = tensor[start:stop], tensor[:, : COLUMNS // 2]
    out = np.zeros_like(rows)

    def contender(name: str, fetch: Fetch, expected: np.ndarray = rows) -> Contender:
        download = partial(_download, fetch, out.reshape(expected.shape))
        return Contender(name, download, partial(out.fill, 0), partial(_require_equal, expected))

    by_columns = Fetch(served.port, f"/query?path=tensor&range=:,:{COLUMNS // 2}", {})
    by_rows = _rows_of_tensor(served, start, stop)
    contenders = [contender("casstore, rows", by_rows)]
    for size in FILE_READ_BYTES:
        fetch = _rows_of_file(plain, size, start, stop)
        contenders.append(contender(f"plain file, {size >> 10} KiB reads", fetch))
    unchecked = Fetch(plain.port, f"/unchecked{by_rows.target}", {})
    contenders.append(contender("casstore, rows, verify=False", unchecked))
    contenders.append(contender("casstore, columns", by_columns, columns))
    title, gigabytes = f"A slice of {rows.nbytes // MIB} MiB", rows.nbytes / 1e9
    rates = session.race(f"{title}, to http.client", contenders, gigabytes)
    ratio = rates.over_best_peer("casstore, rows")
    session.target("Large slices from the server, over a plain file", ratio, at_least=0.85)

    fetch = _rows_of_file(plain, 4 * MIB, start, stop)
    with httpx.Client(base_url=f"http://127.0.0.1:{fetch.port}", trust_env=False) as http:

        def with_httpx() -> np.ndarray:
            array = np.empty_like(rows)
            rest = array.data.cast("B")
            with http.stream("GET", fetch.target, headers=fetch.headers) as response:
                for piece in response.iter_raw():
                    rest[: len(piece)], rest = piece, rest[len(piece) :]
            return array

        check, query = (
            partial(_require_equal, rows),
            partial(client.query, "tensor", np.s_[start:stop]),
        )
        contenders = [
            Contender("casstore, Client.query", query, verify=check),
            Contender("plain file, httpx", with_httpx, verify=check),
        ]
        session.race(f"{title}, to httpx", contenders, gigabytes, rounds=min(3, session.rounds))


async def _latencies(wanted: list[tuple[Fetch, bytes]], clients: int) -> list[float]:
    """Each client keeps one connection busy. Any wrong or failed answer raises."""

    async def client(share: list[tuple[Fetch, bytes]]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", share[0][0].port)
        with closing(writer):
            for fetch, expected in share:
                headers = "".join(f"{name}: {value}\r\n" for name, value in fetch.headers.items())
                began = time.perf_counter()
                writer.write(
                    f"GET {fetch.target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode()
                )
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
                times.append(time.perf_counter() - began)
                if body != expected:
                    raise AssertionError(f"a wrong answer: {head[:40]!r}")

    times: list[float] = []
    async with asyncio.timeout(60):
        await asyncio.gather(*(client(wanted[first::clients]) for first in range(clients)))
    return times


def _small_slices(session: Session, tensor: np.ndarray, served: Server, plain: Server) -> None:
    def measure(name: str, fetch: Any, rows: Any, clients: int) -> None:
        wanted = [(fetch(row, row + 1), tensor[row].tobytes()) for row in rows]
        began = time.perf_counter()
        times = np.array(asyncio.run(_latencies(wanted, clients))) * 1000
        rate = len(times) / (time.perf_counter() - began)
        median, tail = np.percentile(times, [50, 99]).tolist()
        row = {"name": name, "clients": clients, "median ms": median, "99% ms": tail}
        table.append(row | {"a second": rate})

    table: list[dict[str, Any]] = []
    ours, peer = partial(_rows_of_tensor, served), partial(_rows_of_file, plain, MIB)
    measure("casstore, a chunk's first slice", ours, range(0, len(tensor), 8 * MIB // ROW_BYTES), 1)
    rows = np.random.default_rng(1).integers(len(tensor), size=128 if session.quick else 6400)
    for clients in (1, 64):
        measure("casstore", ours, rows, clients)
        measure("plain file", peer, rows, clients)
    session.report(f"Random slices of {ROW_BYTES >> 10} KiB, every answer checked", table)


def _memory(session: Session, folder: Path, tensor: np.ndarray) -> None:
    """Each in a fresh server, whose peak covers its whole life."""
    size, table = 32 * MIB if session.quick else 2 << 30, []
    large = np.resize(tensor, (size // ROW_BYTES, COLUMNS))
    large[:, 0] = np.arange(len(large))  # so that nothing is deduplicated
    for flags in ([], ["--compression", "zstd"]):
        with _running("casstore", "serve", folder / str(len(flags)), "--port", 0, *flags) as server:
            with _client_of(server) as client:
                began = time.perf_counter()
                client.upload("tensor", large)
                rate = size / 1e9 / (time.perf_counter() - began)
            _require_equal(
                large, _download(_rows_of_tensor(server, 0, len(large)), np.empty_like(large))
            )
            row = {"store": flags[-1] if flags else "raw", "peak MiB": server.peak_mib()}
            table.append(row | {"Client.upload, GB/s": rate})
    session.report(f"The server's memory while {size // MIB:,} MiB go up and come down", table)


def _stalled(session: Session, folder: Path) -> None:
    request = (
        b"GET /query?name=tensor HTTP/1.1\r\nHost: localhost\r\nContent-Type: x-tensor\r\n\r\n"
    )
    count = 8 if session.quick else 200
    with ExitStack() as stack:
        server = stack.enter_context(_running("casstore", "serve", folder / "store", "--port", 0))
        address = ("127.0.0.1", server.port)
        readers = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(count)]
        for reader in readers:
            reader.sendall(request)
        statuses = [reader.recv(12, socket.MSG_WAITALL)[9:] for reader in readers]
        row = {"stalled": statuses.count(b"200"), "told to retry": statuses.count(b"503")}
        session.report(f"{count} downloads that nobody reads", [row | {"MiB": server.peak_mib()}])
        session.target("The server's MiB with stalled downloads", server.peak_mib(), at_most=512)


def _client_of(server: Server) -> Client:
    direct = httpx.HTTPTransport()  # whatever proxy the environment names
    return Client(f"http://127.0.0.1:{server.port}", transport=direct, retries=0)


def run(session: Session, folder: Path) -> None:
    session.note_versions("uvicorn", "starlette", "uvloop", "httptools", "httpx")
    size = 16 * MIB if session.quick else 512 * MIB
    tensor = np.random.default_rng(0).standard_normal((size // ROW_BYTES, COLUMNS), np.float32)
    Store(folder / "store").save("tensor", tensor)
    Store(folder / "store").load("tensor")  # which brings it into the page cache
    with (folder / "plain").open("wb") as file:
        file.write(tensor.data)
    fsync(folder / "plain")
    with ExitStack() as stack:
        served = stack.enter_context(_running("casstore", "serve", folder / "store", "--port", 0))
        plain = stack.enter_context(_running(__name__, folder / "plain", folder / "store"))
        client = stack.enter_context(_client_of(served))
        client.names()  # both are up before anything is timed
        _download(_rows_of_file(plain, MIB, 0, 1), np.empty_like(tensor[:1]))
        _small_slices(session, tensor, served, plain)
        _large_slices(session, tensor, served, plain, client)
    _memory(session, folder, tensor)
    _stalled(session, folder)


if __name__ == "__main__":
    _serve_peers(*sys.argv[1:])
