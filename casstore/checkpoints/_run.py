"""`Checkpoints`, which stores the steps of a run under the names `<run>/<step>`."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self

from casstore import AsyncStore, BackgroundSave, Store
from casstore._core import Base, PerProcess, Repository, check_name
from casstore.checkpoints._following import Follower
from casstore.checkpoints._history import Rollback
from casstore.checkpoints._mirror import Mirror
from casstore.checkpoints._resuming import ResumeSearch
from casstore.checkpoints._retention import Retention, check_count, check_keys
from casstore.checkpoints._saves import Plan, Save, Saves, after_saves
from casstore.checkpoints._steps import Listing, Rules, Steps
from casstore.checkpoints._stored import PARENT, Infos, extended, metas_of
from casstore.errors import CasStoreError, ConflictError, NotFoundError
from casstore.store import Key, Location, blocking_of


class Checkpoints:
    """Saves the states of a training run in the background, and deletes old ones.

    A run has one history. Saving a step at or below existing steps abandons those, if this object
    has loaded, resumed or saved a step. Otherwise it raises `ConflictError`. With `restart=True`,
    there is nothing to resume, and the first save abandons every existing step.

    By default all steps are kept. With `keep_last`, `keep_best` or `keep_every`, a step is kept if
    any of those rules selects it, and the newest step is always kept. `metric` and `mode` rank the
    steps for `keep_best`. A step that only `keep_best` or `keep_every` keeps is reduced to
    `archive_keys`, if given. `deltas=True` stores each step as patches against an earlier step.

    `mirror` is a second store or its location, such as a bucket. Steps are uploaded to it in the
    background, and are kept there by the same rules. A step that only the mirror has is downloaded
    when it is loaded.

    `store` may be a location too. The run then has no steps until a store exists there, and its
    first save creates one.
    """

    def __init__(
        self,
        store: Store | AsyncStore | Location,
        name: str,
        *,
        keep_last: int | None = None,
        keep_best: int = 0,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        deltas: bool = False,
        mirror: Store | AsyncStore | Location | None = None,
        restart: bool = False,
        archive_keys: Sequence[Key] | None = None,
    ) -> None:
        for option, flag in (("deltas", deltas), ("restart", restart)):
            if not isinstance(flag, bool):
                raise TypeError(f"{option} must be True or False, not {flag!r}")
        self._prefix = f"{check_name(name).removesuffix('/')}/"
        keys = check_keys(archive_keys)
        self._retention = Retention(keep_last, keep_best, keep_every, metric, mode, keys)
        self._deltas, self._restart, self._mirror_option = deltas, restart, mirror
        self._source = store if isinstance(store, str | os.PathLike) else blocking_of(store)
        self._opened: dict[None, Steps] = {}  # set once, by an atomic `setdefault`
        self._saves = PerProcess(partial(Saves, self._prefix))
        self._last: Save | None = None
        self._parent: Any = None
        self._has_loaded = self._has_resumed = False
        self._rollback: Plan | None = None  # from its planning to the end of its save
        self._known: set[int] = set()  # the steps that `prune` does not take for new
        self._behind: int | None = None  # where another program is, if it has gone back
        self._mirror: Mirror | None = None
        if mirror is not None:
            self._mirror = Mirror(mirror, self._local, self._prune_or_warn)
        if not self._retention.keeps_all:
            with suppress(OSError):
                self._known = set(self._listing().steps)

    @property
    def _local(self) -> Steps:
        """The run in its store. This creates the store, if only its location was given."""
        if not self._opened:
            store = self._source if isinstance(self._source, Store) else self._open(self._source)
            rules = Rules(self._retention, self._expired)
            self._opened.setdefault(None, Steps(store, self._prefix, rules))
        return self._opened[None]

    def _open(self, location: Location) -> Store:
        return Store(location)

    @property
    def _store(self) -> Store:
        return self._local.store

    def _has_store(self) -> bool:
        if not (self._opened or isinstance(self._source, Store)):
            try:
                Store(self._source, read_only=True)
            except NotFoundError:
                return False
        return True

    def _listing(self) -> Listing:
        return self._local.listing() if self._has_store() else Listing()

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._options() | {"restart": self._is_restart_due()}
        return partial(Checkpoints, **options), (self._source, self._prefix)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._finish_saves(error)
        except Exception as failure:
            self._finish_uploads(failure)
            raise
        self._finish_uploads(error)

    def close(self) -> None:
        """Wait for all saves, pruning and uploads. Raise this run's errors that nobody retrieved.

        This also raises if the mirror lacks a step and is unreachable. Call it again to retry.
        """
        self.__exit__(None, None, None)

    def name(self, step: int) -> str:
        """Return the name of a step in the store, such as `"run1/100"`."""
        return f"{self._prefix}{check_count('a step', step, 0)}"

    def steps(self) -> list[int]:
        """Return the steps of the run's history, in numeric order.

        They include this object's saves that are in flight, and the steps last seen in the mirror.
        """
        saves = self._saves().in_flight()
        return sorted(after_saves(dict.fromkeys(self._stored_steps(self._listing())), saves))

    @property
    def latest(self) -> int | None:
        """The highest step, or None."""
        return max(self.steps(), default=None)

    @property
    def best(self) -> int | None:
        """The step with the best `metric`, or None if none has it. A NaN is never best."""
        if self._retention.metric is None or not self._has_store():
            return None
        saves, listing = self._saves().in_flight(), self._listing()
        infos = self._local.infos(listing.steps, fresh=True)
        if self._mirror is not None:
            others = [step for step in self._mirror.steps(listing.history) if step not in infos]
            infos |= self._mirror.infos(others)
        return next(iter(self._retention.ranked(after_saves(metas_of(infos), saves))), None)

    def save(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None = None
    ) -> BackgroundSave:
        """Copy the state's arrays, start saving the copy, and return a future for the save.

        `metrics` may contain tensors with one element. With `deltas=True`, and around a rollback,
        this first waits for the previous save. A rollback takes effect when its save commits.
        """
        step, meta = self._step_and_meta(step, state, metrics)
        plan = self._plan(step, meta)
        try:
            future = self._store.save_in_background(
                self.name(step), state, meta=plan.meta, base=plan.base
            )
        except BaseException:
            self._end(plan)
            raise
        return self._track(step, future, plan)

    def load(self, step: int, **load_options: Any) -> Any:
        """Load a step with the options of `Store.load`. Download it if only the mirror has it."""
        name = self._locate(step)
        state = self._store.load(name, **load_options)
        self._has_loaded = True
        return state

    def resume(self, **load_options: Any) -> tuple[int, Any] | None:
        """Return the highest step that loads and its state, or None if the run has no checkpoint.

        Archived steps are passed over, and a damaged step is skipped with a warning. If there are
        steps and none loads, this raises. It also raises if the local store has no usable step and
        the mirror is unreachable.
        """
        search = self._start_resuming()
        while search and (step := search.next_step()) is not None:
            try:
                state = self._store.load(self.name(step), **load_options)
            except Exception as error:
                search.record_failure(step, error)
            else:
                self._record_resume()
                return step, state
        return None

    def follow(
        self, after: int | None = None, timeout: float | None = None, *, newest: bool = False
    ) -> Iterator[int]:
        """Yield each step above `after` as it appears, and again if it is saved anew.

        With `newest`, skip to the newest step each time. Stop after `timeout` seconds with none.
        """
        return iter(self._follower(after, timeout, newest))

    def rewind(self, step: int) -> None:
        """Abandon the steps above `step`, atomically. The mirror follows in the background."""
        self._abandon(check_count("a step", step, 0) + 1)

    def fork(self, step: int, name: str) -> "Checkpoints":
        """Start the new run `name` from a step, and return it with this run's options.

        The step keeps its number and shares its chunks. The `meta` of each step of the new run has
        `"parent": {"run": ..., "step": ...}`. Raises `ConflictError` if that run has steps.
        """
        source = self._locate(step)
        fork = Checkpoints(self._store, name, **self._options())
        fork._start_from(source, check_count("a step", step, 0))
        return fork

    def delete(self, step: int) -> None:
        """Delete a step, here and in the mirror, and free its space."""
        name, step = self.name(step), check_count("a step", step, 0)
        self._saves().wait()
        if step not in self.steps():
            raise NotFoundError(f"{name!r} is not a step of the run: {self._describe_steps()}")
        local, identities = self._local, set[str]()
        if (info := local.infos([step], fresh=True).get(step)) is not None:
            identities.add(info.identity)
        elif self._mirror is not None:
            identities |= self._mirror.identities(step)
        deletions = frozenset((step, each) for each in identities or {os.urandom(16).hex()})
        local.changing(lambda: local.apply_deletions(local.settle(), deletions))
        self._finish_change()

    def prune(self) -> list[int]:
        """Delete the steps that no rule keeps, free their space, and return those steps.

        Every save prunes by itself. Call this for steps that another program wrote, such as DCP.
        The mirror is pruned in the background.
        """
        if not self._has_store():
            return []
        self._local.forget()
        self._notice_other_program()
        deleted = self._prune()
        self._local.space.finish()
        if self._mirror is not None:
            self._mirror.prune()
        return deleted

    # Reading. `AsyncCheckpoints` also calls the methods from here on.

    def _stored_steps(self, listing: Listing) -> set[int]:
        return {*listing.steps, *(self._mirror.steps(listing.history) if self._mirror else ())}

    def _describe_steps(self) -> str:
        steps = self.steps()
        return f"its steps are from {steps[0]} to {steps[-1]}" if steps else "it has no steps"

    def _locate(self, step: int) -> str:
        """Return a step's name, once the local store has the step if the history has it at all."""
        name, step = self.name(step), check_count("a step", step, 0)
        if any(
            step == s.step or s.plan.first_abandoned is not None for s in self._saves().in_flight()
        ):
            self._saves().wait()
        if not self._has_store():
            raise NotFoundError(f"there is no {name!r}, since there is no store at {self._source}")
        if self._local.is_abandoned(step):
            raise NotFoundError(f"{name!r} was abandoned when the run went back")
        if self._mirror is not None and not self._store.exists(name):
            self._mirror.refresh()
            if step in self._mirror.steps(self._listing().history):
                self._mirror.fetch(step)
                self._known.add(step)
        return name

    def _start_resuming(self) -> ResumeSearch | None:
        self._saves().wait()
        if self._is_restart_due() or not self._has_store():
            return None
        if not Repository.of(self._store).read_only:
            with suppress(ConflictError, OSError):  # a killed run may have left a rollback untidy
                self._local.changing(self._local.settle)
        return ResumeSearch(self._local, self._mirror)

    def _record_resume(self) -> None:
        self._has_resumed = True
        if self._mirror is not None:  # a killed run may have saved more than it uploaded
            self._known.update(self._local.last_listing.steps)
            self._mirror.start()

    def _follower(self, after: int | None, timeout: float | None, newest: bool) -> Follower:
        return Follower(
            lambda: self._local if self._has_store() else None, self._mirror, after, timeout, newest
        )

    # Saving

    def _step_and_meta(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None
    ) -> tuple[int, dict[str, Any]]:
        step = check_count("a step", step, 0)
        if not isinstance(metrics, Mapping | None):
            raise TypeError(f"metrics is a dict of names to numbers, not {type(metrics).__name__}")
        for key, *_ in self._retention.archive_keys or ():
            if type(state) is dict and key not in state:
                raise ValueError(
                    f"archive_keys has {key!r}, but the state's keys are {list(state)}"
                )
        plain = {key: _plain(value) for key, value in (metrics or {}).items()}
        self._check_metrics(step, plain)
        return step, {"step": step, "metrics": plain}

    def _check_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        metric = self._retention.metric
        if metrics and metric is not None and not isinstance(metrics.get(metric), int | float):
            warnings.warn(
                f"{self.name(step)!r} cannot be best: its metrics have no number {metric!r}",
                stacklevel=4,
            )

    def _is_restart_due(self) -> bool:
        last = self._last
        has_failed = last is not None and last.plan.first_abandoned == 0 and bool(last.failure)
        return self._restart and (last is None or has_failed)

    def _may_go_back(self) -> bool:
        return self._restart or self._has_loaded or self._has_resumed or self._last is not None

    def _plan(self, step: int, meta: dict[str, Any]) -> Plan:
        """Check that a step may be saved, and prepare the rollback if it is one."""
        local, mirror, last = self._local, self._mirror, self._last
        Repository.of(local.store).require_writable()
        is_next = last is not None and last.step < step and last.plan.first_abandoned is None
        if local.space.is_starved:
            self._saves().wait()
            local.space.finish()
        if is_next and not self._deltas and self._rollback is None and local.is_slow_to_list:
            return Plan(self._with_parent(meta))
        if self._deltas or not is_next:  # a base must be stored before it is used
            self._saves().wait()
        is_restart, listing = self._is_restart_due(), local.listing()
        first = 0 if is_restart else step
        leaving = sorted(each for each in self._stored_steps(listing) if each >= first)
        if leaving and not self._may_go_back():
            raise ConflictError(
                f"{self.name(step)!r} is not saved, since the run has reached step {leaving[-1]}: "
                "call resume() to continue it, pass restart=True to abandon its steps, or choose "
                "another name"
            )
        if last is None and not is_restart and listing.steps:
            newest = metas_of(local.infos(listing.steps[-1:])).get(listing.steps[-1])
            self._parent = newest.get(PARENT) if isinstance(newest, dict) else None
        # A mirror that cannot be reached may have later steps, which the user means to leave.
        is_deliberate = is_restart or (self._has_loaded and not self._has_resumed)
        is_blind = mirror is not None and mirror.is_unknown and is_deliberate
        is_rollback = bool(leaving) or (is_blind and (last is None or bool(last.failure)))
        # A step that this object saves twice in a row is simply replaced.
        is_repeat = last is not None and leaving == [last.step] == [step] and not last.failure
        if mirror is not None:
            mirror.expect_save(step)

        def prepare() -> Plan:
            settled = local.settle(withdraw=True)
            self._rollback = None
            if is_rollback and not (is_repeat and mirror is None):
                rollback = Rollback.new(first, sets_aside=not is_repeat)
                local.roll_back(settled, (rollback,), trigger=step)
            plan = Plan(
                self._with_parent(meta),
                None if is_restart else self._base_for(step, settled.steps),
                first if is_rollback else None,
                local.space.note([self.name(step)]) if is_rollback else None,
            )
            self._rollback = plan if is_rollback else None
            return plan

        if is_rollback or self._rollback is not None or listing.record.change is not None:
            self._saves().wait()
            return local.changing(prepare)
        return Plan(self._with_parent(meta), self._base_for(step, listing.steps))

    def _with_parent(self, meta: dict[str, Any]) -> dict[str, Any]:
        return meta if self._parent is None else meta | {PARENT: self._parent}

    def _base_for(self, step: int, steps: list[int]) -> str | None:
        """Return the name to store `step` as patches against, or None to store it whole."""
        earlier, retention = [each for each in steps if each < step], self._retention
        if not (self._deltas and earlier):
            return None
        base, lasting = retention.base_for(step, earlier)
        name = self.name(base)
        return name if lasting is None else Base(name, retention.patch_share, lasting)

    def _track(self, step: int, future: BackgroundSave, plan: Plan) -> BackgroundSave:
        self._last = save = Save(step, future, plan)
        self._saves().add(save)
        self._known.add(step)
        future.add_done_callback(lambda _: self._after_save(save))
        return future

    def _end(self, plan: Plan) -> None:
        """Let pruning continue, after a planned save has committed or failed."""
        if self._rollback is plan:
            self._rollback = None
        if plan.replaced is not None:
            self._local.space.release(plan.replaced)

    def _after_save(self, save: Save) -> None:
        self._local.forget(save.step)
        self._end(save.plan)
        if save.failure is not None:
            warnings.warn(
                f"the save of {self.name(save.step)!r} failed: {save.failure}", stacklevel=1
            )
            return
        self._saves().remove(save)
        self._behind = None
        if self._mirror is not None:
            self._mirror.start(save.future.result().version)
        listing = self._local.last_listing
        is_untidy = (
            save.plan.first_abandoned is not None or listing.record.change or listing.abandoned
        )
        if is_untidy or not self._retention.keeps_all:
            self._prune_or_warn()

    def _finish_saves(self, pending: BaseException | None) -> None:
        """Wait for the saves. Raise their first error, or add the errors as notes to `pending`."""
        if not self._opened:
            return
        self._store._background().wait()
        self._local.space.finish()
        self._saves().raise_unseen_failure(pending)

    def _finish_uploads(self, pending: BaseException | None) -> None:
        """Wait for the uploads. Raise their error, or add it as a note to the error `pending`."""
        try:
            if self._mirror is not None:
                self._mirror.finish()
                self._local.space.finish()  # a step may have been pruned after its upload
        except Exception as error:
            if pending is None:
                raise
            pending.add_note(f"the upload of {self._prefix!r} to its mirror failed too: {error}")

    # Changing the history

    def _abandon(self, first: int) -> None:
        self._saves().wait()
        steps = self.steps()
        if not steps or 0 < first <= steps[0]:
            problem = f"the run {self._prefix!r} has no step to go back to"
            raise NotFoundError(f"{problem}: {self._describe_steps()}")
        local, rollback = self._local, Rollback.new(first)
        if steps[-1] >= first or (self._mirror is not None and self._mirror.is_unknown):
            local.changing(lambda: local.roll_back(local.settle(withdraw=True), (rollback,)))
            self._behind = self._rollback = None
            self._known = {step for step in self._known if step < first}
            self._finish_change()

    def _finish_change(self) -> None:
        if self._mirror is not None:
            self._mirror.start()
        self._local.space.finish()

    def _options(self) -> dict[str, Any]:
        return vars(self._retention) | {"deltas": self._deltas, "mirror": self._mirror_option}

    def _start_from(self, source: str, step: int) -> None:
        """Make a step of another run the first step of this one."""
        if self._mirror is not None and self._mirror.is_unknown:
            self._mirror.refresh()  # it may have a run of this name
        if self.steps():
            problem = f"the run {self._prefix!r} exists already ({self._describe_steps()})"
            raise ConflictError(f"{problem}: choose another name for the fork")
        parent = {"run": source.rpartition("/")[0], "step": step}
        meta = extended(self._store.info(source).meta, step, **{PARENT: parent})
        with self._store.writer(self.name(step), source=source, meta=meta, overwrite=False):
            pass
        self._known.add(step)
        if self._mirror is not None:
            self._mirror.start()

    # Pruning

    def _notice_other_program(self) -> None:
        """Keep the newest steps of another program that has gone back without `rewind`."""
        steps = set(self._listing().steps)
        new, self._known = (
            steps - self._known,
            steps | {each.step for each in self._saves().in_flight()},
        )
        if new:
            self._behind = max(new) if max(new) < max(steps) else None
        if new and self._behind is not None and not self._retention.keeps_all:
            warnings.warn(
                f"{self.name(self._behind)!r} is new, but the run has reached step {max(steps)}: "
                "call rewind() before another program saves earlier steps. Otherwise resume() "
                "returns the old ones",
                stacklevel=3,
            )

    def _prune_or_warn(self) -> None:
        try:
            self._prune()
        except (CasStoreError, OSError) as failure:
            warnings.warn(f"could not prune the run {self._prefix!r}: {failure}", stacklevel=1)

    def _prune(self) -> list[int]:
        local = self._local

        def prune() -> list[int]:
            if self._rollback is not None:  # the old history must not decide which steps stay
                return []
            listing = local.settle()
            # A step that is in flight may be visible before it is durable.
            steps = set(listing.steps).difference(each.step for each in self._saves().in_flight())
            if not steps:
                return []
            infos = {} if self._retention.keeps_all else local.infos(steps)
            current = self._behind if self._behind in steps else None
            current = max(metas_of(infos) or steps) if current is None else current
            return local.prune(
                listing, infos, current, busy=self._mirror.uploading if self._mirror else None
            )

        return local.changing(prune)

    def _expired(self, infos: Infos, current: int) -> list[int]:
        return self._retention.expired(sorted(infos), metas_of(infos), current)


def _plain(value: Any) -> Any:
    """Return a tensor with one element as a number, and any other value unchanged."""
    return value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value
