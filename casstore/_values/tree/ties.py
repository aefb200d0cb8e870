"""Records which arrays of a value share memory, and restores that sharing after a load.

The record is the trait `tied`: a group's id, an offset and strides. It never affects content. If
the stored bytes of the arrays contradict it, they are loaded as separate copies.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from casstore._format import limits, names
from casstore._format.dtypes import ITEM_BYTES, TensorSpec
from casstore._format.manifest import parsing
from casstore._format.tree import Path, Tensor, format_path
from casstore._values.adapters.base import Adapter, Layout, Placement, Target

_TIED = "tied"
_ALIGNMENT = 16

FoundArray = tuple[Tensor, Path, Any]
"""A tensor, its path, and the caller's array."""


class _Member(NamedTuple):
    low: int
    high: int
    layout: Layout
    tensor: Tensor
    path: Path


def _extent(spec: TensorSpec, layout: Layout) -> tuple[int, int]:
    """Return the lowest address of an array, and the address after its highest byte."""
    if layout.strides is None:
        return layout.start, layout.start + spec.nbytes
    spans = [(size - 1) * step for size, step in zip(spec.shape, layout.strides, strict=True)]
    low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return layout.start + low, layout.start + high + ITEM_BYTES[spec.dtype]


def record_ties(adapter: Adapter, arrays: list[FoundArray], root: str) -> None:
    """Add the `tied` trait to each array that overlaps another. All belong to one framework."""
    owners = [adapter.owner(array) for _, _, array in arrays]
    if len(distinct := set(owners)) == len(owners) and None not in distinct:
        return
    if None not in distinct:
        by_owner: dict[object, list[FoundArray]] = defaultdict(list)
        for owner, entry in zip(owners, arrays, strict=True):
            by_owner[owner].append(entry)
        arrays = [entry for group in by_owner.values() if len(group) > 1 for entry in group]
    spaces: dict[object, list[_Member]] = defaultdict(list)
    for tensor, path, array in arrays:
        if tensor.spec.nbytes:
            layout = adapter.layout_of(array)
            low, high = _extent(tensor.spec, layout)
            spaces[layout.space].append(_Member(low, high, layout, tensor, path))
    for members in spaces.values():
        for group in _overlapping(members):
            # Derive the id from the paths, so that groups in a writer's different pieces differ.
            paths = "".join(sorted(format_path(member.path, root) for member in group))
            label = blake3(names.encode_text(paths)).hexdigest(8)
            item = max(min(ITEM_BYTES[member.tensor.spec.dtype], _ALIGNMENT) for member in group)
            origin = group[0].low - group[0].low % item
            for _, _, layout, tensor, _ in group:
                trait = [label, layout.start - origin, layout.strides]
                tensor.traits = tensor.traits | {_TIED: trait}


def _overlapping(members: list[_Member]) -> list[list[_Member]]:
    """Return the groups of two or more members whose address ranges overlap."""
    groups: list[list[_Member]] = [[]]
    end = 0
    for member in sorted(members, key=lambda member: member.low):
        if member.low >= end:
            groups.append([])
        groups[-1].append(member)
        end = max(end, member.high)
    return [group for group in groups if len(group) > 1]


def tie(
    placements: dict[Tensor, Placement], allocate: Callable[[Tensor], Target]
) -> dict[Tensor, Target]:
    """Return targets for the tensors that are to share memory."""
    groups: dict[object, dict[Tensor, Layout]] = defaultdict(dict)
    for tensor, placement in placements.items():
        if (trait := tensor.traits.get(_TIED)) is not None:
            with parsing("the record of tied arrays"):
                label, start, strides = trait
                strides = None if strides is None else tuple(map(int, strides))
                layout = Layout(None, int(start), strides)
                low, high = _extent(tensor.spec, layout)
                if low < 0:
                    raise ValueError("a view starts before its memory")
            limits.enforce("the shared memory in bytes", high, limits.DECODED_BYTES)
            place = placement.adapter, placement.gpu, placement.other_device
            groups[str(label), strides is None, place][tensor] = layout
    targets: dict[Tensor, Target] = {}
    for layouts in groups.values():
        targets |= _group_targets(layouts, placements[next(iter(layouts))], allocate)
    return targets


def _group_targets(
    layouts: dict[Tensor, Layout], placement: Placement, allocate: Callable[[Tensor], Target]
) -> dict[Tensor, Target]:
    adapter = placement.adapter
    firsts: dict[object, Tensor] = {}
    originals = {  # a tensor with the same layout and chunks as an earlier one is read once
        tensor: firsts.setdefault((layout, tensor.spec, tuple(tensor.chunks) or tensor), tensor)
        for tensor, layout in layouts.items()
    }
    targets = {tensor: allocate(tensor) for tensor in firsts.values()}

    @cache
    def arrays() -> dict[Tensor, Any]:
        loaded = {tensor: target.finish() for tensor, target in targets.items()}
        if len(loaded) == 1:
            return loaded
        with adapter.on_stream(placement):
            shared = _shared(loaded, layouts, adapter)
            agree = all(_is_same(adapter, shared[tensor], loaded[tensor]) for tensor in loaded)
        return shared if agree else loaded

    def finish(tensor: Tensor) -> Any:
        return adapter.alias(arrays()[originals[tensor]], tensor.traits)

    return {
        tensor: Target(target.memory, partial(finish, tensor), target.is_reserved)
        if (target := targets.get(tensor))
        else Target(None, partial(finish, tensor))
        for tensor in layouts
    }


def _shared(
    loaded: dict[Tensor, Any], layouts: dict[Tensor, Layout], adapter: Adapter
) -> dict[Tensor, Any]:
    if len({(layouts[tensor], tensor.spec) for tensor in loaded}) == 1:
        return dict.fromkeys(loaded, next(iter(loaded.values())))
    size = max(_extent(tensor.spec, layouts[tensor])[1] for tensor in loaded)
    shared = adapter.share(list(loaded.values()), [layouts[tensor] for tensor in loaded], size)
    return dict(zip(loaded, shared, strict=True))


def _is_same(adapter: Adapter, array: Any, other: Any) -> bool:
    if array is other:
        return True
    pairs = zip(adapter.source(array).pieces(), adapter.source(other).pieces(), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)
