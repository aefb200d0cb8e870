"""Finds or allocates the memory that each stored tensor is read into."""

import bisect
from typing import Any

from casstore._format.tree import BYTES, Path, Tensor, show
from casstore._runtime import mappings
from casstore._runtime.memory import PAGE, DeviceSpan, Memory, address_of, blank_bytes
from casstore._values.adapters.base import Placement, Target
from casstore._values.tree.requests import ArrayTemplate, OwnKind, Request
from casstore._values.tree.selecting import Selected
from casstore._values.tree.ties import tie
from casstore.errors import MismatchError, UnsupportedValueError

Pairs = dict[Tensor, tuple[Path, ArrayTemplate | OwnKind | None]]


def make_targets(pairs: Pairs, selected: Selected, request: Request) -> dict[Tensor, Target]:
    """Make every target. Nothing is written, so a failure leaves `into=` as it was."""
    claimed = _Claims()

    def make(tensor: Tensor) -> Target:
        path, template = pairs[tensor]
        try:
            if tensor.kind == BYTES:
                return Target(*blank_bytes(tensor.spec.nbytes))
            if request.in_place and isinstance(template, ArrayTemplate):
                return _in_place(tensor, template, claimed, tensor not in selected.slices)
            placement, target = _placement(tensor, template, request), None
            if request.mmap and tensor not in selected.slices:
                target = _reserved(tensor, placement)
            spec = selected.spec(tensor)
            return target or placement.adapter.allocate(spec, tensor.traits, placement)
        except (MismatchError, UnsupportedValueError) as error:
            root = request.argument if isinstance(template, ArrayTemplate) else "value"
            raise type(error)(f"cannot load {show(path, root)}: {error}") from None

    if not request.tied or request.in_place:  # the arrays of `into=` share what they share
        return {tensor: make(tensor) for tensor in pairs}
    placements = {
        tensor: _placement(tensor, template, request)
        for tensor, (_, template) in pairs.items()
        if tensor.is_array and tensor not in selected.slices
    }
    tied = tie(placements, make)
    return {tensor: tied.get(tensor) or make(tensor) for tensor in pairs}


def placements_of_objects(pairs: Pairs, request: Request) -> set[Placement]:
    """The GPUs and streams of the arrays from which objects, such as sparse tensors, are made."""
    found = (
        _placement(tensor, template, request)
        for tensor, (_, template) in pairs.items()
        if isinstance(template, OwnKind) and tensor.is_array
    )
    return {placement for placement in found if placement.gpu is not None}


def _placement(
    tensor: Tensor, template: ArrayTemplate | OwnKind | None, request: Request
) -> Placement:
    if template is None:
        return request.placement(tensor.kind)
    if isinstance(template, ArrayTemplate):
        return template.placement
    if template.placement is not None and template.placement.adapter.name == tensor.kind:
        return template.placement
    return request.own_placement(tensor.kind)


def _reserved(tensor: Tensor, placement: Placement) -> Target | None:
    """A target over which the tensor's chunks can be mapped, if each starts at a page."""
    chunks = tensor.chunks
    if placement.gpu is not None or not chunks or any(chunk.size % PAGE for chunk in chunks[:-1]):
        return None
    if (memory := mappings.reserve(tensor.spec.nbytes, len(chunks))) is None:
        return None
    finish = placement.adapter.wrap(memory, tensor.spec, tensor.traits, placement).finish
    return Target(memory, finish, is_reserved=True)


def _in_place(tensor: Tensor, template: ArrayTemplate, claimed: "_Claims", whole: bool) -> Target:
    array, placement = template.value, template.placement
    adapter = placement.adapter
    memory = adapter.memory_of(array, placement)
    content = tuple(tensor.chunks) if whole and tensor.chunks else tensor

    def written() -> Any:
        adapter.note_written(array)
        return array

    if memory is not None:
        if claimed.holds(memory, content):  # tied weights
            return Target(None, written)
        if claimed.take(memory, content):
            return Target(memory, written)
    spare = adapter.allocate(template.spec, {}, placement)

    def assigned() -> Any:
        with adapter.working(placement):
            adapter.assign(array, spare.finish())
        return array

    return Target(spare.memory, assigned)


class _Claims:
    """The memory that has a target. Two threads filling it would check each other's bytes."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, int]] = []
        self._contents: dict[tuple[int, int, int], object] = {}

    def holds(self, memory: Memory | DeviceSpan, content: object) -> bool:
        return self._contents.get(_range_of(memory)) == content

    def take(self, memory: Memory | DeviceSpan, content: object) -> bool:
        device, start, stop = claim = _range_of(memory)
        at = bisect.bisect(self._ranges, claim)
        for other_device, other_start, other_stop in self._ranges[max(0, at - 1) : at + 1]:
            if other_device == device and other_start < stop and start < other_stop:
                return False
        if start < stop:
            self._ranges.insert(at, claim)
            self._contents[claim] = content
        return True


def _range_of(memory: Memory | DeviceSpan) -> tuple[int, int, int]:
    if isinstance(memory, DeviceSpan):
        return memory.device, memory.address, memory.address + memory.size
    return -1, (start := address_of(memory)), start + memory.size
