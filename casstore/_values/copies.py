"""Copies a value's arrays, so that the caller can modify them during a background save."""

from collections import defaultdict
from collections.abc import Callable

from casstore._engine import engine
from casstore._format.tree import BYTES, Tensor
from casstore._gpu.devices import DeviceSource
from casstore._repository.objects.sources import MemorySource, Source
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.memory import HUGE_PAGE, Memory, aligned_memory, huge_memory
from casstore._runtime.threads import cpu_concurrency, parallel_map
from casstore._values.adapters.sources import reachable_on_device
from casstore._values.tree.flattening import Flattened


def new_block(size: int) -> Memory:
    return huge_memory(size) if size >= HUGE_PAGE else aligned_memory(size)


def private_copy(flattened: Flattened, allocate: Callable[[int], Memory] = new_block) -> Flattened:
    copies = _copy_on_devices(flattened.sources)
    on_host = {t: s for t, s in flattened.sources.items() if t not in copies and s.kind != BYTES}
    # All copies share one allocation, so that small arrays get huge pages too.
    total = sum(_padded(source.spec.nbytes) for source in on_host.values())
    block = allocate(total)
    # Adjacent pieces go into one job. Two threads would each zero the huge page that they share.
    contiguous: dict[int, list[tuple[Memory, Memory]]] = defaultdict(list)
    others: dict[int, list[tuple[Source, Memory, int]]] = defaultdict(list)
    offset = 0
    for tensor, source in on_host.items():
        memory = block[offset : offset + source.spec.nbytes]
        copies[tensor] = MemorySource(source.kind, source.spec, source.traits, memory)
        for start in range(0, memory.size, BUFFER_BYTES):
            piece, job = slice(start, start + BUFFER_BYTES), (offset + start) // BUFFER_BYTES
            if isinstance(source, MemorySource):
                contiguous[job].append((source.memory[piece], memory[piece]))
            else:
                others[job].append((source, memory[piece], start))
        offset += _padded(memory.size)
    engine.copy(list(contiguous.values()))
    parallel_map(_copy_to_host, list(others.values()), cpu_concurrency())
    return Flattened(flattened.value, flattened.meta, flattened.sources | copies)


def _padded(size: int) -> int:
    return size + -size % 64


def _copy_on_devices(sources: dict[Tensor, Source]) -> dict[Tensor, Source]:
    """Copy GPU arrays within their GPU where possible. Return only the copies that were made."""
    by_gpu: dict[int, dict[Tensor, DeviceSource]] = defaultdict(dict)
    for tensor, source in sources.items():
        if source.spec.nbytes and reachable_on_device(source):
            by_gpu[source.device][tensor] = source
    copies: dict[Tensor, Source] = {}
    for gpu, resident in by_gpu.items():
        from casstore._gpu.save import copy_on_device

        if (copied := copy_on_device(gpu, list(resident.values()))) is not None:
            copies.update(zip(resident, copied, strict=True))
    return copies


def _copy_to_host(pieces: list[tuple[Source, Memory, int]]) -> None:
    for source, out, start in pieces:
        if reachable_on_device(source):
            from casstore._gpu.save import copy_to_host

            copy_to_host(source, out, start)
        else:
            source.read_into(out, start)
