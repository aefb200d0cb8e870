"""Generated programs: an edit that changes the result must miss, and a new comment must hit."""

import importlib
import os
import random
import re
import sys
from functools import partial, update_wrapper

import jax
import numpy as np
import pytest
import scipy.special
import torch

from casstore.cache import Cache
from casstore.cache._fingerprint.fingerprint import Fingerprint
from casstore.datasets import CachedDataset
from tests.helpers import run_python

PRELUDE = """
import collections, contextlib, dataclasses, datetime, decimal, enum, fractions, functools
import importlib, operator, re, sys, threading, types, typing
import numpy as np
"""

# Each defines `step`, in `main`. `@` is the number to edit, and `---` starts the file `other`.
CODE = [
    "def step(x): return x + @",
    "def __hidden(x): return x + @\ndef step(x): return __hidden(x)",
    "def step(x): return (lambda: [later(x) for _ in 'a'][0])()\ndef later(x): return x + @",
    "def step(x, *, span=datetime.timedelta(@)): return x + span.days",
    "def step(x, by=decimal.Decimal(@), too=fractions.Fraction(1)): return x + int(by)",
    "def step(x, pattern=re.compile('a{@}')): return x + len(pattern.match('a' * 9)[0])",
    "def step(x, table=np.array(['a' * @])): return x + len(table[0])",
    "def step(x, seen={'a', 'b', ('c', @)}): return x + max(e[1] for e in seen if len(e) > 1)",
    "def make(n): return lambda x: x + n\nstep = make(@)",
    "step = functools.partial(operator.add, @)",
    "step = np.vectorize(lambda x: x + @)",
    "@functools.cache\ndef step(x): return x + @",
    "def by(n):\n  return lambda f: functools.wraps(f)(lambda x: f(x) + n)\n"
    "@by(@)\ndef step(x): return x",
    "@functools.singledispatch\ndef step(x): return x\nstep.register(object, lambda x: x + @)",
    "@contextlib.contextmanager\ndef given(): yield @\n"
    "def step(x):\n  with given() as n: return x + n",
    "def step(x): return x + step.by\nstep.by = @",
    "class Mode(enum.Enum):\n  A = @\ndef step(x): return x + Mode.A.value",
    "class Mode(enum.IntFlag):\n  A = 1\n  def by(self): return @\n"
    "def step(x, mode=Mode.A): return x + mode.by()",
    "class A:\n  def by(self): return @\nclass B(A):\n  def by(self): return super().by()\n"
    "def step(x): return x + B().by()",
    "class A:\n  @property\n  def by(self): return @\nA_ = A()\ndef step(x): return x + A_.by",
    "class A:\n  @staticmethod\n  def f(x): return x + @\n  @classmethod\n"
    "  def g(cls, x): return cls.f(x)\nstep = A.g",
    "class M(type):\n  def by(cls): return @\nclass A(metaclass=M): pass\n"
    "def step(x): return x + A.by()",
    "@dataclasses.dataclass\nclass A:\n"
    "  by: list = dataclasses.field(default_factory=lambda: [@])\n"
    "def step(x): return x + A().by[0]",
    "class A(typing.NamedTuple):\n  by: int = @\ndef step(x): return x + A().by",
    "A = dataclasses.make_dataclass('A', [('by', int, @)])\ndef step(x): return x + A().by",
    "class A:\n  '@'\ndef step(x): return x + int(A.__doc__)",
    "OPS = {'a': [lambda x: x + @]}\ndef step(x): return OPS['a'][0](x)",
    "OPS = types.SimpleNamespace(a=lambda x: x + @)\ndef step(x): return OPS.a(x)",
    "OPS = collections.defaultdict(lambda: @)\ndef step(x): return x + OPS.default_factory()",
    "import other\ndef step(x): return other.f(x)\n"
    "---def f(x): return g(x)\ndef g(x): return x + @",
    "from other import f as step\n---def f(x): return x + @",
    "import other\ndef step(x): return getattr(other, 'f')(x)\n---def f(x): return x + @",
    "import other\ndef step(x, m=other): return m.f(x)\n---def f(x): return x + @",
    "import other\ndef step(x): return other.f(x)\n---def __getattr__(n): return lambda x: x + @",
    "def step(x):\n  import other\n  return other.f(x)\n---def f(x): return x + @",
    "def step(x):\n  from other import f\n  return f(x)\n---def f(x): return x + @",
    "def step(x): return importlib.import_module('other').f(x)\n---def f(x): return x + @",
    "import other\nN = 'other'\ndef step(x): return sys.modules[N].f(x)\n---def f(x): return x + @",
]
DATA = [
    "K = @\ndef step(x): return x + K",
    "K = {'a': np.full(3, @)}\ndef step(x): return x + K['a'][2]",
    "K = threading.local()\nK.by = @\ndef step(x): return x + K.by",
    "class A:\n  __slots__ = ('by',)\nK = A()\nK.by = @\ndef step(x): return x + K.by",
    "class A(collections.defaultdict): pass\nK = A()\nK.by = @\ndef step(x): return x + K.by",
    "class A:\n  def __reduce__(self): return A, ()\nK = A()\nK.by = @\n"
    "def step(x): return x + K.by",
    "class A(np.ndarray): pass\nK = np.ones(1).view(A)\nK.by = @\ndef step(x): return x + K.by",
    "import other\ndef by(m): return m.K\ndef step(x): return x + by(other)\n---K = @",
]


class Program:
    """A chain of steps, each in modules of its own, with a number for each."""

    def __init__(self, folder, steps):
        self.folder, self.steps, self.numbers = folder, steps, [2] * len(steps)
        self.comments, self.versions = 0, 0

    def load(self):
        self.versions += 1
        (folder := self.folder / str(self.versions)).mkdir()
        files = {}
        for at, (step, number) in enumerate(zip(self.steps, self.numbers, strict=True)):
            text = re.sub(r"@(?![a-z])", str(number), step).replace("other", f"other{at}")
            files[f"main{at}"], _, files[f"other{at}"] = text.partition("---")
        # A module of the standard library has this name, and yet this one is the user's.
        files["wave"] = "".join(f"import main{at}\n" for at in range(len(self.steps)))
        files["wave"] += "def run(x):\n"
        files["wave"] += "".join(f"  x = main{at}.step(x)\n" for at in range(len(self.steps)))
        files["wave"] += "  return int(x)"
        for name, text in files.items():
            sys.modules.pop(name, None)
            commented = text.replace("\n", "  # why\n\n" if self.comments % 2 else "\n")
            (folder / f"{name}.py").write_text("# top\n" * self.comments + PRELUDE + commented)
        sys.path.insert(0, str(folder))
        return importlib.import_module("wave").run


@pytest.fixture(autouse=True)
def own_modules(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("way", ["memoize without globals", "memoize", "dataset"])
def test_every_edit_misses_and_every_comment_hits(quick_store, tmp_path, way):
    cache, chance = Cache(quick_store, "c"), random.Random(way)
    steps = CODE if way == "memoize without globals" else CODE + DATA

    def run(program):
        """Whether it was a miss."""
        function, entries = program.load(), len(quick_store.names())
        if way == "dataset":
            found = CachedDataset(quick_store, "c", [1], function)[0]
        else:
            found = cache.memoize(globals=way == "memoize")(function)(1)
        assert found == 1 + sum(program.numbers), program.steps
        return len(quick_store.names()) > entries

    shuffled = chance.sample(steps, len(steps))
    for start in range(0, len(shuffled), 3):
        (folder := tmp_path / f"program{start}").mkdir()
        program = Program(folder, shuffled[start : start + 3])
        assert run(program)
        for at in chance.sample(range(len(program.steps)), len(program.steps)):
            program.numbers[at] = chance.randint(3, 9)
            assert run(program), program.steps[at]
        program.comments += 1
        assert not run(program), program.steps


def test_every_process_gets_the_same_fingerprint(tmp_path):
    program = Program(tmp_path, CODE + DATA)
    expected = Fingerprint(program.load())
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import wave
        from casstore.cache._fingerprint.fingerprint import Fingerprint
        print(Fingerprint(wave.run).digest())
    """
    found = run_python(code, tmp_path / "1", env=os.environ | {"PYTHONHASHSEED": "1"})
    assert (expected.problem, found.stdout.strip()) == (None, expected.digest())


def defined(source, **scope):
    exec(source, scope)
    return scope["f"]


def digest(value):
    described = Fingerprint(value)
    assert described.problem is None
    return described.digest()


def test_an_attribute_is_not_a_global_of_the_same_name(tmp_path):
    source = "def f(x): return np.log(x - x.mean())"
    with open(tmp_path / "log", "w") as log:
        assert digest(defined(source, np=np, log=log, mean=1)) == digest(defined(source, np=np))


def test_code_that_is_picked_by_name():
    for call in ("globals()[name]()", "eval(name)()"):
        source = f"def f(name): return {call}\ndef g(): return "
        assert digest(defined(source + "1")) != digest(defined(source + "2"))
    for body in ("importlib.import_module(name)", "__import__(name)", "sys.modules[name]"):
        function = defined(f"def f(name): return {body}", importlib=importlib, sys=sys)
        assert "picks code" in Fingerprint(function).problem
    inside = defined("def f(name):\n  import importlib\n  return importlib.import_module(name)")
    assert "picks code" in Fingerprint(inside).problem


def test_a_registry_of_subclasses_cannot_be_described():
    assert "picks code" in Fingerprint(lambda base: base.__subclasses__()).problem


@pytest.mark.parametrize("read", ["os.environ['K']", "getenv('K', '')", "environ.get(NAME)"])
def test_an_environment_variable_that_the_code_names(monkeypatch, read):
    function = defined(f"import os\nfrom os import *\nNAME = 'K'\ndef f(): return {read}")
    found = []
    for name, value in (("K", "1"), ("UNRELATED", "1"), ("K", "2")):
        monkeypatch.setenv(name, value)
        found.append(digest(function))
    assert found[0] == found[1] != found[2]


def test_the_users_function_in_a_librarys_place(monkeypatch):
    function, found = defined("def f(x): return np.mine(x)", np=np), set()
    for mine in (lambda x: 1, lambda x: 2):
        monkeypatch.setattr(np, "mine", mine, raising=False)
        found.add(digest(function))
    assert len(found) == 2


def test_the_objects_of_frameworks():
    def net(seed, activation=torch.nn.ReLU):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(2, 2), activation())

    def scale(x, by=1):
        return x * by

    def values():
        yield from (net(0), net(1), net(0, torch.nn.Tanh), net(0).eval(), net(0).half())
        yield from (
            np.sqrt,
            np.exp,
            np.sum,
            np.add.reduce,
            np.multiply.reduce,
            torch.add,
            torch.mul,
        )
        yield from (scipy.special.erf, scipy.special.erfc, jax.numpy.sum, jax.numpy.add, len, str)
        for wrap in (jax.jit, jax.grad, jax.vmap, jax.checkpoint, torch.no_grad()):
            yield from (wrap(lambda x: x + 1), wrap(lambda x: x + 2))
        yield from (update_wrapper(partial(scale, by=by), scale) for by in (1, 2))
        yield from (np.ma.array([1, 2], mask=mask) for mask in (False, True))
        yield from (jax.random.key(0), jax.random.key(1), torch.float16, torch.bfloat16)

    found = list(map(digest, values()))
    assert (found, len(set(found))) == (list(map(digest, values())), len(found))
    assert "cannot be read" in Fingerprint(np.frompyfunc(scale, 1, 1)).problem


def test_a_library_counts_by_what_was_installed(tmp_path):
    def installed(version, content, direct=False):
        site = tmp_path / f"{len(os.listdir(tmp_path))}" / "site-packages"
        (info := site / f"thing-{version}.dist-info").mkdir(parents=True)
        (info / "RECORD").write_text(f"thing.py,sha256={content},1\n")
        (site / "thing.py").write_text(f"log = (i for i in ())\ndef f(): return log, {content}")
        if direct:
            (info / "direct_url.json").write_text("{}")
        sys.modules.pop("thing", None)
        sys.path.insert(0, str(site))
        function = defined("def f():\n  import thing\n  return thing.f()")
        before = digest(function)
        assert "thing" not in sys.modules
        function()
        assert digest(function) == before
        return before, digest(sys.modules["thing"].f)

    assert installed("1.0", 1) == installed("1.0", 1) != installed("1.1", 1)
    assert installed("1.0", 1, direct=True) != installed("1.0", 2, direct=True)
