"""Reads a dataset."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from casstore import AsyncStore, Store
from casstore._core import AsyncRunner, Job, Pack, Repository, Snapshot, check_name
from casstore.datasets import _specs
from casstore.datasets._derived import Selectable
from casstore.datasets._errors import DatasetError, reporting_replacement, whole_number
from casstore.datasets._fields import checked_keys, require_keys
from casstore.datasets._open_packs import Located, OpenPack, Record
from casstore.datasets._packs import PackReader
from casstore.datasets._view import View, decode_meta
from casstore.datasets._waiting import Wait
from casstore.errors import CorruptError, NotFoundError

_FOLLOW_BYTES = 1 << 20


class Dataset(Selectable):
    """A sequence of verified elements. It can be passed directly to a torch `DataLoader`.

    The object shows the dataset as it was when opened, until `refresh()`. An element's index never
    changes. While a dataset is first being written, its length is that of the gap-free prefix.

    With `keys`, each element is a dict of only those fields, and the others are not read. With
    `interleave=False`, the shards follow one another, instead of giving one element each in turn.

    `spec` is checked against the stored spec. `wait=True` waits for the dataset to exist. `timeout`
    is the number of seconds without progress after which any wait raises `TimeoutError`.
    """

    _view: View

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        keys: Iterable[str | int] | None = None,
        interleave: bool = True,
        spec: Any = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._opening(store, name, keys, interleave, spec, wait, timeout).block()

    @classmethod
    async def open_async(
        cls,
        store: Store | AsyncStore,
        name: str,
        *,
        keys: Iterable[str | int] | None = None,
        interleave: bool = True,
        spec: Any = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Self:
        """Open a dataset without blocking the event loop. The arguments are the constructor's."""
        dataset = cls.__new__(cls)
        await dataset._opening(store, name, keys, interleave, spec, wait, timeout).wait()
        return dataset

    def _opening(
        self,
        store: Store | AsyncStore,
        name: str,
        keys: Iterable[str | int] | None,
        interleave: bool,
        spec: Any,
        wait: bool,
        timeout: float | None,
    ) -> Wait:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
        if type(interleave) is not bool:
            raise TypeError(f"interleave must be True or False, not {interleave!r}")
        self._keys, self._interleave = checked_keys(keys), interleave
        self._connect(store)
        self._wanted_spec = None if spec is None else _specs.decode(_specs.encode(spec))
        self._timeout = timeout
        return Wait(
            f"the dataset {name!r}", timeout, partial(self._try_open, check_name(name), wait)
        )

    def _connect(self, store: Store | AsyncStore) -> None:
        repository = Repository.of(store)
        self._store, self._generations = store, repository.generations
        self._packs = PackReader(repository.chunks, self._keys)
        self._concurrency = repository.concurrency

    def _try_open(self, name: str, wait: bool) -> bool:
        def read(root: Snapshot) -> View:
            if not root.manifest.is_dataset:
                raise DatasetError(f"{name!r} is a value, not a dataset: read it with load()")
            return View.read(self._generations, root.manifest, self._interleave)

        try:
            self._set_view(Repository.of(self._store).read(name, read, inline=False))
        except NotFoundError:
            if wait:
                return False
            raise NotFoundError(f"there is no dataset {name!r} in {self._store.location}") from None
        self._view.raise_failure()
        return True

    def _set_view(self, view: View) -> None:
        stored = None if self._keys is None and self._wanted_spec is None else self._spec_of(view)
        if self._wanted_spec is not None and stored is not None:
            _specs.require_fit(stored, self._wanted_spec)
        self._view = view

    def _spec_of(self, view: View) -> Any:
        if (spec := view.spec) in (None, object, dict) or self._keys is None:
            return spec
        require_keys(self._keys, spec if isinstance(spec, dict) else None)
        return {key: spec[key] for key in self._keys}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_generations": None, "_packs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect(self._store)

    def __repr__(self) -> str:
        state = "" if self.complete else " so far"
        return f"<Dataset {self._view.name!r}: {len(self):,} elements{state}>"

    @property
    def spec(self) -> Any:
        """The structure of the elements. None until a writer adds an element or passes a spec."""
        return self._spec_of(self._view)

    @property
    def meta(self) -> Any:
        """The value that the writers passed as `meta=`, such as the names of classes, or None."""
        return decode_meta(self._view.encoded_meta)

    @property
    def complete(self) -> bool:
        """Whether every shard was sealed at the last `refresh()`."""
        return self._view.complete

    @property
    def shards(self) -> list[Self]:
        """Each shard as a separate dataset, for reading the shards in another order."""
        return [self._copy(_view=view) for view in self._view.shard_views()]

    def refresh(self) -> None:
        """Pick up new and appended elements. Raise `DatasetError` if a writer failed."""
        self._catch_up()
        self._set_view(self._view.with_appends(self._generations))
        self._view.raise_failure()

    def _catch_up(self) -> None:
        with reporting_replacement():
            self._set_view(self._view.refreshed(self._generations))

    def _waiting_for(self, length: int) -> Wait:
        def ready() -> bool:
            if len(self) < length:
                self._catch_up()
            if len(self) < length:
                self._view.raise_failure()
            return len(self) >= length or self.complete

        subject = f"the writers of {self._view.name!r}"
        return Wait(subject, self._timeout, ready, lambda: [s.version for s in self._view.shards])

    def _locate(self, index: int) -> Located:
        pack, position = self._view.locate(index)
        return self._packs.whole.get(pack.chunk.digest), position

    def _record(self, index: int) -> Record:
        pack, position = (view := self._view).locate(index)
        return self._packs.read(pack, position, view.nbytes)

    def _fetch(self, indexes: Sequence[int], held: Mapping[str, Job[OpenPack]]) -> list[Record]:
        view = self._view
        return self._packs.fetch([view.locate(index) for index in indexes], view.nbytes, held)

    def _prefetch(self, pack: Pack) -> OpenPack:
        return self._packs.prefetch(pack)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        view = self._view
        with reporting_replacement(), self._generations.reading(view.name, view.generation.id):
            try:
                yield
            except CorruptError:
                view.refreshed(self._generations)  # raises if a shard was written again
                raise

    def follow(self, *, start: int = 0) -> "_Follower":
        """Yield the elements from `start` on as they are written, until every shard is sealed.

        Use it with `for` or `async for`. If a writer has failed, `DatasetError` is raised after the
        elements that are readable.
        """
        return _Follower(self, whole_number("start", start))


class _Follower:
    def __init__(self, dataset: Dataset, start: int) -> None:
        self._dataset = dataset
        self._next = start
        self._fetched: deque[Any] = deque()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._fetched:
            self._dataset._waiting_for(self._next + 1).block()
            self._keep(self._fetch())
        if not self._fetched:
            raise StopIteration
        return self._fetched.popleft()

    async def __anext__(self) -> Any:
        if not self._fetched:
            await self._dataset._waiting_for(self._next + 1).wait()
            self._keep(await AsyncRunner().run(self._fetch))
        if not self._fetched:
            raise StopAsyncIteration
        return self._fetched.popleft()

    def _fetch(self) -> list[Any]:
        """Read up to about `_FOLLOW_BYTES` of elements, to spread the cost of a thread switch."""
        shards = self._dataset._view.shards
        average = sum(shard.nbytes for shard in shards) / max(1, sum(s.count for s in shards))
        count = 1 + int(_FOLLOW_BYTES / max(average, 4096))
        return list(self._dataset[self._next : self._next + count])

    def _keep(self, elements: list[Any]) -> None:
        self._fetched += elements
        self._next += len(elements)
