"""The MLFS protocol, as its clients use it."""

import io
import tarfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.helpers import MIB, assert_same, files_in, noise, weights
from tests.server.running import TENSOR, assert_refused, assert_tensor

GRID = np.arange(60, dtype="float32").reshape(3, 4, 5)
TAR = {"Content-Type": "application/x-tar"}
REPLACE = {"x-replace": "true"}

SHORT_NAMES = {
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{name: name for name in ("bool", "complex64", "float8_e4m3fn", "float8_e5m2")},
    "bfloat16": "bf16",
}


@pytest.mark.parametrize(("dtype", "short"), SHORT_NAMES.items())
def test_a_tensor_goes_up_under_either_dtype_name_and_is_an_ordinary_value(server, dtype, short):
    array = GRID.astype(getattr(ml_dtypes, dtype, dtype))
    for code in {dtype, short}:
        sent = server.post(array.tobytes(), TENSOR, path=f"/job/{code}", dtype=code, dims="3,4,5")
        assert (sent.status_code, sent.content) == (200, b"")
        assert sent.headers["x-version"] == server.store.info(f"job/{code}").version
        assert_same(server.store.load(f"job/{code}"), array)
        answer = server.query(f"job/{code}")
        assert_tensor(answer, array)
        assert answer.headers["x-tensor-dtype"] == short


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (2 * MIB,), (2 * MIB + 1,), (3, MIB + 7)])
def test_shapes_at_the_edges(server, shape):
    array = weights(int(np.prod(shape))).reshape(shape)
    assert server.upload("t", array).status_code == 200
    assert_tensor(server.query("t"), array)
    assert_same(server.store.load("t"), array)


@pytest.mark.parametrize("headers", [TENSOR, None], ids=["x-tensor", "no Content-Type"])
def test_ranges(server, headers):
    server.upload("t", GRID)
    for text, index in {
        "": np.s_[:],
        "1:3": np.s_[1:3],
        ":,1:3": np.s_[:, 1:3],
        "1:,:2,4:5": np.s_[1:, :2, 4:5],
        "1:-1,-1:2": np.s_[1:, :2],
        "-2:-2": np.s_[:],
        "3:3": np.s_[3:3],
    }.items():
        assert_tensor(server.query("/t", headers, range=text), GRID[index])


def test_bad_queries_name_their_cause(server):
    server.upload("t", GRID)
    for parameters, cause in [
        ({"range": "1"}, "'1' where start:stop"),
        ({"range": "0:2:1"}, "where start:stop"),
        ({"range": "a:2"}, "'a' where an integer"),
        ({"range": f"0:{'9' * 5000}"}, "where an integer"),
        ({"range": ":,0:5"}, "out of bounds on axis 1, of size 4"),
        ({"range": "4:"}, "out of bounds on axis 0"),
        ({"range": "2:1"}, "ends before it starts"),
        ({"range": ":,:,:,:"}, "4 axes, and the tensor has 3"),
        ({"index": "3"}, "index 3 is out of bounds"),
        ({"index": "::0"}, "step cannot be zero"),
        ({"index": "...,..."}, "only one ellipsis"),
        ({"index": "0", "range": ":"}, "not both"),
        ({"rnage": "0:1"}, "'rnage' is not a parameter"),
        ({"name": "t"}, "not both"),
        ({"key": "[1"}, "not valid JSON"),
        ({"key": "[1.5]"}, "not a list of strings and integers"),
    ]:
        assert_refused(server.query("t", **parameters), 400, cause)
    assert_refused(server.query("nothing"), 404, "no value named 'nothing'")
    assert server.store.location not in server.query("nothing").text
    assert_refused(server.query("x" * 5000), 400, "length of the name")
    assert_refused(server.request("GET", "/query"), 400, "path is missing")
    assert_refused(server.http.get(f"{server.url}/query?path=a&path=b"), 400, "given twice")
    assert_refused(server.http.get(f"{server.url}/query?path=%ff"), 400, "not UTF-8")
    assert server.request("GET", "/delete", path="t").status_code == 405


def test_bad_uploads_name_their_cause_and_store_nothing(server):
    good = {"path": "t", "dtype": "f32", "dims": "2"}
    for changes, headers, cause in [
        ({"dtype": "f33"}, {}, "the dtype 'f33' is not one of"),
        ({"dtype": None}, {}, "dtype is missing"),
        ({"dims": None}, {}, "dims is missing"),
        ({"dims": "2,x"}, {}, "'x' where an integer"),
        ({"dims": "-1,-2"}, {}, "negative size"),
        ({"dims": "3"}, {}, "too short: it has 8 bytes, and float32[3] needs 12"),
        ({"dims": "1"}, {}, "too long"),
        ({"dims": "1," * 40 + "2"}, {}, "number of dimensions"),
        ({"path": "//"}, {}, "path is empty"),
        ({}, {"Content-Type": "text/plain"}, "'dtype' is not a parameter"),
        ({}, {"x-replace": "yes"}, "true or false"),
        ({}, {"x-blake3": "abc"}, "not a digest"),
        ({}, {"x-blake3": "0" * 64}, "the body has the digest"),
        ({}, {"x-tensor-traits": '{"framework": "bytes"}'}, "unknown framework"),
        ({}, {"x-tensor-traits": '{"requires_grad": 1}'}, "unknown framework or trait"),
    ]:
        parameters = {key: value for key, value in (good | changes).items() if value is not None}
        assert_refused(server.post(bytes(8), TENSOR | headers, **parameters), 400, cause)
    assert_refused(server.post(b"x", {"Content-Encoding": "gzip"}, path="t"), 415, "gzip")
    assert server.store.names() == []


@pytest.mark.parametrize("count", [5, 3 * MIB])
def test_an_existing_tensor_is_refused_unless_replaced(server, count):
    old, new = weights(count), weights(count, seed=1)
    server.upload("t", old)
    assert_refused(server.upload("/t", new), 409, "'t' exists already")
    assert_tensor(server.query("t"), old)
    assert server.upload("t", new, REPLACE).status_code == 200
    assert_tensor(server.query("t"), new)


@pytest.mark.parametrize("size", [0, 3, 1000, MIB, 8 * MIB, 9 * MIB + 1])
def test_a_duplicate_file_keeps_the_old_data_unless_replaced(server, size):
    old, new = noise(size), noise(size + 1, seed=1)
    assert "x-version" in server.post(old, path="job/iter").headers
    kept = server.post(new, path="job/iter")
    assert (kept.status_code, "x-version" in kept.headers) == (200, False)
    assert server.query("/job/iter", None).content == old
    assert server.post(iter([new[:1], new[1:]]), REPLACE, path="job/iter").status_code == 200
    assert server.query("job/iter", None).content == server.store.load("job/iter") == new


def test_a_file_is_found_by_its_name_before_the_first_dot(server):
    files = ["a/step.int", "a/steps", "a/step.d/x", "a/args.argparse.Namespace", "top.str"]
    for path in [*files, f"a/{'n' * 300}.float"]:
        server.post(path.encode(), {"Content-Type": "x-value"}, path=path)
    for path, found, dtype in [
        ("a/step", "a/step.int", "int"),
        ("a/step.int", "a/step.int", "int"),
        ("a/steps", "a/steps", "text"),
        ("a/args", "a/args.argparse.Namespace", "argparse.Namespace"),
        ("a/args.argparse", "a/args.argparse.Namespace", "argparse.Namespace"),
        ("/top", "top.str", "str"),
        (f"a/{'n' * 300}", f"a/{'n' * 300}.float", "float"),
    ]:
        answer = server.query(path, {"Content-Type": "x-file"})
        assert (answer.content, answer.headers["dtype"]) == (found.encode(), dtype)
    for path in ("a/ste", "a", "b/step", "a/steps.meta"):
        assert_refused(server.query(path, None), 404, "no file named")
    assert_refused(server.query("a/steps"), 404, "plain bytes")


def test_listing_and_deleting(server):
    assert (server.listing("/").status_code, server.listing("/").text) == (200, "")
    server.upload("job/1/w.numpy.ndarray", GRID)
    server.post(b"list\n1", path="job/1/rng/dir.meta")
    server.post(b"7", path="job/1/rng/0.int")
    server.post(b"7", path="job/10/iter")
    listed = server.listing("job/1/")
    assert listed.headers["dtype"] == "txt"
    assert listed.text.split("\n") == [
        "/job/1/rng/0.int",
        "/job/1/rng/dir.meta",
        "/job/1/w.numpy.ndarray",
        "/job/1/w.numpy.ndarray.meta",
    ]
    assert server.query("/job/1/w.numpy.ndarray.meta", None).content == b"f32\n3\n3\n4\n5\n"
    assert server.listing("job/10/iter").text == "/job/10/iter"
    assert_refused(server.listing("job/2"), 404, "nothing at or below")
    for root in ("", "/", "/./"):
        assert_refused(server.delete(root), 400, "is the root")
    assert_refused(server.delete("job/1", recursive="false"), 417, "nothing to delete")
    assert server.delete("/job/1").text == "4 2\n"
    assert_refused(server.delete("/job/1"), 417, "nothing to delete")
    assert server.store.names() == ["job/10/iter"]
    assert server.delete("job/10/iter").text == "1 0\n"


def test_a_tensor_inside_a_saved_value_is_queried_by_name_and_key(server):
    big = weights(MIB).reshape(1024, -1)
    value = {"w": big, "opt": {"m": [GRID, -GRID]}, 7: GRID, "0": GRID + 1, 0: GRID + 2, "step": 3}
    version = server.store.save("run/ckpt", value).version
    assert_tensor(server.query("run/ckpt", None, key="w", range="5:9,:3"), big[5:9, :3])
    assert_tensor(server.query("run/ckpt", key='["opt", "m", 1]', index="-1"), -GRID[-1])
    assert_tensor(server.query("run/ckpt", key="7", if_version=version), GRID)
    assert_tensor(server.query("run/ckpt", key="0"), GRID + 1)
    assert_tensor(server.query("run/ckpt", key="[0]"), GRID + 2)
    assert_refused(server.query("run/ckpt"), 400, "give a key, such as 'w'")
    assert_refused(server.query("run/ckpt", key="step"), 400, "is not a tensor")
    assert_refused(server.query("run/ckpt", key="x"), 404, "no key 'x'")
    assert_refused(server.query("run/ckpt", key="w", if_version="old"), 409, "not old")
    head = server.request("HEAD", "/query", path="run/ckpt", key="w")
    assert (head.headers["x-tensor-dims"], head.headers["x-version"]) == ("1024,1024", version)


def member(name, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf() + data + bytes(-len(data) % 512)


def test_the_members_of_a_tar_become_files_and_tensors(server):
    big = weights(3 * MIB).reshape(3, -1)
    files = {"./w": big.tobytes(), "w.meta": b"f32\n2\n3\n1048576\n", "é/" + "n" * 200: b""}
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo.frombuf(member("d", type=tarfile.DIRTYPE), "utf-8", ""))
        for name, data in files.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    assert server.post(stream.getvalue(), TAR, prefix="/p").status_code == 200
    assert server.store.names() == ["p/w", "p/w.meta", "p/é/" + "n" * 200]
    assert_tensor(server.query("p/w", range="1:,5:9"), big[1:, 5:9])
    assert server.store.load("p/é/" + "n" * 200) == b""
    for meta, cause in [(b"f32\n1\n3\n", "but its .meta says"), (b"list", "is not a dtype")]:
        server.post(meta, REPLACE, path="p/w.meta")
        assert_refused(server.query("p/w"), 400, cause)
    assert files_in(server.store, "tmp") == []


def test_the_unfinished_tar_of_the_go_client(server):
    for text in (b"one", b"three"):
        body = member("/job/stop", text, type=tarfile.AREGTYPE)[: 512 + len(text)]
        assert server.post(body, TAR | REPLACE, prefix="").status_code == 200
        assert server.store.load("job/stop") == text
    assert_refused(server.post(member("new") + member("job/stop"), TAR), 409, "exists already")
    assert server.store.names() == ["job/stop"]


def test_a_bad_tar_stores_nothing(server):
    first = member("first", b"sound")
    huge_header = member("h", bytes(2 * MIB), type=tarfile.XHDTYPE)
    for body, cause in [
        (noise(2000), "the tar is invalid"),
        (b"short", "the tar is invalid"),
        (first + noise(512), "damaged from byte 1,024"),
        (first + member("cut", b"x" * 600)[:1000], "'cut' is truncated"),
        (first + member("cut", b"x" * 9000)[:1000], "'cut' is truncated"),
        (first + member("cut")[:100], "damaged from byte 1,024"),
        (first + member("link", type=tarfile.SYMTYPE, linkname="first"), "'link' is a link"),
        (first + member("."), "is empty"),
        (first + member("n" * 5000), "length of the name"),
        (first + huge_header + member("x"), "too large"),
    ]:
        assert_refused(server.post(body, TAR), 400, cause)
    assert server.store.names() == files_in(server.store, "tmp") == []


def test_paths_and_members_are_only_ever_names(server):
    outside = Path(server.store.location).parent / "outside"
    outside.write_text("private")
    assert server.query("../outside", None).status_code == 404
    assert server.query("../../outside", None).status_code == 404
    assert server.query("casstore.json", None).status_code == 404
    assert server.delete("..").status_code == 417
    server.post(b"1", path="../../outside")
    server.post(member("../outside", b"2") + member(str(outside), b"3"), TAR)
    assert server.store.names() == sorted(["../../outside", "../outside", str(outside)[1:]])
    assert server.delete("..").text == "2 2\n"
    assert sorted(path.name for path in outside.parent.iterdir()) == ["outside", "store"]
    assert outside.read_text() == "private"


def test_text_stays_text_in_headers_listings_and_errors(server):
    name = "d/a.b\r\nx-injected: 1\nfake\x1b[2J\u2028é"
    assert server.post(b"<script>", path=name).status_code == 200
    answer = server.query("d/a", None)
    assert "x-injected" not in answer.headers
    assert answer.headers["dtype"].startswith("b%0D%0Ax-injected")
    assert answer.headers["content-type"] == "application/octet-stream"
    assert answer.headers["x-content-type-options"] == "nosniff"
    assert server.listing("d").text == "/d/a.b%0D%0Ax-injected: 1%0Afake%1B[2J%E2%80%A8é"
    assert server.request("GET", "/names").json() == [name]
    assert server.query(name + "?").text.removesuffix("\n").isprintable()
