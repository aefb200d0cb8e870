"""The state of one `follow`, for both the blocking and the async form."""

import itertools
import math
import time
from collections.abc import Callable, Iterator

from casstore._core import Backoff
from casstore.checkpoints._history import History
from casstore.checkpoints._mirror import Mirror
from casstore.checkpoints._retention import check_count
from casstore.checkpoints._steps import Steps
from casstore.checkpoints._stored import identity_of


class Follower:
    """Finds each new save of a run. `opened` returns None while the run's store does not exist."""

    def __init__(
        self,
        opened: Callable[[], Steps | None],
        mirror: Mirror | None,
        after: int | None,
        timeout: float | None,
        newest: bool,
    ) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
        if not isinstance(newest, bool):
            raise TypeError(f"newest must be True or False, not {newest!r}")
        self._opened, self._mirror, self._newest = opened, mirror, newest
        self._after = -1 if after is None else check_count("after", after, -1)
        self._timeout = math.inf if timeout is None else timeout
        self._seen: dict[int, str] = {}  # the identity that each step had when it was yielded
        self._history = History()
        self._turns = itertools.count()
        self._idle: tuple[float, Backoff] | None = None

    def __iter__(self) -> Iterator[int]:
        while True:
            if (step := self.next_step()) is not None:
                yield step
            elif (pause := self.next_pause()) is not None:
                time.sleep(pause)
            else:
                return

    def next_step(self) -> int | None:
        """Return the lowest new step. List the steps each time, as old ones may be pruned."""
        gone: set[int] = set()
        while (local := self._opened()) is not None:
            listing = local.listing()
            mirrored = self._mirror.steps(listing.history) if self._mirror else []
            steps = sorted(step for step in {*listing.steps, *mirrored} if step > self._after)
            steps = steps[-1:] if self._newest else steps
            self._forget_replaced(local, steps, has_gone_back=listing.history != self._history)
            self._history = listing.history
            if (step := min(set(steps) - self._seen.keys() - gone, default=None)) is None:
                break
            found = self._identities(local, [step])
            if found and local.listing().history == listing.history:
                self._seen, self._idle = self._seen | found, None
                return step
            if not found:  # it has just been pruned
                gone.add(step)
        return None

    def _forget_replaced(self, local: Steps, steps: list[int], *, has_gone_back: bool) -> None:
        """Forget the steps that have gone or were saved anew.

        Reading every manifest at every poll would be slow. A run that saves a step anew replaces
        its highest step too, so that one is checked, and one other in turn.
        """
        highest = max(self._seen, default=None)
        self._seen = {step: self._seen[step] for step in steps if step in self._seen}
        if not (seen := list(self._seen)):
            return
        sample = {seen[-1], seen[next(self._turns) % len(seen)]}
        is_same = self._identities(local, list(sample)) == {s: self._seen[s] for s in sample}
        if has_gone_back or highest not in self._seen or not is_same:
            self._seen = dict(self._seen.items() & self._identities(local, seen).items())

    def _identities(self, local: Steps, steps: list[int]) -> dict[int, str]:
        infos = local.infos(steps, fresh=True)
        if self._mirror is not None:
            infos |= self._mirror.infos([step for step in steps if step not in infos])
        return {step: identity_of(info) for step, info in infos.items()}

    def next_pause(self) -> float | None:
        """Return the seconds to wait before the next listing, or None after the timeout."""
        self._idle = self._idle or (time.monotonic() + self._timeout, Backoff(0.01, 1))
        left = self._idle[0] - time.monotonic()
        return min(left, self._idle[1].next_pause()) if left > 0 else None
