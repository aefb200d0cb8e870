import functools
import inspect
from dataclasses import dataclass

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from casstore import UnsupportedValueError
from casstore.cache import AsyncCache, Cache

UNSET = object()


@pytest.fixture
def cache(quick_store):
    return Cache(quick_store, "things")


def counts(cache):
    return cache.hits, cache.misses


def test_a_call_hits_however_it_is_spelled(cache):
    @cache.memoize
    def scale(x, factor=2, *, unit=UNSET, **others):
        """Its own docstring."""
        return x * factor

    assert [scale(3), scale(3, 2), scale(factor=2, x=3, unit=UNSET)] == [6, 6, 6]
    assert [scale(3, a=1, b=2), scale(3, b=2, a=1)] == [6, 6]
    assert counts(cache) == (3, 2)
    assert [type(scale(x)) for x in (3.0, np.uint8(3))] == [float, np.uint8]
    assert (scale.__name__, scale.__doc__) == ("scale", "Its own docstring.")
    with pytest.raises(TypeError, match="'x'"):
        scale()


@pytest.mark.parametrize("make", [np.array, torch.tensor, jnp.array])
def test_arrays_count_by_content(cache, make):
    total = cache.memoize(lambda batch: int(batch["x"].sum()))
    assert [total({"x": make(values)}) for values in ([1, 2], [1, 2], [1, 3])] == [3, 3, 4]
    assert counts(cache) == (1, 2)


def test_an_array_changed_in_place_is_another_argument(cache):
    total, array = cache.memoize(np.sum), np.zeros(500_000)
    assert total(array) == 0
    array[-1] = 1
    assert total(array) == 1


def test_functions_do_not_share_entries(cache):
    def adder(amount):
        return lambda x: x + amount

    def passing_through(function):
        return functools.wraps(function)(lambda *args: function(*args))

    functions = [lambda x: x + 1, lambda x: x + 2, adder(3), adder(np.array(4)), adder(np.array(5))]
    functions += [functools.partial(pow, 6), functools.partial(pow, 7), passing_through(adder(7))]
    functions += [passing_through(adder(8)), jax.jit(adder(9)), jax.jit(adder(10)), np.negative]
    functions += [np.sign, functools.lru_cache(adder(11)), functools.lru_cache(adder(12))]
    for _ in range(2):
        assert [cache.memoize(f)(1) for f in functions] == [f(1) for f in functions]
    assert counts(cache) == (len(functions), len(functions))


def test_an_edit_is_a_miss_unless_the_function_is_named(cache):
    def defined(source):
        exec(source, scope := {"__name__": "edited"})
        return scope["f"]

    sources = ["def f(): return 1", "\n\ndef f():\n  return 1  # moved", "def f(): return 2"]
    assert [cache.memoize(defined(source))() for source in sources] == [1, 1, 2]
    assert counts(cache) == (1, 2)
    assert [cache.memoize(name="f")(defined(source))() for source in sources] == [1, 1, 1]


def test_a_global_that_changes_is_no_miss(cache):
    scope = {"__name__": "script", "calls": 0}
    exec("def double(x):\n    global calls\n    calls += 1\n    return 2 * x", scope)
    assert [cache.memoize(scope["double"])(3) for _ in range(3)] == [6, 6, 6]
    assert scope["calls"] == 1


def test_recursion(cache):
    @cache.memoize
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(40) == 102_334_155
    assert cache.misses == 41


def test_a_method_counts_its_object(cache):
    @dataclass
    class Scaler:
        factor: int

        def plain(self, x):
            return self.factor * x

        decorated = cache.memoize(plain)

    assert [Scaler(factor).decorated(2) for factor in (2, 3, 2)] == [4, 6, 4]
    bound = cache.memoize((scaler := Scaler(5)).plain)
    assert bound(2) == 10
    scaler.factor = 6
    assert bound(2) == 12


def test_key_says_what_counts(cache):
    def lookup(connection, query):
        return query.upper()

    with pytest.raises(UnsupportedValueError, match=r"arguments\['connection'\].*key="):
        cache.memoize(lookup)(object(), "a")
    keyed = cache.memoize(key=lambda connection, query: query)(lookup)
    assert [keyed(object(), query) for query in "aab"] == ["A", "A", "B"]
    assert counts(cache) == (1, 2)


def test_options_of_get(cache):
    ones = cache.memoize(framework="torch")(lambda count: np.ones(count))
    assert [type(ones(2)), type(ones(2))] == [torch.Tensor] * 2


def test_what_cannot_be_memoized(cache):
    with pytest.raises(TypeError, match="generator"):
        cache.memoize(lambda: (yield))
    with pytest.raises(TypeError, match="name="):
        cache.memoize(torch.nn.Identity())
    with pytest.raises(TypeError, match="keywords"):
        cache.memoize("name")
    with pytest.raises(TypeError, match="key="):
        cache.memoize(len, key="x")


@pytest.mark.anyio
@pytest.mark.parametrize("kind", [Cache, AsyncCache])
async def test_either_cache_wraps_either_kind_of_function(quick_store, kind):
    cache = kind(quick_store, "things")

    @cache.memoize
    async def double(x):
        await anyio.sleep(0.01)
        return 2 * x

    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(double, np.arange(3))
    assert inspect.iscoroutinefunction(double)
    assert (await double(np.arange(3))).tolist() == [0, 2, 4]
    assert counts(cache) == (5, 1)
    assert cache.memoize(abs)(-2) == 2
