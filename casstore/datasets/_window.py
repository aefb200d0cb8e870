"""Prefetches the packs that an epoch is reading or will read next."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

from casstore._core import Job, Pack
from casstore.datasets._open_packs import OpenPack
from casstore.datasets._orders import LANES, Visit

_MAX_PACKS = LANES + 16
_MIN_AHEAD = 8
_MIN_ELEMENTS = 16  # fetching a whole pack costs about as much as this many single elements

_Held = list[tuple[Visit, Job[OpenPack]]]


class PackWindow:
    """Fetches each pack before the first step that reads it, and holds it until the last."""

    def __init__(self, visits: Sequence[Visit], prefetch: Callable[[Pack], OpenPack]) -> None:
        whole = (v for v in visits if v.elements >= min(_MIN_ELEMENTS, v.pack.elements / 2))
        self._visits = sorted(whole, key=attrgetter("first"))
        self._prefetch = prefetch
        self._upcoming = deque(self._visits)
        self._held: _Held = []
        self._running: set[Job[OpenPack]] = set()
        self._step = 0
        self._lock = threading.RLock()

    def move_to(self, step: int) -> dict[str, Job[OpenPack]]:
        """Return the jobs that fetch the packs of `step`, by digest, and start later ones.

        The window drops a pack at its last step, so from then on only the result keeps it open.
        """
        if not self._visits:
            return {}
        with self._lock:
            if step < self._step:
                self._upcoming, self._held = deque(self._visits), []
            self._step = step
            held = self._top_up([(v, job) for v, job in self._held if v.last >= step], step)
            self._held = [(v, job) for v, job in held if v.last > step]
        return {visit.pack.chunk.digest: job for visit, job in held if visit.first <= step}

    def _top_up(self, held: _Held, step: int) -> _Held:
        """Add the packs that `step` needs, and some later ones, while there is room in `held`.

        A batch reads the elements of any other pack by itself.
        """
        while self._upcoming and (visit := self._upcoming[0]).first <= step:
            self._upcoming.popleft()
            if visit.last > step:
                has_room = sum(v.first <= step < v.last for v, _ in held) < _MAX_PACKS
            else:
                has_room = visit.last == step and len(held) < _MAX_PACKS
            if has_room:
                held.append((visit, self._fetch(visit.pack)))
        in_use = sum(visit.first <= step for visit, _ in held)
        while self._upcoming and len(held) < min(_MAX_PACKS, in_use + max(_MIN_AHEAD, in_use)):
            visit = self._upcoming.popleft()
            held.append((visit, self._fetch(visit.pack)))
        return held

    def _fetch(self, pack: Pack) -> Job[OpenPack]:
        self._running.add(job := Job[OpenPack]())
        job.add_done_callback(self._running.discard)
        return job.start(partial(self._prefetch, pack))

    def close(self) -> None:
        """Cancel the running fetches, and release every pack."""
        for job in self._running.copy():
            job.cancel()
        self._held = []
