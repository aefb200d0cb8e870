"""Makes one batch of many records, and moves it to a GPU."""

from typing import Any

import numpy as np

from casstore._arrays import adapter_named
from casstore._arrays.base import DeviceSpan, Traits
from casstore._arrays.for_numpy import dtype_name
from casstore._arrays.reads import Read
from casstore._arrays.sources import content_of, flat_bytes
from casstore._engine.containers import make_container
from casstore._engine.flatten import flatten
from casstore._engine.loading import fill_on_gpu
from casstore._engine.rebuild import Assembly, plain_value
from casstore._engine.requests import Request
from casstore._engine.selecting import Selected
from casstore._format.dtypes import TensorSpec
from casstore._format.tree import BYTES, Path, Tensor, show
from casstore._runtime.budget import BUFFER_BYTES
from casstore._storage.objects import Objects
from casstore.datasets._errors import DatasetError, SpecError
from casstore.datasets._layouts import Layout, fill, host_framework
from casstore.errors import UnsupportedValueError

_NUMBERS = (bool, int, float, np.number, np.bool_)


def _ragged(path: Path, problem: str) -> DatasetError:
    return SpecError(
        f"{show(path, 'element')} {problem} within a batch: pass collate= to join them"
    )


class Stacking:
    """Arrays and numbers become arrays with one more axis. Other leaves become lists."""

    def __init__(
        self, records: list[tuple[Layout, bytes]], chunks: Objects, framework: str | None
    ) -> None:
        self._records = records
        self._chunks = chunks
        self._first = first = records[0][0]
        self._layouts = {layout for layout, _ in records}
        for layout in self._layouts:
            for path in (first.leaves.keys() ^ layout.leaves.keys()) | (
                first.branches.keys() ^ layout.branches.keys()
            ):
                raise _ragged(path, "is there in only some elements")
        self._slots = [layout.slots(record) for layout, record in records]
        self._framework = framework
        kinds = (leaf.kind for leaf in first.leaves.values() if isinstance(leaf, Tensor))
        self._number_kind = next((kind for kind in kinds if kind != BYTES), "numpy")

    def build(self, path: Path = ()) -> Any:
        if (branch := self._first.branches.get(path)) is not None:
            children = {key: self.build((*path, key)) for key in branch.children}
            return make_container(branch.kind, children, plain_value(branch.extra))
        leaves = {layout: layout.leaves[path] for layout in self._layouts}
        arrays = {k: v for k, v in leaves.items() if isinstance(v, Tensor) and v.kind != BYTES}
        if not arrays:
            return self._stack_plain(leaves)
        if len(arrays) < len(leaves) or len({tensor.spec for tensor in arrays.values()}) > 1:
            raise _ragged(path, "varies in shape or type")
        tensor = arrays[self._first]
        memory, finish = self._allocate(tensor.kind, tensor.spec, tensor.traits)
        size, flat = tensor.spec.nbytes, memory.data
        for row, (layout, record) in enumerate(self._records):
            if (at := arrays[layout].inline_at) is None:
                fill(arrays[layout], record, self._chunks, memory[row * size : (row + 1) * size])
            else:  # unlike NumPy's, this copy does not hand the GIL back and forth
                flat[row * size : (row + 1) * size] = memoryview(record)[at : at + size]
        return finish()

    def _allocate(self, kind: str, row: TensorSpec, traits: Traits) -> tuple[Any, Any]:
        adapter = adapter_named(host_framework(kind, self._framework))
        spec = TensorSpec(row.dtype, (len(self._records), *row.shape))
        key_traits = {name: traits[name] for name in traits.keys() & {"prng"}}
        target = adapter.allocate(spec, key_traits, adapter.placement(None))
        return target.memory, target.finish

    def _stack_plain(self, leaves: dict[Layout, Tensor | int]) -> Any:
        values = []
        for (layout, record), slots in zip(self._records, self._slots, strict=True):
            if isinstance(leaf := leaves[layout], int):
                values.append(slots[leaf])
            else:
                fill(leaf, record, self._chunks, data := np.empty(leaf.spec.nbytes, np.uint8))
                values.append(data.tobytes())
        if not all(issubclass(kind, _NUMBERS) for kind in set(map(type, values))):
            return values
        numbers = np.array(values)
        if numbers.dtype.hasobject or not _all_kept(numbers, values):
            return values
        try:
            return self._as_framework(numbers)
        except UnsupportedValueError:  # JAX without 64 bits, which narrows Python's numbers too
            narrow = numbers.astype(f"{numbers.dtype.kind}{numbers.itemsize // 2}")
            if numbers.dtype.kind in "iu" and not np.array_equal(narrow, numbers):
                raise
            return self._as_framework(narrow)

    def _as_framework(self, numbers: Any) -> Any:
        spec = TensorSpec(dtype_name(numbers.dtype), ())
        memory, finish = self._allocate(self._number_kind, spec, {})
        memory[:] = flat_bytes(numbers)
        return finish()


def _all_kept(numbers: Any, values: list[Any]) -> bool:
    """NumPy rounds large integers to floats when it must mix types."""
    if numbers.dtype.kind != "f":
        return True
    return all(
        kept == value
        for kept, value in zip(numbers.tolist(), values, strict=True)
        if type(value) is int
    )


def to_device(value: Any, request: Request, chunks: Objects) -> Any:
    """Uploads a tree's arrays together, and checks what landed."""
    flattened = flatten(value, None, "batch")
    finishers: dict[Tensor, Any] = {}
    reads: list[Read[DeviceSpan]] = []
    for tensor, source in flattened.sources.items():
        content = content_of(source)
        if tensor.kind == BYTES:
            finishers[tensor] = content.tobytes
            continue
        placement = request.placement(tensor.kind)
        target = placement.adapter.allocate(tensor.spec, tensor.traits, placement)
        assert isinstance(target.memory, DeviceSpan)
        finishers[tensor] = target.finish
        for start in range(0, content.size, BUFFER_BYTES):
            piece = slice(start, start + BUFFER_BYTES)
            reads.append(Read(content[piece], target.memory[piece], None))
    if reads:
        fill_on_gpu(chunks, reads[0].target.device, reads)
    root = flattened.value
    template = request.template_of(value)  # keeps the types of a collate function's records
    return Assembly(root, template, Selected("batch", root, request), "like").build(
        lambda tensor: finishers[tensor]()
    )
