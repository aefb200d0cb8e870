"""Notes which arrays of a value share memory, and lets them share it again after a load.

The note is the trait `tied`: a group's id, an offset and strides. It never decides any content:
arrays whose stored bytes contradict it come back as copies.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from casstore._format import limits, names
from casstore._format.dtypes import ITEM_BYTES, TensorSpec
from casstore._format.manifest import parsing
from casstore._format.tree import Path, Tensor, show
from casstore._values.adapters.base import Adapter, Placement, Target, View

_TIED = "tied"
_ALIGNMENT = 16

Found = tuple[Tensor, Path, Any]
"""A tensor, its path, and the caller's array."""


class _Member(NamedTuple):
    low: int
    high: int
    view: View
    tensor: Tensor
    path: Path


def _extent(spec: TensorSpec, view: View) -> tuple[int, int]:
    if view.strides is None:
        return view.start, view.start + spec.nbytes
    reach = [(size - 1) * step for size, step in zip(spec.shape, view.strides, strict=True)]
    low, high = sum(min(each, 0) for each in reach), sum(max(each, 0) for each in reach)
    return view.start + low, view.start + high + ITEM_BYTES[spec.dtype]


def note_ties(adapter: Adapter, arrays: list[Found], root: str) -> None:
    """Give the trait to each of one framework's arrays that overlaps another."""
    owners = [adapter.owner(array) for _, _, array in arrays]
    if len(distinct := set(owners)) == len(owners) and None not in distinct:
        return
    if None not in distinct:
        by_owner: dict[object, list[Found]] = defaultdict(list)
        for owner, found in zip(owners, arrays, strict=True):
            by_owner[owner].append(found)
        arrays = [found for group in by_owner.values() if len(group) > 1 for found in group]
    spaces: dict[object, list[_Member]] = defaultdict(list)
    for tensor, path, array in arrays:
        if tensor.spec.nbytes and (view := adapter.view_of(array)) is not None:
            spaces[view.space].append(_Member(*_extent(tensor.spec, view), view, tensor, path))
    for members in spaces.values():
        for group in _overlapping(members):
            # By the paths, so that the groups of a writer's pieces stay apart.
            paths = "".join(sorted(show(member.path, root) for member in group))
            label = blake3(names.encode_text(paths)).hexdigest(8)
            item = max(min(ITEM_BYTES[each.tensor.spec.dtype], _ALIGNMENT) for each in group)
            origin = group[0].low - group[0].low % item
            for _, _, view, tensor, _ in group:
                tensor.traits = tensor.traits | {_TIED: [label, view.start - origin, view.strides]}


def _overlapping(members: list[_Member]) -> Iterator[list[_Member]]:
    group: list[_Member] = []
    end = 0
    for member in sorted(members, key=lambda each: each.low):
        if member.low >= end:
            if len(group) > 1:
                yield group
            group = []
        group.append(member)
        end = max(end, member.high)
    if len(group) > 1:
        yield group


def tie(
    placements: dict[Tensor, Placement], allocate: Callable[[Tensor], Target]
) -> dict[Tensor, Target]:
    """The targets of those tensors that are to share memory."""
    groups: dict[object, dict[Tensor, View]] = defaultdict(dict)
    for tensor, placement in placements.items():
        if (trait := tensor.traits.get(_TIED)) is not None:
            with parsing("the note of shared memory"):
                label, start, strides = trait
                view = View(None, int(start), None if strides is None else tuple(map(int, strides)))
                low, high = _extent(tensor.spec, view)
                if low < 0:
                    raise ValueError("a view starts before its memory")
            limits.enforce("the shared memory in bytes", high, limits.DECODED_BYTES)
            place = placement.adapter, placement.gpu, placement.elsewhere
            groups[str(label), strides is None, place][tensor] = view
    targets: dict[Tensor, Target] = {}
    for views in groups.values():
        targets |= _group_targets(views, placements[next(iter(views))], allocate)
    return targets


def _group_targets(
    views: dict[Tensor, View], placement: Placement, allocate: Callable[[Tensor], Target]
) -> dict[Tensor, Target]:
    adapter = placement.adapter
    firsts: dict[object, Tensor] = {}
    twins = {  # a tensor with the view and the chunks of an earlier one is not read again
        tensor: firsts.setdefault((view, tensor.spec, tuple(tensor.chunks) or tensor), tensor)
        for tensor, view in views.items()
    }
    targets = {tensor: allocate(tensor) for tensor in firsts.values()}

    @cache
    def arrays() -> dict[Tensor, Any]:
        loaded = {tensor: target.finish() for tensor, target in targets.items()}
        if len(loaded) == 1:
            return loaded
        with adapter.working(placement):
            shared = _shared(loaded, views, adapter)
            agree = all(_is_same(adapter, shared[each], loaded[each]) for each in loaded)
        return shared if agree else loaded

    def finish(tensor: Tensor) -> Any:
        return adapter.alias(arrays()[twins[tensor]], tensor.traits)

    return {
        tensor: Target(own.memory, partial(finish, tensor), own.is_reserved)
        if (own := targets.get(tensor))
        else Target(None, partial(finish, tensor))
        for tensor in views
    }


def _shared(
    loaded: dict[Tensor, Any], views: dict[Tensor, View], adapter: Adapter
) -> dict[Tensor, Any]:
    if len({(views[tensor], tensor.spec) for tensor in loaded}) == 1:
        return dict.fromkeys(loaded, next(iter(loaded.values())))
    size = max(_extent(tensor.spec, views[tensor])[1] for tensor in loaded)
    shared = adapter.share(list(loaded.values()), [views[tensor] for tensor in loaded], size)
    return dict(zip(loaded, shared, strict=True))


def _is_same(adapter: Adapter, array: Any, other: Any) -> bool:
    if array is other:
        return True
    pairs = zip(adapter.source(array).pieces(), adapter.source(other).pieces(), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)
