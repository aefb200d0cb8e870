"""Input past a limit is refused early. Without that, these would run for ever."""

import json
from argparse import Namespace
from collections import namedtuple
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import casstore
from casstore import LimitError, Store, cli
from casstore._core import Flattened
from casstore._format import limits
from casstore.cache import Cache
from casstore.datasets import DatasetWriter
from casstore.interop import import_file

Pair = namedtuple("Pair", "left right")


@dataclass
class Twins:
    left: Any
    right: Any


DOUBLINGS = {
    "list": lambda part: [part, part],
    "tuple": lambda part: (part, part),
    "dict": lambda part: {"a": part, "b": part},
    "named tuple": lambda part: Pair(part, part),
    "dataclass": lambda part: Twins(part, part),
}


def doubled(leaf, double=DOUBLINGS["list"], times=40):
    for _ in range(times):
        leaf = double(leaf)
    return leaf


def refusal(call):
    """Return the error's message. Drop its traceback, because pytest would print the arguments."""
    try:
        call()
    except LimitError as error:
        return str(error)
    return None


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.mark.parametrize("kind", DOUBLINGS)
def test_shared_parts_count_wherever_they_stand(store, kind):
    plain, of_arrays = (doubled(leaf, DOUBLINGS[kind]) for leaf in (0, np.ones(1)))
    store.save("small", [1])
    cache = Cache(store, "cache", max_bytes=1 << 20)
    for call in (
        lambda: store.save("v", plain),
        lambda: store.save("v", of_arrays),
        lambda: store.save("v", 1, meta=plain),
        lambda: store.load("small", like=of_arrays),
        lambda: store.load("small", into=of_arrays),
        lambda: cache.put("key", plain),
        lambda: cache.get(plain),
        lambda: cache.memoize(lambda argument: 1, name="one")(plain),
    ):
        assert "has too many parts" in refusal(call)
    assert store.names() == ["small"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ["x" * (1 << 20)] * (1 << 20),
        lambda: [[0] * 1000] * (1 << 20),
        lambda: doubled(0, lambda part: Namespace(a=part, b=part), 45),
        lambda: [np.broadcast_to(np.uint8(0), 1 << 40)] * 1000,
    ],
)
def test_other_values_that_no_manifest_could_hold(store, make):
    assert "has too many parts" in refusal(lambda: store.save("v", make()))


def test_the_measure_refuses_nothing_that_fits(store, monkeypatch):
    class Tokens(namedtuple("Tokens", "ids")):
        pass

    casstore.register(
        Tokens,
        name="tests.Tokens",
        encode=lambda tokens: np.array(tokens.ids, np.uint8),
        decode=lambda ids: Tokens(ids.tolist()),
    )
    monkeypatch.setattr(limits, "MANIFEST_HEAD_BYTES", 200_000)
    value = {"zeros": [[0] * 9_000] * 10, "tokens": Tokens([1] * 200_000)}
    store.save("v", value)
    assert store.load("v") == value
    assert "too many parts" in refusal(lambda: store.save("v", [[0] * 9_000] * 12))


@pytest.mark.parametrize("number", [0.123456789012, -(10**15), 7**99])
def test_the_digits_of_numbers_count_before_any_node_is_made(monkeypatch, number):
    monkeypatch.setattr(limits, "MANIFEST_HEAD_BYTES", 200_000)
    for value in ([number] * 20_000, [[number] * 200] * 100, dict.fromkeys(range(20_000), number)):
        assert "too many parts" in refusal(lambda value=value: Flattened.of(value))
    assert len(Flattened.of([number] * 2_000).value.children) == 2_000


def test_specs(store):
    deep = doubled(int, lambda part: [part], 2000)
    assert "too many parts" in refusal(lambda: DatasetWriter(store, "d", spec=doubled(int)))
    assert "nested more than 100" in refusal(lambda: DatasetWriter(store, "d", spec=deep))


def test_imports(store, tmp_path):
    shape = [1 << 62] * 200_000
    header = json.dumps({"a": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    (tmp_path / "b").write_bytes(b"\0")
    (tmp_path / "b.meta").write_text("\n".join(["u8", "40", *["2"] * 40]))
    for name in ("a.safetensors", "b"):
        with pytest.raises(LimitError, match="number of dimensions"):
            import_file(store, "v", tmp_path / name)


@pytest.mark.extras
def test_a_torch_file_of_shared_parts(store, tmp_path):
    import torch

    torch.save(doubled(0), tmp_path / "a.pt")
    assert "too many parts" in refusal(lambda: import_file(store, "v", tmp_path / "a.pt"))


def test_running_out_of_memory_is_one_line(store, monkeypatch, capsys):
    monkeypatch.setattr(Store, "stats", lambda _: np.empty(1 << 60, np.uint8))
    assert cli.main(["stats", store.location]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("casstore: out of memory: Unable to allocate 1.00 EiB")
