"""Splits the filling of an array into independent reads, one for each chunk that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from casstore._arrays.base import DeviceSpan
from casstore._arrays.indexing import Cut, Selection
from casstore._format.dtypes import ITEM_BYTES
from casstore._format.tree import Chunk, Tensor
from casstore._runtime.memory import Memory

M = TypeVar("M", Memory, DeviceSpan)


@dataclass(frozen=True, slots=True)
class Read(Generic[M]):
    """Without `cuts`, the content is exactly `target`. With them, `target` is the whole array."""

    content: Chunk | Memory
    target: M
    cuts: list[Cut] | None


def contents_of(tensor: Tensor, inline: Memory) -> Iterator[tuple[int, Chunk | Memory]]:
    """Each chunk of a tensor, or its part of `inline`, with its offset in the tensor."""
    if tensor.inline_at is not None and tensor.spec.nbytes:
        yield 0, inline[tensor.inline_at : tensor.inline_at + tensor.spec.nbytes]
        return
    start = 0
    for chunk in tensor.chunks:
        yield start, chunk
        start += chunk.size


def plan_reads(
    tensor: Tensor, inline: Memory, selection: Selection | None, target: M
) -> Iterator[Read[M]]:
    for start, content in contents_of(tensor, inline):
        size = content.size
        if selection is None:
            yield Read(content, target[start : start + size], None)
        elif cuts := selection.cuts(start, size, ITEM_BYTES[tensor.spec.dtype]):
            first = cuts[0].target
            if _keeps_order(cuts, size):
                yield Read(content, target[first : first + size], None)
            else:
                yield Read(content, target, cuts)


def _keeps_order(cuts: list[Cut], chunk_bytes: int) -> bool:
    """Whether the chunk goes into the result whole and as it is."""
    return sum(cut.size for cut in cuts) == chunk_bytes and all(
        cut.target - cuts[0].target == cut.source and all(axis.step > 0 for axis in cut.index)
        for cut in cuts
    )
