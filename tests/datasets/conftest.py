import pytest

from casstore import Store


@pytest.fixture
def small_packs(monkeypatch):
    """A few elements to a pack, and a few packs to a segment."""
    monkeypatch.setattr("casstore.datasets._writer.PACK_BYTES", 5000)
    monkeypatch.setattr("casstore.datasets._generations._CHUNKS_PER_SEGMENT", 3)


@pytest.fixture
def quick_store(tmp_path):
    return Store(tmp_path / "store", durable=False)
