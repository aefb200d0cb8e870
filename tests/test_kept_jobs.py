"""A kept store with the jobs, history, cursors and columns of datasets. Never regenerate it."""

import shutil

import numpy as np
import pytest

from casstore import Store
from casstore.datasets import Dataset, DatasetWriter
from tests.helpers import ROOT, assert_same


def element(number):
    return {
        "image": np.full(3000, number, np.uint8),
        "mask": np.arange(100, dtype=np.int16) + number,
        "label": f"n{number}",
    }


@pytest.fixture(params=[True, "digest"])
def kept(request, tmp_path):
    path = shutil.copytree(ROOT / "tests/stores/format-2-jobs", tmp_path / "store")
    store = Store(path, verify=request.param, durable=False)
    assert store.check().ok and store.gc().removed_chunks == 0
    return store


def test_a_dataset_with_history_and_columns(kept):
    """The job "base" wrote two shards, and the jobs "2" to "6" appended an element each."""
    for job, options in (("base", {"shards": 2}), *((job, {"append": True}) for job in "23456")):
        with DatasetWriter(kept, "grown", job=job, **options) as writer:
            writer.append(element(99))
    assert_same(list(data := Dataset(kept, "grown")), [element(number) for number in range(7)])
    assert data.meta == {"classes": ["cat", "dog"]}
    for key in element(0):
        assert_same(list(Dataset(kept, "grown", keys=[key])), [{key: each[key]} for each in data])


def test_an_unfinished_rewrite_resumes_at_its_cursor(kept):
    """Shard 0 of the job "new" was written twice, and shard 1 never."""
    assert list(Dataset(kept, "rewritten")) == ["old"]
    for shard, cursor in ((0, {"line": 5}), (1, None)):
        with DatasetWriter(kept, "rewritten", job="new", shard=shard, shards=2) as writer:
            assert writer.cursor == cursor
            writer.append(f"last of {shard}")
    assert list(Dataset(kept, "rewritten")) == ["second attempt", "last of 1", "last of 0"]
