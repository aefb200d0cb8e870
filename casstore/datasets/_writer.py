"""Writes one shard of a dataset."""

import fcntl
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from casstore._engine.async_store import AsyncStore, blocking
from casstore._engine.info import Info
from casstore._engine.saving import CHUNK_BYTES, store_chunks
from casstore._engine.store import Store
from casstore._format import names
from casstore._format.datasets import MAX_SHARDS, Pack
from casstore._format.digests import digest_of
from casstore._format.packs import PackBuilder, short_hash
from casstore._format.tree import Chunk
from casstore._storage import locks
from casstore.datasets import _roots, _specs
from casstore.datasets._errors import DatasetError, reporting_replacement, whole_number
from casstore.datasets._layouts import Element
from casstore.errors import CasStoreError, ConflictError

PACK_BYTES = CHUNK_BYTES
_MESSAGE_CHARS = 4096


class DatasetWriter:
    """Appends elements to shard `shard` of `shards`. Other processes may write the others.

    With `resume`, it carries on after the `count` elements that are already there. Without, it
    starts the dataset anew, and the old one stays in place until the new one is complete.

    Leaving `with` seals the shard. After an exception it keeps what was appended, and marks the
    shard as failed, which readers see until a writer resumes it.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        shard: int = 0,
        shards: int = 1,
        spec: Any = None,
        resume: bool = True,
    ) -> None:
        shards = whole_number("shards", shards, least=1, below=MAX_SHARDS + 1)
        shard = whole_number("shard", shard, below=shards)
        given = None if spec is None else _specs.encode(spec)
        self._parts = parts = blocking(store)._parts
        self._name = names.check_name(name)
        self._pack = PackBuilder()
        self._failure: BaseException | None = None
        parts.require_writable()
        key = digest_of(names.encode_text(f"{shard}/{name}"))[:32]
        self._ownership = locks.Lock(parts.storage.local, f"shard-{key}")
        try:
            if not self._ownership.try_take(fcntl.LOCK_EX):
                raise ConflictError(f"shard {shard} of the dataset {name!r} has a live writer")
            with reporting_replacement():
                self._open(shard, shards, given, resume)
        except BaseException:
            self._ownership.release()
            raise

    def _open(self, number: int, shards: int, given: Any, resume: bool) -> None:
        parts, name = self._parts, self._name
        self._generation = _roots.join(parts, name, number, shards, given, resume)
        if given is not None:
            self._generation = _roots.propose_spec(parts, name, self._generation.id, given, True)
            if self._generation.spec_given:  # the two must be the same
                _specs.require_fit(_specs.decode(given), _specs.decode(self._generation.spec))
                _specs.require_fit(_specs.decode(self._generation.spec), _specs.decode(given))
        self._shard = parts.generations.shard(name, self._generation, number)
        stored = self._shard.spec or self._generation.spec
        self._spec = None if stored is None else _specs.decode(stored)
        required = given or (self._generation.spec if self._generation.spec_given else None)
        self._required = None if required is None else _specs.decode(required)
        if self._required is not None:
            _specs.require_fit(self._spec, self._required)
        if not self._shard.sealed:
            self._commit(error=None)

    @property
    def count(self) -> int:
        """The elements in this shard, which is where to resume."""
        return self._shard.count + len(self._pack)

    def append(self, element: Any) -> None:
        """Add any value that `Store.save` takes. It is copied before this returns."""
        if not self._buffer(prepared := Element(element)):
            self._write(prepared)

    def flush(self) -> None:
        """Make all that was appended durable, and visible to readers."""
        self._require_open()
        if len(self._pack):
            self._commit()

    def close(self) -> None:
        """Flush, and seal the shard. The dataset is complete once all of its shards are sealed."""
        if self._ownership.fd < 0:
            return
        with self._ownership, reporting_replacement():
            if not self._shard.sealed:
                self._require_open()
                self._commit(sealed=True)
            _roots.complete_if_sealed(self._parts, self._name, self._generation)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        elif self._ownership.fd >= 0:
            # Whatever goes wrong here, the caller's own error matters more.
            with self._ownership, suppress(OSError, CasStoreError):
                self._mark_failed(error)

    def _mark_failed(self, error: BaseException) -> None:
        if self._shard.sealed:
            return
        if self._failure is not None:  # the commit may have landed all the same
            self._pack = PackBuilder()
            self._shard = self._parts.generations.shard(
                self._name, self._generation, self._shard.number
            )
        self._commit(error=f"{type(error).__name__}: {error}"[:_MESSAGE_CHARS].removesuffix(": "))

    def _require_open(self) -> None:
        if self._ownership.fd < 0:
            raise DatasetError(f"this writer of {self._name!r} is closed, or was forked")
        if self._failure is not None:
            raise DatasetError(
                f"a write to {self._name!r} has failed: resume with a new writer"
            ) from self._failure

    def _buffer(self, element: Element) -> bool:
        """Take the element if that needs no I/O."""
        self._require_open()
        if self._shard.sealed:
            raise DatasetError(
                f"shard {self._shard.number} of {self._name!r} is sealed: "
                "pass resume=False to write the dataset anew"
            )
        if self._spec is None or element.large or self._is_full_with(element):
            return False
        self._spec = self._spec_with(element)
        self._pack.add(element.layout(), element.record)
        return True

    def _is_full_with(self, element: Element) -> bool:
        return self._pack.size + len(element.record) > PACK_BYTES - 4096 and len(self._pack) > 0

    def _spec_with(self, element: Element) -> Any:
        found = _specs.spec_of(element.root)
        if self._required is not None:
            _specs.require_fit(found, self._required)
        return self._spec if self._generation.spec_given else _specs.widen(self._spec, found)

    def _write(self, element: Element) -> None:
        if self._spec is None:
            first = _specs.encode(_specs.spec_of(element.root))
            with reporting_replacement():
                self._generation = _roots.propose_spec(
                    self._parts, self._name, self._generation.id, first, False
                )
            self._spec = _specs.decode(self._generation.spec)
            if self._generation.spec_given:
                self._required = self._spec
        spec = self._spec_with(element)
        if self._is_full_with(element):
            self._commit()
        self._spec = spec
        if element.large:
            self._commit(element)  # at once: only a manifest keeps its chunks from gc()
        else:
            self._pack.add(element.layout(), element.record)

    def _commit(self, large: Element | None = None, **changes: Any) -> None:
        parts, shard = self._parts, self._shard
        try:
            with (
                reporting_replacement(),
                parts.writer() as writer,
                parts.holding_off_collection(),
            ):
                parts.generations.require_listed(self._name, shard.generation)
                packs, chunks = [], []
                if large is not None:
                    store_chunks(parts, writer, large.large)
                    self._pack.add(large.layout(), large.record)
                    chunks = [chunk for tensor in large.large for chunk in tensor.chunks]
                if len(self._pack):
                    data, index = self._pack.build()
                    chunks.append(chunk := Chunk(digest_of(data), len(data)))
                    packs.append(Pack(chunk, len(self._pack), len(index), short_hash(index).hex()))
                    parts.chunks.add(writer, chunk.digest, data, 1)
                writer.flush()
                grown = replace(
                    shard,
                    count=self.count,
                    nbytes=shard.nbytes + sum(chunk.size for chunk in chunks),
                    spec=None if self._spec is None else _specs.encode(self._spec),
                    packs=shard.packs + packs,
                    chunks=shard.chunks + chunks,
                    **changes,
                )
                self._shard = parts.generations.commit_shard(writer, grown)
                self._pack = PackBuilder()
        except BaseException as error:
            self._failure = error
            raise


def save_dataset(
    store: Store | AsyncStore, name: str, elements: Iterable[Any], *, spec: Any = None
) -> Info:
    """Write a whole dataset. An old one of that name stays until then, and may be the source."""
    source = iter(elements)
    with DatasetWriter(store, name, spec=spec, resume=False) as writer:
        for element in source:
            writer.append(element)
    return blocking(store).info(name)
