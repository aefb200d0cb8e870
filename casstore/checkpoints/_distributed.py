"""One rank's part in saving a step: each rank stores its share, and rank 0 commits them all."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from blake3 import blake3

from casstore import BackgroundSave, Info, Store, TensorSpec
from casstore._core import (
    BUFFER_BYTES,
    Branch,
    Chunk,
    Flattened,
    Memory,
    MemorySource,
    Node,
    Path,
    PendingChunks,
    Repository,
    Save,
    Shape,
    Source,
    Tensor,
    engine,
    new_block,
    node_at,
    rebuild,
    tensors_in,
)
from casstore.checkpoints import _shards, _torch
from casstore.checkpoints._merging import Merger, Report, local_shards_in
from casstore.checkpoints._per_rank import RANKS
from casstore.checkpoints._ranks import Ranks
from casstore.checkpoints._states import find_leaves, is_stateful, map_leaves, with_state_dicts
from casstore.errors import CorruptError, NotFoundError


class Staging:
    """Keeps the memory of one save's copy for the next, since new pages are slow to touch."""

    def __init__(self) -> None:
        self._spare = deque[Memory](maxlen=1)

    def take(self, size: int) -> Memory:
        with suppress(IndexError):
            if (block := self._spare.pop()).size >= size:
                return block
            del block
        return new_block(size + size // 64)  # small items, such as a history, may grow

    def give_back(self, block: Memory) -> None:
        self._spare.append(block)

    def clear(self) -> None:
        self._spare.clear()


class RankState:
    """What one rank holds of a state. Making it copies no array."""

    def __init__(self, state: Any, ranks: Ranks, staging: Staging | None = None) -> None:
        self._staging = staging or Staging()
        self._ranks, layouts = ranks, _torch.Layouts()
        self._objects = {
            path
            for path, each in find_leaves(state, is_stateful).items()
            if not (_torch.is_module(each) or _torch.is_optimizer(each))
        }

        def localise(value: Any, path: Path) -> Any:
            is_sharded = _torch.is_dtensor(value)
            return layouts.shard_to_save(value, path, ranks.size) if is_sharded else value

        local = map_leaves(with_state_dicts(state), localise)
        if not isinstance(local, dict):
            raise TypeError(
                f"with distributed=True the state is a dict, not {type(local).__name__}"
            )
        if RANKS in local:
            raise ValueError(f"the key {RANKS!r} is reserved: remove it from the state")
        self._flattened = Flattened.of(local, root="state", ties=False)

    def save_in_background(
        self,
        store: Store,
        name: str,
        meta: Any,
        base: str | None,
        first: Callable[[], object] = object,
    ) -> BackgroundSave:
        """Copy the arrays, and queue the save, which begins by calling `first`.

        Only the `meta` and `base` of rank 0 count.
        """
        flattened, queue = self._flattened, store._background()
        flattened.meta = Flattened.of(None, meta).meta
        ranks, objects, staging, blocks = self._ranks, self._objects, self._staging, list[Memory]()

        def allocate(size: int) -> Memory:
            blocks.append(staging.take(size))
            return blocks[0]

        def write(repository: Repository, save: Save) -> Info:
            try:
                return _write(ranks, objects, first, repository, save)
            finally:
                staging.give_back(blocks.pop())

        with queue.ticket(name, base) as ticket:
            return queue.submit(ticket, flattened, True, None, write, allocate)


def _write(
    ranks: Ranks,
    objects: set[Path],
    first: Callable[[], object],
    repository: Repository,
    save: Save,
) -> Info:
    assert save.ticket is not None

    def commit(reports: list[Report]) -> Info:
        merged = Merger(reports)
        flattened = Flattened(merged.tree, save.flattened.meta)
        return repository.write(
            save.ticket, _shards.committing(save.name, flattened, merged.inline, overwrite=True)
        )

    with (
        closing(save.ticket),
        ranks.sharing_errors(),
        closing(repository.pending_chunks()) as pins,
    ):
        first()
        share = _Share(save.flattened, ranks.rank)
        writers, base = ranks.exchange(
            f"write {save.name!r}", share.offer, lambda offers: (_assign(offers), save.base)
        )
        contents = share.store(repository, pins, writers, base)
        report = Report(save.flattened.value, share.ids, contents, objects)
        return ranks.exchange(f"commit {save.name!r}", report, commit)


class _Share:
    """The tensors of one rank, and which of them other ranks may hold too."""

    def __init__(self, flattened: Flattened, rank: int) -> None:
        self._sources, self._rank = flattened.sources, rank
        self._places: dict[Tensor, tuple[Path, Shape, Shape | None, Path]] = {}
        """Each tensor's key, the whole shape, its offset if it is a shard, and its path within."""
        self._inline: set[Tensor] = set()
        self.ids: dict[Tensor, bytes] = {}
        for path, record in local_shards_in(flattened.value):
            shape, offset = (rebuild(record.children[field]) for field in ("shape", "offset"))
            for inner, tensor in tensors_in(record.children["tensor"]):
                self._places[tensor] = path, shape, offset, inner
                if record.children["is_unique"]:
                    self.ids[tensor] = b"%d/%d" % (rank, len(self.ids))
        for path, tensor in tensors_in(flattened.value):
            _, shape, _, inner = self._places.setdefault(
                tensor, (path, tensor.spec.shape, None, ())
            )
            # The whole tensor's size decides, so that all of its shards are inline or none is.
            whole = tensor.spec if inner else TensorSpec(tensor.spec.dtype, shape)
            if whole.nbytes <= Flattened.INLINE_BYTES:
                self._inline.add(tensor)
        others = {tensor: each for tensor, each in self._sources.items() if tensor not in self.ids}
        for tensor, checksums in _checksums(others).items():
            label = f"{tensor.spec.dtype} {tensor.spec.nbytes} {tensor in self._inline} "
            self.ids[tensor] = blake3(label.encode() + checksums).digest()
        self.offer = {self.ids[tensor]: tensor.spec.nbytes for tensor in others}

    def store(
        self,
        repository: Repository,
        pins: PendingChunks,
        writers: dict[bytes, int],
        base: str | None,
    ) -> dict[bytes, list[Chunk] | Memory]:
        """Store and pin the contents that this rank is to write, and return them by id."""
        own = {id_: t for t, id_ in self.ids.items() if writers.get(id_, self._rank) == self._rank}
        base_tree = _base_tree(repository, base)
        batches = _shards.Batches(repository, pins, _shards.BATCH_BYTES, base)
        for tensor in own.values():
            if tensor not in self._inline:
                batches.add(tensor, self._sources[tensor], self._base_chunks(base_tree, tensor))
        batches.finish()
        return {
            id_: self._sources[tensor].copy().memory if tensor in self._inline else tensor.chunks
            for id_, tensor in own.items()
        }

    def _base_chunks(self, base_tree: Node, tensor: Tensor) -> list[Chunk]:
        path, shape, offset, inner = self._places[tensor]
        with suppress(NotFoundError, CorruptError):
            old = node_at("", base_tree, path) if base_tree else None
            if isinstance(old, Tensor) or (isinstance(old, Branch) and _shards.is_sharded(old)):
                start = (0,) * len(shape) if offset is None else offset
                return _shards.base_chunks(_shards.split("", old), shape, start, inner, tensor)
        return []


def _base_tree(repository: Repository, base: str | None) -> Node:
    """Return the tree to patch against. Another host may not see the base yet."""
    with suppress(NotFoundError, CorruptError):
        if base is not None and (found := repository.find(base)) and found.may_be_base:
            return found.value
    return None


def _checksums(sources: dict[Tensor, Source]) -> dict[Tensor, bytes]:
    """Checksum the sources on the host in one batch, and those on a GPU a piece at a time."""
    found: dict[Tensor, list[bytes]] = {tensor: [] for tensor in sources}
    pieces = []
    for tensor, source in sources.items():
        if isinstance(source, MemorySource):
            starts = range(0, source.memory.size, BUFFER_BYTES)
            pieces += [(tensor, source.memory[at : at + BUFFER_BYTES].data) for at in starts]
        else:
            found[tensor] = [engine.checksums([piece.data])[0] for piece in source.pieces()]
    for (tensor, _), each in zip(pieces, engine.checksums([p for _, p in pieces]), strict=True):
        found[tensor].append(each)
    return {tensor: b"".join(each) for tensor, each in found.items()}


def _assign(offers: list[dict[bytes, int]]) -> dict[bytes, int]:
    """Choose one writer for each content that several ranks hold, and spread the bytes evenly."""
    holders = defaultdict(list)
    for rank, offer in enumerate(offers):
        for id_, size in offer.items():
            holders[id_, size].append(rank)
    loads, writers = Counter[int](), {}
    for (id_, size), ranks in sorted(holders.items(), key=lambda at: (len(at[1]), -at[0][1])):
        rank = min(ranks, key=loads.__getitem__)
        loads[rank] += size
        if len(ranks) > 1:
            writers[id_] = rank
    return writers
