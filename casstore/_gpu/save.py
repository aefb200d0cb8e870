"""Copies content from a GPU to the host, or to other memory on the same GPU."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import cupy

from casstore._engine import engine
from casstore._format.chunks import Chunk
from casstore._gpu.batches import Staged, map_batches, padded
from casstore._gpu.contexts import using_device
from casstore._gpu.devices import DeviceSource, as_device_errors, require_gpu, unless_out_of_memory
from casstore._gpu.kernels import hash_on_device, hash_on_host, kernels_for
from casstore._gpu.streams import Stream, batch_stream, copy_stream
from casstore._repository.objects.sources import Part, Stager, StoreBatch
from casstore._runtime.memory import DeviceSpan, Memory
from casstore.errors import DeviceError

_MOST_COPIES = 3


def _gather(stream: Stream, source: DeviceSource, start: int, stop: int, target: int) -> None:
    spans = source.spans(start, stop)
    try:
        for span in spans:
            span.wait()
            stream.copy(target, span.address, span.size)
            target += span.size
    finally:
        stream.wait()  # before a temporary contiguous copy returns to its framework's pool


def store_staged(parts: list[Part], store: StoreBatch) -> dict[Part, Chunk | None]:
    """Copy parts to pinned memory in batches, and pass each batch to `store`.

    Each part must be one span of a `DeviceSource`. A part whose chunk does not have the digest of
    its GPU memory gets None, so that it is stored again by `fetch_chunk`. That can tell an array
    that is changing from a copy that was damaged.
    """
    if len(parts) == 1:  # it gains nothing from a batch
        return {}
    by_gpu: dict[int, list[tuple[Part, DeviceSpan]]] = defaultdict(list)
    for part in parts:
        [span] = cast(DeviceSource, part.source).spans(part.start, part.start + part.size)
        by_gpu[span.device].append((part, span))

    def store_batch(batch: list[tuple[Part, DeviceSpan]], size: int) -> dict[Part, Chunk | None]:
        members, spans = [part for part, _ in batch], [span for _, span in batch]
        with batch_stream(spans[0].device, size) as stream:
            staged = Staged(stream, spans)
            expected = hash_on_device(stream, spans) or hash_on_host(staged.download())
            stored = store(dict(zip(members, staged.download(), strict=True)))
        return {
            part: stored[part] if part in stored and stored[part].digest == digest else None
            for part, digest in zip(members, expected, strict=True)
        }

    chunks: dict[Part, Chunk | None] = {}
    for gpu, resident in by_gpu.items():
        require_gpu(gpu)
        with as_device_errors(gpu):
            for wait in {span.wait for _, span in resident}:
                wait()
        for each in map_batches(store_batch, resident, lambda pair: pair[0].size):
            chunks |= each
    return chunks


@contextmanager
def fetch_chunk(source: DeviceSource, start: int, stop: int) -> Iterator[tuple[Chunk, Memory]]:
    """Yield the hashes of a range, and its bytes in pinned host memory."""
    require_gpu(source.device)
    with copy_stream(source.device) as stream:
        data = stream.host(stop - start)
        chunk = _fetch_by_digest(stream, source, start, data)
        yield chunk or _fetch_by_repeating(stream, source, start, data), data


def _fetch_by_digest(stream: Stream, source: DeviceSource, start: int, out: Memory) -> Chunk | None:
    """Fill `out`, and compare it with the GPU's digest. Return None if the GPU cannot hash it."""
    with unless_out_of_memory():
        if (kernels := kernels_for(stream)) is None:
            return None
        # Copy first, so that the GPU and the host hash the same bytes even if training continues.
        private = stream.scratch("chunk", out.size)
        _gather(stream, source, start, start + out.size, private)
        digest = kernels.hash(stream, [private], [out.size]).tobytes().hex()
        stream.download(out, private)
        [chunk] = engine.hash([out.data])
        if chunk.digest != digest:  # or bytes damaged in transit would be stored as valid
            raise DeviceError(
                f"data from cuda:{source.device} was corrupted while it was copied to the "
                "host: check the GPU and its driver"
            )
        return chunk
    return None


def _fetch_by_repeating(stream: Stream, source: DeviceSource, start: int, out: Memory) -> Chunk:
    """Fill `out` until two copies agree. If none do, the array is changing, so keep the last."""
    seen: list[Chunk] = []
    while len(seen) == len(set(seen)) < _MOST_COPIES:
        _gather(stream, source, start, start + out.size, out.ctypes.data)
        seen += engine.hash([out.data])
    return seen[-1]


def copy_to_host(source: DeviceSource, out: Memory, start: int) -> None:
    require_gpu(source.device)
    with copy_stream(source.device) as stream:
        staged = stream.host(out.size)
        _gather(stream, source, start, start + out.size, staged.ctypes.data)
        out[:] = staged


class _Allocation:
    """GPU memory from the driver, which is freed with its own GPU current.

    Freeing it on a thread with no context would create a context on GPU 0.
    """

    def __init__(self, gpu: int, size: int) -> None:
        held = [cupy.cuda.Memory(size)]
        self.address = int(held[0].ptr)
        weakref.finalize(self, _free, gpu, held).atexit = False


def _free(gpu: int, held: list[Any]) -> None:
    with using_device(gpu):
        held.clear()


class _Copy(DeviceSource):
    def __init__(self, original: DeviceSource, span: DeviceSpan) -> None:
        super().__init__(original.kind, original.spec, original.traits)
        self.device = span.device
        self._span = span

    def spans(self, start: int, stop: int) -> list[DeviceSpan]:
        return [self._span[start:stop]]

    def stager(self) -> Stager:
        return store_staged

    def chunk(self, start: int, size: int) -> AbstractContextManager[tuple[Chunk, Memory]]:
        return fetch_chunk(self, start, start + size)

    def read_into(self, out: Memory, start: int) -> None:
        copy_to_host(self, out, start)


def copy_on_device(gpu: int, sources: list[DeviceSource]) -> list[DeviceSource] | None:
    """Copy sources within the GPU. Return None if that needs over half of its free memory."""
    require_gpu(gpu)
    sizes = [padded(source.spec.nbytes) for source in sources]
    with copy_stream(gpu) as stream:
        if sum(sizes) > cupy.cuda.runtime.memGetInfo()[0] // 2:
            return None
        try:
            memory = _Allocation(gpu, sum(sizes))
        except (MemoryError, RuntimeError):
            return None
        copies: list[DeviceSource] = []
        address = memory.address
        for source, size in zip(sources, sizes, strict=True):
            _gather(stream, source, 0, source.spec.nbytes, address)
            span = DeviceSpan(gpu, address, source.spec.nbytes, memory, lambda: None)
            copies.append(_Copy(source, span))
            address += size
        return copies
