"""Launches the kernels of `kernels.cu`, after they have passed a self-test on the device."""

import threading
import warnings
from importlib import resources
from itertools import chain
from typing import Any

import cupy
import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike, NDArray

from casstore._engine import engine
from casstore._format.digests import DIGEST_BYTES
from casstore._gpu.batches import Staged, map_batches
from casstore._gpu.devices import is_out_of_memory, unless_out_of_memory
from casstore._gpu.streams import Stream, batch_stream
from casstore._runtime.memory import DeviceSpan, Memory

Digests = NDArray[np.uint8]
"""An array with one digest in each row."""

OPTIONS = ("--std=c++17",)
_LEAF_BYTES = 1024
_HASH_THREADS = 128
_JOIN_THREADS = 512
_SELF_TEST_SIZES = (0, 1, 63, 64, 65, 1023, 1024, 1025, 2048, 3073, 31744, 102400, (1 << 20) + 7)
_SELF_TEST_BYTES = max(_SELF_TEST_SIZES) + 16


def source() -> str:
    return resources.files(__package__).joinpath("kernels.cu").read_text()


def _table(*columns: ArrayLike) -> NDArray[np.uint64]:
    return np.stack(np.broadcast_arrays(*(np.asarray(c, np.uint64) for c in columns)), axis=1)


class Kernels:
    def __init__(self) -> None:
        module = cupy.RawModule(code=source(), options=OPTIONS)
        self._hash = module.get_function("hash_messages")
        self._join = module.get_function("join_planes")

    def hash(self, stream: Stream, addresses: ArrayLike, sizes: ArrayLike) -> Digests:
        """Return the BLAKE3 digest of each range of device memory, in one launch."""
        leaves = np.maximum(1, -(-np.asarray(sizes, np.int64) // _LEAF_BYTES))
        ends = np.cumsum(leaves)
        total = int(ends[-1])
        digests = np.empty((len(leaves), DIGEST_BYTES), np.uint8)
        results = stream.scratch("digests", digests.nbytes)
        arguments = (
            stream.upload_table("messages", _table(addresses, sizes, ends - leaves)),
            len(leaves),
            total,
            stream.scratch("nodes", DIGEST_BYTES * total),
            stream.scratch("arrived", 4 * total, zeroed=True),
            results,
        )
        _launch(stream, self._hash, -(-total // _HASH_THREADS), _HASH_THREADS, arguments)
        stream.download(digests, results)
        return digests

    def join(
        self,
        stream: Stream,
        targets: ArrayLike,
        sizes: ArrayLike,
        widths: ArrayLike,
        sources: ArrayLike,
    ) -> None:
        """Interleave byte planes. A target of width `n` takes the next `n` planes in `sources`."""
        joins = _table(targets, sizes, widths, 0)
        joins[:, 3] = np.cumsum(joins[:, 2]) - joins[:, 2]
        arguments = (
            stream.upload_table("joins", joins),
            stream.upload_table("planes", np.asarray(sources, np.uint64)),
        )
        _launch(stream, self._join, len(joins), _JOIN_THREADS, arguments)


def _launch(
    stream: Stream, kernel: Any, blocks: int, threads: int, arguments: tuple[int, ...]
) -> None:
    with stream.handle:
        kernel((blocks,), (threads,), tuple(map(np.uint64, arguments)))


_tested: dict[int, Kernels | None] = {}
_testing = threading.Lock()


def kernels_for(stream: Stream) -> Kernels | None:
    """Return the kernels for a stream's GPU, or None if compiling or the self-test fails.

    A lack of memory does not mean that they are broken. It gives None only for this call.
    """
    with _testing:
        if stream.gpu not in _tested:
            try:
                stream.scratch("self-test", _SELF_TEST_BYTES)  # on a full GPU, fail quickly
                kernels = Kernels()
                problem = _self_test(kernels, stream)
            except Exception as error:
                if is_out_of_memory(error):
                    return None
                problem = f"{type(error).__name__}: {error}"
            _tested[stream.gpu] = None if problem else kernels
            if problem:
                warnings.warn(
                    f"casstore's kernels do not work on cuda:{stream.gpu} ({problem}). "
                    "Data is checked on the host instead, which is slower.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return _tested[stream.gpu]


def _self_test(kernels: Kernels, stream: Stream) -> str | None:
    pattern = (np.arange(_SELF_TEST_BYTES) % 251).astype(np.uint8)
    base = stream.upload_table("self-test", pattern)
    cases = [(offset, size) for offset in (0, 1, 2, 3, 4) for size in _SELF_TEST_SIZES]
    found = kernels.hash(
        stream, [base + offset for offset, _ in cases], [size for _, size in cases]
    )
    for (offset, size), digest in zip(cases, found, strict=True):
        if digest.tobytes() != blake3(pattern[offset : offset + size].data).digest():
            return f"wrong digest for {size} bytes"
    joined = np.empty(4 * 1000, np.uint8)
    kernels.join(stream, [base + 8192], [joined.size], 4, [base + 1001 * k for k in range(4)])
    stream.download(joined, base + 8192)
    if not np.array_equal(joined.reshape(-1, 4).T, pattern[:4004].reshape(4, 1001)[:, :1000]):
        return "wrong byte planes"
    return None


def hash_on_device(stream: Stream, spans: list[DeviceSpan]) -> list[str] | None:
    """Return the digest of each span, or None if the kernels do not work or have no memory."""
    addresses, sizes = [span.address for span in spans], [span.size for span in spans]
    if (kernels := kernels_for(stream)) is not None:
        with unless_out_of_memory():
            return [digest.tobytes().hex() for digest in kernels.hash(stream, addresses, sizes)]
    return None


def hash_on_host(buffers: list[Memory]) -> list[str]:
    return [chunk.digest for chunk in engine.hash([buffer.data for buffer in buffers])]


def hash_spans(stream: Stream, spans: list[DeviceSpan]) -> list[str]:
    """Hash device memory on the GPU if possible, and otherwise copy it back to hash it.

    `stream` must be a load's stream, because this borrows streams of the other kinds.
    """

    def copy_back(batch: list[DeviceSpan], size: int) -> list[str]:
        with batch_stream(stream.gpu, size) as staging:
            return hash_on_host(Staged(staging, batch).download())

    if (digests := hash_on_device(stream, spans)) is not None:
        return digests
    return list(chain.from_iterable(map_batches(copy_back, spans, lambda span: span.size)))
