"""The packs that an epoch is reading, and those that it will read next."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from casstore._core import Job
from casstore.datasets._orders import LANES, Visit

_MOST_PACKS = LANES + 16
_LEAST_AHEAD = 8
_WORTH_A_PACK = 16  # requests for single elements

_Held = list[tuple[Visit, Job[Any]]]


class Window:
    """Fetches each pack before its first step, and holds it until its last."""

    def __init__(self, visits: Sequence[Visit], open_whole: Callable[[Any], Any]) -> None:
        worthy = (v for v in visits if v.elements >= min(_WORTH_A_PACK, v.pack.elements / 2))
        self._visits = sorted(worthy, key=attrgetter("first"))
        self._open_whole = open_whole
        self._coming = deque(self._visits)
        self._held: _Held = []
        self._running: set[Job[Any]] = set()
        self._step = 0
        self._moving = threading.RLock()

    def move_to(self, step: int) -> dict[str, Job[Any]]:
        """The packs of a step by their digests. The caller holds those that no later step needs."""
        if not self._visits:
            return {}
        with self._moving:
            if step < self._step:
                self._coming, self._held = deque(self._visits), []
            self._step = step
            held = self._filled([each for each in self._held if each[0].last >= step], step)
            self._held = [each for each in held if each[0].last > step]
        return {visit.pack.chunk.digest: job for visit, job in held if visit.first <= step}

    def _filled(self, held: _Held, step: int) -> _Held:
        """With the packs that are due, and then some ahead. A batch fetches the others itself."""
        while self._coming and (visit := self._coming[0]).first <= step:
            self._coming.popleft()
            if visit.last > step:
                has_room = sum(each.first <= step < each.last for each, _ in held) < _MOST_PACKS
            else:
                has_room = visit.last == step and len(held) < _MOST_PACKS
            if has_room:
                held.append((visit, self._fetch(visit.pack)))
        in_use = sum(visit.first <= step for visit, _ in held)
        while self._coming and len(held) < min(_MOST_PACKS, in_use + max(_LEAST_AHEAD, in_use)):
            visit = self._coming.popleft()
            held.append((visit, self._fetch(visit.pack)))
        return held

    def _fetch(self, pack: Any) -> Job[Any]:
        self._running.add(job := Job[Any]())
        job.add_done_callback(self._running.discard)
        return job.start(partial(self._open_whole, pack))

    def close(self) -> None:
        """Stop fetching, and let go of every pack."""
        for job in self._running.copy():
            job.cancel()
        self._held = []
