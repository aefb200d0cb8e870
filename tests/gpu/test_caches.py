import numpy as np
import pytest

from casstore.cache import Cache

pytestmark = pytest.mark.gpu


def test_each_array_of_a_hit_is_where_it_was_computed(store, cupy):
    cache = Cache(store, "c")
    for _ in range(2):
        found = cache.get_or_compute("key", lambda: [np.ones(2), cupy.asarray(np.arange(3.0))])
        assert (*map(type, found), found[1].get().tolist()) == (np.ndarray, cupy.ndarray, [0, 1, 2])
    assert cache.hits == 1
    assert type(cache.get("key")[1]) is np.ndarray
    assert type(cache.get_or_compute("key", list, device="cpu")[1]) is np.ndarray


def test_a_captured_array_counts_by_its_content_on_the_gpu(store, cupy):
    weights = cupy.asarray(np.ones(2))
    total = Cache(store, "c").memoize(lambda: float(weights.get().sum()))
    assert total() == 2
    store.save("zeros", np.zeros(2))
    store.load("zeros", into=weights)
    assert total() == 0
