"""Private copies of a value's arrays, for a save that goes on in the background."""

from collections import defaultdict

import numpy as np

from casstore._arrays.base import DeviceSource, Source
from casstore._arrays.sources import MemorySource
from casstore._engine.flatten import Flattened
from casstore._engine.saving import CHUNK_BYTES, reachable_on_device
from casstore._format.tree import BYTES, Tensor
from casstore._runtime.memory import Memory, prefer_huge_pages
from casstore._runtime.threads import compute_width, parallel_map


def snapshot(flattened: Flattened) -> Flattened:
    copies = _copy_on_devices(flattened.sources)
    pieces: list[tuple[Source, Memory, int]] = []
    for tensor, source in flattened.sources.items():
        if tensor in copies or source.kind == BYTES:
            continue
        memory = np.empty(source.spec.nbytes, np.uint8)
        prefer_huge_pages(memory)
        copies[tensor] = MemorySource(source.kind, source.spec, source.traits, memory)
        starts = range(0, memory.size, CHUNK_BYTES)
        pieces += [(source, memory[start : start + CHUNK_BYTES], start) for start in starts]
    parallel_map(lambda piece: _copy_to_host(*piece), pieces, compute_width())
    return Flattened(flattened.value, flattened.meta, flattened.sources | copies)


def _copy_on_devices(sources: dict[Tensor, Source]) -> dict[Tensor, Source]:
    by_gpu: dict[int, dict[Tensor, DeviceSource]] = defaultdict(dict)
    for tensor, source in sources.items():
        if source.spec.nbytes and reachable_on_device(source):
            by_gpu[source.device][tensor] = source
    copies: dict[Tensor, Source] = {}
    for gpu, resident in by_gpu.items():
        from casstore._gpu.save import snapshot_on_device

        if (copied := snapshot_on_device(gpu, list(resident.values()))) is not None:
            copies.update(zip(resident, copied, strict=True))
    return copies


def _copy_to_host(source: Source, out: Memory, start: int) -> None:
    if reachable_on_device(source):
        from casstore._gpu.save import copy_to_host

        copy_to_host(source, out, start)
    else:
        source.read_into(out, start)
