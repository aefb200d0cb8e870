"""A hit has the types that the computation gave."""

import enum
from collections import namedtuple
from dataclasses import dataclass, field

import jax
import numpy as np
import pytest
import torch

import casstore
from casstore._values import registry
from casstore.cache import AsyncCache, Cache
from casstore.datasets import CachedDataset

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

Renamed = namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED BLUE")


@dataclass(frozen=True)
class Report:
    colour: Colour
    parts: list = field(default_factory=list)


def model_output():
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    return BaseModelOutputWithPooling(last_hidden_state=torch.ones(2), attentions=(torch.ones(1),))


@pytest.mark.anyio
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.linalg.eigh(np.eye(2)),
        lambda: Renamed(np.ones(100_000), Colour.RED),
        lambda: {Colour.BLUE: [Report(Colour.RED, [Renamed(1, 2)])]},
        lambda: torch.ones(2, 2).max(0),
        model_output,
    ],
)
async def test_a_new_cache_object_gives_the_same_types(quick_store, make):
    async def awaited():
        return make()

    for hits in (0, 2):
        cache = Cache(quick_store, "c")
        found = [cache.memoize(make)(), await cache.memoize(awaited)()]
        found.append(CachedDataset(quick_store, "d", [0], lambda _: make())[0])
        for each in found:
            assert (type(each), repr(each), len(each)) == (type(make()), repr(make()), len(make()))
        assert (cache.hits, len(quick_store.names())) == (hits, 3)


def test_a_class_that_the_function_defines(quick_store):
    def make():
        return namedtuple("Inner", "a b")(1, 2)

    for _ in range(2):  # as in two processes
        function = (cache := Cache(quick_store, "c")).memoize(make)
        assert [function().b, function().b, cache.hits] == [2, 2, 1]


@pytest.mark.anyio
async def test_get_still_gives_plain_data_and_an_unknown_class_is_a_miss(quick_store):
    cache = AsyncCache(quick_store, "c")
    await cache.put("key", namedtuple("Gone", "a")(1))
    assert await cache.get("key") == {"a": 1}
    assert await cache.get_or_compute("key", lambda: 2) == 2


@jax.tree_util.register_pytree_node_class
class Tree:
    def tree_flatten(self):
        return (1,), None

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls()


@dataclass
class WithCode:
    def __post_init__(self):
        self.apply = len


@pytest.mark.parametrize("cls", [Tree, WithCode])
def test_what_cannot_come_back_whole_is_not_cached(quick_store, cls):
    with pytest.warns(RuntimeWarning, match="not cached"):
        assert type(Cache(quick_store, "c").get_or_compute("key", cls)) is cls
    assert quick_store.names() == []


def test_a_result_whose_codec_is_not_registered_yet_is_a_miss(quick_store, monkeypatch):
    def compute():
        casstore.register(Tree, encode=lambda _: 1, decode=lambda _: Tree())
        return Tree()

    for _ in range(2):
        monkeypatch.setattr(registry, "_by_type", {})
        monkeypatch.setattr(registry, "_by_name", {})
        assert type(Cache(quick_store, "c").get_or_compute("key", compute)) is Tree


def test_a_miss_returns_the_result_itself(quick_store):
    result = Renamed(np.ones(2), 1)
    assert Cache(quick_store, "c").get_or_compute("key", lambda: result) is result
