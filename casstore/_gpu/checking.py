"""Checks what has landed on the device, in batches, while later reads are still in flight."""

from typing import NamedTuple

from casstore._arrays.base import DeviceSpan
from casstore._gpu.kernels import hash_ranges
from casstore._gpu.lanes import Lane
from casstore._runtime.task import advance, checkpoint
from casstore.errors import CorruptError

_BATCH_BYTES = 256 << 20


class Landed(NamedTuple):
    span: DeviceSpan
    digest: str
    label: str


class Checker:
    def __init__(self, lane: Lane, *, verify: bool) -> None:
        self._lane = lane
        self._verify = verify
        self._waiting: list[Landed] = []
        self._bytes = 0

    def add(self, landed: Landed) -> None:
        advance(landed.span.size)
        if self._verify:
            self._waiting.append(landed)
            self._bytes += landed.span.size
            if self._bytes >= _BATCH_BYTES:
                self.flush()

    def flush(self) -> None:
        checkpoint()
        batch, self._waiting, self._bytes = self._waiting, [], 0
        if not batch:
            return
        found = hash_ranges(
            self._lane, [each.span.address for each in batch], [each.span.size for each in batch]
        )
        for landed, digest in zip(batch, found, strict=True):
            if digest != landed.digest:
                raise CorruptError(
                    f"{landed.label} does not match its digest on cuda:{self._lane.gpu}"
                )
