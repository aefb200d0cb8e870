"""`Checkpoints`, which stores the steps of a run under the names `<run>/<step>`."""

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
    """Saves the states of a training run in the background, and deletes old ones.

    By default all steps are kept. With `keep_last`, `keep_best` or `keep_every`, a step is kept if
    any of those rules selects it, and the newest step is always kept. `metric` and `mode` rank the
    steps for `keep_best`. `deltas=True` stores each step as patches against the step before.

    `mirror` is a second store or its location, such as a bucket. Steps are uploaded to it in the
    background, and are kept there by the same rules. A step that only the mirror has is downloaded
    when it is loaded.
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
        """Wait for all saves, pruning and uploads. Raise any error that has not been retrieved.

        This also raises if the mirror lacks a step and is unreachable. Call it again to retry.
        """
        self.__exit__(None, None, None)

    def name(self, step: int) -> str:
        """Return the name of a step in the store, such as `"run1/100"`."""
        return f"{self._prefix}{check_count('a step', step, 0)}"

    def steps(self) -> list[int]:
        """Return the steps in the store and those last seen in the mirror, in numeric order."""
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
        """Copy the state's arrays, start saving the copy, and return a future for the save.

        `metrics` may contain tensors with one element. With `deltas=True`, this first waits for the
        previous save.
        """
        step, meta = self._step_and_meta(step, metrics)
        base = self._base_for(step)
        saving = self._store.save_in_background(self.name(step), state, meta=meta, base=base)
        return self._track(step, saving)

    def load(self, step: int, **load_options: Any) -> Any:
        """Load a step with the options of `Store.load`. Download it if only the mirror has it."""
        self._fetch_if_absent(step)
        return self._store.load(self.name(step), **load_options)

    def resume(self, **load_options: Any) -> tuple[int, Any] | None:
        """Return the highest step that loads and its state, or None if the run has no checkpoint.

        A damaged step is skipped with a warning. If there are steps and none loads, this raises
        `CorruptError`. It also raises if the local store has no usable step and the mirror is
        unreachable.
        """
        search = ResumeSearch(self)
        while (step := search.next_step()) is not None:
            try:
                state = self._store.load(self.name(step), **load_options)
            except Exception as error:
                search.record_failure(step, error)
            else:
                self._start_uploads()
                return step, state
        return None

    def follow(self, after: int | None = None, timeout: float | None = None) -> Iterator[int]:
        """Yield each step above `after` as it appears. Stop after `timeout` seconds with none."""
        return _steps_of(Follower(self, after, timeout))

    def prune(self) -> list[int]:
        """Delete the steps that no rule keeps, free their space, and return those steps.

        Every save prunes by itself. Call this for steps that another program wrote, such as DCP.
        The mirror is pruned in the background.
        """
        self._local.has_garbage, self._local.cached_infos = True, {}
        deleted = self._prune(None)
        if self._mirror is not None:
            self._mirror.prune()
        return deleted

    # `AsyncCheckpoints` also calls the methods below.

    def _step_and_meta(self, step: int, metrics: Mapping[str, Any] | None) -> tuple[int, Any]:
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
        """Return the name to store `step` as patches against, or None to store it whole."""
        if not self._deltas:
            return None
        if self._last is not None:
            concurrent.futures.wait([self._last[1]])  # a base must be stored before it is used
            if step < self._last[0]:  # a rollback: the last save's pruning may delete the base
                return None
        earlier = max((other for other in self._local.listed() if other <= step), default=None)
        return None if earlier is None else self.name(earlier)

    def _track(self, step: int, saving: BackgroundSave) -> BackgroundSave:
        self._last = step, saving
        saving.add_done_callback(partial(self._after_save, step))
        return saving

    def _after_save(self, step: int, saving: Future[Info]) -> None:
        # `saving.exception()` would mark the error as seen, and then `close` would not raise it.
        if (error := Future.exception(saving)) is not None:
            self._local.record_write(step)  # the save may still have committed
            self._local.has_garbage = True
            warnings.warn(f"the save of {self.name(step)!r} failed: {error}", stacklevel=1)
            return
        self._local.record_write(step, saving.result())
        if self._mirror is not None:
            self._mirror.start((step, saving.result()))
        self._prune_or_warn(step)

    def _prune_or_warn(self, saved: int | None) -> None:
        try:
            self._prune(saved)
        except (CasStoreError, OSError) as failure:
            warnings.warn(f"could not prune the run {self._prefix!r}: {failure}", stacklevel=1)

    def _prune(self, saved: int | None) -> list[int]:
        if self._retention.keeps_all:
            return []
        infos = self._local.infos()
        if (newest := last_written(infos)) is None:
            return []
        current = newest if saved is None else saved
        if self._last is not None:
            current = min(current, self._last[0])
        expired = self._local.expired(infos, current)
        uploading = self._mirror.uploading if self._mirror else None
        return self._local.delete([step for step in expired if step != uploading], infos)

    def _expired(self, infos: Infos, current: int) -> list[int]:
        return self._retention.expired(sorted(infos), metas_of(infos), current)

    def _fetch_if_absent(self, step: int) -> None:
        if self._mirror is not None and not self._store.exists(self.name(step)):
            self._mirror.fetch(check_count("a step", step, 0))

    def _start_uploads(self) -> None:
        if self._mirror is not None:  # a killed run may have saved more than it uploaded
            self._mirror.start()

    def _finish_uploads(self, pending: BaseException | None) -> None:
        """Wait for the uploads. Raise their error, or add it as a note to the error `pending`."""
        try:
            if self._mirror is not None:
                self._mirror.finish()
        except Exception as error:
            if pending is None:
                raise
            pending.add_note(f"the upload of {self._prefix!r} to its mirror failed too: {error}")


class ResumeSearch:
    """Chooses the steps that one `resume` tries, for both the blocking and the async form."""

    def __init__(self, run: Checkpoints) -> None:
        self._run, self._mirror = run, run._mirror
        self._failures: dict[int, Exception] = {}
        self._damaged_locally: set[int] = set()
        self._mirrored: list[int] = []

    def next_step(self) -> int | None:
        """Return the highest step that has not failed, after downloading it if necessary."""
        while True:
            local = self._run._local.listed()
            self._list_mirror(may_fail=bool(set(local) - self._failures.keys()))
            if not (candidates := {*local, *self._mirrored} - self._failures.keys()):
                break
            step = max(candidates)
            if self._mirror is None or step not in self._mirrored:
                return step
            try:
                self._mirror.fetch(step, replace_damaged=step in self._damaged_locally)
                return step
            except NotFoundError:  # the step may have been pruned meanwhile
                if step in self._mirror.refresh():
                    raise
            except CorruptError as error:
                if step in local and step not in self._damaged_locally:
                    return step  # only the mirror's copy is damaged
                self._damaged_locally.add(step)
                self.record_failure(step, error)
        if self._failures:
            cause, count = self._failures[max(self._failures)], len(self._failures)
            problem = f"none of the {count} checkpoints of {self._run._prefix!r} loads: {cause}"
            raise CorruptError(problem) from cause
        return None

    def _list_mirror(self, *, may_fail: bool) -> None:
        if self._mirror is None:
            return
        try:
            self._mirrored = self._mirror.refresh()
        except OSError as error:
            if not may_fail:  # a run must not restart from zero because its mirror is unreachable
                raise
            warnings.warn(f"resuming without {self._mirror.location}: {error}", stacklevel=4)
            self._mirror, self._mirrored = None, []

    def record_failure(self, step: int, error: Exception) -> None:
        """Record that a load failed. Raise `error` unless another copy or step is worth trying."""
        name = self._run.name(step)
        is_bad_medium = isinstance(error, OSError) and error.errno in (errno.EIO, errno.EBADMSG)
        if not is_bad_medium and not isinstance(error, CorruptError):
            if not isinstance(error, NotFoundError) or step in self._run._local.listed():
                raise error
        elif step in self._mirrored and step not in self._damaged_locally:
            self._damaged_locally.add(step)
            warnings.warn(f"taking the checkpoint {name!r} from the mirror: {error}", stacklevel=3)
        else:
            self._failures[step] = error.with_traceback(None)  # the frames would keep arrays alive
            warnings.warn(f"skipping the checkpoint {name!r}: {error}", stacklevel=3)


class Follower:
    """The state of one `follow`, for both the blocking and the async form."""

    def __init__(self, run: Checkpoints, after: int | None, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
        self._run = run
        self._after = -1 if after is None else check_count("after", after, -1)
        self._timeout = math.inf if timeout is None else timeout
        self._seen: set[int] = set()
        self._idle: tuple[float, Backoff] | None = None

    def next_step(self) -> int | None:
        """Return the lowest new step. List the steps each time, as old ones may be pruned."""
        steps = {step for step in self._run.steps() if step > self._after}
        if (step := min(steps - self._seen, default=None)) is not None:
            self._seen, self._idle = (self._seen & steps) | {step}, None
        return step

    def next_pause(self) -> float | None:
        """Return the seconds to wait before the next listing, or None after the timeout."""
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
    """Return a tensor with one element as a number, and any other value unchanged."""
    return value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value
