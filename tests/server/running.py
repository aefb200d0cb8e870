"""A real server process, and `requests` as a client that shares no code with it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from urllib.parse import urlencode, urlsplit

import numpy as np
import requests

from casstore import Store
from tests.helpers import ROOT

TENSOR = {"Content-Type": "x-tensor"}


class Server:
    """`setup` is Python code for the server's process to run first."""

    def __init__(self, location, *flags, setup="", env=None, port=0):
        main = f"{setup}\nimport sys, casstore.cli\nsys.exit(casstore.cli.main())"
        arguments = ["serve", str(location), "--port", str(port), "--json", *flags]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 - closed by __exit__
        self.process = subprocess.Popen(
            [sys.executable, "-c", main, *arguments],
            cwd=ROOT,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        announcement = "".join(self.process.stdout.readline() for _ in range(4))
        assert announcement, self.log()
        self.url = json.loads(announcement)["url"]
        self.port = urlsplit(self.url).port
        self.store = Store(location)
        self.http = requests.Session()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.http.close()
        self.process.stdout.close()
        self._log.close()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def request(self, method, route, headers=None, data=None, **parameters):
        url = f"{self.url}{route}?{urlencode(parameters, errors='surrogatepass')}"
        return self.http.request(method, url, headers=headers, data=data, timeout=60)

    def post(self, data, headers=None, **parameters):
        return self.request("POST", "/upload", headers, data, **parameters)

    def upload(self, path, array, headers=None):
        dims = ",".join(map(str, array.shape))
        headers = TENSOR | (headers or {})
        return self.post(array.tobytes(), headers, path=path, dtype=array.dtype.name, dims=dims)

    def query(self, path, headers=TENSOR, **parameters):
        return self.request("GET", "/query", headers, path=path, **parameters)

    def listing(self, path):
        return self.query(path, {"Content-Type": "x-dir"})

    def delete(self, path, **parameters):
        return self.request("DELETE", "/delete", path=path, **parameters)

    def begin(self, method, target, headers):
        """A connection on which only the head of a request has been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        lines = [f"{method} {target} HTTP/1.1", "Host: localhost"]
        lines += (f"{name}: {value}" for name, value in headers.items())
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return connection

    def begin_upload(self, path, size, headers=None):
        target = f"/upload?path={path}&dtype=u8&dims={size}"
        return self.begin("POST", target, TENSOR | {"Content-Length": size} | (headers or {}))


def status_on(connection):
    with connection.makefile("rb") as reader:
        return int(reader.readline().split()[1])


def assert_tensor(response, expected):
    assert response.status_code == 200, response.text
    assert response.headers["x-tensor-dims"] == ",".join(map(str, expected.shape))
    same = response.content == np.asarray(expected).tobytes()
    assert same


def assert_refused(response, status, cause):
    assert (response.status_code, cause in response.text) == (status, True), response.text
    assert response.headers["content-type"] == "text/plain; charset=utf-8"


def eventually(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")
