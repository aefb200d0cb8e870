"""The steps of a run in one store."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from casstore import Info, Store
from casstore._core import Repository, parallel_map
from casstore.errors import CasStoreError, ConflictError, CorruptError, NotFoundError

_STEP = re.compile(r"0|[1-9][0-9]*")

Infos = dict[int, Info | None]
"""Each step's info, or None if its manifest is damaged."""


def last_written(*stores: Infos) -> int | None:
    """Return the step that was saved last. After a rollback, that is not the highest step."""
    written = ((info.saved_at, step) for infos in stores for step, info in infos.items() if info)
    return max(written, default=(0, None))[1]


def metas_of(infos: Infos) -> dict[int, object]:
    return {step: info.meta for step, info in infos.items() if info}


def _without_tensors(info: Info) -> Info:
    return replace(info, tensors={})


class Steps:
    """A run's steps in one store. `expired(infos, current)` returns those that may be deleted."""

    def __init__(
        self, store: Store, prefix: str, expired: Callable[[Infos, int], list[int]]
    ) -> None:
        self.store, self._prefix, self.expired = store, prefix, expired
        self.cached_infos: dict[int, Info] = {}
        """With these, pruning after a save need not read every manifest again."""
        self.has_garbage = True  # a killed run may have left unreferenced chunks

    def name(self, step: int) -> str:
        return f"{self._prefix}{step}"

    def listed(self) -> list[int]:
        suffixes = (name[len(self._prefix) :] for name in self.store.names(self._prefix))
        return sorted(int(suffix) for suffix in suffixes if _STEP.fullmatch(suffix))

    def infos(self, steps: list[int] | None = None, *, fresh: bool = False) -> Infos:
        """Return the infos of those `steps` that exist, by default all. `fresh` skips the cache."""
        steps = self.listed() if steps is None else steps
        cached = {} if fresh else self.cached_infos
        infos: Infos = {step: cached.get(step) for step in steps}

        def read(step: int) -> None:
            try:
                info = _without_tensors(self.store.info(self.name(step)))
                infos[step] = cached.setdefault(step, info)  # a save may have cached a newer one
            except NotFoundError:
                del infos[step]
            except CorruptError:
                pass

        unknown = [step for step in steps if infos[step] is None]
        parallel_map(read, unknown, Repository.of(self.store).concurrency)
        return infos

    def record_write(self, step: int, info: Info | None = None) -> None:
        """Update the cache after a write to a step. Without `info`, the step will be read again."""
        if step in self.cached_infos:  # the write replaced an older version
            self.has_garbage = True
        if info is None:
            self.cached_infos.pop(step, None)
        else:
            self.cached_infos[step] = _without_tensors(info)

    def delete(self, steps: list[int], infos: Infos) -> list[int]:
        """Delete and return the steps that are still at their version in `infos`. Free space."""
        deleted = []
        for step in steps:
            self.cached_infos.pop(step, None)
            with suppress(NotFoundError, ConflictError):  # it was deleted or replaced meanwhile
                info = infos[step]
                self.store.delete(self.name(step), if_version=info.version if info else None)
                self.has_garbage = True
                deleted.append(step)
        if self.has_garbage:
            self._collect()
        return deleted

    def _collect(self) -> None:
        self.has_garbage = False
        try:
            if self.store.gc().deferred_chunks:
                self.has_garbage = True
        except (CasStoreError, OSError) as error:
            self.has_garbage = True
            space = f"the space of old checkpoints in {self.store.location}"
            warnings.warn(f"{space} is not freed: {error}", stacklevel=1)
