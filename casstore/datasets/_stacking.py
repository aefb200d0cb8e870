"""Builds elements from their records, one by one or stacked into a batch."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import numpy as np

from casstore._core import (
    Memory,
    Objects,
    Path,
    Tensor,
    TensorSpec,
    Traits,
    allocate_on_host,
    cpu_concurrency,
    dtype_name,
    flat_bytes,
    format_path,
    make_container,
    parallel_map,
    rebuild,
)
from casstore.datasets._open_packs import Record
from casstore.datasets._records import Layout, fill, layout_of
from casstore.errors import MismatchError, UnsupportedValueError

_LARGE_BYTES = 128 << 10
_NUMBERS = (bool, int, float, np.number, np.bool_)


def element(stored: Record, framework: str | None = None) -> Any:
    text, record, chunks = stored
    layout = layout_of(text)
    return layout.builder(framework)(record, layout.slots(record), chunks)


def elements(fetched: list[Record], framework: str | None, concurrency: int) -> list[Any]:
    threads = concurrency if _has_chunks(fetched) else 1
    return parallel_map(lambda record: element(record, framework), fetched, threads)


def stack(read: Callable[[int], Record], rows: int, framework: str | None, threads: int) -> Any:
    """Return the elements `read(row)` with stacked leaves. Raise `MismatchError` if ragged."""
    first = read(0)
    builder = _BatchBuilder(layout_of(first[0]), rows, framework)

    def add(share: range) -> None:
        builder.add_rows(share, (read(row) if row else first for row in share))

    # Threads help only if a record takes much longer to read than a switch of the GIL.
    threads = max(threads, cpu_concurrency() if len(first[1]) >= _LARGE_BYTES else 1)
    step = -(-rows // threads)
    parallel_map(
        add, [range(rows)[start : start + step] for start in range(0, rows, step)], threads
    )
    return builder.build()


def stack_fetched(fetched: list[Record], framework: str | None, concurrency: int) -> Any:
    threads = concurrency if _has_chunks(fetched) else 1
    return stack(fetched.__getitem__, len(fetched), framework, threads)


def _has_chunks(fetched: list[Record]) -> bool:
    """Return whether there are large tensors, each of which needs its own requests."""
    return any(layout_of(text).has_chunks for text in {record[0] for record in fetched})


class _Destinations:
    """Where in a batch each leaf of one layout goes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.small: list[tuple[memoryview, int, int]] = []
        self.large: list[tuple[Memory, int, Tensor]] = []
        self.long_bytes: list[tuple[list[Any], Tensor]] = []
        self.slots: list[tuple[list[Any], int]] = []
        self.texts: dict[int, bytes] = {}
        """The unparsed JSON of each row's slots."""


def _is_array(leaf: Tensor | int) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and leaf.is_array


def _ragged(path: Path, problem: str) -> MismatchError:
    return MismatchError(f"{format_path(path, 'element')} {problem} within a batch")


class _BatchBuilder:
    """Stacks arrays and numbers into arrays with one more axis, and other leaves into lists.

    Each record is copied into the batch while it is still in the CPU's cache, and is then dropped.
    """

    def __init__(self, first: Layout, rows: int, framework: str | None) -> None:
        self._first, self._rows, self._framework = first, rows, framework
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

    def add_rows(self, rows: range, records: Iterable[Record]) -> None:
        by_layout: dict[bytes, _Destinations] = {}
        for row, (text, record, chunks) in zip(rows, records, strict=True):
            if (targets := by_layout.get(text)) is None:
                targets = by_layout[text] = self._destinations(layout_of(text))
            # Unlike a NumPy copy, a memoryview copy does not release the GIL.
            for flat, size, start in targets.small:
                flat[row * size : (row + 1) * size] = memoryview(record)[start : start + size]
            for memory, size, tensor in targets.large:
                fill(tensor, record, chunks, memory[row * size : (row + 1) * size])
            for values, tensor in targets.long_bytes:
                values[row] = self._bytes(tensor, record, chunks)
            for path in targets.layout.objects:
                value = targets.layout.object_at(path, self._framework, record, chunks)
                self._plain[path][row] = value
            targets.texts[row] = record[targets.layout.inline_bytes :]
        for targets in by_layout.values():
            columns = targets.layout.slots_of_many(list(targets.texts.values()))
            for values, slot in targets.slots:
                for row, value in zip(targets.texts, columns[slot], strict=True):
                    values[row] = value

    def _destinations(self, layout: Layout) -> _Destinations:
        """Match a layout's leaves with the first element's, or raise `MismatchError`."""
        first, targets = self._first, _Destinations(layout)
        leaves = {*first.leaves, *first.objects} ^ {*layout.leaves, *layout.objects}
        for path in leaves | (first.branches.keys() ^ layout.branches.keys()):
            raise _ragged(path, "is missing from some elements")
        for path in layout.objects.keys() & self._tensors.keys():
            raise _ragged(path, "varies in shape or type")
        for path, leaf in layout.leaves.items():
            tensor = self._tensors.get(path)
            if (leaf.spec if _is_array(leaf) else None) != (tensor and tensor.spec):
                raise _ragged(path, "varies in shape or type")
            if isinstance(leaf, int):
                targets.slots.append((self._plain[path], leaf))
            elif not leaf.is_array:
                targets.long_bytes.append((self._plain[path], leaf))
            elif leaf.inline_at is None or leaf.spec.nbytes >= _LARGE_BYTES:
                targets.large.append((self._arrays[path][0], leaf.spec.nbytes, leaf))
            else:
                targets.small.append((self._arrays[path][0].data, leaf.spec.nbytes, leaf.inline_at))
        return targets

    def _bytes(self, tensor: Tensor, record: bytes, chunks: Objects) -> bytes:
        fill(tensor, record, chunks, data := np.empty(tensor.spec.nbytes, np.uint8))
        return data.tobytes()

    def build(self, path: Path = ()) -> Any:
        if (branch := self._first.branches.get(path)) is not None:
            children = {key: self.build((*path, key)) for key in branch.children}
            return make_container(branch.kind, children, rebuild(branch.extra))
        if path in self._arrays:
            return self._arrays[path][1]()
        return self._stack_plain(path, self._plain[path])

    def _allocate(
        self, kind: str, row: TensorSpec, traits: Traits
    ) -> tuple[Memory, Callable[[], Any]]:
        spec = TensorSpec(row.dtype, (self._rows, *row.shape))
        key_traits = {name: traits[name] for name in traits.keys() & {"prng"}}
        return allocate_on_host(self._framework or kind, spec, key_traits)

    def _stack_plain(self, path: Path, values: list[Any]) -> Any:
        """Return the values as one array if they are numbers or uniform arrays, else as a list."""
        kinds = set(map(type, values))
        if kinds in ({np.ndarray}, {np.datetime64}, {np.timedelta64}):  # text, times or structs
            forms = {(value.shape, value.dtype.kind, value.dtype.names) for value in values}
            return np.stack(values) if len(forms) == 1 else values
        if np.timedelta64 in kinds or not all(issubclass(kind, _NUMBERS) for kind in kinds):
            return values
        numbers = np.array(values)
        if numbers.dtype.hasobject or not _integers_are_exact(numbers, values):
            return values
        try:
            return self._as_framework(numbers)
        except UnsupportedValueError:  # JAX without x64, which also narrows Python's numbers
            with np.errstate(over="ignore"):
                narrow = numbers.astype(f"{numbers.dtype.kind}{numbers.itemsize // 2}")
            if numbers.dtype.kind in "iu" and not np.array_equal(narrow, numbers):
                raise
            if not np.array_equal(narrow, numbers, equal_nan=True):
                warnings.warn(
                    f"JAX rounds {format_path(path, 'element')} from {numbers.dtype} to "
                    f"{narrow.dtype} in a batch: enable jax_enable_x64, pass collate=, "
                    "or store it as that type",
                    RuntimeWarning,
                    stacklevel=1,  # batches are built on threads with no caller to point at
                )
            return self._as_framework(narrow)

    def _as_framework(self, numbers: Any) -> Any:
        spec = TensorSpec(dtype_name(numbers.dtype), ())
        memory, finish = self._allocate(self._number_kind, spec, {})
        memory[:] = flat_bytes(numbers)
        return finish()


def _integers_are_exact(numbers: Any, values: list[Any]) -> bool:
    """Return whether every int is unchanged. NumPy rounds large ints that it mixes with floats."""
    if numbers.dtype.kind != "f":
        return True
    return all(
        kept == value
        for kept, value in zip(numbers.tolist(), values, strict=True)
        if type(value) is int
    )
