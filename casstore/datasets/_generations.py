"""Commits the heads and segments of shards, and finds out whether all shards are sealed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from blake3 import blake3

from casstore._core import (
    Chunk,
    Dependencies,
    Generation,
    Generations,
    Pack,
    Repository,
    Shard,
    Transaction,
    encode_pack,
    encode_segment,
    encode_shard,
    short_hash,
)
from casstore.datasets._fields import locate_fields
from casstore.errors import CorruptError

_CHUNKS_PER_SEGMENT = 256
_HINT_BYTES = 2
_COLUMNS_FROM_BYTES = 512  # smaller records cost little more to read than their index


def lock_name(prefix: str, key: str) -> str:
    return f"{prefix}-{blake3(key.encode('utf-8', 'surrogatepass')).hexdigest(16)}"


class WritableGenerations(Generations):
    """Adds the operations that only the writers of datasets need."""

    def __init__(self, repository: Repository) -> None:
        super().__init__(repository.manifests)
        self._repository = repository

    def add_pack(
        self,
        transaction: Transaction,
        shard: Shard,
        records: Sequence[tuple[bytes, bytearray]],
        large: Sequence[Chunk],
    ) -> Shard:
        """Store (layout, record) pairs as a pack, and return the shard with it, not yet committed.

        `large` has the stored chunks of the records' large tensors.
        """
        if not records:
            return shard
        has_columns = sum(len(record) for _, record in records) >= _COLUMNS_FROM_BYTES * len(
            records
        )
        data, index, large_keys = encode_pack(
            records, locate_fields(records) if has_columns else None
        )
        chunks = [*large, transaction.put_bytes(data, 1)]
        pack = Pack(chunks[-1], len(records), len(index), short_hash(index).hex(), large_keys)
        return replace(
            shard,
            count=shard.count + len(records),
            nbytes=shard.nbytes + sum(chunk.size for chunk in chunks),
            packs=[*shard.packs, pack],
            chunks=shard.chunks + chunks,
        )

    def commit_shard(
        self, transaction: Transaction, generation: Generation, shard: Shard, chunks: list[Chunk]
    ) -> Shard:
        """Replace a head, which starts to reference `chunks`, and return the new shard.

        Raise `ConflictError` if the head is no longer at `shard.version`.
        """
        # With several shards, readers need segment 0 to tell a lost head from an unopened shard.
        needs_first_segment = generation.shards > 1 and shard.chunks and not shard.segments
        if needs_first_segment or len(shard.chunks) >= _CHUNKS_PER_SEGMENT:
            self._commit_segment(transaction, shard)
            shard = replace(shard, segments=shard.segments + 1, packs=[], chunks=[])
        head, condition = encode_shard(shard), (shard.version is not None, shard.version)
        committed = transaction.commit(
            shard.name, head, b"", *condition, tree=self.manifests, needs=Dependencies(chunks)
        )
        return replace(shard, version=committed.version)

    def _commit_segment(self, transaction: Transaction, shard: Shard) -> None:
        """Write the next segment. It may replace a dead writer's, but never a later writer's."""
        name, overwrite, version = shard.segment_name(shard.segments), True, None
        with suppress(CorruptError):
            existing = self.manifests.find(name)
            overwrite, version = existing is not None, existing.version if existing else None
        self.manifests.check_condition(shard.name, shard.version is not None, shard.version)
        segment = encode_segment(shard)
        transaction.commit(name, segment, b"", overwrite, version, tree=self.manifests)

    def sync_heads(self, shards: list[Shard], transaction: Transaction) -> None:
        """Make the heads of `shards` durable. Their own writers may still be syncing them."""
        for shard in shards:
            transaction.keep_manifest(shard.name, self.manifests)
        transaction.flush()

    def sealed_shards(self, name: str, generation: Generation, own: int) -> list[Shard] | None:
        """Return all shards of a generation if all are sealed, and otherwise None.

        The search stops at the first open shard. It tries the shard that this machine last found
        open, and then the neighbours of shard `own`. So all writers together read only a few heads
        for each shard, in whatever order they close.
        """
        count, read = generation.shards, partial(self.shard, name, generation)
        if count == 1:
            return [shard] if (shard := read(0)).sealed else None
        # The file is not locked, because any content is a valid hint.
        with self._repository.lock(lock_name("open-shard", name)) as hint:
            last_open = int.from_bytes(os.pread(hint.fd, _HINT_BYTES, 0), "little") % count
            if not read(last_open).sealed:
                return None
            shards: list[Shard] = []
            for numbers in _nearest_first(own, count, self._concurrency):
                group = self._repository.parallel_map(read, numbers)
                if unsealed := [shard.number for shard in group if not shard.sealed]:
                    with suppress(OSError):
                        os.pwrite(hint.fd, unsealed[0].to_bytes(_HINT_BYTES, "little"), 0)
                    return None
                shards += group
        return shards


def _nearest_first(own: int, count: int, max_group: int) -> Iterator[list[int]]:
    """Yield own, own + 1, own - 1 and so on, modulo `count`, in groups that grow to `max_group`."""
    start = 0
    while start < count:
        stop = min(count, start + max(1, min(start, max_group)))
        yield [(own + ((n + 1) // 2 if n % 2 else -(n // 2))) % count for n in range(start, stop)]
        start = stop
