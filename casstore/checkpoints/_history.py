"""A run's record of its rollbacks and deletions, with no I/O. docs/format.md specifies it."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class Rollback(NamedTuple):
    """Abandons the steps from `first` on that exist when a store applies it."""

    id: str
    first: int
    sets_aside: bool
    """Whether those steps stay loadable for a while."""

    @classmethod
    def new(cls, first: int, *, sets_aside: bool = True) -> Self:
        return cls(os.urandom(8).hex(), first, sets_aside)


@dataclass(frozen=True)
class History:
    """What has been applied to the steps in one store. Stores compare it to catch up."""

    rollbacks: tuple[Rollback, ...] = ()
    deletions: frozenset[tuple[int, str]] = frozenset()
    """The number and the identity of each step that `delete` removed."""

    def rollbacks_beyond(self, other: "History") -> tuple[Rollback, ...]:
        known = set(other.rollbacks)
        return tuple(each for each in self.rollbacks if each not in known)

    def includes(self, other: "History") -> bool:
        return self.deletions >= other.deletions and not other.rollbacks_beyond(self)

    def survivors(self, steps: list[int], applied: "History") -> list[int]:
        """Return those steps of a store at the history `applied` that are part of this one."""
        first = min((each.first for each in self.rollbacks_beyond(applied)), default=None)
        deleted = {step for step, _ in self.deletions - applied.deletions}
        return [s for s in steps if s not in deleted and (first is None or s < first)]


class Change(NamedTuple):
    """Rollbacks that are being applied. One write makes them take effect, and the rest tidies."""

    rollbacks: tuple[Rollback, ...]
    leaving: dict[int, str]
    """The identity of each step that they abandon."""
    trigger: tuple[int, str | None] | None
    """A step and its identity so far. They take effect when it is saved anew, or else at once."""

    @property
    def sets_aside(self) -> bool:
        return bool(self.leaving) and any(each.sets_aside for each in self.rollbacks)


def encode(history: History, change: Change | None) -> dict[str, Any]:
    value: dict[str, Any] = {
        "rollbacks": [list(each) for each in history.rollbacks],
        "deletions": [list(each) for each in sorted(history.deletions)],
        "change": None,
    }
    if change is not None:
        value["change"] = {
            "rollbacks": [list(each) for each in change.rollbacks],
            "leaving": change.leaving,
            "trigger": change.trigger and list(change.trigger),
        }
    return value


def decode(value: Any) -> tuple[History, Change | None]:
    def rollbacks(rows: Any) -> tuple[Rollback, ...]:
        return tuple(Rollback(str(id_), int(first), bool(aside)) for id_, first, aside in rows)

    deletions = frozenset((int(step), str(identity)) for step, identity in value["deletions"])
    history = History(rollbacks(value["rollbacks"]), deletions)
    if (change := value["change"]) is None:
        return history, None
    trigger = change["trigger"] and (int(change["trigger"][0]), change["trigger"][1])
    return history, Change(rollbacks(change["rollbacks"]), dict(change["leaving"]), trigger)
