"""`load(tied=True)`."""

import numpy as np
import pytest
import torch

from casstore import UnsupportedValueError
from casstore._core import Flattened
from casstore._values import saving
from tests.helpers import assert_same, weights


def sharing(arrays):
    arrays = [np.asarray(each.detach()) if torch.is_tensor(each) else each for each in arrays]
    return [[bool(np.shares_memory(one, other)) for other in arrays] for one in arrays]


@pytest.mark.parametrize("size", [12, 120_000], ids=["inline", "chunks"])
@pytest.mark.parametrize("framework", [np.asarray, torch.from_numpy])
def test_what_shared_memory_shares_it_again(store, size, framework):
    base, twice = framework(weights(size)), framework(weights(size))
    grid, as_bytes = base.reshape(4, -1), base.view(framework(np.zeros(1, "u1")).dtype)
    value = [base, grid.T, grid[1:, ::2], base[:2], base[3, ...], as_bytes[1:6], base[:0]]
    value += [twice, twice, twice[:], framework(weights(size))]
    store.save("v", value)
    for options in ({}, {"mmap": True}, {"like": value}, {"framework": "torch"}):
        found = store.load("v", tied=True, **options)
        assert_same([np.asarray(each) for each in found], [np.asarray(each) for each in value])
        assert sharing(found) == sharing(value)
    assert np.sum(sharing(store.load("v"))) == len(value) - 1
    assert sharing(store.load("v", tied=True, keys=[1, 3]).values()) == [[True, True]] * 2


def test_a_model_is_tied_again_by_assignment(store):
    def model():
        return torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500))

    saved = model()
    saved[1].weight = saved[0].weight
    store.save("v", {"model": saved.state_dict(keep_vars=True), "raw": saved[0].weight.detach()})
    state = store.load("v", tied=True)
    (loaded := model()).load_state_dict(state["model"], assign=True)
    assert loaded[0].weight is loaded[1].weight
    assert_same(state["raw"], saved[0].weight.detach())
    assert state["raw"].data_ptr() == loaded[0].weight.data_ptr()


def test_the_pieces_of_a_writer_stay_apart(store):
    with store.writer("v") as writer:
        for key in "ab":
            writer[key] = [np.zeros(3)] * 2
    found = store.load("v", tied=True)
    assert found["a"][0] is found["a"][1] and not np.shares_memory(found["a"][0], found["b"][0])


@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:]], ids=["whole", "view"])
def test_an_array_that_changed_during_the_save_comes_back_as_stored(store, part):
    array = np.arange(4)
    flattened = Flattened.of([array, array[part]])
    for tensor, source in flattened.sources.items():
        flattened.sources[tensor] = source.copy()
        array += 1
    store._repository.write("v", lambda each: saving.save("v", flattened, True, None, each))
    assert_same(store.load("v", tied=True), [np.arange(4), np.arange(1, 5)[part]])


def test_what_cannot_be_tied_is_an_error(store):
    store.save("v", [array := np.arange(4), array[::-1]])
    assert sharing(store.load("v", tied=True)) == [[True, True]] * 2
    with pytest.raises(UnsupportedValueError, match="torch cannot restore these overlapping views"):
        store.load("v", tied=True, framework="torch")
    with pytest.raises(TypeError, match="tied must be True or False"):
        store.load("v", tied="no")
