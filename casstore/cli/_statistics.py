"""Summarizes the numbers in stored arrays, and their changes, a window of elements at a time."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from casstore import TensorSpec, UnsupportedValueError
from casstore._core import (
    ITEM_BYTES,
    Selection,
    Snapshot,
    Tensor,
    Transaction,
    begin_stage,
    boxes,
    numpy_dtype,
    parallel_map,
)

K = TypeVar("K")
R = TypeVar("R")

_BLOCK_ELEMENTS = 1 << 16  # as float64, a block stays in the CPU's cache


class Summary(NamedTuple):
    """Statistics of some numbers. `min`, `max`, `mean` and the L2 `norm` cover the finite ones."""

    finite: int = 0
    nan: int = 0
    inf: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float | None = None

    @classmethod
    def of(cls, block: NDArray[Any]) -> Self:
        numbers, nan, inf = _widened(block), 0, 0
        if numbers.dtype.kind == "c":
            numbers = np.abs(numbers)
        if numbers.dtype.kind == "f" and not (is_finite := np.isfinite(numbers)).all():
            nan = int(np.count_nonzero(np.isnan(numbers)))
            numbers = numbers[is_finite]
            inf = block.size - numbers.size - nan
        if not numbers.size:
            return cls(0, nan, inf)
        low, high = numbers.min().item(), numbers.max().item()
        # Squares of very large or very small numbers leave the range of float64.
        peak = max(abs(low), abs(high))
        scale = 1 if not peak or 1e-100 < peak < 1e100 else peak
        scaled = np.asarray(numbers, np.float64) if scale == 1 else numbers / scale
        norm = math.sqrt(np.einsum("i,i", scaled, scaled))  # np.dot would start BLAS's threads
        return cls(numbers.size, nan, inf, low, high, float(scaled.mean()) * scale, norm * scale)

    @classmethod
    def merged(cls, summaries: Iterable[Self]) -> Self:
        parts = list(summaries)
        finite = sum(part.finite for part in parts)
        nan, inf = sum(part.nan for part in parts), sum(part.inf for part in parts)
        if not finite:
            return cls(0, nan, inf)
        return cls(
            finite,
            nan,
            inf,
            min(part.min for part in parts if part.min is not None),
            max(part.max for part in parts if part.max is not None),
            sum(part.mean * (part.finite / finite) for part in parts if part.mean is not None),
            math.hypot(*(part.norm for part in parts if part.norm is not None)),
        )

    @property
    def elements(self) -> int:
        return self.finite + self.nan + self.inf


class Change(NamedTuple):
    """Statistics of an array's old version, and of `abs(new - old)` where an element changed."""

    old: Summary
    distances: Summary

    @classmethod
    def of(cls, old: NDArray[Any], new: NDArray[Any]) -> Self:
        if old.dtype == new.dtype:  # compare bits, as `Store.diff` does
            bits = f"u{old.itemsize}" if old.itemsize <= 8 else f"V{old.itemsize}"
            changed = np.flatnonzero(old.view(bits) != new.view(bits))
        else:
            before, after = _widened(old), _widened(new)
            changed = np.flatnonzero((before != after) & ~(np.isnan(before) & np.isnan(after)))
        before, after = _widened(old[changed]), _widened(new[changed])
        if np.result_type(before, after).kind in "iu":  # float64 would round large integers
            distances = np.maximum(before, after) - np.minimum(before, after)
            distances = distances.view(f"u{distances.itemsize}")
        else:
            distances = np.abs(after - before)
        return cls(Summary.of(old), Summary.of(distances))

    @classmethod
    def merged(cls, changes: Iterable[Self]) -> Self:
        parts = list(changes)
        return cls(*(Summary.merged(part[field] for part in parts) for field in range(2)))


class StoredArray(NamedTuple):
    snapshot: Snapshot
    tensor: Tensor

    @property
    def spec(self) -> TensorSpec:
        return self.tensor.spec

    @property
    def has_numbers(self) -> bool:
        """Whether NumPy knows the dtype. It lacks torch's packed and raw ones."""
        try:
            numpy_dtype(self.spec.dtype)
        except UnsupportedValueError:
            return False
        return True

    @property
    def identity(self) -> Hashable:
        """A value that is equal only for arrays with the same elements, in any order."""
        return (self.spec, *self.tensor.chunks) if self.tensor.chunks else self.tensor

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return the verified elements from `start` to `stop`, in C order."""
        tensor = self.tensor
        if not tensor.shards:  # without its shape, a range touches each chunk only once
            tensor = replace(tensor, spec=replace(self.spec, shape=(math.prod(self.spec.shape),)))
        pieces = [
            read()
            for box in boxes(tensor.spec.shape, start, stop)
            for read in self.snapshot.stream(tensor, Selection(tensor.spec.shape, box.index))
        ]
        content = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return content.view(numpy_dtype(self.spec.dtype))


def summarize(arrays: Mapping[K, StoredArray], stage: str) -> dict[K, Summary]:
    """Read and summarize the arrays that have numbers. `stage` labels the progress bar."""
    return _reduce({key: [each] for key, each in arrays.items()}, Summary.of, Summary.merged, stage)


def measure_changes(pairs: Mapping[K, Sequence[StoredArray]]) -> dict[K, Change]:
    """Read and compare the pairs of arrays that have numbers. A pair has one shape."""
    return _reduce(pairs, Change.of, Change.merged, "comparing")


def _reduce(
    groups: Mapping[K, Sequence[StoredArray]],
    measure: Callable[..., R],
    merge: Callable[[Iterable[R]], R],
    stage: str,
) -> dict[K, R]:
    """Call `measure` with a block of each array of a group, and merge the results of each group."""

    def measure_window(job: tuple[K, range]) -> R:
        key, window = job
        contents = [array.read(window.start, window.stop) for array in groups[key]]
        with np.errstate(all="ignore"):
            return merge(
                measure(*(content[at : at + _BLOCK_ELEMENTS] for content in contents))
                for at in range(0, len(window), _BLOCK_ELEMENTS)
            )

    results: dict[K, list[R]] = {
        key: [] for key, group in groups.items() if all(each.has_numbers for each in group)
    }
    begin_stage(stage, sum(array.spec.nbytes for key in results for array in groups[key]))
    jobs = [(key, window) for key in results for window in _windows(groups[key])]
    for (key, _), result in zip(jobs, parallel_map(measure_window, jobs), strict=True):
        results[key].append(result)
    return {key: merge(parts) for key, parts in results.items()}


def _windows(group: Sequence[StoredArray]) -> Iterator[range]:
    """Divide the elements into ranges that have at most the size of a chunk."""
    elements = range(math.prod(group[0].spec.shape))
    step = Transaction.CHUNK_BYTES // max(ITEM_BYTES[array.spec.dtype] for array in group)
    return (elements[start : start + step] for start in elements[::step])


def _widened(block: NDArray[Any]) -> NDArray[Any]:
    """Convert numbers without loss to integers, float64 or complex128."""
    if block.dtype.kind in "iu":
        return block
    wider = {"b": np.uint8, "c": np.complex128}.get(block.dtype.kind, np.float64)
    return block.astype(wider, copy=False)
