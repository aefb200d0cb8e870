"""A change to anything that the code reads is a miss, and poisons no entry."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

from casstore.cache import Cache, TuneCache
from casstore.cache._fingerprint import files, tracking
from casstore.cache._fingerprint.fingerprint import Fingerprint
from casstore.datasets import CachedDataset

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PRELUDE = """
import argparse, collections, dataclasses, functools, itertools, math, os, types
from pathlib import Path
import numpy as np
import torch
"""
MODEL = "M = torch.nn.Linear(1, 1, bias=False); torch.nn.init.ones_(M.weight)"
FILE = "Path('d').mkdir(); P = Path('d/a.txt'); P.write_text('1')"
WRITE = "Path('d/a.txt').write_text('@')"
SET_K = "os.environ['K'] = '@'"

# What to define, an expression that then reads 1, and how to make it read `@`.
SETTINGS = [
    ("K = 1", "K", "K = @"),
    ("K = {'a': [{'b': 1}]}", "K['a'][0]['b']", "K['a'][0]['b'] = @"),
    ("K = {1: 0}", "max(K)", "K.clear(); K[@] = 0"),
    ("K = {1}", "max(K)", "K.clear(); K.add(@)"),
    ("K = collections.OrderedDict({2: 2, 1: 1})", "list(K)[-1]", "K.move_to_end(@)"),
    ("K = collections.deque([1])", "K[0]", "K[0] = @"),
    ("K = bytearray([1])", "K[0]", "K[0] = @"),
    ("K = argparse.Namespace(a=1)", "K.a", "K.a = @"),
    ("K = types.SimpleNamespace(a=1)", "K.a", "K.a = @"),
    ("class K: a = 1", "K().a", "K.a = @"),
    ("class C:\n __slots__ = ('a',)\nK = C(); K.a = 1", "K.a", "K.a = @"),
    ("class C:\n def set(s, a): s.a = a\nK = C(); K.set(1)", "K.a", "K.set(@)"),
    ("class C1: a = 1\nclass C2: a = 2\nK = C1()", "K.a", "K.__class__ = C@"),
    ("def g(a=1): return a", "g()", "g.__defaults__ = (@,)"),
    ("K = functools.partial(dict, a=1)", "K()['a']", "K.keywords['a'] = @"),
    ("K = types.ModuleType('k'); K.a = 1", "getattr(K, 'a')", "K.a = @"),
    (SET_K.replace("@", "1"), "os.environ['K']", SET_K),
    (SET_K.replace("@", "1") + "; N = 'K'", "os.getenv(N, '0')", SET_K),
    (SET_K.replace("@", "1"), "os.environ.get('k'.upper())", SET_K),
    (SET_K.replace("@", "1") + "\ndef g():\n import os\n return os.getenv('K')", "g()", SET_K),
    (FILE, "P.read_text()", WRITE),
    (FILE, "Path('d/a.txt').read_text()", WRITE),
    (FILE + "; K = {'p': 'd/a.txt'}", "Path(K['p']).read_text()", WRITE),
    (FILE + "; D = Path('d')", "(D / 'a.txt').read_text()", WRITE),
    (FILE + "; D = Path('d')", "next(D.glob('*')).read_text()", WRITE),
    (FILE, "next(Path().glob('d/*.txt')).read_text()", WRITE),
    (FILE + "\ndef g(path, column): return path.read_text()", "g(P, 'a')", WRITE),
]
ARRAYS = [
    ("K = np.ones(3)", "K[2]", "K[2] = @"),
    ("K = np.ones((3, 3)).T[::2]", "K[1, 1]", "K[1, 1] = @"),
    (MODEL, "M.weight.item()", "M.weight.data.fill_(@)"),
    (MODEL, "M.weight.item()", "M.weight.detach().numpy()[:] = @"),
    (MODEL, "M.weight.item()", "M.weight.data = torch.full((1, 1), @.0)"),
]


@pytest.fixture(autouse=True)
def own_world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("K", "")


def defined(source, **scope):
    exec(PRELUDE + source, scope)
    return scope


@pytest.fixture(params=["memoize", "dataset"])
def cached(request, quick_store):
    """Cache a function of a number from 0 to 3."""
    if request.param == "memoize":
        return Cache(quick_store, "c").memoize
    return lambda function: CachedDataset(quick_store, "c", range(4), function).__getitem__


@pytest.mark.parametrize(("setup", "read", "change"), SETTINGS + ARRAYS)
def test_a_change_between_or_during_calls(quick_store, cached, setup, read, change):
    # `HOOK` is only written to, so it is not in the key. It makes a change during the third call.
    calls = []
    scope = defined(f"{setup}\ndef f(x):\n HOOK.on = x\n return int({read})")

    class Hook:
        def __setattr__(self, name, x):
            calls.append(x)
            if calls == [0, 0, 1]:
                exec(change.replace("@", "1"), scope)

    scope["HOOK"], function = Hook(), cached(scope["f"])
    assert [function(0), function(0)] == [1, 1]
    exec(change.replace("@", "2"), scope)
    assert [function(0), function(0), calls] == [2, 2, [0, 0]]
    assert function(1) == 1
    assert len(quick_store.names()) == 2
    exec(change.replace("@", "2"), scope)
    assert function(1) == 2


@pytest.mark.parametrize(("setup", "read", "change"), SETTINGS)
def test_a_change_makes_candidates_be_measured_again(quick_store, setup, read, change):
    scope, tuned = defined(f"{setup}\ndef f(): return int({read})"), TuneCache(quick_store, "cpu")
    candidates = {"reads": scope["f"], "fixed": lambda: 1.5}
    assert tuned.best("key", candidates, measure=lambda each: each()) == "reads"
    assert tuned.best("key", candidates, measure=pytest.fail) == "reads"
    exec(change.replace("@", "2"), scope)
    assert tuned.best("key", candidates, measure=lambda each: each()) == "fixed"


def test_a_choice_is_not_kept_if_a_setting_changed_under_it(quick_store):
    settings, tuned = {"tile": 1}, TuneCache(quick_store, "cpu")
    tuned.best("key", {"a": lambda: settings["tile"]}, measure=lambda _: settings.clear() or 1)
    assert quick_store.names() == []


@pytest.mark.parametrize(
    "counting",
    [
        "N = 0\ndef f(x):\n global N\n N += len([x])\n return x",
        "N = collections.Counter()\ndef f(x):\n N[f'item {x}'] += 1\n return x",
        "N = itertools.count()\ndef f(x):\n next(N)\n return x",
        "def f(x):\n Path('out.txt').write_text('.' * x)\n return x",
        "def f(x):\n f.calls += 1\n return x\nf.calls = 0",
        "P = Path('calls.log')\ndef f(x):\n with P.open('a') as log: log.write('.')\n return x",
        "def f(x):\n with open('calls.log', 'a') as log: log.write('.')\n return x",
        "class C:\n n, seen = 0, []\n def f(s, x):\n  C.n += 1; s.seen.append(x); s.last = x\n"
        "  return x\nK = C()\ndef f(x): return K.f(x)",
    ],
)
def test_what_the_code_only_writes_is_no_change(quick_store, cached, counting):
    function = cached(defined(counting)["f"])
    assert [function(x) for x in (0, 1, 2, 1, 0)] == [0, 1, 2, 1, 0]
    assert len(quick_store.names()) == 3


def test_a_counter_on_another_thread_is_no_change(quick_store, cached):
    class Counting:
        calls = 0

        def count(self, x):
            self.calls += 1
            both.wait(30)
            return x

    both, counting = threading.Barrier(2), Counting()
    function = cached(lambda x: counting.count(x))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(function, 0)
        while not both.n_waiting:
            os.sched_yield()
        assert [pool.submit(function, 1).result(), first.result()] == [1, 0]
    assert [function(0), function(1), counting.calls] == [0, 1, 2]


@pytest.mark.parametrize(
    "lazy",
    [
        "T = None\ndef f(x):\n global T\n if T is None: T = [5]\n return T[0]",
        "class C:\n @functools.cached_property\n def t(s): return 5\nK = C()\ndef f(x): return K.t",
        "M = torch.nn.Dropout()\ndef f(x): return int(M.eval()(torch.tensor(5.0)))",
    ],
)
def test_code_that_sets_itself_up_hits_in_the_next_run(quick_store, cached, lazy):
    for _ in range(2):
        assert cached(defined(lazy)["f"])(0) == 5
        assert len(quick_store.names()) == 1


def test_code_that_reads_what_it_changes_is_never_cached(quick_store, cached, caplog):
    vocabulary = {}
    function = cached(lambda word: vocabulary.setdefault(word, len(vocabulary)))
    assert function(3) == 0
    assert "changed while it ran" in caplog.text
    with pytest.warns(RuntimeWarning, match="not cached.*reads a dict.*pass"):
        assert function(2) == 1
    assert quick_store.names() == []


@pytest.mark.parametrize("options", [{}, {"name": "read"}, {"key": lambda path: path}])
def test_a_file_that_an_argument_names(quick_store, options):
    read = Cache(quick_store, "c").memoize(**options)(lambda path: Path(path).read_text())
    for path in (Path("a"),) if "key" in options else (Path("a"), "b.txt"):
        for text in ("old", "new"):
            Path(path).write_text(text)
            assert read(path) == read(path) == text


def test_a_file_below_a_folder_that_the_code_holds(quick_store, tmp_path):
    (root := tmp_path / "data").mkdir()
    data = CachedDataset(quick_store, "c", ["a.txt"], lambda name: (root / name).read_text())
    for text in ("old", "new"):
        (root / "a.txt").write_text(text)
        assert data[0] == text


@pytest.mark.parametrize("settings", [{"a": 1}, {"b": 1, "a": 1}], ids=["plain", "described"])
def test_an_argument_that_changes_under_the_call(quick_store, settings):
    Cache(quick_store, "c").memoize(lambda given: given.update(a=2) or given["a"])(settings)
    assert quick_store.names() == []


def test_a_file_that_appears_later_among_many_other_strings(cached):
    hosts = [f"host{number}.org" for number in range(100)]
    function = cached(lambda x: (hosts[x], os.path.exists("a.txt")))
    assert function(0) == ("host0.org", False)
    Path("a.txt").touch()
    assert function(0) == ("host0.org", True)


def test_too_many_files_to_check(cached, monkeypatch):
    monkeypatch.setattr(files, "_MAX_HELD_FILES", 2)
    paths = [Path(name) for name in "abc"]
    for path in paths:
        path.touch()
    with pytest.warns(RuntimeWarning, match="not cached.*names over 2 files"):
        assert cached(lambda x: paths[x].name)(0) == "a"


def test_a_hit_neither_describes_a_model_again_nor_digests_it(cached, monkeypatch):
    model = torch.nn.TransformerEncoderLayer(8, 2, 8).eval()
    function = cached(lambda x: model(torch.full((1, 8), float(x))).detach())
    expected = function(1)
    monkeypatch.delattr(Fingerprint, "watching")
    monkeypatch.delattr(tracking, "digest_with_arrays")
    assert torch.equal(function(1), expected)


def test_a_data_frame_that_changes_in_place(cached):
    import pandas as pd

    frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    function = cached(lambda x: f"{frame.a[x]}{frame.b[x]}")
    assert [function(0), function(0)] == ["1x"] * 2
    frame.loc[0, "a"] = 3
    assert function(0) == "3x"
    frame.loc[0, "b"] = "z"
    assert function(0) == "3z"


def test_a_tokenizer_counts_but_not_the_padding_of_its_last_call(quick_store, cached):
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "0": 1}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")
    function = cached(lambda x: tokenizer(str(x), padding="max_length", max_length=2))
    assert function(1).input_ids == [0, 0]
    tokenizer("0")
    assert (function(1).word_ids(), len(quick_store.names())) == ([0, None], 1)
    tokenizer.add_tokens(["1"])
    assert function(1).input_ids == [2, 0]


def test_an_equal_array_in_the_same_place_hits(quick_store, cached):
    scope = defined("K = np.ones(2)\ndef f(x): return K.sum()")
    function = cached(scope["f"])
    function(0)
    scope["K"] = np.ones(2)
    assert (function(0), len(quick_store.names())) == (2, 1)
    scope["K"][0] = 2
    assert function(0) == 3


@contextmanager
def torch_in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def jax_in_float64():
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def default_dtypes(size):
    return str((torch.eye(size) @ torch.eye(size)).dtype), str(jax.numpy.eye(size).dtype)


@pytest.mark.parametrize(
    "setting", [torch_in_float64, jax_in_float64, partial(torch.autocast, "cpu")]
)
def test_a_result_of_another_precision_is_a_miss(store, setting):
    cache = Cache(store, "c")
    memoized, data = cache.memoize(default_dtypes), CachedDataset(store, "d", [2], default_dtypes)
    seen = set()
    for context in (setting, nullcontext, setting, nullcontext):
        with context():
            assert memoized(2) == data[0] == default_dtypes(2)
            seen.add(data[0])
    assert len(seen) == cache.hits == cache.misses == 2
