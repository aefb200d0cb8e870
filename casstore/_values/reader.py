"""Implements `store.reader()`, which reads one version of a value a piece at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

from casstore._format.names import check_name
from casstore._format.tree import Branch, Key
from casstore._repository.repository import Repository
from casstore._repository.snapshot import Snapshot
from casstore._runtime.jobs import AsyncRunner
from casstore._values.info import Info, info_of
from casstore._values.loading import load_tree, part_at
from casstore._values.tree.requests import Framework, Request
from casstore.errors import NotFoundError


class _BaseReader:
    """The state and the methods that `Reader` and `AsyncReader` share."""

    def __init__(self, repository: Repository, name: str) -> None:
        self._repository = repository
        self._name = check_name(name)
        self._opened: tuple[Snapshot, Info] | None = None

    def _open(self) -> None:
        manifest = (snapshot := self._repository.snapshot(self._name)).manifest
        self._opened = snapshot, info_of(manifest, manifest.value, manifest.meta)

    def _require_open(self) -> tuple[Snapshot, Info]:
        if self._opened is None:
            raise ValueError(f"the reader of {self._name!r} works only inside its `with` block")
        return self._opened

    @property
    def info(self) -> Info:
        """The version that is being read."""
        return self._require_open()[1]

    def keys(self) -> list[Key]:
        """Return the top-level keys or indexes in order. A non-container has the one key `()`."""
        root = self._require_open()[0].node()
        return list(root.children) if isinstance(root, Branch) and root.kind != "object" else [()]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.keys())

    def __contains__(self, key: Key) -> bool:
        try:
            self._require_open()[0].node(key)
        except NotFoundError:
            return False
        return True

    def _load(self, key: Key, request: Request) -> Any:
        snapshot = self._require_open()[0]
        return load_tree(snapshot, snapshot.node(key), request)

    def _load_slice(self, key: Key, request: Request) -> Any:
        return part_at(self._load((), request), key)


class Reader(_BaseReader):
    """Reads pieces of the version that a name had when the `with` block was entered.

    Reads are verified, and several threads may read at once. A reader takes no lock, so a read
    raises `ConflictError` if that version has been replaced and then garbage collected.
    """

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self._opened = None

    def __getitem__(self, key: Key) -> Any:
        return self.load(key)

    def load(self, key: Key, *, device: Any = None, framework: Framework | None = None) -> Any:
        """Load the subtree at a top-level key or a tuple path. `reader[key]` does the same."""
        return self._load(key, Request(device, framework))

    def load_slice(
        self, key: Key, index: Any, *, device: Any = None, framework: Framework | None = None
    ) -> Any:
        """Load part of one array, like `Store.load_slice`."""
        return self._load_slice(key, Request(device, framework, [key], {key: index}))


class AsyncReader(_BaseReader):
    """A `Reader` for `async with`. Await its reads, as in `await reader[key]`."""

    def __init__(self, repository: Repository, name: str, runner: AsyncRunner) -> None:
        super().__init__(repository, name)
        self._runner = runner

    async def __aenter__(self) -> Self:
        await self._runner.run(self._open)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._opened = None

    async def __getitem__(self, key: Key) -> Any:
        return await self.load(key)

    async def load(
        self, key: Key, *, device: Any = None, framework: Framework | None = None
    ) -> Any:
        return await self._runner.run(partial(self._load, key, Request(device, framework)))

    async def load_slice(
        self, key: Key, index: Any, *, device: Any = None, framework: Framework | None = None
    ) -> Any:
        request = Request(device, framework, [key], {key: index})
        return await self._runner.run(partial(self._load_slice, key, request))
