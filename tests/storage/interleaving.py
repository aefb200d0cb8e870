"""Runs real calls on a bucket in every order of their requests.

A call is a function of the answers that it has had. So its next request is found by running it
again on those answers, once for each history, and the search itself runs no casstore code. A call
that is paused for good is a dead one, so the states on the way cover every kill too.
"""

import itertools
import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from blake3 import blake3

from casstore import CasStoreError, Store
from casstore._backends import lease_files
from casstore._backends.bucket import backend
from casstore._backends.bucket.client import Entry, RefusedError, Response
from casstore._backends.bucket.conditions import Conditions
from casstore._backends.local import LocalFolder, parent_of
from casstore._repository import leases, locks
from casstore._runtime import threads
from casstore._runtime.cancellation import Backoff

TICK_SECONDS = 10**7  # longer than any wait of the protocol


def answer(objects, now, request):
    """One atomic step of the service. `objects` maps paths to content and time, and is kept."""
    verb, path, *rest = request
    if verb == "get":
        return objects, objects.get(path, (None,))[0]
    if verb in ("list", "times"):
        found = sorted(item for item in objects.items() if item[0].startswith(f"{path}/"))
        return objects, tuple((at, len(data), t * (verb == "times")) for at, (data, t) in found)
    data, wanted = rest
    if wanted not in ("any", tag_of(objects.get(path, (None,))[0])):
        return objects, False
    objects = {at: each for at, each in objects.items() if at != path}
    stamp = now * path.startswith(lease_files.WRITERS)  # no other time is ever asked for
    return objects | ({} if data is None else {path: (data, stamp)}), True


def tag_of(data):
    return None if data is None else blake3(data).hexdigest(8)


class _Client:
    def __init__(self, send):
        self.send = send

    def get(self, path, range=(0, None), **_):
        if (data := self.send("get", path)) is None:
            return None
        entry = Entry(path, len(data), 0, tag_of(data), None)
        return Response(entry, True, iter([data[slice(*range)]]))

    def head(self, path):
        return (found := self.get(path)) and found.entry

    def put(self, path, data):
        self.send("put", path, bytes(data), "any")

    def put_if(self, path, data, current):
        if not self.send("put", path, bytes(data), current and current.e_tag):
            raise RefusedError

    def delete(self, path):
        self.send("put", path, None, "any")

    def delete_if(self, current):
        if not self.send("put", current.path, None, current.e_tag):
            raise RefusedError

    def entries(self, folder, verb="list"):
        return [Entry(*each, None, None) for each in self.send(verb, folder)]

    def children(self, folder, verb="list"):
        return [each for each in self.entries(folder, verb) if parent_of(each.path) == folder]


class _Bucket(backend.Bucket):
    def __init__(self, folder, send):
        self.root, self.local, self.client = "s3://model", LocalFolder(folder), _Client(send)
        self.conditions = Conditions(self.client, self.root)
        self.conditions._on_puts = self.conditions._on_deletes = True

    def times(self, folder):
        return {each.path: each.written_at for each in self.client.children(folder, "times")}


class _Paused(BaseException):
    pass


class Actor:
    """A call on a host of its own. A node of its tree is a list of answers."""

    folder = None

    def __init__(self, name, call):
        self.name, self._call = name, call
        self._histories, self._children, self._steps = [()], {}, {}

    def step(self, node):
        """The next request, or else ("returned", result) or ("raised", the error's type)."""
        if node not in self._steps:
            answers, asked = list(reversed(self._histories[node])), []

            def send(*request):
                if answers:
                    return answers.pop()
                asked.append(request)
                raise _Paused

            with suppress(_Paused):
                outcome = self._outcome(send)
            self._steps[node] = asked[0] if asked else outcome
        return self._steps[node]

    def after(self, node, answered):
        if (node, answered) not in self._children:
            self._children[node, answered] = len(self._histories)
            self._histories.append((*self._histories[node], answered))
        return self._children[node, answered]

    def _run(self, send):
        numbers, real = itertools.count(), os.urandom
        os.urandom = lambda size: blake3(f"{self.name} {next(numbers)}".encode()).digest(size)
        try:
            _opening.append(_Bucket(self.folder, send))
            return self._call(Store(self.folder))
        finally:
            os.urandom = real

    def alone(self, objects, now=0):
        """Run it to its end. Gives the objects then, and its outcome."""

        def send(*request):
            nonlocal objects
            objects, answered = answer(objects, now, request)
            return answered

        outcome = self._outcome(send)
        return objects, outcome

    def _outcome(self, send):
        try:
            return "returned", self._run(send)
        except (CasStoreError, OSError) as error:
            return "raised", type(error).__name__


_opening = []


class _NoThread:
    def __init__(self, **_):
        pass

    def start(self):
        raise RuntimeError


@contextmanager
def repeatable(folder):
    """No threads, no clock, and no locks, as between hosts."""
    threading = type("threading", (), vars(leases.threading) | {"Thread": _NoThread})
    with ExitStack() as stack:
        for each in (
            patch("casstore.store.open_backend", lambda *_, **__: _opening.pop()),
            patch.object(threads, "_workers", _NoThread().start),
            patch("casstore._runtime.jobs.may_be_interrupted", lambda **_: False),
            patch.object(leases, "threading", threading),
            patch.object(lease_files, "threading", threading),
            patch.object(locks, "blocking_gc", lambda *_: ExitStack()),
            patch.object(locks, "changing_name", lambda *_: ExitStack()),
            patch.object(Backoff, "sleep", lambda _: None),
            patch("time.time_ns", lambda: 0),
            patch("casstore._core.Flattened.INLINE_BYTES", 0),
            patch.object(Actor, "folder", str(Path(folder))),
        ):
            stack.enter_context(each)
        yield


def explore(objects, actors, require, *, at_once=(), ticks=0):
    """Call `require(objects, the first actor's outcome, now)` in every state, and count those.

    At any moment the clock may jump, `ticks` times, and the next call of `at_once` may run whole.
    """
    stores, numbers, moves = [], {}, {}

    def number(objects):
        if (found := numbers.setdefault(frozenset(objects.items()), len(stores))) == len(stores):
            stores.append(objects)
        return found

    def following(store, now, done, nodes):
        if now < ticks * TICK_SECONDS:
            yield (store, now + TICK_SECONDS, done, nodes), ("time", "passes")
        if done < len(at_once):
            if (key := (store, now, done)) not in moves:
                moves[key] = number(at_once[done].alone(stores[store], now)[0])
            yield (moves[key], now, done + 1, nodes), (at_once[done].name, "runs whole")
        for at, actor in enumerate(actors):
            if not _is_outcome(request := actor.step(nodes[at])):
                if (key := (store, now, at, nodes[at])) not in moves:
                    changed, answered = answer(stores[store], now, request)
                    then = store if changed is stores[store] else number(changed)
                    moves[key] = then, actor.after(nodes[at], answered)
                then, node = moves[key]
                yield (
                    (then, now, done, (*nodes[:at], node, *nodes[at + 1 :])),
                    (actor.name, request),
                )

    start = (number(objects), 0, 0, (0,) * len(actors))
    seen, stack, judged = {start}, [(start, None)], set()
    while stack:
        state, trail = stack.pop()
        store, now, _, nodes = state
        outcome = step if _is_outcome(step := actors[0].step(nodes[0])) else None
        if (store, outcome, now) not in judged:
            judged.add((store, outcome, now))
            try:
                require(stores[store], outcome, now)
            except AssertionError as error:
                raise AssertionError(f"{error}, after:\n{_told(trail)}") from None
        for each, what in following(*state):
            if each not in seen:
                seen.add(each)
                stack.append((each, (what, trail)))
    return len(seen)


def _is_outcome(step):
    return step[0] in ("returned", "raised")


def _told(trail):
    lines = []
    while trail:
        (who, what), trail = trail
        if not isinstance(what, str):
            what = f"{'delete' if what[2:3] == (None,) else what[0]} {what[1][:50]}"
        lines.append(f"{who}: {what}")
    return "\n".join(reversed(lines))
