"""`keys=`, `slices=`, `load_slice` and `into=`."""

import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from casstore import CorruptError, MismatchError, NotFoundError, Store
from tests.helpers import assert_same, files_in, flip, weights


def checkpoint():
    layers = [{"w": weights(30_000, i).reshape(100, 300), "b": weights(9, i)} for i in range(3)]
    return {"layers": layers, "head": weights(20_000, 9), "step": 7}


def zeroed():
    value = checkpoint()
    for array in (value["head"], *(a for layer in value["layers"] for a in layer.values())):
        array[...] = 0
    return value


@pytest.fixture
def saved(store):
    store.save("v", checkpoint())
    return store


def test_keys_select_subtrees(saved):
    value = checkpoint()
    assert_same(saved.load("v", keys=["step", "layers"]), {"layers": value["layers"], "step": 7})
    expected = {"layers": {2: {"b": value["layers"][2]["b"]}}}
    assert_same(saved.load("v", keys=[("layers", 2, "b")]), expected)
    assert_same(saved.load("v", keys=[(), "step"]), value)
    assert saved.load("v", keys=[]) == {}


def test_keys_that_are_left_out_are_not_read(saved):
    for path in files_in(saved, "chunks"):
        path.unlink()
    assert saved.load("v", keys=["step"]) == {"step": 7}


def test_slices_apply_beside_whole_arrays(saved):
    expected = checkpoint()
    expected["head"], expected["layers"][1]["w"] = (
        expected["head"][5:9],
        expected["layers"][1]["w"][3],
    )
    assert_same(saved.load("v", slices={"head": np.s_[5:9], ("layers", 1, "w"): 3}), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keys": ["nope"]}, NotFoundError, "no key 'nope'"),
        ({"keys": [("step", 0)]}, NotFoundError, r"no key.*value\['step'\] is not a container"),
        ({"keys": [("layers", 9)]}, NotFoundError, r"value\['layers'\] has the keys 0, 1, 2$"),
        ({"keys": "head"}, TypeError, "list of keys"),
        ({"keys": [1.5]}, TypeError, "a key is"),
        ({"slices": np.s_[:2]}, TypeError, "dict of keys to indexes, not slice"),
        ({"slices": {"layers": 0}}, TypeError, "not an array"),
        ({"slices": {"head": [1, 2]}}, TypeError, "not list"),
        ({"slices": {"head": True}}, TypeError, "not bool"),
        ({"slices": {"head": 20_000}}, IndexError, r"\['head'\] of 'v', which is.*out of bounds"),
        ({"slices": {"head": (0, 0)}}, IndexError, "2 indexes"),
        ({"slices": {"head": np.s_[::0]}}, ValueError, "zero"),
        ({"slices": {"head": 0}, "keys": ["step"]}, ValueError, "leaves it out"),
        ({"framework": "tensorflow"}, ValueError, "framework must be"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"into": {}, "like": {}}, ValueError, "not both"),
        ({"into": object()}, TypeError, "state_dict"),
    ],
)
def test_bad_selections(saved, options, error, message):
    with pytest.raises(error, match=message):
        saved.load("v", **options)


@settings(max_examples=400)
@given(data=st.data(), dtype=st.sampled_from(["u1", "f4", "c16"]), chunk=st.sampled_from([16, 208]))
def test_a_slice_equals_numpys_and_needs_only_the_chunks_it_touches(
    tmp_path_factory, data, dtype, chunk
):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    positions = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    array = positions.astype(dtype)
    store = Store(tmp_path_factory.getbasetemp() / "slices", durable=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("casstore._core.Transaction.CHUNK_BYTES", chunk)
        patch.setattr("casstore._core.Flattened.INLINE_BYTES", 0)
        patch.setattr("casstore._values.saving._TINY_BYTES", 8)
        store.save("v", array)
        opened, real = set(), store._repository.chunks.open
        patch.setattr(
            store._repository.chunks, "open", lambda d, *a, **k: opened.add(d) or real(d, *a, **k)
        )
        assert_same(store.load_slice("v", (), index), np.asarray(array[index]))
    touched = {int(at) * array.itemsize // chunk * chunk for at in np.ravel(positions[index])}
    assert opened <= {blake3(array.tobytes()[at : at + chunk]).hexdigest() for at in touched}


def test_a_slice_is_checked(any_store):
    any_store.save("v", weights(100_000))
    flip(files_in(any_store, "chunks")[0], 20)
    with pytest.raises(CorruptError):
        any_store.load_slice("v", (), np.s_[:10])


def test_into_fills_arrays_in_place_and_returns_the_whole_value(saved):
    into = zeroed()
    del into["step"]
    found = saved.load("v", into=into)
    assert_same(found, checkpoint())
    assert found["head"] is into["head"]
    assert found["layers"][1]["b"] is into["layers"][1]["b"]


def test_into_with_keys_and_slices(saved):
    into = zeroed() | {"head": np.zeros(4, "f4")}
    saved.load("v", into=into, keys=["head"], slices={"head": np.s_[2:6]})
    assert_same(into, zeroed() | {"head": checkpoint()["head"][2:6]})


def test_into_any_layout(store):
    array = weights(30_000).reshape(100, 300)
    store.save("v", array)
    wide = np.ones((100, 600), "f4")
    for into in (np.zeros((300, 100), "f4").T, np.zeros((100, 300), ">f4"), wide[:, ::2]):
        assert store.load("v", into=into) is into
        np.testing.assert_array_equal(into, array)
    assert (wide[:, 1::2] == 1).all()


def test_into_arrays_that_share_memory(store, small_chunks):
    first, second = weights(50_000), weights(50_000, 1)
    store.save("v", [first, first, second])
    shared = np.zeros(75_000, "f4")
    store.load("v", into=[shared[:50_000], shared[:50_000], shared[25_000:]])
    assert_same(shared, np.concatenate([first[:25_000], second]))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda into: into.update(head=np.zeros(5, "f4")), r"\['head'\] is float32\[5\], but"),
        (lambda into: into.update(head=np.zeros(20_000)), r"\['head'\] is float64"),
        (lambda into: into.update(head=None), r"\['head'\] has no array"),
        (lambda into: into.update(head=read_only(into["head"])), r"\['head'\].*read-only"),
        (
            lambda into: into.update(step=np.zeros(())),
            r"'v': into\['step'\] is an array, but .* int",
        ),
        (lambda into: into.update(extra=np.zeros(1)), r"\['extra'\] is not in the stored"),
        (lambda into: into.pop("head"), r"\['head'\] is missing.*keys="),
        (lambda into: into["layers"].pop(), r"\['layers'\]\[2\] is missing"),
    ],
)
def test_a_mismatch_raises_before_anything_is_written(saved, change, message):
    change(into := zeroed())
    with pytest.raises(MismatchError, match=message):
        saved.load("v", into=into)
    assert not any(array.any() for layer in into["layers"] for array in layer.values())


def test_load_many(saved):
    saved.save("other", [1, weights(5)])
    found = saved.load_many(["other", "v", "v"])
    assert_same(found, [[1, weights(5)], checkpoint(), checkpoint()])
    assert found[1]["head"] is not found[2]["head"]
    assert saved.load_many([]) == []
    with pytest.raises(NotFoundError, match="'nope'"):
        saved.load_many(["v", "nope"])
    with pytest.raises(TypeError, match="not one str"):
        saved.load_many("v")
