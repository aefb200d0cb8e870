"""`AsyncCheckpoints`, the async form of `Checkpoints`."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeVar, cast

import anyio

from casstore import AsyncStore, BackgroundSave, Store
from casstore._core import AsyncRunner, PerProcess
from casstore.checkpoints._following import Follower
from casstore.checkpoints._run import Checkpoints
from casstore.checkpoints._states import with_state_dicts
from casstore.store import Key, Location

R = TypeVar("R")


class _AtLocation(Checkpoints):
    """Opens its location as an `AsyncStore`."""

    async_store: AsyncStore

    def _open(self, location: Location) -> Store:
        vars(self).setdefault("async_store", AsyncStore(location))
        return self.async_store.sync


class AsyncCheckpoints:
    """The async form of `Checkpoints`. The properties `latest` and `best` are awaited too."""

    def __init__(
        self,
        store: AsyncStore | Location,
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
        if not isinstance(store, AsyncStore | str | os.PathLike):
            raise TypeError(f"expected an AsyncStore or a location, not {type(store).__name__}")
        self._given = store
        self._run = (Checkpoints if isinstance(store, AsyncStore) else _AtLocation)(
            store,
            name,
            keep_last=keep_last,
            keep_best=keep_best,
            keep_every=keep_every,
            metric=metric,
            mode=mode,
            deltas=deltas,
            mirror=mirror,
            restart=restart,
            archive_keys=archive_keys,
            distributed=distributed,
        )
        self._runner = PerProcess(AsyncRunner)
        self._saving = (
            anyio.Lock()
        )  # saves that are planned out of order would look like a rollback

    @property
    def _store(self) -> AsyncStore:
        return (
            self._run.async_store
            if isinstance(self._run, _AtLocation)
            else cast(AsyncStore, self._given)
        )

    @property
    def sync(self) -> Checkpoints:
        """The blocking `Checkpoints` that this object wraps."""
        return self._run

    async def __aenter__(self) -> Self:
        if not self._run._ranks.is_connected:
            await self._complete(self._run._ranks.connect)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._finish(error, shield=True)

    async def close(self) -> None:
        await self._finish(None, shield=False)

    async def _finish(self, pending: BaseException | None, *, shield: bool) -> None:
        try:
            with anyio.CancelScope(shield=shield):
                await self._runner().drain()
                await self._call(self._run._finish_saves, pending)
        except Exception as failure:
            await self._finish_uploads(failure)
            raise
        await self._finish_uploads(pending)

    async def _finish_uploads(self, pending: BaseException | None) -> None:
        # A cancelled task does not wait for the network. The upload continues in the background.
        has_work = self._run._mirror or self._run._is_distributed
        if has_work and not isinstance(pending, anyio.get_cancelled_exc_class()):
            await self._call(self._run._finish_uploads, pending)

    aclose = close

    async def _call(self, function: Callable[..., R], *arguments: Any) -> R:
        return await self._runner().run(partial(function, *arguments))

    async def _complete(self, function: Callable[..., R], *arguments: Any) -> R:
        """Like `_call`, but a cancelled task waits for the call."""
        return await self._runner().run(partial(function, *arguments), wait_if_cancelled=True)

    def name(self, step: int) -> str:
        return self._run.name(step)

    async def steps(self) -> list[int]:
        return await self._call(self._run.steps)

    @property
    async def latest(self) -> int | None:
        return await self._call(lambda: self._run.latest)

    @property
    async def best(self) -> int | None:
        return await self._call(lambda: self._run.best)

    async def save(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None = None
    ) -> BackgroundSave:
        """Copy the state's arrays and start saving them. Await the result to wait for the save."""
        if self._run._is_distributed:
            async with self._saving:
                return await self._save_share(step, state, metrics)
        state = with_state_dicts(state)
        step, meta = self._run._step_and_meta(step, state, metrics)
        async with self._saving:
            plan = await self._complete(self._run._planner.plan, step, meta)
            try:
                saving = await self._store.save_in_background(
                    self.name(step), state, meta=plan.meta, base=plan.base
                )
            except BaseException:
                self._run._planner.end(plan)
                raise
            # On a thread, because `_track` prunes at once if the save has already finished.
            await self._runner().clean_up(partial(self._run._track, step, saving, plan))
        return saving

    async def _save_share(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None
    ) -> BackgroundSave:
        try:  # on the caller's thread, because CUDA streams are per thread
            share = self._run._share_of(step, state, metrics)
        except Exception as error:
            await self._complete(self._run._view.saves().wait)
            await self._complete(self._run._ranks.fail, error)
            raise
        return await self._complete(self._run._save_share, *share)

    async def restore(self, state: Any, *, step: int | None = None) -> int | None:
        async with self._saving:
            return await self._complete(partial(self._run.restore, state, step=step))

    async def load(self, step: int, **load_options: Any) -> Any:
        name = await self._call(self._run._view.locate, step)
        state = await self._store.load(name, **load_options)
        self._run._planner.has_loaded = True
        return state

    async def resume(self, **load_options: Any) -> tuple[int, Any] | None:
        if self._run._is_distributed:
            async with self._saving:
                return await self._complete(partial(self._run.resume, **load_options))
        search = await self._call(self._run._start_resuming)
        while search and (step := await self._call(search.next_step)) is not None:
            try:
                state = await self._store.load(self.name(step), **load_options)
            except Exception as error:
                await self._call(search.record_failure, step, error)
            else:
                self._run._record_resume()
                return step, state
        return None

    def follow(
        self, after: int | None = None, timeout: float | None = None, *, newest: bool = False
    ) -> AsyncIterator[int]:
        """Yield new steps as `Checkpoints.follow` does, for `async for`."""
        return self._steps_of(self._run._follower(after, timeout, newest))

    async def _steps_of(self, follower: Follower) -> AsyncIterator[int]:
        while True:
            if (step := await self._call(follower.next_step)) is not None:
                yield step
            elif (pause := follower.next_pause()) is not None:
                await anyio.sleep(pause)
            else:
                return

    async def rewind(self, step: int) -> None:
        async with self._saving:
            await self._complete(self._run.rewind, step)

    async def fork(self, step: int, name: str) -> "AsyncCheckpoints":
        run = await self._call(self._run.fork, step, name)
        fork = AsyncCheckpoints(self._store, name)
        fork._run = run
        return fork

    async def delete(self, step: int) -> None:
        await self._call(self._run.delete, step)

    async def prune(self) -> list[int]:
        return await self._call(self._run.prune)
