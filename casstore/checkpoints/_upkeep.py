"""The changes to a run other than saves: pruning, rewinding, deleting and forking."""

import os
import warnings

from casstore.checkpoints._history import Rollback
from casstore.checkpoints._planning import Planner
from casstore.checkpoints._retention import check_count
from casstore.checkpoints._saves import Save
from casstore.checkpoints._stored import PARENT, extended, metas_of
from casstore.checkpoints._view import RunView
from casstore.errors import CasStoreError, ConflictError, NotFoundError


class Upkeep:
    """In a distributed run, only rank 0 uses it."""

    def __init__(self, view: RunView, planner: Planner) -> None:
        self._view, self._planner = view, planner
        self._behind: int | None = None  # where another program is, if it has gone back

    def abandon(self, first: int) -> None:
        view = self._view
        view.saves().wait()
        steps = view.steps()
        if not steps or 0 < first <= steps[0]:
            problem = f"the run {view.prefix!r} has no step to go back to"
            raise NotFoundError(f"{problem}: {view.describe_steps()}")
        local, rollback = view.local, Rollback.new(first)
        if steps[-1] >= first or (view.mirror is not None and view.mirror.is_unknown):
            local.changing(lambda: local.roll_back(local.settle(withdraw=True), (rollback,)))
            self._behind = self._planner.rollback = None
            view.known = {step for step in view.known if step < first}
            self._finish_change()

    def delete(self, step: int) -> None:
        view = self._view
        name, step = view.name(step), check_count("a step", step, 0)
        view.saves().wait()
        if step not in view.steps():
            raise NotFoundError(f"{name!r} is not a step of the run: {view.describe_steps()}")
        local, identities = view.local, set[str]()
        if (info := local.infos([step], fresh=True).get(step)) is not None:
            identities.add(info.identity)
        elif view.mirror is not None:
            identities |= view.mirror.identities(step)
        deletions = frozenset((step, each) for each in identities or {os.urandom(16).hex()})
        local.changing(lambda: local.apply_deletions(local.settle(), deletions))
        self._finish_change()

    def _finish_change(self) -> None:
        if self._view.mirror is not None:
            self._view.mirror.start()
        self._view.local.space.finish()

    def start_from(self, source: str, step: int) -> None:
        """Make a step of another run the first step of this one."""
        view = self._view
        if view.mirror is not None and view.mirror.is_unknown:
            view.mirror.refresh()  # it may have a run of this name
        if view.steps():
            problem = f"the run {view.prefix!r} exists already ({view.describe_steps()})"
            raise ConflictError(f"{problem}: choose another name for the fork")
        parent = {"run": source.rpartition("/")[0], "step": step}
        meta = extended(view.local.store.info(source).meta, step, **{PARENT: parent})
        with view.local.store.writer(view.name(step), source=source, meta=meta, overwrite=False):
            pass
        view.known.add(step)
        if view.mirror is not None:
            view.mirror.start()

    # Pruning

    def prune_on_request(self) -> list[int]:
        view = self._view
        if not view.has_store():
            return []
        view.local.forget()
        self._notice_other_program()
        deleted = self._prune()
        view.local.space.finish()
        if view.mirror is not None:
            view.mirror.prune()
        return deleted

    def after_save(self, save: Save) -> None:
        view = self._view
        self._behind = None
        if view.mirror is not None:
            view.mirror.start(save.future.result().version)
        listing = view.local.last_listing
        is_untidy = (
            save.plan.first_abandoned is not None or listing.record.change or listing.abandoned
        )
        if is_untidy or not view.retention.keeps_all:
            self.prune_or_warn()

    def _notice_other_program(self) -> None:
        """Keep the newest steps of another program that has gone back without `rewind`."""
        view = self._view
        steps = set(view.local.listing().steps)
        new, view.known = (
            steps - view.known,
            steps | {each.step for each in view.saves().in_flight()},
        )
        if new:
            self._behind = max(new) if max(new) < max(steps) else None
        if new and self._behind is not None and not view.retention.keeps_all:
            warnings.warn(
                f"{view.name(self._behind)!r} is new, but the run has reached step {max(steps)}: "
                "call rewind() before another program saves earlier steps. Otherwise resume() "
                "returns the old ones",
                stacklevel=5,
            )
        if view.retention.keep_best and (
            unranked := view.retention.unranked(metas_of(view.local.infos(steps)))
        ):
            warnings.warn(
                f"keep_best cannot rank the steps {unranked}, which another program saved without "
                "metrics, so they are all kept. Save them with Checkpoints.save, which takes "
                "sharded state with distributed=True, or delete them",
                stacklevel=5,
            )

    def prune_or_warn(self) -> None:
        try:
            self._prune()
        except (CasStoreError, OSError) as failure:
            warnings.warn(f"could not prune the run {self._view.prefix!r}: {failure}", stacklevel=1)

    def _prune(self) -> list[int]:
        view = self._view
        local = view.local

        def prune() -> list[int]:
            if self._planner.rollback is not None:  # the old history must not decide what stays
                return []
            listing = local.settle()
            # A step that is in flight may be visible before it is durable.
            steps = set(listing.steps).difference(each.step for each in view.saves().in_flight())
            if not steps:
                return []
            infos = {} if view.retention.keeps_all else local.infos(steps)
            current = self._behind if self._behind in steps else None
            current = max(metas_of(infos) or steps) if current is None else current
            busy = view.mirror.uploading if view.mirror else None
            return local.prune(listing, infos, current, busy=busy)

        return local.changing(prune)
