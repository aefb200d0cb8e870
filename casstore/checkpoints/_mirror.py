"""A second store to which a run's steps are uploaded, so that another machine can resume it."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from casstore import AsyncStore, Store
from casstore._core import PerProcess, Repository
from casstore.checkpoints._history import History, Rollback
from casstore.checkpoints._steps import Listing, Steps
from casstore.checkpoints._stored import Infos, Step
from casstore.checkpoints._worker import Worker
from casstore.errors import CasStoreError, ConflictError, CorruptError
from casstore.store import Location


class Mirror:
    """Keeps `target` up to date with the steps and the history in `local`."""

    def __init__(
        self, target: Store | AsyncStore | Location, local: Steps, prune_local: Callable[[], None]
    ) -> None:
        if isinstance(target, str | os.PathLike):
            self.location = os.fsdecode(target)
        elif isinstance(target, Store | AsyncStore):
            Repository.of(target).require_writable()
            self.location = target.location
        else:
            raise TypeError(f"mirror must be a store or a location, not {type(target).__name__}")
        Repository.of(local.store).require_writable()
        self._local, self._prune_local = local, prune_local
        self._target = target.sync if isinstance(target, AsyncStore) else target
        self._opened: Steps | None = None
        self.seen: Listing | None = None
        """Its last listing, so that listing a run needs no network."""
        self.uploading: int | None = None
        """The step being uploaded. It stays whole, or a slow upload might never finish."""
        self._saved: set[str] = set()  # the versions that this object saved
        self._first_blind_save: int | None = None  # made before the mirror was ever reached
        self._attempted: dict[int, tuple[Step, Exception | None]] = {}
        """What was last transferred as each step, and the error if it was rejected."""
        self._verified: dict[int, str] = {}  # the identities that a push has shown to be intact
        self._has_written = self._is_check_due = self._is_pruning_due = False
        self._uploader = PerProcess(partial(Worker, self._catch_up, self._warn_of_delay))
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
            self._opened = Steps(store, self._local.prefix, self._local.rules)
        return self._opened

    @property
    def is_unknown(self) -> bool:
        """Whether the mirror has not been reached so far."""
        return self.seen is None

    def steps(self, history: History) -> list[int]:
        """Return the steps of a history that the mirror had when it was last listed."""
        seen = self.seen or Listing()
        return history.survivors(seen.steps, seen.history)

    def refresh(self, *, is_resuming: bool = False) -> None:
        """List the mirror again, and apply its rollbacks and deletions to the local store.

        Raise `ConflictError` if the two have different histories, or if applying the mirror's would
        abandon steps of the training that this object is saving.
        """
        remote, local = self._remote, self._local
        theirs = remote.listing()

        def adopt() -> None:
            ours = local.apply_deletions(local.settle(), theirs.history.deletions)
            if not (rollbacks := theirs.history.rollbacks_beyond(ours.history)):
                return
            if ours.history.rollbacks_beyond(theirs.history) or (
                self._has_written and not is_resuming
            ):
                raise self._conflict("has gone back to an earlier step on another machine")
            shared = remote.infos(set(theirs.steps).intersection(ours.steps), fresh=True)
            local.roll_back(local.settle(withdraw=True), rollbacks, spared=_identities(shared))

        if (first := self._first_blind_save) is not None and not is_resuming:
            history = local.listing().history
            highest = max(history.survivors(theirs.steps, theirs.history), default=-1)
            if highest >= first:
                raise self._conflict(f"had reached step {highest} while it could not be reached")
        while not (ours := local.listing()).history.includes(theirs.history):
            try:
                local.changing(adopt)
            except ConflictError:
                if local.listing().record == ours.record:  # otherwise another rank was quicker
                    raise
        self.seen, self._first_blind_save = theirs, None

    def _conflict(self, event: str) -> ConflictError:
        return ConflictError(
            f"the run {self._local.prefix!r} in the mirror {self.location} {event}, so it is no "
            f"longer the run in {self._local.store.location}. Nothing is uploaded: open the one to "
            "keep without mirror=, and fork it under a new name"
        )

    def infos(self, steps: list[int]) -> Infos:
        return self._remote.infos(steps) if steps else {}

    def identities(self, step: int) -> set[str]:
        """Return the identity of the mirror's copy of a step, if it has one."""
        self.refresh()
        if step not in self.steps(self._local.listing().history):
            return set()
        return _identities(self._remote.infos([step], fresh=True))

    # Downloads

    def fetch(self, step: int, *, replace_damaged: bool = False) -> None:
        """Download a step of the current history, unless the local copy is as good."""
        remote, local = self._remote, self._local
        theirs, here = remote.infos([step], fresh=True).get(step), local.infos([step], fresh=True)
        ours = here.get(step)
        if here and not replace_damaged and (not (ours and theirs) or _prevails(ours, theirs)):
            return
        if ours and theirs and theirs.is_archived and not ours.is_archived:
            raise CorruptError(f"the mirror has only an archived copy of {local.name(step)!r}")
        version = (theirs or remote.store.info(remote.name(step))).version  # or else it raises
        with local.space.releasing([name := local.name(step)]):
            try:
                report = local.store.pull(remote.store, name, replace=True, if_version=version)
            finally:
                local.forget(step)
        if name not in report.copied_names + report.unchanged_names:
            self.fetch(step, replace_damaged=replace_damaged)  # it has just changed
        elif theirs is not None:
            self._attempted[step] = theirs, None

    # Uploads

    def expect_save(self, step: int) -> None:
        """Record that this object saves a step, so that its steps are never abandoned under it."""
        if self.is_unknown and self._first_blind_save is None:
            self._first_blind_save = step
        self._has_written = True

    def start(self, saved: str | None = None) -> None:
        """Upload what is missing in the background. `saved` is the version of a new step."""
        if saved is not None:
            self._saved.add(saved)
        self._uploader().start()

    def prune(self) -> None:
        """Upload the steps that other programs wrote, and prune the mirror, in the background."""
        self._is_pruning_due = True
        self._attempted = {step: last for step, last in self._attempted.copy().items() if last[1]}
        self.start()

    def finish(self) -> None:
        """Wait for the uploads. Raise if a step that this object saved could not be uploaded."""
        try:
            if self._has_written:  # the mirror may have lost steps since the last upload
                self._is_check_due = True
                self.start()
            self._uploader().finish()
            if self._opened is not None:
                self._opened.space.finish()
            for info, rejection in self._attempted.copy().values():
                if rejection is not None and info.version in self._saved:
                    self._saved.remove(info.version)
                    raise rejection
        except Exception as error:
            error.add_note(f"in the upload to the mirror {self.location}")
            raise

    def _warn_of_delay(self, error: BaseException) -> None:
        warnings.warn(f"the upload to the mirror {self.location} is delayed: {error}", stacklevel=1)

    def _catch_up(self) -> None:
        is_check_due, self._is_check_due = self._is_check_due, False
        if not self._has_work():
            if not is_check_due:
                return
            try:
                self._remote.listing()
            except OSError:  # as far as is known, the mirror has every step
                return
        tried: set[str] = set()
        # Alternate: a restart needs the newest step, but the oldest must not wait for ever.
        while self._advance(tried, min if len(tried) % 2 else max):
            pass

    def _has_work(self) -> bool:
        """Return whether to upload or prune. It needs no network, so a reader closes offline."""
        ours, attempted = self._local.listing(), self._attempted.copy()
        is_behind = any(
            info and (step not in attempted or attempted[step][0].identity != info.identity)
            for step, info in self._local.infos(ours.steps).items()
        )
        has_history = (self.seen or Listing()).history.includes(ours.history)
        return is_behind or not has_history or self._is_pruning_due

    def _advance(self, tried: set[str], pick: Callable[[list[int]], int]) -> bool:
        """Make the next change to the mirror. Return False if there is none."""
        self.refresh()
        remote, local = self._remote, self._local
        theirs = self.seen or Listing()
        if not theirs.steps and not Repository.of(remote.store).store_exists():
            Store(remote.store.location)  # its disk has been replaced
        infos = local.infos((ours := local.listing()).steps)
        if local.listing().history != ours.history:  # some of these steps may be of the new one
            return True
        if theirs.record.change is not None and self._has_written:
            theirs = remote.settle(withdraw=True)
        self.seen = theirs = remote.apply_deletions(theirs, ours.history.deletions)
        rollbacks = ours.history.rollbacks_beyond(theirs.history)
        found = remote.infos(ours.history.survivors(theirs.steps, theirs.history))
        missing = self._missing(infos, found, tried)
        if rollbacks:
            # The mirror goes back at the moment when it gets the newest step, as the store did.
            newest = max((step for step, info in infos.items() if info), default=None)
            step = newest if newest in missing and newest not in found else None
            self._roll_back(rollbacks, step, infos)
        else:
            self._prune_remote(found, infos)
            step = pick(missing) if missing else None
        if step is not None and (info := infos[step]) is not None:
            tried.add(info.version)
            self._upload(step, info, is_rollback=bool(rollbacks))
        return bool(rollbacks or missing)

    def _roll_back(
        self, rollbacks: tuple[Rollback, ...], trigger: int | None, infos: Infos
    ) -> None:
        remote, spared = self._remote, _identities(infos)
        listing = remote.settle(withdraw=True)
        if rollbacks := tuple(each for each in rollbacks if each not in listing.history.rollbacks):
            there = remote.infos([] if trigger is None else [trigger], fresh=True)
            trigger = None if _identities(there) & spared else trigger
            remote.roll_back(listing, rollbacks, trigger=trigger, spared=spared)

    def _missing(self, local: Infos, remote: Infos, tried: set[str]) -> list[int]:
        """Return the local steps that the mirror should keep and still needs."""
        readable = {step: info for step, info in local.items() if info}
        if not readable:
            return []
        expired = self._local.rules.expired(remote | local, max(readable))
        wanted, missing = sorted(readable.keys() - expired), []
        for step in wanted:
            info, theirs = readable[step], remote.get(step)
            last, rejection = self._attempted.get(step, (None, None))
            was_sent = last is not None and last.identity == info.identity
            if info.version in tried or (was_sent and rejection is not None):
                continue
            # Push the last step in any case. That verifies the mirror's copy before older steps go.
            is_unverified = step == wanted[-1] and not was_sent and not info.is_archived
            if theirs is None or theirs.identity != info.identity or is_unverified:
                missing.append(step)
        return missing

    def _upload(self, step: int, info: Step, *, is_rollback: bool) -> None:
        local, remote, name = self._local, self._remote, self._local.name(step)
        rejection: Exception | None = None
        self.uploading = step
        try:
            infos = remote.infos([step], fresh=True)
            theirs, replace = infos.get(step), is_rollback or step in infos
            is_other = theirs is not None and theirs.identity != info.identity
            if theirs and is_other and not is_rollback:
                replace = _prevails(info, theirs)
            with remote.space.releasing([name] if replace and is_other else []):
                report = local.store.push(
                    remote.store, name, replace=replace, if_version=info.version
                )
            if name in report.conflicting_names:
                rejection = ConflictError(
                    f"the mirror has a {name!r} that was saved later, or on another machine"
                )
            elif name not in report.copied_names + report.unchanged_names:
                local.forget(step)  # it was deleted or replaced meanwhile
                return
        except CorruptError as error:
            rejection = error.with_traceback(None)
        finally:
            self.uploading = None
            remote.forget(step)
        self._attempted[step] = info, rejection
        if rejection is None:
            self._verified[step] = info.identity
            self._is_pruning_due = True
        else:
            self._verified.pop(step, None)
            with suppress(Warning):
                warnings.warn(f"{name!r} is not mirrored: {rejection}", stacklevel=1)
        self._prune_local()

    def _prune_remote(self, remote: Infos, local: Infos) -> None:
        """Delete the mirror's expired steps, but only below a step known to be intact there."""
        verified = [
            s for s, info in remote.items() if info and self._verified.get(s) == info.identity
        ]
        is_due, self._is_pruning_due = self._is_pruning_due, False
        if not (is_due and verified):
            return
        try:
            needed = local.keys() - self._local.rules.expired(remote | local, max(verified))
            listing = self._remote.settle()
            self._remote.prune(listing, remote, max(verified), held=needed)
            self.seen = self._remote.listing()
        except (CasStoreError, OSError) as error:
            warnings.warn(f"could not prune the mirror {self.location}: {error}", stacklevel=1)
        except BaseException:  # it was cancelled
            self._is_pruning_due = True
            raise


def _identities(infos: Infos) -> set[str]:
    return {info.identity for info in infos.values() if info}


def _prevails(ours: Step, theirs: Step) -> bool:
    """Return whether the local copy of a step counts, and not the mirror's in the same history."""
    if ours.identity == theirs.identity:
        return theirs.is_archived or not ours.is_archived
    if ours.is_from_run and theirs.is_from_run:  # two machines saved it, and one was uploaded first
        return False
    return ours.saved_at_ns >= theirs.saved_at_ns  # other programs leave no record of the order
