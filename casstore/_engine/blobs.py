"""Blobs: whole, in batches, and as streams."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from blake3 import blake3

from casstore._engine.parts import Parts
from casstore._engine.saving import SMALL_BYTES
from casstore._format import codec, digests, frames, limits
from casstore._runtime import task
from casstore._runtime.budget import BUFFER_BYTES, scratch
from casstore._runtime.memory import Data, Memory, as_memory
from casstore._runtime.threads import compute_width, parallel_map
from casstore._storage.base import Writer
from casstore._storage.content import Content
from casstore._storage.objects import shrank
from casstore._storage.staging import StagedFile
from casstore.errors import MismatchError, NotFoundError

BATCH_BYTES = 4 << 20
_ENCODE_BYTES = 512 << 10
_NO_HOP_BYTES = 64 << 10


def as_data(data: Any) -> Data:
    """`bytes` stay as they are, and other buffers become flat views."""
    if type(data) is bytes:
        return data
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        hint = ": encode it first" if isinstance(data, str) else ""
        raise TypeError(f"a blob is made of bytes, not {type(data).__name__}{hint}") from None
    if view.format == "O":
        raise TypeError("a blob is made of bytes, not of an array of Python objects")
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


def put_many(parts: Parts, datas: list[Data]) -> list[str]:
    small_files = sum(len(data) <= SMALL_BYTES for data in datas)
    claims: dict[str, object] = {}
    with parts.writer(small_files) as writer:

        def add(data: Data) -> str:
            digest = digests.digest_of(data)
            if claims.setdefault(digest, claim := object()) is claim:
                parts.blobs.add(writer, digest, data)
            return digest

        def put(data: Data) -> str:
            if len(data) > BUFFER_BYTES:
                return ""
            if type(data) is bytes and len(data) <= SMALL_BYTES:
                return add(data)
            with scratch(len(data)) as private:  # the caller may change its buffer meanwhile
                private[:] = as_memory(data)
                return add(private.data)

        # Without a sync for each file, small files keep Python busy, and threads only contend.
        width = (
            1 if small_files == len(datas) and not writer.waits_for_each_file else parts.io_width()
        )
        found = parallel_map(put, datas, width)
        writer.flush()
    return [digest or put_pieces(parts, [data]) for digest, data in zip(found, datas, strict=True)]


def put_pieces(
    parts: Parts, pieces: Iterable[Any], max_bytes: int | None = None, expected: str | None = None
) -> str:
    upload = Upload(parts, max_bytes, expected)
    try:
        for piece in pieces:
            for batch in upload.gather(piece):
                upload.write(batch)
        return upload.finish()
    finally:
        upload.close()


class Upload:
    """A blob that arrives in pieces. It holds no lock that could keep anyone waiting."""

    def __init__(self, parts: Parts, max_bytes: int | None, expected_digest: str | None) -> None:
        if max_bytes is not None and max_bytes < 0:
            raise ValueError("max_bytes cannot be negative")
        self._limit = min(limit for limit in (limits.DECODED_BYTES, max_bytes) if limit is not None)
        self._expected = None if expected_digest is None else digests.parse_digest(expected_digest)
        self._blobs = parts.blobs
        self._writer: Writer = parts.writer()
        self._hasher = blake3()
        self._gathered = bytearray()
        self._size = 0
        self._file: StagedFile | None = None
        self._entries: bytearray | None = None  # of the frames, if the file is compressed

    def gather(self, piece: Any) -> Iterator[Data]:
        """Copy a piece in, and give the batches that it completes. Touches no file."""
        rest = memoryview(as_data(piece))
        self._size += len(rest)
        limits.enforce("the size of the blob in bytes", self._size, self._limit)
        while len(rest) >= (room := BATCH_BYTES - len(self._gathered)):
            if room == BATCH_BYTES and type(piece) is bytes:
                yield rest[:room]
            else:
                self._gathered += rest[:room]
                batch, self._gathered = self._gathered, bytearray()
                yield batch
            rest = rest[room:]
        self._gathered += rest

    def write(self, batch: Data) -> None:
        task.checkpoint()
        steps: list[Callable[[], object]] = [
            partial(self._append, as_memory(batch)),
            partial(self._hasher.update, batch),
        ]
        parallel_map(lambda step: step(), steps, compute_width())
        task.advance(len(batch))

    def finish(self) -> str:
        digest = self._hasher.copy().update(self._gathered).hexdigest()
        if self._expected not in (None, digest):
            raise MismatchError(f"the stream has the digest {digest}, not {self._expected}")
        if self._file is None:
            self._blobs.add(self._writer, digest, self._gathered)
        else:
            file = self._append(as_memory(self._gathered))
            if self._entries is not None:
                file.write([frames.encode_index(self._entries, digest, self._size, 1)])
            suffix = digests.RAW if self._entries is None else digests.ZSTD
            self._blobs.add_staged(self._writer, digest, self._size, lambda: (file, suffix))
        self._writer.flush()
        task.advance(len(self._gathered))
        self.close()  # at once: an async caller's own close waits behind other calls
        return digest

    def close(self) -> None:
        if self._file is not None:
            self._file.release()
        self._writer.close()

    def _append(self, batch: Memory) -> StagedFile:
        """The first batch decides whether the file is compressed."""
        first = self._file is None
        file = self._file = self._file or self._writer.create()
        encoded = codec.Encoded()
        if self._entries is not None or (first and self._blobs.compress):
            runs = [batch[at : at + _ENCODE_BYTES] for at in range(0, batch.size, _ENCODE_BYTES)]
            for run in parallel_map(lambda run: codec.encode(run, None), runs, compute_width()):
                encoded.frames += run.frames
                encoded.entries += run.entries
            if first and shrank(encoded, batch.size):
                self._entries = bytearray()
        if self._entries is None:
            file.write([batch.data])
        else:
            file.write(encoded.frames)
            self._entries += encoded.entries
        return file


def open_blob(parts: Parts, digest: str) -> Content:
    if (content := parts.blobs.find(digest)) is None:
        raise not_found(parts, digest)
    return content


def get(parts: Parts, digest: str) -> bytes:
    with open_blob(parts, digest) as content:
        return content.read(verify=parts.verify)


def get_many(parts: Parts, wanted: list[str]) -> list[bytes]:
    # What the kernel has cached is faster on one thread than on many that contend for Python.
    found = [get_if_cached(parts, digest) for digest in wanted]
    missing = [digest for digest, data in zip(wanted, found, strict=True) if data is None]
    fetched = iter(parallel_map(lambda digest: get(parts, digest), missing, parts.io_width()))
    return [next(fetched) if data is None else data for data in found]


def get_if_cached(parts: Parts, digest: str) -> bytes | None:
    """A small, sound, raw blob, if it can be had without waiting for the disk."""
    data = parts.storage.read_if_cached(digests.path_of(parts.blobs.tree, digest), _NO_HOP_BYTES)
    if data is None or (parts.verify and digests.digest_of(data) != digest):
        return None
    return data


def stream(parts: Parts, digest: str) -> Generator[bytes, None, None]:
    with open_blob(parts, digest) as content:
        task.begin("reading", content.size)
        left = content.size
        for piece in content.pieces(verify=parts.verify):
            task.advance(piece.size)
            if (left := left - piece.size) == 0:
                content.file.release()  # so that a small blob's stream holds none between steps
            yield piece.tobytes()


def delete(parts: Parts, digest: str) -> None:
    with parts.writer() as writer:
        removed = False
        for at in reversed(parts.blobs.present(digest)):
            with suppress(FileNotFoundError):
                writer.remove(at.path)
                removed = True
        if not removed:
            raise not_found(parts, digest)


def not_found(parts: Parts, digest: str) -> NotFoundError:
    return NotFoundError(f"there is no blob {digest} in {parts.storage.root}")
