"""The examples that need a running server."""

import os
import re
import subprocess
from pathlib import Path

from casstore._format.dtypes import ITEM_BYTES
from casstore.server import create_app
from tests.helpers import ROOT

PAGE = ROOT / "docs/reference/server.md"


def blocks(language, server):
    text = PAGE.read_text().replace("http://127.0.0.1:20010", server.url)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_python_examples(server, monkeypatch):
    monkeypatch.chdir(Path(server.store.location).parent)
    namespace = {}
    for block in blocks("python", server):
        exec(block, namespace)
    assert server.store.names() == ["ckpt"]


def test_the_curl_commands(server, tmp_path):
    (script,) = [block for block in blocks("sh", server) if "curl" in block]
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    shown = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment, text=True)
    assert shown == "/job/w\n/job/w.meta" + "2 1\n"
    assert (tmp_path / "part.bin").read_bytes() == bytes(16)


def test_the_reference_has_every_route_and_dtype(store):
    text = PAGE.read_text()
    routes = [route.path.format(digest="DIGEST") for route in create_app(store).routes]
    assert [route for route in routes if f" {route}" not in text] == []
    assert [dtype for dtype in ITEM_BYTES if f"`{dtype}`" not in text] == []
