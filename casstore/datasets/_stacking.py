"""Builds elements from their records, one by one or stacked into a batch."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeGuard

import numpy as np

from casstore._core import (
    Memory,
    Objects,
    Path,
    Stack,
    Tensor,
    TensorSpec,
    Traits,
    allocate_on_host,
    cpu_concurrency,
    dtype_name,
    engine,
    flat_bytes,
    format_path,
    make_container,
    parallel_map,
    rebuild,
)
from casstore.datasets._open_packs import Located, Record
from casstore.datasets._records import UNREAD, Layout, fill, layout_of
from casstore.errors import MismatchError, UnsupportedValueError

_LARGE_BYTES = 128 << 10
_NUMBERS = (bool, int, float, np.number, np.bool_)


class Source(Protocol):
    """The two ways to an element of a dataset. `Elements` describes them."""

    def _locate(self, index: int) -> Located: ...

    def _record(self, index: int) -> Record: ...


def element(stored: Record, framework: str | None) -> Any:
    text, record, chunks = stored
    return layout_of(text).builder(framework)(record, chunks)


def read_element(source: Source, index: int, framework: str | None) -> Any:
    """Have the engine read an element. If it cannot, `_record` opens, repairs or raises."""
    opened, position = source._locate(index)
    if opened is not None and (layout := opened.only_layout or opened.layout_at(position)):
        read = layout.readers.get(framework) or layout.reader(framework)
        assert opened.for_engine is not None
        if (value := read(opened.for_engine, position)) is not UNREAD:
            return value
    return element(source._record(index), framework)


def elements(fetched: list[Record], framework: str | None, concurrency: int) -> list[Any]:
    threads = concurrency if _has_chunks(fetched) else 1
    return parallel_map(lambda record: element(record, framework), fetched, threads)


def read_batches(
    source: Source,
    batches: Sequence[list[int]],
    framework: str | None,
    lock: AbstractContextManager[object],
) -> tuple[list[Any], float]:
    """Return batches with stacked leaves, and the bytes of the largest if that is known, or `inf`.

    The engine reads all the rows that it can in one call. Python reads the others under `lock`,
    because threads that do so at the same time only contend for the GIL.
    """
    reads = [_BatchRead(source, indexes, framework, lock) for indexes in batches]
    jobs = [read.job for read in reads]
    results = engine.stack(jobs) if any(any(job.packs) for job in jobs) else [[]] * len(jobs)
    for read in reads:
        read.located.clear()  # opening other packs may close these
    finished = [read.finish(texts) for read, texts in zip(reads, results, strict=True)]
    return finished, max(read.nbytes for read in reads)


class _BatchRead:
    """One batch, of which the engine reads the rows that have the layout of the first."""

    def __init__(
        self,
        source: Source,
        indexes: list[int],
        framework: str | None,
        lock: AbstractContextManager[object],
    ) -> None:
        self._source, self._indexes, self._lock, self._first = source, indexes, lock, None
        self.nbytes = math.inf
        self.located = list(map(source._locate, indexes))
        """The packs stay open for as long as this references them."""
        opened, position = self.located[0]
        if (layout := None if opened is None else opened.layout_at(position)) is None:
            with lock:  # so that batches that start together open a pack only once
                self._first = source._record(indexes[0])
            layout = layout_of(self._first[0])
        self._builder = _BatchBuilder(layout, len(indexes), framework)
        self.job, outs = Stack((), (), (), (), 0), self._builder.memories
        if layout.is_self_contained and outs.keys() == layout.tensors.keys():
            packs = [
                pack.for_engine
                if pack is not None and (pack.only_layout is layout or pack.layout_at(at) is layout)
                else None
                for pack, at in self.located
            ]
            ordered = [outs[path] for path in layout.tensors]
            positions = [at for _, at in self.located]
            self.job = Stack(packs, positions, layout.starts, ordered, layout.inline_bytes)

    def finish(self, texts: list[bytes | None]) -> Any:
        """Return the batch, given the JSON of each row that the engine has read."""
        read = {row: text for row, text in enumerate(texts) if text is not None}
        self._builder.add_slots_like_first(read)
        if len(read) == len(self._indexes):
            self.nbytes = len(read) * self.job.rest_from + sum(map(len, read.values()))
        else:
            left = [row for row in range(len(self._indexes)) if row not in read]
            with self._lock:
                self._builder.add_rows(left, self._record, 1)
        return self._builder.build()

    def _record(self, row: int) -> Record:
        return (None if row else self._first) or self._source._record(self._indexes[row])


def stack_fetched(fetched: list[Record], framework: str | None, concurrency: int) -> Any:
    """Return the elements with stacked leaves. Raise `MismatchError` if they are ragged."""
    builder = _BatchBuilder(layout_of(fetched[0][0]), len(fetched), framework)
    threads = concurrency if _has_chunks(fetched) else 1
    builder.add_rows(range(len(fetched)), fetched.__getitem__, threads)
    return builder.build()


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

    def fill_slots(self) -> None:
        columns = self.layout.slots_of_many(list(self.texts.values()))
        for values, slot in self.slots:
            if len(self.texts) == len(values):
                values[:] = columns[slot]
                continue
            for row, value in zip(self.texts, columns[slot], strict=True):
                values[row] = value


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

    @property
    def memories(self) -> dict[Path, Memory]:
        return {path: memory for path, (memory, _) in self._arrays.items()}

    def add_slots_like_first(self, texts: dict[int, bytes]) -> None:
        """Complete the rows whose arrays are filled already, given the JSON of each."""
        if texts:
            targets = self._destinations(self._first)
            targets.texts = texts
            targets.fill_slots()

    def add_rows(self, rows: Sequence[int], read: Callable[[int], Record], threads: int) -> None:
        # Threads help only if a record takes much longer to read than a switch of the GIL.
        threads = max(threads, cpu_concurrency() if self._first.inline_bytes >= _LARGE_BYTES else 1)
        step = -(-len(rows) // threads)
        shares = [rows[start : start + step] for start in range(0, len(rows), step)]
        parallel_map(lambda share: self._add(share, map(read, share)), shares, threads)

    def _add(self, rows: Sequence[int], records: Iterable[Record]) -> None:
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
            targets.fill_slots()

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
        memory.data[:] = flat_bytes(numbers).data  # NumPy would release the GIL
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
