"""What a state dict may hold, and planners, in one process with no process group."""

import dataclasses
import io
import pickle
import random as python_random
import sys
from argparse import Namespace
from collections import OrderedDict, namedtuple
from datetime import timedelta
from enum import Enum
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

from casstore import (
    AsyncStore,
    CasStoreError,
    CorruptError,
    LimitError,
    MismatchError,
    ReadOnlyError,
    Store,
    UnsupportedValueError,
    register,
)
from casstore._core import Flattened
from casstore._format.tree import Branch
from casstore._values import saving
from casstore.integrations._dcp import reading
from casstore.integrations.torch import StorageReader, StorageWriter
from tests.distributed.ranks import blank, fails_with, load, random, save
from tests.engine.test_torch_types import SPECIAL, assert_same_tensor
from tests.engine.test_types import BUILT_IN, assert_equal, forgetting_classes  # noqa: F401
from tests.helpers import assert_same, files_in, noise

Point = namedtuple("Point", "x y")
Phase = Enum("Phase", "WARM_UP DECAY")


class Ratio(Fraction):
    pass


@dataclasses.dataclass
class Progress:
    phase: Phase
    best: Point


def test_tensors_of_every_kind(any_store, small_chunks):
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex128, torch.int64]
    state = {str(dtype): random(70, 99, dtype=dtype) for dtype in dtypes}
    state |= {f"0-d {dtype}": random(dtype=dtype) for dtype in dtypes}
    state |= {"empty": random(3, 0), "strided": random(90, 80).T[::2], "tied": state["torch.int64"]}
    save({**state, "parameter": torch.nn.Parameter(random(40, 40))}, any_store)
    state["parameter"] = random(40, 40)
    assert_same(any_store.load("c"), state)
    assert_same(load(blank(state), any_store), state)


@pytest.mark.parametrize("temporary_bytes", [1, reading.TEMPORARY_BYTES])
def test_targets_that_cannot_take_the_bytes_as_they_are(store, monkeypatch, temporary_bytes):
    class Subclass(torch.Tensor):
        pass

    monkeypatch.setattr(reading, "TEMPORARY_BYTES", temporary_bytes)
    weight, tied = random(300, 200), torch.zeros(300, 200)
    targets = {
        "half": torch.zeros(300, 200, dtype=torch.float16),
        "transposed": torch.zeros(200, 300).T,
        "parameter": torch.nn.Parameter(torch.zeros(300, 200)),
        "subclass": torch.zeros(300, 200).as_subclass(Subclass),
        "tied": tied,
        "tied too": tied,
    }
    save(dict.fromkeys(targets, weight), store)
    load(dict(targets), store)
    for target in targets.values():
        assert torch.equal(target, weight.to(target.dtype))


def training(seed):
    torch.manual_seed(seed), np.random.seed(seed), python_random.seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.BatchNorm1d(9))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.1 + seed, betas=(0.8, 0.9 + seed / 100))
    schedulers = torch.optim.lr_scheduler
    steps = [schedulers.LinearLR(optimizer), schedulers.MultiStepLR(optimizer, [3, 5])]
    scheduler = schedulers.SequentialLR(optimizer, steps, [2])
    for _ in range(1 + 3 * seed):
        net(torch.randn(4, 9)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return {
        "model": net,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "plateau": schedulers.ReduceLROnPlateau(optimizer, patience=seed),
        "rng": {
            "torch": torch.get_rng_state(),
            "numpy": np.random.get_state(),
            "generator": np.random.default_rng(seed).bit_generator.state,
            "python": python_random.getstate(),
        },
    }


def test_real_training_state_comes_back_as_from_torchs_own_files(store, tmp_path):
    def plain(state):
        return {k: v if isinstance(v, dict) else v.state_dict() for k, v in state.items()}

    save(saved := training(1), store)
    dcp.save(saved, checkpoint_id=tmp_path / "files")
    dcp.load(from_files := training(0), checkpoint_id=tmp_path / "files")
    found = plain(load(training(0), store))
    assert_same(found, plain(from_files))
    for key in ("model", "rng", "plateau"):
        assert_same(found[key], plain(saved)[key])
    assert_same(found["optimizer"]["state"], plain(saved)["optimizer"]["state"])
    assert not any(b"data.pkl" in path.read_bytes() for path in files_in(store, "."))


def test_items_that_are_not_tensors(store):
    state = {
        "numbers": [2**100, float("nan"), -0.0, 1 + 2j, None, True, np.float32(2)],
        "sets": ({1, (2, 3)}, frozenset("a"), range(1, 9, 2), timedelta(days=1, microseconds=5)),
        "torch": (torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])),
        "bytes": (b"", noise(300), noise(100_000), bytearray(b"abc")),
        "arrays": (random(200, 200), OrderedDict({1: random(2), "1": np.arange(3)})),
        "options": Namespace(data=Path("/data"), sizes=[1, 2]),
        "numpy": np.arange(100_000),
    }
    save({**state, "stream": io.BytesIO(b"state")}, store)
    found = load(dict.fromkeys([*state, "stream"]), store)
    assert found.pop("stream").getvalue() == b"state"
    assert_same(found, state)


def test_records_and_enums_load_once_the_program_allows_their_classes(store):
    save({"progress": Progress(Phase.DECAY, Point(1, 2))}, store)
    assert store.load("c") == {"progress": {"phase": 2, "best": {"x": 1, "y": 2}}}
    with fails_with(UnsupportedValueError, "test_items.Phase. Allow that class"):
        load({"progress": None}, store)
    with torch.serialization.safe_globals([Phase, Point, Progress]):
        found = load({"progress": None}, store)["progress"]
        assert (found, type(found.best)) == (Progress(Phase.DECAY, Point(1, 2)), Point)
        save_node(store, Branch("record", {"z": 1}, f"{__name__}.Point"))
        with fails_with(MismatchError, "Point has not the fields ['z']"):
            load({"item": None}, store)


def test_an_allowed_class_from_the_main_script_of_a_spawned_rank(store, monkeypatch):
    cls = namedtuple("Position", "epoch batch", module="__mp_main__")
    monkeypatch.setitem(sys.modules, "__mp_main__", Namespace(Position=cls))
    with torch.serialization.safe_globals([cls]):
        save({"item": cls(1, 2)}, store)
        assert type(load({"item": None}, store)["item"]) is cls


def test_items_are_written_as_in_any_other_value(store):
    options = Namespace(out=Path("/a"), seen={4}, phase=Phase.DECAY)
    save(state := {"item": (options, torch.half, *BUILT_IN)}, store)
    store.save("plain", state)
    written = [Flattened(None, store._repository.find(name).value) for name in ("c", "plain")]
    assert written[0].meta_json() == written[1].meta_json()


def old_record(name, node):
    return ["record", [node], ["value"], name]


OLD_SET = old_record("builtins.set", ["list", [4]])
OLD_PATH = old_record("pathlib.PosixPath", "/a")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (OLD_SET, {4}),
        (OLD_PATH, Path("/a")),
        (old_record("builtins.frozenset", ["list", ["a"]]), frozenset("a")),
        (old_record("builtins.bytearray", ["bytes", "YWJj"]), bytearray(b"abc")),
        (old_record("builtins.complex", ["list", [1.0, 2.0]]), 1 + 2j),
        (old_record("builtins.range", ["list", [1, 9, 2]]), range(1, 9, 2)),
        (old_record("datetime.timedelta", ["list", [1, 2, 3]]), timedelta(1, 2, 3)),
        (old_record("io.BytesIO", ["bytes", "YWJj"]), io.BytesIO(b"abc")),
        (old_record("torch.device", "cuda:1"), torch.device("cuda:1")),
        (old_record("torch.dtype", "float16"), torch.half),
        (old_record(f"{__name__}.Phase", 2), Phase.DECAY),
        (
            old_record("argparse.Namespace", ["dict", [OLD_PATH, OLD_SET], ["out", "seen"], None]),
            Namespace(out=Path("/a"), seen={4}),
        ),
        (old_record("argparse.Namespace", ["dict", [1], ["value"], None]), Namespace(value=1)),
        (old_record("argparse.Namespace", ["dict", [], [], None]), Namespace()),
    ],
    ids=lambda argument: type(argument).__name__,
)
def test_items_that_0_1_and_0_2_wrote_as_records_still_load(store, stored, expected):
    save_node(store, Flattened.from_meta_json(stored).meta)
    with torch.serialization.safe_globals([Phase]):
        results = [load({"item": None}, store)["item"]]
    register(Phase)
    results.append(store.load("c")["item"])
    for result in results:
        assert type(result) is type(expected)
        if isinstance(expected, io.BytesIO):
            assert result.getvalue() == expected.getvalue()
        else:
            assert result == expected


def test_registered_classes_need_no_leave_from_torch(store):
    state = {"progress": Progress(Phase.DECAY, Point(1, 2)), "ratio": Ratio(3, 4)}
    register(Ratio, encode=Ratio.as_integer_ratio, decode=lambda parts: Ratio(*parts))
    for cls in (Progress, Phase, Point):
        register(cls)
    save(state, store)
    found = load(dict.fromkeys(state), store)
    assert found == state and (type(found["progress"].best), type(found["ratio"])) == (Point, Ratio)
    save_node(store, Branch("object", {"value": 1}, "some.Class"))
    with fails_with(UnsupportedValueError, "it holds a some.Class"):
        load({"item": None}, store)


def test_the_types_of_any_value(store):
    save(state := {"item": tuple(BUILT_IN), "text": np.array(["a", "bc"])}, store)
    assert_equal(store.load("c"), state)
    assert_equal(load(dict.fromkeys(state), store), state)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["coo", "csr", "per tensor", "per channel", "int8", "float8"])
def test_tensors_that_are_not_dense(store, small_chunks, kind):
    tensor = SPECIAL[kind](1)
    store.save("saved", {"t": tensor})
    save({"t": tensor}, store)
    assert_same_tensor(store.load("c")["t"], tensor)
    for name in ("c", "saved"):
        load({"t": (target := SPECIAL[kind](2))}, store, name)
        assert_same_tensor(target, tensor)
    dcp.save({"t": SPECIAL[kind](3)}, storage_writer=StorageWriter(store, "next", base="c"))
    assert_same_tensor(store.load("next")["t"], SPECIAL[kind](3))


class Halves(torch.Tensor):
    """Stands for a DTensor whose ranks each hold some rows."""

    def __new__(cls, *parts):
        return torch.empty(64 * len(parts), 64).as_subclass(cls)

    def __init__(self, *parts):
        self.parts = {(64 * at, 0): part for at, part in enumerate(parts)}

    def __create_write_items__(self, key, _):
        for chunk, part in zip(self.__create_chunk_list__(), self.parts.values(), strict=True):
            data = TensorWriteData(chunk, TensorProperties.create_from_tensor(part), self.shape)
            yield WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, None, data)

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size(at), p.shape) for at, p in self.parts.items()]

    def __get_tensor_shard__(self, index):
        return self.parts[tuple(index.offset)]


def test_shards_of_a_tensor_subclass(store):
    parts = [SPECIAL["int8"](seed) for seed in range(4)]
    save({"t": Halves(*parts[:2])}, store)
    load({"t": Halves(*parts[2:])}, store)
    for seed, found in enumerate(parts[2:]):
        assert_same_tensor(found, SPECIAL["int8"](seed))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        ({"in": [1, Fraction()]}, UnsupportedValueError, "cannot save item.in[1]: fractions."),
        (({Fraction(): 0},), UnsupportedValueError, "cannot save item[0]['keys']"),
        (torch.empty(2, device="meta"), UnsupportedValueError, "meta device"),
        (nested(100), LimitError, "nesting"),
    ],
)
def test_what_cannot_be_kept_is_refused(store, value, error, text):
    store.save("c", "old")
    with fails_with(error, text):
        save({"item": value}, store)
    assert store.load("c") == "old"


@pytest.mark.parametrize(
    ("state", "flatten_state_dict"),
    [
        ({"a": {"b.c": random(2), "d": [random(3), {}, {"e": 1}]}, "f": [[1], 2]}, True),
        ({"list that looks plain without its empty dict": [1, {}]}, True),
        ({"a": {1: random(2)}, "b": random(3)}, False),
        ({}, True),
    ],
)
def test_the_metadata_comes_back(store, state, flatten_state_dict):
    saved = save(state, store, planner=dcp.DefaultSavePlanner(flatten_state_dict))
    found = StorageReader(store, "c").read_metadata()
    assert found.state_dict_metadata == saved.state_dict_metadata
    assert found.planner_data == saved.planner_data
    assert found.storage_meta.save_id == store.info("c").version


def test_a_state_dict_can_be_rebuilt_from_the_checkpoint_alone(store):
    save(state := {"model": {"w": random(200, 200)}, "groups": [{"lr": 0.1}]}, store)
    assert_same(_load_state_dict_from_keys(storage_reader=StorageReader(store, "c")), state)
    assert_same(store.load("c"), state)


def test_small_tensors_past_the_manifests_budget_become_chunks(store, monkeypatch):
    monkeypatch.setattr(saving, "_INLINE_BUDGET", 5000)
    save(state := {str(i): random(1000, seed=i) for i in range(4)}, store)
    assert len(files_in(store, "chunks")) == 3
    assert_same(load(blank(state), store), state)


class Casting(dcp.DefaultSavePlanner):
    def __init__(self, to_bytes):
        super().__init__()
        self._to_bytes = to_bytes

    def transform_object(self, item, value):
        return value.bfloat16() if item.tensor_data else io.BytesIO(self._to_bytes(value))


def test_planners_that_transform_and_lend_one_buffer(store):
    class Lending(dcp.DefaultLoadPlanner):
        buffer = torch.zeros(300, 200)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor)

    def doubled(value):
        torch.save(2 * value, stream := io.BytesIO())
        return stream.getvalue()

    weights = {"a": random(300, 200), "b": random(300, 200, seed=1)}
    save({**weights, "step": 4}, store, planner=Casting(doubled))
    assert store.info("c").tensors["a"].dtype == "bfloat16"
    found = load({**blank(weights), "step": 0}, store, planner=Lending())
    assert_same(found, {**{key: w.bfloat16().float() for key, w in weights.items()}, "step": 8})


def test_a_planner_that_only_casts_keeps_items_that_weights_only_would_refuse(store):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value.half() if item.tensor_data else super().transform_object(item, value)

    save({"w": random(3), "rng": (rng := np.random.get_state())}, store, planner=Halving())
    assert_same(store.load("c"), {"w": random(3).half(), "rng": rng})


def test_planners_that_would_lose_something_are_refused(store):
    class Reshaping(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value[:1]

    class Annotating(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.note = "kept by pickle"
            return plans, metadata

    class Forgetful(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            return dcp.LoadPlan(plan.items)

    with fails_with(MismatchError, "has the shape [1], but [3] was planned"):
        save({"w": random(3)}, store, planner=Reshaping())
    with fails_with(UnsupportedValueError, "attribute 'note' would be lost"):
        save({"w": random(3)}, store, planner=Annotating())
    save({"w": random(3)}, store)
    with fails_with(CasStoreError, "must keep each plan's storage_data"):
        load({"w": random(3)}, store, planner=Forgetful())


class Touching:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return open, (str(self._path), "w")


def save_node(store, node):
    flattened = Flattened.of({"item": None})
    flattened.value.children["item"] = node
    store._repository.write("c", lambda each: saving.save("c", flattened, True, None, each))


def test_no_code_in_a_store_or_in_a_planners_bytes_is_run(store, tmp_path):
    torch.save(Touching(proof := tmp_path / "ran"), stream := io.BytesIO())
    for payload in (stream.getvalue(), pickle.dumps(Touching(proof), 2), b"", b"junk"):
        store.save("c", {"item": payload})
        assert load({"item": 0}, store) == {"item": payload}
        with fails_with(UnsupportedValueError, "stores no pickle"):
            save({"item": 0}, store, planner=Casting(lambda _, payload=payload: payload))
    save_node(store, Branch("record", {"value": str(proof)}, "os.mkdir"))
    with fails_with(UnsupportedValueError, "it holds a os.mkdir"):
        load({"item": 0}, store)
    assert not proof.exists()


def test_malformed_records_are_damage(store):
    save_node(store, Branch("record", {"value": "load"}, "torch.dtype"))
    with fails_with(CorruptError, "cannot load item: a stored torch.dtype is malformed"):
        load({"item": 0}, store)
    save_node(store, Branch("record", {"shape": 3}, "casstore.Sharded"))
    with pytest.raises(CorruptError, match="shards of 'item' do not make up a tensor"):
        StorageReader(store, "c").read_metadata()


def test_values_that_store_save_wrote(store):
    store.save("training", state := training(1)["rng"] | {"array": np.arange(3), "in": {0: [1]}})
    target = training(0)["rng"] | {"array": np.zeros(3), "in": {"0": None}}
    assert_same(load(target, store, "training"), state | {"in": {"0": [1]}})
    store.save("imported", {"w": random(200, 200).numpy()})
    assert_same(load({"w": torch.zeros(200, 200)}, store, "imported"), {"w": random(200, 200)})


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "there is no value named 'c'"),
        ([1], "'c' is not a state dict"),
        ({"a.b": 1, "a": {"b": 2}}, "has the same DCP key, 'a.b', as another item"),
    ],
)
def test_what_is_no_checkpoint_is_named(store, value, text):
    if value is not None:
        store.save("c", value)
    with fails_with(AssertionError, text):  # DCP keeps only the message of this error
        load({"a": 0}, store)


def test_checkpoint_ids_are_names(store):
    writer, reader = StorageWriter(AsyncStore(store.location), "a"), StorageReader(store, "a")
    dcp.save({"step": 1}, storage_writer=writer, use_collectives=False)
    dcp.async_save({"step": 2}, storage_writer=writer, checkpoint_id=Path("run/b")).result()
    assert (store.names(), writer.checkpoint_id) == (["a", "run/b"], "run/b")
    for name, step in ((None, 1), ("run/b", 2), (None, 2)):
        dcp.load(state := {"step": 0}, storage_reader=reader, checkpoint_id=name)
        assert state == {"step": step}
    assert [StorageWriter.validate_checkpoint_id(each) for each in ("a", "", 3)] == [1, 0, 0]


def test_bad_arguments(store):
    with pytest.raises(TypeError, match="expected a Store"):
        StorageReader(store.location, "c")
    with pytest.raises(ValueError, match="a name cannot be empty"):
        StorageWriter(store, "")
    with pytest.raises(ReadOnlyError):
        StorageWriter(Store(store.location, read_only=True), "c")


def test_none_stays_none_once_jax_is_imported(store):
    import jax

    assert jax.tree.leaves(None) == []
    save({"betas": (None, 1), "fused": None}, store, "v")
    assert store.load("v") == {"betas": (None, 1), "fused": None}
