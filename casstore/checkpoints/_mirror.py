"""A second store that follows a run, and from which another machine resumes it."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from casstore import AsyncStore, Info, Store
from casstore._core import PerProcess, Repository
from casstore.checkpoints._steps import Infos, Steps, last_written
from casstore.checkpoints._uploader import Uploader
from casstore.errors import CasStoreError, ConflictError, CorruptError, NotFoundError
from casstore.store import Location


class Mirror:
    """`steps_in` gives the run's steps in a store. `prune_local` is None if all are kept."""

    def __init__(
        self,
        target: Store | AsyncStore | Location,
        local: Steps,
        steps_in: Callable[[Store], Steps],
        prune_local: Callable[[], None] | None,
    ) -> None:
        if isinstance(target, str | os.PathLike):
            self.location = os.fsdecode(target)
        elif isinstance(target, Store | AsyncStore):
            Repository.of(target).require_writable()
            self.location = target.location
        else:
            raise TypeError(f"mirror is a store or a location, not {type(target).__name__}")
        Repository.of(local.store).require_writable()
        self._local, self._steps_in, self._prune_local = local, steps_in, prune_local
        self._target = target.sync if isinstance(target, AsyncStore) else target
        self._opened: Steps | None = None
        self.seen: list[int] = []
        """Its steps at the last look, so that listing a run never waits for the network."""
        self.uploading: int | None = None
        """The local store must keep this step, or a slow line would never finish one."""
        self._saved: dict[int, str] = {}  # the versions that this object saved, latest last
        self._tried: dict[int, tuple[str, Exception | None]] = {}  # a version, and its refusal
        self._whole: set[int] = set()  # the steps that a push has found or left complete
        self._is_pruning_due = False
        self._uploader = PerProcess(partial(Uploader, self._catch_up, self._warn_of_delay))
        try:
            self.look()
        except OSError as error:
            if isinstance(error, PermissionError | NotADirectoryError):  # it will not pass
                raise
            warnings.warn(f"the mirror {self.location} cannot be reached: {error}", stacklevel=3)

    @property
    def _remote(self) -> Steps:
        if self._opened is None:
            store = self._target if isinstance(self._target, Store) else Store(self._target)
            if store.location == self._local.store.location:
                raise ValueError(f"{store.location} cannot be its own mirror")
            self._opened = self._steps_in(store)
        return self._opened

    def look(self) -> list[int]:
        self.seen = steps = self._remote.listed()
        return steps

    def infos(self, steps: list[int]) -> Infos:
        return self._remote.infos(steps) if steps else {}

    # Downloads

    def fetch(self, step: int, *, over_damage: bool = False) -> None:
        """Bring a step here, unless the one that is here is as new."""
        remote, local = self._remote, self._local
        theirs, ours = (side.infos([step], fresh=True).get(step) for side in (remote, local))
        if ours and not over_damage and not (theirs and theirs.saved_at > ours.saved_at):
            return
        try:
            local.store.pull(remote.store, remote.name(step), replace=over_damage or "newer")
        finally:
            local.note_written(step)
        if theirs is not None:
            self._tried[step] = theirs.version, None

    # Uploads

    def start(self, saved: tuple[int, Info] | None = None) -> None:
        """Upload what is missing in the background, such as a step that has just been saved."""
        if saved is not None:
            self._saved.pop(saved[0], None)
            self._saved[saved[0]] = saved[1].version
        self._uploader().start()

    def prune(self) -> None:
        """Upload the steps that something else wrote, and apply the retention."""
        self._is_pruning_due = self._prune_local is not None
        self._tried = {step: each for step, each in self._tried.copy().items() if each[1]}
        self.start()

    def finish(self) -> None:
        """Wait for the uploads, and raise if a step that this object saved is not there."""
        try:
            self._uploader().finish()
            for step, (version, refusal) in self._tried.copy().items():
                if refusal is not None and self._saved.get(step) == version:
                    del self._saved[step]
                    raise refusal
        except Exception as error:
            error.add_note(f"in the upload to the mirror {self.location}")
            raise

    def _warn_of_delay(self, error: BaseException) -> None:
        warnings.warn(f"the upload to the mirror {self.location} is delayed: {error}", stacklevel=1)

    def _catch_up(self) -> None:
        # In turn the newest, which a restart needs, and the oldest, which must not starve.
        newest_next = True
        while self._has_work(here := self._local.infos()):
            there = self._remote.infos(self.look())
            current = next((s for s in reversed(self._saved.copy()) if s in here), None)
            current = last_written(here, there) if current is None else current
            if current is None:
                return
            self._prune_remote(there, current)
            if not (missing := self._missing(here, there, current)):
                return
            step = (max if newest_next else min)(missing, key=lambda s: missing[s].saved_at)
            self._upload(step, missing[step], over_damage=step in there and there[step] is None)
            newest_next = not newest_next

    def _has_work(self, here: Infos) -> bool:
        """A run that has only read needs no network to close."""
        tried = {(step, version) for step, (version, _) in self._tried.copy().items()}
        is_behind = any(info and (step, info.version) not in tried for step, info in here.items())
        return is_behind or self._is_pruning_due

    def _missing(self, here: Infos, there: Infos, current: int) -> dict[int, Info]:
        expired, missing = set(self._remote.expired(there | here, current)), {}
        # This one is pushed in any case. That checks it, before older ones go.
        last = max((s for s in here.keys() - expired if s <= current and here[s]), default=None)
        for step, info in here.items():
            if info is None or step in expired:
                continue
            if self._tried.get(step, (None,))[0] == info.version:
                continue
            if step == last or (theirs := there.get(step)) is None or theirs != info:
                missing[step] = info
        return missing

    def _upload(self, step: int, info: Info, *, over_damage: bool) -> None:
        local, remote, name, refusal = self._local, self._remote, self._local.name(step), None
        self.uploading = step
        try:
            report = local.store.push(remote.store, name, replace=over_damage or "newer")
            if name in report.conflicting_names:
                raise ConflictError(f"the mirror has a {name!r} that was saved later")
            if name not in report.copied_names + report.unchanged_names:
                return  # it was deleted meanwhile
        except NotFoundError:
            if local.store.exists(name):
                raise
            return
        except (CorruptError, ConflictError) as error:
            if isinstance(error, ConflictError) and not self._is_superseded(step, info):
                raise
            refusal = error.with_traceback(None)
        except BaseException:
            remote.has_garbage = True
            raise
        finally:
            self.uploading = None
            remote.note_written(step)
        self._tried[step] = info.version, refusal
        if refusal is None:
            self._whole.add(step)
            self._is_pruning_due = self._prune_local is not None
        else:
            self._whole.discard(step)
            with suppress(Warning):
                warnings.warn(f"{name!r} is not mirrored: {refusal}", stacklevel=1)
        if self._prune_local is not None:
            self._prune_local()

    def _is_superseded(self, step: int, info: Info) -> bool:
        theirs = self._remote.infos([step], fresh=True).get(step)
        return theirs is not None and theirs.saved_at >= info.saved_at

    def _prune_remote(self, there: Infos, current: int) -> None:
        """Delete only below a step that has been seen whole on the mirror."""
        whole = [step for step in self._whole if step <= current and there.get(step)]
        if not (self._is_pruning_due and whole):
            return
        self._is_pruning_due = False
        try:
            for step in self._remote.delete(self._remote.expired(there, max(whole)), there):
                del there[step]
        except (CasStoreError, OSError) as error:
            warnings.warn(f"old steps in {self.location} stay for now: {error}", stacklevel=1)
        self.seen = sorted(there)
