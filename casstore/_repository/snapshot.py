"""One version of a name, and the interpretation of errors that occur while it is read."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from casstore._format.chunks import Chunk
from casstore._format.dtypes import ITEM_BYTES
from casstore._format.slices import Piece, Selection, plan
from casstore._format.tree import Node, Tensor, node_at, path_of
from casstore._repository.manifests import ManifestFile, Manifests, check_version
from casstore._repository.objects.base import MissingObjectError, Objects
from casstore._repository.objects.reading import ChunkReader
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.memory import Memory, as_memory
from casstore._runtime.progress import advance
from casstore.errors import CasStoreError, ConflictError, CorruptError

R = TypeVar("R")

ATTEMPTS = 8
_GATHER_BYTES = 64 << 20  # the most temporary memory for joining shards


class ReplacedError(ConflictError):
    """A version was replaced or deleted, and its chunks were collected, while it was in use."""


def retrying(attempt: Callable[[], R]) -> R:
    """Repeat a read whose version was collected. That can happen because readers take no lock."""
    for _ in range(ATTEMPTS):
        try:
            return attempt()
        except ReplacedError:
            continue
    raise ConflictError(
        f"the value was replaced and collected {ATTEMPTS} times while being read: "
        "try again, or run gc less often"
    )


def damaged(name: str, cause: CorruptError, subject: str | None = None) -> CorruptError:
    """Return the error for a name that references a damaged file."""
    error = CorruptError(f"{subject or repr(name)} is damaged: {cause}")
    error.name, error.path, error.digest = name, cause.path, cause.digest
    return error


class Snapshot:
    """A manifest in memory. Later writes to its name do not change it."""

    def __init__(
        self, manifests: Manifests, chunks: Objects, stored: ManifestFile, verify: bool
    ) -> None:
        self._manifests = manifests
        self.chunks = chunks
        self.stored = stored
        self.manifest = stored.manifest
        self.name, self.version = stored.manifest.name, stored.manifest.version
        self._verify = verify
        self._inline: Memory | None = None
        self._reader = ChunkReader(chunks)

    def read_inline(self) -> Memory:
        """Return the verified inline tensors, reading them first if necessary."""
        if self._inline is None:
            stored: ManifestFile | None = self.stored
            if self.stored.inline is None:
                stored = self._manifests.read_at(self._manifests.path_of(self.name), inline=True)
            if stored is None or stored.manifest.version != self.version:
                raise self._replaced()
            if self._verify or self.chunks.verify:
                by_checksum = self.chunks.by_checksum and not self._verify
                stored.check_inline(by_checksum=by_checksum)
            self._inline = as_memory(stored.inline or b"")
        return self._inline

    def require_version(self, wanted: str | None) -> None:
        check_version(self.manifest, wanted)

    def node(self, key: object = ()) -> Node:
        return node_at(self.name, self.manifest.value, path_of(key))

    def stream(
        self, tensor: Tensor, selection: Selection | None = None, inline: bytes | None = None
    ) -> list[Callable[[], Memory]]:
        """Return one function for each piece of a tensor. Each reads and verifies its piece.

        The functions may be called on any thread. `inline` is the content of an inline tensor that
        is stored outside this manifest.
        """
        if tensor.shards:
            return self._stream_shards(tensor, selection or Selection(tensor.spec.shape, ...))
        own = inline is None and tensor.inline_at is not None
        content = self.read_inline() if own else as_memory(inline or b"")
        return self.reads_of(plan(tensor, content, selection))

    def _stream_shards(self, tensor: Tensor, selection: Selection) -> list[Callable[[], Memory]]:
        item = ITEM_BYTES[tensor.spec.dtype]

        def read(band: Selection) -> Memory:
            self.gather(tensor, band, out := np.empty(math.prod(band.shape) * item, np.uint8))
            return out

        return [partial(read, band) for band in selection.bands(BUFFER_BYTES // item)]

    def gather(self, tensor: Tensor, selection: Selection, out: Memory) -> None:
        """Fill `out` with a selection from a tensor that is stored in shards."""
        item = ITEM_BYTES[tensor.spec.dtype]
        for band in selection.bands(_GATHER_BYTES // item):
            size = math.prod(band.shape) * item
            reads, copies = [], []
            for pieces, view in band.in_shards(tensor, out[:size]):
                if not (buffer := view).flags.c_contiguous:
                    copies.append((view, buffer := np.empty(view.shape, np.uint8)))
                flat = buffer.reshape(-1)
                reads += [(piece, flat[piece.offset :][: piece.size]) for piece in pieces]
            self._reader.fill(reads)
            for view, buffer in copies:
                view[...] = buffer
            out = out[size:]

    def reads_of(self, pieces: list[Piece]) -> list[Callable[[], Memory]]:
        """Like `stream`, for pieces that are planned already."""
        # Damage in the middle of a stream can only break it off. So read chunks that have failed
        # before now, while the caller can still report a proper error.
        for piece in pieces if self.chunks.suspects else ():
            if isinstance(piece.content, Chunk) and piece.content in self.chunks.suspects:
                self.chunks.suspects.discard(piece.content)
                self._read(piece)
        return [partial(self._read, piece) for piece in pieces]

    def _read(self, piece: Piece) -> Memory:
        advance(piece.size)
        if not isinstance(chunk := piece.content, Chunk):
            return piece.extract(chunk)
        try:
            return self._reader.take(chunk, piece)
        except CorruptError:
            self.chunks.suspects.add(chunk)
            raise

    def explain(self, error: CorruptError) -> CasStoreError | None:
        """Return the error to report for this version, or None if it is not affected."""
        if error.name or all(chunk.digest != error.digest for chunk in self.manifest.chunks):
            return None
        is_missing = isinstance(error, MissingObjectError)
        if is_missing and not self._manifests.is_at(self.name, self.version):
            return self._replaced()
        return damaged(self.name, error)

    def _replaced(self) -> ReplacedError:
        return ReplacedError(
            f"{self.name!r} was replaced and collected while being read: load it again"
        )
