"""Reads stored objects and patched chunks, and checks them."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial

import numpy as np
from blake3 import blake3

from casstore._engine.jobs import Check, Files, Folder, OpenFile, Read
from casstore._engine.python import codec, patches
from casstore._format import digests, frames
from casstore._format.checksums import BLOCK_BYTES, checksums_between, checksums_of
from casstore._format.chunks import Chunk
from casstore._runtime import mappings
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import File, read_exactly
from casstore._runtime.memory import Data, Memory, as_memory
from casstore.errors import CorruptError

_KEPT_PACKS = 32


def is_valid(
    checksums: bytes,
    find_checksums: Callable[[], bytes],
    digest: bytes,
    find_digest: Callable[[], bytes],
) -> bool:
    """Return whether content is valid. If its checksums fail or are absent, its digest decides."""
    return bool(checksums and find_checksums() == checksums) or find_digest().startswith(digest)


class StoredObject:
    """An open object, raw or compressed."""

    def __init__(self, file: OpenFile, size: int, file_bytes: int = 0) -> None:
        self.file, self.size, self.file_bytes = file, size, file_bytes

    def read_into(self, out: Memory, start: int, *, check_frames: bool = False) -> None:
        if (index := self.file.frames) is None:
            check_cancelled()
            return self._read_file(out, start)
        step, stop = index.block_bytes, start + out.size
        for at in range(start - start % step, stop, step):
            check_cancelled()
            first, last = index.span_of(at, at + 1)
            self._read_file(stored := np.empty(last - first, np.uint8), first)
            block = codec.decode(index, at // step, stored, check_frames=check_frames)
            low, high = max(at, start), min(at + step, stop)
            out[low - start : high - start] = block[low - at : high - at]
        return None

    def check_everything(self, digest: str) -> None:
        hasher = blake3()
        step = BLOCK_BYTES if self.file.frames is None else self.file.frames.block_bytes
        for at in range(0, self.size, step):
            block = np.empty(min(step, self.size - at), np.uint8)
            self.read_into(block, at, check_frames=True)
            hasher.update(block.data)
        if hasher.hexdigest() != digest:
            raise CorruptError("does not match its digest")

    def _read_file(self, out: Memory, offset: int) -> None:
        if isinstance(data := self.file.data, int):
            is_whole = read_exactly(data, out, offset) == out.size
        else:
            start = offset - self.file.offset
            if is_whole := 0 <= start <= len(data) - out.size:
                out[:] = as_memory(data)[start : start + out.size]
        if not is_whole:
            raise CorruptError("is cut short")


@contextmanager
def open_object(place: str | OpenFile, digest: str, size: int | None) -> Iterator[StoredObject]:
    if isinstance(place, OpenFile):
        yield StoredObject(place, size or 0)
        return
    with File(place, place) as file:
        index = frames.read_index(file, digest, os.path.splitext(place)[1])
        if size not in (None, found := file.size if index is None else index.size):
            raise CorruptError("has the wrong size")
        yield StoredObject(OpenFile(file.fd, index), found, file.size)


class Reader:
    """Reads the chunks of one batch. Its threads share the packs of patches that it has read."""

    def __init__(self, files: Files, check: Check) -> None:
        self._files, self._check = files, check
        self._shared_pack = lru_cache(_KEPT_PACKS)(partial(_read_pack, files, check))
        self._reading_pack = threading.Lock()

    def read(self, job: Read) -> None:
        chunk, out, start, stop, cuts, applied = job
        is_patched = chunk.recipe is not None or applied is not None
        first, last = start, stop
        if is_patched or self._check is Check.DIGEST:
            first, last = 0, chunk.size
        elif self._check is Check.CHECKSUMS:
            first, last = start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, chunk.size)
        is_direct = cuts is None and out.size == chunk.size
        content = out if is_direct else np.empty(chunk.size, np.uint8)

        def fill(first: int, last: int) -> None:
            with self._open(chunk.whole) as stored:
                check_frames = self._check is Check.FRAMES and not is_patched
                stored.read_into(content[first:last], first, check_frames=check_frames)

        def whole_content() -> Memory:
            if last - first < chunk.size:
                fill(0, chunk.size)
            return content

        if applied is None:
            fill(first, last)
        for pack, at, size, _ in chunk.patches[applied:]:
            patches.apply(memoryview(self._pack(pack, size))[at : at + size], content)
        self._require_valid(chunk, content[first:last], first, whole_content)
        if cuts is not None:
            for cut in cuts:
                cut.copy(content, out[: cut.size])
                out = out[cut.size :]
        elif not is_direct:
            out[:] = content[start:stop]

    def map(self, job: Read) -> bool:
        """Map the file of a whole raw chunk over `job.out`. Return whether that was possible."""
        chunk, out = job.chunk, job.out
        if chunk.recipe is not None or job.cuts is not None or out.size != chunk.size:
            return False
        with self._open(chunk) as stored:
            fd, index = stored.file.data, stored.file.frames
            if index is not None or not isinstance(fd, int) or not mappings.map_file(fd, out):
                return False
            if self._check is not Check.NOTHING:
                if mappings.populate(out):
                    self._require_valid(chunk, out, 0, lambda: out)
                else:  # a read raises an error where touching the pages would raise SIGBUS
                    stored.check_everything(chunk.digest)
        return True

    def _require_valid(
        self, chunk: Chunk, blocks: Memory, start: int, whole_content: Callable[[], Memory]
    ) -> None:
        if self._check in (Check.NOTHING, Check.FRAMES):
            return
        checksums = chunk.checksums if self._check is Check.CHECKSUMS else b""
        if not is_valid(
            checksums_between(checksums, start, start + blocks.size),
            lambda: checksums_of(blocks.data),
            bytes.fromhex(chunk.digest),
            lambda: blake3(whole_content().data).digest(),
        ):
            raise CorruptError("does not match its digest")

    def _open(self, chunk: Chunk) -> AbstractContextManager[StoredObject]:
        if not isinstance(self._files, Folder):
            return open_object(self._files[chunk.digest], chunk.digest, chunk.size)
        stem = digests.path_of(self._files.path, chunk.digest)
        for suffix in digests.SUFFIXES:
            if os.path.exists(stem + suffix):
                return open_object(stem + suffix, chunk.digest, chunk.size)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), stem)

    def _pack(self, pack: Chunk, patch_bytes: int) -> Data:
        if not isinstance(self._files, Folder):
            data = self._files[pack.digest].data
            assert not isinstance(data, int)
            return data
        if patch_bytes == pack.size:  # no other chunk needs it, and it may be large
            return _read_pack(self._files, self._check, pack)
        with self._reading_pack:
            return self._shared_pack(pack)


def _read_pack(files: Files, check: Check, pack: Chunk) -> Data:
    Reader(files, check).read(Read.whole(pack, content := np.empty(pack.size, np.uint8)))
    return content.data
