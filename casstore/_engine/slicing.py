"""A slice of a stored tensor as a stream of its bytes, each checked before it is given."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from casstore._arrays.indexing import Cut, Selection
from casstore._arrays.reads import contents_of
from casstore._engine.ranges import RangeReader
from casstore._format.dtypes import ITEM_BYTES
from casstore._format.tree import Chunk, Tensor
from casstore._runtime.budget import scratch
from casstore._runtime.memory import Memory
from casstore._storage.objects import Objects
from casstore.errors import CorruptError


class Slice(Selection):
    def extent(self) -> range:
        """The elements, in C order, from the lowest that is selected to the highest."""
        if not all(self._axes):
            return range(0)
        lowest = highest = 0
        for side, axis in zip(self._whole, self._axes, strict=True):
            lowest = lowest * side + min(axis[0], axis[-1])
            highest = highest * side + max(axis[0], axis[-1])
        return range(lowest, highest + 1)

    def is_one_run(self) -> bool:
        forwards = all(axis.step > 0 for axis in self._axes)
        return forwards and len(self.extent()) == math.prod(self.shape)


class _Step(NamedTuple):
    """Bytes `start` to `stop` of a content are the next piece, or hold its `cuts`."""

    content: Chunk | Memory
    start: int
    stop: int
    cuts: list[Cut] | None


def _plan(tensor: Tensor, inline: Memory, wanted: Slice) -> list[_Step]:
    item, extent, one_run = ITEM_BYTES[tensor.spec.dtype], wanted.extent(), wanted.is_one_run()
    low, high = extent.start * item, extent.stop * item
    touched = []
    for at, content in contents_of(tensor, inline):
        end = at + content.size
        if low < end and at < high:
            step = _Step(content, max(low - at, 0), min(high, end) - at, None)
            touched.append((step, [] if one_run else wanted.cuts(at, content.size, item)))
    if one_run:
        return [step for step, _ in touched]
    # Under a negative step, the order of the result is not the order of the chunks.
    ordered = [(number, cut) for number, (_, cuts) in enumerate(touched) for cut in cuts]
    ordered.sort(key=lambda each: each[1].target)
    return [
        touched[number][0]._replace(cuts=[cut for _, cut in group])
        for number, group in itertools.groupby(ordered, lambda each: each[0])
    ]


def _gather(whole: Memory, cuts: list[Cut]) -> Memory:
    out = np.empty(sum(cut.size for cut in cuts), np.uint8)
    for cut in cuts:
        at = cut.target - cuts[0].target
        cut.copy(whole, out[at : at + cut.size])
    return out


class SliceReader:
    def __init__(self, chunks: Objects, ranges: RangeReader) -> None:
        self._chunks = chunks
        self._ranges = ranges
        self._suspects: set[Chunk] = set()

    def reads(self, tensor: Tensor, inline: Memory, wanted: Slice) -> list[Callable[[], Memory]]:
        """Each gives the next piece, of at most a chunk. Any threads may run them, in any order."""
        steps = _plan(tensor, inline, wanted)
        # A stream that has begun can only be broken off. The next try fails first, and says why.
        for step in steps if self._suspects else ():
            if isinstance(step.content, Chunk) and step.content in self._suspects:
                self._suspects.discard(step.content)
                self._read(step)
        return [partial(self._read, step) for step in steps]

    def _read(self, step: _Step) -> Memory:
        source, start, stop, cuts = step
        if not isinstance(source, Chunk):
            return source[start:stop] if cuts is None else _gather(source, cuts)
        try:
            with self._chunks.open(*source) as content:
                if cuts is None:
                    return self._ranges.read(content, start, stop)
                with scratch(content.size) as whole:
                    self._ranges.read(content, start, stop, whole)
                    return _gather(whole, cuts)
        except CorruptError:
            self._suspects.add(source)
            raise
