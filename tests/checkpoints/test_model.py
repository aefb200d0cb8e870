"""A run, its mirror and a follower against a dict, through rollbacks, kills and outages."""

import itertools
import shutil
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from casstore import ConflictError, Store
from casstore._repository.transaction import Change
from casstore.checkpoints import Checkpoints
from tests.helpers import assert_same, weights

STEPS = st.integers(0, 7)
CHANGES_BEFORE_A_KILL = st.none() | st.integers(0, 7)


def state(number):
    return {"w": weights(17_000, number), "number": number}


@contextmanager
def killed_after(changes):
    """Let that many changes of names happen, in either store, and no more."""
    left, real = itertools.count(changes, -1), Change.apply

    def apply(change):
        if next(left) <= 0:
            raise OSError("killed")
        real(change)

    with patch.object(Change, "apply", apply), suppress(OSError):
        yield


class Run(RuleBasedStateMachine):
    """The model maps each step to the number of its save."""

    @initialize(keep_last=st.none() | st.integers(1, 3), deltas=st.booleans())
    def begin(self, keep_last, deltas):
        self.folder = Path(tempfile.mkdtemp())
        self.store, self.mirror = (Store(self.folder / each, durable=False) for each in "ab")
        self.options = {"keep_last": keep_last, "deltas": deltas, "mirror": self.mirror}
        self.model, self.numbers, self.followed = {}, itertools.count(), {}
        self.mirrored = [{}]  # the histories that the mirror may hold a part of
        self.follower = Checkpoints(self.store.location, "run")._follower(None, 0, False)
        self.is_down, names = False, self.mirror.names
        self.mirror.names = lambda prefix: self.fail() if self.is_down else names(prefix)
        self.reopen(restart=False)

    def fail(self):
        raise ConnectionError("no route")

    def teardown(self):
        if hasattr(self, "folder"):
            self.close()
            shutil.rmtree(self.folder)

    def close(self):
        with suppress(ConnectionError) if self.is_down else nullcontext():
            self.run.close()

    def found(self, store):
        run = Checkpoints(store.location, "run")
        found = {step: run.load(step) for step in run.steps()}
        for value in found.values():
            assert_same(value, state(value["number"]))
        return {step: value["number"] for step, value in found.items()}

    def kept(self, model):
        return dict(sorted(model.items())[-(self.options["keep_last"] or 99) :])

    def change(self, act, after, kill, *, prunes=False):
        """Make a change. After a kill, the run must be wholly before it or wholly after it."""
        before = self.model
        self.mirrored.append(after)
        if kill is None:
            act()
            self.close()
            self.model = self.kept(after) if prunes else after
            if prunes and not self.is_down:
                assert self.found(self.mirror) == self.found(self.store) == self.model
            return
        with killed_after(kill):
            try:
                act()
            finally:
                self.run.close()
        self.model = found = self.found(self.store)
        least = self.kept(after) if prunes else after
        assert found == before or least.items() <= found.items() <= after.items()
        self.reopen(restart=False)

    @rule(restart=st.booleans())
    def reopen(self, restart):
        self.run = Checkpoints(self.store, "run", restart=restart, **self.options)
        self.is_restart_due, self.may_go_back = restart, restart

    @precondition(lambda self: self.model and not self.is_restart_due)
    @rule()
    def resume(self):
        step = max(self.model)
        assert_same(self.run.resume(), (step, state(self.model[step])))
        self.may_go_back = True
        self.close()

    @rule(step=st.none() | STEPS, kill=CHANGES_BEFORE_A_KILL)
    def save(self, step, kill):
        step, number = max(self.model, default=0) + 1 if step is None else step, next(self.numbers)
        if not self.may_go_back and max(self.model, default=-1) >= step:
            pytest.raises(ConflictError, self.run.save, step, 0)
            return
        earlier = {} if self.is_restart_due else {s: n for s, n in self.model.items() if s < step}
        self.is_restart_due, self.may_go_back = False, True
        self.change(
            lambda: self.run.save(step, state(number)), earlier | {step: number}, kill, prunes=True
        )

    @precondition(lambda self: self.model)
    @rule(data=st.data(), kill=CHANGES_BEFORE_A_KILL)
    def rewind(self, data, kill):
        step = data.draw(st.sampled_from(sorted(self.model)))
        after = {s: n for s, n in self.model.items() if s <= step}
        self.change(lambda: self.run.rewind(step), after, kill)

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def delete(self, data):
        step = data.draw(st.sampled_from(sorted(self.model)))
        after = {s: n for s, n in self.model.items() if s != step}
        self.change(lambda: self.run.delete(step), after, None)
        assert self.is_down or step not in self.found(self.mirror)

    @rule()
    def outage_begins_or_ends(self):
        self.is_down = not self.is_down

    @rule()
    def mirror_comes_back_empty(self):
        shutil.rmtree(self.mirror.location)
        Store(self.mirror.location)
        self.reopen(restart=False)

    @precondition(lambda self: self.model and not self.is_down)
    @rule()
    def another_machine_takes_over(self):
        self.reopen(restart=False)
        self.resume()
        shutil.rmtree(self.store.location)
        Store(self.store.location)
        self.reopen(restart=False)
        self.resume()
        self.model = {step: self.run.load(step)["number"] for step in self.run.steps()}
        assert any(self.model.items() <= each.items() for each in self.histories())

    def histories(self):
        """Each history so far, with the pruned steps that lead to it."""
        history = {}
        for model in self.mirrored:
            lowest = min(model, default=0)
            history = {s: n for s, n in history.items() if s < lowest} | model
            yield history

    @rule()
    def follow(self):
        seen = list(self.follower)
        assert seen == [s for s, n in sorted(self.model.items()) if self.followed.get(s) != n]
        self.followed = dict(self.model)

    @invariant()
    def each_store_has_one_history(self):
        found = self.found(self.store)
        assert self.model.items() <= found.items() and max(found, default=0) == max(
            self.model, default=0
        )
        self.model = found  # a step stays a little longer if it was being uploaded
        assert self.run.latest == max(found, default=None)
        assert any(self.found(self.mirror).items() <= each.items() for each in self.histories())


@pytest.mark.filterwarnings("ignore::UserWarning")
class TestRun(Run.TestCase):
    settings = settings(max_examples=12, stateful_step_count=25, deadline=None, derandomize=True)
