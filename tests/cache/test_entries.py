import errno
import os
import pickle
from collections import Counter, OrderedDict, namedtuple
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from casstore import LimitError, ReadOnlyError, Store, UnsupportedValueError
from casstore._format import limits
from casstore.cache import AsyncCache, Cache
from tests.cache.helpers import entry_files
from tests.helpers import (
    MIB,
    assert_same,
    files_in,
    flip,
    noise,
    open_descriptors,
    run_python,
    weights,
)
from tests.trials import syscalls

Pair = namedtuple("Pair", "left right")

VALUES = {
    "none": lambda: None,
    "plain": lambda: [
        True,
        1 << 80,
        float("nan"),
        "é\ud800",
        b"",
        (np.float16(2),),
        Counter("aab"),
    ],
    "bytes": lambda: noise(4096),
    "large bytes": lambda: noise(9 * MIB + 1),
    "large text": lambda: "x" * 100_000,
    "empty array": lambda: np.zeros((0, 3)),
    "small arrays": lambda: OrderedDict(
        b=weights(3), a=np.arange(12).reshape(3, 4).T, c=noise(999)
    ),
    "large arrays": lambda: {"a": weights(300_001), 2: [np.zeros(0), noise(70_001), np.array(1.5)]},
    "torch": lambda: [torch.ones(5, dtype=torch.bfloat16), torch.arange(50_000), torch.Size([2])],
    "jax": lambda: {"x": jnp.arange(7.0)},
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_a_value_comes_back_from_one_ordinary_manifest(store, cache, make, monkeypatch):
    assert cache.put("key", make()) is True
    [name] = store.names("things")
    assert_same(store.load(name), make())
    assert store.check().ok
    assert files_in(store, "chunks") == files_in(store, "tmp") == []
    store.gc()
    monkeypatch.delattr("casstore.cache._entries.load_many")  # an entry needs no plan of pieces
    assert_same(cache.get("key", "missed"), make())


def test_a_hit_shares_nothing_with_other_hits(cache):
    cache.put("key", {"array": np.zeros(3), "list": [1]})
    first = cache.get("key")
    first["array"] += 1
    first["list"].append(2)
    assert_same(cache.get("key"), {"array": np.zeros(3), "list": [1]})


def test_traits_of_arrays_come_back(cache):
    cache.put("key", [torch.nn.Parameter(torch.ones(2)), jax.random.key(3)])
    parameter, key = cache.get("key")
    assert type(parameter) is torch.nn.Parameter
    assert key == jax.random.key(3)


def test_get_takes_the_options_of_load(cache):
    cache.put("key", Pair(np.ones(2), 3))
    assert_same(cache.get("key"), {"left": np.ones(2), "right": 3})
    assert_same(cache.get("key", like=Pair(np.zeros(2), 0)), Pair(np.ones(2), 3))
    assert type(cache.get("key", framework="torch")["left"]) is torch.Tensor
    assert cache.get("other", 7, framework="torch") == 7


def test_replace_delete_clear_and_counts(cache):
    assert cache.get("key") is None
    cache.put("key", 1)
    cache.put("key", None)
    assert cache.get("key", "default") is None
    assert "key" in cache
    assert "other" not in cache
    assert (cache.hits, cache.misses) == (1, 1)
    assert [cache.delete("key"), cache.delete("key")] == [True, False]
    cache.put("key", 1)
    cache.clear()
    assert cache.get("key", 5) == 5


@pytest.mark.parametrize("value", [{"a": weights(5), "b": weights(3)}, noise(300)], ids=type)
def test_damage_to_any_byte_is_a_miss(store, cache, value):
    cache.put("key", value)
    [path] = entry_files(store)
    sound = path.read_bytes()
    assert_same(cache.get("key"), value)
    for offset in range(len(sound)):
        flip(path, offset)
        assert cache.get("key") is None
        path.write_bytes(sound[:offset])
        assert "key" not in cache
        path.write_bytes(sound)
    path.write_bytes(sound + b"\0")
    assert cache.get("key") is None


@pytest.mark.parametrize("offset", [0, 50, 200, -MIB, -420, -1])
@pytest.mark.parametrize("value", [noise(MIB + 1), [noise(MIB + 1), weights(100)]], ids=type)
def test_damage_to_a_large_entry_is_a_logged_miss_that_computing_repairs(
    store, cache, value, offset, caplog
):
    cache.put("key", value)
    flip(entry_files(store)[0], offset)
    assert cache.get("key") is None
    assert "cannot be read" in caplog.text
    assert store.check().damaged_names == store.names()
    assert_same(cache.get_or_compute("key", lambda: value), value)
    assert store.check().ok


def test_an_entry_under_the_wrong_name_is_a_miss(store, cache):
    cache.put("a", 1)
    [first] = entry_files(store)
    cache.put("b", 2)
    [second] = set(entry_files(store)) - {first}
    assert cache.get("a") == 1
    second.write_bytes(first.read_bytes())
    assert cache.get("b") is None


@pytest.mark.parametrize("size", [1000, MIB])
def test_verify_false_skips_the_hash(store, cache, size):
    cache.put("key", bytes(size))
    flip(entry_files(store)[0], -1)
    assert Cache(Store(store.location, verify=False), "things").get("key")[-1] == 0x10


@pytest.mark.parametrize("call", ["writev", "fsync", "rename"])
def test_a_failed_write_warns_and_drops_the_stale_value(store, cache, monkeypatch, call):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.put("key", "old")
    descriptors = open_descriptors()
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        with pytest.warns(RuntimeWarning, match="No space left") as caught:
            assert cache.put("key", "new") is False
        with pytest.warns(RuntimeWarning, match="No space left"):
            assert cache.get_or_compute("other", lambda: 5) == 5
    assert caught[0].filename == __file__
    assert "key" not in cache
    assert files_in(store, "tmp") == []
    assert open_descriptors() == descriptors


@pytest.mark.parametrize("durable", [True, False])
def test_writes_sync_as_the_store_does(tmp_path, durable):
    cache, calls = Cache(Store(tmp_path, durable=durable), "things"), []
    cache.put("first", 0)

    def note(name, real, arguments):
        if name == "fsync":
            calls.append("folder" if os.path.isdir(syscalls.path_of(*arguments)) else "file")
        elif name == "rename":
            calls.append(name)
        return real(*arguments)

    with syscalls.intercepted(note):
        cache.put("key", 1)
        cache.delete("key")
        cache.clear()
    assert calls == (["file", "rename", "folder", "folder", "folder"] if durable else ["rename"])


def test_a_read_only_store_is_read_and_never_changed(store, cache):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in Path(store.location).rglob("*")}

    cache.put("key", 1)
    before, reader = snapshot(), Cache(Store(store.location, read_only=True), "things")
    assert reader.get("key") == 1
    with pytest.warns(RuntimeWarning, match="read-only"):
        assert reader.get_or_compute("other", lambda: 2) == 2
    with pytest.warns(RuntimeWarning, match="read-only"):
        assert not reader.put("key", 3)
    for change in (reader.clear, lambda: reader.delete("key")):
        with pytest.raises(ReadOnlyError):
            change()
    assert snapshot() == before


def test_a_value_past_the_limit_of_a_manifest_is_a_failed_write(cache):
    vast = np.broadcast_to(np.uint8(0), limits.MANIFEST_INLINE_BYTES // 2 + 1)
    with pytest.warns(RuntimeWarning, match="the limit is"):
        assert not cache.put("key", [vast, vast])


def test_an_unsupported_value_raises_and_keeps_the_old_one(cache):
    cache.put("key", 1)
    with pytest.raises(UnsupportedValueError, match=r"value\['a'\]"):
        cache.put("key", {"a": object()})
    assert cache.get("key") == 1


@pytest.mark.parametrize(
    ("namespace", "max_bytes", "error", "message"),
    [
        ("", None, ValueError, "empty"),
        (3, None, TypeError, "str"),
        ("x" * 200, None, LimitError, "too long"),
        ("a", -1, ValueError, "negative"),
        ("a", "1 GB", TypeError, "max_bytes"),
        ("a", True, TypeError, "max_bytes"),
    ],
)
def test_bad_arguments(store, namespace, max_bytes, error, message):
    with pytest.raises(error, match=message):
        Cache(store, namespace, max_bytes=max_bytes)


def test_a_path_is_not_a_store(tmp_path):
    with pytest.raises(TypeError, match="expected a Store"):
        Cache(tmp_path, "things")


@pytest.mark.parametrize("namespace", ["A b/é", "../up", "/", "a/"])
def test_any_text_is_a_namespace(store, namespace):
    Cache(store, namespace).put("key", 1)
    [name] = store.names()
    assert name.startswith(f"{namespace}/")
    assert store.load(name) == Cache(store, namespace).get("key") == 1


def test_a_cache_can_be_sent_to_a_worker(store):
    cache = Cache(store, "things", max_bytes=9000)
    cache.put("key", 1)
    copy = pickle.loads(pickle.dumps(cache))
    assert (repr(copy), copy.get("key")) == (repr(cache), 1)


def test_no_framework_is_imported(tmp_path):
    code = """
        import sys, casstore, casstore.cache, casstore.integrations
        casstore.cache.Cache(casstore.Store(sys.argv[1]), "a").memoize(lambda x: x)((1, 2j.imag))
        casstore.cache.device_id()
        assert not {"torch", "jax", "cupy", "trio"} & set(sys.modules)
    """
    run_python(code, tmp_path)


@pytest.mark.anyio
async def test_len_counts_the_namespaces_own_entries(store):
    cache = Cache(store, "c")
    assert (len(cache), bool(cache)) == (0, True)
    for each, key in ((cache, 1), (cache, 2), (cache, 2), (Cache(store, "c/nested"), 3)):
        each.put(key, "value")
    store.save("c/value", 4)
    assert len(cache) == await AsyncCache(store, "c").count() == 2
