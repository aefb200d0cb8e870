"""`save` and `restore` of objects with `state_dict()`, in one process."""

import copy
import random
from dataclasses import dataclass
from functools import partial

import anyio
import numpy as np
import pytest
import torch
from torch import nn

from casstore import AsyncStore, MismatchError, NotFoundError, UnsupportedValueError
from casstore.checkpoints import AsyncCheckpoints, Checkpoints
from tests.helpers import assert_same


@pytest.fixture
def run(store):
    with Checkpoints(store, "run") as run:
        yield run


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.tied = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.unused, self.calls = nn.Linear(1, 1), []

    def forward(self, batch):
        self.calls.append(len(batch))
        return self.tied(self.norm(self.first(batch)))

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def training(seed, kind=torch.optim.AdamW):
    torch.manual_seed(seed)
    optimizer = kind((model := Model()).parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return {"optimizer": optimizer, "model": model, "scheduler": scheduler}


def train(state, steps=1):
    def loss():
        state["optimizer"].zero_grad()
        (value := state["model"](torch.arange(12.0).view(3, 4).sin()).exp().mean()).backward()
        return value

    for _ in range(steps):
        state["optimizer"].step(loss)
        state["scheduler"].step()
    return state


def contents(state):
    return copy.deepcopy({key: each.state_dict() for key, each in state.items()})


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, torch.optim.SGD, partial(torch.optim.LBFGS, max_iter=3)]
)
@pytest.mark.parametrize(("saved_after", "restored_after"), [(1, 0), (0, 1), (1, 2)])
def test_training_continues_exactly(run, kind, saved_after, restored_after):
    state, other = train(training(0, kind), saved_after), train(training(1, kind), restored_after)
    before = contents(state)
    assert run.restore(state) is None
    run.save(1, state)
    assert_same(contents(state), before)
    assert run.restore(other) == 1
    assert_same(contents(train(other))["model"], contents(train(state))["model"])
    assert other["scheduler"].state_dict() == state["scheduler"].state_dict()


def test_a_step_holds_ordinary_state_dicts_and_those_restore_too(run):
    run.save(1, state := train(training(0)))
    run.save(2, contents(state))
    assert list(run.load(1)["optimizer"]["state"])[:2] == ["first.weight", "first.bias"]
    by_hand, restored = training(1), training(2)
    for key, saved in run.load(1).items():
        by_hand[key].load_state_dict(saved)
    assert run.restore(restored) == 2
    assert_same([contents(by_hand), contents(restored)], [contents(state)] * 2)


def test_wrappers_and_the_order_of_parameters_do_not_matter(run):
    state, other = train(training(0)), training(1)
    run.save(1, state | {"model": torch.compile(state["model"], backend="eager")})
    other["optimizer"].param_groups[0]["params"].reverse()
    run.restore(other)
    moments = [each["optimizer"].state[each["model"].first.bias] for each in (state, other)]
    assert_same(*moments)
    run.restore({"model": torch.compile(compiled := Model(), backend="eager")})
    assert_same(compiled.state_dict(), state["model"].state_dict())


def test_one_optimizer_may_span_modules(run):
    def pair():
        modules = [nn.Linear(2, 2), nn.Linear(2, 2)]
        return {
            "parts": modules,
            "optimizer": torch.optim.Adam(nn.ModuleList(modules).parameters()),
        }

    state, other = pair(), pair()
    state["parts"][1](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    run.save(1, state)
    run.restore(other)
    assert list(run.load(1)["optimizer"]["state"]) == ["parts.1.weight", "parts.1.bias"]
    assert_same(other["optimizer"].state_dict(), state["optimizer"].state_dict())


@dataclass
class Progress:
    tokens: int
    counts: np.ndarray


def test_plain_data_is_restored_into_the_objects_that_hold_it(run):
    def data(n):
        return {
            "epoch": n,
            "losses": [0.5] * n,
            "rng": (random.Random(n).getstate(), np.random.RandomState(n).get_state()),
            "nested": {"w": torch.full((3,), float(n)), **dict.fromkeys(range(n), "x")},
            "by rate": {0.1: torch.full((3,), n)},
            "progress": Progress(n, np.full(2, n)),
        }

    run.save(1, data(3) | {"left out": 0})
    held = dict(state := data(1) | {"anything": None})
    with pytest.raises(MismatchError, match=r"state\['anything'\] is not stored"):
        run.restore(state)
    del state["anything"]
    run.restore(state)
    assert all(state[key] is held[key] for key in ("losses", "nested", "progress"))
    expected = data(3)
    assert_same(vars(state.pop("progress")), vars(expected.pop("progress")))
    assert_same(state, expected)


def test_modules_may_cast_grow_and_be_lazy(run):
    model, other = nn.Linear(3, 2), nn.LazyLinear(2)
    model.register_buffer("seen", torch.arange(5))
    run.save(1, model)
    other.register_buffer("seen", torch.arange(1))
    other.register_load_state_dict_pre_hook(lambda module, *_: module.seen.resize_(5))
    run.restore(other)
    assert_same(other.state_dict(), model.state_dict())
    run.restore(half := copy.deepcopy(other).half().apply(nn.Linear.reset_parameters))
    assert_same(half.state_dict(), model.half().state_dict())


class WriteOnly:
    def state_dict(self):
        return {}


def test_a_state_that_does_not_fit_is_refused_before_anything_changes(run):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    run.save(
        1, {"w": torch.ones(2), "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    )
    untouched = torch.zeros(2)
    for state, error, text in [
        ({"model": model[:1]}, MismatchError, r"\['1.bias'\] is stored, but the module has no"),
        ({"model": model + nn.Sequential(nn.Linear(2, 2))}, MismatchError, "is not stored"),
        ({"model": model[:1].append(nn.Linear(2, 3))}, MismatchError, r"has the shape \[3, 2\]"),
        ({"model": copy.deepcopy(model).to("meta")}, MismatchError, "to_empty"),
        ({"model": torch.ones(2)}, MismatchError, "is a tensor, but another kind"),
        ({"optimizer": torch.optim.SGD(model[0].parameters())}, MismatchError, r"groups of \[2\]"),
        ({"model": WriteOnly()}, UnsupportedValueError, "no load_state_dict"),
    ]:
        with pytest.raises(error, match=text):
            run.restore({"w": untouched} | state)
    assert not untouched.any()
    with pytest.raises(TypeError, match="put it in a dict"):
        run.restore((model,))


def test_restoring_an_earlier_step_allows_going_back(store, run):
    for step in (1, 2, 3):
        run.save(step, {"step": step}).result()
    with Checkpoints(store, "run") as again:
        state = {"step": None}
        with pytest.raises(NotFoundError):
            again.restore(state, step=9)
        assert (again.restore(state, step=1), state) == (1, {"step": 1})
        again.save(2, state)
    assert again.steps() == [1, 2]


def test_the_async_twin(store):
    state, other = train(training(0)), training(1)

    async def main():
        async with AsyncCheckpoints(AsyncStore(store.location), "run") as run:
            await run.save(1, state)
            return await run.restore(other)

    assert anyio.run(main) == 1
    assert_same(contents(other), contents(state))


def test_a_store_advises_state_dict(store):
    with pytest.raises(UnsupportedValueError, match=r"Linear is not data: save its state_dict\(\)"):
        store.save("model", nn.Linear(1, 1))


def test_keep_best_keeps_the_steps_that_it_cannot_rank(store):
    for step in (1, 2):
        store.save(f"run/{step}", {"loss": step})
    with Checkpoints(store, "run", keep_last=1, keep_best=1, metric="loss") as run:
        with pytest.warns(UserWarning, match=r"cannot rank the steps \[1, 2\]"):
            assert run.prune() == []
        for step in (3, 4, 5):
            run.save(step, {}, {"loss": step})
    assert run.steps() == [1, 2, 3, 5]
