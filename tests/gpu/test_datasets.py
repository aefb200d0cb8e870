from collections import namedtuple

import numpy as np
import pytest

from casstore.datasets import CachedDataset, Dataset, save_dataset
from tests.helpers import assert_same, weights

pytestmark = pytest.mark.gpu

GPU = "cuda:0"
Pair = namedtuple("Pair", "total names")


@pytest.mark.parametrize("side", [3000, 1_000_000])
def test_batches_arrive_on_the_gpu(store, cupy, side):
    images = weights(7 * side).reshape(7, side)
    save_dataset(store, "d", ({"x": x, "y": i, "name": str(i)} for i, x in enumerate(images)))
    for at, batch in zip((0, 3, 6), Dataset(store, "d").batches(3, device=GPU), strict=True):
        assert type(batch["x"]) is type(batch["y"]) is cupy.ndarray
        assert_same(batch["x"].get(), images[at : at + 3])
        assert list(map(str, batch["y"].get())) == batch["name"]


def test_what_collate_makes_is_uploaded(store):
    def collate(elements):
        return Pair(np.concatenate(elements), ["a"])

    save_dataset(store, "d", [np.ones(2), np.zeros(3)])
    (batch,) = Dataset(store, "d").batches(2, collate=collate, device=GPU)
    assert (batch.total.get().tolist(), batch.names) == ([1, 1, 0, 0, 0], ["a"])


@pytest.mark.parametrize("read_only", [False, True])
def test_cached_items_are_on_the_gpu_from_a_miss_and_from_a_hit(store, read_only):
    store = type(store)(store.location, read_only=read_only)
    cached = CachedDataset(store, "c", [100_000], weights, fingerprint=1, device=GPU)
    assert_same([cached[0].get(), cached[0].get()], [weights(100_000)] * 2)
