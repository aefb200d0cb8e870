"""Launches the kernels of `kernels.cu`, after they have passed a self-test on the device."""

import threading
import warnings
from importlib import resources
from typing import Any

import cupy
import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike, NDArray

from casstore._format.digests import DIGEST_BYTES
from casstore._gpu.streams import Stream
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.memory import DeviceSpan

Digests = NDArray[np.uint8]
"""An array with one digest in each row."""

OPTIONS = ("--std=c++17",)
_LEAF_BYTES = 1024
_HASH_THREADS = 128
_JOIN_THREADS = 512
_SELF_TEST_SIZES = (0, 1, 63, 64, 65, 1023, 1024, 1025, 2048, 3073, 31744, 102400, (1 << 20) + 7)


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
    """Return the kernels for a stream's GPU, or None if compiling or the self-test fails."""
    with _testing:
        if stream.gpu not in _tested:
            try:
                kernels = Kernels()
                problem = _self_test(kernels, stream)
            except Exception as error:
                if isinstance(error, MemoryError) or "MemoryAllocation" in str(error):
                    raise  # a lack of memory does not mean that the kernels are broken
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
    pattern = (np.arange(max(_SELF_TEST_SIZES) + 16) % 251).astype(np.uint8)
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


def hash_spans(stream: Stream, spans: list[DeviceSpan]) -> list[str]:
    """Hash device memory on the GPU if the kernels work, and otherwise on the host."""
    addresses, sizes = [span.address for span in spans], [span.size for span in spans]
    if (kernels := kernels_for(stream)) is not None:
        return [digest.tobytes().hex() for digest in kernels.hash(stream, addresses, sizes)]
    digests = []
    for address, size in zip(addresses, sizes, strict=True):
        hasher = blake3()
        for start in range(0, size, BUFFER_BYTES):
            stream.download(piece := stream.host(min(BUFFER_BYTES, size - start)), address + start)
            hasher.update(piece.data)
        digests.append(hasher.hexdigest())
    return digests
