"""Saves that share their syncs: those of `save_many`, and small ones that happen to overlap."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from casstore._format.names import check_name
from casstore._repository.grouping import GROUPED_BYTES, flush_for
from casstore._repository.ordering import Ticket
from casstore._repository.repository import Repository
from casstore._repository.transaction import Change, Transaction
from casstore._runtime.groups import Call, Group
from casstore._runtime.operations import call_logged
from casstore._runtime.progress import begin_stage
from casstore._runtime.threads import parallel_map
from casstore._values import saving
from casstore._values.info import Info
from casstore._values.tree.flattening import Flattened


class Save(NamedTuple):
    """One call of `save`. Its ticket is for its name, and then for its base, if any."""

    ticket: Ticket
    flattened: Flattened
    overwrite: bool
    if_version: str | None

    def may_share(self, repository: Repository) -> bool:
        is_small = repository.shares_syncs and self.flattened.nbytes <= GROUPED_BYTES
        return is_small and len(self.ticket.names) == 1 and not self.ticket.must_wait()


def name_and_base(name: str, base: str | None) -> list[str]:
    """The names for a save's ticket: it must also wait for earlier writes to its base."""
    return [check_name(name), *([] if base is None else [check_name(base)])]


def save_alone(repository: Repository, save: Save) -> Info:
    name, *base = save.ticket.names
    write = partial(
        repository.write, save.ticket, lambda writing: saving.save(name, *save[1:], writing, *base)
    )
    return call_logged("save", name, write)


def group_of_saves(repository: Repository) -> Group[Save, Info]:
    def together(calls: list[Call[Save, Info]]) -> None:
        try:
            repository.write(None, partial(_save_together, calls))
        finally:
            for call in calls:  # here, because a caller's loop may be blocked in a later write
                if call.outcome is not None:
                    call.item.ticket.close()

    return Group(partial(save_alone, repository), together)


def _save_together(calls: list[Call[Save, Info]], transaction: Transaction) -> None:
    def prepare(save: Save) -> tuple[Info, Change]:
        return saving.prepare(save.ticket.names[0], *save[1:], transaction.beside(save.ticket))

    writer = transaction.writer
    writer.expect(sum(1 + (c.item.flattened.nbytes > Flattened.INLINE_BYTES) for c in calls))
    found = parallel_map(lambda call: call.attempt(prepare), calls, writer.threads_for_small_files)
    prepared = {each[1]: (call, each[0]) for call, each in zip(calls, found, strict=True) if each}
    flush_for(calls, writer)
    for change in transaction.apply_many(list(prepared), wait=False):
        call, info = prepared[change]
        if change.error is None:
            call.outcome = info, None
        else:
            call.fail_with(change.error)


def names_of(values: Mapping[str, Any]) -> list[str]:
    if not isinstance(values, Mapping):
        raise TypeError(f"save_many takes a dict of names to values, not {type(values).__name__}")
    return [check_name(name) for name in values]


def flatten_all(values: Mapping[str, Any]) -> dict[str, Flattened]:
    return {name: Flattened.of(value, root=f"values[{name!r}]") for name, value in values.items()}


def save_many(
    values: dict[str, Flattened], overwrite: bool, transaction: Transaction
) -> list[Info]:
    """Store every value's chunks, and only then commit each name."""
    for name in () if overwrite else values:
        transaction.manifests.check_condition(name, overwrite)
    begin_stage("saving", sum(each.nbytes for each in values.values()))
    sizes = {name: saving.place_small(each) for name, each in values.items()}
    large = {t: s for each in values.values() for t, s in saving.large_in(each).items()}
    transaction.put(large, manifests=len(values))

    def prepare(name: str) -> tuple[Info, Change]:
        return saving.prepare_manifest(
            name, values[name], sizes[name], overwrite, None, transaction
        )

    prepared = parallel_map(prepare, list(values), transaction.writer.threads_for_small_files)
    transaction.flush()
    changes = [change for _, change in prepared]
    if failed := [each for each in transaction.apply_many(changes, wait=True) if each.error]:
        error = failed[0].error
        assert error is not None
        error.add_note(f"save_many saved all but {sorted(each.name for each in failed)}")
        raise error
    return [info for info, _ in prepared]
