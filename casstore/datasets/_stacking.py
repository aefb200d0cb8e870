"""Reads elements out of packs, one by one or stacked into a batch."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np

from casstore._core import (
    Memory,
    Objects,
    Pack,
    Path,
    Tensor,
    TensorSpec,
    Traits,
    allocate_on_host,
    cpu_concurrency,
    dtype_name,
    flat_bytes,
    make_container,
    parallel_map,
    rebuild,
    show,
)
from casstore.datasets._packs import PackReader, Record
from casstore.datasets._records import Layout, fill, layout_of
from casstore.errors import MismatchError, UnsupportedValueError

_THREADED_FROM_BYTES = 128 << 10
_NUMBERS = (bool, int, float, np.number, np.bool_)

_Places = list[tuple[Pack, int]]


class ElementReader(PackReader):
    """Reads elements by their pack and position, or builds them from what `fetch` has given."""

    def element(
        self, pack: Pack, position: int, total_bytes: int, framework: str | None = None
    ) -> Any:
        text, record = self.read(pack, position, total_bytes)
        layout = layout_of(text)
        return layout.builder(framework)(record, layout.slots(record), self.chunks)

    def elements(
        self, places: _Places, total_bytes: int, framework: str | None, fetched: list[Record] | None
    ) -> list[Any]:
        if fetched is None:
            return [self.element(*place, total_bytes, framework) for place in places]

        def build(found: Record) -> Any:
            layout, record = layout_of(found[0]), found[1]
            return layout.builder(framework)(record, layout.slots(record), self.chunks)

        return parallel_map(build, fetched, _threads_for_requests(fetched, self.concurrency))

    def batch(
        self, places: _Places, total_bytes: int, framework: str | None, fetched: list[Record] | None
    ) -> Any:
        """The elements with their leaves stacked. Raises `MismatchError` if they are ragged."""
        first = fetched[0] if fetched else self.read(*places[0], total_bytes)
        stacking = _Stacking(layout_of(first[0]), len(places), self.chunks, framework)

        def add(rows: range) -> None:
            read = self.read
            records = (read(*places[row], total_bytes) if row else first for row in rows)
            stacking.add_rows(rows, fetched[rows.start : rows.stop] if fetched else records)

        # Threads gain only where a record takes much longer than handing over the GIL.
        threads = cpu_concurrency() if len(first[1]) >= _THREADED_FROM_BYTES else 1
        threads = (
            max(threads, _threads_for_requests(fetched, self.concurrency)) if fetched else threads
        )
        step = -(-len(places) // threads)
        shares = [range(len(places))[at : at + step] for at in range(0, len(places), step)]
        parallel_map(add, shares, threads)
        return stacking.build()


def _threads_for_requests(fetched: list[Record], concurrency: int) -> int:
    """The large tensors of an element are chunks, each with a request of its own."""
    has_chunks = any(layout_of(text).has_chunks for text in {text for text, _ in fetched})
    return concurrency if has_chunks else 1


class _Plan:
    """Where each leaf of one layout goes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.small: list[tuple[memoryview, int, int]] = []
        self.large: list[tuple[Memory, int, Tensor]] = []
        self.long_bytes: list[tuple[list[Any], Tensor]] = []
        self.slots: list[tuple[list[Any], int]] = []
        self.texts: dict[int, bytes] = {}
        """The plain data of each row so far, still as JSON."""


def _is_array(leaf: Tensor | int) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and leaf.is_array


def _ragged(path: Path, problem: str) -> MismatchError:
    return MismatchError(f"{show(path, 'element')} {problem} within a batch")


class _Stacking:
    """Stacks arrays and numbers into arrays with one more axis, and other leaves into lists.

    Each record is dealt out while it is in the CPU's cache, and is then dropped.
    """

    def __init__(self, first: Layout, rows: int, chunks: Objects, framework: str | None) -> None:
        self._first, self._rows, self._chunks, self._framework = first, rows, chunks, framework
        self._tensors = {path: leaf for path, leaf in first.leaves.items() if _is_array(leaf)}
        self._arrays = {
            path: self._allocate(tensor.kind, tensor.spec, tensor.traits)
            for path, tensor in self._tensors.items()
        }
        self._plain: dict[Path, list[Any]] = {
            path: [None] * rows
            for path in (*first.leaves, *first.objects)
            if path not in self._arrays
        }
        self._number_kind = next((tensor.kind for tensor in self._tensors.values()), "numpy")

    def add_rows(self, rows: range, records: Iterable[tuple[bytes, bytes]]) -> None:
        plans: dict[bytes, _Plan] = {}
        for row, (text, record) in zip(rows, records, strict=True):
            if (plan := plans.get(text)) is None:
                plan = plans[text] = self._plan(layout_of(text))
            # Unlike NumPy's, this copy does not hand the GIL back and forth.
            for flat, size, at in plan.small:
                flat[row * size : (row + 1) * size] = memoryview(record)[at : at + size]
            for memory, size, tensor in plan.large:
                fill(tensor, record, self._chunks, memory[row * size : (row + 1) * size])
            for values, tensor in plan.long_bytes:
                values[row] = self._bytes(tensor, record)
            for path in plan.layout.objects:
                found = plan.layout.object_at(path, self._framework, record, self._chunks)
                self._plain[path][row] = found
            plan.texts[row] = record[plan.layout.inline_bytes :]
        for plan in plans.values():
            columns = plan.layout.slots_of_many(list(plan.texts.values()))
            for values, slot in plan.slots:
                for row, value in zip(plan.texts, columns[slot], strict=True):
                    values[row] = value

    def _plan(self, layout: Layout) -> _Plan:
        first, plan = self._first, _Plan(layout)
        leaves = {*first.leaves, *first.objects} ^ {*layout.leaves, *layout.objects}
        for path in leaves | (first.branches.keys() ^ layout.branches.keys()):
            raise _ragged(path, "is there in only some elements")
        for path in layout.objects.keys() & self._tensors.keys():
            raise _ragged(path, "varies in shape or type")
        for path, leaf in layout.leaves.items():
            tensor = self._tensors.get(path)
            if (leaf.spec if _is_array(leaf) else None) != (tensor and tensor.spec):
                raise _ragged(path, "varies in shape or type")
            if isinstance(leaf, int):
                plan.slots.append((self._plain[path], leaf))
            elif not leaf.is_array:
                plan.long_bytes.append((self._plain[path], leaf))
            elif leaf.inline_at is None or leaf.spec.nbytes >= _THREADED_FROM_BYTES:
                plan.large.append((self._arrays[path][0], leaf.spec.nbytes, leaf))
            else:
                plan.small.append((self._arrays[path][0].data, leaf.spec.nbytes, leaf.inline_at))
        return plan

    def _bytes(self, tensor: Tensor, record: bytes) -> bytes:
        fill(tensor, record, self._chunks, data := np.empty(tensor.spec.nbytes, np.uint8))
        return data.tobytes()

    def build(self, path: Path = ()) -> Any:
        if (branch := self._first.branches.get(path)) is not None:
            children = {key: self.build((*path, key)) for key in branch.children}
            return make_container(branch.kind, children, rebuild(branch.extra))
        if path in self._arrays:
            return self._arrays[path][1]()
        return self._stack_plain(path, self._plain[path])

    def _allocate(self, kind: str, row: TensorSpec, traits: Traits) -> tuple[Any, Any]:
        spec = TensorSpec(row.dtype, (self._rows, *row.shape))
        key_traits = {name: traits[name] for name in traits.keys() & {"prng"}}
        return allocate_on_host(self._framework or kind, spec, key_traits)

    def _stack_plain(self, path: Path, values: list[Any]) -> Any:
        kinds = set(map(type, values))
        if kinds in ({np.ndarray}, {np.datetime64}, {np.timedelta64}):  # text, times or structs
            is_even = len({(each.shape, each.dtype.kind, each.dtype.names) for each in values}) == 1
            return np.stack(values) if is_even else values
        if np.timedelta64 in kinds or not all(issubclass(kind, _NUMBERS) for kind in kinds):
            return values
        numbers = np.array(values)
        if numbers.dtype.hasobject or not _all_kept(numbers, values):
            return values
        try:
            return self._as_framework(numbers)
        except UnsupportedValueError:  # JAX without 64 bits, which narrows Python's numbers too
            with np.errstate(over="ignore"):
                narrow = numbers.astype(f"{numbers.dtype.kind}{numbers.itemsize // 2}")
            if numbers.dtype.kind in "iu" and not np.array_equal(narrow, numbers):
                raise
            if not np.array_equal(narrow, numbers, equal_nan=True):
                warnings.warn(
                    f"JAX rounds {show(path, 'element')} from {numbers.dtype} to {narrow.dtype} in "
                    "a batch: enable jax_enable_x64, pass collate=, or store it as that type",
                    RuntimeWarning,
                    stacklevel=1,  # batches are made on other threads
                )
            return self._as_framework(narrow)

    def _as_framework(self, numbers: Any) -> Any:
        spec = TensorSpec(dtype_name(numbers.dtype), ())
        memory, finish = self._allocate(self._number_kind, spec, {})
        memory[:] = flat_bytes(numbers)
        return finish()


def _all_kept(numbers: Any, values: list[Any]) -> bool:
    """Whether no integer changed. NumPy rounds large ones to floats when it mixes types."""
    if numbers.dtype.kind != "f":
        return True
    return all(
        kept == value
        for kept, value in zip(numbers.tolist(), values, strict=True)
        if type(value) is int
    )
