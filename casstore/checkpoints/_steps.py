"""The steps of a run in one store, and the atomic changes of their history."""

import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from casstore import Store
from casstore._core import (
    PerProcess,
    Repository,
    parallel_map,
    parsing,
    rebuild,
    shielded,
)
from casstore.checkpoints._history import Change, History, Rollback, decode, encode
from casstore.checkpoints._retention import Retention
from casstore.checkpoints._space import Space
from casstore.checkpoints._stored import Infos, Step, archive, copy_manifests, identity_of, metas_of
from casstore.errors import CasStoreError, ConflictError, CorruptError, NotFoundError

R = TypeVar("R")

_STEP = re.compile(r"0|[1-9][0-9]*")
_RECORD, _ABANDONED = ".history", "abandoned/"
_FEW_STEPS = 256


class Record(NamedTuple):
    """The content of `<run>/.history`. A run that never went back has no such name."""

    version: str | None = None
    history: History = History()
    change: Change | None = None


class Listing(NamedTuple):
    """A run in one store, at one moment."""

    steps: list[int] = []  # noqa: RUF012
    history: History = History()
    """The history that `steps` belong to. It includes the record's change, if that is in effect."""
    record: Record = Record()
    abandoned: list[int] = []  # noqa: RUF012
    """The steps below `<run>/abandoned`."""


class Rules(NamedTuple):
    retention: Retention
    expired: Callable[[Infos, int], list[int]]
    """Returns the steps that may be deleted, given the newest durable step."""


class Steps:
    """A run's steps in one store. Call the methods that change them through `changing`."""

    def __init__(self, store: Store, prefix: str, rules: Rules) -> None:
        self.store, self.prefix, self.rules = store, prefix, rules
        self._repository = Repository.of(store)
        self.space = Space(store, prefix)
        self.last_listing = Listing()
        self._cached: dict[int, Step] = {}  # so that pruning need not read every manifest again
        self._unarchivable: set[str] = set()
        self._lock = PerProcess(threading.RLock)

    def name(self, step: int) -> str:
        return f"{self.prefix}{step}"

    def _abandoned_name(self, step: int) -> str:
        return f"{self.prefix}{_ABANDONED}{step}"

    # Reading

    def listing(self) -> Listing:
        """List the run. The result is consistent even if another process is rolling it back."""
        before = self.last_listing.record
        while True:
            suffixes = [name[len(self.prefix) :] for name in self.store.names(self.prefix)]
            steps, history = _numbers(suffixes, ""), before.history
            if (change := before.change) is not None and self._is_in_effect(change):
                history = replace(history, rollbacks=history.rollbacks + change.rollbacks)
                _, anew = self._still_there(change.leaving)
                # The trigger may have been saved since the names were listed.
                trigger = [change.trigger[0]] if change.trigger else []
                steps = sorted(({*steps, *trigger} - change.leaving.keys()) | anew)
            record = self._read_record() if before.version or _RECORD in suffixes else Record()
            if record.version == before.version:
                break
            before = record
        if history != self.last_listing.history:
            self._cached = {}
        self.last_listing = listing = Listing(
            steps, history, record, _numbers(suffixes, _ABANDONED)
        )
        return listing

    @property
    def is_slow_to_list(self) -> bool:
        return not self._repository.directory or len(self.last_listing.steps) > _FEW_STEPS

    def is_abandoned(self, step: int) -> bool:
        """Return whether a step's name may still exist, although a rollback has abandoned it."""
        try:
            change = self._read_record().change
        except CorruptError:  # that must not keep a step from being loaded by its number
            return False
        return change is not None and step in change.leaving and step not in self.listing().steps

    def _read_record(self) -> Record:
        name = self.prefix + _RECORD
        try:
            if (found := self._repository.find(name)) is None:
                return Record()
            with parsing(repr(name)):
                return Record(found.version, *decode(rebuild(found.value)))
        except CorruptError as error:
            raise CorruptError(
                f"the run's history in {self.store.location} is damaged: {error}. "
                f"Restore {name!r}, or delete it to go on with all steps that exist"
            ) from error

    def _is_in_effect(self, change: Change) -> bool:
        if change.trigger is None:
            return True
        step, before = change.trigger
        return any(identity_of(now) != before for now in self.infos([step], fresh=True).values())

    def _still_there(self, leaving: dict[int, str]) -> tuple[Infos, set[int]]:
        """Return those of the steps that still exist, and the numbers that were saved anew."""
        infos = self.infos(list(leaving), fresh=True)
        anew = {step for step, info in infos.items() if info and info.identity != leaving[step]}
        return {step: infos[step] for step in infos.keys() - anew}, anew

    def infos(self, steps: Iterable[int], *, fresh: bool = False) -> Infos:
        """Describe those of the steps that exist. `fresh` checks that each is still the same."""
        cached, infos = self._cached, Infos()

        def read(step: int) -> None:
            known = cached.pop(step, None)
            try:
                if (found := self._repository.find(self.name(step))) is not None:
                    is_same = known is not None and known.version == found.version
                    infos[step] = cached[step] = known if known and is_same else Step.of(found)
            except CorruptError:
                infos[step] = None

        unknown = []
        for step in steps:
            if not fresh and (info := cached.get(step)) is not None:
                infos[step] = info
            else:
                unknown.append(step)
        parallel_map(read, unknown, self._repository.concurrency)
        return infos

    def _is_still(self, step: int, info: Step | None) -> bool:
        now = self.infos([step], fresh=True)
        return [each and each.version for each in now.values()] == [info and info.version]

    def forget(self, step: int | None = None) -> None:
        """Drop what is cached about a step that has been written, or about all steps."""
        # A new dict, so that a read that began before the write cannot put the old step back.
        kept = {} if step is None else self._cached.copy()
        kept.pop(step or 0, None)
        self._cached = kept

    # Changing

    def changing(self, work: Callable[[], R]) -> R:
        """Call `work` while no other thread changes these steps. A signal handler may call it."""

        def locked() -> R:
            with self._lock():
                return work()

        return shielded(locked)

    def roll_back(
        self,
        listing: Listing,
        rollbacks: tuple[Rollback, ...],
        *,
        trigger: int | None = None,
        spared: Collection[str] = (),
    ) -> None:
        """Apply rollbacks to a settled listing: now, or at the moment when `trigger` is saved.

        `spared` has the identities of steps that are known to be later than the rollbacks.
        """
        first = min(each.first for each in rollbacks)
        infos = self.infos([s for s in listing.steps if s >= first or s == trigger], fresh=True)
        found = {step: identity_of(info) for step, info in sorted(infos.items())}
        leaving = {s: each for s, each in found.items() if s >= first and each not in spared}
        change = Change(
            rollbacks, leaving, None if trigger is None else (trigger, found.get(trigger))
        )
        if change.sets_aside:
            targets = {self.name(step): self._abandoned_name(step) for step in leaving}
            with self.space.releasing(list(targets.values())):
                copy_manifests(self.store, targets)
        self._write_record(listing.record, listing.history, change)
        if trigger is None:
            self.settle()

    def settle(self, *, withdraw: bool = False) -> Listing:
        """Finish a change that is in effect, and return a new listing.

        With `withdraw`, also drop a change whose save never committed.
        """
        listing = self.listing()
        if (change := listing.record.change) is None:
            return listing
        if listing.history != listing.record.history:
            while infos := self._still_there(change.leaving)[0]:
                self.delete(sorted(infos, reverse=True), infos)
            if change.sets_aside:
                self._drop_abandoned([s for s in listing.abandoned if s not in change.leaving])
        elif withdraw:
            self._drop_abandoned([s for s in listing.abandoned if s in change.leaving])
        else:
            return listing
        try:
            self._write_record(listing.record, listing.history, None)
        except ConflictError:
            if self._read_record().version == listing.record.version:
                raise  # otherwise another process has settled it
        return self.listing()

    def prune(
        self,
        listing: Listing,
        infos: Infos,
        current: int,
        *,
        held: Collection[int] = (),
        busy: int | None = None,
    ) -> list[int]:
        """Apply the rules to a settled listing, and return the deleted steps.

        A `held` step may be archived but not deleted. The `busy` step stays as it is.
        """
        if listing.record.change is None:
            self._drop_abandoned([step for step in listing.abandoned if step < current])
        expired, retention = self.rules.expired(infos, current), self.rules.retention
        deleted = self.delete(
            [step for step in expired if step not in held and step != busy], infos
        )
        for step in retention.archivable(metas_of(infos), current):
            if (info := infos[step]) and step not in expired and step != busy:
                self._archive(step, info)
        if not retention.keeps_all or listing.record.version is not None:
            self.space.start()
        return deleted

    def _drop_abandoned(self, steps: list[int]) -> None:
        with self.space.releasing(names := [self._abandoned_name(step) for step in steps]):
            for name in names:
                with suppress(NotFoundError):
                    self.store.delete(name)

    def apply_deletions(self, listing: Listing, deletions: frozenset[tuple[int, str]]) -> Listing:
        """Delete steps for good: record their identities, so that no other store returns them."""
        if not (new := deletions - listing.history.deletions):
            return listing
        infos = self.infos({step for step, _ in new}.intersection(listing.steps), fresh=True)
        self.delete(
            [s for s, info in infos.items() if not info or (s, info.identity) in new], infos
        )
        history = replace(listing.record.history, deletions=listing.history.deletions | new)
        self._write_record(listing.record, history, listing.record.change)
        return self.listing()

    def _write_record(self, old: Record, history: History, change: Change | None) -> None:
        name, value = self.prefix + _RECORD, encode(history, change)
        if old.version is None:
            self.store.save(name, value, overwrite=False)
        elif history == History() and change is None:
            self.store.delete(name, if_version=old.version)
        else:
            self.store.save(name, value, if_version=old.version)

    def delete(self, steps: list[int], infos: Infos) -> list[int]:
        """Delete and return the steps that are still at their version in `infos`. Free space."""
        deleted = []
        with self.space.releasing([self.name(step) for step in steps]):
            for step in steps:
                info = infos[step]
                try:
                    self.store.delete(self.name(step), if_version=info.version if info else None)
                    deleted.append(step)
                except (NotFoundError, ConflictError):
                    if self._is_still(step, info):
                        raise  # otherwise it was deleted or replaced meanwhile
                finally:
                    self._cached.pop(step, None)
        return deleted

    def _archive(self, step: int, info: Step) -> None:
        """Drop all but the kept keys from a step. One that does not allow that stays whole."""
        if info.version in self._unarchivable:
            return
        try:
            with self.space.releasing([name := self.name(step)]):
                archive(self.store, name, step, info, self.rules.retention.kept_keys)
        except CasStoreError as error:
            if self._is_still(step, info):
                self._unarchivable.add(info.version)
                warnings.warn(f"{name!r} is not archived: {error}", stacklevel=1)
        finally:
            self.forget(step)


def _numbers(suffixes: list[str], folder: str) -> list[int]:
    inside = (each[len(folder) :] for each in suffixes if each.startswith(folder))
    return sorted(int(each) for each in inside if _STEP.fullmatch(each))
