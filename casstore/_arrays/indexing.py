"""Maps ranges of an array's elements, in C order, to indexes and back."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from casstore._runtime.memory import Memory

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Box:
    """A run of elements that is also `array[(*fixed, slice(rows.start, rows.stop))]`."""

    first: int
    fixed: tuple[int, ...]
    rows: range
    shape: Shape

    @property
    def index(self) -> tuple[int | slice, ...]:
        return (*self.fixed, slice(self.rows.start, self.rows.stop))


def boxes(shape: Shape, start: int, stop: int, fixed: Shape = (), base: int = 0) -> Iterator[Box]:
    """Cover elements `start` to `stop` of an array of one or more axes, two boxes an axis."""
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


@dataclass(frozen=True, slots=True)
class Cut:
    """Selected elements of one chunk that lie together in the result. Offsets are in bytes."""

    source: int
    box_shape: Shape
    index: tuple[slice, ...]
    item_bytes: int
    target: int
    size: int

    def copy(self, chunk: Memory, out: Memory) -> None:
        items = np.dtype(f"u{self.item_bytes}" if self.item_bytes <= 8 else f"V{self.item_bytes}")
        box = np.ndarray(self.box_shape, items, chunk, self.source)[self.index]
        out.view(items).reshape(box.shape)[...] = box


class Selection:
    """A basic NumPy index (integers, slices, `...` and `None`), applied to a shape."""

    def __init__(self, shape: Shape, index: Any) -> None:
        self._whole = shape or (1,)
        self._axes: list[range] = [] if shape else [range(1)]
        result: list[int] = []
        sides = iter(shape)
        for item in _spell_out(index, len(shape)):
            if item is None:
                result.append(1)
                continue
            side = next(sides)
            if isinstance(item, slice):
                self._axes.append(range(side)[item])
                result.append(len(self._axes[-1]))
            elif -side <= item < side:
                self._axes.append(range(item % side, item % side + 1))
            else:
                raise IndexError(f"index {item} is out of bounds for an axis of size {side}")
        self.shape = tuple(result)

    def cuts(self, start: int, size: int, item_bytes: int) -> list[Cut]:
        """What is selected of the chunk with these bytes."""
        found = []
        first, stop = start // item_bytes, (start + size) // item_bytes
        for box in boxes(self._whole, first, stop) if all(self._axes) else ():
            depth, position = len(box.fixed), 0
            if any(at not in axis for at, axis in zip(box.fixed, self._axes, strict=False)):
                continue
            axis, inner = self._axes[depth], self._axes[depth + 1 :]
            if not (rows := _intersect(axis, box.rows)):
                continue
            for at, outer in zip((*box.fixed, rows[0]), self._axes, strict=False):
                position = position * len(outer) + outer.index(at)
            row_bytes = math.prod(map(len, inner)) * item_bytes
            index = (_as_slice(rows, box.rows.start), *(_as_slice(axis, 0) for axis in inner))
            source = box.first * item_bytes - start
            found.append(
                Cut(
                    source,
                    box.shape,
                    index,
                    item_bytes,
                    position * row_bytes,
                    len(rows) * row_bytes,
                )
            )
        return found


def _spell_out(index: Any, dimensions: int) -> list[int | slice | None]:
    items: list[Any] = list(index) if isinstance(index, tuple) else [index]
    for position, item in enumerate(items):
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            items[position] = operator.index(item)
        elif not (item is None or item is Ellipsis or isinstance(item, slice)):
            raise TypeError(
                f"an index is made of integers, slices, ... and None, not {type(item).__name__}"
            )
    used = sum(isinstance(item, int | slice) for item in items)
    if used > dimensions:
        raise IndexError(f"{used} indexes for an array of {dimensions} dimensions")
    if items.count(Ellipsis) > 1:
        raise IndexError("an index can have only one ...")
    at = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[at : at + 1] = [slice(None)] * (dimensions - used)
    return items


def _intersect(axis: range, rows: range) -> range:
    if axis.step < 0:
        return _intersect(axis[::-1], rows)[::-1]
    first, stop = (max(0, -((axis.start - end) // axis.step)) for end in (rows.start, rows.stop))
    return axis[first:stop]


def _as_slice(axis: range, origin: int) -> slice:
    if len(axis) == 1:
        return slice(axis[0] - origin, axis[0] - origin + 1, 1)
    stop = axis.stop - origin
    return slice(axis.start - origin, stop if stop >= 0 else None, axis.step)
