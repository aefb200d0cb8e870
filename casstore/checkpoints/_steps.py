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


def last_written(*sides: Infos) -> int | None:
    """Where a run is. That is not its highest step if it has gone back."""
    written = ((info.saved_at, step) for infos in sides for step, info in infos.items() if info)
    return max(written, default=(0, None))[1]


def metas_of(infos: Infos) -> dict[int, object]:
    return {step: info.meta for step, info in infos.items() if info}


def _brief(info: Info) -> Info:
    return replace(info, tensors={})


class Steps:
    """`expired` says which steps may go, in a run that is at a given one."""

    def __init__(
        self, store: Store, prefix: str, expired: Callable[[Infos, int], list[int]]
    ) -> None:
        self.store, self._prefix, self.expired = store, prefix, expired
        self.known: dict[int, Info] = {}
        """So that a save need not read every manifest again."""
        self.has_garbage = True  # a killed run may have left some

    def name(self, step: int) -> str:
        return f"{self._prefix}{step}"

    def listed(self) -> list[int]:
        rests = (name[len(self._prefix) :] for name in self.store.names(self._prefix))
        return sorted(int(rest) for rest in rests if _STEP.fullmatch(rest))

    def infos(self, steps: list[int] | None = None, *, fresh: bool = False) -> Infos:
        """Those of `steps` that exist, or of all steps."""
        steps = self.listed() if steps is None else steps
        known = {} if fresh else self.known
        found: Infos = {step: known.get(step) for step in steps}

        def read(step: int) -> None:
            try:  # what a save has noted meanwhile is newer
                found[step] = known.setdefault(step, _brief(self.store.info(self.name(step))))
            except NotFoundError:
                del found[step]
            except CorruptError:
                pass

        unknown = [step for step in steps if found[step] is None]
        parallel_map(read, unknown, Repository.of(self.store).concurrency)
        return found

    def note_written(self, step: int, info: Info | None = None) -> None:
        if step in self.known:  # it has been replaced
            self.has_garbage = True
        if info is None:
            self.known.pop(step, None)
        else:
            self.known[step] = _brief(info)

    def delete(self, steps: list[int], infos: Infos) -> list[int]:
        """Delete those that are still as `infos` has them, and free their space."""
        deleted = []
        for step in steps:
            self.known.pop(step, None)
            with suppress(NotFoundError, ConflictError):  # someone else has been quicker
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
