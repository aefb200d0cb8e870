"""Ranges of named files, and the files of imported folders."""

import pytest
import requests

from casstore.interop import export_file, import_folder
from tests.helpers import MIB, files_in, flip, noise, weights
from tests.server.running import TENSOR, assert_refused, assert_tensor

DATA = noise(9 * MIB)


@pytest.mark.parametrize("size", [100, 5000, len(DATA)])
def test_ranges_of_a_file(server, size):
    etag = f'"{server.store.save_file("f", data := DATA[:size]).version}"'
    for text, (start, stop) in {"1-9": (1, 10), "50-": (50, size), "-7": (size - 7, size)}.items():
        answer = server.query("f", {"Range": f"bytes={text}", "If-Range": etag})
        assert answer.headers["content-range"] == f"bytes {start}-{stop - 1}/{size}"
        assert (answer.status_code, answer.content == data[start:stop]) == (206, True)
    assert server.query("f", {"Range": f"bytes={size}-"}).status_code == 416
    assert server.query("f", {"If-None-Match": etag}).status_code == 304
    head = server.request("HEAD", "/query", path="f").headers
    assert (head["accept-ranges"], head["content-length"]) == ("bytes", str(size))
    server.store.save_file("f", b"replaced")  # a download that resumes must not mix versions
    assert server.query("f", {"Range": "bytes=1-", "If-Range": etag}).content == b"replaced"
    assert server.query("f", {"Range": "bytes=1-", "If-Match": etag}).status_code == 412


def test_the_files_of_an_imported_folder(server, tmp_path):
    (tmp_path / "sub").mkdir()
    server.store.save("model", {"w": weights(50_000), "b": weights(3)})
    export_file(server.store, "model", tmp_path / "model.safetensors")
    (tmp_path / "sub/config.json").write_text("{}")
    import_folder(server.store, "release", tmp_path)
    for key in ("sub/config.json", '["sub", "config.json"]'):
        assert server.query("release", None, key=key).content == b"{}"
    whole = (tmp_path / "model.safetensors").read_bytes()
    assert server.query("release", None, key="model.safetensors").content == whole
    assert (
        server.query("release", {"Range": "bytes=9-"}, key="model.safetensors").content == whole[9:]
    )
    assert_tensor(server.query("release", None, key='["model.safetensors", "b"]'), weights(3))
    assert_refused(
        server.query("release", TENSOR, key="sub/config.json"), 404, "'sub/config.json' in"
    )
    assert_refused(server.query("release", None, key="sub"), 400, "is not a tensor or a file")
    assert_refused(server.query("release", None, key="typo"), 404, "has no key 'typo'")


@pytest.mark.parametrize("kind", ["file", "blob"])
@pytest.mark.parametrize("headers", [{}, {"Range": "bytes=5-"}])
def test_no_wrong_byte_is_sent(server, kind, headers):
    if kind == "file":
        route = f"/query?path={server.store.save_file('f', DATA).name}"
    else:
        route = f"/blobs/{server.store.put(DATA)}"
    files = files_in(server.store, "chunks") + files_in(server.store, "blobs")
    flip(min(files, key=lambda path: path.stat().st_size), 100)
    received = bytearray()
    with (
        pytest.raises((requests.HTTPError, requests.exceptions.ChunkedEncodingError)),
        server.http.get(server.url + route, headers=headers, stream=True, timeout=60) as answer,
    ):
        answer.raise_for_status()
        for piece in answer.iter_content(MIB):
            received += piece
    assert DATA[5 * len(headers) :].startswith(received)
