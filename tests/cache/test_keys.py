import copy
import enum
import os
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from casstore import LimitError, UnsupportedValueError
from casstore.cache import AsyncCache, Cache, TuneCache
from casstore.cache._fingerprint.keys import EncodedKey, digest_of_key
from tests.helpers import MIB, run_python

Point = namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED BLUE")


@dataclass
class Settings:
    x: int
    y: int


leaves = st.sampled_from([None, True, False, 0, 1, -1, 1.0, 0.5, "", "1", "s1:", b"", b"1", "i1;"])
keys = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(leaves, inner, max_size=3)
    ),
    max_leaves=6,
)


def reordered(key):
    if isinstance(key, dict):
        return {name: reordered(value) for name, value in reversed(key.items())}
    return type(key)(map(reordered, key)) if isinstance(key, list | tuple) else copy.copy(key)


def canonical(key):
    if isinstance(key, dict):
        return sorted((repr(name), repr(canonical(value))) for name, value in key.items()), "dict"
    return (type(key), list(map(canonical, key))) if isinstance(key, list | tuple) else repr(key)


@given(st.lists(keys, max_size=12))
def test_keys_share_a_digest_only_if_they_are_the_same(found):
    for key in found:
        assert digest_of_key(key) == EncodedKey(reordered(key)).digest()
    assert len(set(map(digest_of_key, found))) == len({repr(canonical(key)) for key in found})


def test_different_keys_differ():
    zeros, late = np.zeros(4, np.int32), np.zeros(2 * MIB + 1, np.uint8)
    late[-1] = 1
    different = [
        *(0, 0.0, -0.0, False, "0", b"0", 0j, None, (), [], {}, set(), 1 << 20_000, ..., 1),
        *(("a", "b"), ("ab",), (("a",), "b"), {"a": "b"}, Path("a"), "a", bytearray(b"0")),
        *(Point(1, 2), Settings(1, 2), Settings(2, 1), (1, 2), {"x": 1, "y": 2}, Colour.RED),
        *(OrderedDict(x=1, y=2), OrderedDict(y=2, x=1), range(2), slice(0, 2, 1)),
        *(bytes(16), zeros, zeros + 1, zeros.reshape(2, 2), zeros.view(np.float32), np.float32(0)),
        *(torch.from_numpy(zeros), jnp.asarray(zeros), late, np.zeros_like(late), bytes(4)),
        *(np.dtype("f4"), np.float32, float, torch.float32, torch.float16, torch.device("cpu")),
        *({"a": zeros, "b": zeros + 1}, {"b": zeros, "a": zeros + 1}, np.timedelta64(1, "ns")),
    ]
    for _ in range(2):  # the second time from memory
        assert len(set(map(digest_of_key, different))) == len(different)


def test_equal_keys_hit(cache):
    grid, shared = np.arange(6).reshape(2, 3), ["x"]
    pairs = [
        ([shared, shared], [["x"], ["x"]]),
        (float("nan"), -float("nan")),
        ({1, "a"}, frozenset(["a", 1])),
        ((3, "a", 0.5, True), (np.int32(3), np.str_("a"), np.float64(0.5), np.True_)),
        ((2, 3), torch.Size([2, 3])),
        (grid, np.asfortranarray(grid).astype(">i8")),
        ({"a": grid, "b": -grid}, {"b": -grid, "a": grid.copy()}),
    ]
    for number, (key, equal) in enumerate(pairs):
        cache.put(key, number)
        assert cache.get(equal) == number


def test_keys_hit_in_processes_that_hash_differently(store):
    code = """
        import sys
        from casstore import Store
        from casstore.cache import Cache
        cache, words = Cache(Store(sys.argv[1]), "things"), {"a", "b", "c", "d", "e"}
        print(cache.get_or_compute([words, dict.fromkeys(words)], lambda: sys.argv[2]))
        cache.memoize(lambda word: word in {"a", "b", "c"} and word in words)("a")
        print(len(cache))
    """
    for seed in "12":
        done = run_python(code, store.location, seed, env=os.environ | {"PYTHONHASHSEED": seed})
        assert done.stdout.split() == ["1", "2"]


def test_the_encoding_is_stable():
    """If this changes, every stored entry becomes a miss."""
    assert EncodedKey({"b": (1, 0.5), "a": [None, b"x", {True}]})._data == (
        b"{s1:as1:b|[Nb1:x<T>](i1;f0x1.0000000000000p-1;)}"
    )


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ({"a": [1, object()]}, r"key\['a'\]\[1\] cannot be a key: object"),
        ([np.ma.masked_array([1])], r"key\[0\].*MaskedArray"),
        (len, "builtin_function"),
        ({torch.ones(1)}, "in a set"),
        ({float("nan"): 1, float("nan"): 2}, "told apart"),
    ],
)
def test_a_bad_key_is_named(cache, key, message):
    with pytest.raises(UnsupportedValueError, match=message):
        cache.get(key)


def with_state(key, state):
    key.undeclared = state
    return key


def test_state_beside_the_declared_fields_counts(cache):
    subclass = type("Labelled", (Point,), {})
    for make in (lambda: Settings(1, 2), lambda: subclass(1, 2), OrderedDict):
        keys = [make(), *(with_state(make(), each) for each in (1, 2, timedelta(1), np.ones(2)))]
        assert len(set(map(digest_of_key, keys))) == len(keys)
        assert digest_of_key(with_state(make(), 1)) == digest_of_key(keys[1])


@pytest.mark.anyio
async def test_state_that_cannot_be_described_is_a_warning_and_a_miss(store):
    key = with_state(Settings(1, 2), (each for each in ()))
    cache, awaited, tuned = Cache(store, "c"), AsyncCache(store, "c"), TuneCache(store, "cpu")
    with pytest.warns(RuntimeWarning, match="not cached.*Settings.*generator") as caught:
        found = [cache.put(key, 1), cache.get(key, 0), key in cache, cache.delete(key)]
        found += [await awaited.put(key, 1), await awaited.get(key, 0)]
        found += [await awaited.contains(key), await awaited.delete(key)]
        assert cache.get_or_compute(key, int) == await awaited.get_or_compute(key, int) == 0
        assert tuned.best(key, {"a": 2, "b": 1}, measure=float) == "b"
    assert (any(found), len(caught), store.names()) == (False, 11, [])


def test_a_key_that_contains_itself(cache):
    (key := []).append(key)
    with pytest.raises(LimitError, match="contains itself"):
        cache.put(key, 1)
