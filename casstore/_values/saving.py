"""Saves values: first their chunks, then a flush, and then their manifests.

`save_batch` is the one path. A single save is a batch of one, `save_many` is a batch from one
caller, and group commit makes a batch of small saves from several callers.
"""

from collections.abc import Callable, Iterable, Mapping
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from casstore._format import manifest
from casstore._format.chunks import Chunk
from casstore._format.names import check_name
from casstore._format.tree import Node, Tensor, tensors_in
from casstore._repository.group_commit import MAX_GROUPED_BYTES, Group, QueuedWrite
from casstore._repository.objects.sources import Source
from casstore._repository.ordering import Ticket
from casstore._repository.repository import Repository
from casstore._repository.transaction import Change, Transaction
from casstore._runtime.memory import Memory
from casstore._runtime.operations import call_logged, count_bytes
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import parallel_map
from casstore._values.info import Info, info_of
from casstore._values.tree.flattening import Flattened

_INLINE_BUDGET = 16 << 20
_TINY_BYTES = 256  # inline even past the budget, since a chunk's entry would be nearly as large


@dataclass(eq=False, slots=True)
class Save:
    """One value to be saved, with the arguments of `Store.save`."""

    name: str
    flattened: Flattened
    overwrite: bool = True
    if_version: str | None = None
    base: str | None = None
    ticket: Ticket | None = None
    """Its place in the order of writes, if the transaction's ticket does not cover it."""
    context: Context | None = None
    """Its caller's context, if the batch runs in another one."""
    outcome: Info | BaseException | None = None


def save_batch(transaction: Transaction, saves: list[Save], *, wait: bool = True) -> None:
    """Store the chunks of all values, and then commit each name and set its `outcome`.

    With `wait`, a batch of one raises its error. Without `wait`, a save whose name is locked by
    another writer is left without an outcome.
    """
    begin_stage("saving", sum(save.flattened.nbytes for save in saves))
    inline_bytes, chunked, bases = {}, dict[Tensor, Source](), dict[Tensor, list[Chunk]]()
    for save in saves:
        sources = save.flattened.sources
        inline_bytes[save] = place_inline(sources, fits_manifest)
        chunked |= {tensor: sources[tensor] for tensor in sources if tensor.inline_at is None}
        if save.base is not None:
            bases |= _match_bases(save.flattened.value, transaction.base(save.base))
    transaction.store_tensors(chunked, bases, other_small_files=len(saves) - 1)

    prepared = parallel_map(
        lambda save: _prepare_manifest(transaction, save, inline_bytes[save]),
        saves,
        transaction.writer.threads_for_small_files,
    )
    transaction.flush()
    by_change = {change: (save, info) for save, (info, change) in zip(saves, prepared, strict=True)}
    for change in transaction.apply_many(list(by_change), wait=wait):
        save, info = by_change[change]
        save.outcome = change.error or info


def _match_bases(value: Node, base: Node) -> dict[Tensor, list[Chunk]]:
    """Map each tensor to the chunks of the base's tensor with the same key, dtype and shape."""
    earlier = dict(tensors_in(base))
    pairs = ((tensor, earlier.get(path)) for path, tensor in tensors_in(value))
    return {tensor: old.chunks for tensor, old in pairs if old and old.spec == tensor.spec}


def _prepare_manifest(
    transaction: Transaction, save: Save, inline_bytes: int
) -> tuple[Info, Change]:
    flattened = save.flattened
    fill_inline(inline := np.empty(inline_bytes, np.uint8), flattened.sources)
    body = manifest.encode_body(flattened.value, flattened.meta, inline.data)
    head = manifest.encode_head(save.name, body, inline.data)
    prepared, change = transaction.prepare(
        save.name, head, inline.data, save.overwrite, save.if_version
    )
    change.ticket = save.ticket or change.ticket
    change.context = save.context or change.context
    change.context.run(count_bytes, flattened.nbytes)
    chunks = (chunk for tensor in flattened.sources for chunk in tensor.chunks)
    change.context.run(transaction.count_dedup_hits, chunks)
    return info_of(prepared, flattened.value, flattened.meta), change


# The callers of `save_batch`


def save(
    name: str,
    flattened: Flattened,
    overwrite: bool,
    if_version: str | None,
    transaction: Transaction,
    base: str | None = None,
) -> Info:
    """Save one value. Tensors without a source must have their chunks already."""
    transaction.manifests.check_condition(name, overwrite, if_version)  # early, to save the work
    save_batch(transaction, [request := Save(name, flattened, overwrite, if_version, base)])
    return cast(Info, request.outcome)


def save_alone(repository: Repository, request: Save) -> Info:
    """Save one value in a transaction of its own."""
    arguments = request.name, request.flattened, request.overwrite, request.if_version
    write = partial(repository.write, request.ticket, partial(save, *arguments, base=request.base))
    return call_logged("save", request.name, write)


def save_many(saves: list[Save], transaction: Transaction) -> list[Info]:
    for request in saves:
        transaction.manifests.check_condition(request.name, request.overwrite)
    save_batch(transaction, saves)
    if errors := {s.name: s.outcome for s in saves if isinstance(s.outcome, BaseException)}:
        error = next(iter(errors.values()))
        error.add_note(f"save_many saved all but {sorted(errors)}")
        raise error
    return [cast(Info, request.outcome) for request in saves]


def group_of_saves(repository: Repository) -> Group[Save, Info]:
    def check(request: Save) -> Save:
        repository.check_condition(request.name, request.overwrite, request.if_version)
        return request

    def run_batch(writes: list[QueuedWrite[Save, Info]]) -> None:
        for write in writes:
            write.item.context = write.context
        saves = list(filter(None, (write.attempt(check) for write in writes)))
        try:
            repository.write(None, partial(save_batch, saves=saves, wait=False))
        finally:
            for write in writes:
                if isinstance(outcome := write.item.outcome, BaseException):
                    write.fail_with(outcome)
                elif outcome is not None:
                    write.outcome = outcome
                # The caller cannot be left to close it: its loop may be blocked in a later write.
                if write.outcome is not None and write.item.ticket is not None:
                    write.item.ticket.close()

    return Group(partial(save_alone, repository), run_batch)


def may_group(repository: Repository, request: Save, ticket: Ticket) -> bool:
    """Return whether a save should go through group commit."""
    is_small = repository.shares_syncs and request.flattened.nbytes <= MAX_GROUPED_BYTES
    return is_small and request.base is None and not ticket.must_wait()


# Arguments


def name_and_base(name: str, base: str | None) -> list[str]:
    """Return the names for a save's ticket. A save also waits for earlier writes to its base."""
    return [check_name(name), *([] if base is None else [check_name(base)])]


def names_of(values: Mapping[str, Any]) -> list[str]:
    if not isinstance(values, Mapping):
        raise TypeError(f"save_many takes a dict of names to values, not {type(values).__name__}")
    return [check_name(name) for name in values]


def saves_of(values: Mapping[str, Any], overwrite: bool) -> list[Save]:
    return [
        Save(name, Flattened.of(value, root=f"values[{name!r}]"), overwrite)
        for name, value in values.items()
    ]


# Inline tensors


def fits_manifest(size: int, end: int) -> bool:
    return size <= _TINY_BYTES or (size <= Flattened.INLINE_BYTES and end + size <= _INLINE_BUDGET)


def place_inline(
    tensors: Iterable[Tensor], fits: Callable[[int, int], bool], alignment: int = manifest.ALIGNMENT
) -> int:
    """Assign an offset to each tensor that `fits(size, bytes_so_far)`. Return the total size."""
    end = 0
    for tensor in tensors:
        if fits(size := tensor.spec.nbytes, end):
            tensor.inline_at = end + -end % alignment
            end = tensor.inline_at + size
    return end


def fill_inline(inline: Memory, sources: dict[Tensor, Source]) -> None:
    """Copy the tensors that `place_inline` has placed, and zero the padding between them."""
    end = 0
    for tensor, source in sources.items():
        if (start := tensor.inline_at) is not None:
            if start > end:
                inline[end:start] = 0
            end = start + tensor.spec.nbytes
            if end > start:
                source.read_into(inline[start:end], 0)
                advance(end - start)
