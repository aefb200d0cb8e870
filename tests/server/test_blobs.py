import os

import pytest
import requests

from casstore import Store
from tests.helpers import MIB, files_in, flip, noise, weights
from tests.server.running import assert_refused

DATA = weights(3 * MIB, dtype="float16").tobytes() + bytes(5 * MIB + 3)


def get(server, digest, **headers):
    return server.request(
        "GET", f"/blobs/{digest}", {k.replace("_", "-"): v for k, v in headers.items()}
    )


@pytest.fixture(params=[None, "zstd"])
def digest(request, server):
    return Store(server.store.location, compression=request.param).put(DATA)


def test_a_blob_with_its_etag(server, digest):
    etag = f'"{digest}"'
    answer = get(server, digest.upper())
    assert (answer.status_code, answer.headers["etag"], answer.content == DATA) == (200, etag, True)
    head = server.request("HEAD", f"/blobs/{digest}")
    assert head.headers["content-length"] == str(len(DATA))
    assert head.headers["accept-ranges"] == "bytes"
    for tags in (etag, f'"other", W/{etag}', "*"):
        cached = get(server, digest, if_none_match=tags)
        assert (cached.status_code, cached.content, cached.headers["etag"]) == (304, b"", etag)
    assert get(server, digest, if_none_match='"other"', if_match=etag).status_code == 200
    assert get(server, digest, if_match='"other"').status_code == 412


def test_ranges(server, digest):
    size = len(DATA)
    for text, (start, stop) in {
        "0-0": (0, 1),
        "65535-65536": (65535, 65537),
        "100-": (100, size),
        "0-": (0, size),
        "-7": (size - 7, size),
        f"-{size + 1}": (0, size),
        f"{size - 2}-{size + 9}": (size - 2, size),
    }.items():
        answer = get(server, digest, range=f"bytes={text}", if_range=f'"{digest}"')
        assert answer.headers["content-range"] == f"bytes {start}-{stop - 1}/{size}"
        assert (answer.status_code, answer.content == DATA[start:stop]) == (206, True)
    for text in (f"{size}-", "-0"):
        answer = get(server, digest, range=f"bytes={text}")
        assert (answer.status_code, answer.headers["content-range"]) == (416, f"bytes */{size}")


def test_ranges_that_http_says_to_pass_over(server):
    digest = server.store.put(b"0123456789")
    for text in ("bytes=0-1,4-5", "bytes=5-2", "bytes=-", "rows=1-2"):
        assert get(server, digest, range=text).content == b"0123456789"
    assert get(server, digest, range="bytes=1-2", if_range='"other"').content == b"0123456789"


def test_empty_missing_and_malformed(server):
    answer = get(server, server.store.put(b""))
    assert (answer.status_code, answer.content) == (200, b"")
    assert_refused(get(server, "0" * 64), 404, "there is no blob")
    assert_refused(get(server, "abc"), 400, "is not a digest")


@pytest.mark.parametrize("size", [100, 5 * MIB])
def test_a_damaged_blob_never_arrives_whole(server, size):
    digest = server.store.put(noise(size))
    flip(files_in(server.store, "blobs")[0], 50)
    with pytest.raises((requests.HTTPError, requests.exceptions.ChunkedEncodingError)):
        get(server, digest).raise_for_status()
    assert_refused(get(server, digest, range="bytes=40-60"), 500, "does not match its digest")


def test_the_end_of_a_blob_that_was_cut_short_is_not_passed_off_as_its_end(server):
    digest = server.store.put(DATA)
    assert get(server, digest, range="bytes=-9").content == DATA[-9:]
    os.truncate(files_in(server.store, "blobs")[0], MIB)
    assert_refused(get(server, digest, range="bytes=-9"), 500, "does not match")
    os.truncate(files_in(server.store, "blobs")[0], 0)
    assert_refused(get(server, digest), 500, "does not match")


def test_a_range_of_a_blob_damaged_since_it_was_checked(server, digest):
    assert get(server, digest, range="bytes=40-60").content == DATA[40:61]
    flip(files_in(server.store, "blobs")[0], 50)
    assert_refused(get(server, digest, range="bytes=40-60"), 500, "does not match")
