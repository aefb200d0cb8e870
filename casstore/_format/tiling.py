"""Checks that the shards of a tensor cover each of its elements exactly once."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

Shape = tuple[int, ...]

_MOST_CUT_AXES = 8  # the work doubles with each


def tiles(shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> bool:
    """Return whether boxes, each an offset and a shape, fill `shape` with no gap or overlap."""
    if any(not len(offset) == len(sizes) == len(shape) for offset, sizes in boxes):
        return False
    boxes = [box for box in boxes if math.prod(box[1])]
    if not math.prod(shape):
        return not boxes
    cut = [
        axis
        for axis, dim in enumerate(shape)
        if any((offset[axis], sizes[axis]) != (0, dim) for offset, sizes in boxes)
    ]
    if len(cut) > _MOST_CUT_AXES:
        return False
    # By inclusion and exclusion, the signed corners of a tiling cancel those of the whole.
    corners = Counter[Shape]()
    for (offset, sizes), sign in [*((box, 1) for box in boxes), (((0,) * len(shape), shape), -1)]:
        for ends in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(offset[a] + end * sizes[a] for a, end in zip(cut, ends, strict=True))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())
