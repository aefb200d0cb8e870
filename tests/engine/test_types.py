"""The built-in types, registered classes, and what a record holds beyond its fields."""

import dataclasses
import enum
import io
import threading
import warnings
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from uuid import UUID
from zoneinfo import ZoneInfo

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

from casstore import CorruptError, MismatchError, Store, UnsupportedValueError, register
from casstore._core import Flattened
from casstore._format.tree import Branch
from casstore._values import registry, saving
from casstore.cache import Cache
from casstore.datasets import Dataset, save_dataset
from tests.helpers import assert_same, files_in, noise, weights
from tests.strategies import objects

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STRUCT = np.dtype([("a", "u1"), ("b", ">f8", (2,)), (("title", "c"), [("é", "U2")])], align=True)
BUILT_IN = [
    *(Path("/data/é"), PurePosixPath("a"), PureWindowsPath("C:/a"), {1, "a", (2, None)}, set()),
    *(frozenset({frozenset({1})}), range(9, 1, -2), slice(None, 2), complex(-0.0, float("inf"))),
    *(bytearray(b"ab"), deque([1, [2]], 5), deque(), Decimal("-1.10"), UUID(int=7)),
    *(defaultdict(list, a=[1]), defaultdict(int, {1.5: 2}), defaultdict(None, value=1)),
    *(date(1, 2, 3), time(1, 2, 3, 4, UTC), datetime(2020, 1, 2), timedelta(-1, 2, 3)),
    datetime(2021, 11, 7, 1, 30, tzinfo=ZoneInfo("America/New_York"), fold=1),
    datetime(2020, 1, 2, tzinfo=timezone(timedelta(hours=-3, microseconds=1), "Mine")),
    *(Namespace(), Namespace(value=1), Namespace(_name_="a", _spec_=[1], out=Path("."))),
    {1.5: 0, "1.5": 1, True: 2, None: 3, b"k": 4, (1, ("a",)): 5, Path("p"): 6, np.int8(9): 7},
    *(OrderedDict({0.5: 1}), Counter({("a", "b"): 2})),
    *(np.dtype(">i2"), np.dtype("O"), np.dtype(ml_dtypes.bfloat16), STRUCT, np.float32),
    *(np.datetime64("2020-01-02T03"), np.timedelta64(5, "ms"), np.ones(1, STRUCT)[0]),
]
SPECIAL_ARRAYS = [
    np.array([["cat", ""], ["é😀", "b"]]).T,
    np.array([b"a", b"bc"] * 40_000)[::-1],
    np.array("text"),
    np.zeros((0, 2), "U3"),
    np.array(["2020-01-02", "NaT"], ">M8[s]"),
    np.arange(3).astype("m8[25ms]"),
    np.ones(3, STRUCT),
    np.ones(3, [("a", "i1"), ("b", "f4")])[["b", "a"]],
    np.ones(2, [("w", ml_dtypes.bfloat16)]),
    np.rec.fromarrays([[1, 2], ["a", "b"]], names="n,s"),
    np.array([["a", None]], np.dtypes.StringDType(na_object=None)),
]


def assert_equal(found, expected):
    """As `assert_same`, but also for types whose `==` ignores some differences."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_equal(list(found.items()), list(expected.items()))
        assert getattr(found, "default_factory", 0) is getattr(expected, "default_factory", 0)
    elif isinstance(expected, list | tuple | deque):
        assert getattr(found, "maxlen", 0) == getattr(expected, "maxlen", 0)
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, set | frozenset):
        assert {(type(each), each) for each in found} == {(type(each), each) for each in expected}
    elif isinstance(expected, np.ndarray | np.void):
        assert (repr(found.dtype), found.shape) == (repr(expected.dtype), expected.shape)
        if expected.dtype.names:
            assert_equal(*([each[name] for name in each.dtype.names] for each in (found, expected)))
        elif expected.dtype.kind == "T":
            assert found.tolist() == expected.tolist()
        else:
            assert_same(found, expected)
    else:
        assert repr(found) == repr(expected)


@pytest.fixture(autouse=True)
def forgetting_classes(monkeypatch):
    monkeypatch.setattr(registry, "_by_type", {})
    monkeypatch.setattr(registry, "_by_name", {})


def save_node(store, node):
    store._repository.write("v", lambda each: saving.save("v", Flattened(node), True, None, each))


def test_built_in_types_come_back_from_every_kind_of_storage(store):
    value = [*BUILT_IN, *SPECIAL_ARRAYS, bytearray(noise(999))]
    assert_equal(store.save("v", value, meta=BUILT_IN).meta, BUILT_IN)
    assert_equal(store.info("v").meta, BUILT_IN)
    for options in ({}, {"mmap": True}, {"like": value}, {"tied": True}):
        assert_equal(store.load("v", **options), value)
    Cache(store, "cache").put("key", value)
    assert_equal(Cache(store, "cache").get("key"), value)
    save_dataset(store, "data", [{"all": tuple(value)}] * 2)
    assert_equal(Dataset(store, "data")[1], {"all": tuple(value)})
    store.save("stream", io.BytesIO(b"abc"))
    assert store.load("stream").read() == b"abc"


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"), durable=False)


@settings(max_examples=30)
@given(objects)
def test_any_object_comes_back_as_it_was(shared_store, value):
    shared_store.save("v", value)
    assert_equal(shared_store.load("v"), value)


def test_keys_that_are_not_equal_to_themselves_and_metadata(store):
    state = OrderedDict([(float("nan"), 1), (float("nan"), 2), ("nan", 3)])
    state._metadata = {"version": 2}
    store.save("v", state)
    assert_equal(found := store.load("v"), state)
    assert found._metadata == {"version": 2}


@pytest.mark.extras
def test_arrays_of_text_and_times_take_slices_and_templates(store, small_chunks):
    names = np.array([f"n{i}" for i in range(3000)]).reshape(100, 30)
    store.save("v", {"names": names, "w": weights(3)})
    for index in (np.s_[5:9], np.s_[..., 3], np.s_[7, 2, ...], np.s_[None, ::-9, 1:]):
        assert_same(store.load_slice("v", "names", index), names[index])
    with pytest.raises(IndexError):
        store.load_slice("v", "names", np.s_[0, 0, 0])
    assert_same(store.load("v", keys=["names"], framework="torch"), {"names": names})
    into = {"names": np.zeros((2, 30), "U5")}
    store.load("v", keys=["names"], slices={"names": np.s_[:2]}, into=into)
    assert_same(into["names"], names[:2])
    with pytest.raises(MismatchError, match=r"is <U2\[100, 30\], but <U5\[100, 30\] is stored"):
        store.load("v", keys=["names"], into={"names": np.zeros((100, 30), "U2")})


@pytest.mark.extras
def test_arrays_in_containers_are_reached_by_keys_and_templates(store):
    def state(seed, order=1):
        by_rate = dict([(0.1, weights(3, seed)), (0.2, weights(3, seed + 1))][::order])
        moments = defaultdict(dict, m=weights(2, seed))
        return {"args": Namespace(w=weights(4, seed)), "by rate": by_rate, "moments": moments}

    store.save("v", state(0))
    found = store.load("v", into=(into := state(5, order=-1)))
    assert_same([into["by rate"][0.2], into["args"].w], [weights(3, 1), weights(4)])
    assert_equal(found["moments"], state(0)["moments"])
    assert found["by rate"][0.1] is into["by rate"][0.1]
    assert_same(store.load_slice("v", ("args", "w"), np.s_[1:]), weights(4)[1:])
    assert str(store.load("v", framework="torch")["args"].w.dtype) == "torch.float32"


def test_a_template_of_a_new_type_still_stands_for_plain_data(store):
    store.save("v", value := {"w": weights(2), "seen": [1], "by": {"a": weights(3)}, "n": {}})
    template = {"seen": {2}, "by": defaultdict(list, b=weights(1)), "n": defaultdict(lambda: 0)}
    assert_same(store.load("v", like={"w": weights(2, 1), **template}), value)


def test_objects_are_leaves_of_a_batch(store):
    def element(n):
        special = {"names": np.array(["a" * n, "b"]), "day": np.datetime64(n, "D")}
        return {**special, "tags": set(range(n)), "args": Namespace(w=weights(n), n=n)}

    save_dataset(store, "d", map(element, (1, 2)), spec=object)
    (batch,) = Dataset(store, "d").batches(2, framework="numpy")
    assert_same(batch["names"], np.array([["a", "b"], ["aa", "b"]]))
    assert_same(batch["day"], np.array([1, 2], "M8[D]"))
    assert batch["tags"] == [{0}, {0, 1}]
    assert_same(vars(batch["args"][1]), {"w": weights(2), "n": 2})


def test_a_writer_sets_an_object_only_whole(store):
    store.save("v", {"seen": {1}})
    with store.writer("v", source="v") as writer:
        with pytest.raises(MismatchError, match="not a container"):
            writer["seen", "other"] = 1
        with pytest.raises(MismatchError, match="not a container"):
            del writer["seen", "value"]
        writer[()] = Path("a")
    with store.reader("v") as reader:
        assert [reader[key] for key in reader] == [Path("a")]


Phase = enum.Enum("Phase", "WARM_UP DECAY")
Access = enum.Flag("Access", "READ WRITE")
Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    phase: Phase
    corner: Point
    doubled: int = 1

    def __post_init__(self):
        object.__setattr__(self, "doubled", self.doubled * 2)


def test_enums_and_records_are_plain_data_until_registered_or_in_a_template(store):
    value = [Config(Phase.DECAY, Point(1, 2), 4), {Point(3, 4): [~Access(0), Access(0)]}]
    store.save("v", value)
    plain = [{"phase": 2, "corner": {"x": 1, "y": 2}, "doubled": 8}, {(3, 4): [3, 0]}]
    assert_equal(store.load("v"), plain)
    template = [Config(Phase.WARM_UP, Point(0, 0)), {Point(3, 4): [Access.READ]}]
    assert_equal(store.load("v", like=template), value)
    assert [register(cls) for cls in (Phase, Access, Point, Config)][-1] is Config
    assert_equal(store.load("v"), value)
    assert store.load("v", keys=[(0, "doubled")]) == {0: {"doubled": 8}}


def test_an_enum_goes_by_name_and_its_value_need_not_be_data(store):
    store.save("v", [Phase.DECAY, enum.Enum("Loss", {"L1": object()}).L1])
    assert store.load("v") == [2, "L1"]
    renumbered = enum.Enum("Phase", "START WARM_UP DECAY")
    assert store.load("v", like=[renumbered.START, None])[0] is renumbered.DECAY
    with pytest.raises(MismatchError, match="has no member 'DECAY'"):
        store.load("v", like=[enum.Enum("Phase", "WARM_UP STEADY").WARM_UP, None])


def test_keys_that_would_fall_together_are_an_error(store):
    store.save("v", {Phase.WARM_UP: "a", 1: "b"})
    with pytest.raises(UnsupportedValueError, match="would be equal as plain data"):
        store.load("v")
    register(Phase)
    assert store.load("v") == {Phase.WARM_UP: "a", 1: "b"}


def test_a_registered_record_whose_fields_have_changed(store):
    register(dataclasses.make_dataclass("Old", ["a"]), name="config")
    store.save("v", registry.codec_named("config").cls(1))
    register(new := dataclasses.make_dataclass("Old", ["a", ("b", int, 5)]), name="config")
    with pytest.warns(RuntimeWarning, match=r"lacks \['b'\], so gets the defaults"):
        assert store.load("v") == new(1, 5)
    register(dataclasses.make_dataclass("Old", ["a", "b"]), name="config")
    with pytest.raises(MismatchError, match=r"has not the fields \['a'\] but \['a', 'b'\]"):
        store.load("v")


def register_masked():
    register(
        np.ma.MaskedArray,
        name="masked",
        encode=lambda array: {"data": array.data, "mask": array.mask},
        decode=lambda parts: np.ma.MaskedArray(**parts),
    )


@pytest.mark.extras
def test_a_class_with_functions(store):
    register(Fraction, encode=str, decode=Fraction)
    register_masked()
    value = {"rate": Fraction(1, 3), "array": np.ma.MaskedArray([1, 2], [0, 1])}
    store.save("v", value, meta={Fraction(1, 2): 0})
    save_dataset(store, "d", [value])
    # `decode` receives what `encode` returned, regardless of `framework=`.
    assert repr(store.load("v", framework="torch")) == repr(value)
    (batch,) = Dataset(store, "d").batches(1, framework="torch")
    assert repr(batch) == repr({key: [each] for key, each in value.items()})
    assert repr(store.load("v", like=value)) == repr(value)
    assert store.info("v").meta == {Fraction(1, 2): 0}
    assert store.load_slice("v", ("array", "mask"), np.s_[1:]).tolist() == [True]
    registry._by_name.clear()
    with pytest.warns(RuntimeWarning, match="fractions.Fraction comes back as plain data"):
        assert store.load("v", keys=["rate"]) == {"rate": "1/3"}


def test_an_error_of_a_decoder_is_its_own_and_no_damage(store):
    register(Fraction, encode=str, decode=int)
    store.save("v", Fraction(1, 3))
    save_dataset(store, "d", [[Fraction(1, 3)]])
    for load in (lambda: store.load("v"), lambda: Dataset(store, "d")[0]):
        with pytest.raises(ValueError, match="invalid literal") as caught:
            load()
        assert type(caught.value) is ValueError


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (Point(1, 2), {}, TypeError, "takes a class"),
        (Fraction, {}, TypeError, "give encode= and decode="),
        (Fraction, {"encode": str}, TypeError, "give both"),
        (Point, {"name": ""}, TypeError, "not empty"),
        (dict, {"encode": str, "decode": str}, ValueError, "built in"),
        (np.ndarray, {"encode": str, "decode": str}, ValueError, "built in"),
        (set, {"encode": str, "decode": str}, ValueError, "built in"),
        (Point, {"name": "torch.dtype"}, ValueError, "belongs to a built-in type"),
        (Point, {"name": "taken"}, ValueError, "is registered for .*Phase"),
    ],
)
def test_bad_registrations(cls, options, error, message):
    register(Phase, name="taken")
    with pytest.raises(error, match=message):
        register(cls, **options)


def test_a_stored_name_runs_nothing(store, tmp_path):
    save_node(store, Branch("object", {"value": str(tmp_path / "ran")}, "os.mkdir"))
    with pytest.warns(RuntimeWarning, match="os.mkdir comes back as plain data"):
        assert store.load("v") == str(tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["builtins.bytearray", "datetime.datetime", "numpy.ndarray", "numpy.dtype", "uuid.UUID"]
)
def test_a_malformed_object_is_damage(store, name):
    save_node(store, Branch("object", {"value": 1 << 40}, name))
    with pytest.raises(CorruptError, match=f"{name} is malformed"):
        store.load("v")


def test_a_refusal_lists_every_bad_leaf_up_to_a_screenful(store):
    class Zone(tzinfo):
        pass

    with pytest.raises(UnsupportedValueError) as caught:
        store.save("v", {"a": [print], "t": time(tzinfo=Zone())}, meta={"b": Fraction()})
    first, *listed, last = str(caught.value).splitlines()
    assert first == "cannot save 3 parts:" and "casstore.register" in last
    places = [line.split(":")[0].strip() for line in listed]
    assert places == ["value['a'][0]", "value['t']['zone']", "meta['b']"]
    with pytest.raises(UnsupportedValueError, match=r"value\[19\]: object .*\n  and 80 more\n"):
        store.save("v", [object()] * 100)
    assert store.names() == []


@dataclasses.dataclass
class Trainer:
    step: int = 0

    def __post_init__(self):
        self.ema, self.history, self.lock = np.zeros(2), np.zeros(0), threading.Lock()
        self.optimizer = None

    @cached_property
    def next_step(self):
        return self.step + 1


def test_attributes_beyond_the_fields_are_saved(store):
    state, template = Trainer(5), Trainer()
    state.ema += 1
    state.history, state.best, state.optimizer = weights(3), weights(2), {"m": weights(1)}
    store.save("v", state)
    expected = {name: value for name, value in vars(state).items() if name != "lock"}
    assert_same(store.load("v"), expected)
    assert template.next_step == 1
    found = store.load("v", like=template)
    assert vars(found).pop("lock") is template.lock
    assert_same(vars(found), expected)
    assert found.next_step == 6 and not template.ema.any()
    template.history = np.zeros(3, "f4")
    store.load("v", into=template)
    assert_same([template.ema, template.history], [state.ema, state.history])
    with pytest.raises(MismatchError, match=r"like\['ema'\] is missing"):
        store.load("v", like=dataclasses.make_dataclass("Other", ["step"])(0))


def test_attributes_that_nothing_will_bring_back_are_named(store):
    state = Trainer()
    state.log, state.owner, state.optimizer = [weights(99_999), print], {"of": state}, print
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store.save("v", state)
        assert store.load("v", like=Trainer()).optimizer is None
        register(Trainer)
        store.save("v", Trainer())
    names = [str(each.message).split("'")[1] for each in caught]
    assert names == ["log", "owner", "optimizer", "lock"]
    assert files_in(store, "chunks") == []


def test_scalars_in_meta(store):
    assert_same(store.save("v", 0, meta=[np.array(0.5)]).meta, [np.array(0.5)])
