import pytest

from casstore import Store
from casstore.cache import Cache


@pytest.fixture
def quick_store(tmp_path):
    return Store(tmp_path / "store", durable=False)


@pytest.fixture
def cache(store):
    return Cache(store, "things")
