"""`AsyncCheckpoints`, the async form of `Checkpoints`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Literal, Self, TypeVar

import anyio

from casstore import AsyncStore, BackgroundSave, Store
from casstore._core import AsyncRunner, PerProcess
from casstore.checkpoints._run import Checkpoints, Follower, ResumeSearch
from casstore.store import Location

R = TypeVar("R")


class AsyncCheckpoints:
    """The async form of `Checkpoints`. The properties `latest` and `best` are awaited too."""

    def __init__(
        self,
        store: AsyncStore,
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
        if not isinstance(store, AsyncStore):
            raise TypeError(f"expected an AsyncStore, not {type(store).__name__}")
        self._store = store
        self._run = Checkpoints(
            store,
            name,
            keep_last=keep_last,
            keep_best=keep_best,
            keep_every=keep_every,
            metric=metric,
            mode=mode,
            deltas=deltas,
            mirror=mirror,
        )
        self._runner = PerProcess(AsyncRunner)

    @property
    def sync(self) -> Checkpoints:
        """The blocking `Checkpoints` that this object wraps."""
        return self._run

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._finish(self._store.__aexit__(kind, error, traceback), error)

    async def close(self) -> None:
        await self._finish(self._store.close(), None)

    async def _finish(self, saves: Awaitable[None], pending: BaseException | None) -> None:
        try:
            await saves
        except Exception as failure:
            await self._finish_uploads(failure)
            raise
        await self._finish_uploads(pending)

    async def _finish_uploads(self, pending: BaseException | None) -> None:
        # A cancelled task does not wait for the network. The upload continues in the background.
        if self._run._mirror and not isinstance(pending, anyio.get_cancelled_exc_class()):
            await self._call(self._run._finish_uploads, pending)

    aclose = close

    async def _call(self, function: Callable[..., R], *arguments: Any) -> R:
        return await self._runner().run(partial(function, *arguments))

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
        step, meta = self._run._step_and_meta(step, metrics)
        base = await self._call(self._run._base_for, step)
        saving = await self._store.save_in_background(self.name(step), state, meta=meta, base=base)
        # On a thread, because `_track` prunes at once if the save has already finished.
        return await self._runner().run(
            partial(self._run._track, step, saving), wait_if_cancelled=True
        )

    async def load(self, step: int, **load_options: Any) -> Any:
        if self._run._mirror is not None:
            await self._call(self._run._fetch_if_absent, step)
        return await self._store.load(self.name(step), **load_options)

    async def resume(self, **load_options: Any) -> tuple[int, Any] | None:
        search = ResumeSearch(self._run)
        while (step := await self._call(search.next_step)) is not None:
            try:
                state = await self._store.load(self.name(step), **load_options)
            except Exception as error:
                await self._call(search.record_failure, step, error)
            else:
                self._run._start_uploads()
                return step, state
        return None

    def follow(self, after: int | None = None, timeout: float | None = None) -> AsyncIterator[int]:
        """Yield new steps as `Checkpoints.follow` does, for `async for`."""
        return self._steps_of(Follower(self._run, after, timeout))

    async def _steps_of(self, follower: Follower) -> AsyncIterator[int]:
        while True:
            if (step := await self._call(follower.next_step)) is not None:
                yield step
            elif (pause := follower.next_pause()) is not None:
                await anyio.sleep(pause)
            else:
                return

    async def prune(self) -> list[int]:
        return await self._call(self._run.prune)
