"""The steps that one `Checkpoints` object sees: in its store, in its mirror, and in flight."""

from collections.abc import Callable
from functools import partial

from casstore import Store
from casstore._core import PerProcess
from casstore.checkpoints._mirror import Mirror
from casstore.checkpoints._retention import check_count
from casstore.checkpoints._saves import Saves, after_saves
from casstore.checkpoints._steps import Listing, Rules, Steps
from casstore.checkpoints._stored import metas_of
from casstore.errors import NotFoundError
from casstore.store import Location


class RunView:
    def __init__(
        self,
        source: Store | Location,
        prefix: str,
        rules: Rules,
        open_store: Callable[[Location], Store],
    ) -> None:
        self.source, self.prefix, self.retention = source, prefix, rules.retention
        self._rules, self._open_store = rules, open_store
        self._opened: dict[None, Steps] = {}  # set once, by an atomic `setdefault`
        self.saves = PerProcess(partial(Saves, prefix))
        self.mirror: Mirror | None = None
        self.known: set[int] = set()
        """The steps that `prune` does not take for new ones of another program."""

    @property
    def is_open(self) -> bool:
        return bool(self._opened)

    @property
    def local(self) -> Steps:
        """The run in its store. This creates the store, if only its location was given."""
        if not self._opened:
            store = self.source if isinstance(self.source, Store) else self._open_store(self.source)
            self._opened.setdefault(None, Steps(store, self.prefix, self._rules))
        return self._opened[None]

    def has_store(self) -> bool:
        if not (self._opened or isinstance(self.source, Store)):
            try:
                Store(self.source, read_only=True)
            except NotFoundError:
                return False
        return True

    def name(self, step: int) -> str:
        return f"{self.prefix}{check_count('a step', step, 0)}"

    def listing(self) -> Listing:
        return self.local.listing() if self.has_store() else Listing()

    def stored_steps(self, listing: Listing) -> set[int]:
        return {*listing.steps, *(self.mirror.steps(listing.history) if self.mirror else ())}

    def steps(self) -> list[int]:
        saves = self.saves().in_flight()
        return sorted(after_saves(dict.fromkeys(self.stored_steps(self.listing())), saves))

    def best(self) -> int | None:
        if self.retention.metric is None or not self.has_store():
            return None
        saves, listing = self.saves().in_flight(), self.listing()
        infos = self.local.infos(listing.steps, fresh=True)
        if self.mirror is not None:
            others = [step for step in self.mirror.steps(listing.history) if step not in infos]
            infos |= self.mirror.infos(others)
        return next(iter(self.retention.ranked(after_saves(metas_of(infos), saves))), None)

    def describe_steps(self) -> str:
        steps = self.steps()
        return f"its steps are from {steps[0]} to {steps[-1]}" if steps else "it has no steps"

    def locate(self, step: int) -> str:
        """Return a step's name, once the local store has the step if the history has it at all."""
        name, step = self.name(step), check_count("a step", step, 0)
        if any(
            step == s.step or s.plan.first_abandoned is not None for s in self.saves().in_flight()
        ):
            self.saves().wait()
        if not self.has_store():
            raise NotFoundError(f"there is no {name!r}, since there is no store at {self.source}")
        if self.local.is_abandoned(step):
            raise NotFoundError(f"{name!r} was abandoned when the run went back")
        if self.mirror is not None and not self.local.store.exists(name):
            self.mirror.refresh()
            if step in self.mirror.steps(self.listing().history):
                self.mirror.fetch(step)
                self.known.add(step)
        return name
