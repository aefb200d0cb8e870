"""Plans which bytes of which chunks make up a tensor, or a slice of it."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from casstore._format.chunks import Chunk
from casstore._format.dtypes import ITEM_BYTES
from casstore._format.tiling import Shape
from casstore._format.tree import Tensor
from casstore._runtime.memory import Memory


@dataclass(frozen=True, slots=True)
class Box:
    """Consecutive elements that equal `array[(*fixed, slice(rows.start, rows.stop))]`."""

    first: int
    fixed: tuple[int, ...]
    rows: range
    shape: Shape

    @property
    def index(self) -> tuple[int | slice, ...]:
        return (*self.fixed, slice(self.rows.start, self.rows.stop))


def boxes(shape: Shape, start: int, stop: int, fixed: Shape = (), base: int = 0) -> Iterator[Box]:
    """Yield boxes that cover elements `start` to `stop` of an array that is at least 1-d.

    There are at most two boxes for each axis. `fixed` and `base` are for the recursion.
    """
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start - base, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield Box(start, fixed, range(index, index + rows), (rows, *shape[1:]))
            start += rows * row
        else:
            end = min(stop, start - within + row)
            yield from boxes(shape[1:], start, end, (*fixed, index), start - within)
            start = end


class Cut(NamedTuple):
    """A strided view of one chunk whose elements are consecutive in the result.

    The offsets `source` (in the chunk) and `target` (in the result), `strides` and `size` are in
    bytes.
    """

    source: int
    shape: Shape
    strides: Shape
    item_bytes: int
    target: int
    size: int

    def copy(self, chunk: Memory, out: Memory) -> None:
        items = np.dtype(f"u{self.item_bytes}" if self.item_bytes <= 8 else f"V{self.item_bytes}")
        view = np.ndarray(self.shape, items, chunk, self.source, self.strides)
        out.view(items).reshape(self.shape)[...] = view


class Selection:
    """A basic NumPy index (integers, slices, `...` and `None`), applied to a shape."""

    def __init__(self, shape: Shape, index: Any) -> None:
        self._array_shape = shape or (1,)
        self._axes: list[range] = [] if shape else [range(1)]
        result: list[int] = []
        dims = iter(shape)
        for item in _expand_index(index, len(shape)):
            if item is None:
                result.append(1)
                continue
            dim = next(dims)
            if isinstance(item, slice):
                self._axes.append(range(dim)[item])
                result.append(len(self._axes[-1]))
            elif -dim <= item < dim:
                self._axes.append(range(item % dim, item % dim + 1))
            else:
                raise IndexError(f"index {item} is out of bounds for an axis of size {dim}")
        self.shape = tuple(result)

    def extent(self) -> range:
        """Return the range of elements, in C order, from the lowest selected to the highest."""
        if not all(self._axes):
            return range(0)
        lowest = highest = 0
        for dim, axis in zip(self._array_shape, self._axes, strict=True):
            lowest = lowest * dim + min(axis[0], axis[-1])
            highest = highest * dim + max(axis[0], axis[-1])
        return range(lowest, highest + 1)

    def is_contiguous(self) -> bool:
        forwards = all(axis.step > 0 for axis in self._axes)
        return forwards and len(self.extent()) == math.prod(self.shape)

    def bands(self, elements: int) -> Iterator["Selection"]:
        """Split it into consecutive parts of the result, each of at most that many elements."""
        lengths = tuple(map(len, self._axes))
        for start in range(0, total := math.prod(lengths), elements):
            for box in boxes(lengths, start, min(start + elements, total)):
                outer = (*(range(index, index + 1) for index in box.fixed), box.rows)
                axes = [a[at.start : at.stop] for a, at in zip(self._axes, outer, strict=False)]
                yield _selection_of(self._array_shape, axes + self._axes[len(axes) :])

    def in_shards(self, tensor: Tensor, out: Memory) -> Iterator[tuple[list["Piece"], Memory]]:
        """Yield the pieces of each selected shard, and the view of `out` that they belong in.

        The view has the shape of what the shard contributes, and then an axis for its bytes.
        """
        result = out.reshape(*map(len, self._axes), ITEM_BYTES[tensor.spec.dtype])
        for offset, shard in tensor.shards:
            axes, places = [], []
            for axis, start, size in zip(self._axes, offset, shard.spec.shape, strict=False):
                if not (found := _intersect(axis, range(start, start + size))):
                    break
                axes.append(range(found.start - start, found.stop - start, found.step))
                places.append(slice(first := axis.index(found[0]), first + len(found)))
            else:
                pieces = plan(shard, out[:0], _selection_of(shard.spec.shape, axes))
                yield pieces, result[tuple(places)]

    def cuts(self, start: int, size: int, item_bytes: int) -> list[Cut]:
        """Return the selected parts of the chunk that holds `size` bytes from offset `start`."""
        cuts = []
        first, stop = start // item_bytes, (start + size) // item_bytes
        for box in boxes(self._array_shape, first, stop) if all(self._axes) else ():
            depth, position = len(box.fixed), 0
            if any(index not in axis for index, axis in zip(box.fixed, self._axes, strict=False)):
                continue
            axis, inner = self._axes[depth], self._axes[depth + 1 :]
            if not (rows := _intersect(axis, box.rows)):
                continue
            for index, outer in zip((*box.fixed, rows[0]), self._axes, strict=False):
                position = position * len(outer) + outer.index(index)
            row_bytes = math.prod(map(len, inner)) * item_bytes
            origin = box.first - box.rows.start * math.prod(box.shape[1:])
            source, strides = origin * item_bytes - start, []
            for number, indexes in enumerate(ranges := (rows, *inner), 1):
                stride = math.prod(box.shape[number:]) * item_bytes
                source += indexes[0] * stride
                strides.append(stride * (indexes.step if len(indexes) > 1 else 1))
            target, size = position * row_bytes, len(rows) * row_bytes
            shape = tuple(map(len, ranges))
            cuts.append(Cut(source, shape, tuple(strides), item_bytes, target, size))
        return cuts


def _selection_of(shape: Shape, axes: list[range]) -> Selection:
    slices = (slice(axis.start, None if axis.stop < 0 else axis.stop, axis.step) for axis in axes)
    return Selection(shape, tuple(slices))


class Piece(NamedTuple):
    """The part of a result that comes from one chunk or inline tensor.

    It is bytes `start` to `stop` of `content`, or only the `cuts` if there are any.
    """

    content: Chunk | Memory
    start: int
    stop: int
    offset: int
    """The offset of the piece in the result."""
    size: int
    cuts: list[Cut] | None = None

    @property
    def is_whole(self) -> bool:
        return self.cuts is None and self.size == self.content.size

    def copy(self, content: Memory, out: Memory) -> Memory:
        """Copy the piece from the whole `content` into `out`, which has the piece's size."""
        if self.cuts is None:
            out[:] = content[self.start : self.stop]
        for cut in self.cuts or ():
            cut.copy(content, out[cut.target - self.offset :][: cut.size])
        return out

    def extract(self, content: Memory) -> Memory:
        """Return the piece's bytes: a view of `content` if they are consecutive, or else a copy."""
        if self.cuts is None:
            return content[self.start : self.stop]
        return self.copy(content, np.empty(self.size, np.uint8))


def plan(tensor: Tensor, inline: Memory, selection: Selection | None = None) -> list[Piece]:
    """Return the pieces of a tensor, or of a selection from it, in the order of the result."""
    if tensor.shards:
        raise ValueError("a tensor in shards has no consecutive pieces: use Snapshot.gather")
    if selection is None and len(tensor.chunks) == 1:  # a fast path for the usual case
        return [Piece(chunk := tensor.chunks[0], 0, chunk.size, 0, chunk.size)]
    item = ITEM_BYTES[tensor.spec.dtype]
    low, high = 0, tensor.spec.nbytes
    contents: list[Chunk | Memory] = [*tensor.chunks]
    if tensor.inline_at is not None:
        contents = [inline[tensor.inline_at : tensor.inline_at + high]]
    if selection is not None:
        extent = selection.extent()
        low, high = extent.start * item, extent.stop * item
    pieces: dict[int, Piece] = {}  # by the offset of their content in the tensor
    base = 0
    for content in contents:
        start, stop = max(low, base), min(high, base + content.size)
        if start < stop:
            pieces[base] = Piece(content, start - base, stop - base, start - low, stop - start)
        base += content.size
    if selection is None or selection.is_contiguous():
        return list(pieces.values())
    cuts = [
        (base, cut)
        for base, piece in pieces.items()
        for cut in selection.cuts(base, piece.content.size, item)
    ]
    # With a negative step, the order of the result differs from the order of the chunks.
    cuts.sort(key=lambda pair: pair[1].target)
    groups = itertools.groupby(cuts, lambda pair: pair[0])
    return [_with_cuts(pieces[base], [cut for _, cut in group]) for base, group in groups]


def _with_cuts(piece: Piece, cuts: list[Cut]) -> Piece:
    offset, size = cuts[0].target, sum(cut.size for cut in cuts)
    is_plain_copy = size == piece.content.size and all(
        cut.target - offset == cut.source and min(cut.strides) > 0 for cut in cuts
    )
    return piece._replace(offset=offset, size=size, cuts=None if is_plain_copy else cuts)


def _expand_index(index: Any, dimensions: int) -> list[int | slice | None]:
    """Validate an index, and replace `...` and omitted axes with full slices."""
    items: list[Any] = list(index) if isinstance(index, tuple) else [index]
    for position, item in enumerate(items):
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            items[position] = operator.index(item)
        elif not (item is None or item is Ellipsis or isinstance(item, slice)):
            raise TypeError(
                f"an index is made of integers, slices, ... and None, not {type(item).__name__}: "
                "load a slice that covers the elements, and index the result"
            )
    used = sum(isinstance(item, int | slice) for item in items)
    if used > dimensions:
        raise IndexError(f"{used} indexes are too many for a {dimensions}-dimensional array")
    if items.count(Ellipsis) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    ellipsis_at = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[ellipsis_at : ellipsis_at + 1] = [slice(None)] * (dimensions - used)
    return items


def _intersect(axis: range, rows: range) -> range:
    """Return the indexes of `axis` that are within `rows`, in the order of `axis`."""
    if axis.step < 0:
        return _intersect(axis[::-1], rows)[::-1]
    first, stop = (max(0, -((axis.start - end) // axis.step)) for end in (rows.start, rows.stop))
    return axis[first:stop]
