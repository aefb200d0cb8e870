"""Builds a value whose tensors are all inline, for a load with no options.

Such a load needs no plan of pieces, and values of the same structure share one parsed tree. Small
values and cache entries are loaded this way.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from casstore._engine.jobs import Check
from casstore._format.manifest import Manifest
from casstore._format.tree import BYTES, Branch, Node, Tensor, tensors_in
from casstore._repository.manifests import ManifestFile
from casstore._runtime.memory import Data, Memory
from casstore._values.adapters import allocate_on_host
from casstore._values.adapters.for_numpy import numpy_dtype
from casstore._values.tree.rebuilding import rebuild

_MAX_REMEMBERED_BYTES = 2048


class InlineValue:
    """The parsed tree of a manifest that references no chunk."""

    def __init__(self, manifest: Manifest) -> None:
        self._root = root = manifest.value
        self.meta = manifest.meta
        self._tensors: list[tuple[Tensor, int, int]] = []
        self.is_packed, end = True, 0
        """Whether the tensors lie in order, share no bytes, and end with the inline section."""
        for _, tensor in tensors_in(root):
            start = tensor.inline_at or 0
            self.is_packed &= tensor.inline_at is not None and start >= end
            self._tensors.append((tensor, start, end := start + tensor.spec.nbytes))
        self.is_packed &= end == manifest.inline_bytes
        self.nbytes = sum(stop - start for _, start, stop in self._tensors)
        self._is_bytes = isinstance(root, Tensor) and root.kind == BYTES and root.inline_at == 0
        kinds = {tensor.kind for tensor, *_ in self._tensors}
        self.may_block = not kinds <= {BYTES, "numpy"} or _has_object(root)
        """Whether building it may import a module, use a device, or run the program's own code."""

    @staticmethod
    def of(manifest: Manifest) -> "InlineValue | None":
        """Return None if the value needs the general load."""
        if manifest.table or manifest.features:
            return None
        if len(manifest.document) > _MAX_REMEMBERED_BYTES:
            parsed = InlineValue(manifest)
        elif slot := _slot_for(manifest.document, manifest.inline_bytes):
            parsed = slot[0]
        else:
            slot.append(parsed := InlineValue(manifest))
        return parsed if parsed.is_packed else None

    def load(self, stored: ManifestFile, check: Check) -> Any:
        """Verify the inline tensors and build the value.

        If they are not read yet, each is read from the open file straight into its own memory.
        """
        if stored.inline is None:
            if not self._is_bytes:
                memories, finishers = self._allocate()
                starts = [start for _, start, _ in self._tensors]
                is_read = stored.read_inline_into(starts, memories, check)
                del memories  # with no view left, a `bytes` value needs no copy
                if is_read:
                    return rebuild(self._root, lambda tensor: finishers[tensor]())
                finishers.clear()
            stored = stored.with_inline()
        if check:
            stored.check_inline(by_checksum=check is Check.CHECKSUMS)
        return stored.inline if self._is_bytes else self.build(stored.inline or b"")

    def build(self, inline: Data) -> Any:
        """Build the value from its verified inline section."""
        if self._is_bytes:
            return bytes(inline)
        arrays, view = {}, memoryview(inline)
        for tensor, start, stop in self._tensors:
            # Unlike a NumPy copy, a memoryview copy does not release the GIL.
            if tensor.kind == "numpy":  # this is several times quicker than through its adapter
                arrays[tensor] = array = np.empty(tensor.spec.shape, numpy_dtype(tensor.spec.dtype))
                np.ndarray(stop - start, np.uint8, array).data[:] = view[start:stop]
            else:
                memory, finish = allocate_on_host(tensor.kind, tensor.spec, tensor.traits)
                memory.data[:] = view[start:stop]
                del memory  # with no view left, a `bytes` value needs no copy
                arrays[tensor] = finish()
        return rebuild(self._root, arrays.__getitem__)

    def _allocate(self) -> tuple[list[Memory], dict[Tensor, Callable[[], Any]]]:
        memories, finishers = [], {}
        for tensor, *_ in self._tensors:
            memory, finishers[tensor] = allocate_on_host(tensor.kind, tensor.spec, tensor.traits)
            memories.append(memory)
        return memories, finishers


@functools.lru_cache(maxsize=256)
def _slot_for(document: bytes, inline_bytes: int) -> list[InlineValue]:
    """Return the list that holds this document's tree. It is empty until the caller fills it."""
    return []


def _has_object(node: Node) -> bool:
    if not isinstance(node, Branch):
        return False
    return node.kind == "object" or any(map(_has_object, node.children.values()))
