"""Stores on a real S3 server on loopback."""

import itertools
import os

import pytest

from bench import s3
from tests.storage.places import InBucket, InDirectory
from tests.storage.proxy import Proxy

_numbers = itertools.count()


@pytest.fixture(scope="session")
def s3_server():
    with s3.running() as endpoint:
        yield endpoint, s3.boto_client(endpoint)


@pytest.fixture
def new_place(request, tmp_path, monkeypatch):
    """Makes an empty place for a store, of the kind "directory" or "bucket"."""

    def make(kind):
        if kind == "directory":
            return InDirectory(tmp_path / f"store-{next(_numbers)}")
        return InBucket(request.getfixturevalue("s3_client"), f"a team/störe-{next(_numbers)}")

    return make


@pytest.fixture
def s3_client(s3_server, tmp_path, monkeypatch):
    """Also points casstore at the server, with an empty cache."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in s3.environment(s3_server[0]).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CASSTORE_CACHE_DIR", str(tmp_path / "cache"))
    return s3_server[1]


@pytest.fixture
def bucket(new_place):
    return new_place("bucket")


@pytest.fixture(params=["directory", pytest.param("bucket", marks=pytest.mark.extras)])
def place(request, new_place):
    return new_place(request.param)


@pytest.fixture
def proxy(s3_server, s3_client, monkeypatch):
    """Stores that are opened from now on go through it."""
    proxy = Proxy(s3_server[0])
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    yield proxy
    proxy.close()


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr("casstore._backends.bucket.client.RETRIES", 0)


@pytest.fixture
def no_pauses(monkeypatch):
    """Every retry is casstore's own, and follows at once."""
    monkeypatch.setattr("casstore._backends.bucket.client._OBSTORE_RETRIES", 0)
    monkeypatch.setattr("casstore._backends.bucket.failures._FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def another_host(tmp_path, monkeypatch):
    """After a call, new stores on a bucket share neither locks nor a cache with earlier ones."""
    return lambda: monkeypatch.setenv("CASSTORE_CACHE_DIR", str(tmp_path / f"host{next(_numbers)}"))
