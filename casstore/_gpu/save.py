"""Copies content from a GPU to the host, or to other memory on the same GPU."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy

from casstore._engine import engine
from casstore._format.chunks import Chunk
from casstore._gpu.contexts import using_device
from casstore._gpu.devices import DeviceSource, require_gpu
from casstore._gpu.kernels import kernels_for
from casstore._gpu.streams import Stream, copy_stream
from casstore._runtime.memory import DeviceSpan, Memory
from casstore.errors import DeviceError

_COPY_ALIGNMENT = 256


def _gather(stream: Stream, source: DeviceSource, start: int, stop: int, target: int) -> None:
    spans = source.spans(start, stop)
    try:
        for span in spans:
            span.wait()
            stream.copy(target, span.address, span.size)
            target += span.size
    finally:
        stream.wait()  # before a temporary contiguous copy returns to its framework's pool


@contextmanager
def fetch_chunk(source: DeviceSource, start: int, stop: int) -> Iterator[tuple[Chunk, Memory]]:
    """Yield the hashes of a range, and its bytes in pinned host memory."""
    require_gpu(source.device)
    with copy_stream(source.device) as stream:
        # Copy first, so that the GPU and the host hash the same bytes even if training continues.
        private, data = stream.scratch("chunk", stop - start), stream.host(stop - start)
        _gather(stream, source, start, stop, private)
        stream.download(data, private)
        [chunk] = engine.hash([data.data])
        # Compare with the GPU's digest, or bytes damaged in transit would be stored as valid.
        if (kernels := kernels_for(stream)) is not None:
            digest = kernels.hash(stream, [private], [data.size]).tobytes().hex()
            if digest != chunk.digest:
                raise DeviceError(
                    f"data from cuda:{source.device} was corrupted while it was copied to the "
                    "host: check the GPU and its driver"
                )
        yield chunk, data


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

    def chunk(self, start: int, size: int) -> AbstractContextManager[tuple[Chunk, Memory]]:
        return fetch_chunk(self, start, start + size)

    def read_into(self, out: Memory, start: int) -> None:
        copy_to_host(self, out, start)


def copy_on_device(gpu: int, sources: list[DeviceSource]) -> list[DeviceSource] | None:
    """Copy sources within the GPU. Return None if that needs over half of its free memory."""
    require_gpu(gpu)
    sizes = [source.spec.nbytes + -source.spec.nbytes % _COPY_ALIGNMENT for source in sources]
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
