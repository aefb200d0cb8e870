"""The save pipeline: chunks, hashed and written in parallel, and then the manifest."""

from collections.abc import Callable, Iterable

import numpy as np

from casstore._format import manifest
from casstore._format.chunks import Chunk
from casstore._format.tree import Node, Tensor, tensors_in
from casstore._repository.objects.sources import Source
from casstore._repository.transaction import Change, Transaction
from casstore._runtime.memory import Memory
from casstore._runtime.operations import count_bytes
from casstore._runtime.progress import advance, begin_stage
from casstore._values.info import Info, info_of
from casstore._values.tree.flattening import Flattened

_INLINE_BUDGET = 16 << 20
_TINY_BYTES = 256  # inline even past the budget: no larger than a few entries in the JSON


def save(
    name: str,
    flattened: Flattened,
    overwrite: bool,
    if_version: str | None,
    transaction: Transaction,
    base: str | None = None,
) -> Info:
    """Store the tensors that have sources, and commit the tree."""
    begin_stage("saving", flattened.nbytes)
    info, change = prepare(name, flattened, overwrite, if_version, transaction, base)
    transaction.flush()
    transaction.apply(change)
    return info


def prepare(
    name: str,
    flattened: Flattened,
    overwrite: bool,
    if_version: str | None,
    transaction: Transaction,
    base: str | None = None,
) -> tuple[Info, Change]:
    """Do all of a save that comes before its flush."""
    transaction.manifests.check_condition(name, overwrite, if_version)  # early, to save work
    inline_bytes = place_small(flattened)
    bases = None if base is None else _pair(flattened.value, transaction.base(base))
    transaction.put(large_in(flattened), bases=bases)
    return prepare_manifest(name, flattened, inline_bytes, overwrite, if_version, transaction)


def _pair(value: Node, base: Node) -> dict[Tensor, list[Chunk]]:
    """For each tensor, the chunks of the base's with the same key, dtype and shape."""
    earlier = dict(tensors_in(base))
    pairs = ((tensor, earlier.get(path)) for path, tensor in tensors_in(value))
    return {tensor: old.chunks for tensor, old in pairs if old and old.spec == tensor.spec}


def place_small(flattened: Flattened) -> int:
    return place_inline(flattened.sources, fits_manifest)


def large_in(flattened: Flattened) -> dict[Tensor, Source]:
    return {tensor: each for tensor, each in flattened.sources.items() if tensor.inline_at is None}


def prepare_manifest(
    name: str,
    flattened: Flattened,
    inline_bytes: int,
    overwrite: bool,
    if_version: str | None,
    transaction: Transaction,
) -> tuple[Info, Change]:
    count_bytes(flattened.nbytes)
    fill_inline(inline := np.empty(inline_bytes, np.uint8), flattened.sources)
    body = manifest.encode_body(flattened.value, flattened.meta, inline.data)
    head = manifest.encode_head(name, body, inline.data)
    prepared, change = transaction.prepare(name, head, inline.data, overwrite, if_version)
    return info_of(prepared, flattened.value, flattened.meta), change


def fits_manifest(size: int, end: int) -> bool:
    return size <= _TINY_BYTES or (size <= Flattened.INLINE_BYTES and end + size <= _INLINE_BUDGET)


def place_inline(
    tensors: Iterable[Tensor], fits: Callable[[int, int], bool], alignment: int = manifest.ALIGNMENT
) -> int:
    """Place each tensor whose size `fits` after the bytes placed so far, and give their total."""
    end = 0
    for tensor in tensors:
        if fits(size := tensor.spec.nbytes, end):
            tensor.inline_at = end + -end % alignment
            end = tensor.inline_at + size
    return end


def fill_inline(inline: Memory, sources: dict[Tensor, Source]) -> None:
    end = 0
    for tensor, source in sources.items():
        if (start := tensor.inline_at) is not None:
            if start > end:
                inline[end:start] = 0
            end = start + tensor.spec.nbytes
            if end > start:
                source.read_into(inline[start:end], 0)
                advance(end - start)
