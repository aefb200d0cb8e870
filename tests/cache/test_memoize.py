import functools
import inspect
import itertools
from dataclasses import dataclass, make_dataclass
from datetime import timedelta

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from casstore import UnsupportedValueError
from casstore.cache import AsyncCache, Cache

UNSET = object()

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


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
    assert [scale(3, a=1, b=2), scale(x=3, a=1, b=2)] == [6, 6]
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


@pytest.mark.parametrize("name", [None, "first"])
def test_the_order_of_keywords_and_of_a_dict_counts(cache, name):
    first = cache.memoize(name=name)(lambda table=(), **keywords: next(iter(table or keywords)))
    for _ in range(2):
        assert [first(a=1, b=2), first(b=2, a=1)] == ["a", "b"]
        assert [first({"a": 1, "b": 2}), first({"b": 2, "a": 1})] == ["a", "b"]
    assert counts(cache) == (4, 4)


@pytest.mark.parametrize(("with_globals", "last"), [(False, 3), (True, 4)])
def test_helpers_count_as_they_are_at_each_call(cache, with_globals, last):
    scope = {"__name__": "notebook", "memoize": cache.memoize(globals=with_globals)}
    exec("@memoize\ndef f(): return helper()", scope)
    found = []
    for cell in ("def helper(): return 1", "K = [3]\ndef helper(): return K[0]", "K[0] = 4"):
        exec(cell, scope)
        found += [scope["f"](), scope["f"]()]
    assert found == [1, 1, 3, 3, last, last]
    assert cache.misses == 2 + with_globals


def test_captured_state_counts_but_not_what_the_function_does_to_it(cache):
    settings, tickets, log, calls = {"factor": 2}, itertools.count(), [], 0

    def scale(x):
        nonlocal calls
        calls += 1
        log.append(x)
        next(tickets)
        return x * settings["factor"]

    scale, other = cache.memoize(scale), cache.memoize(lambda: log.append("other"))
    assert [scale(1), scale(2), other(), scale(1)] == [2, 4, None, 2]
    settings["factor"] = 3
    assert [scale(1), scale(1), calls] == [3, 3, 3]


@pytest.mark.anyio
async def test_a_result_is_not_kept_if_a_variable_is_assigned_under_it(cache):
    factor, started, changed = 2, anyio.Event(), anyio.Event()

    @cache.memoize
    async def scale(x):
        started.set()
        await changed.wait()
        return x * factor

    async with anyio.create_task_group() as group:
        group.start_soon(scale, 1)
        await started.wait()
        factor = 3
        changed.set()
    factor = 2
    assert await scale(1) == 2


def test_objects_count_by_all_of_their_state(cache):
    @dataclass
    class Base:
        size: int = 1

    class Scaler(Base):
        def __init__(self, factor):
            self.factor = factor

        def __getstate__(self):
            return {}

        @cache.memoize
        def apply(self, x):
            return x * self.factor

    assert [Scaler(factor).apply(1) for factor in (2, 3, 2)] == [2, 3, 2]
    days = cache.memoize(lambda span, convert: convert(span.days))
    calls = [(1, str), (2, str), (1, float), (1, lambda n: -n), (1, str)]
    assert [days(timedelta(n), convert) for n, convert in calls] == ["1", "2", 1.0, -1, "1"]
    assert counts(cache) == (2, 6)


def test_sentinels_and_key_functions_are_told_apart(cache):
    def unless(value):
        return cache.memoize(lambda: value is UNSET)

    assert [unless(UNSET)(), unless(object())()] == [True, False]
    assert [cache.memoize(key=lambda x: x)(abs)(2), cache.memoize(key=lambda x: 2)(abs)(1)] == [
        2,
        1,
    ]


def test_methods_and_compiled_helpers_count_beside_key(cache):
    source = """
class Model:
    def factor(self): return @
    @memoize(key=lambda self, x: x)
    def scale(self, x): return x * self.factor()
model, compiled = Model(), jax.jit(lambda x: x * @)
found = model.scale(1), memoize(lambda: model.factor())(), int(memoize(lambda: compiled(1))())
"""
    for factor in (2, 3, 2):
        exec(
            source.replace("@\n", f"{factor}\n").replace("@)", f"{factor})"),
            scope := {"memoize": cache.memoize, "jax": jax},
        )
        assert scope["found"] == (factor,) * 3
    assert counts(cache) == (3, 6)


def test_the_globals_of_a_memoized_helper_count(cache):
    scope = {"memoize": cache.memoize}
    exec("inner = memoize(globals=True)(lambda: K)\nouter = memoize(lambda: inner())", scope)
    for scope["K"] in (1, 2):
        assert scope["outer"]() == scope["K"]


def test_a_memoized_helper_counts_by_its_code_or_name(cache):
    def outer(helper):
        return cache.memoize(lambda: helper())

    helpers = [cache.memoize(lambda: 1), cache.memoize(lambda: 2)]
    helpers += [cache.memoize(name=name)(lambda name=name: name) for name in "ab"]
    assert [outer(helper)() for helper in helpers * 2] == [1, 2, "a", "b"] * 2
    assert counts(cache) == (4, 8)


def test_what_cannot_be_described_runs_uncached_with_a_warning(cache):
    numbers = (number for number in range(9))
    following = cache.memoize(lambda: next(numbers))
    with pytest.warns(RuntimeWarning, match="not cached.*holds a generator.*name="):
        assert [following(), following()] == [0, 1]
    with pytest.raises(UnsupportedValueError, match="key="):
        cache.memoize(functools.partial(next, numbers))()
    assert len(cache) == 0


@pytest.mark.anyio
async def test_a_result_that_cannot_be_stored_is_a_warning(cache):
    async def awaited():
        return {"a": len}

    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"not cached.*value\['a'\]") as caught:
            assert (
                cache.memoize(lambda: {"a": len})() == await cache.memoize(awaited)() == {"a": len}
            )
            assert cache.get_or_compute("key", lambda: {"a": len}) == {"a": len}
        assert len(caught) == 3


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
    with pytest.raises(TypeError, match="globals="):
        cache.memoize(len, globals={})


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


def test_the_keys_of_named_functions_are_stable(store):
    """casstore 0.1.0 and 0.2.0 stored these calls under these digests."""
    cache, size = Cache(store, "c"), make_dataclass("Size", ["side"])
    size.__module__ = "sizes"
    cache.memoize(name="v1")(lambda *args, **kwargs: 1)(1, [size(2)], a=3, b=4)
    cache.memoize(name="v2", key=lambda handle, n: n)(lambda handle, n: 1)(object(), 1)
    assert store.names() == [
        "c/cache-ea7aa1fc9efdbe10/1c882da0cea9278d6c00dcfddc80b093f5919728",
        "c/cache-ea7aa1fc9efdbe10/593f8933a31aab30985fb6e9d179a0cbfce30221",
    ]
