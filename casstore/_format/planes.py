"""Byte planes: plane `k` holds byte `k` of every number.

Casts and shifts over whole words are vectorised, and several times faster than strided copies.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casstore._runtime.memory import Memory


def split(data: Memory, width: int) -> list[Memory]:
    if width == 1:
        return [data]
    numbers = data.view(f"<u{width}")
    return [(numbers >> 8 * k if k else numbers).astype(np.uint8) for k in range(width)]


def join(planes: Sequence[Memory], out: Memory) -> None:
    if len(planes) == 1:
        out[:] = planes[0]
    else:
        _join_halves(planes, out.view(f"<u{len(planes)}"))


def _join_halves(planes: Sequence[Memory], out: NDArray[Any]) -> None:
    half = len(planes) // 2
    np.copyto(out, _joined(planes[half:]))
    out <<= 8 * half
    out |= _joined(planes[:half])


def _joined(planes: Sequence[Memory]) -> NDArray[Any]:
    if len(planes) == 1:
        return planes[0]
    numbers = np.empty(planes[0].size, f"<u{len(planes)}")
    _join_halves(planes, numbers)
    return numbers
