"""Finds or allocates the memory that each stored tensor is read into."""

import bisect
from typing import Any

from casstore._format.tree import BYTES, Path, Tensor, format_path
from casstore._runtime import mappings
from casstore._runtime.memory import PAGE, DeviceSpan, Memory, address_of, blank_bytes
from casstore._values.adapters.base import Placement, Target
from casstore._values.tree.requests import ArrayTemplate, KeepFramework, Request
from casstore._values.tree.selecting import SelectedParts
from casstore._values.tree.ties import tie
from casstore.errors import MismatchError, UnsupportedValueError

Pairs = dict[Tensor, tuple[Path, ArrayTemplate | KeepFramework | None]]


def make_targets(pairs: Pairs, selected: SelectedParts, request: Request) -> dict[Tensor, Target]:
    """Return a target for each tensor. This writes nothing, so an error leaves `into=` intact."""
    claimed = _ClaimedMemory()

    def make(tensor: Tensor) -> Target:
        path, template = pairs[tensor]
        try:
            if tensor.kind == BYTES:
                return Target(*blank_bytes(tensor.spec.nbytes))
            if request.in_place and isinstance(template, ArrayTemplate):
                return _in_place_target(tensor, template, claimed, tensor not in selected.slices)
            placement, target = _placement(tensor, template, request), None
            if request.mmap and tensor not in selected.slices and not tensor.shards:
                target = _mappable_target(tensor, placement)
            spec = selected.spec(tensor)
            return target or placement.adapter.allocate(spec, tensor.traits, placement)
        except (MismatchError, UnsupportedValueError) as error:
            root = request.argument if isinstance(template, ArrayTemplate) else "value"
            raise type(error)(f"cannot load {format_path(path, root)}: {error}") from None

    if not request.tied or request.in_place:  # the arrays of `into=` keep their own sharing
        return {tensor: make(tensor) for tensor in pairs}
    placements = {
        tensor: _placement(tensor, template, request)
        for tensor, (_, template) in pairs.items()
        if tensor.is_array and tensor not in selected.slices
    }
    tied = tie(placements, make)
    return {tensor: tied.get(tensor) or make(tensor) for tensor in pairs}


def placements_of_objects(pairs: Pairs, request: Request) -> set[Placement]:
    """Return the GPU placements of the arrays that codecs decode, as for sparse tensors."""
    placements = (
        _placement(tensor, template, request)
        for tensor, (_, template) in pairs.items()
        if isinstance(template, KeepFramework) and tensor.is_array
    )
    return {placement for placement in placements if placement.gpu is not None}


def _placement(
    tensor: Tensor, template: ArrayTemplate | KeepFramework | None, request: Request
) -> Placement:
    if template is None:
        return request.placement(tensor.kind)
    if isinstance(template, ArrayTemplate):
        return template.placement
    if template.placement is not None and template.placement.adapter.name == tensor.kind:
        return template.placement
    return request.saved_placement(tensor.kind)


def _mappable_target(tensor: Tensor, placement: Placement) -> Target | None:
    """Return a target that the tensor's chunks can be mapped over, if that is possible.

    The tensor must go to the host, and each of its chunks must start at a page boundary.
    """
    chunks = tensor.chunks
    if placement.gpu is not None or not chunks or any(chunk.size % PAGE for chunk in chunks[:-1]):
        return None
    if (memory := mappings.reserve(tensor.spec.nbytes, len(chunks))) is None:
        return None
    finish = placement.adapter.wrap(memory, tensor.spec, tensor.traits, placement).finish
    return Target(memory, finish, is_reserved=True)


def _in_place_target(
    tensor: Tensor, template: ArrayTemplate, claimed: "_ClaimedMemory", whole: bool
) -> Target:
    """Return a target that fills the template's array, directly or through a temporary array."""
    array, placement = template.value, template.placement
    adapter = placement.adapter
    memory = adapter.memory_of(array, placement)
    content = tuple(tensor.chunks) if whole and tensor.chunks else tensor

    def written() -> Any:
        adapter.mark_modified(array)
        return array

    if memory is not None:
        if claimed.holds(memory, content):  # tied weights
            return Target(None, written)
        if claimed.take(memory, content):
            return Target(memory, written)
    temporary = adapter.allocate(template.spec, {}, placement)

    def assigned() -> Any:
        with adapter.on_stream(placement):
            adapter.assign(array, temporary.finish())
        return array

    return Target(temporary.memory, assigned)


class _ClaimedMemory:
    """The ranges of memory that already have a target.

    Targets must not overlap, or one thread would verify bytes that another thread has written.
    """

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, int]] = []
        self._contents: dict[tuple[int, int, int], object] = {}

    def holds(self, memory: Memory | DeviceSpan, content: object) -> bool:
        """Return whether exactly this memory is already claimed for the same content."""
        return self._contents.get(_range_of(memory)) == content

    def take(self, memory: Memory | DeviceSpan, content: object) -> bool:
        """Claim the memory and return True, or return False if it overlaps an earlier claim."""
        device, start, stop = claim = _range_of(memory)
        index = bisect.bisect(self._ranges, claim)
        for other_device, other_start, other_stop in self._ranges[max(0, index - 1) : index + 1]:
            if other_device == device and other_start < stop and start < other_stop:
                return False
        if start < stop:
            self._ranges.insert(index, claim)
            self._contents[claim] = content
        return True


def _range_of(memory: Memory | DeviceSpan) -> tuple[int, int, int]:
    if isinstance(memory, DeviceSpan):
        return memory.device, memory.address, memory.address + memory.size
    start = address_of(memory)
    return -1, start, start + memory.size  # -1 stands for the host
