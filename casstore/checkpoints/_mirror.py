"""A second store to which a run's steps are uploaded, so that another machine can resume it."""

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
    """Keeps `target` up to date with the steps in `local`.

    `steps_in` returns the run's steps in a store. `prune_local` is None if the run keeps all steps.
    """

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
            raise TypeError(f"mirror must be a store or a location, not {type(target).__name__}")
        Repository.of(local.store).require_writable()
        self._local, self._steps_in, self._prune_local = local, steps_in, prune_local
        self._target = target.sync if isinstance(target, AsyncStore) else target
        self._opened: Steps | None = None
        self.seen: list[int] = []
        """The mirror's steps at the last `refresh`, so that listing a run needs no network."""
        self.uploading: int | None = None
        """The step being uploaded. It is not pruned, or a slow upload might never finish."""
        self._saved: dict[int, str] = {}  # the versions that this run saved, oldest first
        self._attempted: dict[int, tuple[str, Exception | None]] = {}
        """The version of each step that was last transferred, and the error if it was rejected."""
        self._verified: set[int] = set()  # the steps that a push has shown to be intact
        self._is_pruning_due = False
        self._uploader = PerProcess(partial(Uploader, self._catch_up, self._warn_of_delay))
        try:
            self.refresh()
        except OSError as error:
            if isinstance(error, PermissionError | NotADirectoryError):  # retrying cannot help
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

    def refresh(self) -> list[int]:
        """List the mirror's steps again, and return them."""
        self.seen = steps = self._remote.listed()
        return steps

    def infos(self, steps: list[int]) -> Infos:
        return self._remote.infos(steps) if steps else {}

    # Downloads

    def fetch(self, step: int, *, replace_damaged: bool = False) -> None:
        """Download a step, unless the local copy is at least as new and is not known as damaged."""
        remote, local = self._remote, self._local
        theirs, ours = (side.infos([step], fresh=True).get(step) for side in (remote, local))
        if ours and not replace_damaged and not (theirs and theirs.saved_at > ours.saved_at):
            return
        try:
            local.store.pull(remote.store, remote.name(step), replace=replace_damaged or "newer")
        finally:
            local.record_write(step)
        if theirs is not None:
            self._attempted[step] = theirs.version, None

    # Uploads

    def start(self, saved: tuple[int, Info] | None = None) -> None:
        """Upload the missing steps in the background. `saved` is a step that was just saved."""
        if saved is not None:
            step, info = saved
            self._saved.pop(step, None)  # so that it moves to the end
            self._saved[step] = info.version
        self._uploader().start()

    def prune(self) -> None:
        """Upload the steps that other programs wrote, and prune the mirror, in the background."""
        self._is_pruning_due = self._prune_local is not None
        self._attempted = {step: last for step, last in self._attempted.copy().items() if last[1]}
        self.start()

    def finish(self) -> None:
        """Wait for the uploads. Raise if a step that this run saved could not be uploaded."""
        try:
            self._uploader().finish()
            for step, (version, rejection) in self._attempted.copy().items():
                if rejection is not None and self._saved.get(step) == version:
                    del self._saved[step]
                    raise rejection
        except Exception as error:
            error.add_note(f"in the upload to the mirror {self.location}")
            raise

    def _warn_of_delay(self, error: BaseException) -> None:
        warnings.warn(f"the upload to the mirror {self.location} is delayed: {error}", stacklevel=1)

    def _catch_up(self) -> None:
        # Alternate: a restart needs the newest step, but the oldest must not wait for ever.
        newest_next = True
        while self._has_work(local := self._local.infos()):
            remote = self._remote.infos(self.refresh())
            current = next((s for s in reversed(self._saved.copy()) if s in local), None)
            current = last_written(local, remote) if current is None else current
            if current is None:
                return
            self._prune_remote(remote, current)
            if not (missing := self._missing(local, remote, current)):
                return
            step = (max if newest_next else min)(missing, key=lambda s: missing[s].saved_at)
            is_damaged = step in remote and remote[step] is None
            self._upload(step, missing[step], replace_damaged=is_damaged)
            newest_next = not newest_next

    def _has_work(self, local: Infos) -> bool:
        """Return whether to upload or prune. It needs no network, so a reader closes offline."""
        attempted = {(step, version) for step, (version, _) in self._attempted.copy().items()}
        is_behind = any(
            info and (step, info.version) not in attempted for step, info in local.items()
        )
        return is_behind or self._is_pruning_due

    def _missing(self, local: Infos, remote: Infos, current: int) -> dict[int, Info]:
        """Return the local steps that the mirror should keep and still needs."""
        expired, missing = set(self._remote.expired(remote | local, current)), {}
        # Always push the last step. The push verifies the mirror's copy before older steps go.
        last = max((s for s in local.keys() - expired if s <= current and local[s]), default=None)
        for step, info in local.items():
            if info is None or step in expired:
                continue
            if self._attempted.get(step, (None,))[0] == info.version:
                continue
            if step == last or remote.get(step) != info:
                missing[step] = info
        return missing

    def _upload(self, step: int, info: Info, *, replace_damaged: bool) -> None:
        local, remote, name, rejection = self._local, self._remote, self._local.name(step), None
        self.uploading = step
        try:
            report = local.store.push(remote.store, name, replace=replace_damaged or "newer")
            if name in report.conflicting_names:
                raise ConflictError(f"the mirror has a {name!r} that was saved later")
            if name not in report.copied_names + report.unchanged_names:
                return  # the local step was deleted meanwhile
        except NotFoundError:
            if local.store.exists(name):
                raise
            return
        except (CorruptError, ConflictError) as error:
            if isinstance(error, ConflictError) and not self._is_superseded(step, info):
                raise
            rejection = error.with_traceback(None)
        except BaseException:
            remote.has_garbage = True
            raise
        finally:
            self.uploading = None
            remote.record_write(step)
        self._attempted[step] = info.version, rejection
        if rejection is None:
            self._verified.add(step)
            self._is_pruning_due = self._prune_local is not None
        else:
            self._verified.discard(step)
            with suppress(Warning):
                warnings.warn(f"{name!r} is not mirrored: {rejection}", stacklevel=1)
        if self._prune_local is not None:
            self._prune_local()

    def _is_superseded(self, step: int, info: Info) -> bool:
        theirs = self._remote.infos([step], fresh=True).get(step)
        return theirs is not None and theirs.saved_at >= info.saved_at

    def _prune_remote(self, remote: Infos, current: int) -> None:
        """Delete the mirror's expired steps, but only below a step known to be intact there."""
        verified = [step for step in self._verified if step <= current and remote.get(step)]
        if not (self._is_pruning_due and verified):
            return
        self._is_pruning_due = False
        try:
            for step in self._remote.delete(self._remote.expired(remote, max(verified)), remote):
                del remote[step]
        except (CasStoreError, OSError) as error:
            warnings.warn(f"could not prune the mirror {self.location}: {error}", stacklevel=1)
        self.seen = sorted(remote)
