"""`Checkpoints`, which stores the steps of a run under the names `<run>/<step>`."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from typing import Any, Literal, Self, TypeVar

from casstore import AsyncStore, BackgroundSave, Store
from casstore._core import Repository, Request, check_name
from casstore.checkpoints._distributed import RankState, Staging
from casstore.checkpoints._following import Follower
from casstore.checkpoints._mirror import Mirror
from casstore.checkpoints._planning import Planner
from casstore.checkpoints._ranks import Ranks
from casstore.checkpoints._restoring import check_state, load_on_each_rank, restore
from casstore.checkpoints._resuming import ResumeSearch
from casstore.checkpoints._retention import Retention, check_count, check_keys
from casstore.checkpoints._saves import Plan, Save
from casstore.checkpoints._states import with_state_dicts
from casstore.checkpoints._steps import Rules
from casstore.checkpoints._stored import Infos, metas_of
from casstore.checkpoints._upkeep import Upkeep
from casstore.checkpoints._view import RunView
from casstore.errors import ConflictError
from casstore.store import Key, Location, blocking_of

R = TypeVar("R")
_Share = tuple[int, dict[str, Any], RankState]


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

    With `distributed=True`, every rank of a torch job makes this object and the same calls on it,
    and the state may be sharded. Only `steps`, `latest`, `best`, `load` and `follow` need no other
    rank.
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
        distributed: bool = False,
    ) -> None:
        for option, flag in (
            ("deltas", deltas),
            ("restart", restart),
            ("distributed", distributed),
        ):
            if not isinstance(flag, bool):
                raise TypeError(f"{option} must be True or False, not {flag!r}")
        self._prefix = f"{check_name(name).removesuffix('/')}/"
        keys = check_keys(archive_keys)
        self._retention = self._new_retention(keep_last, keep_best, keep_every, metric, mode, keys)
        self._other_options = {"deltas": deltas, "mirror": mirror, "distributed": distributed}
        source = store if isinstance(store, str | os.PathLike) else blocking_of(store)
        rules = Rules(self._retention, self._expired)
        self._view = view = RunView(source, self._prefix, rules, self._open)
        self._planner = Planner(view, deltas=deltas, restart=restart)
        self._upkeep = Upkeep(view, self._planner)
        self._is_distributed, self._ranks, self._staging = distributed, Ranks(), Staging()
        if distributed:
            from casstore.checkpoints._gloo import GlooRanks

            self._ranks = GlooRanks()
        if mirror is not None:
            view.mirror = Mirror(mirror, view.local, self._upkeep.prune_or_warn)
        if not self._retention.keeps_all:
            with suppress(OSError):
                view.known = set(view.listing().steps)

    def _new_retention(self, *rules: Any) -> Retention:
        return Retention(*rules)

    def _open(self, location: Location) -> Store:
        return Store(location)

    @property
    def _store(self) -> Store:
        return self._view.local.store

    @property
    def _mirror(self) -> Mirror | None:
        return self._view.mirror

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = self._options() | {"restart": self._planner.is_restart_due()}
        return partial(Checkpoints, **options), (self._view.source, self._prefix)

    def __enter__(self) -> Self:
        self._ranks.connect()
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
        return self._view.name(step)

    def steps(self) -> list[int]:
        """Return the steps of the run's history, in numeric order.

        They include this object's saves that are in flight, and the steps last seen in the mirror.
        """
        return self._view.steps()

    @property
    def latest(self) -> int | None:
        """The highest step, or None."""
        return max(self.steps(), default=None)

    @property
    def best(self) -> int | None:
        """The step with the best `metric`, or None if none has it. A NaN is never best."""
        return self._view.best()

    def save(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None = None
    ) -> BackgroundSave:
        """Copy the state's arrays, start saving the copy, and return a future for the save.

        A module, an optimizer or any other object with `state_dict()` is saved as its state dict.
        `metrics` may contain tensors with one element. With `deltas=True`, and around a rollback,
        this first waits for the previous save. A rollback takes effect when its save commits.
        """
        if self._is_distributed:
            with self._sharing_errors():
                share = self._share_of(step, state, metrics)
            return self._save_share(*share)
        state = with_state_dicts(state)
        step, meta = self._step_and_meta(step, state, metrics)
        plan = self._planner.plan(step, meta)
        try:
            future = self._store.save_in_background(
                self.name(step), state, meta=plan.meta, base=plan.base
            )
        except BaseException:
            self._planner.end(plan)
            raise
        return self._track(step, future, plan)

    def restore(self, state: Any, *, step: int | None = None) -> int | None:
        """Load the step that `resume` would choose into `state`, and return that step or None.

        Modules, optimizers and other objects with `load_state_dict()` are updated, arrays are
        filled, and plain data is replaced in its dict or list. Only the top-level keys of `state`
        are read. With `step`, load that step or raise.
        """
        with self._sharing_errors():
            check_state(state, is_distributed=self._is_distributed)

        def load(name: str) -> None:
            restore(Repository.of(self._store), name, state, self._ranks)

        if step is None:
            return (self._resume(load) or (None,))[0]
        load(self._lead(f"restore {self.name(step)!r}", partial(self._view.locate, step)))
        self._planner.has_loaded = True
        return check_count("a step", step, 0)

    def load(self, step: int, **load_options: Any) -> Any:
        """Load a step with the options of `Store.load`. Download it if only the mirror has it."""
        name = self._view.locate(step)
        state = self._store.load(name, **load_options)
        self._planner.has_loaded = True
        return state

    def resume(self, **load_options: Any) -> tuple[int, Any] | None:
        """Return the highest step that loads and its state, or None if the run has no checkpoint.

        Archived steps are passed over, and a damaged step is skipped with a warning. If there are
        steps and none loads, this raises. It also raises if the local store has no usable step and
        the mirror is unreachable.
        """
        if not self._is_distributed:
            return self._resume(lambda name: self._store.load(name, **load_options))
        with self._sharing_errors():
            request = Request(**load_options)
        return self._resume(
            lambda name: load_on_each_rank(Repository.of(self._store), name, request, self._ranks)
        )

    def follow(
        self, after: int | None = None, timeout: float | None = None, *, newest: bool = False
    ) -> Iterator[int]:
        """Yield each step above `after` as it appears, and again if it is saved anew.

        With `newest`, skip to the newest step each time. Stop after `timeout` seconds with none.
        """
        return iter(self._follower(after, timeout, newest))

    def rewind(self, step: int) -> None:
        """Abandon the steps above `step`, atomically. The mirror follows in the background."""
        first = check_count("a step", step, 0) + 1
        self._lead(f"rewind to {self.name(step)!r}", partial(self._upkeep.abandon, first))

    def fork(self, step: int, name: str) -> "Checkpoints":
        """Start the new run `name` from a step, and return it with this run's options.

        The step keeps its number and shares its chunks. The `meta` of each step of the new run has
        `"parent": {"run": ..., "step": ...}`. Raises `ConflictError` if that run has steps.
        """
        source = self._lead(f"fork {self.name(step)!r}", partial(self._view.locate, step))
        fork = Checkpoints(self._store, name, **self._options())
        start = partial(fork._upkeep.start_from, source, check_count("a step", step, 0))
        fork._lead(f"start {name!r}", start)
        return fork

    def delete(self, step: int) -> None:
        """Delete a step, here and in the mirror, and free its space."""
        self._lead(f"delete {self.name(step)!r}", partial(self._upkeep.delete, step))

    def prune(self) -> list[int]:
        """Delete the steps that no rule keeps, free their space, and return those steps.

        Every save prunes by itself. Call this for steps that another program wrote, such as DCP.
        The mirror is pruned in the background.
        """
        return self._lead("prune", self._upkeep.prune_on_request)

    # `AsyncCheckpoints` also calls the methods from here on.

    def _sharing_errors(self) -> AbstractContextManager[None]:
        return self._ranks.sharing_errors(self._view.saves().wait)

    def _lead(self, call: str, work: Callable[[], R]) -> R:
        """Do some work on rank 0, and give its outcome to all ranks."""
        if not self._is_distributed:
            return work()
        self._view.saves().wait()
        mirror = self._mirror
        result, seen = self._ranks.lead(call, lambda: (work(), mirror.seen if mirror else None))
        if mirror is not None and not self._ranks.is_leader:
            mirror.seen = seen
        return result

    # Resuming

    def _start_resuming(self) -> ResumeSearch | None:
        self._view.saves().wait()
        if self._planner.is_restart_due() or not self._view.has_store():
            return None
        if not Repository.of(self._store).read_only:
            with suppress(ConflictError, OSError):  # a killed run may have left a rollback untidy
                self._view.local.changing(self._view.local.settle)
        return ResumeSearch(self._view.local, self._mirror)

    def _resume(self, load: Callable[[str], R]) -> tuple[int, R] | None:
        """Try steps until `load` works on all ranks. Rank 0 chooses them."""
        start = cache(self._start_resuming)  # only rank 0 calls it

        def next_step(failure: tuple[int, Exception] | None) -> int | None:
            if (search := start()) is None:
                return None
            if failure is not None:
                search.record_failure(*failure)
            return search.next_step()

        failure: tuple[int, Exception] | None = None
        while (step := self._lead("resume", partial(next_step, failure))) is not None:
            failure = None  # it may hold the arrays of the failed load
            try:
                state = load(self.name(step))
            except Exception as error:
                if not self._ranks.is_connected:
                    raise
                failure = step, error
            else:
                self._record_resume()
                return step, state
        return None

    def _record_resume(self) -> None:
        self._planner.has_resumed = True
        # A killed run may have saved more than it uploaded.
        if self._mirror is not None and self._ranks.is_leader:
            self._view.known.update(self._view.local.last_listing.steps)
            self._mirror.start()

    def _follower(self, after: int | None, timeout: float | None, newest: bool) -> Follower:
        view = self._view
        return Follower(
            lambda: view.local if view.has_store() else None, view.mirror, after, timeout, newest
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
        meta = {"step": step, "metrics": plain}
        if self._retention.metric is not None:
            meta["best_by"] = {"metric": self._retention.metric, "mode": self._retention.mode}
        return step, meta

    def _check_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        metric = self._retention.metric
        if metrics and metric is not None and not isinstance(metrics.get(metric), int | float):
            warnings.warn(
                f"{self.name(step)!r} cannot be best: its metrics have no number {metric!r}",
                stacklevel=4,
            )

    def _may_go_back(self) -> bool:
        return self._planner.may_go_back()

    def _share_of(self, step: int, state: Any, metrics: Mapping[str, Any] | None) -> _Share:
        self._ranks.require_connected()
        return *self._step_and_meta(step, state, metrics), RankState(
            state, self._ranks, self._staging
        )

    def _save_share(self, step: int, meta: dict[str, Any], share: RankState) -> BackgroundSave:
        plan, name, ranks = Plan(meta), self.name(step), self._ranks
        try:
            with self._sharing_errors():
                if ranks.is_leader:
                    plan = self._planner.plan(step, meta)
                # Every rank takes part in this round once, either now or in the background.
                sent = plan._replace(replaced=None)
                agree = cache(partial(ranks.exchange, f"save {name!r}", None, lambda _: sent))
                if not self._planner.is_next(step):  # it may be refused, or be a rollback
                    self._view.saves().wait()
                    agreed = agree()
                    plan = plan if ranks.is_leader else agreed
                future = share.save_in_background(self._store, name, plan.meta, plan.base, agree)
        except BaseException:
            self._planner.end(plan)
            raise
        return self._track(step, future, plan)

    def _track(self, step: int, future: BackgroundSave, plan: Plan) -> BackgroundSave:
        self._planner.last = save = Save(step, future, plan)
        self._view.saves().add(save)
        self._view.known.add(step)
        future.add_done_callback(lambda _: self._after_save(save))
        return future

    def _after_save(self, save: Save) -> None:
        self._view.local.forget(save.step)
        self._planner.end(save.plan)
        if save.failure is not None:
            warnings.warn(
                f"the save of {self.name(save.step)!r} failed: {save.failure}", stacklevel=1
            )
            return
        self._view.saves().remove(save)
        if self._ranks.is_leader:
            self._upkeep.after_save(save)

    def _finish_saves(self, pending: BaseException | None) -> None:
        """Wait for the saves. Raise their first error, or add the errors as notes to `pending`."""
        if self._view.is_open:
            self._store._background().wait()
        self._staging.clear()
        if pending is not None:
            self._ranks.leave()
        if self._view.is_open:
            self._view.local.space.finish()
            self._view.saves().raise_unseen_failure(pending)

    def _finish_uploads(self, pending: BaseException | None) -> None:
        """Wait for the uploads. Raise their error, or add it as a note to the error `pending`."""

        def finish() -> None:
            if self._mirror is not None:
                self._mirror.finish()
                self._view.local.space.finish()  # a step may have been pruned after its upload

        try:
            if self._is_distributed and self._ranks.is_connected:
                self._lead("close the run", finish)
            elif self._ranks.is_leader:
                finish()
        except Exception as error:
            if pending is None:
                raise
            task = "upload of {!r} to its mirror" if self._ranks.size == 1 else "closing of {!r}"
            pending.add_note(f"the {task.format(self._prefix)} failed too: {error}")

    def _options(self) -> dict[str, Any]:
        return vars(self._retention) | self._other_options

    def _expired(self, infos: Infos, current: int) -> list[int]:
        return self._retention.expired(sorted(infos), metas_of(infos), current)


def _plain(value: Any) -> Any:
    """Return a tensor with one element as a number, and any other value unchanged."""
    return value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value
