"""Finds out whether all shards of a generation are sealed, without reading them all each time."""

import os
from collections.abc import Iterator
from contextlib import suppress

from blake3 import blake3

from casstore._core import Generation, Repository, Shard

_HINT_BYTES = 2
_BURST = 32


def sealed_shards(
    repository: Repository, name: str, generation: Generation, own: int
) -> list[Shard] | None:
    """Every shard if all are sealed, or else None. `own` is the one to search from.

    One open shard is proof enough. The last that this machine found is tried first, and then the
    nearest, so all writers together read a few heads for each shard, in whatever order they close.
    """
    count, generations = generation.shards, repository.generations

    def read(number: int) -> Shard:
        return generations.head(name, generation, number)[0]

    if count == 1:
        return [shard] if (shard := read(0)).sealed else None
    key = blake3(name.encode("utf-8", "surrogatepass")).hexdigest(16)
    with repository.local.lock(f"open-shard-{key}") as hint:  # any content will do, so no lock
        likely = int.from_bytes(os.pread(hint.fd, _HINT_BYTES, 0), "little") % count
        if not read(likely).sealed:
            return None
        shards: list[Shard] = []
        for numbers in _nearest_first(own, count, _BURST if repository.concurrency > 1 else 1):
            found = repository.parallel_map(read, numbers)
            if (still_open := next((each for each in found if not each.sealed), None)) is not None:
                with suppress(OSError):
                    os.pwrite(hint.fd, still_open.number.to_bytes(_HINT_BYTES, "little"), 0)
                return None
            shards += found
    return shards


def _nearest_first(own: int, count: int, most: int) -> Iterator[list[int]]:
    """The numbers below `count`, outwards from `own`, in groups that grow to `most`."""
    start = 0
    while start < count:
        steps = range(start, start := min(count, start + max(1, min(start, most))))
        yield [(own + (step + 1) // 2 * (1 if step % 2 else -1)) % count for step in steps]
