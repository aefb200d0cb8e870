"""Runs real calls on a bucket in every order of their requests.

A call is a function of the answers that it has had. So its next request is found by running it
again on those answers, once for each history, and the search itself runs no casstore code. A call
that is paused for good is a dead one, so the states on the way cover every kill too.

A request that changes something may also be cut. Its sender then gets an error, and the request
takes effect at any later moment, whether or not it has done so already.
"""

import errno
import itertools
import os
import re
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from blake3 import blake3

from casstore import CasStoreError, Store
from casstore._backends import lease_files
from casstore._backends.bucket import backend, failures
from casstore._backends.bucket.client import Client, Entry, Response
from casstore._backends.bucket.conditions import Conditions
from casstore._backends.bucket.failures import RefusedError
from casstore._backends.local import LocalFolder, parent_of
from casstore._repository import leases, locks
from casstore._runtime import threads
from casstore._runtime.cancellation import Backoff

TICK_SECONDS = 10**7  # longer than any wait of the protocol
CUT = "cut"


def answer(objects, now, request):
    """One atomic step of the service. `objects` maps paths to content, time and metadata."""
    verb, path, *rest = request
    if verb == "get":
        return objects, objects[path][::2] if path in objects else None
    if verb in ("list", "times"):
        found = sorted(item for item in objects.items() if item[0].startswith(f"{path}/"))
        return objects, tuple((at, len(data), t * (verb == "times")) for at, (data, t, _) in found)
    data, wanted, awaited = rest
    if wanted not in ("any", tag_of(objects.get(path, (None,))[0])):
        return objects, False
    objects = {at: each for at, each in objects.items() if at != path}
    stamp = now * path.startswith(lease_files.WRITERS)  # any other file is as old as can be
    return objects | ({} if data is None else {path: (data, stamp, awaited)}), True


def tag_of(data):
    return None if data is None else blake3(data).hexdigest(8)


class _Client(Client):
    """The real retries, on single requests to the model."""

    def __init__(self, send):
        self.send, self._has_worked, self.unrecorded = send, True, {}

    def get(self, path, range=(0, None), **_):
        if (found := self.send("get", path)) is None:
            return None
        data, awaited = found
        entry = Entry(path, len(data), 0, tag_of(data), None, awaited)
        return Response(entry, True, iter([data[slice(*range)]]))

    def _change(self, path, data, wanted="any", awaited=()):
        if (answered := self.send("put", path, data, wanted, awaited)) == CUT:
            raise ConnectionError(errno.ECONNRESET, CUT)
        if not answered:
            raise RefusedError

    def add(self, path, data):
        self.put(path, data, set())

    def put_once(self, path, data, retries=None):
        self._change(path, bytes(data))

    def put_if(self, path, data, current, retries, awaited=()):
        self._change(path, data := bytes(data), current and current.e_tag, awaited)
        return Entry(path, len(data), 0, tag_of(data), None, awaited)

    def delete_once(self, path):
        self._change(path, None)

    def delete_if(self, current):
        self._change(current.path, None, current.e_tag if _Bucket.deletes_safely else "any")

    def entries(self, folder, verb="list"):
        return [Entry(*each, None, None) for each in self.send(verb, folder)]

    def children(self, folder, verb="list"):
        return [each for each in self.entries(folder, verb) if parent_of(each.path) == folder]


class _Bucket(backend.Bucket):
    deletes_safely = True

    def __init__(self, folder, send):
        self.root, self.local, self.client = "s3://model", LocalFolder(folder), _Client(send)
        self.conditions = Conditions(self.client, self.root)
        self.conditions._results = {"PUT": True, "DELETE": self.deletes_safely}
        self.doomed, self.tombstones = set(), {}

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
            patch.object(failures, "_FIRST_PAUSE_SECONDS", 0),
            patch("time.time_ns", lambda: 0),
            patch("casstore._core.Flattened.INLINE_BYTES", 0),
            patch.object(Actor, "folder", str(Path(folder))),
        ):
            stack.enter_context(each)
        yield


def without_conditional_deletes():
    return patch.object(_Bucket, "deletes_safely", False)


def explore(objects, actors, require, *, at_once=(), ticks=0, tick=TICK_SECONDS, cuts=0, of=""):
    """Call `require(objects, the first actor's outcome, now)` in every state, and count those.

    At any moment the clock may jump by `tick`, `ticks` times, the next call of `at_once` may run
    whole, and a request whose path matches `of` may be cut, `cuts` times.
    """
    stores, numbers, moves = [], {}, {}

    def number(objects):
        if (found := numbers.setdefault(frozenset(objects.items()), len(stores))) == len(stores):
            stores.append(objects)
        return found

    def serve(store, now, request):
        if (key := (store, now, request)) not in moves:
            changed, answered = answer(stores[store], now, request)
            moves[key] = store if changed is stores[store] else number(changed), answered
        return moves[key]

    def following(state):
        store, now, done, nodes, cuts_left, late = state
        if now < ticks * tick:
            yield state._replace(now=now + tick), ("time", "passes")
        if done < len(at_once):
            if (key := (store, now, done)) not in moves:
                moves[key] = number(at_once[done].alone(stores[store], now)[0])
            yield state._replace(store=moves[key], done=done + 1), (at_once[done].name, "runs")
        for request in late:
            then = serve(store, now, request)[0]
            yield state._replace(store=then, late=late - {request}), ("late", request)
        for at, actor in enumerate(actors):
            if _is_outcome(request := actor.step(nodes[at])):
                continue
            then, answered = serve(store, now, request)
            moved = (*nodes[:at], actor.after(nodes[at], answered), *nodes[at + 1 :])
            yield _State(then, now, done, moved, cuts_left, late), (actor.name, request)
            if cuts_left and request[0] == "put" and re.match(of, request[1]):
                moved = (*nodes[:at], actor.after(nodes[at], CUT), *nodes[at + 1 :])
                for each in {store, then}:
                    cut = _State(each, now, done, moved, cuts_left - 1, late | {request})
                    yield cut, (f"{actor.name}, cut", request)

    start = _State(number(objects), 0, 0, (0,) * len(actors), cuts, frozenset())
    seen, stack, judged = {start}, [(start, None)], set()
    while stack:
        state, trail = stack.pop()
        store, now = state.store, state.now
        outcome = step if _is_outcome(step := actors[0].step(state.nodes[0])) else None
        if (store, outcome, now) not in judged:
            judged.add((store, outcome, now))
            try:
                require(stores[store], outcome, now)
            except AssertionError as error:
                raise AssertionError(f"{error}, after:\n{_told(trail)}") from None
        for each, what in following(state):
            if each not in seen:
                seen.add(each)
                stack.append((each, (what, trail)))
    return len(seen)


class _State(NamedTuple):
    store: int
    now: int
    done: int
    nodes: tuple
    cuts_left: int
    late: frozenset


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
