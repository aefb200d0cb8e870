"""`Checkpoints`: the names `<run>/<step>` of one store."""

import concurrent.futures
import errno
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self

from casstore import AsyncStore, BackgroundSave, Info, Store
from casstore._core import Backoff, check_name
from casstore.checkpoints._mirror import Mirror
from casstore.checkpoints._retention import Retention, check_count
from casstore.checkpoints._steps import Infos, Steps, last_written, metas_of
from casstore.errors import CasStoreError, CorruptError, NotFoundError
from casstore.store import Location, blocking_of


class Checkpoints:
    """Saves the states of a run in the background, and deletes those that are not to be kept.

    With none of `keep_last`, `keep_best` and `keep_every`, all are kept. Otherwise a step stays if
    any of them wants it, and the newest always does. `metric` and `mode` say what is best.
    `deltas=True` stores each step as patches against the one before.

    `mirror` is a second store or its location, such as a bucket. Steps are uploaded to it in the
    background and kept there by the same rules, and a step that only it has is fetched on use.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        keep_last: int | None = None,
        keep_best: int = 0,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        deltas: bool = False,
        mirror: Store | AsyncStore | Location | None = None,
    ) -> None:
        self._store = blocking_of(store)
        if not isinstance(deltas, bool):
            raise TypeError(f"deltas must be True or False, not {deltas!r}")
        self._prefix = f"{check_name(name).removesuffix('/')}/"
        self._retention = Retention(keep_last, keep_best, keep_every, metric, mode)
        self._deltas = deltas
        self._last: tuple[int, BackgroundSave] | None = None
        steps_in = partial(Steps, prefix=self._prefix, expired=self._expired)
        self._local = steps_in(self._store)
        prune = None if self._retention.keeps_all else partial(self._prune_or_warn, None)
        self._mirror = None if mirror is None else Mirror(mirror, self._local, steps_in, prune)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._store.__exit__(kind, error, traceback)
        except Exception as failure:
            self._finish_uploads(failure)
            raise
        self._finish_uploads(error)

    def close(self) -> None:
        """Wait for the saves, their pruning and uploads, and raise a failure that nobody has seen.

        If the mirror is behind and cannot be reached, it raises, and may be called again.
        """
        self.__exit__(None, None, None)

    def name(self, step: int) -> str:
        """The name of a step in the store, such as `"run1/100"`."""
        return f"{self._prefix}{check_count('a step', step, 0)}"

    def steps(self) -> list[int]:
        """The steps in the store, and those last seen in the mirror, in numeric order."""
        return sorted({*self._local.listed(), *(self._mirror.seen if self._mirror else ())})

    @property
    def latest(self) -> int | None:
        """The highest step, or None."""
        return max(self.steps(), default=None)

    @property
    def best(self) -> int | None:
        """The step with the best `metric`, or None if none has it. A NaN is never best."""
        if self._retention.metric is None:
            return None
        infos = self._local.infos(fresh=True)
        if self._mirror is not None:
            infos |= self._mirror.infos([step for step in self._mirror.seen if step not in infos])
        return next(iter(self._retention.ranked(metas_of(infos))), None)

    def save(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None = None
    ) -> BackgroundSave:
        """Copy the state's arrays, and return a future while the copy is saved.

        `metrics` may hold tensors of one element. With `deltas`, this waits for the save before.
        """
        step, meta = self._describe(step, metrics)
        base = self._base_for(step)
        saving = self._store.save_in_background(self.name(step), state, meta=meta, base=base)
        return self._track(step, saving)

    def load(self, step: int, **load_options: Any) -> Any:
        """`Store.load` for a step. One that only the mirror has is fetched first."""
        self._fetch_if_absent(step)
        return self._store.load(self.name(step), **load_options)

    def resume(self, **load_options: Any) -> tuple[int, Any] | None:
        """The highest step that loads, and its state. None if the run has no checkpoint.

        Each damaged one gives a warning. If there are some and none loads, it raises. So it does
        if the local store has none and the mirror cannot be reached.
        """
        search = Search(self)
        while (step := search.next_step()) is not None:
            try:
                state = self._store.load(self.name(step), **load_options)
            except Exception as error:
                search.note_failure(step, error)
            else:
                self._upload_leftovers()
                return step, state
        return None

    def follow(self, after: int | None = None, timeout: float | None = None) -> Iterator[int]:
        """Each step above `after`, as it appears. It ends once none has for `timeout` seconds."""
        return _steps_of(Follower(self, after, timeout))

    def prune(self) -> list[int]:
        """Delete the steps that are not to be kept, free their space, and give those steps.

        Saves do this themselves. It is for steps that something else wrote, such as DCP.
        The mirror follows in the background.
        """
        self._local.has_garbage, self._local.known = True, {}
        deleted = self._prune(None)
        if self._mirror is not None:
            self._mirror.prune()
        return deleted

    # The parts that `AsyncCheckpoints` shares

    def _describe(self, step: int, metrics: Mapping[str, Any] | None) -> tuple[int, Any]:
        step, metric = check_count("a step", step, 0), self._retention.metric
        if not isinstance(metrics, Mapping | None):
            raise TypeError(f"metrics is a dict of names to numbers, not {type(metrics).__name__}")
        plain = {key: _plain(value) for key, value in (metrics or {}).items()}
        if plain and metric is not None and not isinstance(plain.get(metric), int | float):
            warnings.warn(
                f"{self.name(step)!r} cannot be best: its metrics have no number {metric!r}",
                stacklevel=3,
            )
        return step, {"step": step, "metrics": plain}

    def _base_for(self, step: int) -> str | None:
        if not self._deltas:
            return None
        if self._last is not None:
            concurrent.futures.wait([self._last[1]])  # only a save that has succeeded is a base
            if step < self._last[0]:  # its pruning may be about to delete the step before this one
                return None
        earlier = max((each for each in self._local.listed() if each <= step), default=None)
        return None if earlier is None else self.name(earlier)

    def _track(self, step: int, saving: BackgroundSave) -> BackgroundSave:
        self._last = step, saving
        saving.add_done_callback(partial(self._after_save, step))
        return saving

    def _after_save(self, step: int, saving: Future[Info]) -> None:
        # Not through `saving.exception()`, after which `close` would not raise it.
        if (error := Future.exception(saving)) is not None:
            self._local.note_written(step)  # it may have landed
            self._local.has_garbage = True
            warnings.warn(f"the save of {self.name(step)!r} failed: {error}", stacklevel=1)
            return
        self._local.note_written(step, saving.result())
        if self._mirror is not None:
            self._mirror.start((step, saving.result()))
        self._prune_or_warn(step)

    def _prune_or_warn(self, saved: int | None) -> None:
        try:
            self._prune(saved)
        except (CasStoreError, OSError) as failure:
            warnings.warn(f"old steps of {self._prefix!r} stay for now: {failure}", stacklevel=1)

    def _prune(self, saved: int | None) -> list[int]:
        if self._retention.keeps_all:
            return []
        infos = self._local.infos()
        if (newest := last_written(infos)) is None:
            return []
        current = newest if saved is None else saved
        if self._last is not None:
            current = min(current, self._last[0])
        expired, held = self._local.expired(infos, current), self._mirror and self._mirror.uploading
        return self._local.delete([step for step in expired if step != held], infos)

    def _expired(self, infos: Infos, current: int) -> list[int]:
        return self._retention.expired(sorted(infos), metas_of(infos), current)

    def _fetch_if_absent(self, step: int) -> None:
        if self._mirror is not None and not self._store.exists(self.name(step)):
            self._mirror.fetch(check_count("a step", step, 0))

    def _upload_leftovers(self) -> None:
        if self._mirror is not None:  # a killed run may have saved more than it uploaded
            self._mirror.start()

    def _finish_uploads(self, pending: BaseException | None) -> None:
        """Wait for the mirror. Its failure is raised, or noted on an error that is `pending`."""
        try:
            if self._mirror is not None:
                self._mirror.finish()
        except Exception as error:
            if pending is None:
                raise
            pending.add_note(f"the upload of {self._prefix!r} to its mirror failed too: {error}")


class Search:
    """The state of one `resume`, whichever way it loads."""

    def __init__(self, run: Checkpoints) -> None:
        self._run, self._mirror = run, run._mirror
        self._failures: dict[int, Exception] = {}
        self._damaged_here: set[int] = set()
        self._there: list[int] = []

    def next_step(self) -> int | None:
        """The highest step that has not failed, once it is in the local store."""
        while True:
            here = self._run._local.listed()
            self._look_at_mirror(may_fail=bool(set(here) - self._failures.keys()))
            if (step := max({*here, *self._there} - self._failures.keys(), default=None)) is None:
                break
            if self._mirror is None or step not in self._there:
                return step
            try:
                self._mirror.fetch(step, over_damage=step in self._damaged_here)
                return step
            except NotFoundError:  # it has been pruned meanwhile
                if step in self._mirror.look():
                    raise
            except CorruptError as error:
                if step in here and step not in self._damaged_here:
                    return step  # only the mirror's is damaged
                self._damaged_here.add(step)
                self.note_failure(step, error)
        if self._failures:
            cause, count = self._failures[max(self._failures)], len(self._failures)
            problem = f"none of the {count} checkpoints of {self._run._prefix!r} loads: {cause}"
            raise CorruptError(problem) from cause
        return None

    def _look_at_mirror(self, *, may_fail: bool) -> None:
        if self._mirror is None:
            return
        try:
            self._there = self._mirror.look()
        except OSError as error:
            if not may_fail:  # a run must not start again because its mirror is away
                raise
            warnings.warn(f"resuming without {self._mirror.location}: {error}", stacklevel=4)
            self._mirror, self._there = None, []

    def note_failure(self, step: int, error: Exception) -> None:
        """Raise the error of a load, unless it is worth trying another copy or another step."""
        name = self._run.name(step)
        is_bad_medium = isinstance(error, OSError) and error.errno in (errno.EIO, errno.EBADMSG)
        if not is_bad_medium and not isinstance(error, CorruptError):
            if not isinstance(error, NotFoundError) or step in self._run._local.listed():
                raise error
        elif step in self._there and step not in self._damaged_here:
            self._damaged_here.add(step)
            warnings.warn(f"taking the checkpoint {name!r} from the mirror: {error}", stacklevel=3)
        else:
            self._failures[step] = error.with_traceback(None)  # its frames hold the arrays
            warnings.warn(f"passing over the checkpoint {name!r}: {error}", stacklevel=3)


class Follower:
    """The state of one `follow`, whichever way it waits."""

    def __init__(self, run: Checkpoints, after: int | None, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
        self._run = run
        self._after = -1 if after is None else check_count("after", after, -1)
        self._timeout = math.inf if timeout is None else timeout
        self._seen: set[int] = set()
        self._idle: tuple[float, Backoff] | None = None

    def next_step(self) -> int | None:
        """The lowest new step. Each is looked up afresh, since a slow caller may lag far behind."""
        steps = {step for step in self._run.steps() if step > self._after}
        if (step := min(steps - self._seen, default=None)) is not None:
            self._seen, self._idle = (self._seen & steps) | {step}, None
        return step

    def next_pause(self) -> float | None:
        """How long to wait before the next look, or None if the time is up."""
        self._idle = self._idle or (time.monotonic() + self._timeout, Backoff(0.01, 1))
        left = self._idle[0] - time.monotonic()
        return min(left, self._idle[1].next_pause()) if left > 0 else None


def _steps_of(follower: Follower) -> Iterator[int]:
    while True:
        if (step := follower.next_step()) is not None:
            yield step
        elif (pause := follower.next_pause()) is not None:
            time.sleep(pause)
        else:
            return


def _plain(value: Any) -> Any:
    """A tensor of one element as a number, and anything else as it is."""
    return value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value
