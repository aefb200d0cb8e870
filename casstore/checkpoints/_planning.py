"""Decides how each step is saved: whether it is allowed, a rollback, or a patch."""

from typing import Any

from casstore._core import Base, Repository
from casstore.checkpoints._history import Rollback
from casstore.checkpoints._saves import Plan, Save
from casstore.checkpoints._stored import PARENT, metas_of
from casstore.checkpoints._view import RunView
from casstore.errors import ConflictError


class Planner:
    """Remembers what one `Checkpoints` object has done, since that decides what a save means."""

    def __init__(self, view: RunView, *, deltas: bool, restart: bool) -> None:
        self._view = view
        self._deltas, self._restart = deltas, restart
        self._parent: Any = None
        self.last: Save | None = None
        self.has_loaded = self.has_resumed = False
        self.rollback: Plan | None = None  # from its planning to the end of its save

    def is_next(self, step: int) -> bool:
        """Return whether a step simply follows this object's last save."""
        last = self.last
        return last is not None and last.step < step and last.plan.first_abandoned is None

    def is_restart_due(self) -> bool:
        last = self.last
        has_failed = last is not None and last.plan.first_abandoned == 0 and bool(last.failure)
        return self._restart and (last is None or has_failed)

    def may_go_back(self) -> bool:
        return self._restart or self.has_loaded or self.has_resumed or self.last is not None

    def plan(self, step: int, meta: dict[str, Any]) -> Plan:
        """Check that a step may be saved, and prepare the rollback if it is one."""
        local, mirror, last = self._view.local, self._view.mirror, self.last
        Repository.of(local.store).require_writable()
        is_next = self.is_next(step)
        if local.space.is_starved:
            self._view.saves().wait()
            local.space.finish()
        if is_next and not self._deltas and self.rollback is None and local.is_slow_to_list:
            return Plan(self._with_parent(meta))
        if self._deltas or not is_next:  # a base must be stored before it is used
            self._view.saves().wait()
        is_restart, listing = self.is_restart_due(), local.listing()
        first = 0 if is_restart else step
        leaving = sorted(each for each in self._view.stored_steps(listing) if each >= first)
        if leaving and not self.may_go_back():
            raise ConflictError(
                f"{local.name(step)!r} is not saved, since the run has reached step {leaving[-1]}: "
                "call resume() to continue it, pass restart=True to abandon its steps, or choose "
                "another name"
            )
        if last is None and not is_restart and listing.steps:
            newest = metas_of(local.infos(listing.steps[-1:])).get(listing.steps[-1])
            self._parent = newest.get(PARENT) if isinstance(newest, dict) else None
        # A mirror that cannot be reached may have later steps, which the user means to leave.
        is_deliberate = is_restart or (self.has_loaded and not self.has_resumed)
        is_blind = mirror is not None and mirror.is_unknown and is_deliberate
        is_rollback = bool(leaving) or (is_blind and (last is None or bool(last.failure)))
        # A step that this object saves twice in a row is simply replaced.
        is_repeat = last is not None and leaving == [last.step] == [step] and not last.failure
        if mirror is not None:
            mirror.expect_save(step)

        def prepare() -> Plan:
            settled = local.settle(withdraw=True)
            self.rollback = None
            if is_rollback and not (is_repeat and mirror is None):
                rollback = Rollback.new(first, sets_aside=not is_repeat)
                local.roll_back(settled, (rollback,), trigger=step)
            plan = Plan(
                self._with_parent(meta),
                None if is_restart else self._base_for(step, settled.steps),
                first if is_rollback else None,
                local.space.note([self._view.name(step)]) if is_rollback else None,
            )
            self.rollback = plan if is_rollback else None
            return plan

        if is_rollback or self.rollback is not None or listing.record.change is not None:
            self._view.saves().wait()
            return local.changing(prepare)
        return Plan(self._with_parent(meta), self._base_for(step, listing.steps))

    def _with_parent(self, meta: dict[str, Any]) -> dict[str, Any]:
        return meta if self._parent is None else meta | {PARENT: self._parent}

    def _base_for(self, step: int, steps: list[int]) -> str | None:
        """Return the name to store `step` as patches against, or None to store it whole."""
        earlier, retention = [each for each in steps if each < step], self._view.retention
        if not (self._deltas and earlier):
            return None
        base, lasting = retention.base_for(step, earlier)
        name = self._view.name(base)
        return name if lasting is None else Base(name, retention.patch_share, lasting)

    def end(self, plan: Plan) -> None:
        """Let pruning continue, after a planned save has committed or failed."""
        if self.rollback is plan:
            self.rollback = None
        if plan.replaced is not None:
            self._view.local.space.release(plan.replaced)
