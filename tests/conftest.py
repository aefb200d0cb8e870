import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from casstore import Store

pytest_plugins = ["tests.s3_fixtures"]

# A shell starts background jobs with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Two host devices, for the tests of sharded arrays.
os.environ["XLA_FLAGS"] = (
    f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture(params=[None, "zstd"], ids=["raw", "zstd"])
def any_store(request, tmp_path):
    return Store(tmp_path / "store", compression=request.param)


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 4 KiB, so that small arrays take every path that large ones do."""
    monkeypatch.setattr("casstore._core.Transaction.CHUNK_BYTES", 4096)
    monkeypatch.setattr("casstore._core.Flattened.INLINE_BYTES", 256)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
